"""Starts a private SuperLink, with its own port and home folder. It ends with the caller."""

import contextlib
import http.client
import os
import socket
import ssl
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tomli_w

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.handover import VARIABLE, Handover
from fedmoo_app.launch.isolation import offline_environment, require_reachable_cluster
from fedmoo_app.launch.keys import KeyFolder
from fedmoo_app.launch.staging import IMPORT_THIS_PACKAGE

START_SECONDS = 180.0
# Ray adds some 70 characters for its sockets, whose paths may have 103.
_LONGEST_RAY_FOLDER = 32
_PROGRAM = IMPORT_THIS_PACKAGE + (
    "from fedmoo_app.launch.eager_superlink import run_superlink\n\nrun_superlink()"
)


@dataclass(frozen=True)
class SuperLink:
    """`flwr` finds it as the default connection of `environment`."""

    environment: dict[str, str]
    handover: Handover
    address: str
    # This returns once the SuperLink answers.
    await_health: Callable[[], None] = lambda: None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fedmoo-", ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()


@contextlib.contextmanager
def private_superlink(
    scratch: Path, directory: Path, keys: KeyFolder | None = None
) -> Iterator[SuperLink]:
    """Apps run in `directory`. The scratch folder is removed along with the SuperLink.

    With `keys` it serves registered SuperNodes over TLS; without, it simulates nodes.
    """
    with starting_superlink(scratch, directory, keys) as superlink:
        superlink.await_health()
        yield superlink


@contextlib.contextmanager
def starting_superlink(
    scratch: Path,
    directory: Path,
    keys: KeyFolder | None = None,
    variables: Mapping[str, str] | None = None,
) -> Iterator[SuperLink]:
    """Start a SuperLink like `private_superlink`, without waiting until it answers."""
    if not keys:
        require_reachable_cluster()
    port, environment = free_port(), _environment(scratch) | dict(variables or {})
    address, trust = f"127.0.0.1:{port}", None
    connection: dict[str, object] = {"address": address, "insecure": True}
    command = ["flower-superlink", "--insecure", "--simulation"]
    if keys:
        connection = {"address": address, "root-certificates": str(keys.authority)}
        command = [
            *(sys.executable, "-P", "-c", _PROGRAM),
            *("--enable-supernode-auth", "--ssl-ca-certfile", str(keys.authority)),
            *("--ssl-certfile", str(keys.certificate), "--ssl-keyfile", str(keys.server_key)),
        ]
        trust = ssl.create_default_context(cafile=keys.authority)
    home = Path(environment["FLWR_HOME"])
    home.mkdir()
    config = {"superlink": {"default": "private", "private": connection}}
    (home / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    command += [
        *("--host", "127.0.0.1", "--port", str(port)),
        "--disable-runtime-dependency-installation",
    ]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        supervised(command, environment, directory, output, remove=scratch) as process,
    ):
        handover = Handover(scratch)

        def await_health() -> None:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(port, trust):
                if handover.should_stop():
                    raise KeyboardInterrupt
                if process.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    raise FedmooError(f"Flower's SuperLink did not start.\n{output.read()[-2000:]}")
                time.sleep(0.05)

        yield SuperLink(environment, handover, address, await_health)


@contextlib.contextmanager
def supervised(
    command: Sequence[str],
    environment: Mapping[str, str],
    directory: Path,
    output: IO[str] | int,
    remove: Path | None = None,
) -> Iterator["subprocess.Popen[str]"]:
    """Start a command whose descendants all end with the block, or with this process."""
    supervisor = Path(__file__).with_name("supervisor.py")
    # Leaving the block closes the supervisor's input and waits for it. In a session of its own,
    # Ctrl-C reaches the caller alone.
    with subprocess.Popen(
        [sys.executable, "-P", str(supervisor), str(remove or ""), *command],
        cwd=directory,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            assert process.stdin is not None
            process.stdin.close()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _environment(scratch: Path) -> dict[str, str]:
    environment = {**os.environ, **offline_environment(scratch / "home")}
    programs = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent)]
    environment |= {
        "PATH": os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)]),
        "FLWR_HOME": str(scratch / "flwr"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        VARIABLE: str(scratch),
    }
    # By default, Flower looks for work to start once a second.
    environment.setdefault("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "0.1")
    # Flower and Ray copy every message several times. For a large model, faulting in 4 KB pages
    # costs more than the copies, so glibc is asked for huge ones.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if not os.environ.get("RAY_ADDRESS"):
        # This also keeps Ray from joining a cluster that `ray start` left on this machine.
        short = len(str(scratch)) <= _LONGEST_RAY_FOLDER
        environment.setdefault("RAY_TMPDIR", str(scratch) if short else "/tmp")
        environment["RAY_ADDRESS"] = "local"
        # Flower's workers have an environment of their own, so none of these would be used.
        environment.setdefault("RAY_enable_worker_prestart", "0")
        environment.setdefault("RAY_prestart_worker_first_driver", "0")
    return environment


def _is_healthy(port: int, trust: ssl.SSLContext | None) -> bool:
    connection = (
        http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=trust)
        if trust
        else http.client.HTTPConnection("127.0.0.1", port, timeout=2)
    )
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False
