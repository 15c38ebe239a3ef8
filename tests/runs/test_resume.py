import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import run_locally, simulated

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.codecs import CODECS
from fedmoo_app.records import checkpoint
from fedmoo_app.records.checkpoint import LATEST, PREVIOUS, read_checkpoint
from fedmoo_app.runs import job, resume
from fedmoo_app.runs.folder import RunFolder
from fedmoo_app.runs.local import LocalTransport
from fedmoo_app.settings import parse_settings
from fedmoo_app.strategies.aggregators import AGGREGATORS
from fedmoo_app.strategies.aggregators.robust import Robust
from fedmoo_app.strategies.selectors import SELECTORS

pytestmark = pytest.mark.slow

SMALL = {
    "num-partitions": 8,
    "samples-per-client": 40,
    "n-ac": 6,
    "n-sc": 2,
    "num-server-rounds": 8,
    "eval-every": 3,
    "client-costs": "lognormal:1",
    "device": "cpu",
}
STATEFUL = {"selector": "divfl", "aggregator": "momentum:0.5", "codec": "topk:0.2"}
METHODS = [
    *({"selector": name} for name in SELECTORS),
    *(
        {"aggregator": name} | ({"n-sc": 5} if issubclass(method.factory, Robust) else {})
        for name, method in AGGREGATORS.items()
        if name != "mean"
    ),
    *({"codec": name} for name in CODECS if name != "float32"),
    {
        "downlink-codec": "dither:4",
        "target-accuracy": 0.3,
        "eval-every": 1,
        "num-server-rounds": 30,
    },
    {"patience": 3, "eval-every": 1, "learning-rate": 0.5, "num-server-rounds": 60},
    {"budget-mb": 2, **STATEFUL},
]


def settings_of(folder, config):
    return parse_settings(SMALL | {"output-dir": str(folder)} | config)


def run(folder, config=None, log=lambda line: None, **changes):
    renamed = {key.replace("_", "-"): value for key, value in changes.items()}
    return run_locally(settings_of(folder, (config or {}) | renamed), log)


def outcome(folder):
    """Everything that a run leaves, but for clock times."""
    summary = json.loads((folder / "summary.json").read_text())
    for key in ("config", "folder", "seconds_per_round"):
        del summary[key]
    del summary["cost"]["message_bytes"]
    lines = (folder / "rounds.jsonl").read_text().splitlines()
    return summary, [json.loads(line) | {"seconds": 0} for line in lines]


