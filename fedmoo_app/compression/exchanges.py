"""What happens to each message of a `CompressedGrid`, from its encoding to its decoded reply."""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Error, Message, MessageType, Metadata, RecordDict

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.codecs.arrays.averaging import FINE_UPLOADS
from fedmoo_app.codecs.arrays.endpoints import Download, Outgoing, ServerEnd
from fedmoo_app.codecs.arrays.payloads import PayloadError, decoding
from fedmoo_app.codecs.arrays.rounding import Forecast
from fedmoo_app.codecs.arrays.updates import Terms
from fedmoo_app.compression import records
from fedmoo_app.compression.budget import Budget, GridTraffic, megabytes
from fedmoo_app.compression.mod import ERROR_CODE, TOO_LARGE, with_content

# Flower streams this logger to the terminal of `flwr run`.
LOGGER = logging.getLogger("flwr")

# The key in which Flower's wrappers for client-side clipping send the norm.
_CLIPPING_NORM = "clipping_norm"
_GET_PARAMETERS = "get_parameters"
# A reply needs room for its header and its metrics.
_LEAST_REPLY_BYTES = 256
# With the fine steps, an update takes less than this share of the model's bytes in float32.
_USUAL_UPLOAD = 0.1
_CANCELLED = (
    "The replies cancel each other, as masked ones do. They now get fine steps, so the budget may "
    "end early. Masks that are not white noise were rounded to fit the first round: name their "
    "record in exact."
)
_SPOILED = (
    "The replies have masks that cancel each other, and budget_mb is too small for them: the "
    "error of rounding them to fit would stay in the model. Masked replies take 8 to 32 bits per "
    "weight in each round. Raise budget_mb, or leave it out."
)
_ADD_THE_MOD = (
    "needs compression_mod as the first of its mods: ClientApp(mods=[compression_mod, ...])"
)


@dataclass(eq=False)
class Exchange:
    """A message and, once it is there, the reply for the strategy."""

    # This shares its metadata and its arrays with the caller's message.
    request: Message
    download: Download
    plain_bytes: int
    wire_bytes: int = 0
    # These are None for a message that travels as it is.
    terms: Terms | None = None
    wire: Message | None = None
    wire_metadata: Metadata | None = None
    reply: Message | None = None
    is_open: bool = False
    was_resent: bool = False

    @property
    def node(self) -> int:
        return self.request.metadata.dst_node_id

    @property
    def wire_id(self) -> str:
        return (self.wire_metadata or self.request.metadata).message_id

    @property
    def expiry(self) -> float:
        metadata = self.wire_metadata or self.request.metadata
        return metadata.created_at + metadata.ttl

    def take_message(self) -> Message:
        """Return the message to send, whose payload is then kept no longer."""
        message, self.wire = self.wire or self.request, None
        self.download = self.download._replace(sections={})
        self.wire_metadata = message.metadata
        return message

    def fail(self, reason: str, code: int = ERROR_CODE) -> None:
        self.reply = Message(Error(code, reason), reply_to=self.request)


