"""What a finished run is compared with: each client alone, and the pooled data."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.base.text import listed
from fedmoo_app.client.host import build_host
from fedmoo_app.data.clients.federation import HostData, client_of
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.protocol.exchange import PERSONAL_SPLITS, Reply, Request, Transport, Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.results import Baselines, ClientBaselines
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.summary import deciding_task
from fedmoo_app.server.baselines import ask_alone, plan_alone, plan_pooled
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.stages import client_stages
from fedmoo_app.tasks.metrics.tally import Tally, total

_MOST_REASONS = 3


@dataclass
class _Tallies:
    """One baseline's, each at the threshold of the model that it counts."""

    test: Tally | None = None
    validation: Tally | None = None
    clients: dict[int, Tally] = field(default_factory=dict)


def train_baselines(job: Job, transport: Transport, last: RoundResult, log: Log) -> Baselines:
    """No failure in here fails the run; it leaves null scores and a note."""
    trainer, alone, pooled = _BaselineTrainer(job, log), _Tallies(), _Tallies()
    with trainer.noting_failure("The clients' own models have"):
        alone = trainer.alone(transport)
    if data := job.federation.data:
        with trainer.noting_failure("The pooled model has"):
            pooled = trainer.pooled(data)
    task = deciding_task(job.server, last.pooled_ranks("validation"))
    split = PERSONAL_SPLITS["test"] if job.server.model.local.personalisation else "test"
    tested, is_detailed = last.tallies.get(split, {}), last.is_detailed
    is_comparable = alone.test and alone.clients.keys() == tested.keys()
    federated = task.recounted(total(tested.values())) if is_comparable else None

    def scores(tally: Tally | None, is_ranked: bool = True) -> dict[str, float] | None:
        return task.scores(tally if is_ranked else tally.unranked()) if tally else None

    return Baselines(
        alone=scores(alone.test),
        pooled=scores(pooled.test),
        federated=scores(federated),
        federated_intervals=task.intervals(federated) if federated else {},
        validation=ClientBaselines(
            alone=scores(alone.validation), pooled=scores(pooled.validation)
        ),
        clients={
            job.federation.roster.names[client]: ClientBaselines(
                alone=scores(alone.clients.get(client), is_detailed),
                pooled=scores(pooled.clients.get(client), is_detailed),
            )
            for client in trainer.scorers
        },
        notes=trainer.notes,
    )


class _BaselineTrainer:
    def __init__(self, job: Job, log: Log) -> None:
        self._job, self._server, self._log = job, job.server, log
        self.pool: list[int] = sorted(job.server.selector.pool.tolist())
        self.scorers: list[int] = job.server.scorers.tolist()
        self.notes: list[str] = []

    def alone(self, transport: Transport) -> _Tallies:
        """If any client fails there is no total, which would be of other samples than the run's."""
        server, data = self._server, self._job.federation.data
        clients = [c for c in self.scorers if data is None or len(data.clients[c].shard.test)]
        plan = plan_alone(server, self._job.settings.aggregator, clients)
        self._log(f"Baselines: each client trains alone for {plan.rounds} rounds.")
        found = ask_alone(server, transport, plan)
        for reason, _ in Counter(found.failures.values()).most_common(_MOST_REASONS):
            failed = [client for client, why in found.failures.items() if why == reason]
            self.notes.append(f"Client {self._listed(failed)} has no scores alone: {reason}.")
        splits: dict[str, dict[int, Tally]] = {"test": {}, "validation": {}}
        unmet = []
        for client, reply in sorted(found.replies.items()):
            ranks = _validation_ranks(reply)
            task = deciding_task(server, ranks)
            unmet += [client] * self._is_unmet(ranks)
            for split, tally in reply.tallies.items():
                splits[split][client] = task.recounted(tally)
        if unmet:
            self.notes.append(
                f"Alone, client {self._listed(unmet)} has the threshold 0.5, as its validation "
                f"samples lack a class that threshold={self._job.settings.threshold} needs."
            )
        test, validation = (
            total(each.values()) if each and not found.failures else None
            for each in splits.values()
        )
        return _Tallies(test, validation, splits["test"])

    def pooled(self, data: HostData) -> _Tallies:
        server, model, number = self._server, self._server.model, self.pool[0]
        plan = plan_pooled(server, self._job.settings.aggregator, number)
        self._log(f"Baselines: the pooled data train for {plan.rounds} rounds.")
        work = {number: Work.VALIDATE | Work.EXACT_RANKS}
        request = Request(
            1, model.initial_weights, work, {}, model.frozen_digest, model.frozen, plan
        )
        settings = self._job.settings.pick(HostSettings)
        if settings.model.device != "cpu":
            # The clients may have a GPU where the server has none.
            settings = replace(settings, model=settings.model.replaced(device="auto"))
        with contextlib.closing(
            build_host(settings, self._as_one_client(data, number), client_stages(settings))
        ) as host:
            weights, reply = host.baseline(request, number)
        test, validation = model.test_tally(weights), reply.tallies.get("validation")
        if not test.loss < model.task.diverged_loss:
            raise FedmooError("it diverged")
        task = deciding_task(server, _validation_ranks(reply))
        by_client = {
            client: task.recounted(model.test_tally(weights, rows))
            for client in self.scorers
            if len(rows := data.clients[client].shard.test)
        }
        return _Tallies(task.recounted(test), validation and task.recounted(validation), by_client)

    @contextlib.contextmanager
    def noting_failure(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, FedmooError) else repr(error)
            self.notes.append(f"{subject} no scores: {cause.rstrip('.')}.")

    def _as_one_client(self, data: HostData, number: int) -> HostData:
        clients = [data.clients[client] for client in self.pool]
        samples: Counter[str] = Counter()
        for each in clients:
            samples[each.objective] += len(each.shard.train)
        ((objective, _),) = samples.most_common(1)
        if len(samples) > 1:
            self.notes.append(f"The pooled model has the commonest objective, {objective}.")
        train = np.concatenate([each.shard.train for each in clients])
        validation = np.concatenate([data.clients[c].shard.validation for c in self.scorers])
        pooled = client_of(data.dataset, Shard(train, validation, train[:0]), objective)
        return replace(data, clients={number: pooled})

    def _is_unmet(self, validation_ranks: bytes) -> bool:
        decision, rule = self._server.model.task.decision, self._server.threshold
        return bool(decision and not rule.decision(decision.positive, validation_ranks))

    def _listed(self, clients: list[int]) -> str:
        return listed(
            [repr(self._job.federation.roster.names[client]) for client in sorted(clients)], 5
        )


def _validation_ranks(reply: Reply) -> bytes:
    return reply.tallies["validation"].ranks if "validation" in reply.tallies else b""
