"""Run one contender in a process of its own, and watch it from outside. Linux only."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cases import PFL_SETUPS, Case, Config
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.locations import user_cache
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.isolation import offline_environment

Result = dict[str, Any]

_FEDMOO = [sys.executable, "-m", "fedmoo_app"]
_POLL_SECONDS, _MOST_SECONDS = 0.02, 600
# Each contender chooses its own threads, runs on this machine, and keeps its bytecode.
_NOT_INHERITED = ("PYTHONDONTWRITEBYTECODE", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAY_ADDRESS")
_MEGABYTE = 10**6
# How the lines begin that every release prints just before its first round and after its last.
_MARKS = {"Run folder:": "rounds_begin_at", "Finished after": "rounds_end_at"}


def measure(case: Case, config: Config, folder: Path) -> Result:
    """Every contender leaves `rounds.jsonl` and `model.safetensors` in `folder`/run."""
    (folder / "config.json").write_text(json.dumps(config))
    log, run = folder / "log.txt", folder / "run"
    core = {min(os.sched_getaffinity(0))}
    with (
        log.open("w") as output,
        subprocess.Popen(
            _command(case, config, folder),
            cwd=folder,
            env=_environment(case, folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=(lambda: os.sched_setaffinity(0, core)) if case.one_core else None,
        ) as process,
    ):
        try:
            result = _watch(case, process, run / "rounds.jsonl")
        finally:
            process.terminate()
    # `flwr run` exits 0 whatever became of the run, and stock FedAvg goes on without failed nodes.
    text = log.read_text(errors="replace")
    complete = (run / "model.safetensors").exists() and "Received error in reply" not in text
    if process.returncode or not complete:
        raise FedmooError(f"{case.name} failed. Its last output:\n{text[-3000:]}")
    records = [json.loads(line) for line in (run / "rounds.jsonl").read_text().splitlines()]
    if len(records) != case.rounds or any(record.get("failures") for record in records):
        raise FedmooError(f"{case.name} lost rounds or clients. Its last output:\n{text[-3000:]}")
    seconds = [record["seconds"] for record in records]
    return result | {"seconds": seconds, "cores": 1 if case.one_core else usable_cores()}


def measure_command(case: Case, config: Config, folder: Path) -> Result:
    """One run of fedmoo, from its start to its exit. It leaves its files in `folder`/run."""
    command, environment = _command(case, config, folder), _environment(case, folder)
    result, lines, start = Result(), [], time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        (timer := threading.Timer(_MOST_SECONDS, process.kill)).start()
        try:
            for line in process.stdout or ():
                lines.append(line)
                elapsed = time.perf_counter() - start
                result |= {key: elapsed for mark, key in _MARKS.items() if line.startswith(mark)}
            process.wait()
        finally:
            timer.cancel()
            process.terminate()
    result["total_seconds"] = time.perf_counter() - start
    has_report = (folder / "run" / "report.html").exists()
    if process.returncode or not has_report or result.keys() < {"total_seconds", *_MARKS.values()}:
        raise FedmooError(f"{case.name} failed. Its last output:\n{''.join(lines)[-3000:]}")
    summary = json.loads((folder / "run" / "summary.json").read_text())
    return result | {"bytes": summary["cost"]["total_bytes"], "rounds": summary["rounds"]}


def help_seconds(times: int) -> list[float]:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        subprocess.run([*_FEDMOO, "--help"], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    return seconds


def _command(case: Case, config: Config, folder: Path) -> list[str]:
    if case.runner in PFL_SETUPS:
        return [sys.executable, "-m", "benchmarks.start_pfl", str(folder), case.runner]
    if case.runner == "flower":
        return [sys.executable, "-m", "benchmarks.run_flower", str(folder)]
    pairs = [f"{key}={value}" for key, value in config.items()]
    engine = "flower" if case.runner == "ray" else "local"
    return [*_FEDMOO, "run", "--engine", engine, *pairs, f"output-dir={folder / 'run'}"]


def _environment(case: Case, folder: Path) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    path = os.pathsep.join(filter(None, [str(case.checkout), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "PFL_PYTORCH_DEVICE": "cpu"}
    if case.cold:
        # Matplotlib's list of fonts is no cache of fedmoo's.
        own["MPLCONFIGDIR"] = os.environ.get("MPLCONFIGDIR") or str(user_cache() / "matplotlib")
        own["XDG_CACHE_HOME"] = str(folder / "cache")
    return inherited | offline_environment(folder / "home") | own


def _watch(case: Case, process: "subprocess.Popen[bytes]", rounds_file: Path) -> Result:
    """fedmoo writes its last round only after the final evaluation, so watching ends one early."""
    start, root = time.perf_counter(), psutil.Process(process.pid)
    result: Result = {}
    private: list[tuple[int, float]] = []
    marks: list[tuple[float, float]] = []
    done = read = 0
    while process.poll() is None:
        time.sleep(_POLL_SECONDS)
        elapsed = time.perf_counter() - start
        if elapsed > _MOST_SECONDS:
            raise FedmooError(f"{case.name} took more than {_MOST_SECONDS} s.")
        memory = _memory(process.pid)
        if "VmHWM" in memory:
            result["peak_mb"] = memory["VmHWM"]
            result["peak_private_mb"] = max(memory["RssAnon"], result.get("peak_private_mb", 0))
        if not rounds_file.exists() or rounds_file.stat().st_size == read:
            continue
        with rounds_file.open("rb") as lines:
            lines.seek(read)
            done += lines.read().count(b"\n")
            read = lines.tell()
        result.setdefault("first_round_at", elapsed)
        if done < case.rounds - 1 and "RssAnon" in memory:
            private.append((done, memory["RssAnon"]))
        if len(marks) < 2 and done >= (case.warm_up, case.rounds - 1)[len(marks)]:
            tree = [root, *root.children(recursive=True)]
            marks.append((time.perf_counter(), _cpu_seconds(tree)))
            if len(marks) == 2 and case.group == "w1" and case.is_fedmoo:
                result |= _proportional_memory(tree)
    if len(marks) == 2:
        (began, cpu_before), (ended, cpu_after) = marks
        result["busy_cores"] = (cpu_after - cpu_before) / (ended - began)
    return result | {"private_mb": private, "total_seconds": time.perf_counter() - start}


def _memory(pid: int) -> dict[str, float]:
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 / _MEGABYTE for row in lines if row[-1] == "kB"}


def _cpu_seconds(tree: list[psutil.Process]) -> float:
    total = 0.0
    for process in tree:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _proportional_memory(tree: list[psutil.Process]) -> Result:
    """PSS counts a page once, however many processes share it."""
    total = images = 0
    for process in tree:
        with contextlib.suppress(psutil.Error):
            for region in process.memory_maps():
                total += region.pss
                images += region.pss if region.path.endswith("x_train.npy") else 0
    return {"pss_mb": total / _MEGABYTE, "images_pss_mb": images / _MEGABYTE}
