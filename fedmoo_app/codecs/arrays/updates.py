"""An upload: the change that a client made to a model, with unbiased stochastic rounding.

The server adds the change to its exact model, and not to the rounded one that the client had, so
the rounding of downloads stays out of the weights. Whatever the client left alone comes back bit
for bit.
"""

import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedmoo_app.codecs.arrays.masks import Cancelling, Noise, is_white
from fedmoo_app.codecs.arrays.payloads import (
    IntegerReader,
    Section,
    is_compressible,
    read_forms,
    write_forms,
)
from fedmoo_app.codecs.arrays.rounding import FIRST_STEP
from fedmoo_app.codecs.arrays.tensors import (
    SMALLEST_MODEL,
    STORAGE,
    Floats,
    Form,
    Record,
    Tensor,
    rms,
    sampled,
    sum_of_squares,
    unit_steps,
)
from fedmoo_app.codecs.entropy import Integers, chunk_slices
from fedmoo_app.codecs.lattice import fineness, round_stochastically, usable_step

# A step is at most this share of the tensor's scale, in a record near the model and in another.
COARSEST_STEP, _COARSEST_FAR_STEP = 2**-2, 2**-4
# Under a budget, a step beyond this share would put spikes into the weights. The change is then
# scaled down instead, as by a lower learning rate.
COARSEST_UNDER_BUDGET = 1.0
# A record that is further than this share of its own size from every model is not near it. It may
# be a delta, a gradient or a model that was fitted afresh.
_FAR = 0.7
# A tensor is a trained version of the model's if it retains this share of it. One that does not,
# and yet has this cosine with it, is the model times a client's share.
_RETAINED, _PARALLEL = 0.6, 0.8
# A tensor with this many times the size of the model's weights is masked, or is a weighted sum.
_OUT_OF_PROPORTION = 4.0
# A model of zeros gives no size to compare with, so its weights are taken to be within these.
_USUAL_SIZES = (2**-7, 1.0)
_SKETCH = 32
# How a tensor travels, unless it is a list of its step and whether it is a change.
_UNCHANGED, _EXACT = 0, 1


class Terms(NamedTuple):
    """What the server asks of the reply. A number that is 0 does not apply."""

    # Steps are this multiple of the change.
    coarseness: float
    # While the replies may have masks that cancel, steps are small beside the model's weights,
    # and the reply has a sketch of the exact change, from which the server can tell.
    cancelling: int = Cancelling.NO
    # The bytes to aim at, and those that the reply must not exceed.
    target: int = 0
    limit: int = 0
    # The norm to which the client may have clipped its update. Rounding does not lengthen such an
    # update, since a privacy guarantee may rest on that bound.
    clip: float = 0.0
    # Patterns for the names of arrays that must not be rounded.
    exact: Sequence[str] = ()
    # 1 if the reply must have a payload, which shows that the client understood the request.
    confirm: int = 0


class Received(NamedTuple):
    """A model as the client decoded it, and the names of the tensors that were rounded."""

    record: Record
    rounded: Collection[str]


@dataclass
class _Change:
    """`base` minus `tensor`, or else the tensor itself."""

    tensor: Tensor
    base: Tensor | None
    scale: float
    step: float = 0.0
    # The greatest step whose error the weights could bear, if the change were all mask.
    bearable: float = math.inf

    def __post_init__(self) -> None:
        self.squares = self.largest = 0.0
        for values in map(self.values, chunk_slices(self.tensor.size)):
            self.squares += sum_of_squares(values)
            self.largest = max(self.largest, float(values.max()), -float(values.min()))
        self.sizes = np.abs(self.values(sampled(self.tensor.size)))

    def values(self, part: slice) -> Floats:
        values = self.tensor.values(part)
        if self.base:
            values = self.base.values(part) - values
        return values.astype(np.float32, copy=False)

    def steps(self, factor: float) -> tuple[float, float]:
        """Return the step to round with, and the step to decode with."""
        coarsest = COARSEST_UNDER_BUDGET * self.scale * fineness(self.tensor.size)
        step, coarsest = (usable_step(x, self.largest) for x in (factor * self.step, coarsest))
        may_shrink = self.base is not None and self.tensor.size >= SMALLEST_MODEL
        return step if may_shrink else min(step, coarsest), min(step, coarsest)


