"""A run's classes, features and scaling, estimated from noised statistics alone.

Histograms over powers of two find each channel's range without a prior bound, as in Karwa and
Vadhan (2018). The mean of the values clipped to that range follows, and then their mean absolute
deviation. What each step costs depends only on public counts.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import counted, listed
from fedmoo_app.data.readers.cells import MISSING, TEXT, is_missing
from fedmoo_app.data.sites.agreement import PRESUMED_CLASSES, in_natural_order
from fedmoo_app.data.tables.features import feature_name
from fedmoo_app.data.tables.spellings import merged_counts
from fedmoo_app.data.tables.typed_table import is_gap_word, limit_in
from fedmoo_app.data.tags import in_tag_order
from fedmoo_app.privacy.accounting import noise_for_one_step
from fedmoo_app.privacy.statistics import COUNTER, EXPONENTS, GAP, ZERO, deviation_of
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.protocol.statistics import Answer, Channel, Query
from fedmoo_app.records.schema import UNSCALED_KINDS, NoisedSchema, Schema

# Of delta, for the thresholds of names.
_DELTA_SHARE = 0.05
# Shares of the budget in 1 / multiplier^2: the least and the most. Small data get the most.
_CLASSES_SHARES, _COLUMNS_SHARES, _CHANNELS_SHARES = (0.04, 0.45), (0.06, 0.3), (0.01, 0.3)
_MOST_IN_ALL = 0.6
# The share grows until the data are so many times the noise.
_CLASSES_MARGIN, _CHANNELS_MARGIN = 40, 50
_BY_STEP = {"histogram": 0.4, "mean": 0.3, "deviation": 0.3}
# In deviations of the noise: what shows a range, a bin beside it, and a bin anywhere.
_PEAK, _NEAR, _FAR = 3.8, 2.3, 4.5
# With more columns than this, one whose range is hidden is taken to be like the others.
_MOST_UNLIKE_COLUMNS = 50
# Below this, noise would decide how much a rare category weighs.
_INDICATOR_DEVIATION = 0.5
# The run is refused if more of its samples than this are in classes that the noise hides.
_MOST_STRANGERS = 0.25
_HIDDEN_CLASSES = "the classes, unless label-map names them"
_REMEDY = "Raise epsilon, or set schema-from to a public or made-up dataset in the same form"

Range = tuple[float, float]


@dataclass(frozen=True)
class Holders:
    """Whoever holds the data. `ask` returns their noised and added answers, one for each query.

    They have `units` samples or clients, the `largest` holder the most, and `noise_sources` of
    them add noise. `fit` says whether a schema has the labels that this process has seen.
    """

    ask: Callable[[Sequence[Query]], list[Answer]]
    fit: Callable[[Schema], bool]
    units: int
    largest: int
    noise_sources: int = 1


@dataclass(frozen=True)
class Needs:
    """What the model takes from the data, beside the classes and the scaling."""

    vocabulary: bool = False
    # It scales pixels itself, given the value of white.
    white: bool = False
    # A public dataset's.
    classes: tuple[str, ...] = ()
    # Those that the run's own keys name, and that are therefore no secret.
    named_classes: Collection[str] = ()
    # Their categories keep every spelling.
    kept_columns: Collection[str] = ()


@dataclass
class _Found:
    """Of one channel. Its shares are of all units."""

    channel: Channel
    range: Range | None = None
    categories: dict[str, float] = field(default_factory=dict)
    gaps: float = 0.0
    is_sparse: bool = False
    counts_rows: bool = False
    mean: float = 0.0
    std: float = 1.0


def noised_schema(
    layout: Schema, holders: Holders, needs: Needs, terms: Terms, run: str
) -> NoisedSchema:
    """Of `layout`, only the kinds, the shapes and the names of the columns are used."""
    return _Estimator(layout, holders, needs, terms, run).estimate()


class _Estimator:
    def __init__(
        self, layout: Schema, holders: Holders, needs: Needs, terms: Terms, run: str
    ) -> None:
        self._layout, self._holders, self._needs, self._terms = layout, holders, needs, terms
        self._run, self._warnings, self._asked = run, list[str](), list[Query]()
        self._inputs, self._targets = _channels(layout, needs)
        self._names, self._presumes = self._name_channel(), False
        self._noise = noise_for_one_step(terms.epsilon, terms.delta * (1 - _DELTA_SHARE))
        self._names_share, self._share = self._shares()

    def estimate(self) -> NoisedSchema:
        names, inputs, targets = self._histograms()
        fields = self._target_names(names)
        self._fill_hidden_ranges(inputs, targets)
        scaled = [] if self._needs.white or self._needs.vocabulary else inputs
        self._moments([each for each in (*scaled, *targets) if each.range], fields)
        fields |= self._input_fields(inputs)
        if due := len(self._layout.target_mean):
            moments = [(each.mean, each.std) for each in targets] or [(0.5, 0.5)] * due
            fields["target_mean"], fields["target_std"] = zip(*moments, strict=True)
        return NoisedSchema(
            run=self._run,
            data=self._layout.changed(**fields),
            precision=math.fsum(query.noise_multiplier**-2 for query in self._asked),
            delta=math.fsum(query.delta for query in self._asked),
            warnings=tuple(self._warnings),
        )

    def _name_channel(self) -> tuple[Channel, ...]:
        kind = self._layout.target_kind
        if kind in ("class", "tag") and not self._needs.classes:
            return (Channel("class"),)
        return (Channel("level"),) if kind == "whole" else ()

    def _shares(self) -> tuple[float, float]:
        holders, count = self._holders, len(self._inputs) + len(self._targets)
        names = np.clip(_CLASSES_MARGIN * self._noise / holders.largest, *_CLASSES_SHARES)
        names *= bool(self._names)
        spread = self._noise * math.sqrt(count * holders.noise_sources) / holders.units
        bounds = _COLUMNS_SHARES if self._layout.feature_names else _CHANNELS_SHARES
        share = np.clip((_CHANNELS_MARGIN * spread) ** 2, *bounds)
        return float(names), float(min(share, _MOST_IN_ALL - names))

    def _query(
        self, kind: Literal["histogram", "mean", "deviation"], channels: Sequence[Channel]
    ) -> Query:
        noise = self._noise / math.sqrt(self._share * _BY_STEP[kind])
        return Query(self._run, kind, tuple(channels), noise)

    def _ask(self, *queries: Query) -> list[Answer]:
        asked = [query for query in queries if query.channels]
        self._asked += asked
        answers = iter(self._holders.ask(asked) if asked else ())
        return [next(answers) if query.channels else Answer([], [], 1) for query in queries]

    def _deviation(self, query: Query) -> float:
        return deviation_of(query) * math.sqrt(self._holders.noise_sources)

    def _histograms(self) -> tuple[list[str], list[_Found], list[_Found]]:
        has_text = bool(self._inputs and self._layout.feature_names)
        delta = self._terms.delta * _DELTA_SHARE / max(1, has_text + len(self._names))
        noise = self._noise / math.sqrt(self._names_share or 1)
        query = self._query("histogram", (*self._inputs, *self._targets))
        names, values = self._ask(
            Query(self._run, "histogram", self._names, noise, delta),
            replace(query, delta=delta * has_text),
        )
        is_image = self._layout.input_kind == "image"
        found = [
            _read_histogram(
                channel,
                np.array(bins),
                own if channel.key in self._needs.kept_columns else merged_counts(own),
                self._deviation(query),
                is_image and channel.source == "input",
            )
            for channel, bins, own in zip(query.channels, values.sums, values.names, strict=True)
        ]
        boundary = len(self._inputs)
        merged = [merged_counts(own, self._needs.named_classes) for own in names.names]
        return [name for own in merged for name in own], found[:boundary], found[boundary:]

    def _target_names(self, names: list[str]) -> dict[str, Any]:
        kind = self._layout.target_kind
        if kind == "whole":
            levels = [int(name) for name in names if name.isdecimal() and len(name) < 10]
            if not levels:
                raise self._too_few("which targets there are")
            return {"target_levels": max(*levels, 1) + 1}
        if kind == "tag":
            if len(tags := in_tag_order([*names, *self._needs.named_classes])) < 2:
                raise self._too_few("which tags there are")
            return {"tag_names": tags}
        if kind != "class":
            return {}
        classes = self._needs.classes or in_natural_order({*names, *self._needs.named_classes})
        if len(classes) < 2:
            presumed = self._layout.changed(class_names=PRESUMED_CLASSES)
            if not (set(classes) <= set(PRESUMED_CLASSES) and self._holders.fit(presumed)):
                raise self._too_few(_HIDDEN_CLASSES)
            classes, self._presumes = PRESUMED_CLASSES, True
            self._warnings.append(
                "The noise hides a class, so the run takes the classes 0 and 1, and uses no row "
                "with another label. If there are others, name them with label-map."
            )
        return {"class_names": classes[: limits.CLASSES]}

    def _fill_hidden_ranges(self, inputs: list[_Found], targets: list[_Found]) -> None:
        """Too wide a range only shrinks a feature. Too narrow a one would let it swamp the rest."""
        if not all(each.range for each in targets):
            raise self._too_few("the size of the targets")
        if self._needs.vocabulary and not inputs[0].range:
            raise self._too_few("how high the token ids go")
        ranges = [each.range for each in inputs if each.range]
        widest = (min(min(ranges)[0], 0), max(high for _, high in ranges)) if ranges else None
        if not widest and self._layout.input_kind == "image":
            widest = 0, 256
        if len(inputs) > _MOST_UNLIKE_COLUMNS or not self._layout.feature_names:
            for each in inputs:
                if not (each.range or each.categories or each.counts_rows):
                    each.range = widest

    def _moments(self, found: list[_Found], fields: dict[str, Any]) -> None:
        classes = fields.get("class_names", ())
        spans = [_spanning(each) for each in found]
        gappy = [each for each in found if each.gaps and each.channel.source == "input"]
        extra = [Channel("filled", each.channel.key) for each in gappy]
        extra += [Channel("stranger")] * bool(classes and self._names)
        query = replace(self._query("mean", (*spans, *extra)), classes=classes)
        (answer,) = self._ask(query)
        sums, units, error = (
            iter(own for (own,) in answer.sums),
            answer.units,
            self._deviation(query),
        )
        means = [next(sums) for _ in found]
        filled = {each.channel: max((units + next(sums)) / 2, 2 * error) for each in gappy}
        sizes = [min(units, filled.get(each.channel, units)) for each in found]
        strangers = (units + next(sums, -units)) / 2
        if strangers > max((_NEAR if self._presumes else _FAR) * error, _MOST_STRANGERS * units):
            raise self._too_few(_HIDDEN_CLASSES)
        if strangers > max(_PEAK * error, 0.01 * units):
            self._warnings.append(
                f"About {min(1, strangers / units):.0%} of the samples belong to classes that are "
                f"too rare to name at this epsilon. They neither train nor score. {_REMEDY}."
            )
        for each, span, mean, size in zip(found, spans, means, sizes, strict=True):
            each.mean = span.centre + span.radius * float(np.clip(mean / size, -1, 1))
        around = [replace(s, centre=each.mean) for s, each in zip(spans, found, strict=True)]
        (answer,) = self._ask(query := self._query("deviation", around))
        for each, span, (total,), size in zip(found, spans, answer.sums, sizes, strict=True):
            # One error more than was found, as too small a deviation does the greater harm.
            share = float(np.clip((1 + total / size) / 2, 0, 1)) + self._deviation(query) / size / 2
            # The root of the mean square, were the values mostly 0, or else normal.
            each.std = span.radius * (math.sqrt(share) if each.is_sparse else 1.25 * share)

    def _input_fields(self, inputs: list[_Found]) -> dict[str, Any]:
        layout, width = self._layout, self._layout.input_shape[0]
        fields: dict[str, Any] = {"mean": [0.0] * width, "std": [1.0] * width}
        high = max((each.range[1] for each in inputs if each.range), default=0)
        if layout.input_kind == "tokens":
            return fields | {"vocabulary": int(high) + 1}
        if self._needs.white:
            return fields | {
                "std": [1.0 if high <= 2 else 255.0 if high <= 512 else 65535.0] * width
            }
        if not inputs:
            return fields
        features = self._features(inputs) if layout.feature_names else {}
        if features:
            mean, std = np.array(list(features.values()), np.float32).T.tolist()
            names = tuple(features)
            return {"feature_names": names, "input_shape": (len(names),), "mean": mean, "std": std}
        if not all(each.range for each in inputs):
            self._warnings.append(
                f"The noise hides the size of the inputs, so they are not scaled. {_REMEDY}."
            )
        mean, std = np.array([(each.mean, each.std) for each in inputs], np.float32).T.tolist()
        return {"mean": mean, "std": std}

    def _features(self, inputs: list[_Found]) -> dict[str, Range]:
        """A table's, each with its mean and deviation."""
        features: dict[str, Range] = {}
        for each in inputs:
            column, shares = str(each.channel.key), dict(each.categories)
            if each.range:
                features[column] = each.mean, each.std
            shares |= {MISSING: each.gaps} if each.gaps and (each.range or shares) else {}
            for name in sorted(shares):
                features[feature_name(column, name)] = shares[name], _INDICATOR_DEVIATION
        hidden = [
            f'"{each.channel.key}"'
            for each in inputs
            if not (each.range or each.categories or each.counts_rows)
        ]
        if features and hidden:
            self._warnings.append(
                f"The model does not use {listed(hidden, 10)}: no value or range there stands out "
                f"from the noise. {_REMEDY}."
            )
        return features

    def _too_few(self, what: str) -> SettingError:
        terms = self._terms
        units = counted(self._holders.units, terms.privacy)
        problem = f"{units} are too few for it: its noise hides {what}. {_REMEDY}"
        if terms.privacy == "client":
            problem += (
                ". With few clients, privacy=sample suits better. A client names only what it has "
                "min-category-rows of"
            )
        return SettingError("epsilon", terms.epsilon, problem, min(1000, 4 * terms.epsilon))


