import json

import numpy as np
import pytest
from table_files import loaded, of_sites, patients, site, write

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.sites.agreement import Agreement, federate
from fedmoo_app.runs.inspection import inspect


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


NAMES = [f"Person A{number}" for number in range(10)]
BLOOD = ["A"] * 30 + ["B"] * 18 + ["Bombay"] * 2


def test_only_the_site_can_let_its_names_out():
    write("a.csv", patients(patient_name=NAMES))
    for run in ({}, {"category_columns": "patient_name"}):
        assert "Person" not in site("a.csv", run)[1].model_dump_json()
    own = {"category_columns": "Patient Name", "subject_column": "none"}
    assert len(site("a.csv", **own)[1].feature_names) == 11


@pytest.mark.parametrize(
    ("column", "values", "own"),
    [
        ("patient_name", NAMES, {}),
        ("PatientID", range(1000, 1025), {}),
        ("who", [f"{initial}. Kim" for initial in "ABCDEFGH"], {}),
        ("contact", ["a@example.org", "b@example.org"], {}),
        ("born", ["1961-04-17", "1975-11-02"], {}),
        ("hiv", ["Yes", "No"], {"drop_columns": "HIV"}),
    ],
)
def test_only_the_site_can_make_classes_of_what_would_stay(column, values, own):
    write("a.csv", patients(**{column: values}))
    with pytest.raises(FedmooError, match="`label-column` in its node config") as refusal:
        site("a.csv", {"label_column": column}, **own)
    assert str(values[0]) not in str(refusal.value)
    card = site("a.csv", label_column=column, min_category_rows=0, **own)[1]
    assert len(card.class_names) == len(values)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("letter", range(25)),
        ("class_name", ["cat", "dog"]),
        ("target", [f"C{n}" for n in range(25)]),
        ("diagnosis", [f"Type {letter}" for letter in "ABCDEFGH"]),
    ],
)
def test_the_run_may_name_any_other_label_column(column, values):
    write("a.csv", patients(**{column: values}))
    card = site("a.csv", {"label_column": column}, min_category_rows=0)[1]
    assert set(card.class_names) == set(map(str, values))


def test_the_label_column_is_judged_beside_texts_but_not_beside_arrays():
    write("a.csv", patients(patient_name=NAMES, note=["feels well", "in pain"]))
    with pytest.raises(FedmooError, match="disclosed as classes"):
        site("a.csv", {"label_column": "patient_name", "text_column": "note"})
    np.savez("a.npz", x=np.eye(20), y=NAMES * 2)
    assert site("a.npz", min_category_rows=0)[1].class_names == tuple(NAMES)


def test_a_column_that_one_site_withholds_is_used_by_none():
    write("a.csv", patients(who=[f"P{number}" for number in range(25)]))
    write("b.csv", patients(who=["P90", "P91", "P91"]))
    found = of_sites("a.csv", "b.csv")
    assert found.schema.feature_names == ("weight",)
    assert "column \"who\", as it is left out at site 'a'" in found.warnings[0]
    chosen = federate([site("a.csv")[1], site("b.csv", category_columns="who")[1]])
    assert chosen.schema.feature_names == ("weight", "who=P90", "who=P91")


@pytest.mark.parametrize(
    ("run", "own", "disclosed"),
    [
        ({}, {}, ["A", "B"]),
        ({"min_category_rows": 1}, {}, ["A", "B"]),
        ({}, {"min_category_rows": 1}, ["A", "B", "Bombay"]),
        ({}, {"min_category_rows": 40}, ["A"]),
        ({"min_category_rows": 40}, {"min_category_rows": 1}, ["A"]),
    ],
)
def test_rare_categories_are_not_disclosed(run, own, disclosed):
    card = site(write("a.csv", patients(blood=BLOOD)), run, **own)[1]
    assert card.feature_names[1:] == tuple(f"blood={each}" for each in disclosed)