class Update:
    """One record of a reply. The tensors in `exact` are never rounded.

    `is_alone` says that no other record of the reply has a model's shapes.
    """

    def __init__(
        self,
        record: Record,
        models: Mapping[str, Received],
        exact: Collection[str],
        terms: Terms,
        is_alone: bool,
    ) -> None:
        self._record, clip = record, terms.clip
        self._source, is_near = _closest(record, models)
        model = models[self._source] if self._source is not None else Received({}, ())
        self._known = {name: each.form for name, each in model.record.items()}
        bases = _counterparts(record, model.record)
        self._unchanged = {name for name, base in bases.items() if _is_same(record[name], base)}
        self._sketch = _sketch(record, bases) if terms.cancelling else []
        self._is_alone = is_alone
        overall = _overall_size(model.record)
        bases = {
            name: base
            for name, base in bases.items()
            if name not in {*self._unchanged, *exact} and _are_in_range(record[name], base)
        }
        distance = _distance(record, bases) if clip > 0 else math.inf
        is_bounded = distance <= 1.001 * clip
        # Arrays of 16 bits are too coarse for a clipped change to have exactly the norm.
        self._keeps_norm = clip > 0 and (
            distance <= 2 * clip or _distance(record, dict.fromkeys(bases)) <= 2 * clip
        )
        self._changes: dict[str, _Change] = {}
        for name, base in bases.items():
            tensor = record[name]
            if is_bounded and name in model.rounded:
                self._changes[name] = _Change(tensor, base, base.scale)
            elif tensor.is_weights and (
                is_bounded or _bears_rounding(tensor, base, overall, is_near, is_alone)
            ):
                if not (is_bounded or is_near or _retains(tensor.sample, base.sample)):
                    self._changes[name] = _Change(tensor, None, _whole_scale(tensor, base))
                elif not _is_newly_pruned(tensor, base):
                    self._changes[name] = _Change(tensor, base, tensor.scale)
        changes = list(self._changes.values())
        sizes = [each.tensor.size for each in changes]
        units = unit_steps([math.sqrt(c.squares / c.tensor.size) for c in changes], sizes)
        for (name, change), unit in zip(self._changes.items(), units, strict=True):
            coarsest = (
                COARSEST_STEP if is_near or is_bounded else _COARSEST_FAR_STEP
            ) * change.scale
            fine = fineness(change.tensor.size)
            if terms.cancelling:
                size = bases[name].scale or min(change.scale, overall or _USUAL_SIZES[0])
                change.bearable = FIRST_STEP * size * fine
            change.step = min(terms.coarseness * unit, coarsest * fine, change.bearable)
        # A change within its clipping norm has no mask.
        self.is_white = (
            bool(self._sketch) and not self._keeps_norm and _are_white(self._changes, bases)
        )
        self._exact = [
            tensor.data
            for name, tensor in record.items()
            if name not in self._changes and name not in self._unchanged
        ]

    @property
    def gains(self) -> bool:
        """Whether the record is any shorter when it is coded, or the server needs its sketch.

        A mask that is large enough to travel exactly may cancel the small ones of other clients.
        """
        is_needed = self._sketch and self._is_alone
        return bool(self._changes or self._unchanged or is_needed) or is_compressible(self._exact)

    @property
    def exact_bytes(self) -> int:
        return sum(map(len, self._exact))

    def rounded_bytes(self, factor: float) -> float:
        """Estimate the length of the code, if the steps are multiplied by `factor`."""
        bits = 0.0
        for change in self._changes.values():
            levels = change.sizes / np.float32(change.steps(factor)[0])
            if mean := float(levels.mean()):
                # This is the entropy of geometric magnitudes, and a sign for each that is not 0.
                each = (1 + mean) * math.log2(1 + mean) - mean * math.log2(mean)
                bits += change.tensor.size * (each + float(levels.clip(max=1).mean()))
        return bits / 8

    def section(self, factor: float) -> Section:
        modes: dict[str, Any] = {
            name: _UNCHANGED if name in self._unchanged else _EXACT for name in self._record
        }
        # The seed is the update itself, so runs repeat and clients round independently.
        seed = [zlib.crc32(change.sizes.data) for change in self._changes.values()]
        rng = np.random.default_rng(seed)

        def integers() -> Iterator[Integers]:
            for name, change in self._changes.items():
                (step, decoded_step), squares = change.steps(factor), 0.0
                step = _short(step)
                for part in chunk_slices(change.tensor.size):
                    for piece in round_stochastically(change.values(part), step, rng):
                        squares += sum_of_squares(piece.astype(float)) if self._keeps_norm else 0
                        yield piece
                if squares:
                    decoded_step = min(decoded_step, math.sqrt(change.squares / squares))
                modes[name] = [_short(decoded_step), int(change.base is not None)]

        section = Section.of(None, self._exact, integers())
        forms = write_forms({name: each.form for name, each in self._record.items()}, self._known)
        header: list[Any] = [self._source, forms, list(modes.values()), self._sketch]
        if self.is_white:
            is_coarse = any(factor * each.step > each.bearable for each in self._changes.values())
            header.append(Noise.WHITE_AND_COARSE if is_coarse else Noise.WHITE)
        return section._replace(header=header)


