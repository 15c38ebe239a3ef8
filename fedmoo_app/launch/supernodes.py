"""Starts a secured SuperLink and one SuperNode per site on loopback. They end with the caller."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tomli_w

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.internals import CONNECTED
from fedmoo_app.launch.keys import KeyFolder
from fedmoo_app.launch.staging import IMPORT_THIS_PACKAGE
from fedmoo_app.launch.superlink import (
    START_SECONDS,
    SuperLink,
    free_port,
    private_superlink,
    supervised,
)
from fedmoo_app.records.site_config import SiteConfig

_PROGRAM = IMPORT_THIS_PACKAGE + "from fedmoo_app.launch.eager_supernode import main\n\nmain()"

# A proxy takes the SuperLink's address, and yields its own address for the sites to use.
Proxy = Callable[[str, KeyFolder], contextlib.AbstractContextManager[str]]


@contextlib.contextmanager
def local_federation(
    scratch: Path,
    directory: Path,
    sites: Sequence[SiteConfig],
    proxy: Proxy | None = None,
    programs: Path | None = None,
) -> Iterator[SuperLink]:
    """Yields once every site is connected. Apps run in `directory`.

    The sites look in `programs` before their PATH.
    """
    keys = KeyFolder(scratch / "keys")
    # Files are numbered, since a site's name may not be a valid file name.
    numbered = {str(number): site for number, site in enumerate(sites)}
    keys.complete(["127.0.0.1"], list(numbered))
    with contextlib.ExitStack() as stack:
        superlink = stack.enter_context(private_superlink(scratch, directory, keys))
        address = (
            stack.enter_context(proxy(superlink.address, keys)) if proxy else superlink.address
        )
        started = []
        for number, site in numbered.items():
            _register(superlink, keys.public_key(number), scratch)
            folder = scratch / "nodes" / number
            node = _supernode(address, keys.authority, keys.site_key(number), site, folder)
            # Nodes that shared a home would unpack the app over each other.
            environment = {**superlink.environment, "FLWR_HOME": str(folder)}
            if programs:
                environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
            output = stack.enter_context((folder / "log").open("w"))
            process = stack.enter_context(supervised(node, environment, directory, output, folder))
            started.append((site.name, process, (folder / "log").open(errors="replace")))
            stack.callback(started[-1][2].close)
        deadline = time.monotonic() + START_SECONDS
        for name, process, log in started:
            printed = ""
            while CONNECTED not in (printed := printed + log.read()):
                if process.poll() is not None or time.monotonic() > deadline:
                    printed += log.read()
                    raise FedmooError(
                        f"The SuperNode of {name!r} did not start.\n{printed[-2000:]}"
                    )
                time.sleep(0.1)
        yield superlink


def _register(superlink: SuperLink, public_key: Path, directory: Path) -> None:
    command = ["flwr", "supernode", "register", str(public_key)]
    with supervised(command, superlink.environment, directory, subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
    if process.returncode:
        raise FedmooError(f"Flower did not register a site's key.\n{printed[-2000:]}")


def _supernode(
    address: str, authority: Path, key: Path, site: SiteConfig, folder: Path
) -> list[str]:
    """Write the node's config, and return its command."""
    folder.mkdir(parents=True)
    config = site.model_dump(by_alias=True, exclude_none=True)
    (folder / "site.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    return [
        *(sys.executable, "-P", "-c", _PROGRAM, "--superlink", address),
        *("--host", "127.0.0.1", "--port", str(free_port())),
        *("--root-certificates", str(authority), "--auth-supernode-private-key", str(key)),
        *("--node-config", str(folder / "site.toml")),
    ]
