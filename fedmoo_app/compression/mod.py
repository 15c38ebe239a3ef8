"""The nodes' side."""

import contextlib
import copy
import inspect
from collections.abc import Callable

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict

from fedmoo_app.codecs.arrays.averaging import FINE_UPLOADS
from fedmoo_app.codecs.arrays.endpoints import Request
from fedmoo_app.codecs.arrays.payloads import PayloadError, decoding
from fedmoo_app.codecs.arrays.rounded import RoundedModel
from fedmoo_app.compression import records
from fedmoo_app.compression.records import KEY

# Flower's code for an error of unknown kind.
ERROR_CODE = 0
# The reason of a reply that was not sent because it would break the budget.
TOO_LARGE = "The reply does not fit in what is left of budget_mb"

_STATE = f"{KEY}.compression"


def compression_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Decode the messages of a `CompressedGrid`, and encode the replies. Others pass unchanged.

    It must be the first of the ClientApp's mods, so that the others see ordinary records. It keeps
    the last model in `context.state`, as the reference for the next delta.
    """
    if not message.has_content() or (payload := records.payload_in(message.content)) is None:
        return call_next(message, context)
    state = context.state.array_records.get(_STATE, ArrayRecord())
    try:
        request = Request(payload, _models_in(state))
        with decoding("model"):
            plain = with_content(message, records.unpacked(message.content, request.records))
    except PayloadError as error:
        context.state.pop(_STATE, None)
        return Message(Error(ERROR_CODE, f"{records.RESEND} {error}"), reply_to=message)
    if _adds_noise(call_next):
        # Steps follow the update, so coarse ones would multiply the noise that it mostly is.
        coarseness = min(request.terms.coarseness, FINE_UPLOADS)
        request.terms = request.terms._replace(coarseness=coarseness)
    # The handler finds only its own records in the state.
    context.state.pop(_STATE, None)
    try:
        reply = call_next(plain, context)
        if reply.has_content():
            reply = _encoded(reply, request, message)
        # After any error, the server expects the node to have the models that it had before.
        if reply.has_content():
            state = ArrayRecord(
                {
                    digest: state.get(digest) or Array("", (), KEY, model.to_bytes())
                    for digest, model in request.kept.items()
                }
            )
        return reply
    finally:
        context.state[_STATE] = state


def with_content(message: Message, content: RecordDict) -> Message:
    """The copy shares the original's metadata, into which a grid writes the message's id."""
    other = copy.copy(message)
    other.content = content
    return other


def _adds_noise(call_next: object) -> bool:
    """Look for Flower's LocalDpMod among the later mods. Only the steps depend on finding it."""
    if not inspect.isfunction(call_next) or not call_next.__module__.startswith("flwr."):
        return any(each.__name__ == "LocalDpMod" for each in type(call_next).__mro__)
    return any(map(_adds_noise, inspect.getclosurevars(call_next).nonlocals.values()))


def _models_in(state: ArrayRecord) -> dict[str, RoundedModel]:
    models = {}
    for digest, array in state.items():
        # A model that cannot be read is sent again.
        with contextlib.suppress(ValueError, TypeError):
            models[digest] = RoundedModel.from_bytes(array.data)
    return models


def _encoded(reply: Message, request: Request, message: Message) -> Message:
    content, limit = reply.content, request.terms.limit
    large = records.large_records(content)
    updates = request.updates({name: records.tensors_of(each) for name, each in large.items()})
    updates = {name: update for name, update in updates.items() if update.gains}
    if updates or request.terms.confirm:
        other_bytes = records.count_bytes(records.packed(content, updates, b""))
        content = records.packed(content, updates, request.reply(updates, other_bytes))
    if limit and (nbytes := records.count_bytes(content)) > limit:
        reason = f"{TOO_LARGE}: it has {nbytes:,} bytes, and this node's share is {limit:,}."
        return Message(Error(ERROR_CODE, reason), reply_to=message)
    return with_content(reply, content)