def _channels(layout: Schema, needs: Needs) -> tuple[list[Channel], list[Channel]]:
    """Those of the inputs, and those of the targets."""
    keys: Sequence[str | int] = layout.feature_names or range(layout.input_shape[0])
    inputs = [] if layout.input_kind in UNSCALED_KINDS else [Channel("input", key) for key in keys]
    count = len(layout.target_mean) * (layout.target_kind != "flag")
    targets = [Channel("target", position) for position in range(count)]
    return [Channel("highest id")] if needs.vocabulary else inputs, targets


def _spanning(found: _Found) -> Channel:
    assert found.range is not None
    low, high = found.range
    return replace(found.channel, centre=(low + high) / 2, radius=(high - low) / 2)


def _read_histogram(
    channel: Channel, bins: np.ndarray, names: dict[str, float], deviation: float, is_image: bool
) -> _Found:
    # Beside a clear peak, a faint bin is more likely noise, and would hold little anyway.
    near = float(np.clip(0.1 * bins.max() / deviation, _NEAR, _FAR))
    occupied = _occupied(bins / deviation, near, is_image)
    numbers, zeros = float(bins[:ZERO][occupied.ravel()].sum()), 0.0
    if bins[ZERO] > (near if occupied.any() else _FAR) * deviation:
        zeros = float(bins[ZERO])
    if numbers and names:
        marks = is_missing(np.array(list(names), TEXT), among_numbers=True)
        marks |= [bool(limit_in(name)) or is_gap_word(name) for name in names]
        names = {
            name: own for (name, own), mark in zip(names.items(), marks, strict=True) if not mark
        }
    gaps, text = float(bins[GAP] * (bins[GAP] > _PEAK * deviation)), math.fsum(names.values())
    if bins[COUNTER] > max(_FAR * deviation, numbers + zeros + text):
        return _Found(channel, counts_rows=True)
    found = _Found(channel, gaps=gaps / (gaps + numbers + zeros + text or 1))
    if text > numbers + zeros:
        common = sorted(names, key=lambda name: -names[name])[: limits.CATEGORIES]
        found.categories = {name: names[name] / (text + gaps) for name in common if name != MISSING}
    elif numbers:
        signs, places = occupied.nonzero()
        outer = (2 * signs - 1) * 2.0 ** EXPONENTS[places]
        edges = np.concatenate([outer, outer / 2, [0] * bool(zeros)])
        found.range, found.is_sparse = (float(edges.min()), float(edges.max())), zeros > numbers
    return found


