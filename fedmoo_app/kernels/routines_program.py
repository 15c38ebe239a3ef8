"""The code behind `routines.py`. Each function mirrors a NumPy one, and gives the same bits.

`write_chunk` follows `codecs/entropy.py` symbol by symbol. It lists the symbols as intervals, which
`_range_coder` then codes as `constriction` does: with a state of 64 bits, and words of 32.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from fedmoo_app.codecs import entropy
from fedmoo_app.codecs.entropy import BLOCK_BYTES, CHUNK, CLASSES, EMPTY, FULL
from fedmoo_app.kernels.builder import (
    FLOAT,
    INT32,
    INT64,
    LANES,
    POINTER,
    Condition,
    Function,
    Index,
    Int,
    Module,
    Pointer,
    Variable,
    call_intrinsic,
)
from fedmoo_app.kernels.routines import PRECISION, TABLES, WORKSPACE, Coder, Regions

_BYTE, _INT16, _DOUBLE = ir.IntType(8), ir.IntType(16), ir.DoubleType()
_BLOCK_BITS = 8 * BLOCK_BYTES
# NumPy's pairwise sum takes at most so many values at a time, in so many lanes.
_LEAF, _LEAF_LANES = 128, 8


def emit(module: Module) -> None:
    _emit_standardise(module, "standardise_uint8", _BYTE)
    _emit_standardise(module, "standardise_float32", FLOAT)
    _emit_measure(module)
    _emit_round_chunk(module, _emit_write_chunk(module))


class _Array:
    """Single integers are read as unsigned ones, and vectors as they are."""

    def __init__(self, pointer: Pointer, kind: ir.Type, start: Index = 0) -> None:
        self._emit, self._kind, self._base = pointer.builder, kind, pointer.raw
        self._base = self.at(start).raw

    def at(self, index: Index) -> Pointer:
        raw = index.raw if isinstance(index, Int) else INT64(index)
        return Pointer(self._emit, self._emit.gep(self._base, [raw], source_etype=self._kind))

    def __getitem__(self, index: Index) -> Int:
        value = self._emit.load(self.at(index).raw, typ=self._kind, align=1)
        return Int(self._emit, self._emit.zext(value, INT64))

    def __setitem__(self, index: Index, value: Index) -> None:
        raw = value.raw if isinstance(value, Int) else INT64(value)
        self.store(index, self._emit.trunc(raw, self._kind))

    def load(self, index: Index, lanes: int) -> ir.Value:
        return self._emit.load(self.at(index).raw, typ=ir.VectorType(self._kind, lanes), align=1)

    def store(self, index: Index, value: ir.Value) -> None:
        self._emit.store(value, self.at(index).raw, align=1)


def _op(name: str, left: Int, right: Index) -> Int:
    raw = right.raw if isinstance(right, Int) else INT64(right)
    return Int(left.builder, getattr(left.builder, name)(left.raw, raw))


def _is_below(left: Int, right: Index) -> Condition:
    """Without a sign."""
    raw = right.raw if isinstance(right, Int) else INT64(right)
    return Condition(left.builder, left.builder.icmp_unsigned("<", left.raw, raw))


def _ones(word: Int) -> Int:
    return Int(word.builder, word.builder.ctpop(word.raw))


def _bit_length(number: Int) -> Int:
    zeros = number.builder.ctlz(number.raw, ir.IntType(1)(0))
    return Int(number.builder, number.builder.sub(INT64(64), zeros))


def _spread(f: Function, value: ir.Value, lanes: int) -> ir.Value:
    vector = f.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
    return f.builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lanes)(None))


def _vectors(f: Function, count: Int, lanes: int = LANES) -> Iterator[tuple[Int, int]]:
    """Yields (start, lanes) within a loop over the whole vectors, and then over the rest."""
    whole = count // lanes * lanes
    with f.loop(whole, lanes) as start:
        yield start, lanes
    with f.loop(count - whole) as place:
        yield whole + place, 1


def _emit_standardise(module: Module, name: str, kind: ir.Type) -> None:
    """`shape` has a sample's width and the number of samples. Return 1 if a row is beyond them."""
    f = Function(module, name, 6)
    kinds = kind, INT64, FLOAT, FLOAT, INT64, FLOAT
    samples, shape, mean, std, rows, out = map(_Array, f.pointers, kinds)
    emit, width = f.builder, shape[0]
    with f.loop(f.count) as number:
        row, following = rows[number], rows[(number + 1).at_most(f.count - 1)] * width
        with f.when((row < 0) | (row >= shape[1])):
            f.finish(f.scalar(1))
        for start, lanes in _vectors(f, width):
            ahead = [samples.at(following + start).raw, INT32(0), INT32(3), INT32(1)]
            call_intrinsic(emit, "prefetch.p0", ir.VoidType(), ahead)
            values = samples.load(row * width + start, lanes)
            if kind is not FLOAT:
                values = emit.uitofp(values, ir.VectorType(FLOAT, lanes))
            values = emit.fdiv(emit.fsub(values, mean.load(start, lanes)), std.load(start, lanes))
            out.store(number * width + start, values)
    f.finish()


