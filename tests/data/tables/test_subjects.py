"""A subject's rows stay together: in every split, with one client, and under privacy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_files import loaded, of_sites, site

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.sites.agreement import federate
from fedmoo_app.privacy.statistics import Statistics
from fedmoo_app.protocol.statistics import Channel, Query
from fedmoo_app.runs.federations import simulated

pytestmark = pytest.mark.slow

PRIVATE = {"privacy": "sample", "epsilon": 8, "privacy_seed": "1"}


def visits(people=60, rows=6, seed=0, column="patient_id"):
    """Each subject has traits of its own, the first being its number, and a coin for a label."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.repeat(np.arange(people), rows))
    traits = rng.normal(size=(people, 8))[ids] + rng.normal(0, 0.02, (len(ids), 8))
    table = pd.DataFrame(traits.round(3)).add_prefix("m").assign(m0=ids + 0.5)
    table[column], table["ward"] = [f"P{n:03}" for n in ids], rng.choice(["a", "b"], len(ids))
    return table.assign(label=rng.integers(2, size=people)[ids])


@pytest.fixture
def saved(tmp_path):
    def save(table, name="a.csv"):
        table.to_csv(tmp_path / name, index=False)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"partition": "dirichlet:0.5"},
        {"partition": "labels:0/1", "samples_per_client": 20},
        {"partition": "site:ward"},
        {"criteria": "reference:1", "reference_samples": 20},
        {"task": "regression", "label_column": "m3", "partition": "dirichlet:1", "missing": "drop"},
        PRIVATE,
        PRIVATE | {"partition": "site:ward"},
        {"privacy": "client", "epsilon": 1000},
    ],
    ids=str,
)
def test_no_split_parts_a_subject(saved, settings_of, keys):
    keys = keys | {"n_ac": 2, "n_sc": 2, "dataset": saved(visits())}
    data = simulated(settings_of(**keys)).data
    dataset, shards = data.dataset, [client.shard for client in data.clients.values()]

    def people(split, *rows):
        return set(dataset.split(split)[0][np.concatenate(rows), 0].tolist())

    sides = [people("train", *(getattr(s, n) for s in shards)) for n in ("train", "validation")]
    sides += [people("test", *(shard.test for shard in shards))]
    assert all(sides) and sum(map(len, sides)) == len(set().union(*sides))
    assert not people("train", data.held_out) & set().union(*sides)
    if "site" not in keys.get("partition", ""):
        own = [people("train", s.train, s.validation) | people("test", s.test) for s in shards]
        assert sum(map(len, own)) == len(set().union(*own))


def test_labels_drawn_by_coin_score_like_a_coin(saved, fit):
    path = saved(visits(200))
    honest, leaky = (
        fit(dataset=path, subject_column=column, num_server_rounds=60, model="mlp")
        for column in ("", "none")
    )
    low, high = honest["intervals"]["accuracy"]
    assert low < 0.5 < high and high - low > 0.25 and leaky["intervals"]["accuracy"][0] > 0.6


@pytest.mark.parametrize(
    "column",
    [
        *("PatientID", "patient_nbr", "subject#", "Subject", "MRN", "Pat. No.", "id", "case_id"),
        *("Medical Record Number", "NHS Number", "case_no", "CaseNo", "patient_mrn", "Patient Ref"),
        *("patient_identifier", "patient_hash", "Hospital Number", "folder_ref", "child_number"),
    ],
)
def test_it_recognises_an_identifier_whose_values_repeat(saved, column):
    table = visits(column=column).assign(encounter_id=range(360), admission_type_id=[1, 2, 3] * 120)
    table[column] = table[column].str[1:].astype(int)
    dataset = loaded(saved(table))
    assert len(set(dataset.subject_test)) == 12 and dataset.feature_names[9] == "ward=b"
    assert dataset.feature_names[10:] == tuple(f"admission_type_id={n}" for n in (1, 2, 3))


