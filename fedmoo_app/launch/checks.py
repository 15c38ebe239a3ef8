"""Finds what would keep a site or a server from working. Only its own server is contacted."""

import contextlib
import http.client
import os
import socket
import ssl
import tomllib
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedmoo_app.base.errors import FedmooError, light_install_explained
from fedmoo_app.client.site.light import (
    check_own_terms,
    is_only_light,
    own_obstacle,
    refuse_if_only_light,
)
from fedmoo_app.client.site.site import Site
from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.flower import internals
from fedmoo_app.flower.exposure import DANGER, exposure_warnings
from fedmoo_app.launch import eager_superlink, eager_supernode, pinned
from fedmoo_app.launch.deployment import CONFIG_FOLDER, LINK_FILE, SITE_FILE
from fedmoo_app.launch.keys import KeyFolder
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.site_config import SiteConfig, parse_site_config
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.runs.light_sites import setting_that_plainly_needs_torch
from fedmoo_app.settings import parse_settings

_TIMEOUT_SECONDS, _RENEWAL_DAYS = 10, 30
# A signature ages while a poll is held, or while a chunk crosses a slow uplink.
_SECONDS_ON_THE_WAY = 90


class Finding(NamedTuple):
    subject: str
    is_fine: bool
    text: str


def check_site(folder: Path, run_config: Mapping[str, str]) -> Iterator[Finding]:
    folder, key = _installed(folder), None
    try:
        config = parse_site_config(_toml(folder / SITE_FILE))
    except FedmooError as error:
        yield Finding("node config", False, str(error))
    else:
        yield _tried("data", lambda: _data(config, run_config))
        path = KeyFolder(folder).site_key(config.name)
        try:
            key = _key(path)
        except FedmooError as error:
            yield Finding("key", False, str(error))
        else:
            yield Finding("key", True, f"{path} is a valid key")
    yield _tried("code", lambda: _pinning(folder))
    yield from _link(folder, key)


def check_server(folder: Path) -> Iterator[Finding]:
    warnings = exposure_warnings(psutil.process_iter())
    yield Finding("SuperLink", not warnings, " ".join(warnings) or "none listens beyond loopback")
    yield from _link(_installed(folder))


def _installed(folder: Path) -> Path:
    """Given a whole folder from `federation-setup`, return the part that gets installed."""
    return folder / "config" if (folder / "config" / LINK_FILE).is_file() else folder


def _tried(subject: str, check: Callable[[], str]) -> Finding:
    try:
        with light_install_explained():
            return Finding(subject, True, check())
    except FedmooError as error:
        return Finding(subject, False, str(error))


def _data(config: SiteConfig, run_config: Mapping[str, str]) -> str:
    settings = parse_settings(run_config)
    check_own_terms(config, settings.model)
    if is_light := is_only_light(config):
        refuse_if_only_light(config, setting_that_plainly_needs_torch(settings))
        options = ReadOptions(
            settings.input_kind, drop_columns=settings.drop_columns, table=settings.pick(TableKeys)
        )
        fixed = {"held_out": 0, "inherited": None, "is_agreed": False}
        for_site = settings.pick(DataSettings, options=options, **fixed)
    else:
        from fedmoo_app.runs.data_settings import data_settings

        for_site = data_settings(settings)
    site = Site(for_site, config, discreet=False)
    if is_light:
        host, schema = settings.pick(HostSettings), site.dataset.schema
        refuse_if_only_light(config, own_obstacle(host, config, site.objective, schema))
    card = site.card(settings.pick(HostSettings))
    return f"{card.size:,} samples for training in {config.data_path}"


def _key(path: Path) -> EllipticCurvePrivateKey:
    if not os.path.lexists(path):
        raise FedmooError(f"there is no {path}; the site's `name` must be that of its key")
    with _reading(path):
        key = load_ssh_private_key(path.read_bytes(), None)
    if not isinstance(key, EllipticCurvePrivateKey):
        raise FedmooError(f"{path} is not an ECDSA key, which Flower needs")
    return key


def _pinning(folder: Path) -> str:
    nodes = dict(_supernodes(folder / SITE_FILE))
    is_running_pinned = bool(nodes) and all(nodes.values())
    if not (is_running_pinned or _is_set_up_pinned(folder)):
        return "not pinned: its SuperNode runs whatever app the server sends"
    internals.require_version_for_pinning()
    if unpinned := [pid for pid, is_pinned in nodes.items() if not is_pinned]:
        raise FedmooError(f"its SuperNode, process {unpinned[0]}, is not pinned. {pinned.RESTART}")
    if is_running_pinned:
        return "pinned: the running SuperNode starts only the installed fedmoo"
    return "set up to be pinned; no SuperNode is running with this folder"


def _is_set_up_pinned(folder: Path) -> bool:
    """The systemd unit decides, whether or not it is installed. Without a unit, the link does."""
    name, programs = "fedmoo-supernode.service", folder / "pinned"
    units = (folder.absolute().parent / place / name for place in ("", "systemd/system"))
    if unit := next(filter(os.path.exists, units), None):
        with _reading(unit):
            text = unit.read_text(encoding="utf-8")
        is_marked = f"{CONFIG_FOLDER}/pinned:" in text
        if is_marked and eager_supernode.__name__ not in text:
            raise FedmooError(f"{name} must start {eager_supernode.__name__} to be pinned")
        return is_marked
    if os.path.lexists(programs) and not pinned.marks_as_pinned(programs):
        raise FedmooError(f"{programs}/flwr-clientapp is not a link to fedmoo-pinned-clientapp")
    return os.path.lexists(programs)


