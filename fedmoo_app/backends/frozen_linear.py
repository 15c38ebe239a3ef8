"""Faster products for frozen linear layers: in 16 bits, or generated where torch's are slow."""

import functools
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedmoo_app.backends.shared_tensors import FEWEST_VALUES, derived, is_shareable
from fedmoo_app.base.machine import spare_cores
from fedmoo_app.protocol.arrays import Vector

_FEWEST_ROWS = 32
# A smaller share of a product is not worth handing to another core.
_ROWS_OF_A_CORE, _PRODUCTS_OF_A_CORE = 24, 2**23
_HELPERS = ThreadPoolExecutor(thread_name_prefix="fedmoo-product")
# A sum over more than this, and over this many times the columns, is taken for one over a
# vocabulary. Such a gradient has so many small values that integers would lose their total.
_DEEPEST, _WIDEST_EXPANSION = 1024, 6

# Multiplies rows by a matrix, or by its transpose if the flag is set.
_Product = Callable[[Tensor, bool], Tensor]


class _Multiply(torch.autograd.Function):
    """By a matrix that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, product: _Product, is_transposed: bool) -> Tensor:
        ctx.backwards = product, not is_transposed
        return product(left.detach(), is_transposed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _times(gradients[0], *ctx.backwards), None, None


def _times(left: Tensor, product: _Product, is_transposed: bool) -> Tensor:
    return _Multiply.apply(left, product, is_transposed)  # type: ignore[no-any-return]


def _by_kernel(kernel: Callable[..., None], left: Tensor, columns: int, *right: object) -> Tensor:
    """Spare cores take some of the rows, whose results do not depend on each other."""
    rows = left.reshape(-1, left.shape[-1]).contiguous().numpy()
    out = left.new_empty(*left.shape[:-1], columns)
    results = out.view(len(rows), columns).numpy()
    most = min(len(rows) // _ROWS_OF_A_CORE, rows.size * columns // _PRODUCTS_OF_A_CORE)
    shares = max(1, min(most, 1 + spare_cores()))
    own, *others = (
        functools.partial(kernel, rows[start:end], *right, results[start:end])
        for start, end in itertools.pairwise(len(rows) * n // shares for n in range(shares + 1))
    )
    futures = [_HELPERS.submit(each) for each in others]
    own()
    for share, future in zip(others, futures, strict=True):
        # On a busy machine, a helper may not have begun.
        share() if future.cancel() else future.result()
    return out


class _InFloats:
    def __init__(self, matrix: Tensor) -> None:
        self._matrix: Vector = matrix.detach().numpy()

    def __call__(self, left: Tensor, is_transposed: bool) -> Tensor:
        from fedmoo_app.kernels.wide_product import multiply

        right = self._matrix.T if is_transposed else self._matrix
        return _by_kernel(multiply, left, right.shape[1], right)


class _InBfloat16:
    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix.bfloat16()

    def __call__(self, left: Tensor, is_transposed: bool) -> Tensor:
        return (left.bfloat16() @ (self._matrix.T if is_transposed else self._matrix)).float()


class _InIntegers:
    def __init__(self, matrix: Tensor) -> None:
        from fedmoo_app.kernels.integer_product import rounded_columns

        self._matrices = matrix, matrix.T
        self._rounded = [
            rounded_columns(each.numpy())
            if len(each) <= max(_DEEPEST, _WIDEST_EXPANSION * each.shape[1])
            else None
            for each in self._matrices
        ]

    def __call__(self, left: Tensor, is_transposed: bool) -> Tensor:
        from fedmoo_app.kernels.integer_product import multiply

        right, rounded = self._matrices[is_transposed], self._rounded[is_transposed]
        return _by_kernel(multiply, left, right.shape[1], *rounded) if rounded else left @ right


class FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (
            _is_plain(input, weight, weight.shape[1])
            and input.numel() >= _FEWEST_ROWS * weight.shape[1]
            and weight.is_contiguous()
        ):
            return super().forward(input)
        product = _times(input, _InFloats(weight), True)
        return product if self.bias is None else product.add_(self.bias)


class _RoundedProduct:
    """A layer's `forward` that multiplies in 16 bits while it trains. Scores stay exact."""

    def __init__(self, layer: Any, rounding: Callable[[Tensor], _Product]) -> None:
        self._layer, self._rounding = layer, rounding
        self._source, self._product = torch.empty(0), cast(_Product, None)

    def __call__(self, input: Tensor) -> Any:
        layer, weight = self._layer, self._layer.weight
        # GPT-2's Conv1D has its weight transposed.
        is_linear = isinstance(layer, nn.Linear)
        if not (torch.is_grad_enabled() and _is_plain(input, weight, weight.shape[is_linear])):
            return type(layer).forward(layer, input)
        if self._source.data_ptr() != weight.data_ptr():
            self._source = weight.detach()
            self._product = derived(self._source, self._rounding)
        product = _times(input, self._product, is_linear)
        return product if layer.bias is None else product.add_(layer.bias)


def _is_plain(input: Tensor, weight: Tensor, features: int) -> bool:
    return (
        input.dtype == weight.dtype == torch.float32
        and not (input.is_nested or weight.requires_grad or torch.is_autocast_enabled("cpu"))
        and input.shape[-1] == features
        # The kernels read a tensor's memory, which `vmap` and `grad` of torch.func hide.
        and not torch._C._are_functorch_transforms_active()
    )


def faster_rounding() -> Callable[[Tensor], _Product] | None:
    """The 16-bit format, if any, in which this CPU multiplies faster than in float32."""
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    if any(getattr(torch.cpu, name, bool)() for name in checks):
        return _InBfloat16
    return _InIntegers if _can_generate(_InIntegers, _has_only_avx2) else None


def speed_up_frozen_linears(model: nn.Module, may_round: bool = False) -> None:
    """Change how the wide ones compute; their tensors and names stay."""
    frozen = [
        layer
        for layer in model.modules()
        if (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D")
        and not cast(Tensor, layer.weight).requires_grad
        and cast(Tensor, layer.weight).numel() >= FEWEST_VALUES
    ]
    if frozen and may_round and (rounding := faster_rounding()):
        for layer in frozen:
            if is_shareable(cast(Tensor, layer.weight)):
                vars(layer)["forward"] = _RoundedProduct(layer, rounding)
    linear = [layer for layer in frozen if type(layer) is nn.Linear]
    if linear and _can_generate(_InFloats, _is_amd_with_wide_vectors):
        for layer in linear:
            layer.__class__ = FrozenLinear


def _has_only_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_amd_with_wide_vectors() -> bool:
    """Torch's library for products, MKL, leaves AVX-512 unused on those."""
    from fedmoo_app.kernels.jit import this_processor

    processor = this_processor()
    return processor.name.startswith("znver") and processor.has_wide_vectors


def _can_generate(product: Callable[[Tensor], _Product], suits_cpu: Callable[[], bool]) -> bool:
    """The kernels have one thread, so torch on several outruns them."""
    if torch.get_num_threads() > 1:
        return False
    try:
        if not suits_cpu():
            return False
        product(torch.ones(2, 2))(torch.ones(2, 2), False)
    except Exception as error:
        logging.getLogger("fedmoo").debug("No generated products: %r", error)
        return False
    return True
