"""JSON Lines, and the files of Stata, SPSS and SAS."""

import gzip
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from table_files import federation, loaded, patients, site, write

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.prediction.new_data import new_data
from fedmoo_app.data.prediction.preprocessing import Preprocessing
from fedmoo_app.data.prediction.scoring_data import scoring_data
from fedmoo_app.data.readers.table_files import read_table
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.conventions import Conventions

COLUMNS = patients(40, ward=["süd", "north", "east"], age=[40, 51, None])
WRITERS = {
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".xpt": pyreadstat.write_xport,
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def saved(name, columns, **keys):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in WRITERS:
        WRITERS[path.suffix](pd.DataFrame(columns), str(path), **keys)
    elif path.suffix == ".json":
        pd.DataFrame(columns).to_json(path, orient="records", indent=2)
    else:
        content = lines(columns).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def cells(path, **options):
    table = read_table(Path(path), Columns(options=ReadOptions(**options)).sought)
    return {name: table.column(name).tolist() for name in table.header}


@pytest.mark.parametrize("ending", [".jsonl", ".jsonl.gz", ".json", ".txt", *WRITERS])
def test_each_format_trains_predicts_and_serves_a_site_as_its_csv_does(ending):
    expected, path = loaded(write("t.csv", COLUMNS)), saved(f"t{ending}", COLUMNS)
    assert loaded(path).fingerprint == site(path)[0].dataset.fingerprint == expected.fingerprint
    preprocessing = Preprocessing(expected.schema)
    ((_, new),), ((_, plain),) = (
        new_data(str(f), "", preprocessing, "", []) for f in (path, "t.csv")
    )
    np.testing.assert_array_equal(new, plain)


@pytest.mark.parametrize(
    "names", [("train.jsonl", "test.jsonl.gz"), ("train/a.jsonl", "test/a.dta")]
)
def test_a_folder_of_splits(names):
    saved(f"d/{names[0]}", patients(30))
    saved(f"d/{names[1]}", patients(10))
    assert (len(loaded("d").y_train), len(loaded("d").y_test)) == (30, 10)


def test_a_folder_of_sites_is_as_it_was_for_an_older_run():
    for name in ("d/a.jsonl", "d/b.sav", "d/c.dta"):
        saved(name, patients(20))
    write("d/a.csv", patients(20))
    assert federation("d", partition="site").roster.names == ["a", "b", "c"]
    older = load_dataset(
        "d", site_folders=True, options=ReadOptions(conventions=Conventions(plain_layout=True))
    )
    assert older.site_names == ("a",)


def test_json_values_keep_their_text():
    records = [
        {"dose": 0.5, "day": "2024-01-05", "patient": {"age": 4}, "label": True},
        {},
        {"label": False, "dose": "<0.3", "tags": ["é"], "day": None},
    ]
    Path("t.jsonl").write_text("\n\n".join(map(json.dumps, records)), "utf-16")
    assert cells("t.jsonl") == {
        "dose": ["0.5", "", "<0.3"],
        "day": ["2024-01-05", "", ""],
        "patient.age": ["4", "", ""],
        "label": ["True", "", "False"],
        "tags": ["", "", '["é"]'],
    }
    with pytest.raises(FedmooError, match=r"line 3 .* every line must have the same keys"):
        cells("t.jsonl", is_private=True)


@pytest.mark.parametrize("name", ["t.jsonl", "t.sav"])
def test_a_typed_number_ignores_the_decimal_mark(name):
    path = saved(name, {"dose": [1.234, 2.345] * 5, "label": ["a", "b"] * 5})
    assert loaded(path, decimal_mark="comma").x_train.max() == np.float32(2.345)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"a": 1, "label": 0}\n{"a": 1, "lab', "line 2 .* not a whole JSON object"),
        ("t.jsonl", '{"a": 1, "label": 0}\n7', "line 2 .* no JSON object"),
        ("t.jsonl", '{"a": 1, "label": [0, 2]}', "is a list, but a label is one value"),
        ("t.jsonl", "\n", "is empty"),
        ("t.json", '[{"a": 1}', "damaged or cut short"),
        ("t.dta", "a,label\n1,0", "damaged or cut short"),
        ("t.sav.gz", "", "unpack it first"),
    ],
)
def test_refusals_name_their_cause(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(FedmooError, match=message):
        loaded(name)


@pytest.mark.parametrize("ending", [".dta", ".sav"])
def test_value_labels_name_categories_and_leave_quantities_alone(ending):
    columns = {"sex": [1, 2, 2], "pain": [1, 5, 5], "age": [40, 90, 999], "label": [1, 5, 1]}
    labels = {
        "sex": {1: "male", 2: "female"},
        "pain": {1: "none", 5: "unbearable"},
        "age": {90: "90 or older", 999: "keine Angabe"},
        "label": {1: "ill", 5: "well"},
    }
    path = saved(f"t{ending}", columns, variable_value_labels=labels)
    assert cells(path) == {
        "sex": ["male", "female", "female"],
        "pain": ["1", "5", "5"],
        "age": ["40", "90", ""],
        "label": ["ill", "well", "ill"],
    }
    assert cells(path, target_kind="real")["label"] == ["1", "5", "1"]


def test_declared_gap_codes_are_gaps():
    columns = {"income": [10.5, -1, 700, 20], "town": ["Hull", "zz", "York", "Hull"]}
    ranges = {"income": [-1, {"lo": 600, "hi": 800}], "town": ["zz"]}
    labels = {"income": {-1: "asleep", 700: "away", 701: "abroad"}}
    saved("t.sav", columns, missing_ranges=ranges, variable_value_labels=labels)
    assert cells("t.sav") == {
        "income": ["10.5", "", "", "20"],
        "town": ["Hull", "", "York", "Hull"],
    }
    saved("t.dta", {"income": [10.5, "a"]}, missing_user_values={"income": ["a"]})
    assert cells("t.dta") == {"income": ["10.5", ""]}


def test_stata_dates_and_short_floats_read_as_they_were_typed():
    frame = pd.DataFrame({"dose": np.float32([0.1]), "day": pd.to_datetime(["2024-01-05"])})
    frame.to_stata("t.dta", write_index=False, convert_dates={"day": "td"})
    assert cells("t.dta") == {"dose": ["0.1"], "day": ["2024-01-05"]}


def test_encoding_settles_an_old_file_but_not_one_in_unicode():
    columns = patients(10, labels=("жив", "болен"))
    garbled = [each.encode("cp1251").decode("latin-1") for each in columns["label"]]
    pd.DataFrame(columns | {"label": garbled}).to_stata("old.dta", write_index=False, version=114)
    for path in ("old.dta", saved("t.dta", columns), saved("t.sav", columns)):
        assert loaded(path, encoding="cp1251").class_names == ("болен", "жив")


def test_a_sas_catalog_supplies_the_labels(monkeypatch):
    # The library cannot write catalogs.
    catalog = SimpleNamespace(value_labels={"SEXF.": {1.0: "male", 2.0: "female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    saved("t.xpt", patients(20, sex=[1, 2, 2]), variable_format={"sex": "SEXF8."})
    assert loaded("t.xpt").feature_names == ("weight", "sex")
    Path("formats.sas7bcat").touch()
    assert loaded("t.xpt").feature_names == ("weight", "sex=female", "sex=male")


def test_a_light_site_gets_the_install_command(monkeypatch):
    saved("t.dta", COLUMNS)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(FedmooError, match="pip install pyreadstat"):
        loaded("t.dta")


@pytest.mark.parametrize("declared", ["9", "sex:9,label:9", "Not answered"])
def test_missing_values_reach_a_code_with_a_label(declared):
    labels = {"sex": {1: "male", 2: "female", 9: "Not answered"}}
    labels["label"] = {0: "no", 1: "yes", 9: "Not answered"}
    columns = patients(60, sex=[1, 2, 2, 9, 1]) | {"label": [0, 1, 9] * 20}
    data = loaded(saved("t.sav", columns, variable_value_labels=labels), missing_values=declared)
    assert data.class_names == ("no", "yes")
    assert data.feature_names == ("weight", "sex=(missing)", "sex=female", "sex=male")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({-1: "Item not applicable"}, ["", "0", "4", "10"]),
        ({-2: "Proxy", -1: "Routed past"}, ["", "0", "4", "10"]),
        ({-1: "-1 or less"}, ["-1", "0", "4", "10"]),
        ({0: "none", 1: "very mild", 10: "worst"}, ["-1", "0", "4", "10"]),
        ({0: "none", 1: "one", 12: "twelve or more"}, ["-1", "0", "4", "10"]),
        ({0: "bus", 1: "car", 10: "other"}, ["-1", "bus", "4", "other"]),
    ],
)
def test_partly_labelled_numbers(labels, expected):
    path = saved("t.sav", {"x": [-1, 0, 4, 10]}, variable_value_labels={"x": labels})
    assert cells(path)["x"] == expected


def test_records_may_omit_a_key_that_training_records_omitted():
    rows = [{"x": n % 7, "label": n % 2} | ({"CRP": n % 5} if n % 3 else {}) for n in range(60)]
    Path("d").mkdir()
    Path("d/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("d/test.jsonl").write_text('{"x": 5, "label": 1}')
    data, notes = loaded("d"), []
    preprocessing = Preprocessing(data.schema)
    ((_, predicted),) = new_data("d/test.jsonl", "", preprocessing, "", notes)
    ((scored, _),) = scoring_data("d/test.jsonl", "", "label", False, preprocessing).batches(9)
    for raw in (data.x_test, predicted, scored):
        np.testing.assert_array_equal(raw, [[5, np.nan, 1]])
    assert "has crp, which is read as a gap" in notes[0]
    Path("new.jsonl").write_text('{"crp": 5}')
    with pytest.raises(FedmooError, match="lacks columns that the model needs: x"):
        list(new_data("new.jsonl", "", preprocessing, "", []))
