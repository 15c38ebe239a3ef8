"""What a finished run is compared with: each client alone, and the pooled data."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.base.text import listed
from fedmoo_app.client.host import ClientHost, HostSettings
from fedmoo_app.data.federation import HostData, client_of
from fedmoo_app.data.partitions import Shard
from fedmoo_app.protocol.exchange import Reply, Request, Transport, Work
from fedmoo_app.records.results import Baselines, ClientBaselines
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.summary import deciding_task
from fedmoo_app.server.baselines import ask_alone, plan_alone, plan_pooled
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.tasks.tally import Tally, total

_MOST_REASONS = 3


def train_baselines(job: Job, transport: Transport, last: RoundResult, log: Log) -> Baselines:
    """No failure in here fails the run; it leaves null scores and a note."""
    return _Comparison(job, last, log).made(transport)


class _Comparison:
    def __init__(self, job: Job, last: RoundResult, log: Log) -> None:
        self._job, self._server, self._last, self._log = job, job.server, last, log
        self._names, self._pool = (
            job.federation.roster.names,
            sorted(job.server.selector.pool.tolist()),
        )
        self._notes: list[str] = []

    def made(self, transport: Transport) -> Baselines:
        alone: dict[int, Tally] = {}
        pooled: dict[int, Tally] = {}
        whole, is_complete = None, False
        with self._noting_failure("The clients' own models have"):
            alone, is_complete = self._alone(transport)
        if data := self._job.federation.data:
            with self._noting_failure("The pooled model has"):
                whole, pooled = self._pooled(data)
        task = deciding_task(self._server, self._last.pooled_ranks("validation"))
        tested = self._last.tallies.get("test", {})
        is_comparable = is_complete and alone and alone.keys() == tested.keys()
        federated = task.recounted(total(tested.values())) if is_comparable else None

        def scores(tally: Tally | None, is_detailed: bool = True) -> dict[str, float] | None:
            return task.scores(tally if is_detailed else tally.unranked()) if tally else None

        is_detailed = self._last.is_detailed
        return Baselines(
            alone=scores(total(alone.values())) if is_complete and alone else None,
            pooled=scores(whole),
            federated=scores(federated),
            federated_intervals=task.intervals(federated) if federated else {},
            clients={
                self._names[client]: ClientBaselines(
                    alone=scores(alone.get(client), is_detailed),
                    pooled=scores(pooled.get(client), is_detailed),
                )
                for client in self._pool
            },
            notes=self._notes,
        )

    def _alone(self, transport: Transport) -> tuple[dict[int, Tally], bool]:
        """The clients' test tallies, each at its own threshold, and whether none failed."""
        server, data = self._server, self._job.federation.data
        clients = [c for c in self._pool if data is None or len(data.clients[c].shard.test)]
        plan = plan_alone(server, self._job.settings.aggregator, clients)
        self._log(f"Baselines: {len(clients):,} clients train alone for {plan.rounds} rounds.")
        found = ask_alone(server, transport, plan)
        for reason, _ in Counter(found.failures.values()).most_common(_MOST_REASONS):
            failed = [client for client, why in found.failures.items() if why == reason]
            self._notes.append(f"Client {self._listed(failed)} has no scores alone: {reason}.")
        tallies, unmet = {}, []
        for client, reply in found.replies.items():
            if "test" in reply.tallies:
                ranks = _validation_ranks(reply)
                tallies[client] = deciding_task(server, ranks).recounted(reply.tallies["test"])
                unmet += [client] * self._is_unmet(ranks)
        if unmet:
            self._notes.append(
                f"Alone, client {self._listed(unmet)} has the threshold 0.5, as its validation "
                f"samples lack a class that threshold={self._job.settings.threshold} needs."
            )
        return tallies, not found.failures

    def _pooled(self, data: HostData) -> tuple[Tally, dict[int, Tally]]:
        """Its tally on the whole test set, and on each client's own."""
        server, model, number = self._server, self._server.model, self._pool[0]
        plan = plan_pooled(server, self._job.settings.aggregator, number)
        self._log(f"Baselines: the pooled data train for {plan.rounds} rounds.")
        work = {number: Work.VALIDATE | Work.EXACT_RANKS}
        request = Request(
            1, model.initial_weights, work, {}, model.frozen_digest, model.frozen, plan
        )
        settings = self._job.settings.pick(HostSettings)
        if settings.model.device != "cpu":
            # The clients may have a GPU where the server has none.
            settings = replace(settings, model=replace(settings.model, device="auto"))
        with contextlib.closing(ClientHost(settings, self._as_one_client(data, number))) as host:
            weights, reply = host.baseline(request, number)
        whole = model.test_tally(weights)
        if not whole.loss < model.task.diverged_loss:
            raise FedmooError("it diverged")
        task = deciding_task(server, _validation_ranks(reply))
        rows = {client: data.clients[client].shard.test for client in self._pool}
        return task.recounted(whole), {
            client: task.recounted(model.test_tally(weights, own))
            for client, own in rows.items()
            if len(own)
        }

    def _as_one_client(self, data: HostData, number: int) -> HostData:
        clients = [data.clients[client] for client in self._pool]
        samples: Counter[str] = Counter()
        for each in clients:
            samples[each.objective] += len(each.shard.train)
        ((objective, _),) = samples.most_common(1)
        if len(samples) > 1:
            self._notes.append(f"The pooled model has the commonest objective, {objective}.")
        train = np.concatenate([each.shard.train for each in clients])
        validation = np.concatenate([each.shard.validation for each in clients])
        pooled = client_of(data.dataset, Shard(train, validation, train[:0]), objective)
        return replace(data, clients={number: pooled})

    def _is_unmet(self, validation_ranks: bytes) -> bool:
        decision, rule = self._server.model.task.decision, self._server.threshold
        return bool(decision and not rule.decision(decision.positive, validation_ranks))

    def _listed(self, clients: list[int]) -> str:
        return listed([repr(self._names[client]) for client in sorted(clients)], 5)

    @contextlib.contextmanager
    def _noting_failure(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, FedmooError) else repr(error)
            self._notes.append(f"{subject} no scores: {cause.rstrip('.')}.")


def _validation_ranks(reply: Reply) -> bytes:
    return reply.tallies["validation"].ranks if "validation" in reply.tallies else b""
