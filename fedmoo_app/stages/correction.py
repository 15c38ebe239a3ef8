"""`correction`: each client's memory, and their mean on the server.

The corrections themselves, such as SCAFFOLD's, are in `strategies/corrections.py`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.registry import is_none
from fedmoo_app.client.stage import ClientStage, Visit
from fedmoo_app.protocol.arrays import Payload, SentPayload, Vector
from fedmoo_app.protocol.exchange import (
    MEMORY,
    Request,
)
from fedmoo_app.protocol.message import Message
from fedmoo_app.records.checkpoint import State
from fedmoo_app.stages.base import Need, Run, Stage
from fedmoo_app.stages.constraints import Constraints
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.vectors import add_scaled, as_vector

if TYPE_CHECKING:
    from fedmoo_app.backends.base import Assignment, Start
    from fedmoo_app.server.model import ServerModel
    from fedmoo_app.server.round import Round
    from fedmoo_app.strategies.corrections import Correction
    from fedmoo_app.strategies.update_path import UpdatePath


# Of every client's memory together, which the server holds only if their weights change.
_MOST_BYTES = 2 * 10**9


class CorrectionKeys(Keys):
    topic = Topic.TRAINING

    correction: str = key(
        "",
        "Client drift is corrected by `scaffold`, `feddyn:ALPHA`, or your own `module:Class`.",
        names_code=True,
        label="Correction",
    )


@dataclass(frozen=True)
class MeanMemory(Message):
    payload: SentPayload


class CorrectionClient(ClientStage):
    def is_active(self, request: Request) -> bool:
        return not is_none(self.settings.local.correction)

    def start(self, visit: Visit) -> Start:
        if not (mean := visit.request.get(MeanMemory)):
            return visit.start
        return replace(visit.start, mean=visit.uploader.path.unpack_mean(mean.payload))

    def after_upload(self, visit: Visit, assignment: Assignment, upload: Payload) -> None:
        """From the update as it is delivered, so that the server can compute the same change."""
        model, start, client = visit.model, visit.start, assignment.client
        correction, size = model.local.correction, visit.uploader.path.parameters
        if not (correction and correction.has_memory):
            return
        # The server knows only the public size.
        samples = np.array([model.clients[client].size])
        taken = assignment.steps_taken or model.local.steps_taken(samples)[0]
        steps = float(model.local.counted(np.array(taken)))
        with np.errstate(all="ignore"):
            delta = visit.uploader.path.uploaded(upload).parameters
            sent = Contribution(client, math.nan, delta, math.nan, steps, start.rate)
            mean = np.zeros(size, np.float32) if start.mean is None else start.mean
            change = as_vector(correction.change(sent, mean), size, "The correction's change")
            assignment.state[MEMORY] = assignment.state.get(MEMORY, np.float32(0)) + change


class DriftCorrection(Stage):
    name, Config, Client = "memories", CorrectionKeys, CorrectionClient

    def __init__(self, correction: Correction, run: Run) -> None:
        enrolment, self._constraints = run.selector.enrolment, run.stages.get(Constraints)
        self._correction, self._path, self._seed = correction, enrolment.update_path, enrolment.seed
        importance = enrolment.roster.importance
        self._shares = self._weights = importance / importance[run.selector.pool].sum()
        self._mean = self._as_sent = self._next = np.zeros(self._path.parameters, np.float32)
        # The memories would cancel a weight that went to the updates alone.
        is_reweighted = self._constraints and self._constraints.weighs_clients
        self._keeps_each = is_reweighted and correction.has_memory
        self._each: dict[int, Vector] = {}
        self._staged: dict[int, Vector] = {}
        if self._keeps_each:
            _check_reweighting(correction, enrolment.n_ac * self._mean.nbytes)
        self._messages: list[Message] = []

    @classmethod
    def build(cls, config: CorrectionKeys, run: Run) -> Self | None:
        correction = run.model.local.correction
        return cls(correction, run) if correction else None

    @classmethod
    def needs(cls, config: CorrectionKeys) -> dict[str, Need]:
        if is_none(config.correction):
            return {}
        needs = Need.TORCH | Need.LOCAL_STEPS | Need.NO_LOCAL_TENSORS | Need.FIXED_CLIENTS
        # A light site cannot import the corrections, and TORCH is all that it must know.
        with contextlib.suppress(ModuleNotFoundError):
            from fedmoo_app.strategies.corrections import build_correction

            if (correction := build_correction(config.correction)) and correction.has_memory:
                needs |= Need.SINGLE_UPDATES | Need.HONEST_CLIENTS
        return {"correction": needs}

    @classmethod
    def usual_bytes(
        cls, config: CorrectionKeys, model: ServerModel, path: UpdatePath, n_sc: int
    ) -> int:
        correction = model.local.correction
        return path.usual_mean_nbytes if correction and correction.sends_mean else 0

    def client_state(self) -> dict[str, int]:
        return {MEMORY: self._path.parameters}

    def prepare(self, server_round: int) -> None:
        self._next, self._staged = self._mean.copy(), {}
        if self._constraints and self._keeps_each:
            factors = self._constraints.factors()
            self._weights = self._shares if factors is None else self._shares * factors
            self._next[:] = 0
            for client in sorted(self._each):
                add_scaled(self._next, self._weights[client], self._each[client])
        if self._correction.sends_mean:
            payload = self._path.pack_mean(self._next.copy(), self._seed, server_round)
            self._messages, self._as_sent = [MeanMemory(payload)], self._path.unpack_mean(payload)

    def broadcast(self) -> Sequence[Message]:
        return self._messages

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        for update in updates:
            if self._correction.has_memory:
                with np.errstate(all="ignore"):
                    self._remember(update)
            yield update

    def _remember(self, update: Contribution) -> None:
        as_known, client = replace(update, weight=math.nan, objective=math.nan), update.client
        change = self._correction.change(as_known, self._as_sent)
        change = as_vector(change, len(self._mean), "The correction's change")
        add_scaled(self._next, self._weights[client], change)
        if self._keeps_each:
            self._staged[client] = self._each.get(client, np.float32(0)) + change

    def on_total(self, current: Round, total: Vector) -> Vector:
        self._mean, self._each = self._next, self._each | self._staged
        corrected = self._correction.step(total, self._mean)
        return as_vector(corrected, len(total), "The correction's step")

    def state(self) -> State:
        return {"mean": self._mean, "each": {str(n): own for n, own in self._each.items()}}

    def restore(self, state: State) -> None:
        self._mean = state["mean"]
        self._each = {int(client): own for client, own in state["each"].items()}


def _check_reweighting(correction: Correction, nbytes: int) -> None:
    if correction.steps_by_mean:
        raise FedmooError(
            "worst-loss does not go with this correction, which steps by the mean of the clients' "
            "memories: each change in their weights would throw the model. Use correction=scaffold."
        )
    if nbytes > _MOST_BYTES:
        raise FedmooError(
            "With worst-loss, a correction needs every client's memory on the server: "
            f"{nbytes / 1e9:,.1f} GB, and the limit is {_MOST_BYTES / 1e9:g} GB. Lower n-ac, or "
            "drop one of the two."
        )
