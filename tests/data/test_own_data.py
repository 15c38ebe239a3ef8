"""Data from a function, from arrays, and from an .npz file that names its clients."""

import json
from pathlib import Path

import numpy as np
import own_code
import pytest
import torch
from harness import simulated
from PIL import Image

import fedmoo_app
from fedmoo_app import FedmooError

X = np.random.default_rng(0).normal(size=(100, 3))
Y, OWNERS = (X[:, 0] > 0) * 1, np.repeat([10, 9, 2], [50, 30, 20])
EXAMPLES = Path(__file__).parents[2] / "examples"


def sizes(summary):
    clients = json.loads(Path(summary["folder"], "clients.json").read_text())["clients"]
    return {client["name"]: sum(client["label_counts"]) for client in clients}


def test_a_function_trains_as_its_samples_in_a_file_do(fit, tmp_path):
    arrays = {}
    for split, dataset in zip(("train", "test"), own_code.generated(), strict=True):
        x, y = zip(*(dataset[index] for index in range(len(dataset))), strict=True)
        arrays |= {f"x_{split}": np.stack(x), f"y_{split}": y}
    np.savez(tmp_path / "a.npz", **arrays)
    config = {"partition": "dirichlet:1", "criteria": "reference", "reference_samples": 9}
    lazy = fit(dataset="own_code:generated", **config)
    held = fit(dataset=tmp_path / "a.npz", input_kind="raw", **config)
    assert (lazy["weights_sha256"], lazy["cost"]) == (held["weights_sha256"], held["cost"])
    scores = fedmoo_app.load_model(lazy["folder"]).evaluate("own_code:generated")
    assert scores["loss"] == pytest.approx(lazy["test"]["loss"], rel=1e-5)


def test_data_larger_than_memory_are_read_only_as_needed(settings_of, monkeypatch):
    from fedmoo_app.backends.samples import Samples

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(own_code.Masks, "reads", 0)
    data = simulated(settings_of(dataset="own_code:Masks", task="segmentation:Segmentation")).data
    assert own_code.Masks.reads < 1000 and data.dataset.schema.target_levels == 2
    samples, rows = Samples(data.dataset, "train", torch.device("cpu")), np.arange(16)
    x, other, again = (samples.fetch(rows, seed)[0].dense for seed in (1, 2, 1))
    y = samples.fetch(rows, 1)[1]
    assert (y == (x[..., 0] > 0)).all() and not x.equal(other) and x.equal(again)


def test_listed_targets_spare_the_pass_and_classes_give_the_names(settings_of, monkeypatch):
    monkeypatch.setattr(own_code.Generated, "reads", 0)
    federation = simulated(settings_of(dataset="own_code:listed"))
    assert federation.schema.class_names == ("cat", "dog", "emu") and own_code.Generated.reads < 700


def test_random_splits_and_transforms_follow_the_seed_and_leave_no_trace(train):
    np.random.seed(5)  # noqa: NPY002
    config = {"dataset": "own_code:jittered", "num_partitions": 6}
    one, other = train(**config), train(hosts=2, workers=2, **config)
    assert np.array_equal(one.weights, other.weights) and one.records == other.records
    assert np.random.rand() == np.random.RandomState(5).rand()  # noqa: NPY002


def test_a_dict_names_the_clients(fit):
    summary = fit(
        dataset="own_code:by_client", partition="site", n_ac=2, n_sc=2, validation_fraction=0
    )
    assert sizes(summary) == {"north": 31, "south": 50}


@pytest.mark.parametrize(
    ("run", "paths"),
    [("own_code:at", ["0", "500"]), ("digits", ["own_code:generated", "own_code:at"])],
)
def test_sites_read_their_own_lazily_and_pass_over_them_once(
    make_grid, on_grid, monkeypatch, run, paths
):
    from fedmoo_app.data.readers import own

    passes, scanned = [], own._scanned
    monkeypatch.setattr(own, "_scanned", lambda items: passes.append(1) or scanned(items))
    grid = make_grid([{"name": str(n), "data-path": path} for n, path in enumerate(paths)])
    summary = on_grid(grid, {"dataset": run, "num-server-rounds": 8, "device": "cpu"}).summary
    assert summary["test"]["accuracy"] > 0.8 and len(passes) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ragged", r"inputs differ in shape, \(3,\) and \(4,\)"),
        ("unlabelled", r"must be a pair \(input, target\)"),
        ("joined", "joins Datasets of different classes"),
        ("many", "returned a list"),
        ("broken", "the function raised OSError.*no such bucket"),
        ("absent", "has no function 'absent'"),
    ],
)
def test_a_faulty_function_is_named(fit, name, message):
    with pytest.raises(FedmooError, match=message):
        fit(dataset=f"own_code:{name}")


