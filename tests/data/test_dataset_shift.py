"""New data in another unit or coding than a model's own."""

import numpy as np
import pytest
from table_files import loaded, patients, site, write

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.prediction.dataset_shift import ShiftCheck
from fedmoo_app.data.prediction.new_data import new_data
from fedmoo_app.data.prediction.preprocessing import Preprocessing
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.table_keys import TableKeys

SEXES = ["male", "female", "male"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(fit, **keys):
    path = write("t.csv", patients(200, scale=10, sex=SEXES))
    return fit(dataset=path, num_server_rounds=1, **keys)["folder"]


def predicted(preprocessing, notes):
    return sum(len(raw) for _, raw in new_data("new.csv", "", preprocessing, "", notes))


@pytest.mark.parametrize(
    ("column", "scale", "sexes"),
    [("weight", 1e4, SEXES), ("weight", 0.01, SEXES), ("sex", 10, "MFM")],
)
def test_a_shift_is_refused_everywhere_until_it_is_accepted(fit, column, scale, sexes):
    folder = trained(fit)
    write("new.csv", patients(40, scale=scale, sex=list(sexes)))
    for keys in ({}, {"accept_differences": column}):
        model, run = fedmoo_app.load_model(folder, **keys), {"init_from": str(folder), **keys}
        for rows in (
            lambda model=model: predicted(model.preprocessing, []),
            lambda model=model: len(model.predict("new.csv")),
            lambda model=model: model.evaluate("new.csv")["samples"],
            lambda run=run: len(loaded("new.csv", **run).y_train) + 8,
            lambda run=run: len(site("new.csv", run)[0].dataset.y_train) + 8,
        ):
            if keys:
                assert rows() == 40
                continue
            with pytest.raises(FedmooError, match=f'"{column}".*accept-differences="{column}"'):
                rows()


def test_codes_are_refused_where_training_had_their_labels(fit):
    model = fedmoo_app.load_model(trained(fit))
    with pytest.raises(FedmooError, match='column "sex" has none of the model'):
        model.predict(patients(20, scale=10, sex=[1, 2]))
    assert len(model.predict(patients(60, scale=10, sex=["male", "x", "y"]))) == 60


def test_a_model_keeps_what_its_run_accepted(fit):
    model = fedmoo_app.load_model(trained(fit, accept_differences="weight"))
    assert len(model.predict(patients(40, scale=1e4, sex=SEXES))) == 40
    keys = TableKeys(accept_differences="all").for_new_files({})
    assert not keys.accept_differences


@pytest.mark.parametrize(
    "flag", [{"conventions": Conventions(lenient=True)}, {"has_noised_schema": True}]
)
def test_older_and_private_models_give_a_note(flag):
    schema, notes = loaded(write("t.csv", patients(scale=1000))).schema, []
    write("new.csv", patients(20))
    assert predicted(Preprocessing(schema, **flag), notes) == 20
    assert notes[0].startswith('column "weight" is around')
    write("new.csv", patients(19))
    assert predicted(Preprocessing(schema), []) == 19


def test_samples_of_the_training_distribution_pass():
    rng, rows = np.random.default_rng(0), 20_000
    sparse = rng.exponential(1000, rows) * (rng.random(rows) < 0.001)
    outlier = np.r_[1e9, rng.normal(75, 10, rows - 1)]
    x = np.c_[sparse, outlier, rng.lognormal(0, 3, rows), rng.standard_t(2, rows), sparse > 0]
    schema = Schema(
        input_kind="table",
        input_shape=(5,),
        mean=x.mean(0).tolist(),
        std=x.std(0).tolist(),
        class_names=("a", "b"),
    )
    for part in (x, *np.split(x, 500), *np.split(x, 5)):
        check = ShiftCheck(schema, "", refuses=False)
        check.add(part)
        assert check.judge([]) == []
