import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.checkpoint import EarlierRules


def table(path, header="PatientID,day,age,weight,label"):
    rng = np.random.default_rng(0)
    rows = (
        f"{rng.integers(10**6)},2024-01-0{n % 5 + 1},{30 + n % 40},{60 + n % 7},{n % 2}"
        for n in range(120)
    )
    path.write_text("\n".join([header, *rows]))
    return str(path)


def test_swapped_column_names_are_noticed(fit, tmp_path):
    first = fit(dataset=table(tmp_path / "t.csv"), num_server_rounds=2)
    swapped = table(tmp_path / "u.csv", "PatientID,day,weight,age,label")
    with pytest.raises(FedmooError, match='"weight" stands where it had "age"'):
        fit(dataset=swapped, output_dir=first["folder"], resume=True)


@pytest.mark.parametrize("use", ["resume", "init-from"])
def test_a_run_under_the_first_rules_keeps_its_columns(fit, tmp_path, monkeypatch, use):
    data = table(tmp_path / "t.csv")
    assert fedmoo_app.load_model(fit(dataset=data)["folder"]).feature_names == ("age", "weight")
    first = EarlierRules(has_first_rules=True)
    with monkeypatch.context() as patch:
        for module in ("resume", "data_settings"):
            patch.setattr(f"fedmoo_app.runs.{module}.rules_at_the_start", lambda _: first)
        folder = fit(dataset=data, num_server_rounds=2)["folder"]
    features = fedmoo_app.load_model(folder).feature_names
    assert "day=2024-01-01" in features
    more = {"output_dir": folder, "resume": True} if use == "resume" else {"init_from": folder}
    model = fedmoo_app.load_model(fit(dataset=data, **more)["folder"])
    assert model.feature_names == features
    assert len(model.predict(data)) == 120
