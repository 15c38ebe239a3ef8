"""The ledger against a counting proxy, on real SuperNodes: `python -m benchmarks.wire [JOB ...]`.

Settings as KEY=VALUE apply to every job.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.counting_proxy import CountingProxy
from fedmoo_app.base.log import silent
from fedmoo_app.cli.arguments import parse_pairs
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import exit_on_sigterm, stream_run
from fedmoo_app.launch.superlink import scratch_folder
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.settings import parse_settings

_DIGITS: dict[str, Any] = {
    "sites": 2,
    "n-ac": 2,
    "n-sc": 2,
    "num-server-rounds": 5,
    "eval-every": 0,
}
JOBS: dict[str, dict[str, Any]] = {
    "lattice": _DIGITS | {"codec": "lattice", "downlink-codec": "lattice"},
    "float32": _DIGITS,
    "masks": _DIGITS
    | {"sites": 3, "n-ac": 3, "n-sc": 3, "num-server-rounds": 2, "eval-every": 1}
    | {"secure-aggregation": True, "codec": "lattice"},
    "mnist": {"sites": 4, "dataset": "mnist", "budget-mb": 2},
}


def measure(config: dict[str, Any], scratch: Path) -> dict[str, float]:
    """The proxy counts from the start of the run, when the sites are already connected."""
    proxy = CountingProxy()
    config = config | {"device": "cpu", "output-dir": str(scratch / "run")}
    settings, sites = split_into_sites(parse_settings(config), config["sites"], scratch / "data")
    stage_app(settings, scratch / "app", is_local=True)
    with local_federation(scratch, scratch, sites, proxy) as superlink:
        started, wire, idle = time.monotonic(), -proxy.wire, -proxy.idle
        summary = stream_run(superlink, scratch / "app", [], silent)
        seconds, wire, idle = time.monotonic() - started, wire + proxy.wire, idle + proxy.idle
    cost = summary["cost"]
    return {
        **{f"`{part}`": nbytes for part, nbytes in cost["parts"].items()},
        "`total_bytes`": cost["total_bytes"],
        "the proxy's count, without idle polling": wire - idle,
        "`idle_bytes`": cost["idle_bytes"],
        "the proxy's count of idle polling": idle,
        "all that the proxy counts": wire,
        "the summary's two figures, in % of that": round(
            100 * (cost["total_bytes"] + cost["idle_bytes"]) / wire, 1
        ),
        "rounds": summary["rounds"],
        "test accuracy": round(summary["test"]["accuracy"], 4),
        "seconds": round(seconds),
    }


def main(words: list[str]) -> None:
    exit_on_sigterm()
    changes = parse_pairs([word for word in words if "=" in word])
    names, columns = [word for word in words if "=" not in word] or ["lattice", "float32"], []
    if unknown := set(names) - JOBS.keys():
        sys.exit(f"There is no job {min(unknown)}. The jobs are {', '.join(JOBS)}.")
    with scratch_folder() as cache:
        os.environ["XDG_CACHE_HOME"] = str(cache)
        for name in names:
            with scratch_folder() as scratch:
                columns.append(measure(JOBS[name] | changes, scratch))
    print(f"| bytes | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(f'{column[row]:,}' for column in columns)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
