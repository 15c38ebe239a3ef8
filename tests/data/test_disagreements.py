from pathlib import Path

import numpy as np
import pytest
from table_files import federation, of_sites, patients, site, write

from fedmoo_app.base.errors import FedmooError


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["simulated", "real"])
def warnings(request):
    def of(*tables, **keys):
        paths = [write(f"d/{name}.csv", each) for name, each in zip("abcd", tables, strict=False)]
        if request.param == "real":
            return list(of_sites(*paths, run=keys).warnings)
        return list(federation("d", partition="site", **keys).warnings)

    return of


@pytest.mark.parametrize("scale", [1000, 2.2046, 0.01])
def test_the_site_with_another_unit_is_named(warnings, scale):
    (warning,) = warnings(patients(), patients(seed=1, scale=scale), patients(seed=2))
    assert warning.startswith('Column "weight" is around')
    assert "at site 'b', but " in warning and "at sites 'a', 'c'." in warning


def test_gaps_do_not_hide_another_unit(warnings):
    tables = [patients(height=[1.6 * s, "", 1.8 * s, 1.7 * s]) for s in (1, 100)]
    (warning,) = warnings(*tables)
    assert "\"height\" is around 1.7 at site 'a', but 170 at site 'b'" in warning


def test_targets_in_another_unit_are_named(warnings):
    tables = patients(labels=(5.1, 6.3)), patients(labels=(92, 113.5))
    assert [each[:14] for each in warnings(*tables, task="regression")] == ['Target "label"']


def test_a_column_of_zeros_is_named(warnings):
    (warning,) = warnings(patients(chol=[200, 240, 260]), patients(chol=[0]))
    assert "\"chol\" is 0 throughout at site 'b'" in warning


def test_sites_that_merely_have_other_people_are_spared(warnings):
    children = patients(scale=0.7, age=range(1, 17), male=[1, 0], labels=("well", "well"))
    assert warnings(patients(age=range(40, 80), male=[0]), children) == []


@pytest.mark.parametrize("labels", [(0, 1), ("well", "sick")])
def test_other_label_codings_are_named_until_they_are_mapped(warnings, labels):
    tables = patients(), patients(), patients(labels=labels)
    (warning,) = warnings(*tables)
    assert "ill, well at sites 'a', 'b'; " in warning and "at site 'c'" in warning
    assert warnings(*tables, label_map="0:well/1,sick:ill") == []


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
    write("d/a.csv", patients())
    write("d/b.csv", patients(scale=1000))
    summary = fit(dataset="d", partition="site", n_ac=2, n_sc=2, num_server_rounds=1)
    assert f"Warning: {summary['warnings'][0]}" in summary["log"] and "unit" in summary["log"]
