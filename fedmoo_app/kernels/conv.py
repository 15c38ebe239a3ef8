"""Convolutions as matrix products that never multiply by padding."""

from collections.abc import Iterator

from fedmoo_app.kernels.architecture import Conv, Shape
from fedmoo_app.kernels.builder import LANES, Index, Int, Pointer, whole_vectors
from fedmoo_app.kernels.layer import (
    ImageView,
    Layer,
    Maps,
    Memory,
    Pass,
    add_bias_gradient,
    channel_tiles,
    copy_image,
)
from fedmoo_app.kernels.product import WIDEST_PANEL, Product, panel_width


class ConvLayer(Layer):
    """One product for each tap and row of the output. The weights are first packed into the
    temporary region as tap x panel x depth x column.
    """

    def __init__(self, conv: Conv, memory: Memory, shape: Shape, source: Maps) -> None:
        self._conv, self._source, self.output = conv, source, memory.maps(shape, True)
        self._channels, self._filters = source.shape.channels, shape.channels
        bias = [] if conv.bias is None else [(conv.bias, self._filters)]
        self.parameters = ((conv.weight, self._filters * self._channels * conv.window.taps), *bias)
        # On a map of a few pixels, the outer taps meet nothing but padding.
        self._live = [self._live_taps(axis) for axis in (0, 1)]
        self._taps = len(self._live[0]) * len(self._live[1])
        sides = [side + WIDEST_PANEL for side in (self._channels, self._filters)]
        memory.need_temporary(self._taps * sides[0] * sides[1])

    def forward(self, p: Pass) -> None:
        source, output = self._source, self.output
        self._pack_weights(p)
        strides = (output.stride, 1), (source.stride, 1), self._panels(p)
        product = Product(None, self._channels, output.stride, *strides)
        with p.loop(output.shape.height) as row:
            self._start_row(p, row)
            for tap, rows, read, written in self._runs(p, row):
                weights = p.temporary + tap * self._tap_size(p)
                product.call(p, rows, output.values(p, written), source.values(p, read), weights)

    def backward(self, p: Pass) -> None:
        output = self.output
        if self._conv.bias is not None:
            add_bias_gradient(p, output, self._conv.bias)
        p.clear_vectors(p.temporary, self._taps * self._tap_size(p))
        with p.loop(output.shape.height) as row:
            self._add_weight_gradient(p, row)
        for flat, packed in self._each_weight(p):
            p.out[flat] += p.temporary[packed]
        if self._source.needs_gradient:
            self._source_gradient(p)

    def _add_weight_gradient(self, p: Pass, row: Int) -> None:
        source, output = self._source, self.output
        strides = self._panels(p), (1, source.stride), (output.stride, 1)
        product = Product(self._channels, None, output.stride, *strides)
        for tap, rows, read, written in self._runs(p, row):
            sums = p.temporary + tap * self._tap_size(p)
            product.call(p, rows, sums, source.values(p, read), output.gradients(p, written))

    def _source_gradient(self, p: Pass) -> None:
        source, output = self._source, self.output
        self._pack_weights(p, transposed=True)
        strides = (source.stride, 1), (output.stride, 1), self._panels(p, transposed=True)
        product = Product(None, self._filters, source.stride, *strides)
        p.clear_vectors(source.gradients(p), source.size(p))
        with p.loop(output.shape.height) as row:
            for tap, rows, read, written in self._runs(p, row):
                weights = p.temporary + tap * self._tap_size(p, transposed=True)
                given = output.gradients(p, written)
                product.call(p, rows, source.gradients(p, read), given, weights)

    def _start_row(self, p: Pass, row: Int) -> None:
        output, bias = self.output, self._conv.bias
        first = output.values(p, row * output.shape.width)
        for tile in channel_tiles(p, output):
            starts = [p.zeros() if bias is None else p.weights.load(c + bias, n) for c, n in tile]
            with p.loop(p.count * (output.shape.width * output.stride), output.stride) as place:
                for (channel, _), start in zip(tile, starts, strict=True):
                    (first + place).store(channel, start)

    def _runs(self, p: Pass, row: Int) -> Iterator[tuple[Int, Index, Int, Int]]:
        """Yield a tap, a number of neighbouring rows, and their first pixels in and out."""
        window, given, width = self._conv.window, self._source.shape, self.output.shape.width
        step = window.stride[1]
        with p.loop(len(self._live[0])) as down, p.loop(len(self._live[1])) as across:
            line = row * window.stride[0] + down + (self._live[0].start - window.padding[0])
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

    def _pack_weights(self, p: Pass, transposed: bool = False) -> None:
        for flat, packed in self._each_weight(p, transposed):
            p.temporary[packed] = p.weights[flat]

    def _each_weight(self, p: Pass, transposed: bool = False) -> Iterator[tuple[Int, Int]]:
        """Yield its places in the flat weights and when packed, in an order that suits both."""
        window, (width, depth) = self._conv.window, self._panels(p, transposed)
        per_filter = self._channels * window.taps
        for unit, units in p.tiles(self._filters, 1 if transposed else LANES):
            for channel, channels in p.tiles(self._channels, LANES if transposed else 1):
                level, column = (unit, channel) if transposed else (channel, unit)
                panel = column // width * width
                corner = panel * depth + level * width + (column - panel)
                with p.loop(len(self._live[0])) as down, p.loop(len(self._live[1])) as across:
                    tap = (down + self._live[0].start) * window.kernel[1] + self._live[1].start
                    flat = unit * per_filter + channel * window.taps + tap + across
                    tap = down * len(self._live[1]) + across
                    packed = corner + tap * self._tap_step(p, transposed)
                    step = window.taps if transposed else per_filter
                    for lane in range(units * channels):
                        yield flat + (self._conv.weight + lane * step), packed + lane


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
        self._patches = memory.rows.reserve(shape.width * self._patch_size)

    def forward(self, p: Pass) -> None:
        output, padding = self.output, self._conv.window.padding
        images = p.rows + p.count * self._images
        p.clear_vectors(images, p.count * self._image_size)
        with p.loop(p.count) as sample:
            corner = images + sample * self._image_size
            corner += padding[0] * self._line + padding[1] * self._channels
            target = ImageView(corner, self._line, self._channels)
            copy_image(p, target, self._source.image(p, sample), self._source.shape)
        self._pack_weights(p)
        strides = (output.stride, 1), (self._patch_size, 1), self._panels(p)
        product = Product(None, self._depth, output.stride, *strides)
        with p.loop(output.shape.height) as row:
            self._start_row(p, row)
            target_row, rows = output.values(p, row * output.shape.width), output.shape.width
            product.call(p, p.count * rows, target_row, self._spelt_out(p, row), p.temporary)

    def _add_weight_gradient(self, p: Pass, row: Int) -> None:
        output, width = self.output, self.output.shape.width
        strides = self._panels(p), (1, self._patch_size), (output.stride, 1)
        product = Product(self._depth, None, output.stride, *strides)
        patches, gradients = self._spelt_out(p, row), output.gradients(p, row * width)
        product.call(p, p.count * width, p.temporary, patches, gradients)

    def _spelt_out(self, p: Pass, row: Int) -> Pointer:
        window, patches = self._conv.window, p.rows + p.count * self._patches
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
