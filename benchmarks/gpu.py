"""`python -m benchmarks.gpu`: check CUDA against the CPU, and time clients in batches.

It needs neither Flower, Ray nor a download: the images are made up, in CIFAR-10's shape.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.cases import Config, all_cases
from fedmoo_app.backends import build
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.devices import choose_device, torch_threads
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.locations import cache_in
from fedmoo_app.base.log import silent
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport

FORMAT = 1
# Of a round's step. Rounding flips a few ReLUs, and bfloat16 has three digits.
_TOLERANCES = {"float32": 0.03, "bfloat16": 0.35}
_SECONDS_IN_ALL, _SECONDS_A_TIMING, _MOST_ROUNDS = 400, 15, 12

Result = dict[str, Any]


def _images(folder: Path, count: int) -> str:
    rng, path = np.random.default_rng(0), folder / "images.npz"
    y = np.arange(count + 100) % 10
    x = rng.integers(0, 192, (len(y), 32, 32, 3), np.uint8)
    x += rng.integers(0, 64, (10, 32, 32, 3), np.uint8)[y]
    np.savez(path, x_train=x[:count], y_train=y[:count], x_test=x[count:], y_test=y[count:])
    return str(path)


@contextlib.contextmanager
def _backend(kind: str) -> Iterator[None]:
    """`batched` also on a CPU, where it stands in for a GPU."""
    with (
        mock.patch.object(build, "BACKENDS", [Batched] if kind == "batched" else [Autograd]),
        mock.patch.object(Batched, "suited_to", Batched.tried),
        torch_threads(1),
    ):
        yield


def _rounds(config: Config, kind: str, seconds: float) -> tuple[list[np.ndarray], list[float]]:
    """The first step of the parameters and of the buffers; the times of `seconds` of rounds."""
    with _backend(kind):
        job = prepare(parse_settings(config | {"num-server-rounds": _MOST_ROUNDS}), silent)
        server, times, models = job.server, [], [job.server.weights]
        with local_transport(job.settings, job.federation) as transport:
            together = transport.host.backend.most_together
            while sum(times[1:]) <= seconds and (current := server.open_round(transport)):
                result = server.close_round(current, current.exchanged())
                if result.failures:
                    raise FedmooError(next(iter(result.failures.values())))
                times.append(result.seconds)
                models += [server.weights] * (len(models) < 2)
                if not seconds:
                    break
            if together > 1 and transport.host.backend.most_together == 1:
                raise FedmooError("the clients did not train together")
    return np.split(models[1] - models[0], [server.model.layout.parameters]), times


def _check(config: Config, kind: str, device: str, precision: str) -> Result:
    """Without dropout, whose draws differ between devices, and on a few small clients."""
    config = config | {"n-sc": min(4, config["n-sc"]), "local-steps": 2, "learning-rate": 0.005}
    config["model"] = config["model"].replace("ordinary_cnn", "ordinary_cnn_without_dropout")
    expected, _ = _rounds(config | {"device": "cpu"}, "one by one", 0)
    exact = mock.patch.object(torch.backends.cudnn, "allow_tf32", False)
    with exact if device == "cuda" else contextlib.nullcontext():
        found, _ = _rounds(config | {"device": device, "precision": precision}, kind, 0)
    errors = [
        float(np.linalg.norm(own - due) / np.linalg.norm(due))
        for own, due in zip(found, expected, strict=True)
        if len(due)
    ]
    return {"relative_error": max(errors), "passed": max(errors) < _TOLERANCES[precision]}


def _timing(config: Config, seconds: float, kind: str, device: str, precision: str) -> Result:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    _, times = _rounds(config | {"device": device, "precision": precision}, kind, seconds)
    peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else None
    return {"seconds_a_round": statistics.median(times[1:]), "seconds": times, "peak_mb": peak}


def _tasks(dataset: str, device: str, quick: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    cases = {case.name: case.config for case in all_cases(quick)}
    ways = [("one by one", "float32"), ("batched", "float32"), ("batched", "bfloat16")]
    for purpose in ("check", "time"):
        for workload in ("w1", "w4", "w3"):
            config = cases[f"{workload}/local"] | {"dataset": dataset}
            for kind, precision in ways:
                given = (
                    (config,)
                    if purpose == "check"
                    else (config, 1e-9 if quick else _SECONDS_A_TIMING)
                )
                function: Callable[..., Result] = _check if purpose == "check" else _timing
                name = f"{purpose} {workload}, {kind}, {precision}"
                yield name, functools.partial(function, *given, kind, device, precision)
    config = cases["w1/local"] | {"dataset": dataset, "codec": "lattice:0.000001"}
    yield "check w1, batched, lattice", lambda: _check(config, "batched", device, "float32")


def main(*argv: str) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=Path("results", "gpu.json"))
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script")
    add("--quick", action="store_true", help="tiny sizes, whose times mean nothing")
    add("--only", default="", metavar="TEXT", help="the lines that contain it")
    arguments = parser.parse_args(argv)
    device, deadline = choose_device(arguments.device), time.monotonic() + _SECONDS_IN_ALL
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder, cache_in(Path(folder)):
        dataset = _images(Path(folder), 400 if arguments.quick else 50_000)
        for title, run in _tasks(dataset, device.type, arguments.quick):
            if arguments.only not in title:
                continue
            try:
                in_time = time.monotonic() < deadline
                results[title] = run() if in_time else {"passed": False, "error": "out of time"}
            except Exception as error:
                traceback.print_exc()
                results[title] = {"passed": False, "error": repr(error)}
            shown = {key: each for key, each in results[title].items() if key != "seconds"}
            print(f"{title}: {shown}", flush=True)
            stored = {"format": FORMAT, "device": name, "torch": torch.__version__}
            write_atomically(arguments.results, json.dumps(stored | {"results": results}).encode())
    print(f"On {name}. The results are in {arguments.results}.")
    return int(not all(result.get("passed", True) for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except FedmooError as failure:
        sys.exit(f"Error: {failure}")
