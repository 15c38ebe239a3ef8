"""What the planner is asked under `plan-scope=all`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.prices import Prices

# Of the full participation that a plan is compared with, unless the user sets the rounds.
STANDARD_ROUNDS = 200


@dataclass(frozen=True, kw_only=True)
class Brief:
    traits: Traits
    # Every run-config key, and those of them that the plan may not change.
    config: Mapping[str, Any]
    fixed: frozenset[str] = frozenset()
    # Of those, the ones that a rule chose and not the user.
    presets: Mapping[str, float] = field(default_factory=dict)
    goal: str = "best"
    # False for a model or a task outside the evidence, which gets a cautious plan.
    is_familiar: bool = True
    # True where each client holds few of the classes, so that it should take few local steps.
    are_classes_apart: bool = False
    # Of one transfer, where the user chose a codec or a step; None where the run steers it.
    download_bytes: int | None = None
    upload_bytes: int | None = None
    final_bytes: int
    buffer_bytes: int = 0
    # For each enrolled client, once.
    enrolment_bytes: int = 0
    least_pool: int = 1
    # The smallest pool that holds every class. Only a budget makes a plan go below it.
    covering_pool: int = 1
    least_cohort: int = 1
    least_scorers: int = 1
    least_evaluations: int = 0
    # Whether clients download a model to score it before the end.
    clients_score: bool = True
    prices: Prices
    budget_bytes: float = math.inf
    budget_spend: float = math.inf
    budget_seconds: float = math.inf
    # That all clients together may train on, repeats included.
    most_samples: float

    @property
    def is_paced(self) -> bool:
        return None in (self.download_bytes, self.upload_bytes)

    @property
    def reference_rounds(self) -> int:
        key = "num-server-rounds"
        return int(self.config[key]) if key in self.fixed else STANDARD_ROUNDS

    @property
    def full_bytes(self) -> float:
        """Of training with full participation, in float32."""
        model = 4 * self.traits.parameters + self.buffer_bytes
        return 2.0 * self.traits.clients * self.reference_rounds * model
