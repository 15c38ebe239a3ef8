from dataclasses import replace

import harness
import numpy as np
import pytest
from harness import DEFAULT_HOST

from fedmoo_app import FedmooError, SettingError
from fedmoo_app.codecs.base import unpack_codes
from fedmoo_app.privacy import graph
from fedmoo_app.privacy.graph import degree_of
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.protection import Keying, Keyings, Offering
from fedmoo_app.settings import parse_settings, run_config
from fedmoo_app.stages.masks import secure_sum
from fedmoo_app.stages.masks.client import Masker, MaskingClient
from fedmoo_app.stages.masks.secure_sum import SecureSum
from fedmoo_app.stages.masks.stage import SecureAggregation

SECURE = {"secure_aggregation": True, "model": "own_methods:softmax", "eval_every": 0}
SEVEN = SECURE | {"n_ac": 7, "n_sc": 7, "quorum": 0.1}
PHASES = ("channel", "offer", "update", "unmask")


answer_keying = MaskingClient(DEFAULT_HOST).answer


def keyings(request):
    return (request.get(Keyings) or Keyings()).by_client


def phase(request, client):
    if not (own := request.keying_for(client)):
        return ""
    asked = {"unmask": own.unmasking, "update": own.masking, "offer": own.offering}
    return next((name for name, each in asked.items() if each), "channel")


@pytest.fixture
def watched(monkeypatch):
    """Each round's sum beside the plain sum of its survivors' whole numbers."""
    codes, found, masked, close = {}, [], Masker.masked, SecureSum.close

    def noting(self, masking, words):
        codes[self._client] = words.codes.astype(np.int32).astype(np.int64), masking.step
        return masked(self, masking, words)

    def comparing(self, *arguments):
        if total := close(self, *arguments):
            plain = sum(codes[c][0] for c in self.survivors) * codes[min(self.survivors)][1]
            found.append((total.parameters, plain.astype(np.float32), set(self.survivors)))
        return total

    monkeypatch.setattr(Masker, "masked", noting)
    monkeypatch.setattr(SecureSum, "close", comparing)
    return found


@pytest.mark.parametrize("seed", range(6))
def test_the_sum_is_exact_whoever_drops_out_when(train, watched, seed):
    rng = np.random.default_rng(seed)
    # Up to two of seven, so that the threshold of five remains.
    gone = [
        dict(zip(rng.permutation(7)[: rng.integers(3)], rng.choice(PHASES, 3), strict=False))
        for _ in range(6)
    ]

    def tamper(request, reply):
        when = gone[request.server_round - 1].get(reply.client)
        return None if when and phase(request, reply.client) == when else reply

    codec = ["float32", "lattice", "lattice:0.001"][seed % 3]
    done = train(**SEVEN, num_server_rounds=5, tamper=tamper, codec=codec, partition="dirichlet:1")
    assert len(watched) == 5 and all(np.array_equal(own, plain) for own, plain, _ in watched)
    assert any(own.any() for own, _, _ in watched) and any(r["failures"] for r in done.records)


@pytest.fixture
def sparse(monkeypatch):
    """A cohort of 64 that is no complete graph, as one of hundreds takes too long."""
    monkeypatch.setattr(graph, "LARGEST_COMPLETE", 20)
    for module in (graph, secure_sum):
        monkeypatch.setattr(module, "degree_of", degree_of.__wrapped__)
    return SECURE | {"num_partitions": 64, "n_ac": 64, "n_sc": 64, "samples_per_client": 9}


def test_a_large_cohort_masks_with_neighbours_and_refuses_fewer(train, watched, sparse):
    def tamper(request, reply):
        return None if reply.client < 12 and phase(request, reply.client) == "update" else reply

    done = train(**sparse, num_server_rounds=1, tamper=tamper)
    ((own, plain, survivors),) = watched
    assert np.array_equal(own, plain) and own.any() and len(survivors) == 52
    (_, channels), (offering, _), (training, _) = done.exchanges[:3]
    assert {len(each.masking.peers) for each in keyings(training).values()} == {53}

    client, secrets = channels[0].client, {channels[0].client: channels[0].secrets}
    given = keyings(offering)[client].offering
    first, second = sorted(given.holders.keys() - {client})[:2]

    def answer(**changes):
        keying = {client: Keying(replace(given, **changes))}
        return answer_keying(replace(offering.including(Keyings(keying)), secrets=secrets), client)

    assert given.others == 11 and len(answer().keyed.sealed) == 53
    fewer = {each: key for each, key in given.holders.items() if each not in (first, second)}
    assert "too few peers" in answer(holders=fewer, others=13).failure
    assert "too few peers" in answer(holders=given.holders | {first: given.holders[second]}).failure
    assert "too few peers" in answer(others=799).failure


