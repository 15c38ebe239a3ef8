"""A node that is one real site. It imports torch only for a run that needs it."""

import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import importing_torch
from fedmoo_app.client.downloads import ModelFiles
from fedmoo_app.client.site import light
from fedmoo_app.client.site.data_watch import DataWatch
from fedmoo_app.client.site.kept_state import KeptState, finish_run, reopen_run
from fedmoo_app.client.site.privacy_budget import SiteBudget
from fedmoo_app.client.site.site import Site
from fedmoo_app.client.site.terms import (
    admitted,
    check_terms,
    demands_privacy,
    discreetly,
    released,
    tells_all,
)
from fedmoo_app.client.stage import own_answer
from fedmoo_app.client.table_host import TableHost
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.sites.description import Describer
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import (
    LOST_SETTINGS,
    Briefing,
    Greeting,
    Introduction,
    NodeSettings,
    RequestMessage,
)
from fedmoo_app.protocol.exchange import WORK_SECONDS, Reply, Request, Work
from fedmoo_app.protocol.protection import UNNOISED_REFUSAL
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_config import SiteConfig, parse_site_config
from fedmoo_app.stages import check_at_a_site, client_stages

_STATE, _SECRETS = "fedmoo-client-state", "fedmoo-secrets"
_NOTES, _LACKED = "fedmoo-data-notes", "fedmoo-lacked-columns"
_SETTINGS, _MODEL = "fedmoo-greeting-settings", "fedmoo-queried-model"


def introduced(bare: Introduction, greeting: Greeting, context: Context) -> Introduction:
    config = parse_site_config(context.node_config)
    if greeting.finished_state:
        tag, most = greeting.finished_state, config.keep_finished_runs
        finish_run(tag, config.name, greeting.finished_by, most)
        return bare
    if greeting.resumed_state:
        has_pruned = not reopen_run(greeting.resumed_state)
        return bare.model_copy(update={"has_pruned": has_pruned})
    if settings := greeting.settings:
        context.state[_SETTINGS] = ConfigRecord({"json": settings.model_dump_json()})
    else:
        settings = NodeSettings.model_validate_json(_kept_text(context, _SETTINGS))
    if not (greeting.agreed or greeting.queries):
        # A run begins or resumes.
        context.state[_NOTES], context.state[_LACKED] = ConfigRecord(), ConfigRecord()
    terms = settings.host.terms
    check_terms(config, settings.host, settings.data, settings.run)
    if terms.privacy and greeting.wanted_scores:
        raise FedmooError(UNNOISED_REFUSAL)
    light.refuse_if_only_light(config, settings.needs_torch)
    light.check_own_terms(config, settings.host.model.model)
    _check_stages(settings)
    if demands_privacy(config) and not greeting.queries:
        SiteBudget(config, terms).check_room(settings.run)
    with discreetly(terms):
        if greeting.queries:
            site = Site(settings.data, config, has_joined=True)
            return bare.model_copy(update={"answers": site.answers(greeting.queries, terms)})
        return _with_card(
            bare, greeting, settings, _unchanged_site(config, settings, context, False)
        )


def _kept_text(context: Context, key: str) -> str:
    if key not in context.state.config_records:
        raise FedmooError(LOST_SETTINGS)
    return str(context.state.config_records[key]["json"])


def _check_stages(settings: NodeSettings) -> None:
    # It may import the user's code, and torch with that.
    with importing_torch() if settings.needs_torch else nullcontext():
        check_at_a_site(settings.host)


def _unchanged_site(
    config: SiteConfig, settings: NodeSettings, context: Context, has_joined: bool
) -> Site:
    """Raises if its data are no longer those that it brought to the run."""
    watch, dropped = _watch(config, settings, context), settings.data.options.drop_columns
    # Finding them out costs a second reading of the file.
    known = context.state.config_records.get(_LACKED, ConfigRecord())
    lacked = str(known["names"]).split(",") if known.get("of") == dropped else []
    with watch.reading():
        site = Site(settings.data, config, has_joined=has_joined, lacked=list(filter(None, lacked)))
    watch.check_samples(site.dataset)
    context.state[_NOTES] = ConfigRecord({**watch.notes})
    context.state[_LACKED] = ConfigRecord({"of": dropped, "names": ",".join(site.lacked)})
    return site


def _watch(config: SiteConfig, settings: NodeSettings, context: Context) -> DataWatch:
    noted = context.state.config_records.get(_NOTES, ConfigRecord())
    notes = {name: str(digest) for name, digest in noted.items()}
    return DataWatch(config, settings.data, settings.run, notes)


def _with_card(
    bare: Introduction, greeting: Greeting, settings: NodeSettings, site: Site
) -> Introduction:
    config, scores = site.config, None
    obstacle = _obstacle(settings, config, site.objective, site.tried_schema)
    wanted = () if site.is_test_client else greeting.wanted_scores
    is_table = light.has_table_model(settings.host, site.tried_schema)
    if not is_table and (obstacle or (wanted and not light.is_only_light(config))):
        with importing_torch():
            from fedmoo_app.backends.devices import choose_device
            from fedmoo_app.surrogate.site_scores import site_scores
        choose_device(settings.host.model.device)
        scores = site_scores(site.dataset, wanted)
    card = site.card(settings.host, scores)
    backend = TableHost.description if is_table else light.BACKEND
    fields = {
        "card": card,
        "backend": f"torch, for {obstacle}" if obstacle else backend,
        "validates": site.validates and card.scores == "all",
        "lacked": site.lacked,
        "misfit": site.misfit(greeting.agreed, greeting.other_classes) if greeting.agreed else "",
    }
    return bare.model_copy(update=fields)


