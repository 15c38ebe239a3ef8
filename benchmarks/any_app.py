"""`CompressedGrid` on plain Flower apps, against float32, float16 and 8-bit rounding.

    python -m benchmarks.any_app table DATA           # run what is not yet stored, and print it
    python -m benchmarks.any_app ray DATA APP METHOD...    # one run each, and its time
    python -m benchmarks.any_app in-process DATA APP METHOD...  # the same without Ray
    python -m benchmarks.any_app sites DATA APP METHOD...  # real SuperNodes, behind the proxy

The apps are in `plain_apps.py`. Timings are printed and never stored.
"""

import argparse
import contextlib
import csv
import itertools
import json
import logging
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.counting_proxy import CountingProxy
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.launch.superlink import private_superlink, scratch_folder, supervised
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.records.site_config import SiteConfig

RESULTS = Path(__file__).with_name("any_app.jsonl")
METHODS = ("float32", "float16", "8-bit", "default", "budget")
NODES = {"cnn": 8, "resnet18": 2, "bert": 4}
SEEDS = {"cnn": 3, "resnet18": 3, "bert": 1}
ROUNDS = 30

_IDENTITY = ("engine", "app", "method", "seed", "nodes", "rounds")


class InProcessGrid:
    """Calls the ClientApp directly, which saves Ray's overhead. It has what FedAvg needs."""

    def __init__(self, client: Any, config: dict[str, Any]) -> None:
        # Flower sets these in a ServerApp's process, and no Message can be built without them.
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self._client, self._ids = client, itertools.count()
        self._contexts = {
            node + 2: Context(1, node + 2, {"partition-id": node}, RecordDict(), config)
            for node in range(config["nodes"])
        }

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        replies = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
            replies.append(self._client(message, self._contexts[message.metadata.dst_node_id]))
        return replies


def write_data(folder: Path, app: str, nodes: int, seed: int, path: Path) -> None:
    """Write each node's samples, a validation set that no node has, and the test set."""
    if app == "bert":
        from transformers import AutoTokenizer

        from benchmarks.plain_apps import BERT

        tokenizer, parts = AutoTokenizer.from_pretrained(BERT), []
        for name in ("train", "test"):
            with (folder / "sst2" / f"{name}.csv").open(encoding="utf-8") as file:
                texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
            tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=40)
            parts += [np.array(tokens["input_ids"]), np.unique(labels, return_inverse=True)[1]]
        x, y, x_test, y_test = parts
    else:
        with np.load(folder / ("notmnist.npz" if app == "cnn" else "mnist.npz")) as data:
            x, x_test = (data[name].transpose(0, 3, 1, 2) for name in ("x_train", "x_test"))
            y, y_test = data["y_train"], data["y_test"]
    order, rng = np.random.default_rng(0).permutation(len(y)), np.random.default_rng(seed)
    held_out, rest = order[: 500 if app == "resnet18" else 1500], order[1500:9500]
    owners = rng.integers(nodes, size=len(rest))
    if app == "cnn":
        shares = rng.dirichlet(np.ones(nodes), 10)
        owners = (rng.random((len(rest), 1)) > shares.cumsum(axis=1)[y[rest], :-1]).sum(axis=1)
    rows = {"validation": held_out, **{str(node): rest[owners == node] for node in range(nodes)}}
    arrays = {
        f"{k}_{name}": v[each] for name, each in rows.items() for k, v in (("x", x), ("y", y))
    }
    tested = slice(2000 if app == "resnet18" else None)
    np.savez(path, x_test=x_test[tested], y_test=y_test[tested], **arrays)


def measure(folder: Path, batches: int = 0, **run: Any) -> dict[str, Any]:
    """Run one app. `run` has the keys of `_IDENTITY`."""
    with scratch_folder() as scratch:
        data, output = scratch / "data.npz", scratch / "figures.json"
        write_data(folder, run["app"], run["nodes"], run["seed"], data)
        config = {**run, "batches": batches, "data": str(data), "output": str(output)}
        if run["engine"] != "in-process":
            return run | _on_flower(config, scratch)
        from benchmarks.plain_apps import client, server

        logging.getLogger("flwr").setLevel(logging.ERROR)
        server(InProcessGrid(client, config), Context(1, 1, {}, RecordDict(), config))
        return run | json.loads(output.read_text())


