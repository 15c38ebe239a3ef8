from pathlib import Path

import numpy as np
import openpyxl
import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.prediction.new_data import new_data
from fedmoo_app.data.prediction.preprocessing import Preprocessing
from fedmoo_app.data.readers.table_files import read_table
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.table_keys import TableKeys

VISITS = [
    f"{('ill', 'well')[n % 2]},{60 + n % 7}.5,{70 + n % 5},{61 + n % 3},{n % 9}" for n in range(30)
]
ANSWERS = [
    f"{('Often', 'Never')[n % 3 > 0]},{'YN'[n % 5 > 1]},{('ill', 'well')[n % 2]}" for n in range(30)
]
JOINED = ("visit_1_weight", "visit_1_pulse", "visit_2_weight", "visit_2_pulse")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(lines, name="t.csv"):
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append([cell or None for cell in line.split(",")])
        book.save(name)
    else:
        Path(name).write_text("\n".join(lines))
    return name


def loaded(name, **keys):
    return load_dataset(name, options=ReadOptions(table=TableKeys(**keys)))


def predicted(name, data, run=TableKeys(), **given):  # noqa: B008
    preprocessing = Preprocessing(data.schema, keys=run.for_new_files(given))
    return np.concatenate([raw for _, raw in new_data(name, "", preprocessing, "", [])])


def table(name, is_private=False, **keys):
    options = ReadOptions(table=TableKeys(**keys), is_private=is_private)
    return read_table(Path(name), Columns(options=options).sought)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("header_rows", [0, 2])
@pytest.mark.parametrize(
    ("header", "features"),
    [
        (["Ward study", "", ",Visit 1,,Visit 2,", "label,weight,pulse,weight,pulse"], JOINED),
        (["Ward study", "label,Visit 1,,Visit 2,", ",weight,pulse,weight,pulse"], JOINED),
        (["label,Visit 1,Visit 1,Visit 2,Visit 2", ",weight,pulse,weight,pulse"], JOINED),
        (["Outcome,Visit 1,Visit 1,Visit 2,Visit 2", "label,weight,pulse,weight,pulse"], JOINED),
        (["label,weight,Pressure,,age", ",,high,low,"], ("weight", "high", "low", "age")),
        (["label,a,b,c,d", ",,kg,,"], tuple("abcd")),
        ([",Blood,,Other,", "label,a,b,c,d"], tuple("abcd")),
        (["Ward study", "label,a,b,c,d", ",kg,1/min,kg,mmHg"], tuple("abcd")),
    ],
)
def test_each_layout_trains_and_predicts(name, header_rows, header, features):
    plain = loaded(saved([",".join(["label", *features]), *VISITS], "plain.csv"))
    data = loaded(saved([*header, *VISITS], name), header_rows=header_rows)
    assert (data.feature_names, data.fingerprint) == (features, plain.fingerprint)
    run, expected = TableKeys(header_rows=header_rows), predicted("plain.csv", plain)
    unlabelled = saved([line.partition(",")[2] for line in header + VISITS], "new" + name)
    for file in (name, unlabelled, "plain.csv"):
        np.testing.assert_array_equal(predicted(file, data, run), expected)


def test_three_rows_of_groups():
    header = [",2023,,2024,", ",left,right,left,right", "label,size,size,size,size"]
    names = ("2023_left_size", "2023_right_size", "2024_left_size", "2024_right_size")
    assert loaded(saved([*header, *VISITS])).feature_names == names


@pytest.mark.parametrize(
    "questions",
    [
        ["Do you cough?,Do you smoke?,How are you?"],
        ["Cough,Smoker,State of health"],
        ['"Do you\ncough?",Do you smoke?,How are you?', "{ImportId:1},{ImportId:2},{ImportId:3}"],
    ],
)
def test_questions_are_no_samples_even_in_joined_files(questions):
    plain = loaded(saved(["Q1,Q2,label", *ANSWERS * 2], "plain.csv"))
    data = loaded(saved(["Q1,Q2,label", *questions, *ANSWERS] * 2))
    assert data.fingerprint == plain.fingerprint and "line 2 of" in data.notes[0]
    assert len(predicted("t.csv", data)) == 60


def test_questions_above_a_single_new_row():
    data = loaded(saved(["Q1,Q2,label", *ANSWERS]))
    assert len(predicted(saved(["Q1,Q2", "Do you cough?,Do you smoke?", "Often,N"]), data)) == 1


