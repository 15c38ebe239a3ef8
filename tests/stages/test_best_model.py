"""keep-best."""

from pathlib import Path

import pytest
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
from patients import hospitals

import fedmoo_app
from fedmoo_app import SettingError
from fedmoo_app.records.run_folder import BEST_MODEL

pytestmark = pytest.mark.slow

KEEPING = {"keep-best": True, "num-server-rounds": 12, "eval-every": 2, "learning-rate": 0.4}
KEEPING |= {"local-epochs": 3, "lambda": 0.0}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return noisy_patients(tmp_path_factory.mktemp("data")) | KEEPING


@pytest.fixture(scope="module")
def kept(job):
    return run(job)


@pytest.fixture(scope="module")
def warm(job, kept):
    """It starts from the best model, and can only overfit."""
    return job | {"init-from": kept["folder"], "learning-rate": 0.8, "local-epochs": 10}


def test_the_saved_model_is_that_of_the_round_that_validated_best(job, kept):
    best, plain = kept["saved_round"], job | {"keep-best": False}
    assert 0 < best < kept["rounds"] == 12
    then, last = run(plain | {"num-server-rounds": best}), run(plain)
    for key in ("weights_sha256", "test", "validation"):
        assert kept[key] == then[key]
    assert kept["validation"]["loss"] < last["validation"]["loss"]
    assert lines(kept)[best - 1]["validation"] == kept["validation"]


def test_the_best_file_has_the_lowest_loss_and_names_its_round(job, kept):
    losses = {line["round"]: line["validation"]["loss"] for line in lines(kept)[1:-1:2]}
    best = kept["best"]
    assert (best["round"], best["validation_loss"]) == min(losses.items(), key=lambda p: p[1])
    then = run(job | {"keep-best": False, "num-server-rounds": best["round"]})
    assert best["weights_sha256"] == then["weights_sha256"]
    assert Path(kept["folder"], BEST_MODEL).exists()


def test_every_validation_is_charged_as_a_download(job, kept):
    plain = run(job | {"keep-best": False})
    model = 4 * kept["parameters"]
    assert kept["cost"]["total_bytes"] - plain["cost"]["total_bytes"] == 6 * 3 * model
    assert kept["cost"]["train_bytes"] == plain["cost"]["train_bytes"]
    totals = [line["bytes"]["total"] for line in lines(kept)]
    assert totals == sorted(totals) and totals[-1] == kept["cost"]["total_bytes"]


def test_a_plan_of_the_counts_includes_the_validations(job):
    config = job | {"n-sc": "auto"}
    summary = run(config)
    assert summary["plan"]["chosen"]["megabytes"] == pytest.approx(used(summary, "budget-mb"))


def test_the_threshold_is_chosen_for_the_saved_model(job):
    config = job | {"threshold": "sensitivity:0.9"}
    summary = run(config)
    then = run(config | {"keep-best": False, "num-server-rounds": summary["saved_round"]})
    assert summary["saved_round"] < 12 and summary["test"] == then["test"]
    assert fedmoo_app.load_model(summary["folder"]).threshold == then["threshold"] != 0.5


def test_a_target_saves_the_model_that_met_it(job):
    summary = run(job | {"target-accuracy": 0.55, "weight-average": 0.5})
    assert (summary["stop_reason"], summary["rounds"]) == ("target", 2)
    assert summary["validation"]["accuracy"] >= 0.55 and "saved_round" not in summary


def test_patience_stops_the_run_and_the_best_model_is_saved(job):
    summary = run(job | {"patience": 2, "num-server-rounds": 40})
    assert summary["stop_reason"] == "plateau"
    assert summary["saved_round"] < summary["rounds"] < 40


@pytest.mark.parametrize("codecs", [{}, LATTICE, LATTICE | {"pace-mb": 0.6}])
def test_a_warm_start_that_only_gets_worse_is_saved_as_it_was(warm, kept, codecs):
    summary = run(warm | codecs | {"num-server-rounds": 4})
    assert summary["saved_round"] == 0
    assert summary["weights_sha256"] == kept["weights_sha256"]
    assert not any("step" in warning for warning in summary["warnings"])


def test_a_target_does_not_replace_a_warm_start_that_was_further_beyond_it(warm, kept):
    summary = run(warm | {"target-accuracy": 0.01})
    assert summary["stop_reason"] == "target" and summary["saved_round"] == 0
    assert summary["weights_sha256"] == kept["weights_sha256"]


