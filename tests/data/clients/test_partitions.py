import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.clients.partitions import is_iid, partition

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
class_sizes = st.lists(st.integers(1, 30), min_size=2, max_size=6)


def dataset(train_sizes, test_sizes=None, names=None):
    train = np.repeat(np.arange(len(train_sizes)), train_sizes)
    test = np.repeat(np.arange(len(train_sizes)), test_sizes or train_sizes)
    return make_dataset("toy", train, train, test, test, names)


def deal(data, kind, clients, cap=0, fraction=0.0, seed=0, reserved=0):
    return partition(
        data,
        kind,
        clients,
        samples_per_client=cap,
        validation_fraction=fraction,
        seed=seed,
        reserved=reserved,
    )


def class_counts(data, shards, split):
    labels = getattr(data, f"y_{split}")
    return np.array(
        [np.bincount(labels[getattr(s, split)], minlength=data.num_classes) for s in shards]
    )


@seeded
@given(
    class_sizes,
    st.sampled_from(["iid", *(f"dirichlet:{a}" for a in (1e-300, 0.01, 0.5, 1e308))]),
    st.floats(0, 0.99),
    st.integers(0, 99),
    st.data(),
)
def test_every_sample_goes_to_exactly_one_place(sizes, kind, fraction, seed, draws):
    total = sum(sizes)
    reserved = draws.draw(st.integers(0, total - 1))
    clients = draws.draw(st.integers(1, total - reserved))
    result = deal(dataset(sizes), kind, clients, 0, fraction, seed, reserved)
    own = [np.concatenate([shard.train, shard.validation]) for shard in result.shards]
    assert (len(own), len(result.reserved)) == (clients, reserved)
    assert sorted(np.concatenate([result.reserved, *own])) == list(range(total))
    tests = np.concatenate([shard.test for shard in result.shards])
    assert sorted(tests) == list(range(total))
    assert own[0].dtype == tests.dtype == result.reserved.dtype == np.int64
    least = 2 if kind != "iid" and total - reserved >= 2 * clients else 1
    assert min(len(shard.train) for shard in result.shards) >= least
    if kind == "iid":
        assert np.ptp([len(indices) for indices in own]) <= 1


@seeded
@given(class_sizes, st.integers(1, 20), st.floats(0, 0.9))
def test_a_cap_takes_subsets_and_leaves_the_test_set(sizes, cap, fraction):
    data = dataset(sizes)
    whole, capped = (deal(data, "dirichlet:1", 2, limit, fraction).shards for limit in (0, cap))
    for before, after in zip(whole, capped, strict=True):
        assert len(after.train) == min(cap, len(before.train))
        assert set(after.train) <= set(before.train)
        assert set(after.validation) <= set(before.validation)
        assert after.test.tolist() == before.test.tolist()


@seeded
@given(st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=1, max_size=3), st.integers(3, 9))
def test_label_groups_repeat_and_share_their_classes_evenly(groups, clients):
    data = dataset([20, 11, 9, 14], [5, 1, 3, 8])
    kind = "labels:" + "/".join(",".join(map(str, group)) for group in groups)
    shards = deal(data, kind, clients).shards
    for split, totals in (("train", [20, 11, 9, 14]), ("test", [5, 1, 3, 8])):
        for label, counts in enumerate(class_counts(data, shards, split).T):
            holds = np.array([label in groups[client % len(groups)] for client in range(clients)])
            assert not counts[~holds].any()
            if holds.any():
                assert counts.sum() == totals[label] and np.ptp(counts[holds]) <= 1


def test_the_validation_set_shrinks_with_the_cap_and_both_are_random():
    data = dataset([6000, 6000])
    (shard,) = deal(data, "iid", 1, cap=8000, fraction=0.2).shards
    assert (len(shard.train), len(shard.validation)) == (8000, 2000)
    assert data.y_train[shard.train].mean() == pytest.approx(0.5, abs=0.02)
    assert data.y_train[shard.validation].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_dirichlet_shares_have_the_right_variance_and_carry_over_to_the_test_set(alpha):
    data = dataset([500] * 200, [100] * 200)
    shards = deal(data, f"dirichlet:{alpha}", 5).shards
    shares = class_counts(data, shards, "train") / 500
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)
    np.testing.assert_allclose(class_counts(data, shards, "test") / 100, shares, atol=0.012)


