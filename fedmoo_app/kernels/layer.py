"""What the emitters of layers share: where values lie, and how a pass is divided into jobs."""

import enum
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedmoo_app.kernels import descent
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


class Goal(enum.IntEnum):
    """What a call computes, and so what `Control.GIVEN` points to."""

    # Room for them.
    LOGITS = 0
    # The loss's gradient in the logits.
    GRADIENT = 1
    # The labels.
    CROSS_ENTROPY = 2


class Control(enum.IntEnum):
    """The int64 values that the scratch begins with. The caller sets those before `COUNT`."""

    MODE = 0
    # The most samples in one pass.
    CHUNK = enum.auto()
    GOAL = enum.auto()
    # These are addresses. `TARGET` gets the running statistics and the weights after a step.
    WEIGHTS = enum.auto()
    TARGET = enum.auto()
    X = enum.auto()
    GIVEN = enum.auto()
    OUT = enum.auto()
    SIZES = enum.auto()
    # These two are 0 except in a descent.
    ANCHOR = enum.auto()
    STATE = enum.auto()
    # 0 unless each sample's gradient is clipped: see `clipping.py`.
    NORMS = enum.auto()
    # 0 unless that takes a pass for each sample, whose gradient is then in `OUT`.
    CLIPPED_SUM = enum.auto()
    ROWS = enum.auto()
    TEMPORARY = enum.auto()
    # Of the present pass: its samples, and the number of the first.
    COUNT = enum.auto()
    FIRST = enum.auto()
    # Whether it starts the sums of the gradient, and whether it takes a step with them.
    BEGINS = enum.auto()
    STEPS = enum.auto()
    # Whether each sample's gradient is wanted by itself, for clipping or for another thread.
    KEEPS_APART = enum.auto()
    # Dropout's draws follow from it, and it moves on with every pass.
    KEY = enum.auto()


class Memory:
    """A network's regions, in floats.

    `scratch` starts as zeros, and each part belongs to one layer. All layers use `temporary`, which
    so stays in the cache. `rows` grows with the samples of a pass. Each thread has a region that
    starts as zeros and holds `own`, then `own_sums` floats, and then `own_rows` for each sample.
    """

    def __init__(self, sample_size: int, parameters: int) -> None:
        self.sample_size, self.parameters = sample_size, parameters
        self.scratch, self.rows, self.own = ScratchLayout(), ScratchLayout(), ScratchLayout()
        self.scratch.reserve(2 * len(Control))
        # The first of the thread's items, and the one after its last.
        self.own.reserve(4)
        self.temporary = self.own_rows = self.dropouts = 0
        self.own_sums = LANES
        # Whether a pass has room for each sample's gradient. If not, clipping takes one a pass.
        self.keeps_apart = True

    def need_temporary(self, count: int) -> None:
        self.temporary = max(self.temporary, whole_vectors(count) + LANES)

    def need_sums(self, count: int) -> None:
        """For `Pass.summing`."""
        self.own_sums = max(self.own_sums, whole_vectors(count))

    def own_size(self, samples: int) -> int:
        return self.own.size + self.own_sums + samples * self.own_rows + LANES

    def maps(self, shape: Shape, needs_gradient: bool, is_disposable: bool = True) -> "Maps":
        values, gradients = self.plane(shape), self.plane(shape) if needs_gradient else None
        return Maps(shape, values, gradients, is_disposable)

    def plane(self, shape: Shape) -> int:
        return self.rows.reserve(shape.pixels * whole_vectors(shape.channels))


