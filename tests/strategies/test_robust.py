from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.multikrum import select_multikrum
from scipy.stats import trim_mean

from fedmoo_app import Contribution, SettingError
from fedmoo_app.strategies.aggregators import build_aggregator

TEN = {"model": "mlp", "num_partitions": 10, "n_ac": 10, "n_sc": 10, "eval_every": 0}
DEFENCES = [{"aggregator": name} for name in ("median", "trimmed:0.2", "krum:2")]
DEFENCES += [{"norm_bound": "median"}, {"norm_bound": 0.3, "aggregator": "fednova"}]


def reduced(spec, deltas):
    given = [Contribution(n, n + 1.0, each) for n, each in enumerate(deltas)]
    return build_aggregator(spec, [deltas.shape[1:]]).reduce(given)


@pytest.mark.parametrize("count", [7, 10])
def test_they_equal_numpys_scipys_and_flowers(count):
    rng = np.random.default_rng(0)
    deltas = np.float32(rng.normal(size=(count, 50)) * rng.uniform(1, 3, (count, 1)))
    assert np.allclose(reduced("median", deltas), np.median(deltas, axis=0))
    assert np.allclose(reduced("trimmed:0.3", deltas), trim_mean(deltas, 0.3), atol=1e-6)
    records = [RecordDict({"a": ArrayRecord([each]), "m": MetricRecord()}) for each in deltas]
    kept = [each["a"].to_numpy_ndarrays()[0] for each in select_multikrum(records, 2, count - 2)]
    assert np.allclose(reduced("krum:2", deltas), np.mean(kept, axis=0), atol=1e-6)


@pytest.fixture(scope="module")
def clean(train):
    return train(**TEN, num_server_rounds=25).records[-1]["test"]["accuracy"]


@pytest.mark.parametrize("defence", DEFENCES)
def test_a_defence_withstands_scaled_updates(train, clean, defence):
    done = train(**TEN, **defence, num_server_rounds=25, attack="scale:0.2")
    assert done.records[-1]["test"]["accuracy"] > clean - 0.05


def test_each_attack_does_what_it_says(train, fit):
    def first_updates(attack):
        replies = train(**TEN, num_server_rounds=1, attack=attack).exchanges[0][1]
        return np.array([reply.update.view(np.float32) for reply in replies])

    honest, hostile = first_updates(""), fit(**TEN, attack="sign-flip:0.3")["hostile_clients"]
    is_hostile = np.isin(np.arange(10).astype(str), hostile)[:, None]
    assert len(hostile) == 3
    for attack, factor in (("sign-flip:0.3", -1), ("scale:0.3", 100)):
        assert np.allclose(first_updates(attack), np.where(is_hostile, factor, 1) * honest)
    confusion = np.array(fit(**TEN, attack="label-flip:1", num_server_rounds=20)["confusion"])
    assert np.trace(confusion[:, ::-1]) > 0.8 * confusion.sum()


@pytest.mark.parametrize("defence", [DEFENCES[0], DEFENCES[3]])
def test_hostile_running_statistics_are_outvoted(train, defence):
    def tamper(request, reply):
        if reply.client or reply.update is None:
            return reply
        update = reply.update.view(np.float32).copy()
        update[-3:] = 500
        return replace(reply, update=update.view(np.uint8))

    done = train(**TEN | {"model": "own_methods:normalised"}, **defence, tamper=tamper)
    assert abs(done.weights[-3:]).max() < 20


def test_a_claim_buys_at_most_three_times_the_usual_weight(train):
    def tamper(request, reply):
        if reply.update is None:
            return reply
        return replace(
            reply, update=np.float32(request.weights * 0 + (reply.client == 0)).view(np.uint8)
        )

    claims = "/".join(["1e9", *"1" * 9])
    done = train(**TEN, priorities=claims, norm_bound=1, num_server_rounds=1, tamper=tamper)
    moved = np.linalg.norm(done.weights - done.server.model.initial_weights)
    assert moved == pytest.approx(3 / 12, rel=1e-3)


def test_a_plan_gives_it_a_cohort_to_outvote_with(fit):
    summary = fit(
        model="mlp", num_partitions=20, n_ac="auto", aggregator="krum:5", num_server_rounds=1
    )
    assert (summary["n_ac"], summary["n_sc"]) == (20, 13)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aggregator": "krum:4"}, "n-sc=10: is too few .* n-sc=11"),
        ({"aggregator": "trimmed:0.05"}, "n-sc=10: is too few .* n-sc=20"),
        ({"aggregator": "trimmed:0.5"}, "below 0.5"),
        ({"aggregator": "median", "correction": "scaffold"}, "a hostile client could steer it"),
        ({"norm_bound": 1, "constraints": "worst-loss<=1"}, "steer it by what it claims"),
        ({"norm_bound": "mean"}, 'must be "median" or a number'),
        ({"attack": "flip"}, "not one of sign-flip"),
        ({"attack": "scale:20"}, "share of clients"),
    ],
)
def test_a_bad_one_is_refused(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**TEN | changes)
