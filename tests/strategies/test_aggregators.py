import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, minimize

from fedmoo_app.strategies.aggregators import AGGREGATORS, build_aggregator
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.aggregators.reducers import minimum_norm_weights


def aggregator_of(spec, size=2):
    return build_aggregator(spec, [(size,)])


def step(aggregator, deltas, weights=None, losses=None, steps=None):
    steps = steps or [1 + client for client in range(len(deltas))]
    reducer = aggregator.new_reducer()
    for client, delta in enumerate(np.array(deltas, np.float32)):
        weight = weights[client] if weights else 1 / len(deltas)
        loss = losses[client] if losses else 1.0
        reducer.add(Contribution(client, weight, delta, loss, steps[client], 0.1))
    return aggregator.step(reducer.result(1.0), 1.0)


def test_mean_is_the_weighted_sum():
    assert step(aggregator_of("mean"), [[4, 0], [0, 8]], [0.75, 0.25]).tolist() == [3, 2]


def test_momentum_by_hand():
    momentum = aggregator_of("momentum:0.5")
    steps = [step(momentum, [delta]).tolist() for delta in ([4, 0], [0, 2], [1, 1])]
    assert steps == [[4, 0], [2, 2], [2, 2]]


@pytest.mark.parametrize("q", [0.0, 1.0, 5.0])
def test_qffl_equals_flowers_qfedavg(q):
    from flwr.serverapp.strategy.qfedavg import compute_delta_and_h

    deltas, losses = np.random.default_rng(0).normal(0, 0.1, (3, 5)), [0.5, 2.0, 1.2]
    parts = [
        compute_delta_and_h([np.zeros(5)], [delta.copy()], q, 1 / 0.1, loss)
        for delta, loss in zip(deltas, losses, strict=True)
    ]
    expected = -sum(delta[0] for delta, _ in parts) / sum(h for _, h in parts)
    found = step(aggregator_of(f"qffl:{q}", 5), deltas, losses=losses)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("epsilon", [0.0, 0.1, 1.0])
def test_mgda_finds_the_shortest_allowed_combination(epsilon):
    deltas = np.array([[3.0, 0, 1], [1, 0.2, 0.3], [-1, 2, 0]])
    lengths = np.linalg.norm(deltas, axis=1)
    grid = np.array([(a, b, 300 - a - b) for a in range(301) for b in range(301 - a)]) / 300
    allowed = grid[np.abs(grid - 1 / 3).max(axis=1) <= epsilon + 1e-9]
    combinations = allowed @ (deltas / lengths[:, None])
    shortest = combinations[np.linalg.norm(combinations, axis=1).argmin()]
    found = step(aggregator_of(f"mgda:{epsilon}", 3), deltas)
    np.testing.assert_allclose(found / lengths.mean(), shortest, atol=0.005)


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_discarded_round_leaves_no_trace(name):
    disturbed, fresh = aggregator_of(name), aggregator_of(name)
    disturbed.new_reducer().add(Contribution(0, 1.0, np.array([9, 9], np.float32), 7.0))
    assert np.array_equal(step(disturbed, [[1, 2], [3, 1]]), step(fresh, [[1, 2], [3, 1]]))


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_reducer_says_truly_whether_it_needs_only_the_sum(name):
    apart = step(aggregator_of(name), [[4, 0], [0, 8]], [0.75, 0.25], [0.5, 2.0])
    summed = step(aggregator_of(name), [[3, 2]], [1.0])
    assert np.allclose(apart, summed) == aggregator_of(name).needs_only_sum()


def test_mgda_without_slack_takes_the_weighted_direction_at_the_weighted_length():
    # The two directions lie in different blocks of a long vector.
    deltas = np.zeros((2, 100_000))
    deltas[0, 0], deltas[1, -1] = 4, 8
    found = step(aggregator_of("mgda:0", 100_000), deltas, [0.75, 0.25])
    assert found[[0, -1]] == pytest.approx([0.75 * 5, 0.25 * 5])