class Pass(Function):
    """A job's items from `first` to before `stop`, in a pass over `count` samples."""

    def __init__(self, module: Module, name: str, memory: Memory, items: range | None) -> None:
        """`items` are the job's among those of its phase. None stands for the samples."""
        super().__init__(module, name, pointers=2)
        self._memory, (self.scratch, self.own) = memory, self.pointers
        self.first, self.stop = self.own.load_int(0), self.own.load_int(1)
        self.by_samples = items is None
        if items is not None:
            self.first = (self.first - items.start).at_least(0)
            self.stop = (self.stop - items.start).at_most(len(items))
        self.temporary, self.rows, self.weights, self.target = map(
            self.scratch.load_pointer,
            (Control.TEMPORARY, Control.ROWS, Control.WEIGHTS, Control.TARGET),
        )
        self.earlier = self.scratch.load_int(Control.FIRST)
        self.x = self.scratch.load_pointer(Control.X) + self.earlier * memory.sample_size
        self.own_rows = self.own + (memory.own.size + memory.own_sums)

    def mode_reaches(self, mode: Mode) -> Condition:
        return self.scratch.load_int(Control.MODE) >= int(mode)

    def has(self, control: Control) -> Condition:
        return ~self.scratch.load_int(control).equals(0)

    @contextmanager
    def items(self) -> Iterator[Int]:
        with self.loop(self.stop, start=self.first) as item:
            yield item

    def owns(self, item: Int) -> Condition:
        return (item >= self.first) & (item < self.stop)

    def own_tiles(self, total: int, size: int, per_item: int) -> Iterator[tuple[Int, int]]:
        """Those of `tiles` that start within its items."""
        for start, length in self.tiles(total, size):
            with self.when(self.owns(start // per_item)):
                yield start, length

    @contextmanager
    def summing(self, start: Index, size: int) -> Iterator[Pointer]:
        """Yield the gradient of some parameters, to add this pass's part to.

        A descent then takes its step on them, while the gradient is still in the cache.
        """
        assert size <= self._memory.own_sums
        begins, steps = self.has(Control.BEGINS), self.has(Control.STEPS)
        out = self.scratch.load_pointer(Control.OUT) + start
        sums = (begins & steps).choose(self.own + self._memory.own.size, out)
        with self.when(begins):
            self.clear(sums, size)
        yield sums
        with self.when(steps):
            self.step(start, size, sums)

    def add_gradient(self, start: Index, vector: Float, width: int) -> None:
        with self.summing(start, width) as sums:
            sums.store(0, sums.load(0, width) + vector, width)

    def step(self, start: Index, size: int, gradient: Pointer) -> None:
        state, anchor = map(self.scratch.load_pointer, (Control.STATE, Control.ANCHOR))
        arrays = (each + start for each in (self.weights, self.target, anchor))
        function = descent.step(self.module, self._memory.parameters)
        self.call(function, size, state, *arrays, gradient, descent.moments(state) + start)


class Job(NamedTuple):
    """Work whose items can be done in any order and by any threads, with the same result.

    Without `items`, they are the samples. A job starts when the one before it has ended, unless
    both go by samples or it is `independent`.
    """

    emit: Callable[[Pass], None]
    items: int | None = None
    independent: bool = False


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
    anything. The samples themselves are not in `rows`, and have only an `image`. So have maps
    with a `pixel_size`, which lie as sample x pixel x channel.
    """

    shape: Shape
    values_at: int | None
    gradients_at: int | None
    # Whether nothing else needs the values, so that the layer that reads them may write there.
    is_disposable: bool = False
    pixel_size: int = 0
    # Threads that made them row by row go on so, as moving them between caches takes long.
    by_rows: bool = False

    @property
    def stride(self) -> int:
        return whole_vectors(self.shape.channels)

    @property
    def needs_gradient(self) -> bool:
        return self.gradients_at is not None

    def size(self, p: Pass) -> Int:
        return p.count * (self.shape.pixels * self.stride)

    def job(self, emit: Callable[[Pass], None]) -> Job:
        return Job(emit, self.shape.height if self.by_rows else None)

    def own_pixels(self, p: Pass) -> AbstractContextManager[Int]:
        """A loop over the pixels that `p` has a part of. Its items are samples or rows."""
        if p.by_samples:
            return p.loop(self.shape.pixels)
        return p.loop(p.stop * self.shape.width, start=p.first * self.shape.width)

    def own_part(self, p: Pass, step: int = LANES) -> AbstractContextManager[Int]:
        """A loop over offsets within one of those."""
        first, stop = (p.first, p.stop) if p.by_samples else (0, p.count)
        return p.loop(stop * self.stride, step, first * self.stride)

    def own_places(self, p: Pass, step: int = LANES) -> Iterator[Int]:
        with self.own_pixels(p) as pixel, self.own_part(p, step) as within:
            yield pixel * (p.count * self.stride) + within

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
        origin = self.at(p, self.values_at if plane is None else plane)
        if size := self.pixel_size:
            return ImageView(origin + sample * (self.shape.pixels * size), width * size, size)
        origin += sample * self.stride
        return ImageView(origin, p.count * (self.stride * width), p.count * self.stride)

    def successor(self, memory: Memory, in_place: bool, is_disposable: bool) -> "Maps":
        """The output of a layer that acts on each value alone, and so on its gradient in place."""
        values = self.values_at if in_place and self.is_disposable else memory.plane(self.shape)
        return replace(self, values_at=values, is_disposable=is_disposable)


class Span(NamedTuple):
    start: Pointer
    size: int


class SampleGradient(NamedTuple):
    """Of one layer's parameters: the outer product of `values` and `inputs`, and with `has_bias`
    also `values` themselves.
    """

    values: Span
    inputs: Span | None = None
    has_bias: bool = True


class Layer:
    """Its backward jobs write its source's gradient. They or its closing jobs, which come after
    those of all layers and are independent, sum its parameters' gradient through `Pass.summing`.
    """

    output: Maps
    # Whether `sample_gradient` tells all of its gradient, and no sample acts on another.
    keeps_apart = True

    def prepare(self, p: Pass) -> None:
        """Before a batch, on one thread."""

    def forward(self, p: Pass) -> None:
        raise NotImplementedError

    def backward(self, p: Pass) -> None:
        raise NotImplementedError

    def forward_jobs(self) -> list[Job]:
        return [self.output.job(self.forward)]

    def backward_jobs(self) -> list[Job]:
        return [self.output.job(self.backward)]

    def closing_jobs(self) -> list[Job]:
        return []

    def sample_gradient(self, p: Pass, sample: Int) -> SampleGradient | None:
        """What the closing jobs are about to sum."""
        return None


Tile = list[tuple[Int, int]]


def channel_tiles(p: Pass, maps: Maps) -> Iterator[Tile]:
    """The first channel and the width of a few vectors at a time."""
    for start, size in p.tiles(maps.shape.channels, max(1, p.module.accumulators // 6) * LANES):
        yield [(start + lane, width) for lane, width in vector_spans(size)]


class ChannelSums:
    """Some sums for each channel, over all samples and pixels of some maps.

    Each pixel has its own, which keeps the rounding small and lets threads divide the rows.
    """

    def __init__(self, memory: Memory, maps: Maps, count: int = 1) -> None:
        self._maps = maps
        self._places = [
            memory.scratch.reserve(maps.shape.pixels * maps.stride) for _ in range(count)
        ]

    def terms(self, p: Pass, tile: Tile) -> Iterator[tuple[Int, list[list[Variable[Float]]]]]:
        """Yield the offset of one sample's pixel, and for each vector the sums to add to.

        The items of `p` are rows.
        """
        maps = self._maps
        with maps.own_pixels(p) as pixel:
            sums = [[Variable(p.zeros()) for _ in self._places] for _ in tile]
            with maps.own_part(p, maps.stride) as within:
                yield pixel * (p.count * maps.stride) + within, sums
            for (channel, _), parts in zip(tile, sums, strict=True):
                for place, part in zip(self._places, parts, strict=True):
                    p.scratch.store(pixel * maps.stride + channel + place, part.get())

    def totals(self, p: Pass) -> Iterator[tuple[Int, int, list[Float]]]:
        """Yield each vector's first channel, width and sums, in a later job of one item."""
        maps = self._maps
        with p.items():
            for channel, width in p.tiles(maps.shape.channels, LANES):
                totals = [Variable(p.zeros()) for _ in self._places]
                with p.loop(maps.shape.pixels * maps.stride, maps.stride) as pixel:
                    for place, total in zip(self._places, totals, strict=True):
                        total.add(p.scratch.load(pixel + channel + place))
                yield channel, width, [total.get() for total in totals]


def copy_image(p: Pass, target: ImageView, source: ImageView, shape: Shape) -> None:
    is_packed = all(isinstance(each.column, int) for each in (target, source))
    with p.loop(shape.height) as row:
        if is_packed and target.column == source.column == shape.channels:
            first = p.integer(0)
            p.copy(target.at(row, first), source.at(row, first), shape.width * shape.channels)
        else:
            with p.loop(shape.width) as column:
                p.copy(target.at(row, column), source.at(row, column), shape.channels)
