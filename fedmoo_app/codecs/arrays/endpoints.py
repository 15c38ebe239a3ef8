"""The two ends of the protocol, for messages of several records.

The server assumes that a download arrives. A client that lacks the reference of a delta raises
`MissingModelError`, and is then sent the whole model.
"""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedmoo_app.codecs.arrays import flat, payloads
from fedmoo_app.codecs.arrays.averaging import FINE_UPLOADS, Aggregation, AveragingTest
from fedmoo_app.codecs.arrays.masks import Cancelling
from fedmoo_app.codecs.arrays.payloads import PayloadError, Section, decoding
from fedmoo_app.codecs.arrays.rounded import NOTHING, RoundedModel
from fedmoo_app.codecs.arrays.rounding import (
    FACTORS,
    Allowance,
    Forecast,
    History,
    Rounding,
    least_factor,
)
from fedmoo_app.codecs.arrays.tensors import Record, Tensor, matching, sum_of_squares
from fedmoo_app.codecs.arrays.updates import (
    Received,
    Terms,
    Update,
    described,
    has_shapes_of,
    rebuild,
)

# A client keeps so many models, or as many as one message has.
_MODELS_ON_CLIENT = 4
# The server keeps rounded models in the memory of so many exact ones, or in so many bytes.
MODELS_ON_SERVER, ALWAYS_ALLOWED_BYTES, _MOST_MODELS = 8, 2**25, 256
_TYPICAL_CLIENTS = 4
# The latest model is preferred unless its squared distance is this many times another's.
_NEAR_ENOUGH = 4
_HEADER_BYTES = 120
# The rounded arrays of a reply get this share of its target, however long the exact ones are.
_LEAST_ROUNDED_SHARE = 0.25
# The factor on the steps of a change that may be masked, until the server knows what is beneath.
_FACTOR_FOR_MASKS = 2**-5


class MissingModelError(PayloadError):
    """A delta refers to a model that this client does not have."""


@dataclass(eq=False)
class _Stored:
    model: RoundedModel
    history: History
    # The hash and the size of the exact record.
    key: bytes
    exact_nbytes: int
    forecast: Forecast
    aggregation: Aggregation
    was_sent: bool = False
    was_answered: bool = False

    @property
    def coarseness(self) -> float:
        """The step for uploads that answer this model."""
        sizes = {name: len(self.model.tensors[name].data) for name in self.history.samples}
        jittering = sum(sizes[name] for name in self.history.jittering)
        most = FINE_UPLOADS if 2 * jittering > sum(sizes.values()) else float("inf")
        return min(most, self.aggregation.coarseness)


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
    def receipt(self) -> str:
        """Names the exact models, since two of them may be rounded alike."""
        return "".join(each.stored.key[:4].hex() for each in self.records.values())

    @property
    def is_averaged(self) -> bool:
        """Whether the server makes its models by averaging, and adds no noise to them."""
        return any(each.aggregation.replies for each in self._models)

    @property
    def has_cancelled(self) -> bool:
        return any(each.aggregation.remainder < 1 for each in self._models)

    @property
    def terms(self) -> Terms:
        choose = min if self.has_cancelled else max
        coarseness = choose((each.coarseness for each in self._models), default=FINE_UPLOADS)
        # A record that no reply ever answers says nothing about the others.
        may_cancel = all(each.aggregation.may_cancel for each in self._models)
        cancelling = Cancelling.YES if self.has_cancelled else Cancelling(may_cancel)
        return Terms(float(f"{coarseness:.2g}"), cancelling)

    def payload(self, terms: Terms) -> bytes:
        models = [int(each.is_model) for each in self.records.values()]
        header = [terms, self.after, models, self.receipt]
        return payloads.pack(payloads.DOWNLOAD, header, self.sections)

    @property
    def _models(self) -> list[_Stored]:
        return [each.stored for each in self.records.values() if each.is_model]