@pytest.mark.parametrize(
    "other",
    [
        {"patient_id": range(360)},
        {"member": [0, 1] * 180},
        {"subject": ["art", "maths", "music", "law", "history", "physics"] * 60},
        {"discharge_id": [0] * 300 + list(range(60))},
        {"hospital_id": [1, 2, 3] * 120},
    ],
    ids=lambda other: min(other),
)
def test_codes_and_row_numbers_are_no_subjects(saved, other):
    assert not loaded(saved(visits().drop(columns="patient_id").assign(**other))).subject_column


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("child_number", np.arange(360) % 4 + 1),
        ("household_number", np.arange(360) % 7 + 1),
        ("week_number", np.arange(360) % 52 + 1),
        ("copy_number", np.arange(360) % 40),
        ("cell_number", np.random.default_rng(0).poisson(60, 360)),
        ("exhaled_no", np.arange(360) % 50 / 10),
    ],
)
def test_counts_and_measurements_stay_features(saved, name, values):
    dataset = loaded(saved(visits().drop(columns="patient_id").assign(**{name: values})))
    assert not dataset.subject_column and name in dataset.feature_names


def identified(**kinds):
    """`visits` with columns that follow the person, a pair of them, the row, or chance."""
    table = visits(120).drop(columns="patient_id")
    person, rng = table.m0.astype(int), np.random.default_rng(1)
    values = {
        "person": person + 100,
        "pair": person // 2,
        "visit": person * 10 + np.arange(len(table)) % 2,
        "row": np.arange(len(table)),
        "chance": rng.integers(25, size=len(table)),
    }
    return pd.DataFrame({name: values[kind] for name, kind in kinds.items()}).join(table)


@pytest.mark.parametrize(
    ("kinds", "subject"),
    [
        ({"week_id": "chance", "id": "person"}, "id"),
        ({"week_id": "chance", "dog_id": "person"}, "dog_id"),
        ({"user_id": "chance", "patient_id": "person"}, "patient_id"),
        ({"user_id": "chance", "record_id": "person"}, "record_id"),
        ({"employee_id": "chance", "customer_id": "person"}, "customer_id"),
        ({"id": "chance", "user_id": "person"}, "user_id"),
        ({"id": "visit", "dog_id": "person"}, "dog_id"),
        ({"scan_id": "visit", "dog_id": "person"}, "dog_id"),
        ({"clinic_id": "pair", "patient_id": "person"}, "patient_id"),
        ({"patient_id": "row", "clinic_id": "pair", "device_id": "chance"}, ""),
    ],
    ids=str,
)
def test_of_several_identifiers_the_subjects_is_chosen(saved, kinds, subject):
    assert loaded(saved(identified(**kinds))).subject_column == subject


def test_identifiers_that_cross_as_equals_need_subject_column(saved):
    path = saved(identified(device_id="chance", dog_id="person"))
    with pytest.raises(FedmooError, match=r"subject-column.*device_id, dog_id names the subjects"):
        loaded(path)
    assert len(set(loaded(path, subject_column="dog_id").subject_test)) == 24


@pytest.mark.parametrize("keys", [{}, PRIVATE], ids=str)
@pytest.mark.parametrize("sites", ["hospital_id", "study_id"])
def test_the_column_of_sites_is_not_the_subjects(saved, settings_of, sites, keys):
    table = identified(**{sites: "person", "record_id": "person"})
    table[sites] %= 20
    keys = keys | {"dataset": saved(table), "partition": f"site:{sites}", "n_ac": 2, "n_sc": 2}
    keys["schema_from"] = saved(table, "public.csv")
    assert simulated(settings_of(**keys)).subject_columns == {"record_id"}
    saved(table.drop(columns="record_id"))
    assert simulated(settings_of(**keys)).subject_columns == {""}


@pytest.mark.parametrize(
    ("kinds", "subject"),
    [
        ({"record_id": "person"}, "record_id"),
        ({"study_id": "row"}, "study_id"),
        ({"record_id": "row", "case_no": "person"}, "case_no"),
        ({"user_id": "chance", "record_id": "row", "patient_id": "person"}, "patient_id"),
        ({"child_number": "chance", "week_id": "chance"}, ""),
    ],
    ids=str,
)
def test_under_privacy_headings_alone_choose_the_subjects(saved, kinds, subject):
    path = saved(identified(**kinds))
    for keys in ({}, {"drop_columns": subject}):
        card = site(path, PRIVATE | keys)[1]
        assert card.subject_column == subject and not kinds.keys() & set(card.feature_names)


