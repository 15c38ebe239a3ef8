"""Cells as people type them: spellings, codes for gaps, limits, dates and copies of the label."""

import numpy as np
import pytest
from table_files import federation, loaded, of_sites, patients, site, write

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.prediction.preprocessing import Preprocessing
from fedmoo_app.data.sites.agreement import Agreement
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.tasks.metrics.decision import positive_class

pytestmark = pytest.mark.slow

ILL, WELL = (
    ["Ill", "Ill", "Ill", "ill.", " \uff29LL\u200b"],
    ["Not ill", "Not ill", "not  ill.", "NotIll", "Not ill"],
)
SEXES = ["Male", "Male", "male.", "Female", "Female", "FEMALE", "Male"]
LEVELS = [round(4 + n % 37 / 10, 1) for n in range(100)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def untidy(rows=100, **columns):
    labels = [(WELL, ILL)[n % 2][n // 2 % 5] for n in range(rows)]
    return patients(rows, sex=SEXES, **columns) | {"label": labels}


def with_gaps(gap, values=LEVELS):
    return [gap if n % 9 == 4 else value for n, value in enumerate(values)]


def column(data, name):
    x = np.concatenate([data.x_train, data.x_test])
    return x[:, data.feature_names.index(name)]


def one_row(data, **cells):
    preprocessing = Preprocessing(data.schema)
    raw = preprocessing.raw(preprocessing.inputs_of(write("new.csv", cells)), [])
    return dict(zip(data.feature_names, raw[0].tolist(), strict=True))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_spellings_give_the_dataset_of_a_tidy_file(name):
    sexes = ["Male"] * 3 + ["Female"] * 3 + ["Male"]
    tidy = loaded(write("tidy.csv", patients(sex=sexes, labels=("Not ill", "Ill"))))
    data = loaded(write(name, untidy()))
    assert (data.schema, data.fingerprint) == (tidy.schema, tidy.fingerprint)
    assert one_row(data, weight=[70], sex=["fe male."])["sex=Female"] == 1
    assert positive_class(data.class_names, "not ill.") == 1


def test_the_training_file_spells_the_classes_and_label_map_takes_any_spelling():
    write("d/train.csv", patients(30, labels=("<=50K", ">50K")))
    write("d/test.csv", patients(90, labels=("<=50K.", "> 50k.")))
    assert loaded("d").class_names == ("<=50K", ">50K")
    assert loaded("d", label_map=">50k:rich/<=50k:poor").class_names == ("poor", "rich")


def test_case_that_means_something_is_kept():
    write("t.csv", patients(gene=["AA", "Aa", "aa"], labels=("a", "A")))
    data = loaded("t.csv", keep_columns="gene", label_map="a:a/A:A")
    assert data.class_names == ("A", "a") and len(data.feature_names) == 4
    assert one_row(data, weight=[70], gene=["Aa"])["gene=Aa"] == 1
    letters = [*"abcdefghijkl", *"ABCDEFGHIJKL"] * 5
    np.savez("t.npz", x=np.arange(120.0)[:, None], y=letters)
    assert loaded("t.npz").num_classes == 24


def test_real_sites_agree_on_the_spelling_of_most_rows():
    write("a.csv", patients(60, sex=["M.", "F.", "F."], labels=("WELL", "ILL")))
    write("b.csv", patients(200, sex=["m", "f", "f"], labels=("well", "ill")))
    agreed = of_sites("a.csv", "b.csv")
    assert agreed.schema.class_names == ("ill", "well") and not agreed.warnings
    assert agreed.schema.feature_names == ("weight", "sex=f", "sex=m")
    assert agreed.schema.mean[1] == pytest.approx(2 / 3, abs=0.05)
    own = site("a.csv")[0]
    data = own.host_data(Agreement.of(agreed)).dataset
    assert not len(data.unused_train) and not own.misfit(agreed.schema)
    assert data.y_train.tolist() == own.dataset.y_train.tolist()
    assert data.x_train.tolist() == own.dataset.x_train.tolist()


@pytest.mark.parametrize("keys", [{}, {"privacy": "sample", "epsilon": 8}])
def test_a_public_schema_gives_the_spelling(keys):
    write("public.csv", patients(sex=["male", "female", "male"], labels=("not ill", "ill")))
    data = loaded(write("t.csv", untidy()), schema_from="public.csv", **keys)
    assert data.class_names == ("ill", "not ill") and not len(data.unused_train)
    assert (data.x_train[:, 1:].sum(axis=1) == 1).all()
    assert data.x_train[data.y_train == 0, 0].min() > data.x_train[data.y_train == 1, 0].mean()


def test_a_private_run_merges_spellings_and_reads_codes_limits_and_dates(fit):
    crp = ["<0.5", "<0.5", 0.7, 0.9, 1.4, -999, "not done"]
    columns = untidy(1400, crp=crp, band=["<30", ">30", ">30"], visit_date=range(45000, 45300))
    keys = {"privacy": "sample", "epsilon": 50, "privacy_seed": "1", "num_server_rounds": 1}
    model = fedmoo_app.load_model(fit(dataset=write("t.csv", columns), **keys)["folder"])
    assert model.class_names == ("Ill", "Not ill")
    assert model.feature_names == (
        *("weight", "sex=Female", "sex=Male", "crp", "crp=(missing)", "band=<30", "band=>30"),
    )
    assert model.preprocessing.mean[3] == pytest.approx(0.8, abs=0.15)
    assert model.evaluate("t.csv")["samples"] == 1400


@pytest.mark.parametrize(
    ("gap", "declared"),
    [
        *((gap, "") for gap in (-999, "-999.0", 9999, 99, -9, ".a", "Not done", "n.d.")),
        *((0, "level:0"), ("refused", "-1, Refused"), ("-1.00", "-1")),
    ],
)
def test_a_code_gives_the_dataset_of_a_file_with_blanks(gap, declared):
    write("blank.csv", patients(level=with_gaps("")))
    write("t.csv", patients(level=with_gaps(gap)))
    for missing in ("drop", "fill"):
        data = loaded("t.csv", missing_values=declared, missing=missing)
        assert data.fingerprint == loaded("blank.csv", missing=missing).fingerprint
    if not declared:
        row = one_row(data, weight=[70], level=[gap])
        assert np.isnan(row["level"]) and row["level=(missing)"] == 1
    with pytest.raises(FedmooError, match="missing=refuse"):
        loaded("t.csv", missing_values=declared, missing="refuse")


def test_a_code_that_training_never_saw_is_a_gap_too():
    data = loaded(write("t.parquet", patients(level=LEVELS)))
    assert np.isnan([one_row(data, weight=[70], level=[n])["level"] for n in (-999, 999)]).all()
    assert one_row(data, weight=[99], level=[5])["weight"] == 99


@pytest.mark.parametrize(
    ("code", "values", "keys"),
    [
        (99, [20 + 0.7 * n for n in range(100)], {}),
        (-999, [60.5 * n - 3000 for n in range(100)], {}),
        (999, [1.09**n for n in range(100)], {}),
        (-999, LEVELS, {"keep_columns": "level"}),
    ],
)
def test_a_value_that_only_looks_like_a_code_stays(code, values, keys):
    data = loaded(write("t.csv", patients(level=with_gaps(code, values))), **keys)
    assert (column(data, "level") == code).sum() == 11
    assert one_row(data, weight=[70], level=[code])["level"] == code


def test_sites_pool_their_codes_and_may_have_nothing_else():
    write("a.csv", patients(level=with_gaps(99, range(1, 41))))
    write("b.csv", patients(level=[-999]))
    agreed = of_sites("a.csv", "b.csv")
    assert agreed.schema.mean[1] == pytest.approx(20, abs=3)
    data = site("b.csv")[0].host_data(Agreement.of(agreed)).dataset
    assert np.isnan([*column(data, "level"), one_row(data, weight=[70], level=[99])["level"]]).all()


@pytest.mark.parametrize(
    ("task", "gap", "declared"),
    [("classification", -999, ""), ("regression", 9999, ""), ("classification", "?!", "?!")],
)
def test_a_label_that_is_a_code_is_none(task, gap, declared):
    columns = patients(labels=(0, 1))
    write("blank.csv", columns | {"label": with_gaps("", columns["label"])})
    write("t.csv", columns | {"label": with_gaps(gap, columns["label"])})
    data = loaded("t.csv", task=task, missing_values=declared)
    assert data.fingerprint == loaded("blank.csv", task=task).fingerprint


@pytest.mark.parametrize("keys", [{"missing_values": "wieght:0"}, {"keep_columns": "wieght"}])
def test_a_misspelt_column_is_named(keys):
    with pytest.raises(FedmooError, match='no column "wieght"'):
        loaded(write("t.csv", patients()), **keys)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_result_beyond_a_limit_is_that_limit(name):
    data = loaded(write(name, patients(crp=["<0.3", "< 0.3", "≤0.3", "0.5", ">=90", "<0.3", "7"])))
    assert data.feature_names == ("weight", "crp")
    assert np.unique(column(data, "crp")) == pytest.approx([0.3, 0.5, 7, 90])
    assert one_row(data, weight=[70], crp=["<0.2"])["crp"] == pytest.approx(0.2)


def test_a_limit_may_have_a_decimal_comma(tmp_path):
    rows = [f"{('<0,3', '<0,3', '1,250')[n % 3]};{n % 2}" for n in range(30)]
    (tmp_path / "t.csv").write_text("\n".join(["crp;label", *rows]))
    assert np.unique(column(loaded("t.csv", decimal_mark="comma"), "crp")) == pytest.approx(
        [0.3, 1.25]
    )


@pytest.mark.parametrize(
    "values",
    [
        ["<=50", ">50", ">50"],
        [">200", ">300", "Norm"],
        ["0", "1", "2", ">2", "1"],
        ["1", "2", "2,4", "4", "1,3"],
        ["414", "250.01", "V45", "E888", "276"],
    ],
)
def test_bands_choices_and_codes_are_categories(values):
    data = loaded(write("t.csv", patients(kind=values)))
    assert data.feature_names[1:] == tuple(f"kind={each}" for each in sorted(set(values)))


def test_a_comma_beside_decimal_points_needs_the_key_to_be_a_decimal():
    write("t.csv", patients(level=[f"{100 + n},5" for n in range(7)]))
    with pytest.raises(FedmooError, match="set decimal-mark=comma"):
        loaded("t.csv")
    assert column(loaded("t.csv", decimal_mark="comma"), "level").min() == 100.5
    data = loaded(write("t.csv", patients(level=LEVELS)))
    with pytest.raises(FedmooError, match=r'"2,4" .* is no number'):
        one_row(data, weight=[70.5], level=["2,4"])


@pytest.mark.parametrize(
    ("name", "first", "step", "is_date"),
    [
        ("AdmissionDate", 45000, 3, True),
        ("discharged", 45000.25, 3, True),
        ("dob", 12000, 170, True),
        ("x", 19500115, 10000, True),
        ("x", 1_700_000_000, 86400, True),
        ("created_at", 1_700_000_000_000, 86_400_000, True),
        ("salary", 45000, 30, False),
        ("sales_to_date", 45000, 30, False),
        ("date", 1970, 1, False),
        ("time", 100, 30, False),
    ],
)
def test_serial_dates_are_left_out_like_dates(name, first, step, is_date):
    write("t.csv", patients(**{name: [first + step * n for n in range(41)]}))
    assert loaded("t.csv").columns[1].reason == "dates" * is_date
    assert len(site("t.csv")[1].feature_names) == 2 - is_date
    assert len(loaded("t.csv", keep_columns=name).feature_names) == 2


@pytest.mark.parametrize(
    "copy", [[0, 1], ["No", "yes", "no.", "Yes"], ["", 1], [0, 1, 0, 1, "", "", 0, 1]]
)
def test_a_copy_of_the_label_is_left_out_unless_it_is_named(copy):
    found = federation(write("t.csv", patients(outcome=copy)))
    assert found.schema.feature_names == ("weight",)
    assert '"outcome" repeats the label, so it is left out' in found.warnings[0]
    kept = federation("t.csv", keep_columns="Outcome")
    assert len(kept.schema.feature_names) > 1 and "is used" in kept.warnings[0]


def test_a_copy_of_another_kind_of_target_is_left_out():
    price = np.random.default_rng(0).lognormal(size=100).round(3)
    write("t.csv", patients(log=np.log(price).round(2), near=price + LEVELS) | {"label": price})
    assert loaded("t.csv", task="regression").feature_names == ("weight", "near")
    write("t.csv", patients(said=["n", "y", "y"], a=[0, 1, 1], labels=(0, 1)))
    assert loaded("t.csv", task="multilabel", label_column="a,label").feature_names == ("weight",)


def test_a_copy_at_one_site_is_used_by_none_and_no_inherited_model_brings_it_back():
    write("a.csv", patients(outcome=[0, 1]))
    write("b.csv", patients(outcome=[0, 1, 1]))
    agreed = of_sites("a.csv", "b.csv")
    assert agreed.schema.feature_names == ("weight",)
    assert "repeats the label at site 'a'" in agreed.warnings[0]
    with pytest.raises(FedmooError, match="repeats the label, but the model reads it"):
        loaded("a.csv", schema_from="b.csv")


def test_a_patients_number_is_no_feature():
    assert loaded(write("t.csv", patients(patient_nbr=range(700, 9000, 271)))).feature_names == (
        "weight",
    )


def test_a_run_of_an_earlier_release_reads_as_it_did():
    columns = untidy(level=with_gaps(-999), date=range(45000, 45041))
    columns["copy"] = columns["label"]
    data = load_dataset(
        str(write("t.csv", columns)),
        options=ReadOptions(conventions=Conventions(literal_values=True)),
    )
    assert data.num_classes == 6 and column(data, "level").min() == -999
    assert {"date", "sex=male.", "copy=Ill"} < set(data.feature_names)
    earlier = Preprocessing(data.schema, conventions=Conventions(literal_values=True))
    row = {"weight": [70], "sex": ["MALE"], "level": [-999], "date": [1], "copy": ["x"]}
    assert earlier.raw(earlier.inputs_of(row), []).sum() == 70 - 999 + 1


@pytest.mark.parametrize(("rows", "values"), [(100, [999]), (24, [999, 90, 120])])
def test_a_site_finds_a_code_among_few_values_or_none(rows, values):
    write("a.csv", patients(level=[60 + n * 37 % 100 for n in range(100)]))
    write("b.csv", patients(rows, level=values))
    agreed = of_sites("a.csv", "b.csv")
    assert agreed.schema.mean[1] == pytest.approx(109, abs=5)
    data = site("b.csv")[0].host_data(Agreement.of(agreed)).dataset
    assert np.isnan(column(data, "level")).sum() == rows // len(values)


GAINS = [0] * 90 + [2174, 3103, 4386, 5178, 7298, 7688, 15024, 27828, 41310, 99999]


@pytest.mark.parametrize("values", [[9, 19, 49, 199, 999], GAINS])
def test_a_price_and_the_top_of_a_heavy_tail_are_values(values):
    data, top = loaded(write("t.csv", patients(400, level=values))), values[-1]
    assert sorted(column(data, "level")) == sorted(values * (400 // len(values)))
    assert one_row(data, weight=[70], level=[top])["level"] == top
    assert f"missing-values=level:{top}" in data.notes[-1]


def test_a_code_far_beyond_a_heavy_tail_is_a_gap():
    data = loaded(write("t.csv", patients(400, level=[*GAINS[:-1], 999999])))
    assert np.isnan(column(data, "level")).sum() == 4
