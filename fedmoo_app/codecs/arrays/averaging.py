"""Finds out what the strategy does with the replies, which decides how coarse they may be.

Averaging cancels unbiased rounding errors, but a median of sparse updates is zero, so coarse steps
wait until the server has been seen to average. If the replies cancel each other, as masked ones
do, the steps must follow their average and not their own size (see `masks.py`).
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedmoo_app.codecs.arrays.masks import CANCELLED, Noise, can_cancel, remainder
from fedmoo_app.codecs.arrays.rounding import History
from fedmoo_app.codecs.arrays.tensors import Floats, Record, rms, sum_of_squares

# An upload's step is this multiple of the change.
COARSE_UPLOADS, FINE_UPLOADS = 4.0, 0.7
# With few replies the step is this multiple of the root of their number, so that the noise in
# their mean has about half the energy of the change. Above all of it, training can diverge.
_ONE_UPLOAD = 1.8
# Steps do not follow a smaller share of the replies than this, for which float32 has the digits.
_LEAST_REMAINDER = 1e-5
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
    noise: Noise
    answered: Mapping[str, Floats]


class AveragingTest:
    """Keeps a few values of each reply until the next model is known."""

    def __init__(self) -> None:
        self._replies: deque[_Reply] = deque(maxlen=_MOST_REPLIES)
        self._are_used = False

    def add(self, reply: Record, answered: History, sketch: Floats | None, noise: Noise) -> None:
        if self._are_used:
            self._replies.clear()
            self._are_used = False
        if old := answered.samples:
            probe = _probe(_samples(reply, old), old)
            self._replies.append(_Reply(_layout(old), probe, sketch, noise, old))

    def has_spoiled_masks(self) -> bool:
        """Return whether the latest replies have masks that were rounded too coarsely."""
        return not self._are_used and _are_masked(list(self._replies), Noise.WHITE_AND_COARSE)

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
            if before.may_cancel and _are_masked(replies, Noise.WHITE):
                return Aggregation(remainder=_LEAST_REMAINDER)
            return Aggregation(may_cancel=False)
        averaged = float(np.abs(shares).sum() ** 2 / sum_of_squares(shares))
        sketches = {n: each.sketch for n, each in enumerate(replies) if each.sketch is not None}
        if before.may_cancel and sketches:
            left = remainder(shares[list(sketches)], list(sketches.values()))
            if left < CANCELLED:
                return Aggregation(averaged, may_cancel=True, remainder=max(left, _LEAST_REMAINDER))
        return Aggregation(averaged, may_cancel=False)


def _are_masked(replies: Sequence[_Reply], noise: Noise) -> bool:
    """Return whether a reply has at least this `noise`, and cancels with others.

    Updates can cancel too, near an optimum, but those are not white.
    """
    if not (white := next((each for each in replies if each.noise >= noise), None)):
        return False
    alike = [
        (e.probe, e.sketch) for e in replies if e.layout == white.layout and e.sketch is not None
    ]
    probes, sketches = zip(*alike, strict=True)
    return can_cancel(np.array(probes, float), _probe({}, white.answered).astype(float), sketches)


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