class ServerEnd:
    """Clients that got the same model share one rounded copy of it, and old copies are evicted."""

    def __init__(self, exact: Collection[str] = ()) -> None:
        self._exact = exact
        # Stored models by the hash of the exact record, the least recently used first.
        self._stored: dict[bytes, _Stored] = {}
        self._held: dict[Hashable, tuple[str, ...]] = {}
        self._sections: dict[tuple[str, str], Section] = {}
        self._averaging = AveragingTest()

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

    def has_spoiled_masks(self) -> bool:
        return self._averaging.has_spoiled_masks()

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
        record = flat.with_runs(record) if names else record
        key = _hash(record, names)
        stored = self._stored.pop(key, None)
        stored = stored or self._rounded(key, record, names, clients, allowance)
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
        records, parts = {}, []
        if payload is not None:
            with decoding("reply"):
                receipt, sections = payloads.unpack(payloads.UPLOAD, payload)
                if receipt != download.receipt:
                    raise PayloadError("The reply answers another model than the last one.")
                models = {name: each.record for name, each in download.records.items()}
                records = {name: rebuild(each, models) for name, each in sections.items()}
                parts = [described(sections[name], each) for name, each in records.items()]
                records = {name: flat.without_runs(flat.restored(r)) for name, r in records.items()}
        if not has_trained:
            return records
        for each in download.records.values():
            if not each.stored.was_answered:
                each.stored.history.replaced = set(each.stored.history.samples)
                each.stored.was_answered = True
        for record, (source, coded, sketch, noise) in zip(records.values(), parts, strict=True):
            if source is not None:
                history = download.records[source].stored.history
                history.replaced -= coded
                self._averaging.add(record, history, sketch, noise)
        return records

    def _roundable(self, name: str, record: Record) -> list[str]:
        exact = matching(self._exact, name, record)
        return [key for key, each in record.items() if key not in exact and each.is_weights]

    def _rounded(
        self,
        key: bytes,
        record: Record,
        names: Sequence[str],
        clients: Sequence[Hashable],
        allowance: Allowance | None,
    ) -> _Stored:
        base = _closest(record, list(self._stored.values())[::-1])
        aggregation, past = Aggregation(), (NOTHING, History())
        if base:
            aggregation = self._averaging.result(record, base.history, base.aggregation)
            past = base.model, base.history
            if aggregation.remainder < 1:
                # Some of the masked replies may be exact, even if others are not.
                base.history.replaced = set(base.history.samples)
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
        self._sections.clear()
        return _Stored(model, rounding.history, key, nbytes, forecast, aggregation)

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
        allowed = max(MODELS_ON_SERVER * largest, ALWAYS_ALLOWED_BYTES)
        while len(self._stored) > _MOST_MODELS or self.nbytes > allowed:
            del self._stored[next(iter(self._stored))]


class Request:
    """A download as its client decoded it. `known` has the client's models by their hashes."""

    def __init__(self, payload: bytes, known: Mapping[str, RoundedModel]) -> None:
        with decoding("model"):
            header, sections = payloads.unpack(payloads.DOWNLOAD, payload)
            terms, kept, are_models, self._receipt = header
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
        self._models = {
            name: flat.restored({key: each.tensor() for key, each in model.tensors.items()})
            for name, model in models.items()
        }
        self.records = {name: flat.without_runs(each) for name, each in self._models.items()}
        self._rounded = {
            name: {key for key, each in model.tensors.items() if each.exponent is not None}
            for (name, model), is_model in zip(models.items(), are_models, strict=True)
            if is_model
        }

    def updates(self, records: Mapping[str, Record]) -> dict[str, Update]:
        terms = self.terms
        models = {name: Received(self._models[name], keys) for name, keys in self._rounded.items()}
        alike = [name for name, record in records.items() if has_shapes_of(record, models)]
        if not terms.clip:
            # Exact runs on top of a rounded update could take it beyond its norm.
            records = {**records, **{name: flat.with_runs(records[name]) for name in alike}}
        is_alone = len(alike) == 1
        return {
            name: Update(record, models, matching(terms.exact, name, record), terms, is_alone)
            for name, record in records.items()
        }

    def reply(self, updates: Mapping[str, Update], other_bytes: int = 0) -> bytes:
        """Keep within the terms' target, unless exact arrays leave too little of it.

        What may be masked has at least the default steps, if those are within the terms' limit.
        `other_bytes` are those of the rest of the reply.
        """

        def expected(factor: float) -> float:
            return sum(each.rounded_bytes(factor) for each in updates.values())

        def packed(factor: float) -> bytes:
            sections = {name: each.section(factor) for name, each in updates.items()}
            return payloads.pack(payloads.UPLOAD, self._receipt, sections)

        target, limit = self.terms.target, self.terms.limit
        has_cancelled = self.terms.cancelling == Cancelling.YES
        may_be_masked = has_cancelled or any(each.is_white for each in updates.values())
        if not (target or may_be_masked):
            return packed(1.0)
        fixed = other_bytes + _HEADER_BYTES + sum(each.exact_bytes for each in updates.values())
        if may_be_masked:
            finest = 1.0 if has_cancelled else _FACTOR_FOR_MASKS
            if target:
                finest = min(1.0, least_factor(lambda each: fixed + expected(each) <= target))
            for payload in map(packed, sorted({finest, 1.0})):
                if not limit or other_bytes + len(payload) <= limit:
                    return payload
            # Without this reply, the masks of the others would not cancel.
            target = target or limit
        room = max(target - fixed, _LEAST_ROUNDED_SHARE * target)
        most = min(max(target, fixed + room), limit) - other_bytes
        payload = packed(factor := least_factor(lambda each: expected(each) <= room))
        while len(payload) > most and factor < FACTORS[-1]:
            payload = packed(factor := factor * min(4, 1.1 * len(payload) / max(most, 1)))
        return payload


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
