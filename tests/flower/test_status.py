"""`fedmoo status` on runs that are going on, have ended or have died."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from three_sites import CONFIG, EAST, WEST, rounds
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import silent
from fedmoo_app.cli.main import app
from fedmoo_app.report.clients import client_sections
from fedmoo_app.report.status import read_status
from fedmoo_app.report.stored import read_run
from fedmoo_app.runs import status as writer


def shown(folder, *options):
    done = CliRunner().invoke(app, ["status", str(folder), *options])
    assert done.exit_code == 0, done.exception
    return done.output


def when(folder, holds):
    deadline = time.monotonic() + 60
    while not holds(status := read_status(folder)):
        assert time.monotonic() < deadline, status
        time.sleep(0.01)
    return status


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setattr(writer, "_SECONDS", 0.01)


@pytest.mark.slow
def test_a_simulation_while_it_runs_once_it_has_finished_and_had_it_been_killed(small, tmp_path):
    run, killed, seen = tmp_path / "run", tmp_path / "killed", []

    def log(line):
        if line.startswith("round 3/") and not seen:
            # The rounds' lines may be ahead of the thread that writes the time left.
            seen.append(when(run, lambda now: now.rounds >= 3 and now.seconds_left is not None))
            shutil.copytree(run, killed, ignore=shutil.ignore_patterns(".*"))

    config = small | {"num-server-rounds": 6, "budget-mb": 50, "output-dir": str(run)}
    summary = fedmoo_app.run(config, log=log)
    (running,) = seen
    assert (running.state, running.most_rounds, running.budget_bytes) == ("running", 6, 50e6)
    assert running.seconds_left > 0 and 0 < running.total_bytes < summary["cost"]["total_bytes"]
    assert running.score.round == 2

    finished = json.loads(shown(run, "--json"))
    assert (finished["state"], finished["rounds"], finished["sites"]) == ("finished", 6, [])
    assert finished["score"]["value"] == summary["test"]["accuracy"]
    assert finished["total_bytes"] == summary["cost"]["total_bytes"]
    assert "of 50.0 MB" in shown(run) and not (run / "status.json").exists()

    live = json.loads((killed / "status.json").read_text())
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        live["writer"]["pid"] = ended.pid
    elsewhere = live | {"writer": live["writer"] | {"host": "elsewhere"}}
    for stored, state in (
        (live, "died"),
        (elsewhere | {"written_at": time.time()}, "running"),
        (elsewhere | {"written_at": 0}, "died"),
        ("damaged", "unknown"),
    ):
        (killed / "status.json").write_text(json.dumps(stored))
        assert read_status(killed).state == state and state in shown(killed)
    # A resumed run that is killed leaves the summary of its earlier end.
    (run / "status.json").write_text(json.dumps(live | {"rounds": 7}))
    assert read_status(run).state == "died"
    fedmoo_app.run(config | {"output-dir": str(killed), "resume": True}, log=silent)
    assert read_status(killed).state == "finished"


def test_a_folder_without_a_run_is_named(tmp_path):
    with pytest.raises(FedmooError, match=r"has no rounds\.jsonl"):
        read_status(tmp_path)


@pytest.mark.slow
def test_a_slow_site_and_a_dead_one_can_be_found(make_grid, on_grid, sites, clock, tmp_path):
    name, run = "[bold]öst <b>", tmp_path / "run"
    grid, seen, due = make_grid([sites[0] | {"name": name}, *sites[1:]]), [], {}
    push, pull = grid.push_messages, grid.pull_messages

    def push_messages(messages):
        ids = push(messages)
        slow = [each for each in messages if each.metadata.dst_node_id == EAST]
        due.update({each.metadata.message_id: clock.now + 7 for each in slow})
        return ids

    def pull_messages(ids):
        is_third = grid.orders and grid.orders[-1][1].request.server_round == 3
        if is_third and not seen and clock.now > max(due.values()) - 2:
            states = ["working", "idle", "offline"]
            seen.append(when(run, lambda now: [each.state for each in now.sites] == states))
        return pull([each for each in ids if due.get(each, 0) <= clock.now])

    def interfere(node, order, serve):
        if (node, order.request.server_round) != (WEST, 2):
            return serve()
        del grid.contexts[WEST]
        return None

    grid.push_messages, grid.pull_messages, grid.interfere = push_messages, pull_messages, interfere
    summary = on_grid(grid, CONFIG | {"output-dir": str(run)}).summary
    east, north, west = seen[0].sites
    assert east.seconds_per_round == pytest.approx(7, abs=0.3) and north.seconds_per_round < 1
    assert east.seconds_since_contact is not None
    assert [set(line["site_seconds"]) for line in rounds(summary)][:2] == [
        {name, "north", "west"},
        {name, "north"},
    ]
    west = read_status(run).sites[2]
    assert (west.state, west.failures, west.last_failure) == ("offline", 1, "it is offline")
    assert name in shown(run)
    (run / "clients.json").write_text(
        (run / "clients.json").read_text().replace("north", r"\u001b")
    )
    assert r"\x1b" in shown(run) and "\x1b" not in shown(run)
    (times,) = (each for each in client_sections(read_run(run)) if each.title == "Time by site")
    assert times.parts[0].rows[0] == [name, 4, *[pytest.approx(7, abs=0.3)] * 2, 4]


@pytest.mark.slow
def test_nothing_stored_tells_of_a_secret_cohort(make_grid, on_grid, sites, tmp_path):
    config = CONFIG | {"privacy": "client", "epsilon": 8.0, "n-sc": 2}
    config["schema-from"] = str(public := tmp_path / "public.npz")
    np.savez(public, x_train=np.eye(3).repeat(9, 0), y_train=np.repeat(["cat", "dog", "emu"], 9))
    summary = on_grid(make_grid(sites), config | {"output-dir": str(tmp_path / "run")}).summary
    assert not any("site_seconds" in line or line["cohort"] for line in rounds(summary))
    stored = json.loads((tmp_path / "run/status.json").read_text())
    only_online = {"state": "online", "reason": None, "last_contact": None}
    assert list(stored["sites"].values()) == [only_online] * 3 and stored["seconds_left"] is None
