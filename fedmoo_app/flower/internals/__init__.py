"""All that fedmoo patches in Flower, or knows of it beyond its public API.

It was checked against the source of Flower `VERSION`. With any other version:

| part | what happens |
|---|---|
| pinning a site | it is refused, since that version may have other ways to run the server's code |
| fedmoo's SuperNode and SuperLink | Flower's own run in their place, with a warning |
| the limit on Ray's workers | the patch is left out, with a warning |
| prompt delivery on Ray, and lent cores | Flower polls, and each actor keeps to its own CPUs |
| fields, codes, names and log lines | they are used as they are, and the ServerApp warns |

To support a new version, check this package against its source and then change `VERSION`. Every
ClientApp imports this module, so it imports Flower's own modules only where they are needed.
"""

import os
import re
import sys
from importlib import metadata
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import print_now

if TYPE_CHECKING:
    from flwr.serverapp import Grid

VERSION = "1.42"

# Error codes: one that the ClientApp reports, and the SuperLink's replies for a message that it no
# longer has and for a node that has died.
CLIENT_APP_ERROR, MESSAGE_UNAVAILABLE, NODE_UNAVAILABLE = 2, 3, 5
# The SuperLink refuses a request that was signed further in its future or in its past.
MOST_SECONDS_AHEAD, MOST_SECONDS_BEHIND = 5, 305
# A SuperNode logs this once it is connected.
CONNECTED = "SuperNode ID:"
# The lines of `flwr run --stream` that come from Flower and not from the app.
BANNER = re.compile(
    r"\s*$|INFO\s*:|WARNING\s*:\s*Since flwr |Using SuperLink:"
    r"|\W*Successfully (started run|installed)|.*Manually terminating ClientAppActor"
)

LONG_POLL_PATH = "/v1/fleet/next"
# A node is online until this many of its heartbeat intervals have passed without a heartbeat.
HEARTBEAT_PATIENCE = 2
# The interval of fedmoo's SuperNode with fedmoo's SuperLink, and with Flower's own, whose nodes
# have 30 s. The SuperLink lists it with each node, so a ServerApp can tell how a node is connected.
LONG_POLL_HEARTBEAT, SHORT_POLL_HEARTBEAT = 36.0, 37.0
# fedmoo's SuperLink and SuperNode set this variable, and their apps inherit it.
LONG_POLL_VARIABLE = "FEDMOO_LONG_POLL"
UPLOAD_CHUNK_BYTES = 2**19

_PRIVACY_MODULES = (
    "flwr.serverapp.strategy.dp_",
    *(
        f"flwr.{app}.mod.{kind}"
        for app in ("client", "clientapp")
        for kind in ("localdp", "centraldp")
    ),
    "flwr.client.mod.secure_aggregation",
)
_PRIVACY_MODS = ("LocalDpMod", "fixedclipping_mod", "adaptiveclipping_mod")
_PRIVACY_ADVICE = (
    "cannot protect fedmoo's packed updates. Remove it, and set the keys privacy, epsilon, delta "
    "and clip, or secure-aggregation=true"
)


def check_version(consequence: str) -> bool:
    """Return whether Flower has the supported version, and warn of the `consequence` if not."""
    if found := _other_version():
        print_now(
            f"Warning: fedmoo supports Flower {VERSION}, but {found} is installed, so "
            f'{consequence}. To fix this, run: pip install "flwr=={VERSION}.*"'
        )
    return not found


def is_supported() -> bool:
    return not _other_version()


def require_version_for_pinning() -> None:
    if found := _other_version():
        raise FedmooError(f"this fedmoo can pin only Flower {VERSION}, and {found} is installed")


def _other_version() -> str:
    found = metadata.version("flwr")
    return "" if found.split(".")[:2] == VERSION.split(".") else found


def is_simulation(grid: "Grid") -> bool:
    """Return whether the run is on Flower's Ray engine, and not on SuperNodes."""
    return grid.run.primary_task_type == "flwr-simulation"


