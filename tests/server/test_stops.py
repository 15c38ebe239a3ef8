from dataclasses import replace

import numpy as np
import pytest

from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.protocol.exchange import Reply, Request, Work
from fedmoo_app.server.replies import NOT_FINITE, in_client_order
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.stops import Health
from fedmoo_app.tasks.metrics.tally import Tally


@pytest.mark.parametrize("downlink_codec", ["float32", "dither:3"])
def test_the_saved_model_is_the_first_to_meet_the_target(train, downlink_codec):
    common = {"num_server_rounds": 20, "eval_every": 2, "downlink_codec": downlink_codec}
    free, run = train(**common), train(**common, target_accuracy=0.5)
    first = next(r for r in free.records if r["validation"] and r["validation"]["accuracy"] >= 0.5)
    assert run.server.stop_reason == "target"
    assert run.server.rounds == len(run.records) == first["round"] < 20
    assert run.records[-1]["validation"] == first["validation"]
    assert run.records[-1]["test"] == run.server.model.test_scores(run.weights)
    assert run.ledger.train_bytes == first["bytes"]["train"]


def test_patience_counts_evaluations_since_the_best_loss(train):
    losses = [5, 4, 4.5, 3, 3, 3.5, 1, 1, 1]

    def tamper(request, reply):
        if tally := reply.tallies.get("validation"):
            loss_sum = losses[request.server_round - 2] * tally.samples
            reply.tallies["validation"] = replace(tally, loss_sum=loss_sum)
        return reply

    run = train(patience=2, eval_every=1, num_server_rounds=9, tamper=tamper)
    assert (run.server.stop_reason, run.server.rounds) == ("plateau", 6)
    assert np.array_equal(run.weights, run.models[5])


def test_one_clients_score_does_not_meet_a_target(train):
    def tamper(request, reply):
        return reply if Work.TRAIN in request.work[reply.client] else None

    assert train(target_accuracy=0.01, n_sc=1, tamper=tamper).server.stop_reason == "rounds"


