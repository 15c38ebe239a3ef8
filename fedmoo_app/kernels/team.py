"""Spare cores help a thread through a call of the kernels.

A call is a series of phases. The caller cuts each into parts and deals them out, so that a thread
finds its values from the last pass in its own cache. Threads claim parts from atomic counters,
first their own and then the others', so nobody waits for a part that has not been started.
Between phases, and briefly between calls, helpers wait in native code without the interpreter lock.
"""

import contextlib
import enum
import functools
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from fedmoo_app.base.machine import spare_cores
from fedmoo_app.kernels.builder import (
    INT32,
    INT64,
    Condition,
    Function,
    Index,
    Int,
    Module,
    Pointer,
    Variable,
    aligned_zeros,
    call_intrinsic,
)
from fedmoo_app.kernels.jit import denormals_flushed

_MOST_THREADS = 16
# A thread's least share of a forward pass's multiplications: some tens of microseconds.
_LEAST_WORK = 1_000_000
# A waiting thread spins, then offers its core to others, and then sleeps or leaves. In nanoseconds.
_SPINNING, _YIELDING, _SLEEP = 20_000, 1_000_000, 50_000
# A helper then returns to Python, so that no caller can keep the interpreter from exiting.
_MOST_CALLS = 100
# As shares of the time alone: what a call with helpers must beat, and what trying them may cost.
_WORTHWHILE, _TOLERATED_LOSS = 0.95, 0.02
# In seconds. The first credit is for starting threads and touching their memory.
_FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 0.005, 0.02, 0.1
# Processors fetch cache lines in pairs.
_APART = 16


class _Slot(enum.IntEnum):
    """A team's board, of int64 values. Those that change together share a cache line."""

    PARTS = 0
    PHASE = 1
    ITEMS = 2
    DONE = 16
    THREADS = 32
    # Odd during a call.
    CALLS = 33
    SCRATCH = 34
    # The threads' own regions.
    OWN = 35
    OWN_SIZE = 36
    CLOCK = 48
    NANOSECONDS = 49
    # By thread: whether it has been sent for, and has not left.
    PRESENT = 64
    # By thread, `_APART` from each other: how many of its parts nobody has claimed.
    UNCLAIMED = PRESENT + _MOST_THREADS


@dataclass
class _Account:
    """Whether helpers pay for one kind of call. They do not on a busy machine.

    Seconds that they have saved are credit. After a loss, the caller works alone until the loss
    is small beside that work. It also does so ever more rarely to measure again, since a first
    call is slow.
    """

    seconds_alone: float = 0.0
    credit: float = _FIRST_CREDIT
    helped_calls: int = 0
    measures_after: int = 4

    @property
    def pays(self) -> bool:
        is_measured = self.seconds_alone > 0 and self.helped_calls < self.measures_after
        return is_measured and self.credit >= 0

    def record(self, seconds: float, samples: int, had_help: bool) -> None:
        if had_help:
            saved = _WORTHWHILE * self.seconds_alone * samples - seconds
            self.credit = min(max(self.credit + saved, -_MOST_DEBT), _MOST_CREDIT)
            self.helped_calls += 1
            return
        self.seconds_alone = seconds / samples
        if self.credit < 0:
            self.credit += _TOLERATED_LOSS * seconds
        if self.helped_calls >= self.measures_after:
            self.measures_after *= 8
        self.helped_calls = 0


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fedmoo-kernels")


