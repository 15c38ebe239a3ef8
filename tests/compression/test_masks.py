"""An app's own floating-point masks, and the updates that look a little like them."""

import collections
import itertools

import numpy as np
import pytest
from flwr.serverapp import strategy
from legacy_apps import legacy_app, legacy_strategy, run_legacy
from wire_grid import (
    WireGrid,
    arrays_of,
    client_app,
    distance,
    exchange,
    gradient,
    model,
    record,
    stepped,
)

from fedmoo_app import CompressedGrid, FedmooError, compression_mod
from fedmoo_app.codecs.arrays import masks
from fedmoo_app.codecs.arrays.tensors import Form, Tensor
from fedmoo_app.compression.records import payload_in

WAY = distance(model(), model(1))


def masking(size, nodes=3, is_star=False, share=lambda node: node / 11, train=stepped):
    """Pairs of nodes add masks that cancel in the average with these shares, as FedAvg's do."""
    rounds = collections.Counter()

    def masked(arrays, node):
        rounds[node] += 1
        arrays = train(arrays, node)
        for other in [10] if is_star and node != 10 else range(10, 10 + nodes):
            mask = model(10_000 * rounds[node] + 100 * min(node, other) + max(node, other))
            factor = float(size * np.sign(node - other) / share(node))
            arrays = {name: each + factor * mask[name] for name, each in arrays.items()}
        return arrays

    return masked


def run(grid, rounds, made=None, start=1):
    made = made or strategy.FedAvg(fraction_evaluate=0)
    result = made.start(grid, record({k: start * v for k, v in model().items()}), rounds)
    return arrays_of(result.arrays), len(result.train_metrics_clientapp)


def unmasked(rounds, made=None, start=1, nodes=3):
    return run(WireGrid(client_app(), nodes), rounds, made, start)[0]


@pytest.mark.parametrize(
    ("size", "start", "budget"),
    [
        *((size, 1, ()) for size in (0.1, 1.0, 2.5, 10.0, 1e4)),
        *((size, 0, ()) for size in (1.0, 1e3)),
        *((size, 1, (0.5, 40)) for size in (0.1, 0.3, 1.0)),
        (0.3, 1, (0.5,)),
    ],
)
def test_an_apps_own_masks_still_cancel(size, start, budget, caplog):
    found, rounds = run(
        CompressedGrid(WireGrid(client_app(masking(size)), 3), *budget), 6, None, start
    )
    assert rounds == 6 and distance(found, unmasked(6, None, start)) < 0.012 * WAY
    assert ("cancel each other" in caplog.text) == (len(budget) == 2)


@pytest.mark.parametrize("budget", [(), (1.0, 40)])
@pytest.mark.parametrize(
    ("nodes", "is_star", "size"), [(3, False, 0.1), (3, False, 1), (6, True, 1)]
)
def test_masks_cancel_for_a_strategy_that_does_more_than_average(nodes, is_star, size, budget):
    def made():
        return strategy.FedAdagrad(fraction_evaluate=0, eta=0.003, tau=0.003)

    # The shares are unequal, and the server is not told them.
    inner = WireGrid(client_app(masking(size, nodes, is_star)), nodes)
    found, rounds = run(CompressedGrid(inner, *(each * nodes for each in budget)), 4, made())
    assert rounds == 4 and distance(found, unmasked(4, made(), nodes=nodes)) < 0.003 * WAY


def test_one_mask_that_is_large_enough_to_be_exact_cancels_the_small_ones():
    grid = CompressedGrid(WireGrid(client_app(masking(2, 6, is_star=True)), 6))
    assert distance(run(grid, 4)[0], unmasked(4, nodes=6)) < 0.012 * WAY


def test_under_central_noise_masked_replies_get_steps_that_tell_nothing_of_the_updates():
    def requests(rate):
        train = masking(1, share=lambda _: 1, train=lambda own, node: stepped(own, node, rate))
        inner, sent = WireGrid(client_app(train), 3), []
        inner.on_request = lambda each: sent.append(payload_in(each.content)) or each
        grid, weights = CompressedGrid(inner), model()
        for number in range(3):
            exchange(grid, weights)
            weights = stepped(weights, 20 + number)
        return sent

    assert requests(0.02) == requests(0.001)


