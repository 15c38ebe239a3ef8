"""From a grid and settings to a job and the transport that suits its nodes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.log import Log
from fedmoo_app.base.registry import is_none
from fedmoo_app.base.text import counted, listed
from fedmoo_app.base.traffic import LONG_POLL
from fedmoo_app.client.site.data import check_dropped_somewhere
from fedmoo_app.data.clients.federation import DataSettings, Federation
from fedmoo_app.data.clients.outside import named_sites
from fedmoo_app.data.sites.agreement import classes_to_compare
from fedmoo_app.data.sites.disagreements import Tolerance
from fedmoo_app.flower import wire
from fedmoo_app.flower.channel import Channel, one_line
from fedmoo_app.flower.exposure import exposure_warnings
from fedmoo_app.flower.fingerprint import code_fingerprint
from fedmoo_app.flower.handshake import WaitSettings, gather, inquire
from fedmoo_app.flower.messages import Greeting, Introduction, NodeSettings
from fedmoo_app.flower.simulation_transport import SimulationTransport, share_out, shared_files
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.flower.transport import MessageTransport
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import Answer, Query
from fedmoo_app.records.plan import Counts
from fedmoo_app.records.site_cards import SiteCard, as_at_the_start, naming_changed, read_cards
from fedmoo_app.runs.clashes import needs_of
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.runs.federations import Sites, for_sites, of_sites
from fedmoo_app.runs.job import Job, checked_folder
from fedmoo_app.runs.late_sites import with_late_site
from fedmoo_app.runs.light_sites import setting_that_needs_torch
from fedmoo_app.runs.paths import refuse_sites, resolved_by_daemon
from fedmoo_app.runs.planning.table_plan import may_take_tables
from fedmoo_app.runs.planning.traits import scores_wanted
from fedmoo_app.server.ledger import too_small
from fedmoo_app.server.meter import TRAFFIC
from fedmoo_app.settings import Settings
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.tabular import EITHER

# Takes the settings with their paths resolved, and the sites if there are any.
MakeJob = Callable[[Settings, Federation | None], Job]
# Greets nodes again, each with these fields, and returns their answers by name.
_Inquiry = Callable[[Mapping[int, Mapping[str, object]]], dict[str, Introduction]]
# A larger app has more than its settings.
_MINIMAL_APP_BYTES = 50_000
# What a plan expects of a briefing, beside its schema.
_USUAL_BRIEFING = 300
_NO_LONG_POLL = (
    "Note: a site does not use fedmoo's long poll, so each exchange counts {:g} kB. The SuperLink "
    "and the SuperNodes of `fedmoo federation-setup` take far fewer bytes."
)


def connect(
    channel: Channel, settings: Settings, log: Log, make_job: MakeJob, planned: Counts | None
) -> tuple[Job, MessageTransport]:
    """Unless the run is `planned` already, `make_job` may need the sites' scores of their data."""
    # An app of an earlier release declares values in place of `auto`, so only `--run-config`
    # shows that one of those was chosen.
    config = settings.as_config()
    settings = settings.updated(
        {key: value for key, value in channel.overrides.items() if config.get(key) == value}
    )
    settings = resolved_by_daemon(settings, log)
    job, files, known, late, run = None, None, {}, [], ""
    counts, hosts, cores = planned, 0, 0
    noised, meter, sent = planned.noised if planned else None, channel.meter, 0
    if channel.on_ray:
        # There can be no sites, so the job is made while Ray starts.
        refuse_sites(settings)
        job = make_job(settings, None)
        files = shared_files(job.server.weights.nbytes, job.counts.n_sc, len(channel.online()))
        pool = channel.actor_pool(settings.wait_timeout)
        hosts, cores = share_out(pool, len(channel.online()), job.counts.n_sc)
    elif saved := checked_folder(settings):
        run, counts = saved.privacy_run, saved.counts
        cards = read_cards(Path(settings.output_dir))
        present_then = [*saved.clients, *named_sites(settings.test_clients, list(cards))]
        known = {name: cards[name] for name in present_then if name in cards}
        late = saved.late_sites
        if settings.ledger != "payload" and (known or Path(settings.output_dir, TRAFFIC).exists()):
            sent = max(
                meter.keep_in(Path(settings.output_dir)), saved.server["ledger"]["total_bytes"]
            )
    if not channel.on_ray:
        for warning in exposure_warnings():
            log(warning)
    data = (
        data_settings(job.settings, job.federation.noised) if job else for_sites(settings, noised)
    )
    expected = job.settings if job else _with_likely_model(settings, counts)
    for_nodes = _for_nodes(expected, data, noised.run if noised else run, cores)
    waiting = settings.pick(WaitSettings)
    wanted = () if planned or known or not settings.num_server_rounds else scores_wanted(settings)
    require = partial(_require, channel, settings, sent)
    on_greeting = (lambda nbytes: None) if channel.on_ray else require
    attendance = gather(channel, for_nodes, waiting, log, known, wanted, len(late), on_greeting)
    if attendance.cards:
        names = {node: card.name for node, card in attendance.cards.items()}

        greeting = Greeting(code=code_fingerprint(), settings=for_nodes)

        def inquiry(fields: Mapping[int, Mapping[str, object]]) -> dict[str, Introduction]:
            greetings = {node: greeting.model_copy(update=own) for node, own in fields.items()}
            return inquire(channel, greetings, names, settings.round_timeout, require)

        def ask(asked: Sequence[str], queries: Sequence[Query]) -> list[list[Answer]]:
            nodes = [node for node, name in names.items() if name in asked]
            replies = inquiry({node: {"queries": tuple(queries)} for node in nodes})
            return [each.answers for each in replies.values()]

        if not known:
            check_dropped_somewhere(settings.drop_columns, attendance.lacked)
        present = Sites(as_at_the_start(attendance.sites, known), ask)
        sites = of_sites(settings, present, noised, late)
        if not known:
            _check_fit(attendance.cards, sites, data.tolerance, inquiry)
        briefing = _USUAL_BRIEFING + len(wire.deflated(sites.schema.model_dump_json().encode()))
        channel.links.provide_for(names)
        link, link.opening = meter.link, meter.pending + len(sites.roster.addresses) * briefing
        with naming_changed(present.cards, known), _naming_the_app(channel, settings):
            job = make_job(settings, replace(sites, validates=attendance.validates, link=link))
        _reopen_states(job, names, inquiry)
        privacy = job.server.stages.get(Privacy)
        data = for_sites(job.settings, sites.noised)
        for_nodes = _for_nodes(job.settings, data, privacy.run if privacy else "")
        to_sites = SiteTransport(channel, for_nodes, waiting, job.federation, log, attendance)
        if job.server.overheads.link:
            job.server.connect(meter, sent)
            if link.connection != LONG_POLL:
                log(_NO_LONG_POLL.format(link.connection.envelope / 1000))
        return job, to_sites
    job = job or make_job(settings, None)
    nodes, model_bytes = list(attendance.nodes), job.server.weights.nbytes
    log(f"Engine: Flower, {counted(len(nodes), 'node')} hosting simulated clients.")
    transport = SimulationTransport(
        channel,
        _for_nodes(job.settings, data_settings(job.settings, job.federation.noised), cores=cores),
        settings.round_timeout,
        job.federation,
        log,
        nodes,
        model_bytes,
        files,
        hosts,
    )
    return job, transport


