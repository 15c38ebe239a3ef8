"""Try users' code on a made-up batch, so that its faults are named before training."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError, SettingError, is_out_of_memory
from fedmoo_app.base.seeds import generator
from fedmoo_app.base.text import listed
from fedmoo_app.records.results import NO_SCORES
from fedmoo_app.records.schema import ID_KINDS, TRIAL_SAMPLES, TRIAL_TOKENS, Input, Schema
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.networks.calling import NamedTensors


def trial_inputs(schema: Schema, draw: int = 0) -> NamedTensors:
    """Made-up samples, as the server of real sites has no others."""
    shape = (TRIAL_SAMPLES, *schema.input_shape[1:], schema.input_shape[0])
    rng = generator(draw, "trial")
    if schema.inputs:
        made_up = {each.name: _ended(each, _made_up(each, rng)) for each in schema.inputs}
        return NamedTensors({name: torch.tensor(x) for name, x in made_up.items()}, TRIAL_SAMPLES)
    if schema.has_marks:
        ids = rng.integers(max(1, schema.vocabulary), size=(TRIAL_SAMPLES, TRIAL_TOKENS))
        marks = np.broadcast_to(np.arange(TRIAL_TOKENS) >= TRIAL_TOKENS // 2, ids.shape)
        return NamedTensors.of_dense(torch.from_numpy(np.stack([ids, marks], axis=2)))
    if schema.input_kind in ID_KINDS:
        ids = rng.integers(max(1, schema.vocabulary), size=shape)
        return NamedTensors.of_dense(torch.from_numpy(ids))
    return NamedTensors.of_dense(torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)))


def _made_up(described: Input, rng: np.random.Generator) -> np.ndarray:
    """Ones and then zeros pass for ids, for categories, and for a mask of either convention."""
    shape, batch_axis = described.shape, described.batch_axis
    if described.fill:
        return np.resize(described.fill, shape)
    if described.dtype == "float32":
        return rng.random(shape)
    axes = [axis for axis, size in enumerate(shape) if axis != batch_axis and size > 1]
    if not axes:
        return np.ones(shape)
    places, size = np.indices(shape, sparse=True), shape[axes[-1]]
    is_first = batch_axis is None or places[batch_axis] == 0
    return np.broadcast_to(places[axes[-1]] < np.where(is_first, size - 1, size // 2), shape)


def _ended(described: Input, values: np.ndarray) -> np.ndarray:
    """In its own type, and with any end-of-sequence id once in each sample, at the end."""
    if end := described.end_id:
        values = np.where(values == end, end - 1 if end > 2 else 0, values)
        np.moveaxis(values, described.batch_axis or 0, 0)[..., -1] = end
    return values.astype(described.dtype)


def trial_batch(task: Task, device: torch.device) -> tuple[NamedTensors, Tensor]:
    return trial_inputs(task.schema).to(device), task.trial_targets(TRIAL_SAMPLES).to(device)


def check_objective(objective: Objective, outputs: Any, targets: Tensor) -> None:
    if isinstance(outputs, Tensor):
        outputs = outputs.detach().clone().requires_grad_()
        check_scalar(objective(outputs, targets), [outputs])
    else:
        objective(outputs, targets)


@torch.no_grad()
def check_task(task: Task, outputs: Any, targets: Tensor) -> None:
    """It also shows the task the shapes of its sums, which a server must know."""
    loss = task.loss(outputs, targets)
    if not (isinstance(loss, Tensor) and loss.ndim == 0):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise FedmooError(f"its loss must be a scalar tensor, not {found}")
    once = task.tally(outputs, targets)
    if task.main_metric not in (scores := task.scores(once)):
        raise FedmooError(
            f"its main_metric {task.main_metric!r} is not among its scores, {listed(scores)}"
        )
    if taken := sorted(NO_SCORES & scores.keys()):
        raise FedmooError(f"a score cannot be named {taken[0]!r}, which `evaluate` uses")
    if isinstance(outputs, Tensor) and len(outputs) == len(targets):
        twice = task.tally(torch.cat([outputs, outputs]), torch.cat([targets, targets]))
        for name, values in once.sums.items():
            pairs = zip(values, twice.sums[name], strict=True)
            if any(
                math.isfinite(one) and abs(two - 2 * one) > 1e-3 * abs(one) + 1e-6
                for one, two in pairs
            ):
                raise FedmooError(
                    f"its sum {name!r} does not double with the batch, so it cannot be added over "
                    "batches and clients; return totals from `sums`, and divide in `metrics`"
                )


@contextlib.contextmanager
def blaming(key: str, spec: str, example: str, hint: str = "") -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except SettingError:
        raise
    except FedmooError as error:
        raise SettingError(key, spec, str(error), example) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"failed on a trial batch: {error!r}{hint}"
        raise SettingError(key, spec, problem, example) from error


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
    if not all(gradient.to_dense().isfinite().all() for gradient in gradients):
        raise FedmooError("has a gradient that is not finite at the initial model")
