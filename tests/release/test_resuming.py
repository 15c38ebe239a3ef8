"""The release's checkpoints go on as if nothing had happened, and new runs keep its keys."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from safetensors.numpy import load_file
from torch import nn

import fedmoo_app
from fedmoo_app.client_app import app as client_app

CLOCK_AND_PLACE = {
    "seconds",
    "site_seconds",
    "seconds_per_round",
    "folder",
    "config",
    "weights_sha256",
}
# A resumed run counts only the messages since it resumed.
PER_SESSION = CLOCK_AND_PLACE | {"message_bytes"}
PLANNING = {"plan", "planned"}
SITES = {
    "east": {},
    "north": {"objective": "focal:2", "price": 0.02},
    "south": {"priority": 2, "bandwidth": 5, "speed": 200},
}


class SiteGrid:
    """Runs the real ClientApp on each message as it is pushed."""

    run = SimpleNamespace(primary_task_type="other")

    def __init__(self, node_configs):
        self._contexts = {
            node: Context(1, node, config, RecordDict(), {})
            for node, config in enumerate(node_configs, start=10)
        }
        self._replies, self._ids = {}, itertools.count()

    def get_node_ids(self):
        return list(self._contexts)

    def get_nodes(self):
        return [SimpleNamespace(node_id=node, last_activated_at="0") for node in self._contexts]

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            context = self._contexts[message.metadata.dst_node_id]
            self._replies[ids[-1]] = client_app(message, context)
        return ids

    def pull_messages(self, ids):
        return [self._replies.pop(each) for each in list(ids) if each in self._replies]


@pytest.fixture
def train(stored, folder, tmp_path, monkeypatch):
    """Train with a stored run's settings, on data that have moved: afresh, or from its copy."""
    # Flower sets these in a ServerApp's process; no Message can be built without them.
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    # Replies are there at once, so the server need not pause between polls.
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def run(name, changes=None, resume=False, without="", sites=tuple(SITES)):
        source, output = stored / "runs" / name, tmp_path / ("resumed" if resume else "unbroken")
        if resume:
            shutil.copytree(source, output, ignore=shutil.ignore_patterns(without))
        config = folder(source).summary["config"] | (changes or {})
        config |= {"output-dir": str(output), "resume": resume}
        # The upgrade step for a new run whose budget counts what the release's did.
        config |= {} if resume else {"ledger": "payload"}
        if config["sites"]:
            data = stored / "data/sites"
            nodes = [{"data-path": str(data / f"{site}.csv"), **SITES[site]} for site in sites]
            fedmoo_app.FedMooStrategy(config).start(SiteGrid(nodes))
        else:
            fedmoo_app.run(config, dataset=stored / "data" / config["dataset"].split("/")[-1])
        return folder(output)

    return run


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, err_msg=name)


def assert_same_but_for_directions(found):
    """The release did not count them, so a run that it began must not claim to know them."""
    kinds = {line.rpartition("/")[2] for line in found}
    assert kinds == {"down_bytes is missing", "up_bytes is missing"}