def _with_likely_model(settings: Settings, counts: Counts | None) -> Settings:
    """For the greeting, before the server knows whether the sites hold a table.

    A run without rounds is greeted in the same way, so that light sites can describe any table.
    """
    if counts:
        return settings.updated(counts.model)
    return settings.updated({"model": EITHER}) if may_take_tables(settings) else settings


def _require(channel: Channel, settings: Settings, sent: int, nbytes: int) -> None:
    """Refuse a budget that cannot pay for these greetings, after all that has been `sent`."""
    needed = sent + channel.meter.pending + nbytes
    limits = {"budget-mb": settings.budget_mb} | ({} if sent else {"pace-mb": settings.pace_mb})
    purpose = "the traffic so far, " * bool(sent) + "the app and the greetings alone"
    for key, megabytes in limits.items() if settings.ledger != "payload" else ():
        if 0 < megabytes * MEGABYTE < needed:
            with _naming_the_app(channel, settings):
                raise too_small(key, megabytes, needed, purpose)


@contextlib.contextmanager
def _naming_the_app(channel: Channel, settings: Settings) -> Iterator[None]:
    """The checkout as an app can take more than a whole run."""
    try:
        yield
    except SettingError as error:
        key, value, problem, example = error.args
        nbytes = channel.links.app_bytes * (settings.ledger != "payload")
        if key not in ("budget-mb", "pace-mb") or nbytes <= _MINIMAL_APP_BYTES:
            raise
        problem += (
            f". Each site fetches an app of {nbytes / MEGABYTE:.2g} MB, where "
            "`fedmoo federation-app` writes one of a few kilobytes"
        )
        raise SettingError(key, value, problem, example) from None