def test_a_small_site_that_cannot_tell_an_identifier_from_a_count_is_not_refused(saved):
    tables = [visits(n).assign(patient_id=lambda t: t.m0 - 0.5) for n in (60, 15)]
    tables = [each.rename(columns={"patient_id": "folder_no"}) for each in tables]
    agreed = of_sites(
        saved(tables[0].drop(columns="m0")), saved(tables[1].drop(columns="m0"), "b.csv")
    )
    assert "folder_no" not in agreed.schema.feature_names


def folder_of_sites(folder, number):
    """Each of three sites tests another third of its 30 patients."""
    for place, name in enumerate("abc"):
        table = visits(30, seed=place)
        person = table.m0.astype(int)
        table["patient_id"] = number(person)
        (folder / name).mkdir()
        for split, own in table.groupby(np.where(person % 3 == place, "test", "train")):
            own.to_csv(folder / name / f"{split}.csv", index=False)
    return str(folder)


@pytest.mark.parametrize("number", [lambda n: n + 1, lambda n: n.map("P{:03}".format)])
def test_sites_that_number_their_own_patients_share_none(tmp_path, number):
    dataset = loaded(folder_of_sites(tmp_path, number), partition="site")
    assert len(dataset.usable("test")) == 180 and len(set(dataset.subject_train)) == 60
    private = ReadOptions(is_private=True)
    assert not len(load_dataset(str(tmp_path), site_folders=True, options=private).unused_test)


def test_long_numbers_that_sites_share_are_of_the_same_patients(tmp_path):
    with pytest.raises(FedmooError, match="180 of the 180 test rows are of subjects that also"):
        loaded(folder_of_sites(tmp_path, lambda n: 100_003 + 7919 * n), partition="site")


def test_a_few_subjects_with_many_rows_do_not_look_like_reversed_labels(saved, fit):
    for seed in range(3):
        keys = {"dataset": saved(visits(80, 40, seed)), "model": "mlp", "learning_rate": 0.1}
        assert "other way round" not in " ".join(fit(**keys)["warnings"])


def test_a_named_column_is_no_feature_however_it_is_spelt(saved):
    table = visits(column="herd")
    clean = loaded(saved(table), subject_column="Herd")
    table.loc[::2, "herd"] = table.herd.str.lower()
    assert loaded(saved(table, "b.csv"), subject_column="herd").fingerprint == clean.fingerprint
    assert len(clean.feature_names) == 10 and len(set(clean.subject_train)) == 48
    with pytest.raises(FedmooError, match="is none of the columns m0"):
        loaded(saved(table), subject_column="flock")


def test_a_declared_gap_is_no_subject_but_parts_none_under_privacy(saved):
    table = visits()
    path = saved(table.assign(patient_id=table.patient_id.where(table.m0 > 10, "anon")))

    def subjects(**keys):
        dataset = site(path, {"missing_values": "anon"} | keys)[0].dataset
        return len({*dataset.subject_train, *dataset.subject_test})

    assert (subjects(), subjects(**PRIVATE)) == (50 + 10 * 6, 50 + 1)


def test_the_planner_expects_nothing_of_labels_drawn_by_coin(saved):
    plan = fedmoo_app.plan(dataset=saved(visits(300)), model="mlp", plan_scope="all", budget_mb=5)
    assert plan["chosen"]["predicted_accuracy"] < 0.7


def test_texts_are_split_by_their_authors(saved):
    dataset = loaded(saved(visits().assign(note="feels well")), text_column="note")
    assert not set(dataset.subject_train) & set(dataset.subject_test) and len(dataset.y_test) == 72


