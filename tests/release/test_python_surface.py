"""The Python names of the releases. Later releases may add to them."""

import inspect

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy
from torch import nn

import fedmoo_app
from fedmoo_app import Demand, Selector
from fedmoo_app.kernels import compile_network

NAMES = {
    *("run", "plan", "load_model", "SavedModel", "FedMooStrategy", "Selector"),
    *("Enrolment", "Probe", "Demand", "Clients", "Cohort", "State", "Vector"),
    *("FedmooError", "SettingError", "DivergenceError"),
    # Added by ac60215.
    *("Task", "Schema", "Aggregator", "Contribution", "Correction", "Training", "Codec"),
}
# A default that is some function.
ANY = object()


def start(
    self,
    grid,
    initial_arrays=None,
    num_rounds=None,
    timeout=None,
    train_config=None,
    evaluate_config=None,
    evaluate_fn=None,
):
    """Too long for a lambda."""


SIGNATURES = {
    # The releases' default was local, which auto is without a cluster or several GPUs.
    "run": lambda config=None, *, engine="auto", nodes=0, log=ANY, **settings: 0,
    "plan": lambda config=None, *, x=None, y=None, **settings: 0,
    "load_model": lambda run_folder, *, model="": 0,
    "SavedModel.preprocess": lambda self, samples: 0,
    "SavedModel.probabilities": lambda self, samples: 0,
    "SavedModel.predict": lambda self, samples: 0,
    "SavedModel.evaluate": (
        lambda self, data, *, data_dir="", label_column="", site_folders=False: 0
    ),
    "FedMooStrategy": lambda run_config=None, *, log=ANY, should_stop=None: 0,
    "FedMooStrategy.start": start,
    "FedMooStrategy.configure_train": lambda self, server_round, arrays, config, grid: 0,
    "FedMooStrategy.aggregate_train": lambda self, server_round, replies: 0,
    "FedMooStrategy.configure_evaluate": lambda self, server_round, arrays, config, grid: 0,
    "FedMooStrategy.aggregate_evaluate": lambda self, server_round, replies: 0,
    "FedMooStrategy.summary": lambda self: 0,
    "Selector": lambda enrolment: 0,
    "Selector.enrol": lambda self: 0,
    "Selector.select": lambda self, server_round, present, probe: 0,
    "Selector.demand": lambda self, server_round: 0,
    "Selector.observe": lambda self, client, delta, metrics: 0,
    "Selector.conclude": lambda self, server_round, failed: 0,
    "Selector.state": lambda self: 0,
    "Selector.restore": lambda self, state: 0,
    "Selector.rng": lambda self, server_round: 0,
    "Selector.averaged": lambda self, clients: 0,
    "Selector.candidates": lambda self: 0,
    "Selector.drawn_uniformly": lambda self, clients, count, server_round: 0,
    "Selector.check_pool_fits": lambda self, name, most_clients: 0,
    "Probe.objectives": lambda self, clients: 0,
    "Probe.updates": lambda self, clients: 0,
    "Probe.loss_after": lambda self, step: 0,
    "Demand": lambda downloads, uploads: 0,
    "SettingError": lambda key, value, problem, example: 0,
}
ADDED_BY_AC60215 = {
    "run": lambda config=None, *, x=None, y=None, clients=None: 0,
    "plan": lambda config=None, *, clients=None: 0,
    "load_model": lambda run_folder, *, client=None, task="", **table_keys: 0,
    "SavedModel.export": lambda self, folder: 0,
    "Probe.bytes_if_selected": lambda self, clients: 0,
    "Task.read": lambda self, returned: 0,
    "Task.loss": lambda self, outputs, targets: 0,
    "Task.sums": lambda self, outputs, targets: 0,
    "Task.metrics": lambda self, sums: 0,
    "Task.predictions": lambda self, outputs: 0,
    "Task.probabilities": lambda self, outputs: 0,
    "Aggregator.reduce": lambda self, contributions: 0,
    "Aggregator.step": lambda self, update, decay: 0,
    "Aggregator.state": lambda self: 0,
    "Aggregator.restore": lambda self, state: 0,
    "Correction.correct": lambda self, training, loss, gradient: 0,
    "Correction.finish": lambda self, training: 0,
    "Correction.change": lambda self, contribution, mean: 0,
    "Correction.step": lambda self, update, mean: 0,
    "Codec.nbytes": lambda self, size: 0,
    "Codec.encode": lambda self, vector, rng: 0,
    "Codec.decode": lambda self, payload, size: 0,
}


