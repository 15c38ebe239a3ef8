"""fedmoo against stock FedAvg on the same two real SuperNodes: `python -m benchmarks.sites`.

Both train `cnn` on halves of `digits`, and have the sites evaluate every round's model.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import silent
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import exit_on_sigterm, stream_run
from fedmoo_app.launch.superlink import SuperLink, scratch_folder
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.settings import parse_settings

_SITES = 2
_POLL_SECONDS = 0.2
_STOCK_PYPROJECT = """\
[project]
name = "stock"
version = "0.0.0"
description = "Flower's own FedAvg"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedmoo"

[tool.flwr.app.components]
serverapp = "sites_stock_app:server"
clientapp = "sites_stock_app:client"

[tool.flwr.app.config]
rounds = {rounds}
"""


@dataclass
class Peaks:
    """Resident bytes of one ClientApp process, and of all of one site's processes together."""

    app: int = 0
    site: int = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="N")
    rounds = parser.parse_args().rounds
    exit_on_sigterm()
    with scratch_folder() as scratch:
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        counts = {"sites": _SITES, "n-ac": _SITES, "n-sc": _SITES, "num-server-rounds": rounds}
        config = {**counts, "eval-every": 1, "device": "cpu", "output-dir": str(scratch / "run")}
        settings, sites = split_into_sites(parse_settings(config), _SITES, scratch / "data")
        stage_app(settings, scratch / "app")
        with local_federation(scratch, scratch, sites) as superlink:
            print("| app | seconds a round | range | whole run, s | ClientApp, MB | site, MB |")
            print("|---|---|---|---|---|---|")
            ours = _row("fedmoo", lambda: _fedmoo(superlink, scratch))
            stock = _row("stock FedAvg", lambda: _stock(superlink, scratch, rounds))
    print(f"\nA fedmoo round is {stock / ours:.2f} times as fast.")


def _fedmoo(superlink: SuperLink, scratch: Path) -> list[float]:
    stream_run(superlink, scratch / "app", [], silent)
    lines = (scratch / "run" / "rounds.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    if any(record["failures"] or not record["test"] for record in records):
        raise FedmooError("A site failed under fedmoo.")
    return [record["seconds"] for record in records]


def _stock(superlink: SuperLink, scratch: Path, rounds: int) -> list[float]:
    app = scratch / "stock"
    app.mkdir()
    shutil.copy(Path(__file__).with_name("sites_stock_app.py"), app)
    (app / "pyproject.toml").write_text(_STOCK_PYPROJECT.format(rounds=rounds), encoding="utf-8")
    return list(stream_run(superlink, app, [], silent)["seconds"])


def _row(name: str, run: Callable[[], list[float]]) -> float:
    """Print one app's figures, and return its median round."""
    started = time.perf_counter()
    with _watching_memory() as peaks:
        seconds = run()
    whole = time.perf_counter() - started
    # In round 1 stock FedAvg delivers its app, and fedmoo has no model to score yet.
    steady = seconds[1:] or seconds
    median = statistics.median(steady)
    print(
        f"| {name} | {median:.1f} | {min(steady):.1f} to {max(steady):.1f} | {whole:.0f} "
        f"| {peaks.app / 1e6:.0f} | {peaks.site / 1e6:.0f} |",
        flush=True,
    )
    return median


@contextlib.contextmanager
def _watching_memory() -> Iterator[Peaks]:
    peaks, done = Peaks(), threading.Event()
    supervisors = [each for each in psutil.Process().children() if "--superlink" in each.cmdline()]

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            for supervisor in supervisors:
                # A process may end while it is being read.
                with contextlib.suppress(psutil.Error):
                    sizes = {each: each.memory_info().rss for each in supervisor.children(True)}
                    apps = [size for each, size in sizes.items() if each.name() == "flwr-clientapp"]
                    peaks.app = max([peaks.app, *apps])
                    peaks.site = max(peaks.site, sum(sizes.values()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    main()
