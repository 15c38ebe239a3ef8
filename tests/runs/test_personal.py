import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import simulated
from job_kinds import run_until_round_two
from safetensors.torch import load_file
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.base import locations
from fedmoo_app.cli.main import app
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.protocol.layout import Role
from fedmoo_app.server import client_states
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.classification import Classification

pytestmark = pytest.mark.slow

NORMED = "user_code:normed"
KINDS = ["finetune:3", "ditto:0.1", "head", "batchnorm"]
COMMON = {"model": NORMED, "n-ac": 3, "n-sc": 2, "num-server-rounds": 6, "device": "cpu"}
COMMON |= {"batch-size": 8, "eval-every": 2}


@pytest.fixture(scope="module")
def wards(tmp_path_factory):
    """Three sites whose instruments read high, true and low, so that one rule cannot fit all."""
    folder, rng = tmp_path_factory.mktemp("wards"), np.random.default_rng(0)
    for name, offset in (("east", -2), ("north", 0), ("west", 2)):
        x = rng.normal(size=(300, 3))
        y = x[:, 0] > 0
        x[:, 0] += offset
        np.savez(
            folder / f"{name}.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:]
        )
    return folder


def simulation(wards, **changes):
    return COMMON | {"dataset": str(wards), "partition": "site"} | changes


def nodes(wards):
    return [{"data-path": str(path)} for path in sorted(wards.glob("*.npz"))]


def own_accuracy(summary, wards, name):
    own = fedmoo_app.load_model(summary["folder"], client=name, model=summary["config"]["model"])
    return own.evaluate(wards / f"{name}.npz")["accuracy"]


@pytest.mark.parametrize("kind", KINDS)
def test_own_models_beat_the_shared_one_and_load_as_they_were_scored(wards, kind):
    model = NORMED if kind == "batchnorm" else "mlp"
    summary = fedmoo_app.run(simulation(wards, personalise=kind, baselines=True, model=model))
    personal = summary["personal"]
    assert summary["test"].keys() <= personal.keys() and summary["baselines"]["alone"]
    assert (
        personal["accuracy"]
        > fedmoo_app.run(simulation(wards, model=model))["test"]["accuracy"] + 0.08
    )
    own = {name: own_accuracy(summary, wards, name) for name in ("east", "north", "west")}
    assert own == {name: each["accuracy"] for name, each in personal["clients"].items()}
    assert personal["accuracy"] == pytest.approx(np.mean(list(own.values())))
    assert personal["worst_client_accuracy"] == own[personal["worst_client"]] == min(own.values())
    if kind in ("head", "batchnorm"):
        assert summary["test"]["accuracy"] == personal["accuracy"]
        with pytest.raises(FedmooError, match=f"untrained layers, since under personalise={kind}"):
            fedmoo_app.load_model(summary["folder"], model=model)
        return
    shared = fedmoo_app.load_model(summary["folder"], model=model)
    assert shared.evaluate(wards, site_folders=True)["accuracy"] == summary["test"]["accuracy"]


@pytest.mark.parametrize("kind", ["finetune", "ditto"])
def test_whole_own_models_leave_the_shared_one_and_the_bytes_as_they_are(train, kind):
    plain, personal = train(), train(personalise=kind)
    assert np.array_equal(plain.weights, personal.weights)
    assert plain.ledger.total_bytes == personal.ledger.total_bytes


def test_ditto_follows_its_equation(train):
    """One full batch a round, so that the global update is minus the rate times the gradient."""
    settings = {
        "model": "own_methods:softmax",
        "n_ac": 2,
        "n_sc": 2,
        "batch_size": 100,
        "lambda_": 0,
    }
    free, pulled = (
        train(**settings, personalise=f"ditto:{mu}", num_server_rounds=2) for mu in (0, 3)
    )
    (_, first), (request, second) = pulled.exchanges[:2]
    for before, after, unpulled in zip(first, second, free.exchanges[1][1], strict=True):
        pull = 3 * (before.client_state["personal"] - request.weights)
        expected = unpulled.client_state["personal"] - 0.05 * pull
        np.testing.assert_allclose(after.client_state["personal"], expected, atol=1e-6)
        assert abs(pull).max() > 1e-3


@pytest.mark.parametrize(("kind", "layer"), [("head", "3."), ("batchnorm", "2.")])
def test_local_tensors_do_not_travel(train, kind, layer):
    plain, run = train(model=NORMED), train(model=NORMED, personalise=kind)
    layout = run.server.model.layout
    names = [entry.name for entry in layout.entries if entry.name.startswith(layer)]
    assert [entry.name for entry in layout.having(Role.LOCAL)] == names != []
    assert len(run.weights) == len(plain.weights) - layout.local
    assert run.ledger.total_bytes * len(plain.weights) == plain.ledger.total_bytes * len(
        run.weights
    )


