"""A client gets the way from the lattice point that it holds to the one nearest the model.

The server keeps the exact model, so rounding does not pile up over the rounds.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.downlink_step import DownlinkStep
from fedmoo_app.server.downloads import Downlink, Download
from fedmoo_app.server.holdings import NOTHING, START, Holdings
from fedmoo_app.server.ledger import Room
from fedmoo_app.server.model import ServerModel
from fedmoo_app.strategies.codecs.lattice import coarsening, usual_nbytes
from fedmoo_app.strategies.codecs.points import LatticePoint, Origin
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.update_path import USUAL_FINAL_BITS

_SAMPLED_WEIGHTS, _TYPICAL_CLIENTS = 2048, 4
# Beside its growth with the rounds, how much the final download may outgrow its forecast.
_MARGIN = 1.1
_FIRST_FORECAST_BITS = 1.0


class PointDownload(Download):
    """Simulated clients share hosts, which get the point once, from the start. Each client is
    still charged the packed bytes that it would get as a site.
    """

    def __init__(
        self, point: LatticePoint, buffers: Vector, holdings: Holdings, model: ServerModel
    ) -> None:
        self.point, self.buffers, self._holdings, self._model = point, buffers, holdings, model
        self._lengths: dict[int, int] = {}

    @cached_property
    def payload(self) -> NDArray[Any]:
        is_hosted = self._model.has_data
        return self.kept if is_hosted and not self._model.builds_start else self._from_start

    @cached_property
    def kept(self) -> Vector:
        return np.concatenate([self.point.parameters(), self.buffers])

    def nbytes(self, clients: Clients) -> NDArray[np.int64]:
        held, rows = np.unique(self._holdings.held_by(clients), return_inverse=True)
        return np.array([self._length(number) for number in held.tolist()], np.int64)[rows]

    def estimated_nbytes(self, clients: Clients) -> NDArray[Any]:
        """By the entropy of evenly spaced weights."""
        held, rows = np.unique(self._holdings.held_by(clients), return_inverse=True)
        size = len(self.point.numbers)
        sample = _sample(size)
        bases = [None, *map(self._holdings.point, held.tolist())]
        bits = np.array([_entropy(self.point.minus(base, sample)) for base in bases])
        nbytes = np.minimum(bits[1:], bits[0]) * size / 8 + self.buffers.nbytes
        nbytes[held == NOTHING] += self.point.start.parameters.nbytes
        return np.asarray(nbytes[rows])

    def most_bytes(self, clients: Clients, count: int, is_tight: bool) -> int:
        if is_tight:
            return int(np.sort(self.nbytes(clients))[::-1][: math.ceil(count)].sum())
        return count * len(self._from_start) + self._start_bytes(clients, count)

    def fixed_bytes(self, clients: Clients, count: int) -> int:
        """What no coarser step saves of the downloads of any `count` of them."""
        return self._start_bytes(clients, count) + count * self.buffers.nbytes

    def own_payloads(self, clients: Sequence[int]) -> dict[int, Payload]:
        if self._model.has_data:
            return {}
        held = self._holdings.held_by(np.array(clients, np.int64)).tolist()
        payloads = {number: self._shortest(number) for number in set(held)}
        self._lengths |= {number: len(payload) for number, payload in payloads.items()}
        return {client: payloads[number] for client, number in zip(clients, held, strict=True)}

    def whole(self, with_start: bool) -> Payload:
        return self._with_start if with_start else self._from_start

    def note_received(self, clients: Clients) -> None:
        if len(clients):
            self._holdings.note(self.point, clients)

    @cached_property
    def _from_start(self) -> Payload:
        return self._packed(None)

    @cached_property
    def _with_start(self) -> Payload:
        return self._packed(None, with_start=True)

    def _start_bytes(self, clients: Clients, count: int) -> int:
        lacking = int((self._holdings.held_by(clients) == NOTHING).sum())
        return min(count, lacking) * self.point.start.parameters.nbytes

    def _length(self, held: int) -> int:
        if held not in self._lengths:
            self._lengths[held] = len(self._shortest(held))
        return self._lengths[held]

    def _shortest(self, held: int) -> Payload:
        if held <= START:
            return self.whole(held == NOTHING)
        return min(self._packed(self._holdings.point(held)), self._from_start, key=len)

    def _packed(self, base: LatticePoint | None, with_start: bool = False) -> Payload:
        return np.concatenate([self.point.packed(base, with_start), self.buffers.view(np.uint8)])


class DifferenceDownlink(Downlink):
    def __init__(self, model: ServerModel, enrolment: Enrolment, step: DownlinkStep) -> None:
        super().__init__(enrolment.update_path, enrolment.seed)
        self._model, self._clients, self._step = model, len(enrolment.roster), step
        self._size = model.layout.parameters
        self._holdings = self._new_holdings()
        self.needs_delivery = not model.has_data

    def download(self, weights: Vector, server_round: int) -> PointDownload:
        return self._nearest(weights, self._step.value)

    def final(self, weights: Vector, scorers: Clients, room: Room) -> Download:
        return self._within(self._nearest(weights, self._step.saved), weights, scorers, room)

    def final_as_scored(self, scored: Download, scorers: Clients, room: Room) -> Download:
        assert isinstance(scored, PointDownload)
        return self._within(scored, scored.kept, scorers, room)

    def final_reserve(self, weights: Vector, rounds: int, scorers: Clients, is_tight: bool) -> int:
        if not (count := len(scorers)):
            return 0
        if self._step.saved_is_steered:
            buffers = len(weights) - self._size
            each = usual_nbytes(self._size, USUAL_FINAL_BITS) + 4 * buffers
            return count * each + self.starts_owed(scorers)
        download = self._nearest(weights, self._step.saved)
        fixed = download.fixed_bytes(scorers, count)
        if not rounds:
            return fixed + count * usual_nbytes(self._size, _FIRST_FORECAST_BITS)
        growing = download.most_bytes(scorers, count, is_tight) - fixed
        return fixed + math.ceil(growing * (_MARGIN + 1 / rounds))

    def starts_owed(self, clients: Clients) -> int:
        return int((self._holdings.held_by(clients) == NOTHING).sum()) * 4 * self._size

    def steer(self, weights: Vector, pool: Clients, bits: float) -> None:
        sample, holdings = _sample(self._size), self._holdings
        held = np.sort(holdings.held_by(pool))
        typical = held[len(held) * np.arange(1, 2 * _TYPICAL_CLIENTS, 2) // (2 * _TYPICAL_CLIENTS)]
        way = weights[sample] - holdings.start.parameters[sample]
        points = map(holdings.point, typical.tolist())
        bases = [point.numbers[sample] * point.step if point else 0 * way for point in points]
        self._step.steer(way, np.array(bases), bits)

    def note_step(self, before: Vector, after: Vector) -> None:
        start = self._holdings.start.parameters
        self._step.follow(start, before[: self._size], after[: self._size])

    def state(self) -> State:
        return {"holdings": self._holdings.state(), "step": self._step.state()}

    def restore(self, state: State) -> None:
        # The model's start is the checkpoint's by now.
        self._holdings = self._new_holdings()
        self._holdings.restore(state["holdings"])
        self._step.restore(state["step"])

    def _new_holdings(self) -> Holdings:
        start = Origin(self._model.initial_weights[: self._size])
        return Holdings(start, self._clients, self._model.builds_start)

    def _nearest(self, weights: Vector, step: float) -> PointDownload:
        point = LatticePoint.nearest(self._holdings.start, weights[: self._size], step)
        return PointDownload(point, weights[self._size :].copy(), self._holdings, self._model)

    def _within(
        self, download: PointDownload, weights: Vector, scorers: Clients, room: Room
    ) -> Download:
        for count, most_bytes in ((len(scorers), room.total), (min(1, len(scorers)), room.each)):
            fixed = download.fixed_bytes(scorers, count)
            while (
                count
                and most_bytes < math.inf
                and download.most_bytes(scorers, count, False) > most_bytes
                and (nbytes := download.most_bytes(scorers, count, True)) > most_bytes
                and download.point.numbers.any()
            ):
                each, most = (int(total - fixed) // count for total in (nbytes, most_bytes))
                step = download.point.step * coarsening(each, most, self._size)
                download = self._nearest(weights, step)
        return download


def _sample(size: int) -> slice:
    # An odd stride does not keep to one column of a layer.
    return slice(0, size, size // _SAMPLED_WEIGHTS | 1)


def _entropy(numbers: NDArray[Any]) -> float:
    shares = np.unique(numbers, return_counts=True)[1] / len(numbers)
    return float(-(shares * np.log2(shares)).sum())