def _supernodes(config: Path) -> Iterator[tuple[int, bool]]:
    """Yield the id of each process that runs with this node config, and whether it is pinned."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = [part for word in process.cmdline() for part in word.split("=", 1)]
            named = (path for flag, path in pairwise(words) if flag == "--node-config")
            if os.path.realpath(config) in map(os.path.realpath, named):
                yield process.pid, any(map(_is_pinned, process.children(recursive=True)))


def _is_pinned(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return pinned.MODULE in process.cmdline()
    return False


def _link(folder: Path, key: EllipticCurvePrivateKey | None = None) -> Iterator[Finding]:
    authority = KeyFolder(folder).authority
    try:
        address = str(_toml(folder / LINK_FILE).get("address", ""))
        with _reading(authority):
            trust = ssl.create_default_context(cafile=authority)
        fleet, certificate = _ask(address, trust, "POST", "/v1/fleet/pull-messages")
        polled, _ = _ask(address, trust, "POST", internals.LONG_POLL_PATH)
        health, _ = _ask(address, trust, "GET", "/health")
        clock, registration = _clock(fleet.getheader("Date")), []
        # The SuperLink refuses a signature from a wrong clock before it looks at the key.
        if key and clock.is_fine and fleet.status == http.client.UNAUTHORIZED:
            registration = _registration(address, trust, key)
    except ssl.SSLCertVerificationError as error:
        problem = (
            f"{address} cannot be verified with {authority}: {error.verify_message.rstrip('.')}"
        )
        yield Finding("certificate", False, f"{problem}. The clock here says {_now():%F %T} UTC.")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "its host name cannot be resolved" if isinstance(error, socket.gaierror) else error
        yield Finding("connection", False, f"cannot reach {address} over TLS: {cause}")
    except FedmooError as error:
        yield Finding("connection", False, str(error))
    else:
        yield _connection(address, fleet.status, polled.status == http.client.BAD_REQUEST)
        yield _expiry(certificate)
        yield clock
        yield from registration
        is_open = health.status == http.client.OK
        exposed = (
            f"{address} is the SuperLink's own port, or a proxy that forwards every path; {DANGER}"
        )
        yield Finding(
            "control API", not is_open, exposed if is_open else f"not served at {address}"
        )


def _registration(
    address: str, trust: ssl.SSLContext, key: EllipticCurvePrivateKey
) -> list[Finding]:
    if not internals.is_supported():
        return [
            Finding("registration", True, f"not checked, as that needs Flower {internals.VERSION}")
        ]
    from fedmoo_app.flower.internals.connection import registration_request

    status = _ask(address, trust, "POST", *registration_request(key))[0].status
    if status == http.client.BAD_REQUEST:
        return [Finding("registration", True, "the server knows this site's key")]
    problem = f"the server answers with status {status} when it is asked about this site's key"
    if status == http.client.PRECONDITION_FAILED:
        problem = (
            "the server does not know this site's key. Its operator must run the server's "
            "install.sh with the site's .pub file, or `flwr supernode register` with that file"
        )
    return [Finding("registration", False, problem)]


def _ask(
    address: str,
    trust: ssl.SSLContext,
    method: str,
    path: str,
    body: bytes = b"",
    signature: Mapping[str, str] | None = None,
) -> tuple[http.client.HTTPResponse, x509.Certificate]:
    """Send a request that changes nothing on the server."""
    connection = http.client.HTTPSConnection(address, timeout=_TIMEOUT_SECONDS, context=trust)
    with contextlib.closing(connection):
        connection.request(
            method, path, body, {"Content-Type": "application/protobuf", **(signature or {})}
        )
        certificate = x509.load_der_x509_certificate(connection.sock.getpeercert(True) or b"")
        return connection.getresponse(), certificate


def _connection(address: str, status: int, has_long_poll: bool) -> Finding:
    if status == http.client.UNAUTHORIZED:
        advice = (
            ", but without the long poll, which saves time and traffic. For that, start "
            f"`python -P -m {eager_superlink.__name__}` in place of `flower-superlink`"
        ) * (not has_long_poll)
        return Finding("connection", True, f"a SuperLink answers at {address}{advice}")
    cause = "the proxy cannot reach the SuperLink" if status > 500 else "it is not a SuperLink"
    return Finding("connection", False, f"{address} answers with status {status}: {cause}")


def _expiry(certificate: x509.Certificate) -> Finding:
    end = certificate.not_valid_after_utc
    advice = "; renew it now" * ((end - _now()).days < _RENEWAL_DAYS)
    return Finding("certificate", True, f"the server's certificate is valid until {end:%F}{advice}")


def _clock(servers: str | None) -> Finding:
    try:
        # The header is cut to whole seconds.
        ahead = (_now() - parsedate_to_datetime(servers or "")).total_seconds() - 0.5
    except (ValueError, TypeError):
        return Finding("clock", False, "the server does not report its time")
    text = f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    if _SECONDS_ON_THE_WAY - internals.MOST_SECONDS_BEHIND < ahead < internals.MOST_SECONDS_AHEAD:
        return Finding("clock", True, text)
    return Finding("clock", False, f"{text}, so Flower may refuse it. Set both by NTP.")


def _now() -> datetime:
    return datetime.now(UTC)


def _toml(path: Path) -> dict[str, Any]:
    """Read a file by the same rules as Flower."""
    with _reading(path):
        text = path.read_bytes().decode()
        if text.startswith("\ufeff"):
            raise ValueError("Flower does not accept a byte order mark; save it as plain UTF-8")
        return tomllib.loads(text)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ssl.SSLError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise FedmooError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise FedmooError(f"cannot read {path}: {error.strerror}") from None
