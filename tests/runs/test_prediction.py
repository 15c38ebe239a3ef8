import csv
import io
import itertools

import numpy as np
import openpyxl
import pytest
from PIL import Image
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app.cli.main import app
from fedmoo_app.data.prediction.new_data import new_data
from fedmoo_app.runs.saved.prediction import as_text

FEW = {"num_partitions": 2, "n_ac": 2, "n_sc": 2, "num_server_rounds": 8, "device": "cpu"}


def train(folder, **settings):
    fedmoo_app.run(output_dir=folder / "run", log=lambda line: None, **FEW | settings)
    return folder / "run"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def predicted(run, data, *more):
    output = run.parent / "out.csv"
    result = command("predict", run, data, "--output", output, *more)
    assert result.exit_code == 0, (result.output, result.exception)
    return list(csv.DictReader(io.StringIO(output.read_text("utf-8"), newline="")))


def refusal(*words):
    result = command("predict", *words)
    assert result.exit_code != 0
    return f"{result.output}{result.exception}"


def written(path, text, encoding="utf-8"):
    path.write_text(text, encoding)
    return path


def ward_rows(count):
    rng = np.random.default_rng(0)
    for n in range(count):
        age = "" if n % 10 == 0 else 40 + 30 * (n % 2) + int(rng.integers(10))
        yield f"P{n},{age},{['north', 'süd'][n % 3 == 0]},{['well', 'ill'][n % 2]}"


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    root = tmp_path_factory.mktemp("ward")
    data = written(root / "t.csv", "\n".join(["PatientID,age,region,state", *ward_rows(200)]))
    return train(root, dataset=str(data), label_column="state")


def test_each_row_gets_its_id_a_class_and_probabilities(ward, tmp_path):
    text = "Region;AGE;PatientID\nnorth;42;b\n\nsüd;77;a\nmars;;c\n"
    rows = predicted(ward, written(tmp_path / "new.csv", text))
    assert list(rows[0]) == ["PatientID", "prediction", "probability_ill", "probability_well"]
    assert [row["PatientID"] for row in rows] == ["b", "a", "c"]
    assert [row["prediction"] for row in rows[:2]] == ["well", "ill"]
    chances = fedmoo_app.load_model(ward).probabilities(tmp_path / "new.csv")
    assert [float(row["probability_ill"]) for row in rows] == pytest.approx(chances[:, 0])


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
def test_a_row_of_empty_cells_keeps_its_place_unless_it_is_last(ward, tmp_path, name):
    cells = [("age", "region"), ("", ""), (42, "north"), ("", ""), (77, "süd"), ("", "")]
    written(tmp_path / "new.csv", "".join(f"{age},{region}\n" for age, region in cells))
    book = openpyxl.Workbook()
    for row in cells:
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    rows = predicted(ward, tmp_path / name)
    assert [row["row"] for row in rows] == ["1", "2", "3", "4"]
    assert [row["prediction"] for row in rows[1::2]] == ["well", "ill"]


@pytest.mark.parametrize(("age", "is_far"), [(110, False), (42 * 365, True)])
def test_values_far_from_the_training_data_get_a_note(ward, tmp_path, age, is_far):
    data, notes = written(tmp_path / "new.csv", f"age,region\n{age},north\n50,süd\n"), []
    list(new_data(str(data), "", fedmoo_app.load_model(ward).preprocessing, "", notes))
    assert ["from the training mean: 1 in age." in note for note in notes] == [True] * is_far


def test_a_gap_is_the_training_mean_with_its_indicator(ward):
    model = fedmoo_app.load_model(ward)
    schema = model.preprocessing.schema
    x = model.preprocess({"age": [None, 50.0], "region": ["north", "north"]}).numpy()
    raw = dict(zip(model.feature_names, (x * schema.std + schema.mean)[0], strict=True))
    assert raw["age"] == pytest.approx(schema.mean[model.feature_names.index("age")])
    assert raw["age=(missing)"] == pytest.approx(1)


def test_a_long_file_is_read_in_parts_and_keeps_its_order(ward, tmp_path):
    lines = ["PatientID,age,region,state", *ward_rows(40_000)]
    data = written(tmp_path / "long.csv", "\n".join(lines))
    parts = new_data(str(data), "", fedmoo_app.load_model(ward).preprocessing, "", [])
    assert len(next(parts)[1]) < 20_000
    assert [row["PatientID"] for row in predicted(ward, data)] == [f"P{n}" for n in range(40_000)]


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-A1", "@x", " =1", "\t1"])
def test_a_formula_stays_text(cell):
    assert as_text(cell) == f"'{cell}"


def test_ids_and_their_names_stay_text(ward, tmp_path):
    text = '=x,prediction,age,region\n"=HYPERLINK(""a"")",-3,42,north\n'
    (row,) = predicted(ward, written(tmp_path / "new.csv", text))
    assert (row["'=x"], row["input_prediction"]) == ('\'=HYPERLINK("a")', "-3")