@pytest.mark.parametrize("is_star", [False, True])
@pytest.mark.parametrize("rounds", [1, 5])
def test_a_budget_that_would_spoil_the_masks_is_refused(rounds, is_star):
    inner = WireGrid(client_app(masking(1, is_star=is_star)), 3)
    with pytest.raises(FedmooError, match="budget_mb is too small for them"):
        run(CompressedGrid(inner, 0.04, rounds), rounds)
    assert len(inner.requests) == 3


def test_a_legacy_server_cannot_swallow_that_refusal():
    inner = WireGrid(legacy_app(compression_mod, train=masking(1, 4, share=lambda _: 1)))
    with (
        pytest.raises(FedmooError, match="too small for them"),
        CompressedGrid(inner, 0.13, 3) as grid,
    ):
        run_legacy(grid, legacy_strategy([]), 3)


@pytest.mark.parametrize("budget_mb", [0.2, 0.23, 0.26])
def test_a_budget_ends_a_masked_run_after_a_whole_round(budget_mb):
    inner = WireGrid(client_app(masking(1, is_star=True)), 3)
    found, rounds = run(CompressedGrid(inner, budget_mb, 8), 8)
    assert 2 <= rounds < 8 and distance(found, unmasked(rounds)) < 0.012 * WAY
    assert sum(inner.requests + inner.replies) <= 1e6 * budget_mb


@pytest.mark.parametrize("size", [1, 100])
def test_a_budget_ends_a_masked_legacy_run_after_a_whole_round(size):
    models, expected = [], []
    app = legacy_app(compression_mod, train=masking(size, 4, share=lambda _: 1))
    run_legacy(
        CompressedGrid(WireGrid(app), 0.45 if size == 1 else 1.1, 6), legacy_strategy(models), 6
    )
    run_legacy(WireGrid(legacy_app()), legacy_strategy(expected), 6)
    rounds = np.count_nonzero([distance(*pair) for pair in itertools.pairwise(models)])
    assert 2 <= rounds < 6 and distance(models[-1], expected[rounds]) < 0.02 * WAY


def test_a_tight_budget_takes_noise_that_does_not_cancel():
    def noisy(arrays, node):
        return {k: v + 0.3 * rng.normal(0, 0.1, v.shape) for k, v in stepped(arrays, node).items()}

    rng, inner = np.random.default_rng(0), WireGrid(client_app(noisy), 3)
    assert run(CompressedGrid(inner, 0.06, 5), 5)[1] == 5


def test_a_tight_budget_takes_updates_that_cancel_at_an_optimum():
    def opposed(arrays, node):
        return {k: v + (node - 10.5) / node * gradient(3)[k] for k, v in arrays.items()}

    assert run(CompressedGrid(WireGrid(client_app(opposed), 2), 0.04, 5), 1)[1] == 1


RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(300, 200))
LOW_RANK = RNG.normal(size=(300, 16)) @ RNG.normal(size=(16, 200))
WEIGHTS = RNG.normal(size=(300, 200))
CHANGES = {
    "normal": (NORMAL, True),
    "a vector": (NORMAL.ravel(), True),
    "two rows": (NORMAL.reshape(2, -1), True),
    "uniform": (RNG.random((300, 200)), True),
    "Laplace": (RNG.laplace(size=(300, 200)), True),
    "constant": (np.ones((300, 200)), True),
    "over an update": (NORMAL + LOW_RANK / 20, True),
    "a gradient": (LOW_RANK, False),
    "Adam's first step": (np.sign(LOW_RANK), False),
    "an embedding's rows": (NORMAL * (np.arange(300) % 3 == 0)[:, None], False),
    "weight decay": (NORMAL - WEIGHTS, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_white_noise_is_told_from_training(name):
    change, is_white = CHANGES[name]
    weights = Tensor(Form("float64", change.shape, ""), WEIGHTS.ravel().view(np.uint8))
    assert masks.is_white(change.ravel().__getitem__, weights) == is_white
