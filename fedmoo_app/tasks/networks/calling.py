"""Calls a torch model on stored samples, in the layout and the precision that it takes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def channels_first(x: Tensor) -> Tensor:
    """Samples are stored channels last; torch models take them channels first."""
    if x.ndim < 3:
        return x
    permuted = x.movedim(-1, 1)
    # With one channel, `contiguous` keeps strides that make convolutions answer channels last,
    # on which a model's `view` fails.
    return permuted.reshape(-1).view(permuted.shape)


@contextlib.contextmanager
def trying(module: nn.Module) -> Iterator[None]:
    """In evaluation mode, and without a trace in the layers' modes or torch's generator."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        with torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def input_dtype(module: nn.Module, x: Tensor) -> torch.dtype:
    """That of `x`, a trial batch, unless the model runs only on that of some of its parameters."""
    own = dict.fromkeys(each.dtype for each in module.parameters() if each.is_floating_point())
    if x.is_floating_point() and own.keys() - {x.dtype}:
        for dtype in (x.dtype, *own):
            with contextlib.suppress(Exception), trying(module), torch.no_grad():
                module(x.to(dtype, copy=True))
                return dtype
    return x.dtype


def with_batch_axis(outputs: Any, samples: int) -> Any:
    """A model's `squeeze()` also drops a batch axis of one."""
    if samples == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,):
        return outputs.unsqueeze(0)
    return outputs
