from pathlib import Path

import numpy as np
import pytest
from table_files import federation, patients, site, write

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.sites.disagreements import DisagreementError
from fedmoo_app.data.sites.unit_differences import Measures, UnitCheck
from fedmoo_app.records.checkpoint import Origin
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.runs.federations import Sites, of_sites, simulated
from fedmoo_app.runs.inspection import inspect
from fedmoo_app.settings import parse_settings, run_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["simulated", "real"])
def warnings(request):
    def of(*tables, **keys):
        paths = [write(f"d/{name}.csv", each) for name, each in zip("abcd", tables, strict=False)]
        if request.param == "real":
            sites = Sites([site(path, keys)[1] for path in paths], list)
            return list(of_sites(parse_settings(run_config(None, keys)), sites).warnings)
        return list(federation("d", partition="site", **keys).warnings)

    return of


def measured(rows, mean, std, seed=0):
    return np.random.default_rng(seed).normal(mean, std, rows).round(3).tolist()


@pytest.mark.parametrize("rows", [7, 100])
@pytest.mark.parametrize("scale", [1000, 2.2046, 0.01])
def test_the_site_with_another_unit_is_refused_until_that_is_accepted(warnings, scale, rows):
    tables = patients(), patients(rows, seed=1, scale=scale), patients(seed=2)
    with pytest.raises(DisagreementError) as refusal:
        warnings(*tables, accept_differences="age")
    message = str(refusal.value)
    assert message.startswith('Column "weight" is around')
    assert "at site 'b', but " in message and "at sites 'a', 'c'. Convert" in message
    assert message.endswith('accept-differences="age,weight".')
    for keys in ({"accept_differences": "age, Weight"}, {"accept_differences": "all"}):
        assert warnings(*tables, **keys) == []
    assert warnings(*tables, excluded_clients="b") == []


@pytest.mark.parametrize(
    ("column", "mean", "std", "scale", "offset"),
    [
        ("mass", 75, 20, 2.2046, 0),
        ("fever", 37, 0.7, 1.8, 32),
        ("outside", 15, 8, 1.8, 32),
        ("kelvin", 20, 5, 1, 273.15),
        ("share", 0.4, 0.15, 100, 0),
        ("age", 55, 15, 365.25, 0),
        ("age", 55, 15, 12, 0),
        ("height", 67, 4, 2.54, 0),
        ("glucose", 6, 1.5, 18, 0),
        ("centred", 0, 1, 1000, 0),
    ],
)
def test_usual_conversions_are_refused(warnings, column, mean, std, scale, offset):
    first = patients(**{column: measured(100, mean, std)})
    second = patients(30, **{column: measured(30, scale * mean + offset, scale * std, 1)})
    with pytest.raises(DisagreementError, match=f'^Column "{column}" is around'):
        warnings(first, second)


def test_two_converted_columns_do_not_excuse_each_other(warnings):
    metric = patients(height=measured(100, 170, 10))
    imperial = patients(scale=2.2046, height=measured(100, 67, 4))
    with pytest.raises(DisagreementError, match=r'accept-differences="weight,height"'):
        warnings(metric, imperial)


def test_gaps_do_not_hide_another_unit(warnings):
    tables = [patients(height=[1.6 * s, "", 1.8 * s, 1.7 * s]) for s in (1, 100)]
    with pytest.raises(DisagreementError, match=r"around 1\.7 at site 'a', but 170 at site 'b'"):
        warnings(*tables)


def test_targets_in_another_unit_are_refused(warnings):
    tables = patients(labels=(5.1, 6.3)), patients(labels=(92, 113.5))
    with pytest.raises(DisagreementError, match=r'^Target "label"'):
        warnings(*tables, task="regression")
    assert warnings(*tables, task="regression", accept_differences="label") == []


@pytest.mark.parametrize(("width", "key"), [(2, "feature-0,feature-1"), (200, "inputs")])
def test_arrays_in_another_unit_are_refused(width, key):
    Path("d").mkdir()
    for name, scale in (("a", 1), ("b", 255)):
        x = scale * np.random.default_rng(scale).random((40, width))
        np.savez(f"d/{name}.npz", x=x, y=np.arange(40) % 2)
    with pytest.raises(DisagreementError, match=f'accept-differences="{key}"'):
        federation("d", partition="site")
    assert not federation("d", partition="site", accept_differences=key).warnings


