"""Refuses a model that cannot fit in memory, before its weights are downloaded or read."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import psutil
import torch

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.model_names import ModelName

# The float32 copies of a model that a process must hold at once, by what it does with it. A frozen
# base is shared, kept for clients that lack it, and loaded once more for each thread. Training all
# weights adds gradients, updates and the optimiser's state.
COPIES = {"predict": 1, "frozen": 3, "all": 6}


def check_fits_in_memory(transformers: Any, name: ModelName, use: str) -> None:
    weights, memory = _weights(transformers, name), _memory()
    if (needed := 4 * weights * COPIES[use]) > memory:
        adapts = use == "all" and 4 * weights * COPIES["frozen"] <= memory
        raise FedmooError(
            f"does not fit in memory: its {weights / 1e6:,.0f} million weights need about "
            f"{needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB. "
            + ("Set trainable=lora" if adapts else "Choose a smaller model")
        )


@functools.lru_cache(maxsize=8)
def _weights(transformers: Any, name: ModelName) -> int:
    """Of its body, or 0 for an architecture that cannot be built without values."""
    config = name.loaded_by(transformers.AutoConfig)
    with contextlib.suppress(Exception), torch.device("meta"):
        body = transformers.AutoModel.from_config(config, trust_remote_code=False)
        return sum(each.numel() for each in body.parameters())
    return 0


def _memory() -> int:
    """With swap, and within a container's limit."""
    memory = int(psutil.virtual_memory().total + psutil.swap_memory().total)
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory
