"""The table of the data, the outside test, calibration and importance, simulated and on sites."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.clients.federation import HostData, client_of
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.sites.description import Describer, Description
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.report.compose import compose
from fedmoo_app.report.render.html import as_html
from fedmoo_app.report.stored import read_run
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.metrics.importance import importance_bytes, permutation_importance

pytestmark = pytest.mark.slow

COUNTS = {"n-ac": 3, "n-sc": 3, "num-server-rounds": 4, "learning-rate": 0.2}
LATTICE = {"codec": "lattice", "downlink-codec": "lattice"}
PRIVATE = {"privacy": "sample", "epsilon": 50, "privacy-seed": "1"}


def ward(seed, rows=300):
    """The dose decides most, the arm a little, and the noise nothing."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"dose": rng.normal(50 + seed, 10, rows), "noise": rng.normal(size=rows)})
    table["arm"] = rng.choice(["x", "y"], rows)
    risk = (table.dose - 51) / 4 + 2.0 * (table.arm == "x") - 1 + rng.logistic(size=rows)
    table["label"] = np.where(risk > 0, "ill", "well")
    table.loc[: 9 + seed, "noise"] = np.nan
    return table.round(5)


def odd_ward():
    """It has other units, codes, categories, classes and rows than `ward(1)`."""
    table = ward(9, 420)
    table["dose"] *= 1000
    table.loc[:60, "arm"], table.loc[100:140, "noise"] = "z", -9999
    table.loc[200:229, "label"] = "unsure"
    return table


@pytest.fixture
def wards():
    return {name: ward(seed) for seed, name in enumerate("abcd")}


@pytest.fixture
def study(tmp_path_factory, make_grid, on_grid):
    """Runs on the local engine, on Flower's simulation, or on sites with these node configs."""

    def run(tables, engine, keys, nodes=None, interfere=None):
        folder = tmp_path_factory.mktemp("wards")
        for name, table in tables.items():
            table.to_csv(folder / f"{name}.csv", index=False)
        config = {"model": "mlp", "device": "cpu", "output-dir": f"{folder}-run"} | keys
        if engine == "sites":
            own = nodes or {}
            grid = make_grid(
                [{"data-path": str(folder / f"{n}.csv"), **own.get(n, {})} for n in tables]
            )
            grid.interfere = interfere or grid.interfere
            return on_grid(grid, config | {"sites": str(len(tables))}).summary | {"grid": grid}
        config |= {"dataset": str(folder), "partition": "site"}
        if engine == "flower":
            return on_grid(make_grid(2), config).summary
        return fedmoo_app.run(config, log=lambda line: None)

    return run


def risks(summary, table, tmp_path):
    table.drop(columns="label").to_csv(tmp_path / "new.csv", index=False)
    model = fedmoo_app.load_model(summary["folder"])
    return model.probabilities(tmp_path / "new.csv")[:, model.class_names.index("ill")]


def replies(summary):
    contents = (each.content for each in summary["grid"].received if each.has_content())
    for content in contents:
        try:
            yield from wire.unpack(ReplyMessage, content).replies
        except FedmooError:
            continue


# The table of the data


@pytest.mark.parametrize("engine", ["local", "sites"])
def test_no_rounds_give_only_the_table(study, wards, engine):
    summary = study(wards, engine, {"num-server-rounds": 0, "test-clients": "d"})
    table, folder = summary["data_table"], Path(summary["folder"])
    groups = table["clients"] | table["test_clients"] | {"pooled": table["pooled"]}
    assert list(table["test_clients"]) == ["d"] and len(groups) == 5
    for name, rows in (wards | {"pooled": pd.concat([wards[n] for n in "abc"])}).items():
        columns = groups[name]["columns"]
        assert groups[name]["rows"] == len(rows)
        assert columns["noise"]["gaps"] == rows.noise.isna().sum()
        for column in ("arm", "label"):
            assert columns[column]["categories"] == rows[column].value_counts().to_dict()
        exact = rows.dose.quantile([0.25, 0.5, 0.75]).tolist()
        assert columns["dose"]["quartiles"] == pytest.approx(exact, abs=0.3)
        assert not set(columns["dose"]["quartiles"]) & set(rows.dose)
    assert summary["rounds"] == 0 and not list(folder.glob("*.safetensors"))
    assert not {"test", "importance", "outside_test", "plan"} & {k for k in summary if summary[k]}
    page = as_html(compose([read_run(folder)]))
    assert "d (test client)" in page and "model updates" not in page
    # The folder holds nothing to resume, so the same command with rounds starts afresh.
    keys = COUNTS | {"test-clients": "d", "resume": True, "output-dir": str(folder)}
    assert study(wards, engine, keys)["data_table"] == table


