"""What Flower and Ray may contact: this machine, and a Ray cluster that RAY_ADDRESS names."""

import os
import site
import socket
from pathlib import Path
from urllib.parse import urlsplit

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError

CONNECT_SECONDS = 10.0


def cluster_address() -> str:
    """Return the cluster's address, or an empty string if Ray is to start on this machine."""
    address = os.environ.get("RAY_ADDRESS", "")
    return "" if address == "local" else address


def require_reachable_cluster() -> None:
    """Fail early, since Ray itself retries a dead address for many minutes."""
    address = cluster_address()
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        # Ray resolves the forms that have no port, such as `auto`.
        if parts.hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise FedmooError(
            f"Cannot reach RAY_ADDRESS={address}: {error}. Start the cluster, or unset the variable"
            " to use this machine."
        ) from error


def offline_environment(private_home: Path) -> dict[str, str]:
    """Return the variables to set before Flower or Ray is imported or started.

    Flower sends telemetry and looks for updates. Ray looks up an outward-facing address and,
    even with usage statistics off, queries cloud metadata services unless
    ~/ray_bootstrap_config.yaml exists, so it gets a HOME that has one.
    """
    private_home.mkdir(parents=True, exist_ok=True)
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(private_home),
        # What lives under the real HOME stays where it is.
        locations.REAL_HOME: os.environ.get(locations.REAL_HOME) or str(Path.home()),
        "FEDMOO_HOME": str(locations.home()),
        "XDG_CACHE_HOME": str(locations.user_cache()),
        "PYTHONUSERBASE": site.getuserbase(),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # This keeps a worker from seeing GPUs that Ray did not grant it.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
        "PYTHONWARNINGS": ",".join(
            filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:Tip:FutureWarning"])
        ),
    }
    # Flower's processes talk HTTP to each other, which must not go through a proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    variables["no_proxy"] = variables["NO_PROXY"] = (
        exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1", "localhost"]))
    )
    token = Path(variables[locations.REAL_HOME], ".ray", "auth_token")
    if token.is_file() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    if not cluster_address():
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables
