"""Recurrent layers under cuDNN, whose habits clash with one vector and with evaluation mode."""

import warnings

import torch
from torch import nn

_DROPOUT = "_fedmoo_dropout"


def suit_recurrent_layers(model: nn.Module) -> None:
    """Their classes, tensors and results stay."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            # It would move the weights out of the vector. cuDNN packs a copy for each call instead.
            vars(layer)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            layer.register_forward_pre_hook(_allow_backward)
            layer.register_forward_hook(_restore_mode, always_call=True)


def _leave_in_place() -> None:
    pass


def _allow_backward(layer: nn.RNNBase, *_: object) -> None:
    """cuDNN backpropagates only in training mode, which without dropout computes the same."""
    if torch.is_grad_enabled() and not layer.training:
        vars(layer)[_DROPOUT] = layer.dropout
        layer.training, layer.dropout = True, 0.0


def _restore_mode(layer: nn.RNNBase, *_: object) -> None:
    if _DROPOUT in vars(layer):
        layer.training, layer.dropout = False, vars(layer).pop(_DROPOUT)
