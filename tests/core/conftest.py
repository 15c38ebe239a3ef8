import contextlib

import pytest

from fedmoo_app.records.settings import parse_settings
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import LocalTransport

SMALL = {"num-partitions": 4, "n-ac": 4, "n-sc": 4, "num-server-rounds": 2, "device": "cpu"}


@pytest.fixture
def settings_of():
    def build(**changes):
        renamed = {key.rstrip("_").replace("_", "-"): value for key, value in changes.items()}
        return parse_settings(SMALL | renamed)

    return build


@pytest.fixture
def train(settings_of):
    """Run on the local engine without a folder; return the coordinator and its records."""

    def run(cores=1, **changes):
        settings = settings_of(**changes)
        job = prepare(settings, lambda line: None)
        records = []
        job.coordinator.on_record = lambda record: records.append(
            record.as_json(job.federation.roster)
        )
        with contextlib.closing(LocalTransport(settings, job.federation, cores)) as transport:
            job.coordinator.run(transport)
        return job.coordinator, records

    return run


@pytest.fixture(autouse=True)
def user_code(monkeypatch, request):
    """Makes `user_code.py` importable, as a user's own file would be."""
    monkeypatch.syspath_prepend(request.path.parent)
