import numpy as np
import pytest
from table_files import federation, loaded, patients, write

from fedmoo_app.base.errors import FedmooError


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("gap", ["", "?", "NA", "n/a", "-", "#N/A", "NaN"])
def test_a_gap_gets_the_training_mean_and_an_indicator(gap):
    write("d/train.csv", {"age": [30, gap, 50, 70], "bmi": [1, 3, 1, 3], "label": list("abab")})
    write("d/test.csv", {"age": [gap, 1000], "bmi": [1, gap], "label": list("ab")})
    data = loaded("d")
    assert data.feature_names == ("age", "age=(missing)", "bmi")
    assert data.mean.tolist() == [50, 0.25, 2]
    filled = data.standardised(data.x_test) * data.std + data.mean
    assert filled == pytest.approx(np.array([[50, 1, 1], [1000, 0, 2]]), abs=1e-4)


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (["male", "", "?", "NA", "null"], ["(missing)", "male"]),
        (["EU", "NA", "NA"], ["EU", "NA"]),
        (["TRUE", "NA", "FALSE"], ["(missing)", "false", "true"]),
        (["POS", "NA", "NEG"], ["(missing)", "NEG", "POS"]),
        (["EU", "NA", ""], ["(missing)", "EU", "NA"]),
    ],
)
def test_a_gap_among_text_is_a_category_of_its_own(values, categories):
    data = loaded(write("t.csv", patients(kind=values)))
    assert data.feature_names[1:] == tuple(f"kind={each}" for each in categories)
    assert (data.x_train[:, 1:].sum(axis=1) == 1).all()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_dropping_gives_the_dataset_of_a_file_without_those_rows(name):
    columns = patients(age=[40, 50, None, 45, 55], sex=["f", "m", "f", "m", "f", "f", None])
    columns["notes"] = ["call back"] + [None] * 99
    kept = [n for n in range(100) if columns["age"][n] and columns["sex"][n]]
    write("clean.csv", {k: [v[n] for n in kept] for k, v in columns.items() if k != "notes"})
    data = loaded(write(name, columns), missing="drop")
    assert data.fingerprint == loaded("clean.csv").fingerprint
    assert f"dropped {100 - len(kept)} of 100 rows" in data.notes[0]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rows_without_a_label_are_dropped_and_counted(task):
    columns = patients(labels=(0, 1))
    write("clean.csv", {name: values[3:] for name, values in columns.items()})
    columns["label"][:3] = ["", "NA", "?"]
    data = loaded(write("t.csv", columns), task=task)
    assert data.fingerprint == loaded("clean.csv", task=task).fingerprint
    assert "dropped 3 of 100 rows without a label, the first in line 2" in data.notes[0]


def test_rows_without_a_site_follow_missing():
    write("t.csv", patients(ward=["a", "a", "b", "b", "?"]))
    assert federation("t.csv", partition="site:ward").roster.names == ["(missing)", "a", "b"]
    assert federation("t.csv", partition="site:ward", missing="drop").roster.names == ["a", "b"]
    with pytest.raises(FedmooError, match=r"line 6 .* missing=refuse"):
        federation("t.csv", partition="site:ward", missing="refuse")


def test_unscaled_inputs_have_no_mean_to_fill_in():
    write("t.csv", patients(age=[40, 50, ""]))
    with pytest.raises(FedmooError, match="missing=drop drops its row"):
        loaded("t.csv", input_kind="raw")
    assert np.isfinite(loaded("t.csv", input_kind="raw", missing="drop").x_train).all()


def test_codes_among_numbers_are_categories_by_a_key_that_the_message_gives():
    write("t.csv", patients(children=["0", "1", "1.0", "3+", ""], icd=["414", "250.01", "V45"]))
    with pytest.raises(FedmooError, match='set category-columns="children,icd"'):
        loaded("t.csv")
    assert loaded("t.csv", category_columns="children, ICD").feature_names[1:] == (
        *("children=(missing)", "children=0", "children=1", "children=3+"),
        *("icd=250.01", "icd=414", "icd=V45"),
    )


@pytest.mark.parametrize("key", ["category_columns", "drop_columns"])
def test_a_misspelt_column_is_named(key):
    with pytest.raises(FedmooError, match=f'no column "wieght".* Set {key.replace("_", "-")}'):
        loaded(write("t.csv", patients()), **{key: "wieght"})


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.npz"])
def test_label_map_merges_and_renames(name):
    grades = np.arange(100) % 5
    if name == "t.npz":
        np.savez(name, x=grades[:, None] + 0.5, y=grades)
    else:
        write(name, {"x": grades + 0.5, "label": grades * 1.0})
    data = loaded(name, label_map="1, 2,3:ill/0:well", keep_columns="x")
    assert data.class_names == ("4", "ill", "well")
    assert data.y_train.tolist() == [[2, 1, 1, 1, 0][int(x)] for x in data.x_train[:, 0]]
    assert "label-map leaves these labels as they are: 4" in data.notes


def test_label_map_is_applied_once_and_may_name_what_looks_like_a_gap():
    write("d/a.csv", {"x": [0.5, 1.5, 2.5] * 5, "label": [0, 1, "N/A"] * 5})
    data = loaded("d", partition="site", label_map="0:1/1:0/n-a:2")
    assert data.y_train.tolist() == [[1, 0, 2][int(x)] for x in data.x_train[:, 0]]


def test_label_map_gives_other_tasks_their_numbers():
    write("t.csv", patients())
    assert set(loaded("t.csv", task="regression", label_map="ill:2.5/well:0").y_train) == {0, 2.5}


@pytest.mark.parametrize(
    ("spec", "message"), [("1,2", "needs LABELS:NAME"), ("1:", "needs"), ("1:a/1:b", "twice")]
)
def test_a_bad_label_map_is_refused(spec, message):
    with pytest.raises(FedmooError, match=f'label-map="{spec}": .*{message}'):
        loaded(write("t.csv", patients()), label_map=spec)
