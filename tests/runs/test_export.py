"""`model.onnx` and the README's code give the run's answers where fedmoo cannot be imported."""

import csv
import json
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from exported import by_readme
from markdown_it import MarkdownIt
from PIL import Image
from tiny_models import image_model, pictures, reviews
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app.cli.main import app
from fedmoo_app.data.prediction.preprocessing import Preprocessing
from fedmoo_app.data.tables.features import Encoder, table_columns
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.runs.saved.onnx_graph import Graph
from fedmoo_app.runs.saved.onnx_table import columns_of, table_features
from fedmoo_app.tabular.features import Features

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parents[1] / "release"
MARKUP = '```"); exit() # <b>|[a](b)'
QUICK = {"num_partitions": 2, "n_ac": 2, "n_sc": 2, "num_server_rounds": 2}


@pytest.fixture
def export(fit, tmp_path):
    def run(**settings):
        summary = fit(**QUICK | settings)
        named = {key: settings[key] for key in ("model", "task") if key in settings}
        saved = fedmoo_app.load_model(summary["folder"], **named)
        return saved, saved.export(tmp_path / "out")

    return run


def normal(*shape):
    return np.random.default_rng(0).normal(5, 2, shape).astype(np.float32)


def assert_same(answers, saved, samples):
    assert isinstance(answers, dict), answers
    due = saved.predict(samples)
    if np.asarray(due).dtype.kind == "f":
        np.testing.assert_allclose(answers["prediction"], due, 1e-5, 1e-5, strict=True)
    else:
        assert answers["prediction"].tolist() == np.asarray(due).tolist()
        np.testing.assert_allclose(answers["probabilities"], saved.probabilities(samples), 0, 1e-5)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def test_dirty_rows_get_what_the_command_predicts(fit, tmp_path):
    rng = np.random.default_rng(0)
    header = ["Blood Sugar", "prediction", MARKUP, "Sex (1=male)", "chol", "label"]
    rows = [
        [
            -999 if n % 17 == 0 else round(sugar, 1),
            rng.choice(["Day ward", "night", MARKUP, ""]),
            rng.integers(5),
            rng.integers(2),
            rng.choice([0, 180, 210, 240]),
            MARKUP if sugar + rng.normal(0, 20) > 110 else "well",
        ]
        for n, sugar in enumerate(rng.normal(100, 20, 300))
    ]
    dirty = [
        [" 95 ", " DAY  WARD. ", "<3", "1", "refused"],
        ["NA", "?", "not done", "", "0"],
        ["-999", "never seen", "999", "0", "0.0"],
        ["1e4", "Refused", "-", ".a", "2e2"],
        ["", "", "", "", ""],
        *(row[:-1] for row in rows[:60]),
    ]
    data = write_csv(tmp_path / "old.csv", [header, *rows])
    new = write_csv(tmp_path / "new.csv", [row[::-1] for row in [header[:-1], *dirty]])
    keys = {"missing_values": "refused,chol:0", "threshold": 0.3, "positive_class": MARKUP}
    run, folder = fit(dataset=data, **keys, **QUICK)["folder"], tmp_path / "out"
    done = CliRunner().invoke(app, ["export", run, str(folder)])
    assert done.exit_code == 0 and "model = ..." not in done.stdout

    one = {name: [cell] for name, cell in zip(header, rows[1][:-1], strict=False)}
    found, single, empty, *errors = by_readme(
        folder,
        "predict(read_csv(new))",
        "predict(one)",
        "predict(dict.fromkeys(one, []))",
        "predict(one | {'chol': ['1,234']})",
        "predict(one | {'chol': [1e300]})",
        "predict({'chol': [1]})",
        new=new,
        one={name: np.array(cells).tolist() for name, cells in one.items()},
    )
    _, *due = csv.reader(CliRunner().invoke(app, ["predict", run, str(new)]).stdout.splitlines())
    chances = np.array([row[-2:] for row in due], float)
    assert found["prediction"].tolist() == [row[-3] for row in due]
    assert (found["prediction"] == MARKUP).tolist() == (chances[:, 0] > 0.3).tolist()
    assert ((chances[:, 0] > 0.3) & (chances[:, 0] < 0.5)).any()
    np.testing.assert_allclose(found["probabilities"], chances, atol=1e-5)
    np.testing.assert_allclose(single["probabilities"], chances[6:7], atol=1e-5)
    assert [*found][:3] == ["prediction", "probabilities", "unusual"]
    assert empty["probabilities"].shape == (0, 2)
    assert np.argwhere(found["unusual"]).tolist() == [[2, 1], [3, 0]]
    assert len(found["warnings"]) == 2 and not single["warnings"]
    causes = ["is not a plain number", "too large for float32", "one column named 'blood_sugar'"]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))

    page = MarkdownIt().enable("table").render((folder / "README.md").read_text(encoding="utf-8"))
    assert "&lt;b&gt;|[a](b)</td>" in page and "<b>" not in page and page.count("<pre>") == 1
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert b"onnx_model.py" not in (folder / "model.onnx").read_bytes()


