"""A model as a point of the lattice around the run's start, and the way from one to another."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.strategies.codecs.entropy import Integers, decode_integers, encode_integers, places
from fedmoo_app.strategies.codecs.lattice import REACH, largest_size, usable_step

# The tags of the start, the base and the point; the point's step; whether the start follows.
_HEADER = struct.Struct("<8s8s8sf?")


def tag_of(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:8]


@dataclass(frozen=True, eq=False)
class Origin:
    """The lattice's: the parameters at the run's start."""

    parameters: Vector

    @cached_property
    def tag(self) -> bytes:
        return tag_of(self.parameters.data)


@dataclass(frozen=True, eq=False)
class LatticePoint:
    """start + step * numbers. The numbers have the smallest type that holds them."""

    start: Origin
    step: float
    numbers: NDArray[Any]

    @classmethod
    def nearest(cls, start: Origin, parameters: Vector, step: float) -> "LatticePoint":
        way = parameters - start.parameters
        step = usable_step(step, largest_size(way))
        way /= np.float32(step)
        return cls(start, step, _narrowed(np.rint(way, out=way)))

    @cached_property
    def tag(self) -> bytes:
        return tag_of(self.start.tag, struct.pack("<f", self.step), self.numbers.data)

    def parameters(self) -> Vector:
        return self.start.parameters + self.numbers.astype(np.float32) * np.float32(self.step)

    def in_steps_of(self, step: float, place: slice) -> NDArray[Any]:
        """The nearest numbers on another lattice."""
        if step == self.step:
            return self.numbers[place]
        scaled = self.numbers[place] * (self.step / step)
        return np.asarray(np.rint(scaled).clip(-REACH, REACH), np.int32)

    def minus(self, base: "LatticePoint | None", place: slice) -> Integers:
        if base is None:
            return self.numbers[place].astype(np.int32)
        held = base.in_steps_of(self.step, place)
        return np.asarray(np.subtract(self.numbers[place], held, dtype=np.int32))

    def packed(self, base: "LatticePoint | None", with_start: bool = False) -> Payload:
        """For a client that holds `base`, or only the start, or not even that."""
        start = self.start
        header = _HEADER.pack(start.tag, (base or start).tag, self.tag, self.step, with_start)
        given = [start.parameters.view(np.uint8)] * with_start
        code = encode_integers(self._differences(base))
        return np.concatenate([np.frombuffer(header, np.uint8), *given, code])

    def _differences(self, base: "LatticePoint | None") -> Iterator[Integers]:
        return (self.minus(base, place) for place in places(len(self.numbers)))


class Difference(NamedTuple):
    """What `LatticePoint.packed` wrote."""

    start_tag: bytes
    base_tag: bytes
    tag: bytes
    step: float
    start: Origin | None
    code: Payload

    @classmethod
    def read(cls, payload: Payload, size: int) -> "Difference":
        if len(payload) < _HEADER.size:
            raise ValueError("it is cut short")
        start_tag, base_tag, tag, step, has_start = _HEADER.unpack_from(payload.data)
        if not 0 < step < np.inf:
            raise ValueError("its step is impossible")
        given, code = np.split(payload[_HEADER.size :], [4 * size * has_start])
        start = Origin(given.copy().view(np.float32)) if has_start else None
        if start and (len(start.parameters) != size or start.tag != start_tag):
            raise ValueError("its start does not match its hash")
        return cls(start_tag, base_tag, tag, step, start, code)

    def added_to(self, start: Origin, base: LatticePoint | None) -> LatticePoint:
        numbers = np.empty(len(start.parameters), np.int32)
        for place, change in decode_integers(self.code, len(numbers)):
            np.add(change, base.in_steps_of(self.step, place) if base else 0, out=numbers[place])
        point = LatticePoint(start, self.step, _narrowed(numbers))
        if point.tag != self.tag:
            raise ValueError("the model does not match its hash")
        return point


def _narrowed(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers.astype(np.min_scalar_type(-1 - int(largest_size(numbers))))
