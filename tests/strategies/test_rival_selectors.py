import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import simulated

from fedmoo_app.base.errors import SettingError
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.runs.setup import set_up
from fedmoo_app.strategies.selectors import build_selector
from fedmoo_app.strategies.selectors.divfl import greedy_facilities
from fedmoo_app.strategies.selectors.filfl import double_greedy


def probe_of(updates):
    def ask(clients):
        none = np.empty(0, np.float32)
        return {c: Update(np.array(updates[c], np.float32), none) for c in clients.tolist()}

    return SimpleNamespace(updates=ask, loss_after=lambda step: float(np.square(step - 1).sum()))


@pytest.mark.parametrize("seed", range(5))
def test_divfl_greedy_against_brute_force(seed):
    points = np.random.default_rng(seed).normal(size=(9, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=2)

    def cost(rows):
        return distances[list(rows)].min(axis=0).sum()

    chosen = greedy_facilities(distances, 3)
    for count in range(3):
        best_next = min(cost([*chosen[:count], row]) for row in range(9))
        assert cost(chosen[: count + 1]) == best_next
    optimum, nobody = min(map(cost, itertools.combinations(range(9), 3))), 9 * distances.max()
    assert nobody - cost(chosen) >= (1 - 1 / np.e) * (nobody - optimum)


def test_divfl_takes_one_of_each_cluster_and_follows_fresh_updates(enrol):
    selector = build_selector("divfl", enrol([10] * 6, 6, 2))
    probe = probe_of([[0], [1], [2], [100], [101], [102]])
    first = sorted(selector.select(1, selector.pool, probe))
    assert first[0] < 3 <= first[1]
    selector.observe(first[0], np.array([1e4], np.float32), {})
    assert first[0] in selector.select(2, selector.pool, probe)
    selector.conclude(2, [first[0]])
    assert selector.demand(3) == (3, 3)


def test_divfl_pays_for_everyones_update_once(train):
    run = train(selector="divfl", downlink="selected", eval_every=0)
    assert run.ledger.total_bytes == (2 * 6 + 6 * 2 * 2 + 6) * run.weights.nbytes


def test_filfl_filters_out_harmful_updates():
    steps = {0: [1.2], 1: [-9], 2: [0.8], 3: [30], 4: [1]}
    steps = {client: np.array(step, np.float32) for client, step in steps.items()}
    kept = double_greedy([0, 3, 1, 2, 4], steps, probe_of(steps).loss_after)
    assert kept == [0, 2, 4]


def test_filfl_samples_from_the_kept_set_until_the_next_filter(enrol):
    selector = build_selector("filfl:4", enrol([10] * 6, 6, 2))
    probe = probe_of([[-50], [1], [1], [-50], [1], [1]])
    cohorts = [set(selector.select(number, selector.pool, probe)) for number in range(1, 5)]
    assert set().union(*cohorts) <= set(selector.kept) <= {1, 2, 4, 5}
    assert [selector.demand(number).uploads for number in range(1, 7)] == [6, 2, 2, 2, 6, 2]


def test_filfls_samples_are_training_samples_that_no_client_holds(train):
    hosted = train(selector="filfl", num_server_rounds=1).job.federation.data
    held = [np.r_[each.shard.train, each.shard.validation] for each in hosted.clients.values()]
    assert len(hosted.held_out) == 100
    assert not np.isin(hosted.held_out, np.concatenate(held)).any()


def test_filfl_is_refused_where_the_server_has_no_data(settings_of):
    sites = replace(simulated(settings_of()), data=None)
    with pytest.raises(SettingError, match=r"^selector=.*with sites it has none"):
        set_up(settings_of(selector="filfl"), sites)


def test_criticalfl_doubles_to_its_cap_and_halves_once_the_norms_level_off(enrol):
    selector = build_selector("criticalfl", enrol([10] * 40, 40, 4))
    sizes = []
    for number in range(1, 29):
        cohort = selector.select(number, selector.pool, None)
        sizes.append(len(cohort))
        for client in cohort:
            selector.observe(client, None, {"gradient_norm": 1.0})
        selector.conclude(number, [])
    assert sizes == [4, 8, 8, 16, 16, *[30] * 16, 15, 15, 8, 8, 4, 4, 4]


def test_criticalfls_signal_is_the_rate_times_the_squared_gradient(train):
    run = train(
        selector="criticalfl", criteria="", batch_size=64, num_server_rounds=1, **{"lambda": 0}
    )
    for reply in run.exchanges[0][1]:
        gradient = reply.update.view(np.float32) / 0.05
        assert reply.metrics["gradient_norm"] == pytest.approx(0.05 * gradient @ gradient, 1e-3)


def test_power_of_choice_trains_the_candidates_with_the_highest_loss(train):
    run = train(selector="power-of-choice:2.5", downlink="selected", eval_every=0)
    probes = [replies for _, replies in run.exchanges[:-1:2]]
    for replies, record in zip(probes, run.records, strict=True):
        ranked = sorted(replies, key=lambda reply: reply.metrics["objective"])
        assert len(ranked) == 5
        assert {str(reply.client) for reply in ranked[-2:]} == set(record["cohort"])
    assert run.ledger.total_bytes == (7 * (5 + 2) + 6) * run.weights.nbytes


def test_power_of_choice_draws_candidates_by_their_data(enrol):
    selector = build_selector("power-of-choice:1", enrol([10, 90], 2, 1))
    probe = SimpleNamespace(objectives=lambda clients: dict.fromkeys(clients.tolist(), 1.0))
    drawn = [1 in selector.select(number, selector.pool, probe) for number in range(1000)]
    assert np.mean(drawn) == pytest.approx(0.9, abs=0.03)


def oort_counts(selector, losses, rounds=60):
    counts = np.zeros(len(losses))
    for number in range(1, rounds + 1):
        for client in selector.select(number, selector.pool, None):
            counts[client] += 1
            selector.observe(client, None, {"rms_loss": losses[client]})
        selector.conclude(number, [])
    return counts


def test_oort_explores_everyone_then_favours_high_loss(enrol):
    counts = oort_counts(build_selector("oort", enrol([10] * 12, 12, 3)), [5] * 4 + [1] * 8)
    assert counts.min() >= 1
    assert counts[:4].min() > 2 * counts[4:].max()


@pytest.mark.parametrize(("spec", "shunned"), [("oort", True), ("oort:0", False)])
def test_oort_marks_down_a_slow_client(enrol, spec, shunned):
    enrolment = enrol([10] * 12, 12, 3, {"speed": [1] + [100] * 11})
    counts = oort_counts(build_selector(spec, enrolment), [5] * 4 + [1] * 8)
    assert (counts[0] <= 2) == shunned


def test_oorts_signal_is_the_root_mean_square_of_the_sample_losses(train):
    from harness import build_model

    run = train(selector="oort", num_server_rounds=1)
    (request, (reply, _)), hosted = run.exchanges[0], run.job.federation.data
    assert Work.RMS_LOSS in request.work[reply.client]
    dataset, rows = hosted.dataset, hosted.clients[reply.client].shard.train
    model = build_model("cnn", dataset.input_shape, 10, 0)
    x = torch.tensor(dataset.standardised(dataset.x_train[rows])).permute(0, 3, 1, 2)
    losses = -model(x).log_softmax(1).detach().numpy()[np.arange(len(rows)), dataset.y_train[rows]]
    assert reply.metrics["rms_loss"] == pytest.approx(np.sqrt(np.square(losses).mean()), 1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_lazy_greedy_picks_what_the_plain_one_does(seed):
    points = np.random.default_rng(seed).integers(6, size=(40, 3))
    distances = abs(points[:30, None] - points).sum(axis=2).astype(float)
    nearest, expected = np.full(40, np.inf), []
    for _ in range(30):
        totals = np.minimum(distances, nearest).sum(axis=1)
        totals[expected] = np.inf
        expected.append(int(totals.argmin()))
        nearest = np.minimum(nearest, distances[expected[-1]])
    assert greedy_facilities(distances, 99) == expected
