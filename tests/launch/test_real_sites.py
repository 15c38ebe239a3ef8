"""`fedmoo federation` with real SuperLink and SuperNode processes.

Every message starts a process, so each test proves several things.
"""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import DEFAULT_HOST

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.log import silent
from fedmoo_app.client.site.site import Site
from fedmoo_app.data.sites.agreement import Agreement, federate
from fedmoo_app.launch.keys import KeyFolder
from fedmoo_app.launch.superlink import free_port, supervised
from fedmoo_app.records.site_config import parse_site_config
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.runs.execute import execute
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

PATIENCE = 1200
CONFIG = {"model": "mlp", "device": "cpu", "batch-size": 8, "wait-timeout": PATIENCE}
CLASSES = {"east": ["cat", "dog"], "north": ["dog", "emu"], "west": ["cat", "emu"]}


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name, classes in CLASSES.items():
        y = np.array(classes * 30)
        centres = 3 * np.eye(3)[np.searchsorted(["cat", "dog", "emu"], y)]
        np.savez(tmp_path / f"{name}.npz", x_train=centres + rng.normal(size=(60, 3)), y_train=y)
    return tmp_path


class Launch:
    def __init__(self, process):
        self.process, self.lines, self.seen = process, [], set()

    def until(self, text):
        for line in self.process.stdout:
            self.lines.append(line)
            if text in line:
                self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
                return line
        pytest.fail(f"No {text!r} in:\n{''.join(self.lines)}")

    def supervisors(self):
        """The SuperNodes' supervisors, in the order of the sites."""
        children = psutil.Process(self.process.pid).children()
        nodes = [each for each in children if "--superlink" in each.cmdline()]
        return sorted(nodes, key=lambda each: option(each.cmdline(), "--node-config"))

    def end(self):
        self.lines += self.process.stdout
        status = self.process.wait()
        assert [each for each in self.seen if each.is_running()] == []
        return status