class Exchanges:
    def __init__(
        self,
        traffic: GridTraffic,
        budget: Budget | None,
        exact: tuple[str, ...],
        node_ids: Callable[[], Iterable[int]],
    ) -> None:
        self._traffic, self._budget, self._exact, self._node_ids = traffic, budget, exact, node_ids
        self._end = ServerEnd(exact)
        self._have_the_mod: set[int] = set()
        self._lack_the_mod: set[int] = set()
        # The limits of the replies that were given up, and until when to look for each.
        self._overdue: dict[str, tuple[int, float]] = {}
        self._warned: set[Hashable] = set()
        # Why nothing is sent any more, once the budget has run out.
        self._refusal = ""
        # Why the strategy's model cannot be trusted.
        self.failure: FedmooError | None = None

    def open(self, messages: Sequence[Message]) -> list[Exchange]:
        """Encode a batch. If the budget cannot pay for all of it, each gets an error reply."""
        nodes = list(self._node_ids()) if self._budget and messages and not self._refusal else []
        nodes = [node for node in nodes if node not in self._lack_the_mod]
        # Nothing would limit the reply of a node that lacks the mod.
        barred = self._lack_the_mod if self._budget else set()
        sent = [each for each in messages if each.metadata.dst_node_id not in barred]
        opened, exchanges = iter(self._opened(sent, nodes)), []
        for message in messages:
            if (node := message.metadata.dst_node_id) in barred:
                exchanges.append(Exchange(message, self._end.download(node, {}), 0))
                exchanges[-1].fail(f"Node {node} was sent nothing. Its ClientApp {_ADD_THE_MOD}")
            else:
                exchanges.append(next(opened))
        return exchanges

    def _opened(self, messages: Sequence[Message], nodes: Sequence[int]) -> list[Exchange]:
        training = [each for each in messages if _is_training(each)]
        if self._budget and training:
            self._budget.open(_round_of(training[0]), len(training), len(nodes))
        exchanges = [
            Exchange(
                with_content(message, _snapshot(message.content)),
                self._end.download(message.metadata.dst_node_id, coded),
                records.count_bytes(message.content),
            )
            for message, coded in zip(messages, self._prepared(messages, nodes), strict=True)
        ]
        for each in exchanges:
            if self._budget and each.download.records and _is_training(each.request):
                self._budget.note_model(is_cached=each.download.before == each.download.after)
        if self._budget and any(each.download.is_averaged for each in exchanges):
            self._budget.refund_padding()
        if (
            self._budget
            and self._budget.rounds
            and any(e.download.has_cancelled for e in exchanges)
        ):
            self._warn(_CANCELLED, _CANCELLED)
        if self._encode(exchanges, nodes):
            self._traffic.plain_down_bytes += sum(each.plain_bytes for each in exchanges)
            if self._budget:
                moved = [each for each in exchanges if each.download.before != each.download.after]
                self._budget.count(len(training), len(moved))
        return exchanges

    def receive(self, exchange: Exchange, reply: Message) -> None:
        """Set the exchange's reply, or else leave in it a whole model to send."""
        nbytes = records.count_bytes(reply.content) if reply.has_content() else 0
        limit = self._release(exchange)
        self._traffic.up_bytes += nbytes
        if self._budget and reply.has_content():
            self._budget.charge(nbytes, min(limit, _padded_bytes(exchange, reply)))
            self._budget.note_update(nbytes * _is_training(exchange.request))
        if reply.has_error():
            self._failed(exchange, reply)
            return
        payload, content = records.payload_in(reply.content), reply.content
        if payload is None and exchange.terms and exchange.terms.confirm:
            self._lacks_the_mod(exchange, "ignored a compressed message")
            return
        node, has_trained = exchange.node, _is_training(exchange.request)
        try:
            with decoding("reply"):
                decoded = self._end.decode(payload, exchange.download, has_trained)
                content = content if payload is None else records.unpacked(content, decoded)
        except PayloadError as error:
            advice = f" Its ClientApp {_ADD_THE_MOD}" * (node not in self._have_the_mod)
            self._warn(node, reason := f"Node {node}: {error}{advice}")
            exchange.fail(reason)
            return
        if self._budget and not self._budget.awaited and self._end.has_spoiled_masks():
            self._refusal, self.failure = _SPOILED, FedmooError(_SPOILED)
            self._warn(_SPOILED, _SPOILED)
            raise self.failure
        if payload is not None:
            self._have_the_mod.add(node)
        self._traffic.plain_up_bytes += records.count_bytes(content)
        exchange.reply = (
            Message(content, reply_to=exchange.request)
            if exchange.was_resent
            else with_content(reply, content)
        )

    def renamed(self, exchange: Exchange, message_id: str) -> Exchange:
        """Give an id to a message that was not sent, so that its error reply can be pulled."""
        old, reason = exchange.request.metadata, exchange.reply and exchange.reply.error.reason
        metadata = Metadata(
            *(old.run_id, message_id, old.src_node_id, old.dst_node_id, "", old.group_id),
            *(old.created_at, old.ttl, old.message_type),
        )
        exchange.request = Message(metadata=metadata, content=RecordDict())  # type: ignore[call-overload]
        exchange.fail(reason or "")
        return exchange

    def give_up(self, exchange: Exchange, may_be_pulled: bool = False) -> None:
        """Stop waiting for a reply. Its bytes stay reserved, since it may travel all the same.

        With `may_be_pulled`, it is left to the caller to look for the reply.
        """
        if exchange.wire or not exchange.wire_id:
            self.withdraw(exchange)
        elif self._budget and (limit := self._release(exchange)):
            self._overdue[exchange.wire_id] = limit, 0.0 if may_be_pulled else exchange.expiry
            self._budget.hold(limit)

    def withdraw(self, exchange: Exchange) -> None:
        """Take back a message that was counted, but that the grid never sent."""
        if exchange.is_open:
            self._release(exchange)
            self._end.undo(exchange.node, exchange.download)
            self._traffic.down_bytes -= exchange.wire_bytes
            self._traffic.plain_down_bytes -= 0 if exchange.was_resent else exchange.plain_bytes

    def overdue_ids(self) -> list[str]:
        return [name for name, (_, expiry) in self._overdue.items() if time.time() < expiry]

    def unexpected(self, reply: Message) -> Message:
        """Count a reply that is not awaited, and pass it on unless it needs a model to decode."""
        limit, _ = self._overdue.pop(reply.metadata.reply_to_message_id, (0, 0.0))
        nbytes = records.count_bytes(reply.content) if reply.has_content() else 0
        self._traffic.up_bytes += nbytes
        if self._budget:
            self._budget.hold(-limit)
            # Its length is not passed on to later steps, for the same reason as in `charge`.
            self._budget.charge(nbytes, min(limit, self._budget.longest_reply) if nbytes else 0)
        if reply.has_error() or records.payload_in(reply.content) is None:
            return reply
        error = Error(ERROR_CODE, "The reply came after its message had timed out.")
        return Message(metadata=reply.metadata, error=error)  # type: ignore[call-overload,no-any-return]

    def _prepared(
        self, messages: Sequence[Message], nodes: Sequence[int]
    ) -> list[dict[str, Outgoing]]:
        """Round each distinct record of the batch once, and list those of each message."""
        groups: dict[Hashable, list[int]] = {}
        for place, message in enumerate(messages):
            if self._refusal or _is_of_type(message, MessageType.QUERY):
                continue
            found = records.large_records(message.content)
            # Messages may share arrays without sharing their records.
            key = tuple(
                (name, *((k, id(a.data), a.dtype, a.stype, *a.shape) for k, a in record.items()))
                for name, record in found.items()
            )
            groups.setdefault(key, []).append(place)
        newcomers = sum(not self._end.knows(node) for node in nodes)
        prepared: list[dict[str, Outgoing]] = [{} for _ in messages]
        for places in groups.values():
            found = records.large_records(messages[places[0]].content)
            tensors = {name: records.tensors_of(record) for name, record in found.items()}
            models = records.models_among(tensors)
            clients = [messages[place].metadata.dst_node_id for place in places]
            total = sum(found[name].count_bytes() for name in models)
            for name, record in tensors.items():
                if self._end.gains(name, record, name in models):
                    share = found[name].count_bytes() / (total or 1)
                    allowance = self._budget.allowance(newcomers, share) if self._budget else None
                    outgoing = self._end.prepare(name, record, name in models, clients, allowance)
                    for place in places:
                        prepared[place][name] = outgoing
        return prepared

    def _encode(self, exchanges: Sequence[Exchange], nodes: Sequence[int]) -> bool:
        """Make and count the messages to send, and return whether the budget allows them."""
        budget, target, limit, refusal = self._budget, 0, 0, self._refusal
        is_first = False
        if budget and exchanges and not refusal:
            # Headers are measured with the longest numbers that they can hold, and some to spare.
            self._pack(exchanges, budget.nbytes, budget.nbytes)
            unsent = 32 * len(exchanges) + _bytes_of(exchanges)
            # A legacy strategy sends one message at a time, but asks only one node for a model.
            is_one_of_many = not _is_of_type(exchanges[0].request, _GET_PARAMETERS)
            sharing = len(exchanges)
            if sharing == 1 and is_one_of_many:
                sharing = max(1, len(nodes) - budget.awaited)
            is_first = not self._traffic.total_bytes or not (
                budget.has_trained or budget.is_held or budget.round == 0
            )
            newcomers = sum(not self._end.knows(node) for node in nodes)
            if is_first:
                unsent = unsent * sharing // len(exchanges)
                # That has counted the models of the other messages.
                newcomers = max(0, newcomers - (sharing - len(exchanges)))
            forecasts = [each.stored.forecast for each in exchanges[0].download.records.values()]
            forecast = Forecast(*map(sum, zip(*forecasts, strict=True)))
            target, limit = budget.reply_bytes(
                newcomers, forecast, unsent, sharing, not is_one_of_many
            )
            # Masks cancel only if every reply of the round arrives.
            is_masked = any(e.download.has_cancelled and _is_training(e.request) for e in exchanges)
            if limit < _LEAST_REPLY_BYTES or (
                is_masked and budget.splits_round(limit, sharing == len(exchanges))
            ):
                refusal = self._run_out(budget, unsent, is_first, exchanges[0].was_resent)
        if refusal:
            for each in exchanges:
                self._end.undo(each.node, each.download)
                each.fail(refusal)
            if is_first:
                raise FedmooError(refusal)
            return False
        self._pack(exchanges, target, limit)
        for each in exchanges:
            each.is_open, each.wire_bytes = True, _bytes_of([each])
            self._traffic.down_bytes += each.wire_bytes
            if budget:
                budget.reserve(limit)
        return True

    def _pack(self, exchanges: Sequence[Exchange], target: int, limit: int) -> None:
        payloads: dict[Hashable, bytes] = {}
        for each in exchanges:
            download, request = each.download, each.request
            if not (download.records or limit):
                continue
            norm = records.setting(request.content, _CLIPPING_NORM)
            clip = float(norm) if isinstance(norm, int | float) else 0.0
            each.terms = download.terms._replace(
                # Steps that were coarsened to fit would leave errors as large as the masks.
                target=0 if download.has_cancelled else target,
                limit=limit,
                clip=clip,
                exact=self._exact,
                confirm=int(each.node not in self._have_the_mod),
            )
            if clip:
                coarseness = min(each.terms.coarseness, FINE_UPLOADS)
                each.terms = each.terms._replace(coarseness=coarseness)
            # Nodes with the same references share one payload.
            sections = tuple((name, id(each)) for name, each in download.sections.items())
            if (key := (sections, download.after, download.receipt, each.terms)) not in payloads:
                payloads[key] = download.payload(each.terms)
            content = records.packed(request.content, download.records, payloads[key])
            if each.was_resent:
                old = request.metadata
                each.wire = Message(
                    content, each.node, old.message_type, ttl=old.ttl, group_id=old.group_id
                )
            else:
                each.wire = with_content(request, content)

    def _failed(self, exchange: Exchange, reply: Message) -> None:
        node, reason = exchange.node, reply.error.reason or ""
        # The SuperLink answers for a node that is offline, and for a message that has expired.
        is_from_node = reply.metadata.src_node_id == node
        self._end.undo(node, exchange.download)
        if reason.startswith(records.RESEND):
            self._have_the_mod.add(node)
            self._end.forget(node)
            if not exchange.was_resent:
                exchange.was_resent = True
                exchange.download = self._end.download(node, exchange.download.records)
                self._encode([exchange], list(self._node_ids()) if self._budget else [])
                return
        elif reason.startswith(TOO_LARGE):
            if _is_of_type(exchange.request, _GET_PARAMETERS):
                reason += " Give the strategy initial_parameters, which saves this upload."
            self._warn(TOO_LARGE, reason)
            exchange.fail(reason, reply.error.code)
            return
        elif records.PACKED in reason:
            self._lacks_the_mod(exchange, "could not read a compressed message")
            return
        elif exchange.terms and node not in self._have_the_mod and is_from_node:
            advice = f"If node {node} failed to read the model, its ClientApp {_ADD_THE_MOD}"
            exchange.fail(f"{reason}\n{advice}", reply.error.code)
            return
        exchange.reply = reply
        if exchange.was_resent:
            exchange.fail(reason, reply.error.code)

    def _lacks_the_mod(self, exchange: Exchange, what: str) -> None:
        self._end.forget(exchange.node)
        self._lack_the_mod.add(exchange.node)
        reason = f"Node {exchange.node} {what}. Its ClientApp {_ADD_THE_MOD}"
        self._warn(_ADD_THE_MOD, reason)
        exchange.fail(reason)

    def _release(self, exchange: Exchange) -> int:
        """Free the bytes that were reserved for a reply, and return how many they were."""
        was_open, exchange.is_open = exchange.is_open, False
        if not (self._budget and was_open and exchange.terms):
            return 0
        self._budget.release(exchange.terms.limit)
        return exchange.terms.limit

    def _run_out(self, budget: Budget, needed: int, is_first: bool, is_resend: bool) -> str:
        """Return the reason for refusing a batch."""
        total = f"budget_mb={budget.nbytes / 1e6:g}"
        if is_first:
            spent = self._traffic.total_bytes
            reason = (
                f"{total} cannot pay for the first round, whose messages take {megabytes(needed)}"
                + f", after {megabytes(spent)} for earlier ones" * bool(spent)
                + ". Raise it, or use fewer nodes."
            )
        elif is_resend:
            reason = f"The rest of {total} cannot pay for a restarted node's whole model."
        elif budget.is_held:
            reason = f"The rest of {total} is reserved for replies that are still awaited."
        else:
            reason = self._refusal = (
                f"{total} ran out in round {budget.round}, so no more messages are sent, and the "
                "strategy keeps the model that it has."
            )
        self._warn(reason, reason)
        return reason

    def _warn(self, topic: Hashable, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            LOGGER.warning("fedmoo: %s", text)


def _is_of_type(message: Message, category: str) -> bool:
    return message.metadata.message_type.partition(".")[0] == category


def _is_training(message: Message) -> bool:
    return _is_of_type(message, MessageType.TRAIN)


def _round_of(message: Message) -> Hashable:
    number = records.setting(message.content, "server-round")
    return message.metadata.group_id or (number if isinstance(number, int) else None)


def _snapshot(content: RecordDict) -> RecordDict:
    """A strategy may change its records while a message that may have to be resent is away."""
    return RecordDict({name: record.copy() for name, record in content.items()})


def _padded_bytes(exchange: Exchange, reply: Message) -> int:
    """Return a length for a coded update that does not depend on the update, or else 0."""
    download, terms = exchange.download, exchange.terms
    is_update = _is_training(exchange.request) and download.records
    if not (terms and is_update and records.payload_in(reply.content)) or download.is_averaged:
        return 0
    weights = sum(t.size for each in download.records.values() for t in each.record.values())
    return terms.target or int(_USUAL_UPLOAD * 4 * weights) + _LEAST_REPLY_BYTES


def _bytes_of(exchanges: Sequence[Exchange]) -> int:
    return sum(records.count_bytes((each.wire or each.request).content) for each in exchanges)