def interrupted(monkeypatch, folder, config, server_round):
    """Ctrl-C after the round's first reply has been taken in."""
    exchange = LocalTransport.exchange

    def breaking(self, request):
        for reply in exchange(self, request):
            yield reply
            if request.server_round >= server_round:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalTransport, "exchange", breaking)
        run(folder, config, resume=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(folder)
    return outcome(folder)


@pytest.mark.parametrize(
    "config", METHODS, ids=lambda config: "=".join(map(str, min(config.items())))
)
def test_an_interrupted_run_resumes_to_the_same_end(tmp_path, monkeypatch, config):
    rounds = run(tmp_path / "whole", config)["rounds"]
    for server_round in (1, 4, rounds, rounds + 1):
        interrupted(monkeypatch, tmp_path / "broken", config, server_round)
        summary = json.loads((tmp_path / "broken" / "summary.json").read_text())
        assert summary["stop_reason"] == "interrupted"
        assert summary["rounds"] == read_checkpoint(tmp_path / "broken").server["rounds"]
        assert summary["rounds"] >= min(server_round, rounds) - 1
    run(tmp_path / "broken", config, resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


CHILD = """
import json, sys
import fedmoo_app
from fedmoo_app.runs import progress, resume
progress._LINES = 10**6  # so that every round has its line
resume.pause_after = lambda seconds: float(sys.argv[2])
fedmoo_app.run(json.loads(sys.argv[1]))
"""


def test_a_killed_process_resumes_to_the_same_end(tmp_path):
    config = STATEFUL | {"num-server-rounds": 150, "eval-every": 7}
    folder = tmp_path / "broken"
    text = json.dumps(settings_of(folder, config | {"resume": True}).as_config())
    # With no pause the process is mostly writing a checkpoint; with one, it is rounds ahead of it.
    for pause, lines, stop in (
        (0, 9, signal.SIGKILL),
        (0.05, 15, signal.SIGKILL),
        (9, 5, signal.SIGINT),
    ):
        command = [sys.executable, "-c", CHILD, text, str(pause)]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as child:
            rounds = (line for line in child.stdout if line.startswith(b"round"))
            for _ in range(lines):
                next(rounds)
            child.send_signal(stop)
            child.stdout.read()
        assert read_checkpoint(folder).server["rounds"] >= 8
    run(folder, config, resume=True)
    run(tmp_path / "whole", config)
    assert outcome(folder) == outcome(tmp_path / "whole")


@pytest.mark.parametrize("limit", [{"num-server-rounds": 3}, {"budget-mb": 1.5}, {}])
def test_a_finished_run_goes_on_with_more_rounds_or_budget(tmp_path, unbroken, limit):
    run(tmp_path, limit)
    run(tmp_path, resume=True, round_timeout=5, device="auto" if not limit else "cpu")
    assert outcome(tmp_path) == unbroken


def test_records_past_the_checkpoint_are_cut(tmp_path, unbroken):
    run(tmp_path, num_server_rounds=4)
    with (tmp_path / "rounds.jsonl").open("a") as lines:
        lines.write('{"round": 5}\n{"round": 6, "coh')
    run(tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken


def test_planned_counts_are_reused(tmp_path, monkeypatch):
    auto = {"n-ac": "auto", "n-sc": "auto", "plan-scope": "counts"}
    first = run(tmp_path, auto, num_server_rounds=2)
    monkeypatch.delattr(job, "choose_counts")
    summary = run(tmp_path, auto, resume=True)
    assert summary["rounds"] == 8 and summary["plan"]["inputs"]["rounds"] == 2
    assert all(summary[key] == first[key] for key in ("n_ac", "n_sc", "plan"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed=1: differs.*Example: seed=0"),
        ({"codec": "fedpaq", "n_sc": 3}, "n-sc=3: differs.*also had codec=float32"),
        ({"num_server_rounds": 1}, "num-server-rounds=1: is fewer than the 2"),
        ({"budget_mb": 50}, "budget-mb=50.0: is tighter"),
        ({"client_costs": "lognormal:2"}, "client-costs=.*costs differ"),
    ],
)
def test_a_changed_setting_is_refused_and_nothing_is_touched(tmp_path, changes, message):
    run(tmp_path, num_server_rounds=2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SettingError, match=message):
        run(tmp_path, resume=True, **changes)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_dataset_may_move_but_not_change(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(200, 4)), np.arange(200) % 2
    for name, features in (
        ("first", x),
        ("moved", x),
        ("edited", x + (np.arange(200) == 7)[:, None]),
    ):
        np.savez(tmp_path / name, x_train=features, y_train=y, x_test=x, y_test=y)
    run(tmp_path / "run", dataset=str(tmp_path / "first.npz"), num_server_rounds=2)
    with pytest.raises(SettingError, match=r"dataset=.*samples differ"):
        run(tmp_path / "run", dataset=str(tmp_path / "edited.npz"), resume=True)
    assert run(tmp_path / "run", dataset=str(tmp_path / "moved.npz"), resume=True)["rounds"] == 8


def test_another_set_of_sites_is_refused_by_name(tmp_path):
    run(tmp_path, num_server_rounds=2)
    settings = settings_of(tmp_path, {"resume": True})
    sites = simulated(settings)
    sites.roster.names[3] = "north"
    with pytest.raises(FedmooError, match=r"Missing: 3\. New: north"):
        job.prepare(settings, lambda line: None, sites)


def test_resume_needs_a_folder_that_is_a_run_or_empty(tmp_path):
    with pytest.raises(SettingError, match="must name the folder"):
        run("", resume=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SettingError, match="no checkpoint"):
        run(tmp_path, resume=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_two_runs_cannot_write_to_one_folder(tmp_path, unbroken):
    refused = []

    def intrude(line):
        if line.startswith("round 2"):
            with pytest.raises(SettingError, match="another run is writing"):
                run(tmp_path, resume=True)
            with pytest.raises(SettingError, match="another run is writing"):
                RunFolder(str(tmp_path), resume=True)
            refused.append(line)

    run(tmp_path, log=intrude)
    assert refused and outcome(tmp_path) == unbroken


@pytest.mark.parametrize(
    "damage",
    [lambda good: good[: len(good) // 2], lambda good: b"", lambda good: good[:-9] + b"bit rot!!"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_works(
    tmp_path, monkeypatch, unbroken, damage
):
    monkeypatch.setattr(resume, "pause_after", lambda seconds: 0)
    run(tmp_path, num_server_rounds=5)
    (tmp_path / LATEST).write_bytes(damage((tmp_path / LATEST).read_bytes()))
    with pytest.raises(FedmooError, match=f"{LATEST} is damaged.*Delete it.*{PREVIOUS}"):
        run(tmp_path, resume=True)
    (tmp_path / LATEST).unlink()
    log = []
    run(tmp_path, resume=True, log=log.append)
    assert "Resuming after round 4." in log and outcome(tmp_path) == unbroken


def test_a_checkpoint_of_another_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        run(tmp_path, num_server_rounds=1)
    with pytest.raises(FedmooError, match=r"has format 99.*upgrade"):
        run(tmp_path, resume=True)


def test_lost_records_are_reported(tmp_path):
    run(tmp_path, num_server_rounds=4)
    (tmp_path / "rounds.jsonl").write_text("")
    with pytest.raises(FedmooError, match=r"line 1 of .*rounds\.jsonl is missing"):
        run(tmp_path, resume=True)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
@pytest.mark.parametrize("first_victim", ["rounds.jsonl", ".partial"])
def test_a_disk_that_refuses_writes_leaves_the_last_checkpoint_usable(
    tmp_path, monkeypatch, unbroken, code, first_victim
):
    monkeypatch.setattr(resume, "pause_after", lambda seconds: 0)
    real_open, log, refused = Path.open, [], []

    def refusing(path, mode="r", **options):
        due = path.name.endswith(first_victim) and any(line.startswith("round 4") for line in log)
        if mode[0] in "wa" and (due or refused):
            refused.append(path)
            with real_open(path, mode[0] + "b") as file:
                file.write(b'{"half')
            raise OSError(code, os.strerror(code))
        return real_open(path, mode, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refusing)
        with pytest.raises(FedmooError, match=f"Cannot write {tmp_path}.*{os.strerror(code)}"):
            run(tmp_path, log=log.append)
    assert not list(tmp_path.glob("*.partial"))
    assert read_checkpoint(tmp_path).server["rounds"] >= 4
    run(tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_refused_before_any_training(tmp_path, unbroken):
    run(tmp_path, num_server_rounds=3)
    tmp_path.chmod(0o500)
    try:
        with pytest.raises(FedmooError, match="Permission denied"):
            run(tmp_path, resume=True)
    finally:
        tmp_path.chmod(0o700)
    run(tmp_path, resume=True)
    assert outcome(tmp_path) == unbroken
