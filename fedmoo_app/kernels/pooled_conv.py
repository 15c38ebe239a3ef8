"""Convolution, ReLU and 2x2 max pooling in one, an image at a time, and their gradients."""

import math
from collections.abc import Iterator

from fedmoo_app.kernels.architecture import PooledConv, Shape
from fedmoo_app.kernels.builder import (
    LANES,
    Float,
    Index,
    Int,
    Pointer,
    Variable,
    balanced,
    half_vectors,
    vector_spans,
    whole_vectors,
)
from fedmoo_app.kernels.layer import (
    Control,
    Goal,
    ImageView,
    Job,
    Layer,
    Maps,
    Memory,
    Pass,
    SampleGradient,
    Span,
    copy_image,
)

_NO_WINNER = -1
# Where each of eight filters has its pair of lanes. Adding the pairs then takes cheap shuffles.
_PAIRS = (0, 2, 8, 10, 4, 6, 12, 14)
# Up to this size, multiplying a patch by zero costs less than listing the patches that matter.
_SMALL_PATCH = 96
# Up to this many taps, a loop over them would cost much of a single window's time.
_FEW_TAPS = 16


class PooledConvLayer(Layer):
    """The forward pass is vectorised over filters and records which pixel wins each pooling window.
    Only winners with a positive output have a gradient, so the backward pass visits those alone.

    `by_image` says that the layer which reads its output takes an image at a time too.
    """

    def __init__(
        self, conv: PooledConv, memory: Memory, shape: Shape, source: Maps, by_image: bool = False
    ) -> None:
        self._conv, self._source = conv, source
        self._kernel, self._padding = kernel, padding = (
            conv.window.kernel[0],
            conv.window.padding[0],
        )
        self._channels, self._filters = channels, filters = source.shape.channels, shape.channels
        self._width = source.shape.width + 2 * padding
        self._pixels = (source.shape.height + 2 * padding) * self._width
        # So few filters would leave half of a vector idle, so each takes two taps at once.
        self._together = 2 if filters <= LANES // 2 else 1
        self._lanes, self._stride = LANES // self._together, whole_vectors(filters)
        self._window_size = self._stride // self._together
        self._windows_size = shape.pixels * self._window_size
        if by_image:
            values, gradients = (memory.rows.reserve(self._windows_size) for _ in range(2))
            self.output = Maps(shape, values, gradients, pixel_size=self._window_size)
        else:
            self.output = memory.maps(shape, True)
        self._row_taps = -(-kernel * channels // self._together)
        self._patch_row, self._pixel_size = half_vectors(kernel * channels), half_vectors(channels)
        self._filter_size = kernel * self._patch_row
        self._is_listed = source.needs_gradient or self._filter_size > _SMALL_PATCH

        # Nothing writes to the borders and spare lanes of these three, so they stay zero.
        self._image = memory.own.reserve(self._pixels * channels)
        self._filters_last = memory.scratch.reserve(kernel * self._row_taps * self._stride)
        self._channels_last = memory.scratch.reserve(filters * kernel**2 * self._pixel_size)

        self._winners = memory.rows.reserve(self._windows_size)
        # Each window's winning pixel and its gradient; then one filter's that are not zero.
        self._all, self._active = (
            [memory.own.reserve(size) for _ in range(2)]
            for size in (self._windows_size, shape.pixels)
        )
        self._image_gradient = memory.own.reserve(
            self._pixels * self._pixel_size * source.needs_gradient
        )
        # A sample's gradient has the biases and then the filters. One thread sums these at once.
        self._gradient_size = whole_vectors(self._stride + filters * self._filter_size)
        self._gradients = memory.rows.reserve(self._gradient_size)
        self._sums = memory.scratch.reserve(filters * self._filter_size)
        memory.need_sums(max(filters, channels * kernel**2))

    def prepare(self, p: Pass) -> None:
        kernel, channels, together = self._kernel, self._channels, self._together
        with p.loop(self._filters) as unit:
            weights, first = p.weights + self._first_weight(unit), unit
            if together == 2:
                for number, lane in enumerate(_PAIRS):
                    first = unit.equals(number).choose(p.integer(lane), first)
            for index, row, column, channel in self._each_weight(p):
                tap = channel + column * channels
                group = tap // together
                place = (row * self._row_taps + group) * self._stride + (tap - group * together)
                p.scratch[place + first + self._filters_last] = weights[index]
        if not self._source.needs_gradient:
            return
        has_backward = p.scratch.load_int(Control.GOAL) >= Goal.GRADIENT
        with p.when(has_backward), p.loop(self._filters) as unit:
            weights = p.weights + self._first_weight(unit)
            for index, row, column, channel in self._each_weight(p):
                place = ((unit * kernel + row) * kernel + column) * self._pixel_size + channel
                p.scratch[place + self._channels_last] = weights[index]

    def forward(self, p: Pass) -> None:
        with p.items() as sample:
            self._pad(p, sample)
            self._forward(p, sample)

    def backward(self, p: Pass) -> None:
        source = self._source
        with p.when(~p.has(Control.KEEPS_APART)):
            p.clear(p.scratch + self._sums, self._filters * self._filter_size)
        with p.items() as sample:
            self._pad(p, sample)
            self._gate(p, sample)
            if source.needs_gradient:
                p.clear(p.own + self._image_gradient, self._pixels * self._pixel_size)
            with p.loop(self._filters) as unit:
                active = self._list_active(p, unit) if self._is_listed else None
                self._filter_gradient(p, sample, unit, active)
                if source.needs_gradient:
                    self._add_image_gradient(p, unit, active)
            if source.needs_gradient:
                target = source.image(p, sample, source.gradients_at)
                inside = self._inside(p, self._image_gradient, self._pixel_size)
                copy_image(p, target, inside, source.shape._replace(channels=self._pixel_size))

    def closing_jobs(self) -> list[Job]:
        return [Job(self._sum_filters, self._filters), Job(self._sum_biases, 1)]

    def sample_gradient(self, p: Pass, sample: Int) -> SampleGradient:
        size = self._stride + self._filters * self._filter_size
        return SampleGradient(Span(self._gradient(p, sample), size))

    def _gradient(self, p: Pass, sample: Int) -> Pointer:
        return p.rows + p.count * self._gradients + sample * self._gradient_size

    def _sum_filters(self, p: Pass) -> None:
        with p.items() as unit:
            sums = p.scratch + self._sums + unit * self._filter_size
            with p.when(p.has(Control.KEEPS_APART)):
                for start, size in p.tiles(self._filter_size, p.module.accumulators * LANES):
                    first = unit * self._filter_size + start + self._stride
                    totals = {span: Variable(p.zeros()) for span in vector_spans(size)}
                    with p.loop(p.count) as sample:
                        for span, total in totals.items():
                            total.add((self._gradient(p, sample) + first).load(*span))
                    for (lane, width), total in totals.items():
                        (sums + start).store(lane, total.get(), width)
            with p.summing(self._first_weight(unit), self._channels * self._kernel**2) as out:
                for index, row, column, channel in self._each_weight(p):
                    out[index] += sums[row * self._patch_row + channel + column * self._channels]

    def _sum_biases(self, p: Pass) -> None:
        with p.items(), p.summing(self._conv.bias, self._filters) as out:
            for unit, units in p.tiles(self._filters, LANES):
                total = Variable(out.load(unit, units))
                with p.loop(p.count) as sample:
                    total.add(self._gradient(p, sample).load(unit))
                out.store(unit, total.get(), units)

    def _forward(self, p: Pass, sample: Int) -> None:
        (rows, columns, _), size = self.output.shape, self._window_size
        # Some registers are for the values that are broadcast.
        most = max(1, p.module.accumulators * 5 // 6 // 4)
        for unit, units in p.tiles(self._filters, LANES):
            bias = p.weights.load(unit + self._conv.bias, units).shuffle(range(self._lanes))
            with p.loop(rows) as row:
                for column, windows in p.tiles(columns, balanced(columns, most)):
                    sums = self._convolve(p, (row * self._width + column) * 2, windows, unit)
                    winners = self._winners_of(p, sample) + (row * columns + column) * size
                    for window, corners in enumerate(sums):
                        output, winner = self._pool(corners, bias)
                        self.output.image(p, sample).at(row, column + window)[unit] = output
                        winners[unit + window * size] = winner

    def _winners_of(self, p: Pass, sample: Int) -> Pointer:
        return p.rows + p.count * self._winners + sample * whole_vectors(self._windows_size)

    def _first_weight(self, unit: Int) -> Int:
        return unit * (self._channels * self._kernel**2) + self._conv.weight

    def _each_weight(self, p: Pass) -> Iterator[tuple[Int, Int, int, Int]]:
        """Yield the index, row, column and channel of every weight of one filter."""
        kernel = self._kernel
        with p.loop(self._channels) as channel, p.loop(kernel) as row:
            for column in range(kernel):
                yield (channel * kernel + row) * kernel + column, row, column, channel

    def _inside(self, p: Pass, image: int, column: int) -> ImageView:
        """A padded image without its border."""
        border = self._padding * (self._width + 1) * column
        return ImageView(p.own + (image + border), self._width * column, column)

    def _pad(self, p: Pass, sample: Int) -> None:
        inside = self._inside(p, self._image, self._channels)
        copy_image(p, inside, self._source.image(p, sample), self._source.shape)

    def _convolve(self, p: Pass, pixel: Int, windows: int, unit: Int) -> list[list[Float]]:
        """The four sums of each of some neighbouring windows, for one vector of filters."""
        sums = [[Variable(p.zeros()) for _ in range(4)] for _ in range(windows)]
        filters, stride = p.scratch + self._filters_last + unit, self._stride
        is_unrolled = windows == 1 and self._kernel * self._row_taps <= _FEW_TAPS
        for row in _each(p, self._kernel, is_unrolled):
            image_row = p.own + self._image + (pixel + row * self._width) * self._channels
            filter_row = filters + row * (self._row_taps * stride)
            for tap in _each(p, self._row_taps, is_unrolled):
                inputs, weights = image_row + tap * self._together, filter_row.load(tap * stride)
                for window, corners in enumerate(sums):
                    for total, offset in zip(corners, self._corners(), strict=True):
                        at = (2 * window + offset) * self._channels
                        is_pair = self._together == 2
                        total.add_product(
                            inputs.load_pair(at) if is_pair else inputs[at].broadcast(), weights
                        )
        return [[self._by_filter(total.get()) for total in corners] for corners in sums]

    def _by_filter(self, sums: Float) -> Float:
        if self._together == 1:
            return sums
        return sums.shuffle(_PAIRS) + sums.shuffle([lane + 1 for lane in _PAIRS])

    def _corners(self) -> list[int]:
        return [0, 1, self._width, self._width + 1]

    def _pool(self, sums: list[Float], bias: Float) -> tuple[Float, Float]:
        """The rectified maximum and its corner. As in torch, the first of equals wins."""
        best, winner = sums[0], sums[0].filled(0)
        for value, offset in zip(sums[1:], self._corners()[1:], strict=True):
            is_better = value > best
            best = is_better.choose(value, best)
            winner = is_better.choose(best.filled(offset), winner)
        has_nan = sums[0].either_is_nan(sums[1]) | sums[2].either_is_nan(sums[3])
        best = has_nan.choose(best.filled(math.nan), best) + bias
        return best.relu(), (best <= best.filled(0)).choose(best.filled(_NO_WINNER), winner)

    def _gate(self, p: Pass, sample: Int) -> None:
        """Note each window's winning pixel and its gradient, whose sum is the bias's gradient."""
        (rows, columns, _), lanes = self.output.shape, self._lanes
        gradients = self.output.image(p, sample, self.output.gradients_at)
        pixels, values, zero = p.own + self._all[0], p.own + self._all[1], p.zeros(lanes)
        for unit, units in p.tiles(self._filters, LANES):
            total = Variable(zero)
            with p.loop(rows) as row:
                corner = Variable((row * (2 * self._width)).as_float().broadcast(lanes))
                with p.loop(columns) as column:
                    place = (row * columns + column) * self._window_size + unit
                    winner = self._winners_of(p, sample).load_narrow(place, lanes)
                    given = gradients.at(row, column).load_narrow(unit, lanes)
                    values[place] = gated = (zero > winner).choose(zero, given)
                    pixels[place] = (corner.get() + winner.relu()).as_int32()
                    total.add(gated)
                    corner.add(zero.filled(2))
            self._gradient(p, sample)[unit] = _padded(total.get(), units, lanes, LANES)

    def _list_active(self, p: Pass, unit: Int) -> Int:
        """List the winners of a filter that have a gradient, without branching on them."""
        count = Variable(p.integer(0))
        for first, windows in p.tiles(self.output.shape.pixels, 8):
            given = p.own + first * self._window_size + unit
            for place in range(0, windows * self._window_size, self._window_size):
                pixel, bits = (given.load_int32(each + place) for each in self._all)
                for target, value in zip(self._active, (pixel, bits), strict=True):
                    (p.own + count.get()).store_int32(target, value)
                count.set(count.get() + (~bits.equals(0)).as_int())
        return count.get()

    def _each_winner(self, p: Pass, unit: Int, active: Int | None) -> Iterator[tuple[Int, Float]]:
        """Yield the pixel and gradient of those that are listed, or else of all."""
        pixels, values = self._all if active is None else self._active
        first, step = (p.own + unit, self._window_size) if active is None else (p.own, 1)
        with p.loop(self._windows_size if active is None else active, step) as entry:
            yield (first + pixels).load_int32(entry), (first + values)[entry]

    def _tiles(self, p: Pass) -> Iterator[tuple[Int, Int, list[tuple[int, int, int]]]]:
        """Cut a filter into what the registers hold.

        Yield a piece's first row and float, and the row, lane and length of each of its vectors.
        """
        most = p.module.accumulators * LANES
        for start, size in p.tiles(self._kernel * self._channels, most):
            for row, rows in p.tiles(self._kernel, most // half_vectors(size)):
                yield row, start, [(r, *span) for r in range(rows) for span in vector_spans(size)]

    def _filter_gradient(self, p: Pass, sample: Int, unit: Int, active: Int | None) -> None:
        """Sum gradient times patch."""
        image_row, is_apart = self._width * self._channels, p.has(Control.KEEPS_APART)
        for row, start, places in self._tiles(p):
            sums = {place: Variable(p.zeros(half_vectors(place[2]))) for place in places}
            image = p.own + self._image + row * image_row + start
            for pixel, gradient in self._each_winner(p, unit, active):
                patch = image + pixel * self._channels
                for (r, lane, length), total in sums.items():
                    width = half_vectors(length)
                    values = patch.load_narrow(r * image_row + lane, width)
                    total.add_product(gradient.broadcast(width), values)
            first = (unit * self._kernel + row) * self._patch_row + start
            own, shared = self._gradient(p, sample) + self._stride, p.scratch + self._sums
            with p.when(is_apart):
                for (r, lane, length), total in sums.items():
                    width = half_vectors(length)
                    value = _padded(total.get(), length, width, width)
                    (own + first)[r * self._patch_row + lane] = value
            with p.when(~is_apart):
                for (r, lane, length), total in sums.items():
                    target = shared + first + (r * self._patch_row + lane)
                    target[0] = target.load_narrow(0, half_vectors(length)) + total.get()

    def _add_image_gradient(self, p: Pass, unit: Int, active: Int | None) -> None:
        """Pixels are whole registers here, so overlapping patches reload just what was stored."""
        kernel, size = self._kernel, self._pixel_size
        for lane, width in p.tiles(size, LANES):
            source = p.scratch + self._channels_last + unit * (kernel**2 * size) + lane
            weights = [source.load_narrow(tap * size, width) for tap in range(kernel**2)]
            for pixel, gradient in self._each_winner(p, unit, active):
                patch = p.own + self._image_gradient + pixel * size + lane
                factor = gradient.broadcast(width)
                for tap, weight in enumerate(weights):
                    at = (tap // kernel * self._width + tap % kernel) * size
                    patch[at] = patch.load_narrow(at, width).plus_product(factor, weight)


def _each(p: Pass, count: int, is_unrolled: bool) -> Iterator[Index]:
    if is_unrolled:
        yield from range(count)
    else:
        with p.loop(count) as index:
            yield index


def _padded(vector: Float, length: int, width: int, new_width: int) -> Float:
    """The first `length` of its `width` lanes, and then zeros, which add nothing to a norm."""
    return vector.shuffle([lane if lane < length else width for lane in range(new_width)])
