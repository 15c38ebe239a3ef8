"""The loss on training samples that the coordinator keeps to itself, for FilFL's filter."""

from collections.abc import Callable
from functools import cache

from fedmoo_app.backends.devices import choose_device
from fedmoo_app.backends.samples import Samples
from fedmoo_app.client.trainer import Learner
from fedmoo_app.data.federation import Holding
from fedmoo_app.protocol.exchange import Vector
from fedmoo_app.records.settings import Settings

HeldOutLoss = Callable[[Vector], float]


def held_out_loss(settings: Settings, holding: Holding | None) -> HeldOutLoss | None:
    """None where no samples are reserved. The model is built on first use."""
    if holding is None or not len(holding.reference):
        return None
    dataset, device = holding.dataset, choose_device("cpu")
    samples = Samples(dataset, "train", device)

    @cache
    def learner() -> Learner:
        return Learner(settings, dataset.input_shape, dataset.num_classes, device)

    def loss(weights: Vector) -> float:
        learner().network.load(weights)
        return learner().tally(samples, holding.reference).scores()["loss"]

    return loss
