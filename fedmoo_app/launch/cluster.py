"""The Ray cluster that the user names in RAY_ADDRESS."""

import os
import socket
from urllib.parse import urlsplit

from fedmoo_app.base.errors import FedmooError

CONNECT_SECONDS = 10.0


def cluster_address() -> str:
    """Empty when Ray is to start on this machine."""
    address = os.environ.get("RAY_ADDRESS", "")
    return "" if address == "local" else address


def require_reachable_cluster() -> None:
    """Ray itself retries a dead address for many minutes."""
    address = cluster_address()
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        # Forms without a port, such as `auto`, are Ray's to resolve.
        if parts.hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise FedmooError(
            f"Cannot reach RAY_ADDRESS={address}: {error}. Start the cluster, or unset the variable"
            " to use this machine."
        ) from error
