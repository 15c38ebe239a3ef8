"""What a client does to its update before the codec packs it."""

from collections.abc import Callable

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import ClientState
from fedmoo_app.strategies.codecs import Codec


class UpdateStep:
    """Sees the change in the parameters, never the buffers."""

    # The entries of the client's state that it writes.
    keeps: tuple[str, ...] = ()

    def prepare(self, update: Vector, state: ClientState) -> None:
        """Change `update` in place."""

    def sent(self, update: Vector, received: Callable[[], Vector], state: ClientState) -> None:
        """`update` went into the codec, and `received()` is what the server will decode."""


class ErrorFeedback(UpdateStep):
    """What a biased codec left out goes with the client's next update (Stich et al., 2018)."""

    keeps = ("residual",)

    def prepare(self, update: Vector, state: ClientState) -> None:
        if "residual" in state:
            update += state["residual"]

    def sent(self, update: Vector, received: Callable[[], Vector], state: ClientState) -> None:
        left_out = update - received()
        # A site would otherwise carry one overflow into every later round.
        state["residual"] = left_out if np.isfinite(left_out).all() else np.zeros_like(left_out)


def update_steps(codec: Codec) -> tuple[UpdateStep, ...]:
    """In the order in which they act."""
    return (ErrorFeedback(),) if codec.feeds_back else ()