def test_a_site_trains_on_its_rare_category_where_another_has_disclosed_it():
    own, card = site(write("a.csv", patients(blood=BLOOD)))
    other = site(write("b.csv", patients(blood=["Bombay", "O", "O"])))[1]
    data = own.host_data(Agreement.of(federate([card, other]))).dataset
    column = data.feature_names.index("blood=Bombay")
    assert data.x_train[:, column].sum() + data.x_test[:, column].sum() == 4


def test_the_mean_of_a_few_values_among_gaps_is_not_disclosed():
    card = site(write("a.csv", patients(viral_load=[7777.5] * 2 + [""] * 98)))[1]
    assert (card.feature_names, card.column_terms) == (("weight",), {"viral_load": "empty"})


@pytest.mark.parametrize("seed", range(5))
def test_sites_fill_gaps_as_a_simulation_of_them_does(seed):
    rng = np.random.default_rng(seed)
    for name, share in zip("abc", rng.permutation([0, 0.4, 1]), strict=True):
        gaps = rng.random((2, 200)) < share
        age = np.where(gaps[0], "", rng.normal(rng.integers(40, 60), 9, 200).round(1).astype(str))
        sex = np.where(gaps[1], "?", rng.choice(["f", "m"], 200))
        write(f"d/{name}.csv", patients(200, seed, age=age, sex=sex))
    sites = [site(f"d/{name}.csv", {"validation_fraction": 0}) for name in "abc"]
    agreement = Agreement.of(federate([card for _, card in sites]))
    pooled = loaded("d", partition="site")
    assert agreement.data.feature_names == pooled.feature_names
    own = [each.host_data(agreement).dataset for each, _ in sites]
    scaled = np.concatenate([data.standardised(data.x_train) for data in own])
    assert scaled == pytest.approx(pooled.standardised(pooled.x_train), abs=1e-4)


def test_each_site_reads_its_file_by_its_own_keys():
    write("a.csv", patients(ward=["Köln", "Bonn", "Bonn"]))
    raw = write("b.data", patients(ward=["Köln", "Łódź", "Łódź"], labels=(0, 3), bed=[1, 2]), False)
    raw.write_bytes(raw.read_text().encode("cp1250"))
    keys = {"columns": "weight,ward,bed,label", "encoding": "cp1250", "drop_columns": "bed"}
    cards = [site("a.csv")[1], site("b.data", label_map="0:well/3:ill", **keys)[1]]
    schema = federate(cards).schema
    assert schema.class_names == ("ill", "well")
    assert schema.feature_names == ("weight", "ward=Bonn", "ward=Köln", "ward=Łódź")


def test_codes_that_are_numbers_at_one_site_name_their_key():
    paths = (
        write("a.csv", patients(stage=[1, 2, 2])),
        write("b.csv", patients(stage=["I", "II", "II"])),
    )
    with pytest.raises(FedmooError, match=r"numbers at site 'a'.* set category-columns=stage"):
        of_sites(*paths)
    assert len(of_sites(*paths, run={"category_columns": "stage"}).schema.feature_names) == 5


def test_inspect_shows_the_very_card_and_each_columns_reading():
    write("a.csv", patients(surgeon_name=NAMES, blood=BLOOD, age=[40, 50, ""]))
    (found,) = inspect("a.csv", {"price": "2"})["sites"]
    assert found["disclosed"] == site("a.csv", price=2)[1].model_dump(mode="json")
    assert [(each["role"], each["undisclosed_features"]) for each in found["columns"]] == [
        *(("numbers", 0), ("withheld", 0), ("categories", 1), ("numbers", 0))
    ]
    assert "Person" not in json.dumps(found) and "Bombay" not in json.dumps(found)


def test_inspect_compares_a_folder_of_sites():
    write("d/a.csv", patients())
    write("d/b.csv", patients(labels=(0, 1)))
    found = inspect("d", {"partition": "site"})
    assert len(found["sites"]) == 2 and "labels differ" in found["warnings"][0]


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("hf:ylecun/mnist", {}, "takes a path"),
        ("mnist", {}, "takes a path"),
        (".", {"model": "hf:x"}, "no key"),
    ],
)
def test_inspect_refuses_what_would_need_a_download(data, keys, message):
    with pytest.raises(FedmooError, match=message):
        inspect(data, keys)
