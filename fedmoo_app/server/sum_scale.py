"""The step, the reach and the bits of a masked sum."""

import math

from fedmoo_app.codecs import Codec
from fedmoo_app.privacy.masks import Figures
from fedmoo_app.protocol.protection import Masking
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort

# A client's step, in root mean squares of its update: under `float32`, and under `lattice`.
_FINE, _COARSE = 1 / 8, 1.0
# In the clients' mean largest value of the last round.
_REACH = 4.0
_MOST_BITS = 32


class SumScale:
    """It follows the means of the last round that counted, and the first round guesses."""

    def __init__(self, codec: Codec, parameters: int) -> None:
        self._codec, self._parameters = codec, parameters
        self._root_mean_square, self._largest = 1e-3, 0.5

    def masking(self, cohort: Cohort, clip: float) -> Masking:
        """For all but the peers and the weight. Within it, no sum of honest clients overflows.

        Under a client's `clip` only that may decide, since the means have no noise.
        """
        count, weight = len(cohort), math.fsum(cohort.values())
        coarseness = _COARSE if self._codec.coarsens else _FINE
        step, reach = (
            self._codec.step or coarseness * self._root_mean_square,
            _REACH * self._largest,
        )
        if clip:
            # Rounding lengthens an update, which must then shrink back into the clip.
            step, reach = coarseness * clip / math.sqrt(self._parameters), clip
        # Each client rounds by less than one step, and float32 by far less.
        slack = 2 * count
        step = max(step * weight / count, reach * weight / (2 ** (_MOST_BITS - 1) - 2 * slack))
        largest = math.ceil(reach * weight / step * (1 + 1e-6)) + count
        return Masking({}, 0.0, reach, step, min(_MOST_BITS, largest.bit_length() + 1))

    def note(self, means: Figures) -> None:
        if means.root_mean_square > 1e-9 and means.largest > 1e-9:
            self._root_mean_square, self._largest = means.root_mean_square, means.largest

    def state(self) -> State:
        return {"means": [self._root_mean_square, self._largest]}

    def restore(self, state: State) -> None:
        self._root_mean_square, self._largest = state["means"]