def test_a_bad_row_leaves_the_earlier_output_whole(ward, tmp_path):
    lines = ["PatientID,age,region,state", *ward_rows(20_000), "Z,old,north,ill"]
    data, output = written(tmp_path / "bad.csv", "\n".join(lines)), tmp_path / "out.csv"
    output.write_text("earlier")
    assert "line 20002" in refusal(ward, data, "-o", output, "--overwrite")
    assert output.read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"bad.csv", "out.csv"}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["-o", "new.csv"], "DATA itself"),
        (["-o", "out.xlsx"], ".csv file"),
        (["--id-columns", "ward"], 'no column "ward"'),
        (["missing=refuse"], "is a missing value"),
        (["missing=guess"], "fill, drop, refuse"),
        (["lambda=1"], "the only keys"),
    ],
)
def test_refusals_name_their_cause(ward, tmp_path, monkeypatch, more, cause):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "new.csv", "age,region\n,north\n")
    assert cause in refusal(ward, "new.csv", *more)


def test_a_new_file_is_read_with_the_runs_keys_or_its_own(tmp_path):
    rows = [f"{n % 2}.{n:03};{'жя'[n % 2]};{n % 2 * 2}" for n in range(1, 80)]
    data = written(tmp_path / "t.data", "\n".join(rows), "cp1251")
    keys = {"columns": "dose,kind,label", "encoding": "cp1251", "decimal_mark": "point"}
    run = train(tmp_path, dataset=str(data), label_map="2:ill/0:well", keep_columns="kind", **keys)
    for text, encoding, more in [
        ("1.001;я\n0.002;ж", "cp1251", []),
        ("1.001;я;2\n0.002;ж;0", "utf-8", []),
        ("kind;dose\nя;1,001\nж;0,002", "koi8-r", ["encoding=koi8-r", "decimal-mark=comma"]),
    ]:
        rows = predicted(run, written(tmp_path / "new.txt", text, encoding), *more)
        assert [(row["row"], row["prediction"]) for row in rows] == [("1", "ill"), ("2", "well")]
    assert fedmoo_app.load_model(run).evaluate(data)["accuracy"] == 1


KINDS = {
    "table": (5,),
    "image": (6, 6, 3),
    "signal": (2, 16),
    "volume": (4, 4, 4),
    "tokens": (7,),
    "raw": (3, 2),
}
TARGETS = {
    "classification": lambda n: n % 3,
    "regression": lambda n: np.stack([n / 7, -n / 3], axis=1),
    "multilabel": lambda n: np.stack([n % 2, n % 3 == 0], axis=1),
}


@pytest.mark.parametrize(("kind", "task"), list(zip(KINDS, itertools.cycle(TARGETS))))
def test_every_kind_and_task_predicts_as_the_model_does(tmp_path, kind, task):
    x = np.random.default_rng(0).integers(50, size=(30, *KINDS[kind]))
    y = TARGETS[task](np.arange(30))
    run = train(tmp_path, x=x, y=y, task=task, input_kind=kind, model="mlp", num_server_rounds=1)
    np.savez(tmp_path / "new.npz", x=x[:9])
    rows, model = predicted(run, tmp_path / "new.npz"), fedmoo_app.load_model(run)
    assert [row["row"] for row in rows] == list(map(str, range(1, 10)))

    def columns(word):
        return np.array([[float(v) for k, v in row.items() if f"{word}_" in k] for row in rows])

    if task == "classification":
        assert [row["prediction"] for row in rows] == model.predict(x[:9])
    else:
        assert columns("prediction") == pytest.approx(model.predict(x[:9]), rel=1e-5)
    if task != "regression":
        assert columns("probability") == pytest.approx(model.probabilities(x[:9]), rel=1e-5)


def test_images_are_named_by_their_files(tmp_path):
    for colour, number in itertools.product(("blue", "red"), range(10)):
        (tmp_path / "data" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(tmp_path / "data" / colour / f"{number}.png")
    rows = predicted(train(tmp_path, dataset=str(tmp_path / "data")), tmp_path / "data")
    assert len(rows) == 20
    assert all(row["file"].startswith(row["prediction"]) for row in rows)


def test_texts_keep_their_other_columns(tmp_path):
    lines = [f"{n},{['awful film', 'lovely film'][n % 2]},{n % 2}" for n in range(60)]
    data = written(tmp_path / "t.csv", "\n".join(["id,review,label", *lines]))
    run = train(tmp_path, dataset=str(data), text_column="review")
    rows = predicted(run, written(tmp_path / "new.csv", "id,review\n7,lovely film\n8,\n"))
    assert [row["id"] for row in rows] == ["7", "8"]
    assert rows[0]["prediction"] == fedmoo_app.load_model(run).predict("lovely film")[0]