def briefing_for(asked: RequestMessage, context: Context) -> Briefing:
    """Each message starts a process, but Flower keeps the context for the run."""
    key = f"fedmoo-briefing-{asked.name}"
    if asked.briefing:
        context.state[key] = ConfigRecord({"json": asked.briefing.model_dump_json()})
        return asked.briefing
    if asked.amendment:
        try:
            text = wire.inflated(asked.amendment, _kept_text(context, _SETTINGS).encode())
            context.state[key] = ConfigRecord({"json": text.decode()})
        except ValueError:
            raise FedmooError(LOST_SETTINGS) from None
    with wire.malformed():
        return Briefing.model_validate_json(_kept_text(context, key))


def _with_model(request: Request, context: Context) -> Request | None:
    """A round's model travels once. None if it was left out, and the site has not kept it."""
    if request.is_keying or request.baseline:
        return request
    kept, weights = context.state.config_records.get(_MODEL, ConfigRecord()), request.weights
    if not weights.size:
        values = kept.get("values")
        if kept.get("round") != request.server_round or not isinstance(values, bytes):
            return None
        weights = np.frombuffer(values, str(kept["dtype"])).copy()
    context.state[_MODEL] = ConfigRecord(
        {"round": request.server_round, "dtype": weights.dtype.name, "values": weights.tobytes()}
        if request.keeps_model
        else {}
    )
    return replace(request, weights=weights)


def answer(
    briefing: Briefing, request: Request, context: Context, is_closing: bool = False
) -> Reply:
    if briefing.agreement is None:
        raise FedmooError("it is a real site, but was asked to simulate clients")
    config, settings = parse_site_config(context.node_config), briefing.settings
    client, began = briefing.agreement.names.index(config.name), time.perf_counter()
    if list(request.work) != [client]:
        raise FedmooError("it was sent another site's work")
    # It takes no secrets from the server.
    secrets = context.state.config_records.get(_SECRETS, ConfigRecord()).get("json")
    request = replace(request, secrets={client: secrets} if isinstance(secrets, bytes) else {})
    terms, stages = settings.host.terms, client_stages(settings.host)
    check_terms(config, settings.host, settings.data, settings.run)
    # Before it spends any of its privacy budget on the request.
    _watch(config, settings, context).check_files()
    if Work.DESCRIBE in request.work[client]:
        if not tells_all(config, terms):
            return Reply(client)
        data = _unchanged_site(config, settings, context, True).host_data(briefing.agreement)
        describer, shard = Describer(data.dataset.schema), data.clients[client].shard
        return Reply(client, description=describer.describe(data.dataset, shard, data.least_rows))
    if not (complete := _with_model(request, context)):
        return Reply(client, lacks="base")
    if (request := complete).is_keying:
        reply = own_answer(stages, request, client)
    else:
        _check_stages(settings)
        request = admitted(config, terms, stages, settings.run, request)
        with discreetly(terms):
            site = _unchanged_site(config, settings, context, has_joined=True)
            data = site.host_data(briefing.agreement)
            reply = _worked(request, data, config, settings, context)
    if is_closing:
        tag = request.state_tags.get(client) or reply.state_tag
        finish_run(tag, config.name, briefing.agreement.names, config.keep_finished_runs)
    if reply.secrets:
        context.state[_SECRETS] = ConfigRecord({"json": reply.secrets})
    if request.is_timed:
        reply.metrics[WORK_SECONDS] = time.perf_counter() - began
    return released(config, terms, stages, request, reply)


def _worked(
    request: Request, data: HostData, config: SiteConfig, settings: NodeSettings, context: Context
) -> Reply:
    """Its state goes to disk, or else into the context, which a restart loses."""
    ((client, own),) = data.clients.items()
    owner = f"private {settings.run}" if settings.data.options.is_private else ""
    kept = KeptState(request.state_tags.get(client, ""), owner)
    passing = context.state.array_records.get(_STATE + owner, ArrayRecord())
    state = {name: array.numpy() for name, array in passing.items()} or kept.state
    request, stages = replace(request, client_state={client: state}), client_stages(settings.host)
    obstacle = _obstacle(settings, config, own.objective, data.dataset.schema)
    files = ModelFiles(config.name, settings.host.model.model)
    if light.has_table_model(settings.host, data.dataset.schema):
        (reply,) = TableHost(settings.host, data, stages, files=files).answer(request)
    elif obstacle:
        with importing_torch():
            from fedmoo_app.client.site.round import answer_as_site
        reply = answer_as_site(request, data, config, settings.host, stages, settings.data, kept)
    else:
        reply = light.LightHost(settings.host, data, stages, files).answer(request)
    reply = kept.keep_if_possible(reply, request.server_round)
    if reply.client_state or reply.state_tag:
        arrays = {name: Array(values) for name, values in reply.client_state.items()}
        context.state[_STATE + owner] = ArrayRecord(arrays)
    return reply


def _obstacle(settings: NodeSettings, config: SiteConfig, objective: str, schema: Schema) -> str:
    """What needs torch, if anything."""
    found = settings.needs_torch or light.own_obstacle(settings.host, config, objective, schema)
    light.refuse_if_only_light(config, found)
    return found
