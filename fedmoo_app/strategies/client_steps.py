"""Numbers that a client measures for a selector."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.backends.samples import Batch
from fedmoo_app.client.trainer import Learner
from fedmoo_app.tasks.objectives import Objective


def rms_loss(learner: Learner, chunks: Iterable[Batch]) -> float:
    """The root mean square of the samples' cross-entropies."""
    losses = torch.cat(
        [
            functional.cross_entropy(learner.network.logits(x), y, reduction="none")
            for x, y in chunks
        ]
    )
    return math.sqrt(losses.double().square().mean())


def train_measuring_gradients(
    learner: Learner,
    anchor: Tensor,
    batches: Iterable[Batch],
    objective: Objective,
    server_round: int,
) -> tuple[float, float]:
    """`Learner.train`, and learning rate * the sum of an epoch's squared gradient norms."""
    squares: list[float] = []

    def differentiate(x: Tensor, y: Tensor, out: Tensor) -> Tensor | float:
        value = learner.network.gradient(x, y, objective, out)
        squares.append(float(out.square().sum()))
        return value

    gradient = torch.empty_like(learner.network.parameters)
    loss = learner.descend(learner.point(anchor), batches, differentiate, gradient, server_round)
    return float(loss), learner.rate(server_round) * sum(squares) / learner.settings.local_epochs
