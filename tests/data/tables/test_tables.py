import numpy as np
import pytest
from harness import simulated
from table_files import write

from fedmoo_app.base import limits
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.settings import parse_settings

REFUSING = ReadOptions(table=TableKeys(missing="refuse"))
TRAIN = {
    "Size": [1.0, 3.0, 1.0, 3.0],
    "Colour": ["red", "red", "blue", "red"],
    "label": list("abba"),
}
TEST = {"label": ["b", "a"], "Colour": ["green", "blue"], "Size": [100.5, 2.0]}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def federation(**config):
    return simulated(parse_settings(config))


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("a_train.parquet", "a_test.parquet"),
        ("testosterone_train.csv", "testosterone_test.csv"),
        ("train_delays_train.csv", "train_delays_test.csv"),
        ("trainA.csv", "testA.csv"),
    ],
)
def test_categories_and_scaling_come_from_the_training_rows(names):
    write(f"d/{names[0]}", TRAIN)
    write(f"d/{names[1]}", TEST)
    for _ in ("decoded", "cached"):
        data = load_dataset("d")
        assert data.feature_names == ("size", "colour=blue", "colour=red")
        assert data.x_train.tolist() == [[1, 0, 1], [3, 0, 1], [1, 1, 0], [3, 0, 1]]
        assert data.x_test.tolist() == [[100.5, 0, 0], [2, 1, 0]]
        assert (data.y_test.tolist(), data.mean.tolist()) == ([1, 0], [2, 0.25, 0.75])
        assert "never saw" in data.notes[0]


def test_held_out_rows_add_no_category():
    write("t.csv", {"kind": list("vwxyz"), "label": [0, 0, 0, 1, 1]})
    data = load_dataset("t.csv")
    assert len(data.feature_names) == 3 and not data.x_test.any()


def test_the_label_column_is_chosen_by_name_and_is_no_feature():
    write("t.csv", {**TRAIN, "Grade Given": ["10", "9.0", "10.0", "9"]})
    data = load_dataset("t.csv", label_column="grade-given")
    assert data.class_names == ("9", "10") and "grade_given" not in data.feature_names
    assert load_dataset("t.csv").class_names == ("a", "b")


def test_identifiers_and_free_text_are_left_out_aloud(caplog):
    rows = np.arange(60)
    columns = {
        "": rows,
        "Patient ID": rows // 3,
        "PassengerId": rows * 7,
        "remark": [f"visit {row}" for row in rows],
        "age": rows % 7,
        "verdict": rows // 30 + 5,
        "label": rows // 30,
    }
    write("leaky.csv", columns)
    assert load_dataset("leaky.csv").feature_names == ("age",)
    for name in ("unnamed_1", "patient_id", "passengerid", "remark"):
        assert f'"{name}" (' in caplog.text
    assert '"verdict" (it repeats the label)' in caplog.text


def test_an_unlabelled_test_table_is_left_out():
    write("d/train.csv", TRAIN)
    write("d/test.csv", {"Size": [1], "Colour": ["red"]})
    data = load_dataset("d")
    assert len(data.y_train) == len(data.y_test) == 2 and "no labels" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("t.csv", {"Size": [1, "", 2, "NA"]}, 'column "size", line 3 .*missing.*2 such'),
        ("t.csv", {"Size": [1, 2, "3 kg", 4]}, '"3 kg" in column "size", line 4'),
        ("t.csv", {"Size": [1, 2, 1e300, 4]}, "too large"),
        ("t.csv", {"Colour": ["red", "?", "red", "red"]}, 'column "colour", line 3 .*missing'),
        ("t.csv", {"Colour": ["red", "#DIV/0!", "red", "red"]}, "line 3 .*missing"),
        ("t.csv", {"Size": [".", 4, ".", 5]}, 'column "size", line 2 .*missing.*2 such'),
        ("t.csv", {"label": ["a", "b", "#VALUE!", "a"]}, "line 4 .*missing"),
        ("t.csv", {"label": [0, 1, "-", 0]}, "line 4 .*missing"),
        ("t.csv", {"label": [0.5, 1, 1, 0]}, "line 2 .*not a whole number"),
        ("t.csv", {"label": list("aaaa")}, "one class"),
        ("t.parquet", {"Size": [1, 2, None, 4]}, 'column "size", row 2 .*missing'),
        ("t.parquet", {"Size": [[1]] * 4}, 'column "size" .*not numbers or text'),
    ],
)
def test_bad_cells_are_named(name, change, message):
    write(name, TRAIN | change)
    with pytest.raises(SettingError, match=message):
        load_dataset(name, options=REFUSING)


def test_a_site_may_hold_one_class():
    write("t.csv", TRAIN | {"label": list("aaaa")})
    assert load_dataset("t.csv", allow_one_class=True).class_names == ("a",)


def test_a_site_column_makes_the_clients():
    sites = [10] * 10 + [9] * 20 + [11]
    write("t.csv", {"Ward": sites, "x": np.array(sites) + 0.5, "label": np.arange(31) % 2})
    found = federation(dataset="t.csv", partition="site:ward", **{"validation-fraction": 0})
    assert found.roster.names == ["9", "10", "11"] and found.schema.feature_names == ("x",)
    assert found.roster.sizes.tolist() == [16, 8, 1]
    data = found.data.dataset
    for number, tests in enumerate([4, 2, 0]):
        shard = found.data.clients[number].shard
        assert set(data.x_train[shard.train, 0]) == {number + 9.5}
        assert data.x_test[shard.test, 0].tolist() == [number + 9.5] * tests


