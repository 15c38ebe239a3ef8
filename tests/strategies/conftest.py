import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedmoo_app.client.host import ClientHost
from fedmoo_app.data.federation import Roster
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.runs.job import prepare
from fedmoo_app.strategies.selectors.enrolment import Enrolment
from fedmoo_app.strategies.update_path import UpdateFormat

SMALL = {
    "num-partitions": 8,
    "samples-per-client": 40,
    "n-ac": 6,
    "n-sc": 2,
    "num-server-rounds": 7,
    "eval-every": 3,
    "device": "cpu",
}


def settings_of(changes):
    return parse_settings(SMALL | {key.replace("_", "-"): value for key, value in changes.items()})


class Hosts:
    """Deals the clients out over separate hosts, and keeps a log of every exchange."""

    message_bytes = 0

    def __init__(self, job, hosts, workers, backwards, tamper):
        holding = job.federation.holding
        self.hosts = [ClientHost(job.settings, holding, workers) for _ in range(hosts)]
        self.backwards, self.tamper = backwards, tamper
        self.exchanges = []

    def exchange(self, request):
        replies = []
        for number, host in enumerate(self.hosts):
            part = request.only(c for c in request.tasks if c % len(self.hosts) == number)
            replies += host.answer(replace(part, weights=part.weights.copy()))
        if self.tamper:
            replies = [bad for reply in replies if (bad := self.tamper(request, reply))]
        self.exchanges.append((request, replies))
        return iter(replies[::-1] if self.backwards else replies)

    def close(self):
        for host in self.hosts:
            host.close()


@pytest.fixture(scope="session")
def train():
    def run(hosts=1, workers=1, backwards=False, tamper=None, **changes):
        log, records, models = [], [], []
        job = prepare(settings_of(changes), log.append)
        coordinator = job.coordinator
        coordinator.on_record = lambda record: records.append(
            record.as_json(coordinator.roster) | {"seconds": 0}
        )
        coordinator.on_model = lambda record: models.append(coordinator.weights)
        with contextlib.closing(Hosts(job, hosts, workers, backwards, tamper)) as transport:
            coordinator.run(transport)
        return SimpleNamespace(
            job=job,
            coordinator=coordinator,
            weights=coordinator.weights,
            ledger=coordinator.ledger,
            records=records,
            models=models,
            exchanges=transport.exchanges,
            log="\n".join(log),
        )

    return run


@pytest.fixture(scope="session")
def enrol():
    """An enrolment without any dataset: `label_counts` is clients x classes."""

    def build(label_counts, n_ac, n_sc, costs=None, **changes):
        counts = np.array(label_counts).reshape(len(label_counts), -1)
        declared = [
            dict(zip(costs, row, strict=True)) for row in zip(*(costs or {}).values(), strict=True)
        ]
        names = [str(client) for client in range(len(counts))]
        roster = Roster(names, counts, np.ones(len(counts)), declared)
        settings = settings_of(changes)
        return Enrolment.of(settings, roster, UpdateFormat.of_size(settings, 10), (n_ac, n_sc))

    return build
