"""Traffic that only a transport to real sites sees: the app, greetings, and repeated messages."""

import math
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt

from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.traffic import Link
from fedmoo_app.records.base import Versioned

Part = Literal["models", "keys", "scores", "greetings", "app", "repeats", "envelopes"]
TRAFFIC = "traffic.json"
# Of the spare bytes, for repeats under a secret cohort.
_ALLOWED_SHARE = 0.03


class Charge(NamedTuple):
    part: Part
    site: str
    down: int
    up: int


class _Journal(Versioned):
    total_bytes: NonNegativeInt


class Meter:
    """The transport asks it before it sends, and the server moves its charges to the ledger."""

    def __init__(self) -> None:
        self.link = Link()
        # The bytes that remain after all that the run still needs.
        self.spare = math.inf
        # The expected length of a reply to the request that is under way.
        self.reply_bytes = 0
        # The length of the run's settings and schema, which a site is sent with its first request.
        self.briefing_bytes = 0
        self.charges: list[Charge] = []
        # Sites' names, by what their charges were made under before they had told them.
        self.aliases: dict[str, str] = {}
        self._allowance: float | None = None
        self._file: Path | None = None
        self.promised = 0
        self._written: tuple[Path, int] | None = None

    @property
    def pending(self) -> int:
        """The bytes that are not yet in the ledger."""
        return sum(charge.down + charge.up for charge in self.charges)

    def allows(self, nbytes: float) -> bool:
        return nbytes <= max(0, self.spare)

    def set_aside(self, nbytes: int) -> bool:
        """Take them from the spare bytes if those reach. The caller charges the ledger."""
        if is_affordable := self.allows(nbytes):
            self.spare -= nbytes
        return is_affordable

    def add(self, part: Part, site: str, down: int, up: int = 0) -> None:
        self.charges.append(Charge(part, site, down, up))
        self.spare -= down + up
        self.promise(self.promised)

    def repeat(self, site: str, down: int, up: int = 0) -> bool:
        """Charge for something that is sent again, unless the budget cannot pay for it."""
        if self._allowance is not None:
            is_allowed = down + up <= self._allowance
            self._allowance -= (down + up) * is_allowed
        elif is_allowed := self.allows(down + up):
            self.add("repeats", site, down, up)
        return is_allowed

    def hide_repeats(self) -> None:
        """Their bytes would tell who was in a secret cohort, so a fixed allowance pays for them.

        It is charged once, whether it is used or not. Without a budget, repeats are free.
        """
        if self._allowance is None:
            self._allowance = _ALLOWED_SHARE * max(0, self.spare)
            if self._allowance < math.inf:
                self.add("repeats", "", math.ceil(self._allowance))

    def taken(self) -> list[Charge]:
        charges, self.charges = self.charges, []
        return [each._replace(site=self.aliases.get(each.site, each.site)) for each in charges]

    def keep_in(self, folder: Path) -> int:
        """Return the bytes that the run in this folder has sent, which its checkpoint may lag."""
        file = folder / TRAFFIC
        if file != self._file and file.exists():
            self.promised = _Journal.load(file).total_bytes
        self._file = file
        return self.promised

    def promise(self, total_bytes: int) -> None:
        """Record the bytes that will have been sent by the end of the exchanges that now begin."""
        self.promised = total_bytes
        if self._file and (entry := (self._file, total_bytes + self.pending)) != self._written:
            journal = _Journal(format=1, total_bytes=entry[1])
            write_atomically(self._file, f"{journal.model_dump_json()}\n".encode())
            self._written = entry