def _on_flower(config: dict[str, Any], scratch: Path) -> dict[str, Any]:
    (app := scratch / "app").mkdir()
    shutil.copy(Path(__file__).with_name("plain_apps.py"), app)
    components = {"serverapp": "plain_apps:server", "clientapp": "plain_apps:client"}
    project = {
        "name": "plain",
        "version": "0.0.0",
        "description": "FedAvg",
        "license": "Apache-2.0",
    }
    tool = {"flwr": {"app": {"publisher": "fedmoo", "components": components, "config": config}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps({"project": project, "tool": tool}))
    command, proxy = ["flwr", "run", ".", "--stream"], CountingProxy()
    if config["engine"] == "ray":
        federation = private_superlink(scratch, app)
        resources = f"num-supernodes={config['nodes']} client-resources-num-cpus=1"
        command += ["--federation-config", f"{resources} init-args-num-cpus={usable_cores()}"]
    else:
        names = map(str, range(config["nodes"]))
        sites = [SiteConfig.model_validate({"data-path": config["data"], "name": n}) for n in names]
        federation = local_federation(scratch, app, sites, proxy)
    with (
        federation as superlink,
        supervised(command, superlink.environment, app, subprocess.PIPE) as process,
    ):
        printed, output = process.stdout.read(), Path(config["output"])
        # The scratch folder goes with the SuperLink.
        if not output.exists():
            raise FedmooError(f"The run failed.\n{printed[-3000:]}")
        return json.loads(output.read_text()) | ({"proxy_bytes": proxy.wire} if proxy.wire else {})


def stored() -> dict[tuple[Any, ...], dict[str, Any]]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {tuple(row[key] for key in _IDENTITY): row for row in map(json.loads, lines)}


def store(row: dict[str, Any]) -> None:
    row = {key: value for key, value in row.items() if key != "seconds"}
    rows = stored() | {tuple(row[key] for key in _IDENTITY): row}
    RESULTS.write_text("".join(f"{json.dumps(each)}\n" for each in rows.values()))


def table(folder: Path, apps: Iterable[str], engine: str) -> Iterator[str]:
    yield "| App | Method | Engine | Accuracy, % | Against float32 | Loss | MB | Factor |"
    yield "|---|---|---|---|---|---|---|---|"
    for app in apps:
        rows: dict[str, list[dict[str, Any]]] = {method: [] for method in METHODS}
        for method, seed in itertools.product(METHODS, range(SEEDS[app])):
            on_ray, in_process = (
                (each, app, method, seed, NODES[app], ROUNDS) for each in ("ray", "in-process")
            )
            if not stored().keys() & {on_ray, in_process}:
                identity = on_ray if engine == "ray" else in_process
                store(measure(folder, **dict(zip(_IDENTITY, identity, strict=True))))
            rows[method].append(stored().get(on_ray) or stored()[in_process])
        exact = np.array([row["test"]["accuracy"] for row in rows["float32"]])
        for method, own in rows.items():
            accuracy, loss, nbytes, plain = (
                np.array([(row | row["test"])[key] for row in own])
                for key in ("accuracy", "loss", "bytes", "float32_bytes")
            )
            engines = ", ".join(dict.fromkeys(row["engine"] for row in own))
            yield (
                f"| {app} | {method} | {engines} | {_spread(100 * accuracy, '.2f')} "
                f"| {_spread(100 * (accuracy - exact), '+.2f')} | {loss.mean():.3f} "
                f"| {nbytes.mean() / 1e6:,.1f} | {plain.sum() / nbytes.sum():.1f} |"
            )


def _spread(values: np.ndarray, form: str) -> str:
    return f"{values.mean():{form}}" + (f" ± {values.std(ddof=1):.2f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("engine", choices=("table", "ray", "in-process", "sites"))
    parser.add_argument("data", type=Path)
    parser.add_argument("app", choices=list(NODES), nargs="?")
    parser.add_argument("methods", nargs="*", default=["float32", "default"], metavar="METHOD")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--in-process", action="store_true", help="for the missing runs of a table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", type=int, default=0, help="of a node in each round")
    options = parser.parse_args()
    if not set(options.methods) <= set(METHODS):
        parser.error(f"the methods are {', '.join(METHODS)}")
    exit_on_sigterm()
    # The apps import fedmoo from this checkout.
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    if options.engine == "table":
        engine = "in-process" if options.in_process else "ray"
        for line in table(options.data, [options.app] if options.app else NODES, engine):
            print(line, flush=True)
        return
    app = options.app or "cnn"
    nodes = 2 if options.engine == "sites" else NODES[app]
    for method in options.methods:
        identity = (options.engine, app, method, options.seed, nodes, options.rounds)
        row = measure(options.data, options.batches, **dict(zip(_IDENTITY, identity, strict=True)))
        if not options.batches and (options.rounds == ROUNDS or options.engine == "sites"):
            store(row)
        # The first round includes the start of the workers.
        seconds = row.pop("seconds")[1:]
        print(json.dumps(row))
        with contextlib.suppress(ValueError):
            print(
                f"{method}: a round takes {statistics.mean(seconds):.2f} s on average "
                f"({min(seconds):.2f} to {max(seconds):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
