"""`python -m benchmarks.gpu`: check CUDA against the CPU, and time both.

It needs neither Flower, Ray nor a download. The images are made up, in CIFAR-10's shape, and so
are the texts and the language model, a Llama with random weights.
"""

import argparse
import contextlib
import functools
import gc
import json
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
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.backends.devices import choose_device, torch_threads
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.locations import cache_in
from fedmoo_app.base.log import silent
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.data.model_names import quiet_transformers
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.settings import parse_settings

FORMAT = 2
# Of a round's step. Rounding flips a few ReLUs, and bfloat16 has three digits.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.35}
_SECONDS_IN_ALL, _SECONDS_A_TIMING, _WARM_UP, _MOST_ROUNDS = 450, 6, 2, 32
# Each is a kind of backend and a precision.
_ALONE, _BATCHED = ("one by one", "float32"), ("batched", "float32")
_MIXED, _ALONE_MIXED = ("batched", "bfloat16"), ("one by one", "bfloat16")
_CPU = ("all cores", "float32")
_PRIVATE = {"privacy": "sample", "epsilon": 8.0, "clip": 1.0, "privacy-seed": "benchmark"}

Result = dict[str, Any]
# It writes a workload's files into a folder, and returns the settings that name them.
Files = Callable[[Path, bool], Config]


@functools.cache
def _images(folder: Path, quick: bool) -> Config:
    rng, path, count = np.random.default_rng(0), folder / "images.npz", 400 if quick else 50_000
    y = np.arange(count + 100) % 10
    x = rng.integers(0, 192, (len(y), 32, 32, 3), np.uint8)
    x += rng.integers(0, 64, (10, 32, 32, 3), np.uint8)[y]
    np.savez(path, x_train=x[:count], y_train=y[:count], x_test=x[count:], y_test=y[count:])
    return {"dataset": str(path)}


@functools.cache
def _language_model(folder: Path, quick: bool) -> Config:
    """A model of 34 million weights, and prompts and answers of 16 to 64 tokens each."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary, width, layers = (100, 32, 1) if quick else (8192, 512, 8)
    words = ["<end>", "<unknown>", *(f"w{number}" for number in range(vocabulary - 2))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with quiet_transformers():
        transformers.LlamaForCausalLM(config).save_pretrained(model := folder / "llama")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token=words[0], unk_token=words[1]
        ).save_pretrained(model)
    rng, path = np.random.default_rng(0), folder / "texts.npz"
    texts = [" ".join(rng.choice(words[2:], length)) for length in rng.integers(16, 65, 800)]
    np.savez(path, x=texts[:400], y=texts[400:])
    return {"dataset": str(path), "task": "language-model", "model": f"hf:{model}"}


@contextlib.contextmanager
def _backend(kind: str) -> Iterator[None]:
    """`batched` also on a CPU, where it stands in for a GPU."""
    backends = {"one by one": [Autograd], "batched": [Batched], "all cores": [Compiled, Autograd]}
    with (
        mock.patch.object(build, "BACKENDS", backends[kind]),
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
            together, way = transport.host.backend.most_together, transport.host.description
            if "privacy" in config and "DP-SGD takes many samples at once" not in way:
                raise FedmooError(way)
            while sum(times[_WARM_UP:]) <= seconds and (current := server.open_round(transport)):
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
    # W3's clients have one batch. A second step on it makes a flipped ReLU count ten times as much.
    steps = 1 if config["samples-per-client"] == 32 else 2
    config = config | {"n-sc": min(4, config["n-sc"]), "local-steps": steps, "learning-rate": 0.005}
    # Adam would magnify the rounding of the smallest gradients.
    config["optimizer"] = "sgd"
    config["model"] = config["model"].replace("ordinary_cnn", "ordinary_cnn_without_dropout")
    if "codec" in config:
        # Devices round with other draws, which a fine step makes harmless.
        config |= {"codec": "lattice:0.000001", "downlink-codec": "float32"}
    # DP-SGD's noise is the same on both devices, and would hide a wrong gradient.
    with mock.patch.object(Stream, "normal", lambda _, size: np.zeros(size)):
        expected, _ = _rounds(config | {"device": "cpu", "precision": "float32"}, "one by one", 0)
        found, _ = _rounds(config | {"device": device, "precision": precision}, kind, 0)
    errors = [
        float(np.linalg.norm(own - due) / np.linalg.norm(due))
        for own, due in zip(found, expected, strict=True)
        if len(due)
    ]
    return {"relative_error": max(errors), "passed": max(errors) < _TOLERANCES[precision]}


def _timing(config: Config, kind: str, device: str, precision: str, seconds: float) -> Result:
    device = "cpu" if kind == "all cores" else device
    if device == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    _, times = _rounds(config | {"device": device, "precision": precision}, kind, seconds)
    peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else None
    low, median, high = np.quantile(times[_WARM_UP:], [0.25, 0.5, 0.75]).round(4).tolist()
    found = {"seconds_a_round": median, "quartiles": [low, high], "rounds": len(times) - _WARM_UP}
    return found | {"seconds": times, "peak_mb": peak}


def _workloads(quick: bool) -> Iterator[tuple[str, Files, Config, list[tuple[str, str]]]]:
    cases = {case.name: case.config for case in all_cases(quick)}
    for name in ("w1", "w4", "w3"):
        yield name, _images, cases[f"{name}/local"], [_ALONE, _BATCHED, _MIXED]
    yield "w1 with the lattice", _images, cases["w1/local-lattice"], [_BATCHED]
    plain = cases["w1/local"] | {"model": "cnn", "num-partitions": 5, "n-ac": 5, "n-sc": 5}
    plain |= {"samples-per-client": 64 if quick else 512, "batch-size": 64}
    yield "cnn", _images, plain, [_ALONE, _BATCHED]
    yield "cnn with DP-SGD", _images, plain | _PRIVATE, [_ALONE]
    lora = cases["w1/local"] | {"num-partitions": 4, "n-ac": 4, "n-sc": 4, "samples-per-client": 64}
    lora |= {"trainable": "lora:4", "optimizer": "adamw", "learning-rate": 0.003}
    lora |= {"batch-size": 16, "local-steps": 2}
    yield "language model, LoRA", _language_model, lora, [_ALONE, _ALONE_MIXED]
    yield (
        "language model, LoRA with DP-SGD",
        _language_model,
        lora | _PRIVATE,
        [_ALONE, _ALONE_MIXED],
    )
    whole = lora | {"trainable": "all", "learning-rate": 0.00005}
    yield "language model, all weights", _language_model, whole, [_ALONE, _ALONE_MIXED]


def _tasks(folder: Path, device: str, quick: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    def run(function: Callable[..., Result], files: Files, config: Config, *way: str) -> Result:
        # A library that one workload lacks then fails only its own lines.
        return function(config | files(folder, quick), *way)

    timing = functools.partial(_timing, seconds=1e-9 if quick else _SECONDS_A_TIMING)
    for purpose, function, more in (("check", _check, []), ("time", timing, [_CPU])):
        for name, files, config, ways in _workloads(quick):
            for kind, precision in ways + more:
                given = function, files, config, kind, device, precision
                yield f"{purpose} {name}, {kind}, {precision}", functools.partial(run, *given)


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
        for title, run in _tasks(Path(folder), device.type, arguments.quick):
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
            stored |= {"cores": usable_cores()}
            write_atomically(arguments.results, json.dumps(stored | {"results": results}).encode())
    print(f"On {name}. The results are in {arguments.results}.")
    return int(not all(result.get("passed", True) for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except FedmooError as failure:
        sys.exit(f"Error: {failure}")
