"""Batch normalisation, with torch's running statistics."""

from fedmoo_app.kernels.architecture import BatchNorm, Mode, Shape
from fedmoo_app.kernels.builder import Condition, Float, Int
from fedmoo_app.kernels.layer import ChannelSums, Job, Layer, Maps, Memory, Pass, channel_tiles


class BatchNormLayer(Layer):
    keeps_apart = False

    def __init__(self, norm: BatchNorm, memory: Memory, shape: Shape, source: Maps) -> None:
        self._norm, self._source = norm, source
        self.output = source.successor(memory, in_place=False, is_disposable=True)
        if not source.needs_gradient:
            self.output = Maps(shape, self.output.values_at, memory.plane(shape), True)
        self._means, self._variances = (memory.scratch.reserve(shape.channels) for _ in range(2))
        # The source's gradient is (gradient - shift - slope * (value - mean)) * scale.
        self._terms = [memory.scratch.reserve(shape.channels) for _ in range(3)]
        self._sums = ChannelSums(memory, source), ChannelSums(memory, source, 2)

    def forward_jobs(self) -> list[Job]:
        rows = self.output.shape.height
        means = Job(self._sum_values, rows), Job(self._find_means, 1)
        variances = Job(self._sum_squares, rows), Job(self._find_variances, 1)
        return [*means, *variances, *super().forward_jobs()]

    def backward_jobs(self) -> list[Job]:
        sums = Job(self._sum_gradients, self.output.shape.height)
        return [sums, Job(self._find_terms, 1), *super().backward_jobs()]

    def forward(self, p: Pass) -> None:
        norm, source, weights = self._norm, self._source, p.weights
        for tile in channel_tiles(p, source):
            terms = [
                (
                    p.scratch.load(channel + self._means),
                    self._inverse_deviation(p, channel)
                    * weights.load(channel + norm.weight, width),
                    weights.load(channel + norm.bias, width),
                )
                for channel, width in tile
            ]
            for row in source.own_places(p, source.stride):
                given, target = source.values(p) + row, self.output.values(p) + row
                for (channel, _), (mean, scale, bias) in zip(tile, terms, strict=True):
                    target.store(channel, bias.plus_product(given.load(channel) - mean, scale))

    def backward(self, p: Pass) -> None:
        source = self._source
        if not source.needs_gradient:
            return
        values, gradients = source.values(p), self.output.gradients(p)
        for tile in channel_tiles(p, source):
            places = self._means, *self._terms
            terms = [[p.scratch.load(channel + each) for each in places] for channel, _ in tile]
            for row in source.own_places(p, source.stride):
                for (channel, _), (mean, scale, shift, slope) in zip(tile, terms, strict=True):
                    common = shift.plus_product((values + row).load(channel) - mean, slope)
                    gradient = (gradients + row).load(channel)
                    (gradients + row).store(channel, (gradient - common) * scale)

    def _sum_values(self, p: Pass) -> None:
        with p.when(self._uses_batch(p)):
            for tile in channel_tiles(p, self._source):
                for row, sums in self._sums[0].terms(p, tile):
                    for (channel, _), (part,) in zip(tile, sums, strict=True):
                        part.add((self._source.values(p) + row).load(channel))

    def _sum_squares(self, p: Pass) -> None:
        with p.when(self._uses_batch(p)):
            for tile in channel_tiles(p, self._source):
                means = [p.scratch.load(channel + self._means) for channel, _ in tile]
                for row, sums in self._sums[0].terms(p, tile):
                    for (channel, _), (part,), mean in zip(tile, sums, means, strict=True):
                        centred = (self._source.values(p) + row).load(channel) - mean
                        part.add_product(centred, centred)

    def _find_means(self, p: Pass) -> None:
        self._find(p, self._means, self._norm.running_mean, p.scalar(self._norm.momentum))

    def _find_variances(self, p: Pass) -> None:
        rows = self._rows(p)
        unbiased = p.scalar(self._norm.momentum) * rows / (rows - p.scalar(1))
        self._find(p, self._variances, self._norm.running_var, unbiased)
        with p.when(self._uses_batch(p) & p.mode_reaches(Mode.TRAIN)):
            p.target[self._norm.batches_tracked] += p.scalar(1)

    def _find(self, p: Pass, kept: int, running: int, weight: Float) -> None:
        """One statistic, whose running value takes in the batch's with this weight."""
        with p.when(~self._uses_batch(p)):
            p.copy(p.scratch + kept, p.target + running, self._source.shape.channels)
        with p.when(self._uses_batch(p)):
            for channel, width, (total,) in self._sums[0].totals(p):
                value = total / self._rows(p).broadcast()
                p.scratch.store(channel + kept, value)
                with p.when(p.mode_reaches(Mode.TRAIN)):
                    old = p.target.load(channel + running, width)
                    old *= old.filled(1 - self._norm.momentum)
                    new = old.plus_product(value, weight.broadcast())
                    p.target.store(channel + running, new, width)

    def _sum_gradients(self, p: Pass) -> None:
        values, gradients = self._source.values(p), self.output.gradients(p)
        for tile in channel_tiles(p, self._source):
            means = [p.scratch.load(channel + self._means) for channel, _ in tile]
            for row, sums in self._sums[1].terms(p, tile):
                for (channel, _), (plain, centred), mean in zip(tile, sums, means, strict=True):
                    gradient = (gradients + row).load(channel)
                    plain.add(gradient)
                    centred.add_product(gradient, (values + row).load(channel) - mean)

    def _find_terms(self, p: Pass) -> None:
        norm = self._norm
        share = self._uses_batch(p).choose(p.scalar(1) / self._rows(p), p.scalar(0)).broadcast()
        for channel, width, (plain, centred) in self._sums[1].totals(p):
            inverse = self._inverse_deviation(p, channel)
            scale = inverse * p.weights.load(channel + norm.weight, width)
            terms = scale, plain * share, centred * inverse * inverse * share
            for place, term in zip(self._terms, terms, strict=True):
                p.scratch.store(channel + place, term)
            p.add_gradient(channel + norm.bias, plain, width)
            p.add_gradient(channel + norm.weight, centred * inverse, width)

    def _inverse_deviation(self, p: Pass, channel: Int) -> Float:
        variance = p.scratch.load(channel + self._variances)
        return variance.filled(1) / (variance + variance.filled(self._norm.epsilon)).sqrt()

    def _rows(self, p: Pass) -> Float:
        return (p.count * self._source.shape.pixels).as_float()

    def _uses_batch(self, p: Pass) -> Condition:
        """One value a channel has no spread, so there it takes the running statistics."""
        return p.mode_reaches(Mode.REHEARSE) & (p.count * self._source.shape.pixels >= 2)
