"""Flower's own strategies, wrappers and mods, with and without the two lines."""

import contextlib
import gc
import json
import logging
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import (
    LegacyContext,
    ServerConfig,
)
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy
from legacy_apps import legacy_app, legacy_strategy, run_legacy
from wire_grid import (
    WireGrid,
    arrays_of,
    client_app,
    distance,
    echo_app,
    exchange,
    model,
    record,
    stepped,
)

from fedmoo_app import CompressedGrid, compression_mod

NO_EVALUATION = {"fraction_evaluate": 0.0}
ADAPTIVE = {"eta": 0.003, **NO_EVALUATION}
STRATEGIES = {
    "FedAvg": NO_EVALUATION,
    "FedAvgM": {"server_momentum": 0.5, **NO_EVALUATION},
    "FedProx": {"proximal_mu": 0.1, **NO_EVALUATION},
    "FedAdam": ADAPTIVE,
    "FedYogi": ADAPTIVE,
    "FedAdagrad": ADAPTIVE,
    "FedMedian": NO_EVALUATION,
    "FedTrimmedAvg": {"beta": 0.25, **NO_EVALUATION},
    "Krum": NO_EVALUATION,
    "MultiKrum": {"num_nodes_to_select": 3, **NO_EVALUATION},
    "Bulyan": NO_EVALUATION,
    "QFedAvg": {"client_learning_rate": 0.5, **NO_EVALUATION},
}


def trained(made, grid, rounds=5):
    return arrays_of(made.start(grid, record(model()), rounds).arrays)


def progress(arrays):
    """The share of the way to the common optimum that the model has come."""
    start, optimum = model()["w1"], model(1)["w1"]
    return float(
        ((arrays["w1"] - start) * (optimum - start)).sum() / ((optimum - start) ** 2).sum()
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_learns_as_before_on_fewer_bytes(name):
    grid = CompressedGrid(WireGrid(client_app()))
    plain, coded = (
        trained(getattr(strategy, name)(**STRATEGIES[name]), each, 4)
        for each in (WireGrid(client_app()), grid)
    )
    assert progress(coded) == pytest.approx(progress(plain), rel=0.1)
    assert distance(coded, plain) < 0.05 * distance(model(), model(1))
    assert grid.traffic.factor > 8
    assert [(k, v.dtype, v.shape) for k, v in coded.items()] == [
        (k, v.dtype, v.shape) for k, v in plain.items()
    ]


def test_fedavg_takes_a_thirtieth_and_the_count_is_that_of_the_wire(caplog):
    plain, inner = WireGrid(client_app()), WireGrid(client_app())
    grid = CompressedGrid(inner)
    expected, found = (trained(strategy.FedAvg(), each, 12) for each in (plain, grid))
    assert progress(found) == pytest.approx(progress(expected), rel=0.02)
    traffic = grid.traffic
    assert (traffic.down_bytes, traffic.up_bytes) == (sum(inner.requests), sum(inner.replies))
    assert traffic.plain_down_bytes == sum(plain.requests)
    assert traffic.plain_up_bytes == sum(plain.replies)
    assert traffic.factor > 30
    # A training message follows an evaluation of the same model.
    assert max(inner.requests[8::8]) < 250 < min(inner.requests[4::8])
    caplog.clear()
    with caplog.at_level(logging.INFO, "flwr"):
        gc.disable()
        del grid
        gc.enable()
    assert caplog.messages == [f"fedmoo sent {traffic}."]


@pytest.mark.parametrize(("name", "is_coarse"), [("FedAvgM", True), ("FedMedian", False)])
def test_uploads_are_coarse_only_for_a_strategy_that_averages_them(name, is_coarse):
    inner = WireGrid(client_app())
    trained(getattr(strategy, name)(**STRATEGIES[name]), CompressedGrid(inner), 4)
    assert (inner.replies[-1] < 0.6 * inner.replies[0]) == is_coarse


def test_nodes_that_are_sampled_in_part_all_get_the_same_model():
    seen = []
    grid = CompressedGrid(WireGrid(client_app(seen=seen), 9))
    found = trained(strategy.FedAvg(0.34, 0.0), grid, 10)
    assert progress(found) == pytest.approx(1 - 0.98**10, rel=0.05)
    assert all(distance(seen[n], seen[n - n % 3]) == 0 for n in range(30))
    assert grid.traffic.factor > 10


@pytest.mark.parametrize("name", ["FedXgbBagging", "FedXgbCyclic"])
def test_boosted_trees_pass_exactly(name):
    def grown(content, context):
        trees = [{"id": 0, "splits": list(range(context.node_id, 900))}]
        counts = {"num_trees": "1", "num_parallel_tree": "1"}
        own = {"gbtree_model_param": counts, "iteration_indptr": [0, 1], "tree_info": [0]}
        text = json.dumps({"learner": {"gradient_booster": {"model": own | {"trees": trees}}}})
        arrays = ArrayRecord([np.frombuffer(text.encode(), np.uint8)])
        return RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})

    models, grid = [], CompressedGrid(WireGrid(echo_app(grown), 2))
    for each in (WireGrid(echo_app(grown), 2), grid):
        random.seed(0)
        result = getattr(strategy, name)().start(each, ArrayRecord([np.empty(0, np.uint8)]), 3)
        booster = json.loads(result.arrays["0"].numpy().tobytes())["learner"]["gradient_booster"]
        models.append(sorted(tree["splits"] for tree in booster["model"]["trees"]))
    assert models[0] == models[1] and grid.traffic.factor > 1.5


