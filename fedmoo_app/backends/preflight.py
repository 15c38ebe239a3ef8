"""Try the model, the objectives and the criteria on one batch, so that faults are named early."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.autograd import Network
from fedmoo_app.backends.samples import Batch
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.client.trainer import Learner
from fedmoo_app.strategies.criteria import UserCriterion
from fedmoo_app.tasks.objectives import LabelCounts, build_objective, cross_entropy


def trial_batch(input_shape: tuple[int, ...], device: torch.device) -> Batch:
    """Two made-up samples, as the coordinator of real sites has no others."""
    channels_last = (*input_shape[1:], input_shape[0])
    x = generator(0, "trial").standard_normal((2, *channels_last), dtype=np.float32)
    return torch.from_numpy(x).to(device), torch.arange(2, device=device)


def check_objective(key: str, spec: str, label_counts: LabelCounts) -> None:
    objective = build_objective(spec, label_counts, key)
    logits, labels = trial_batch((max(2, len(label_counts)),), torch.device("cpu"))
    with _blaming(key, spec, "focal:2"):
        _check_scalar(objective(logits.requires_grad_(), labels), [logits])


def check_learner(learner: Learner, batch: Batch, num_classes: int) -> None:
    """Leaves the model's weights as it found them."""
    network, (x, y) = learner.network, batch
    initial = network.weights().copy()
    gradient = torch.empty_like(network.parameters)
    with _blaming("model", learner.settings.model, "cnn"):
        _check_model(network, x, num_classes)
        network.gradient(x, y, cross_entropy, gradient)
    network.load(initial)
    for term in learner.scalarization.terms:
        if isinstance(term.criterion, UserCriterion):
            with _blaming("criteria", term.spec, "l2:0.01"):
                _check_scalar(term.criterion.scalar(network), list(network.trainable.values()))
    network.load(initial)
    learner.scalarization.check_stability()


@contextlib.contextmanager
def _blaming(key: str, spec: str, example: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except FedmooError as error:
        raise SettingError(key, spec, str(error), example) from None
    except Exception as error:
        raise SettingError(key, spec, f"failed on a trial batch: {error!r}", example) from error


def _check_model(network: Network, x: Tensor, num_classes: int) -> None:
    if not network.trainable:
        raise FedmooError("has no trainable parameters")
    for name, parameter in network.trainable.items():
        if parameter.dtype != torch.float32:
            raise FedmooError(f"parameter {name} is {parameter.dtype}, not float32")
    logits = network.logits(x)
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if found != (len(x), num_classes):
        raise FedmooError(f"must return logits of shape {(len(x), num_classes)}, not {found}")


def _check_scalar(value: object, inputs: list[Tensor]) -> None:
    if not isinstance(value, Tensor):
        raise FedmooError(f"is not differentiable: it returns {type(value).__name__}, no tensor")
    if value.ndim != 0:
        raise FedmooError(f"is not a scalar: it returns shape {tuple(value.shape)}")
    if not value.isfinite():
        raise FedmooError(f"is not finite: it returns {value.item()} at the initial model")
    parts = torch.autograd.grad(value, inputs, allow_unused=True) if value.requires_grad else ()
    gradients = [part for part in parts if part is not None]
    if not gradients:
        raise FedmooError("is not differentiable: no gradient reaches the model")
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise FedmooError("has a gradient that is not finite at the initial model")
