"""One changed row reaches the published model only through the noised sums.

A run on the first dataset records what each mechanism released. A run on its neighbour is handed
those releases in place of its own, and must then write the very same file. Each of its own sums
must also lie within the sensitivity that the noise is calibrated to.
"""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import fedmoo_app
from fedmoo_app.privacy import statistics
from fedmoo_app.runs import federations
from fedmoo_app.stages.privacy.dp_sgd import PrivateSgd
from fedmoo_app.stages.privacy.stage import Privacy

pytestmark = pytest.mark.slow

RUN = {"epsilon": 8, "privacy-seed": "1", "num-server-rounds": 2, "device": "cpu", "clip": 0.5}
RUN |= {"batch-size": 1000, "num-partitions": 2, "n-ac": 2, "n-sc": 2, "privacy": "sample"}
CHANGES = [
    {"chol": 9e8},
    {"chol": ""},
    {"chol": "see notes"},
    {"chol": 1e300},
    {"chol": "52,5"},
    {"chol": "52%"},
    {"": "ring her daughter"},
    {"ward": "Mrs Jones"},
    {"ward": ""},
    {"ward": "EU"},
    {"rare": "hiv"},
    {"rare": 312.4},
    {"label": "leprosy"},
    {"label": ""},
    {"label": 2.5},
]
KEYS = [{}, {"missing": "drop"}, {"task": "regression"}, {"privacy": "client"}]


class Releases:
    def __init__(self, monkeypatch):
        self.recorded, self.replayed = [], None
        noised, gradients, released = statistics.noised, PrivateSgd.gradients, Privacy.on_total

        def of_statistics(query, exact, *rest):
            def check(first):
                assert (first[0].channels, first[0].noise_multiplier, first[1].units) == (
                    query.channels,
                    query.noise_multiplier,
                    exact.units,
                )
                for own in zip(first[1].sums, exact.sums, first[1].names, exact.names, strict=True):
                    names = [own[2].get(k, 0) - own[3].get(k, 0) for k in {*own[2], *own[3]}]
                    assert np.linalg.norm([*np.subtract(*own[:2]), *names]) <= 2 + 1e-6

            return self.through((query, exact), noised(query, exact, *rest), check)

        def of_gradients(sgd, differentiate):
            def step(x, y, out, own=gradients(sgd, differentiate)):  # noqa: B008
                own(x, y, out)
                most, total = 2.001 * sgd._noising.clip / sgd._expected, out.clone()
                out.copy_(self.through(total, total, lambda first: self.near(first, total, most)))
                return 0.0

            return step

        def of_updates(privacy, current, reduced):
            result = released(privacy, current, reduced)
            if not privacy.is_of_clients:
                return result
            most = 2.001 * privacy.clip / privacy._n_sc
            return self.through(
                reduced.copy(), result, lambda first: self.near(first, reduced, most)
            )

        monkeypatch.setattr(statistics, "noised", of_statistics)
        monkeypatch.setattr(federations, "noised", of_statistics)
        monkeypatch.setattr(PrivateSgd, "gradients", of_gradients)
        monkeypatch.setattr(Privacy, "on_total", of_updates)
        monkeypatch.setattr("fedmoo_app.runs.local.usable_cores", lambda: 1)

    def through(self, exact, release, check):
        if self.replayed is None:
            self.recorded.append((exact, release))
            return release
        first, release = self.replayed.pop(0)
        check(first)
        return release

    @staticmethod
    def near(first, second, most):
        assert np.linalg.norm(np.asarray(first - second)) <= most

    def agree(self, run, change):
        first = contents(run())
        change()
        self.replayed = list(self.recorded)
        assert contents(run()) == first and not self.replayed
        return json.loads(first[0]["fedmoo"])


@pytest.fixture
def releases(monkeypatch):
    return Releases(monkeypatch)


def contents(summary):
    with safe_open(Path(summary["folder"], "model.safetensors"), "np") as file:
        names = file.keys()
        return file.metadata(), {name: file.get_tensor(name).tobytes() for name in names}


def run(config):
    return fedmoo_app.run(RUN | config, log=lambda line: None)