@pytest.mark.parametrize(
    "first", ["Rarely,N,dead", "Rarely,?,", "unknown,unknown,", "often,n,ILL", "<1,>2,"]
)
def test_an_odd_first_row_is_still_a_row(first):
    assert len(table(saved(["Q1,Q2,label", first, *ANSWERS]))) == 31


def test_header_rows_settles_the_rest():
    saved(["label,Sales,,Costs,", ",2023,2024,2023,2024", *VISITS])
    data, run = loaded("t.csv", header_rows=2), TableKeys(header_rows=2)
    assert data.feature_names == ("sales_2023", "sales_2024", "costs_2023", "costs_2024")
    assert len(predicted("t.csv", data, run)) == 30
    saved(["Q1,Q2,label", "Cough,Smoker,State", *ANSWERS])
    assert len(table("t.csv", header_rows=1)) == 31
    assert len(table("t.csv", header_rows=2, columns="a,b,label")) == 30


def test_a_new_file_that_may_lack_the_runs_second_row_is_refused():
    data, run = loaded(saved(["Q1,Q2,label", *ANSWERS])), TableKeys(header_rows=2)
    saved(["Q1,Q2", "Often,N", "Never,Y"])
    with pytest.raises(FedmooError, match="set header-rows"):
        predicted("t.csv", data, run)
    assert len(predicted("t.csv", data, run, header_rows="1")) == 2
    with pytest.raises(FedmooError, match="a whole number from 0 to 20"):
        run.for_new_files({"header_rows": "two"})


def test_an_older_run_keeps_its_rows():
    saved(["Q1,Q2,label", "Do you cough?,Do you smoke?,How are you?", *ANSWERS])
    assert (
        len(
            load_dataset(
                "t.csv", options=ReadOptions(conventions=Conventions(plain_layout=True))
            ).class_names
        )
        == 3
    )


def test_under_privacy_no_row_becomes_names_or_moves_another():
    saved(["Q1,Q2,label", "Do you cough?,Do you smoke?,How are you?", *ANSWERS])
    assert len(table("t.csv", True)) == 31
    assert table("t.csv", True, header_rows=3).positions.tolist() == list(range(3, 32))
    saved(["note,,label", "Mrs Jones,ring her,ill", *ANSWERS])
    assert table("t.csv", True, header_rows=2).header == ("note", "label")
    saved([",Visit 1,,Visit 2,", "label,weight,pulse,weight,pulse", *VISITS])
    assert table("t.csv", True).header[1:] == JOINED
    with pytest.raises(FedmooError, match="under privacy"):
        table(saved(["label,Visit 1,,Visit 2,", ",weight,pulse,weight,pulse", *VISITS]), True)


def test_a_totals_row_gets_no_prediction():
    data = loaded(saved(["label,a,b,c,d", *VISITS]))
    saved(["label,a,b,c,d", *["ill,60,70,61,2"] * 10, "Total,600,700,610,20"])
    with pytest.raises(FedmooError, match=r"line 12 .* remove the totals row"):
        predicted("t.csv", data)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("upper", ["label,Weight,,Pulse,", "label,Weight,Weight,Pulse,Pulse"])
@pytest.mark.parametrize("parts", [("2023", "2024"), ("1", "2")])
def test_years_and_visits_below_a_heading_are_parts_of_the_names(name, upper, parts):
    data = loaded(saved([upper, ",".join(["", *parts, *parts]), *VISITS], name))
    assert data.feature_names == tuple(f"{a}_{b}" for a in ("weight", "pulse") for b in parts)
    assert not any("without a label" in note for note in data.notes)
    assert len(predicted(name, data)) == len(VISITS)


def test_a_year_keeps_its_heading_and_other_numbers_are_a_sample():
    rows = [f"{n % 7},{60 + n % 9},{61 + n % 5},{'ab'[n % 2]}" for n in range(30)]
    data = loaded(saved(["x,Weight,,label", ",2023,2024,", *rows]))
    assert data.feature_names == ("x", "weight_2023", "weight_2024")
    data = loaded(saved(["x,Weight,,label", ",71,74,", *rows], "u.csv"))
    assert data.feature_names == ("x", "weight", "unnamed_3")