def rebuild(section: Section, models: Mapping[str, Record]) -> dict[str, Tensor]:
    """Decode an update against the exact `models` that the client was sent."""
    source, entries, modes, *_ = section.header
    model = {} if source is None else models[source]
    forms = read_forms(entries, {name: each.form for name, each in model.items()})
    listed = list(zip(forms.items(), modes, strict=True))
    total = sum(model[name].size for (name, _), mode in listed if isinstance(mode, list))
    exact, integers, record = section.exact_tensors(), IntegerReader(section, total), {}
    for (name, form), mode in listed:
        if mode == _EXACT:
            record[name] = Tensor(form, next(exact))
            if form.kind and len(record[name].data.view(STORAGE[form.kind])) != record[name].size:
                raise ValueError(f"the array {name!r} has the wrong length")
        elif not _corresponds(form, model[name].form):
            raise ValueError(f"the array {name!r} does not match the model")
        elif mode == _UNCHANGED:
            record[name] = model[name].converted(form)
        else:
            record[name] = Tensor.of(form, _decoded(integers, model[name], *mode))
    return record


def described(
    section: Section, record: Record
) -> tuple[str | None, set[str], Floats | None, Noise]:
    """Return an update's model, its inexact tensors, any sketch, and whether it is white noise."""
    source, _, modes, sketch, *noise = section.header
    coded = {name for name, mode in zip(record, modes, strict=True) if mode != _EXACT}
    values = np.array(sketch, float)
    if values.shape != (_SKETCH,) or not np.abs(values).max() < 1e30:
        return source, coded, None, Noise.NONE
    return source, coded, values, Noise(noise[0]) if noise else Noise.NONE


def has_shapes_of(record: Record, models: Mapping[str, Received]) -> bool:
    return _closest(record, models)[0] is not None


def _decoded(
    integers: IntegerReader, base: Tensor, step: float, is_change: int
) -> Iterator[tuple[slice, Floats]]:
    if not 0 <= step < 1e30:
        raise ValueError("a step is out of range")
    for part, piece in integers.read(base.size):
        values = piece.astype(np.float32)
        values *= np.float32(step)
        # Subtracting a change of 0 keeps even the sign of a zero.
        yield part, base.values(part) - values if is_change else values


def _closest(record: Record, models: Mapping[str, Received]) -> tuple[str | None, bool]:
    """Return the model that shares the most with `record`, and whether it is near enough."""
    ranks = []
    for source, model in models.items():
        shared = own = apart = 0.0
        for name, base in _counterparts(record, model.record).items():
            tensor = record[name]
            shared += tensor.size
            if tensor.size and tensor.is_weights and base.is_in_range:
                own += tensor.size * rms(tensor.sample) ** 2
                apart += tensor.size * rms(tensor.sample - base.sample) ** 2
        if shared:
            ranks.append((-shared, apart, source, apart <= _FAR**2 * own))
    return min(ranks)[2:] if ranks else (None, False)


