"""A model's stored description decides how new data are read."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from table_files import patients, write

import fedmoo_app
from fedmoo_app.records.checkpoint import Origin
from fedmoo_app.records.conventions import Conventions


@pytest.fixture
def upside_down(tmp_path):
    """The bright half gives the class, and each image is marked as turned by 180 degrees."""
    rng, images, labels = np.random.default_rng(0), [], np.arange(100) % 2
    for label in labels:
        pixels = rng.integers(0, 80, (8, 8), dtype=np.uint8)
        pixels[4 * label : 4 * label + 4] += 150
        (exif := Image.Exif())[0x0112] = 3
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", exif=exif)
        images.append({"bytes": file.getvalue(), "path": ""})
    pq.write_table(pa.table({"image": images, "label": labels}), tmp_path / "d.parquet")
    return tmp_path / "d.parquet"


def test_images_are_turned_only_for_a_model_that_trained_on_turned_ones(
    fit, upside_down, monkeypatch
):
    def accuracy(folder):
        return fedmoo_app.load_model(folder).evaluate(upside_down)["accuracy"]

    keys = {"dataset": upside_down, "model": "mlp", "learning_rate": 0.2}
    assert accuracy(fit(**keys)["folder"]) == 1
    first = Origin(Conventions(unadjusted_images=True))
    monkeypatch.setattr("fedmoo_app.settings.origin_of", lambda _: first)
    folder = fit(**keys, resume=True)["folder"]
    assert accuracy(folder) == 1
    with safe_open(file := Path(folder, "model.safetensors"), "np") as stored:
        description = json.loads(stored.metadata()["fedmoo"])
    assert description["conventions"] == {"unadjusted_images": True}
    kept = ("model", "input_shape", "mean", "std", "class_names")
    as_format_1 = {"format": 1} | {key: description[key] for key in kept}
    save_file(
        load_file(file),
        alone := upside_down.with_name("model.safetensors"),
        {"fedmoo": json.dumps(as_format_1)},
    )
    assert accuracy(alone) == 1


def test_a_saved_model_keeps_its_codes_and_spellings_and_the_summary_names_a_copy(fit, tmp_path):
    columns = patients(level=[20, 31, 99, 25, 40, 37, -1], outcome=[0, 1])
    summary = fit(dataset=write(tmp_path / "t.csv", columns), missing_values="level:-1")
    assert any('"outcome" repeats the label' in each for each in summary["warnings"])
    model = fedmoo_app.load_model(summary["folder"])
    rows = [model.preprocess({"weight": [70], "level": [each]}).tolist() for each in ("", 99, -1)]
    assert rows[0] == rows[1] == rows[2]
    write(tmp_path / "new.csv", columns | {"label": [f"{n.upper()}." for n in columns["label"]]})
    assert (
        model.evaluate(tmp_path / "new.csv")["loss"] == model.evaluate(tmp_path / "t.csv")["loss"]
    )
