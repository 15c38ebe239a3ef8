"""Finds out what the strategy does with the replies, which decides how coarse they may be.

Averaging cancels unbiased rounding errors, but a median of sparse updates is zero, so coarse steps
wait until the server has been seen to average. If the replies cancel each other, as masked ones
do, the steps must follow their average and not their own size.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedmoo_app.codecs.arrays.rounding import History
from fedmoo_app.codecs.arrays.tensors import Floats, Record, rms, sum_of_squares

# An upload's step is this multiple of the change.
COARSE_UPLOADS, FINE_UPLOADS = 4.0, 0.7
# With few replies the step is this multiple of the root of their number, so that the noise in
# their mean has about half the energy of the change. Above all of it, training can diverge.
_ONE_UPLOAD = 1.8
# Replies cancel if their average is shorter than this share of that of independent ones.
_CANCELLED = 0.5
# The test uses so many replies, and so many values of each, or at least so many of each array.
_MOST_REPLIES, _VALUES, _LEAST_VALUES = 1000, 4096, 8


class Aggregation(NamedTuple):
    """What is known of the way in which a model was made from replies."""

    # The effective number of replies that were averaged, without noise. It is 0 if none were.
    replies: float = 0.0
    # Whether replies may yet turn out to cancel, and the share of them that was left if they did.
    may_cancel: bool = True
    remainder: float = 1.0

    @property
    def coarseness(self) -> float:
        if self.may_cancel or not self.replies:
            return FINE_UPLOADS * self.remainder
        return round(min(COARSE_UPLOADS, _ONE_UPLOAD * math.sqrt(self.replies)), 1)


class _Reply(NamedTuple):
    layout: int
    probe: Floats
    sketch: Floats | None


class AveragingTest:
    """Keeps a few values of each reply until the next model is known."""

    def __init__(self) -> None:
        self._replies: deque[_Reply] = deque(maxlen=_MOST_REPLIES)
        self._are_used = False

    def add(self, reply: Record, answered: History, sketch: Floats | None) -> None:
        if self._are_used:
            self._replies.clear()
            self._are_used = False
        if old := answered.samples:
            self._replies.append(_Reply(_layout(old), _probe(_samples(reply, old), old), sketch))

    def result(self, model: Record, past: History, before: Aggregation) -> Aggregation:
        """Regress the move on the replies, the last model and its move, and see if that is all."""
        self._are_used, old = True, past.samples
        layout = _layout(old)
        replies = [each for each in self._replies if each.layout == layout]
        if not replies:
            return before
        start = _probe({}, old).astype(float)
        move = _probe(_samples(model, old), old) - start
        earlier = _probe(past.moves, {name: 0 * each for name, each in old.items()})
        matrix = np.stack([start, earlier, *(each.probe - start for each in replies)], axis=1)
        weights = np.linalg.lstsq(matrix, move)[0]
        shares, changes = weights[2:], matrix[:, 2:]
        has_16_bits = any(model[n].form.kind.endswith("16") for n in old if n in model)
        largest = max(rms(start), rms(changes.ravel()))
        tolerance = 0.02 * rms(move) + (2**-8 if has_16_bits else 2**-21) * largest
        if (
            np.count_nonzero(changes.any(axis=1)) < 2 * len(weights)
            or rms(move - matrix @ weights) > tolerance
            or not shares.any()
        ):
            # The server may have added noise, and then nothing else of the replies may show.
            return Aggregation(may_cancel=False)
        averaged = float(np.abs(shares).sum() ** 2 / sum_of_squares(shares))
        pairs = zip(shares, replies, strict=True)
        sketches = np.array([w * each.sketch for w, each in pairs if each.sketch is not None])
        if before.may_cancel and sketches.any():
            left = math.sqrt(sum_of_squares(sketches.sum(axis=0)) / np.square(sketches).sum())
            if left < _CANCELLED:
                return Aggregation(averaged, may_cancel=True, remainder=max(left, 1e-5))
        return Aggregation(averaged, may_cancel=False)


def _layout(samples: Mapping[str, Floats]) -> int:
    return hash(tuple((name, len(each)) for name, each in samples.items()))


def _samples(record: Record, names: Mapping[str, Floats]) -> dict[str, Floats]:
    return {name: record[name].sample for name in names if name in record and record[name].size}


def _probe(samples: Mapping[str, Floats], otherwise: Mapping[str, Floats]) -> Floats:
    """Thin and join the samples of the tensors in `otherwise`, which stands in for any missing."""
    count, pieces = max(_LEAST_VALUES, _VALUES // len(otherwise)), []
    for name, other in otherwise.items():
        values = samples[name] if len(samples.get(name, ())) == len(other) else other
        pieces.append(values[:: len(values) // count | 1][:count])
    return np.asarray(np.nan_to_num(np.concatenate(pieces).clip(-1e30, 1e30)), np.float32)