@pytest.mark.parametrize("kind", ["iid", "dirichlet:0.5", "labels:0/0,1"])
def test_the_seed_decides(kind):
    data = dataset([40, 40])
    first, again, other = (deal(data, kind, 2, seed=s).shards[0].train.tolist() for s in (1, 1, 2))
    assert first == again != other


def test_reserved_samples_are_balanced_and_spare_the_last_of_a_class():
    data = dataset([100, 20, 20, 3])
    assert np.bincount(data.y_train[deal(data, "iid", 3, reserved=32).reserved]).tolist() == [
        *(10, 10, 10, 2)
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["a", "b", "c"], [[0, 0, 4], [0, 3, 0]]), (["1", "2", "x"], [[0, 3, 0], [2, 0, 0]])],
)
def test_a_number_is_a_position_unless_classes_are_named_by_numbers(names, expected):
    data = dataset([2, 3, 4], names=names)
    assert class_counts(data, deal(data, "labels:2/1", 2).shards, "train").tolist() == expected


def test_separators_in_class_names_are_written_as_hyphens():
    data = dataset([2, 3, 4], names=["T-shirt/top", "Ankle boot", "Bag"])
    shards = deal(data, "labels: T-shirt-top, Bag / Ankle boot", 2).shards
    assert class_counts(data, shards, "train").tolist() == [[2, 0, 4], [0, 3, 0]]


@pytest.mark.parametrize(
    "kind",
    [
        *("", "idd", "iid:2", "dirichlet", "dirichlet:0", "dirichlet:nan", "dirichlet:inf"),
        *("dirichlet:0,5", "labels", "labels:1//2", "labels:1,/2", "labels:1,1"),
    ],
)
def test_malformed_kinds(kind):
    with pytest.raises(SettingError, match=r"^partition=") as caught:
        is_iid(kind)
    is_iid(caught.value.args[3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("iid", 11), "^num-partitions=11: is more than the 10"),
        (("iid", 0), "^num-partitions=0"),
        (("iid", 9, 0, 0, 0, 2), "^num-partitions=9.* 8 .*keeps 2"),
        (("iid", 1, 0, 0, 0, 10), "cannot keep 10"),
        (("iid", 2, -1), "^samples-per-client=-1"),
        (("iid", 2, 0, 1.0), "^validation-fraction=1.0"),
        (("labels:0/2", 2), '^partition=.*no class "2"; its classes are cat, dog'),
        (("labels:cat/dog", 1), "^num-partitions=1.*2 groups"),
        (("labels:cat/dog", 6), '^num-partitions=6.*client 4 .*"cat"'),
    ],
)
def test_impossible_requests(arguments, message):
    with pytest.raises(FedmooError, match=message):
        deal(dataset([2, 8], names=["cat", "dog"]), *arguments)


@pytest.mark.parametrize("cap", [0, 300])
@pytest.mark.parametrize("kind", ["iid", "dirichlet:0.5", "dirichlet:100", "labels:0,1,2/2,3/4,0"])
def test_training_and_validation_samples_have_the_clients_own_class_mix(kind, cap):
    data = dataset([12_000] * 5, [10] * 5)
    whole = class_counts(data, deal(data, kind, 20).shards, "train")
    shards = deal(data, kind, 20, cap=cap, fraction=0.5).shards
    for split in ("train", "validation"):
        counts = np.array([np.bincount(data.y_train[getattr(s, split)], None, 5) for s in shards])
        sizes = counts.sum(axis=1, keepdims=True)
        expected = sizes * whole / whole.sum(axis=1, keepdims=True)
        # Four standard deviations of a share of one half, which varies most.
        assert (np.abs(counts - expected) <= 2 * np.sqrt(sizes)).all()


def test_reserved_samples_do_not_push_a_rare_class_out_of_training():
    data = dataset([3900, 100], [10, 10])
    shards = [s for seed in range(20) for s in deal(data, "iid", 10, 100, 0.1, seed, 100).shards]
    rare = data.y_train[np.concatenate([shard.train for shard in shards])].mean()
    assert rare == pytest.approx(50 / 3900, rel=0.25)
