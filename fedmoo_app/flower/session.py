"""From a grid and settings to a prepared job and the transport that suits its nodes."""

from pathlib import Path

from fedmoo_app.data.sites import federate, refuse_sites
from fedmoo_app.flower.channel import Mailbox
from fedmoo_app.flower.handshake import gather
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.flower.transport import FlowerTransport, MessageTransport
from fedmoo_app.records.settings import Settings
from fedmoo_app.records.sites import read_register
from fedmoo_app.runs.folder import check_output_dir
from fedmoo_app.runs.job import Job, prepare
from fedmoo_app.runs.paths import resolved_by_daemon
from fedmoo_app.runs.progress import Log
from fedmoo_app.runs.resume import checkpoint_to_resume


def connect(mailbox: Mailbox, settings: Settings, log: Log) -> tuple[Job, MessageTransport]:
    settings = resolved_by_daemon(settings, log)
    job = None
    if mailbox.on_ray:
        # There can be no sites, so the job is prepared while Ray starts.
        refuse_sites(settings)
        job = prepare(settings, log)
    elif not settings.resume:
        check_output_dir(settings.output_dir)
    resumes_sites = settings.resume and not job and checkpoint_to_resume(settings)
    known = read_register(Path(settings.output_dir)) if resumes_sites else {}
    attendance = gather(mailbox, settings, log, known)
    if attendance.cards:
        job = prepare(settings, log, sites=federate(attendance.sites))
        return job, SiteTransport(mailbox, job.settings, job.federation, log, attendance)
    job = job or prepare(settings, log)
    nodes, model_bytes = list(attendance.nodes), job.coordinator.weights.nbytes
    log(f"Engine: Flower, {len(nodes)} node{'s' * (len(nodes) > 1)} hosting simulated clients.")
    return job, FlowerTransport(mailbox, job.settings, job.federation, log, nodes, model_bytes)