@pytest.mark.parametrize("kind", ["ditto", "head"])
def test_a_resume_on_another_engine_and_state_on_disk_change_nothing(
    make_grid, on_grid, monkeypatch, wards, tmp_path, kind
):
    config = simulation(wards, personalise=kind, codec="topk:0.5") | {"downlink-codec": "lattice"}
    whole = fedmoo_app.run(config)
    monkeypatch.setattr(client_states, "MOST_BYTES_IN_MEMORY", 0)
    config |= {"output-dir": str(tmp_path), "resume": True}
    run_until_round_two(lambda: on_grid(make_grid(2), config), monkeypatch)
    fedmoo_app.run(config | {"num-server-rounds": 4})
    resumed = fedmoo_app.run(config)
    assert all(resumed[key] == whole[key] for key in ("weights_sha256", "personal"))
    files = list((tmp_path / "client-state").iterdir())
    assert 3 <= len(files) <= 9
    assert own_accuracy(resumed, wards, "east") == whole["personal"]["clients"]["east"]["accuracy"]
    for file in files:
        file.write_bytes(b"torn")
    with pytest.raises(FedmooError, match=r"client-state.*is missing or damaged"):
        fedmoo_app.run(config)


def test_memory_holds_no_more_state_than_its_limit(train, monkeypatch):
    plain = train(correction="feddyn", n_sc=6)
    monkeypatch.setattr(client_states, "MOST_BYTES_IN_MEMORY", 2.5 * plain.weights.nbytes)
    run = train(correction="feddyn", n_sc=6)
    assert np.array_equal(run.weights, plain.weights)
    assert sum(isinstance(each, dict) for each in run.server.states.held.values()) <= 2


@pytest.mark.parametrize(
    "method", [*({"personalise": kind} for kind in KINDS), {"correction": "scaffold"}]
)
def test_a_site_keeps_its_state_through_restarts_and_sends_none(
    make_grid, on_grid, monkeypatch, wards, tmp_path, method
):
    config, grid = COMMON | method | {"n-sc": 3, "quorum": 1.0}, make_grid(nodes(wards))

    def losing_a_round(node, order, serve):
        """The others have then kept a state that must not count."""
        return "lost" if order.request.server_round == 2 and 0 in order.request.work else serve()

    grid.interfere = losing_a_round
    whole = on_grid(grid, config).summary
    orders = [order.request for _, order in grid.orders]
    replies = [
        wire.unpack(ReplyMessage, m.content).replies[0]
        for m in grid.received[3:]
        if m.has_content()
    ]
    assert not any(each.client_state for each in [*orders, *replies])
    assert not Path(whole["folder"], "personal").exists() and whole["skipped_rounds"] == 1
    config |= {"output-dir": str(tmp_path), "resume": True}
    (first := make_grid(nodes(wards))).interfere = losing_a_round
    run_until_round_two(lambda: on_grid(first, config), monkeypatch)
    # A round further, which the checkpoint is then made to forget.
    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    on_grid(make_grid(nodes(wards)), config | {"output-dir": str(copy), "num-server-rounds": 3})
    resumed = on_grid(make_grid(nodes(wards)), config).summary
    assert (
        resumed["weights_sha256"] == whole["weights_sha256"]
        and not resumed["warnings"][len(whole["warnings"]) :]
    )
    if "personalise" in method:
        own = resumed["personal"]["clients"]
        assert own == whole["personal"]["clients"]
        assert own_accuracy(resumed, wards, "west") == own["west"]["accuracy"]
        kept = locations.site_runs() / resumed["personal"]["kept_in"]["west"].partition("/")[0]
        alone = fedmoo_app.load_model(kept, model=NORMED)
        assert alone.evaluate(wards / "west.npz")["accuracy"] == own["west"]["accuracy"]
        shutil.rmtree(kept)
        with pytest.raises(FedmooError, match="Site 'west' keeps its own model"):
            own_accuracy(resumed, wards, "west")


