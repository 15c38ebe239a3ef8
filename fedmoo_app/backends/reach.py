"""Finds the trainable tensors that get no gradient, so that a run names them before it trains."""

import numpy as np
import torch

from fedmoo_app.backends.base import Backend
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.tasks.networks.trainable import parse_trainable
from fedmoo_app.tasks.trial import trial_batch, trial_inputs

# A batch may happen to pass a layer by, as under stochastic depth.
_MOST_BATCHES = 6
# Of the noise on the weights, since one that starts at zero hides those before it.
_SPREAD = 0.02
_MOST_NAMED = 8


def check_reach(backend: Backend, settings: ModelSettings) -> list[str]:
    """Returns a warning, as a model may have spare parts. LoRA that trains nothing is refused."""
    names, unreached = list(backend.model.trainable), _unreached(backend)
    if not unreached:
        return []
    adapters = {name for name in names if ".lora_" in name}
    is_dead = adapters <= set(unreached) and unreached != names
    if is_dead and parse_trainable(settings.trainable).rank and not settings.conventions.lenient:
        layers = dict.fromkeys(name.partition(".lora_")[0] for name in names if name in adapters)
        problem = (
            f"no gradient reaches the adapters of {_named(list(layers))}, so only the head would "
            "train. The model must use those layers, and without detach(), .data or no_grad()"
        )
        raise SettingError("trainable", settings.trainable, problem, "head")
    return [
        f"On trial batches, no gradient of the loss reached {len(unreached)} of the model's "
        f"{len(names)} trainable tensors: {_named(unreached)}. The model leaves them unused, "
        "or cuts them off by a step such as detach(), no_grad() or rounding, so they do not learn."
    ]


def _named(names: list[str]) -> str:
    """In full, as a tensor's name often differs from another's only at its end."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)


def _unreached(backend: Backend) -> list[str]:
    """Those whose gradient is zero throughout. The model is left as it was."""
    model, task = backend.model, backend.task
    sizes = [each.numel() for each in model.trainable.values()]
    undo = model.undoing()
    gradient, y = torch.empty_like(model.parameters), trial_batch(task, model.device)[1]
    unreached, rng = set(model.trainable), generator(0, "reach")
    for draw in range(_MOST_BATCHES):
        if draw:
            noise = torch.from_numpy(rng.standard_normal(len(gradient), np.float32))
            model.parameters.add_(noise.to(model.device), alpha=_SPREAD)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(draw)
                x = trial_inputs(task.schema, draw).to(model.device)
                backend.gradient(x, y, task.loss, gradient)
        except Exception:
            # The model has passed its trial, and need not take other weights or made-up samples.
            continue
        finally:
            undo()
        parts = zip(model.trainable, gradient.split_with_sizes(sizes), strict=True)
        unreached -= {name for name, part in parts if part.any()}
        if not unreached:
            break
    return [name for name in model.trainable if name in unreached]