def with_floats(value):
    return lambda reply: replace(
        reply, update=np.full(len(reply.update) // 4, value, np.float32).view(np.uint8)
    )


def with_update(value):
    return lambda reply: reply if reply.update is None else with_floats(value)(reply)


def with_tally(loss_sum, correct, predicted, actual):
    sums = {"correct": correct, "predicted": predicted, "actual": actual}
    return lambda reply: replace(reply, tallies={"validation": Tally(sum(actual), loss_sum, sums)})


ONES = [1] * 10
DAMAGE = {
    "nan": (with_floats(np.nan), NOT_FINITE),
    "huge": (with_floats(1e30), NOT_FINITE),
    "huge below zero": (with_floats(-1e30), NOT_FINITE),
    "short": (lambda r: replace(r, update=r.update[:-1]), "has 32935 bytes"),
    "oversized": (lambda r: replace(r, update=np.tile(r.update, 50)), "bytes, not 32936"),
    "empty": (lambda r: Reply(r.client), "sent no update"),
    "matrix": (lambda r: replace(r, update=r.update.reshape(2, -1)), "shape (2, 16468)"),
    "floats": (lambda r: replace(r, update=r.update.view(np.float32)), "float32"),
    "no loss": (lambda r: replace(r, metrics={}), "no train_loss"),
    "nan loss": (lambda r: replace(r, metrics=r.metrics | {"train_loss": np.nan}), NOT_FINITE),
    "silent": (lambda r: None, "did not answer"),
    "stranger": (lambda r: replace(r, client=99), "did not answer"),
    "few classes": (with_tally(1.0, [1], [1], [1]), "impossible"),
    "no samples": (with_tally(0.0, [0] * 10, [0] * 10, [0] * 10), "impossible"),
    "too correct": (with_tally(1.0, [2] * 10, ONES, ONES), "impossible"),
    "billions": (with_tally(1.0, *[[10**9] * 10] * 3), "impossible"),
    "halves": (with_tally(1.0, [0.5] * 10, ONES, ONES), "impossible"),
    "other sums": (lambda r: replace(r, tallies={"validation": Tally(1, 1.0, {})}), "impossible"),
    "negative loss": (with_tally(-1.0, ONES, ONES, ONES), "impossible"),
    "absurd loss": (with_tally(1e30, ONES, ONES, ONES), NOT_FINITE),
}
EVERYONE = {"n_ac": 3, "n_sc": 3, "num_partitions": 3, "num_server_rounds": 2, "eval_every": 1}


def striking(damage, clients, rounds):
    return lambda request, reply: (
        damage(reply) if reply.client in clients and request.server_round in rounds else reply
    )


def fail(reply):
    return Reply(reply.client, failure="gone")


@pytest.fixture(scope="module")
def without_client_1(train):
    return train(**EVERYONE, tamper=striking(fail, [1], [2]))


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_reply_is_dropped_with_its_reason(train, without_client_1, damage, reason):
    budget_mb = (2 * 6 + 3) * 32936 / 1e6 + 1e-9
    run = train(**EVERYONE, budget_mb=budget_mb, tamper=striking(damage, [1], [2]))
    assert reason in run.records[1]["failures"]["1"]
    assert np.array_equal(run.weights, without_client_1.weights)
    assert run.records[0]["validation"] == without_client_1.records[0]["validation"]
    assert run.ledger.total_bytes <= run.ledger.budget


@pytest.mark.parametrize(("quorum", "skipped"), [(0.33, False), (0.5, True)])
def test_a_round_short_of_its_quorum_leaves_the_model_unchanged(train, quorum, skipped):
    changes = EVERYONE | {"num_server_rounds": 3, "aggregator": "momentum", "quorum": quorum}
    run = train(**changes, tamper=striking(fail, [0, 1], [2]))
    assert [record["skipped"] for record in run.records] == [False, skipped, False]
    assert np.array_equal(run.models[0], run.models[1]) == skipped


def test_eight_missed_quorums_in_a_row_end_the_run(train):
    changes = EVERYONE | {"num_server_rounds": 10}
    assert train(**changes, tamper=striking(fail, [0, 1], range(2, 9))).server.rounds == 10
    with pytest.raises(FedmooError, match=r"8 rounds in a row.*round 9 got 1 of 3.*gone"):
        train(**changes, tamper=striking(fail, [0, 1], range(2, 10)))


def test_a_run_without_one_good_round_is_an_error(train):
    with pytest.raises(FedmooError, match=r"untrained.*gone"):
        train(**EVERYONE, tamper=striking(fail, [0, 1, 2], [1, 2]))


def test_updates_that_are_all_not_finite_stop_the_run_at_once(train):
    with pytest.raises(DivergenceError, match="round 2"):
        train(**EVERYONE, tamper=striking(with_floats(np.nan), [0, 1, 2], [2]))


def test_a_reply_sent_twice_counts_once():
    request = Request(1, np.zeros(1, np.float32), dict.fromkeys([1, 2], Work.TRAIN))
    replies = [Reply(2), Reply(2, failure="again"), Reply(1), Reply(1, failure="again")]
    assert list(in_client_order(request, replies)) == [Reply(1), Reply(2)]


@pytest.mark.parametrize(("n_ac", "n_sc"), [(6, 2), (2, 1), (1, 1)])
def test_updates_that_are_not_finite_for_a_while_are_no_divergence(train, n_ac, n_sc):
    run = train(n_ac=n_ac, n_sc=n_sc, tamper=striking(with_update(np.nan), range(8), [2, 3]))
    assert [record["round"] for record in run.records if record["skipped"]] == [2, 3]
    assert run.server.rounds == 7


@pytest.mark.parametrize("n_ac", [1, 2, 6])
@pytest.mark.parametrize("spoilt", [1, 4, 7])
def test_one_reply_that_is_not_finite_only_skips_its_round(train, n_ac, spoilt):
    run = train(n_ac=n_ac, n_sc=1, tamper=striking(with_update(np.nan), range(8), [spoilt]))
    assert [record["round"] for record in run.records if record["skipped"]] == [spoilt]
    assert run.server.stop_reason == "rounds"


@pytest.mark.parametrize(("n_ac", "rounds"), [(1, 20), (2, 20), (8, 20), (8, 3)])
def test_divergence_is_still_named_with_one_client_a_round(train, n_ac, rounds):
    first = 2 if rounds > 8 else 1
    spoil = striking(with_update(np.nan), range(8), range(first, 21))
    with pytest.raises(DivergenceError, match=f"round {first}: no client's update"):
        train(n_ac=n_ac, n_sc=1, num_server_rounds=rounds, tamper=spoil)


def test_one_client_that_is_never_finite_is_named_and_not_the_settings():
    health = Health(0.5, suspects="learning-rate")
    health.pool_size = 3
    with pytest.raises(FedmooError, match=r"8 rounds in a row.*not finite") as raised:
        for number in range(1, 9):
            health.admit(RoundResult(number, [1], {1: NOT_FINITE}))
    assert not isinstance(raised.value, DivergenceError)


# BatchNorm1d(8) ends the update: 8 means, 8 variances and the count of batches.
MEAN, VARIANCE, COUNT = -17, -9, -1
NORMED = EVERYONE | {"model": "user_code:normed"}


def with_buffer(position, value):
    def damage(reply):
        update = reply.update.copy()
        update.view(np.float32)[position] = value
        return replace(reply, update=update)

    return damage


@pytest.mark.parametrize(
    ("position", "value", "reason"),
    [
        *((position, -1e30, NOT_FINITE) for position in (MEAN, VARIANCE, COUNT)),
        (MEAN, 1e7, NOT_FINITE),
        (MEAN, np.nan, NOT_FINITE),
        (VARIANCE, 1e13, NOT_FINITE),
        (VARIANCE, -5, "negative"),
        (COUNT, -100, "negative"),
    ],
)
def test_an_absurd_buffer_is_dropped(train, position, value, reason):
    run = train(**NORMED, tamper=striking(with_buffer(position, value), [1], [2]))
    assert reason in run.records[1]["failures"]["1"]
    assert np.array_equal(run.weights, train(**NORMED, tamper=striking(fail, [1], [2])).weights)


@pytest.mark.parametrize(("position", "value"), [(MEAN, -5), (VARIANCE, 1e8), (VARIANCE, -0.1)])
def test_a_large_but_possible_buffer_counts(train, position, value):
    run = train(**NORMED, tamper=striking(with_buffer(position, value), [1], [2]))
    assert run.records[1]["failures"] == {}


@pytest.mark.parametrize(
    "residual", [np.zeros(3, np.float32), np.zeros(8234), np.full(8234, 1e30, np.float32)]
)
def test_an_absurd_residual_is_dropped(train, residual):
    spoil = striking(lambda reply: replace(reply, client_state={"residual": residual}), [1], [2])
    run = train(**EVERYONE, codec="topk", tamper=spoil)
    assert "its residual is" in run.records[1]["failures"]["1"]


def test_state_that_no_step_keeps_is_not_stored(train):
    hoard = {"hoard": np.zeros(8234, np.float32)}
    spoil = striking(lambda reply: replace(reply, client_state=hoard), [1], [1])
    assert train(**EVERYONE, tamper=spoil).server.state()["client_state"] == {}


def test_scores_that_were_not_asked_for_are_ignored(train):
    unasked = with_tally(1e30, ONES, ONES, ONES)
    assert train(**EVERYONE, tamper=striking(unasked, [1], [1])).records[0]["failures"] == {}


def test_exactly_the_quorum_is_enough_and_a_good_round_forgives_the_misses():
    health = Health(0.5, suspects="learning-rate")
    health.pool_size = 2
    for number in range(1, 20, 2):
        assert not health.admit(RoundResult(number, [0, 1], {0: "gone", 1: "gone"}))
        assert health.admit(RoundResult(number + 1, [0, 1], {0: "gone"}, {1: 0.5}))


@pytest.mark.parametrize(("value", "failures"), [(1e9, {}), (-1e30, {"1": NOT_FINITE})])
def test_a_users_own_buffer_may_be_a_large_count(train, value, failures):
    spoil = striking(with_buffer(-1, value), [1], [1])
    run = train(**EVERYONE, model="user_code:Constrained", tamper=spoil)
    assert run.records[0]["failures"] == failures
