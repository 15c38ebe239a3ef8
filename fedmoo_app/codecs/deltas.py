"""A model as a point of a lattice around the initial weights, and the delta between two points.

Coordinates are integers, so a receiver that adds a delta to its reference gets exactly the sender's
point. Every model is named by a hash, which the receiver checks.
"""

import hashlib
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Payload, Vector
from fedmoo_app.codecs.entropy import Integers, chunk_slices, decode_integers
from fedmoo_app.codecs.lattice import IN_NUMPY, MAX_COORDINATE, Routines, max_magnitude, usable_step

# The hashes of the origin, the reference and the point; the step; and whether the origin follows.
_HEADER = struct.Struct("<8s8s8sf?")


@dataclass(frozen=True, eq=False)
class Origin:
    """The lattice's origin, which is the model's initial parameters."""

    parameters: Vector

    @cached_property
    def digest(self) -> bytes:
        return _digest(self.parameters.data)


@dataclass(frozen=True, eq=False)
class LatticePoint:
    """origin + step * coordinates. The coordinates have the smallest type that holds them."""

    origin: Origin
    step: float
    coordinates: NDArray[Any]

    @classmethod
    def nearest(cls, origin: Origin, parameters: Vector, step: float) -> "LatticePoint":
        offset = parameters - origin.parameters
        step = usable_step(step, max_magnitude(offset))
        offset /= np.float32(step)
        return cls(origin, step, _narrowed(np.rint(offset, out=offset)))

    @cached_property
    def digest(self) -> bytes:
        return _digest(self.origin.digest, struct.pack("<f", self.step), self.coordinates.data)

    def parameters(self) -> Vector:
        return self.origin.parameters + self.coordinates.astype(np.float32) * np.float32(self.step)

    def in_steps_of(self, step: float, part: slice) -> NDArray[Any]:
        """Return the nearest coordinates on a lattice with another step."""
        if step == self.step:
            return self.coordinates[part]
        scaled = self.coordinates[part] * (self.step / step)
        return np.asarray(np.rint(scaled).clip(-MAX_COORDINATE, MAX_COORDINATE), np.int32)

    def minus(self, reference: "LatticePoint | None", part: slice) -> Integers:
        if reference is None:
            return self.coordinates[part].astype(np.int32)
        known = reference.in_steps_of(self.step, part)
        return np.asarray(np.subtract(self.coordinates[part], known, dtype=np.int32))

    def packed(
        self,
        reference: "LatticePoint | None",
        with_origin: bool = False,
        routines: Routines = IN_NUMPY,
    ) -> Payload:
        """Encode the delta from `reference`, or from the origin if that is None."""
        origin = self.origin
        digests = origin.digest, (reference or origin).digest, self.digest
        header = np.frombuffer(_HEADER.pack(*digests, self.step, with_origin), np.uint8)
        given = [origin.parameters.view(np.uint8)] * with_origin
        parts = chunk_slices(len(self.coordinates))
        code = routines.encode_integers(self.minus(reference, part) for part in parts)
        return np.concatenate([header, *given, code])


class Delta(NamedTuple):
    """The fields of a payload that `LatticePoint.packed` wrote."""

    origin_digest: bytes
    reference_digest: bytes
    digest: bytes
    step: float
    origin: Origin | None
    code: Payload

    @classmethod
    def read(cls, payload: Payload, size: int) -> "Delta":
        if len(payload) < _HEADER.size:
            raise ValueError("it is cut short")
        origin_digest, reference_digest, digest, step, has_origin = _HEADER.unpack_from(
            payload.data
        )
        if not 0 < step < np.inf:
            raise ValueError("its step is not a positive number")
        given, code = np.split(payload[_HEADER.size :], [4 * size * has_origin])
        origin = Origin(given.copy().view(np.float32)) if has_origin else None
        if origin and (len(origin.parameters) != size or origin.digest != origin_digest):
            raise ValueError("its initial weights do not match their hash")
        return cls(origin_digest, reference_digest, digest, step, origin, code)

    def added_to(self, origin: Origin, reference: LatticePoint | None) -> LatticePoint:
        coordinates = np.empty(len(origin.parameters), np.int32)
        for part, change in decode_integers(self.code, len(coordinates)):
            known = reference.in_steps_of(self.step, part) if reference else 0
            np.add(change, known, out=coordinates[part])
        point = LatticePoint(origin, self.step, _narrowed(coordinates))
        if point.digest != self.digest:
            raise ValueError("the model does not match its hash")
        return point


def _digest(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:8]


def _narrowed(coordinates: NDArray[Any]) -> NDArray[Any]:
    return coordinates.astype(np.min_scalar_type(-1 - int(max_magnitude(coordinates))))