def _check_fit(
    cards: Mapping[int, SiteCard], sites: Federation, tolerance: Tolerance, inquiry: _Inquiry
) -> None:
    """A site with classes too rare to name compares its labels with the others' itself.

    A test client had no say in the schema, and checks that its data fit it.
    """
    outside = sites.roster.outside
    others = classes_to_compare([c for c in cards.values() if c.name not in outside], tolerance)
    others |= dict.fromkeys(outside, ())
    fields = {
        node: {"agreed": sites.schema, "other_classes": others[card.name]}
        for node, card in cards.items()
        if card.name in others
    }
    for name, answer in inquiry(fields).items():
        if answer.misfit:
            raise FedmooError(f"Site {name!r} cannot take part: {one_line(answer.misfit)}.")


def _reopen_states(job: Job, names: Mapping[int, str], inquiry: _Inquiry) -> None:
    """Of a resumed run. It can do without a codec's residual, but not without the other states."""
    settings, server = job.settings, job.server
    tags = {job.federation.roster.names[client]: tag for client, tag in server.states.tags.items()}
    answers = inquiry(
        {n: {"resumed_state": tags[name]} for n, name in names.items() if name in tags}
    )
    corrects = not is_none(settings.correction) and server.rounds < settings.num_server_rounds
    pruned = [repr(name) for name, answer in answers.items() if answer.has_pruned]
    if pruned and (corrects or not is_none(settings.personalise)):
        raise FedmooError(
            f"This run cannot go on, as site {listed(pruned, 5)} deleted its state of it when a "
            "later run finished. Start a new run with init-from. A site keeps the states of more "
            "runs with keep-finished-runs in its node config."
        )


def with_arrivals(job: Job, transport: SiteTransport, log: Log) -> Job:
    for card in transport.directory.newcomers():
        try:
            widened = with_late_site(job, card)
        except FedmooError as error:
            transport.directory.turn_away(card.name, str(error))
            continue
        for warning in widened.federation.warnings[len(job.federation.warnings) :]:
            log(f"Warning: {warning}")
        job = widened
        transport.welcome(card, job.federation)
        log(f"Site {card.name!r} joins from round {job.server.rounds + 1}.")
    return job


def _for_nodes(
    settings: Settings, data: DataSettings, run: str = "", cores: int = 0
) -> NodeSettings:
    host = settings.pick(HostSettings)
    needs_torch = setting_that_needs_torch(settings, needs_of(settings))
    return NodeSettings(data=data, host=host, run=run, needs_torch=needs_torch, cores=cores)