def keys(value, path=""):
    """Every key at any depth. A list's items share one place."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        places = {f"{path}/{key}": item for key, item in value.items()}
        return {*places, *(key for place, item in places.items() for key in keys(item, place))}
    return set()


@pytest.mark.parametrize("name", ["divfl", "oort"])
def test_an_interrupted_run_ends_as_an_unbroken_one(stored, train, differences, capsys, name):
    resumed, unbroken = train(name, resume=True), train(name)

    assert "Resuming after round 3" in capsys.readouterr().out
    assert_same_weights(resumed.weights, unbroken.weights)
    assert_same_weights(resumed.weights, load_file(stored / f"models/{name}-unbroken.safetensors"))
    assert_same_but_for_directions(differences(unbroken.summary, resumed.summary, PER_SESSION))
    # The lines that the release wrote stay, and lack whatever keys have been added since.
    assert differences(resumed.rounds, unbroken.rounds, PER_SESSION) == []


def test_a_model_with_frozen_parameters_ends_as_an_unbroken_one(stored, train, capsys):
    resumed, unbroken = train("frozen", resume=True), train("frozen")

    assert "Resuming after round 3" in capsys.readouterr().out
    assert_same_weights(resumed.weights, unbroken.weights)
    assert_same_weights(resumed.weights, load_file(stored / "models/frozen-unbroken.safetensors"))


def test_frozen_parameters_come_from_the_checkpoint_and_not_the_factory(stored, train, monkeypatch):
    from release_code import frozen

    def shifted(input_shape, num_classes):
        model = frozen(input_shape, num_classes)
        model[0].bias.add_(1)
        return model

    monkeypatch.setattr("release_code.frozen", shifted)
    resumed = train("frozen", resume=True)

    assert_same_weights(resumed.weights, load_file(stored / "models/frozen-unbroken.safetensors"))


def test_a_checkpoint_of_a_model_with_other_tensors_is_refused(train, monkeypatch):
    monkeypatch.setattr("release_code.frozen", lambda shape, classes: nn.Linear(shape[0], classes))

    with pytest.raises(fedmoo_app.SettingError, match=r"^model=.*other tensors"):
        train("frozen", resume=True)


@pytest.mark.parametrize("name", ["divfl", "oort", "frozen"])
def test_the_previous_checkpoint_resumes_too(stored, train, capsys, name):
    resumed = train(name, resume=True, without="checkpoint.safetensors")

    assert "Resuming after round" in capsys.readouterr().out
    assert_same_weights(resumed.weights, load_file(stored / f"models/{name}-unbroken.safetensors"))


@pytest.mark.parametrize("name", ["images", "table", "sites", "sites-budget"])
def test_a_finished_run_goes_on_for_more_rounds(stored, folder, train, differences, name):
    old = folder(stored / "runs" / name).summary
    more = {"num-server-rounds": old["rounds"] + 2, "budget-mb": 3 * old["config"]["budget-mb"]}
    resumed = train(name, more, resume=True)
    unbroken = train(name, more | {"n-ac": old["n_ac"], "n-sc": old["n_sc"]})

    assert resumed.summary["rounds"] == old["rounds"] + 2
    assert differences(old["plan"], resumed.summary["plan"]) == []
    assert_same_weights(resumed.weights, unbroken.weights)
    found = differences(unbroken.summary, resumed.summary, PER_SESSION | PLANNING)
    assert_same_but_for_directions(found)
    assert differences(resumed.rounds, unbroken.rounds, PER_SESSION) == []


def test_the_stored_sites_stand_in_for_one_that_is_away(train):
    changes = {"num-server-rounds": 3, "wait-timeout": 0.2}
    resumed = train("sites", changes, resume=True, sites=["north", "south"])

    assert resumed.summary["rounds"] == 3
    assert [client["name"] for client in resumed.json("clients.json")["clients"]] == list(SITES)
    assert resumed.rounds[-1]["cohort"] == ["north", "south"]


@pytest.mark.parametrize("name", ["images", "table", "sites", "sites-budget"])
def test_a_new_run_writes_every_key_that_the_release_wrote(stored, folder, train, name):
    old = folder(stored / "runs" / name)
    # A later planner may choose otherwise, and some keys are the names of the clients it chose.
    new = train(name, {"n-ac": old.summary["n_ac"], "n-sc": old.summary["n_sc"]})

    assert {file.name for file in old.path.iterdir()} <= {file.name for file in new.path.iterdir()}
    assert keys(old.summary | {"plan": None}) - keys(new.summary) == set()
    assert keys(old.rounds) - keys(new.rounds) == set()
    assert keys(old.metadata) - keys(new.metadata) == set()
    assert old.weights.keys() == new.weights.keys()
    assert keys(old.json("clients.json")) - keys(new.json("clients.json")) == set()


@pytest.mark.parametrize("name", ["table", "sites-budget"])
def test_a_run_planned_for_a_budget_keeps_its_keys_and_its_goal(stored, folder, train, name):
    runs = folder(stored / "runs" / name), train(name)
    old, new = (run.summary for run in runs)

    if old["config"]["sites"]:
        old_sites, new_sites = (keys(run.json("sites.json")) for run in runs)
        assert old_sites - new_sites == set()
    assert keys(old["plan"]) - keys(new["plan"]) == set()
    assert old["plan"]["goal"] == new["plan"]["goal"] == "best"
    assert new["cost"]["total_bytes"] <= 1e6 * old["config"]["budget-mb"]


def test_an_interrupted_run_writes_every_key_that_the_release_wrote(stored, folder, tmp_path):
    def interrupt(line):
        if line.startswith("round 3/"):
            raise KeyboardInterrupt

    old, data = folder(stored / "runs/oort").summary, stored / "data/visits.csv"
    with pytest.raises(KeyboardInterrupt):
        fedmoo_app.run(old["config"], dataset=data, output_dir=tmp_path, log=interrupt)

    new = folder(tmp_path).summary
    assert new["stop_reason"] == old["stop_reason"] == "interrupted"
    assert keys(old) - keys(new) == set()
