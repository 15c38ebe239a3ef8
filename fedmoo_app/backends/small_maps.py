"""Convolutions on maps of a few pixels, as one matrix product.

A deep network on small images ends in such maps. There the CPU library spends its time
repacking the weights and multiplying them with the padding.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Pair = tuple[int, ...]

_MOST_INPUT_PIXELS, _MOST_OUTPUT_PIXELS = 16, 4
_FEWEST_WEIGHTS = 2**14


class _Plan(NamedTuple):
    """`picks` is 1 at (output pixel, input pixel, tap) where that tap reads that input."""

    output: Pair
    rows: slice
    columns: slice
    picks: Tensor


class SmallMapConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        plan = None
        if input.ndim == 4 and input.dtype == torch.float32 and isinstance(self.padding, tuple):
            plan = _plan(tuple(input.shape[2:]), self.kernel_size, self.stride, self.padding)
        if plan is None:
            return super().forward(input)
        pixels = input.reshape(1, -1, plan.picks.shape[1]).expand(len(plan.picks), -1, -1)
        weight = self.weight[:, :, plan.rows, plan.columns].flatten(1)
        patches = torch.bmm(pixels, plan.picks)
        product = functional.linear(patches.reshape(-1, weight.shape[1]), weight, self.bias)
        maps = product.view(*plan.output, len(input), len(weight))
        # Like torch's own convolution, answer in the layout of the input.
        if input.is_contiguous() or input.stride(1) != 1:
            return maps.permute(2, 3, 0, 1).contiguous()
        return maps.permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


def speed_up_small_maps(model: nn.Module) -> None:
    """Change the class of the plain, wide convolutions; their tensors and names stay."""
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and layer.weight.numel() >= _FEWEST_WEIGHTS
        ):
            layer.__class__ = SmallMapConv2d


@functools.cache
def _plan(size: Pair, kernel: Pair, stride: Pair, padding: Pair) -> _Plan | None:
    output, live = [], []
    for side, taps, step, pad in zip(size, kernel, stride, padding, strict=True):
        count = (side + 2 * pad - taps) // step + 1
        output.append(count)
        # The taps outside this range only ever meet padding.
        live.append(slice(max(0, pad - (count - 1) * step), min(taps, pad + side)))
    inputs, outputs = size[0] * size[1], output[0] * output[1]
    if min(output) < 1 or inputs > _MOST_INPUT_PIXELS or outputs > _MOST_OUTPUT_PIXELS:
        return None
    if any(taps.start >= taps.stop for taps in live):
        return None
    with torch.inference_mode(False):
        images = torch.eye(inputs).view(inputs, 1, *size)
        patches = functional.unfold(images, kernel, padding=padding, stride=stride)
        picks = patches.view(inputs, *kernel, outputs)[:, live[0], live[1]].flatten(1, 2)
        return _Plan(tuple(output), live[0], live[1], picks.permute(2, 0, 1).contiguous())
