"""The local loop: each batch's gradient, then the client steps, then the optimiser."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.base.errors import SettingError
from fedmoo_app.protocol.descent import Descent
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.settings import LocalSettings
from fedmoo_app.strategies.augmentation import Augmentation
from fedmoo_app.strategies.client_steps import (
    Batch,
    ClientStep,
    ClipGradient,
    GradientNorm,
    Training,
)
from fedmoo_app.strategies.corrections import build_correction
from fedmoo_app.strategies.criteria import Criterion, Restraint
from fedmoo_app.strategies.fairness import GroupCriterion, Parity
from fedmoo_app.strategies.optimizers import OPTIMIZERS, Tuning
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.strategies.terms import parse_constraints
from fedmoo_app.tasks.build import task_class
from fedmoo_app.tasks.networks.calling import NamedTensors

# Writes a batch's gradient into its last argument and returns the objective's value.
Differentiate = Callable[[NamedTensors, Tensor, Tensor], Tensor | float]
_LEAST_RATE = 1e-25


def longest_gradient(settings: LocalSettings) -> float:
    return settings.clip_gradient or task_class(settings.task).longest_gradient


def standing_steps(settings: LocalSettings, scalarization: Scalarization) -> tuple[ClientStep, ...]:
    """The steps of every client in every round, in the order in which they act."""
    clipping = [ClipGradient(longest_gradient(settings))] if longest_gradient(settings) else []
    return (scalarization, *clipping)


class LocalTraining:
    def __init__(self, settings: LocalSettings) -> None:
        self.settings = settings
        # On the server, a pilot sets what multiplies every rate.
        self.factor = 1.0
        self.scalarization = Scalarization(
            settings.lambda_, settings.criteria, settings.scalarization
        )
        self.terms = [*self.scalarization.terms, *parse_constraints(settings.constraints)]
        self.group_criteria: dict[str, GroupCriterion] = {
            term.spec: term.criterion
            for term in self.terms
            if isinstance(term.criterion, GroupCriterion)
        }
        self.fairness = {
            s: each for s, each in self.group_criteria.items() if isinstance(each, Parity)
        }
        # The model's own criteria that have a limit.
        self.restrained = {
            term.spec: term.criterion
            for term in self.terms
            if isinstance(term.criterion, Criterion) and term.limit is not None
        }
        self.correction = build_correction(settings.correction)
        self.personalisation = parse_personalisation(settings.personalise)
        self._optimizer = OPTIMIZERS[settings.optimizer]
        self._refuse_clashes()
        self.augmentation = Augmentation(settings.augment, settings.conventions.crops_real_targets)
        self._steps = standing_steps(settings, self.scalarization)
        self.keeps = tuple(name for step in self.steps_for(Work.TRAIN) for name in step.keeps)

    @property
    def has_lasting_state(self) -> bool:
        """Whether a client's state is too valuable to lose with a restart."""
        return bool(self.correction or self.personalisation)

    @property
    def needs_held_out(self) -> bool:
        return any(term.criterion.needs_held_out for term in self.terms)

    def rate(self, server_round: int) -> float:
        return self.factor * self._scheduled_rate(server_round)

    def _scheduled_rate(self, server_round: int) -> float:
        """It rises evenly to its full value in the last warm-up round. The cosine follows, and
        would reach 0 in the round after the last.
        """
        settings = self.settings
        rate = settings.learning_rate * settings.learning_rate_decay ** (server_round - 1)
        # Methods divide by it.
        rate, warmup = max(rate, _LEAST_RATE), settings.warmup_rounds
        if server_round <= warmup:
            return rate * server_round / warmup
        if settings.schedule == "cosine":
            progress = (server_round - warmup - 1) / max(1, settings.num_server_rounds - warmup)
            return rate * (1 + math.cos(math.pi * min(1, progress))) / 2
        return rate

    def decay(self, server_round: int) -> float:
        return self._scheduled_rate(server_round) / self.settings.learning_rate

    def samples_trained(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        """In one round, by clients of these sizes."""
        settings = self.settings
        batches = self.batches(sizes)
        return sizes * (
            settings.local_steps / batches if settings.local_steps else settings.local_epochs
        )

    def steps_taken(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        """Likewise."""
        if self.settings.local_steps:
            return np.full(len(sizes), self.settings.local_steps)
        return np.asarray(self.settings.local_epochs * self.batches(sizes))

    def steps_counted(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.counted(self.steps_taken(sizes))

    def counted(self, steps: NDArray[Any]) -> NDArray[np.float64]:
        """Each step counts for as far as momentum carries its gradient within the round."""
        momentum = self.settings.momentum
        cut_off = momentum * (1 - momentum**steps) / (1 - momentum)
        return np.asarray((steps - cut_off) / (1 - momentum))

    def batches(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        """In an epoch."""
        return np.asarray(np.ceil(sizes / self.settings.batch_size))

    def steps_for(self, work: Work, weights: Mapping[str, float] = {}) -> tuple[ClientStep, ...]:
        """For the global model. `weights` are those of the `restrained` criteria."""
        norm = [GradientNorm(self.settings.local_epochs)] if Work.GRADIENT_NORM in work else []
        weighted = [(self.restrained[spec], weight) for spec, weight in weights.items() if weight]
        restraint = [Restraint(weighted)] if weighted else []
        return (*norm, *restraint, *self._steps, *filter(None, [self.correction]))

    def personal_steps(self, *last: ClientStep) -> tuple[ClientStep, ...]:
        """For a client's own model."""
        return (*self._steps, *last)

    def descent(self, rate: float, steps: tuple[ClientStep, ...]) -> Descent | None:
        """What `descend` would do, if it is no more than the kernels can."""
        settings, penalties = self.settings, self.scalarization.penalties()
        is_known = all(step is self.scalarization or type(step) is ClipGradient for step in steps)
        if penalties is None or steps != self._steps or not is_known:
            return None
        tuning = rate, settings.momentum, settings.weight_decay, longest_gradient(settings)
        return Descent(settings.optimizer, *tuning, **penalties)

    def plain_descent(self, server_round: int) -> Descent | None:
        return self.descent(self.rate(server_round), self.steps_for(Work.TRAIN))

    def descend(
        self,
        training: Training,
        steps: tuple[ClientStep, ...],
        batches: Iterable[Batch],
        differentiate: Differentiate,
        gradient: Tensor,
    ) -> Tensor | float:
        """Train one client's vector or a cohort's matrix; return the objective's mean."""
        tuning = Tuning(training.rate, self.settings.momentum, self.settings.weight_decay)
        move = self._optimizer.start(training.point.theta, tuning)
        total: Tensor | float = 0.0
        count = 0
        for x, y in batches:
            loss = differentiate(x, y, gradient)
            for step in steps:
                step.correct(training, loss, gradient)
            move(gradient)
            total = total + loss
            count += 1
        for step in steps:
            step.finish(training)
        return total / count

    def check_stability(self) -> None:
        settings, alpha = self.settings, self.scalarization.alpha
        product = settings.learning_rate * self.scalarization.curvature
        limit = self._optimizer.stable_below * (1 + settings.momentum)
        if product >= limit and not longest_gradient(settings):
            problem = (
                f"{settings.optimizer.upper()} must diverge: it needs learning-rate * 2 * alpha * "
                f"(sum of l2 and proximal coefficients) < {limit:g}, and this is {product:.4g} "
                f"(learning-rate {settings.learning_rate:g}, alpha {alpha:.4g} from lambda "
                f"{settings.lambda_:g}). Lower the coefficients, lambda or the learning rate"
            )
            raise SettingError("criteria", settings.criteria, problem, "l2:0.001")

    def suspects(self) -> str:
        """The settings to lower when training diverges."""
        settings = self.settings
        text = f"learning-rate={settings.learning_rate:g}"
        if self.scalarization.alpha:
            text += f', lambda={settings.lambda_:g} or criteria="{settings.criteria}"'
        return text + (f", or change correction={settings.correction}" if self.correction else "")

    def _refuse_clashes(self) -> None:
        settings = self.settings
        if settings.momentum and not self._optimizer.takes_momentum:
            problem = f"is for optimizer=sgd, and {settings.optimizer} has its own"
            raise SettingError("momentum", settings.momentum, problem, 0.0)
        if self.correction and self.correction.needs_sgd and settings.optimizer != "sgd":
            problem = f"reads updates as steps of SGD, and this run has {settings.optimizer}"
            raise SettingError("correction", settings.correction, problem, "feddyn:0.1")
        pull = self.personalisation and self.personalisation.pull
        if pull and pull * settings.learning_rate >= self._optimizer.stable_below:
            problem = f"must diverge at learning-rate={settings.learning_rate:g}; lower either"
            raise SettingError("personalise", settings.personalise, problem, "ditto:0.1")
        if settings.local_steps and settings.local_epochs != 1:
            problem = (
                f"and local-epochs={settings.local_epochs} both say how long to train; set one"
            )
            raise SettingError("local-steps", settings.local_steps, problem, 0)
        if settings.learning_rate * settings.weight_decay >= 1:
            problem = f"would wipe out the weights at learning-rate={settings.learning_rate:g}"
            raise SettingError("weight-decay", settings.weight_decay, problem, 0.0001)
