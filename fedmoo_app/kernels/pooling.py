"""Pooling, over the samples and channels of a pixel at once."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fedmoo_app.kernels.architecture import AveragePool, MaxPool, Shape
from fedmoo_app.kernels.builder import Int, Pointer
from fedmoo_app.kernels.layer import Layer, Maps, Memory, Pass


class MaxPoolLayer(Layer):
    def __init__(self, pool: MaxPool, memory: Memory, shape: Shape, source: Maps) -> None:
        self._window, self._source = pool.window, source
        output, self._winners = memory.maps(shape, source.needs_gradient), memory.plane(shape)
        kernel, stride, padding = pool.window
        covered = tuple(side * taps for side, taps in zip(shape, kernel, strict=False))
        # Whether each pixel of the source is in exactly one window.
        self._is_tiling = (stride, padding, covered) == (kernel, (0, 0), source.shape[:2])
        self.output = replace(output, by_rows=source.by_rows and self._is_tiling)

    def forward(self, p: Pass) -> None:
        """As in torch, the first of equals wins, and NaN beats all."""
        for pixel, taps in self._windows(p):
            given = [self._source.values(p, tap) for tap in taps]
            with self.output.own_part(p) as place:
                best, winner = given[0].load(place), p.zeros()
                for number, tap in enumerate(given[1:], start=1):
                    value = tap.load(place)
                    is_better = (value > best) | value.either_is_nan(value)
                    best = is_better.choose(value, best)
                    winner = is_better.choose(winner.filled(number), winner)
                self.output.values(p, pixel).store(place, best)
                self.output.at(p, self._winners, pixel).store(place, winner)

    def backward(self, p: Pass) -> None:
        source, is_tiling = self._source, self._is_tiling
        if not is_tiling:
            _clear(p, source, source.gradients(p))
        for pixel, taps in self._windows(p):
            targets = [source.gradients(p, tap) for tap in taps]
            with self.output.own_part(p) as place:
                winner = self.output.at(p, self._winners, pixel).load(place)
                gradient = self.output.gradients(p, pixel).load(place)
                for number, target in enumerate(targets):
                    own = winner.equals(winner.filled(number)).choose(gradient, p.zeros())
                    target.store(place, own if is_tiling else own + target.load(place))

    def _windows(self, p: Pass) -> Iterator[tuple[Int, list[Int]]]:
        """An output pixel and those that it reads. One in the padding repeats the nearest."""
        given, shape = self._source.shape, self.output.shape
        lines = p.loop(shape.height) if p.by_samples else p.items()
        with lines as row, p.loop(shape.width) as column:
            rows, columns = (
                [(at * stride + (tap - padding)).at_least(0).at_most(side - 1) for tap in range(n)]
                for at, side, n, stride, padding in zip(
                    (row, column), given[:2], *self._window, strict=True
                )
            )
            taps = [y * given.width + x for y, x in itertools.product(rows, columns)]
            yield row * shape.width + column, taps


class AveragePoolLayer(Layer):
    """Without padding."""

    def __init__(self, pool: AveragePool, memory: Memory, shape: Shape, source: Maps) -> None:
        self._window, self._source = pool.window, source
        self.output = memory.maps(shape, source.needs_gradient)

    def forward(self, p: Pass) -> None:
        _clear(p, self.output, self.output.values(p))
        for pixel, tap in self._pairs(p):
            self._add_share(p, self.output.values(p, pixel), self._source.values(p, tap))

    def backward(self, p: Pass) -> None:
        _clear(p, self._source, self._source.gradients(p))
        for pixel, tap in self._pairs(p):
            self._add_share(p, self._source.gradients(p, tap), self.output.gradients(p, pixel))

    def _add_share(self, p: Pass, target: Pointer, source: Pointer) -> None:
        share = p.zeros().filled(1 / self._window.taps)
        with self.output.own_part(p) as place:
            target.store(place, target.load(place).plus_product(source.load(place), share))

    def _pairs(self, p: Pass) -> Iterator[tuple[Int, Int]]:
        shape, (kernel, stride, _) = self.output.shape, self._window
        with (
            p.loop(shape.height) as row,
            p.loop(shape.width) as column,
            p.loop(kernel[0]) as down,
            p.loop(kernel[1]) as across,
        ):
            line = (row * stride[0] + down) * self._source.shape.width
            yield row * shape.width + column, line + column * stride[1] + across


def _clear(p: Pass, maps: Maps, plane: Pointer) -> None:
    for place in maps.own_places(p):
        plane.store(place, p.zeros())