def assert_accepts_the_calls_of(released, function):
    old, new = inspect.signature(released).parameters, inspect.signature(function).parameters
    assert old.keys() <= new.keys()
    for place, (name, parameter) in enumerate(old.items()):
        assert new[name].kind == parameter.kind, name
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            assert list(new).index(name) == place, name
        if parameter.default is ANY:
            assert new[name].default is not parameter.empty, name
        elif parameter.default is not parameter.empty:
            assert new[name].default == parameter.default, name
    for name in new.keys() - old.keys():
        added = new[name]
        is_variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert is_variadic or added.default is not added.empty, name


def test_the_names_are_exported():
    assert NAMES - set(fedmoo_app.__all__) == set()
    assert [name for name in NAMES if not hasattr(fedmoo_app, name)] == []


@pytest.mark.parametrize(("name", "released"), [*SIGNATURES.items(), *ADDED_BY_AC60215.items()])
def test_a_signature_accepts_the_same_calls(name, released):
    found = fedmoo_app
    for part in name.split("."):
        found = getattr(found, part)
    assert_accepts_the_calls_of(released, found)


def test_flower_finds_its_entry_points_and_a_strategy():
    from fedmoo_app import client_app, server_app

    assert isinstance(server_app.app, ServerApp)
    assert isinstance(client_app.app, ClientApp)
    strategy = fedmoo_app.FedMooStrategy({"lambda": 0.5})
    assert isinstance(strategy, Strategy)
    assert strategy.run_summary == {}


def test_a_demand_is_a_pair():
    demand = Demand(downloads=5, uploads=2)
    assert (demand.downloads, demand.uploads) == tuple(demand) == (5, 2)


def test_errors_keep_their_kinds(table):
    assert issubclass(fedmoo_app.FedmooError, Exception)
    assert issubclass(fedmoo_app.SettingError, fedmoo_app.FedmooError)
    assert issubclass(fedmoo_app.DivergenceError, fedmoo_app.FedmooError)
    with pytest.raises(fedmoo_app.SettingError, match="lambda"):
        fedmoo_app.run(table, lambda_=2)
    with pytest.raises(fedmoo_app.DivergenceError):
        fedmoo_app.run(table, learning_rate=1e6, criteria="", num_server_rounds=10)


def test_run_returns_the_summary_and_keywords_override_the_config(table, folder, tmp_path):
    lines = []
    summary = fedmoo_app.run(table, log=lines.append, lambda_=0.3, n_sc=3, output_dir=tmp_path)
    assert summary == folder(tmp_path).summary
    assert (summary["config"]["lambda"], summary["n_sc"], summary["n_ac"]) == (0.3, 3, 4)
    assert any(str(tmp_path) in line for line in lines)


def test_plan_takes_arrays(stored):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).normal(size=(60, 3)) + y[:, None]
    plan = fedmoo_app.plan(x=x, y=y, num_partitions=4, surrogate=stored / "surrogate.json")
    assert 1 <= plan["chosen"]["n_sc"] <= plan["chosen"]["n_ac"] <= 4
    assert plan["inputs"]["classes"] == 2


def test_a_saved_model_keeps_its_attributes(stored):
    model = fedmoo_app.load_model(str(stored / "runs/table"))
    assert isinstance(model, fedmoo_app.SavedModel)
    assert isinstance(model.module, nn.Module)
    assert not model.module.training
    assert model.label_column == "outcome"
    assert model.class_names == ("home", "surgery", "ward")
    assert model.feature_names == ("age", "pulse", "shift=day", "shift=night", "shift=weekend")
    by_name = model.probabilities({"shift": ["night"], "pulse": [80], "age": [50]})
    np.testing.assert_array_equal(by_name, model.probabilities(np.array([[50.0, 80, 0, 1, 0]])))


@pytest.fixture
def run_selector(table, monkeypatch):
    def run(selector, **settings):
        monkeypatch.setattr("release_code.Own", selector, raising=False)
        return fedmoo_app.run(table, selector="release_code:Own", **settings)

    return run


def test_a_selector_knows_the_clients(run_selector, folder, tmp_path):
    made = []

    class Own(Selector):
        def select(self, server_round, present, probe):
            made.append(self)
            return self.averaged(present[:2])

    costs = tmp_path / "costs.csv"
    rows = [f"{n},{n + 1},{10 * (n + 1)},{100 * (n + 1)},{1 - n / 8}\n" for n in range(4)]
    costs.write_text("client,price,bandwidth,speed,availability\n" + "".join(rows))
    summary = run_selector(Own, client_costs=costs, n_ac=3, required_clients="2")

    selector, clients = made[0], folder(summary["folder"]).json("clients.json")["clients"]
    enrolment, counts = selector.enrolment, np.array([each["label_counts"] for each in clients])
    assert isinstance(enrolment, fedmoo_app.Enrolment)
    assert (enrolment.n_ac, enrolment.n_sc) == (3, 2)
    assert list(enrolment.roster.names) == ["0", "1", "2", "3"]
    assert enrolment.roster.label_counts.tolist() == counts.tolist()
    assert enrolment.roster.sizes.tolist() == counts.sum(axis=1).tolist()
    assert enrolment.costs.price.tolist() == [1, 2, 3, 4]
    assert enrolment.costs.bandwidth.tolist() == [10, 20, 30, 40]
    assert enrolment.costs.speed.tolist() == [100, 200, 300, 400]
    assert enrolment.costs.availability.tolist() == [1, 0.875, 0.75, 0.625]
    assert selector.pool.tolist() == [n for n, each in enumerate(clients) if each["enrolled"]]
    assert 2 in selector.pool
    assert selector.demand(1) == Demand(2, 2)
    assert selector.state() == {}
    assert isinstance(selector.rng(1), np.random.Generator)
    assert selector.rng(1).random() == selector.rng(1).random() != selector.rng(2).random()
    sizes = counts.sum(axis=1)[[0, 3]]
    shares = dict(zip([0, 3], sizes / sizes.sum(), strict=True))
    assert selector.averaged(np.array([0, 3])) == pytest.approx(shares)


