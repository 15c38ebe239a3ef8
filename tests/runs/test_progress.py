"""What a run prints before and while it trains."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from fedmoo_app.base.log import LiveLog
from fedmoo_app.protocol.exchange import LATE
from fedmoo_app.records.plan import Counts, SafePlan
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.runs import job
from fedmoo_app.runs.execute import _curve_rounds
from fedmoo_app.runs.planning.text import plan_lines
from fedmoo_app.runs.progress import ProgressReporter
from fedmoo_app.server.keys import Limits


def line_of(number, **fields):
    given = {"cohort": ["a"], "failures": {}, "train_loss": 0.5, "validation": None, "test": None}
    given |= {"clients": {}, "bytes": {"train": 0, "total": 1000 * number}}
    return RoundLine(format=1, round=number, **given | fields)


def logged(lines, rounds, seconds=0.01, log=None, **limits):
    """Each round takes `seconds` on a clock of the test's own."""
    found, clock = [], itertools.count(0, seconds).__next__
    reporter = ProgressReporter(log or found.append, "accuracy", Limits(**limits), clock)
    for line in lines:
        reporter.add(line, rounds)
    return found


@pytest.mark.parametrize(("rounds", "count"), [(1, 1), (7, 7), (20, 20), (54, 21), (3000, 21)])
def test_a_log_gets_about_twenty_lines_with_the_first_round_and_the_last(rounds, count):
    lines = logged(map(line_of, range(1, rounds + 1)), rounds)
    assert len(lines) == count
    assert f" 1/{rounds} |" in lines[0] and lines[-1].startswith(f"round {rounds}/{rounds} |")


def test_a_slow_run_gets_a_line_each_minute():
    lines = logged(map(line_of, range(1, 10)), 1000, seconds=20)
    assert [line.split()[1] for line in lines] == ["1/1000", "4/1000", "7/1000"]
    assert lines[1].endswith("| 5:32:00 left")


def test_a_line_has_the_latest_score_and_the_bytes_against_the_budget():
    lines = [line_of(1), line_of(2, test={"accuracy": 0.75}), line_of(3)]
    assert logged(lines, 4, seconds=5, budget_mb=2) == [
        "round 1/4 | training loss 0.5000 | 1.0 kB of 2.0 MB",
        "round 2/4 | test accuracy 0.7500 | 2.0 kB of 2.0 MB | 0:10 left",
        "round 3/4 | test accuracy 0.7500 in round 2 | 3.0 kB of 2.0 MB | 0:05 left",
    ]


def test_a_budget_that_will_end_the_run_sets_the_lines_and_the_time_left():
    lines = logged(map(line_of, range(1, 201)), 100_000, seconds=1, budget_mb=0.2)
    assert len(lines) == 21 and lines[10].endswith("| 100 kB of 200 kB | 1:40 left")


class Bar(LiveLog):
    def __init__(self):
        self.lines, self.shown = [], []

    def __call__(self, line):
        self.lines.append(line)

    def show(self, progress):
        self.shown.append(progress)


def test_a_bar_follows_every_round_and_a_failure_is_told_at_once_but_not_again():
    faults = {"a\n": "it is offline", "b": LATE}
    lines = [line_of(n, failures=faults if n > 2 else {}, skipped=n > 6) for n in range(1, 9)]
    logged(lines, 8, log=(bar := Bar()))
    assert bar.lines == [
        r"Warning: client 'a\n' failed in round 3: it is offline.",
        "Warning: round 7 was skipped, because too few clients answered.",
    ]
    assert [each.share for each in bar.shown] == [n / 8 for n in range(1, 9)]
    assert bar.shown[-1].figures.endswith("6 failed | 6 late | 2 rounds skipped")


def test_many_clients_that_fail_alike_do_not_hide_another_cause():
    lines = [line_of(n, failures={str(n): "no memory" if n < 99 else "NaN"}) for n in range(1, 100)]
    logged(lines, 99, log=(bar := Bar()))
    assert len(bar.lines) == 6 and bar.lines[-1].endswith("'99' failed in round 99: NaN.")


def test_the_opening_names_only_what_is_in_effect(fit, tmp_path):
    rows = (f"{dose},{int(dose > 0)}" for dose in np.random.default_rng(0).normal(size=200))
    (tmp_path / "t.csv").write_text("\n".join(["dose,label", *rows]))
    log = fit(dataset=tmp_path / "t.csv", criteria="", num_server_rounds=1)["log"]
    assert "\nModel: dense network with one hidden layer, 258 parameters.\n" in log
    assert not any(word in log for word in ("cnn", "lambda", "price", "modelled time"))


def test_a_plan_is_told_in_words():
    chosen = {"n_ac": 4, "n_sc": 1, "cost_percent": 1, "megabytes": 0.004, "spend": 0.004}
    chosen |= {"predicted_loss": None, "predicted_accuracy": None, "modelled_seconds": 9}
    plan = SafePlan(format=2, chosen=chosen, reason="Why.", warnings=(), notes=(), dataset="")
    assert plan_lines(plan, {"local-steps": 8, "learning-rate": 0.1, "codec": "lattice"}) == [
        "Plan: Why.",
        "  cost     The run sends about 4.0 kB.",
        "  method   A client trains for 8 steps at a learning rate of 0.1. Updates are sent "
        "compressed.",
    ]


@pytest.mark.slow
def test_a_planned_simulation_gets_a_curve_that_changes_nothing_else(fit, monkeypatch):
    keys = {"num_server_rounds": 25, "n_ac": 4, "n_sc": 1, "model": "mlp"}
    keys |= {"codec": "lattice", "downlink_codec": "lattice", "pace_mb": 0.2}
    fixed = fit(**keys, eval_every=0)
    counts = Counts(n_ac=4, n_sc=1, settings={"eval-every": 0})
    monkeypatch.setattr(job, "choose_counts", lambda *_: counts)
    planned = fit(**keys)

    def scored(summary):
        with Path(summary["folder"], "rounds.jsonl").open() as file:
            return [line["round"] for line in map(json.loads, file) if line["test"]]

    assert (scored(fixed), scored(planned)) == ([25], [1, 3, 4, 7, 9, 13, 16, 21, 25])
    assert all(planned[key] == fixed[key] for key in ("weights_sha256", "cost", "test"))


def test_the_curve_leaves_out_rounds_that_lie_near_an_evaluation():
    assert sorted(_curve_rounds(85, 0)) == [1, 4, 8, 14, 22, 31, 42, 55, 69]
    assert sorted(_curve_rounds(85, 22)) == [1, 4, 8, 14, 31, 55]
