"""The real `flwr run`, SuperLink and Ray. Starts are slow, so each test proves several things."""

import contextlib
import ipaddress
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.isolation import offline_environment
from fedmoo_app.launch.superlink import private_superlink, scratch_folder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OWN_CRITERION = """
def smallness(model):
    return sum(parameter.square().sum() for parameter in model.parameters())
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("RAY_worker_niceness", raising=False)
    # Otherwise the server and every worker compile the app again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for name, value in offline_environment(tmp_path_factory.mktemp("private")).items():
        monkeypatch.setenv(name, value)


def local_hash(config):
    return fedmoo_app.run(config, log=lambda line: None)["weights_sha256"]


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


@contextlib.contextmanager
def training(config, directory, *options):
    """`fedmoo run`, once it has finished a round: its process, its descendants and its lines."""
    pairs = [f"{key}={value}" for key, value in config.items()]
    command = [sys.executable, "-m", "fedmoo_app", "run", *pairs, *options]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            lines = []
            while not (lines and lines[-1].startswith("round")):
                lines.append(process.stdout.readline())
                assert lines[-1], "".join(lines)
            descendants = psutil.Process(process.pid).children(recursive=True)
            yield process, descendants, lines
        finally:
            process.kill()
    assert [each for each in descendants if each.is_running()] == []


def addresses_of(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    yield ipaddress.ip_address(end.ip.removeprefix("::ffff:"))


def test_flwr_run_takes_run_config_and_marks_a_failure(small, tmp_path):
    config = {**small, "lambda": 0.5, "output-dir": str(tmp_path / "run")}
    overrides = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    # Flower's default of 2 CPUs a node fits no actor on a single core.
    sizing = ["--federation-config", "client-resources-num-cpus=1"] * (usable_cores() < 2)
    with scratch_folder() as scratch, private_superlink(scratch, tmp_path) as superlink:

        def flwr(*arguments):
            return subprocess.check_output(
                ["flwr", *arguments], cwd=ROOT, env=superlink.environment, text=True, timeout=900
            )

        output = flwr("run", ".", "--stream", "--run-config", overrides, *sizing)
        assert "2 nodes hosting" in output, output
        failure = flwr("run", ".", "--stream", "--run-config", 'dataset="absent.npz"', *sizing)
        with pytest.raises(FedmooError, match="daemon resolves relative paths"):
            superlink.handover.summary()
        statuses = [run["status"] for run in json.loads(flwr("ls", "--format", "json"))["runs"]]
    assert sorted(statuses) == ["finished:completed", "finished:failed"]
    assert "Traceback" not in failure
    summary = summary_in(tmp_path / "run")
    assert summary["config"]["lambda"] == 0.5
    assert summary["weights_sha256"] == local_hash({**config, "output-dir": ""})


@pytest.mark.skipif(usable_cores() < 2, reason="needs two Ray workers")
def test_fedmoo_run_survives_a_dead_worker_and_saves_when_terminated(small, tmp_path, monkeypatch):
    (tmp_path / "own_criterion.py").write_text(OWN_CRITERION)
    config = {**small, "criteria": "own_criterion:smallness:0.01", "eval-every": 0}
    endless = {**config, "num-server-rounds": 100_000, "output-dir": "run"}
    with training(endless, tmp_path, "--nodes", "3") as (process, descendants, lines):
        assert not any("INFO" in line or "Successfully" in line for line in lines)
        addresses = set(addresses_of(descendants))
        assert addresses and all(address.is_loopback for address in addresses)
        actor = next(each for each in descendants if _is_actor(each))
        assert actor.nice() == psutil.Process().nice()
        actor.kill()
        assert any("clients again on another" in line for line in process.stdout)
        rounds = tmp_path / "run" / "rounds.jsonl"
        enough = rounds.read_bytes().count(b"\n") + 3
        while rounds.read_bytes().count(b"\n") < enough:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "resume=true" in process.stdout.read()
        assert process.wait() == 128 + signal.SIGTERM
    summary = summary_in(tmp_path / "run")
    assert summary["stop_reason"] == "interrupted"
    monkeypatch.syspath_prepend(tmp_path)
    expected = local_hash({**config, "num-server-rounds": summary["rounds"]})
    assert summary["weights_sha256"] == expected


def _is_actor(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()).startswith("ray::ClientAppActor")
    return False
