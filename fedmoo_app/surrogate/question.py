"""What the planner is asked. A plan of the counts is a question whose other keys are all fixed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedmoo_app.base.cost import MEGABYTE, Downlink
from fedmoo_app.base.traffic import (
    Amount,
    Participation,
    Traffic,
    evaluations_in,
    total_bytes,
    validations_in,
)
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.plan import Scope
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.designs import Designs, design_values
from fedmoo_app.surrogate.search.prices import Prices

# Plans are compared with full participation for this many rounds, unless the rounds are fixed.
STANDARD_ROUNDS = 200


@dataclass(frozen=True, kw_only=True)
class Question:
    scope: Scope
    goal: str
    # Every run-config key, and the plannable ones that this plan may not change.
    config: Mapping[str, Any]
    fixed: frozenset[str]
    # The fixed keys whose values come from a rule and not from the user. The plan lists them.
    presets: Mapping[str, Any] = field(default_factory=dict)

    traits: Traits
    # Only the paper's regressors predict from it, but any plan of the counts reports it.
    complexity: Complexity | None = None
    is_iid: bool = True
    # False for a model or a task unlike those of the measured runs. Its plan is cautious, and
    # its run goes on while the validation scores improve.
    is_familiar: bool = True
    # True if each client holds few of the classes.
    are_classes_apart: bool = False

    # The usual bytes of each transfer. Each download and upload includes `buffer_bytes`.
    traffic: Traffic
    buffer_bytes: int = 0
    # True if the codecs' real lengths may differ from the usual ones.
    sizes_vary: bool = False
    # Whether the plan chooses the bytes of that direction, to which the run then paces itself.
    paces_downloads: bool = False
    paces_uploads: bool = False
    # Whether clients download a model to evaluate it before the last round.
    clients_score: bool = True
    # Only a plan of the whole run reckons with money and time.
    prices: Prices | None = None

    least_pool: int = 1
    # The smallest pool that holds every class. Only a limit makes a plan go below it.
    covering_pool: int = 1
    least_cohort: int = 1
    least_scorers: int = 1
    most_scorers: float = math.inf
    least_evaluations: int = 0
    # The limit on computation shortens the local work to this before it takes rounds away.
    least_steps: int = 1
    # Per weight, for one download and one upload together.
    most_bits: float = 20.0
    budget_bytes: float = math.inf
    budget_spend: float = math.inf
    budget_seconds: float = math.inf
    # The most samples that all clients together may train on, repeats included.
    most_samples: float = math.inf
    # What the engine adds to the time of each round.
    round_seconds: float = 0.0
    # Each client's validation samples, on average. It is 0 if the run cannot act on their scores.
    validation_samples: float = 0.0
    # Whether the run starts from a trained model, which it must not make worse.
    is_warm: bool = False
    # Whether the learning rate is unknown, so that a pilot should find it.
    lacks_rate: bool = False

    def given(self, key: str, otherwise: Any = None) -> Any:
        """The key's value if it is fixed, or else `otherwise`."""
        return self.config[key] if key in self.fixed else otherwise

    def fixing(self, key: str, value: object) -> "Question":
        return replace(self, config={**self.config, key: value}, fixed=self.fixed | {key})

    @property
    def rounds(self) -> int:
        """The rounds of the full participation that a plan is compared with."""
        return int(self.given("num-server-rounds", STANDARD_ROUNDS))

    @property
    def downlink(self) -> Downlink:
        return "broadcast" if self.given("downlink") == "broadcast" else "selected"

    @property
    def is_paced(self) -> bool:
        return self.paces_downloads or self.paces_uploads

    @property
    def budget_key(self) -> str:
        """The key that sets `budget_bytes`."""
        is_pace = self.budget_bytes == self.config["pace-mb"] * MEGABYTE
        is_budget = self.budget_bytes == self.config["budget-mb"] * MEGABYTE
        return "pace-mb" if is_pace and not is_budget else "budget-mb"

    @property
    def full_bytes(self) -> float:
        """The training traffic of full participation in float32."""
        model = 4 * self.traits.parameters + self.buffer_bytes
        return 2.0 * self.traits.clients * self.rounds * model

    def participation(self, n_ac: Amount, n_sc: Amount, rounds: Amount = None) -> Participation:
        """A run with these counts, and with the downlink and the evaluations of `config`."""
        config = self.config
        rounds = 1.0 * (self.rounds if rounds is None else rounds)
        scorers = n_ac if config["eval-clients"] == "all" else float(config["eval-clients"])
        evaluations = self.clients_score * evaluations_in(rounds, float(config["eval-every"]))
        return Participation(
            n_ac=n_ac,
            n_sc=n_sc,
            rounds=rounds,
            broadcasts=config["downlink"] == "broadcast",
            scorers=scorers,
            evaluations=evaluations * (not config["keep-best"]),
            validations=validations_in(
                evaluations, config["keep-best"], self.is_warm, config["pilot"]
            ),
        )

    def total_bytes(self, n_ac: Amount, n_sc: Amount, rounds: Amount = None) -> Amount:
        """All the traffic of that run, as a budget counts it."""
        return total_bytes(self.traffic, self.participation(n_ac, n_sc, rounds))

    def cost_percent(self, n_ac: Amount, n_sc: Amount) -> Amount:
        """The paper's cost: the training traffic of that run, relative to `full_bytes`."""
        training = replace(self.participation(n_ac, n_sc), scorers=0)
        payload = replace(self.traffic, enrolment=0, exchange=0, opening=0)
        return 100 * total_bytes(payload, training) / self.full_bytes

    def designs(self, n_ac: Amount, n_sc: Amount, rounds: Amount = None) -> Designs:
        """Runs with these counts, and otherwise with the settings of `config`."""
        own = {"n_ac": n_ac, "n_sc": n_sc} | ({} if rounds is None else {"rounds": rounds})
        return Designs.of(**self.design_values | own)

    @cached_property
    def design_values(self) -> dict[str, float]:
        """Every field of `Designs` but the counts, as `config` sets it."""
        sizes = {"down_bits": self.traffic.download, "up_bits": self.traffic.upload}
        return design_values(self.config, self.traits) | {
            name: 8 * (nbytes - self.buffer_bytes) / self.traits.parameters
            for name, nbytes in sizes.items()
        }
