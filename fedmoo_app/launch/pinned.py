"""A pinned site runs the installed fedmoo, whatever app the server sends.

A SuperNode starts a SuperExec, which starts one of several programs for each message, as the server
chooses. Here each of the two can start only the next role of this module, whichever program it
names, and PATH has no say. The last role runs the installed ClientApp, and never unpacks the
server's.

Flower has no options for this, so names within it are replaced.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.plugins import TRUSTED_MODULES

MODULE = "fedmoo_app.launch.pinned"
# The release whose source was read for every way to the server's code. Another may have more.
FLOWER = "1.42"
RESTART = (
    "Restart it (systemctl restart fedmoo-supernode). If it was set up by hand, start "
    "`python -P -m fedmoo_app.launch.eager_supernode` in place of `flower-supernode`, with a link "
    "from flwr-clientapp to fedmoo-pinned-clientapp on its PATH."
)


def check_flower() -> None:
    if (found := metadata.version("flwr")).split(".")[:2] != FLOWER.split("."):
        raise FedmooError(f"this fedmoo can pin only Flower {FLOWER}, and {found} is installed")


def pin_supernode() -> None:
    """Before Flower's SuperNode starts in this process."""
    from flwr.supernode import start_client_internal

    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--isolation", default="subprocess")
    if parser.parse_known_args()[0].isolation != "subprocess":
        raise FedmooError("a pinned SuperNode must start its own SuperExec; leave out --isolation")
    _start_only("superexec", start_client_internal)


def main() -> None:
    """`fedmoo-pinned-clientapp`. A link to it marks a site as pinned.

    Only a SuperNode that has missed the mark starts it, and that one would run other programs too.
    """

    def refuse(**_: object) -> NoReturn:
        raise FedmooError(f"This site's SuperNode should be pinned, but is not. {RESTART}")

    _answer_with(refuse)


def _superexec() -> None:
    from flwr.supercore.cli import flower_superexec
    from flwr.supercore.superexec.executor import subprocess_executor

    _start_only("clientapp", subprocess_executor)
    flower_superexec()


def _clientapp() -> None:
    os.environ.setdefault(TRUSTED_MODULES, "")
    # A model that the server names would bring its pickles and configuration from the hub.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    from fedmoo_app.client_app import app

    _answer_with(app)


def _start_only(role: str, starter: ModuleType) -> None:
    def start(command: Sequence[str], **options: Any) -> object:
        # -P keeps the working directory off the import path.
        return subprocess.Popen([sys.executable, "-P", "-m", MODULE, role, *command[1:]], **options)

    _replace(starter, subprocess=SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))


def _answer_with(app: Callable[..., object]) -> None:
    from flwr.supernode.cli import flwr_clientapp
    from flwr.supernode.runtime import run_clientapp

    _replace(
        run_clientapp,
        install_from_fab=lambda *_, **__: None,
        install_app_dependencies=_refuse_dependencies,
        get_load_client_app_fn=lambda **_: lambda *_: app,
    )
    flwr_clientapp()


def _replace(module: ModuleType, **replacements: object) -> None:
    """With another Flower, or without one of the names, this fails and nothing runs."""
    check_flower()
    for name, replacement in replacements.items():
        getattr(module, name)
        setattr(module, name, replacement)


def _refuse_dependencies(*_: object, **__: object) -> NoReturn:
    raise FedmooError("A pinned site installs nothing that an app asks for.")


if __name__ == "__main__":
    {"superexec": _superexec, "clientapp": _clientapp}[sys.argv.pop(1)]()
