"""Gradient training: clients take local steps, and an aggregator steps by their updates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from fedmoo_app.client.stage import ClientAlgorithm, Visit
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import LOCAL, Penalties, PlainDescent, Reply, Work
from fedmoo_app.protocol.message import Message
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.server.algorithm import Aggregation
from fedmoo_app.server.stage import Duties, Stateful
from fedmoo_app.stages.base import Algorithm, Run
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution
from fedmoo_app.strategies.aggregators.robust import Robust, median
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.vectors import add_scaled, as_vector

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from numpy.typing import NDArray

    from fedmoo_app.backends.base import Assignment
    from fedmoo_app.server.round import Round


class _Trained(NamedTuple):
    visit: Visit
    assignment: Assignment
    # Bytes, if it was encoded where it was trained.
    update: Vector | Payload


class GradientClient(ClientAlgorithm):
    """A backend may train a team of clients at once, so it takes them all together.

    All are assigned, then all train, and then all upload. Training evicts Python's code from the
    processor's cache, so that each part would otherwise run several times as long for each client.
    """

    def on_clients(self, visit: Visit, replies: Sequence[Reply]) -> Iterator[tuple[int, Exception]]:
        by_client, assignments = {reply.client: reply for reply in replies}, []
        for client, reply in by_client.items():
            try:
                if (own := _assignment(visit, reply)).gradients or visit.model.has_rows(client):
                    assignments.append(own)
                else:
                    reply.update = visit.uploader.upload_zeros(reply)
            except Exception as error:
                yield client, error
        teams, trained = visit.backend.teams(assignments), list[_Trained]()
        while teams:
            team = teams.pop()
            try:
                trained += _train(visit, team)
            except Exception as error:
                if len(team) == 1:
                    yield team[0].client, error
                    continue
                smaller = visit.backend.teams(team)
                is_same = any(len(each) == len(team) for each in smaller)
                teams += [[each] for each in team] if is_same else smaller
        for each in trained:
            try:
                _upload(each, by_client[each.assignment.client])
            except Exception as error:
                yield each.assignment.client, error


def _assignment(visit: Visit, reply: Reply) -> Assignment:
    model, request = visit.model, visit.request
    penalties = request.get(Penalties) or Penalties()
    steps = model.local.steps_for(request.work[reply.client], penalties.weights)
    task, number = visit.backend.task, request.server_round
    assignment = model.assigner.assignment(task, number, reply, steps, penalties)
    for stage in visit.stages:
        assignment = stage.assign(visit, assignment)
    return assignment


def _train(visit: Visit, team: Sequence[Assignment]) -> list[_Trained]:
    backend, is_local = visit.backend, visit.backend.model.layout.local
    if is_local:
        # Clients with local tensors train one at a time.
        visit = visit._replace(start=visit.model.with_local(backend, visit.start, team[0].state))
    updates: Sequence[Vector | Payload]
    if backend.rounds_updates and not is_local and visit.uploader.takes_roundable:
        updates = list(_rounded_uploads(visit, team))
    else:
        updates = _updates(visit, team)
    return [_Trained(visit, own, update) for own, update in zip(team, updates, strict=True)]


def _upload(trained: _Trained, reply: Reply) -> None:
    visit, assignment, update = trained
    if update.dtype != np.uint8:
        with np.errstate(all="ignore"):
            update = visit.uploader.upload(reply, update)
    upload = cast(Payload, update)
    for stage in visit.stages:
        stage.after_upload(visit, assignment, upload)
    reply.update = upload


def _updates(visit: Visit, team: Sequence[Assignment]) -> list[Vector]:
    """Of the tensors that travel. A client's local tensors go into its state."""
    backend, start, number = visit.backend, visit.start, visit.request.server_round
    if not backend.model.layout.local:
        with visit.model.training(backend, number, team):
            return backend.changes(start, team)
    (weights,) = visit.model.trained(backend, start, team, number)
    team[0].state[LOCAL] = weights[backend.model.is_local]
    with np.errstate(all="ignore"):
        return [backend.model.travelling(weights - start.weights)]