def test_a_column_of_zeros_is_named(warnings):
    (warning,) = warnings(patients(chol=[200, 240, 260]), patients(chol=[0]))
    assert "\"chol\" is 0 throughout at site 'b'" in warning


def test_sites_that_merely_have_other_people_are_spared(warnings):
    children = patients(scale=0.7, age=range(1, 17), male=[1, 0], labels=("well", "well"))
    assert warnings(patients(age=range(40, 80), male=[0]), children) == []


def test_what_other_people_or_classes_may_explain_is_only_a_warning(warnings):
    adults, children = patients(age=range(40, 80)), patients(scale=1 / 2.2, age=range(6, 15))
    assert "Check that all use one unit" in warnings(adults, children)[0]
    dogs, deer = patients(labels=("dog", "dog")), patients(scale=2.2, labels=("deer", "deer"))
    assert "Check that all use one unit" in warnings(dogs, deer)[0]
    young, old = patients(age=measured(100, 30, 4)), patients(age=measured(100, 66, 9))
    assert "Check that all use one unit" in warnings(young, old)[0]


def test_chance_seldom_parts_small_sites():
    rng, refused = np.random.default_rng(0), 0
    for sizes in [(2, 200), (4, 4), (8, 200), (5,) * 10] * 100:
        rows = sum(sizes)
        sparse = rng.exponential(1000, rows) * (rng.random(rows) < 0.1)
        x = np.c_[rng.normal(75, 20, rows), rng.lognormal(0, 1.5, rows), rng.random(rows), sparse]
        own = np.split(x, np.cumsum(sizes)[:-1])
        moments = [[np.full(4, len(each)), each.mean(0), each.std(0)] for each in own]
        measures = Measures(*np.stack(moments, axis=1))
        check = UnitCheck(measures, dict(enumerate("abcd")), np.ones((len(sizes), 1)))
        refused += any(gap and gap.is_plain for gap in map(check.gap, range(4)))
    assert refused <= 1


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (("well", "ill"), (0, 1)),
        (("well", "ill"), (1, 1)),
        (("well", "ill"), ("well", "sick")),
        (("no", "yes"), ("false", "true")),
        (("benign", "malignant"), ("b", "m")),
        (("benign", "malignant"), ("gutartig", "bösartig")),
        ((0, 1), (1, 2)),
        ((0, 1), (-1, 1)),
    ],
)
def test_other_label_codings_are_refused(warnings, usual, other):
    tables = patients(labels=usual), patients(labels=usual), patients(seed=1, labels=other)
    with pytest.raises(DisagreementError, match=r"column \"label\".*at site 'c'.*label-map"):
        warnings(*tables)
    assert warnings(*tables, accept_differences="label") == []


def test_mapped_labels_agree(warnings):
    assert warnings(patients(), patients(labels=(0, 1)), label_map="0:well/1:ill") == []


@pytest.mark.parametrize(
    ("first", "second"),
    [(("cat", "dog"), ("emu", "fox")), (("cat", "dog"), ("dog", "emu")), ((0, 1), (1, 2))],
)
def test_other_classes_with_other_inputs_train(warnings, first, second):
    (warning,) = warnings(patients(labels=first), patients(scale=1.2, labels=second))
    assert "If they are codings" in warning


def test_a_private_simulation_is_refused_too():
    write("d/a.csv", patients(400))
    write("d/b.csv", patients(400, scale=1000))
    keys = {"dataset": "d", "partition": "site", "privacy": "sample", "epsilon": 50}
    with pytest.raises(DisagreementError, match="weight"):
        simulated(parse_settings(keys))


@pytest.mark.parametrize(
    ("name", "content"),
    [("b.csv", ""), ("b.csv", "weight,label\n"), ("b.csv", "weight,label\n70,\n"), ("b.npz", None)],
)
def test_an_empty_site_is_named(name, content):
    write("d/a.csv", patients())
    if content is None:
        np.savez(f"d/{name}", x=np.zeros((0, 1)), y=[])
    else:
        Path("d", name).write_text(content)
    with pytest.raises(FedmooError, match=r'site "b": .*(empty|no row)'):
        federation("d", partition="site")
    with pytest.raises(FedmooError, match="has no samples"):
        site(f"d/{name}")


