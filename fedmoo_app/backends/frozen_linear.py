"""Faster products for frozen linear layers: in bfloat16, or generated where torch's are slow."""

import logging
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedmoo_app.backends.shared_tensors import in_bfloat16, is_shareable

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


class _RoundedProduct:
    """A layer's `forward` that multiplies in bfloat16 while it trains. Scores stay exact."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._source, self._rounded = torch.empty(0), torch.empty(0)

    def __call__(self, input: Tensor) -> Any:
        layer = self._layer
        if not (torch.is_grad_enabled() and input.dtype == torch.float32) or input.is_nested:
            return type(layer).forward(layer, input)
        if self._source.data_ptr() != layer.weight.data_ptr():
            self._source, self._rounded = in_bfloat16(layer.weight)
        # GPT-2's Conv1D has its weight transposed.
        right = self._rounded.T if isinstance(layer, nn.Linear) else self._rounded
        product = (input.bfloat16() @ right).float()
        return product if layer.bias is None else product.add_(layer.bias)


def has_bfloat16_products() -> bool:
    """Without these instructions, bfloat16 is far slower than float32."""
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, name, bool)() for name in checks)


def speed_up_frozen_linears(model: nn.Module, may_round: bool = False) -> None:
    """Change how the wide ones compute; their tensors and names stay."""
    if may_round and has_bfloat16_products():
        for each in model.modules():
            if type(each) is nn.Linear or type(each).__name__ == "Conv1D":
                weight = cast(Tensor, each.weight)
                if is_shareable(weight) and not weight.requires_grad:
                    vars(each)["forward"] = _RoundedProduct(each)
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