def test_a_site_tells_nothing_rare_or_withheld(study, wards):
    wards["a"].loc[:40, "arm"] = wards["b"].loc[:3, "arm"] = "z"
    wards["b"].loc[3:, "noise"] = np.nan
    wards["b"].loc[:2, "noise"] = 0.123
    wards["c"] = wards["c"][:18]
    summary = study(wards, "sites", COUNTS | {"n-ac": 4}, {"d": {"scores": "test"}})
    by_site = {name: own["columns"] for name, own in summary["data_table"]["clients"].items()}
    assert (
        list(by_site) == ["a", "b", "c"] and "site 'd', whose scores" in summary["study_notes"][0]
    )
    assert by_site["a"]["arm"]["categories"]["z"] == 41
    assert "z" not in by_site["b"]["arm"]["categories"] and by_site["b"]["arm"]["other"] == 4
    assert (by_site["b"]["noise"]["values"], by_site["b"]["noise"]["gaps"]) == (0, 300)
    assert by_site["c"]["dose"]["quartiles"] is None
    assert summary["data_table"]["pooled"]["columns"]["dose"]["other"] == 18
    # Site c has too few validation rows to tell of, and site d sends nothing of those.
    told = {r.client for r in replies(summary) if any(t.importance for t in r.tallies.values())}
    assert told == {0, 1}


@pytest.mark.parametrize(
    ("keys", "own"), [({}, {"scores": "test"}), (PRIVATE | {"exact-scores": True}, {})], ids=str
)
def test_a_site_keeps_its_terms_whatever_the_server_asks(study, wards, monkeypatch, keys, own):
    monkeypatch.setattr("fedmoo_app.server.study.Study._telling", lambda _, clients: clients)
    monkeypatch.setattr(
        "fedmoo_app.runs.execute.study_fields",
        lambda job, transport, last: fedmoo_app.runs.study.table_alone(job, transport),
    )
    summary = study({n: wards[n] for n in "abc"}, "sites", COUNTS | keys, dict.fromkeys("abc", own))
    asked = [work for _, order in summary["grid"].orders for work in order.request.work.values()]
    assert Work.DESCRIBE in asked and any(Work.IMPORTANCE in work for work in asked)
    for reply in replies(summary):
        assert not (reply.description or any(t.importance for t in reply.tallies.values()))


def test_privacy_withholds_what_has_no_noise_and_says_so(study, wards):
    summary = study(wards, "local", COUNTS | PRIVATE)
    assert not {"data_table", "importance", "brier", "calibration"} & summary.keys()
    assert "Under privacy" in summary["study_notes"][0]


def test_a_site_that_sends_a_false_description_is_left_out(study, wards):
    def interfere(node, order, serve):
        message = serve()
        answer = wire.unpack(ReplyMessage, message.content)
        if node == 101 and (own := answer.replies[0].description):
            answer.replies[0].description = replace(own, rows=7)
            message.content = wire.pack(answer)
        return message

    summary = study(wards, "sites", {"num-server-rounds": 0}, interfere=interfere)
    assert summary["data_table"]["pooled"]["rows"] == 900 and "'b'" in summary["study_notes"][0]


# The outside test


@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        ("local", COUNTS | {"patience": 1, "eval-every": 1, "threshold": "balanced"}),
        ("local", COUNTS | LATTICE | {"client-costs": "lognormal:1", "n-sc": 2}),
        ("flower", COUNTS | {"secure-aggregation": True, "codec": "lattice"}),
        ("sites", COUNTS | LATTICE | {"threshold": "sensitivity:0.8", "keep-best": True}),
        ("sites", COUNTS | PRIVATE | {"exact-scores": True, "secure-aggregation": True}),
        ("local", {"num-server-rounds": 5}),
    ],
    ids=str,
)
def test_the_model_is_the_same_whatever_a_test_client_holds(study, wards, engine, keys):
    """It is also the model of a run without that site."""
    tested = keys | {"test-clients": "B"}
    plain, odd = study(wards, engine, tested), study(wards | {"b": odd_ward()}, engine, tested)
    without = study({name: wards[name] for name in "acd"}, engine, keys)
    for field in ("weights_sha256", "threshold", "rounds", "test", "validation"):
        assert plain[field] == odd[field] == without[field]
    assert (plain["outside_test"]["test_samples"], odd["outside_test"]["test_samples"]) == (
        300,
        390,
    )
    assert "b" not in plain["clients"]
    assert plain["cost"]["total_bytes"] > without["cost"]["total_bytes"]
    if "privacy" in keys:
        assert any("test-clients" in each for each in plain["privacy"]["not_covered"])
    else:
        warnings = " ".join(odd["warnings"])
        assert "30 rows of the 420" in warnings and 'Column "dose" is around' in warnings
        assert "'b'" not in " ".join(plain["warnings"])


