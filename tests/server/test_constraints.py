import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from applicants import offices, save_applicants
from fairlearn.metrics import demographic_parity_difference, equal_opportunity_difference
from job_kinds import run_until_round_two

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages import correction

pytestmark = pytest.mark.slow

PAIRS = {"partition": "labels:3,8/0,6/1,9/2,4/5,7", "num_partitions": 5, "n_ac": 5, "n_sc": 5}


@pytest.fixture(scope="module")
def hiring(tmp_path_factory):
    return save_applicants(tmp_path_factory.mktemp("applicants"))


def run(config, **changes):
    return fedmoo_app.run(config, log=lambda line: None, **changes)


def predicted(summary):
    folder = Path(summary["config"]["dataset"])
    return np.array(fedmoo_app.load_model(summary["folder"]).predict(folder / "test.csv"))


@pytest.mark.parametrize(
    ("name", "oracle", "positive"),
    [
        ("parity", demographic_parity_difference, "yes"),
        ("opportunity", equal_opportunity_difference, "yes"),
        ("opportunity", equal_opportunity_difference, "no"),
    ],
)
def test_a_gap_is_closed_and_agrees_with_fairlearn(hiring, name, oracle, positive):
    config, test = hiring
    config = config | {"positive-class": positive}
    free = run(config, constraints=f"{name}:sex<=1")["constraints"][f"{name}:sex"]
    summary = run(config, constraints=f"{name}:sex<={free['test'] / 3:.3f}")
    own = summary["constraints"][f"{name}:sex"]
    assert free["weight"] == 0 < own["weight"] and own["test"] < 0.6 * free["test"]
    assert own["met"] == (own["validation"] <= own["limit"]) and summary["test"]["accuracy"] > 0.8
    expected = oracle(
        test.label == positive, predicted(summary) == positive, sensitive_features=test.sex
    )
    assert own["test"] == pytest.approx(expected, abs=1e-9)
    assert not any("sex" in each for each in fedmoo_app.load_model(summary["folder"]).feature_names)


def test_a_limit_that_never_binds_changes_nothing(hiring):
    loose = run(hiring[0], constraints="parity:sex<=1, worst-loss<=100, l2<=1e9")
    assert loose["weights_sha256"] == run(hiring[0])["weights_sha256"]
    assert all(each["met"] for each in loose["constraints"].values())


def test_several_hold_at_once_with_many_groups_and_a_small_cohort(hiring):
    limits = "parity:sex<=0.1,parity:region<=0.15,l2<=60"
    summary = run(hiring[0], constraints=limits, n_sc=2, num_server_rounds=40, schedule="cosine")
    assert [each["met"] for each in summary["constraints"].values()] == [True] * 3
    test = hiring[1]
    said = predicted(summary) == "yes"
    gap = demographic_parity_difference(test.label, said, sensitive_features=test.region)
    assert summary["constraints"]["parity:region"]["test"] == pytest.approx(gap)


def test_under_lambda_a_gap_falls_as_its_weight_rises(hiring):
    runs = [run(hiring[0], criteria="parity:sex:2", lambda_=each) for each in (0, 0.25, 0.6)]
    none, some, much = (each["criteria"]["parity:sex:2"] / 2 for each in runs)
    assert none > some + 0.05 and some > much + 0.05 and much < 0.06
    assert "constraints" not in runs[0]


@pytest.mark.parametrize(
    ("spec", "changes"),
    [
        ("l2", {}),
        ("l2:0.01", {"aggregator": "nesterov:0.8"}),
        ("l1", {}),
        ("l2", {"optimizer": "adam", "learning_rate": 0.003}),
        ("proximal", {"num_server_rounds": 12}),
        ("rate", {}),
    ],
)
def test_a_criterion_of_any_scale_ends_just_under_its_limit(train, spec, changes):
    common = {"model": "mlp", "n_sc": 6, "num_server_rounds": 50, "eval_every": 0, **changes}
    common |= {"batch_size": 8}
    free = train(**common, constraints=f"{spec}<=1e9").records[-1]["constraints"][spec]["test"]
    last = train(**common, constraints=f"{spec}<={free / 2}").records[-1]
    own = last["constraints"][spec]
    assert own["met"] and own["validation"] == own["test"] > 0.6 * own["limit"]
    assert last["test"]["accuracy"] > 0.7


