"""Nothing that a client sends is trusted before it has passed through here."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fedmoo_app.data.federation import Roster
from fedmoo_app.protocol.exchange import Reply, Request, Task, Vector
from fedmoo_app.strategies.update_path import Update, UpdateFormat
from fedmoo_app.tasks.classification import Tally

NOT_FINITE = "its update or loss is not finite, or absurdly large"
# Cross-entropy starts near log K; far above that the weights are on their way to overflow.
DIVERGED_LOSS = 1e4
_LARGEST_STEP = 1e6
_LARGEST_METRIC = 1e15
_LONGEST_REASON = 1000
_METRICS = {
    Task.TRAIN: "train_loss",
    Task.OBJECTIVE: "objective",
    Task.RMS_LOSS: "rms_loss",
    Task.GRADIENT_NORM: "gradient_norm",
}
_SPLITS = {Task.VALIDATE: "validation", Task.TEST: "test"}


class BadReplyError(Exception):
    """Says why a reply is dropped."""


@dataclass(frozen=True)
class Answer:
    """A sound reply, cut down to what was asked, with its update decoded."""

    reply: Reply
    update: Update | None


def all_finite(vector: Vector, limit: float = math.inf) -> bool:
    # NaN spreads to both extremes, and this needs no temporary array.
    return not len(vector) or bool(-limit < vector.min() and vector.max() < limit)


def in_client_order(request: Request, replies: Iterable[Reply]) -> Iterator[Reply]:
    """Exactly one reply for each client asked. Only those that come early are held."""
    due = sorted(request.tasks, reverse=True)
    early: dict[int, Reply] = {}
    for reply in replies:
        if due and reply.client in request.tasks and reply.client >= due[-1]:
            early.setdefault(reply.client, reply)
        while due and due[-1] in early:
            yield early.pop(due.pop())
    for client in reversed(due):
        yield early.get(client) or Reply(client, failure="it did not answer")


def check(reply: Reply, task: Task, update_format: UpdateFormat, roster: Roster) -> Answer:
    if reply.failure:
        raise BadReplyError(reply.failure[:_LONGEST_REASON])
    sound, update = Reply(reply.client), None
    if Task.TRAIN in task:
        update = _decoded(reply, update_format)
        if update_format.codec.feeds_back:
            sound.client_state = _residual(reply, update_format)
    for flag, name in _METRICS.items():
        if flag in task:
            sound.metrics[name] = _metric(reply, name)
    for flag, split in _SPLITS.items():
        if split in reply.tallies and flag in task:
            _check_tally(reply.tallies[split], split, roster, reply.client)
            sound.tallies[split] = reply.tallies[split]
    return Answer(sound, update)


def _decoded(reply: Reply, update_format: UpdateFormat) -> Update:
    payload = reply.update
    if payload is None or payload.nbytes != update_format.nbytes:
        found = 0 if payload is None else payload.nbytes
        raise BadReplyError(f"its update has {found} bytes, not {update_format.nbytes}")
    if payload.dtype != np.uint8 or payload.ndim != 1:
        raise BadReplyError(f"its update is {payload.dtype} of shape {payload.shape}, not bytes")
    try:
        with np.errstate(all="ignore"):
            update = update_format.unpack(np.ascontiguousarray(payload))
    except ValueError as error:
        raise BadReplyError(f"its update cannot be decoded: {error}") from None
    if not (all_finite(update.parameters, _LARGEST_STEP) and all_finite(update.buffers)):
        raise BadReplyError(NOT_FINITE)
    return update


def _residual(reply: Reply, update_format: UpdateFormat) -> Vector | None:
    state = reply.client_state
    if state is not None and not (
        state.dtype == np.float32
        and state.shape == (update_format.parameters,)
        and all_finite(state)
    ):
        raise BadReplyError("its residual is mis-shaped or not finite")
    return state


def _metric(reply: Reply, name: str) -> float:
    value = reply.metrics.get(name)
    if not isinstance(value, int | float | np.floating):
        raise BadReplyError(f"it sent no {name}")
    if not abs(value) < _LARGEST_METRIC:
        raise BadReplyError(NOT_FINITE)
    return float(value)


def _check_tally(tally: Tally, split: str, roster: Roster, client: int) -> None:
    classes = roster.label_counts.shape[1]
    # Generous, since a simulated client's test set is a share of the official one.
    most_samples = 10**6 + 100 * int(roster.sizes[client])
    if not tally.is_possible(classes) or sum(tally.actual) > most_samples or tally.loss_sum < 0:
        raise BadReplyError(f"its {split} counts are impossible")
    if not tally.loss_sum < DIVERGED_LOSS * sum(tally.actual):
        raise BadReplyError(NOT_FINITE)
