"""Patches that let a site's processes start only the installed fedmoo."""

import subprocess
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.internals import patch, require_version_for_pinning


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

    patch(
        run_clientapp,
        install_from_fab=lambda *_, **__: None,
        install_app_dependencies=refuse_dependencies,
        get_load_client_app_fn=lambda **_: lambda *_: app,
    )
    flwr_clientapp()


def _start_only(program: Sequence[str], starter: ModuleType) -> None:
    def start(command: Sequence[str], **options: Any) -> object:
        return subprocess.Popen([*program, *command[1:]], **options)

    patch(starter, subprocess=SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))
