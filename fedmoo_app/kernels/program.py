"""Join the layers of an architecture into the native entry points.

All take `count, scratch, temporary, rows, weights, x` first, and then:

    logits          logits
    gradient        out, logit_gradient
    cross_entropy   out, labels; it returns the mean loss
    descend         out, labels, sizes, anchor, state, target; `count` is of batches, and it returns
                    the sum of their losses. `weights` stay, and `target` has their buffers already.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fedmoo_app.kernels import architecture as kinds
from fedmoo_app.kernels import descent, loss
from fedmoo_app.kernels.architecture import Architecture
from fedmoo_app.kernels.batch_norm import BatchNormLayer
from fedmoo_app.kernels.builder import Condition, Float, Function, Int, Module, Pointer, Variable
from fedmoo_app.kernels.conv import ConvLayer, FirstConvLayer
from fedmoo_app.kernels.dense import DenseLayer, FlattenLayer, LogSoftmaxLayer
from fedmoo_app.kernels.jit import denormals_flushed
from fedmoo_app.kernels.layer import Control, Layer, Maps, Memory, Pass
from fedmoo_app.kernels.pointwise import AddLayer, BranchLayer, DropoutLayer, ReluLayer
from fedmoo_app.kernels.pooled_conv import PooledConvLayer
from fedmoo_app.kernels.pooling import AveragePoolLayer, MaxPoolLayer

# The pointers that each takes.
ENTRY_POINTS = {"logits": 6, "gradient": 7, "cross_entropy": 7, "descend": 11}

_LAYERS: dict[type, Callable[..., Layer]] = {
    kinds.Conv: ConvLayer,
    kinds.PooledConv: PooledConvLayer,
    kinds.Dense: DenseLayer,
    kinds.BatchNorm: BatchNormLayer,
    kinds.Relu: ReluLayer,
    kinds.Dropout: DropoutLayer,
    kinds.MaxPool: MaxPoolLayer,
    kinds.AveragePool: AveragePoolLayer,
    kinds.Flatten: FlattenLayer,
    kinds.LogSoftmax: LogSoftmaxLayer,
    kinds.Add: AddLayer,
}
_FIRST_LAYERS: dict[type, Callable[..., Layer]] = _LAYERS | {kinds.Conv: FirstConvLayer}
# 2^64 over the golden ratio, as a signed number: its multiples differ in both halves.
_KEY_STEP = 0x9E3779B97F4A7C15 - 2**64


class _Stepping(NamedTuple):
    """`by_layer`: each layer takes its step right after its backward pass."""

    by_layer: Condition
    anchor: Pointer
    state: Pointer
    target: Pointer


class Program:
    """An architecture's layers, and the memory that they need."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self.memory = architecture, Memory()
        self._sample_size = math.prod(architecture.sample_shape)
        self._layers: list[Layer] = []
        readers = Counter(source for node in architecture.nodes for source in node.sources)
        # By source: its maps, once for each reader.
        unread = [[Maps(architecture.shapes[0], None, None)] * readers[0]]
        for number, (operation, sources, shape) in enumerate(architecture.nodes, start=1):
            kind = (_FIRST_LAYERS if sources == (0,) else _LAYERS)[type(operation)]
            layer = kind(operation, self.memory, shape, *(unread[each].pop() for each in sources))
            output = layer.output
            if readers[number] > 1:
                output = replace(output, is_disposable=False)
            branches = [BranchLayer(self.memory, output) for _ in range(readers[number] - 1)]
            self._layers += [layer, *branches]
            unread.append([output, *(branch.output for branch in branches)])
        self._logits = self._layers[-1].output

    def emit(self, module: Module) -> None:
        self._module = module
        self._forward = [self._emit_pass(layer.forward) for layer in self._layers]
        self._backward = [
            (layer, self._emit_pass(layer.backward))
            for layer in reversed(self._layers)
            if layer.output.needs_gradient
        ]
        self._step = descent.emit_step(module, self._architecture.parameters)
        self._emit_logits()
        self._emit_gradient()
        self._emit_cross_entropy()
        self._emit_descend()

    def _emit_pass(self, emit: Callable[[Pass], None]) -> Function:
        p = Pass(self._module, "pass")
        emit(p)
        p.finish()
        return p

    def _entry(self, name: str) -> Function:
        return Function(self._module, name, ENTRY_POINTS[name])

    def _each_sample(
        self, f: Function, has_backward: bool, stepping: _Stepping | None = None
    ) -> Iterator[tuple[Int, Pointer, Pointer]]:
        """Yield each sample's number, its logits, and where their gradient is to be written."""
        scratch, temporary, rows, weights, x, out = f.pointers[:6]
        chunk, logits = scratch.load_int(Control.CHUNK), self._logits
        assert logits.values_at is not None and logits.gradients_at is not None
        tracked = stepping.target if stepping else weights
        with f.loop(f.count, chunk) as first:
            count = (f.count - first).at_most(chunk)
            given = scratch, temporary, rows, weights, x + first * self._sample_size
            scratch.store_int(Control.KEY, scratch.load_int(Control.KEY) + _KEY_STEP)
            for function in self._forward:
                f.call(function, count, *given, out, tracked)
            with f.loop(count) as row:
                own = rows + row * logits.stride
                yield first + row, own + count * logits.values_at, own + count * logits.gradients_at
            for layer, function in self._backward if has_backward else ():
                own_out = out
                if stepping and layer.parameters:
                    # All layers then use the start of `out`, which so stays in the cache.
                    own_out = stepping.by_layer.choose(out + -min(layer.parameters)[0], out)
                for start, size in layer.parameters:
                    with f.when(first < 1):
                        f.clear(own_out + start, size)
                f.call(function, count, *given, own_out, tracked)
                for start, size in layer.parameters if stepping else ():
                    assert stepping
                    with f.when(stepping.by_layer):
                        self._take_step(f, stepping, own_out, start, size)

    def _take_step(
        self, f: Function, stepping: _Stepping, out: Pointer, start: int, size: int
    ) -> None:
        _, anchor, state, target = stepping
        arrays = f.pointers[3], target, anchor, out, descent.moments(state)
        f.call(self._step, size, state, *(each + start for each in arrays))

    def _flag_broken_weights(self, f: Function) -> Float:
        """A ReLU can hide an infinite weight, so look for one and put a NaN in the gradient."""
        weights, _, out = f.pointers[3:6]
        flag = loss.nan_unless_finite(f, weights, self._architecture.parameters)
        out[0] += flag
        return flag

    def _emit_logits(self) -> None:
        f, classes = self._entry("logits"), self._architecture.classes
        with denormals_flushed(f):
            for sample, logits, _ in self._each_sample(f, has_backward=False):
                f.copy(f.pointers[5] + sample * classes, logits, classes)
        f.finish()

    def _emit_gradient(self) -> None:
        f, classes = self._entry("gradient"), self._architecture.classes
        with denormals_flushed(f):
            for sample, _, gradient in self._each_sample(f, has_backward=True):
                f.copy(gradient, f.pointers[6] + sample * classes, classes)
        self._flag_broken_weights(f)
        f.finish()

    def _mean_loss(self, f: Function, stepping: _Stepping | None = None) -> Float:
        classes, labels = self._architecture.classes, f.pointers[6]
        scale = f.scalar(1) / f.count.as_float()
        total, lost = Variable(f.scalar(0)), Variable(f.scalar(0))
        for sample, logits, gradient in self._each_sample(f, True, stepping):
            # Kahan summation keeps the mean of a large batch accurate in float32.
            term = loss.cross_entropy(f, logits, labels.load_int(sample), classes, gradient, scale)
            term, before = term + lost.get(), total.get()
            total.set(before + term)
            lost.set(term - (total.get() - before))
        return total.get() * scale

    def _emit_cross_entropy(self) -> None:
        f = self._entry("cross_entropy")
        loss.return_on_bad_label(f, f.pointers[6], self._architecture.classes)
        with denormals_flushed(f):
            value = self._mean_loss(f)
        f.finish(value + self._flag_broken_weights(f))

    def _emit_batch(self) -> Function:
        """As `descend`, for one batch of `count` samples, and so without `sizes`."""
        f = Function(self._module, "batch", ENTRY_POINTS["descend"] - 1)
        scratch, (out, labels, anchor, state, target) = f.pointers[0], f.pointers[5:]
        loss.return_on_bad_label(f, labels, self._architecture.classes)
        at_once = descent.shortens(f, state) | (scratch.load_int(Control.CHUNK) < f.count)
        stepping = _Stepping(at_once.as_int() < 1, anchor, state, target)
        value = self._mean_loss(f, stepping)
        with f.when(at_once):
            self._take_step(f, stepping, out, 0, self._architecture.parameters)
        f.finish(value)
        return f

    def _emit_descend(self) -> None:
        one_batch, f = self._emit_batch(), self._entry("descend")
        *memory, weights, x, out, labels, sizes, anchor, state, target = f.pointers
        first, total = Variable(f.integer(0)), Variable(f.scalar(0))
        with denormals_flushed(f), f.loop(f.count) as batch:
            descent.begin_step(f, state, batch + 1 >= f.count)
            current, samples = (batch < 1).choose(weights, target), first.get() * self._sample_size
            given = current, x + samples, out, labels + first.get() * 2, anchor, state, target
            value = f.call(one_batch, sizes.load_int(batch), *memory, *given)
            is_refused = value.equals(f.scalar(loss.LABEL_OUT_OF_RANGE))
            total.set(is_refused.choose(f.scalar(-math.inf), total.get() + value))
            first.set(first.get() + sizes.load_int(batch))
        f.finish(total.get())