def test_a_site_that_lost_its_state_is_named(make_grid, on_grid, wards, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMOO_HOME", str(tmp_path / "home"))
    config = COMMON | {"correction": "feddyn", "output-dir": str(tmp_path / "run"), "resume": True}
    on_grid(make_grid(nodes(wards)), config | {"num-server-rounds": 3})
    shutil.rmtree(locations.site_runs())
    summary = on_grid(make_grid(nodes(wards)), config).summary
    assert any("lost the state" in each for each in summary["warnings"])


def test_local_tensors_start_from_init_from_and_are_paid_for_once(fit):
    first = fit(model="mlp", num_server_rounds=20)
    again = {"model": "mlp", "personalise": "head", "num_server_rounds": 1, "learning_rate": 1e-6}
    warm, cold = fit(**again, init_from=first["folder"]), fit(**again)
    assert warm["personal"]["accuracy"] == pytest.approx(first["test"]["accuracy"], abs=0.005)
    assert warm["cost"]["total_bytes"] - cold["cost"]["total_bytes"] == 4 * 4 * (64 * 10 + 10)


def test_only_the_head_differs_between_clients_and_the_unselected_get_one_too(fit):
    summary = fit(
        model="mlp", personalise="head", n_ac=3, n_sc=1, num_server_rounds=1, weight_decay=0.1
    )
    shared = load_file(Path(summary["folder"], "model.safetensors"))
    assert len(summary["personal"]["clients"]) == 3
    for name in summary["personal"]["clients"]:
        own = fedmoo_app.load_model(summary["folder"], client=int(name)).module.state_dict()
        assert [key for key in own if not torch.equal(own[key], shared[key])] == [
            "5.weight",
            "5.bias",
        ]
    (left_out,) = set(simulated(parse_settings(summary["config"])).roster.names) - set(
        summary["clients"]
    )
    with pytest.raises(FedmooError, match="it was not enrolled"):
        fedmoo_app.load_model(summary["folder"], client=left_out)


def test_predict_takes_a_client(wards):
    summary = fedmoo_app.run(simulation(wards, personalise="finetune:3"))
    data, runner = wards / "east.npz", CliRunner()
    result = runner.invoke(
        app, ["predict", summary["folder"], str(data), "--client", "East", "--model", NORMED]
    )
    with np.load(data) as arrays:
        expected = fedmoo_app.load_model(summary["folder"], client="east", model=NORMED).predict(
            arrays["x_test"]
        )
    column = result.stdout.splitlines()[0].split(",").index("prediction")
    assert [line.split(",")[column] for line in result.stdout.splitlines()[1:]] == expected
    with pytest.raises(FedmooError, match="no client 'south'; its clients are east, north"):
        own_accuracy(summary, wards, "south")
    with pytest.raises(FedmooError, match="did not set personalise"):
        own_accuracy(fedmoo_app.run(simulation(wards)), wards, "east")


def test_a_plan_of_the_whole_run_serves_every_client(fit):
    summary = fit(
        personalise="finetune", plan_scope="all", budget_mb=0.5, num_partitions=30, n_ac=30
    )
    assert len(summary["personal"]["clients"]) == 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"personalise": "batchnorm"}, "no such layer"),
        ({"personalise": "head", "model": "own_methods:softmax"}, "would share nothing"),
        ({"personalise": "head", "trainable": "head"}, "would share nothing"),
        ({"personalise": "ditto", "eval_clients": 2}, "eval-clients=2: leaves out clients"),
        ({"personalise": "ditto:100"}, "must diverge at learning-rate=0.05"),
        ({"personalise": "finetune:0.5"}, "a whole number of rounds"),
        ({"personalise": "fedper"}, "is not one of finetune, ditto, head, batchnorm"),
    ],
)
def test_a_clash_is_named(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)


def test_a_client_alone_owes_nothing_to_its_local_layers(fit):
    plain, own = (fit(model="mlp", baselines=True, personalise=each) for each in ("", "head"))
    assert own["baselines"]["validation"]["alone"] == plain["baselines"]["validation"]["alone"]


def test_the_loss_without_the_local_layers_ends_no_run(fit, monkeypatch):
    """Untrained, the local head leaves the shared model near chance, which is 2.3."""
    monkeypatch.setattr(Classification, "diverged_loss", 1.0)
    summary = fit(model="mlp", personalise="head", local_epochs=3, eval_every=0)
    assert summary["test"]["loss"] < 1 and summary["personal"]["accuracy"] > 0.9
    assert len(summary["personal"]["clients"]) == 4


def test_the_verdicts_go_by_the_own_models(fit):
    summary = fit(model="mlp", personalise="head", partition="dirichlet:0.2", baselines=True)
    own = summary["personal"]["accuracy"]
    assert summary["baselines"]["federated"]["accuracy"] == own == summary["test"]["accuracy"]
