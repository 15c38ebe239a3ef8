"""Small runs without a folder, whose every exchange can be seen and spoilt."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

import fedmoo_app
from fedmoo_app.backends.base import Assignment, Start
from fedmoo_app.backends.build import build_backend
from fedmoo_app.client.host import build_host
from fedmoo_app.codecs.deltas import Delta, Origin
from fedmoo_app.data.clients.costs import load_costs
from fedmoo_app.data.clients.federation import Roster, simulate
from fedmoo_app.data.clients.partitions import is_iid
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.protocol.settings import CodecSettings, HostSettings, LocalSettings, ModelSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.runs.job import prepare
from fedmoo_app.server.round import Observer
from fedmoo_app.settings import parse_settings, run_config
from fedmoo_app.stages import client_stages
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.selectors.enrolment import Admission, Enrolment
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import NamedTensors

SMALL = {
    "num-partitions": 8,
    "samples-per-client": 40,
    "n-ac": 6,
    "n-sc": 2,
    "num-server-rounds": 7,
    "eval-every": 3,
    "device": "cpu",
}
DEFAULT_HOST = parse_settings({}).pick(HostSettings)


def host_of(settings, data, workers=1):
    own = settings.pick(HostSettings)
    return build_host(own, data, client_stages(own), workers)


class Hosts:
    """Deals the clients out over separate hosts, and keeps a log of every exchange."""

    message_bytes = 0

    def __init__(self, job, hosts, workers, backwards, tamper):
        settings, data = job.settings.pick(HostSettings), job.federation.data
        self.hosts = [
            build_host(settings, data, client_stages(settings), workers) for _ in range(hosts)
        ]
        self.backwards, self.tamper = backwards, tamper
        self.exchanges = []

    def exchange(self, request):
        replies = []
        for number, host in enumerate(self.hosts):
            part = request.only(c for c in request.work if c % len(self.hosts) == number)
            replies += host.answer(replace(part, weights=part.weights.copy()))
        if self.tamper:
            replies = [bad for reply in replies if (bad := self.tamper(request, reply))]
        self.exchanges.append((request, replies))
        return iter(replies[::-1] if self.backwards else replies)

    def close(self):
        for host in self.hosts:
            host.close()


class Recorder(Observer):
    def __init__(self, server):
        self.server, self.records, self.models = server, [], []

    def on_model(self, result):
        self.models.append(self.server.weights)

    def on_result(self, result):
        self.records.append(self.server.line(result).plain() | {"seconds": 0})


def run(settings, hosts=1, workers=1, backwards=False, tamper=None):
    log = []
    job = prepare(settings, log.append)
    recorder = Recorder(job.server)
    with contextlib.closing(Hosts(job, hosts, workers, backwards, tamper)) as transport:
        job.server.run(transport, recorder)
    return SimpleNamespace(
        job=job,
        server=job.server,
        weights=job.server.weights,
        ledger=job.server.ledger,
        records=recorder.records,
        models=recorder.models,
        exchanges=transport.exchanges,
        hosts=transport.hosts,
        log="\n".join(log),
    )


def train(hosts=1, workers=1, backwards=False, tamper=None, **changes):
    return run(parse_settings(run_config(SMALL, changes)), hosts, workers, backwards, tamper)


def download_lengths(done):
    """For each exchange of a run without faults or broadcasts, what each client asked would get."""
    path, held = done.server.enrolment.update_path, {}
    start = Origin(done.server.model.initial_weights[: path.parameters])
    for request, _ in done.exchanges:
        lengths = dict.fromkeys(request.work, request.weights.nbytes)
        if path.sends_differences:
            code = request.weights[: len(request.weights) - 4 * path.buffers]
            point = Delta.read(code, path.parameters).added_to(start, None)
            for client in request.work:
                from_held = len(point.packed(held.get(client))) + 4 * path.buffers
                lengths[client], held[client] = min(lengths[client], from_held), point
        yield lengths


def simulated(settings):
    return simulate(data_settings(settings))


def path_of(parameters, buffers=0, codec="float32"):
    entries = Entry("weight", (parameters,), Role.SHARED), Entry("mean", (buffers,), Role.BUFFER)
    return UpdatePath(CodecSettings(codec=codec), Layout(entries))


def enrol(label_counts, n_ac, n_sc, costs=None, **changes):
    """An enrolment without any dataset: `label_counts` is clients x classes."""
    counts = np.array(label_counts).reshape(len(label_counts), -1)
    rows = zip(*(costs or {}).values(), strict=True)
    declared = [dict(zip(costs, row, strict=True)) for row in rows]
    names = [str(client) for client in range(len(counts))]
    roster = Roster(names, counts, np.ones(len(counts)), declared)
    settings = parse_settings(run_config(SMALL, changes))
    loaded = load_costs(settings.client_costs, roster, settings.seed)
    return Enrolment(
        roster,
        loaded,
        Admission.of(roster, settings.required_clients, settings.excluded_clients),
        n_ac,
        n_sc,
        settings.seed,
        iid=is_iid(settings.partition),
        presence=loaded.availability,
        training_seconds=roster.sizes / loaded.speed,
        update_path=path_of(10),
    )


def schema_of(input_shape, classes):
    return Schema(
        input_shape=input_shape,
        mean=[0] * input_shape[0],
        std=[1] * input_shape[0],
        class_names=list(map(str, range(classes))),
    )


def classification(classes, input_shape=(1,)):
    return Classification(schema_of(input_shape, classes))


def build_model(name, input_shape, classes, seed=0):
    return Blueprint(name, "all", seed, schema_of(input_shape, classes), classes).build()


def as_batch(x, y):
    return x if isinstance(x, NamedTensors) else NamedTensors.of_dense(x), y


class OneClient:
    """A backend, trained on batches that the test gives."""

    def __init__(self, settings, input_shape, classes, reference=None):
        schema, cpu = schema_of(input_shape, classes), torch.device("cpu")
        self.backend = build_backend(settings.pick(ModelSettings), schema, cpu)
        self.model, self.reference = self.backend.model, reference and as_batch(*reference)
        self.local = LocalTraining(settings.pick(LocalSettings))
        self.initial = self.model.weights().copy()

    def train(self, batches, objective=None):
        """Each call starts from the initial weights."""
        anchor = self.model.anchor(self.initial)
        start = Start(self.initial, anchor, self.reference, self.local, self.local.rate(1))
        steps = self.local.steps_for(Work.TRAIN)
        objective = objective or self.backend.task.loss
        assignment = Assignment(
            0, 0, lambda: (as_batch(*each) for each in batches), objective, steps, {}, {}
        )
        return self.backend.train(start, [assignment])[0]


def run_locally(settings, log):
    return fedmoo_app.run(settings.as_config(), log=log)
