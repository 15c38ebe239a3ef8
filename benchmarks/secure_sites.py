"""What secure aggregation costs on four real SuperNodes: `python -m benchmarks.secure_sites`.

The sites are pinned, and the app that they are sent would fail. In the last run, one is killed
after it has made its offer, and before its update arrives.
"""

import json
import os
import statistics
import sysconfig
import threading
import time
from pathlib import Path

import psutil

from fedmoo_app.base.log import silent
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.launch.staging import write_thin_app
from fedmoo_app.launch.stream import exit_on_sigterm, stream_run
from fedmoo_app.launch.superlink import SuperLink, scratch_folder
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.settings import Settings, parse_settings

_SITES, _ROUNDS = 4, 4


def main() -> None:
    exit_on_sigterm()
    with scratch_folder() as scratch:
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        config = {"sites": _SITES, "n-ac": _SITES, "n-sc": _SITES, "num-server-rounds": _ROUNDS}
        config |= {"eval-every": 0, "device": "cpu"}
        settings, sites = split_into_sites(parse_settings(config), _SITES, scratch / "data")
        (programs := scratch / "programs").mkdir()
        pinned = Path(sysconfig.get_path("scripts"), "fedmoo-pinned-clientapp")
        (programs / "flwr-clientapp").symlink_to(pinned)
        secure = settings.updated({"secure-aggregation": True})
        with local_federation(scratch, scratch, sites, programs=programs) as superlink:
            print("| run | first round, s | later ones, s | bytes up | bytes down | accuracy |")
            print("|---|---|---|---|---|---|")
            _row("plain", settings, superlink, scratch)
            _row("masked", secure, superlink, scratch)
            log = scratch / "nodes" / "0" / "log"
            threading.Thread(target=_kill_in_training, args=[log], daemon=True).start()
            _row("masked, one killed", secure, superlink, scratch)


def _row(name: str, settings: Settings, superlink: SuperLink, scratch: Path) -> None:
    app, folder = scratch / f"app {name}", scratch / f"run {name}"
    write_thin_app(settings.updated({"output-dir": str(folder)}), app)
    (app / "staged_client_app.py").write_text("app = None\nraise SystemExit('It is not pinned.')\n")
    summary = stream_run(superlink, app, [], silent)
    lines = list(map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()))
    later, cost = statistics.median(line["seconds"] for line in lines[1:]), summary["cost"]
    print(
        f"| {name} | {lines[0]['seconds']:.1f} | {later:.1f} | {cost['up_bytes']:,} "
        f"| {cost['down_bytes']:,} | {summary['test']['accuracy']:.3f} |",
        *(f"round {line['round']}: {line['failures']}" for line in lines if line["failures"]),
        f"{summary['skipped_rounds']} skipped",
        flush=True,
    )


def _kill_in_training(log: Path) -> None:
    before = log.read_text().count("Receiving: train")
    while log.read_text().count("Receiving: train") == before:
        time.sleep(0.05)
    for child in psutil.Process().children():
        if str(log.with_name("site.toml")) in child.cmdline():
            # The supervisor ends its processes with SIGKILL, so the SuperLink is not told.
            child.terminate()


if __name__ == "__main__":
    main()
