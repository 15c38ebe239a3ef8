"""From genes in [0, 1] to whole runs that keep to a brief: its fixed keys and its limits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.strategies.codecs.lattice import least_cap
from fedmoo_app.surrogate.brief import Brief
from fedmoo_app.surrogate.design_keys import criteria_decay, design_values
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.embeddings import Floats

# Each is spread on a log scale. `bits` are a weight's in one download and one upload together,
# `damping` is 1 - momentum, and `memory` is the weight average's as a share of the rounds.
RANGES = {
    "pool": (0.02, 1.2),
    "cohort": (0.8, 24),
    "bits": (0.7, 9),
    "upload_share": (0.2, 0.62),
    "steps": (2, 300),
    "batch": (8, 64),
    "rate": (0.012, 0.35),
    "damping": (0.18, 1.1),
    "decay": (1e-4, 0.015),
    "memory": (0.03, 0.3),
    "awareness": (0.5, 2),
}
_CAUTIOUS = {"bits": (2.5, 9), "steps": (2, 60), "damping": (0.5, 1.1)}
# A client that trains for long on its few classes unlearns the others.
_APART = {"steps": (2, 8)}
FEWEST_ROUNDS, MOST_ROUNDS = 6, 800
_ROUNDS = "num-server-rounds"
_MOST_BITS = 20
# In bytes a transfer. The evidence's own bits include the headers of larger models.
_HEADERS, _HEADERS_FADE = 64, 16
# Shares of the bytes for the final evaluation, where the clients are real ones and where they are
# not, and for the evaluations before it.
_NATURAL_FINAL, _FINAL, _EARLIER = 0.12, 0.03, 0.015
# Even the smallest run scores so many real clients, as far as that share of the budget pays.
_FEW_SITES = 8
_MOST_EVALUATIONS = 9
# Under a limit on time, since cohorts vary.
_ROUNDS_IN_HAND = 1.5


@dataclass(frozen=True)
class Runs:
    designs: Designs
    scorers: Floats
    eval_every: Floats
    upload_share: Floats
    nbytes: Floats
    spend: Floats
    seconds: Floats
    samples: Floats
    # How far past its limits each is, as a sum of logarithms; 0 within them.
    excess: Floats


@dataclass(frozen=True)
class _Traffic:
    """The bytes of one download and one upload; `*_steered` is the part that a step sets."""

    down_steered: Floats
    up_steered: Floats
    down: Floats
    up: Floats


class _Schedule(NamedTuple):
    """`scoring` counts the evaluations before the last; `once` is all bytes outside the rounds."""

    rounds: Floats
    scorers: Floats
    eval_every: Floats
    scoring: Floats
    downloads: Floats
    once: Floats


class Space:
    def __init__(self, brief: Brief) -> None:
        self.brief, self._given = brief, design_values(brief.config, brief.traits)
        ranges = RANGES | ({} if brief.is_familiar else _CAUTIOUS)
        self._ranges = np.log(list((ranges | (_APART if brief.are_classes_apart else {})).values()))
        self._broadcasts = self._fixed("downlink", "selected") == "broadcast"
        self._least_bits = math.exp(self._ranges[list(RANGES).index("bits"), 0])
        self._size = brief.traits.parameters
        self._overhead = brief.buffer_bytes + max(0, _HEADERS - self._size // _HEADERS_FADE)
        self._own_decay = criteria_decay(brief.config) / brief.traits.scale
        self._least_scorers = brief.least_scorers
        if brief.traits.is_natural and brief.budget_spend == math.inf:
            paid = min(_FEW_SITES, _NATURAL_FINAL * brief.budget_bytes / brief.final_bytes)
            self._least_scorers = max(brief.least_scorers, int(paid))

    def reference(self) -> Designs:
        """Full participation, with the user's own settings."""
        rounds, everyone = self.brief.reference_rounds, self.brief.traits.clients
        values = design_values(
            {**self.brief.config, "num-server-rounds": rounds}, self.brief.traits
        )
        return Designs.of(**values, n_ac=everyone, n_sc=everyone, down_bits=32, up_bits=32)

    @cached_property
    def smallest_genes(self) -> Floats:
        """The fewest clients, bits and samples, and otherwise middling.

        The clients are the cheapest, if the money does not reach for others.
        """
        least = ("pool", "cohort", "bits", "steps", "batch")
        genes = np.array([[0.0 if name in least else 0.5 for name in RANGES]] * 2)
        genes[:, list(RANGES).index("awareness")] = 0, 1
        plain, aware = self.runs(genes, np.ones(2)).spend
        return np.asarray(genes[int(plain > max(aware, self.brief.budget_spend))])

    def smallest(self) -> Runs:
        return self.runs(self.smallest_genes[None], np.ones(1))

    def largest_bytes(self) -> float:
        """More are of no use. Money may buy the most from a small pool of cheap clients."""
        most = np.isin(list(RANGES), ("bits", "awareness"))
        genes = np.tile(np.where(most, 1, self.smallest_genes), (10, 1))
        for name, values in zip(("pool", "cohort"), np.mgrid[0:1:5j, 0:1:2j], strict=True):
            genes[:, list(RANGES).index(name)] = values.ravel()
        return float(self.runs(genes, np.full(len(genes), 1e30)).nbytes.max())

    def runs(self, genes: Floats, most_bytes: Floats) -> Runs:
        """Each takes as many rounds as its limits allow, and then the finest steps."""
        brief, (low, high) = self.brief, self._ranges.T
        drawn = dict(zip(RANGES, np.exp(low + genes * (high - low)).T, strict=True))
        drawn["upload_share"] = self._fixed("upload-share", drawn["upload_share"])
        n_ac, n_sc, is_aware = self._counts(drawn)
        price = brief.prices.per_byte(n_ac, n_ac if self._broadcasts else n_sc, is_aware)
        most_bytes = np.floor(np.minimum(most_bytes + 1e-3, brief.budget_spend / price))
        batch, steps = self._work(drawn)
        schedule = self._schedule(drawn, n_ac, n_sc, most_bytes, steps, batch)
        rounds, downloads, uploads = schedule.rounds, schedule.downloads, schedule.rounds * n_sc
        if not self.keeps_work:
            steps = np.floor(brief.most_samples / (uploads * batch)).clip(1, steps)
        traffic = self._filled(drawn, downloads, uploads, most_bytes - schedule.once)
        training = downloads * traffic.down + uploads * traffic.up
        nbytes = np.ceil(schedule.once + training - 1e-3)
        seconds = self._seconds(schedule, n_sc, traffic, steps * batch)
        samples = uploads * steps * batch
        loads = [nbytes / most_bytes.clip(min=1), seconds / brief.budget_seconds]
        # Work that the user set is theirs to answer for.
        loads += [] if self.keeps_work else [samples / brief.most_samples]
        values = self._given | self._optimising(drawn, rounds)
        values |= {"n_ac": n_ac, "n_sc": n_sc, "rounds": rounds, "steps": steps, "batch": batch}
        values |= {} if self._has("selector") else {"takes_turns": ~is_aware}
        for way, length in (("down", traffic.down), ("up", traffic.up)):
            values[f"{way}_bits"] = 8 * (length - self._overhead).clip(min=1) / self._size
        return Runs(
            Designs.of(**values),
            schedule.scorers,
            schedule.eval_every,
            uploads * traffic.up / training,
            nbytes,
            price * nbytes,
            seconds,
            samples,
            np.log(np.maximum(loads, 1)).sum(axis=0),
        )

    @property
    def keeps_work(self) -> bool:
        return self._has("local-steps") or self._has("local-epochs")

    def _has(self, key: str) -> bool:
        return key in self.brief.fixed

    def _fixed(self, key: str, otherwise: Any) -> Any:
        return self.brief.config[key] if self._has(key) else otherwise

    def _counts(self, drawn: dict[str, Floats]) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """n_ac and n_sc, and whether clients are drawn by their price."""
        brief, clients = self.brief, self.brief.traits.clients
        saves_money = brief.budget_spend < math.inf and brief.prices.differ
        is_aware = (drawn["awareness"] > 1) & saves_money
        if self._has("selector"):
            is_aware = np.full(len(is_aware), brief.config["selector"] == "cost-aware")
        least = self._fixed("n-sc", np.maximum(brief.least_cohort, 1 + (is_aware & saves_money)))
        pool_costs = self._broadcasts or brief.enrolment_bytes > 0
        share = np.where(pool_costs | (is_aware & saves_money), drawn["pool"], 1)
        n_ac = np.rint(share * clients).clip(np.maximum(least, brief.least_pool), clients)
        n_ac = self._fixed("n-ac", n_ac) * np.ones(len(share))
        steady = np.minimum(brief.prices.steady_cohort(n_ac), n_ac)
        if self._has("n-sc") and not self._has("selector"):
            is_aware &= steady <= least
        least = np.maximum(least, is_aware * steady)
        n_sc = self._fixed("n-sc", np.rint(drawn["cohort"]).clip(least, n_ac))
        return n_ac, n_sc * np.ones(len(share)), is_aware

    def _schedule(
        self,
        drawn: dict[str, Floats],
        n_ac: Floats,
        n_sc: Floats,
        most_bytes: Floats,
        steps: Floats,
        batch: Floats,
    ) -> _Schedule:
        """Evaluations get their shares of the bytes only as far as the shortest run leaves any."""
        brief, ones = self.brief, np.ones(len(n_ac))
        receivers, fewest = n_ac if self._broadcasts else n_sc, self._fixed(_ROUNDS, FEWEST_ROUNDS)
        traffic = self._traffic(drawn["bits"], drawn["upload_share"])
        each_round = receivers * traffic.down + n_sc * traffic.up
        # A paced run holds back what its last round takes at the least.
        in_hand = (receivers + n_sc) * least_cap(self._size) * brief.is_paced
        once = n_ac * brief.enrolment_bytes + in_hand
        slack = most_bytes - once - fewest * each_round
        share = _NATURAL_FINAL if brief.traits.is_natural else _FINAL
        scorers = np.floor(np.minimum(share * most_bytes, slack / 4) / brief.final_bytes)
        scorers = self._fixed("eval-clients", scorers.clip(min=self._least_scorers))
        scorers = n_ac if isinstance(scorers, str) else np.minimum(scorers, n_ac)
        once = once + scorers * brief.final_bytes
        idle = np.minimum(scorers, n_ac - receivers) * brief.clients_score
        paid = np.minimum(_EARLIER * most_bytes, slack / 4) / np.maximum(idle * traffic.down, 1e-9)
        evaluations = np.floor(paid).clip(brief.least_evaluations, _MOST_EVALUATIONS)
        rounds = (most_bytes - once - evaluations * idle * traffic.down) / each_round
        if every := self._fixed("eval-every", 0):
            rounds = (most_bytes - once) / (each_round + idle * traffic.down / every)
        rounds = np.minimum(rounds, self._rounds_in_time(n_sc, traffic, steps * batch))
        least_steps = steps if self.keeps_work else 1
        rounds = np.minimum(rounds, brief.most_samples / (n_sc * least_steps * batch))
        rounds = ones * self._fixed(_ROUNDS, np.floor(rounds).clip(FEWEST_ROUNDS, MOST_ROUNDS))
        every = np.where(evaluations > 0, np.ceil(rounds / (evaluations + 1)), 0)
        every = ones * self._fixed("eval-every", every)
        scoring = np.where(every > 0, (rounds - 1) // np.maximum(every, 1), 0) * (idle > 0)
        return _Schedule(rounds, scorers, every, scoring, rounds * receivers + scoring * idle, once)

    def _filled(
        self, drawn: dict[str, Floats], downloads: Floats, uploads: Floats, nbytes: Floats
    ) -> _Traffic:
        """With the bits that take up these bytes. Finer steps would also take longer."""
        traffic = self._traffic(drawn["bits"], drawn["upload_share"])
        steered = downloads * traffic.down_steered + uploads * traffic.up_steered
        spare = nbytes - downloads * traffic.down - uploads * traffic.up
        bits = drawn["bits"] * (1 + spare / np.maximum(steered, 1e-9))
        finest = _MOST_BITS if self.brief.budget_seconds == math.inf else drawn["bits"]
        return self._traffic(bits.clip(self._least_bits, finest), drawn["upload_share"])

    def _seconds(
        self, schedule: _Schedule, n_sc: Floats, traffic: _Traffic, samples: Floats
    ) -> Floats:
        brief = self.brief
        scored = brief.final_bytes + brief.enrolment_bytes + schedule.scoring * traffic.down
        rounds = schedule.rounds + _ROUNDS_IN_HAND * (brief.budget_seconds < math.inf)
        seconds = rounds * self._round_seconds(n_sc, traffic, samples)
        return seconds + brief.prices.stage_seconds(schedule.scorers, scored, 0 * scored)

    def _work(self, drawn: dict[str, Floats]) -> tuple[Floats, Floats]:
        """The samples of a batch, which a client splits its data into evenly, and the steps."""
        size = self.brief.traits.samples_per_client
        batches = np.ceil(size / self._fixed("batch-size", np.rint(drawn["batch"])))
        steps = self._fixed("local-epochs", 0) * batches
        steps = steps if self._has("local-epochs") else np.rint(drawn["steps"])
        if self._has("local-steps"):
            steps = self.brief.config["local-steps"] or self.brief.config["local-epochs"] * batches
        ones = np.ones(len(drawn["steps"]))
        return ones * size / batches, ones * steps

    def _optimising(self, drawn: dict[str, Floats], rounds: Floats) -> dict[str, Any]:
        values = {
            "learning-rate": ("rate", drawn["rate"]),
            "aggregator": ("momentum", (1 - drawn["damping"]).clip(min=0).round(2)),
            "weight-decay": ("decay", np.maximum(drawn["decay"], self._own_decay)),
            "weight-average": ("average", (1 - 1 / (1 + drawn["memory"] * rounds)).round(3)),
        }
        planned = dict(each for key, each in values.items() if not self._has(key))
        # Runs of many steps and momentum were all measured with clipping.
        return planned | {"is_clipped": 1.0}

    def _traffic(self, bits: Floats, upload_share: Floats) -> _Traffic:
        pair, given = bits * self._size / 8, (self.brief.download_bytes, self.brief.upload_bytes)
        parts = pair * (1 - upload_share), pair * upload_share
        steered = [part * (nbytes is None) for part, nbytes in zip(parts, given, strict=True)]
        whole = [
            part + (nbytes or self._overhead) for part, nbytes in zip(steered, given, strict=True)
        ]
        return _Traffic(*steered, *whole)

    def _round_seconds(self, n_sc: Floats, traffic: _Traffic, samples: Floats) -> Floats:
        prices = self.brief.prices
        seconds = prices.stage_seconds(n_sc, traffic.down + traffic.up, samples)
        listening = prices.slowest(traffic.down, 0 * samples) * self._broadcasts
        return np.asarray(np.maximum(seconds, listening))

    def _rounds_in_time(self, n_sc: Floats, traffic: _Traffic, samples: Floats) -> Floats:
        if (seconds := self.brief.budget_seconds) == math.inf:
            return np.full(len(n_sc), math.inf)
        # The evaluations take about as long as two rounds.
        return seconds / self._round_seconds(n_sc, traffic, samples) - 2 - _ROUNDS_IN_HAND