def test_a_given_test_file_scores_only_new_subjects(saved, tmp_path):
    table = visits()
    saved(table[table.m0 < 42], "train.csv")
    saved(table[table.m0 > 40], "test.csv")
    assert len(loaded(str(tmp_path)).usable("test")) == 18 * 6
    saved(table, "test.csv")
    with pytest.raises(FedmooError, match="252 of the 360 test rows are of subjects that also"):
        loaded(str(tmp_path))
    for name in ("train.csv", "test.csv"):
        saved(table.assign(patient_id=range(360)), name)
    assert len(loaded(str(tmp_path)).usable("test")) == 360


def test_too_few_subjects_are_named(saved):
    with pytest.raises(FedmooError, match=r'more than the 8 subjects in "patient_id"'):
        loaded(saved(visits(10)), num_partitions=20)


def test_clients_that_are_subjects_are_not_scored_as_new_ones(saved, fit):
    keys = {"dataset": saved(visits(4, 40)), "partition": "site:patient_id", "num_server_rounds": 1}
    assert "do not say how the model serves new subjects" in " ".join(fit(**keys)["warnings"])
    with pytest.raises(FedmooError, match="who is a whole client"):
        fit(**keys, **PRIVATE)
    alone = visits(1, 40).assign(label=[0, 1] * 20)
    cards = [site(saved(alone, "b.csv"))[1], site(saved(visits(), "c.csv"))[1]]
    found = federate(cards, cards[1])
    assert any("Site 'b': its rows are all of one subject" in each for each in found.warnings)
    assert 5 < found.rows_per_subject < 6


def test_under_privacy_all_of_a_subject_moves_a_step_by_one_clip(saved, train):
    table, keys = visits(), PRIVATE | {"model": "mlp", "clip": 0.01, "learning_rate": 1}
    keys |= {"num_partitions": 1, "n_ac": 1, "n_sc": 1, "num_server_rounds": 1, "batch_size": 1000}
    keys |= {"schema_from": saved(table, "public.csv"), "samples_per_client": 0, "lambda_": 0}
    first = train(dataset=saved(table), **keys)
    subjects, moved = int(first.server.enrolment.roster.sizes[0]), []
    for person in range(5):
        changed = table.copy()
        changed.loc[changed.m0 == person + 0.5, ["m1", "m2", "label"]] = 50, -50, person % 2
        moved.append(np.linalg.norm(train(dataset=saved(changed), **keys).weights - first.weights))
    assert subjects < 60 and 0.5 * 0.01 / subjects < max(moved) <= 2.001 * 0.01 / subjects


def test_under_privacy_one_subjects_many_rows_name_nothing(saved, fit):
    table = visits(400)
    lone = table[table.m0 == 0.5].assign(ward="Jones", label=7)
    table = pd.concat([table, *(lone.assign(patient_id=f"X{n}") for n in [0, 1, 2] * 40)])
    summary = fit(dataset=saved(table), num_server_rounds=1, privacy="sample", epsilon=8)
    model, statement = fedmoo_app.load_model(summary["folder"]), summary["privacy"]["statement"]
    assert model.class_names == ("0", "1") and model.feature_names[-2:] == ("ward=a", "ward=b")
    assert 'any one subject in "patient_id"' in statement


def test_a_private_site_counts_subjects(saved, make_grid, on_grid):
    own, card = site(saved(visits(100)), PRIVATE)
    statistics = Statistics(own.dataset, [own._shard], False, 0)
    exact = statistics.exact(Query("", "histogram", (Channel("class"),), 1))
    assert card.size < sum(exact.names[0].values()) == exact.units < 100
    grid = make_grid([{"data-path": saved(visits(2000, 3))}])
    config = {"privacy": "sample", "epsilon": 8, "privacy-seed": "1", "sites": "1", "n-ac": 1}
    summary = on_grid(grid, config | {"n-sc": 1, "num-server-rounds": 1, "local-steps": 1}).summary
    assert 350 < summary["test_samples"] < 450
    assert json.loads(Path(summary["folder"], "summary.json").read_text())["privacy"][
        "subject_columns"
    ] == ["patient_id"]
