"""The communication cost model, shared by the planner and the ledger."""

from typing import Literal

Downlink = Literal["broadcast", "selected"]
MEGABYTE = 10**6


def receivers(n_ac: int, n_sc: int, downlink: Downlink) -> int:
    """How many clients download the model in one round."""
    return n_ac if downlink == "broadcast" else n_sc


def modelled_bits(n_ac: int, n_sc: int, parameters: int, rounds: int, downlink: Downlink) -> int:
    """(receivers + n_sc) * parameters * rounds * 32."""
    return (receivers(n_ac, n_sc, downlink) + n_sc) * parameters * rounds * 32
