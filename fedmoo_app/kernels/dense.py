"""A linear layer, which reads the weights in torch's own layout, and what leads to and from it."""

from collections.abc import Iterator
from dataclasses import replace

from fedmoo_app.kernels.architecture import Dense, Flatten, LogSoftmax, Shape
from fedmoo_app.kernels.builder import LANES, Int, Pointer, Variable, lane_sums
from fedmoo_app.kernels.layer import Layer, Maps, Memory, Pass, add_bias_gradient
from fedmoo_app.kernels.loss import exponentials
from fedmoo_app.kernels.product import Product

_SMALL_LAYER = 2**14


class DenseLayer(Layer):
    def __init__(self, dense: Dense, memory: Memory, shape: Shape, source: Maps) -> None:
        self._dense, self._source, self.output = dense, source, memory.maps(shape, True)
        self._inputs, self._units = source.shape.channels, shape.channels
        # Large tiles take longer to compile than a small layer would ever gain by them.
        self._most_rows = 2 if self._inputs * self._units < _SMALL_LAYER else 8
        bias = [] if dense.bias is None else [(dense.bias, self._units)]
        self.parameters = ((dense.weight, self._units * self._inputs), *bias)

    def forward(self, p: Pass) -> None:
        source, output, inputs = self._source, self.output, self._inputs
        most_rows = min(self._most_rows, 4 if p.module.accumulators >= 24 else 2)
        most_units = min(p.module.accumulators // most_rows, 4 if self._most_rows == 2 else 6)
        for unit, units in p.tiles(self._units, most_units):
            matrix = p.weights + self._dense.weight + unit * inputs
            for sample, rows in p.tiles(p.count, most_rows):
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
        source, output, inputs, units = self._source, self.output, self._inputs, self._units
        gradients, weight = output.gradients(p), self._dense.weight
        strides = (inputs, 1), (1, output.stride), (source.stride, 1)
        product = Product(units, None, inputs, *strides, most_rows=self._most_rows)
        product.call(p, p.count, p.out + weight, gradients, source.values(p))
        if self._dense.bias is not None:
            add_bias_gradient(p, output, self._dense.bias)
        if source.needs_gradient:
            strides = (source.stride, 1), (output.stride, 1), (inputs, 1)
            product = Product(None, units, inputs, *strides, adds=False, most_rows=self._most_rows)
            product.call(p, p.count, source.gradients(p), gradients, p.weights + weight)


class FlattenLayer(Layer):
    """Torch flattens with the channels first."""

    def __init__(self, _: Flatten, memory: Memory, shape: Shape, source: Maps) -> None:
        self._source, self.output = source, memory.maps(shape, source.needs_gradient)

    def forward(self, p: Pass) -> None:
        source = self._source
        with p.loop(p.count) as sample:
            features = self.output.values(p) + sample * self.output.stride
            if source.shape.pixels == 1:
                p.copy(features, source.image(p, sample).origin, source.shape.channels)
            else:
                for value, place in self._pairs(p, sample, source.values_at):
                    features[place] = value[0]

    def backward(self, p: Pass) -> None:
        with p.loop(p.count) as sample:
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
        with p.loop(self.output.size(p), self.output.stride) as row:
            given, target = self._source.values(p) + row, self.output.values(p) + row
            largest, total = exponentials(p, given, self._classes, target)
            with p.loop(self._classes) as index:
                target[index] = given[index] - largest - total.log()

    def backward(self, p: Pass) -> None:
        with p.loop(self.output.size(p), self.output.stride) as row:
            values, gradients = self.output.values(p) + row, self.output.gradients(p) + row
            total = Variable(p.scalar(0))
            with p.loop(self._classes) as index:
                total.add(gradients[index])
            with p.loop(self._classes) as index:
                gradients[index] -= values[index].exp() * total.get()