def test_the_weight_ends_at_0_once_the_shared_samples_are_learnt(train):
    common = {"model": "mlp", "n_sc": 6, "num_server_rounds": 50, "eval_every": 0, "batch_size": 8}
    free = train(**common, constraints="reference<=1e9").records[-1]["constraints"]["reference"]
    last = train(**common, constraints=f"reference<={free['test'] / 2}").records[-1]
    own = last["constraints"]["reference"]
    assert own["met"] and own["weight"] == 0 and last["test"]["accuracy"] > 0.7


def test_a_users_function_can_have_a_negative_limit(fit):
    summary = fit(model="mlp", num_server_rounds=30, constraints="own_methods:first_weight<=-0.01")
    own = summary["constraints"]["own_methods:first_weight"]
    weights = next(fedmoo_app.load_model(summary["folder"]).module.parameters())
    assert own["met"] and own["test"] == pytest.approx(weights.mean().item(), rel=1e-4)
    assert "own_methods:first_weight <= -0.01 is met" in summary["log"]


@pytest.mark.parametrize("changes", [{}, {"correction": "scaffold"}])
@pytest.mark.parametrize(
    "asked", [{"constraints": "worst-loss<=0.3"}, {"criteria": "worst-loss:20"}]
)
def test_a_neglected_client_is_lifted(fit, asked, changes):
    common = PAIRS | {
        "model": "mlp",
        "priorities": "0.1/1/1/1/1",
        "num_server_rounds": 40,
        **changes,
    }

    def worst(summary):
        return max(each["test"]["loss"] for each in summary["clients"].values())

    lifted = fit(**common, **asked)
    assert worst(lifted) < 0.6 * worst(fit(**common))
    if "constraints" in asked:
        assert lifted["constraints"]["worst-loss"]["test"] == pytest.approx(worst(lifted), rel=1e-5)


def test_changing_weights_are_refused_where_memories_cannot_follow(fit, monkeypatch):
    with pytest.raises(FedmooError, match="worst-loss does not go with this correction"):
        fit(constraints="worst-loss<=1", correction="feddyn")
    monkeypatch.setattr(correction, "_MOST_BYTES", 1000)
    with pytest.raises(FedmooError, match="needs every client's memory on the server"):
        fit(criteria="worst-loss", correction="scaffold")


@pytest.mark.parametrize("limit", ["l2<=-1", "l1<=1e-9", "worst-loss<=0", "parity:sex<=-0.1"])
def test_an_impossible_one_is_not_met_and_nothing_diverges(hiring, limit):
    summary = run(hiring[0], constraints=limit, num_server_rounds=40, patience=1)
    (own,) = summary["constraints"].values()
    assert not own["met"] and summary["stop_reason"] == "rounds" and "best" not in summary
    assert summary["test"]["loss"] < 0.8 and np.isfinite(own["weight"])
    assert any("is not met" in each for each in summary["warnings"])


def test_it_resumes_on_another_engine(make_grid, on_grid, monkeypatch, hiring, tmp_path):
    config = hiring[0] | {"num-server-rounds": 6, "n-sc": 2, "eval-every": 2, "lambda": 0.2}
    config |= {"constraints": "parity:sex<=0.05,worst-loss<=0.2,l2<=50"}
    config |= {"criteria": "opportunity:region", "local-steps": 13}
    whole = run(config)
    config |= {"output-dir": str(tmp_path), "resume": True}
    run_until_round_two(lambda: on_grid(make_grid(2), config), monkeypatch)
    resumed = run(config)
    assert all(resumed[key] == whole[key] for key in ("weights_sha256", "constraints", "criteria"))

    def lines(summary):
        text = Path(summary["folder"], "rounds.jsonl").read_text()
        return [json.loads(line).get("constraints") for line in text.splitlines()]

    assert lines(resumed) == lines(whole) and lines(whole)[1] and not lines(whole)[0]


