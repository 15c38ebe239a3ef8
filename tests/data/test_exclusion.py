"""`excluded-clients` shape neither the model nor the overall scores."""

import numpy as np
import pandas as pd
import pytest

import fedmoo_app


def wards(folder, odd):
    """Where it is `odd`, ward c has other units, a category of its own and reversed labels."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(5, 1, 900).round(2), "ward": np.repeat([*"abc"], 300)})
    table = table.assign(arm=rng.choice(["x", "y"], 900), label=(table.dose > 5).astype(int))
    if odd:
        table.loc[600:, "dose"] = 1000 * (10 - table.dose[600:])
        table.loc[600:650, "arm"] = "z"
    table.to_csv(folder / "all.csv", index=False)
    return table


@pytest.mark.parametrize(
    "keys",
    [{}, {"task": "regression"}, {"privacy": "sample", "epsilon": 50, "privacy_seed": "1"}],
    ids=str,
)
def test_their_data_change_nothing(fit, tmp_path, keys):
    def trained(odd):
        wards(tmp_path, odd)
        own = {"partition": "site:ward", "excluded_clients": "c", "n_ac": 2, "n_sc": 2}
        return fit(dataset=tmp_path / "all.csv", num_server_rounds=3, **own, **keys)

    plain, odd = trained(False), trained(True)
    assert (odd["weights_sha256"], odd["test"]) == (plain["weights_sha256"], plain["test"])
    assert odd["test_samples"] == pytest.approx(120, abs=1)
    assert fedmoo_app.load_model(odd["folder"]).feature_names == ("dose", "arm=x", "arm=y")
