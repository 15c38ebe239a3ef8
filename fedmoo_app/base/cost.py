"""Units of cost, and the paper's cost formula. `traffic.py` counts all of a run's bytes."""

import math
from typing import Literal

Downlink = Literal["broadcast", "selected"]
MEGABYTE = 10**6


def receivers(n_ac: int, n_sc: int, downlink: Downlink) -> int:
    """How many clients download the model in one round."""
    return n_ac if downlink == "broadcast" else n_sc


def modelled_bits(n_ac: int, n_sc: int, parameters: int, rounds: int, downlink: Downlink) -> int:
    """(receivers + n_sc) * parameters * rounds * 32."""
    return (receivers(n_ac, n_sc, downlink) + n_sc) * parameters * rounds * 32


def rounded_up(amount: float) -> float:
    """Round up to three significant digits, for a limit that an error message suggests."""
    unit = 10.0 ** (math.floor(math.log10(amount)) - 2)
    return float(f"{(math.floor(amount / unit) + 1) * unit:.3g}")
