"""Flower 1.42 serves its control API without authentication, on the SuperLink's one port."""

import contextlib
import ipaddress
from collections.abc import Iterable

import psutil

DANGER = "whoever reaches it can register a key or start a run, and so run code at every site"
_PROGRAMS = ("flower-superlink", "fedmoo_app.launch.eager_superlink")


def exposure_warnings(processes: Iterable[psutil.Process] | None = None) -> list[str]:
    """Of the SuperLinks among them that listen beyond loopback; by default, of this app's own."""
    warnings = []
    for process in psutil.Process().parents() if processes is None else processes:
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(_PROGRAMS) for word in process.cmdline()[:4]):
                warnings += [
                    f"Warning: the SuperLink's control API listens on {each.laddr.ip}, port "
                    f"{each.laddr.port}; {DANGER}. Use --host 127.0.0.1, behind the proxy."
                    for each in process.net_connections("tcp")
                    if each.status == psutil.CONN_LISTEN
                    and each.laddr
                    and not ipaddress.ip_address(each.laddr.ip).is_loopback
                ]
    return warnings