def test_arrays_and_a_file_name_their_clients_alike(fit, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, client_train=OWNERS.astype(float))
    config = {"n_ac": 3, "n_sc": 2, "validation_fraction": 0}
    given, filed = (
        fit(x=X, y=Y, clients=OWNERS, **config),
        fit(dataset=tmp_path / "a.npz", partition="site", **config),
    )
    assert given["weights_sha256"] == filed["weights_sha256"]
    assert list(sizes(given).items()) == [("2", 16), ("9", 24), ("10", 40)]


def test_test_samples_stay_with_their_client(settings_of, tmp_path, caplog):
    arrays = {"x_train": X, "y_train": Y, "client_train": OWNERS, "x_test": X[:6], "y_test": Y[:6]}
    np.savez(tmp_path / "a.npz", **arrays, client_test=[2, 2, 2, 9, 9, 10])
    clients = simulated(settings_of(dataset=tmp_path / "a.npz", partition="site")).data.clients
    assert [sorted(each.shard.test) for each in clients.values()] == [[0, 1, 2], [3, 4], [5]]
    simulated(settings_of(dataset=tmp_path / "a.npz"))
    assert 'partition="site" would use it' in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": OWNERS[:9]}, "a client for each of the 100 samples"),
        ({"clients": 3}, "num_partitions"),
        ({"clients": np.where(Y, np.nan, 1)}, "a sample without a client"),
        ({"clients": OWNERS, "partition": "iid"}, "dealt already"),
        ({"partition": "site"}, "needs clients="),
        ({"dataset": "digits"}, "either both x and y, or dataset"),
        ({"y": None}, "either both x and y"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(fit, changes, message):
    with pytest.raises(FedmooError, match=message):
        fit(**{"x": X, "y": Y} | changes)


def test_each_datasets_classes_are_matched_by_name(settings_of):
    data = simulated(settings_of(dataset="own_code:folders", partition="site")).data.dataset
    assert data.class_names == ("ant", "bee", "cat")
    for split in ("train", "test"):
        x, y = data.raw(split, np.arange(len(data.split(split)[1])))
        assert x.ravel().tolist() == y.tolist()


def test_targets_and_names_that_the_items_contradict_are_not_trusted(settings_of):
    assert simulated(settings_of(dataset="own_code:merged")).schema.class_names == ("0", "1")


def test_why_a_sample_cannot_be_read_stays_on_its_site(make_grid, on_grid, caplog):
    nodes = [{"name": name, "data-path": f"own_code:{name}"} for name in ("Flaky", "generated")]
    log = on_grid(make_grid(nodes), {"num-server-rounds": 1, "device": "cpu"}).log
    assert "a sample cannot be read" in log and "Jane" not in log and "Jane" in caplog.text


def test_local_steps_read_only_their_batches(fit, monkeypatch):
    reads = []
    for rounds in (1, 3):
        monkeypatch.setattr(own_code.Generated, "reads", 0)
        fit(dataset="own_code:generated", local_steps=1, batch_size=3, num_server_rounds=rounds)
        reads.append(own_code.Generated.reads)
    assert reads[1] - reads[0] == 2 * 4 * 3


def test_a_model_of_prepared_tensors_refuses_image_files(fit):
    x = np.random.default_rng(0).random((40, 3, 4, 4))
    saved = fedmoo_app.load_model(fit(x=x, y=Y[:40], input_kind="raw")["folder"])
    with pytest.raises(FedmooError, match="apply their transform"):
        saved.predict(Image.new("RGB", (4, 4)))


def test_tensors_count_as_arrays(fit):
    x = torch.tensor(X).bfloat16().requires_grad_()
    plain = fit(x=x.detach().float().numpy(), y=Y)
    assert fit(x=x, y=torch.tensor(Y))["weights_sha256"] == plain["weights_sha256"]
    assert len(fedmoo_app.load_model(plain["folder"]).predict(x)) == 100