@pytest.mark.parametrize("name", ["adam", "yogi", "adagrad"])
def test_adaptive_aggregators_equal_flowers(name, monkeypatch):
    from flwr.app import Array, ArrayRecord
    from flwr.serverapp import strategy

    theirs, ours = (
        getattr(strategy, f"Fed{name.title()}")(eta=0.03),
        aggregator_of(f"{name}:0.03", 5),
    )
    weights = np.zeros(5)
    theirs.current_arrays = {"w": weights}
    for number, deltas in enumerate(np.random.default_rng(0).normal(0, 0.05, (6, 3, 5)), start=1):
        mean = ArrayRecord({"w": Array(theirs.current_arrays["w"] + deltas.mean(axis=0))})
        monkeypatch.setattr(strategy.FedAvg, "aggregate_train", lambda *_, mean=mean: (mean, None))
        expected = theirs.aggregate_train(number, [])[0]["w"].numpy()
        theirs.current_arrays, weights = {"w": expected}, weights + step(ours, deltas)
        np.testing.assert_allclose(weights, expected, atol=1e-6)


def test_fednova_by_hand():
    """Both clients go 2 a step, and the mean client takes 0.75 * 1 + 0.25 * 5 steps."""
    found = step(aggregator_of("fednova"), [[2, 0], [0, 10]], [0.75, 0.25], steps=[1, 5])
    assert found.tolist() == [2 * 0.75 * 2, 2 * 0.25 * 2]


def test_a_step_counts_for_as_far_as_momentum_carries_it(train):
    local = train(momentum=0.5, batch_size=10, num_server_rounds=1).server.model.local
    assert local.steps_counted(np.array([10, 30])).tolist() == [1, 1 + 1.5 + 1.75]


def test_qffl_takes_each_rounds_own_rate(train):
    run = train(aggregator="qffl:1", learning_rate_decay=0.5, n_sc=1, num_server_rounds=2)
    (reply,) = run.exchanges[1][1]
    delta = reply.update.view(np.float32)
    expected = delta / (1 + (delta @ delta) / 0.025 / reply.metrics["objective"])
    np.testing.assert_allclose(run.models[1] - run.models[0], expected, atol=1e-7)


@pytest.mark.parametrize(("count", "epsilon"), [(5, 1.0), (40, 0.01), (40, 0.1)])
def test_mgdas_weights_are_as_good_as_a_general_solvers(count, epsilon):
    rng = np.random.default_rng(count)
    directions = rng.normal(size=(count, 30)) + rng.normal(size=30)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    gram, shares = directions @ directions.T, rng.dirichlet(np.ones(count))
    bounds = Bounds((shares - epsilon).clip(0), shares + epsilon)
    best = minimize(
        lambda w: w @ gram @ w,
        shares,
        method="SLSQP",
        bounds=bounds,
        constraints=LinearConstraint(np.ones(count), 1, 1),
        options={"ftol": 1e-12, "maxiter": 500},
    )
    found = minimum_norm_weights(gram, shares, epsilon)
    assert found.sum() == pytest.approx(1) and min(np.min(bounds.residual(found)), 0) == 0
    assert found @ gram @ found == pytest.approx(best.fun, abs=1e-7)


def test_muon_steps_as_torchs_does():
    layer = torch.nn.Parameter(torch.zeros(6, 20))
    theirs = torch.optim.Muon([layer], lr=0.05, momentum=0.8, weight_decay=0)
    ours, weights = build_aggregator("muon:0.1", [(6, 4, 5), (3,)]), np.zeros(123)
    for update in np.random.default_rng(0).normal(size=(4, 123)).astype(np.float32):
        layer.grad = -torch.tensor(update[:120]).view(6, 20)
        theirs.step()
        moved = ours.step(update, 0.5)
        weights += moved
        # Torch iterates in bfloat16.
        np.testing.assert_allclose(weights[:120], layer.detach().flatten(), atol=0.002)
        assert np.linalg.norm(moved[120:]) == pytest.approx(0.3 * 0.05)
    assert abs(weights).max() > 0.04
