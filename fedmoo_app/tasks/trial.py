"""Try users' code on a made-up batch, so that its faults are named before training."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.objectives import LabelCounts, build_objective

_TRIAL_SAMPLES = 2


def trial_batch(
    input_shape: tuple[int, ...], task: Task, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Made-up samples, channels last, as the server of real sites has no others."""
    shape = (_TRIAL_SAMPLES, *input_shape[1:], input_shape[0])
    x = generator(0, "trial").standard_normal(shape, dtype=np.float32)
    return torch.from_numpy(x).to(device), task.trial_targets(_TRIAL_SAMPLES).to(device)


def check_objective(key: str, spec: str, task: Task, label_counts: LabelCounts) -> None:
    objective = build_objective(spec, label_counts, key)
    # A site may hold one class, but no model has fewer than two.
    outputs, targets = trial_batch((max(2, task.outputs),), task, torch.device("cpu"))
    with blaming(key, spec, "focal:2"):
        check_scalar(objective(outputs.requires_grad_(), targets), [outputs])


@contextlib.contextmanager
def blaming(key: str, spec: str, example: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except FedmooError as error:
        raise SettingError(key, spec, str(error), example) from None
    except Exception as error:
        raise SettingError(key, spec, f"failed on a trial batch: {error!r}", example) from error


def check_scalar(value: object, inputs: list[Tensor]) -> None:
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
