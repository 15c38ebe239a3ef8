"""Sites' columns against the model that a run starts from."""

import numpy as np
import pytest

from fedmoo_app import FedmooError

CONFIG = {"model": "mlp", "n-ac": 2, "n-sc": 2, "num-server-rounds": 1, "device": "cpu"}


@pytest.fixture
def sites(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        x, y = rng.normal(size=(60, 2)), np.arange(60) % 2
        rows, header = np.column_stack([x, y]), "dose,income,label"
        np.savetxt(tmp_path / f"{name}.csv", rows, "%g", ",", header=header, comments="")
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    return lambda kind: [{"data-path": str(tmp_path / f"{name}.{kind}")} for name in "ab"]


def test_a_model_that_needs_a_dropped_column_is_refused(make_grid, on_grid, sites):
    sites = sites("csv")
    first = on_grid(make_grid(sites), CONFIG).summary
    sites[0]["drop-columns"] = "income"
    with pytest.raises(FedmooError, match="lack columns of its model: 'income'"):
        on_grid(make_grid(sites), CONFIG | {"init-from": first["folder"]})


@pytest.mark.parametrize(("old", "new"), [("npz", "csv"), ("csv", "npz")])
def test_tables_and_arrays_of_one_width_share_a_model(make_grid, on_grid, sites, old, new):
    first = on_grid(make_grid(sites(old)), CONFIG).summary
    second = on_grid(make_grid(sites(new)), CONFIG | {"init-from": first["folder"]}).summary
    assert second["skipped_rounds"] == 0 and second["test"]
