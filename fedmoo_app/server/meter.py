"""Traffic that only a transport to real sites sees: the app, greetings, and repeated messages."""

import math
from typing import Literal, NamedTuple

from fedmoo_app.base.traffic import ENVELOPE

Part = Literal["models", "keys", "scores", "greetings", "app", "repeats", "envelopes"]


class Charge(NamedTuple):
    part: Part
    # Empty for a node that has not told its name.
    site: str
    down: int
    up: int


class Meter:
    """The transport asks it before it sends, and the server moves its charges to the ledger."""

    def __init__(self) -> None:
        # Flower's bytes for each exchange.
        self.envelope = ENVELOPE
        # The bytes that remain after all that the run still needs.
        self.spare = math.inf
        # The expected length of a reply to the request that is under way.
        self.reply_bytes = 0
        self._charges: list[Charge] = []

    def allows(self, nbytes: float) -> bool:
        return nbytes <= max(0, self.spare)

    def add(self, part: Part, site: str, down: int, up: int = 0) -> None:
        self._charges.append(Charge(part, site, down, up))
        self.spare -= down + up

    def repeat(self, site: str, nbytes: int, reply_bytes: int) -> bool:
        """Charge an exchange that is made again, unless the budget cannot pay for it."""
        if is_allowed := self.allows(nbytes + reply_bytes + self.envelope):
            self.add("repeats", site, nbytes, reply_bytes + self.envelope)
        return is_allowed

    def taken(self) -> list[Charge]:
        charges, self._charges = self._charges, []
        return charges