def table_schema(*features):
    scaling = {"mean": (0.5,) * len(features), "std": (0.5,) * len(features)}
    shape = {"input_kind": "table", "input_shape": (len(features),)}
    return Schema(feature_names=features, class_names=("a", "b"), **shape, **scaling)


def encoded_by_graph(preprocessing, cells, file):
    graph = Graph()
    graph.output("x", table_features(graph, preprocessing), np.float32, ["N", None])
    graph.save(file, {})
    return onnxruntime.InferenceSession(file).run(["x"], {"c": cells})[0]


@pytest.mark.parametrize("is_literal", [False, True])
@pytest.mark.parametrize(
    "categories",
    [
        ["1", "2", "-3", "12", "1 2", "(missing)"],
        ["1", "2", "30", "(missing)"],
        ["EU", "US", "AA", "Aa", "-", "N/A.", "(missing)"],
        ["true", "false", "YES", "a.b", "(x)+[y]\\", "two\nlines", "..", "(missing)"],
        ["Stra\xdfe", "\u0130zmir", "Z\xfcrich", "\u039f\u03b4\u03cc\u03c2", "\u6771\u4eac", "NA"],
    ],
)
def test_the_graph_reads_every_spelling_as_the_run_does(tmp_path, categories, is_literal):
    preprocessing = Preprocessing(
        table_schema(*(f"c={name}" for name in categories)),
        keys=TableKeys(missing_values="Not asked,c:9,other:2"),
        conventions=Conventions(literal_values=is_literal),
    )
    changes = [
        *(str, str.upper, str.casefold, str.title, " ".join, "\u200b".join),
        *(form.format for form in (" {}\xa0", "{}.", "{} ..", "{}.0", "{},0", "{}.00", "{}x")),
        lambda text: "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text),
    ]
    others = ["", "?", "na", "n/a", "NaN", "#DIV/0!", "-", "--", "not asked", "9", "axb", "new"]
    cells = [change(text) for text in categories + others for change in changes]
    cells += [unicodedata.normalize("NFD", each) for each in categories]

    def encoded(cell):
        # As it would be read from a file that also has the usual categories.
        usual = [each for each in categories if each != "(missing)"]
        table = preprocessing.inputs_of({"c": [unicodedata.normalize("NFC", cell), *usual]})
        return preprocessing.transformed(table, Encoder(preprocessing.feature_names), [])[0]

    found = encoded_by_graph(preprocessing, np.array(cells, object), tmp_path / "c.onnx")
    assert [c for c, row in zip(cells, found, strict=True) if (row != encoded(c)).any()] == []


@pytest.mark.parametrize(
    ("feature", "cells"), [("c", np.array([1, -999.0])), ("c=a", np.array(["a", "?"], object))]
)
def test_a_gap_is_an_error_if_the_run_refuses_gaps(tmp_path, feature, cells):
    preprocessing = Preprocessing(table_schema(feature), keys=TableKeys(missing="refuse"))
    assert encoded_by_graph(preprocessing, cells[:1], tmp_path / "c.onnx").tolist() == [[1]]
    with pytest.raises(Exception, match="A value is missing"):
        encoded_by_graph(preprocessing, cells, tmp_path / "c.onnx")


def test_a_column_may_have_an_equals_sign_in_its_name():
    schema = table_schema("age>=65", "a=b", "a_b=(missing)", "pay=<=50k", "pay=>50k", "x=1")
    columns = [(each.name, [*each.positions]) for each in columns_of(Preprocessing(schema))]
    assert columns == [
        *(("age>=65", [None]), ("a=b", [None, "(missing)"])),
        *(("pay", ["<=50k", ">50k"]), ("x", ["1"])),
    ]
    assert [each.name for each in table_columns(schema)] == [name for name, _ in columns]
    assert Features(schema).numbers.tolist() == [0, 1]
    features = Features(table_schema("arm=a", "arm=b", "arm_a", "arm_a=(missing)"))
    assert features.gap_flags.tolist() == [-1, -1, 3, -1] and features.numbers.tolist() == [2]


