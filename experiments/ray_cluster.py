"""A job and a sweep on two Ray nodes with token authentication, one of which is killed.

    python -m experiments.ray_cluster

It needs Linux and the right to make a network namespace, which keeps Ray's ports to itself.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import fedmoo_app
from fedmoo_app.base.log import silent
from fedmoo_app.launch.isolation import offline_environment
from fedmoo_app.launch.superlink import supervised

HOST = "10.77.0.1"
ADDRESS = f"{HOST}:6379"
JOB = {"model": "mlp", "n-ac": 20, "n-sc": 20, "num-server-rounds": 800, "device": "cpu"}
SWEEP = """
format = 1
[settings]
n-ac = 20
n-sc = 10
num-server-rounds = 300
[grid]
seed = [0, 1, 2, 3, 4, 5]
"""
_FREE_CPUS = "import ray; ray.init(); print(ray.available_resources().get('CPU', 0))"


@contextlib.contextmanager
def node(folder: Path, *options: str) -> Iterator[subprocess.Popen[str]]:
    command = ["ray", "start", "--block", f"--node-ip-address={HOST}", *options]
    with supervised(command, os.environ, folder, subprocess.PIPE) as process:
        said = ""
        while "Ray runtime started" not in said:
            said += (line := process.stdout.readline())
            assert line, said
        yield process


def kill(supervisor: subprocess.Popen[str]) -> None:
    for process in psutil.Process(supervisor.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def fedmoo(folder: Path, *arguments: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "fedmoo_app", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def has_worker(supervisor: subprocess.Popen[str], title: str) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = psutil.Process(supervisor.pid).children(recursive=True)
        return any("".join(each.cmdline()).startswith(title) for each in processes)
    return False


def job_survives(folder: Path, second: subprocess.Popen[str]) -> None:
    pairs = [f"{key}={value}" for key, value in JOB.items()]
    with fedmoo(folder, "run", "--nodes", "3", *pairs, "output-dir=run") as run:
        assert any(line.startswith("round") for line in run.stdout), "the job did not start"
        free = subprocess.check_output([sys.executable, "-c", _FREE_CPUS], text=True)
        print(f"A job on 3 nodes leaves {float(free.split()[-1]):g} of the 4 CPUs free.")
        assert has_worker(second, "ray::ClientAppActor")
        kill(second)
        rest = run.stdout.read()
    assert run.returncode == 0 and "again on another" in rest, rest
    found = json.loads((folder / "run" / "summary.json").read_text())["weights_sha256"]
    assert found == fedmoo_app.run(JOB, engine="local", log=silent)["weights_sha256"]
    print("The job lost a node, and ended with the local engine's weights.")


def sweep_survives(folder: Path, second: subprocess.Popen[str]) -> None:
    (folder / "sweep.toml").write_text(SWEEP)
    with fedmoo(folder, "sweep", "sweep.toml", "--output", "points.jsonl") as sweep:
        while not has_worker(second, "ray::_attempt"):
            assert sweep.poll() is None, sweep.stdout.read()
            time.sleep(0.1)
        kill(second)
        output = sweep.stdout.read()
    points = (folder / "points.jsonl").read_text().splitlines()
    assert sweep.returncode == 0 and len(points) == 6, output
    print("The sweep lost a node, and trained all 6 points.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(offline_environment(folder / "home"))
        (folder / "home" / ".ray").mkdir()
        (folder / "home" / ".ray" / "auth_token").write_text(secrets.token_hex(32))
        own = {"FEDMOO_REAL_HOME": os.environ["HOME"], "FEDMOO_HOME": name, "RAY_TMPDIR": name}
        # Ray allows a second node only so. The namespace has no route out.
        own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        os.environ.update(own, RAY_AUTH_MODE="token", RAY_ADDRESS=ADDRESS)
        with node(folder, "--head", "--num-cpus=2", "--include-dashboard=false"):
            for check in (job_survives, sweep_survives):
                with node(folder, f"--address={ADDRESS}", "--num-cpus=2") as second:
                    check(folder, second)


if __name__ == "__main__":
    if sys.argv[1:] == ["inside"]:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "address", "add", f"{HOST}/32", "dev", "lo"], check=True)
        main()
    else:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "inside"])
