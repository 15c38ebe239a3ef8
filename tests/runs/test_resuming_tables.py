from pathlib import Path

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records import checkpoint
from fedmoo_app.records.conventions import Conventions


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
def test_a_run_with_dates_as_features_keeps_its_columns(fit, tmp_path, monkeypatch, use):
    data = table(tmp_path / "t.csv")
    assert fedmoo_app.load_model(fit(dataset=data)["folder"]).feature_names == ("age", "weight")
    first = checkpoint.Origin(Conventions(keeps_identifiers=True))
    with monkeypatch.context() as patch:
        patch.setattr("fedmoo_app.settings.origin_of", lambda _: first)
        folder = fit(dataset=data, num_server_rounds=2, resume=True)["folder"]
    features = fedmoo_app.load_model(folder).feature_names
    assert "day=2024-01-01" in features
    more = {"output_dir": folder, "resume": True} if use == "resume" else {"init_from": folder}
    model = fedmoo_app.load_model(fit(dataset=data, **more)["folder"])
    assert model.feature_names == features
    assert len(model.predict(data)) == 120


def test_a_run_from_before_subjects_resumes_with_independent_rows(fit, tmp_path):
    rows = (f"p{n // 4},{30 + n % 41},{n // 4 % 2}" for n in range(160))
    (data := tmp_path / "t.csv").write_text("\n".join(["patient_id,age,label", *rows]))
    unbroken = fit(dataset=data, subject_column="none", num_server_rounds=3)
    folder = fit(dataset=data, subject_column="none", num_server_rounds=1)["folder"]
    state, _ = checkpoint.read_state(path := Path(folder, checkpoint.LATEST))
    del state["conventions"], state["implied_keys"], state["config"]["subject-column"]
    path.write_bytes(checkpoint.encode(state))

    given = {"dataset": data, "output_dir": folder, "resume": True}
    with pytest.raises(FedmooError, match=r"subject-column.* differs from the run to resume"):
        fit(subject_column="patient_id", num_server_rounds=2, **given)
    fit(num_server_rounds=2, **given)
    resumed = fit(num_server_rounds=3, **given)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert resumed["config"]["subject-column"] == "none"
