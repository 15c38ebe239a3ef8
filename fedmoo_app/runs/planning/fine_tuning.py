"""The rule for a run that fine-tunes a large model, of which the measured runs say nothing.

Its bits, rate and schedule follow docs/measurements/fine-tuning.md. The rest is untuned.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.protocol.layout import Role
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import SafePlan, SafePoint
from fedmoo_app.runs.inherited_keys import earlier_rate
from fedmoo_app.runs.planning.adapter import BITS, MOST_PASSES, most_samples
from fedmoo_app.runs.setup import Setup
from fedmoo_app.settings import Settings
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.predictor import Rule
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.rules import selecting
from fedmoo_app.surrogate.search.space import FEWEST_ROUNDS, Runs, RunSpace
from fedmoo_app.surrogate.search.whole_run import affordable_space
from fedmoo_app.tasks.keys import FINE_TUNED, adapts_pretrained

_BATCH = 8
# Adam starts afresh in each round, so a shorter visit learns less from its samples.
_FEWEST_STEPS = 8
# Small clients train in cohorts, so that a round has about this many distinct samples.
_ROUND_SAMPLES = 64
_UPLOAD_SHARE, _MOST_BITS, _CLIP = 0.4, 10.0, 1.0
# For rank 1, in layers with at most this many inputs. Adam moves each weight by about the rate, so
# more inputs, or a higher rank, need a lower one.
_RATE, _WIDTH = 0.008, 512
# This share of the rounds keeps a rate that is somewhat too high from wrecking the model.
_WARM_UP = 0.1
# After more passes over the data, the last model may not be the best.
_HARMLESS_EPOCHS = 3
_VALIDATION_SAMPLES = 500
_POOLS = (1, 0.5, 0.25, 0.1, 0)


@dataclass(frozen=True)
class FineTuningRule(Rule):
    """Train on all the samples that the limit allows, in as many rounds as the bytes pay for."""

    setup: Setup

    def recommend(self, question: Question) -> SafePlan:
        space = affordable_space(self._narrowed(question))
        question, (runs, row) = space.question, _largest_run(space)
        designs, trainable = runs.designs, self.setup.settings.trainable
        n_ac, n_sc, rounds = (
            int(each[row]) for each in (designs.n_ac, designs.n_sc, designs.rounds)
        )
        samples, nbytes = float(runs.samples[row]), float(runs.nbytes[row])
        planned, notes = space.settings(runs, row), []
        if "warmup-rounds" not in question.fixed:
            planned["warmup-rounds"] = min(rounds // 2, max(2, round(_WARM_UP * rounds)))
        if samples < n_ac * question.traits.samples_per_client and not space.is_work_fixed:
            is_limit = samples > question.most_samples / 2
            advice = "compute-limit" if is_limit else "the budget"
            notes.append(f"The run does not see all of the data. Raise {advice} to train on more.")
        return SafePlan(
            format=2,
            scope="all",
            chosen=SafePoint(
                n_ac=n_ac,
                n_sc=n_sc,
                rounds=rounds,
                cost_percent=100 * nbytes / question.full_bytes,
                megabytes=nbytes / MEGABYTE,
                spend=float(runs.spend[row]),
                modelled_seconds=float(runs.seconds[row]),
                settings=planned,
                predicted_loss=None,
                predicted_accuracy=None,
            ),
            reason=f"{selecting(n_ac, n_sc, rounds)} fine-tunes with trainable={trainable} on "
            f"about {samples:,.0f} samples.",
            warnings=(),
            notes=("A plan for fine-tuning follows rules, so it predicts no score.", *notes),
            dataset="",
        )

    def _narrowed(self, question: Question) -> Question:
        """With the keys that the rule sets without regard to the limits."""
        settings, size = self.setup.settings, question.traits.samples_per_client
        presets: Config = {**question.presets, "batch-size": _BATCH}
        if settings.learning_rate_decay == 1:
            presets["schedule"] = "cosine"
        if settings.optimizer != "sgd":
            presets["optimizer"] = settings.optimizer
            presets["learning-rate"] = earlier_rate(settings) or self._rate()
            presets["clip-gradient"] = _CLIP
        presets = {key: value for key, value in presets.items() if key not in settings.chosen_keys}
        config = {**question.config, **presets}
        # What the user has fixed may need more.
        visits = question.given("num-server-rounds", FEWEST_ROUNDS) * question.given("n-sc", 1)
        samples = most_samples(settings, self.setup.federation)
        samples = max(samples, visits * question.least_cohort * min(config["batch-size"], size))
        may_overfit = samples > _HARMLESS_EPOCHS * size * question.traits.clients
        lacks_rate = question.lacks_rate and settings.optimizer == "sgd"
        left_alone = {"aggregator", "patience", "weight-average", *keys.OF_THE_OPTIMISER}
        if not (may_overfit or question.is_warm or question.least_evaluations):
            # Scoring a sample takes half as long as training on it.
            left_alone.add("keep-best")
            if "eval-every" not in question.fixed:
                config["eval-every"] = presets["eval-every"] = 0
                left_alone.add("eval-every")
        return replace(
            question,
            config=config,
            presets=presets,
            fixed=question.fixed | left_alone,
            lacks_rate=lacks_rate,
            most_samples=samples,
            most_scorers=math.ceil(_VALIDATION_SAMPLES / (question.validation_samples or 1)),
            least_steps=_FEWEST_STEPS,
            most_bits=_MOST_BITS,
        )

    def _rate(self) -> float:
        entries = self.setup.model.layout.having(Role.SHARED)
        shapes = [entry.shape for entry in entries if ".lora_A." in entry.name]
        if not shapes:
            return self.setup.settings.learning_rate
        width = np.mean([math.prod(shape[1:]) for shape in shapes])
        return float(f"{_RATE * min(1, _WIDTH / width) / shapes[0][0] ** 0.5:.2g}")


def _largest_run(space: RunSpace) -> tuple[Runs, int]:
    """Among those with the largest pool that the limits pay for. Rounds count beside samples."""
    question, size = space.question, space.question.traits.samples_per_client
    longest = MOST_PASSES * math.ceil(size / question.config["batch-size"])
    steps = np.geomspace(longest, 1, 24).round()
    design = {
        "cohort": max(1 if question.is_iid else 2, _ROUND_SAMPLES / size),
        "bits": BITS,
        "upload_share": _UPLOAD_SHARE,
        "steps": steps,
        "awareness": 2 * (question.budget_spend < math.inf),
        # The question has fixed these.
        **dict.fromkeys(("batch", "rate", "damping", "decay", "memory"), 1),
    }
    ones = np.ones(len(steps))
    for pool in _POOLS:
        drawn = {name: ones * value for name, value in (design | {"pool": pool}).items()}
        runs = space.runs_with(drawn, ones * min(question.budget_bytes, 1e15))
        if not runs.excess.all():
            shortness = np.minimum(1, runs.designs.steps / _FEWEST_STEPS) ** 0.5
            merit = (runs.excess == 0) * runs.samples * runs.designs.rounds**0.25 * shortness
            return runs, int(merit.argmax())
    return space.smallest, 0


def is_fine_tuning(settings: Settings) -> bool:
    return settings.task in FINE_TUNED or adapts_pretrained(settings.model, settings.trainable)
