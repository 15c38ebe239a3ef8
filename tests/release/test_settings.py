"""The run-config keys and method names of the release. Later releases may add to them."""

import tomllib
from pathlib import Path

import pytest

import fedmoo_app

pytestmark = pytest.mark.slow

DEFAULTS = {
    "dataset": "digits",
    "data-dir": "",
    "label-column": "label",
    "model": "cnn",
    "partition": "iid",
    "num-partitions": 20,
    "samples-per-client": 0,
    "validation-fraction": 0.1,
    "n-ac": "auto",
    "n-sc": "auto",
    "plan-goal": "keep:0.99",
    "surrogate": "",
    "regressor": "",
    "pilot": False,
    "lambda": 0.1,
    "criteria": "l2:0.001",
    "reference-samples": 100,
    "scalarization": "weighted-sum",
    "objectives": "cross-entropy",
    "priorities": "1",
    "optimizer": "sgd",
    "learning-rate": 0.05,
    "learning-rate-decay": 1.0,
    "batch-size": 32,
    "local-epochs": 1,
    "num-server-rounds": 100,
    "selector": "cost-aware",
    "client-costs": "",
    "required-clients": "",
    "excluded-clients": "",
    "aggregator": "mean",
    "downlink": "broadcast",
    "codec": "float32",
    "downlink-codec": "float32",
    "budget-mb": 0.0,
    "target-accuracy": 0.0,
    "patience": 0,
    "eval-every": 10,
    "sites": "",
    "wait-timeout": 300.0,
    "round-timeout": 3600.0,
    "quorum": 0.5,
    "seed": 0,
    "device": "auto",
    "threads": 1,
    "output-dir": "",
    "resume": False,
    "tensorboard": False,
}
# Each number is the one that the name alone stands for.
METHODS = {
    "selector": [
        *("cost-aware", "uniform", "divfl", "filfl:5", "criticalfl:0.01"),
        *("power-of-choice:2", "oort:2"),
    ],
    "aggregator": ["mean", "momentum:0.8", "nesterov:0.9", "mgda:0.1", "qffl:1"],
    "codec": ["float32", "fedpaq:4", "dither:4", "topk:0.05"],
    "downlink-codec": ["float32", "fedpaq:4", "dither:4"],
    "downlink": ["broadcast", "selected"],
    "criteria": ["l2:0.001", "l1:0.0001", "proximal:0.05", "reference:1", "release_code:squares:1"],
    "objectives": ["cross-entropy", "class-weighted", "focal:2", "release_code:smoothed"],
    "scalarization": ["weighted-sum", "chebyshev:0.05"],
    "optimizer": ["sgd", "adam"],
    "client-costs": ["lognormal:1"],
    "device": ["auto", "cpu"],
}
REGRESSORS = ["scaling-law", "linear", "xgboost", "tree", "adaboost", "svm", "mlp"]


def released(config, keys=DEFAULTS):
    return {key: config.get(key) for key in keys}


def test_a_run_has_the_same_defaults(stored):
    """Two runs, so that neither plans and trains at full size, and each key is once left out."""
    counts = {"n-ac": 2, "n-sc": 1}
    data = {"dataset": str(stored / "data/shapes.npz"), "num-server-rounds": 1}
    assert released(fedmoo_app.run(counts)["config"]) == DEFAULTS | counts
    # With neither count set, this is the changelog's step.
    assert released(fedmoo_app.run(data, plan_scope="counts")["config"]) == DEFAULTS | data


def test_flwr_run_has_the_same_defaults():
    """The app declares `auto` for a key that a plan may set, so the run shows its default."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    app = project["tool"]["flwr"]["app"]
    assert all(app["config"][key] in (value, "auto") for key, value in DEFAULTS.items())
    assert released(fedmoo_app.FedMooStrategy(app["config"]).settings.as_config()) == DEFAULTS
    assert app["components"]["serverapp"] == "fedmoo_app.server_app:app"
    assert app["components"]["clientapp"] == "fedmoo_app.client_app:app"


@pytest.mark.parametrize(
    ("key", "spec"), [(key, spec) for key, specs in METHODS.items() for spec in specs]
)
def test_a_method_keeps_its_name_and_its_number(table, key, spec):
    config = table | {"reference-samples": 12}
    summary = fedmoo_app.run(config | {key: spec})
    assert (summary["config"][key], summary["rounds"]) == (spec, 2)
    name, _, number = spec.rpartition(":")
    if name and number[0].isdigit():
        bare = fedmoo_app.run(config | {key: name})
        assert bare["weights_sha256"] == summary["weights_sha256"]
        assert bare["cost"] == summary["cost"]


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("cnn", 8_179), ("lenet", 21_091), ("mlp", 33_155), ("resnet18", 11_178_051)],
)
def test_a_model_keeps_its_name_and_its_size(stored, model, parameters):
    paths = {"dataset": stored / "data/shapes.npz", "surrogate": stored / "surrogate.json"}
    plan = fedmoo_app.plan(paths, model=model, num_partitions=2)
    assert plan["inputs"]["parameters"] == parameters


@pytest.mark.parametrize(
    ("partition", "data", "names"),
    [
        ("iid", "visits.csv", ["0", "1", "2", "3"]),
        ("dirichlet:0.5", "visits.csv", ["0", "1", "2", "3"]),
        ("labels:home,ward/surgery", "visits.csv", ["0", "1", "2", "3"]),
        ("site:shift", "visits.csv", ["day", "night", "weekend"]),
        ("site", "sites", ["east", "north", "south"]),
    ],
)
def test_a_partition_keeps_its_name(stored, table, folder, partition, data, names):
    summary = fedmoo_app.run(table, partition=partition, dataset=stored / "data" / data, n_ac=3)
    clients = folder(summary["folder"]).json("clients.json")["clients"]
    assert [client["name"] for client in clients] == names


def test_the_built_in_datasets_keep_their_names():
    """Loading them would download them, so this reads the list in the error."""
    with pytest.raises(fedmoo_app.SettingError) as error:
        fedmoo_app.run(dataset="no-such-data")
    names = {"digits", "mnist", "fashion-mnist", "cifar10", "svhn", "stl10"}
    assert names <= set(str(error.value).replace(",", " ").split())


@pytest.fixture
def question(stored, table):
    return table | {"n-ac": "auto", "n-sc": "auto", "surrogate": stored / "surrogate.json"}


@pytest.mark.parametrize("goal", ["keep:0.9", "trade-off", "diminishing-returns", "best"])
def test_a_goal_keeps_its_name(question, goal):
    assert fedmoo_app.plan(question, plan_goal=goal)["goal"] == goal


@pytest.mark.parametrize("regressor", REGRESSORS)
def test_a_regressor_keeps_its_name(question, regressor):
    plan = fedmoo_app.plan(question, regressor=regressor)
    assert {each["regressor"] for each in plan["regressors"].values()} == {regressor}
