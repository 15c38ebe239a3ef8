"""A linear layer, which reads the weights in torch's own layout, and what leads to and from it."""

from collections.abc import Iterator
from dataclasses import replace

from fedmoo_app.kernels.architecture import Dense, Flatten, LogSoftmax, Shape
from fedmoo_app.kernels.builder import LANES, Int, Pointer, Variable, lane_sums
from fedmoo_app.kernels.layer import Job, Layer, Maps, Memory, Pass, SampleGradient, Span
from fedmoo_app.kernels.loss import exponentials
from fedmoo_app.kernels.product import Product

_SMALL_LAYER = 2**14
# The weights' gradient goes in pieces of about this size, with a multiple of these rows.
_PIECE, _PIECE_ROWS = 2**12, 12


class DenseLayer(Layer):
    def __init__(self, dense: Dense, memory: Memory, shape: Shape, source: Maps) -> None:
        self._dense, self._source, self.output = dense, source, memory.maps(shape, True)
        self._inputs, self._units = source.shape.channels, shape.channels
        # Large tiles take longer to compile than a small layer would ever gain by them.
        self._most_rows = 2 if self._inputs * self._units < _SMALL_LAYER else 8
        rows = _PIECE_ROWS * max(1, _PIECE // (_PIECE_ROWS * self._inputs))
        self._piece_rows = min(rows, self._units)
        memory.need_sums(self._piece_rows * self._inputs)
        memory.need_sums(self._units)

    def forward(self, p: Pass) -> None:
        source, output, inputs = self._source, self.output, self._inputs
        most_rows = min(self._most_rows, 4 if p.module.accumulators >= 24 else 2)
        most_units = min(p.module.accumulators // most_rows, 4 if self._most_rows == 2 else 6)
        for unit, units in p.tiles(self._units, most_units):
            matrix = p.weights + self._dense.weight + unit * inputs
            for done, rows in p.tiles(p.stop - p.first, most_rows):
                sample = p.first + done
                given = source.values(p) + sample * source.stride
                sums = [[Variable(p.zeros()) for _ in range(units)] for _ in range(rows)]
                for start, width in p.tiles(inputs, LANES):
                    left, right = given + start, matrix + start
                    values = [left.load(row * source.stride, width) for row in range(rows)]
                    for column in range(units):
                        weight = right.load(column * inputs, width)
                        for row, value in enumerate(values):
                            sums[row][column].add_product(value, weight)
                place = self._dense.bias
                bias = p.zeros() if place is None else p.weights.load(unit + place, units)
                target = output.values(p) + sample * output.stride + unit
                for row, totals in enumerate(sums):
                    result = lane_sums([total.get() for total in totals]) + bias
                    target.store(row * output.stride, result, units)

    def backward(self, p: Pass) -> None:
        source, output, inputs = self._source, self.output, self._inputs
        if not source.needs_gradient:
            return
        strides = (source.stride, 1), (output.stride, 1), (inputs, 1)
        product = Product(None, self._units, inputs, *strides, False, self._most_rows)
        target, given = (each.gradients(p) + p.first * each.stride for each in (source, output))
        product.call(p, p.stop - p.first, target, given, p.weights + self._dense.weight)

    def closing_jobs(self) -> list[Job]:
        pieces = -(-self._units // self._piece_rows)
        bias = [] if self._dense.bias is None else [Job(self._bias_gradient, 1)]
        return [Job(self._weight_gradient, pieces), *bias]

    def sample_gradient(self, p: Pass, sample: Int) -> SampleGradient:
        values = Span(self.output.gradients(p) + sample * self.output.stride, self._units)
        inputs = Span(self._source.values(p) + sample * self._source.stride, self._inputs)
        return SampleGradient(values, inputs, self._dense.bias is not None)

    def _weight_gradient(self, p: Pass) -> None:
        source, output, inputs = self._source, self.output, self._inputs
        strides = (inputs, 1), (1, output.stride), (source.stride, 1)
        for unit, units in p.own_tiles(self._units, self._piece_rows, self._piece_rows):
            product = Product(units, None, inputs, *strides, most_rows=self._most_rows)
            with p.summing(unit * inputs + self._dense.weight, units * inputs) as sums:
                product.call(p, p.count, sums, output.gradients(p) + unit, source.values(p))

    def _bias_gradient(self, p: Pass) -> None:
        assert self._dense.bias is not None
        with p.items(), p.summing(self._dense.bias, self._units) as sums:
            for unit, width in p.tiles(self._units, LANES):
                total = Variable(p.zeros())
                with p.loop(self.output.size(p), self.output.stride) as row:
                    total.add(self.output.gradients(p).load(row + unit))
                sums.store(unit, sums.load(unit, width) + total.get(), width)


class FlattenLayer(Layer):
    """Torch flattens with the channels first."""

    def __init__(self, _: Flatten, memory: Memory, shape: Shape, source: Maps) -> None:
        self._source, self.output = source, memory.maps(shape, source.needs_gradient)

    def forward(self, p: Pass) -> None:
        source = self._source
        with p.items() as sample:
            features = self.output.values(p) + sample * self.output.stride
            if source.shape.pixels == 1:
                p.copy(features, source.image(p, sample).origin, source.shape.channels)
            else:
                for value, place in self._pairs(p, sample, source.values_at):
                    features[place] = value[0]

    def backward(self, p: Pass) -> None:
        with p.items() as sample:
            features = self.output.gradients(p) + sample * self.output.stride
            for gradient, place in self._pairs(p, sample, self._source.gradients_at):
                gradient[0] = features[place]

    def _pairs(self, p: Pass, sample: Int, plane: int | None) -> Iterator[tuple[Pointer, Int]]:
        shape, image = self._source.shape, self._source.image(p, sample, plane)
        with p.loop(shape.height) as row, p.loop(shape.width) as column:
            for start, size in p.tiles(shape.channels, 8):
                first = image.at(row, column) + start
                place = start * shape.pixels + row * shape.width + column
                for step in range(size):
                    yield first + step, place + step * shape.pixels


class LogSoftmaxLayer(Layer):
    def __init__(self, _: LogSoftmax, memory: Memory, shape: Shape, source: Maps) -> None:
        self._source, self._classes = source, shape.channels
        self.output = replace(source, values_at=memory.plane(shape), is_disposable=False)

    def forward(self, p: Pass) -> None:
        for row in self.output.own_places(p, self.output.stride):
            given, target = self._source.values(p) + row, self.output.values(p) + row
            largest, total = exponentials(p, given, self._classes, target)
            with p.loop(self._classes) as index:
                target[index] = given[index] - largest - total.log()

    def backward(self, p: Pass) -> None:
        for row in self.output.own_places(p, self.output.stride):
            values, gradients = self.output.values(p) + row, self.output.gradients(p) + row
            total = Variable(p.scalar(0))
            with p.loop(self._classes) as index:
                total.add(gradients[index])
            with p.loop(self._classes) as index:
                gradients[index] -= values[index].exp() * total.get()