def test_a_run_logs_and_stores_the_warnings(fit):
    write("d/a.csv", patients(chol=[200, 240, 260]))
    write("d/b.csv", patients(chol=[0]))
    summary = fit(dataset="d", partition="site", n_ac=2, n_sc=2, num_server_rounds=1)
    assert f"Warning: {summary['warnings'][0]}" in summary["log"] and "chol" in summary["log"]


def test_a_run_of_an_earlier_release_resumes_with_a_warning(fit, monkeypatch):
    write("d/a.csv", patients())
    write("d/b.csv", patients(scale=1000))
    keys = {"dataset": "d", "partition": "site", "n_ac": 2, "n_sc": 2, "output_dir": "run"}
    with pytest.raises(DisagreementError):
        fit(**keys)
    assert not Path("run").exists()
    earlier = Origin(Conventions(lenient=True))
    monkeypatch.setattr("fedmoo_app.settings.origin_of", lambda folder: earlier)
    keys |= {"resume": True}
    fit(**keys, num_server_rounds=1, accept_differences="all")
    summary = fit(**keys, num_server_rounds=2)
    assert summary["rounds"] == 2 and "one unit" in summary["warnings"][0]


def test_inspect_tells_what_a_run_would_refuse():
    write("d/a.csv", patients(bed=[1, 2, 3]))
    write("d/b.csv", patients(scale=1000))
    keys = {"partition": "site", "drop-columns": "bed"}
    assert "would be refused" in inspect("d", keys)["warnings"][0]
    assert not inspect("d", keys | {"accept-differences": "weight"})["warnings"]


def skewed(sigma, factor, seed):
    values = factor * np.random.default_rng(seed).lognormal(-0.3, sigma, 2000)
    return patients(2000, seed, bili=values.round(2))


@pytest.mark.parametrize(("sigma", "factor"), [(0.9, 17.1), (1.1, 10), (1.1, 40), (1.5, 10)])
def test_a_skewed_column_in_another_unit_is_refused(warnings, sigma, factor):
    with pytest.raises(DisagreementError, match=r'^Column "bili" is around'):
        warnings(skewed(sigma, 1, 1), skewed(sigma, factor, 2))
    assert warnings(skewed(sigma, 1, 1), skewed(sigma, 1, 2)) == []


def test_a_large_factor_that_no_unit_explains_is_a_warning(warnings):
    rare, common = patients(400, dose=[5] + [0] * 99), patients(400, dose=[4, 5, 7])
    assert "Check that all use one unit" in warnings(rare, common)[0]
    assert warnings(patients(400, flag=[1] + [0] * 99), patients(400, flag=[1] + [0] * 7)) == []


def test_older_patients_do_not_explain_pounds(warnings):
    young, old = patients(age=range(20, 45)), patients(scale=2.2046, age=range(60, 90))
    with pytest.raises(DisagreementError, match=r'accept-differences="weight"'):
        warnings(young, old)


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("smokes", [0, 1, 1], [1, 2, 2]),
        ("sex", [0, 1, 1], [1, 1, 2]),
        ("x", [0, 0, 1], [-1, -1, 1]),
    ],
)
def test_a_feature_in_two_codings_is_refused(warnings, column, first, second):
    tables = patients(**{column: first}), patients(**{column: second})
    with pytest.raises(DisagreementError, match=f"{column}. is coded 0/1 at site 'a', but .*'b'"):
        warnings(*tables)
    assert warnings(*tables, accept_differences=column) == []


def test_grades_that_may_really_differ_are_not_refused(warnings):
    mild, severe = patients(grade=[0, 1, 1, 1, 1]), patients(grade=[1, 1, 1, 1, 2])
    assert "If these are codings" in warnings(mild, severe)[0]
    assert warnings(mild, severe, patients(grade=[0, 1, 2])) == []


def test_a_site_with_a_doubtful_code_throughout_is_refused(warnings):
    tables = patients(level=measured(100, 50, 8)), patients(level=[99])
    with pytest.raises(DisagreementError, match=r"99 throughout at site 'b'.*values=level:99"):
        warnings(*tables)
    assert warnings(*tables, missing_values="level:99") == []
    assert warnings(patients(oxygen=measured(100, 96, 2)), patients(oxygen=[99])) == []
