"""What the emitters of layers share: where values lie, and what a pass is given."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedmoo_app.kernels.architecture import Mode, Shape
from fedmoo_app.kernels.builder import (
    LANES,
    Condition,
    Float,
    Function,
    Index,
    Int,
    Module,
    Pointer,
    ScratchLayout,
    Variable,
    vector_spans,
    whole_vectors,
)


class Control(enum.IntEnum):
    """The int64 values that the scratch begins with."""

    MODE = 0
    # The most samples in one pass.
    CHUNK = 1
    # Dropout's draws follow from it, and it moves on with every pass.
    KEY = 2


class Pass(Function):
    """One layer's forward or backward pass over `count` samples."""

    def __init__(self, module: Module, name: str) -> None:
        super().__init__(module, name, pointers=7)
        self.scratch, self.temporary, self.rows, self.weights, self.x, self.out = self.pointers[:6]
        # Like `weights`, but only its buffers are used.
        self.tracked = self.pointers[6]

    def mode_reaches(self, mode: Mode) -> Condition:
        return self.scratch.load_int(Control.MODE) >= int(mode)


class Memory:
    """A network's three regions, in floats.

    `scratch` starts as zeros, and each part is one layer's own. All layers use `temporary`, which
    so stays in the cache. `rows` grows with the samples of a pass.
    """

    def __init__(self) -> None:
        self.scratch, self.rows = ScratchLayout(), ScratchLayout()
        self.scratch.reserve(2 * len(Control))
        self.temporary = 0

    def need_temporary(self, count: int) -> None:
        self.temporary = max(self.temporary, whole_vectors(count) + LANES)

    def maps(self, shape: Shape, needs_gradient: bool, is_disposable: bool = True) -> "Maps":
        values, gradients = self.plane(shape), self.plane(shape) if needs_gradient else None
        return Maps(shape, values, gradients, is_disposable)

    def plane(self, shape: Shape) -> int:
        return self.rows.reserve(shape.pixels * whole_vectors(shape.channels))


class ImageView(NamedTuple):
    """One sample's image, with the distances between its rows and between its columns."""

    origin: Pointer
    row: Index
    column: Index

    def at(self, row: Int, column: Int) -> Pointer:
        return self.origin + row * self.row + column * self.column


@dataclass(frozen=True)
class Maps:
    """Values between layers, as pixel x sample x channel; so each tap of a convolution is one
    matrix product over neighbouring rows. Channels fill whole vectors, whose spare lanes may hold
    anything. The samples themselves are not in `rows`, and have only an `image`.
    """

    shape: Shape
    values_at: int | None
    gradients_at: int | None
    # Whether nothing else needs the values, so that the layer that reads them may write there.
    is_disposable: bool = False

    @property
    def stride(self) -> int:
        return whole_vectors(self.shape.channels)

    @property
    def needs_gradient(self) -> bool:
        return self.gradients_at is not None

    def size(self, p: Pass) -> Int:
        return p.count * (self.shape.pixels * self.stride)

    def values(self, p: Pass, pixel: Index = 0) -> Pointer:
        return self.at(p, self.values_at, pixel)

    def gradients(self, p: Pass, pixel: Index = 0) -> Pointer:
        return self.at(p, self.gradients_at, pixel)

    def at(self, p: Pass, plane: int | None, pixel: Index = 0) -> Pointer:
        assert plane is not None
        return p.rows + p.count * plane + p.count * self.stride * pixel

    def image(self, p: Pass, sample: Int, plane: int | None = None) -> ImageView:
        """Of the values, unless another plane of this shape is given."""
        _, width, channels = self.shape
        if self.values_at is None:
            origin = p.x + sample * (self.shape.pixels * channels)
            return ImageView(origin, width * channels, channels)
        origin = self.at(p, self.values_at if plane is None else plane) + sample * self.stride
        return ImageView(origin, p.count * (self.stride * width), p.count * self.stride)

    def successor(self, memory: Memory, in_place: bool, is_disposable: bool) -> "Maps":
        """The output of a layer that acts on each value alone, and so on its gradient in place."""
        values = self.values_at if in_place and self.is_disposable else memory.plane(self.shape)
        return replace(self, values_at=values, is_disposable=is_disposable)


class Layer:
    """`backward` writes its source's gradient, and adds its parameters' to `p.out`."""

    output: Maps
    # The place and the size of each.
    parameters: tuple[tuple[int, int], ...] = ()

    def forward(self, p: Pass) -> None:
        raise NotImplementedError

    def backward(self, p: Pass) -> None:
        raise NotImplementedError


def channel_tiles(p: Pass, maps: Maps) -> Iterator[list[tuple[Int, int]]]:
    """The first channel and the width of a few vectors at a time."""
    for start, size in p.tiles(maps.shape.channels, max(1, p.module.accumulators // 6) * LANES):
        yield [(start + lane, width) for lane, width in vector_spans(size)]


class RowSums:
    """Totals over all rows of some maps. They go by pixel, which keeps the rounding small."""

    def __init__(self, p: Pass, maps: Maps, count: int) -> None:
        self._p, self._maps = p, maps
        self._totals = [Variable(p.zeros()) for _ in range(count)]

    def rows(self) -> Iterator[tuple[Int, list[Variable[Float]]]]:
        """Yield a row's offset, and the sums to add to."""
        p, stride = self._p, self._maps.stride
        with p.loop(self._maps.size(p), p.count * stride) as pixel:
            parts = [Variable(p.zeros()) for _ in self._totals]
            with p.loop(p.count * stride, stride) as sample:
                yield pixel + sample, parts
            for total, part in zip(self._totals, parts, strict=True):
                total.add(part.get())

    def totals(self) -> list[Float]:
        return [total.get() for total in self._totals]


def add_bias_gradient(p: Pass, maps: Maps, bias: int) -> None:
    gradients, target = maps.gradients(p), p.out + bias
    for tile in channel_tiles(p, maps):
        sums = RowSums(p, maps, len(tile))
        for row, parts in sums.rows():
            for (channel, _), part in zip(tile, parts, strict=True):
                part.add((gradients + row).load(channel))
        for (channel, width), total in zip(tile, sums.totals(), strict=True):
            target.store(channel, target.load(channel, width) + total, width)


def copy_image(p: Pass, target: ImageView, source: ImageView, shape: Shape) -> None:
    is_packed = all(isinstance(each.column, int) for each in (target, source))
    with p.loop(shape.height) as row:
        if is_packed and target.column == source.column == shape.channels:
            first = p.integer(0)
            p.copy(target.at(row, first), source.at(row, first), shape.width * shape.channels)
        else:
            with p.loop(shape.width) as column:
                p.copy(target.at(row, column), source.at(row, column), shape.channels)
