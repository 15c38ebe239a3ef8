"""Layers that act on each value alone, and the two ends of a residual connection."""

from dataclasses import replace

from llvmlite import ir

from fedmoo_app.kernels.architecture import Add, Dropout, Mode, Relu, Shape
from fedmoo_app.kernels.builder import FLOAT, INT32, LANES, Float, Int, Pointer
from fedmoo_app.kernels.layer import Control, Layer, Maps, Memory, Pass

_WORDS = ir.VectorType(INT32, LANES)


class ReluLayer(Layer):
    def __init__(self, relu: Relu, memory: Memory, _: Shape, source: Maps) -> None:
        self._slope, self._source = relu.negative_slope, source
        self.output = source.successor(memory, in_place=True, is_disposable=False)

    def forward(self, p: Pass) -> None:
        for place in self.output.own_places(p):
            value = self._source.values(p).load(place)
            self.output.values(p).store(place, self._gated(value, value))

    def backward(self, p: Pass) -> None:
        values, gradients = self.output.values(p), self.output.gradients(p)
        for place in self.output.own_places(p):
            gradients.store(place, self._gated(values.load(place), gradients.load(place)))

    def _gated(self, gate: Float, value: Float) -> Float:
        """Keeps NaN, as torch does."""
        zero = gate.filled(0)
        return (gate <= zero).choose(
            value * gate.filled(self._slope) if self._slope else zero, value
        )


class DropoutLayer(Layer):
    """A value's draw is a hash of its place and the pass's key, so both passes make the same."""

    def __init__(self, dropout: Dropout, memory: Memory, _: Shape, source: Maps) -> None:
        self._dropout, self._source = dropout, source
        self.output = source.successor(memory, in_place=True, is_disposable=True)
        memory.dropouts += 1
        self._salt = memory.dropouts

    def forward(self, p: Pass) -> None:
        self._scale(p, self.output.values(p), self._source.values(p))

    def backward(self, p: Pass) -> None:
        self._scale(p, self.output.gradients(p), self.output.gradients(p))

    def _scale(self, p: Pass, target: Pointer, source: Pointer) -> None:
        chance = p.mode_reaches(Mode.REHEARSE).choose(
            p.scalar(self._dropout.probability), p.scalar(0)
        )
        kept, chances = (p.scalar(1) / (p.scalar(1) - chance)).broadcast(), chance.broadcast()
        key = p.scratch.load_int(Control.KEY)
        with self.output.own_pixels(p) as pixel, self.output.own_part(p) as within:
            place = pixel * (p.count * self.output.stride) + within
            draws = _uniform(p, within if self._dropout.whole_channels else place, key, self._salt)
            factors = (chances > draws).choose(p.zeros(), kept)
            target.store(place, source.load(place) * factors)


def _uniform(p: Pass, first: Int, key: Int, salt: int) -> Float:
    """A vector of numbers in [0, 1), by two rounds of MurmurHash3's finaliser (Appleby)."""
    b = p.builder

    def everywhere(number: Int) -> ir.Value:
        one = b.insert_element(_WORDS(None), b.trunc(number.raw, INT32), INT32(0))
        return b.shuffle_vector(one, one, _WORDS(None))

    def mixed(words: ir.Value) -> ir.Value:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            words = b.mul(b.xor(words, b.lshr(words, _WORDS(shift))), _WORDS(factor))
        return b.xor(words, b.lshr(words, _WORDS(16)))

    words = mixed(b.add(everywhere(first + key), _WORDS(list(range(LANES)))))
    words = mixed(b.xor(words, everywhere(key // 2**32 + salt * 0x9E3779B1)))
    whole = Float(b, b.sitofp(b.lshr(words, _WORDS(8)), ir.VectorType(FLOAT, LANES)))
    return whole * whole.filled(2**-24)


class AddLayer(Layer):
    def __init__(self, _: Add, memory: Memory, shape: Shape, *sources: Maps) -> None:
        self._first, self._second = sorted(sources, key=lambda each: not each.needs_gradient)
        self.output = self._first.successor(memory, in_place=True, is_disposable=True)

    def forward(self, p: Pass) -> None:
        for place in self.output.own_places(p):
            total = self._first.values(p).load(place) + self._second.values(p).load(place)
            self.output.values(p).store(place, total)

    def backward(self, p: Pass) -> None:
        if self._second.needs_gradient:
            for place in self.output.own_places(p):
                self._second.gradients(p).store(place, self.output.gradients(p).load(place))


class BranchLayer(Layer):
    """The same values for a further reader, whose gradient joins the earlier readers'."""

    def __init__(self, memory: Memory, source: Maps) -> None:
        self._source = source
        gradients = memory.plane(source.shape) if source.needs_gradient else None
        self.output = replace(source, gradients_at=gradients)

    def forward(self, p: Pass) -> None:
        pass

    def backward(self, p: Pass) -> None:
        gradients = self._source.gradients(p)
        for place in self.output.own_places(p):
            gradients.store(place, gradients.load(place) + self.output.gradients(p).load(place))
