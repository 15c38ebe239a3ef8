"""One client's own model: the run's rounds without the others, and the choice among them."""

from collections.abc import Callable, Sequence

import numpy as np

from fedmoo_app.backends.base import Backend
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.model import ClientModel
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import BaselinePlan, ClientState
from fedmoo_app.strategies.aggregators import build_aggregator

_MOST_CANDIDATES, _FEWEST_CANDIDATES, _CANDIDATE_BYTES = 40, 6, 2**28


def train_alone(
    model: ClientModel,
    backend: Backend,
    plan: BaselinePlan,
    weights: Vector,
    client: int,
    is_cancelled: Callable[[], bool],
) -> Vector:
    """The weights of the chosen round; of the last, without validation samples."""
    size, samples = len(backend.model.parameters), model.validation_samples(client)
    shapes = [tuple(each.shape) for each in backend.model.trainable.values()]
    # A rate that was tuned under a server's momentum would be too low without it.
    optimizer = build_aggregator(plan.aggregator, shapes)
    rounds = candidate_rounds(plan.rounds, weights.nbytes) if samples else [plan.rounds]
    state: ClientState = {}
    candidates, losses = [], []
    for number in range(1, plan.rounds + 1):
        if is_cancelled():
            raise FedmooError("it was cancelled")
        trained, loss = model.train_by_itself(
            backend, weights, client, number, plan.steps[client], state, plan.rate_factor
        )
        with np.errstate(all="ignore"):
            update = trained - weights
            update[:size] = optimizer.step(update[:size].copy(), model.local.decay(number))
            weights = weights + update
        if not (abs(loss) < backend.task.diverged_loss and np.isfinite(weights).all()):
            raise FedmooError(f"it diverged in round {number}")
        if number in rounds:
            candidates.append(weights)
            losses.append(model.validation_objective(backend, weights, client) if samples else 0)
    return candidates[chosen_round(rounds, losses, samples)]


def candidate_rounds(rounds: int, model_bytes: int) -> list[int]:
    """Closer together at the start, where a small client may already overfit."""
    count = min(_MOST_CANDIDATES, max(_FEWEST_CANDIDATES, _CANDIDATE_BYTES // model_bytes))
    return sorted({round(each) for each in np.geomspace(1, rounds, count).tolist()})


def chosen_round(rounds: Sequence[int], losses: Sequence[float], samples: int) -> int:
    """Its place in `rounds`: the median, with each weighted by its likelihood on validation.

    Many samples make that the round of the lowest loss. On a dozen, the lowest may lie anywhere
    by chance, and this stays in the middle of the rounds that they cannot tell apart.
    """
    values = np.where(np.isfinite(losses), losses, np.inf)
    if not np.isfinite(lowest := values.min()):
        raise FedmooError("its validation loss is not finite")
    # Relative to the lowest, so that the loss's unit does not matter.
    likelihoods = np.exp(-samples / 2 * (values - lowest) / max(abs(lowest), 1e-12))
    mass = np.cumsum(likelihoods * np.diff(rounds, prepend=0))
    return int(np.searchsorted(mass, mass[-1] / 2, side="right"))
