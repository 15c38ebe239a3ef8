"""Local training and scoring with one reusable model."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain
from operator import add

import torch
from torch import Tensor

from fedmoo_app.backends.autograd import Network
from fedmoo_app.backends.flat import state_problem
from fedmoo_app.backends.samples import Batch, Indices, Samples, batch_sizes
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.exchange import Vector
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.criteria import Point
from fedmoo_app.strategies.optimizers import OPTIMIZERS
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.tasks.classification import Tally
from fedmoo_app.tasks.models import build_model
from fedmoo_app.tasks.objectives import Objective

# Writes a batch's gradient into its last argument and returns the objective's value.
Differentiate = Callable[[Tensor, Tensor, Tensor], Tensor | float]


class Learner:
    """Serves any client, one at a time; nothing of a client outlasts the next `load`."""

    def __init__(
        self,
        settings: Settings,
        input_shape: tuple[int, ...],
        num_classes: int,
        device: torch.device,
        reference: Batch | None = None,
    ) -> None:
        self.settings = settings
        module = build_model(settings.model, input_shape, num_classes, settings.seed)
        if problem := state_problem(module):
            raise SettingError("model", settings.model, problem, "cnn")
        self.network = Network(module, input_shape, device)
        self.scalarization = Scalarization(settings)
        self._reference = reference
        self._gradient = torch.empty_like(self.network.parameters)

    def point(self, anchor: Tensor, theta: Tensor | None = None) -> Point:
        theta = self.network.parameters if theta is None else theta
        return Point(theta, anchor, self.network, self._reference)

    def anchor(self, weights: Vector) -> Tensor:
        """The trainable part of `weights`, shared rather than copied where torch allows it."""
        trainable = weights[: len(self.network.parameters)]
        tensor = torch.from_numpy(trainable) if weights.flags.writeable else torch.tensor(trainable)
        return tensor.to(self.network.parameters.device)

    def epochs(
        self, samples: Samples, indices: Indices, server_round: int, client: int
    ) -> Iterator[Batch]:
        shuffler = generator(self.settings.seed, "batches", server_round, client)
        sizes = batch_sizes(len(indices), self.settings.batch_size)
        return chain.from_iterable(
            samples.batches(shuffler.permutation(indices), sizes)
            for _ in range(self.settings.local_epochs)
        )

    def rate(self, server_round: int) -> float:
        return self.settings.learning_rate * self.settings.learning_rate_decay ** (server_round - 1)

    def train(
        self, anchor: Tensor, batches: Iterable[Batch], objective: Objective, server_round: int = 1
    ) -> float:
        """Train the loaded model; return the objective's mean over the batches."""

        def differentiate(x: Tensor, y: Tensor, out: Tensor) -> Tensor | float:
            return self.network.gradient(x, y, objective, out)

        return float(
            self.descend(self.point(anchor), batches, differentiate, self._gradient, server_round)
        )

    def descend(
        self,
        point: Point,
        batches: Iterable[Batch],
        differentiate: Differentiate,
        gradient: Tensor,
        server_round: int,
    ) -> Tensor | float:
        """The local loop, for one client's vector or a cohort's matrix."""
        step = OPTIMIZERS[self.settings.optimizer](point.theta, self.rate(server_round))
        total: Tensor | float = 0.0
        steps = 0
        for x, y in batches:
            value = differentiate(x, y, gradient)
            self.scalarization.mix(point, value, gradient)
            step(gradient)
            total = total + value
            steps += 1
        return total / steps

    def tally(self, samples: Samples, indices: Indices) -> Tally:
        tallies = (
            Tally.of(self.network.logits(x).float().cpu().numpy(), y.cpu().numpy())
            for x, y in samples.chunks(indices)
        )
        return reduce(add, tallies)

    @torch.no_grad()
    def objective_value(self, samples: Samples, indices: Indices, objective: Objective) -> float:
        total = sum(
            len(y) * float(objective(self.network.logits(x), y)) for x, y in samples.chunks(indices)
        )
        return total / len(indices)