def ward(rng, rows=200):
    label = rng.integers(2, size=rows)
    columns = {"chol": rng.normal(200 + 30 * label, 30).round(1), "rare": ""}
    columns |= {"ward": rng.choice(["east", "west", "NA"], rows), "label": label, "": ""}
    return pd.DataFrame(columns).astype(object)


@pytest.mark.parametrize("seed", range(3 * len(CHANGES)))
def test_a_row_of_a_table(releases, make_grid, on_grid, tmp_path, seed):
    rng, keys = np.random.default_rng(seed), dict(random.Random(seed).choice(KEYS))
    table, on_sites = ward(rng), seed >= 2 * len(CHANGES)
    if keys.get("privacy") and not on_sites:
        keys |= {"num-partitions": 60, "n-ac": 60, "n-sc": 60}
    elif keys.get("privacy"):
        keys["epsilon"] = 500
    table.to_csv(tmp_path / "a.csv", index=False)
    ward(rng).to_csv(tmp_path / "b.csv", index=False)

    def trained():
        if not on_sites:
            return run(keys | {"dataset": tmp_path / "a.csv"})
        grid = make_grid([{"data-path": str(tmp_path / f"{name}.csv")} for name in "ab"])
        return on_grid(grid, RUN | keys | {"sites": "2"}).summary

    def change():
        for column, value in CHANGES[seed % len(CHANGES)].items():
            table.loc[rng.integers(len(table)), column] = value
        table.to_csv(tmp_path / "a.csv", index=False)

    assert "chol" in releases.agree(trained, change)["feature_names"]


def test_one_cell_does_not_set_the_decimal_mark(releases, tmp_path):
    table = ward(np.random.default_rng(0))
    table["chol"] = [f"{value:.3f}" for value in table.chol]

    def saved(cell):
        table.loc[7, "chol"] = cell
        table.to_csv(tmp_path / "a.csv", index=False, sep="\t")

    saved("252.5")
    trained = functools.partial(run, {"dataset": tmp_path / "a.csv", "decimal-mark": "point"})
    assert releases.agree(trained, lambda: saved("252,5"))["mean"][0] == pytest.approx(215, abs=30)
    with pytest.raises(fedmoo_app.FedmooError, match="set decimal-mark"):
        run({"dataset": tmp_path / "a.csv"})


def test_one_label_does_not_rename_the_classes(tmp_path):
    def classes(last):
        x, y, names = np.zeros((200, 2)), np.resize([1, 2], 200), ["none", "cold", "flu"]
        np.savez(tmp_path / "a.npz", x=x, y=[*y[:-1], last], class_names=names)
        return json.loads(contents(run({"dataset": tmp_path / "a.npz"}))[0]["fedmoo"])[
            "class_names"
        ]

    assert classes(0) == classes(2) == ["cold", "flu"]
    with pytest.raises(fedmoo_app.FedmooError, match="their positions from 0 to 2"):
        classes(3)


@pytest.mark.parametrize("model", ["cnn", "own_methods:renormalising"])
def test_a_row_of_tokens(releases, tmp_path, model):
    x, path = np.random.default_rng(0).integers(100, size=(120, 4)), tmp_path / "tokens.npz"
    np.savez(path, x=x, y=x[:, 0] % 2)

    def change():
        x[0] = 199
        np.savez(path, x=x, y=x[:, 0] % 2)

    config = {"dataset": path, "input-kind": "tokens", "model": model, "validation-fraction": 0}
    releases.agree(lambda: run(config), change)


def test_one_image_of_another_size_and_colour(releases, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(100):
        (folder := tmp_path / ("cat", "dog")[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(255, size=(8, 8), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )

    def change():
        Image.new("RGB", (90, 30), "red").save(tmp_path / "cat" / "0.png")

    assert releases.agree(lambda: run({"dataset": tmp_path}), change)["input_shape"] == [1, 8, 8]


def test_the_check_notices_a_weight_that_a_forward_pass_wrote(releases, monkeypatch, tmp_path):
    monkeypatch.setattr("fedmoo_app.backends.flat.FlatModel.undoing", lambda self: lambda: None)
    with pytest.raises(AssertionError), torch.random.fork_rng(devices=[]):
        test_a_row_of_tokens(releases, tmp_path, "own_methods:renormalising")