def test_sites_meet_a_limit_and_keep_the_groups_names(make_grid, on_grid, hiring, tmp_path):
    config = {key: hiring[0][key] for key in hiring[0].keys() - {"dataset", "partition"}}
    grid = make_grid(offices(tmp_path))
    summary = on_grid(grid, config | {"constraints": "parity:Sex<=0.1"}).summary
    assert summary["constraints"]["parity:Sex"]["met"]
    assert summary["constraints"]["parity:Sex"]["test"] < 0.2
    packed = (each.content["fedmoo"]["json"] for each in grid.received)
    sent = b"".join(wire.inflated(each, ReplyMessage.usual_text) for each in packed)
    # In base64, the AUC's numbers spell any short word by chance.
    sent = re.sub(rb'"ranks":"[^"]*"', b"", sent)
    assert b"region" in sent and b"xle" not in sent.lower() and b"xmale" not in sent.lower()
    # The last replies are the sites' parts of the table of the data.
    final = grid.received[-1 - len(grid.contexts)]
    assert wire.unpack(ReplyMessage, final.content).replies[0].group_statistics["test"]


def test_a_site_without_the_column_says_so(make_grid, on_grid, tmp_path):
    with pytest.raises(FedmooError, match='"age" of a fairness criterion is not in the training'):
        on_grid(make_grid(offices(tmp_path)), {"constraints": "parity:age<=0.1", "sites": "3"})


def test_a_site_counts_a_column_that_it_drops_only_if_it_says_so(make_grid, on_grid, tmp_path):
    config = {"constraints": "parity:sex<=1", "sites": "3", "num-server-rounds": 1}
    config |= {"n-ac": 3, "n-sc": 3}
    nodes = [each | {"drop-columns": "Sex"} for each in offices(tmp_path)]
    with pytest.raises(FedmooError, match=r'"sex" .* is among this site.s drop-columns'):
        on_grid(make_grid(nodes), config)
    summary = on_grid(make_grid([n | {"category-columns": "sex"} for n in nodes]), config).summary
    assert summary["constraints"]["parity:sex"]["test"] > 0.1
    assert not any("sex" in each for each in fedmoo_app.load_model(summary["folder"]).feature_names)


def test_a_site_counts_no_group_below_its_least_rows(make_grid, on_grid, tmp_path):
    nodes = offices(tmp_path)
    table = pd.read_csv(nodes[0]["data-path"])
    table.assign(sex=table.sex.where(table.index > 3, "other")).to_csv(
        nodes[0]["data-path"], index=False
    )
    config = {"constraints": "parity:sex<=1", "num-server-rounds": 1, "n-ac": 3, "n-sc": 3}

    def groups(own):
        on_grid(grid := make_grid([nodes[0] | own, *nodes[1:]]), config | {"sites": "3"})
        replies = [wire.unpack(ReplyMessage, each.content).replies[0] for each in grid.received[3:]]
        return {
            key for r in replies for s in r.group_statistics.values() for key in s["parity:sex"]
        }

    assert len(groups({})) == 2 and len(groups({"min-category-rows": 1})) == 3


@pytest.mark.parametrize(
    ("sex", "warning"),
    [
        (lambda t: t.sex, None),
        (lambda t: t.sex.where(t.index % 100 > 0, "other"), "Of the 3 groups .* largely chance"),
        (lambda t: t.sex.where(t.office != "east", t.sex.str[0]), "no group .* in common"),
    ],
)
def test_doubtful_groups_are_warned_of(tmp_path, sex, warning):
    config, _ = save_applicants(tmp_path, lambda table: table.assign(sex=sex(table)))
    found = " ".join(run(config, constraints="parity:sex<=1", num_server_rounds=1)["warnings"])
    assert re.search(warning, found) if warning else "group" not in found


def test_a_resume_refuses_other_groups(tmp_path):
    config = {"constraints": "parity:sex<=1", "num-server-rounds": 1, "resume": True}
    config |= {"output-dir": str(tmp_path / "run")}
    run(save_applicants(tmp_path / "a")[0] | config)
    other = save_applicants(tmp_path / "b", lambda table: table.assign(sex=table.region))[0]
    with pytest.raises(SettingError, match="its samples differ"):
        run(other | config)


def test_the_best_model_itself_is_within_a_limit(fit):
    common = {"model": "mlp", "weight_average": 0.9, "eval_every": 1, "num_server_rounds": 15}
    limit = fit(**common, constraints="l2<=1e9")["constraints"]["l2"]["test"]
    summary = fit(**common, constraints=f"l2<={limit}")
    best = fedmoo_app.load_model(Path(summary["folder"], "model.best.safetensors")).module
    assert sum(each.square().sum().item() for each in best.parameters()) <= limit