@pytest.mark.parametrize("is_sparse", [False, True])
def test_no_client_has_more_key_bytes_than_forecast(train, request, is_sparse):
    done = train(**request.getfixturevalue("sparse") if is_sparse else SEVEN, num_server_rounds=2)
    # The first round is the longest: it has a channel's key and two offers.
    first = [(q, replies) for q, replies in done.exchanges if q.server_round == 1]
    client = min(keyings(first[0][0]))
    down = sum(keyings(q)[client].nbytes for q, _ in first)
    up = sum(r.keyed.nbytes for _, own in first for r in own if r.keyed and r.client == client)
    beside_the_codes, forecast = 40, done.server.stages.get(SecureAggregation).extra_bytes()
    assert 0.95 * forecast < down + up + beside_the_codes <= forecast


@pytest.mark.parametrize(("cohort", "survived"), [(3, 0), (4, 1), (5, 1), (6, 2), (7, 2), (8, 3)])
def test_a_small_cohort_is_unmasked_only_with_two_honest_updates(train, cohort, survived):
    def tamper(request, reply):
        gone = sorted(request.work)[: survived + 2 - request.server_round]
        return None if reply.client in gone and phase(request, reply.client) == "update" else reply

    done = train(**SEVEN | {"n_ac": cohort, "n_sc": cohort}, num_server_rounds=2, tamper=tamper)
    assert [record["skipped"] for record in done.records] == [True, False]


@pytest.mark.parametrize("when", PHASES[1:])
def test_below_the_threshold_the_round_is_skipped_and_nothing_is_opened(train, when):
    def tamper(request, reply):
        is_gone = request.server_round == 1 and phase(request, reply.client) == when
        return None if is_gone and reply.client in sorted(request.work)[:3] else reply

    done = train(**SEVEN, num_server_rounds=2, tamper=tamper)
    assert [record["skipped"] for record in done.records] == [True, False]
    assert np.array_equal(done.models[0], done.server.model.initial_weights)
    first = [reply for q, replies in done.exchanges if q.server_round == 1 for reply in replies]
    assert sum(bool(r.keyed and r.keyed.opened) for r in first) == (4 if when == "unmask" else 0)


def test_the_server_sees_only_noise_and_it_is_new_in_each_attempt(train):
    def first_update():
        done = train(**SEVEN, num_server_rounds=1)
        request, (reply, *_) = next(
            each for each in done.exchanges if each[1][0].update is not None
        )
        bits, size = keyings(request)[reply.client].masking.bits, len(done.weights)
        assert not reply.metrics and done.records[0]["train_loss"] > 1
        return unpack_codes(reply.update[:-40], size, bits) / 2**bits, done.weights

    (one, weights), (other, same) = first_update(), first_update()
    assert np.array_equal(weights, same) and (one == other).mean() < 0.05
    assert abs(one.mean() - 0.5) < 0.07 and abs(one.std() - 12**-0.5) < 0.04


@pytest.mark.parametrize(("codec", "most_bits"), [("float32", 13), ("lattice", 10)])
def test_it_trains_as_the_plain_mean_does_in_few_bits(train, codec, most_bits):
    common = {"model": "own_methods:softmax", "n_sc": 4, "partition": "dirichlet:1"}
    plain, done = train(**common), train(**common, codec=codec, secure_aggregation=True)
    unmasked = train(**common, codec="lattice").weights
    error, usual = (np.linalg.norm(each - plain.weights) for each in (done.weights, unmasked))
    assert error < usual * (1.5 if codec == "lattice" else 0.3)
    last = [own.masking for q, _ in done.exchanges for own in keyings(q).values() if own.masking][
        -1
    ]
    assert last.bits <= most_bits
    assert done.records[0]["train_loss"] == pytest.approx(plain.records[0]["train_loss"], rel=0.02)


