"""Eight light SuperNodes behind the proxy on a bad network, against a simulation of them.

    python -m experiments.edge_sites MNIST.npz [PROGRAMS] [--short] [KEY=VALUE ...]

Everything runs as `fedmoo federation-setup` wrote it, but from a scratch folder and without
systemd. PROGRAMS is the `bin` of a light installation for the sites. It also needs nginx.
A second proxy in front of that loses responses and answers with errors. `--short` has the same
events in fewer rounds.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

import fedmoo_app
from experiments import faulty_proxy
from experiments.namespaces import SERVER_ADDRESS, Network
from fedmoo_app.base.log import silent
from fedmoo_app.cli.arguments import parse_pairs
from fedmoo_app.launch.deployment import CONFIG_FOLDER, STATE_FOLDER, Deployment
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.launch.staging import write_thin_app
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.launch.superlink import scratch_folder, supervised
from fedmoo_app.settings import parse_settings

RESULTS = Path(__file__).with_name("results") / "edge-sites.jsonl"
SITES = {f"site{number}": number + 2 for number in range(8)}
ROUNDS, SHORT_ROUNDS, LONGEST_ROUND_SECONDS = 30, 12, 60
BUDGET_MB, LOSS_PERCENT, DELAY_MS, FAULT_RATE = 3.0, 2, "40+10", 0.05
JOB = {
    **{"partition": "dirichlet:1", "samples-per-client": 1000},
    **{"codec": "lattice", "downlink-codec": "lattice", "schedule": "cosine", "device": "cpu"},
    **{"budget-mb": BUDGET_MB, "pace-mb": BUDGET_MB, "round-deadline": 40, "round-timeout": 90},
}
# After which round's line, what befalls whom.
EVENTS = {
    3: ("arrives", "site7"),
    6: ("is cut off", "site1"),
    9: ("is killed", "site2"),
    13: ("is reconnected", "site1"),
    17: ("is stopped", "site3"),
}
SHORT_EVENTS = dict(zip((1, 3, 2, 4, 5), EVENTS.values(), strict=True))


class Unit:
    """One side's service, which is started again whenever it has ended."""

    def __init__(self, network, host, folder, programs):
        (folder / "state").mkdir()
        self.folder, self._network, self._host, self._programs = folder, network, host, programs
        text = self.moved(next(folder.glob("*.service")).read_text()).replace("\\\n", "")
        pairs = " ".join(re.findall("^Environment=(.+)", text, re.MULTILINE)).split()
        self.environment = dict(pair.split("=", 1) for pair in pairs) | {"PYTHONUNBUFFERED": "1"}
        self.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        self._command = shlex.split(re.search("^ExecStart=(.+)", text, re.MULTILINE)[1])
        self._stack, self.process, self.starts = contextlib.ExitStack(), None, 0

    def moved(self, text):
        text = text.replace(CONFIG_FOLDER, f"{self.folder}/config")
        return text.replace(STATE_FOLDER, f"{self.folder}/state").replace(
            "/venv/bin", self._programs
        )

    def running(self, command, output, **variables):
        command = self._network.on(self._host, *command)
        return supervised(command, self.environment | variables, self.folder, output)

    def said(self, *command, **variables):
        with self.running(command, subprocess.PIPE, **variables) as process:
            text = process.stdout.read()
        assert not process.returncode, text
        return text

    def start(self):
        self.stop()
        log = self._stack.enter_context((self.folder / "log").open("a"))
        self.process = self._stack.enter_context(self.running(self._command, log))
        self._started, self.starts = time.monotonic(), self.starts + 1

    def keep_up(self):
        if (
            self.process
            and self.process.poll() is not None
            and time.monotonic() > self._started + 10
        ):
            self.start()

    def stop(self):
        self._stack.close()


def start_server(stack, server):
    server.start()
    stack.callback(server.stop)
    folder = server.folder
    temporary = "".join(
        f"{kind}_temp_path {folder}/state/{kind};" for kind in ("client_body", "proxy")
    )
    proxy = server.moved((folder / "fedmoo.conf").read_text())
    proxy = proxy.replace("listen 443", f"listen {faulty_proxy.BEHIND}")
    head = f"daemon off; user root; pid {folder}/state/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{head} http {{ access_log off; {temporary}\n{proxy} }}")
    command = ["/usr/sbin/nginx", "-e", f"{folder}/nginx.log", "-c", f"{folder}/nginx.conf"]
    stack.enter_context(server.running(command, subprocess.DEVNULL))
    command = [sys.executable, "-m", faulty_proxy.__name__, str(folder), str(FAULT_RATE)]
    root = str(Path(__file__).resolve().parents[1])
    stack.enter_context(server.running(command, subprocess.DEVNULL, PYTHONPATH=root))
    connections = folder / "config/flwr/config.toml"
    connections.write_text(server.moved(connections.read_text()))
    server.environment["FLWR_HOME"] = str(connections.parent)
    while "Uvicorn running" not in (log := (folder / "log").read_text()):
        assert server.process.poll() is None, log
        time.sleep(0.2)
    for key in sorted(folder.glob("config/sites/*.pub")):
        server.said("flwr", "supernode", "register", str(key), "--name", key.stem)
    print(server.said("fedmoo", "check-server", "--folder", "config"))


