"""The shapes of the small built-in models, and their first weights. It needs no torch."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError

Shape = tuple[int, ...]
KERNEL = 5


class Stack(NamedTuple):
    """Blocks of a convolution, ReLU and 2x2 max pooling; then linear layers with ReLU between.

    `channels` and `widths` each begin with what their first layer is given.
    """

    channels: Shape
    padding: int
    widths: Shape

    @property
    def weight_shapes(self) -> list[Shape]:
        convs = [(out, given, KERNEL, KERNEL) for given, out in itertools.pairwise(self.channels)]
        return [*convs, *((out, given) for given, out in itertools.pairwise(self.widths))]

    def first_weights(self, seed: int) -> NDArray[np.float32]:
        """As torch draws them from that seed: its own scale, then He's for all but the last."""
        generator, tensors = np.random.RandomState(seed), []

        def uniform(count: int, bound: float) -> NDArray[np.float32]:
            shares = generator.randint(2**32, size=count, dtype=np.uint32) % 2**24 / 2**24
            return np.asarray((2 * shares - 1) * float(np.float32(bound)), np.float32)

        shapes = self.weight_shapes
        for shape in shapes:
            bound = 1 / math.sqrt(math.prod(shape[1:]))
            tensors += [uniform(math.prod(shape), bound), uniform(shape[0], bound)]
        for place, shape in enumerate(shapes[:-1]):
            tensors[2 * place] = uniform(math.prod(shape), math.sqrt(6 / math.prod(shape[1:])))
        return np.concatenate(tensors)


def image_shape(name: str, input_shape: Shape, smallest_side: int) -> Shape:
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest_side:
        problem = (
            f"needs images of at least {smallest_side}x{smallest_side}, "
            f"but the samples have shape {input_shape}"
        )
        raise SettingError("model", name, problem, "cnn")
    return input_shape


def cnn_stack(input_shape: Shape, outputs: int) -> Stack:
    """For images and rows."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        return Stack((), 0, (math.prod(input_shape), 64, outputs))
    return _blocks(input_shape, (8, 16, 16, 16, 16, 16), (64, outputs))


def lenet_stack(input_shape: Shape, outputs: int) -> Stack:
    return _blocks(image_shape("lenet", input_shape, 4), (6, 16), (120, 84, outputs))


def mlp_stack(input_shape: Shape, outputs: int) -> Stack:
    return Stack((), 0, (math.prod(input_shape), 128, 64, outputs))


STACKS = {"cnn": cnn_stack, "lenet": lenet_stack, "mlp": mlp_stack}


def _blocks(input_shape: Shape, filters: Shape, widths: Shape) -> Stack:
    """After the second, only for as long as the image is large."""
    channels, sides = [input_shape[0]], list(input_shape[1:])
    padding = 0 if min(sides) >= 24 else 2
    for count in filters:
        if len(channels) > 2 and min(sides) <= 12:
            break
        channels.append(count)
        sides = [(side + 2 * padding - KERNEL + 1) // 2 for side in sides]
    return Stack(tuple(channels), padding, (channels[-1] * math.prod(sides), *widths))
