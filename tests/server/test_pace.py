"""Runs whose automatic steps are steered by the bytes left, and limits on money and time."""

import json
import random

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app import SettingError

pytestmark = pytest.mark.slow

LATTICE = {"codec": "lattice", "downlink_codec": "lattice", "downlink": "selected"}
JOB = LATTICE | {"num_partitions": 12, "n_ac": 12, "n_sc": 3, "eval_clients": 2, "model": "mlp"}
PARAMETERS = 17226


def megabytes(bits, rounds=20):
    return bits * PARAMETERS * 3 * rounds / 8e6


@pytest.mark.parametrize("bits", [1, 3, 12])
def test_it_completes_its_rounds_and_spends_its_bytes(fit, bits):
    summary = fit(**JOB, num_server_rounds=20, pace_mb=megabytes(bits), upload_share=0.3)
    cost = summary["cost"]
    assert (summary["parameters"], summary["rounds"]) == (PARAMETERS, 20)
    assert 0.95 < cost["total_bytes"] / 1e6 / megabytes(bits) <= 1
    assert cost["up_bytes"] / cost["train_bytes"] == pytest.approx(0.3, abs=0.06)
    assert summary["test"]["accuracy"] > 0.75


CHOICES = {
    "selector": ["cyclic", "cost-aware", "oort"],
    "codec": ["lattice", "lattice", "dither:2"],
    "downlink": ["selected", "broadcast"],
    "eval_every": [0, 3],
    "eval_clients": [0, 2, "all"],
    "model": ["mlp", "user_code:normed"],
    "aggregator": ["mean", "nesterov:0.5"],
    "partition": ["iid", "dirichlet:0.3"],
}


@pytest.mark.parametrize("seed", range(10))
def test_it_keeps_pace_among_other_settings(fit, seed):
    rng = random.Random(seed)
    job = JOB | {key: rng.choice(values) for key, values in CHOICES.items()}
    budget = rng.uniform(0.8, 1.3) * fit(**job)["cost"]["total_bytes"] / 1e6
    summary = fit(**job, pace_mb=budget)
    assert summary["stop_reason"] == "rounds"
    assert 0.85 < summary["cost"]["total_bytes"] / 1e6 / budget <= 1


def test_it_allows_for_a_start_that_must_travel(fit):
    first = fit(**JOB, num_server_rounds=1)
    budget = 12 * 4 * PARAMETERS / 1e6 + megabytes(3)
    job = JOB | {"init_from": first["folder"], "selector": "cyclic"}
    summary = fit(**job, num_server_rounds=20, pace_mb=budget)
    assert summary["rounds"] == 20 and 0.95 < summary["cost"]["total_bytes"] / 1e6 / budget <= 1


def test_a_tighter_budget_sets_the_pace_and_a_hopeless_one_ends_the_run(fit):
    tighter = fit(**JOB, num_server_rounds=20, pace_mb=50, budget_mb=megabytes(2))
    assert tighter["rounds"] == 20 and tighter["cost"]["total_bytes"] <= 1e6 * megabytes(2)
    hopeless = fit(**JOB, num_server_rounds=500, pace_mb=0.03)
    assert hopeless["stop_reason"] == "budget" and hopeless["cost"]["total_bytes"] <= 30000


@pytest.mark.parametrize("codecs", [{}, {"codec": "lattice:0.01", "downlink_codec": "dither:4"}])
def test_it_needs_an_automatic_step(fit, codecs):
    with pytest.raises(SettingError, match=r"^pace-mb=1.0: needs codec=lattice"):
        fit(pace_mb=1, **codecs)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("key", "field"), [("budget_spend", "spend"), ("budget_seconds", "modelled_seconds")]
)
def test_money_and_time_are_hard_limits(fit, key, field, seed):
    rng = random.Random(seed)
    job = JOB | {key: rng.choice(values) for key, values in CHOICES.items()}
    job |= {"client_costs": "lognormal:0.5", "num_server_rounds": 16, "seed": seed}
    job |= rng.choice([{}, {"downlink_codec": "float32"}, {"pace_mb": 3}])
    limit = rng.uniform(0.6, 0.8) * fit(**job)["cost"][field]
    summary = fit(**job, **{key: limit})
    assert 0.5 * limit < summary["cost"][field] <= limit


@pytest.mark.parametrize("key", ["budget_spend", "budget_seconds"])
def test_a_limit_below_one_round_is_refused_with_one_that_works(fit, key):
    with pytest.raises(SettingError, match=f"^{key.replace('_', '-')}=1e-06") as refusal:
        fit(**{key: 1e-6})
    assert fit(**{key: refusal.value.args[3]})["rounds"] == 1


def test_a_paced_run_spends_its_money_over_all_its_rounds(fit):
    job = JOB | {"client_costs": "lognormal:1", "num_server_rounds": 30, "pace_mb": 100}
    summary = fit(**job, budget_spend=1.0)
    assert summary["rounds"] == 30 and 0.85 < summary["cost"]["spend"] <= 1


def test_an_early_dear_client_does_not_starve_the_rounds_after_it(fit, tmp_path):
    def rounds(name, dear):
        prices = (f"{client},{13 if str(client) == dear else 1}" for client in range(12))
        (tmp_path / "costs.csv").write_text("\n".join(["client,price", *prices]))
        job = JOB | {"n_sc": 1, "selector": "cyclic", "num_server_rounds": 12, "pace_mb": 100}
        job |= {"client_costs": tmp_path / "costs.csv", "budget_spend": 0.2, "eval_every": 0}
        fit(**job, output_dir=tmp_path / name)
        return [*map(json.loads, (tmp_path / name / "rounds.jsonl").read_text().splitlines())]

    first = rounds("even", None)[0]["cohort"]
    lines = rounds("uneven", str(first[0]))
    sizes = np.diff([0, *(line["bytes"]["total"] for line in lines)])
    assert lines[0]["cohort"] == first and sizes[2:6].min() > sizes[0]


def test_a_tiny_model_keeps_its_precision_though_headers_outweigh_it():
    x = np.random.default_rng(0).normal(size=(400, 3))
    job = {"x": x, "y": x @ [1, -2, 3], "task": "regression", "model": "user_code:linear"}
    summary = fedmoo_app.run(**job, plan_scope="all", budget_mb=0.02, log=len)
    assert summary["stop_reason"] == "rounds" and summary["test"]["r2"] > 0.97
