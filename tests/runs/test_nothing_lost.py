"""What a run has stored is neither lost nor silently changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import DivergenceError, FedmooError, SettingError
from fedmoo_app.cli.main import app
from fedmoo_app.records.checksum import is_intact, with_checksum
from fedmoo_app.report.files import save_figures
from fedmoo_app.report.page import Page, Section, Table
from fedmoo_app.runs.saved import own_models
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.server import client_states
from fedmoo_app.server.server import Server
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages.privacy.journal import Journal

pytestmark = pytest.mark.slow

RELEASES = Path(__file__).parents[1] / "release"
SMALL = {"model": "mlp", "num-partitions": 3, "n-ac": 3, "n-sc": 3, "num-server-rounds": 3}
SMALL |= {"device": "cpu", "eval-every": 1}


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    rng, file = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "visits.csv"
    label = (rng.random(900) < 0.3).astype(int)
    columns = rng.normal(50 + 10 * label, 10).round(1), rng.choice(["no", "yes"], 900), label
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    file.write_text("\n".join(["age,Is Smoker,label", *rows]))
    return file


@pytest.fixture
def run(visits, tmp_path):
    def trained(name="run", **keys):
        config = SMALL | {"dataset": str(visits), "output-dir": str(tmp_path / name)}
        return fedmoo_app.run(config, log=lambda line: None, **keys)

    return trained


def flip_a_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])


def edit(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def models_in(folder):
    files = [*folder.glob("model*"), *folder.glob("personal/*")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def stop_after_round_five(monkeypatch, error):
    open_round = Server.open_round

    def stopping(server, transport):
        if server.rounds == 5:
            raise error
        return open_round(server, transport)

    monkeypatch.setattr(Server, "open_round", stopping)


def test_a_checksum_notices_any_flipped_bit_and_leaves_the_file_readable(tmp_path):
    content = with_checksum(save({"w": np.arange(3, dtype=np.float32)}, {"note": "süd"}))
    assert load(content)["w"].tolist() == [0, 1, 2] and with_checksum(content) == content
    (file := tmp_path / "file").write_bytes(content)
    assert is_intact(file)
    for place, byte in enumerate(content):
        file.write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        assert not is_intact(file), place


@pytest.mark.parametrize("name", ["model.safetensors", "model.best.safetensors"])
def test_a_damaged_model_is_refused_away_from_its_folder(run, tmp_path, name):
    original, copy = Path(run()["folder"], name), tmp_path / "copy.safetensors"
    for damage in (
        flip_a_bit,
        lambda file: edit(file, b"age", b"agd"),
        lambda file: edit(file, b"checksum", b"checksun"),
        lambda file: edit(file, b'"fedmoo"', b'"fedmon"'),
    ):
        shutil.copy(original, copy)
        assert fedmoo_app.load_model(copy).class_names == ("0", "1")
        damage(copy)
        with pytest.raises(FedmooError, match=r"copy\.safetensors is damaged"):
            fedmoo_app.load_model(copy)
        with pytest.raises(SettingError, match=r"init-from.*is damaged"):
            run("next", init_from=copy)


def test_resuming_writes_a_damaged_model_again(run, tmp_path):
    run(personalise="finetune")
    before = models_in(tmp_path / "run")
    for name in before:
        flip_a_bit(tmp_path / "run" / name)
    run(personalise="finetune", resume=True)
    assert models_in(tmp_path / "run") == before


def test_init_from_refuses_a_damaged_export(run, tmp_path):
    exported = fedmoo_app.load_model(run()["folder"]).export(tmp_path / "exported")
    flip_a_bit(exported / "model.safetensors")
    with pytest.raises(SettingError, match="is damaged"):
        run("next", init_from=exported)


@pytest.mark.parametrize(
    "name",
    [
        "b08c6fd/runs/table/model.safetensors",
        "ac60215/runs/personal/model.safetensors",
    ],
)
def test_an_earlier_releases_model_is_checked_by_its_summary(tmp_path, name):
    file = shutil.copytree((RELEASES / name).parent, tmp_path / "run") / Path(name).name
    assert fedmoo_app.load_model(file).class_names
    flip_a_bit(file)
    with pytest.raises(FedmooError, match="do not match the summary"):
        fedmoo_app.load_model(file)


def test_an_own_model_must_be_whole_and_belong_to_its_client_and_run(run, tmp_path):
    folder = Path(run(personalise="finetune")["folder"])
    other = Path(run("other", personalise="finetune", seed=1)["folder"])
    flip_a_bit(folder / "personal/0.safetensors")
    shutil.copy(folder / "personal/2.safetensors", folder / "personal/1.safetensors")
    shutil.copy(other / "personal/2.safetensors", folder / "personal")
    for client, cause in enumerate(["is damaged", "another client's", "for another model"]):
        with pytest.raises(FedmooError, match=cause):
            fedmoo_app.load_model(folder, client=client)


def test_damaged_state_is_refused_before_a_resume_writes_anything(run, tmp_path, monkeypatch):
    monkeypatch.setattr(client_states, "MOST_BYTES_IN_MEMORY", 0)
    folder = Path(run(correction="scaffold")["folder"])
    before = (folder / "summary.json").read_bytes()
    flip_a_bit(folder / "client-state/1-3.safetensors")
    with pytest.raises(FedmooError, match=r"1-3\.safetensors, is missing or damaged"):
        run(correction="scaffold", resume=True, num_server_rounds=5)
    assert (folder / "summary.json").read_bytes() == before


def test_a_checkpoint_whose_array_has_another_type_is_damaged(run):
    edit(Path(run()["folder"], "checkpoint.safetensors"), b'"F32"', b'"I32"')
    with pytest.raises(FedmooError, match="checksum is wrong"):
        run(resume=True)


@pytest.mark.parametrize(("old", "new"), [(b"7.5", b"7.6"), (b"\n[0,1]", b""), (b"[1]", b"[x]")])
def test_a_damaged_privacy_log_is_refused_and_a_torn_one_is_not(tmp_path, old, new):
    def resumed():
        turns = Journal(2)
        turns.restore(first.state())
        turns.keep_in(log)
        return turns

    (first := Journal(2)).keep_in(log := tmp_path / "privacy.log")
    first.take([0, 1])
    first.note({"counts": [7.5]})
    first.take([1])
    log.write_bytes(log.read_bytes() + b'\n{"counts":[1]')
    assert (resumed().attempts, resumed().notes) == (2, [{"counts": [7.5]}])
    edit(log, old, new)
    with pytest.raises(FedmooError, match=r"privacy\.log is damaged"):
        resumed()


def test_predict_replaces_only_its_own_unchanged_output(run, visits, tmp_path):
    folder, output = run()["folder"], tmp_path / "out.csv"

    def predict(*more):
        words = ["predict", folder, str(visits), "-o", str(output), *more]
        return CliRunner().invoke(app, words).exception

    assert predict() is None and predict() is None
    predictions = output.read_text()
    for theirs in (f"{predictions}checked by hand\n", "id,prediction\n1,0\n"):
        output.write_text(theirs)
        assert "--overwrite" in str(predict()) and output.read_text() == theirs
    assert predict("--overwrite") is None and output.read_text() == predictions


def test_figures_replace_only_earlier_figures(tmp_path):
    tables = [Table(name, name, {"score": ""}, [[1]]) for name in ("rounds", "clients")]
    page = Page("A run", [Section("Tables", tables)])
    assert save_figures(page, tmp_path) == save_figures(page, tmp_path)
    rounds, clients = tmp_path / "rounds.csv", tmp_path / "clients.csv"
    rounds.unlink()
    clients.write_text("mine")
    with pytest.raises(FedmooError, match=r"clients\.csv exists"):
        save_figures(page, tmp_path)
    assert clients.read_text() == "mine" and not rounds.exists()
    save_figures(page, tmp_path, overwrite=True)
    assert clients.read_text() == rounds.read_text()


@pytest.mark.parametrize("keys", [{"threshold": "sensitivity:0.9"}, {"personalise": "head"}])
@pytest.mark.parametrize(
    ("error", "reason"),
    [(KeyboardInterrupt, "interrupted"), (DivergenceError, "diverged"), (FedmooError, "failed")],
)
def test_a_continuation_that_stops_early_keeps_the_finished_models(
    run, visits, monkeypatch, keys, error, reason
):
    first, client = run(**keys), "1" if "personalise" in keys else None
    folder = Path(first["folder"])
    models = models_in(folder)
    scores = fedmoo_app.load_model(folder, client=client).evaluate(visits)
    with monkeypatch.context() as patch:
        stop_after_round_five(patch, error("stop"))
        for _ in range(2):
            with pytest.raises(error):
                run(**keys, resume=True, num_server_rounds=7)
    assert models_in(folder) == models
    assert fedmoo_app.load_model(folder, client=client).evaluate(visits) == scores
    assert scores["threshold"] == first["threshold"]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["stop_reason"], summary["rounds"], summary["finished_round"]) == (reason, 5, 3)
    assert json.loads((folder / "summary.finished.json").read_text()) == first

    run(**keys, resume=True, num_server_rounds=7)
    assert models_in(folder) == models_in(Path(run("whole", **keys, num_server_rounds=7)["folder"]))
    assert not list(folder.glob("*finished*"))


def test_stopping_while_the_new_models_are_written_keeps_the_finished_ones(run, monkeypatch):
    """Nothing cleans up after this stop, as after a kill."""
    folder = Path(run(personalise="ditto")["folder"])
    models, write = models_in(folder), own_models.write_atomically

    def dying(path, content):
        write(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own_models, "write_atomically", dying)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        run(personalise="ditto", resume=True, num_server_rounds=5)
    assert models_in(folder) == models and fedmoo_app.load_model(folder, client=2).class_names
    assert run(personalise="ditto", resume=True, num_server_rounds=5)["rounds"] == 5
    assert not list(folder.glob("*.partial"))


def test_a_model_with_an_untrained_head_needs_a_client(run, visits, tmp_path):
    folder = Path(run(personalise="head")["folder"])
    for words in (["predict", visits], ["evaluate", visits], ["export", tmp_path / "out"]):
        result = CliRunner().invoke(app, [words[0], str(folder), str(words[1])])
        assert "--client NAME" in str(result.exception)
    with pytest.raises(FedmooError, match="has untrained layers"):
        fedmoo_app.load_model(shutil.copy(folder / "model.safetensors", tmp_path))
    with pytest.raises(SettingError, match="has untrained layers"):
        run("next", init_from=folder)
    assert run("again", init_from=folder, personalise="head")["personal"]


def test_an_earlier_releases_finished_run_with_an_untrained_head_needs_a_client(tmp_path):
    folder = shutil.copytree(RELEASES / "ac60215/runs/personal", tmp_path / "run")
    edit(folder / "summary.json", b'"personalise": "finetune"', b'"personalise": "head"')
    with pytest.raises(FedmooError, match="--client NAME"):
        fedmoo_app.load_model(folder)


def test_init_from_takes_one_clients_model(run):
    folder = Path(run(personalise="head")["folder"])
    part = folder / "personal/1.safetensors"
    started = run("next", init_from=part, learning_rate=1e-9, num_server_rounds=1)["folder"]
    own, new = fedmoo_app.load_model(folder, client=1), fedmoo_app.load_model(started)
    torch.testing.assert_close(new.module.state_dict(), own.module.state_dict())


def test_no_score_is_of_the_untrained_head(run, visits, make_grid, on_grid):
    keys = SMALL | {"personalise": "head"}
    sites = make_grid([{"data-path": str(visits), "name": name} for name in "abc"])
    simulated = run(personalise="head")
    for summary in (simulated, on_grid(sites, keys).summary):
        own = summary["personal"]
        assert summary["test"].items() <= own.items() and "best" not in summary
        assert {name: each["test"] for name, each in summary["clients"].items()} == own["clients"]
        lines = Path(summary["folder"], "rounds.jsonl").read_text().splitlines()
        assert [json.loads(line)["test"] for line in lines] == [None, None, summary["test"]]
    point = train_point(parse_settings(keys | {"dataset": str(visits)}))
    assert point.loss == pytest.approx(simulated["personal"]["loss"])


@pytest.mark.parametrize("label", ["is smoker", "Is-Smoker"])
@pytest.mark.parametrize("privacy", [{}, {"privacy": "sample", "epsilon": 8}])
def test_an_input_of_the_model_cannot_become_its_label(run, visits, label, privacy):
    folder = run()["folder"]
    with pytest.raises(SettingError, match='"is_smoker" is an input of its model'):
        run("next", init_from=folder, label_column=label, **privacy)
    with pytest.raises(FedmooError, match='"is_smoker" is an input of the model'):
        fedmoo_app.load_model(folder).evaluate(visits, label_column=label)


@pytest.mark.parametrize("key", ["init-from", "schema-from"])
def test_a_sites_own_label_column_cannot_be_an_input(run, visits, make_grid, on_grid, key):
    own = {"data-path": str(visits), "label-column": "is smoker", "label-map": "no:0/yes:1"}
    source = run()["folder"] if key == "init-from" else str(visits)
    with pytest.raises(FedmooError, match=f'{key}.*"is_smoker" is an input of its model'):
        on_grid(make_grid([own | {"name": name} for name in "abc"]), SMALL | {key: source})
