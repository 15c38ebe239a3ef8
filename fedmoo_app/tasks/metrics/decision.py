"""Of two classes: which is the positive one, and from which probability on it is predicted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.tables.spellings import spelling_key

_POSITIVE = {
    *("1", "true", "yes", "y", "positive", "pos", "present", "case", "event", "abnormal"),
    *("ill", "sick", "disease", "diseased", "malignant", "dead", "died", "deceased"),
}
_NEGATIVE = {
    *("0", "false", "no", "n", "negative", "neg", "absent", "control", "none", "normal"),
    *("well", "healthy", "benign", "alive", "survived"),
}
_NEGATED = re.compile(r"(no|not|non)[ _-]")


@dataclass(frozen=True)
class Decision:
    """`log_odds` is the threshold that decides, since a probability saturates."""

    positive: int
    threshold: float = 0.5
    log_odds: float = 0.0

    def says_second(self, margins: NDArray[Any]) -> NDArray[np.bool_]:
        """From the second logit less the first. A tie goes to the first class, as in argmax."""
        return margins.astype(np.float64) > self.margin

    @property
    def margin(self) -> float:
        return self.log_odds if self.positive else 0 - self.log_odds


def positive_class(names: Sequence[str], given: str = "") -> int:
    """The number of the one that `given` names; or else by their names, or else the second."""
    if not given:
        if all(finite_number(name) is not None for name in names):
            return int(float(names[1]) >= float(names[0]))
        return int(_leaning(names[1]) >= _leaning(names[0]))
    if given in names:
        return names.index(given)
    alike = [n for n, name in enumerate(names) if spelling_key(name) == spelling_key(given)]
    if len(alike) != 1:
        problem = f"is not one of the classes, {listed(names)}"
        raise SettingError("positive-class", given, problem, names[positive_class(names)])
    return alike[0]


def _leaning(name: str) -> int:
    name = name.strip().casefold()
    return (name in _POSITIVE) - (name in _NEGATIVE or bool(_NEGATED.match(name)))
