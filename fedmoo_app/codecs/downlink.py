"""Sends a sequence of models to many receivers, as deltas between lattice points.

A receiver gets the delta from its reference, the last model that it acknowledged, to the lattice
point nearest the current model. The sender keeps the exact model, so rounding errors do not
accumulate. A model is a vector of parameters followed by buffers, which travel in float32.

    model = encoder.encode(weights)
    received = decoder.decode(model.payloads([7])[7])
    model.acknowledge(np.array([7]))
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Payload, Vector
from fedmoo_app.codecs.deltas import Delta, LatticePoint, Origin
from fedmoo_app.codecs.lattice import IN_NUMPY, Routines, coarsening
from fedmoo_app.codecs.step_size import StepSize

# Receivers are numbered from 0.
Receivers = NDArray[np.int64]

# These stand in for a version if a receiver has only the origin, or not even that.
ORIGIN, NOTHING = -1, -2
# A receiver caches a few points, since a resumed sender may be some rounds behind it.
CACHED_POINTS = 4

# The sender keeps at most so many points, in the memory of so many models or in so many bytes.
_MOST_POINTS = 128
_MOST_MODELS, _ALWAYS_ALLOWED_BYTES = 8, 2**24
# Estimates use so many weights, and the references of so many typical receivers.
_SAMPLED_WEIGHTS, _TYPICAL_RECEIVERS = 2048, 4


class References:
    """The version of the model that each receiver is known to have, and the points themselves.

    Receivers of one round share a point. The oldest points are evicted to bound the memory, and
    their receivers then get the delta from the origin.
    """

    def __init__(self, origin: Origin, receivers: int, have_origin: bool) -> None:
        self.origin = origin
        self._versions = np.full(receivers, ORIGIN if have_origin else NOTHING)
        self._points: dict[int, LatticePoint] = {}

    def versions(self, receivers: Receivers) -> NDArray[np.int64]:
        return self._versions[receivers]

    def point(self, version: int) -> LatticePoint | None:
        return self._points.get(version)

    def origin_nbytes(self, receivers: Receivers, count: int) -> int:
        """Return the most bytes that sending the origin to any `count` of them can take."""
        lacking = int((self.versions(receivers) == NOTHING).sum())
        return min(count, lacking) * self.origin.parameters.nbytes

    def record(self, point: LatticePoint, receivers: Receivers) -> None:
        latest = max(self._points, default=ORIGIN)
        is_new = self._points.get(latest) is not point
        self._versions[receivers] = latest + is_new
        if is_new:
            self._points[latest + 1] = point
            self._evict()

    def state(self) -> dict[str, Any]:
        points = {
            str(version): {"step": point.step, "numbers": point.coordinates}
            for version, point in self._in_use().items()
        }
        return {"held": self._versions.copy(), "points": points}

    def restore(self, state: dict[str, Any]) -> None:
        """Receivers beyond those of the state keep what they have."""
        self._versions[: len(state["held"])] = state["held"]
        self._points = {
            int(version): LatticePoint(self.origin, point["step"], point["numbers"])
            for version, point in state["points"].items()
        }

    def _in_use(self) -> dict[int, LatticePoint]:
        versions = np.unique(self._versions[self._versions > ORIGIN]).tolist()
        return {version: self._points[version] for version in versions}

    def _evict(self) -> None:
        points = self._points = self._in_use()
        allowed = max(_MOST_MODELS * self.origin.parameters.nbytes, _ALWAYS_ALLOWED_BYTES)
        while (
            len(points) > _MOST_POINTS
            or sum(point.coordinates.nbytes for point in points.values()) > allowed
        ):
            self._versions[self._versions == (oldest := min(points))] = ORIGIN
            del points[oldest]


class PointPayload(np.ndarray):
    """Read-only bytes that carry the point which they code. A copy or a slice does not carry it."""

    point: LatticePoint | None = None


class EncodedModel:
    """One quantised model. Payloads are coded on demand, once for each distinct reference."""

    def __init__(
        self, point: LatticePoint, buffers: Vector, references: References, routines: Routines
    ) -> None:
        self.point, self._buffers, self._references = point, buffers, references
        self._routines = routines
        self._lengths: dict[int, int] = {}

    @cached_property
    def weights(self) -> Vector:
        """The model that every receiver decodes."""
        return np.concatenate([self.point.parameters(), self._buffers])

    def payloads(self, receivers: Sequence[int]) -> dict[int, Payload]:
        versions = self._references.versions(np.array(receivers, np.int64)).tolist()
        payloads = {version: self._shortest(version) for version in set(versions)}
        self._lengths |= {version: len(payload) for version, payload in payloads.items()}
        return {each: payloads[version] for each, version in zip(receivers, versions, strict=True)}

    def whole(self, with_origin: bool) -> Payload:
        """Return the delta from the origin, which answers a `MissingReferenceError`."""
        return self._with_origin if with_origin else self._from_origin

    def whole_with_point(self) -> Payload:
        """Likewise without the origin. A decoder in the same process need not decode it."""
        payload = self._from_origin.view(PointPayload)
        payload.point, payload.flags.writeable = self.point, False
        return payload

    def acknowledge(self, receivers: Receivers) -> None:
        """Make this model the reference of the receivers that are known to have decoded it."""
        if len(receivers):
            self._references.record(self.point, receivers)

    def nbytes(self, receivers: Receivers) -> NDArray[np.int64]:
        versions, rows = np.unique(self._references.versions(receivers), return_inverse=True)
        return np.array([self._length(version) for version in versions.tolist()], np.int64)[rows]

    def estimated_nbytes(self, receivers: Receivers) -> NDArray[Any]:
        """Estimate the lengths without coding, from the entropy of evenly spaced weights."""
        versions, rows = np.unique(self._references.versions(receivers), return_inverse=True)
        size = len(self.point.coordinates)
        references = [None, *map(self._references.point, versions.tolist())]
        bits = np.array([_entropy(self.point.minus(each, _sample(size))) for each in references])
        nbytes = np.minimum(bits[1:], bits[0]) * size / 8 + self._buffers.nbytes
        nbytes[versions == NOTHING] += self.point.origin.parameters.nbytes
        return np.asarray(nbytes[rows])

    def most_bytes(self, receivers: Receivers, count: int, is_tight: bool) -> int:
        """Bound the bytes to any `count` of them. A tight bound codes all of their payloads."""
        if is_tight:
            return int(np.sort(self.nbytes(receivers))[::-1][: math.ceil(count)].sum())
        return count * len(self._from_origin) + self._references.origin_nbytes(receivers, count)

    def fixed_bytes(self, receivers: Receivers, count: int) -> int:
        """Return the part of `most_bytes` that a coarser step cannot reduce."""
        return self._references.origin_nbytes(receivers, count) + count * self._buffers.nbytes

    @cached_property
    def _from_origin(self) -> Payload:
        return self._packed(None)

    @cached_property
    def _with_origin(self) -> Payload:
        return self._packed(None, with_origin=True)

    def _length(self, version: int) -> int:
        if version not in self._lengths:
            self._lengths[version] = len(self._shortest(version))
        return self._lengths[version]

    def _shortest(self, version: int) -> Payload:
        if version <= ORIGIN:
            return self.whole(version == NOTHING)
        return min(self._packed(self._references.point(version)), self._from_origin, key=len)

    def _packed(self, reference: LatticePoint | None, with_origin: bool = False) -> Payload:
        delta = self.point.packed(reference, with_origin, self._routines)
        return np.concatenate([delta, self._buffers.view(np.uint8)])


class DeltaEncoder:
    """The sender's side. `initial` holds the initial parameters, without the buffers.

    Unless the receivers `have_initial`, each is sent those parameters once, in float32.
    """

    def __init__(
        self,
        initial: Vector,
        receivers: int,
        step: StepSize,
        have_initial: bool = True,
        routines: Routines = IN_NUMPY,
    ) -> None:
        self.step, self._origin, self._size = step, Origin(initial), len(initial)
        self.references = References(self._origin, receivers, have_initial)
        self._routines = routines

    def encode(self, weights: Vector, step: float | None = None) -> EncodedModel:
        """Round `weights` to the lattice, by default with the current step."""
        step = self.step.value if step is None else step
        point = LatticePoint.nearest(self._origin, weights[: self._size], step)
        return EncodedModel(point, weights[self._size :].copy(), self.references, self._routines)

    def coarsened(
        self,
        model: EncodedModel,
        weights: Vector,
        receivers: Receivers,
        total: float,
        each: float = math.inf,
    ) -> EncodedModel:
        """Encode `weights` more coarsely than `model` until the payloads fit both limits on bytes.

        If no step is coarse enough, the result is the origin, and it still exceeds a limit.
        """
        for count, limit in ((len(receivers), total), (min(1, len(receivers)), each)):
            fixed = model.fixed_bytes(receivers, count)
            while (
                count
                and limit < math.inf
                and model.most_bytes(receivers, count, False) > limit
                and (nbytes := model.most_bytes(receivers, count, True)) > limit
                and model.point.coordinates.any()
            ):
                needed, allowed = (int(amount - fixed) // count for amount in (nbytes, limit))
                step = model.point.step * coarsening(needed, allowed, self._size)
                model = self.encode(weights, step)
        return model

    def observe(self, before: Vector, after: Vector) -> None:
        """Adapt the step to one round's change of the exact model."""
        self.step.observe(self._origin.parameters, before[: self._size], after[: self._size])

    def target_rate(self, weights: Vector, receivers: Receivers, bits: float) -> None:
        """Have a rate-controlled step aim at `bits` per weight for typical `receivers`."""
        sample, versions = _sample(self._size), np.sort(self.references.versions(receivers))
        quantiles = np.arange(1, 2 * _TYPICAL_RECEIVERS, 2)
        typical = versions[len(versions) * quantiles // (2 * _TYPICAL_RECEIVERS)]
        offset = weights[sample] - self._origin.parameters[sample]
        points = map(self.references.point, typical.tolist())
        known = [each.coordinates[sample] * each.step if each else 0 * offset for each in points]
        self.step.target_rate(offset, np.array(known), bits)

    def state(self) -> dict[str, Any]:
        """Return arrays and JSON values, without the initial parameters. Checkpoints store it."""
        return {"holdings": self.references.state(), "step": self.step.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.references.restore(state["holdings"])
        self.step.restore(state["step"])


class MissingReferenceError(Exception):
    """The receiver lacks the delta's reference ("base") or even the origin ("start")."""

    def __init__(self, missing: Literal["base", "start"]) -> None:
        super().__init__(missing)
        self.missing = missing


class ModelCache(Protocol):
    """Where a receiver keeps its references. A cache may lose any of them at any time."""

    def origin(self, digest: bytes) -> Origin | None: ...

    def point(self, origin: Origin, digest: bytes) -> LatticePoint | None: ...

    def keep_origin(self, origin: Origin) -> None: ...

    def keep_point(self, point: LatticePoint) -> None: ...


class DeltaDecoder:
    """A receiver's side. `initial` is its own idea of the initial parameters, which may be wrong.

    Without a `cache` it can decode only deltas from the origin. If the sender is in the
    `same_process`, the decoder takes a payload's word for the point that it carries.
    """

    def __init__(
        self, initial: Vector, cache: ModelCache | None, same_process: bool = False
    ) -> None:
        self._origin, self._cache, self._same_process = Origin(initial), cache, same_process

    def decode(self, payload: Payload, buffers: int = 0) -> Vector:
        """Raises MissingReferenceError, or ValueError if the parameters' bytes are corrupt."""
        code, floats = np.split(payload, [max(0, len(payload) - 4 * buffers)])
        delta = Delta.read(code, len(self._origin.parameters))
        origin, reference = self._origin_of(delta), None
        if delta.reference_digest != origin.digest:
            reference = self._cache.point(origin, delta.reference_digest) if self._cache else None
            if reference is None:
                raise MissingReferenceError("base")
        point = payload.point if self._same_process and isinstance(payload, PointPayload) else None
        point = point or delta.added_to(origin, reference)
        if self._cache:
            self._cache.keep_point(point)
        return np.concatenate([point.parameters(), floats.view(np.float32)])

    def _origin_of(self, delta: Delta) -> Origin:
        if delta.origin:
            self._origin = delta.origin
            if self._cache:
                self._cache.keep_origin(delta.origin)
        elif self._origin.digest != delta.origin_digest:
            if not (cached := self._cache and self._cache.origin(delta.origin_digest)):
                raise MissingReferenceError("start")
            self._origin = cached
        return self._origin


def _sample(size: int) -> slice:
    # An odd stride does not stay in one column of a layer.
    return slice(0, size, size // _SAMPLED_WEIGHTS | 1)


def _entropy(values: NDArray[Any]) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(-(shares * np.log2(shares)).sum())