def _occupied(bins: np.ndarray, near: float, is_image: bool) -> np.ndarray:
    """Signs x exponents: the bins that hold values, given all in deviations of their noise."""
    sides = bins[:ZERO].reshape(2, -1)
    windows = np.array([np.convolve(side, np.ones(3) / math.sqrt(3), "same") for side in sides])
    # Values may fill one bin, or spread over its neighbours and both signs. Extreme sizes are rare.
    evidence = np.max([*sides, *windows, windows.sum(axis=0) / math.sqrt(2)], axis=0)
    evidence -= 0.04 * abs(EXPONENTS)
    distance = abs(np.arange(len(EXPONENTS)) - evidence.argmax())
    if is_image and evidence.max() < _FAR + 1:
        # Pixels have a likely range, which is safer than a doubtful one.
        return np.zeros(sides.shape, bool)
    if evidence.max() < _PEAK:
        # A column of mostly 0 is likely a flag.
        is_flag = (np.arange(2)[:, None] == 1) & (EXPONENTS == 0) & (bins[ZERO] > _FAR)
        return np.asarray(is_flag & (sides > _NEAR / 2))
    occupied = (sides > _FAR) | ((distance <= 2) & (sides > near))
    return np.asarray(occupied if occupied.any() else (distance <= 1) & (sides > 1))
