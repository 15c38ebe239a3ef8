"""The environment in which Flower and Ray talk to this machine only."""

import os
import site
from pathlib import Path

from fedmoo_app.base import locations
from fedmoo_app.launch.cluster import cluster_address


def offline_environment(private_home: Path) -> dict[str, str]:
    """The variables to set before Flower or Ray is imported or started.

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
        # Keeps hiding the GPUs that Ray did not grant.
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
