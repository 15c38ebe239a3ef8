"""Rounds that close early, in modelled time."""

from types import SimpleNamespace

import numpy as np
import pytest
from three_sites import rounds

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.protocol.exchange import LATE
from fedmoo_app.server.round import Round


@pytest.fixture
def timed(fit, tmp_path):
    """Client 3 needs 100 s for a model's two ways, client 2 needs 10 s, and the others 1 s."""
    megabits = 2 * 32e-6 * fit(model="mlp", num_server_rounds=1)["parameters"]
    rows = [f"{n},{megabits / seconds},1e12" for n, seconds in enumerate((1, 1, 10, 100))]
    (tmp_path / "costs.csv").write_text("\n".join(["client,bandwidth,speed", *rows]))
    given = {"model": "mlp", "client_costs": tmp_path / "costs.csv", "n_ac": 4, "n_sc": 4}
    return lambda **keys: fit(**given | {"num_server_rounds": 3, "selector": "uniform"} | keys)


@pytest.mark.parametrize(
    ("keys", "late", "seconds"),
    [
        ({"round_deadline": 20}, "3", 20),
        ({"round_deadline": 500}, "", 100),
        ({"n_sc": 3, "over_select": 1.3}, "3", 10),
        ({"n_sc": 2, "over_select": 2, "round_deadline": 5}, "23", 1),
    ],
)
def test_a_round_lasts_until_it_closes_and_late_work_is_spent(timed, keys, late, seconds):
    summary = timed(eval_clients=0, **keys)
    assert [line["failures"] for line in rounds(summary)] == [dict.fromkeys(late, LATE)] * 3
    assert summary["cost"]["modelled_seconds"] == pytest.approx(3 * seconds, rel=1e-3)
    assert summary["cost"]["train_bytes"] == timed()["cost"]["train_bytes"]


def test_a_late_update_does_not_reach_the_model(timed):
    closed, without = timed(round_deadline=20), timed(required_clients="0,1,2", n_ac=3, n_sc=3)
    assert closed["test"]["loss"] == pytest.approx(without["test"]["loss"], rel=1e-5)


def test_late_clients_count_against_the_quorum(timed):
    summary = timed(round_deadline=20, quorum=0.75)
    assert not summary["skipped_rounds"]
    assert "Client '3' was late whenever it was selected" in " ".join(summary["warnings"])
    with pytest.raises(FedmooError, match=r"No round got enough .*Raise round-deadline"):
        timed(round_deadline=20, quorum=0.76)


def test_the_quorum_of_an_over_selected_round_is_a_share_of_n_sc(timed):
    keys = {"n_sc": 3, "over_select": 1.3}
    assert not timed(**keys, quorum=1.0)["skipped_rounds"]
    assert not timed(**keys, round_deadline=5, quorum=0.6)["skipped_rounds"]
    with pytest.raises(FedmooError, match="No round got enough"):
        timed(**keys, round_deadline=5, quorum=0.7)


def test_late_scorers_count_against_the_quorum_of_a_stop():
    def due(cohort, needed):
        traffic, clients = SimpleNamespace(late=[1, 2, 3]), np.arange(4)
        weights = dict.fromkeys(range(cohort), 1.0)
        return Round(traffic, clients, clients, None, cohort=weights, due=needed).scorers_due

    assert (due(4, 4), due(4, 3), due(4, 1)) == (4, 3, 1)


def test_those_in_time_can_meet_a_target(timed):
    summary = timed(n_sc=1, over_select=4, eval_every=1, target_accuracy=0.01)
    assert (summary["stop_reason"], summary["rounds"]) == ("target", 1)


def test_a_robust_aggregator_takes_no_round_with_too_few_in_time(timed):
    assert not timed(aggregator="median", round_deadline=20)["skipped_rounds"]
    with pytest.raises(FedmooError, match=r"No round got enough .*closed before it"):
        timed(aggregator="median", round_deadline=5)


def test_cost_aware_selection_seldom_asks_those_that_would_be_late(timed):
    lines = rounds(timed(selector="cost-aware", n_sc=2, round_deadline=5, num_server_rounds=40))
    assert 0 < sum(len(line["failures"]) for line in lines) < 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"round_deadline": 0.5}, "less than the 1 s that the quickest"),
        ({"round_deadline": 1.2, "correction": "scaffold"}, "less than the 1.5 s"),
        ({"measure_costs": True}, "needs real sites"),
        ({"round_deadline": 5, "secure_aggregation": True}, "round-deadline"),
        ({"round_deadline": 5, "selector": "power-of-choice", "n_sc": 2}, "probes wait"),
    ],
)
def test_clashes_are_named(timed, keys, message):
    with pytest.raises(SettingError, match=message):
        timed(**keys)