class NodeLink(NamedTuple):
    """How a SuperNode is connected, as the SuperLink lists it."""

    # When it last connected, which tells of a restart.
    connected: str
    # In seconds since the epoch.
    last_heartbeat: float
    heartbeat_interval: float

    @classmethod
    def of(cls, node: Any) -> "NodeLink":
        """A grid of the user's own may list less than Flower's."""
        interval, until = (getattr(node, key, 0) for key in ("heartbeat_interval", "online_until"))
        return cls(node.last_activated_at, until - HEARTBEAT_PATIENCE * interval, interval)

    @property
    def has_long_poll(self) -> bool:
        return self.heartbeat_interval == LONG_POLL_HEARTBEAT


def run_overrides(grid: "Grid") -> dict[str, object]:
    """Return what `--run-config` set."""
    return dict(getattr(grid.run, "override_config", ()))


def app_folder(grid: "Grid") -> Path | None:
    """Return where the ServerApp's process has unpacked the run's bundle, if there is one."""
    from flwr.common.config import get_project_dir

    run = grid.run
    if not getattr(run, "fab_hash", ""):
        return None
    return get_project_dir(run.fab_id, run.fab_version, run.fab_hash)


def refuse_flowers_privacy() -> None:
    """Flower's privacy wrappers and mods expect one array per layer, and not a packed update.

    They would crash or, worse, seem to succeed. A wrapper leaves no mark on what it wraps, so it
    can only be found among the callers.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_PRIVACY_MODULES):
            name = frame.f_code.co_qualname.partition(".")[0]
            raise FedmooError(f"Flower's {name} {_PRIVACY_ADVICE}.")
        frame = frame.f_back


def explained(reason: str) -> str:
    """Add advice to a node's error if it comes from a privacy mod that never called fedmoo."""
    name = next((name for name in _PRIVACY_MODS if name in reason), "")
    return f"Flower's {name} {_PRIVACY_ADVICE}" if name else reason


def limit_ray_workers(most: int) -> None:
    """Flower would fill a whole cluster with workers, and has no setting for their number."""
    if check_version("Flower may start a worker on every free core of the Ray cluster"):
        from flwr.simulation.ray_transport import ray_actor

        fitting = ray_actor.pool_size_from_resources
        patch(ray_actor, pool_size_from_resources=lambda needs: min(most, fitting(needs)))


def run_superlink() -> None:
    """Run `flower-superlink` in this process, with the long poll."""
    from flwr.superlink.cli import flower_superlink

    if check_version("sites poll this SuperLink, which costs them time and traffic"):
        from fedmoo_app.flower.internals.superlink import add_long_poll

        add_long_poll()
        os.environ[LONG_POLL_VARIABLE] = "1"
    flower_superlink()


def run_supernode(has_superexec: bool) -> None:
    """Run `flower-supernode` in this process, with fedmoo's connection."""
    from flwr.supernode.cli import flower_supernode

    if check_version("this SuperNode polls at Flower's own pace and recovers from fewer faults"):
        from fedmoo_app.flower.internals.supernode import SuperNode

        SuperNode(has_superexec).install()
        os.environ[LONG_POLL_VARIABLE] = "1"
    flower_supernode()


def upload_in_small_chunks() -> None:
    """The SuperLink abandons an upload after 180 s without a finished chunk.

    Flower sends two chunks of 5 MiB at a time, which needs an uplink of 470 kbit/s.
    """
    if is_supported() and "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE" not in os.environ:
        from flwr.app.message import array

        patch(array, FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE=UPLOAD_CHUNK_BYTES)


def patch(module: ModuleType, **replacements: object) -> None:
    """Raises AttributeError for a name that Flower lacks, so that no patch is silently lost."""
    for name, replacement in replacements.items():
        getattr(module, name)
        setattr(module, name, replacement)
