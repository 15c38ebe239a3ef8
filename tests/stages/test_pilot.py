"""pilot=true."""

from dataclasses import replace

import numpy as np
import pytest
from harness import run as watched
from judged_runs import (
    LATTICE,
    lines,
    noisy_patients,
    outcome,
    resumed_after,
    run,
    smallest_limit,
    used,
    weights_of_own_loop,
)
from three_sites import CONFIG, EAST, three_sites  # noqa: F401

from fedmoo_app import SettingError
from fedmoo_app.flower import session
from fedmoo_app.records.checkpoint import read_checkpoint
from fedmoo_app.records.conventions import migrated_checkpoint
from fedmoo_app.runs.folder import RunFolder
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

# Each trial takes one round.
RACE = {"pilot": True, "num-server-rounds": 12, "learning-rate": 0.003, "eval-every": 4}


@pytest.fixture(scope="module")
def job(small):
    return small | {"num-partitions": 3, "n-ac": 3, "n-sc": 3, "batch-size": 200} | RACE


@pytest.fixture(scope="module")
def raced(job):
    return run(job)


def losses(summary):
    return {each["learning_rate"]: each["validation_loss"] for each in summary["pilot"]["trials"]}


def test_a_rate_that_is_too_low_climbs_and_the_run_goes_on_with_the_winner(job, raced):
    pilot, plain = raced["pilot"], run(job | {"pilot": False})
    assert list(losses(raced)) == pytest.approx([0.003 * 3**power for power in range(6)])
    assert losses(raced)[pilot["learning_rate"]] <= 1.03 * min(losses(raced).values())
    assert raced["validation"]["loss"] < 0.7 * plain["validation"]["loss"]
    assert [line["round"] for line in lines(raced) if line["validation"]] == [8, 12]
    validations = raced["cost"]["total_bytes"] - plain["cost"]["total_bytes"]
    assert validations == 6 * 3 * 4 * raced["parameters"]
    assert raced["config"]["learning-rate"] == 0.003


@pytest.mark.parametrize("rate", [0.5, 40])
def test_after_a_warm_start_only_a_harmful_rate_is_lowered(job, tmp_path, rate):
    # The start has trained on the validation samples, so that any training seems a loss.
    config = job | noisy_patients(tmp_path) | {"n-sc": 3, "clip-gradient": 0}
    start = run(config, pilot=False, validation_fraction=0, learning_rate=0.3, local_epochs=10)
    config |= {"init-from": start["folder"], "learning-rate": rate}
    summary = run(config)
    tried, won = losses(summary), summary["pilot"]["learning_rate"]
    assert min(tried, key=tried.get) < rate and (won == rate) == (rate < 1)
    assert tried[won] <= 1.5 * min(tried.values())
    assert outcome(resumed_after([3], config, tmp_path / "run")) == outcome(summary)


@pytest.mark.parametrize(
    "more",
    [
        {"aggregator": "nesterov:0.5", "weight-average": 0.5, "codec": "topk:0.3"},
        {"optimizer": "adam", "learning-rate": 1e-4},
        {"model": "own_loops:normalised"},
        {"trainer": "own_loops:sgd"},
        {"correction": "scaffold"},
        {"secure-aggregation": True},
        {"schedule": "cosine", "warmup-rounds": 5},
    ],
    ids=lambda more: next(iter(more)),
)
def test_each_trial_is_a_fresh_run_at_its_own_rate(job, more):
    # With whole batches and every client, a round's number changes next to nothing.
    config = job | more | {"num-server-rounds": 40, "n-sc": 3}
    rate, loss = list(losses(run(config)).items())[2]
    alone = {"pilot": False, "num-server-rounds": 2, "learning-rate": rate}
    alone |= {"schedule": "constant", "warmup-rounds": 0}
    assert loss == pytest.approx(run(config | alone)["validation"]["loss"], rel=1e-3)


@pytest.mark.parametrize(
    "more", [{}, LATTICE, LATTICE | {"pace-mb": 0.3}, {"secure-aggregation": True}]
)
def test_a_rate_that_diverges_loses_and_leaves_no_trace(job, more):
    config = job | more | {"learning-rate": 30.0, "num-server-rounds": 24, "batch-size": 4}
    summary = run(config)
    assert summary["pilot"]["learning_rate"] < 1.2 and summary["test"]["accuracy"] > 0.7
    assert (losses(summary)[30.0] or np.inf) > 10


def test_the_test_samples_have_no_say(job, tmp_path):
    train = np.load(job["dataset"])
    x, y = train["x_train"], train["y_train"]
    pilots = []
    for shift in (0, 1):
        np.savez(tmp_path / "a.npz", **train, x_test=x[:30], y_test=(y[:30] + shift) % 3)
        pilots.append(run(job, dataset=tmp_path / "a.npz")["pilot"])
    assert pilots[0] == pilots[1]


