"""Frozen linear layers through a generated product, where that is faster than torch's."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS, _FEWEST_ROWS = 2**16, 32


class _Multiply(torch.autograd.Function):
    """By a matrix that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        from fedmoo_app.kernels.wide_product import multiply

        ctx.right, out = right, left.new_empty(*left.shape[:-1], right.shape[1])
        rows = left.detach().reshape(-1, len(right)).contiguous()
        multiply(rows.numpy(), right.numpy(), out.view(len(rows), -1).numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _times(gradients[0], ctx.right.T), None


def _times(left: Tensor, right: Tensor) -> Tensor:
    return _Multiply.apply(left, right)  # type: ignore[no-any-return]


class FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (
            input.dtype == weight.dtype == torch.float32
            and not (input.is_nested or weight.requires_grad or torch.is_autocast_enabled("cpu"))
            and input.shape[-1] == weight.shape[1]
            and input.numel() >= _FEWEST_ROWS * weight.shape[1]
            and weight.is_contiguous()
        ):
            return super().forward(input)
        product = _times(input, weight.detach().T)
        return product if self.bias is None else product.add_(self.bias)


def speed_up_frozen_linears(model: nn.Module) -> None:
    """Change the class of the wide ones; their tensors and names stay."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and not layer.weight.requires_grad
        and layer.weight.numel() >= _FEWEST_WEIGHTS
    ]
    if layers and torch.get_num_threads() == 1 and _beats_torch():
        for layer in layers:
            layer.__class__ = FrozenLinear


def _beats_torch() -> bool:
    """Torch's library for products, MKL, leaves AVX-512 unused on AMD's processors."""
    try:
        from fedmoo_app.kernels.jit import this_processor

        processor = this_processor()
        if not (processor.name.startswith("znver") and processor.has_wide_vectors):
            return False
        _times(torch.ones(2, 2), torch.ones(2, 2))
    except Exception as error:
        logging.getLogger("fedmoo").debug("No generated products: %r", error)
        return False
    return True
