"""A node's side of every message: it hosts simulated clients, or is one real site."""

from flwr.app import Context, Error, Message, RecordDict

from fedmoo_app.base.errors import FedmooError, light_install_explained, machine_limits_explained
from fedmoo_app.base.machine import importing_torch
from fedmoo_app.flower import site_node, wire
from fedmoo_app.flower.fingerprint import PACKAGE, code_fingerprint
from fedmoo_app.flower.internals import CLIENT_APP_ERROR, refuse_flowers_privacy
from fedmoo_app.flower.messages import (
    LOST_SETTINGS,
    Greeting,
    Introduction,
    ReplyMessage,
    RequestMessage,
)
from fedmoo_app.flower.shared_memory import OUT_OF_REACH, SharedExchange
from fedmoo_app.records.site_config import is_site, site_name


def introduce(message: Message, context: Context) -> Message:
    """Try everything that training will need, so that faults are named before it starts."""
    name = site_name(context.node_config) if is_site(context.node_config) else ""
    own = Introduction(code=code_fingerprint(), location="" if name else str(PACKAGE), site=name)
    try:
        with machine_limits_explained(), light_install_explained():
            greeting = wire.unpack(Greeting, message.content)
            _check_origin(greeting.code)
            if name:
                own = site_node.introduced(own, greeting, context)
            elif greeting.settings is None:
                raise FedmooError(LOST_SETTINGS)
            else:
                with importing_torch():
                    from fedmoo_app.flower.simulation_node import host_for
                backend = host_for(greeting.settings).description
                own = own.model_copy(update={"backend": backend})
    except FedmooError as error:
        own = own.model_copy(update={"problem": str(error)})
    return Message(wire.pack(own), reply_to=message)


def work(message: Message, context: Context) -> Message:
    try:
        with machine_limits_explained(), light_install_explained():
            answer = _as_site if is_site(context.node_config) else _as_host
            return Message(answer(message.content, context), reply_to=message)
    except FedmooError as error:
        return Message(Error(CLIENT_APP_ERROR, str(error)), reply_to=message)


def _as_site(content: RecordDict, context: Context) -> RecordDict:
    asked = wire.unpack(RequestMessage, content)
    briefing = site_node.briefing_for(asked, context)
    _check_origin(briefing.code)
    reply = site_node.answer(briefing, asked.request, context, asked.is_closing)
    return wire.pack(ReplyMessage(server_round=asked.request.server_round, replies=[reply]))


def _as_host(content: RecordDict, _: Context) -> RecordDict:
    with importing_torch():
        from fedmoo_app.flower.simulation_node import replies_to
    shared = SharedExchange.named_in(content)
    asked = shared.read(RequestMessage) if shared else wire.unpack(RequestMessage, content)
    if asked is None:
        raise FedmooError(OUT_OF_REACH)
    if asked.briefing is None:
        raise FedmooError("it has no `data-path`, but was sent a site's work")
    _check_origin(asked.briefing.code)
    number, replies = asked.request.server_round, replies_to(asked.briefing.settings, asked.request)
    if not shared:
        return wire.pack(ReplyMessage(server_round=number, replies=list(replies)))
    for reply in replies:
        shared.write(ReplyMessage(server_round=number, replies=[reply]))
    return shared.name()


def _check_origin(code: str) -> None:
    if code != code_fingerprint():
        raise FedmooError("it runs other fedmoo code than the server")
    refuse_flowers_privacy()