@pytest.mark.parametrize(
    ("side", "kind", "mod"),
    [
        ("Server", "Fixed", None),
        ("Server", "Adaptive", None),
        ("Client", "Fixed", fixedclipping_mod),
        ("Client", "Adaptive", adaptiveclipping_mod),
    ],
)
def test_flowers_central_privacy_works_as_before(side, kind, mod):
    wrapper = getattr(strategy, f"DifferentialPrivacy{side}Side{kind}Clipping")
    norm = {"clipping_norm": 0.2} if kind == "Fixed" else {"clipped_count_stddev": 0.01}
    app, found = client_app(mods=[compression_mod, *filter(None, [mod])]), []
    for grid in (WireGrid(app), CompressedGrid(WireGrid(app))):
        made = wrapper(strategy.FedAvg(**NO_EVALUATION), 0.01, num_sampled_clients=4, **norm)
        found.append(progress(trained(made, grid, 3)))
    assert found[1] == pytest.approx(found[0], rel=0.1) and grid.traffic.factor > 5


@pytest.mark.parametrize("budget", [{}, {"budget_mb": 0.12, "num_rounds": 20}])
def test_rounding_never_takes_a_clipped_update_beyond_its_norm(budget):
    def train(arrays, node):
        # A tensor without negative values would otherwise be sent exactly.
        return stepped(arrays, node) | {"gate": np.abs(arrays["gate"])}

    start = model() | {"gate": np.linspace(-1e-5, 1, 5000, dtype=np.float32)}
    app = client_app(train, [compression_mod, fixedclipping_mod])
    made = strategy.DifferentialPrivacyClientSideFixedClipping(strategy.FedAvg(), 1.0, 0.1, 4)
    grid = CompressedGrid(WireGrid(app), **budget)
    for reply in grid.send_and_receive(
        made.configure_train(1, record(start), ConfigRecord(), grid)
    ):
        found = arrays_of(reply.content["arrays"])
        norm = np.sqrt(sum(np.square(found[k] - start[k], dtype=float).sum() for k in start))
        assert 0.03 < norm <= 0.1


def test_local_privacy_sees_plain_arrays_and_its_noise_arrives():
    noisy = LocalDpMod(clipping_norm=1.0, sensitivity=0.002, epsilon=1.0, delta=1e-5)
    grid = CompressedGrid(WireGrid(client_app(mods=[compression_mod, noisy]), 1))
    found = model()
    for _ in range(3):
        found = arrays_of(exchange(grid, last := found)[10].content["arrays"])
    deviation = 0.002 * np.sqrt(2 * np.log(1.25e5))
    assert (found["w1"] - stepped(last, 10)["w1"]).std() == pytest.approx(deviation, rel=0.06)


def test_a_privacy_mod_before_compression_mod_fails_and_names_the_order():
    noisy = LocalDpMod(clipping_norm=1.0, sensitivity=0.01, epsilon=1.0, delta=1e-5)
    grid = CompressedGrid(WireGrid(client_app(mods=[noisy, compression_mod]), 1))
    assert "compression_mod as the first of its mods" in exchange(grid, model())[10].error.reason


@pytest.mark.parametrize("budget", [{}, {"budget_mb": 0.2, "num_rounds": 8}])
def test_a_legacy_app_runs_inside_a_main_function(budget):
    models, inner = [], WireGrid(legacy_app(compression_mod))
    with CompressedGrid(inner, **budget) as grid:
        run_legacy(grid, legacy_strategy(models), 8)
    assert progress(models[-1]) == pytest.approx(1 - 0.98**8, rel=0.05)
    assert grid.traffic.factor > 15
    assert not budget or 160_000 < sum(inner.requests + inner.replies) <= 200_000
    # No round's updates were scaled down to fit.
    assert min(np.diff([progress(each) for each in models]) / 0.98 ** np.arange(8)) > 0.018


def test_a_legacy_app_keeps_its_budget_in_any_order_of_its_threads():
    models, inner = [], WireGrid(legacy_app(compression_mod))
    run_legacy(grid := CompressedGrid(inner, 0.3, 4), legacy_strategy(models), 4, threads=4)
    assert grid.traffic.total_bytes == sum(inner.requests + inner.replies) <= 300_000
    assert len(inner.replies) == 1 + 4 * 8


@pytest.mark.parametrize(
    ("budget_mb", "advice"),
    [(0.05, "initial_parameters"), (0.08, "cannot pay for the first round.*after 0.06")],
)
def test_a_legacy_apps_starting_model_is_within_the_budget(budget_mb, advice, caplog):
    inner = WireGrid(legacy_app(compression_mod))
    with contextlib.suppress(ValueError):
        run_legacy(CompressedGrid(inner, budget_mb, 1), legacy_strategy([]), 1)
    assert re.search(f"fedmoo: .*{advice}", caplog.text) and len(inner.requests) == 1


def test_secure_aggregation_gets_compressed_downloads_and_its_own_uploads():
    models = []
    made = legacy_strategy(
        models, initial_parameters=ndarrays_to_parameters(list(model().values())), **NO_EVALUATION
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(3), made)
    inner = WireGrid(legacy_app(compression_mod, secaggplus_mod))
    with CompressedGrid(inner) as grid:
        DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=2))(grid, context)
    assert progress(models[-1]) == pytest.approx(1 - 0.98**3, rel=0.05)
    assert grid.traffic.down_bytes < grid.traffic.plain_down_bytes / 4


def test_neither_side_needs_torch_or_ray():
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "ray", "scipy", "sklearn"]))
from fedmoo_app import ClientCodec, ServerCodec
assert "flwr" not in sys.modules
from fedmoo_app import CompressedGrid, compression_mod
print(*{name.split(".")[1] for name in sys.modules if name.startswith("fedmoo_app.")})
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert set(printed.split()) == {"base", "codecs", "compression"}