def _rounded_uploads(visit: Visit, team: Sequence[Assignment]) -> Iterator[Payload]:
    # Late, as it needs torch.
    from fedmoo_app.backends.device_update import DeviceUpdate

    backend, start, size = visit.backend, visit.start, visit.uploader.path.parameters
    with visit.model.training(backend, visit.request.server_round, team):
        trained = backend.train_on_device(start, team)
    for each, weights in zip(team, trained, strict=True):
        update = DeviceUpdate(weights[:size] - start.anchor)
        buffers = weights[size:].cpu().numpy() - start.weights[size:]
        yield visit.uploader.upload_roundable(each.client, update, buffers)


class ModelAggregation(Aggregation):
    """Parameters go to the aggregator. Buffers take a plain weighted mean, since momentum or
    weights that do not sum to 1 could make a running variance negative. If it `is_robust`, they
    take the median. `steps` has each client's local steps, which it took at that `rate`.
    """

    def __init__(
        self,
        cohort: Cohort,
        aggregator: Aggregator,
        buffers: int,
        steps: NDArray[np.float64],
        rate: float,
        is_robust: bool = False,
    ) -> None:
        super().__init__(cohort, aggregator.new_reducer())
        self._size, self._steps, self._rate = aggregator.size, steps, rate
        self._is_robust, self._buffers = is_robust, np.zeros(buffers, np.float32)
        self._each_buffers: list[Vector] = []

    def count(self, reply: Reply, update: Update) -> Contribution:
        own, objective = super().count(reply, update), reply.metrics.get("objective", math.nan)
        if len(update.buffers):
            with np.errstate(all="ignore"):
                add_scaled(self._buffers, own.weight, update.buffers)
        if self._is_robust:
            self._each_buffers.append(update.buffers.copy())
        steps = float(self._steps[own.client])
        return Contribution(own.client, own.weight, own.delta, objective, steps, self._rate)

    def add_sum(self, total: Update, clients: set[int]) -> None:
        super().add_sum(total, clients)
        self._buffers = total.buffers

    def total(self, rescales: bool = True) -> Vector:
        return as_vector(super().total(rescales), self._size, "The aggregator's reduce")

    def buffers(self) -> Vector:
        if self._is_robust:
            return median(self._each_buffers)
        return self._buffers / np.float32(self.weight)


class GradientTraining(Algorithm):
    name = "gradient training"
    Client: ClassVar[type[ClientAlgorithm]] = GradientClient

    def __init__(self, run: Run) -> None:
        self._model, self._aggregator, self._round = run.model, run.aggregator, 1
        self.suspect, self.least_outvoting = run.model.local.suspects(), run.aggregator.least_cohort

    @classmethod
    def trains(cls, model: str, trainer: str) -> bool:
        return True

    @classmethod
    def build(cls, config: Any, run: Run) -> Self:
        return cls(run)

    def duties(self, duties: Duties) -> Duties:
        if self._aggregator.needs_objective:
            return duties._replace(train=duties.train | Work.OBJECTIVE)
        return duties

    def client_state(self) -> dict[str, int]:
        return dict.fromkeys(self._model.local.keeps, self._model.layout.parameters)

    def prepare(self, server_round: int) -> None:
        self._round = server_round

    def broadcast(self) -> Sequence[Message]:
        descent = None if self._model.has_data else self._model.local.plain_descent(self._round)
        return [PlainDescent(descent)] if descent else []

    def open(self, current: Round) -> None:
        current.is_robust = isinstance(self._aggregator, Robust)

    def aggregation(self, current: Round) -> ModelAggregation:
        local, buffers = self._model.local, self._model.layout.buffers
        steps = local.steps_counted(current.traffic.enrolment.roster.sizes)
        rate, is_robust = local.rate(current.number), current.is_robust
        return ModelAggregation(current.cohort, self._aggregator, buffers, steps, rate, is_robust)

    def apply(self, current: Round, weights: Vector, sums: Vector) -> Vector:
        assert isinstance(current.aggregation, ModelAggregation)
        size, result = self._model.layout.parameters, empty_vector(len(weights))
        step = self._aggregator.step(sums, self._model.local.decay(current.number))
        np.add(weights[:size], as_vector(step, size, "The aggregator's step"), out=result[:size])
        result[size:] = weights[size:] + current.aggregation.buffers()
        return result

    def checkpointed(self) -> dict[str, Stateful]:
        return {"aggregator": self._aggregator}
