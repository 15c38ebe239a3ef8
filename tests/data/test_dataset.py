import numpy as np
import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.assembly import make_dataset

X = np.arange(8.0).reshape(4, 2)
Y = [0, 1, 0, 1]


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_moments_come_from_training_data_and_a_constant_feature_gets_std_one():
    data = make_dataset("d", [[1, 0.1], [5, 0.1]], [0, 1], [[900, 900]], [0])
    assert data.mean.tolist() == [3, np.float32(0.1)]
    assert data.std.tolist() == [2, 1]
    assert data.mean.dtype == data.std.dtype == data.x_train.dtype == np.float32
    assert data.standardised(data.x_train).tolist() == [[-1, 0], [1, 0]]
    assert (data.input_shape, data.num_classes) == ((2,), 2)


def test_a_large_offset_does_not_swallow_the_spread():
    x = np.tile([16_000_000.0, 16_000_002.0], 500)
    assert make_dataset("d", x, np.arange(1000) % 2, x[:1], [0]).std.tolist() == [1]


@pytest.mark.parametrize("channels", [1, 3])
def test_images_are_standardised_per_channel(channels):
    x, y = pixels(700, 20, 24, channels), np.arange(700) % 2
    data = make_dataset("d", x, y, x[:2], y[:2])
    np.testing.assert_allclose(data.mean, x.mean(axis=(0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(data.std, x.std(axis=(0, 1, 2)), rtol=1e-6)
    for raw in (x[::50], x[0], x[:0], np.asfortranarray(x[:3])):
        result = data.standardised(raw)
        assert result.dtype == np.float32 and result.flags.c_contiguous
        np.testing.assert_array_equal(result, (raw - data.mean) / data.std)


def test_arrays_are_read_only_and_the_callers_are_left_alone():
    x = X.astype(np.float32)
    data = make_dataset("d", x, Y, x, Y)
    data.standardised(x)
    assert x.flags.writeable and (x == X).all()
    for array in (data.x_train, data.y_train, data.x_test, data.y_test, data.mean, data.std):
        assert not array.flags.writeable


@pytest.mark.parametrize(
    ("given", "input_shape"),
    [
        ((6, 5), (1, 6, 5)),
        ((6, 5, 3), (3, 6, 5)),
        ((3, 6, 5), (3, 6, 5)),
        ((1, 4, 4), (1, 4, 4)),
        ((13, 8, 8), (13, 8, 8)),
        ((8, 8, 13), (13, 8, 8)),
    ],
)
def test_image_layouts(given, input_shape):
    x = pixels(4, *given)
    data = make_dataset("d", x, Y, x, Y)
    assert data.input_shape == input_shape and data.x_train.dtype == np.uint8
    expected = x.transpose(0, 2, 3, 1) if given == input_shape else x
    np.testing.assert_array_equal(data.x_train.ravel(), expected.ravel())


@pytest.mark.parametrize(
    ("labels", "given_names", "codes", "names"),
    [
        ([10, 2, -1, 2], None, [2, 1, 0, 1], ("-1", "2", "10")),
        ([[1.0], [3.0], [1.0], [3.0]], None, Y, ("1", "3")),
        ([b"cat", b"dog ", b"cat", b"dog"], None, Y, ("cat", "dog")),
        (np.array(["a", "b", "a", "b"], dtype=object), ["b", "a"], Y, ("a", "b")),
        (np.eye(2)[Y], None, Y, ("0", "1")),
        ([0, 2, 0, 2], ["a", "b", "c"], Y, ("a", "c")),
        ([1, 2, 1, 2], ["z", "a"], Y, ("z", "a")),
        (["10", "9", "10", "9"], ["nine", "ten"], Y, ("ten", "nine")),
    ],
)
def test_labels_are_numbered_and_keep_their_names(labels, given_names, codes, names):
    data = make_dataset("d", X, labels, X, labels, given_names)
    assert data.y_train.tolist() == data.y_test.tolist() == codes
    assert data.y_train.dtype == np.int64 and data.class_names == names


def test_a_missing_test_split_is_a_fixed_stratified_fifth():
    y = np.repeat([0, 1, 2, 3], [50, 20, 2, 1])
    data = make_dataset("d", np.arange(73), y)
    assert np.bincount(data.y_train).tolist() == [40, 16, 1, 1]
    assert np.bincount(data.y_test).tolist() == [10, 4, 1]
    rows = np.concatenate([data.x_train, data.x_test]).ravel().astype(int)
    assert sorted(rows) == list(range(73))
    assert y[rows].tolist() == [*data.y_train, *data.y_test]
    assert data.fingerprint == make_dataset("other", np.arange(73), y).fingerprint


def test_the_fingerprint_follows_every_part_of_the_content():
    variants = [
        (X, Y, X, Y),
        (X + 1, Y, X, Y),
        (X, Y[::-1], X, Y),
        (X, Y, X + 1, Y),
        (X, Y, X, Y[::-1]),
        (X, Y, X, Y, ["a", "b"]),
    ]
    assert len({make_dataset("d", *variant).fingerprint for variant in variants}) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.where(X == 5, np.nan, X), Y), "row 2 of x_train"),
        ((X, Y, np.where(X == 7, 1e300, X), Y), "row 3 of x_test"),
        ((X, [4, 4, 4, 4]), 'one class, "4"'),
        ((X[:0], []), "x_train is empty"),
        ((X, Y[:3]), "4 samples, but y_train has 3"),
        ((X, Y, X[:, :1], Y), r"\(2,\).*\(1,\)"),
        ((X, [0, 1, 0.5, 1]), "row 2 of y_train is not a whole number"),
        ((X, [0, np.nan, 0, 1]), "row 1 of y_train"),
        ((X, ["a", None, "a", "b"]), "row 1 of y_train is missing"),
        ((X, X), "one label a sample"),
        ((X, Y, X), "together"),
        ((X.astype(str), Y), "real numbers"),
        (([[1], [1, 2]], [0, 1]), "differ in shape"),
        ((X, [0, 1, 2, 3]), "single sample"),
        ((X, Y, X, list("abab")), "no class in common"),
        ((X, [0, 1, 2, 2], None, None, ["a", "b"]), "2 class names do not fit 3"),
    ],
)
def test_bad_arrays_are_explained(arguments, message):
    with pytest.raises(FedmooError, match=message):
        make_dataset("d", *arguments)


def test_both_splits_need_one_pixel_unit():
    x = pixels(4, 5, 5)
    with pytest.raises(FedmooError, match=r"pixels of x_test .* x_train .* same unit"):
        make_dataset("d", x, Y, x / 255, Y)
    for same_unit in (x / 1.0, x // 200, x * 0.0):
        assert len(make_dataset("d", x, Y, same_unit, Y).y_test) == 4


def test_two_classes_cannot_share_a_name():
    with pytest.raises(FedmooError, match='several classes are named "a"'):
        make_dataset("d", X, [0, 1, 2, 0], X, Y, ["a", "a", "b"])
