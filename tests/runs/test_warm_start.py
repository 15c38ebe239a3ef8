import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import reviews, text_model

import fedmoo_app
from fedmoo_app import FedmooError, SettingError

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
STILL = {"learning_rate": 1e-12, "num_server_rounds": 1}


def write(path, shift, outcomes, wards, header="age,ward,label"):
    rng = np.random.default_rng(shift)
    age = rng.normal(shift, 10, 200)
    rows = [
        {
            "age": a,
            "ward": rng.choice(wards),
            "label": outcomes[int(a > 50) - (a < 40) * (len(outcomes) > 2)],
        }
        for a in age
    ]
    names = header.split(",")
    path.write_text("\n".join([header, *(",".join(str(row[n]) for n in names) for row in rows)]))
    return path


@pytest.fixture
def first(fit, tmp_path):
    data = write(tmp_path / "old.csv", 48, ["ill", "well", "dead"], ["a", "b"])
    return fit(dataset=data, model="mlp", learning_rate=0.2)["folder"]


@pytest.fixture
def later(tmp_path):
    """Older patients of fewer classes, with a new ward, and the columns in another order."""
    return write(tmp_path / "new.csv", 56, ["ill", "well"], ["b", "c"], "ward,label,age")


@pytest.mark.parametrize("trainable", ["all", "head", "lora:2"])
def test_a_run_starts_with_the_scaling_features_and_classes_of_the_first(
    fit, first, later, trainable
):
    second = fit(dataset=later, model="mlp", init_from=first, trainable=trainable, **STILL)
    before, after = (fedmoo_app.load_model(each) for each in (first, second["folder"]))
    assert after.class_names == ("dead", "ill", "well")
    np.testing.assert_allclose(after.probabilities(later), before.probabilities(later), atol=1e-5)


def test_sites_start_from_it_too(first, later, make_grid, on_grid):
    grid = make_grid([{"name": name, "data-path": str(later)} for name in "ab"])
    config = {"model": "mlp", "init-from": first, "learning-rate": 1e-12, "num-server-rounds": 1}
    folder = on_grid(grid, config | {"trainable": "head", "device": "cpu"}).summary["folder"]
    own, due = (fedmoo_app.load_model(each).probabilities(later) for each in (folder, first))
    np.testing.assert_allclose(own, due, atol=1e-5)


def test_a_regression_keeps_its_targets_scaling(fit):
    x = RNG.normal(size=(200, 2))
    old = fit(x=x, y=100 + 9 * x[:, 0], task="regression")["folder"]
    new = fit(x=x + 1, y=109 + 9 * x[:, 0], task="regression", init_from=old, **STILL)
    assert new["test"]["r2"] > 0.8


@pytest.mark.parametrize("trainable", ["lora:2", "lora:4", "head", "all"])
def test_adapters_are_carried_on_or_merged(fit, tmp_path, trainable):
    texts, moods = reviews(60)
    config = {"x": texts, "y": moods, "model": text_model(tmp_path / "bert")}
    old = fit(**config, trainable="lora:2", learning_rate=0.3, num_server_rounds=2)["folder"]
    new = fit(**config, trainable=trainable, init_from=old, **STILL)
    own, due = (fedmoo_app.load_model(each).probabilities(texts) for each in (new["folder"], old))
    np.testing.assert_allclose(own, due, atol=1e-5)
    is_base_sent = new["cost"]["total_bytes"] > 4 * new["parameters"] * 12
    assert is_base_sent == (trainable in ("lora:4", "head"))


def test_plain_tensors_keep_all_but_a_head_of_another_size(fit, first, tmp_path, caplog):
    file = fedmoo_app.load_model(first).export(tmp_path / "out") / "model.safetensors"
    config = {"x": RNG.normal(size=(80, 3)), "y": np.arange(80) % 5, "model": "mlp", **STILL}
    saved, given = (
        load_file(f"{fit(**config, init_from=file)['folder']}/model.safetensors"),
        load_file(file),
    )
    torch.testing.assert_close(saved["3.weight"], given["3.weight"])
    assert len(saved["5.bias"]) == 5 and "5.weight, 5.bias of the right shape" in caplog.text
    save_file({"5.bias": torch.zeros(5)}, file)
    with pytest.raises(
        SettingError, match=r"init-from=.*nothing of the right name and shape for 1\.w"
    ):
        fit(**config, init_from=file)


def test_what_does_not_fit_is_named(fit, first, later, tmp_path):
    other = write(tmp_path / "other.csv", 50, ["ill", "cured"], ["a"])
    cases = {
        "also have cured": {"dataset": other},
        "lack columns of its model: 'age'": {"drop_columns": "age"},
        "lack columns of its model: 'ward'": {"drop_columns": "ward"},
        "no column to learn from": {"drop_columns": "age,ward"},
        'model="cnn": differs from that of init-from.*model="mlp"': {"model": "cnn"},
        "has class targets": {"task": "regression", "label_map": "ill:1/well:0/dead:2"},
        '"age" is an input of its model': {"task": "regression", "label_column": "age"},
        "init-from=.*there is no": {"init_from": tmp_path},
        "neither a run's folder nor its model": {"init_from": later},
    }
    for message, changes in cases.items():
        with pytest.raises(FedmooError, match=message):
            fit(**{"dataset": later, "model": "mlp", "init_from": first} | changes)


def test_a_feature_may_name_the_sites(fit, first, later):
    second = fit(dataset=later, model="mlp", init_from=first, partition="site:ward", n_ac=2, n_sc=2)
    assert set(second["clients"]) == {"b", "c"}


def test_a_dropped_column_takes_no_other_with_it(fit, tmp_path):
    rows = np.column_stack([RNG.normal(size=(200, 3)), np.arange(200) % 2])
    np.savetxt(tmp_path / "t.csv", rows, "%g", ",", header="age,ward,ward=icu,label", comments="")
    given = {"dataset": tmp_path / "t.csv", "model": "mlp", "drop_columns": "ward"}
    first = fit(**given)
    assert fit(**given, init_from=first["folder"])["parameters"] == first["parameters"]