def _emit_measure(module: Module) -> None:
    """Return the greatest magnitude, or NaN, and add the chunks' sums of squares to a float64."""
    squares = _sum_of_squares(module)
    f = Function(module, "measure", 2)
    values, sums, emit = _Array(f.pointers[0], INT32), _Array(f.pointers[1], _DOUBLE), f.builder
    with f.loop(f.count, CHUNK) as first:
        before = sums.load(0, 1)
        f.call(squares, (f.count - first).at_most(CHUNK), values.at(first), sums.at(0))
        sums.store(0, emit.fadd(before, sums.load(0, 1)))
    # Without their signs, floats are ordered as their bits are, and NaN is the greatest.
    whole = ir.VectorType(INT32, LANES)
    largest = Variable(Int(emit, whole(None)))
    for start, lanes in _vectors(f, f.count):
        bits = values.load(start, lanes)
        if lanes == 1:
            bits = emit.shuffle_vector(bits, bits, whole(None))
        pair = [largest.get().raw, emit.and_(bits, whole(2**31 - 1))]
        largest.set(Int(emit, call_intrinsic(emit, f"umax.v{LANES}i32", whole, pair)))
    bits = call_intrinsic(emit, f"vector.reduce.umax.v{LANES}i32", INT32, [largest.get().raw])
    emit.ret(emit.bitcast(bits, FLOAT))