def test_a_selector_probes_observes_and_resumes(run_selector, folder, tmp_path):
    calls, probed, observed = [], {}, {}

    class Own(Selector):
        def enrol(self):
            return np.array([3, 1, 0])

        def demand(self, server_round):
            return Demand(3, 3)

        def select(self, server_round, present, probe):
            calls.append(("select", server_round, present.tolist()))
            probed.update(objectives=probe.objectives(present), updates=probe.updates(present))
            return {1: 1.0}

        def observe(self, client, delta, metrics):
            observed.update(client=client, delta=delta.copy(), loss=metrics["train_loss"])

        def conclude(self, server_round, failed):
            calls.append(("conclude", server_round, list(failed)))

        def state(self):
            return {"word": "kept", "array": np.arange(3)}

        def restore(self, state):
            calls.append(("restore", state["word"], state["array"].tolist()))

    settings = {"n_ac": 3, "model": "release_code:frozen", "output_dir": tmp_path, "resume": True}
    run_selector(Own, num_server_rounds=1, **settings)
    before = folder(tmp_path).weights
    summary = run_selector(Own, num_server_rounds=2, **settings)
    after = folder(tmp_path).weights

    assert calls == [
        *(("select", 1, [0, 1, 3]), ("conclude", 1, []), ("restore", "kept", [0, 1, 2])),
        *(("select", 2, [0, 1, 3]), ("conclude", 2, [])),
    ]
    assert probed["objectives"].keys() == probed["updates"].keys() == {0, 1, 3}
    assert all(0 < loss < 10 for loss in probed["objectives"].values())
    assert observed["client"] == 1
    assert observed["loss"] == folder(tmp_path).rounds[-1]["clients"]["1"]["train_loss"]

    update = probed["updates"][1]
    assert update.parameters.dtype == update.buffers.dtype == np.float32
    assert update.parameters.shape == (summary["parameters"],)
    np.testing.assert_array_equal(update.parameters, observed["delta"])
    trainable = ["1.weight", "1.bias", "3.weight", "4.bias", "6.weight", "6.bias"]
    change = np.concatenate([(after[name] - before[name]).ravel() for name in trainable])
    np.testing.assert_allclose(update.parameters, change, atol=1e-6)
    # Frozen parameters never change, so it is open whether `buffers` has zeros for them.
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    buffers = [f"{layer}.{name}" for layer in (1, 4) for name in statistics]
    change = np.concatenate([(after[name] - before[name]).ravel() for name in buffers])
    np.testing.assert_allclose(update.buffers[update.buffers != 0], change, atol=1e-6)


def test_compile_network_agrees_with_autograd():
    assert_accepts_the_calls_of(lambda model, input_shape: 0, compile_network)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 5)]
    model = nn.Sequential(*layers)
    assert compile_network(nn.Sequential(*layers, nn.BatchNorm1d(5)), (3, 32, 32)) is None
    network = compile_network(model, (3, 32, 32))

    x, y = torch.randn(4, 3, 32, 32), torch.tensor([0, 4, 2, 2])
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)
    in_logits, *gradients = torch.autograd.grad(loss, [logits, *model.parameters()])
    expected = nn.utils.parameters_to_vector(gradients).numpy()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    pixels = x.permute(0, 2, 3, 1).contiguous().numpy()

    np.testing.assert_allclose(network.logits(weights, pixels), logits.detach().numpy(), atol=1e-5)
    out = np.empty_like(weights)
    assert network.cross_entropy_gradient(weights, pixels, y.numpy(), out) == pytest.approx(
        loss.item(), abs=1e-5
    )
    np.testing.assert_allclose(out, expected, atol=1e-5)
    out = np.empty_like(weights)
    network.gradient(weights, pixels, in_logits.numpy(), out)
    np.testing.assert_allclose(out, expected, atol=1e-5)
