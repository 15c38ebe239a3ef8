"""Batch normalisation, with torch's running statistics."""

from fedmoo_app.kernels.architecture import BatchNorm, Mode, Shape
from fedmoo_app.kernels.builder import Condition, Float, Int
from fedmoo_app.kernels.layer import Layer, Maps, Memory, Pass, RowSums, channel_tiles

Tile = list[tuple[Int, int]]


class BatchNormLayer(Layer):
    def __init__(self, norm: BatchNorm, memory: Memory, shape: Shape, source: Maps) -> None:
        self._norm, self._source = norm, source
        self.output = source.successor(memory, in_place=False, is_disposable=True)
        if not source.needs_gradient:
            self.output = Maps(shape, self.output.values_at, memory.plane(shape), True)
        self._means, self._variances = (memory.scratch.reserve(shape.channels) for _ in range(2))
        self.parameters = ((norm.weight, shape.channels), (norm.bias, shape.channels))

    def forward(self, p: Pass) -> None:
        norm, source, weights = self._norm, self._source, p.weights
        for tile in channel_tiles(p, source):
            for channel, width in tile:
                for kept, running in self._statistics():
                    p.scratch.store(channel + kept, p.tracked.load(channel + running, width))
            with p.when(self._uses_batch(p)):
                self._measure(p, tile)
                with p.when(p.mode_reaches(Mode.TRAIN)):
                    self._track(p, tile)
            terms = [
                (
                    p.scratch.load(channel + self._means),
                    self._inverse_deviation(p, channel)
                    * weights.load(channel + norm.weight, width),
                    weights.load(channel + norm.bias, width),
                )
                for channel, width in tile
            ]
            with p.loop(source.size(p), source.stride) as row:
                given, target = source.values(p) + row, self.output.values(p) + row
                for (channel, _), (mean, scale, bias) in zip(tile, terms, strict=True):
                    target.store(channel, bias.plus_product(given.load(channel) - mean, scale))
        with p.when(self._uses_batch(p) & p.mode_reaches(Mode.TRAIN)):
            p.tracked[norm.batches_tracked] += p.scalar(1)

    def backward(self, p: Pass) -> None:
        norm, source = self._norm, self._source
        values, gradients = source.values(p), self.output.gradients(p)
        share = self._uses_batch(p).choose(p.scalar(1) / self._rows(p), p.scalar(0)).broadcast()
        for tile in channel_tiles(p, source):
            means = [p.scratch.load(channel + self._means) for channel, _ in tile]
            sums = RowSums(p, source, 2 * len(tile))
            for row, parts in sums.rows():
                for place, ((channel, _), mean) in enumerate(zip(tile, means, strict=True)):
                    gradient = (gradients + row).load(channel)
                    parts[2 * place].add(gradient)
                    parts[2 * place + 1].add_product(gradient, (values + row).load(channel) - mean)
            totals, terms = sums.totals(), []
            for (channel, width), plain, centred in zip(
                tile, totals[::2], totals[1::2], strict=True
            ):
                inverse = self._inverse_deviation(p, channel)
                for at, total in ((norm.bias, plain), (norm.weight, centred * inverse)):
                    p.out.store(channel + at, p.out.load(channel + at, width) + total, width)
                scale = inverse * p.weights.load(channel + norm.weight, width)
                terms.append((scale, plain * share, centred * inverse * inverse * share))
            if not source.needs_gradient:
                continue
            with p.loop(source.size(p), source.stride) as row:
                for (channel, _), mean, (scale, shift, slope) in zip(
                    tile, means, terms, strict=True
                ):
                    common = shift.plus_product((values + row).load(channel) - mean, slope)
                    gradient = (gradients + row).load(channel)
                    (gradients + row).store(channel, (gradient - common) * scale)

    def _measure(self, p: Pass, tile: Tile) -> None:
        values, rows = self._source.values(p), self._rows(p).broadcast()
        sums = RowSums(p, self._source, len(tile))
        for row, parts in sums.rows():
            for (channel, _), part in zip(tile, parts, strict=True):
                part.add((values + row).load(channel))
        means = [total / rows for total in sums.totals()]
        sums = RowSums(p, self._source, len(tile))
        for row, parts in sums.rows():
            for (channel, _), part, mean in zip(tile, parts, means, strict=True):
                centred = (values + row).load(channel) - mean
                part.add_product(centred, centred)
        for (channel, _), mean, total in zip(tile, means, sums.totals(), strict=True):
            p.scratch.store(channel + self._means, mean)
            p.scratch.store(channel + self._variances, total / rows)

    def _track(self, p: Pass, tile: Tile) -> None:
        momentum, rows = self._norm.momentum, self._rows(p)
        factors = p.scalar(momentum), p.scalar(momentum) * rows / (rows - p.scalar(1))
        for channel, width in tile:
            for (kept, running), factor in zip(self._statistics(), factors, strict=True):
                old = p.tracked.load(channel + running, width)
                old *= old.filled(1 - momentum)
                new = old.plus_product(p.scratch.load(channel + kept), factor.broadcast())
                p.tracked.store(channel + running, new, width)

    def _statistics(self) -> list[tuple[int, int]]:
        return [(self._means, self._norm.running_mean), (self._variances, self._norm.running_var)]

    def _inverse_deviation(self, p: Pass, channel: Int) -> Float:
        variance = p.scratch.load(channel + self._variances)
        return variance.filled(1) / (variance + variance.filled(self._norm.epsilon)).sqrt()

    def _rows(self, p: Pass) -> Float:
        return (p.count * self._source.shape.pixels).as_float()

    def _uses_batch(self, p: Pass) -> Condition:
        """One value a channel has no spread, so there it takes the running statistics."""
        return p.mode_reaches(Mode.REHEARSE) & (p.count * self._source.shape.pixels >= 2)
