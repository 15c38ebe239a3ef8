"""One step of a `Descent`, as `strategies/optimizers.py` and the criteria take it in torch."""

import enum
from collections.abc import Iterator

import numpy as np

from fedmoo_app.kernels.builder import (
    LANES,
    Condition,
    Float,
    Function,
    Module,
    Pointer,
    Variable,
    lane_sums,
)
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.descent import Descent


class _Slot(enum.IntEnum):
    """The floats that a descent's state begins with. Vectors for the optimiser follow."""

    RATE = 0
    MOMENTUM = enum.auto()
    COUPLED_DECAY = enum.auto()
    # What decoupled decay leaves of a weight.
    KEPT = enum.auto()
    LONGEST = enum.auto()
    L2 = enum.auto()
    L1 = enum.auto()
    PROXIMAL = enum.auto()
    IS_ADAM = enum.auto()
    # Adam's 1 - beta^steps.
    MEAN_SHARE = enum.auto()
    SQUARE_SHARE = enum.auto()
    # Whether a call's last step leaves the change since the anchor; whether the present one does.
    WANTS_CHANGE = enum.auto()
    SUBTRACTS = enum.auto()


def first_state(descent: Descent, parameters: int) -> Vector:
    is_adam, is_decoupled = descent.optimizer != "sgd", descent.optimizer == "adamw"
    state = np.zeros(LANES + parameters * (2 if is_adam else bool(descent.momentum)), np.float32)
    state[: _Slot.MEAN_SHARE] = (
        descent.rate,
        descent.momentum,
        0 if is_decoupled else descent.weight_decay,
        1 - descent.rate * descent.weight_decay * is_decoupled,
        descent.longest,
        2 * descent.l2,
        descent.l1,
        2 * descent.proximal,
        is_adam,
    )
    return state


def ask_for_change(state: Vector) -> None:
    state[_Slot.WANTS_CHANGE] = 1


class _Piece:
    """One vector's worth of each array."""

    def __init__(self, start: Pointer, width: int) -> None:
        self._start, self._width = start, width

    def get(self) -> Float:
        return self._start.load(0, self._width)

    def set(self, value: Float) -> None:
        self._start.store(0, value, self._width)


def shortens(f: Function, state: Pointer) -> Condition:
    """Then a step needs the whole gradient, and cannot be taken piece by piece."""
    return state[_Slot.LONGEST] > f.scalar(0)


def begin_step(f: Function, state: Pointer, is_last: Condition) -> None:
    state[_Slot.SUBTRACTS] = is_last.choose(state[_Slot.WANTS_CHANGE], f.scalar(0))
    for slot, beta in ((_Slot.MEAN_SHARE, 0.9), (_Slot.SQUARE_SHARE, 0.999)):
        state[slot] = f.scalar(1 - beta).plus_product(state[slot], f.scalar(beta))


def moments(state: Pointer) -> Pointer:
    return state + LANES


def step(module: Module, parameters: int) -> Function:
    """step(count, state, theta, target, anchor, gradient, moments), on `count` values of each."""
    if "step" in module.shared:
        return module.shared["step"]
    f = module.shared["step"] = Function(module, "step", pointers=6)
    state, theta, target, anchor, gradient, means = f.pointers
    squares, zero, whole = means + parameters, f.scalar(0), f.count // LANES * LANES

    def pieces(*arrays: Pointer) -> Iterator[list[_Piece]]:
        with f.loop(whole, LANES) as start:
            yield [_Piece(array + start, LANES) for array in arrays]
        with f.loop(f.count - whole) as start:
            yield [_Piece(array + whole + start, 1) for array in arrays]

    def if_set(slot: _Slot) -> Iterator[Float]:
        with f.when(state[slot] > zero):
            yield state[slot].broadcast()

    for scale in if_set(_Slot.L2):
        for g, t in pieces(gradient, theta):
            g.set(g.get().plus_product(scale, t.get()))
    for scale in if_set(_Slot.L1):
        for g, t in pieces(gradient, theta):
            below = (f.zeros() > t.get()).choose(f.zeros() - scale, f.zeros())
            g.set(g.get() + (t.get() > f.zeros()).choose(scale, below))
    for scale in if_set(_Slot.PROXIMAL):
        for g, t, a in pieces(gradient, theta, anchor):
            g.set(g.get().plus_product(scale, t.get() - a.get()))
    for longest in if_set(_Slot.LONGEST):
        total = Variable(f.zeros())
        for (g,) in pieces(gradient):
            total.add_product(g.get(), g.get())
        length = lane_sums([total.get()]).lane(0).sqrt() + f.scalar(1e-6)
        factor = longest / length.broadcast()
        factor = (factor > factor.filled(1)).choose(factor.filled(1), factor)
        for (g,) in pieces(gradient):
            g.set(g.get() * factor)
    for scale in if_set(_Slot.COUPLED_DECAY):
        for g, t in pieces(gradient, theta):
            g.set(g.get().plus_product(scale, t.get()))
    for _ in if_set(_Slot.IS_ADAM):
        root = state[_Slot.SQUARE_SHARE].sqrt()
        scale, least = (root / state[_Slot.MEAN_SHARE]).broadcast(), root * f.scalar(1e-8)
        for g, m, s in pieces(gradient, means, squares):
            m.set(m.get().plus_product(g.get() - m.get(), scale.filled(0.1)))
            newest = g.get() * scale.filled(0.001)
            s.set((s.get() * scale.filled(0.999)).plus_product(newest, g.get()))
            g.set(m.get() * scale / (s.get().sqrt() + least.broadcast()))
    for momentum in if_set(_Slot.MOMENTUM):
        for g, m in pieces(gradient, means):
            m.set(g.get().plus_product(momentum, m.get()))
            g.set(m.get())
    rate, kept = (zero - state[_Slot.RATE]).broadcast(), state[_Slot.KEPT].broadcast()
    for _ in if_set(_Slot.SUBTRACTS):
        for g, t, new, a in pieces(gradient, theta, target, anchor):
            new.set((t.get() * kept).plus_product(rate, g.get()) - a.get())
        f.finish()
    for g, t, new in pieces(gradient, theta, target):
        new.set((t.get() * kept).plus_product(rate, g.get()))
    f.finish()
    return f
