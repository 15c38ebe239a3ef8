"""From the bytes that reach a client to the model's weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.held_models import HeldModels, LacksError
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.strategies.update_path import UpdatePath


def downloaded(download: NDArray[Any], path: UpdatePath, held: HeldModels | None) -> Vector:
    """Raises LacksError or ValueError, for `unreadable`."""
    if held and download.dtype == np.uint8:
        return held.rebuilt(download, path.buffers)
    return path.downloaded(download)


def unreadable(client: int, error: LacksError | ValueError) -> Reply:
    if isinstance(error, LacksError):
        return Reply(client, lacks=error.what)
    return Reply(client, failure=f"it cannot decode the model: {error}")


def failed_reply(client: int, error: Exception) -> Reply:
    kind = "" if isinstance(error, FedmooError) else f"{type(error).__name__}: "
    return Reply(client, failure=f"{kind}{error}")