class Team:
    """One caller and its helpers. `run` and `assist` are entry points that take the board."""

    def __init__(
        self, run: Callable[..., float], assist: Callable[..., float], scratch: int
    ) -> None:
        self._run, self._assist, self._process = run, assist, os.getpid()
        self._board = aligned_zeros(2 * (_Slot.UNCLAIMED + _MOST_THREADS * _APART)).view(np.int64)
        # Python reads and writes these faster than an array's items.
        self._slots, self._address = self._board.data, self._board.ctypes.data
        self._slots[_Slot.SCRATCH] = scratch
        self._accounts: dict[Hashable, _Account] = {}
        self._own, self._room = aligned_zeros(0), 0

    def call(self, count: int, kind: Hashable, samples: int, work: int, own_size: int) -> float:
        """Calls of one `kind` take about as long for each sample. `work` is that of one pass."""
        slots, account = self._slots, self._accounts.setdefault(kind, _Account())
        threads = min(1 + spare_cores(), max(1, work // _LEAST_WORK), _MOST_THREADS)
        slots[_Slot.THREADS] = threads = threads if account.pays else 1
        self._make_room(threads, own_size)
        if sys.platform != "win32":
            # Alone, the time that counts is what an idle machine would have taken.
            clock = time.CLOCK_MONOTONIC if threads > 1 else time.CLOCK_THREAD_CPUTIME_ID
            slots[_Slot.CLOCK] = clock
        if threads > 1:
            self._send_for(threads)
        result = self._run(count, self._address)
        account.record(slots[_Slot.NANOSECONDS] / 1e9, samples, threads > 1)
        return result

    def _make_room(self, threads: int, size: int) -> None:
        """It never shrinks, as a helper that is no longer wanted may still claim a part."""
        if threads > self._room or size > self._slots[_Slot.OWN_SIZE]:
            threads, size = max(threads, self._room), max(size, self._slots[_Slot.OWN_SIZE])
            own = aligned_zeros(threads * size)
            self._slots[_Slot.OWN], self._slots[_Slot.OWN_SIZE] = own.ctypes.data, size
            self._own, self._room = own, threads

    def _send_for(self, threads: int) -> None:
        if self._process != os.getpid():
            self._process, self._board[_Slot.PRESENT : _Slot.UNCLAIMED] = os.getpid(), 0
        for rank in range(1, threads):
            if not self._slots[_Slot.PRESENT + rank]:
                self._slots[_Slot.PRESENT + rank] = 1
                # The interpreter may be exiting, or the system may allow no more threads.
                with contextlib.suppress(RuntimeError):
                    _pool(self._process).submit(self._help, rank)

    def _help(self, rank: int) -> None:
        """As a method, it keeps the board alive."""
        self._assist(rank, self._address)


class Board:
    """The native side of a team, within a function whose first pointer is the board."""

    def __init__(self, f: Function) -> None:
        self._f, self._board = f, f.pointers[0]
        self.scratch = self._board.load_pointer(_Slot.SCRATCH)

    @property
    def has_helpers(self) -> Condition:
        return self._get(_Slot.THREADS) >= 2

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Around all of a call's work."""
        started, one = self._now(), self._f.integer(1)
        self._change("add", _Slot.CALLS, one)
        with denormals_flushed(self._f):
            yield
        self._change("add", _Slot.CALLS, one)
        self._board.store_int(_Slot.NANOSECONDS, self._now() - started)

    def own(self, rank: Index, first: Int, stop: Int) -> Pointer:
        """A thread's region, which begins with the range of its items."""
        own = self._board.load_pointer(_Slot.OWN) + self._get(_Slot.OWN_SIZE) * rank
        own.store_int(0, first)
        own.store_int(1, stop)
        return own

    def share(self, work: Function, phase: int, items: Int, parts_each: int) -> None:
        """Return when `work(phase, scratch, own)` has covered all items."""
        f = self._f
        parts = self.has_helpers.choose(self._get(_Slot.THREADS) * parts_each, f.integer(1))
        for slot, value in ((_Slot.PHASE, f.integer(phase)), (_Slot.ITEMS, items)):
            self._board.store_int(slot, value)
        f.call(_lead(f.module, work), parts.at_most(items), self._board)

    def lead(self, work: Function, parts: Int) -> None:
        f, board = self._f, self._board
        with f.when(parts < 2):
            own = self.own(0, f.integer(0), board.load_int(_Slot.ITEMS))
            f.call(work, board.load_int(_Slot.PHASE), self.scratch, own)
            f.finish()
        board.store_int(_Slot.PARTS, parts)
        self._change("xchg", _Slot.DONE, f.integer(0))
        with f.loop(self._get(_Slot.THREADS)) as rank:
            dealt = self._first_part(rank + 1) - self._first_part(rank)
            self._change("xchg", _unclaimed(rank), dealt)
        self._take_parts(work, f.integer(0))
        since = self._now()
        with f.repeat(lambda: self._get(_Slot.DONE) < parts):
            self._wait(self._now() - since)

    def assist(self, work: Function, rank: Int) -> None:
        f, last_call = self._f, self._get(_Slot.CALLS) + 2 * _MOST_CALLS
        since = Variable(self._now())

        def is_wanted() -> Condition:
            calls = self._get(_Slot.CALLS)
            expects_work = ~calls.equals(calls // 2 * 2) | (self._now() - since.get() < _YIELDING)
            return (rank < self._get(_Slot.THREADS)) & (calls < last_call) & expects_work

        with denormals_flushed(f), f.repeat(is_wanted):
            has_parts = self._get(_unclaimed(rank)) >= 1
            with f.when(has_parts):
                self._take_parts(work, rank)
                since.set(self._now())
            with f.when(~has_parts):
                self._wait(self._now() - since.get())
        self._change("xchg", rank + _Slot.PRESENT, f.integer(0))

    def _first_part(self, rank: Int) -> Int:
        """Where they do not divide evenly, the caller has more, as it starts first."""
        threads = self._get(_Slot.THREADS)
        return (rank * self._board.load_int(_Slot.PARTS) + threads - 1) // threads

    def _take_parts(self, work: Function, rank: Int) -> None:
        """The phase is read only after a claim, since it cannot end without that part."""
        f, board, threads = self._f, self._board, self._get(_Slot.THREADS)
        with f.loop(rank + threads, start=rank) as turn:
            owner = turn - turn // threads * threads
            with f.repeat(lambda: self._get(_unclaimed(owner)) >= 1):
                left = self._change("sub", _unclaimed(owner), f.integer(1))
                with f.when(left >= 1):
                    part = self._first_part(owner + 1) - left
                    parts, items = board.load_int(_Slot.PARTS), board.load_int(_Slot.ITEMS)
                    own = self.own(rank, part * items // parts, (part + 1) * items // parts)
                    f.call(work, board.load_int(_Slot.PHASE), self.scratch, own)
                    self._change("add", _Slot.DONE, f.integer(1))

    def _wait(self, waited: Int) -> None:
        f = self._f
        if f.module.raw.triple.startswith("x86_64"):
            call_intrinsic(f.builder, "x86.sse2.pause", ir.VoidType(), [])
        with f.when((waited >= _SPINNING) & (waited < _YIELDING)):
            self._system("sched_yield")
        with f.when(waited >= _YIELDING):
            self._system("usleep", INT32(_SLEEP // 1000))

    def _now(self) -> Int:
        builder, timespec = self._f.builder, ir.ArrayType(INT64, 2)
        with builder.goto_entry_block():
            place = builder.alloca(timespec)
        builder.store(timespec(None), place)
        self._system("clock_gettime", builder.trunc(self._get(_Slot.CLOCK).raw, INT32), place)
        moment = builder.load(place)
        seconds, rest = (Int(builder, builder.extract_value(moment, n)) for n in range(2))
        return seconds * 10**9 + rest

    def _system(self, name: str, *arguments: ir.Value) -> None:
        """Windows has none of these. No call is timed there, and so none gets helpers."""
        module = self._f.module.raw
        if "windows" not in module.triple:
            signature = ir.FunctionType(INT32, [each.type for each in arguments])
            function = module.globals.get(name) or ir.Function(module, signature, name)
            self._f.builder.call(function, arguments)

    def _get(self, slot: Index) -> Int:
        builder, place = self._f.builder, self._board + slot * 2
        return Int(builder, builder.load_atomic(place.raw, "acquire", 8, typ=INT64))

    def _change(self, operation: str, slot: Index, value: Int) -> Int:
        """Return the value before."""
        builder, place = self._f.builder, self._board + slot * 2
        return Int(builder, builder.atomic_rmw(operation, place.raw, value.raw, "acq_rel"))


def _unclaimed(rank: Int) -> Int:
    return rank * _APART + _Slot.UNCLAIMED


def _lead(module: Module, work: Function) -> Function:
    if "lead" not in module.shared:
        f = module.shared["lead"] = Function(module, "lead", pointers=1)
        Board(f).lead(work, f.count)
        f.finish()
    return module.shared["lead"]
