import numpy as np
import pytest

from fedmoo_app.strategies.aggregators import AGGREGATORS, build_aggregator
from fedmoo_app.strategies.aggregators.reducers import Contribution


def aggregator_of(spec, size=2):
    return build_aggregator(spec, size, learning_rate=0.1)


def step(aggregator, deltas, weights=None, losses=None):
    reducer = aggregator.new_reducer()
    for client, delta in enumerate(np.array(deltas, np.float32)):
        weight = weights[client] if weights else 1 / len(deltas)
        reducer.add(Contribution(client, weight, delta, losses[client] if losses else 1.0))
    return aggregator.optimizer.step(reducer.result(1.0))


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
    assert np.allclose(apart, summed) == aggregator_of(name).new_reducer().needs_only_sum


def test_mgda_without_slack_takes_the_weighted_direction_at_the_weighted_length():
    # The two directions lie in different blocks of a long vector.
    deltas = np.zeros((2, 100_000))
    deltas[0, 0], deltas[1, -1] = 4, 8
    found = step(aggregator_of("mgda:0", 100_000), deltas, [0.75, 0.25])
    assert found[[0, -1]] == pytest.approx([0.75 * 5, 0.25 * 5])
