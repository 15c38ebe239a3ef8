"""The step size of the downlink's lattice: fixed, adapted to training, or set by a bit rate.

Every distance here is a root mean square over the parameters.
"""

import bisect
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Vector
from fedmoo_app.codecs.lattice import fineness, likely_bits, root_mean_square

# An adaptive step is this multiple of the model's movement between two downloads of a receiver,
# but at most this share of the model's distance from the origin.
_MOVES, _SHARE_OF_DISTANCE = 3.0, 0.3
_FINAL_SHARE_OF_DISTANCE = 0.15
# The decay of the moving average of the squared movement.
_DECAY = 0.8
# A new step lengthens every receiver's next download, so the step changes only by this factor.
_HYSTERESIS = math.sqrt(2)
# Under rate control the step is a power of this ratio, within these octaves of the distance.
_RATIO, _POWERS_PER_OCTAVE, _OCTAVES = 2 ** (1 / 8), 8, (-13, 2)
# That step is kept while the bit rate stays within this factor of its target.
_RATE_TOLERANCE = 1.1
# Under rate control the final step starts at this share of the distance, and grows to fit a budget.
_FINEST_FINAL_SHARE = 0.02


class StepSize:
    """Uses the `fixed` step, or adapts to the model's movement if that is 0.

    `final` fixes the step of the last model alone. `staleness` is the mean number of rounds between
    two downloads of one receiver.
    """

    # True if the final model gets whatever step the remaining bytes allow.
    final_fits_budget = False

    def __init__(self, fixed: float = 0.0, final: float = 0.0, staleness: float = 1.0) -> None:
        self._fixed, self._fixed_final, self._staleness = fixed, final, staleness
        self._step = self._squared_move = self._distance = 0.0

    @property
    def value(self) -> float:
        return self._fixed or self._step

    @property
    def final(self) -> float:
        """No later round corrects the final model's rounding error, so its step may be finer."""
        if self._fixed_final or self._fixed:
            return self._fixed_final or self._fixed
        finest = _FINAL_SHARE_OF_DISTANCE * self._distance
        return self._step / math.ceil(self._step / finest) if finest else self._step

    def observe(self, origin: Vector, before: Vector, after: Vector) -> None:
        if self._fixed or not (squared := root_mean_square(after - before) ** 2):
            return
        earlier = self._squared_move or squared
        self._squared_move = _DECAY * earlier + (1 - _DECAY) * squared
        self._distance = root_mean_square(after - origin)
        moves = _MOVES * math.sqrt(self._staleness * self._squared_move)
        wanted = fineness(len(origin)) * min(moves, _SHARE_OF_DISTANCE * self._distance)
        if wanted and not wanted / _HYSTERESIS <= self._step <= wanted * _HYSTERESIS:
            self._step = wanted

    def target_rate(self, offset: Vector, references: NDArray[Any], bits: float) -> None:
        """Aim at `bits` per weight. Only a `RateControlledStep` responds.

        `offset` is a sample of the model minus the origin, and each row of `references` is the
        same sample of a model that some receivers have.
        """

    def state(self) -> dict[str, Any]:
        return {"step": self._step, "squared_move": self._squared_move, "distance": self._distance}

    def restore(self, state: dict[str, Any]) -> None:
        self._step, self._distance = state["step"], state["distance"]
        self._squared_move = state["squared_move"]


class RateControlledStep(StepSize):
    """Takes the finest step at which the deltas are expected to meet a target bit rate."""

    def __init__(self, final: float = 0.0) -> None:
        super().__init__(final=final)
        self.final_fits_budget = not final

    @property
    def final(self) -> float:
        return self._fixed_final or min(
            self._step or math.inf, _FINEST_FINAL_SHARE * self._distance
        )

    def observe(self, origin: Vector, before: Vector, after: Vector) -> None:
        self._distance = root_mean_square(after - origin)

    def target_rate(self, offset: Vector, references: NDArray[Any], bits: float) -> None:
        def bits_at(step: float) -> float:
            coordinates = np.rint(offset / step)
            deltas = np.abs(coordinates - np.rint(references / step))
            from_origin = likely_bits(np.abs(coordinates))
            return sum(min(likely_bits(each), from_origin) for each in deltas) / len(deltas)

        is_near = self._step and 1 / _RATE_TOLERANCE < bits_at(self._step) / bits < _RATE_TOLERANCE
        if self._distance and not is_near:
            middle = round(math.log(self._distance, _RATIO))
            powers = range(*(middle + _POWERS_PER_OCTAVE * octave for octave in _OCTAVES))
            found = bisect.bisect_left(powers, True, key=lambda n: bits_at(_RATIO**n) <= bits)
            self._step = _RATIO ** (powers.start + found)
