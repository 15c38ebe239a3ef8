"""Bounding what one client or sample adds, and finding that bound (Andrew et al., 2021)."""

import math
from typing import NamedTuple

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.norms import length_of
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.layout import Layout, Role
from fedmoo_app.protocol.protection import Noising

# Of the accounted 1 / noise^2, this share pays for an adaptive clip's count.
COUNT_SHARE = 0.05
_RATE, _EARLY_RATE = 0.2, 3.0
# So that rounding to float32 leaves a shortened vector within its bound.
_JUST_UNDER = 1 - 1e-6


class Deviations(NamedTuple):
    """Of the noise in a sum, and in a count to which each adds plus or minus a half."""

    total: float
    count_: float


def deviations(noising: Noising) -> Deviations:
    """The two together are one Gaussian step with the accounted multiplier."""
    noise = noising.noise_multiplier
    if not noising.is_adaptive:
        return Deviations(noise * noising.clip, 0.0)
    total = noise * noising.clip / math.sqrt(1 - COUNT_SHARE)
    return Deviations(total, 0.5 * noise / math.sqrt(COUNT_SHARE))


def shortened(vector: Vector, bound: float) -> Vector:
    """One that is not finite becomes zeros, since a failure would tell of the data too."""
    length = length_of(vector)
    if length <= bound:
        return vector
    if not math.isfinite(length):
        return np.zeros_like(vector)
    return vector * np.float32(_JUST_UNDER * bound / length)


def refuse_running_statistics(privacy: str, model: str, layout: Layout) -> None:
    """Buffers travel beside the clipped parameters. The server and each client check this."""
    if privacy and layout.buffers:
        problem = (
            f"has running statistics, which privacy={privacy} cannot protect. Take GroupNorm or "
            "LayerNorm, trainable=head or personalise=batchnorm"
        )
        raise SettingError("model", model, problem, "resnet18-gn")


def usual_weight(layout: Layout) -> float:
    """The size of an initial weight. Noise that adds up to more than this wipes out the model."""
    units = sum(entry.shape[0] for entry in layout.having(Role.SHARED) if len(entry.shape) > 1)
    return math.sqrt(max(1, units) / layout.parameters)


def next_clip(clip: float, share_within: float, server_round: int) -> float:
    """Towards the median length. The first steps are long, as the start is a guess."""
    rate = max(_RATE, _EARLY_RATE / (server_round + 1))
    return min(max(clip * math.exp(rate * (0.5 - min(max(share_within, 0), 1))), 1e-9), 1e6)
