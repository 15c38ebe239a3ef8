"""A cohort of equally sized clients trained as one computation, which is what fills a GPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap

from fedmoo_app.backends.autograd import channels_first
from fedmoo_app.backends.samples import Batch
from fedmoo_app.client.trainer import Learner
from fedmoo_app.tasks.objectives import cross_entropy


def train_together(
    learner: Learner,
    anchor: Tensor,
    cohort_batches: Sequence[Iterator[Batch]],
    server_round: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return each client's parameters (clients x parameters) and mean cross-entropy."""
    network = learner.network
    sizes = [parameter.numel() for parameter in network.trainable.values()]

    def loss(theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        named = {
            name: part.view(parameter.shape)
            for (name, parameter), part in zip(
                network.trainable.items(), theta.split_with_sizes(sizes), strict=True
            )
        }
        return cross_entropy(functional_call(network.module, named, (channels_first(x),)), y)

    thetas = anchor.repeat(len(cohort_batches), 1)

    def differentiate(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        gradients, values = vmap(grad_and_value(loss))(thetas, x, y)
        out.copy_(gradients)
        return torch.as_tensor(values)

    stacked = (
        (torch.stack([x for x, _ in step]), torch.stack([y for _, y in step]))
        for step in zip(*cohort_batches, strict=True)
    )
    network.set_training(True)
    point = learner.point(anchor, thetas)
    losses = learner.descend(point, stacked, differentiate, torch.empty_like(thetas), server_round)
    return thetas, torch.as_tensor(losses)


def can_train_together(learner: Learner, batch: Batch) -> bool:
    """Try it: vmap refuses dropout, branches on data and much else that a model may do."""
    if learner.network.has_buffers or not learner.scalarization.elementwise:
        return False
    try:
        train_together(learner, learner.network.parameters, [iter([batch]), iter([batch])])
    except Exception:
        return False
    return True
