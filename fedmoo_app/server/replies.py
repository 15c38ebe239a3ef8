"""Nothing that a client sends is trusted before it has passed through here."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedmoo_app.base.limits import GROUPS
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.data.clients.federation import Roster
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import (
    NOT_FINITE,
    PERSONAL_SPLITS,
    STATE_TAG,
    STATISTICS_BY_SPLIT,
    BadReplyError,
    ClientState,
    GroupStatistics,
    Reply,
    Request,
    Work,
)
from fedmoo_app.protocol.layout import LARGEST_STEP
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.stage import ServerStage
from fedmoo_app.strategies.update_path import SumsPath, UpdatePath
from fedmoo_app.tasks.metrics.tally import Tally

_LARGEST_METRIC = 1e15
_LONGEST_REASON = 1000
_BLOCK = 2**17
_METRICS = {
    Work.OBJECTIVE: "objective",
    Work.RMS_LOSS: "rms_loss",
    Work.GRADIENT_NORM: "gradient_norm",
}
_TALLIES = {"validation": Work.VALIDATE, "test": Work.TEST}
_TALLIES |= dict.fromkeys(PERSONAL_SPLITS.values(), Work.PERSONALISE)


@dataclass(frozen=True)
class CheckedReply:
    """A sound reply, cut down to what was asked, with its update decoded unless it is masked."""

    reply: Reply
    update: Update | None


def all_finite(vector: Vector, limit: float = math.inf) -> bool:
    # NaN spreads to both extremes. A block is still in the cache when it is read again.
    blocks = (vector[start : start + _BLOCK] for start in range(0, len(vector), _BLOCK))
    return all(-limit < block.min() and block.max() < limit for block in blocks)


def in_client_order(request: Request, replies: Iterable[Reply]) -> Iterator[Reply]:
    """Exactly one reply for each client asked. Only those that come early are held."""
    due = sorted(request.work, reverse=True)
    early: dict[int, Reply] = {}
    for reply in replies:
        if due and reply.client in request.work and reply.client >= due[-1]:
            early.setdefault(reply.client, reply)
        while due and due[-1] in early:
            yield early.pop(due.pop())
    for client in reversed(due):
        yield early.get(client) or Reply(client, failure="it did not answer")


class ReplyChecker:
    """For the replies to one model, whose weights are `weights`, with updates of up to `cap`."""

    def __init__(
        self,
        model: ServerModel,
        path: UpdatePath,
        roster: Roster,
        weights: Vector,
        cap: int,
        terms: Terms,
        stages: Sequence[ServerStage],
    ) -> None:
        self._terms, self._metrics = terms, [name for stage in stages for name in stage.metrics]
        self._task, self._path, self._roster, self._cap = model.task, path, roster, cap
        self._group_criteria, layout = model.local.group_criteria, model.layout
        self._has_local = bool(layout.local)
        self._kept = dict.fromkeys(path.keeps, path.upload_size)
        for stage in stages:
            self._kept |= stage.client_state()
        buffers = weights[len(weights) - path.buffers :].astype(float)
        self._highest = np.maximum(layout.largest_change, LARGEST_STEP * abs(buffers))
        self._lowest = np.where(layout.non_negative, -buffers.clip(0), -np.inf)

    def checked(self, reply: Reply, work: Work) -> CheckedReply:
        if reply.failure:
            raise BadReplyError(reply.failure[:_LONGEST_REASON])
        sound, update = Reply(reply.client, noised_counts=reply.noised_counts), None
        tells_losses = not self._terms.privacy and reply.client not in self._roster.withholding
        if Work.TRAIN in work and self._terms.secure_aggregation:
            sound.update, sound.secrets = reply.update, reply.secrets
        elif Work.TRAIN in work:
            update = self._update(reply.update)
            if tells_losses:
                sound.metrics["train_loss"] = _metric(reply, "train_loss")
            for name in self._metrics:
                if name in reply.metrics:
                    sound.metrics[name] = _metric(reply, name)
        if work & (Work.TRAIN | Work.PERSONALISE):
            sound.client_state = self._state(reply.client_state)
            sound.state_tag = reply.state_tag if STATE_TAG.fullmatch(reply.state_tag) else ""
        for flag, name in _METRICS.items():
            if flag in work and tells_losses:
                sound.metrics[name] = _metric(reply, name)
        for split, flag in _TALLIES.items():
            if split in reply.tallies and flag in work:
                # The shared model lacks the local layers, so its loss may be any.
                excused = [BadReplyError] if split == "test" and self._has_local else []
                with contextlib.suppress(*excused):
                    tally = reply.tallies[split]
                    sound.tallies[split] = self._tally(tally, split, reply.client, work)
        for split, flags in STATISTICS_BY_SPLIT.items():
            if split in reply.group_statistics and flags & work:
                sound.group_statistics[split] = self._statistics(
                    reply.group_statistics[split], split, reply.client
                )
        return CheckedReply(sound, update)

    def _update(self, payload: Payload | None) -> Update:
        if payload is None:
            raise BadReplyError("it sent no update")
        if payload.dtype != np.uint8 or payload.ndim != 1:
            raise BadReplyError(
                f"its update is {payload.dtype} of shape {payload.shape}, not bytes"
            )
        if self._cap < self._path.nbytes and len(payload) > self._cap:
            raise BadReplyError(f"its update has {len(payload)} bytes, and its cap was {self._cap}")
        try:
            with np.errstate(all="ignore"):
                update = self._path.uploaded(payload)
        except ValueError as error:
            raise BadReplyError(f"its update cannot be decoded: {error}") from None
        limit = _LARGEST_METRIC if isinstance(self._path, SumsPath) else LARGEST_STEP
        if not all_finite(update.parameters, limit):
            raise BadReplyError(NOT_FINITE)
        if len(update.buffers):
            if not (abs(update.buffers) < self._highest).all():
                raise BadReplyError(NOT_FINITE)
            if (update.buffers < self._lowest).any():
                raise BadReplyError("its update makes a running variance or count negative")
        return update

    def _state(self, state: ClientState) -> ClientState:
        kept = {name: state[name] for name in state if name in self._kept}
        for name, values in kept.items():
            fits = values.dtype == np.float32 and values.shape == (self._kept[name],)
            if not (fits and all_finite(values, _LARGEST_METRIC)):
                raise BadReplyError(f"its {name} is mis-shaped, not finite or absurdly large")
        return kept

    def _statistics(self, statistics: GroupStatistics, split: str, client: int) -> GroupStatistics:
        asked = {
            name: sums for name, sums in statistics.items() if name in self._group_criteria and sums
        }
        for name, sums in asked.items():
            is_gap, counts = (
                self._group_criteria[name].column,
                [count for count, _ in sums.values()],
            )
            if not all(abs(total) < _LARGEST_METRIC for _, total in sums.values()):
                raise BadReplyError(NOT_FINITE)
            fits = sums.keys() == {0}
            if is_gap:
                fits = len(sums) <= GROUPS and all(0 <= hits <= n for n, hits in sums.values())
            if not (fits and min(counts) > 0 and sum(counts) <= self._most_samples(client)):
                raise BadReplyError(f"its {split} sums for {name} are impossible")
        return asked

    def _most_samples(self, client: int) -> int:
        # Generous, since a simulated client's test set is a share of the official one.
        return 10**6 + 100 * int(self._roster.sizes[client])

    def _tally(self, tally: Tally, split: str, client: int, work: Work) -> Tally:
        is_count = 0 < tally.samples <= self._most_samples(client)
        if is_count and not abs(tally.loss_sum) < self._task.diverged_loss * tally.samples:
            raise BadReplyError(NOT_FINITE)
        is_whole = bool(tally.ranks) == (self._task.is_ranked and Work.NO_RANKS not in work)
        if not (is_count and is_whole and self._task.is_possible(tally)):
            raise BadReplyError(f"its {split} counts are impossible")
        return tally


def _metric(reply: Reply, name: str) -> float:
    value = reply.metrics.get(name)
    if not isinstance(value, int | float | np.floating):
        raise BadReplyError(f"it sent no {name}")
    if not abs(value) < _LARGEST_METRIC:
        raise BadReplyError(NOT_FINITE)
    return float(value)