def _bears_rounding(
    tensor: Tensor, base: Tensor, overall: float, is_near: bool, is_alone: bool
) -> bool:
    """Return whether a tensor is trained weights, or else the reply's only delta or gradient.

    Other things have a model's shapes too. The errors of masked or weighted models would be far
    greater than the update, and those of control variates would add up on the server for good.
    """
    own, old = rms(tensor.sample), rms(base.sample)
    if own > _OUT_OF_PROPORTION * (max(old, overall) or _USUAL_SIZES[1]):
        return False
    if _retains(tensor.sample, base.sample) or (is_near and not old):
        return True
    is_share = (tensor.sample * base.sample).mean() > _PARALLEL * own * old
    return is_alone and not (is_near or is_share)


def _are_white(changes: Mapping[str, _Change], bases: Mapping[str, Tensor]) -> bool:
    """Judge by most of the change. In a small tensor, such as a bias, no structure shows."""
    large = {
        n: each for n, each in changes.items() if each.tensor.size >= SMALLEST_MODEL
    } or changes
    white = sum(each.squares for name, each in large.items() if is_white(each.values, bases[name]))
    return 2 * white > sum(each.squares for each in large.values())


def _retains(values: Floats, base: Floats) -> bool:
    return bool((values * base).sum() > _RETAINED * sum_of_squares(base))


def _overall_size(model: Record) -> float:
    weights = [each for each in model.values() if each.is_weights]
    squares = sum(each.size * rms(each.sample) ** 2 for each in weights)
    return math.sqrt(squares / (sum(each.size for each in weights) or 1))


def _sketch(record: Record, bases: Mapping[str, Tensor]) -> list[float]:
    """Project a sample of the change to a few numbers, in the same way on every client."""
    names = [name for name, base in bases.items() if _are_in_range(record[name], base)]
    if not names:
        return []
    values, old = (np.concatenate([each[n].sample for n in names]) for each in (record, bases))
    values = np.pad(values - old * _retains(values, old), (0, -len(values) % _SKETCH))
    signs = np.where(np.random.PCG64(0).random_raw(len(values)) & 1, 1, -1)
    return [float(f"{each:.4g}") for each in (values * signs).reshape(-1, _SKETCH).sum(axis=0)]


def _whole_scale(tensor: Tensor, base: Tensor) -> float:
    """A tensor that is far smaller than the model's is a delta, whose error counts against that."""
    is_delta = rms(tensor.sample) < rms(base.sample) / 4
    return max(tensor.scale, 4 * base.scale * is_delta)


def _counterparts(record: Record, model: Record) -> dict[str, Tensor]:
    return {
        name: model[name]
        for name, tensor in record.items()
        if name in model and _corresponds(tensor.form, model[name].form)
    }


def _corresponds(form: Form, other: Form) -> bool:
    return form.shape == other.shape and bool(form.kind) == bool(other.kind)


def _is_same(tensor: Tensor, base: Tensor) -> bool:
    if tensor.form.kind != base.form.kind and not base.is_in_range:
        return False
    data = base.converted(tensor.form).data
    return len(data) == len(tensor.data) and all(
        np.array_equal(tensor.data[part], data[part]) for part in chunk_slices(len(data))
    )


def _are_in_range(tensor: Tensor, base: Tensor) -> bool:
    return tensor.size > 0 and tensor.is_in_range and base.is_in_range


def _is_newly_pruned(tensor: Tensor, base: Tensor) -> bool:
    """A strategy may take zeros for a mask, and a rounded change would not restore them."""
    return bool(((tensor.sample == 0) & (base.sample != 0)).mean() > 0.01)


def _distance(record: Record, bases: Mapping[str, Tensor | None]) -> float:
    return math.sqrt(sum(_Change(record[name], base, 0).squares for name, base in bases.items()))


def _short(step: float) -> float:
    """Round a step down to three digits, which keeps the header short."""
    if not step:
        return 0.0
    power = math.floor(math.log10(step)) - 2
    return float(f"{math.floor(step / 10.0**power)}e{power}")