def test_a_column_of_sites_and_arrays_have_test_clients_too(fit, wards, tmp_path):
    def trained(tables, **keys):
        table = pd.concat([own.assign(ward=name) for name, own in tables.items()])
        table.to_csv(tmp_path / "all.csv", index=False)
        keys |= {"n_ac": 3, "n_sc": 3, "num_server_rounds": 2}
        arrays = {"x": table[["dose"]].to_numpy(), "y": table.label.tolist()}
        return [
            fit(dataset=tmp_path / "all.csv", partition="site:ward", **keys)["weights_sha256"],
            fit(**arrays, clients=table.ward.tolist(), **keys)["weights_sha256"],
        ]

    odd = trained(wards | {"b": odd_ward()}, test_clients="b")
    assert odd == trained({name: wards[name] for name in "acd"})


def test_a_plan_of_trees_says_that_its_cost_is_for_all_rounds(wards, tmp_path):
    wards["a"].to_csv(tmp_path / "a.csv", index=False)
    config = {"dataset": tmp_path / "a.csv", "num-partitions": 2}
    trees, linear = (fedmoo_app.plan(config, model=each)["notes"] for each in ("trees", "linear"))
    assert "stops early sends less" in trees[0] and not linear


def test_the_notes_on_the_test_clients_data_say_whose_they_are(study, wards, caplog):
    keys = COUNTS | {"test-clients": "d"}
    study(wards, "local", keys)
    notes = [each for each in caplog.messages if "gaps were filled" in each]
    whose = [
        (each.startswith("Note on the test clients of"), each.split(": ")[-1]) for each in notes
    ]
    assert whose == [(False, "33 in noise."), (True, "13 in noise.")]


@pytest.mark.parametrize("engine", ["local", "sites"])
def test_outside_scores_are_those_of_the_saved_model_on_all_rows(study, wards, tmp_path, engine):
    wards["e"] = ward(4, 2500)
    keys = COUNTS | LATTICE | {"test-clients": "d,e", "samples-per-client": 150}
    summary = study(wards, engine, keys, {"e": {"light": True}, "a": {"light": True}})
    outside = summary["outside_test"]
    every = outside["clients"] | {"both": outside}
    for name, rows in {**wards, "both": pd.concat([wards["d"], wards["e"]])}.items():
        if own := every.get(name):
            risk, is_ill = risks(summary, rows, tmp_path), (rows.label == "ill").to_numpy()
            assert own["test_samples"] == len(rows)
            assert own["test"]["accuracy"] == pytest.approx(((risk > 0.5) == is_ill).mean())
            assert own["test"]["auc"] == pytest.approx(roc_auc_score(is_ill, risk), abs=0.002)
            assert own["brier"] == pytest.approx(brier_score_loss(is_ill, risk), abs=1e-6)
            curve = [[each[k] for each in own["calibration"]] for k in ("observed", "predicted")]
            assert np.allclose(curve, calibration_curve(is_ill, risk, n_bins=10), atol=1e-6)
    assert len(every) == 3 and next(iter(summary["importance"])) == "dose"
    if engine == "sites":
        page = as_html(compose([read_run(Path(summary["folder"]))]))
        assert all(each in page for each in ("all test clients", "Brier", "Which columns matter"))


def test_a_resumed_run_gives_the_same_study(study, wards, tmp_path):
    engine, keys = "sites", COUNTS | LATTICE | {"test-clients": "b"}
    whole, keys = study(wards, engine, keys), keys | {"output-dir": str(tmp_path / "run")}
    study(wards, engine, keys | {"num-server-rounds": 2})
    resumed = study(wards, engine, keys | {"resume": True})
    for field in ("weights_sha256", "outside_test", "data_table", "importance", "calibration"):
        assert resumed[field] == whole[field]


