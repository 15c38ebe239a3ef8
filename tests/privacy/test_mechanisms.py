"""The noise's scale, each one's influence, and an audit with canaries."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri
from scipy.stats import beta

from fedmoo_app.kernels.normal_quantiles import normal_quantiles
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.stages.privacy.stage import Privacy

CLIENTS = {"model": "mlp", "privacy": "client", "epsilon": 2, "clip": 0.1, "privacy_seed": "a"}
LINEAR = {"model": "own_methods:softmax", "input_kind": "raw", "lambda_": 0, "privacy_seed": "a"}
LINEAR |= {"privacy": "sample", "num_partitions": 1, "n_ac": 1, "n_sc": 1, "samples_per_client": 0}
LINEAR |= {"validation_fraction": 0, "num_server_rounds": 1, "learning_rate": 1}


def sending(update_of):
    def tamper(request, reply):
        if reply.update is None:
            return reply
        update = np.zeros(len(request.weights), np.float32)
        update_of(reply.client, update)
        return replace(reply, update=update.view(np.uint8))

    return tamper


def change(done):
    return done.weights - done.server.model.initial_weights


def noise_of(done):
    return done.server.stages.get(Privacy).noise_multiplier


@pytest.fixture
def noiseless(monkeypatch):
    return lambda: monkeypatch.setattr(Stream, "normal", lambda self, size: np.zeros(size))


def saved(path, x, y):
    np.savez(path, x_train=np.float32(x), y_train=y, x_test=np.float32(x[:2]), y_test=[0, 1])
    return str(path)


def test_the_compiled_quantiles_are_scipys_in_the_middle_and_in_both_tails():
    words = Stream(bytes(32)).integers(64_000, np.uint64)
    words = np.concatenate([words, words >> np.arange(64_000, dtype=np.uint64) % 64])
    words = np.concatenate([words, ~words])
    due = ndtri(((words >> 12) + 0.5) / 2.0**52)
    assert np.abs(normal_quantiles(words) - due).max() < 1e-13 and due.max() > 8.2


def test_a_stream_is_chacha20_however_it_is_read():
    whole, stream = Stream(bytes(32)).integers(200_003, np.uint8), Stream(bytes(32))
    parts = [stream.integers(size, np.uint8) for size in (3, 0, 70_000, 130_000)]
    # The first test vector of RFC 8439's appendix A.1.
    assert whole[:8].tobytes().hex() == "76b8e0ada0f13d90"
    assert np.array_equal(np.concatenate(parts), whole) and abs(whole[-9000:].mean() - 127.5) < 3


def test_a_coin_falls_as_a_uniform_draw_does():
    draws = Stream(bytes(32)).uniform(100)
    for chance in (1.0, 0.01, draws[7], np.nextafter(draws[7], 1)):
        assert np.array_equal(Stream(bytes(32)).coins(100, float(chance)), draws < chance)


def test_every_round_has_the_same_noise_however_many_were_drawn(train):
    done = train(**CLIENTS, n_sc=1, num_server_rounds=12, tamper=sending(lambda *_: None))
    steps = np.diff([done.server.model.initial_weights, *done.models], axis=0)
    assert steps.std(axis=1) == pytest.approx(noise_of(done) * 0.1, rel=0.03)
    drawn = [
        request.server_round
        for request, _ in done.exchanges
        if Work.TRAIN in request.work[min(request.work)]
    ]
    assert len(set(drawn)) < 12 and not done.server.health.skipped_rounds


@pytest.mark.parametrize("value", [1e3, -0.01])
def test_one_client_moves_the_model_by_at_most_its_share_of_the_clip(train, value):
    def run(own):
        tamper = sending(lambda client, update: update.fill(own if client == 0 else 0.001))
        return train(**CLIENTS, n_ac=8, n_sc=8, num_server_rounds=1, tamper=tamper).weights

    assert np.linalg.norm(run(value) - run(0)) == pytest.approx(0.1 / 8, rel=1e-3)


def test_a_failure_does_not_change_the_divisor(train, noiseless):
    def half(request, reply):
        return reply.client % 2 and sending(lambda _, update: update.fill(1))(request, reply)

    noiseless()
    done = train(**CLIENTS, n_ac=8, n_sc=8, num_server_rounds=1, tamper=half)
    assert np.linalg.norm(change(done)) == pytest.approx(0.1 / 2, rel=1e-3)


def test_cohorts_are_poisson_and_owe_nothing_to_the_seed(train):
    def cohorts():
        secret = CLIENTS | {"privacy_seed": "", "clip": 0.01}
        done = train(**secret, n_sc=3, num_server_rounds=60, eval_every=0)
        return [sorted(request.work) for request, _ in done.exchanges[:-1]]

    one, other = cohorts(), cohorts()
    sizes = list(map(len, one))
    assert one != other and len(set(sizes)) > 2 and 120 < sum(sizes) < 240


def test_an_adaptive_clip_finds_the_median(train):
    common = CLIENTS | {"clip": "adaptive", "epsilon": 1000, "n_ac": 8, "n_sc": 8}
    done = train(**common, num_server_rounds=30, learning_rate=0.002, num_partitions=8)
    within = [reply.metrics["within"] for _, replies in done.exchanges[15:-1] for reply in replies]
    assert 0.25 < np.mean(within) < 0.75 and done.server.stages.get(Privacy).clip < 0.05


def test_each_step_of_a_client_has_its_noise(train, tmp_path):
    data = saved(tmp_path / "a.npz", np.zeros((40, 3000)), np.arange(40) % 2)
    done = train(**LINEAR, dataset=data, epsilon=2, clip=0.5, batch_size=10)
    assert change(done)[:-2].std() == pytest.approx(noise_of(done) * 0.5 * 4**0.5 / 10, rel=0.03)


def test_one_sample_moves_a_step_by_at_most_its_share_of_the_clip(train, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2

    def run(name, first):
        data = saved(tmp_path / name, np.vstack([first * x[:1], x[1:]]), y)
        return train(**LINEAR, dataset=data, epsilon=2, clip=0.01, batch_size=40).weights

    distances = [np.linalg.norm(run(f"{n}.npz", n) - run("0.npz", 0)) for n in (1e4, -1e4)]
    assert 0.5 < max(distances) / (0.01 / 40) <= 2


def test_without_noise_or_clipping_it_is_sgd(train, noiseless, tmp_path):
    noiseless()
    x = np.random.default_rng(0).normal(size=(400, 5))
    data = saved(tmp_path / "a.npz", x, (x[:, 0] > 0).astype(int))
    common = {"dataset": data, "model": "mlp", "batch_size": 40, "n_sc": 6, "num_server_rounds": 3}
    common["input_kind"] = "raw"
    private = train(**common, privacy="sample", epsilon=1, clip=1e6)
    assert np.allclose(private.weights, train(**common).weights, atol=1e-6)


def lower_bound(present, absent, delta=1e-5):
    """On epsilon, at 95%, from the scores of canaries that were and were not in the data."""
    threshold = (np.mean(present) + np.mean(absent)) / 2
    hits, false = (int((each > threshold).sum()) for each in (present, absent))
    least = beta.ppf(0.025, hits, len(present) - hits + 1)
    return math.log((least - delta) / beta.ppf(0.975, false + 1, len(absent) - false))


def audit_of_clients(train, tmp_path):
    def canary(client, update):
        update[client] = 50 * (client % 2)

    common = CLIENTS | {"epsilon": 2, "num_partitions": 300, "n_ac": 300, "n_sc": 300}
    common |= {"validation_fraction": 0, "eval_clients": 0, "num_server_rounds": 2}
    moved = change(train(**common, tamper=sending(canary)))[:300]
    return lower_bound(moved[1::2], moved[::2])


def audit_of_samples(train, tmp_path):
    # Each canary has a feature of its own. Half of them are left out.
    data = saved(tmp_path / "c.npz", 30 * np.eye(600)[:300], np.arange(300) % 2)
    done = train(**LINEAR, dataset=data, epsilon=2, clip=0.1, batch_size=300, local_steps=2)
    weights = change(done)[:1200].reshape(2, 600)
    moved = (weights[1] - weights[0]) * np.where(np.arange(600) % 2, 1, -1)
    return lower_bound(moved[:300], moved[300:])


@pytest.mark.parametrize("audit", [audit_of_clients, audit_of_samples])
def test_an_audit_stays_below_epsilon_only_with_the_noise(train, tmp_path, noiseless, audit):
    assert audit(train, tmp_path) < 2
    noiseless()
    assert audit(train, tmp_path) > 2
