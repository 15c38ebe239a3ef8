"""A pinned site runs the installed fedmoo, whatever app the server sends.

A SuperNode starts a SuperExec, which starts a program of the server's choice for each message. On a
pinned site each of the two can start only the next role of this module, whichever program it names
and whatever is on PATH. The last role runs the installed ClientApp, and never unpacks the server's.
Flower has no options for this, so it takes the patches in `flower/internals/pinning.py`.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.plugins import TRUSTED_MODULES
from fedmoo_app.flower.internals import pinning

MODULE = "fedmoo_app.launch.pinned"
RESTART = (
    "Restart it (systemctl restart fedmoo-supernode). If it was set up by hand, start "
    "`python -P -m fedmoo_app.launch.eager_supernode` in place of `flower-supernode`, with a link "
    "from flwr-clientapp to fedmoo-pinned-clientapp on its PATH."
)
_PINNED_FOLDER = Path("/etc/fedmoo/pinned")


def marks_as_pinned(folder: Path) -> bool:
    """Return whether this folder on a SuperNode's PATH marks it as pinned.

    A broken link counts, and so does the systemd unit's folder even if the link is missing.
    """
    target = Path(os.path.realpath(folder / "flwr-clientapp"))
    return folder == _PINNED_FOLDER or target.name == "fedmoo-pinned-clientapp"


def has_own_superexec() -> bool:
    """Return whether this process's options make a SuperNode start its own SuperExec."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--isolation", default="subprocess")
    return bool(parser.parse_known_args()[0].isolation == "subprocess")


def pin_supernode() -> None:
    """Call this before Flower's SuperNode starts in this process."""
    if not has_own_superexec():
        raise FedmooError("a pinned SuperNode must start its own SuperExec; leave out --isolation")
    pinning.pin_supernode(_command("superexec"))


def main() -> None:
    """The `fedmoo-pinned-clientapp` command. A link to it marks a site as pinned.

    Only a SuperNode that has ignored the mark ever starts it. Such a node would run other programs
    too, so the command refuses every message.
    """

    def refuse(**_: object) -> NoReturn:
        raise FedmooError(f"This site's SuperNode should be pinned, but is not. {RESTART}")

    pinning.run_pinned_clientapp(refuse)


def _superexec() -> None:
    pinning.run_pinned_superexec(_command("clientapp"))


def _clientapp() -> None:
    os.environ.setdefault(TRUSTED_MODULES, "")
    # A model that the server names would bring its pickles and configuration from the hub.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    from fedmoo_app.client_app import app

    pinning.run_pinned_clientapp(app)


def _command(role: str) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", MODULE, role]


if __name__ == "__main__":
    {"superexec": _superexec, "clientapp": _clientapp}[sys.argv.pop(1)]()
