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


@pytest.mark.parametrize(
    "keys", [{}, {"privacy": "sample", "epsilon": 50, "privacy-seed": "1"}], ids=str
)
def test_nor_do_those_of_a_real_site(make_grid, on_grid, tmp_path, keys):
    def schema(odd):
        for name, own in wards(tmp_path, odd).groupby("ward"):
            own.drop(columns="ward").to_csv(tmp_path / f"{name}.csv", index=False)
        grid = make_grid([{"data-path": str(tmp_path / f"{name}.csv")} for name in "abc"])
        config = {"sites": "3", "excluded-clients": "c", "n-ac": 2, "n-sc": 2}
        summary = on_grid(grid, config | {"num-server-rounds": 1} | keys).summary
        assert 100 < summary["test_samples"] < 140
        return fedmoo_app.load_model(summary["folder"]).preprocessing.schema

    odd = schema(True)
    assert odd.feature_names == ("dose", "arm=x", "arm=y") and 4.8 < odd.mean[0] < 5.2
    assert keys or odd == schema(False)


def test_their_rows_are_not_blamed_on_rare_classes(fit, tmp_path):
    table = wards(tmp_path, False)
    keys = {"partition": "site:ward", "excluded_clients": "c", "n_ac": 2, "n_sc": 2}
    keys |= {"dataset": tmp_path / "all.csv", "num_server_rounds": 1, "min_category_rows": 5}
    assert "Classes that the model lacks" not in " ".join(fit(**keys)["notes"])
    table.loc[:2, "label"] = 2
    table.to_csv(tmp_path / "all.csv", index=False)
    assert "Classes that the model lacks leave 3 rows unused." in fit(**keys)["notes"]


def test_a_client_may_be_named_in_any_spelling(fit, tmp_path):
    wards(tmp_path, True)
    (tmp_path / "costs.csv").write_text("client,price\nA,1\nb.,2\nC,3\n")
    keys = {"dataset": tmp_path / "all.csv", "partition": "site:ward", "n_ac": 1, "n_sc": 1}
    keys |= {"client_costs": str(tmp_path / "costs.csv"), "num_server_rounds": 1}
    usual = fit(excluded_clients="c", required_clients="b", **keys)
    other = fit(excluded_clients="C", required_clients="B", **keys)
    assert other["weights_sha256"] == usual["weights_sha256"] and other["test_samples"] < 130
