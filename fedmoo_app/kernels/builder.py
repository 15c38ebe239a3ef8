"""A small typed layer over llvmlite: Python runs once, and what it emits runs for every batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

# On every processor, so that all add in the same order. LLVM splits a vector where it must.
LANES = 16

FLOAT, INT32, INT64, POINTER = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.PointerType()


def whole_vectors(count: int) -> int:
    """Round a number of floats up to a multiple of the vector width."""
    return -(-count // LANES) * LANES


def half_vectors(count: int) -> int:
    """Round a number of floats up to a multiple of half the vector width."""
    return whole_vectors(2 * count) // 2


def vector_spans(count: int) -> list[tuple[int, int]]:
    """The start and width of each vector that covers `count` floats."""
    return [(start, min(LANES, count - start)) for start in range(0, count, LANES)]


@dataclass(frozen=True)
class Value:
    """The result of an emitted instruction."""

    builder: ir.IRBuilder
    raw: ir.Value


V = TypeVar("V", bound=Value)


class Condition(Value):
    """One truth value, or one for each lane."""

    def __or__(self, other: Condition) -> Condition:
        return Condition(self.builder, self.builder.or_(self.raw, other.raw))

    def __and__(self, other: Condition) -> Condition:
        return Condition(self.builder, self.builder.and_(self.raw, other.raw))

    def __invert__(self) -> Condition:
        return Condition(self.builder, self.builder.not_(self.raw))

    def choose(self, if_true: V, if_false: V) -> V:
        chosen = self.builder.select(self.raw, if_true.raw, if_false.raw)
        return type(if_true)(self.builder, chosen)

    def as_int(self) -> Int:
        return Int(self.builder, self.builder.zext(self.raw, INT64))


class Int(Value):
    """A signed 64-bit integer."""

    def __add__(self, other: Index) -> Int:
        return Int(self.builder, self.builder.add(self.raw, _raw_index(other)))

    def __sub__(self, other: Index) -> Int:
        return Int(self.builder, self.builder.sub(self.raw, _raw_index(other)))

    def __mul__(self, other: Index) -> Int:
        return Int(self.builder, self.builder.mul(self.raw, _raw_index(other)))

    def __floordiv__(self, other: Index) -> Int:
        """Of numbers that are not negative."""
        return Int(self.builder, self.builder.udiv(self.raw, _raw_index(other)))

    def __lt__(self, other: Index) -> Condition:
        return Condition(self.builder, self.builder.icmp_signed("<", self.raw, _raw_index(other)))

    def __ge__(self, other: Index) -> Condition:
        return Condition(self.builder, self.builder.icmp_signed(">=", self.raw, _raw_index(other)))

    def equals(self, other: Index) -> Condition:
        return Condition(self.builder, self.builder.icmp_signed("==", self.raw, _raw_index(other)))

    def at_least(self, other: Index) -> Int:
        return (self < other).choose(Int(self.builder, _raw_index(other)), self)

    def at_most(self, other: Index) -> Int:
        return (self < other).choose(self, Int(self.builder, _raw_index(other)))

    def as_float(self) -> Float:
        return Float(self.builder, self.builder.sitofp(self.raw, FLOAT))


Index = Int | int


def _raw_index(index: Index) -> ir.Value:
    return index.raw if isinstance(index, Int) else INT64(index)


class Float(Value):
    """A float32, unless it was widened, or a vector of them. Comparisons with NaN are false."""

    def __add__(self, other: Float) -> Float:
        return Float(self.builder, self.builder.fadd(self.raw, other.raw))

    def __sub__(self, other: Float) -> Float:
        return Float(self.builder, self.builder.fsub(self.raw, other.raw))

    def __mul__(self, other: Float) -> Float:
        return Float(self.builder, self.builder.fmul(self.raw, other.raw))

    def __truediv__(self, other: Float) -> Float:
        return Float(self.builder, self.builder.fdiv(self.raw, other.raw))

    def __gt__(self, other: Float) -> Condition:
        return Condition(self.builder, self.builder.fcmp_ordered(">", self.raw, other.raw))

    def __le__(self, other: Float) -> Condition:
        return Condition(self.builder, self.builder.fcmp_ordered("<=", self.raw, other.raw))

    def equals(self, other: Float) -> Condition:
        return Condition(self.builder, self.builder.fcmp_ordered("==", self.raw, other.raw))

    def either_is_nan(self, other: Float) -> Condition:
        return Condition(self.builder, self.builder.fcmp_unordered("uno", self.raw, other.raw))

    def filled(self, number: float) -> Float:
        """A constant of the same width."""
        return Float(self.builder, self.raw.type(float(number)))

    def relu(self) -> Float:
        """Keeps NaN, as torch does."""
        zero = self.filled(0)
        return (zero > self).choose(zero, self)

    def plus_product(self, left: Float, right: Float) -> Float:
        return self._intrinsic("fmuladd", left, right, self)

    def exp(self) -> Float:
        return self._intrinsic("exp", self)

    def sqrt(self) -> Float:
        return self._intrinsic("sqrt", self)

    def log(self) -> Float:
        return self._intrinsic("log", self)

    def as_int(self) -> Int:
        return Int(self.builder, self.builder.fptosi(self.raw, INT64))

    def widened(self) -> Float:
        """In float64."""
        return Float(self.builder, self.builder.fpext(self.raw, self._like(ir.DoubleType())))

    def rounded(self) -> Float:
        """Back in float32."""
        return Float(self.builder, self.builder.fptrunc(self.raw, self._like(FLOAT)))

    def as_int32(self) -> Float:
        """The bits of whole numbers, to be stored for `load_int32`."""
        whole = self.builder.fptosi(self.raw, self._like(INT32))
        return Float(self.builder, self.builder.bitcast(whole, self.raw.type))

    def broadcast(self, width: int = LANES) -> Float:
        vector = self.builder.insert_element(ir.VectorType(FLOAT, width)(None), self.raw, INT32(0))
        return Float(self.builder, vector).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: Float | None = None) -> Float:
        """Pick lanes of this vector followed by `other`, which defaults to zeros."""
        mask = ir.VectorType(INT32, len(lanes))(list(lanes))
        second = other or self.filled(0)
        return Float(self.builder, self.builder.shuffle_vector(self.raw, second.raw, mask))

    def lane(self, index: int) -> Float:
        return Float(self.builder, self.builder.extract_element(self.raw, INT32(index)))

    def _like(self, element: ir.Type) -> ir.Type:
        kind = self.raw.type
        return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element

    def _intrinsic(self, name: str, *operands: Float) -> Float:
        kind = self.raw.type
        is_vector = isinstance(kind, ir.VectorType)
        suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
        result = call_intrinsic(self.builder, f"{name}.{suffix}", kind, [o.raw for o in operands])
        return Float(self.builder, result)


def lane_sums(vectors: Sequence[Float]) -> Float:
    """A vector whose lane i is the sum of all lanes of `vectors[i]`, for up to eight of them."""

    def add_pairs(a: Float, b: Float, first: list[int], distance: int) -> Float:
        return a.shuffle(first, b) + a.shuffle([lane + distance for lane in first], b)

    level = [add_pairs(each, each, list(range(8)), 8) for each in vectors]
    level += [level[0].filled(0)] * (8 - len(level))
    # The next two rounds stay within 128-bit halves, where shuffles are cheap.
    for _ in range(2):
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [add_pairs(a, b, [0, 2, 8, 10, 4, 6, 12, 14], 1) for a, b in pairs]
    return add_pairs(level[0], level[1], [0, 1, 2, 3, 8, 9, 10, 11], 4).shuffle(range(LANES))


class Pointer(Value):
    """An address that moves in steps of one float32 and need not be aligned to a vector."""

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        moved = self.builder.gep(self.raw, [_raw_index(offset)], source_etype=FLOAT)
        return Pointer(self.builder, moved)

    def __getitem__(self, offset: Index) -> Float:
        return Float(self.builder, (self + offset)._read(FLOAT))

    def __setitem__(self, offset: Index, value: Float) -> None:
        self.builder.store(value.raw, (self + offset).raw, align=4)

    def load(self, offset: Index, width: int = LANES) -> Float:
        """Read exactly `width` floats into a vector whose other lanes are zero."""
        vector = self.load_narrow(offset, width)
        return vector if width == LANES else vector.shuffle([min(i, width) for i in range(LANES)])

    def load_narrow(self, offset: Index, width: int) -> Float:
        """Read a vector of only `width` lanes, which may take fewer registers."""
        return Float(self.builder, (self + offset)._read(ir.VectorType(FLOAT, width)))

    def load_pair(self, offset: Index) -> Float:
        """Two floats, repeated through a vector."""
        pair = Float(self.builder, (self + offset)._read(ir.VectorType(FLOAT, 2)))
        return pair.shuffle([0, 1] * (LANES // 2))

    def store(self, offset: Index, vector: Float, width: int = LANES) -> None:
        """Write only the first `width` lanes."""
        self[offset] = vector if width == LANES else vector.shuffle(range(width))

    def load_int(self, index: Index) -> Int:
        """Read an element of an int64 array."""
        return Int(self.builder, (self + index * 2)._read(INT64))

    def store_int(self, index: Index, value: Int) -> None:
        self.builder.store(value.raw, (self + index * 2).raw, align=4)

    def load_int32(self, offset: Index) -> Int:
        return Int(self.builder, self.builder.sext((self + offset)._read(INT32), INT64))

    def store_int32(self, offset: Index, value: Int) -> None:
        self.builder.store(self.builder.trunc(value.raw, INT32), (self + offset).raw, align=4)

    def load_double(self, index: Index) -> Float:
        """Read an element of a float64 array."""
        return Float(self.builder, (self + index * 2)._read(ir.DoubleType()))

    def load_pointer(self, index: Index) -> Pointer:
        """Read an address from an int64 array."""
        return Pointer(self.builder, (self + index * 2)._read(POINTER))

    def _read(self, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.raw, typ=kind, align=4)


class Variable(Generic[V]):
    """A value that changes from one loop iteration to the next; it ends up in a register."""

    def __init__(self, initial: V) -> None:
        self._initial = initial
        with initial.builder.goto_entry_block():
            self._slot = initial.builder.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> V:
        builder = self._initial.builder
        return type(self._initial)(builder, builder.load(self._slot))

    def set(self, value: V) -> None:
        value.builder.store(value.raw, self._slot)

    def add(self: Variable[Float], value: Float) -> None:
        self.set(self.get() + value)

    def add_product(self: Variable[Float], left: Float, right: Float) -> None:
        self.set(self.get().plus_product(left, right))


def call_intrinsic(
    builder: ir.IRBuilder, name: str, result: ir.Type, operands: Sequence[ir.Value]
) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    module, name = builder.module, f"llvm.{name}"
    return builder.call(module.globals.get(name) or ir.Function(module, signature, name), operands)


class Module:
    """`accumulators` is how many vectors the target's registers can hold beside the operands.

    It decides the size of tiles, and must never decide the order of a sum.
    """

    def __init__(self, triple: str, accumulators: int) -> None:
        self.raw, self.accumulators = ir.Module(), accumulators
        self.raw.triple = triple
        # Functions that several layers call.
        self.shared: dict[Hashable, Function] = {}


class Function:
    """Emits `float name(int64 count, pointers...)`."""

    def __init__(self, module: Module, name: str, pointers: int) -> None:
        self.module, signature = module, ir.FunctionType(FLOAT, [INT64, *[POINTER] * pointers])
        self._raw = ir.Function(module.raw, signature, module.raw.get_unique_name(name))
        self._raw.attributes.add("nounwind")
        entry, body = self._raw.append_basic_block(), self._raw.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.count = Int(self.builder, self._raw.args[0])
        self.pointers = [Pointer(self.builder, argument) for argument in self._raw.args[1:]]

    def integer(self, number: int) -> Int:
        return Int(self.builder, INT64(number))

    def scalar(self, number: float) -> Float:
        return Float(self.builder, FLOAT(float(number)))

    def zeros(self, width: int = LANES) -> Float:
        return Float(self.builder, ir.VectorType(FLOAT, width)(None))

    def call(self, callee: Function, count: Index, *pointers: Pointer) -> Float:
        arguments = [_raw_index(count), *(pointer.raw for pointer in pointers)]
        return Float(self.builder, self.builder.call(callee._raw, arguments))

    def finish(self, result: Float | None = None) -> None:
        self.builder.ret((result or self.scalar(0)).raw)

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def loop(self, stop: Index, step: Index = 1, start: Index = 0) -> Iterator[Int]:
        """Emit `for index in range(start, stop, step)`."""
        first = Int(self.builder, _raw_index(start))
        index = Variable(first)
        body, after = self._raw.append_basic_block(), self._raw.append_basic_block()
        self.builder.cbranch((first < stop).raw, body, after)
        self.builder.position_at_end(body)
        current = index.get()
        yield current
        following = current + step
        index.set(following)
        self.builder.cbranch((following < stop).raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def repeat(self, condition: Callable[[], Condition]) -> Iterator[None]:
        """Emit `while condition()`."""
        test, body, after = (self._raw.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def tiles(self, total: Index, size: int) -> Iterator[tuple[Int, int]]:
        """Yield (start, size) once inside a loop over the whole tiles, and then for the rest.

        Where the total is known only at run time, the rest goes in powers of two.
        """
        if isinstance(total, int):
            rest = total % size
            if total >= size:
                with self.loop(total - rest, size) as start:
                    yield start, size
            if rest:
                yield self.integer(total - rest), rest
            return
        done = total // size * size
        with self.loop(done, size) as start:
            yield start, size
        for power in reversed(range((size - 1).bit_length())):
            fits = total - done >= 2**power
            with self.when(fits):
                yield done, 2**power
            done += fits.as_int() * 2**power

    def copy(self, target: Pointer, source: Pointer, count: int) -> None:
        for start, width in self.tiles(count, LANES):
            target.store(start, source.load(start, width), width)

    def clear(self, target: Pointer, count: int) -> None:
        for start, size in self.tiles(count, 4 * LANES):
            for offset, width in vector_spans(size):
                (target + start).store(offset, self.zeros(), width)

    def clear_vectors(self, target: Pointer, count: Index) -> None:
        """`count` floats that make whole vectors."""
        with self.loop(count, LANES) as place:
            target.store(place, self.zeros())


def balanced(total: int, most: int) -> int:
    """The size of the fewest tiles of at most `most` that cover `total`, as equal as can be."""
    return -(-total // -(-total // max(1, most)))


def aligned_zeros(size: int) -> NDArray[np.float32]:
    """Zeros that begin at a cache line, which holds one vector."""
    array = np.zeros(size + LANES, np.float32)
    start = -array.ctypes.data // array.itemsize % LANES
    return array[start : start + size]


class ScratchLayout:
    """Hands out offsets into one float32 buffer, which starts as zeros."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int) -> int:
        """Leaves a spare vector after the region, so that reading a little past it is safe."""
        start = self.size
        self.size += whole_vectors(count) + LANES
        return start
