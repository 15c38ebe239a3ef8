"""Chooses the steps of a download, and rounds the model with them.

A weight keeps the value that the receivers have until it is off by more than a threshold, and then
moves by whole steps. The sender keeps the exact model, so rounding errors never accumulate, and
later deltas correct the rounding of earlier ones.
"""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedmoo_app.codecs.arrays.rounded import Rounded, RoundedModel, bits_of, narrowed
from fedmoo_app.codecs.arrays.tensors import (
    Floats,
    Record,
    Tensor,
    rms,
    sampled,
    sum_of_squares,
    unit_steps,
)
from fedmoo_app.codecs.entropy import Integers, chunk_slices
from fedmoo_app.codecs.lattice import MAX_COORDINATE, fineness

# A step is this multiple of the model's move. While the receivers' error is far greater than the
# move, the step follows the error, which then halves in each round for about one bit per weight.
STEP_PER_MOVE, _STEP_PER_ERROR = 3.0, 1.5
# A threshold above half a step keeps a weight from flipping between two coordinates.
THRESHOLD = 0.65
# These steps are shares of a tensor's scale: for a new model, and the limits for a delta.
FIRST_STEP, _FINEST_STEP, COARSEST_STEP = 2**-5, 2**-12, 2**-2
# A budget may force steps up to this share.
COARSEST_UNDER_BUDGET = 2**-1
# A tensor that moved by more than this share of its size is a new one.
_FAR = 0.5
# A budget multiplies the steps by one of these.
FACTORS = [2 ** (n / 8) for n in range(-24, 81)]
# The shares of a budget that the first model may take, and that all later downloads may.
FIRST_SHARE, DOWNLOAD_SHARE = 0.3, 0.5
_HEADER_BYTES = 150
# Where the rounding of downloads would stay in the model, the step is this share of the error.
_CAREFUL_STEP = 0.35
# A move undoes the last one if their correlation is below minus this.
_REVERSAL = 0.2
_CAREFUL_MODELS = 4
# Coordinates stay this many times below the coder's limit.
_MARGIN = 4


class Allowance(NamedTuple):
    """The bytes that are left for both directions, and the downloads that they must pay for."""

    nbytes: float
    # Receivers that have no model yet, and the downloads apart from their first ones.
    newcomers: int
    downloads: float


class Forecast(NamedTuple):
    """The expected bytes of a whole model and of a delta, and the squared rounding error."""

    whole: float = 0.0
    delta: float = 0.0
    error: float = 0.0


@dataclass(frozen=True)
class _Rule:
    """How one tensor is rounded. Steps are absolute, and `base` is what the receivers have."""

    tensor: Tensor
    base: Rounded | None
    step: float
    least: float
    most: float

    def apply(self, factor: float, regrid: bool, part: slice) -> tuple[int, Integers]:
        """Return the exponent and the coordinates.

        With `regrid` the lattice becomes as coarse as the step, which loses earlier detail but
        shortens the download of a receiver that has an old model or none.
        """
        step = max(min(factor * self.step, self.most), self.least)
        finest = math.ceil(math.log2(_MARGIN * self.tensor.largest / MAX_COORDINATE))
        exponent = stride = max(round(math.log2(step)), finest)
        if self.base and not regrid:
            exponent = max(min(stride, self.base.exponent or 0), finest)
        target = np.multiply(self.tensor.values(part), 2.0**-exponent, dtype=np.float32)
        if self.base is None:
            return exponent, np.rint(target, out=target).astype(np.int32)
        coordinates = self.base.coordinates(exponent, part)
        error = np.subtract(target, coordinates, dtype=np.float32)
        off = np.flatnonzero(np.abs(error) > THRESHOLD * step * 2.0**-exponent)
        moves = np.rint(error[off] * 2.0 ** (exponent - stride)).astype(np.int32)
        coordinates[off] += moves << (stride - exponent)
        # Pruned weights must be zero for the receivers too.
        coordinates[target == 0] = 0
        return exponent, coordinates


@dataclass
class History:
    """What is known of a model that was sent, for the steps of the next one."""

    # Samples of its exact values, and of the move that led to it.
    samples: dict[str, Floats] = field(default_factory=dict)
    moves: dict[str, Floats] = field(default_factory=dict)
    # The tensors whose replies are not rebuilt on the exact model, as under secure aggregation.
    # Any move of theirs that is not sent is lost for good.
    replaced: set[str] = field(default_factory=set)
    # For how many more models each tensor that jittered gets careful steps.
    jittering: dict[str, int] = field(default_factory=dict)


