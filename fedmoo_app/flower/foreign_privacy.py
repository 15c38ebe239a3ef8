"""Flower's own privacy wrappers and mods expect one array a layer. On fedmoo's packed updates
they crash or, worse, seem to succeed.
"""

import sys
from types import FrameType

from fedmoo_app.base.errors import FedmooError

ADVICE = (
    "cannot protect fedmoo's packed updates. Remove it, and set the keys privacy, epsilon, delta "
    "and clip, or secure-aggregation=true"
)
_MODULES = (
    "flwr.serverapp.strategy.dp_",
    *(
        f"flwr.{app}.mod.{kind}"
        for app in ("client", "clientapp")
        for kind in ("localdp", "centraldp")
    ),
    "flwr.client.mod.secure_aggregation",
)
# A mod that never calls fedmoo names itself in its error.
_MOD_NAMES = ("LocalDpMod", "fixedclipping_mod", "adaptiveclipping_mod")


def refuse_flowers_privacy() -> None:
    """A wrapper leaves no mark on what it wraps, so only the callers can show one."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_MODULES):
            raise FedmooError(f"Flower's {frame.f_code.co_qualname.partition('.')[0]} {ADVICE}.")
        frame = frame.f_back


def explained(reason: str) -> str:
    """Of a node's error."""
    name = next((name for name in _MOD_NAMES if name in reason), "")
    return f"Flower's {name} {ADVICE}" if name else reason
