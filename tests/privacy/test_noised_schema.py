"""Classes, categories and scaling from noised statistics: what they find, and what they hide."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedmoo_app
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.privacy.statistics import BINS, as_one_unit, noised
from fedmoo_app.protocol.statistics import Answer, Channel, Query
from fedmoo_app.runs.federations import simulated
from fedmoo_app.runs.saved.model_file import description_in

PRIVATE = {"privacy": "sample", "epsilon": 4, "privacy_seed": "1"}


def patients(rows, seed=0):
    rng = np.random.default_rng(seed)
    numbers = {
        "year": rng.integers(1990, 2020, rows),
        "income": rng.lognormal(10, 0.7, rows).round(),
        "dose": rng.normal(0, 1e-3, rows),
        "depth": rng.normal(-120, 15, rows),
        "smokes": (rng.random(rows) < 0.1).astype(int),
        "gappy": np.where(rng.random(rows) < 0.4, np.nan, rng.normal(70, 10, rows)),
    }
    others = {"row": 1 + np.arange(rows), "ward": rng.choice(["east", "west"], rows)}
    others |= {"seen": rng.choice(["2024-01-02", "2024-01-03"], rows), "doctor": "Ames"}
    table = pd.DataFrame(numbers | others | {"label": rng.choice(["ill", "well"], rows)})
    table.loc[:2, ["ward", "label"]] = "Jones", "leprosy"
    return table


@pytest.mark.parametrize("on_sites", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_it_finds_each_columns_own_scale(make_grid, on_grid, tmp_path, settings_of, on_sites, seed):
    table, keys = patients(4000, seed), PRIVATE | {"privacy_seed": str(seed)}
    table.to_csv(tmp_path / "a.csv", index=False)
    if on_sites:
        patients(4000, 9).to_csv(tmp_path / "b.csv", index=False)
        grid = make_grid([{"data-path": str(tmp_path / f"{name}.csv")} for name in "ab"])
        settings = settings_of(
            **keys, n_ac=2, n_sc=2, sites="2", num_server_rounds=1, local_steps=1
        )
        folder = on_grid(grid, settings.as_config()).summary["folder"]
        schema = description_in(Path(folder, "model.safetensors"))
        assert not any(b"Jones" in f.read_bytes() for f in Path(folder).iterdir())
    else:
        schema = simulated(settings_of(**keys, dataset=tmp_path / "a.csv")).schema
    numbers = ("year", "income", "dose", "depth", "smokes", "gappy")
    assert schema.feature_names == (*numbers, "gappy=(missing)", "ward=east", "ward=west")
    assert schema.class_names == ("ill", "well")
    for name, mean, std in zip(numbers, schema.mean, schema.std, strict=False):
        assert abs(mean - table[name].mean()) < table[name].std(), name
        assert 0.5 < std / table[name].std() < 2, name


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_it_scales_images_and_targets(tmp_path, settings_of, unit):
    rng = np.random.default_rng(0)
    x, y = rng.normal([50, 100, 150], 20, (3000, 4, 4, 3)), rng.normal(5000, 300, 3000)
    np.savez(tmp_path / "a.npz", x=x.astype(np.uint8), y=y)
    keys = PRIVATE | {"privacy": unit, "num_partitions": 1000, "task": "regression"}
    schema = simulated(settings_of(**keys, dataset=tmp_path / "a.npz")).schema
    assert (*schema.mean, *schema.target_mean) == pytest.approx((50, 100, 150, 5000), rel=0.1)
    assert (*schema.std, *schema.target_std) == pytest.approx((20, 20, 20, 300), rel=0.5)


@pytest.mark.parametrize("least", [1, 5])
def test_a_name_at_the_boundary_passes_as_seldom_as_delta_says(least):
    query = Query("", "histogram", (Channel("class"),), 3.0, 0.05)
    exact = Answer([[0.0] * BINS], [{"boundary": least, "below": least - 1, "common": 30}], 40)
    streams = (secret_stream("a", "", number) for number in range(2000))
    found = [name for each in streams for name in noised(query, exact, each, least, False).names[0]]
    assert 70 < found.count("boundary") < 130 and found.count("common") == 2000
    assert "below" not in found
    assert not noised(replace(query, delta=0), exact, secret_stream("", "", 0), 1, False).names[0]


def test_a_clients_answer_counts_as_one_whatever_it_claims():
    own = as_one_unit(Answer([[300.0]], [{str(n): 400.0 - n for n in range(500)}], 10**6))
    assert np.linalg.norm([*own.sums[0], *own.names[0].values()]) == pytest.approx(1)
    assert (len(own.names[0]), own.units) == (100, 1)


def test_what_the_noise_hides_is_said(fit, tmp_path):
    table = patients(1000).assign(note=[f"case {n % 400}" for n in range(1000)])
    table.loc[:149, "label"] = [f"rare {n}" for n in range(150)]
    table.to_csv(tmp_path / "a.csv", index=False)
    summary = fit(**PRIVATE, dataset=tmp_path / "a.csv", num_server_rounds=1, local_steps=1)
    said = " ".join(summary["warnings"])
    assert '"note"' in said and "of the samples belong to classes that are too rare" in said
    assert summary["test_samples"] == 170 and "rare 1" not in json.dumps(summary)


def test_hidden_classes_are_presumed_only_if_they_fit(fit, tmp_path):
    def classes(labels, **keys):
        np.savez(tmp_path / "a.npz", x=np.zeros((60, 2)), y=np.resize(labels, 60))
        keys |= {"dataset": tmp_path / "a.npz", "num_server_rounds": 1}
        return fedmoo_app.load_model(
            fit(**PRIVATE | {"epsilon": 0.1}, **keys)["folder"]
        ).class_names

    assert list(classes([0, 1])) == ["0", "1"]
    assert list(classes([1, 2], label_map="1:ill/2:well")) == ["ill", "well"]
    assert list(classes([1, 2], label_map="1:False/2:True/9:?")) == ["false", "true"]
    with pytest.raises(fedmoo_app.SettingError, match=r"48 samples are too few .* schema-from"):
        classes([1, 2])


@pytest.mark.parametrize("unit", ["sample", "client"])
def test_sites_whose_hidden_classes_are_not_0_and_1_are_refused(make_grid, on_grid, tmp_path, unit):
    patients(1500).assign(label=np.arange(1500) % 150 + 2).to_csv(tmp_path / "a.csv", index=False)
    grid = make_grid([{"data-path": str(tmp_path / "a.csv")}])
    keys = {"privacy": unit, "epsilon": 1, "privacy-seed": "1", "sites": "1", "n-ac": 1, "n-sc": 1}
    with pytest.raises(
        fedmoo_app.SettingError, match="too few for it: its noise hides the classes"
    ):
        on_grid(grid, keys)


@pytest.mark.parametrize(
    ("keys", "saved"),
    [
        ({"missing": "drop"}, lambda text: text),
        ({"label_column": "ward"}, lambda text: text),
        ({"task": "regression", "label_column": "gappy"}, lambda text: text),
        ({"privacy": "client", "seed": 3, "label_map": "ill:well/leprosy:ill"}, lambda text: text),
        ({"partition": "site:ward"}, lambda text: text),
        ({}, lambda text: "Ward 7\n\n" + text.replace("\n", "\n\n")),
        ({}, lambda text: text + text.split("\n", 1)[1]),
    ],
)
def test_no_key_title_or_appended_row_moves_a_test_row(tmp_path, settings_of, keys, saved):
    from harness import simulated as dealt

    def trained_doses(text, **keys):
        (tmp_path / "a.csv").write_text(text)
        dataset = dealt(settings_of(**PRIVATE | keys, dataset=tmp_path / "a.csv")).data.dataset
        return dataset.x_train[:160, dataset.feature_names.index("dose")].tolist()

    text = patients(200).to_csv(index=False)
    assert trained_doses(saved(text), **keys) == trained_doses(text)
