"""A node's side of every message: it hosts simulated clients, or is one real site."""

import contextlib
import sys
from dataclasses import asdict, replace

from flwr.app import Array, ArrayRecord, Context, Error, Message

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.flower.startup import importing_torch

with importing_torch():
    from fedmoo_app.backends.devices import choose_device, torch_threads
    from fedmoo_app.client.host import ClientHost
    from fedmoo_app.data.federation import simulate
    from fedmoo_app.data.sites import Site, SiteCard, is_site, parse_site_config, site_name
    from fedmoo_app.flower import wire
    from fedmoo_app.flower.messages import (
        PACKAGE,
        Answer,
        Greeting,
        Introduction,
        Order,
        code_fingerprint,
    )
    from fedmoo_app.protocol.exchange import Reply
    from fedmoo_app.records.settings import Settings
    from fedmoo_app.surrogate.complexity import dataset_complexity

# Flower's code for an error that the ClientApp itself reports.
_CLIENT_APP_ERROR = 2
_STATE = "fedmoo-client-state"

# One host a process, which all of a Ray actor's nodes share.
_hosts: dict[Settings, ClientHost] = {}


def introduce(message: Message, context: Context) -> Message:
    """Try everything that training will need, so that faults are named before it starts."""
    name = site_name(context.node_config) if is_site(context.node_config) else ""
    introduction = Introduction(code_fingerprint(), "" if name else str(PACKAGE), name)
    try:
        greeting = wire.unpack(Greeting, message.content)
        _require_same_code(greeting.code)
        if name:
            introduction = replace(introduction, card=_card(greeting, context))
        else:
            _simulation_host(greeting.settings)
    except FedmooError as error:
        introduction = replace(introduction, problem=str(error))
    return Message(wire.pack(introduction), reply_to=message)


def work(message: Message, context: Context) -> Message:
    try:
        order = wire.unpack(Order, message.content)
        _require_same_code(order.code)
        with torch_threads(order.settings.threads):
            if is_site(context.node_config):
                replies = _as_site(order, context)
            else:
                replies = list(_simulation_host(order.settings).answer(order.request))
    except FedmooError as error:
        return Message(Error(_CLIENT_APP_ERROR, str(error)), reply_to=message)
    return Message(wire.pack(Answer(order.request.server_round, replies)), reply_to=message)


def granted_cores() -> int:
    """A Ray actor's CPUs; on a SuperNode, where Ray is never loaded, the machine's."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    return usable_cores()


def _require_same_code(code: str) -> None:
    if code != code_fingerprint():
        raise FedmooError("it runs other fedmoo code than the server")


def _simulation_host(settings: Settings) -> ClientHost:
    if settings not in _hosts:
        while _hosts:
            _hosts.popitem()[1].close()
        choose_device(settings.device)
        with torch_threads(settings.threads):
            holding = simulate(settings).holding
            assert holding is not None
            workers = max(1, granted_cores() // settings.threads)
            _hosts[settings] = ClientHost(settings, holding, workers)
    return _hosts[settings]


def _card(greeting: Greeting, context: Context) -> SiteCard:
    choose_device(greeting.settings.device)
    site = Site(greeting.settings, parse_site_config(context.node_config))
    complexity = None
    if greeting.wants_complexity:
        # One class, or too few samples of each: the planner does without this site's score.
        with contextlib.suppress(FedmooError, ValueError):
            complexity = asdict(dataset_complexity(site.dataset))
    return site.card(complexity)


def _as_site(order: Order, context: Context) -> list[Reply]:
    if order.agreement is None:
        raise FedmooError("it is a real site, but was asked to simulate clients")
    holding = Site(order.settings, parse_site_config(context.node_config)).holding(order.agreement)
    if order.request.tasks.keys() != holding.clients.keys():
        raise FedmooError("it was sent another site's work")
    (client,) = holding.clients
    stored = context.state.array_records.get(_STATE)
    request = replace(order.request, client_state={client: stored["own"].numpy()} if stored else {})
    with contextlib.closing(ClientHost(order.settings, holding)) as host:
        (reply,) = host.answer(request)
    if reply.client_state is not None:
        context.state[_STATE] = ArrayRecord({"own": Array(reply.client_state)})
    return [replace(reply, client_state=None)]
