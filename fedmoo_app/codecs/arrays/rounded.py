"""A model as its receivers have it, and the delta between two such models.

A rounded tensor is integer coordinates times a power of two. Deltas are therefore exact, whichever
steps led from one model to the other, and every receiver gets the same model from any reference.
A model is named by a hash, which the receiver checks.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.arrays.payloads import IntegerReader, Section, read_forms, write_forms
from fedmoo_app.codecs.arrays.tensors import Form, Tensor, sampled
from fedmoo_app.codecs.entropy import Integers, chunk_slices
from fedmoo_app.codecs.lattice import MAX_COORDINATE, likely_bits

# How a tensor travels, unless it is a list of its exponent, a shift and whether it is a delta.
_UNCHANGED, _EXACT = 0, 1


class Rounded(NamedTuple):
    """`data` times 2 ** `exponent`. Without an exponent, `data` holds the tensor's exact bytes."""

    form: Form
    exponent: int | None
    data: NDArray[Any]

    def tensor(self) -> Tensor:
        if self.exponent is None:
            return Tensor(self.form, self.data)
        return Tensor.of(self.form, ((p, self.values(p)) for p in chunk_slices(len(self.data))))

    def values(self, part: slice) -> NDArray[np.float32]:
        unit = np.float32(2.0 ** (self.exponent or 0))
        return np.asarray(np.multiply(self.data[part], unit, dtype=np.float32))

    def coordinates(self, exponent: int, part: slice) -> Integers:
        """Return the nearest coordinates on the lattice of another exponent."""
        if exponent == self.exponent:
            return self.data[part].astype(np.int32)
        scaled = np.rint(self.data[part] * 2.0 ** ((self.exponent or 0) - exponent))
        return np.asarray(scaled.clip(-MAX_COORDINATE, MAX_COORDINATE), np.int32)

    def equals(self, other: "Rounded | None") -> bool:
        return (
            other is not None
            and self.exponent == other.exponent
            and (self.data is other.data or np.array_equal(self.data, other.data))
        )


@dataclass(frozen=True, eq=False)
class RoundedModel:
    tensors: dict[str, Rounded]

    @cached_property
    def forms(self) -> dict[str, Form]:
        return {name: each.form for name, each in self.tensors.items()}

    @cached_property
    def nbytes(self) -> int:
        return sum(each.data.nbytes for each in self.tensors.values())

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self._index)
        for each in self.tensors.values():
            digest.update(each.data.data)
        return digest.hexdigest()[:16]

    def on_lattice(self, name: str, shape: tuple[int, ...]) -> Rounded | None:
        """Return the tensor of this name, if a rounded tensor of `shape` can refer to it."""
        found = self.tensors.get(name)
        return found if found and found.exponent is not None and found.form.shape == shape else None

    def to_bytes(self) -> bytes:
        pieces: list[Any] = [len(self._index).to_bytes(8, "little"), self._index]
        for each in self.tensors.values():
            pieces += [each.data.data, bytes(-each.data.nbytes % 8)]
        return b"".join(pieces)

    @classmethod
    def from_bytes(cls, data: bytes) -> "RoundedModel":
        start, tensors = 8 + int.from_bytes(data[:8], "little"), {}
        for name, (kind, shape, label), exponent, dtype, count in json.loads(data[8:start]):
            values = np.frombuffer(data, dtype, count, start)
            tensors[name] = Rounded(Form(kind, tuple(shape), label), exponent, values)
            start += values.nbytes + -values.nbytes % 8
        return cls(tensors)

    def delta_from(self, reference: "RoundedModel | None") -> Section:
        """Without a reference, this is the whole model."""
        known = reference or NOTHING
        modes: list[Any] = []
        exact, coded = [], []
        for name, each in self.tensors.items():
            if each.equals(known.tensors.get(name)):
                modes.append(_UNCHANGED)
            elif each.exponent is None:
                modes.append(_EXACT)
                exact.append(each.data)
            else:
                base, part = known.on_lattice(name, each.form.shape), sampled(len(each.data))
                if base and bits_of(_minus(each, base, part)) > bits_of(_minus(each, None, part)):
                    base = None
                parts = chunk_slices(len(each.data))
                shift = min(_common_shift(_minus(each, base, part)) for part in parts)
                modes.append([each.exponent, shift, int(base is not None)])
                coded.append((each, base, shift))
        header = [reference and reference.digest, self.digest]
        header += [write_forms(self.forms, known.forms), modes]  # type: ignore[list-item]
        integers = (
            _minus(each, base, part) >> shift
            for each, base, shift in coded
            for part in chunk_slices(len(each.data))
        )
        return Section.of(header, exact, integers)

    def plus(self, delta: Section) -> "RoundedModel":
        """Raises ValueError unless the result is the sender's model."""
        _, digest, entries, modes = delta.header
        listed = list(zip(read_forms(entries, self.forms).items(), modes, strict=True))
        total = sum(math.prod(form.shape) for (_, form), mode in listed if isinstance(mode, list))
        exact, integers, tensors = delta.exact_tensors(), IntegerReader(delta, total), {}
        for (name, form), mode in listed:
            if mode == _UNCHANGED:
                tensors[name] = self.tensors[name]._replace(form=form)
            elif mode == _EXACT:
                tensors[name] = Rounded(form, None, next(exact))
            else:
                exponent, shift, is_delta = mode
                coordinates = np.empty(math.prod(form.shape), np.int32)
                for part, piece in integers.read(len(coordinates)):
                    known = self.tensors[name].coordinates(exponent, part) if is_delta else 0
                    np.add(piece << shift, known, out=coordinates[part])
                tensors[name] = Rounded(form, exponent, narrowed(coordinates))
        if (model := RoundedModel(tensors)).digest != digest:
            raise ValueError("it does not match its hash")
        return model

    @cached_property
    def _index(self) -> bytes:
        index = [
            [name, each.form, each.exponent, each.data.dtype.str, len(each.data)]
            for name, each in self.tensors.items()
        ]
        text = json.dumps(index).encode()
        return text + b" " * (-len(text) % 8)


NOTHING = RoundedModel({})


def narrowed(coordinates: Integers) -> NDArray[Any]:
    largest = max(int(coordinates.max()), -int(coordinates.min()))
    return coordinates.astype(np.min_scalar_type(-1 - largest).newbyteorder("<"), copy=False)


def bits_of(integers: Integers) -> float:
    """Estimate the bits that each of these takes in a delta."""
    return likely_bits(np.abs(integers) >> _common_shift(integers))


def _minus(tensor: Rounded, base: Rounded | None, part: slice) -> Integers:
    if base is None:
        return tensor.data[part].astype(np.int32)
    known = base.coordinates(tensor.exponent or 0, part)
    return np.asarray(np.subtract(tensor.data[part], known, out=known))


def _common_shift(integers: Integers) -> int:
    """Return the exponent of the greatest power of two that divides them all."""
    bits = int(np.bitwise_or.reduce(integers)) | 1 << 24
    return (bits & -bits).bit_length() - 1