class Rounding:
    """The ways to round `record`, of which only the tensors in `names` may be changed.

    `base` is the closest model that was sent before, and `past` is its history.
    """

    def __init__(
        self, record: Record, names: Collection[str], base: RoundedModel, past: History
    ) -> None:
        self._record, self._base = record, base
        self._rules: dict[str, _Rule] = {}
        samples = {name: record[name].sample.astype(np.float32) for name in names}
        self.history = history = History(samples, replaced=past.replaced)
        near: dict[str, tuple[Rounded, float]] = {}
        for name in names:
            tensor = record[name]
            if known := base.on_lattice(name, tensor.form.shape):
                history.moves[name] = samples[name] - past.samples[name]
            if known and (move := rms(history.moves[name])) <= _FAR * rms(tensor.sample):
                # Averaging changes the last bits of a frozen tensor.
                near[name] = known, move * (move > 1e-6 * tensor.scale)
            else:
                self._add(name, None, FIRST_STEP * tensor.scale * fineness(tensor.size))
        units = unit_steps([move for _, move in near.values()], [record[n].size for n in near])
        for (name, (known, move)), unit in zip(near.items(), units, strict=True):
            tensor = record[name]
            held, fine = known.values(sampled(tensor.size)), fineness(tensor.size)
            error, coarsest = rms(tensor.sample - held) * fine, COARSEST_STEP * tensor.scale * fine
            if move and _jitters(
                history.moves[name], past.moves.get(name), past.samples[name] - held
            ):
                history.jittering[name] = _CAREFUL_MODELS
            elif past.jittering.get(name, 0) > 1:
                history.jittering[name] = past.jittering[name] - 1
            if move and error and name in past.replaced:
                self._add(name, known, _CAREFUL_STEP * error, most=error, least=0.0)
            elif name in history.jittering:
                self._add(name, known, min(_CAREFUL_STEP * error, coarsest))
            else:
                step = max(STEP_PER_MOVE * unit, _STEP_PER_ERROR * error)
                self._add(name, known, min(step, coarsest))

    def model(self, factor: float = 1.0, regrid: bool = False) -> RoundedModel:
        tensors = {}
        for name, tensor in self._record.items():
            if rule := self._rules.get(name):
                exponent, coordinates = 0, np.empty(tensor.size, np.int32)
                for part in chunk_slices(tensor.size):
                    exponent, coordinates[part] = rule.apply(factor, regrid, part)
                each = Rounded(tensor.form, exponent, narrowed(coordinates))
            else:
                each = Rounded(tensor.form, None, tensor.data)
            # Models share the memory of the tensors that they have in common.
            if each.equals(known := self._base.tensors.get(name)) and known:
                each = each._replace(data=known.data)
            tensors[name] = each
        return RoundedModel(tensors)

    def within(
        self, allowance: Allowance, references: Sequence[RoundedModel]
    ) -> tuple[RoundedModel, Forecast]:
        """Round as finely as the allowance permits, for receivers that have these `references`."""

        def excess(forecast: Forecast) -> float:
            first = allowance.newcomers * forecast.whole
            if not references:
                return first - FIRST_SHARE * allowance.nbytes
            later = allowance.downloads * forecast.delta
            return later - DOWNLOAD_SHARE * (allowance.nbytes - first)

        def finest(regrid: bool) -> tuple[float, Forecast]:
            factor = least_factor(
                lambda each: excess(self._forecast(each, regrid, references)) <= 0,
                # Later deltas refine a first model, so it gains nothing from a generous budget.
                FACTORS if references else FACTORS[FACTORS.index(1) :],
            )
            return factor, self._forecast(factor, regrid, references)

        regrid, (factor, forecast) = False, finest(False)
        if allowance.newcomers or any(each is not self._base for each in references):
            other_factor, other = finest(True)
            ranks = [(max(0.0, excess(each)), each.error) for each in (other, forecast)]
            if regrid := ranks[0] < ranks[1]:
                factor, forecast = other_factor, other
        return self.model(factor, regrid), forecast

    def _add(
        self,
        name: str,
        base: Rounded | None,
        step: float,
        most: float = math.inf,
        least: float = _FINEST_STEP,
    ) -> None:
        tensor = self._record[name]
        most = min(most, COARSEST_UNDER_BUDGET * tensor.scale * fineness(tensor.size))
        least = max(least * tensor.scale, _MARGIN * tensor.largest / MAX_COORDINATE)
        self._rules[name] = _Rule(tensor, base, step, least, most)

    def _forecast(self, factor: float, regrid: bool, known: Sequence[RoundedModel]) -> Forecast:
        whole = delta = float(_HEADER_BYTES)
        error = 0.0
        for name, tensor in self._record.items():
            if not (rule := self._rules.get(name)):
                # Large exact tensors are mostly constant, and then travel only once.
                whole += len(tensor.data)
                exact = Rounded(tensor.form, None, tensor.data)
                is_constant = exact.equals(self._base.tensors.get(name))
                delta += 0 if is_constant else len(tensor.data)
                continue
            part = sampled(tensor.size)
            exponent, coordinates = rule.apply(factor, regrid, part)
            error += tensor.size * rms(coordinates * 2.0**exponent - tensor.sample) ** 2
            bits = bits_of(coordinates)
            whole += bits * tensor.size / 8
            for model in known:
                base = model.on_lattice(name, tensor.form.shape)
                own = bits_of(coordinates - base.coordinates(exponent, part)) if base else bits
                delta += min(bits, own) * tensor.size / 8 / len(known)
        return Forecast(whole, delta if known else 0.0, error)


def least_factor(fits: Callable[[float], bool], factors: Sequence[float] = FACTORS) -> float:
    """Return the first factor that fits, or the last one."""
    return factors[min(bisect.bisect_left(factors, True, key=fits), len(factors) - 1)]


def _jitters(move: Floats, earlier: Floats | None, error: Floats) -> bool:
    """Return whether a move undoes the earlier one, and repeats the receivers' rounding error.

    Clients that converge wherever they start pass that error on. Steps that followed such a move
    would never shrink.
    """
    if earlier is None or not earlier.any():
        return False
    move, earlier = move.astype(float), earlier.astype(float) / rms(earlier.astype(float))
    # The error also lags behind a steady move, so that part of it is left out.
    error = error - earlier * (error * earlier).mean()
    is_reversal = (move * earlier).mean() < -_REVERSAL * rms(move)
    return bool(is_reversal and (move * error).sum() > sum_of_squares(error) / 2)