def befall(event, unit, network, host):
    if event == "arrives":
        unit.start()
    elif event == "is killed":
        unit.process.terminate()
    elif event == "is stopped":
        psutil.Process(unit.process.pid).children()[0].terminate()
    else:
        network.lose(host, 100 if event == "is cut off" else LOSS_PERCENT)


def on_sites(job, programs, events):
    count = len(SITES) - 1
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        network = Network(stack, scratch, range(2, 10), DELAY_MS)
        Deployment(SERVER_ADDRESS, 443, "/venv", is_pinned=True).write(scratch, list(SITES))
        keys = job | {"sites": count, "n-ac": count, "n-sc": count}
        keys["output-dir"] = str(scratch / "run")
        settings, configs = split_into_sites(parse_settings(keys), 8, scratch / "data")
        write_thin_app(settings, scratch / "app")
        server = Unit(network, 1, scratch / "server", str(Path(sys.executable).parent))
        start_server(stack, server)
        units = {}
        for (name, host), config in zip(SITES.items(), configs, strict=True):
            unit = units[name] = Unit(network, host, scratch / "sites" / name, programs)
            own = unit.folder / "config"
            (own / "site.toml").write_text(
                f'name = "{name}"\ndata-path = "{config.data_path}"\nlight = true'
            )
            (own / "pinned").mkdir()
            (own / "pinned/flwr-clientapp").symlink_to(Path(programs, "fedmoo-pinned-clientapp"))
            stack.callback(unit.stop)
            network.lose(host, LOSS_PERCENT)
        print(units["site0"].said("fedmoo", "check-site", "--folder", "config"))
        (server.folder / faulty_proxy.COUNTS).touch()
        for unit in list(units.values())[:count]:
            unit.start()
        log, began = stack.enter_context((scratch / "log").open("w")), time.monotonic()
        run = stack.enter_context(server.running(["flwr", "run", "../app", "--stream"], log))
        lines = stack.enter_context((scratch / "log").open())
        while (text := lines.read()) or run.poll() is None:
            print(text, end="", flush=True)
            record = scratch / "run" / "rounds.jsonl"
            for number in range(1, record.read_bytes().count(b"\n") + 1) if record.exists() else ():
                if event := events.pop(number, None):
                    print(f"-- {event[1]} {event[0]}")
                    befall(event[0], units[event[1]], network, SITES[event[1]])
                    print(server.said("fedmoo", "status", "../run"))
            for unit in units.values():
                unit.keep_up()
            time.sleep(0.5)
        errors = re.findall(r"^[\w.]*Error\b.*", (server.folder / "log").read_text(), re.MULTILINE)
        print("The SuperLink's errors:", *set(errors) or ["none"], sep="\n")
        print(server.said("fedmoo", "status", "../run"))
        return outcome(scratch / "run", job["dataset"]) | {
            "seconds": round(time.monotonic() - began),
            "faults": json.loads((server.folder / faulty_proxy.COUNTS).read_text()),
            "starts": {name: unit.starts for name, unit in units.items()},
        }


def simulated(job):
    with scratch_folder() as scratch:
        counts = dict.fromkeys(("num-partitions", "n-ac", "n-sc"), len(SITES))
        own = {"round-deadline": 0, "output-dir": str(scratch / "run")}
        fedmoo_app.run(job | counts | own, log=silent)
        return outcome(scratch / "run", job["dataset"])


def outcome(folder, dataset):
    summary = json.loads((folder / "summary.json").read_text())
    rounds = list(map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()))
    return {
        "accuracy": fedmoo_app.load_model(folder).evaluate(dataset)["accuracy"],
        "total_bytes": summary["cost"]["total_bytes"],
        "skipped_rounds": summary["skipped_rounds"],
        "trained": [len(set(line["cohort"]) - line["failures"].keys()) for line in rounds],
        "failures": Counter(why for line in rounds for why in line["failures"].values()),
        "round_seconds": [round(line["seconds"], 1) for line in rounds],
    }


def main(words):
    exit_on_sigterm()
    is_short, changes = "--short" in words, parse_pairs([each for each in words if "=" in each])
    dataset, *programs = (each for each in words if "=" not in each and each != "--short")
    rounds, events = (SHORT_ROUNDS, SHORT_EVENTS) if is_short else (ROUNDS, EVENTS)
    job = JOB | {"dataset": os.path.realpath(dataset), "num-server-rounds": rounds} | changes
    reference = simulated(job)
    run = on_sites(job, programs[0] if programs else str(Path(sys.executable).parent), dict(events))
    print(line := json.dumps({"changes": changes, "disturbed": run, "simulated": reference}))
    RESULTS.with_stem(RESULTS.stem + "-short" * is_short).write_text(f"{line}\n")
    assert (
        len(run["trained"]) == int(job["num-server-rounds"])
        and run["total_bytes"] <= BUDGET_MB * 1e6
    )
    assert run["trained"][-1] == len(SITES) and run["accuracy"] > reference["accuracy"] - 0.02
    assert max(run["round_seconds"]) <= LONGEST_ROUND_SECONDS


if __name__ == "__main__":
    main(sys.argv[1:])