@contextlib.contextmanager
def federation(folder, config, sites):
    """The command itself keeps Flower on loopback, with its telemetry off."""
    command = [sys.executable, "-m", "fedmoo_app", "federation", "output-dir=run"]
    command += [f"{key}={value}" for key, value in config.items()]
    for site in sites:
        command += ["--site", site]
    with subprocess.Popen(
        command,
        cwd=folder,
        # Otherwise every message compiles the app again.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        watchdog, launch = threading.Timer(PATIENCE, process.kill), Launch(process)
        watchdog.start()
        try:
            yield launch
        finally:
            watchdog.cancel()
            process.kill()
            print("".join(launch.lines))


def option(command, name):
    return command[command.index(name) + 1]


def node_command(supervisor, key=None):
    """The command of the supervisor's SuperNode, for another process."""
    command = supervisor.cmdline()
    command = command[command.index("-c") - 2 :]
    command[command.index("--port") + 1] = str(free_port())
    if key:
        command[command.index("--auth-supernode-private-key") + 1] = str(key)
    return command


def records(folder):
    return [json.loads(line) for line in (folder / "run/rounds.jsonl").read_text().splitlines()]


def on_the_local_engine(config, node_configs):
    """The sites' shards as the clients of one dataset in this process."""
    settings = parse_settings(config)
    sites = [Site(data_settings(settings), parse_site_config(each)) for each in node_configs]
    sites_only = federate([site.card(DEFAULT_HOST) for site in sites])
    hosted_sets = [site.host_data(Agreement.of(sites_only)) for site in sites]
    clients, train, test = {}, 0, 0
    for hosted in hosted_sets:
        ((number, client),) = hosted.clients.items()
        own = client.shard
        shard = replace(
            own, train=own.train + train, validation=own.validation + train, test=own.test + test
        )
        clients[number] = replace(client, shard=shard)
        train, test = train + len(hosted.dataset.y_train), test + len(hosted.dataset.y_test)
    arrays = {
        name: np.concatenate([getattr(hosted.dataset, name) for hosted in hosted_sets])
        for name in ("x_train", "y_train", "x_test", "y_test")
    }
    pooled = replace(
        hosted_sets[0], dataset=replace(hosted_sets[0].dataset, **arrays), clients=clients
    )
    with torch_threads(1), local_transport(settings, replace(sites_only, data=pooled)) as transport:
        return execute(prepare(settings, silent, sites_only), transport, silent).plain()


def test_three_sites_match_the_local_engine_and_a_stranger_is_refused(folder):
    config = {**CONFIG, "n-ac": 3, "n-sc": 3, "num-server-rounds": 2, "codec": "topk:0.5"}
    # The local engine has no wire to compare with.
    config |= {"ledger": "payload"}
    terms = {"east": {"objective": "focal:2"}, "north": {"priority": 4}, "west": {"price": 7}}

    def expected(without=""):
        chosen = {**terms, without: {}}
        return on_the_local_engine(
            config, [{"data-path": str(folder / f"{name}.npz"), **chosen[name]} for name in CLASSES]
        )

    sites = [
        f"data-path={name}.npz {key}={value}"
        for name, term in terms.items()
        for key, value in term.items()
    ]
    with federation(folder, config, sites) as launch:
        launch.until("The SuperLink is at 127.0.0.1:")
        supervisor = launch.supervisors()[0]
        keys = Path(option(supervisor.cmdline(), "--root-certificates")).parent
        assert [stat.S_IMODE(key.stat().st_mode) for key in keys.rglob("*.key")] == [0o600] * 5
        listening = set()
        for process in launch.seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                listening |= {each.laddr.ip for each in process.net_connections("inet")}
        assert listening == {"127.0.0.1"}

        strange = KeyFolder(folder / "stranger")
        strange.complete([], ["stranger"])
        command = node_command(supervisor, strange.site_key("stranger"))
        with supervised(command, supervisor.environ(), folder, subprocess.PIPE) as stranger:
            refusal = stranger.stdout.read()
        assert stranger.returncode and "SuperNode ID" not in refusal
        assert "activat" in refusal.lower(), refusal

        launch.until("Run folder")
        assert launch.end() == 0
    assert not keys.parent.exists()
    summary, local = json.loads((folder / "run/summary.json").read_text()), expected()
    for name in ("north", "west"):
        # Without torch, a site sums the objective that it reports in float64.
        own = local["clients"][name]
        own["objective"] = pytest.approx(own["objective"], rel=1e-6)
    for key in ("weights_sha256", "test", "clients"):
        assert summary[key] == local[key]
    assert summary["cost"]["spend"] == local["cost"]["spend"]
    for site in ("east", "north"):
        assert expected(without=site)["weights_sha256"] != summary["weights_sha256"]
    assert summary["cost"]["spend"] == pytest.approx(7 * expected("west")["cost"]["spend"])


def test_a_killed_site_is_named_and_trains_again_and_ctrl_c_saves(folder):
    config = {**CONFIG, "n-ac": 2, "n-sc": 2, "num-server-rounds": 1000, "eval-every": 0}
    config |= {"codec": "lattice", "downlink-codec": "lattice"}
    with federation(folder, config, ["east.npz", "north.npz"]) as launch:
        launch.until("Run folder")
        supervisor = launch.supervisors()[1]
        command, environment = node_command(supervisor), supervisor.environ()
        environment["FLWR_HOME"] = str(folder / "north")
        own_config = Path(option(command, "--node-config"))
        command[command.index("--node-config") + 1] = str(folder / "north.toml")
        (folder / "north.toml").write_text(own_config.read_text())
        while "Receiving: train" not in own_config.with_name("log").read_text():
            time.sleep(0.05)
        # The supervisor ends its processes with SIGKILL, so the SuperLink is not told.
        supervisor.terminate()
        launch.until("Site 'north' is away: it is offline")

        with supervised(command, environment, folder, subprocess.DEVNULL):
            launch.until("Site 'north' is back")
            while not any(
                len(each["cohort"]) == 2 and not each["failures"] for each in records(folder)
            ):
                assert launch.process.poll() is None
                time.sleep(0.05)
            launch.process.send_signal(signal.SIGINT)
            assert launch.end() == 128 + signal.SIGINT
    assert "resume=true" in launch.lines[-1]
    first, *_, last = records(folder)
    assert first["failures"] == {"north": "it is offline"} and not first["skipped"]
    assert last["failures"] == {} and last["clients"]["north"]["train_loss"] > 0
    summary = json.loads((folder / "run/summary.json").read_text())
    assert summary["stop_reason"] == "interrupted" and summary["skipped_rounds"] == 0
