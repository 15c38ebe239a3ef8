"""The two ends of the protocol, for messages of several records.

The server assumes that a download arrives. A client that lacks the reference of a delta raises
`MissingModelError`, and is then sent the whole model.
"""

import hashlib
import math
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmoo_app.codecs.arrays import payloads
from fedmoo_app.codecs.arrays.payloads import PayloadError, Section, decoding
from fedmoo_app.codecs.arrays.rounded import NOTHING, RoundedModel
from fedmoo_app.codecs.arrays.rounding import Allowance, Forecast, History, Rounding, least_factor
from fedmoo_app.codecs.arrays.tensors import Floats, Record, Tensor, matching, rms, sum_of_squares
from fedmoo_app.codecs.arrays.updates import Received, Update, coded_tensors, rebuild

# An upload's step is this multiple of the change. Averaging cancels unbiased noise, but a median
# of sparse updates is zero, so the coarse step waits until the server has been seen to average.
COARSE_UPLOADS, FINE_UPLOADS = 4.0, 0.7
# With few replies the step is this multiple of the root of their number, so that the noise in
# their mean has about half the energy of the change. Above all of it, training can diverge.
_ONE_UPLOAD = 1.8

# A client keeps so many models, or as many as one message has.
_MODELS_ON_CLIENT = 4
# The server keeps rounded models in the memory of so many exact ones, or in so many bytes.
_MODELS_ON_SERVER, _ALWAYS_ALLOWED_BYTES, _MOST_MODELS = 8, 2**25, 256
_TYPICAL_CLIENTS = 4
# The latest model is preferred unless its squared distance is this many times another's.
_NEAR_ENOUGH = 4
# The test for averaging uses at most so many replies.
_MOST_REPLIES = 1000
_HEADER_BYTES = 120


class MissingModelError(PayloadError):
    """A delta refers to a model that this client does not have."""


class Terms(NamedTuple):
    """What the server asks of the reply. A number that is 0 does not apply."""

    coarseness: float = FINE_UPLOADS
    # The bytes to aim at, and those that the reply must not exceed.
    target: int = 0
    limit: int = 0
    # The norm to which the client may have clipped its update.
    clip: float = 0.0
    # Patterns for the names of arrays that must not be rounded.
    exact: Sequence[str] = ()
    # 1 if the reply must have a payload, which shows that the client understood the request.
    confirm: int = 0


@dataclass(eq=False)
class _Stored:
    model: RoundedModel
    history: History
    exact_nbytes: int
    forecast: Forecast
    # The effective number of replies that were averaged to make this model, or 0 if none were.
    averaged: float = 0.0
    was_sent: bool = False
    was_answered: bool = False

    @property
    def coarseness(self) -> float:
        """The step for uploads that answer this model."""
        sizes = {name: len(self.model.tensors[name].data) for name in self.history.samples}
        jittering = sum(sizes[name] for name in self.history.jittering)
        if not self.averaged or 2 * jittering > sum(sizes.values()):
            return FINE_UPLOADS
        return round(min(COARSE_UPLOADS, _ONE_UPLOAD * math.sqrt(self.averaged)), 1)


class Outgoing(NamedTuple):
    """A record that is ready to be sent to any client."""

    record: Record
    stored: _Stored
    is_model: bool


class Download(NamedTuple):
    """A message for one client, and the models that the client has before and after it."""

    sections: dict[str, Section]
    records: dict[str, Outgoing]
    before: tuple[str, ...]
    after: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        """The length of the payload, without its header."""
        return sum(len(each.exact) + len(each.code) for each in self.sections.values())

    @property
    def coarseness(self) -> float:
        return max([FINE_UPLOADS, *(each.stored.coarseness for each in self.records.values())])

    def payload(self, terms: Terms) -> bytes:
        models = [int(each.is_model) for each in self.records.values()]
        return payloads.pack(payloads.DOWNLOAD, [terms, self.after, models], self.sections)