def test_one_faulty_client_does_not_decide_the_race(job, raced):
    def spoil(request, reply):
        if reply.client or reply.update is None:
            return reply
        return replace(reply, update=np.full(reply.update.nbytes // 4, np.nan, np.float32))

    done = watched(parse_settings(job), tamper=spoil)
    assert all(line["failures"] for line in done.records)
    assert done.server.model.local.rate(12) >= raced["pilot"]["learning_rate"] / 3


def test_a_run_too_short_to_race_is_the_plain_run(job):
    short = job | {"num-server-rounds": 3}
    assert outcome(run(short)) == outcome(run(short | {"pilot": False}))


@pytest.mark.parametrize("more", [{}, LATTICE | {"pace-mb": 0.3, "keep-best": True}])
def test_a_resume_within_and_between_trials_is_exact(job, tmp_path, more):
    config = job | more | {"num-server-rounds": 30, "aggregator": "nesterov:0.5", "n-sc": 2}
    whole, resumed = run(config), resumed_after([1, 4, 5, 15], config, tmp_path)
    assert whole["pilot"]["rounds"] > 5
    assert outcome(resumed) == outcome(whole) and lines(resumed) == lines(whole)


def test_more_rounds_keep_the_winner(job, raced, tmp_path):
    run(job, output_dir=tmp_path)
    longer = run(job | {"num-server-rounds": 60}, output_dir=tmp_path, resume=True)
    assert longer["pilot"] == raced["pilot"] and longer["rounds"] == 60


def test_a_checkpoint_from_before_the_race_resumes_without_one(job, tmp_path):
    plain = job | {"pilot": False}
    run(plain | {"num-server-rounds": 2}, output_dir=tmp_path)
    saved = read_checkpoint(tmp_path)
    folder = RunFolder(str(tmp_path), True)
    migrated = migrated_checkpoint({"config": saved.config | {"pilot": True}})
    keys = {name: migrated[name] for name in ("config", "implied_keys")}
    folder.write_checkpoint(replace(saved, **keys))
    folder.close()
    assert outcome(run(job, output_dir=tmp_path, resume=True)) == outcome(run(plain))


@pytest.mark.parametrize("key", ["budget-mb", "budget-spend", "budget-seconds"])
def test_a_limit_that_ends_the_race_saves_the_leader(job, key):
    config = job | {"client-costs": "lognormal:1", "learning-rate": 0.03}
    least = smallest_limit(config, key)
    for limit in (least, 1.5 * least, 2 * least):
        summary = run(config | {key: limit})
        assert summary["stop_reason"] == "budget" and used(summary, key) <= limit
        assert summary["validation"]["loss"] == pytest.approx(min(losses(summary).values()))


def test_a_larger_budget_finishes_the_race(job, raced, tmp_path):
    least = smallest_limit(job, "budget-mb")
    run(job | {"budget-mb": 2 * least}, output_dir=tmp_path)
    resumed = run(job | {"budget-mb": 100}, output_dir=tmp_path, resume=True)
    assert outcome(resumed) == outcome(raced)


def test_the_baselines_train_at_the_winning_rate(job, raced):
    rate, config = raced["pilot"]["learning_rate"], job | {"baselines": True}
    ours, plain = run(config), run(config | {"pilot": False, "learning-rate": rate})
    for kind in ("alone", "pooled"):
        expected = plain["baselines"][kind]["loss"]
        assert ours["baselines"][kind]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("budget", [0, 2])
def test_the_grid_and_a_loop_of_ones_own_give_the_same_model(make_grid, on_grid, job, budget):
    config = job | {"budget-mb": budget * smallest_limit(job, "budget-mb")}
    here = run(config)
    assert outcome(on_grid(make_grid(2), config).summary) == outcome(here)
    assert weights_of_own_loop(config, make_grid(2)) == here["weights_sha256"]


def test_light_sites_race_as_full_ones_do(make_grid, on_grid, sites, monkeypatch):
    config = CONFIG | RACE | {"keep-best": True, "codec": "topk:0.3"}
    ours = on_grid(make_grid([site | {"light": True} for site in sites]), config)
    monkeypatch.setattr(session, "setting_that_needs_torch", lambda *_: "the test")
    full = on_grid(make_grid(sites), config)
    assert "without torch" in ours.log and "without torch" not in full.log
    assert outcome(ours.summary) == outcome(full.summary)
    assert full.summary["pilot"]["learning_rate"] > 0.02


def test_a_late_site_trains_but_does_not_judge_the_trials(make_grid, on_grid, sites):
    grid = make_grid(sites[:2])

    def interfere(node, order, serve):
        if (node, order.request.server_round, len(grid.contexts)) == (EAST, 2, 2):
            grid.join(sites[2])
        return serve()

    grid.interfere = interfere
    summary = on_grid(grid, CONFIG | RACE | {"sites": 2, "n-ac": 2, "n-sc": 2}).summary
    asked = [order.request.server_round for node, order in grid.orders if node > EAST + 1]
    assert asked == list(range(3, 14)) and summary["pilot"]["rounds"] > 3


@pytest.mark.parametrize(
    "clash",
    [
        {"validation-fraction": 0},
        {"eval-clients": 0},
        {"personalise": "ditto"},
        {"privacy": "client", "epsilon": 5},
    ],
)
def test_a_run_that_cannot_judge_trials_is_refused(job, clash):
    with pytest.raises(SettingError, match="pilot"):
        run(job | clash)
