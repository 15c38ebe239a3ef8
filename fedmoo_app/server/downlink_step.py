"""The step of the downlink's lattice: a given one, or one that follows the run."""

import math

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.codecs.lattice import fineness, root_mean_square

# An automatic step is this many of the model's moves between two downloads of a client, but at
# most this share of its distance from the start. All are root mean squares.
_MOVES, _SHARE_OF_DISTANCE = 3.0, 0.3
_SAVED_SHARE_OF_DISTANCE = 0.15
_MEMORY = 0.8
# A change of step makes every client's next download longer, so it waits for a factor of this.
_SLACK = math.sqrt(2)


class DownlinkStep:
    """`staleness` is the mean number of rounds between a client's downloads."""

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

    def state(self) -> State:
        return {"step": self._step, "squared_move": self._squared_move, "distance": self._distance}

    def restore(self, state: State) -> None:
        self._step, self._distance = state["step"], state["distance"]
        self._squared_move = state["squared_move"]