def patients(target, count=600):
    """Only `dose` has gaps in training, and they tell of the target."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(20, 90, count), "dose": rng.normal(0, 1e-3, count)})
    table["ward"], table["age>=65"] = rng.choice(["a", "b", "c"], count), 1 * (table.age >= 65)
    table.loc[::7, "dose"] = np.nan
    risk = table.age / 20 + (1e3 * table.dose.fillna(2e-3)).abs() * 2 + (table.ward == "c")
    risk += rng.normal(0, 0.3, count)
    if target:
        return table.assign(label=pd.qcut(risk, target, [*"xyz"[:target]]))
    return table.assign(label=500 + 100 * risk, other=-risk)


def on_the_thresholds(table, file):
    """For each split of a number, rows with the float32 values on its two sides."""
    learner = json.loads(file.read_bytes())["learner"]
    names, rows = json.loads(learner["attributes"]["features"]), []
    for tree in learner["gradient_booster"]["model"]["trees"]:
        splits = (tree[key] for key in ("split_indices", "split_conditions", "left_children"))
        for feature, value, left in zip(*splits, strict=True):
            if left >= 0 and names[feature] in ("age", "dose"):
                sides = np.float32(value), np.nextafter(np.float32(value), np.float32("-inf"))
                some = table.sample(4, random_state=len(rows))
                rows += [some.assign(**{names[feature]: float(each)}) for each in sides]
    assert len(rows) > 20
    return pd.concat(rows)


@pytest.mark.parametrize(
    ("model", "classes", "keys"),
    [
        ("trees", 2, {"threshold": 0.3}),
        ("trees", 3, {}),
        ("trees", 2, {"privacy": "sample", "epsilon": 50, "privacy_seed": "1"}),
        ("auto", 0, {"task": "regression", "label_column": "label,other"}),
        ("linear", 3, {}),
        ("linear", 0, {"task": "regression", "drop_columns": "other"}),
    ],
    ids=str,
)
def test_trees_and_linear_models_give_the_runs_answers(tmp_path, model, classes, keys):
    (table := patients(classes)).to_csv(tmp_path / "old.csv", index=False)
    keys = keys | {"model": model, "num_partitions": 2, "num_server_rounds": 14}
    run, folder = tmp_path / "run", tmp_path / "out"
    fedmoo_app.run(dataset=tmp_path / "old.csv", output_dir=run, log=lambda line: None, **keys)
    assert CliRunner().invoke(app, ["export", str(run), str(folder)]).exit_code == 0
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    saved, table = fedmoo_app.load_model(run), table[["age", "dose", "ward", "age>=65"]]
    odd = {"age": np.nan}, {"dose": np.nan}, {"ward": "never seen"}, {"ward": ""}
    parts = [table, *(table[:15].assign(**each) for each in odd)]
    calls = ["predict(new)"]
    if model != "linear":
        file = folder / "model.xgboost.json"
        assert file.read_bytes() == (run / file.name).read_bytes()
        parts.append(on_the_thresholds(table, file))
        calls.append("{'answers': predict_with_xgboost(new)}")
    new = {name: cells.tolist() for name, cells in pd.concat(parts).items()}
    found, *boosted = by_readme(folder, *calls, blocks=len(calls), new=new)
    assert_same(found, saved, new)
    due = saved.probabilities(new) if classes else saved.predict(new)
    if boosted:
        np.testing.assert_allclose(boosted[0]["answers"], due[:, 1] if classes == 2 else due, 1e-5)
    elif not classes:
        own = json.loads((folder / "schema.json").read_bytes())
        outputs = saved.preprocess(new).numpy() @ np.transpose(own["weight"]) + own["bias"]
        np.testing.assert_allclose((own["shift"] + own["scale"] * outputs).ravel(), due, 1e-5)


@pytest.mark.parametrize("rounds", [1, 6])
def test_trees_on_an_array_export_even_without_a_split(tmp_path, rounds):
    x = normal(200, 3) * (rounds > 1) + np.arange(200)[:, None] % 2
    y, keys = normal(200, 3)[:, 0] > 4, {"model": "trees", "num_server_rounds": rounds}
    if rounds == 1:
        keys |= {"criteria": "l1", "lambda_": 0.99}
    summary = fedmoo_app.run(x=x, y=y, output_dir=tmp_path / "run", num_partitions=2, **keys)
    assert bool(summary["fitted"]["trees"]) == (rounds > 1)
    saved = fedmoo_app.load_model(summary["folder"])
    assert_same(*by_readme(saved.export(tmp_path / "out"), "predict(x)", x=x), saved, x)


def test_images_are_files_or_pixels_in_the_runs_unit(export, tmp_path):
    x, y = pictures(40)
    saved, folder = export(x=x, y=y, model="lenet")
    files = [tmp_path / name for name in ("turned.jpg", "clear.png", "deep.png")]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(x[0]).resize((400, 300)).save(files[0], exif=exif)
    Image.fromarray(np.dstack([x[1], x[2][..., 0]])).save(files[1])
    Image.fromarray(x[3][..., 0].astype(np.uint16) * 257).save(files[2])
    calls = "predict(x)", "predict(files)", "predict(x / 255)", "predict(x[:, 1:])"
    arrays, read, dark, small = by_readme(folder, *calls, x=x, files=files)
    assert_same(arrays, saved, x)
    assert_same(read, saved, files)
    assert "pixels are in another unit" in dark and "invalid dimensions" in small


@pytest.mark.parametrize(
    ("kind", "shape", "task", "y"),
    [
        ("signal", (2, 45), "regression", 1000 + 50 * normal(40, 2)),
        ("volume", (3, 24, 5), "multilabel", normal(40, 3) > 5),
    ],
    ids=["signal", "volume"],
)
def test_arrays_give_values_in_the_targets_units_or_labels(export, kind, shape, task, y):
    x = normal(40, *shape)
    saved, folder = export(x=x, y=y, input_kind=kind, task=task)
    found, gap = by_readme(folder, "predict(x)", "predict(x * np.nan)", x=x)
    assert_same(found, saved, x)
    assert "holds NaN" in gap


def test_tokens_are_whole_numbers_that_the_model_knows(export):
    x = np.random.default_rng(0).integers(-1, 20, (40, 6))
    saved, folder = export(x=x, y=x[:, 0] % 3, input_kind="tokens", model="mlp")
    found, high, broken = by_readme(folder, "predict(x)", "predict(x + 9)", "predict(x / 2)", x=x)
    assert_same(found, saved, x)
    assert "no token id above 19" in high and "Cannot cast" in broken


def test_texts_are_hashed_by_the_readmes_code(export):
    texts, moods = reviews(40)
    saved, folder = export(x=texts, y=moods)
    texts = [*texts[:5], "", "GOOD, \uff42ad \u6771\u4eac!", "bad " * 300 + "good " * 300]
    assert_same(*by_readme(folder, "predict(texts)", texts=texts), saved, texts)


def test_a_stored_run_of_an_earlier_release_exports(tmp_path):
    due = json.loads((RELEASE / "b08c6fd/answers.json").read_bytes())["runs/table"]
    folder = fedmoo_app.load_model(RELEASE / "b08c6fd/runs/table").export(tmp_path / "out")
    (found,) = by_readme(folder, "predict(read_csv(new))", new=RELEASE / "b08c6fd" / due["data"])
    np.testing.assert_allclose(found["probabilities"], due["probabilities"], atol=1e-5)


def test_a_timm_model_has_its_resizing_inside(export, tmp_path):
    x, y = pictures(24)
    saved, folder = export(x=x, y=y, model=image_model(tmp_path / "base"), trainable="head")
    assert_same(*by_readme(folder, "predict(x)", x=x), saved, x)
    assert "timm.create_model" in (folder / "README.md").read_text()


def test_an_own_model_may_return_one_probability(export):
    x = normal(40, 3)
    saved, folder = export(x=x, y=x[:, 0] > 5, model="exported:Squashing", threshold=0.4)
    assert_same(*by_readme(folder, "predict(x)", x=x), saved, x)


def test_an_own_task_takes_batches_of_the_sizes_that_were_traced(export):
    own = {"model": "exported:Masked", "task": "exported:Cautious"}
    saved, folder = export(dataset="exported:padded", **own)
    ids = np.random.default_rng(0).integers(10, size=(7, 60))
    short, long = ({"ids": each, "mask": each > 0} for each in (ids[:, :30], ids))
    found, refused = by_readme(folder, "predict(short)", "predict(long)", short=short, long=long)
    assert_same(found, saved, short)
    assert "size of at most 50" in refused


@pytest.mark.parametrize(
    ("name", "cause"), [("Branching", "could not be converted"), ("Drifting", "the run")]
)
def test_a_model_that_does_not_convert_gets_a_note_and_its_weights(export, caplog, name, cause):
    x = normal(40, 3)
    _, folder = export(x=x, y=x[:, 0] > 5, model=f"exported:{name}")
    assert {path.name for path in folder.iterdir()} == {
        *("README.md", "model.safetensors", "schema.json")
    }
    for text in (folder / "README.md").read_text(), caplog.text:
        assert "has no model.onnx" in text and cause in text
