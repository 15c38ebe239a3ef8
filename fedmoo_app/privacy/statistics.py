"""Bounded sums of a dataset, and the noise that makes them private.

A unit is a sample, a subject or a whole client. In each channel it adds a vector of L2 norm at most
1. Names have no public list, so one is released only above a threshold: Gaussian thresholding, as
analysed by Wilkins et al. (2024), with a unit's weight spread as in Gopi et al. (2020).
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.readers.cells import category_of, is_gap, ranked
from fedmoo_app.data.tables import identifiers
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.data.tables.typed_table import cells_where, limit_in
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.protocol.statistics import Answer, Channel, Query
from fedmoo_app.records.schema import MARKED_KINDS

# A histogram has a bin for each sign and exponent e, of the sizes in (2^(e - 1), 2^e]. Three
# follow: for 0, for a gap, and for a number that counts the rows.
EXPONENTS = np.arange(-20, 44)
ZERO, GAP, COUNTER, BINS = range(2 * len(EXPONENTS), 2 * len(EXPONENTS) + 4)
# That one unit adds to a channel.
MOST_NAMES = 100
# Of an image or a signal, only so many positions are read.
_MOST_PLACES = 48
_VALUES_AT_ONCE = 2**22


class Statistics:
    """Of the shards' training and validation rows.

    Each row or subject is a unit, unless the sums are `of_clients`.
    A name needs `least_rows`: of one client's if the clients are the units, and else in all.
    Where the exact sums `leave` a site, so do each bin and each mean among gaps.
    """

    def __init__(
        self,
        dataset: Dataset,
        shards: Sequence[Shard],
        of_clients: bool,
        least_rows: int,
        leave: bool = False,
    ) -> None:
        self._dataset, self._of_clients, self._least_rows = dataset, of_clients, least_rows
        self._least_values = least_rows * leave
        clients = [np.concatenate([shard.train, shard.validation]) for shard in shards]
        self._has_several = of_clients or len(dataset.subject_train) > 0
        if self._has_several and not of_clients:
            clients = [own for rows in clients for own in dataset.by_subject("train", rows)]
        self._rows = np.concatenate(clients)
        sizes = list(map(len, clients)) if self._has_several else [1] * len(self._rows)
        self._units, self.units = np.repeat(np.arange(len(sizes)), sizes), len(sizes)
        self._places = {name: place for place, name in enumerate(dataset.feature_names)}

    def noised(self, query: Query, exact: Answer, stream: Stream) -> Answer:
        least = 1 if self._of_clients else self._least_rows
        return self.without_identifiers(
            query, noised(query, exact, stream, least, self._has_several)
        )

    def without_identifiers(self, query: Query, answer: Answer) -> Answer:
        """Even common values stay if they look like dates or people, unless they are cleared."""
        cleared = {column.name for column in self._dataset.columns if column.role == "cleared"}

        def identify(column: str | int, values: list[str]) -> bool:
            if not isinstance(column, str) or column in cleared or not values:
                return False
            return identifiers.are_dates(values) or bool(
                identifiers.why_identifying(column, values)
            )

        pairs = zip(query.channels, answer.names, strict=True)
        return replace(
            answer, names=[{} if identify(c.key, list(own)) else own for c, own in pairs]
        )

    def exact(self, query: Query) -> Answer:
        for channel in query.channels:
            self._check_suits(query, channel)
        if query.kind != "histogram":
            sums = [[self._moment(query, channel)] for channel in query.channels]
            return Answer(sums, [{} for _ in sums], self.units)
        found = [self._histogram(channel) for channel in query.channels]
        return Answer([bins for bins, _ in found], [names for _, names in found], self.units)

    def _check_suits(self, query: Query, channel: Channel) -> None:
        """Otherwise one row could move the others' values, as it does the numbers of classes."""
        kind, counts = self._dataset.schema.target_kind, query.kind == "histogram"
        suits = {
            "class": counts and kind in ("class", "tag"),
            "level": counts and kind == "whole",
            "stranger": kind == "class",
            "target": kind not in ("class", *MARKED_KINDS),
        }
        if not suits.get(channel.source, kind not in MARKED_KINDS):
            raise FedmooError(f'its data have no {query.kind} of "{channel.source}"')

    def _moment(self, query: Query, channel: Channel) -> float:
        """Each unit adds its mean of values in [-1, 1], in which a gap is 0."""
        with np.errstate(all="ignore"):
            values = (self._values(channel, query.classes) - channel.centre) / channel.radius
        is_filled, values = np.isfinite(values), values.clip(-1, 1)
        is_filled &= is_filled.all() or is_filled.sum() >= self._least_values
        values = 2 * abs(values) - 1 if query.kind == "deviation" else values
        by_row = np.where(is_filled, values, 0).mean(axis=1)
        return float((np.bincount(self._units, by_row) / np.bincount(self._units)).sum())

    def _histogram(self, channel: Channel) -> tuple[list[float], dict[str, float]]:
        """A unit adds the root of each bin's or name's share of its values."""
        codes, names = self._codes(channel)
        width = BINS + len(names)
        # Padding is no value, or the longest row would change the others' shares.
        pairs = (self._units[:, None] * width + codes)[codes >= 0]
        pairs, counts = np.unique(pairs, return_counts=True)
        units, codes = np.divmod(pairs, width)
        weights = np.sqrt(counts / np.bincount(units, counts)[units])
        is_name = codes >= BINS
        least = np.where(is_name, self._least_rows * self._of_clients, self._least_values)
        weights[counts < least] = 0
        order = np.lexsort((-weights * is_name, units))
        rank = np.arange(len(units)) - np.searchsorted(units, units)
        weights[order[(rank >= MOST_NAMES) & is_name[order]]] = 0
        sums = np.bincount(codes, weights, width).tolist()
        return sums[:BINS], {name: own for name, own in zip(names, sums[BINS:], strict=True) if own}

    def _codes(self, channel: Channel) -> tuple[NDArray[np.int64], list[str]]:
        """Rows x places: a bin, or BINS plus the position of one of the names."""
        dataset = self._dataset
        if channel.source == "class" and (tags := dataset.schema.tag_names):
            y = dataset.y_train[self._rows]
            return np.where(y >= 0, BINS + y, y), list(tags)
        if channel.source == "class":
            codes = BINS + dataset.y_train[self._rows]
            return np.where(self._is_labelled, codes, GAP)[:, None], list(dataset.class_names)
        if channel.source == "level":
            levels, codes = np.unique(self._samples[1][..., 0], return_inverse=True)
            names = [str(int(level)) for level in levels]
            return BINS + codes.reshape(len(self._rows), -1), names
        values = self._values(channel)
        with np.errstate(all="ignore"):
            exponents = np.ceil(np.log2(abs(values))).clip(EXPONENTS[0], EXPONENTS[-1])
        bins = np.nan_to_num(exponents - EXPONENTS[0]) + (values > 0) * len(EXPONENTS)
        kinds = [values == 0, np.isnan(values), np.isinf(values)]
        codes = np.select(kinds, [ZERO, GAP, COUNTER], bins).astype(np.int64)
        if channel.source != "input" or dataset.cells is None:
            return codes, []
        # Whether <30 is a band or a number is decided from the noised counts.
        is_limit = cells_where(dataset.cells[self._rows, self._place(channel)], limit_in)
        is_text = (codes[:, 0] == GAP) | is_limit
        spellings, spelt = ranked(dataset.cells[self._rows[is_text], self._place(channel)])
        known: dict[str, int] = {}
        merged = [
            GAP if is_gap(each) else BINS + known.setdefault(category_of(each), len(known))
            for each in spellings.tolist()
        ]
        codes[is_text, 0] = np.array(merged, np.int64)[spelt]
        return codes, list(known)

    def _values(self, channel: Channel, classes: Collection[str] = ()) -> NDArray[np.float64]:
        """Rows x places. NaN is a gap."""
        dataset, known = self._dataset, set(classes)
        if channel.source == "stranger":
            is_stranger = np.array(
                [name not in known for name in matched(dataset.class_names, known)]
            )
            is_stranger = is_stranger[dataset.y_train[self._rows]] & self._is_labelled
            return np.asarray(is_stranger[:, None], np.float64)
        inputs, targets, highest = self._samples
        if channel.source == "highest id":
            return np.asarray(highest[:, None], np.float64)
        if channel.source == "target":
            return np.where(self._is_labelled[:, None], targets[..., self._place(channel)], np.nan)
        values = inputs[..., self._place(channel)].astype(np.float64)
        return np.asarray(np.isfinite(values) if channel.source == "filled" else values, float)

    def _place(self, channel: Channel) -> int:
        if isinstance(channel.key, str) and channel.key not in self._places:
            raise FedmooError(f'it was asked about the column "{channel.key}", which it lacks')
        return self._places[channel.key] if isinstance(channel.key, str) else channel.key

    @cached_property
    def _is_labelled(self) -> NDArray[np.bool_]:
        return ~np.isin(self._rows, self._dataset.unused_train)

    @cached_property
    def _samples(self) -> list[np.ndarray]:
        """The inputs and the targets as rows x places x channels, and each row's highest input."""
        schema, parts = self._dataset.schema, []
        step = max(1, _VALUES_AT_ONCE // schema.input_size)
        for start in range(0, len(self._rows), step):
            rows = self._rows[start : start + step]
            x, y = self._dataset.read("train", rows)
            if not isinstance(x, np.ndarray):
                # Such inputs are never scaled, and padded targets count by each sample's highest.
                x = np.zeros((len(rows), 1))
                y = self._dataset.y_train[rows] if self._dataset.y_train.size else y
            targets = y.reshape(len(y), -1, len(schema.target_mean) or 1)
            inputs = x.reshape(len(x), -1, x.shape[-1])
            parts.append((_thinned(inputs), _thinned(targets), inputs.max(axis=(1, 2))))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _thinned(values: np.ndarray) -> np.ndarray:
    places = generator(0, "statistics").permutation(values.shape[1])[:_MOST_PLACES]
    return values[:, places]


def deviation_of(query: Query) -> float:
    """Of the noise in each of its sums."""
    return query.noise_multiplier * math.sqrt(len(query.channels))


def noised(query: Query, exact: Answer, stream: Stream, least: int, has_several: bool) -> Answer:
    """A name needs a weight of `least` before the noise, and must pass a threshold after it.

    The threshold is higher where a unit `has_several` rows, and so may have several names.
    """
    deviation, least = deviation_of(query), max(1, least)
    sums = np.array(exact.sums)
    sums += deviation * stream.normal(sums.size).reshape(sums.shape)
    released = []
    for channel, names in zip(query.channels, exact.names, strict=True):
        common = sorted(
            name for name, weight in names.items() if query.delta and weight > least - 1
        )
        weights = np.array([names[name] for name in common]) + deviation * stream.normal(
            len(common)
        )
        chances = len(query.channels) * (
            MOST_NAMES if has_several or channel.source == "level" else 1
        )
        threshold = least - deviation * NormalDist().inv_cdf(query.delta / chances or 0.5)
        pairs = zip(common, _rounded(weights), strict=True)
        released.append({name: weight for name, weight in pairs if weight > threshold})
    return Answer(_rounded(sums), released, exact.units)


def _rounded(values: np.ndarray) -> list[Any]:
    """The last bits of a float can tell what the noise was added to."""
    return list(values.round(2).tolist())


def is_sound(query: Query, answer: Answer) -> bool:
    width, count = BINS if query.kind == "histogram" else 1, len(query.channels)
    values = [each for own in (*answer.sums, *(n.values() for n in answer.names)) for each in own]
    fits = list(map(len, answer.sums)) == [width] * count and len(answer.names) == count
    return fits and 0 < answer.units < 2**40 and all(abs(each) < 1e15 for each in values)


def as_one_unit(answer: Answer) -> Answer:
    """A client's answer, held to what the noise covers whatever it sent."""
    sums, names = [], []
    for bins, own in zip(answer.sums, answer.names, strict=True):
        own = dict(sorted(own.items(), key=lambda pair: -pair[1])[:MOST_NAMES])
        scale = 1 / max(1, math.hypot(*bins, *own.values()))
        sums.append([scale * each for each in bins])
        names.append({name: scale * weight for name, weight in own.items() if weight > 0})
    return Answer(sums, names, 1)


def added(answers: Sequence[Answer]) -> Answer:
    names: list[dict[str, float]] = [{} for _ in answers[0].names]
    for answer in answers:
        for total, own in zip(names, answer.names, strict=True):
            total |= {name: total.get(name, 0) + weight for name, weight in own.items()}
    sums = np.sum([answer.sums for answer in answers], axis=0).tolist()
    return Answer(sums, names, sum(answer.units for answer in answers))
