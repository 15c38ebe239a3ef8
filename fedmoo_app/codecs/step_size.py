"""The step of the downlink's lattice: given, following the run, or steered by the bytes left."""

import bisect
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.codecs.lattice import fineness, likely_bits, root_mean_square

# An automatic step is this many of the model's moves between two downloads of a client, but at
# most this share of its distance from the start. All are root mean squares.
_MOVES, _SHARE_OF_DISTANCE = 3.0, 0.3
_SAVED_SHARE_OF_DISTANCE = 0.15
_MEMORY = 0.8
# A change of step makes every client's next download longer, so it waits for a factor of this.
_SLACK = math.sqrt(2)
# A steered step is a power of this, within these many octaves of the distance from the start.
_RUNG, _RUNGS_AN_OCTAVE, _OCTAVES = 2 ** (1 / 8), 8, (-13, 2)
# It stays while the downloads would be within this factor of their aim.
_STEERED_SLACK = 1.1
# The saved model of a steered run takes the bytes that are left, up to this fineness.
_FINEST_SAVED_SHARE = 0.02


class DownlinkStep:
    """`staleness` is the mean number of rounds between a client's downloads."""

    saved_is_steered = False

    def __init__(self, given: float, saved: float, staleness: float) -> None:
        self._given, self._given_saved, self._staleness = given, saved, staleness
        self._step = self._squared_move = self._distance = 0.0

    @property
    def value(self) -> float:
        return self._given or self._step

    @property
    def saved(self) -> float:
        """No training follows to make up for the saved model's rounding, so it may be finer."""
        if self._given_saved or self._given:
            return self._given_saved or self._given
        finest = _SAVED_SHARE_OF_DISTANCE * self._distance
        return self._step / math.ceil(self._step / finest) if finest else self._step

    def follow(self, start: Vector, before: Vector, after: Vector) -> None:
        if self._given or not (squared := root_mean_square(after - before) ** 2):
            return
        earlier = self._squared_move or squared
        self._squared_move = _MEMORY * earlier + (1 - _MEMORY) * squared
        self._distance = root_mean_square(after - start)
        moves = _MOVES * math.sqrt(self._staleness * self._squared_move)
        wanted = fineness(len(start)) * min(moves, _SHARE_OF_DISTANCE * self._distance)
        if wanted and not wanted / _SLACK <= self._step <= wanted * _SLACK:
            self._step = wanted

    def steer(self, way: Vector, bases: NDArray[Any], bits: float) -> None:
        """For a sample of the weights: their way from the start, and that of some held models."""

    def state(self) -> State:
        return {"step": self._step, "squared_move": self._squared_move, "distance": self._distance}

    def restore(self, state: State) -> None:
        self._step, self._distance = state["step"], state["distance"]
        self._squared_move = state["squared_move"]


class SteeredStep(DownlinkStep):
    def __init__(self, saved: float) -> None:
        super().__init__(0.0, saved, 1.0)
        self.saved_is_steered = not saved

    @property
    def saved(self) -> float:
        return self._given_saved or min(
            self._step or math.inf, _FINEST_SAVED_SHARE * self._distance
        )

    def follow(self, start: Vector, before: Vector, after: Vector) -> None:
        self._distance = root_mean_square(after - start)

    def steer(self, way: Vector, bases: NDArray[Any], bits: float) -> None:
        def bits_at(step: float) -> float:
            numbers = np.rint(way / step)
            changes = np.abs(numbers - np.rint(bases / step))
            whole = likely_bits(np.abs(numbers))
            return sum(min(likely_bits(each), whole) for each in changes) / len(changes)

        is_near = self._step and 1 / _STEERED_SLACK < bits_at(self._step) / bits < _STEERED_SLACK
        if self._distance and not is_near:
            middle = round(math.log(self._distance, _RUNG))
            rungs = range(*(middle + _RUNGS_AN_OCTAVE * octave for octave in _OCTAVES))
            found = bisect.bisect_left(rungs, True, key=lambda n: bits_at(_RUNG**n) <= bits)
            self._step = _RUNG ** (rungs.start + found)