def _sum_of_squares(module: Module) -> Function:
    """In float64, in the order of NumPy's pairwise sum."""
    f = Function(module, "sum_of_squares", 2)
    values, out, emit = _Array(f.pointers[0], FLOAT), _Array(f.pointers[1], _DOUBLE), f.builder

    def squares(start: Int, lanes: int) -> ir.Value:
        wide = emit.fpext(values.load(start, lanes), ir.VectorType(_DOUBLE, lanes))
        return emit.fmul(wide, wide)

    with f.when(f.count >= _LEAF + 1):
        half = f.count // (2 * _LEAF_LANES) * _LEAF_LANES
        f.call(f, half, values.at(0), out.at(0))
        first = out.load(0, 1)
        f.call(f, f.count - half, values.at(half), out.at(0))
        out.store(0, emit.fadd(first, out.load(0, 1)))
        f.finish()
    sums: Variable[Any] = Variable(Int(emit, ir.VectorType(_DOUBLE, _LEAF_LANES)(None)))
    whole = f.count // _LEAF_LANES * _LEAF_LANES
    with f.loop(whole, _LEAF_LANES) as start:
        sums.set(Int(emit, emit.fadd(sums.get().raw, squares(start, _LEAF_LANES))))
    level = sums.get().raw
    while (lanes := level.type.count // 2) > 0:
        halves = (ir.VectorType(INT32, lanes)([*range(odd, 2 * lanes, 2)]) for odd in (0, 1))
        level = emit.fadd(*(emit.shuffle_vector(level, level, each) for each in halves))
    out.store(0, level)
    with f.loop(f.count - whole) as place:
        out.store(0, emit.fadd(out.load(0, 1), squares(whole + place, 1)))
    f.finish()
    return f


def _emit_round_chunk(module: Module, write_chunk: Function) -> None:
    """Round values with this noise, and write them. `out`, unless it is null, gets the result."""
    f = Function(module, "round_chunk", 6)
    own, emit = _Writer(f), f.builder
    values, noise, out = map(_Array, f.pointers[3:], (FLOAT, _INT16, FLOAT))
    step = own.coder.at(Coder.STEP)[0].raw
    has_out = Condition(emit, emit.icmp_unsigned("!=", out.at(0).raw, POINTER(None)))
    for start, lanes in _vectors(f, f.count):
        floats, integers = ir.VectorType(FLOAT, lanes), ir.VectorType(INT32, lanes)
        levels = emit.fdiv(values.load(start, lanes), steps := _spread(f, step, lanes))
        floors = call_intrinsic(emit, f"floor.v{lanes}f32", floats, [levels])
        chances = emit.fsub(emit.fmul(emit.fsub(levels, floors), floats(2.0**16)), floats(0.5))
        is_up = emit.fcmp_ordered(">", chances, emit.uitofp(noise.load(start, lanes), floats))
        numbers = emit.add(emit.fptosi(floors, integers), emit.zext(is_up, integers))
        own.values.store(start, numbers)
        with f.when(has_out):
            out.store(start, emit.fmul(emit.sitofp(numbers, floats), steps))
    f.finish(f.call(write_chunk, f.count, *own.pointers, own.values.at(0)))


class _Writer:
    """The memory of a function that takes the workspace, the tables and the words, in that order.

    A mask has its first bit lowest, unlike NumPy's. The tables of bytes make up for that.
    """

    def __init__(self, f: Function) -> None:
        def region(pointer: Pointer, regions: Regions, name: str, kind: ir.Type) -> _Array:
            return _Array(_Array(pointer, _BYTE).at(regions[name].start), kind)

        own, tables, words = self.pointers = f.pointers[:3]
        self.f, self.words = f, _Array(words, INT32)
        self.coder = region(own, WORKSPACE, "coder", INT64)
        self.counts = region(own, WORKSPACE, "counts", INT64)
        self.places = region(own, WORKSPACE, "places", INT64)
        self.class_model = region(own, WORKSPACE, "class_model", INT64)
        self.classes = region(own, WORKSPACE, "classes", _BYTE)
        self.mask = region(own, WORKSPACE, "mask", _BYTE)
        self.mask_words = region(own, WORKSPACE, "mask", INT64)
        self.values = region(own, WORKSPACE, "values", INT32)
        self.symbols = region(own, WORKSPACE, "symbols", INT64)
        self.byte_models = region(tables, TABLES, "byte_models", INT64)
        self.class_of = region(tables, TABLES, "class_of", INT64)
        self.thresholds = region(tables, TABLES, "thresholds", INT64)
        self.listed = Variable(self.coder[Coder.LISTED])

    def call(self, callee: Function, count: Index = 0) -> None:
        self.coder[Coder.LISTED] = self.listed.get()
        self.f.call(callee, count, *self.pointers)
        self.listed.set(self.coder[Coder.LISTED])

    def finish(self) -> None:
        self.coder[Coder.LISTED] = self.listed.get()
        self.f.finish()

    def put(self, interval: Int) -> None:
        self.symbols[self.listed.get()] = interval
        self.listed.set(self.listed.get() + 1)

    def uniform(self, symbol: Int, size: Int) -> Int:
        """The last symbol takes what the division leaves over."""
        whole = self.f.integer(1 << PRECISION)
        width = whole // size
        return _interval(symbol * width, (symbol + 1 < size).choose(width, whole - symbol * width))

    def put_bytes(self, model: Index, first: Index, count: Index) -> None:
        with self.f.loop(count) as place:
            self.put(self.byte_models[self.mask[place + first] + model * 256])

    def find(self, values: _Array, count: Int, least: Index | None) -> None:
        """Mask the magnitudes of at least `least`, or the negative values. Zeros follow them."""
        f, emit = self.f, self.f.builder
        bound = None if least is None else emit.trunc((f.integer(0) + least).raw, INT32)

        def bits_of(vector: ir.Value) -> ir.Value:
            lanes = vector.type.count
            if bound is None:
                found = emit.icmp_signed("<", vector, vector.type(None))
            else:
                operands = [vector, ir.IntType(1)(0)]
                sizes = call_intrinsic(emit, f"abs.v{lanes}i32", vector.type, operands)
                found = emit.icmp_unsigned(">=", sizes, _spread(f, bound, lanes))
            return emit.bitcast(found, ir.IntType(lanes))

        self.mask_words[count // 64] = self.mask_words[count // 64 + 1] = 0
        for start, lanes in _vectors(f, count, 32):
            bits = bits_of(values.load(start, lanes))
            if lanes > 1:
                self.mask.store(start // 8, bits)
            else:
                bit = _op("shl", Int(emit, emit.zext(bits, INT64)), _op("and_", start, 7))
                self.mask[start // 8] = self.mask[start // 8] + bit

    def masked(self, count: Int, is_inverted: bool = False) -> Iterator[Int]:
        """Yields the place of a one, within the loops over the mask."""
        f, emit = self.f, self.f.builder
        with f.loop(count, 64) as first:
            word = self.mask_words[first // 64]
            if is_inverted:
                beyond = (first + 64 - count).at_least(0)
                word = _op("xor", word, _op("lshr", f.integer(-1), beyond))
            left = Variable(word)
            with f.loop(_ones(word)):
                yield first + Int(emit, emit.cttz(left.get().raw, ir.IntType(1)(1)))
                left.set(_op("and_", left.get(), left.get() - 1))

    def keep_masked(self, values: _Array, count: Int) -> Int:
        """Move them to the front of `self.values`, and return their number."""
        kept = Variable(self.f.integer(0))
        for place in self.masked(count):
            self.values[kept.get()] = values[place]
            kept.set(kept.get() + 1)
        return kept.get()


def _interval(start: Int, width: Int) -> Int:
    return start + _op("shl", width, 32)


def _emit_write_chunk(module: Module) -> Function:
    """Return 1 if a number is past the limit."""
    write_mask, range_coder = _write_mask(module), _range_coder(module)
    f = Function(module, "write_chunk", 4)
    own, given, emit = _Writer(f), _Array(f.pointers[3], INT32), f.builder
    own.find(given, f.count, 1)
    own.call(write_mask, f.count)
    count = Variable(own.keep_masked(given, f.count))
    own.find(own.values, count.get(), None)
    # The model of the empty class is the uniform one.
    own.put_bytes(EMPTY, 0, (count.get() + 7) // 8)
    with f.loop(len(entropy.THRESHOLDS) - 1) as level, f.when(count.get() >= 1):
        low, high = own.thresholds[level], own.thresholds[level + 1]
        own.find(own.values, count.get(), high)
        own.call(write_mask, count.get())
        with f.when(high - low >= 2):
            # The thresholds are a power of two apart.
            width = f.integer(1 << PRECISION) // (high - low)
            for place in own.masked(count.get(), is_inverted=True):
                value = Int(emit, emit.sext(emit.trunc(own.values[place].raw, INT32), INT64))
                own.put(_interval((value.at_least(value * -1) - low) * width, width))
        count.set(own.keep_masked(own.values, count.get()))
        own.call(range_coder)
    own.call(range_coder)
    f.finish((count.get() >= 1).as_int().as_float())
    return f


def _write_mask(module: Module) -> Function:
    f = Function(module, "write_mask", 3)
    own, blocks = _Writer(f), f.count // _BLOCK_BITS

    def ones_in(block: Int) -> Int:
        return _ones(own.mask_words[block * 2]) + _ones(own.mask_words[block * 2 + 1])

    def is_mixed(number: Int) -> Condition:
        return (number >= EMPTY + 1) & (number < FULL)

    with f.when(blocks >= 1):
        with f.loop(CLASSES) as number:
            own.counts[number] = 0
        with f.loop(blocks) as block:
            own.classes[block] = number = own.class_of[ones_in(block)]
            own.counts[number] += 1
        _write_histogram(own, blocks)
        with f.loop(blocks) as block:
            own.put(own.class_model[own.classes[block]])
        with f.loop(CLASSES) as number, f.when(is_mixed(number)):
            own.places[number] = own.listed.get()
            own.listed.set(own.listed.get() + own.counts[number] * BLOCK_BYTES)
        with f.loop(blocks) as block, f.when(is_mixed(number := own.classes[block])):
            first = own.places[number]
            own.places[number] = first + BLOCK_BYTES
            for place in range(BLOCK_BYTES):
                byte = own.mask[block * BLOCK_BYTES + place]
                own.symbols[first + place] = own.byte_models[number * 256 + byte]
    rest = (f.count + 7) // 8 - blocks * BLOCK_BYTES
    with f.when(rest >= 1):
        number = own.class_of[ones_in(blocks) * BLOCK_BYTES // rest]
        own.put(own.uniform(number, f.integer(CLASSES)))
        with f.when(is_mixed(number)):
            own.put_bytes(number, blocks * BLOCK_BYTES, rest)
    own.finish()
    return f


def _write_histogram(own: _Writer, blocks: Int) -> None:
    """It also makes the model of the classes, as `routines.py` makes those of the bytes."""
    f, emit = own.f, own.f.builder
    with f.when(blocks < entropy.HISTOGRAM_FROM), f.loop(CLASSES) as number:
        own.class_model[number] = own.uniform(number, f.integer(CLASSES))
    with f.when(blocks >= entropy.HISTOGRAM_FROM):
        total = Variable(f.integer(0))
        with f.loop(CLASSES) as number:
            digits = _bit_length(own.counts[number])
            own.put(own.uniform(digits, _bit_length(blocks) + 1))
            own.places[number] = total.get()
            total.set(total.get() + _op("shl", f.integer(1), digits) // 2)
        free = _DOUBLE((1 << PRECISION) - CLASSES)
        scale = emit.fdiv(free, emit.sitofp(total.get().raw, _DOUBLE))
        end = Variable(f.integer(1 << PRECISION))
        with f.loop(CLASSES) as from_last:
            number = f.integer(CLASSES - 1) - from_last
            share = emit.fmul(emit.sitofp(own.places[number].raw, _DOUBLE), scale)
            start = Int(emit, emit.fptosi(share, INT64)) + number
            own.class_model[number] = _interval(start, end.get() - start)
            end.set(start)


def _range_coder(module: Module) -> Function:
    """Codes the listed symbols. A branch on whether a word is complete would be mispredicted."""
    f = Function(module, "range_coder", 3)
    own, fields = _Writer(f), (Coder.LOWER, Coder.RANGE, Coder.WORDS)
    lower, extent, written = variables = [Variable(own.coder[field]) for field in fields]
    with f.loop(own.listed.get()) as place:
        interval, unit = own.symbols[place], _op("lshr", extent.get(), PRECISION)
        low = lower.get() + unit * _op("and_", interval, 2**32 - 1)
        with f.when(_is_below(low, lower.get())):
            _carry(own, written.get())
        narrowed = unit * _op("lshr", interval, 32)
        is_complete = _is_below(narrowed, 2**32).as_int()
        own.words[written.get()] = _op("lshr", low, 32)
        written.set(written.get() + is_complete)
        lower.set(_op("shl", low, is_complete * 32))
        extent.set(_op("shl", narrowed, is_complete * 32))
    for field, variable in zip(fields, variables, strict=True):
        own.coder[field] = variable.get()
    own.listed.set(f.integer(0))
    own.finish()
    return f


def _carry(own: _Writer, written: Int) -> None:
    """Add 1 to the words so far. The code is a fraction below 1, so some word absorbs it."""
    emit, place = own.f.builder, Variable(written)
    again, done = emit.append_basic_block(), emit.append_basic_block()
    emit.branch(again)
    emit.position_at_end(again)
    place.set(place.get() - 1)
    own.words[place.get()] = raised = own.words[place.get()] + 1
    emit.cbranch((raised >= 2**32).raw, again, done)
    emit.position_at_end(done)
