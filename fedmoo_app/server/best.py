"""The model with the lowest pooled validation loss so far."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.records.checkpoint import State


@dataclass(frozen=True)
class BestModel:
    """`download` is the model as its scorers got it, so a downlink codec may have packed it.

    Of two classes, `ranks` are the validation samples', from which any threshold rule can choose.
    """

    server_round: int
    loss: float
    download: NDArray[Any]
    ranks: bytes

    def state(self, held: State) -> State:
        """Weights that are among the checkpoint's `held` ones are only named."""
        same = (name for name, each in held.items() if each is self.download)
        ranks = np.frombuffer(self.ranks, np.uint8)
        return vars(self) | {"download": next(same, self.download), "ranks": ranks}

    @classmethod
    def restored(cls, state: State, held: State) -> "BestModel":
        download = state["download"]
        download = held[download] if isinstance(download, str) else download
        return cls(state["server_round"], state["loss"], download, state["ranks"].tobytes())