def test_running_statistics_are_summed_too(train):
    common = {"model": "own_methods:normalised", "n_sc": 4, "num_server_rounds": 1}
    plain, done = train(**common), train(**common, secure_aggregation=True)
    buffers = slice(plain.server.model.layout.parameters, None)
    assert len(plain.weights[buffers]) and np.allclose(
        done.weights[buffers], plain.weights[buffers], atol=1e-6
    )


def test_the_ledger_has_the_keys_and_the_offers_ride_along(train):
    done = train(**SEVEN, num_server_rounds=4)
    down = sum(
        len(q.work) * q.weights.nbytes + sum(k.nbytes for k in keyings(q).values())
        for q, _ in done.exchanges
    )
    replies = [reply for _, own in done.exchanges for reply in own]
    up = sum(
        r.keyed.nbytes if r.keyed else 0 if r.update is None else len(r.update) for r in replies
    )
    assert done.ledger.directions.down.sum() == down and done.ledger.directions.up.sum() == up
    assert [q.server_round for q, _ in done.exchanges] == [1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5]
    for share in (0.5, 0.9):
        budget = share * done.ledger.total_bytes
        assert train(**SEVEN, budget_mb=budget / 1e6).ledger.total_bytes <= budget


def test_a_sum_that_was_spoilt_is_noticed(train):
    def flip(request, reply):
        if (
            reply.update is not None
            and request.server_round == 2
            and reply.client == min(request.work)
        ):
            reply.update[0] ^= 1
        return reply

    done = train(**SEVEN, num_server_rounds=3, tamper=flip)
    assert [record["skipped"] for record in done.records] == [False, True, False]
    assert "checksum" in next(iter(done.records[1]["failures"].values()))


def test_an_update_that_jumps_cannot_overflow(train, watched):
    done = train(**SEVEN, attack="scale:1", num_server_rounds=2, learning_rate=0.5)
    assert len(watched) == 2 and all(np.array_equal(own, plain) for own, plain, _ in watched)
    assert not done.server.health.skipped_rounds


def test_a_client_uses_each_secret_once_and_wants_company(train):
    done = train(**SEVEN, num_server_rounds=1)
    (_, channels), (offering, _), (training, masked), (unmasking, opened) = done.exchanges[:4]
    client = min(training.work)

    def asked(request, keying, reply):
        only = request.only([client]).including(Keyings({client: keying}))
        return replace(only, secrets={client: reply.secrets})

    own = keyings(unmasking)[client]
    assert answer_keying(asked(unmasking, own, masked[0]), client).keyed.opened
    assert "lost" in answer_keying(asked(unmasking, own, opened[0]), client).failure
    few = Keying(unmasking=replace(own.unmasking, survivors=own.unmasking.survivors[:4]))
    assert "too few" in answer_keying(asked(unmasking, few, masked[0]), client).failure
    pair = Keying(Offering(dict(list(keyings(offering)[client].offering.holders.items())[:2])))
    assert "too few" in answer_keying(asked(offering, pair, channels[0]), client).failure
    (again,) = done.hosts[0].answer(asked(training, keyings(training)[client], masked[0]))
    assert "lost" in again.failure and again.update is None and Work.TRAIN in training.work[client]


def test_updates_that_are_not_finite_end_the_run_as_diverged(train):
    with pytest.raises(FedmooError, match="diverged"):
        train(**SEVEN | {"model": "mlp"}, learning_rate=1e6, lambda_=0, local_epochs=9)


@pytest.mark.parametrize(
    "changes",
    [
        *({"aggregator": name} for name in ("median", "mgda", "fednova", "qffl")),
        {"selector": "divfl"},
        {"correction": "scaffold"},
        {"codec": "topk"},
        {"norm_bound": "median"},
        {"n_sc": 2},
    ],
)
def test_what_needs_single_updates_is_refused(train, changes):
    key = next(iter(changes)).replace("_", "-")
    with pytest.raises(SettingError, match=f"{key}=.*secure-aggregation"):
        train(**SEVEN | changes)


def test_a_plan_counts_the_keys_and_so_ends_within_its_budget():
    many = {"num_partitions": 30, "n_ac": 30, "n_sc": 30, "plan_scope": "all", "budget_mb": 2}
    keys = SECURE | many | {"device": "cpu", "samples_per_client": 9}
    done = harness.run(parse_settings(run_config({}, keys)))
    assert 1 < len(done.records) == done.job.settings.num_server_rounds
    assert done.ledger.total_bytes <= 2e6