@pytest.mark.parametrize(
    "more", [{}, LATTICE | {"pace-mb": 0.1, "weight-average": 0.5, "patience": 4}]
)
def test_a_resume_at_and_between_validations_is_exact(job, tmp_path, more):
    whole, resumed = run(job | more), resumed_after([2, 5], job | more, tmp_path)
    assert outcome(resumed) == outcome(whole) and lines(resumed) == lines(whole)


def test_a_finished_run_goes_on_from_its_last_model(job, kept, tmp_path):
    run(job | {"num-server-rounds": 7}, output_dir=tmp_path)
    assert outcome(run(job, output_dir=tmp_path, resume=True)) == outcome(kept)


@pytest.mark.parametrize("codecs", [{}, LATTICE])
@pytest.mark.parametrize("key", ["budget-mb", "budget-spend", "budget-seconds"])
def test_the_smallest_limit_pays_for_a_round_and_no_limit_is_exceeded(warm, kept, key, codecs):
    config = warm | codecs | {"client-costs": "lognormal:1", "eval-every": 1, "local-epochs": 1}
    least = smallest_limit(config, key)
    for limit in (least, 1.7 * least):
        summary = run(config | {key: limit})
        assert summary["rounds"] and used(summary, key) <= limit
        assert summary["validation"]["loss"] <= kept["validation"]["loss"] * 1.01


@pytest.mark.parametrize("more", [{}, {"budget-mb": 3.6}, {"patience": 1}])
def test_the_grid_and_a_loop_of_ones_own_give_the_same_model(make_grid, on_grid, job, more):
    here = run(job | more)
    assert here["saved_round"] < here["rounds"]
    assert outcome(on_grid(make_grid(2), job | more).summary) == outcome(here)
    assert weights_of_own_loop(job | more, make_grid(2)) == here["weights_sha256"]


def test_sites_save_the_model_that_they_validated_best(make_grid, on_grid, tmp_path):
    sites = hospitals(tmp_path, (40, 40, 40))
    config = KEEPING | {"model": "mlp", "n-ac": 3, "n-sc": 3, "device": "cpu", "local-epochs": 20}
    summary = on_grid(make_grid(sites), config).summary
    shorter = {"keep-best": False, "num-server-rounds": summary["saved_round"]}
    then = on_grid(make_grid(sites), config | shorter).summary
    assert summary["saved_round"] < 12 and summary["weights_sha256"] == then["weights_sha256"]


@pytest.mark.parametrize("mishap", ["late site", "lost scores"])
@pytest.mark.parametrize("more", [{}, LATTICE | {"budget-mb": 2, "eval-every": 0}])
def test_a_warm_start_is_validated_again_if_it_must_be(make_grid, on_grid, tmp_path, mishap, more):
    sites = hospitals(tmp_path, (40, 40, 40))
    config = KEEPING | {"model": "mlp", "n-ac": 3, "n-sc": 3, "device": "cpu"}
    by_heart = {"validation-fraction": 0, "keep-best": False, "local-epochs": 10}
    start = on_grid(make_grid(sites), config | by_heart)
    grid = make_grid(sites[:2])

    def interfere(node, order, serve):
        if mishap == "late site" and (order.request.server_round, len(grid.contexts)) == (2, 2):
            grid.join(sites[2])
        return "lost" if mishap == "lost scores" and len(grid.orders) <= 2 else serve()

    grid.interfere = interfere
    config |= {"init-from": start.summary["folder"], "sites": 2, "n-ac": 2, "n-sc": 2}
    config |= {"learning-rate": 3, "clip-gradient": 1, "num-server-rounds": 6}
    summary = on_grid(grid, config | more).summary
    assert summary["n_ac"] == (3 if mishap == "late site" else 2)
    assert summary["saved_round"] == 0
    assert summary["weights_sha256"] == start.summary["weights_sha256"]


@pytest.mark.parametrize(
    "clash",
    [
        {"validation-fraction": 0},
        {"eval-clients": 0},
        {"personalise": "ditto"},
        {"constraints": "l2<=10"},
        {"privacy": "client", "epsilon": 5},
    ],
)
def test_a_run_that_cannot_go_by_its_validation_scores_is_refused(job, clash):
    with pytest.raises(SettingError, match="keep-best"):
        run(job | clash)
