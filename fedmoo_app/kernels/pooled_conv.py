"""Convolution, ReLU and 2x2 max pooling in one, an image at a time, and their gradients."""

import math
from collections.abc import Iterator

from fedmoo_app.kernels.architecture import PooledConv, Shape
from fedmoo_app.kernels.builder import (
    LANES,
    Float,
    Int,
    Variable,
    balanced,
    whole_vectors,
)
from fedmoo_app.kernels.layer import ImageView, Layer, Maps, Memory, Pass, copy_image

_NO_WINNER = -1


class PooledConvLayer(Layer):
    """The forward pass is vectorised over filters and records which pixel wins each pooling window.
    Only winners with a positive output have a gradient, so the backward pass visits those alone.
    """

    def __init__(self, conv: PooledConv, memory: Memory, shape: Shape, source: Maps) -> None:
        self._conv, self._source, self.output = conv, source, memory.maps(shape, True)
        self._kernel, self._padding = kernel, padding = (
            conv.window.kernel[0],
            conv.window.padding[0],
        )
        self._channels, self._filters = channels, filters = source.shape.channels, shape.channels
        self.parameters = ((conv.weight, filters * channels * kernel**2), (conv.bias, filters))
        self._width = source.shape.width + 2 * padding
        self._pixels = (source.shape.height + 2 * padding) * self._width
        # So few filters would leave half of a vector idle, so each takes two taps at once.
        self._together = 2 if filters <= LANES // 2 else 1
        self._row_taps = -(-kernel * channels // self._together)
        self._patch_row = whole_vectors(kernel * channels)
        self._filter_gradients_size = filters * kernel * self._patch_row
        reserve = memory.scratch.reserve

        # Nothing writes to the borders and spare lanes of these three, so they stay zero.
        self._image = reserve(self._pixels * channels)
        self._filters_last = reserve(kernel * self._row_taps * self.output.stride)
        self._channels_last = reserve(filters * kernel**2 * source.stride)

        self._winners = memory.rows.reserve(shape.pixels * self.output.stride)
        self._active_pixels, self._active_gradients = (reserve(2 * shape.pixels) for _ in range(2))
        self._filter_gradients = reserve(self._filter_gradients_size)
        self._image_gradient = reserve(self._pixels * source.stride * source.needs_gradient)

    def forward(self, p: Pass) -> None:
        for index, unit, row, column, channel in self._each_weight(p):
            tap = channel + column * self._channels
            group = tap // self._together
            lane = unit * self._together + (tap - group * self._together)
            place = (row * self._row_taps + group) * self.output.stride + lane
            p.scratch[place + self._filters_last] = p.weights[index]
        with p.loop(p.count) as sample:
            self._pad(p, sample)
            self._forward(p, sample)

    def backward(self, p: Pass) -> None:
        source, kernel = self._source, self._kernel
        p.clear(p.scratch + self._filter_gradients, self._filter_gradients_size)
        if source.needs_gradient:
            for index, unit, row, column, channel in self._each_weight(p):
                place = ((unit * kernel + row) * kernel + column) * source.stride + channel
                p.scratch[place + self._channels_last] = p.weights[index]
        with p.loop(p.count) as sample:
            self._pad(p, sample)
            if source.needs_gradient:
                p.clear(p.scratch + self._image_gradient, self._pixels * source.stride)
            with p.loop(self._filters) as unit:
                active = self._list_active(p, sample, unit)
                self._add_parameter_gradients(p, unit, active)
                if source.needs_gradient:
                    self._add_image_gradient(p, unit, active)
            if source.needs_gradient:
                target = source.image(p, sample, source.gradients_at)
                inside = self._inside(p, self._image_gradient, source.stride)
                copy_image(p, target, inside, source.shape._replace(channels=source.stride))
        for index, unit, row, column, channel in self._each_weight(p):
            patch_row = p.scratch + self._filter_gradients + (unit * kernel + row) * self._patch_row
            p.out[index] += patch_row[channel + column * self._channels]

    def _forward(self, p: Pass, sample: Int) -> None:
        (rows, columns, _), stride = self.output.shape, self.output.stride
        # Some registers are for the values that are broadcast.
        most = max(1, p.module.accumulators * 5 // 6 // 4)
        for unit, units in p.tiles(self._filters, LANES):
            bias = p.weights.load(unit + self._conv.bias, units)
            with p.loop(rows) as row:
                for column, windows in p.tiles(columns, balanced(columns, most)):
                    sums = self._convolve(p, (row * self._width + column) * 2, windows, unit)
                    for window, corners in enumerate(sums):
                        output, winner = self._pool(corners, bias)
                        target = self.output.image(p, sample).at(row, column + window)
                        target.store(unit, output)
                        place = self._first_winner(p, sample) + (row * columns + column) * stride
                        p.rows.store(place + unit + window * stride, winner)

    def _first_winner(self, p: Pass, sample: Int) -> Int:
        return p.count * self._winners + sample * (self.output.shape.pixels * self.output.stride)

    def _each_weight(self, p: Pass) -> Iterator[tuple[Int, Int, Int, int, Int]]:
        """Yield the flat index, filter, row, column and channel of every weight."""
        kernel = self._kernel
        with (
            p.loop(self._filters) as unit,
            p.loop(self._channels) as channel,
            p.loop(kernel) as row,
        ):
            first = ((unit * self._channels + channel) * kernel + row) * kernel + self._conv.weight
            for column in range(kernel):
                yield first + column, unit, row, column, channel

    def _inside(self, p: Pass, image: int, column: int) -> ImageView:
        """A padded image without its border."""
        border = self._padding * (self._width + 1) * column
        return ImageView(p.scratch + (image + border), self._width * column, column)

    def _pad(self, p: Pass, sample: Int) -> None:
        inside = self._inside(p, self._image, self._channels)
        copy_image(p, inside, self._source.image(p, sample), self._source.shape)

    def _convolve(self, p: Pass, pixel: Int, windows: int, unit: Int) -> list[list[Float]]:
        """The four sums of each of some neighbouring windows, for one vector of filters."""
        sums = [[Variable(p.zeros()) for _ in range(4)] for _ in range(windows)]
        filters, stride = p.scratch + self._filters_last + unit, self.output.stride
        with p.loop(self._kernel) as row:
            image_row = p.scratch + self._image + (pixel + row * self._width) * self._channels
            filter_row = filters + row * (self._row_taps * stride)
            with p.loop(self._row_taps) as tap:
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
        return sums.shuffle(range(0, 2 * LANES, 2)) + sums.shuffle(range(1, 2 * LANES, 2))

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

    def _list_active(self, p: Pass, sample: Int, unit: Int) -> Int:
        """List the winning pixels of a filter and their gradients, without branching on them."""
        (rows, columns, _), stride = self.output.shape, self.output.stride
        pixels, values = p.scratch + self._active_pixels, p.scratch + self._active_gradients
        gradients = self.output.image(p, sample, self.output.gradients_at)
        count = Variable(p.integer(0))
        with p.loop(rows) as row:
            winners = p.rows + self._first_winner(p, sample) + row * (columns * stride) + unit
            first_pixel = row * (2 * self._width)
            with p.loop(columns) as column:
                winner, place = winners[column * stride].as_int(), count.get()
                pixels.store_int(place, first_pixel + column * 2 + winner)
                values[place] = gradients.at(row, column)[unit]
                count.set(place + (winner >= 0).as_int())
        return count.get()

    def _each_active(self, p: Pass, count: Int) -> Iterator[tuple[Int, Float]]:
        pixels, values = p.scratch + self._active_pixels, p.scratch + self._active_gradients
        with p.loop(count) as entry:
            yield pixels.load_int(entry), values[entry].broadcast()

    def _tiles(self, p: Pass, length: int) -> Iterator[tuple[Int, Int, list[tuple[int, int]]]]:
        """Cut a kernel's rows of `length` floats into what the registers hold.

        Yield a piece's first row and float, and the row and lane of each of its vectors.
        """
        most = p.module.accumulators * LANES
        for start, size in p.tiles(length, most):
            for row, rows in p.tiles(self._kernel, most // size):
                yield row, start, [(r, lane) for r in range(rows) for lane in range(0, size, LANES)]

    def _add_parameter_gradients(self, p: Pass, unit: Int, active: Int) -> None:
        """Sum gradient times patch. Lanes past the end of a patch row are never unpacked."""
        image_row, bias_sum = self._width * self._channels, Variable(p.zeros())
        for row, start, places in self._tiles(p, self._patch_row):
            target = p.scratch + self._filter_gradients + start
            target += (unit * self._kernel + row) * self._patch_row
            sums = {place: Variable(p.zeros()) for place in places}
            image = p.scratch + self._image + row * image_row + start
            # Repeating the bias sum in every tile is cheaper than a loop of its own.
            bias_sum.set(p.zeros())
            for pixel, gradient in self._each_active(p, active):
                patch = image + pixel * self._channels
                bias_sum.add(gradient)
                for (r, lane), total in sums.items():
                    total.add_product(gradient, patch.load(r * image_row + lane))
            for (r, lane), total in sums.items():
                offset = r * self._patch_row + lane
                target.store(offset, target.load(offset) + total.get())
        p.out[unit + self._conv.bias] += bias_sum.get().lane(0)

    def _add_image_gradient(self, p: Pass, unit: Int, active: Int) -> None:
        """Pixels are whole vectors here, so overlapping patches reload just what was stored."""
        kernel, channels = self._kernel, self._source.stride
        with p.loop(channels, LANES) as lane:
            source = p.scratch + self._channels_last + unit * (kernel**2 * channels) + lane
            weights = [source.load(tap * channels) for tap in range(kernel**2)]
            for pixel, gradient in self._each_active(p, active):
                patch = p.scratch + self._image_gradient + pixel * channels + lane
                for tap, weight in enumerate(weights):
                    at = (tap // kernel * self._width + tap % kernel) * channels
                    patch.store(at, patch.load(at).plus_product(gradient, weight))
