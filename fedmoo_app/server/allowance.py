"""What a budget sets aside for a round before anyone is asked."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.strategies.update_path import UpdatePath

# Uploads seldom grow faster from round to round, so a cap seldom makes one coarser.
_HEADROOM = 1.25


class Allowance(NamedTuple):
    """`spare_bytes` are left once the run's needs are met. Without a budget, no `demand` binds."""

    upload_cap: int
    spare_bytes: float
    demand: Demand | None = None
    upload_coarseness: float = 0.0
    # Those that the round can afford, if money or time is limited.
    clients: Clients | None = None


class UploadSizes:
    """How long the next uploads will be. A codec that cannot keep to a cap may take its worst."""

    def __init__(self, path: UpdatePath) -> None:
        self._path = path
        self.expected = path.usual_nbytes if path.codec.coarsens else path.nbytes

    def allowance(self, demand: Demand, surplus: float) -> Allowance:
        """Up to half of what the budget has beyond the `expected` needs goes to raising the cap."""
        room = self._path.nbytes - self.expected
        more = int(min(room, surplus / 2 / max(1, demand.uploads)))
        return Allowance(self.expected + more, surplus - more * demand.uploads, demand)

    def note(self, lengths: Iterable[int]) -> None:
        """Of a round's sound uploads."""
        if self._path.codec.coarsens and (longest := max(lengths, default=0)):
            self.expect(_HEADROOM * (longest - 4 * self._path.buffers))

    def expect(self, nbytes: float) -> None:
        """Beside the buffers."""
        expected = 4 * self._path.buffers + math.ceil(nbytes)
        self.expected = min(max(expected, self._path.least_cap), self._path.nbytes)

    def state(self) -> State:
        return {"expected": self.expected}

    def restore(self, state: State) -> None:
        self.expected = state.get("expected", self.expected)
