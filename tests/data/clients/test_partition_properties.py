from contextlib import suppress
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.clients.partitions import is_iid, partition

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@SEEDED
@given(
    samples=st.integers(12, 80),
    clients=st.integers(2, 6),
    kind=st.sampled_from(["iid", "dirichlet:0.01", "dirichlet:5", "labels:0,1/1,2", "site"]),
    fraction=st.floats(0, 0.99),
    cap=st.integers(0, 5),
    reserved=st.integers(0, 3),
    seed=st.integers(0, 2**63 - 1),
)
def test_samples_are_dealt_once_and_everyone_can_train(
    samples, clients, kind, fraction, cap, reserved, seed
):
    rows = np.arange(samples)
    sites = np.minimum(rows, clients - 1)
    data = replace(
        make_dataset("d", rows, rows % 3, rows, rows % 3),
        site_names=tuple("abcdef"[:clients]),
        site_train=sites,
        site_test=sites,
    )
    options = {"samples_per_client": cap, "validation_fraction": fraction, "seed": seed}
    split, again = (partition(data, kind, clients, reserved=reserved, **options) for _ in range(2))
    parts = [part for shard in split.shards for part in (shard.train, shard.validation)]
    dealt = np.concatenate([split.reserved, *parts]).tolist()
    assert len(set(dealt)) == len(dealt) and (cap or len(dealt) == samples)
    assert sorted(np.concatenate([shard.test for shard in split.shards])) == rows.tolist()
    assert (len(split.shards), len(split.reserved)) == (clients, reserved)
    for client, (shard, twin) in enumerate(zip(split.shards, again.shards, strict=True)):
        assert 1 <= len(shard.train) <= (cap or samples)
        np.testing.assert_equal(vars(shard), vars(twin))
        if kind == "site":
            assert all((sites[part] == client).all() for part in vars(shard).values())


@SEEDED
@given(st.sampled_from(["", "dirichlet:", "labels:", "site:", "flwr:", "flwr:A:"]), st.text())
def test_any_text_is_a_partition_or_a_setting_error(prefix, text):
    with suppress(SettingError):
        is_iid(prefix + text)


@SEEDED
@given(st.lists(st.integers(-2, 2), min_size=1, max_size=30))
def test_the_held_out_split_loses_no_sample_and_no_label(labels):
    with suppress(FedmooError):
        data = make_dataset("d", np.arange(len(labels)), labels)
        rows = np.concatenate([data.x_train, data.x_test])[:, 0]
        names = np.array(data.class_names)[np.concatenate([data.y_train, data.y_test])]
        assert names[rows.argsort()].tolist() == list(map(str, labels))
        assert set(data.y_train) == set(range(data.num_classes))
