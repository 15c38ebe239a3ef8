"""Recurrent layers under cuDNN, which clashes with one vector, evaluation mode and bfloat16."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def suit_recurrent_layers(model: nn.Module) -> None:
    """Their classes, tensors and results stay."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            # It would move the weights out of the vector. cuDNN packs a copy for each call instead.
            vars(layer)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            vars(layer)["forward"] = functools.partial(_forward, layer, layer.forward)


def _leave_in_place() -> None:
    pass


def _forward(layer: nn.RNNBase, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = next(layer.parameters())
    with contextlib.ExitStack() as stack:
        if torch.is_grad_enabled() and not layer.training:
            # cuDNN backpropagates only in training mode, which without dropout computes the same.
            stack.callback(vars(layer).update, training=False, dropout=layer.dropout)
            layer.training, layer.dropout = True, 0.0
        if not weight.is_meta and torch.is_autocast_enabled(weight.device.type):
            # Autocast gives cuDNN float16 in place of bfloat16, in which small gradients vanish.
            stack.enter_context(torch.autocast(weight.device.type, enabled=False))
            args = _cast(args, weight.dtype)
            kwargs = {name: _cast(each, weight.dtype) for name, each in kwargs.items()}
        return forward(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor | PackedSequence):
        return value.to(dtype) if value.data.is_floating_point() else value
    return tuple(_cast(each, dtype) for each in value) if isinstance(value, tuple | list) else value
