"""A node's side of every message: it hosts simulated clients, or is one real site."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from fedmoo_app.base.errors import FedmooError, machine_limits_explained
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.flower.startup import importing_torch

with importing_torch():
    from fedmoo_app.backends.devices import choose_device, torch_threads
    from fedmoo_app.client.host import ClientHost
    from fedmoo_app.client.masking import answer_keying
    from fedmoo_app.client.site import Site
    from fedmoo_app.client.site_round import answer_as_site
    from fedmoo_app.client.site_terms import UNNOISED_REFUSAL, admit, check_terms, released
    from fedmoo_app.data.federation import simulate
    from fedmoo_app.flower import wire
    from fedmoo_app.flower.fingerprint import PACKAGE, code_fingerprint
    from fedmoo_app.flower.foreign_privacy import refuse_flowers_privacy
    from fedmoo_app.flower.messages import (
        Briefing,
        Greeting,
        Introduction,
        NodeSettings,
        ReplyMessage,
        RequestMessage,
    )
    from fedmoo_app.flower.shared_memory import OUT_OF_REACH, SharedExchange
    from fedmoo_app.protocol.exchange import Reply, Request
    from fedmoo_app.records.site_cards import SiteCard
    from fedmoo_app.records.site_config import is_site, parse_site_config, site_name
    from fedmoo_app.surrogate.site_scores import site_scores

# Flower's code for an error that the ClientApp itself reports.
_CLIENT_APP_ERROR = 2
_STATE, _SECRETS = "fedmoo-client-state", "fedmoo-secrets"

# One host a process, which all of a Ray actor's nodes share.
_hosts: dict[NodeSettings, ClientHost] = {}


def introduce(message: Message, context: Context) -> Message:
    """Try everything that training will need, so that faults are named before it starts."""
    name = site_name(context.node_config) if is_site(context.node_config) else ""
    card, backend, problem = None, "", ""
    try:
        with machine_limits_explained():
            greeting = wire.unpack(Greeting, message.content)
            _require_same_code(greeting.code)
            refuse_flowers_privacy()
            if name:
                card = _card(greeting, context)
            else:
                backend = _simulation_host(greeting.settings).backend.description
    except FedmooError as error:
        problem = str(error)
    location = "" if name else str(PACKAGE)
    introduction = Introduction(
        code=code_fingerprint(),
        location=location,
        site=name,
        card=card,
        backend=backend,
        problem=problem,
    )
    return Message(wire.pack(introduction), reply_to=message)


def work(message: Message, context: Context) -> Message:
    try:
        with machine_limits_explained():
            return Message(_answer(message.content, context), reply_to=message)
    except FedmooError as error:
        return Message(Error(_CLIENT_APP_ERROR, str(error)), reply_to=message)


def _answer(content: RecordDict, context: Context) -> RecordDict:
    shared = None if is_site(context.node_config) else SharedExchange.named_in(content)
    asked = shared.read(RequestMessage) if shared else wire.unpack(RequestMessage, content)
    if asked is None:
        raise FedmooError(OUT_OF_REACH)
    briefing, number = _briefing(asked, context), asked.request.server_round
    _require_same_code(briefing.code)
    refuse_flowers_privacy()
    with torch_threads(briefing.settings.host.threads):
        if is_site(context.node_config):
            replies: Iterable[Reply] = [_as_site(briefing, asked.request, context)]
        else:
            replies = _simulation_host(briefing.settings).answer(asked.request)
        if not shared:
            return wire.pack(ReplyMessage(server_round=number, replies=list(replies)))
        for reply in replies:
            shared.write(ReplyMessage(server_round=number, replies=[reply]))
    return shared.name()


def granted_cores() -> int:
    """A Ray actor's CPUs; on a SuperNode, where Ray is never loaded, the machine's."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    return usable_cores()


def _briefing(asked: RequestMessage, context: Context) -> Briefing:
    """Each message starts a process on a site, but Flower keeps the context for the run."""
    key = f"fedmoo-briefing-{asked.name}"
    if asked.briefing:
        if is_site(context.node_config):
            context.state[key] = ConfigRecord({"json": asked.briefing.model_dump_json()})
        return asked.briefing
    if key not in context.state.config_records:
        raise FedmooError("it has lost the run's settings")
    return Briefing.model_validate_json(str(context.state.config_records[key]["json"]))


def _require_same_code(code: str) -> None:
    if code != code_fingerprint():
        raise FedmooError("it runs other fedmoo code than the server")


def _simulation_host(settings: NodeSettings) -> ClientHost:
    if settings not in _hosts:
        while _hosts:
            _hosts.popitem()[1].close()
        choose_device(settings.host.model.device)
        with torch_threads(settings.host.threads):
            data = simulate(settings.data).data
            assert data is not None
            workers = max(1, granted_cores() // settings.host.threads)
            _hosts[settings] = ClientHost(settings.host, data, workers)
    return _hosts[settings]


def _card(greeting: Greeting, context: Context) -> SiteCard:
    choose_device(greeting.settings.host.model.device)
    config, settings = parse_site_config(context.node_config), greeting.settings
    check_terms(config, settings.host.terms, settings.run)
    if settings.host.terms.privacy != settings.data.privacy or (
        settings.data.privacy and greeting.wanted_scores
    ):
        raise FedmooError(UNNOISED_REFUSAL)
    site = Site(settings.data, config)
    return site.card(
        greeting.settings.host.model, site_scores(site.dataset, greeting.wanted_scores)
    )


def _as_site(briefing: Briefing, request: Request, context: Context) -> Reply:
    if briefing.agreement is None:
        raise FedmooError("it is a real site, but was asked to simulate clients")
    config, settings = parse_site_config(context.node_config), briefing.settings
    client = briefing.agreement.names.index(config.name)
    if list(request.work) != [client]:
        raise FedmooError("it was sent another site's work")
    # It takes no secrets from the server.
    kept = context.state.config_records.get(_SECRETS, ConfigRecord()).get("json")
    request = replace(request, secrets={client: kept} if isinstance(kept, bytes) else {})
    if request.is_keying:
        reply = answer_keying(request, client)
    else:
        admit(config, settings.host.terms, request)
        data = Site(settings.data, config, has_joined=True).host_data(briefing.agreement)
        stored = context.state.array_records.get(_STATE, ArrayRecord())
        state = {name: array.numpy() for name, array in stored.items()}
        reply = answer_as_site(request, data, config, settings.host, settings.data, state)
        reply = released(config, request, reply)
    if reply.client_state:
        arrays = {name: Array(values) for name, values in reply.client_state.items()}
        context.state[_STATE] = ArrayRecord(arrays)
    if reply.secrets:
        context.state[_SECRETS] = ConfigRecord({"json": reply.secrets})
    return replace(reply, client_state={}, secrets=b"")
