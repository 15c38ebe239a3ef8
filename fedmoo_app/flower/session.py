"""From a grid and settings to a job and the transport that suits its nodes."""

from collections.abc import Callable
from pathlib import Path

from fedmoo_app.base.log import Log
from fedmoo_app.base.text import counted
from fedmoo_app.client.host import HostSettings
from fedmoo_app.data.agreement import federate
from fedmoo_app.data.federation import Federation
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.handshake import WaitSettings, gather
from fedmoo_app.flower.messages import NodeSettings
from fedmoo_app.flower.simulation_transport import SimulationTransport, shared_files
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.flower.transport import MessageTransport
from fedmoo_app.records.settings import Settings
from fedmoo_app.records.site_cards import as_at_the_start, read_cards
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.runs.job import Job, checked_folder
from fedmoo_app.runs.paths import refuse_sites, resolved_by_daemon
from fedmoo_app.runs.plan_traits import scores_wanted

# Takes the settings with their paths resolved, and the sites if there are any.
MakeJob = Callable[[Settings, Federation | None], Job]


def connect(
    channel: Channel, settings: Settings, log: Log, make_job: MakeJob, plans: bool
) -> tuple[Job, MessageTransport]:
    """`plans` says whether `make_job` may need the sites' scores of their data."""
    if "plan-goal" in channel.overridden:
        settings = settings.updated({"plan-goal": settings.plan_goal})
    settings = resolved_by_daemon(settings, log)
    job, files, known, run = None, None, {}, ""
    if channel.on_ray:
        # There can be no sites, so the job is made while Ray starts.
        refuse_sites(settings)
        job = make_job(settings, None)
        files = shared_files(job.server.weights.nbytes, job.counts.n_sc, len(channel.online()))
    elif saved := checked_folder(settings):
        run = saved.server.get("privacy", {}).get("run", "")
        known = read_cards(Path(settings.output_dir))
    for_nodes = _for_nodes(job.settings if job else settings, run)
    waiting = settings.pick(WaitSettings)
    wanted = scores_wanted(settings) if plans and not known else ()
    attendance = gather(channel, for_nodes, waiting, log, known, wanted)
    if attendance.cards:
        cards = as_at_the_start(attendance.sites, known)
        job = make_job(settings, federate(cards, for_nodes.data.inherited))
        privacy = job.server.protection.privacy
        for_nodes = _for_nodes(job.settings, privacy.run if privacy else "")
        return job, SiteTransport(channel, for_nodes, waiting, job.federation, log, attendance)
    job = job or make_job(settings, None)
    nodes, model_bytes = list(attendance.nodes), job.server.weights.nbytes
    log(f"Engine: Flower, {counted(len(nodes), 'node')} hosting simulated clients.")
    transport = SimulationTransport(
        channel,
        _for_nodes(job.settings),
        settings.round_timeout,
        job.federation,
        log,
        nodes,
        model_bytes,
        files,
    )
    return job, transport


def _for_nodes(settings: Settings, run: str = "") -> NodeSettings:
    return NodeSettings(data=data_settings(settings), host=settings.pick(HostSettings), run=run)
