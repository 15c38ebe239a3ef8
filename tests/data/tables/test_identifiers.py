import numpy as np
import pytest
from table_files import loaded, patients, write

from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.conventions import Conventions, migrated_checkpoint


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


FIRST, LAST = ["Ana", "Bo", "Émile", "Dara"], ["Kim", "O'Neil", "van der Berg", "Diaz-Ruiz"]
FULL = [f"{first} {last}" for first in FIRST for last in LAST]
CODES = [first + second for first in "ABCDE" for second in "VWXYZ"]
ILLNESSES = [f"{a} {b}" for a in ("Heart", "Liver", "Lung", "Renal") for b in ("Failure", "Cancer")]
DAYS = range(1, 13)


def is_used(name, values, rows=200, **keys):
    # Two values in turn would repeat the label.
    values = np.repeat(np.array(values, object), 2) if len(values) == 2 else values
    data = loaded(write("t.csv", patients(rows, **{name: values})), subject_column="none", **keys)
    (column,) = data.columns[1:]
    assert bool(column.reason) == any("left out" in note for note in data.notes)
    return bool(column.features)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Patient Name", ["x", "y"]),
        ("Surname", LAST),
        ("patient", FIRST),
        ("who", FULL),
        ("pt", FIRST),
        ("Name of referring doctor", ["x", "y"]),
        ("attending_physician", LAST),
        ("next_of_kin", FIRST),
        ("Seen by", LAST),
        ("doctor_on_ward", FULL),
        ("surgeon_for_procedure", FULL),
        ("owner", FULL[:5]),
        ("who", ["Dr Kim", "Prof. Diaz"]),
        ("diagnosis", ["Mrs Kim", "Mr. Diaz"]),
        ("Chart #", CODES),
        ("who", [f"{last.upper()}, {first}" for first in FIRST for last in LAST]),
        ("contact", ["a@example.org", "b@example.org"]),
        ("contact", ["+44 20 7946 0000", "(020) 7946-0001"]),
        ("code", [f"P{n}" for n in range(25)]),
        ("code", [f"{letter}X-{n}0427" for n, letter in enumerate("ABCDEFGHIJ")]),
        ("PatientID", np.arange(50) + 10_000),
        ("WardId", [1, 2]),
        ("subjectid", [1, 2]),
        ("source_id", range(70)),
        ("source_id", [40417, 52203, 61950]),
        ("seen", [f"2024-04-{day:02}" for day in DAYS]),
        ("seen", [f"2024-04-{day:02}T08:30:00" for day in DAYS]),
        ("seen", [f"{day}/4/24" for day in DAYS]),
        ("seen", [f"{day:02}.04.2024" for day in DAYS]),
        ("seen", [f"{day}-Apr-24" for day in DAYS]),
        ("seen", [f"April {day}, 2024" for day in DAYS]),
    ],
)
def test_what_may_identify_is_left_out_unless_it_is_listed(name, values):
    assert not is_used(name, list(values))
    assert is_used(name, list(values), category_columns=name)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("drug_name", ["aspirin", "statin", "insulin", "none"]),
        ("answer", ["Strongly Agree", "Somewhat Agree", "No Opinion", "Somewhat Disagree"]),
        ("telephone", ["yes", "no"]),
        ("mobile", ["bed", "chair", "stick", "unaided"]),
        ("owner", [f"{rank} Owner" for rank in ("First", "Second", "Third", "Fourth")]),
        ("Diagnosis at discharge", ILLNESSES),
        ("icd_code", [f"C{n}" for n in range(50, 75)]),
        ("drug_name", CODES),
        ("icd", [f"{letter}{n}.9" for letter in "EIJK" for n in range(10, 20)]),
        ("income", [f"{n}0000-{n}9999" for n in range(1, 10)]),
        ("month", [f"2024-{n:02}" for n in DAYS]),
        ("country", ["Peru", "India", "United-States", "South Africa", *"ABCDEFGH"]),
        ("amount_paid", np.random.default_rng(0).permutation(10**6)[:200]),
        ("uric_acid", np.random.default_rng(0).permutation(900)[:200]),
        ("COVID", [0, 1, 1]),
    ],
)
def test_what_describes_is_kept(name, values):
    assert is_used(name, list(values))


def test_an_id_of_a_few_kinds_gives_categories_except_in_a_stored_run():
    write("t.csv", patients(200, admission_type_id=[1, 2, 8], DispositionID=list(range(25))))
    names = loaded("t.csv").feature_names
    assert names[1:4] == tuple(f"admission_type_id={n}" for n in (1, 2, 8)) and len(names) == 29
    as_subjects = load_dataset("t.csv", options=ReadOptions(subject_column="DispositionID"))
    assert as_subjects.feature_names == names[:4]
    state = migrated_checkpoint({"config": {}, "has_first_rules": False})
    stored = ReadOptions(conventions=Conventions(**state["conventions"]))
    assert load_dataset("t.csv", options=stored).feature_names == names[:1]


def test_distinct_ages_are_no_row_counter():
    shuffled = np.random.default_rng(0).permutation
    assert is_used("age", (30 + shuffled(36))[:28].tolist(), 28)
    for counter in (shuffled(28), 30 + np.arange(28), 5000 + shuffled(28)):
        assert not is_used("n", counter.tolist(), 28)


def test_a_simulation_keeps_rare_categories_unless_told_otherwise():
    write("t.csv", patients(blood=["A"] * 30 + ["B"] * 16 + ["AB"] * 2))
    assert "blood=AB" in loaded("t.csv").feature_names
    assert loaded("t.csv", min_category_rows=5).feature_names[1:] == ("blood=A", "blood=B")


@pytest.mark.parametrize("name", ["orderdate", "dischargedate", "followupdate", "dateofbirth"])
def test_a_date_is_known_by_a_heading_without_spaces(name):
    assert not is_used(name, [45000 + 7 * n for n in range(41)])


@pytest.mark.parametrize("name", ["salestodate", "votes_for_candidate", "mandate"])
def test_other_words_that_end_in_date_are_no_dates(name):
    assert is_used(name, [45000 + 7 * n for n in range(41)])
