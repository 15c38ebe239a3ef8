"""A function's data with several inputs, a collate function or a DataLoader."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import own_batches
import pytest
import torch
from harness import simulated
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base import locations
from fedmoo_app.cli.main import app
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.own import read
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.records.conventions import Conventions, migrated_checkpoint
from fedmoo_app.runs.saved.model_file import description_in

ADAM = {"optimizer": "adam", "learning_rate": 0.05, "num_server_rounds": 4, "batch_size": 8}
TAGGING = {"task": "own_batches:Tagging"}


def own(dataset, model):
    return {"dataset": f"own_batches:{dataset}", "model": f"own_batches:{model}"}


def saved(summary):
    named = {key: summary["config"][key] for key in ("model", "task")}
    return fedmoo_app.load_model(summary["folder"], **named)


def predicted(summary, data):
    named = [f"--{key}={summary['config'][key]}" for key in ("model", "task")]
    done = CliRunner().invoke(app, ["predict", summary["folder"], data, *named])
    assert done.exit_code == 0, done.exception
    return [row["prediction"] for row in csv.DictReader(io.StringIO(done.stdout))]


@pytest.mark.parametrize(
    ("dataset", "model"),
    [
        ("loaded", "Whole"),
        ("flat", "Two"),
        ("nested", "Unpacking"),
        ("named", "Two"),
        ("named", "Unpacking"),
    ],
)
def test_parts_of_an_input_train_as_the_whole_does(fit, dataset, model):
    keys = {"num_server_rounds": 2, "criteria": "reference", "reference_samples": 9}
    whole, parts = fit(**own("whole", "Whole"), **keys), fit(**own(dataset, model), **keys)
    assert parts["weights_sha256"] == whole["weights_sha256"]
    assert parts["test"] == pytest.approx(whole["test"]) and parts["cost"] == whole["cost"]


def test_a_saved_model_takes_a_batch_a_sample_items_and_loaders(fit, tmp_path):
    model = saved(fit(**own("with_names", "Two"), drop_columns="patient", num_server_rounds=1))
    (x, _), items = own_batches.points(), own_batches.with_names()
    a, b = x[:, :2], x[:, 2:]
    due = model.module(a, b).softmax(dim=1).detach().numpy()
    unlabelled = [{"a": item["a"], "b": item["b"]} for item in items]
    for given in ({"a": a, "b": b.numpy()}, items, unlabelled, DataLoader(items)):
        np.testing.assert_allclose(model.probabilities(given), due, atol=1e-6)
    np.testing.assert_allclose(model.probabilities(items[3]), due[3:4], atol=1e-6)
    torch.testing.assert_close(model.preprocess(items[:2]), {"a": a[:2], "b": b[:2]})
    assert model.evaluate(items)["loss"] == model.evaluate("own_batches:with_names")["loss"]
    with pytest.raises(FedmooError, match=r"takes the tensors float32 b \(3\), float32 a \(2\)"):
        model.predict({"a": a})
    schema = json.loads((model.export(tmp_path / "out") / "schema.json").read_text())
    assert [each["name"] for each in schema["inputs"]] == ["b", "a"]


def test_a_collate_function_that_sorts_keeps_labels_and_predictions_in_place(fit):
    summary = fit(**own("sorting", "Packing"), **ADAM)
    model, test = saved(summary), own_batches.sorting()[1]
    labels = [str(label) for _, label in test.dataset]
    assert summary["test"]["accuracy"] == 1 and "Warning" not in summary["log"]
    assert model.predict(test) == labels == predicted(summary, "own_batches:sorting")
    assert model.evaluate(test)["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-4)
    with pytest.raises(FedmooError, match="needs its collate function"):
        model.predict(test.dataset)


def test_concatenated_samples_train_with_their_targets_first(fit):
    keys = ADAM | {"learning_rate": 0.3, "label_column": "1"}
    assert fit(**own("bags", "Bag"), **keys)["test"]["accuracy"] == 1


def test_a_pair_may_have_its_target_first():
    data = load_dataset("own_batches:label_first", label_column="1")
    assert data.fingerprint == load_dataset("own_batches:whole").fingerprint


def test_a_stored_run_still_stacks_a_tuple():
    stored = Conventions(**migrated_checkpoint({"config": {}})["conventions"])
    old, whole = (
        load_dataset(f"own_batches:{name}", options=ReadOptions(conventions=stored))
        for name in ("tuples_of_numbers", "whole")
    )
    assert (old.schema, old.fingerprint) == (whole.schema, whole.fingerprint)


@pytest.mark.parametrize("dataset", ["ended", "ended_and_padded"])
def test_the_trial_batch_has_the_id_that_ends_every_item(fit, dataset):
    model = saved(fit(**own(dataset, "AtTheEnd"), num_server_rounds=1))
    assert model.preprocessing.schema.inputs[0].end_id == 2
    private = load_dataset(f"own_batches:{dataset}", options=ReadOptions(is_private=True))
    assert private.schema.inputs[0].end_id == 0


@pytest.mark.parametrize("dataset", ["dated", "with_a_trial_item"])
def test_a_model_may_need_particular_values(fit, dataset):
    summary = fit(**own(dataset, "ByYear"), num_server_rounds=1)
    assert len(saved(summary).predict(own_batches.dated())) == 120


def test_under_privacy_a_length_that_all_items_share_is_not_disclosed():
    def described(length):
        columns = Columns(options=ReadOptions(is_private=True))
        loader = own_batches.with_a_padded_and_a_stacked_input(length)
        return read(loader, columns, by_site=False).pieces[0].inputs.inputs

    # A length of 3 is also the size of the stacked input.
    assert described(3) == described(5) == described(9)
    assert [each.sample_shape for each in described(5)] == [(None,), (), (3,)]


def test_each_token_may_have_a_target(fit):
    summary = fit(**own("tagged", "Tagger"), **TAGGING, **ADAM | {"num_server_rounds": 8})
    model, loader = saved(summary), own_batches.tagged()
    tags = [(ids % 3).tolist() for ids, _ in loader.dataset]
    assert [each.tolist() for each in model.predict(loader)] == tags
    assert list(map(json.loads, predicted(summary, "own_batches:tagged"))) == tags
    assert model.evaluate("own_batches:tagged")["accuracy"] == summary["test"]["accuracy"] == 1


@pytest.mark.slow
def test_a_transformer_takes_its_own_collators_batches(fit):
    keys = ADAM | {"drop_columns": "text", "learning_rate": 0.02}
    summary = fit(**own("tokenized", "bert"), **keys)
    scores = saved(summary).evaluate("own_batches:tokenized")
    assert summary["test"]["accuracy"] == scores["accuracy"] == 1


@pytest.mark.slow
def test_the_example_trains_with_no_counts_set(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    keys = {"dataset": "several_inputs:loaders", "model": "several_inputs:Readmission"}
    keys |= {"optimizer": "adam", "learning_rate": 0.05, "num_server_rounds": 15}
    assert fedmoo_app.run(**keys, output_dir=tmp_path)["test"]["accuracy"] > 0.85


def test_a_test_loader_does_not_get_the_training_loaders_collate_function(settings_of):
    data = simulated(settings_of(dataset="own_batches:doubled_to_train")).data.dataset
    x = own_batches.points()[0][:3].numpy()
    train, test = (data.read(split, np.arange(3))[0].arrays["0"] for split in ("train", "test"))
    np.testing.assert_array_equal([train, test], [2 * x, x])


def test_samplers_keep_their_splits_apart(settings_of):
    data = simulated(settings_of(dataset="own_batches:split_by_samplers")).data.dataset
    x = own_batches.points()[0].numpy()
    assert (len(data.y_train), len(data.y_test)) == (100, 20)
    np.testing.assert_array_equal(data.raw("test", np.arange(20))[0], x[100:])


@pytest.mark.parametrize(
    ("keys", "paths"),
    [(own("sorting", "Packing"), "01"), (own("tagged", "Tagger") | TAGGING, "12")],
)
def test_sites_agree_on_their_inputs_and_train(make_grid, on_grid, keys, paths):
    grid = make_grid([{"name": path, "data-path": path} for path in paths])
    adam = {key.replace("_", "-"): value for key, value in ADAM.items()}
    assert on_grid(grid, keys | adam | {"device": "cpu"}).summary["test"]["accuracy"] > 0.9


def test_a_key_that_a_site_drops_cannot_be_the_label(make_grid, on_grid):
    grid = make_grid([{"name": n, "data-path": n, "drop-columns": "ward"} for n in "01"])
    with pytest.raises(FedmooError, match="drop-columns, but would be disclosed as labels"):
        on_grid(grid, own("with_wards", "Two") | {"label-column": "ward", "device": "cpu"})


def test_a_sites_own_model_drops_the_keys_that_the_site_drops(make_grid, on_grid):
    before = set(locations.site_runs().glob("*/model.safetensors"))
    grid = make_grid([{"name": n, "data-path": n, "drop-columns": "ward"} for n in "01"])
    keys = {"personalise": "finetune", "num-server-rounds": 1, "device": "cpu"}
    on_grid(grid, own("with_wards", "Two") | keys)
    file = min(set(locations.site_runs().glob("*/model.safetensors")) - before)
    assert (description_in(file).format, description_in(file).dropped_keys) == (4, "ward")
    model = fedmoo_app.load_model(file, model="own_batches:Two")
    assert model.predict(own_batches.with_wards()) == model.predict(own_batches.named())


def test_sites_with_other_inputs_are_refused(make_grid, on_grid):
    grid = make_grid([{"name": n, "data-path": f"own_batches:{n}"} for n in ("named", "wider")])
    with pytest.raises(FedmooError, match=r"has the inputs .* a \(2\), but 'wider' .* a \(3\)"):
        on_grid(grid, {"model": "own_batches:Two", "device": "cpu"})


@pytest.mark.slow
@pytest.mark.parametrize("keys", [own("sorting", "Packing"), own("tagged", "Tagger") | TAGGING])
def test_dp_sgd_trains_on_them_and_no_sample_shapes_the_schema(fit, keys):
    private = {"privacy": "sample", "epsilon": 200, "privacy_seed": 1, "num_server_rounds": 1}
    ids, lengths = saved(fit(**keys, **private)).preprocessing.schema.inputs
    assert (sorted(ids.shape), ids.fill, lengths.fill) == ([2, 16], (), (16, 16))


def test_under_dp_sgd_no_sample_pads_another(settings_of):
    data = simulated(settings_of(dataset="own_batches:sorting")).data.dataset
    alone = Samples(data, "train", torch.device("cpu")).singly(np.arange(9))
    found = [(x["0"][:, 0].tolist(), int(y)) for x, y in alone]
    assert found == [(ids.tolist(), y) for ids, y in own_batches.sequences()[:9]]


def test_a_resumed_run_and_a_warm_start_take_them(fit, tmp_path):
    keys = own("sorting", "Packing") | {"output_dir": tmp_path}
    first = fit(**keys, num_server_rounds=1)
    assert fit(**own("sorting", "Packing"), init_from=first["folder"], num_server_rounds=1)
    straight = fit(**own("sorting", "Packing"), num_server_rounds=2)["weights_sha256"]
    assert fit(**keys, num_server_rounds=2, resume=True)["weights_sha256"] == straight


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": "own_batches:flat"}, 'model="cnn".* several inputs'),
        (own("flat", "Two") | {"augment": "flip"}, "augment=.* several inputs"),
        (own("flat", "Two") | {"input_kind": "table"}, "input-kind=table is for one input"),
        (own("with_names", "Two"), '"patient" is a str.* drop-columns'),
        (own("named", "Packing"), "unexpected keyword.* by name: float32 b"),
        (own("unpadded", "Two"), r'inputs "ids" differ in shape.* collate_fn='),
        (own("flat", "Two") | {"label_column": "0"}, "3 parts, which are counted from 1"),
        (own("dated_in_floats", "ByYear"), "give the Dataset a `trial_item`"),
        (own("lengths_last", "Packing"), "holds the samples' lengths"),
        (own("tagged", "Tagger"), "vary in length, which needs a task of your own"),
        (own("tagged", "Tagger") | {"task": "regression"}, "needs targets of one shape"),
    ],
)
def test_what_cannot_work_is_named(fit, keys, message):
    with pytest.raises(FedmooError, match=message):
        fit(**keys)


def test_they_cannot_be_split_into_files_for_sites(settings_of, tmp_path):
    with pytest.raises(FedmooError, match="Give each site with --site"):
        split_into_sites(settings_of(**own("flat", "Two")), 4, tmp_path / "data")