def test_sites_cut_from_one_dataset_may_test_a_warm_start_that_a_site_joins(
    small, make_grid, on_grid, tmp_path
):
    config = small | LATTICE | {"partition": "iid", "n-ac": 2, "n-sc": 2, "test-clients": "0"}
    settings, sites = split_into_sites(parse_settings(config), 4, tmp_path / "sites")
    *nodes, late = (site.model_dump(by_alias=True, exclude_unset=True) for site in sites)
    first = on_grid(make_grid(nodes), settings.as_config() | {"num-server-rounds": 1}).summary
    grid = make_grid(nodes)

    def interfere(node, order, serve):
        if len(grid.contexts) == 3:
            grid.join(late)
        return serve()

    grid.interfere = interfere
    keys = {"init-from": first["folder"], "baselines": True, "sites": "3"}
    summary = on_grid(grid, settings.as_config() | keys).summary
    assert list(summary["clients"]) == ["1", "2", "3"] and summary["baselines"]["alone"]
    assert summary["outside_test"]["test_samples"] == pytest.approx(100, abs=1)


def test_a_test_site_that_fails_costs_the_run_only_its_scores(study, wards):
    def interfere(node, order, serve):
        return "out of memory" if node == 103 else serve()

    summary = study(wards, "sites", COUNTS | {"test-clients": "d"}, interfere=interfere)
    assert summary["test"] and "outside_test" not in summary
    assert "Test client 'd' has no scores" in " ".join(summary["warnings"])


@pytest.mark.parametrize(
    "keys",
    [COUNTS | PRIVATE | {"exact-scores": True}, {"model": "trees", "num-server-rounds": 5}],
    ids=["private", "trees"],
)
def test_a_sweeps_point_has_the_outside_test(study, wards, keys):
    summary = study(wards, "local", keys | {"test-clients": "d"})
    point = train_point(parse_settings(summary["config"] | {"output-dir": ""}))
    assert point.outside_test.test.accuracy == summary["outside_test"]["test"]["accuracy"]


@pytest.mark.parametrize(
    ("engine", "keys", "own", "message"),
    [
        ("local", {"test-clients": "e"}, {}, "there is no site e"),
        ("sites", {"test-clients": "e"}, {}, "there is no site e"),
        ("local", {"test-clients": "a,b,c,d"}, {}, "leaves no site to train"),
        ("local", {"excluded-clients": "D"}, {}, "as excluded-clients does"),
        ("local", {"personalise": "head"}, {}, "personalise=head"),
        ("sites", PRIVATE, {}, "needs exact-scores=true"),
        ("local", PRIVATE | {"num-server-rounds": 0}, {}, "does not go with privacy"),
        ("sites", {}, {"scores": "test"}, "'d' cannot take part: test-clients asks"),
        ("sites", {}, {"drop-columns": "dose"}, "'d' cannot take part: .*dose|column"),
        ("sites", {}, {"label-map": "ill:1/well:0"}, "'d' cannot take part: none of its labels"),
        ("local", {"num-server-rounds": 0, "ledger": "wire", "budget-mb": 0.04}, {}, "the table"),
    ],
    ids=str,
)
def test_clashes_are_refused_by_name(study, wards, engine, keys, own, message):
    with pytest.raises(FedmooError, match=message):
        study(wards, engine, COUNTS | {"test-clients": "d"} | keys, {"d": own})


def test_clients_that_are_dealt_from_one_dataset_are_no_outside_test(fit):
    with pytest.raises(FedmooError, match="needs real sites or partition=site"):
        fit(test_clients="1")


# Trees and linear models

LIGHT = {name: {"light": True} for name in "abcd"}


