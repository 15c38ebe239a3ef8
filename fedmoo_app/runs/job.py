"""From settings to a job that is ready to train."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fedmoo_app.base.log import Log, one_plain_line
from fedmoo_app.base.notes import kept_notes
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.records.checkpoint import Checkpoint
from fedmoo_app.records.plan import Counts
from fedmoo_app.runs.diagnostics.duration import time_lines
from fedmoo_app.runs.diagnostics.opening import opening_lines, opening_notes, opening_warnings
from fedmoo_app.runs.diagnostics.selection import selection_lines
from fedmoo_app.runs.federations import simulated
from fedmoo_app.runs.folder import check_output_dir
from fedmoo_app.runs.guarantee import protection_lines
from fedmoo_app.runs.planning.adapter import trainable_of
from fedmoo_app.runs.planning.plan import choose_counts
from fedmoo_app.runs.planning.question import Engine
from fedmoo_app.runs.planning.table_plan import model_by_default
from fedmoo_app.runs.resume import (
    as_it_trained,
    as_resumed,
    check_same_clients,
    checkpoint_to_resume,
    restore,
)
from fedmoo_app.runs.setup import Setup, set_up
from fedmoo_app.runs.tensorboard import check_tensorboard
from fedmoo_app.server.server import Server
from fedmoo_app.settings import Settings


@dataclass(frozen=True)
class Job:
    setup: Setup
    counts: Counts
    server: Server
    # What `tell_and_keep` was given while the data and the model were loaded.
    loading_notes: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        """Those that are known before training."""
        return opening_warnings(self.setup, self.server)

    @property
    def notes(self) -> list[str]:
        return opening_notes(self.setup, self.server, self.loading_notes)

    @property
    def settings(self) -> Settings:
        return self.setup.settings

    @property
    def federation(self) -> Federation:
        return self.setup.federation


def prepare(
    settings: Settings,
    log: Log,
    sites: Federation | None = None,
    initial: dict[str, Tensor] | None = None,
    engine: Engine = "local",
) -> Job:
    """Load, check and plan, once a run. Every bad setting is raised before anything is written.

    `sites` stands in for the settings' dataset. `initial` is a `state_dict` to start from,
    unless the run resumes after a round.
    """
    log = one_plain_line(log)
    if settings.tensorboard:
        check_tensorboard()
    if initial and "trainable" in settings.task_defaults:
        settings = settings.updated({"trainable": trainable_of(initial)})
    setup, saved, notes = _loaded(settings, sites, keeps_network=bool(initial))
    for line in opening_lines(setup):
        log(line)
    if initial and not (saved and saved.server["rounds"]):
        setup.model.initial_weights, saved = setup.model.take_state_dict(initial), None
    if saved:
        counts = saved.counts
        log(f"Counts: n-ac={counts.n_ac} and n-sc={counts.n_sc}, as in the run to resume.")
    else:
        counts = choose_counts(setup, log, engine).model_copy(
            update={"noised": setup.federation.noised}
        )
    job = _job(setup, counts, saved, notes)
    for line in selection_lines(job.setup, job.server):
        log(line)
    for line in protection_lines(job.settings, job.server):
        log(line)
    for line in time_lines(job.setup, job.server):
        log(line)
    if saved:
        log(f"Resuming after round {job.server.rounds}.")
    elif settings.resume:
        log(f"There is no checkpoint in {settings.output_dir} yet, so the run starts afresh.")
    return job


def take_over(settings: Settings, counts: Counts, sites: Federation | None = None) -> Job:
    """The job that another process has prepared, and whose counts it has handed over."""
    setup, saved, notes = _loaded(settings, sites, counts)
    return _job(setup, counts, saved, notes)


def checked_folder(settings: Settings) -> Checkpoint | None:
    """Refuse a folder that the run cannot use, and return the checkpoint that it goes on from."""
    if settings.resume:
        return checkpoint_to_resume(settings)
    check_output_dir(settings.output_dir)
    return None


def _loaded(
    settings: Settings,
    sites: Federation | None,
    counts: Counts | None = None,
    keeps_network: bool = False,
) -> tuple[Setup, Checkpoint | None, list[str]]:
    saved = checked_folder(settings)
    settings = as_it_trained(settings, saved) if saved else settings
    with kept_notes(is_private=bool(settings.privacy)) as notes:
        federation = sites or simulated(settings, counts.noised if counts else None)
        if saved:
            check_same_clients(settings, federation, saved)
        if counts := counts or (saved.counts if saved else None):
            settings = settings.updated(counts.model)
        elif not keeps_network:
            settings = settings.updated(model_by_default(settings, federation))
        return set_up(settings, federation), saved, notes


def _job(setup: Setup, counts: Counts, saved: Checkpoint | None, notes: list[str]) -> Job:
    setup = setup.planned(
        as_resumed(setup.settings, saved) if saved else setup.settings.updated(counts.settings)
    )
    server = setup.server(counts.n_ac, counts.n_sc, saved.pool if saved else None)
    if saved:
        restore(server, setup.settings, saved)
    return Job(setup, counts, server, notes)
