"""The whole runs that a question allows, decoded from genes in [0, 1]."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.traffic import (
    Participation,
    Traffic,
    bytes_by_part,
    evaluations_in,
    total_bytes,
    validations_in,
)
from fedmoo_app.codecs.lattice import least_cap
from fedmoo_app.records.base import Config
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs, criteria_decay, design_values
from fedmoo_app.surrogate.question import Question

# Each gene spans its range on a log scale. `pool` is a share of the clients, and `bits` are per
# weight for one download and one upload together. `damping` is 1 - momentum, and `memory` is the
# span of the weight average as a share of the rounds. Above 1, `awareness` selects by price.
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
# A client that trains for long on its few classes forgets the others.
_APART = {"steps": (1, 12)}
FEWEST_ROUNDS, MOST_ROUNDS = 6, 800
_ROUNDS = "num-server-rounds"
# A small model pays these bytes of headers per transfer. The measured bits per weight of larger
# models already include them.
_HEADERS, _HEADERS_FADE = 64, 16
# The shares of the bytes for the final evaluation on real clients and on a dealt-out dataset, and
# for all earlier evaluations.
_NATURAL_FINAL, _FINAL, _EARLIER = 0.12, 0.03, 0.015
# Even the smallest run evaluates on this many real clients, if that share of the budget allows.
_FEW_SITES = 8
_MOST_EVALUATIONS = 9
# A run keeps its best model if this share of its bytes pays for validating on the least of these
# numbers of samples, or on all there are. Outside the evidence, after a warm start, or where a
# class is rare and so soon overfitted, it pays the larger share.
_VALIDATION_SHARES, _VALIDATION_SAMPLES = (0.08, 0.25), (200, 1000)
# The evaluations of such a run, within the evidence and outside it, where it may also stop early.
_CHECKS, _PATIENCE = (3, 7), 3
_FEWEST_ROUNDS_FOR_A_PILOT = 20
# A limit on time keeps this many rounds in reserve, because some cohorts are slower than others.
_RESERVED_ROUNDS = 1.5
_CLIP = 2.0
# Money limits a run that spends this share of it. Its pace may then be this multiple of its bytes.
_MOST_OF_THE_MONEY, _MOST_IF_CHEAPER = 0.7, 3

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Runs:
    designs: Designs
    scorers: Floats
    eval_every: Floats
    keeps_best: Flags
    races: Flags
    upload_share: Floats
    nbytes: Floats
    spend: Floats
    compute_seconds: Callable[[], Floats]
    samples: Floats
    # How far each run exceeds its limits, as a sum of logarithms. It is 0 within them.
    excess: Floats

    @cached_property
    def seconds(self) -> Floats:
        """It is slow to compute, and a search needs it only under a limit on time."""
        return self.compute_seconds()


class _Schedule(NamedTuple):
    run: Participation
    eval_every: Floats
    keeps_best: Flags
    races: Flags
    # What a paced run holds back, so that its last round can always be sent.
    reserve: Floats


class _Funds(NamedTuple):
    """What runs have to spend, before their evaluations are chosen."""

    traffic: Traffic
    total: Floats
    reserve: Floats
    each_round: Floats
    # What the shortest run would leave.
    slack: Floats

    def for_rounds(self, run: Participation) -> Floats:
        return np.asarray(self.total - self.reserve - bytes_by_part(self.traffic, run).once)


class RunSpace:
    def __init__(self, question: Question) -> None:
        self.question, self._given = question, design_values(question.config, question.traits)
        assert question.prices is not None
        self._prices, self._fixed = question.prices, question.given
        ranges = RANGES | ({} if question.is_familiar else _CAUTIOUS)
        self._ranges = np.log(
            list((ranges | (_APART if question.are_classes_apart else {})).values())
        )
        self._broadcasts = question.downlink == "broadcast"
        self._least_bits = math.exp(self._ranges[list(RANGES).index("bits"), 0])
        self._size = question.traits.parameters
        self._overhead = question.buffer_bytes + max(0, _HEADERS - self._size // _HEADERS_FADE)
        self._own_decay = criteria_decay(question.config) / question.traits.scale
        self._least_scorers = question.least_scorers
        if question.traits.is_natural and question.budget_spend == math.inf:
            paid = min(_FEW_SITES, _NATURAL_FINAL * question.budget_bytes / question.traffic.final)
            self._least_scorers = max(question.least_scorers, int(paid))

    def reference(self) -> Designs:
        """Full participation, with the user's own settings."""
        rounds, everyone = self.question.rounds, self.question.traits.clients
        values = design_values(
            {**self.question.config, "num-server-rounds": rounds}, self.question.traits
        )
        return Designs.of(**values, n_ac=everyone, n_sc=everyone, down_bits=32, up_bits=32)

    @cached_property
    def smallest_genes(self) -> Floats:
        """The genes with the fewest clients, bits and samples. The others are at their middles.

        They select the cheapest clients if the money does not pay for others.
        """
        least = ("pool", "cohort", "bits", "steps", "batch")
        genes = np.array([[0.0 if name in least else 0.5 for name in RANGES]] * 2)
        genes[:, list(RANGES).index("awareness")] = 0, 1
        plain, aware = self.runs(genes, np.ones(2)).spend
        return np.asarray(genes[int(plain > max(aware, self.question.budget_spend))])

    @cached_property
    def smallest(self) -> Runs:
        return self.runs(self.smallest_genes[None], np.ones(1))

    def largest_bytes(self) -> float:
        """The most bytes that a run can use. Money may buy the most from a small, cheap pool."""
        most = np.isin(list(RANGES), ("bits", "awareness"))
        genes = np.tile(np.where(most, 1, self.smallest_genes), (10, 1))
        for name, values in zip(("pool", "cohort"), np.mgrid[0:1:5j, 0:1:2j], strict=True):
            genes[:, list(RANGES).index(name)] = values.ravel()
        return float(self.runs(genes, np.full(len(genes), 1e30)).nbytes.max())

    def runs(self, genes: Floats, most_bytes: Floats) -> Runs:
        low, high = self._ranges.T
        values = np.exp(low + genes * (high - low)).T
        return self.runs_with(dict(zip(RANGES, values, strict=True)), most_bytes)

    def runs_with(self, drawn: dict[str, Floats], most_bytes: Floats) -> Runs:
        """Each run takes as many rounds as its limits allow, and then the finest steps."""
        question = self.question
        drawn["upload_share"] = self._fixed("upload-share", drawn["upload_share"])
        n_ac, n_sc, is_aware = self._counts(drawn)
        price = self._prices.per_byte(n_ac, n_ac if self._broadcasts else n_sc, is_aware)
        most_bytes = np.floor(np.minimum(most_bytes + 1e-3, question.budget_spend / price))
        batch, steps = self._work(drawn)
        schedule = self._schedule(drawn, n_ac, n_sc, most_bytes, steps, batch)
        run = schedule.run
        rounds, uploads = run.rounds, run.uploads
        if not self.is_work_fixed:
            steps = np.floor(question.most_samples / (uploads * batch)).clip(1, steps)
        traffic = self._filled(drawn, run, most_bytes - schedule.reserve)
        nbytes = np.ceil(schedule.reserve + total_bytes(traffic, run) - 1e-3)
        parts = bytes_by_part(traffic, run)
        seconds = partial(self._seconds, run, traffic, steps * batch)
        samples = uploads * steps * batch
        loads = [nbytes / most_bytes.clip(min=1)]
        loads += [seconds() / question.budget_seconds] if question.budget_seconds < math.inf else []
        # The limit on computation does not apply to local work that the user fixed.
        loads += [] if self.is_work_fixed else [samples / question.most_samples]
        values = self._given | self._optimising(drawn, rounds)
        values |= {"n_ac": n_ac, "n_sc": n_sc, "rounds": rounds, "steps": steps, "batch": batch}
        values |= {} if self._has("selector") else {"takes_turns": ~is_aware}
        for way, length in (("down", traffic.download), ("up", traffic.upload)):
            values[f"{way}_bits"] = 8 * (length - self._overhead).clip(min=1) / self._size
        return Runs(
            Designs.of(**values),
            run.scorers,
            schedule.eval_every,
            schedule.keeps_best,
            schedule.races,
            parts.uploads / (parts.downloads + parts.uploads),
            nbytes,
            price * nbytes,
            seconds,
            samples,
            np.log(np.maximum(loads, 1)).sum(axis=0),
        )

    def settings(self, runs: Runs, row: int) -> Config:
        """One of the runs, as the run-config keys that a plan sets."""
        question, scale = self.question, self.question.traits.scale
        own = {name: float(values[row]) for name, values in vars(runs.designs).items()}
        momentum, scorers = own["momentum"], int(runs.scorers[row])
        rate = own["rate"] / self._given["rate"] * question.config["learning-rate"]
        decay = round(own["decay"] * scale - criteria_decay(question.config), 9)
        planned: Config = {
            "n-ac": int(own["n_ac"]),
            "n-sc": int(own["n_sc"]),
            "num-server-rounds": int(own["rounds"]),
            "selector": "cyclic" if own["takes_turns"] else "cost-aware",
            "downlink": "selected",
            "codec": "lattice",
            "downlink-codec": "lattice",
            "pace-mb": self._pace(runs, row) / MEGABYTE,
            "upload-share": min(max(round(float(runs.upload_share[row]), 3), 0.001), 0.999),
            "local-steps": int(own["steps"]),
            "batch-size": math.ceil(own["batch"]),
            "learning-rate": _two_digits(rate),
            "clip-gradient": _two_digits(_CLIP * math.sqrt(scale)),
            "weight-decay": _two_digits(max(0.0, decay)),
            "aggregator": f"nesterov:{momentum:.2f}" if momentum else "mean",
            "weight-average": own["average"],
            "eval-every": int(runs.eval_every[row]),
            "eval-clients": "all" if scorers == own["n_ac"] else scorers,
            **question.presets,
        }
        if runs.keeps_best[row]:
            planned |= {"keep-best": True}
            stops_early = not question.is_familiar and not self._has(_ROUNDS)
            planned |= {"patience": _PATIENCE} if stops_early and planned["eval-every"] else {}
        planned |= {"pilot": True} if runs.races[row] else {}
        left_out = set(question.fixed - question.presets.keys())
        if self.is_work_fixed:
            left_out.add("local-steps")
        if not question.is_paced:
            left_out |= {"pace-mb", "upload-share"}
        return {key: value for key, value in planned.items() if key not in left_out}

    def _pace(self, runs: Runs, row: int) -> float:
        """If money is the limit, it sets the pace, because the sampled clients may be cheaper."""
        question, nbytes = self.question, float(runs.nbytes[row])
        is_limit = runs.spend[row] > _MOST_OF_THE_MONEY * question.budget_spend
        if is_limit and question.budget_seconds == math.inf:
            return min(_MOST_IF_CHEAPER * nbytes, question.budget_bytes)
        return nbytes

    @property
    def is_work_fixed(self) -> bool:
        return self._has("local-steps") or self._has("local-epochs")

    def _has(self, key: str) -> bool:
        return key in self.question.fixed

    def _counts(self, drawn: dict[str, Floats]) -> tuple[Floats, Floats, Flags]:
        """Return n_ac, n_sc, and whether clients are sampled by their price."""
        question, clients = self.question, self.question.traits.clients
        saves_money = question.budget_spend < math.inf and self._prices.differ
        is_aware = (drawn["awareness"] > 1) & self._prices.differ
        if self._has("selector"):
            is_aware = np.full(len(is_aware), question.config["selector"] == "cost-aware")
        least = self._fixed("n-sc", np.maximum(question.least_cohort, 1 + (is_aware & saves_money)))
        pool_costs = self._broadcasts or question.traffic.enrolment > 0
        share = np.where(pool_costs | (is_aware & saves_money), drawn["pool"], 1)
        n_ac = np.rint(share * clients).clip(np.maximum(least, question.least_pool), clients)
        n_ac = self._fixed("n-ac", n_ac) * np.ones(len(share))
        steady = np.minimum(self._prices.steady_cohort(n_ac), n_ac)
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
        """Evaluations get their shares of the bytes only if the shortest run leaves room."""
        question, ones = self.question, np.ones(len(n_ac))
        run = Participation(n_ac=n_ac, n_sc=n_sc, rounds=1, broadcasts=self._broadcasts)
        funds = self._funds(self._traffic(drawn["bits"], drawn["upload_share"]), run, most_bytes)
        length = self._fixed(_ROUNDS, funds.for_rounds(run) / funds.each_round / 2)
        validators, keeps_best, races = self._validation(n_ac, most_bytes, funds.slack, length)
        checks = _CHECKS[not question.is_familiar or question.least_evaluations > 0]
        checks = 0 if self._has("eval-every") else checks
        run = replace(
            run,
            scorers=self._scorers(funds, n_ac, validators),
            validations=validations_in(checks, keeps_best, question.is_warm, races),
        )
        rounds, evaluations = self._paid_rounds(funds, run, keeps_best)
        rounds = np.minimum(rounds, self._most_rounds(n_sc, funds.traffic, steps, batch))
        rounds = ones * self._fixed(_ROUNDS, np.floor(rounds).clip(FEWEST_ROUNDS, MOST_ROUNDS))
        evaluations = np.where(keeps_best, checks, evaluations)
        every = np.where(evaluations > 0, np.ceil(rounds / (evaluations + 1)), 0)
        every = ones * self._fixed("eval-every", every)
        evaluations = evaluations_in(rounds, every)
        send_bytes = self._evaluation_bytes(funds.traffic, run, keeps_best) > 0
        run = replace(
            run,
            rounds=rounds,
            evaluations=evaluations * question.clients_score * send_bytes,
            validations=validations_in(evaluations, keeps_best, question.is_warm, races),
        )
        return _Schedule(run, every, keeps_best, races, funds.reserve)

    def _funds(self, traffic: Traffic, run: Participation, total: Floats) -> _Funds:
        """`run` has one round."""
        each_round = total_bytes(replace(traffic, enrolment=0, opening=0), run)
        reserve = (run.downloads + run.uploads) * least_cap(self._size) * self.question.is_paced
        left = total - reserve - bytes_by_part(traffic, run).once
        slack = left - self._fixed(_ROUNDS, FEWEST_ROUNDS) * each_round
        return _Funds(traffic, total, reserve, each_round, slack)

    def _scorers(self, funds: _Funds, n_ac: Floats, validators: Floats) -> Floats:
        """The clients that evaluate: as many as the final evaluation's share of bytes pays for."""
        share = _NATURAL_FINAL if self.question.traits.is_natural else _FINAL
        paid = np.floor(np.minimum(share * funds.total, funds.slack / 4) / funds.traffic.final)
        paid = np.maximum(paid, validators).clip(max=self.question.most_scorers)
        scorers = self._fixed("eval-clients", paid.clip(min=self._least_scorers))
        return n_ac if isinstance(scorers, str) else np.asarray(np.minimum(scorers, n_ac))

    def _evaluation_bytes(self, traffic: Traffic, run: Participation, keeps_best: Flags) -> Floats:
        """Under keep-best, evaluations are validations, and no scorer is sent a round's model."""
        idle = run.idle_scorers * self.question.clients_score
        each = idle * (traffic.download + traffic.exchange) + run.scorers * traffic.scores
        return np.asarray(each * ~keeps_best)

    def _paid_rounds(
        self, funds: _Funds, run: Participation, keeps_best: Flags
    ) -> tuple[Floats, Floats]:
        """Return the rounds that the bytes pay for, and the evaluations before the final one."""
        each = self._evaluation_bytes(funds.traffic, run, keeps_best)
        paid = np.minimum(_EARLIER * funds.total, funds.slack / 4) / np.maximum(each, 1e-9)
        evaluations = np.floor(paid).clip(self.question.least_evaluations, _MOST_EVALUATIONS)
        if every := self._fixed("eval-every", 0):
            each += keeps_best * run.scorers * funds.traffic.final
            return funds.for_rounds(run) / (funds.each_round + each / every), evaluations
        return (funds.for_rounds(run) - evaluations * each) / funds.each_round, evaluations

    def _most_rounds(self, n_sc: Floats, traffic: Traffic, steps: Floats, batch: Floats) -> Floats:
        """Those that the limits on computation and on time allow."""
        question = self.question
        least_steps = steps if self.is_work_fixed else np.minimum(steps, question.least_steps)
        rounds: Floats = question.most_samples / (n_sc * least_steps * batch)
        if question.budget_seconds == math.inf:
            return rounds
        in_time = question.budget_seconds / self._round_seconds(n_sc, traffic, steps * batch)
        # The evaluations take about as long as two rounds.
        return np.minimum(rounds, in_time - 2 - _RESERVED_ROUNDS)

    def _validation(
        self, n_ac: Floats, most_bytes: Floats, slack: Floats, rounds: Floats
    ) -> tuple[Floats, Flags, Flags]:
        """Return the scorers that validate, whether the best model is kept, and whether a pilot
        races the rates. A run has either only if its bytes pay for enough validation samples.
        """
        question, always = self.question, np.ones(len(n_ac), bool)
        is_outside, samples = not question.is_familiar, question.validation_samples
        may_keep = bool(self._fixed("keep-best", samples > 0))
        may_race = question.lacks_rate and samples > 0
        may_race = always & self._fixed("pilot", may_race & (rounds >= _FEWEST_ROUNDS_FOR_A_PILOT))
        count = validations_in(_CHECKS[is_outside], may_keep, question.is_warm, may_race)
        traits = question.traits
        share = _VALIDATION_SHARES[is_outside or traits.is_ranked or question.is_warm]
        spare = np.minimum(share * most_bytes, slack / 2)
        # A rare class needs as many validation samples as each of two equal classes.
        samples *= 2 * (1 - traits.baseline) if traits.is_ranked else 1
        paid = np.floor(spare / (1 + count) / question.traffic.final)
        least, most = (np.minimum(math.ceil(n / (samples or 1)), n_ac) for n in _VALIDATION_SAMPLES)
        if self._has("eval-clients"):
            given = question.config["eval-clients"]
            least = most = n_ac if given == "all" else np.minimum(given, n_ac)
        # Outside the evidence, even a few samples tell more than the prediction does.
        least = np.minimum(least, 1) if is_outside and not self._has("eval-clients") else least
        is_paid = paid >= np.maximum(least, np.minimum(self._least_scorers, n_ac))
        keeps_best = always & self._fixed("keep-best", may_keep & (is_paid | question.is_warm))
        races = always & self._fixed("pilot", may_race & is_paid)
        return (keeps_best | races) * np.minimum(paid, most), keeps_best, races

    def _filled(self, drawn: dict[str, Floats], run: Participation, nbytes: Floats) -> Traffic:
        """The traffic whose bits use up `nbytes`. A limit on time allows no finer steps."""
        bits, share = drawn["bits"], drawn["upload_share"]
        once, downloads, uploads, overheads = bytes_by_part(self._traffic(bits, share), run)
        spare = nbytes - once - downloads - uploads - overheads
        bits = bits * (1 + spare / np.maximum(total_bytes(self._paced(bits, share), run), 1e-9))
        question = self.question
        finest = question.most_bits if question.budget_seconds == math.inf else drawn["bits"]
        return self._traffic(bits.clip(self._least_bits, finest), share)

    def _seconds(self, run: Participation, traffic: Traffic, samples: Floats) -> Floats:
        scored = (
            (1 + run.validations) * traffic.final
            + traffic.enrolment
            + run.evaluations * traffic.download
        )
        rounds = run.rounds + _RESERVED_ROUNDS * (self.question.budget_seconds < math.inf)
        seconds: Floats = rounds * self._round_seconds(run.n_sc, traffic, samples)
        seconds += (1 + run.validations) * traffic.exchange_seconds
        return seconds + self._prices.stage_seconds(run.scorers, scored, 0 * scored)

    def _work(self, drawn: dict[str, Floats]) -> tuple[Floats, Floats]:
        """Return the mean batch size, as a client splits its data evenly, and the local steps."""
        size = self.question.traits.samples_per_client
        batches = np.ceil(size / self._fixed("batch-size", np.rint(drawn["batch"])))
        steps = self._fixed("local-epochs", 0) * batches
        steps = steps if self._has("local-epochs") else np.rint(drawn["steps"])
        if self._has("local-steps"):
            steps = (
                self.question.config["local-steps"]
                or self.question.config["local-epochs"] * batches
            )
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
        # All measured runs with many steps or with momentum clipped their gradients.
        return planned | {"is_clipped": 1.0}

    def _paced(self, bits: Floats, upload_share: Floats) -> Traffic:
        """The part of the traffic that the lattice's steps control."""
        question, both = self.question, bits * self._size / 8
        return Traffic(
            download=both * (1 - upload_share) * question.paces_downloads,
            upload=both * upload_share * question.paces_uploads,
        )

    def _traffic(self, bits: Floats, upload_share: Floats) -> Traffic:
        question, paced = self.question, self._paced(bits, upload_share)
        usual, overhead = question.traffic, self._overhead
        return replace(
            usual,
            download=paced.download + (overhead if question.paces_downloads else usual.download),
            upload=paced.upload + (overhead if question.paces_uploads else usual.upload),
        )

    def _round_seconds(self, n_sc: Floats, traffic: Traffic, samples: Floats) -> Floats:
        nbytes = traffic.download + traffic.upload + traffic.extra + traffic.exchange
        seconds = self._prices.stage_seconds(n_sc, nbytes, samples)
        listening = self._prices.slowest(traffic.download, 0 * samples) * self._broadcasts
        return np.asarray(np.maximum(seconds, listening) + traffic.exchange_seconds)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