@pytest.mark.parametrize(
    ("model", "engine", "keys"),
    [
        ("trees", "local", {"threshold": "balanced"}),
        ("linear", "flower", {}),
        ("linear", "sites", {"secure-aggregation": True}),
        ("auto", "sites", {}),
    ],
    ids=str,
)
def test_a_tables_model_has_the_whole_study(study, wards, tmp_path, model, engine, keys):
    keys = keys | {"model": model, "num-server-rounds": 8}
    tested = keys | {"test-clients": "b"}
    plain, odd = (study(own, engine, tested, LIGHT) for own in (wards, wards | {"b": odd_ward()}))
    without = study({name: wards[name] for name in "acd"}, engine, keys, LIGHT)
    for field in ("weights_sha256", "fitted", "threshold", "rounds", "test", "importance", "brier"):
        assert plain[field] == odd[field] == without[field]
    assert [*plain["importance"]] == ["dose", "arm", "noise"] and not plain.get("study_notes")
    assert plain["data_table"]["pooled"]["rows"] == 900 and plain["calibration"]
    outside, risk = plain["outside_test"], risks(plain, wards["b"], tmp_path)
    is_ill = (wards["b"].label == "ill").to_numpy()
    assert outside["test_samples"] == 300 and odd["outside_test"]["test_samples"] == 390
    assert outside["brier"] == pytest.approx(brier_score_loss(is_ill, risk), abs=1e-6)
    curve = [[each[k] for each in outside["calibration"]] for k in ("observed", "predicted")]
    assert np.allclose(curve, calibration_curve(is_ill, risk, n_bins=10), atol=1e-6)
    if model == "linear" and engine == "sites":
        page = as_html(compose([read_run(Path(plain["folder"]))]))
        assert all(each in page for each in ("Outside test", "Brier", "Which columns matter"))


@pytest.mark.parametrize("model", ["auto", "trees"])
def test_light_sites_describe_a_regression_without_rounds(study, wards, model):
    keys = {"model": model, "task": "regression", "label-column": "dose", "num-server-rounds": 0}
    summary = study(wards, "sites", keys | {"test-clients": "d"}, LIGHT)
    assert summary["data_table"]["pooled"]["rows"] == 900 and not summary.get("fitted")
    assert summary["config"]["model"] != "trees-or-linear"


def test_a_linear_regression_has_the_importance_that_its_slope_implies(study):
    """The dose explains half of the variance, and permuting it adds twice that."""
    tables, rng = {"a": ward(0, 2000), "b": ward(1, 2000)}, np.random.default_rng(7)
    for own in tables.values():
        own["label"] = 3 * own.dose + rng.normal(0, 30, 2000)
    found = study(tables, "local", {"model": "linear", "task": "regression"})["importance"]
    assert found["dose"]["loss_increase"] == pytest.approx(1, abs=0.15)
    assert abs(found["arm"]["loss_increase"]) < 0.01


@pytest.mark.parametrize(
    ("engine", "model", "megabytes"), [("local", "trees", 0.03), ("sites", "auto", 0.15)]
)
def test_a_budget_of_trees_pays_for_the_outside_test(study, wards, engine, model, megabytes):
    summary = study(wards, engine, {"model": model, "test-clients": "d", "budget-mb": megabytes})
    assert summary["cost"]["total_bytes"] <= 1e6 * megabytes
    assert summary["outside_test"]["test"]["auc"] > 0.8 and summary["importance"]


# Bytes


@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        ("local", {"budget-mb": 1.0}),
        ("local", LATTICE | {"budget-mb": 0.06, "pace-mb": 0.06, "num-server-rounds": 8}),
        ("local", LATTICE | {"budget-mb": 0.04, "eval-clients": 0}),
        ("sites", LATTICE | {"budget-mb": 0.1, "pace-mb": 0.1, "num-server-rounds": 6}),
    ],
    ids=str,
)
def test_a_tight_budget_holds_and_still_pays_for_the_outside_test(study, wards, engine, keys):
    summary = study(wards, engine, COUNTS | {"num-server-rounds": 30, "test-clients": "d"} | keys)
    cost = summary["cost"]
    assert 0.7 < cost["total_bytes"] / (1e6 * keys["budget-mb"]) <= 1
    assert cost["total_bytes"] == cost["down_bytes"] + cost["up_bytes"]
    assert cost["total_bytes"] == sum(cost.get("parts", {"": cost["total_bytes"]}).values())
    assert summary["outside_test"]["test"]["auc"] > 0.8