class ServerEnd:
    """Clients that got the same model share one rounded copy of it, and old copies are evicted."""

    def __init__(self, exact: Collection[str] = ()) -> None:
        self._exact = exact
        # Stored models by the hash of the exact record, the least recently used first.
        self._stored: dict[bytes, _Stored] = {}
        self._held: dict[Hashable, tuple[str, ...]] = {}
        self._sections: dict[tuple[str, str], Section] = {}
        self._replies: deque[dict[str, Floats]] = deque(maxlen=_MOST_REPLIES)
        self._replies_are_used = False

    @property
    def nbytes(self) -> int:
        """The memory of the stored models."""
        arrays = {
            id(tensor.data): tensor.data.nbytes
            for each in self._stored.values()
            for tensor in each.model.tensors.values()
        }
        return sum(arrays.values())

    def knows(self, client: Hashable) -> bool:
        return client in self._held

    def gains(self, name: str, record: Record, is_model: bool) -> bool:
        """Return whether the record is any shorter when it is coded."""
        return bool(is_model and self._roundable(name, record)) or payloads.is_compressible(
            [each.data for each in record.values()]
        )

    def prepare(
        self,
        name: str,
        record: Record,
        is_model: bool,
        clients: Sequence[Hashable] = (),
        allowance: Allowance | None = None,
    ) -> Outgoing:
        """Round a record for these clients, unless it has been rounded before."""
        names = self._roundable(name, record) if is_model else []
        key = _hash(record, names)
        stored = self._stored.pop(key, None) or self._rounded(record, names, clients, allowance)
        self._stored[key], stored.was_sent = stored, False
        self._evict()
        return Outgoing(record, stored, is_model)

    def download(self, client: Hashable, records: Mapping[str, Outgoing]) -> Download:
        """Code the records for a client, and assume that they arrive."""
        held, sections, replaced = self._models_of(client), {}, set()
        for name, each in records.items():
            model, each.stored.was_sent = each.stored.model, True
            reference = _closest(each.record, held, model)
            key = model.digest, reference.model.digest if reference else ""
            if key not in self._sections:
                self._sections[key] = model.delta_from(reference.model if reference else None)
            sections[name] = self._sections[key]
            replaced.add(key[1])
        new = dict.fromkeys(each.stored.model.digest for each in records.values())
        kept = [each.model.digest for each in held if each.model.digest not in {*replaced, *new}]
        after = (*new, *kept)[: max(len(new), _MODELS_ON_CLIENT)]
        before = self._held.get(client, ())
        if records:
            self._held[client] = after
        return Download(sections, dict(records), before, after)

    def undo(self, client: Hashable, download: Download) -> None:
        """Note that the client did not keep a download."""
        if self._held.get(client) == download.after:
            self._held[client] = download.before

    def forget(self, client: Hashable) -> None:
        self._held[client] = ()

    def decode(
        self, payload: bytes | None, download: Download, has_trained: bool = True
    ) -> dict[str, dict[str, Tensor]]:
        """Rebuild the records of a reply to `download`, and learn from it how to choose steps."""
        records, sections = self._decoded(payload, download) if payload is not None else ({}, {})
        if not has_trained:
            return records
        for each in download.records.values():
            if not each.stored.was_answered:
                each.stored.history.replaced = set(each.stored.history.samples)
                each.stored.was_answered = True
        if self._replies_are_used:
            self._replies.clear()
            self._replies_are_used = False
        for name, record in records.items():
            source, coded = coded_tensors(sections[name], record)
            if source is not None:
                download.records[source].stored.history.replaced -= coded
                self._replies.append(_probe({n: t.sample for n, t in record.items() if t.size}))
        return records

    def _decoded(
        self, payload: bytes, download: Download
    ) -> tuple[dict[str, dict[str, Tensor]], dict[str, Section]]:
        with decoding("reply"):
            answers, sections = payloads.unpack(payloads.UPLOAD, payload)
            if answers != _receipt([each.stored.model for each in download.records.values()]):
                raise PayloadError("The compressed reply answers another model than the last one.")
            models = {name: each.record for name, each in download.records.items()}
            return {name: rebuild(each, models) for name, each in sections.items()}, sections

    def _roundable(self, name: str, record: Record) -> list[str]:
        exact = matching(self._exact, name, record)
        return [key for key, each in record.items() if key not in exact and each.is_weights]

    def _rounded(
        self,
        record: Record,
        names: Sequence[str],
        clients: Sequence[Hashable],
        allowance: Allowance | None,
    ) -> _Stored:
        base = _closest(record, list(self._stored.values())[::-1])
        past = (base.model, base.history) if base else (NOTHING, History())
        rounding = Rounding(record, names, *past)
        if allowance and names:
            known = [client for client in clients if self.knows(client)]
            typical = known[:: -(-len(known) // _TYPICAL_CLIENTS) or 1]
            references = [_closest(record, self._models_of(client)) for client in typical]
            models = [each.model if each else NOTHING for each in references]
            model, forecast = rounding.within(allowance, models)
        else:
            model, forecast = rounding.model(), Forecast()
        nbytes = sum(len(each.data) for each in record.values())
        stored = _Stored(model, rounding.history, nbytes, forecast)
        stored.averaged = self._averaged(record, stored, base) if base else 0.0
        self._sections.clear()
        return stored

    def _averaged(self, record: Record, stored: _Stored, base: _Stored) -> float:
        """Regress the move on the replies, the last model and its move, and see if that is all."""
        self._replies_are_used = True
        moves, old, earlier = map(
            _probe, (stored.history.moves, base.history.samples, base.history.moves)
        )
        if not self._replies or not moves:
            return base.averaged

        def vector(probe: Mapping[str, Floats], otherwise: Mapping[str, Floats]) -> Floats:
            fits = {name: len(probe.get(name, ())) == len(old[name]) for name in moves}
            pieces = [probe[name] if fit else otherwise[name] for name, fit in fits.items()]
            return np.nan_to_num(np.concatenate(pieces, dtype=float), posinf=0, neginf=0)

        start, move = vector(old, old), vector(moves, old)
        columns = [start, vector(earlier, {name: 0 * each for name, each in old.items()})]
        columns += [vector(reply, old) - start for reply in self._replies]
        matrix = np.stack(columns, axis=1)
        weights = np.linalg.lstsq(matrix, move)[0]
        has_16_bits = any(record[name].form.kind.endswith("16") for name in moves)
        tolerance = 0.02 * rms(move) + (2**-8 if has_16_bits else 2**-21) * rms(start)
        shares = np.abs(weights[2:])
        if len(move) < 2 * len(columns) or rms(move - matrix @ weights) > tolerance:
            return 0.0
        return float(shares.sum() ** 2 / sum_of_squares(shares)) if shares.any() else 0.0

    def _models_of(self, client: Hashable) -> list[_Stored]:
        by_digest = {each.model.digest: each for each in self._stored.values()}
        return [by_digest[each] for each in self._held.get(client, ()) if each in by_digest]

    def _evict(self) -> None:
        """Drop the models that no client has any longer, and then the oldest."""
        held = {digest for digests in self._held.values() for digest in digests}
        for key, each in list(self._stored.items())[:-1]:
            if each.was_sent and each.model.digest not in held:
                del self._stored[key]
        largest = max(each.exact_nbytes for each in self._stored.values())
        allowed = max(_MODELS_ON_SERVER * largest, _ALWAYS_ALLOWED_BYTES)
        while len(self._stored) > _MOST_MODELS or self.nbytes > allowed:
            del self._stored[next(iter(self._stored))]


class Request:
    """A download as its client decoded it. `known` has the client's models by their hashes."""

    def __init__(self, payload: bytes, known: Mapping[str, RoundedModel]) -> None:
        with decoding("model"):
            (terms, kept, are_models), sections = payloads.unpack(payloads.DOWNLOAD, payload)
            self.terms, models = Terms(*terms), {}
            for name, section in sections.items():
                if (reference := section.header[0]) and reference not in known:
                    raise MissingModelError(
                        "The compressed model is a delta from a model that this client lacks."
                    )
                models[name] = (known[reference] if reference else NOTHING).plus(section)
        available = {**{each.digest: each for each in models.values()}, **known}
        # These are the models that the client should have from now on.
        self.kept = {digest: available[digest] for digest in kept if digest in available}
        self.records = {
            name: {key: each.tensor() for key, each in model.tensors.items()}
            for name, model in models.items()
        }
        self._receipt = _receipt(list(models.values()))
        self._rounded = {
            name: {key for key, each in model.tensors.items() if each.exponent is not None}
            for (name, model), is_model in zip(models.items(), are_models, strict=True)
            if is_model
        }

    def updates(self, records: Mapping[str, Record]) -> dict[str, Update]:
        terms = self.terms
        models = {name: Received(self.records[name], keys) for name, keys in self._rounded.items()}
        return {
            name: Update(
                record, models, matching(terms.exact, name, record), terms.coarseness, terms.clip
            )
            for name, record in records.items()
        }

    def reply(self, updates: Mapping[str, Update], other_bytes: int = 0) -> bytes:
        """Aim at the terms' target. The result exceeds their limit only if it cannot be shorter.

        `other_bytes` are those of the rest of the reply.
        """

        def fits(factor: float) -> bool:
            expected = sum(each.expected_bytes(factor) for each in updates.values())
            return expected + other_bytes + _HEADER_BYTES <= self.terms.target

        def packed(factor: float) -> bytes:
            sections = {name: each.section(factor) for name, each in updates.items()}
            return payloads.pack(payloads.UPLOAD, self._receipt, sections)

        factor = least_factor(fits) if self.terms.target else 1.0
        payload = packed(factor)
        while self.terms.target and len(payload) + other_bytes > self.terms.limit and factor < 1e3:
            payload = packed(factor := 2 * factor)
        return payload


def _receipt(models: Sequence[RoundedModel]) -> str:
    return "".join(each.digest[:8] for each in models)


def _hash(record: Record, rounded: Sequence[str]) -> bytes:
    layout = [(name, each.form, len(each.data)) for name, each in record.items()]
    digest = hashlib.sha256(repr((layout, rounded)).encode())
    for each in record.values():
        digest.update(each.data.data)
    return digest.digest()


def _closest(
    record: Record, candidates: Sequence[_Stored], same: RoundedModel | None = None
) -> _Stored | None:
    """Return the first model that is about as near to `record` as any, if any is related."""
    if found := [each for each in candidates if same and each.model.digest == same.digest]:
        return found[0]
    weights = {name: tensor for name, tensor in record.items() if tensor.is_weights}
    total, related = sum(tensor.size for tensor in weights.values()), []
    for each in candidates:
        shared = distance = 0.0
        for name, tensor in weights.items():
            share = 1.0
            if each.model.on_lattice(name, tensor.form.shape):
                apart = sum_of_squares(tensor.sample - each.history.samples[name])
                share = min(1.0, apart / (sum_of_squares(tensor.sample) or 1))
                shared += tensor.size
            distance += tensor.size * share
        if distance < total or (not shared and each.model.forms.keys() == record.keys()):
            related.append((distance, each))
    least = min((distance for distance, _ in related), default=0)
    return next((each for distance, each in related if distance <= _NEAR_ENOUGH * least), None)


def _probe(samples: Mapping[str, Floats]) -> dict[str, Floats]:
    """Thin the samples of a record's tensors, in the same way for any selection of them."""
    return {name: each[:: len(each) // 512 | 1].copy() for name, each in samples.items()}
