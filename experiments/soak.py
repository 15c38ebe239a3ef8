"""500 rounds on digits with 30% of replies failing or corrupt, against clean runs.

Run `python experiments/soak.py`; it prints the table in docs/measurements/robustness.md.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.log import silent
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.runs.execute import execute
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import LocalTransport
from fedmoo_app.settings import Settings, parse_settings

CONFIG = {"n-ac": 20, "n-sc": 5, "num-server-rounds": 500, "device": "cpu"}
FAULT_RATE = 0.3
SEEDS = (0, 1, 2)


def corruptions(reply: Reply) -> list[Reply | None]:
    """The ways in which this reply can go wrong; None never arrives."""
    faults = [None, Reply(reply.client, failure="the site crashed"), Reply(reply.client)]
    if (update := reply.update) is not None:
        filled = [np.full(len(update) // 4, value, np.float32) for value in (np.nan, 1e30)]
        for bad in (update[:-4], np.tile(update, 3), *(each.view(np.uint8) for each in filled)):
            faults.append(replace(reply, update=bad))
    for split, tally in reply.tallies.items():
        flattering = replace(
            tally, sums=tally.sums | {"correct": [n + 1 for n in tally.sums["actual"]]}
        )
        faults.append(replace(reply, tallies={split: flattering}))
    return faults


class FaultyTransport(LocalTransport):
    def __init__(self, settings: Settings, federation: Federation, rate: float) -> None:
        super().__init__(settings.pick(HostSettings), federation, cores=1)
        self._seed, self._rate = settings.seed, rate
        self.replies = self.faults = 0

    def exchange(self, request: Request) -> Iterator[Reply]:
        for reply in super().exchange(request):
            self.replies += 1
            rng = generator(self._seed, "fault", request.server_round, reply.client)
            if rng.random() >= self._rate:
                yield reply
                continue
            self.faults += 1
            faults = corruptions(reply)
            if bad := faults[rng.integers(len(faults))]:
                yield bad


def table_row(seed: int, rate: float) -> str:
    with tempfile.TemporaryDirectory() as folder, torch_threads(1):
        settings = parse_settings({**CONFIG, "seed": seed, "output-dir": folder})
        job = prepare(settings, silent)
        with contextlib.closing(FaultyTransport(settings, job.federation, rate)) as transport:
            summary = execute(job, transport, silent).plain()
        lines = Path(folder, "rounds.jsonl").read_text(encoding="utf-8").splitlines()
    cells = [
        seed,
        f"{transport.faults} of {transport.replies}",
        sum(len(json.loads(line)["failures"]) for line in lines),
        f"{summary['skipped_rounds']} of {summary['rounds']}",
        f"{summary['test']['accuracy']:.4f}",
        f"{summary['test']['loss']:.4f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    print(
        "| seed | replies spoilt | failures logged | rounds skipped | test accuracy | test loss |"
    )
    print("|---" * 6 + "|")
    for seed in SEEDS:
        for rate in (0, FAULT_RATE):
            print(table_row(seed, rate), flush=True)
