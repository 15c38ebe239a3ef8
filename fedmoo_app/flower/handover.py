"""Files between a ServerApp and the command that started its SuperLink.

`flwr run` exits 0 whatever became of the run, and `flwr stop` gives a ServerApp no time to save.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import DivergenceError, FedmooError

FORMAT = 1
VARIABLE = "FEDMOO_HANDOVER"


@dataclass(frozen=True)
class Handover:
    folder: Path

    @classmethod
    def inherited(cls) -> "Handover | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def reset(self) -> None:
        for name in ("stop", "outcome.json"):
            (self.folder / name).unlink(missing_ok=True)

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    def should_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def report(self, outcome: Mapping[str, Any] | BaseException) -> None:
        if isinstance(outcome, BaseException):
            diverged = isinstance(outcome, DivergenceError)
            content = {"error": str(outcome) or "Interrupted.", "diverged": diverged}
        else:
            content = {"summary": outcome}
        partial = self.folder / "outcome.partial"
        partial.write_text(json.dumps({"format": FORMAT, **content}), encoding="utf-8")
        partial.replace(self.folder / "outcome.json")

    def has_outcome(self) -> bool:
        return (self.folder / "outcome.json").exists()

    def summary(self) -> dict[str, Any]:
        """The run's summary; raises what the run raised."""
        if not self.has_outcome():
            raise FedmooError("Flower ended before the run did; its messages above say why.")
        outcome = json.loads((self.folder / "outcome.json").read_text(encoding="utf-8"))
        if "error" in outcome:
            raise (DivergenceError if outcome["diverged"] else FedmooError)(outcome["error"])
        return dict(outcome["summary"])