def test_the_unasked_parts_take_at_most_a_fiftieth_of_a_budget(study, wards, monkeypatch):
    rng = np.random.default_rng(0)
    wide = {
        n: t.join(pd.DataFrame(rng.normal(size=(300, 40))).add_prefix("c"))
        for n, t in wards.items()
    }
    keys = LATTICE | {"n-ac": 4, "n-sc": 4, "num-server-rounds": 4, "ledger": "wire"}
    small, large = (keys | {"budget-mb": each, "pace-mb": each} for each in (0.2, 1.5))
    tight, roomy = study(wide, "local", small), study(wide, "local", large)
    assert tight["cost"]["total_bytes"] <= 200_000 and "data_table" not in tight
    assert "cannot pay for the table" in tight["study_notes"][0] and tight["importance"]
    assert roomy["cost"]["total_bytes"] <= 1_500_000 and roomy["data_table"]
    assert roomy["cost"]["parts"]["scores"] > tight["cost"]["parts"]["scores"] + 4 * 40 * 40
    monkeypatch.setattr("fedmoo_app.server.study.Study._parts", [])
    monkeypatch.setattr("fedmoo_app.runs.execute.study_fields", lambda *_: {})
    bare = study(wide, "local", small)
    assert tight["rounds"] == bare["rounds"]
    assert tight["cost"]["parts"]["models"] > bare["cost"]["parts"]["models"] - 0.02 * 200_000


# Importance, for a model whose answer is known


def one_client(x, rows=None):
    dataset = make_dataset("made up", x, np.arange(len(x)) % 2, x[:2], [0, 1])
    rows = np.arange(len(x)) if rows is None else rows
    shard = Shard(rows[len(rows) // 2 :], rows[: len(rows) // 2], rows[:0])
    return HostData(dataset, {0: client_of(dataset, shard, "")}, rows[:0]), shard


def importance_for(weights, data, shard):
    """The loss is the squared change of a linear model, so a column's rise is 2 w² var."""
    seen = []

    def losses(dataset):
        seen.append(dataset.x_train.size)
        return (dataset.x_train[:, : len(weights)] @ weights - dataset.x_train[:, -1]) ** 2

    return permutation_importance(data, shard, losses), sum(seen)


@pytest.mark.parametrize("width", [6, 1000])
def test_importance_is_the_expected_rise_at_a_bounded_cost(width):
    x, weights = np.random.default_rng(0).normal(size=(3000, width)), np.array([1, 0.5, 0])
    x[:, -1] = x[:, :3] @ weights
    found, values = importance_for(weights, *(client := one_client(x)))
    for column, expected in ((0, 2), (1, 0.5)):
        mean, error = found[column]
        assert abs(mean - expected) < 3 * error < 0.2 * expected
    assert all(abs(found[n][0]) < 0.15 for n in found if 1 < n < width - 1)
    assert values < 1.1 * 2**26
    assert len(zlib.compress(json.dumps(found).replace(" ", "").encode())) < importance_bytes(width)
    describer = Describer(client[0].dataset.schema)
    text = TypeAdapter(Description).dump_json(describer.describe(client[0].dataset, client[1], 5))
    assert len(zlib.compress(text)) < describer.most_bytes


def test_a_column_that_varies_only_between_clients_still_matters():
    x = np.random.default_rng(0).normal(size=(2000, 3))
    x[:, 0] = x[:, -1] = np.repeat([-1, 1], 1000)
    x[:, -1] += 1e-3 * x[:, 1]
    found, _ = importance_for(np.array([1.0]), *one_client(x, np.arange(1000)))
    assert found[0][0] == pytest.approx(2, abs=0.2) and found[1][0] == 0


def test_other_tasks_have_their_targets_in_the_table_and_their_own_brier(study, wards, tmp_path):
    for own in wards.values():
        own["label"] = pd.cut(
            own.dose + own.noise.fillna(0), [0, 45, 55, 999], labels=["ill", "q", "r"]
        )
    summary = study(wards, "local", COUNTS | {"test-clients": "d"})
    wards["d"].drop(columns="label").to_csv(tmp_path / "d.csv", index=False)
    said = fedmoo_app.load_model(summary["folder"]).probabilities(tmp_path / "d.csv")
    exact = np.square(said - np.eye(3)[wards["d"].label.cat.codes]).sum(axis=1).mean()
    assert summary["outside_test"]["brier"] == pytest.approx(exact, abs=1e-6)
    keys = {"task": "regression", "label-column": "dose", "test-clients": "d"}
    summary = study(wards, "sites", COUNTS | keys)
    assert "brier" not in summary and summary["outside_test"]["test"]["r2"] > 0.5
    assert next(iter(summary["importance"])) == "label"
    own = summary["data_table"]["clients"]["a"]["columns"]["dose"]
    assert own["quartiles"][1] == pytest.approx(wards["a"].dose.median(), abs=0.3)
