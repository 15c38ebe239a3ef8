"""A site's drop-columns holds against the model that a run starts from."""

import numpy as np
import pytest

from fedmoo_app import FedmooError

CONFIG = {"model": "mlp", "n-ac": 2, "n-sc": 2, "num-server-rounds": 1, "device": "cpu"}


def test_a_model_that_needs_a_dropped_column_is_refused(make_grid, on_grid, tmp_path):
    rng, sites = np.random.default_rng(0), []
    for name in "ab":
        rows = np.column_stack([rng.normal(size=(60, 2)), np.arange(60) % 2])
        path = tmp_path / f"{name}.csv"
        np.savetxt(path, rows, "%g", ",", header="dose,income,label", comments="")
        sites.append({"data-path": str(path)})
    first = on_grid(make_grid(sites), CONFIG).summary
    sites[0]["drop-columns"] = "income"
    with pytest.raises(FedmooError, match="lack columns of its model: 'income'"):
        on_grid(make_grid(sites), CONFIG | {"init-from": first["folder"]})
