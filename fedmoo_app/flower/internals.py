"""All that fedmoo patches in Flower, or knows of it beyond its public API.

It was checked against the source of Flower `VERSION`. With any other version:

| part | what happens |
|---|---|
| pinning a site | it is refused, since that version may have other ways to run the server's code |
| quicker polling, and the limit on Ray's workers | the patch is left out, with a warning |
| fields, codes, names and log lines | they are used as they are, and the ServerApp warns |

To support a new version, check everything here against its source and then change `VERSION`. Light
sites import this module, so Flower's own modules are imported only where they are needed.
"""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import print_now

if TYPE_CHECKING:
    from flwr.serverapp import Grid

VERSION = "1.42"

# Error codes: one that the ClientApp reports, and the SuperLink's reply for a node that has died.
CLIENT_APP_ERROR, NODE_UNAVAILABLE = 2, 5
# The SuperLink refuses a request that was signed further in its future or in its past.
MOST_SECONDS_AHEAD, MOST_SECONDS_BEHIND = 5, 305
# A SuperNode logs this once it is connected.
CONNECTED = "SuperNode ID:"
# The lines of `flwr run --stream` that come from Flower and not from the app.
BANNER = re.compile(
    r"\s*$|INFO\s*:|WARNING\s*:\s*Since flwr |Using SuperLink:"
    r"|\W*Successfully (started run|installed)|.*Manually terminating ClientAppActor"
)

_EAGER_SECONDS, _EAGER_PAUSE, _LOCAL_PAUSE = 10.0, 0.3, 0.05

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


def require_version_for_pinning() -> None:
    if found := _other_version():
        raise FedmooError(f"this fedmoo can pin only Flower {VERSION}, and {found} is installed")


def _other_version() -> str:
    found = metadata.version("flwr")
    return "" if found.split(".")[:2] == VERSION.split(".") else found


def is_simulation(grid: "Grid") -> bool:
    """Return whether the run is on Flower's Ray engine, and not on SuperNodes."""
    return grid.run.primary_task_type == "flwr-simulation"


def run_overrides(grid: "Grid") -> dict[str, object]:
    """Return what `--run-config` set."""
    return dict(getattr(grid.run, "override_config", ()))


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
        _replace(ray_actor, pool_size_from_resources=lambda needs: min(most, fitting(needs)))


class EagerPolling:
    """Replaces the `time` module in a SuperNode's main loop.

    Flower sleeps for 3 s whenever it finds no message, as it does after every reply, and has no
    setting for that. This polls more often for a while after each message. An idle node keeps
    Flower's pace, since each poll costs traffic.
    """

    def __init__(self) -> None:
        self._worked_at = -math.inf

    def sleep(self, seconds: float) -> None:
        # With a pause under 1 s, the loop is waiting for the node's own ClientApp.
        if seconds < 1:
            self._worked_at, seconds = time.monotonic(), _LOCAL_PAUSE
        elif time.monotonic() < self._worked_at + _EAGER_SECONDS:
            seconds = _EAGER_PAUSE
        time.sleep(seconds)

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


def run_supernode() -> None:
    """Run `flower-supernode` in this process, with eager polling."""
    from flwr.supernode.cli import flower_supernode

    if check_version("this SuperNode polls at Flower's own pace and rounds take longer"):
        from flwr.supernode import start_client_internal

        _replace(start_client_internal, time=EagerPolling())
    flower_supernode()


def pin_supernode(superexec: Sequence[str]) -> None:
    """Make a SuperNode in this process start the command `superexec`, and no other program."""
    require_version_for_pinning()
    from flwr.supernode import start_client_internal

    _start_only(superexec, start_client_internal)


def run_pinned_superexec(clientapp: Sequence[str]) -> None:
    """Run `flower-superexec`, which starts the command `clientapp` for every type of task."""
    require_version_for_pinning()
    from flwr.supercore.cli import flower_superexec
    from flwr.supercore.superexec.executor import subprocess_executor

    _start_only(clientapp, subprocess_executor)
    flower_superexec()


def run_pinned_clientapp(app: Callable[..., object]) -> None:
    """Run `flwr-clientapp` with `app`. The server's bundle is neither unpacked nor installed."""
    require_version_for_pinning()
    from flwr.supernode.cli import flwr_clientapp
    from flwr.supernode.runtime import run_clientapp

    def refuse_dependencies(*_: object, **__: object) -> NoReturn:
        raise FedmooError("A pinned site installs nothing that an app asks for.")

    _replace(
        run_clientapp,
        install_from_fab=lambda *_, **__: None,
        install_app_dependencies=refuse_dependencies,
        get_load_client_app_fn=lambda **_: lambda *_: app,
    )
    flwr_clientapp()


def _start_only(program: Sequence[str], starter: ModuleType) -> None:
    def start(command: Sequence[str], **options: Any) -> object:
        return subprocess.Popen([*program, *command[1:]], **options)

    _replace(starter, subprocess=SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))


def _replace(module: ModuleType, **replacements: object) -> None:
    """Raises AttributeError for a name that Flower lacks, so that no patch is silently lost."""
    for name, replacement in replacements.items():
        getattr(module, name)
        setattr(module, name, replacement)