def test_a_folder_of_site_tables_unites_classes_and_categories():
    write("d/north/train.csv", TRAIN)
    write("d/north/test.csv", TEST)
    write("d/south.parquet", {"label": ["c"] * 5, "colour": ["pink"] * 5, "size": [7] * 5})
    found = federation(dataset="d", partition="site", **{"validation-fraction": 0})
    assert found.roster.names == ["north", "south"]
    assert found.roster.label_counts.tolist() == [[2, 2, 0], [0, 0, 4]]
    assert found.schema.feature_names == ("size", "colour=blue", "colour=pink", "colour=red")
    assert [len(client.shard.test) for client in found.data.clients.values()] == [2, 1]


def test_site_archives_are_matched_by_class_name(tmp_path):
    for site, names in (("p", ["cat", "dog"]), ("q", ["dog", "cat"])):
        labels = np.arange(10) % 2
        is_dog = np.array(names)[labels] == "dog"
        np.savez(tmp_path / site, x=is_dog[:, None], y=labels, class_names=names)
    data = load_dataset(".", site_folders=True)
    assert data.class_names == ("cat", "dog") and (data.x_train[:, 0] == data.y_train).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dataset": "t.csv", "partition": "site"}, "site:COLUMN"),
        ({"dataset": "t.csv", "partition": "site:ward"}, 'no site column "ward"; it has size'),
        ({"dataset": "t.csv", "label-column": "kind"}, 'no column "kind".*label-column'),
        ({"partition": "site"}, "no site"),
        ({"num-partitions": 10**9}, "limit of 100,000"),
    ],
)
def test_settings_that_do_not_fit_the_data(config, message):
    write("t.csv", TRAIN)
    with pytest.raises(SettingError, match=message):
        federation(**config)


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        *((limit, "t.csv") for limit in ("TEXT_FILE_BYTES", "CELLS", "COLUMNS", "CLASSES")),
        *((limit, "t.parquet") for limit in ("FILE_BYTES", "CELLS", "DECODED_BYTES")),
        ("DECODED_BYTES", "t.npz"),
    ],
)
def test_limits(monkeypatch, limit, name):
    write("t.csv", TRAIN)
    write("t.parquet", TRAIN)
    np.savez("t.npz", x=np.eye(4), y=[0, 1, 0, 1])
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(SettingError, match="the limit"):
        load_dataset(name)


def refusal(name, **options):
    with pytest.raises(SettingError) as caught:
        load_dataset(name, **options)
    return str(caught.value)


@pytest.mark.parametrize("name", ["wide.csv", "wide.parquet"])
def test_a_wide_tables_likely_label_is_named(name):
    measures = {f"m{n}": [row + 0.5 for row in range(30)] for n in range(60)}
    write(name, {**measures, "outcome": list("ab") * 15})
    for options in ({}, {"label_column": "outcome", "site_column": "ward"}):
        message = refusal(name, **options)
        assert "few different values are outcome" in message
        assert message.count(name) == 1 and "digits" not in message


def test_every_column_with_gaps_is_named_at_once():
    gaps = {"a": [1, "", 3, 4], "b": [1, 2, 3, 4], "c": ["x", "y", "NA", "x"], "d": [1, 2, 3, ""]}
    write("t.csv", {**gaps, "label": list("abba")})
    assert refusal("t.csv", options=REFUSING).endswith("Values are also missing in c, d.")


def test_likely_identifiers_and_spellings_of_sites_get_notes():
    rows = range(100)
    columns = {
        "Patienten-Nr.": [1000 + 37 * (row // 2) for row in rows],
        "Akte": [row * 7919 for row in rows],
        "age": [20 + row % 50 for row in rows],
        "ward": ["Köln", "köln"] * 50,
        "label": list("aabb") * 25,
    }
    write("t.csv", columns)
    data = load_dataset("t.csv", site_column="ward")
    assert data.feature_names == ("akte", "age") and data.site_names == ("Köln",)
    assert data.subject_column == "patienten_nr."
    assert {note.split('"')[1] for note in data.notes if '"' in note} == {
        *("köln", "akte", "patienten_nr.")
    }


def test_a_dash_beside_a_plus_is_a_value():
    write("t.csv", {"rhesus": list("+-+-"), "label": list("++--")})
    assert load_dataset("t.csv").class_names == ("+", "-")


def test_a_totals_row_is_refused_and_an_outlier_is_not():
    ages = list(range(30, 60))
    write("totals.csv", {"age": [*ages, sum(ages)], "label": [*"ab" * 15, "Summe"]})
    with pytest.raises(SettingError, match=r"line 32 .* is the sum of the cells above"):
        load_dataset("totals.csv")
    write("outlier.csv", {"age": [*ages, 999], "label": [*"ab" * 15, "Mean"]})
    assert "classes of a single row: Mean" in load_dataset("outlier.csv").notes


@pytest.mark.parametrize("sign", ["%", ""])
def test_splits_in_different_units_are_refused_unless_that_is_meant(sign):
    shares = [40.5 + row % 7 for row in range(30)]
    write("d/train.csv", {"share": [f"{each}%" for each in shares], "label": list("ab" * 15)})
    write("d/test.csv", {"share": [f"{each}{sign}" for each in shares], "label": list("ab" * 15)})
    if not sign:
        assert "use one unit. If the difference is real" in refusal("d")
    options = ReadOptions(keep_columns="" if sign else "share")
    assert load_dataset("d", options=options).feature_names == ("share",)


def test_site_archives_need_one_pixel_unit(tmp_path):
    for site, top in (("p", 1.0), ("q", 255.0)):
        np.savez(tmp_path / site, x=np.full((10, 2, 2), top), y=np.arange(10) % 2)
    assert "same unit" in refusal(".", site_folders=True)
