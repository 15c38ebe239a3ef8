"""Which lattice point each client is known to hold."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.codecs.points import LatticePoint, Origin
from fedmoo_app.strategies.selectors.enrolment import Clients

# In place of a point's number: the client holds only the start, or not even that.
START, NOTHING = -1, -2

_MOST_POINTS = 128
_MOST_MODELS, _ALWAYS_ALLOWED_BYTES = 8, 2**24


class Holdings:
    """Clients of one round share a point, and the oldest points give way to a limit on memory.

    Whoever held one of those counts as holding the start.
    """

    def __init__(self, start: Origin, clients: int, builds_start: bool) -> None:
        self.start = start
        self._held = np.full(clients, START if builds_start else NOTHING)
        self._points: dict[int, LatticePoint] = {}

    def held_by(self, clients: Clients) -> NDArray[np.int64]:
        return self._held[clients]

    def point(self, number: int) -> LatticePoint | None:
        return self._points.get(number)

    def note(self, point: LatticePoint, clients: Clients) -> None:
        latest = max(self._points, default=START)
        is_new = self._points.get(latest) is not point
        self._held[clients] = latest + is_new
        if is_new:
            self._points[latest + 1] = point
            self._make_room()

    def state(self) -> State:
        points = {
            str(number): {"step": point.step, "numbers": point.numbers}
            for number, point in self._kept().items()
        }
        return {"held": self._held.copy(), "points": points}

    def restore(self, state: State) -> None:
        self._held = state["held"].copy()
        self._points = {
            int(number): LatticePoint(self.start, **point)
            for number, point in state["points"].items()
        }

    def _kept(self) -> dict[int, LatticePoint]:
        numbers = np.unique(self._held[self._held > START]).tolist()
        return {number: self._points[number] for number in numbers}

    def _make_room(self) -> None:
        points = self._points = self._kept()
        allowed = max(_MOST_MODELS * self.start.parameters.nbytes, _ALWAYS_ALLOWED_BYTES)
        while (
            len(points) > _MOST_POINTS or sum(p.numbers.nbytes for p in points.values()) > allowed
        ):
            self._held[self._held == (oldest := min(points))] = START
            del points[oldest]
