"""Whole private runs: their budget, what they withhold, and what they refuse."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from applicants import applicants, offices, save_applicants
from harness import simulated
from job_kinds import run_until_round_two

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import Introduction, ReplyMessage

pytestmark = pytest.mark.slow

KINDS = [
    {"privacy": "client", "codec": "topk:0.5", "downlink-codec": "lattice"},
    {"privacy": "client", "secure-aggregation": True, "aggregator": "adam"},
    {"privacy": "sample", "clip": "adaptive", "correction": "scaffold", "momentum": 0.5},
    {"privacy": "sample", "secure-aggregation": True, "personalise": "head", "codec": "lattice"},
    {"privacy": "sample", "aggregator": "median", "attack": "label-flip:0.3", "budget-mb": 5},
]


def run(config, **changes):
    return fedmoo_app.run(config, log=lambda line: None, **changes)


def lines(summary):
    return list(map(json.loads, Path(summary["folder"], "rounds.jsonl").read_text().splitlines()))


@pytest.fixture
def small(small):
    """The noise would hide the classes of so few clients."""
    return small | {"label-map": "0:0/1:1/2:2"}


@pytest.fixture
def private(small, tmp_path):
    config = small | {"privacy": "client", "epsilon": 6, "num-server-rounds": 6}
    return config | {"output-dir": str(tmp_path / "run"), "resume": True}


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_fixed_seed_it_resumes_on_another_engine_and_is_not_private(
    make_grid, on_grid, monkeypatch, private, kind
):
    config = private | kind | {"privacy-seed": "7"}
    whole = run(config, output_dir="", resume=False)
    run_until_round_two(lambda: on_grid(make_grid(2), config), monkeypatch)
    resumed = run(config)
    assert all(resumed[key] == whole[key] for key in ("weights_sha256", "privacy", "test"))
    assert whole["rounds"] == 6 and not whole["skipped_rounds"] and not whole["privacy"]["private"]
    assert (
        any("not private" in each for each in whole["warnings"])
        and "everything" in whole["privacy"]["not_covered"][0]
    )


@pytest.mark.parametrize("unit", ["client", "sample"])
def test_the_seed_does_not_decide_the_noise(small, unit):
    config = small | {"privacy": unit, "epsilon": 4, "n-sc": 6}
    assert run(config)["weights_sha256"] != run(config)["weights_sha256"]


@pytest.mark.parametrize("changes", [{}, {"privacy": "sample", "n-sc": 6}])
def test_rounds_that_are_done_again_count(private, monkeypatch, tmp_path, changes):
    config, folder = private | changes, tmp_path / "run"
    run_until_round_two(lambda: run(config), monkeypatch)
    shutil.copy(folder / "checkpoint.previous.safetensors", folder / "checkpoint.safetensors")
    summary = run(config)
    assert (summary["rounds"], summary["stop_reason"]) == (5, "privacy")
    assert 5.9 < summary["privacy"]["epsilon"] <= 6


def test_only_a_larger_epsilon_continues_a_run(private):
    first = run(private)["privacy"]
    same = run(private, num_server_rounds=50)
    assert (same["rounds"], same["stop_reason"], same["privacy"]) == (6, "privacy", first)
    more = run(private, num_server_rounds=50, epsilon=9)
    assert (
        6 < more["rounds"] == more["privacy"]["steps"] < 50 and 8 < more["privacy"]["epsilon"] <= 9
    )
    assert more["privacy"]["noise_multiplier"] == first["noise_multiplier"]
    with pytest.raises(SettingError, match=r"epsilon=6.*may only grow"):
        run(private, num_server_rounds=50)
    Path(more["folder"], "privacy.log").unlink()
    with pytest.raises(FedmooError, match="the privacy that was spent is unknown"):
        run(private, num_server_rounds=50, epsilon=9)


def test_the_folder_has_no_secret_cohort_no_loss_and_no_class_count(private):
    summary = run(private)
    assert not any(
        each["cohort"] or each["train_loss"] or each["objective"] for each in lines(summary)
    )
    assert not any("up_bytes" in each for each in summary["clients"].values())
    folder = Path(summary["folder"])
    clients = json.loads((folder / "clients.json").read_text())["clients"]
    assert {len(each["label_counts"]) for each in clients} == {1}
    assert set((folder / "privacy.log").read_text().split()[1:]) == {"[]"}
    assert "best" not in summary


@pytest.fixture
def public(tmp_path):
    applicants(200, 5).to_csv(tmp_path / "public.csv", index=False)
    return tmp_path / "public.csv"


def test_with_a_public_schema_a_site_tells_only_its_size(make_grid, on_grid, public, tmp_path):
    pd.read_csv(public).drop(columns="office").to_csv(public, index=False)
    config = {"privacy": "sample", "epsilon": 8, "schema-from": str(public), "eval-clients": 0}
    config |= {"num-server-rounds": 2, "batch-size": 256}
    summary = on_grid(grid := make_grid(offices(tmp_path)), config | {"sites": "3"}).summary
    cards = [wire.unpack(Introduction, each.content).card for each in grid.received[:3]]
    told = [card.model_dump(exclude={"name", "label_counts"}) for card in cards]
    assert told[0] == told[1] == told[2] and {len(card.label_counts) for card in cards} == {1}
    assert cards[0].complexity is None and summary["rounds"] == 2
    replies = [wire.unpack(ReplyMessage, each.content).replies[0] for each in grid.received[3:]]
    assert len(replies) == 6 and not any(
        r.metrics or r.tallies or r.group_statistics for r in replies
    )
    assert not any(
        "schema" in each or "scores" in each for each in summary["privacy"]["not_covered"]
    )


def test_a_public_schema_scales_a_simulation(public, tmp_path):
    config, _ = save_applicants(
        tmp_path / "data", lambda table: table.assign(skill=table.skill + 9)
    )
    model = fedmoo_app.load_model(run(config, schema_from=public, num_server_rounds=1)["folder"])
    assert not any("office" in each for each in model.feature_names)
    row = pd.read_csv(public).head(1).assign(skill=0)
    assert abs(model.preprocess(row)[0, model.feature_names.index("skill")]) < 0.3


@pytest.mark.parametrize("unit", ["client", "sample"])
def test_a_plan_sets_the_cohort_the_rounds_and_the_clip(unit):
    def planned(**changes):
        common = {"model": "mlp", "num_partitions": 100, "privacy": unit, "plan_scope": "all"}
        return fedmoo_app.plan(**common | changes)["chosen"]

    tight, loose = (planned(epsilon=each, compute_limit=9)["settings"] for each in (1, 8))
    assert tight["num-server-rounds"] < loose["num-server-rounds"] and tight["clip"] < loose["clip"]
    assert planned(epsilon=8, clip=0.7, n_sc=20)["settings"].items() >= {
        ("clip", 0.7),
        ("n-sc", 20),
    }
    assert planned(epsilon=8, budget_mb=20)["megabytes"] <= 20


def test_a_planned_run_keeps_to_both_budgets(fit):
    summary = fit(
        model="mlp",
        num_partitions=50,
        n_ac=50,
        privacy="client",
        epsilon=8,
        plan_scope="all",
        budget_mb=12,
        privacy_seed="1",
    )
    assert summary["cost"]["total_bytes"] <= 12e6 and summary["privacy"]["epsilon"] <= 8
    assert summary["stop_reason"] == "rounds"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epsilon": 0}, "epsilon=0.*must be from 0.01"),
        ({"privacy": ""}, "epsilon=4.*needs privacy="),
        ({"privacy": "", "epsilon": 0, "clip": 1}, "norm-bound clips"),
        ({"clip": "big"}, 'must be "auto", "adaptive" or a number'),
        ({"selector": "oort"}, "selector=.*privacy=client.*single clients"),
        ({"aggregator": "median"}, "aggregator=.*needs single updates"),
        ({"aggregator": "own_methods:Median"}, "aggregator=.*needs single updates"),
        ({"correction": "scaffold"}, "correction=.*needs single updates"),
        ({"norm_bound": 1}, "norm-bound=.*needs single updates"),
        ({"constraints": "worst-loss<=1"}, "sums of the training samples, without noise"),
        ({"criteria": "reference"}, "hands out training samples"),
        ({"baselines": True}, "baselines=.*without noise"),
        ({"patience": 2, "exact_scores": True}, "validation scores"),
        ({"privacy": "sample", "patience": 2}, "unless exact-scores=true"),
        ({"privacy": "", "epsilon": 0, "exact_scores": True}, "exact-scores=.*needs privacy="),
        ({"label_map": "", "epsilon": 1}, "8 clients are too few for it: .* hides the classes"),
        ({"privacy": "sample", "personalise": "batchnorm", "patience": 2}, "validation scores"),
        ({"priorities": "1/2"}, "count equally"),
        ({"codec": "lattice", "budget_mb": 9}, "lengths"),
        ({"codec": "lattice", "pace_mb": 9}, "lengths"),
        ({"dataset": "digits", "model": "resnet18"}, "has running statistics"),
        ({"privacy": "sample", "objectives": "class-weighted"}, "the others' weights"),
        ({"privacy": "sample", "scalarization": "chebyshev"}, "each batch's loss"),
        ({"privacy": "sample", "aggregator": "qffl"}, "it needs losses"),
        ({"schema_from": "nowhere.csv"}, "schema-from="),
    ],
)
def test_what_would_break_the_guarantee_is_refused(small, changes, message):
    with pytest.raises(SettingError, match=message):
        run(small | {"privacy": "client", "epsilon": 4}, **changes)


def test_one_label_does_not_move_other_rows_into_training(tmp_path, settings_of):
    def trained_on(name, table):
        table.to_csv(tmp_path / name, index=False)
        settings = settings_of(dataset=tmp_path / name, privacy="sample", epsilon=1)
        return simulated(settings).data.dataset.cells

    table = applicants(400, 0)
    other = table.assign(
        label=table.label.where(table.index != 7, "no" if table.label[7] == "yes" else "yes")
    )
    assert (trained_on("a.csv", table) == trained_on("b.csv", other)).all()


def test_a_stop_by_the_scores_states_the_whole_budget(small):
    config = small | {"privacy": "sample", "epsilon": 8, "num-server-rounds": 30, "eval-every": 1}
    summary = run(config, target_accuracy=0.2, exact_scores=True)
    assert summary["rounds"] < 10 and summary["privacy"]["epsilon"] > 7.9


@pytest.mark.parametrize("changes", [{}, {"n_ac": 20, "n_sc": 10, "clip": "adaptive"}])
def test_too_few_clients_get_a_model_and_are_told_before_training(changes):
    log = []
    summary = fedmoo_app.run(privacy="client", epsilon=4, log=log.append, **changes)
    told = next(n for n, line in enumerate(log) if "too few clients for epsilon=4" in line)
    assert told < next(n for n, line in enumerate(log) if line.startswith("round"))
    assert any("too few clients" in each for each in summary["warnings"])
    assert summary["test"]["loss"] < 4 and summary["privacy"]["clip"] < 0.1


def test_by_default_the_whole_private_run_is_planned(small):
    config = {"dataset": small["dataset"], "privacy": "sample", "epsilon": 4, "learning-rate": 0.05}
    plan = fedmoo_app.plan(config)
    assert plan["scope"] == "all" and plan["chosen"]["settings"]["learning-rate"] == 0.05
    assert "clip" in plan["chosen"]["settings"]
    for own in ({"plan_scope": "counts"}, {"n_ac": 10}):
        assert "clip" not in fedmoo_app.plan(config, **own)["chosen"]["settings"]