def test_groups_go_with_the_parts_of_a_split_dataset(make_grid, on_grid, hiring, tmp_path):
    config, test = hiring[0] | {"constraints": "parity:sex<=0.1", "num-server-rounds": 3}, hiring[1]
    settings, sites = split_into_sites(parse_settings(config), 3, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    summary = on_grid(make_grid(nodes), settings.as_config()).summary
    gap = demographic_parity_difference(
        test.label, predicted(summary) == "yes", sensitive_features=test.sex
    )
    assert summary["constraints"]["parity:sex"]["test"] == pytest.approx(gap)


def test_a_groups_spellings_are_one_group_and_a_gap_is_none(hiring, tmp_path):
    def respelt(table):
        sex = table.sex.where(table.index % 2 == 0, " " + table.sex.str.upper())
        codes = np.where(table.sex == "Mxle", np.where(table.index % 2, "1", "1.0"), "2")
        return table.assign(sex=sex, code=codes, gappy=table.sex.where(table.index % 5 > 0, "?"))

    config, test = save_applicants(tmp_path, respelt)
    limits = "parity:sex<=1,parity:code<=1,parity:gappy<=1"
    summary = run(config, constraints=limits, drop_columns="sex,code,gappy", num_server_rounds=2)
    said = predicted(summary) == "yes"
    for column, rows in (("sex", test.index), ("code", test.index), ("gappy", test.index % 5 > 0)):
        gap = demographic_parity_difference(
            said[rows], said[rows], sensitive_features=test.sex[rows]
        )
        assert summary["constraints"][f"parity:{column}"]["test"] == pytest.approx(gap)


def test_arrays_can_have_groups(fit, tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0] > 0, Sex=(x[:, 0] > 0.2).astype(int))
    summary = fit(dataset=tmp_path / "a.npz", constraints="parity:sex<=1")
    assert summary["constraints"]["parity:sex"]["test"] > 0.6


@pytest.mark.parametrize("sums", [{1: (2, 3.0)}, {1: (0, 0.0)}, {1: (5, float("nan"))}])
def test_impossible_sums_fail_their_client(train, hiring, sums):
    def spoil(request, reply):
        is_hit = reply.client == 0 and request.server_round == 2
        return replace(reply, group_statistics={"train": {"parity:sex": sums}}) if is_hit else reply

    config = {key.replace("-", "_"): value for key, value in hiring[0].items()}
    done = train(**config | {"num_server_rounds": 3}, constraints="parity:sex<=0.1", tamper=spoil)
    assert [list(record["failures"]) for record in done.records] == [[], ["east"], []]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"constraints": "parity:sex"}, "needs a criterion, <= and a number"),
        ({"constraints": "parity:sex>=0.1"}, "needs a criterion, <= and a number"),
        ({"constraints": "parity:sex<=0,05"}, "with a decimal point"),
        ({"constraints": "parity<=0.1"}, "needs the groups' column"),
        ({"constraints": "fairness<=0.1"}, "not one of l2, .*parity.*Example: constraints="),
        ({"constraints": "parity:sex<=0.1;l2<=3"}, "commas part constraints"),
        ({"constraints": "parity:sex<=5"}, "5% is 0.05"),
        ({"constraints": "parity:Label<=0.1"}, "is the label itself"),
        ({"constraints": "l2<=1,l2<=2"}, "lists l2 twice"),
        ({"criteria": "parity:sex<=0.1"}, "takes no limits; constraints does"),
        ({"constraints": "parity:gender<=0.1"}, '"gender" .* is not in the training data'),
        ({"constraints": "parity:skill<=0.1"}, "more than 50 groups"),
        ({"constraints": "parity:sex<=0.1", "threshold": "0.3"}, "threshold=.*likelier class"),
        ({"constraints": "parity:sex<=0.1", "label_column": "region"}, "has 3 classes"),
        ({"constraints": "worst-loss<=1", "eval_clients": 2}, "eval-clients=2: leaves out"),
        ({"constraints": "worst-loss<=1", "n_sc": 1}, "n-sc=1: leaves worst-loss no client"),
        ({"constraints": "l2<=1", "personalise": "ditto"}, "holds for the shared one alone"),
        ({"criteria": "parity:sex", "scalarization": "chebyshev"}, "value at each step"),
        ({"constraints": "parity:sex<=0.1", "dataset": "digits", "drop_columns": ""}, "a table"),
    ],
)
def test_a_bad_one_is_refused_before_training(hiring, changes, message):
    with pytest.raises(SettingError, match=message):
        run(hiring[0], **changes)
