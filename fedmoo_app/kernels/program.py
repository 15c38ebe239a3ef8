"""Join the layers of an architecture into the native entry points.

    run(count, board)     does what `Control` asks on `count` batches, and returns the sum of their
                          mean cross-entropies
    assist(rank, board)   takes parts of that work on another thread
    take_step(count, state, weights, anchor, gradient)
                          takes one step of a descent in place, with a gradient made elsewhere

A batch goes through the layers in one or more passes, and a pass is a series of phases. Only the
division of a phase's items depends on the threads, and never the order of a sum.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from fedmoo_app.kernels import architecture as kinds
from fedmoo_app.kernels import clipping, descent, loss
from fedmoo_app.kernels.architecture import Architecture
from fedmoo_app.kernels.batch_norm import BatchNormLayer
from fedmoo_app.kernels.builder import Condition, Float, Function, Int, Module, Pointer, Variable
from fedmoo_app.kernels.conv import ConvLayer, FirstConvLayer
from fedmoo_app.kernels.dense import DenseLayer, FlattenLayer, LogSoftmaxLayer
from fedmoo_app.kernels.jit import denormals_flushed
from fedmoo_app.kernels.layer import Control, Goal, Job, Layer, Maps, Memory, Pass, Span
from fedmoo_app.kernels.pointwise import AddLayer, BranchLayer, DropoutLayer, ReluLayer
from fedmoo_app.kernels.pooled_conv import PooledConvLayer
from fedmoo_app.kernels.pooling import AveragePoolLayer, MaxPoolLayer
from fedmoo_app.kernels.team import Board

# The pointers that each takes.
ENTRY_POINTS = {"run": 1, "assist": 1, "take_step": 4}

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
# 2^64 over the golden ratio, as a signed number: its multiples differ in both halves.
_KEY_STEP = 0x9E3779B97F4A7C15 - 2**64


@dataclass
class _Phase:
    """Jobs that need no thread to wait for another. Without `items`, they go by samples."""

    items: int | None
    # Each with whether it belongs to the backward pass.
    functions: list[tuple[Function, bool]] = field(default_factory=list)


class Program:
    """An architecture's layers, and the memory that they need."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture, nodes = architecture, architecture.nodes
        self.memory = Memory(math.prod(architecture.sample_shape), architecture.parameters)
        self._layers: list[Layer] = []
        readers = Counter(source for node in nodes for source in node.sources)
        by_image = kinds.PooledConv | kinds.Flatten
        read_by_image = {node.sources[0] for node in nodes if isinstance(node.operation, by_image)}
        # By source: its maps, once for each reader.
        unread = [[Maps(architecture.shapes[0], None, None)] * readers[0]]
        for number, (operation, sources, shape) in enumerate(nodes, start=1):
            kind = _LAYERS[type(operation)]
            if kind is ConvLayer and sources == (0,):
                kind = FirstConvLayer
            elif kind is PooledConvLayer and readers[number] == 1 and number in read_by_image:
                kind = partial(PooledConvLayer, by_image=True)
            layer = kind(operation, self.memory, shape, *(unread[each].pop() for each in sources))
            output = layer.output
            if readers[number] > 1:
                output = replace(output, is_disposable=False)
            branches = [BranchLayer(self.memory, output) for _ in range(readers[number] - 1)]
            self._layers += [layer, *branches]
            unread.append([output, *(branch.output for branch in branches)])
        self._logits = self._layers[-1].output
        self._losses, self._loss_scale = self.memory.rows.reserve(1), self.memory.scratch.reserve(1)
        self.memory.keeps_apart = all(layer.keeps_apart for layer in self._layers)

    def emit(self, module: Module) -> None:
        self._module, self._phases = module, list[_Phase]()
        trained = [layer for layer in reversed(self._layers) if layer.output.needs_gradient]
        for job in (*(j for layer in self._layers for j in layer.forward_jobs()), Job(self._loss)):
            self._add(job, is_backward=False)
        backward = [job for layer in trained for job in layer.backward_jobs()]
        if self.memory.keeps_apart:
            backward.append(Job(partial(clipping.clip_in_place, layers=trained)))
        closing = [job for layer in trained for job in layer.closing_jobs()]
        for job in (*backward, *(j._replace(independent=n > 0) for n, j in enumerate(closing))):
            self._add(job, is_backward=True)
        self._work = self._emit_work()
        self._emit_run()
        self._emit_take_step()
        f = Function(module, "assist", ENTRY_POINTS["assist"])
        Board(f).assist(self._work, f.count)
        f.finish()

    def _add(self, job: Job, is_backward: bool) -> None:
        phases, items = self._phases, None
        by_samples = job.items is None
        if not (phases and (phases[-1].items is None if by_samples else job.independent)):
            phases.append(_Phase(None if by_samples else 0))
        if job.items is not None:
            first = phases[-1].items or 0
            items = range(first, first + job.items)
            phases[-1].items = items.stop
        phases[-1].functions.append((self._emitted(job.emit, items), is_backward))

    def _emitted(self, emit: Callable[[Pass], None], items: range | None = None) -> Function:
        p = Pass(self._module, getattr(emit, "__qualname__", "job"), self.memory, items)
        emit(p)
        p.finish()
        return p

    def _emit_work(self) -> Function:
        """work(phase, scratch, own)"""
        f = Function(self._module, "work", pointers=2)
        count, has_backward = f.pointers[0].load_int(Control.COUNT), _has_backward(f.pointers[0])
        for number, phase in enumerate(self._phases):
            with f.when(f.count.equals(number)):
                for function, is_backward in phase.functions:
                    if is_backward:
                        with f.when(has_backward):
                            f.call(function, count, *f.pointers)
                    else:
                        f.call(function, count, *f.pointers)
        f.finish()
        return f

    def _loss(self, p: Pass) -> None:
        """Hand out the logits, or write their gradient."""
        classes, stride = self._architecture.classes, self._logits.stride
        goal, given = p.scratch.load_int(Control.GOAL), p.scratch.load_pointer(Control.GIVEN)
        with p.items() as sample:
            number, logits = p.earlier + sample, self._logits.values(p) + sample * stride
            gradient = self._logits.gradients(p) + sample * stride
            with p.when(goal.equals(Goal.LOGITS)):
                p.copy(given + number * classes, logits, classes)
            with p.when(goal.equals(Goal.GRADIENT)):
                p.copy(gradient, given + number * classes, classes)
            with p.when(goal.equals(Goal.CROSS_ENTROPY)):
                label, scale = given.load_int(number), p.scratch[self._loss_scale]
                value = loss.cross_entropy(p, logits, label, classes, gradient, scale)
                p.rows[p.count * self._losses + sample] = value

    def _alone(self, f: Function, emit: Callable[[Pass], None]) -> None:
        board = Board(f)
        own, count = board.own(0, f.integer(0), f.integer(0)), board.scratch.load_int(Control.COUNT)
        f.call(self._emitted(emit), count, board.scratch, own)

    def _prepare(self, p: Pass) -> None:
        for layer in self._layers:
            layer.prepare(p)

    def _whole_step(self, p: Pass) -> None:
        p.step(0, self._architecture.parameters, p.scratch.load_pointer(Control.OUT))

    def _add_clipped(self, p: Pass) -> None:
        gradient, sums = map(p.scratch.load_pointer, (Control.OUT, Control.CLIPPED_SUM))
        clipping.add_clipped(p, Span(gradient, self._architecture.parameters), sums)

    def _pass(self, f: Function, count: Int) -> None:
        board = Board(f)
        scratch = board.scratch
        scratch.store_int(Control.COUNT, count)
        scratch.store_int(Control.KEY, scratch.load_int(Control.KEY) + _KEY_STEP)
        for number, phase in enumerate(self._phases):
            is_forward = f.integer(int(phase.functions[0][1])) < 1
            with f.when(is_forward | _has_backward(scratch)):
                if phase.items is None:
                    board.share(self._work, number, count, parts_each=2)
                else:
                    # These differ in size, so smaller parts keep the threads more even.
                    board.share(self._work, number, f.integer(phase.items), parts_each=4)

    def _batch(self, f: Function, earlier: Int, size: Int) -> Float:
        """Return the mean loss."""
        scratch = Board(f).scratch
        chunk, clips = scratch.load_int(Control.CHUNK), _has(scratch, Control.NORMS)
        one_by_one, descends = _has(scratch, Control.CLIPPED_SUM), _has(scratch, Control.STATE)
        scale = f.scalar(1) / size.as_float()
        scratch[self._loss_scale] = clips.choose(f.scalar(1), scale)
        steps_in_pieces = Variable(descends)
        with f.when(descends):
            steps_in_pieces.set(~descent.shortens(f, scratch.load_pointer(Control.STATE)))
        self._alone(f, self._prepare)
        total, lost = Variable(f.scalar(0)), Variable(f.scalar(0))
        with f.loop(size, chunk) as first:
            count, is_last = (size - first).at_most(chunk), first + chunk >= size
            scratch.store_int(Control.FIRST, earlier + first)
            scratch.store_int(Control.BEGINS, ((first < 1) | one_by_one).as_int())
            scratch.store_int(Control.STEPS, (is_last & steps_in_pieces.get()).as_int())
            self._pass(f, count)
            if not self.memory.keeps_apart:
                with f.when(one_by_one):
                    self._alone(f, self._add_clipped)
            losses = scratch.load_pointer(Control.ROWS) + count * self._losses
            with f.when(_has_labels(scratch)), f.loop(count) as sample:
                # Kahan summation keeps the mean of a large batch accurate in float32.
                term, before = losses[sample] + lost.get(), total.get()
                total.set(before + term)
                lost.set(term - (total.get() - before))
        with f.when(descends & ~steps_in_pieces.get()):
            self._alone(f, self._whole_step)
        return total.get() * scale

    def _emit_take_step(self) -> None:
        f = Function(self._module, "take_step", ENTRY_POINTS["take_step"])
        state, weights, anchor, gradient = f.pointers
        step = descent.step(self._module, self.memory.parameters)
        with denormals_flushed(f):
            descent.begin_step(f, state, is_last=f.integer(0) >= 1)
            f.call(step, f.count, state, weights, weights, anchor, gradient, descent.moments(state))
        f.finish()

    def _emit_run(self) -> None:
        f = Function(self._module, "run", ENTRY_POINTS["run"])
        board, (classes, parameters) = (
            Board(f),
            (self._architecture.classes, self.memory.parameters),
        )
        scratch = board.scratch
        sizes, state = map(scratch.load_pointer, (Control.SIZES, Control.STATE))
        descends, clips = _has(scratch, Control.STATE), _has(scratch, Control.NORMS)
        first, total, flag = Variable(f.integer(0)), Variable(f.scalar(0)), Variable(f.scalar(0))
        with f.when(_has_labels(scratch)), f.loop(f.count) as batch:
            labels = scratch.load_pointer(Control.GIVEN) + first.get() * 2
            loss.return_on_bad_label(f, sizes.load_int(batch), labels, classes)
            first.set(first.get() + sizes.load_int(batch))
        # A ReLU can hide an infinite weight, so look for one and put a NaN in the gradient.
        is_checked = _has_backward(scratch) & ~descends
        with f.when(is_checked):
            flag.set(loss.nan_unless_finite(f, scratch.load_pointer(Control.WEIGHTS), parameters))
        with f.when(clips):
            scratch.load_pointer(Control.NORMS)[2 * clipping.WEIGHTS_FLAG] = flag.get().widened()
        scratch.store_int(Control.KEEPS_APART, (clips | board.has_helpers).as_int())
        first.set(f.integer(0))
        with board.opened(), f.loop(f.count) as batch:
            with f.when(descends):
                descent.begin_step(f, state, batch + 1 >= f.count)
            total.add(self._batch(f, first.get(), sizes.load_int(batch)))
            first.set(first.get() + sizes.load_int(batch))
            scratch.store_int(Control.WEIGHTS, scratch.load_int(Control.TARGET))
        with f.when(is_checked & ~clips):
            scratch.load_pointer(Control.OUT)[0] += flag.get()
        f.finish(total.get() + flag.get())


def _has(scratch: Pointer, control: Control) -> Condition:
    return ~scratch.load_int(control).equals(0)


def _has_backward(scratch: Pointer) -> Condition:
    return scratch.load_int(Control.GOAL) >= Goal.GRADIENT


def _has_labels(scratch: Pointer) -> Condition:
    return scratch.load_int(Control.GOAL).equals(Goal.CROSS_ENTROPY)
