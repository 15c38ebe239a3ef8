"""A network as the kernels know it: all that its machine code depends on, and no torch."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

Pair = tuple[int, int]

# Beyond these, torch's libraries make better use of the caches.
MAX_PARAMETERS = 30_000_000
MAX_MULTIPLICATIONS = 200_000_000
MAX_ACTIVATIONS = 1_500_000


class Mode(enum.IntEnum):
    EVALUATE = 0
    # As in training, but the running statistics stay.
    REHEARSE = 1
    TRAIN = 2


class Shape(NamedTuple):
    """Of one sample. Features are the channels of a single pixel."""

    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.height * self.width


class Window(NamedTuple):
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def over(self, shape: Shape, channels: int) -> Shape:
        height, width = (
            (side + 2 * padding - kernel) // stride + 1
            for side, kernel, stride, padding in zip(shape[:2], *self, strict=True)
        )
        return Shape(height, width, channels)


# `weight`, `bias` and the like are places in the flat weights.


@dataclass(frozen=True)
class Conv:
    window: Window
    weight: int
    bias: int | None


@dataclass(frozen=True)
class PooledConv:
    """A square convolution of stride 1, then ReLU and 2x2 max pooling."""

    window: Window
    weight: int
    bias: int


@dataclass(frozen=True)
class Dense:
    weight: int
    bias: int | None


@dataclass(frozen=True)
class BatchNorm:
    weight: int
    bias: int
    running_mean: int
    running_var: int
    batches_tracked: int
    momentum: float
    epsilon: float


@dataclass(frozen=True)
class Relu:
    negative_slope: float = 0.0


@dataclass(frozen=True)
class Dropout:
    probability: float
    whole_channels: bool = False


@dataclass(frozen=True)
class MaxPool:
    window: Window


@dataclass(frozen=True)
class AveragePool:
    window: Window


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class LogSoftmax:
    pass


@dataclass(frozen=True)
class Add:
    pass


Operation = (
    Conv
    | PooledConv
    | Dense
    | BatchNorm
    | Relu
    | Dropout
    | MaxPool
    | AveragePool
    | Flatten
    | LogSoftmax
    | Add
)


class Node(NamedTuple):
    """`sources` count from 1 for the first node's output; 0 is the sample."""

    operation: Operation
    sources: tuple[int, ...]
    output: Shape


@dataclass(frozen=True)
class Architecture:
    """`sample_shape` has its channels last. Weights are the parameters, then the buffers."""

    sample_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    parameters: int
    buffers: int = 0

    @property
    def shapes(self) -> list[Shape]:
        """By source."""
        return [Shape(*(1, 1, *self.sample_shape)[-3:]), *(node.output for node in self.nodes)]

    @property
    def classes(self) -> int:
        return self.nodes[-1].output.channels

    @property
    def multiplications(self) -> int:
        """In one sample's forward pass, counting those with padding."""
        total, shapes = 0, self.shapes
        for operation, sources, output in self.nodes:
            given = shapes[sources[0]]
            if isinstance(operation, Conv | PooledConv):
                pixels = operation.window.over(given, 1).pixels
                total += pixels * output.channels * operation.window.taps * given.channels
            elif isinstance(operation, Dense):
                total += output.channels * given.channels
        return total

    @property
    def is_within_limits(self) -> bool:
        return (
            self.parameters <= MAX_PARAMETERS
            and self.multiplications <= MAX_MULTIPLICATIONS
            and sum(each.pixels * each.channels for each in self.shapes) <= MAX_ACTIVATIONS
        )

    def has(self, kind: type) -> bool:
        return any(isinstance(node.operation, kind) for node in self.nodes)
