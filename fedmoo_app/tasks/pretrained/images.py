"""A pretrained model's preprocessing of images, on batches of tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.schema import Schema


@dataclass(frozen=True)
class ImageSteps:
    """From pixels in 0..1: resize, crop the centre, standardise.

    `size` is the shorter side's, or the height and the width.
    """

    size: int | tuple[int, int]
    crop: tuple[int, int] | None
    mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, x: Tensor) -> Tensor:
        size, sides = self.size, tuple(x.shape[2:])
        if isinstance(size, int):
            size = (size * sides[0] // min(sides), size * sides[1] // min(sides))
        if size != sides:
            x = functional.interpolate(x, size, mode=self.mode, antialias=True).clamp(0, 1)
        if self.crop:
            top, left = (round((a - b) / 2) for a, b in zip(size, self.crop, strict=True))
            below, right = size[0] - top - self.crop[0], size[1] - left - self.crop[1]
            x = functional.pad(x, (-left, -right, -top, -below))
        scaling = torch.tensor([self.mean, self.std]).to(x.device, non_blocking=True)
        mean, std = scaling[..., None, None]
        # A grey image spreads over the channels here.
        return x.sub(mean).div(std)

    def suited_to(self, schema: Schema) -> "ImageSteps | None":
        """None for raw inputs, which are prepared already."""
        if schema.input_kind not in ("image", "raw") or len(schema.input_shape) != 3:
            kind = schema.input_kind
            raise FedmooError(f"takes images, but the inputs are {kind}, {schema.input_shape}")
        if schema.input_shape[0] not in (1, len(self.mean)):
            channels = schema.input_shape[0]
            raise FedmooError(f"takes images of {len(self.mean)} channels or grey, not {channels}")
        return self if schema.input_kind == "image" else None


def made_up_images(schema: Schema) -> Tensor:
    """Three that differ in colour as well as in noise, in 0..1."""
    rng, shape = torch.Generator().manual_seed(0), schema.input_shape
    colours = torch.rand(3, shape[0], *[1] * (len(shape) - 1), generator=rng)
    return (colours + torch.rand(3, *shape, generator=rng)) / 2
