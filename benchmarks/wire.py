"""The ledger against a counting proxy, on two real SuperNodes: `python -m benchmarks.wire`."""

import os
import sys
import time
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

CONFIG: dict[str, Any] = {
    **{"sites": 2, "n-ac": 2, "n-sc": 2, "num-server-rounds": 5, "eval-every": 0},
    **{"codec": "lattice", "downlink-codec": "lattice", "device": "cpu"},
}
_POLLING = ("pull-messages", "send-node-heartbeat")


def measure(changes: dict[str, Any]) -> dict[str, float]:
    """The rows but the first and the last add up to the proxy's count."""
    proxy = CountingProxy()
    with scratch_folder() as scratch:
        config = CONFIG | changes | {"output-dir": str(scratch / "run")}
        settings, sites = split_into_sites(parse_settings(config), 2, scratch / "data")
        stage_app(settings, scratch / "app", is_local=True)
        with local_federation(scratch, scratch, sites, proxy) as superlink:
            started = time.monotonic()
            cost = stream_run(superlink, scratch / "app", [], silent)["cost"]
            seconds = time.monotonic() - started
    http, bundle = proxy.requests.total(), proxy.requests["get-fab"]
    polling = sum(proxy.requests[name] for name in _POLLING)
    return {
        "the proxy's count": proxy.wire,
        "the ledger's total_bytes": cost["total_bytes"],
        "fedmoo's greetings, settings and scores": proxy.content - cost["total_bytes"],
        "Flower's envelopes, signatures and HTTP": http - bundle - polling - proxy.content,
        "the app bundle": bundle,
        "polling and heartbeats": polling,
        "TLS": proxy.wire - http,
        "seconds": round(seconds),
    }


def main(pairs: list[str]) -> None:
    exit_on_sigterm()
    with scratch_folder() as cache:
        os.environ["XDG_CACHE_HOME"] = str(cache)
        exact = {"codec": "float32", "downlink-codec": "float32"}
        columns = [measure(parse_pairs(pairs) | codecs) for codecs in ({}, exact)]
    print("| bytes | lattice | float32 |\n|---|---|---|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(f'{column[row]:,}' for column in columns)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
