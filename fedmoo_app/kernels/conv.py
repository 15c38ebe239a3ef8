"""Convolutions as matrix products that never multiply by padding."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fedmoo_app.kernels.architecture import Conv, Shape
from fedmoo_app.kernels.builder import LANES, Index, Int, Pointer, whole_vectors
from fedmoo_app.kernels.layer import (
    ChannelSums,
    ImageView,
    Job,
    Layer,
    Maps,
    Memory,
    Pass,
    channel_tiles,
    copy_image,
)
from fedmoo_app.kernels.product import WIDEST_PANEL, Product, panel_width


class ConvLayer(Layer):
    """One product for each tap and row of the output. The weights are first packed into the
    temporary region as tap x panel x depth x column. Threads divide the rows of the result, or the
    taps of the weights' gradient.
    """

    keeps_apart = False

    def __init__(self, conv: Conv, memory: Memory, shape: Shape, source: Maps) -> None:
        self._conv, self._source = conv, source
        self.output = replace(memory.maps(shape, True), by_rows=True)
        self._channels, self._filters = source.shape.channels, shape.channels
        self._per_filter = self._channels * conv.window.taps
        memory.need_sums(min(LANES, self._filters) * self._per_filter)
        self._bias_sums = ChannelSums(memory, self.output, conv.bias is not None)
        # On a map of a few pixels, the outer taps meet nothing but padding.
        self._live = [self._live_taps(axis) for axis in (0, 1)]
        self._taps = len(self._live[0]) * len(self._live[1])
        sides = [side + WIDEST_PANEL for side in (self._channels, self._filters)]
        memory.need_temporary(self._taps * sides[0] * sides[1])

    def forward_jobs(self) -> list[Job]:
        return [self._by_filters(self._pack_weights), Job(self.forward, self.output.shape.height)]

    def backward_jobs(self) -> list[Job]:
        """The source's gradient comes first, as a step may follow the weights' gradient."""
        packing = self._by_filters(partial(self._pack_weights, transposed=True))
        for_source = [packing, Job(self.backward, self._source.shape.height)]
        jobs = [*self._gradient_jobs(), self._by_filters(self._unpack_gradient)]
        if self._conv.bias is not None:
            jobs.insert(0, Job(self._sum_pixels, self.output.shape.height))
            jobs.append(Job(self._bias_gradient, 1, independent=True))
        return [*(for_source if self._source.needs_gradient else ()), *jobs]

    def _gradient_jobs(self) -> list[Job]:
        """They leave the weights' gradient packed."""
        return [Job(self._weight_gradient, self._taps)]

    def forward(self, p: Pass) -> None:
        source, output = self._source, self.output
        strides = (output.stride, 1), (source.stride, 1), self._panels(p)
        product = Product(None, self._channels, output.stride, *strides)
        with p.items() as row:
            self._start_row(p, row)
            with p.loop(len(self._live[0])) as down:
                for tap, rows, read, written in self._runs(p, row, down):
                    weights = p.temporary + tap * self._tap_size(p)
                    given = source.values(p, read)
                    product.call(p, rows, output.values(p, written), given, weights)

    def backward(self, p: Pass) -> None:
        source, output, width = self._source, self.output, self._source.shape.width
        strides = (source.stride, 1), (output.stride, 1), self._panels(p, transposed=True)
        product = Product(None, self._filters, source.stride, *strides)
        with p.items() as line:
            p.clear_vectors(source.gradients(p, line * width), p.count * (width * source.stride))
            with p.loop(output.shape.height) as row:
                down = line - self._first_line(row)
                with p.when((down >= 0) & (down < len(self._live[0]))):
                    for tap, rows, read, written in self._runs(p, row, down):
                        weights = p.temporary + tap * self._tap_size(p, transposed=True)
                        given = output.gradients(p, written)
                        product.call(p, rows, source.gradients(p, read), given, weights)

    def _weight_gradient(self, p: Pass) -> None:
        source, output, size = self._source, self.output, self._tap_size(p)
        strides = self._panels(p), (1, source.stride), (output.stride, 1)
        product = Product(self._channels, None, output.stride, *strides)
        p.clear_vectors(p.temporary + p.first * size, (p.stop - p.first) * size)
        with p.loop(output.shape.height) as row, p.loop(len(self._live[0])) as down:
            for tap, rows, read, written in self._runs(p, row, down):
                with p.when(p.owns(tap)):
                    sums, given = p.temporary + tap * size, output.gradients(p, written)
                    product.call(p, rows, sums, source.values(p, read), given)

    def _unpack_gradient(self, p: Pass) -> None:
        for unit, units in p.own_tiles(self._filters, LANES, LANES):
            with p.summing(self._first_weight(unit), units * self._per_filter) as sums:
                for flat, packed in self._each_weight(p, unit, units):
                    sums[flat] += p.temporary[packed]

    def _sum_pixels(self, p: Pass) -> None:
        for tile in channel_tiles(p, self.output):
            for row, sums in self._bias_sums.terms(p, tile):
                for (channel, _), (part,) in zip(tile, sums, strict=True):
                    part.add((self.output.gradients(p) + row).load(channel))

    def _bias_gradient(self, p: Pass) -> None:
        assert self._conv.bias is not None
        for channel, width, (total,) in self._bias_sums.totals(p):
            p.add_gradient(channel + self._conv.bias, total, width)

    def _by_filters(self, emit: Callable[[Pass], None]) -> Job:
        return Job(emit, -(-self._filters // LANES))

    def _start_row(self, p: Pass, row: Int) -> None:
        output, bias = self.output, self._conv.bias
        first = output.values(p, row * output.shape.width)
        for tile in channel_tiles(p, output):
            starts = [p.zeros() if bias is None else p.weights.load(c + bias, n) for c, n in tile]
            with p.loop(p.count * (output.shape.width * output.stride), output.stride) as place:
                for (channel, _), start in zip(tile, starts, strict=True):
                    (first + place).store(channel, start)

    def _first_line(self, row: Int) -> Int:
        """The row of the source that the first live tap meets."""
        window = self._conv.window
        return row * window.stride[0] + (self._live[0].start - window.padding[0])

    def _runs(self, p: Pass, row: Int, down: Int) -> Iterator[tuple[Int, Index, Int, Int]]:
        """Yield a tap, a number of neighbouring rows, and their first pixels in and out."""
        window, given, width = self._conv.window, self._source.shape, self.output.shape.width
        step = window.stride[1]
        with p.loop(len(self._live[1])) as across:
            line = self._first_line(row) + down
            shift = across + (self._live[1].start - window.padding[1])
            first = (p.integer(step - 1) - shift).at_least(0) // step
            stop = ((p.integer(given.width + step - 1) - shift).at_least(0) // step).at_most(width)
            tap = down * len(self._live[1]) + across
            read, written = line * given.width + first * step + shift, row * width + first
            with p.when((line >= 0) & (line < given.height) & (first < stop)):
                if step == 1:
                    yield tap, (stop - first) * p.count, read, written
                else:
                    with p.loop(stop - first) as column:
                        yield tap, p.count, read + column * step, written + column

    def _live_taps(self, axis: int) -> range:
        kernel, stride, padding = (pair[axis] for pair in self._conv.window)
        first = max(0, padding - (self.output.shape[axis] - 1) * stride)
        return range(first, min(kernel, padding + self._source.shape[axis]))

    def _sides(self, transposed: bool) -> tuple[int, int]:
        """The depth and the columns of one tap's matrix."""
        return (self._filters, self._channels) if transposed else (self._channels, self._filters)

    def _panels(self, p: Pass, transposed: bool = False) -> tuple[int, int]:
        depth, columns = self._sides(transposed)
        return min(panel_width(p.module), whole_vectors(columns)), depth

    def _tap_size(self, p: Pass, transposed: bool = False) -> int:
        (depth, columns), width = self._sides(transposed), self._panels(p, transposed)[0]
        return depth * -(-columns // width) * width

    def _tap_step(self, p: Pass, transposed: bool) -> int:
        return self._tap_size(p, transposed)

    def _first_weight(self, unit: Int) -> Int:
        return unit * self._per_filter + self._conv.weight

    def _pack_weights(self, p: Pass, transposed: bool = False) -> None:
        for unit, units in p.own_tiles(self._filters, 1 if transposed else LANES, LANES):
            weights = p.weights + self._first_weight(unit)
            for flat, packed in self._each_weight(p, unit, units, transposed):
                p.temporary[packed] = weights[flat]

    def _each_weight(
        self, p: Pass, unit: Int, units: int, transposed: bool = False
    ) -> Iterator[tuple[Int, Int]]:
        """Yield its place among these filters' weights and when packed, in an order for both."""
        window, (width, depth) = self._conv.window, self._panels(p, transposed)
        for channel, channels in p.tiles(self._channels, LANES if transposed else 1):
            level, column = (unit, channel) if transposed else (channel, unit)
            panel = column // width * width
            corner = panel * depth + level * width + (column - panel)
            with p.loop(len(self._live[0])) as down, p.loop(len(self._live[1])) as across:
                tap = (down + self._live[0].start) * window.kernel[1] + self._live[1].start
                flat = channel * window.taps + tap + across
                tap = down * len(self._live[1]) + across
                packed = corner + tap * self._tap_step(p, transposed)
                step = window.taps if transposed else self._per_filter
                for lane in range(units * channels):
                    yield flat + lane * step, packed + lane


class FirstConvLayer(ConvLayer):
    """Samples have too few channels for a product each tap, so their patches are spelt out."""

    def __init__(self, conv: Conv, memory: Memory, shape: Shape, source: Maps) -> None:
        super().__init__(conv, memory, shape, source)
        (height, width, channels), padding = source.shape, conv.window.padding
        self._depth = conv.window.taps * channels
        self._line = (width + 2 * padding[1]) * channels
        self._image_size = whole_vectors((height + 2 * padding[0]) * self._line)
        self._images = memory.rows.reserve(self._image_size)
        # Patches are copied in whole vectors, each of which the next one partly overwrites.
        last = conv.window.kernel[1] * channels
        self._patch_size = self._depth - last + whole_vectors(last)
        memory.own_rows = max(memory.own_rows, whole_vectors(shape.width * self._patch_size))
        # Each row of the output has its own part of the weights' gradient.
        memory.need_temporary(shape.height * self._depth * (self._filters + WIDEST_PANEL))

    def forward_jobs(self) -> list[Job]:
        return [Job(self._pad), *super().forward_jobs()]

    def _gradient_jobs(self) -> list[Job]:
        return [Job(self._weight_gradient, self.output.shape.height), Job(self._add_parts, 1)]

    def _pad(self, p: Pass) -> None:
        padding = self._conv.window.padding
        with p.items() as sample:
            image = p.rows + p.count * self._images + sample * self._image_size
            p.clear(image, self._image_size)
            corner = image + (padding[0] * self._line + padding[1] * self._channels)
            target = ImageView(corner, self._line, self._channels)
            copy_image(p, target, self._source.image(p, sample), self._source.shape)

    def forward(self, p: Pass) -> None:
        output = self.output
        strides = (output.stride, 1), (self._patch_size, 1), self._panels(p)
        product = Product(None, self._depth, output.stride, *strides)
        with p.items() as row:
            self._start_row(p, row)
            target_row, rows = output.values(p, row * output.shape.width), output.shape.width
            product.call(p, p.count * rows, target_row, self._spelt_out(p, row), p.temporary)

    def _weight_gradient(self, p: Pass) -> None:
        output, width = self.output, self.output.shape.width
        strides = self._panels(p), (1, self._patch_size), (output.stride, 1)
        product = Product(self._depth, None, output.stride, *strides, adds=False)
        with p.items() as row:
            part = p.temporary + row * (self._taps * self._tap_size(p))
            patches, gradients = self._spelt_out(p, row), output.gradients(p, row * width)
            product.call(p, p.count * width, part, patches, gradients)

    def _add_parts(self, p: Pass) -> None:
        size, sums = self._taps * self._tap_size(p), p.temporary
        with p.loop(self.output.shape.height * size, size, size) as part, p.loop(size, LANES) as at:
            sums.store(at, sums.load(at) + sums.load(part + at))

    def _spelt_out(self, p: Pass, row: Int) -> Pointer:
        window, patches = self._conv.window, p.own_rows
        length = window.kernel[1] * self._channels
        line = p.rows + p.count * self._images + row * (window.stride[0] * self._line)
        with p.loop(self.output.shape.width) as column, p.loop(p.count) as sample:
            source = line + sample * self._image_size + column * (window.stride[1] * self._channels)
            target = patches + (column * p.count + sample) * self._patch_size
            for down in range(window.kernel[0]):
                for lane in range(0, length, LANES):
                    target.store(down * length + lane, source.load(down * self._line + lane))
        return patches

    def _live_taps(self, axis: int) -> range:
        return range(self._conv.window.kernel[axis])

    def _panels(self, p: Pass, transposed: bool = False) -> tuple[int, int]:
        return super()._panels(p)[0], self._depth

    def _tap_step(self, p: Pass, transposed: bool) -> int:
        return self._channels * self._panels(p)[0]
