"""From a model's name to the fastest backend that suits it."""

from dataclasses import dataclass
from functools import partial

import torch

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.models import build_model
from fedmoo_app.tasks.trial import trial_batch

# Fastest first; the last suits every model.
BACKENDS: list[type[Backend]] = [Compiled, Batched, Autograd]


@dataclass(frozen=True)
class ModelSettings:
    model: str
    seed: int
    device: str


def build_backend(
    settings: ModelSettings, input_shape: tuple[int, ...], task: Task, device: torch.device
) -> Backend:
    build = partial(build_model, settings.model, input_shape, task.outputs, settings.seed)
    try:
        model = FlatModel(build, trial_batch(input_shape, task, device)[0])
    except SettingError:
        raise
    except FedmooError as error:
        raise SettingError("model", settings.model, str(error), "cnn") from None
    return next(filter(None, (kind.suited_to(model, task, input_shape) for kind in BACKENDS)))
