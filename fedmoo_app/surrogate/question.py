"""What the planner is asked, and which pairs it may answer with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base.cost import MEGABYTE, Downlink, modelled_bits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.embeddings import Floats, Integers
from fedmoo_app.surrogate.features import Inputs, overlap, steps_per_round

FEWEST_CLIENTS = 2
REAL_SITES = "real sites"  # stands for the partition where nothing is simulated
GOALS = ("trade-off", "diminishing-returns", "keep:SHARE", "best")


def share_to_keep(goal: str) -> float | None:
    """The share in a `keep:` goal; None for the other goals."""
    name, _, argument = goal.partition(":")
    if name != "keep":
        if goal not in GOALS:
            raise SettingError("plan-goal", goal, f"not one of {', '.join(GOALS)}", "keep:0.99")
        return None
    try:
        share = float(argument)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise SettingError("plan-goal", goal, "the share must be in (0, 1]", "keep:0.99")
    return share


@dataclass(frozen=True, kw_only=True)
class Question:
    partitions: int
    samples_per_client: float
    classes: int  # 0 for regression
    complexity: Complexity | None  # only the regressors need it
    traits: Traits | None = None
    rounds: int
    parameters: int
    buffers: int = 0  # values that travel beside the parameters, in float32
    iid: bool = True
    downlink: Downlink = "broadcast"
    download_bytes: int | None = None  # of one model; None: float32
    upload_bytes: int | None = None
    sizes_vary: bool = False  # True if those two are only the usual ones
    enrolment_bytes: int = 0  # for each enrolled client outside training, over the whole run
    scorers: int | None = None  # the most clients that score; None: the whole pool
    scoring_rounds: int = 0  # rounds whose model they download, whatever the downlink
    final_bytes: int = 0  # of each one's download for the final evaluation
    required: int = 0  # the smallest pool: the required clients, and holders of every class
    least_cohort: int = FEWEST_CLIENTS  # unless a fixed count is smaller
    n_ac: int | None = None  # None: plan it
    n_sc: int | None = None
    goal: str = "trade-off"
    budget_bytes: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # run-config keys
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of those keys
    seed: int = 0

    def __post_init__(self) -> None:
        if self.partitions < FEWEST_CLIENTS:
            problem = "one client leaves nothing to plan; a run takes n_ac=1 and n_sc=1"
            raise SettingError("num-partitions", self.partitions, problem, 10)
        if self.rounds < 1:
            raise SettingError("num-server-rounds", self.rounds, "a plan needs 1 or more", 200)
        if not 0 < self.samples_per_client < math.inf:
            raise SettingError("samples-per-client", self.samples_per_client, "not positive", 100)
        if self.classes < 2 and self.complexity:
            raise FedmooError(f"A plan needs at least two classes; got {self.classes}.")
        if min(self.parameters, *self.transfer_bytes) < 1 or self.enrolment_bytes < 0:
            raise FedmooError("A plan needs a model with parameters, and positive transfer sizes.")
        if self.downlink not in ("broadcast", "selected"):
            raise SettingError("downlink", self.downlink, "not broadcast or selected", "selected")
        most = self.partitions
        for key, count in (("n-ac", self.n_ac), ("n-sc", self.n_sc)):
            if count is not None and not 1 <= count <= most:
                raise SettingError(key, count, f"must be from 1 to {most}", most)
            most = count or most
        share_to_keep(self.goal)
        cheapest = self.total_bytes(*self.smallest_pair)
        if self.budget_bytes is not None and not self.budget_bytes >= cheapest:
            enough = math.ceil(cheapest / 1000) / 1000
            needed = (
                f"{enough} MB, for (n_ac, n_sc) = {self.smallest_pair} over {self.rounds} rounds"
            )
            problem = f"the smallest possible budget is {needed}"
            if self.sizes_vary:
                problem = (
                    f"at a lattice's usual sizes, a plan needs {needed}. With n-ac and n-sc set, "
                    "a run trains until a smaller budget is spent"
                )
            is_paced = self.budget_bytes == self.settings.get("pace-mb", 0) * MEGABYTE > 0
            key = "pace-mb" if is_paced else "budget-mb"
            raise SettingError(key, self.budget_bytes / MEGABYTE, problem, enough)

    def training_bytes(self, n_ac: ArrayLike, n_sc: ArrayLike) -> Floats:
        pool, cohort = self._bytes_per_client
        return np.asarray(pool * np.asarray(n_ac, float) + cohort * np.asarray(n_sc, float))

    def total_bytes(self, n_ac: ArrayLike, n_sc: ArrayLike) -> Floats:
        """What a budget limits."""
        pools, cohorts = np.asarray(n_ac, float), np.asarray(n_sc, float)
        totals = [fixed + pool * pools + cohort * cohorts for fixed, pool, cohort in self._bounds]
        return np.asarray(np.min(totals, axis=0))

    def scorers_among(self, n_ac: int) -> int:
        return n_ac if self.scorers is None else min(n_ac, self.scorers)

    def cost_percent(self, n_ac: ArrayLike, n_sc: ArrayLike) -> Floats:
        """Training traffic, relative to full participation in float32."""
        everyone, values = self.partitions, self.parameters + self.buffers
        full = modelled_bits(everyone, everyone, values, self.rounds, self.downlink) / 8
        return 100 * self.training_bytes(n_ac, n_sc) / full

    @property
    def smallest_pair(self) -> tuple[int, int]:
        n_sc = self.n_sc or min(self.least_cohort, self.n_ac or self.least_cohort)
        return self.n_ac or max(n_sc, self.required, FEWEST_CLIENTS), n_sc

    def nearest_allowed(self, n_ac: ArrayLike, n_sc: ArrayLike) -> Integers:
        """(pairs, 2): counts moved into the bounds, the fixed values and the budget."""
        least_ac, least_sc = self.smallest_pair
        budget = math.inf if self.budget_bytes is None else self.budget_bytes
        most_ac = max(
            left / per_pool if per_pool else math.inf
            for fixed, per_pool, per_cohort in self._bounds
            if (left := budget - fixed - per_cohort * least_sc) >= 0
        )
        pool = np.clip(np.rint(n_ac), least_ac, int(min(most_ac, self.n_ac or self.partitions)))
        paid = [(budget - fixed - each * pool) / cohort for fixed, each, cohort in self._bounds]
        most_sc = np.minimum(np.floor(np.max(paid, axis=0)), self.n_sc or pool)
        return np.column_stack([pool, np.clip(np.rint(n_sc), least_sc, most_sc)]).astype(np.int64)

    def inputs(self, n_ac: ArrayLike, n_sc: ArrayLike, rounds: ArrayLike | None = None) -> Inputs:
        ones = np.ones(np.size(n_ac))
        return Inputs(
            n_ac=ones * np.asarray(n_ac),
            n_sc=ones * np.asarray(n_sc),
            samples_per_client=ones * self.samples_per_client,
            rounds=ones * np.asarray(self.rounds if rounds is None else rounds),
            steps_per_round=ones * steps_per_round(self.samples_per_client, self.settings),
            classes=ones * self.classes,
            overlap=np.outer(
                ones, overlap(self.complexity, self.classes) if self.complexity else []
            ),
        )

    @property
    def transfer_bytes(self) -> tuple[int, int]:
        float32 = 4 * (self.parameters + self.buffers)
        return (
            float32 if self.download_bytes is None else self.download_bytes,
            float32 if self.upload_bytes is None else self.upload_bytes,
        )

    @property
    def _bytes_per_client(self) -> tuple[int, int]:
        """Training traffic that one more available client adds, and one more selected client."""
        download, upload = (self.rounds * size for size in self.transfer_bytes)
        return (download, upload) if self.downlink == "broadcast" else (0, download + upload)

    @property
    def _bounds(self) -> list[tuple[int, int, int]]:
        """On the total: its fixed bytes, and those of each available and each selected client.

        One has the whole pool score and the other `scorers`, so a small pool gains by the first.
        """
        pool, cohort = self._bytes_per_client
        pool += self.enrolment_bytes
        scoring = self.scoring_rounds * self.transfer_bytes[0] * (self.downlink == "selected")
        # Clients that train have the model already.
        bounds = [(0, pool + scoring + self.final_bytes, cohort - scoring)]
        if self.scorers is not None:
            bounds.append((self.scorers * (scoring + self.final_bytes), pool, cohort))
        return bounds
