from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.surrogate.paper import complexity, embeddings
from fedmoo_app.surrogate.paper.complexity import ceiling, dataset_complexity, measure_complexity


def blobs(classes, dims, gap, per_class=60):
    rng = np.random.RandomState(classes)  # the legacy stream never changes
    y = np.repeat(np.arange(classes), per_class)
    return gap * rng.randn(classes, dims)[y] + rng.randn(len(y), dims), y


# Recorded from CumulativeGradientEstimator().fit(x, y).csg in spectral-metric 0.6.1 (MIT).
@pytest.mark.parametrize(
    ("shape", "csg"),
    [
        ((2, 2, 1.0), 0.5484684237735453),
        ((5, 2, 2.0), 1.0866224387882073),
        ((10, 3, 1.0), 2.12860783059316),
        ((46, 2, 4.0), 1.562985102105579),
        ((7, 8, 0.5), 2.7617215853806223),
    ],
)
def test_csg_agrees_with_spectral_metric(shape, csg):
    assert measure_complexity(*blobs(*shape), "none").csg == pytest.approx(csg, abs=1e-9)


def test_two_classes_have_a_closed_form():
    # The spectrum is (0, 2w), so CSG = AULS = w and cmsAULS = w^2.
    found = measure_complexity(*blobs(2, 2, 1.0), "none")
    assert (found.auls, found.cmsauls) == pytest.approx((found.csg, found.csg**2))


def test_identical_classes_reach_the_ceiling(monkeypatch):
    monkeypatch.setattr(complexity, "_overlap", lambda *_: np.full(6, 1 / 6))
    found = measure_complexity(*blobs(6, 2, 0.0), "none")
    assert astuple(found) == pytest.approx(astuple(ceiling(6)))


@pytest.mark.parametrize("embedding", complexity.EMBEDDINGS)
@pytest.mark.parametrize("shape", [(108,), (6, 6, 3), (9, 12)])
def test_separated_classes_are_easy_and_shuffled_labels_hard(embedding, shape):
    x, y = blobs(3, 108, 5.0, per_class=20)
    x = x.reshape(len(x), *shape)
    assert measure_complexity(x, y, embedding).csg < 0.05
    if embedding != "none":
        assert measure_complexity(x, np.random.default_rng(0).permutation(y), embedding).csg > 0.5


def test_the_seed_fixes_the_result():
    x, y = blobs(3, 60, 0.2, per_class=20)
    assert measure_complexity(x, y, seed=1) == measure_complexity(x, y, seed=1)


def test_label_gaps_and_names_change_nothing():
    x, y = blobs(3, 2, 1.0)
    expected = measure_complexity(x, y, "none")
    for names in ([3, 70, 900], ["a", "b", "c"]):
        assert measure_complexity(x, np.array(names)[y], "none") == expected


def test_a_single_sample_takes_on_the_class_around_it():
    x = np.array([[0.0], [1], [2], [3], [10]])
    assert measure_complexity(x, [0, 0, 0, 0, 1], "none").csg == pytest.approx(1)


def test_copies_do_not_distort_an_embedding():
    x, y = blobs(2, 1, 1.0, per_class=20)
    _, labels = embeddings.embed(np.tile(x, (5, 1)), np.tile(y, 5), "pca-tsne", 0)
    assert np.bincount(labels).tolist() == [20, 20]


def test_raw_pixels_do_not_overflow_the_volume():
    x = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
    assert 0 <= measure_complexity(x, np.arange(40) % 2, "none").csg <= 1


def test_large_images_are_averaged_down():
    image = np.repeat(np.arange(32.0), 10)[:, None, None] * np.ones((1, 45, 3))
    assert np.array_equal(embeddings._shrunk(image), image[::10, :32])


def test_many_classes_are_measured_on_a_subset(monkeypatch):
    monkeypatch.setattr(complexity, "MOST_EMBEDDED_CLASSES", 3)
    assert 3 < measure_complexity(*blobs(12, 2, 0.0, per_class=20)).csg <= 11


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(6), [4] * 6, "two classes"),
        ([[0.0], [1], [np.nan], [3]], [0, 1, 0, 1], "Sample 2 has NaN"),
        (np.eye(3), [0, 1, 0], "at least 4"),
        (np.eye(6), [0, 1], "one label a sample"),
        (np.ones((20, 3)), np.arange(20) % 5, "differ"),
    ],
)
def test_bad_input(x, y, message):
    with pytest.raises(FedmooError, match=message):
        measure_complexity(x, y)


def test_the_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x, y = blobs(3, 2, 1.0)
    dataset = SimpleNamespace(x_train=x, y_train=y, feature_names=(), fingerprint="abc")
    first = dataset_complexity(dataset, "none")
    assert dataset_complexity(SimpleNamespace(fingerprint="abc"), "none") == first
    (stored,) = tmp_path.rglob("*.json")
    stored.write_text("{")
    assert dataset_complexity(dataset, "none") == first == measure_complexity(x, y, "none")


def test_rows_that_classes_share_count_as_often_as_they_occur():
    rng = np.random.default_rng(0)
    x, chance = rng.integers(0, 2, (400, 3)), rng.random(400)
    tidy, random = (measure_complexity(x, x[:, 0] ^ (chance < noise)).csg for noise in (0.05, 0.5))
    assert tidy < 0.3 and random > 0.8
