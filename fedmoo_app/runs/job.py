"""One run from its settings to its folder, on any transport."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.data.federation import Federation, simulate
from fedmoo_app.data.readers.delimited import listed
from fedmoo_app.protocol.exchange import Transport
from fedmoo_app.records.settings import Settings, check_counts
from fedmoo_app.runs.folder import FORMAT, RunFolder, check_output_dir, weights_sha256
from fedmoo_app.runs.local import LocalTransport
from fedmoo_app.runs.planning import Counts, choose_counts
from fedmoo_app.runs.progress import Log, closing_lines, one_plain_line, round_line
from fedmoo_app.runs.resume import Checkpointer, check_same_clients, checkpoint_to_resume, restore
from fedmoo_app.runs.selection_text import selection_lines
from fedmoo_app.runs.summary import final_scores, progress_so_far
from fedmoo_app.runs.tensorboard import check_tensorboard, tensorboard_log
from fedmoo_app.server.held_out import held_out_loss
from fedmoo_app.server.model import Judge
from fedmoo_app.server.round_result import RoundRecord
from fedmoo_app.server.server import Coordinator
from fedmoo_app.strategies.selectors.enrolment import Admission


@dataclass(frozen=True)
class Job:
    settings: Settings
    federation: Federation
    counts: Counts
    coordinator: Coordinator


def prepare(settings: Settings, log: Log, sites: Federation | None = None) -> Job:
    """Load, check and plan. Every bad setting is raised here, before anything is written."""
    log = one_plain_line(log)
    check_tensorboard(settings)
    saved = checkpoint_to_resume(settings) if settings.resume else None
    if not settings.resume:
        check_output_dir(settings.output_dir)
    federation = sites or simulate(settings)
    roster = federation.roster
    if saved:
        check_same_clients(settings, federation, saved)
    check_counts(settings, len(roster))
    admission = Admission.of(settings, roster)
    if settings.n_ac != "auto":
        admission.check_pool_size(settings.n_ac)
    judge = Judge(settings, federation)
    log(
        f"Data: {federation.name}, {len(federation.class_names)} classes "
        f"({listed(federation.class_names, 10)}), {len(roster):,} clients "
        f"({'own data' if sites else settings.partition}) "
        f"with {roster.sizes.mean():,.0f} training samples on average."
    )
    log(
        f"Model: {settings.model}, {judge.update_format.parameters:,} parameters. "
        f"Lambda {settings.lambda_:g} (alpha {judge.alpha:.4g}), "
        f"criteria {settings.criteria or 'none'}."
    )
    if saved:
        counts = Counts(saved["n_ac"], saved["n_sc"], json.loads(saved["plan"]))
        log(f"Counts: n_ac={counts.n_ac} and n_sc={counts.n_sc}, as in the run to resume.")
    else:
        counts = choose_counts(settings, federation, judge, log)
    held_out = held_out_loss(settings, federation.holding)
    coordinator = Coordinator(settings, roster, judge, counts.n_ac, counts.n_sc, held_out)
    for line in selection_lines(coordinator, federation.class_names):
        log(line)
    if saved:
        restore(coordinator, saved)
        log(f"Resuming after round {coordinator.rounds}.")
    elif settings.resume:
        log(f"There is no checkpoint in {settings.output_dir} yet, so the run starts afresh.")
    return Job(settings, federation, counts, coordinator)


def run_locally(settings: Settings, log: Log) -> dict[str, Any]:
    with torch_threads(settings.threads):
        job = prepare(settings, log)
        with contextlib.closing(LocalTransport(settings, job.federation)) as transport:
            return execute(job, transport, log)


def execute(job: Job, transport: Transport, log: Log) -> dict[str, Any]:
    """Train, fill the run's folder and return its summary. A failed run gets a summary too."""
    log = one_plain_line(log)
    with contextlib.closing(RunFolder(job.settings.output_dir, job.settings.resume)) as folder:
        log(f"Run folder: {folder.path}")
        summary = _train(job, transport, folder, log)
        _warn_if_guessing(job, summary, log)
        _warn_if_sites_are_unscored(job, summary, log)
        for line in closing_lines(summary):
            log(line)
        log(_write_report(folder))
    return summary


def _train(job: Job, transport: Transport, folder: RunFolder, log: Log) -> dict[str, Any]:
    coordinator = job.coordinator
    # The latest round's record is in the checkpoint, since it may still await the clients' scores.
    seconds = [line["seconds"] for line in folder.cut_rounds(max(0, coordinator.rounds - 1))]
    checkpoints = Checkpointer(folder, coordinator, job.federation, job.counts.plan)

    def on_record(record: RoundRecord) -> None:
        line = record.as_json(coordinator.roster)
        seconds.append(record.seconds)
        folder.append_round(line)
        to_tensorboard(line)
        log(round_line(line, job.settings.num_server_rounds))

    def write_summary(results: dict[str, Any]) -> dict[str, Any]:
        summary = {
            "format": FORMAT,
            "config": job.settings.as_config(),
            "folder": str(folder.path),
            "planned": job.counts.plan is not None,
            **progress_so_far(coordinator, seconds),
            **results,
            "plan": job.counts.plan,
        }
        summary["cost"]["message_bytes"] = transport.message_bytes
        folder.write_summary(summary)
        return summary

    coordinator.on_record, coordinator.on_boundary = on_record, checkpoints.note_boundary
    checkpoints.write()
    try:
        folder.write_clients(_clients(job))
        with tensorboard_log(job.settings, folder.path, len(seconds) + 1) as to_tensorboard:
            last = coordinator.run(transport)
        checkpoints.write()
    except BaseException as error:
        usable = checkpoints.boundary["rounds"] > 0 and not isinstance(error, DivergenceError)
        if usable:
            # The error may have struck halfway through a round.
            coordinator.restore(checkpoints.boundary)
        coordinator.stop_reason = _failure_kind(error)
        # The first error matters more than one met while recording it.
        with contextlib.suppress(FedmooError):
            if usable:
                checkpoints.write()
                log(
                    f"Stopped after round {coordinator.rounds}. To go on, run again with "
                    f"resume=true output-dir={folder.path}"
                )
            trained = usable and coordinator.rounds > coordinator.health.skipped_rounds
            if not trained:
                folder.set_model_aside()
            write_summary({"error": str(error), **(_save_model(job, folder) if trained else {})})
            log(_write_report(folder))
        raise
    return write_summary({**_save_model(job, folder), **final_scores(coordinator, last)})


def _clients(job: Job) -> dict[str, Any]:
    """What a report needs to know of them, since it cannot load their data."""
    federation, pool = job.federation, set(job.coordinator.selector.pool.tolist())
    rows = zip(federation.roster.names, federation.roster.label_counts.tolist(), strict=True)
    return {
        "dataset": federation.name,
        "sites": federation.holding is None,
        "class_names": federation.class_names,
        "clients": [
            {"name": name, "enrolled": number in pool, "label_counts": counts}
            for number, (name, counts) in enumerate(rows)
        ],
    }


def _write_report(folder: RunFolder) -> str:
    """The line to log. The run is safe on disk by now, and no failure here may fail it."""
    path = folder.path / "report.html"
    try:
        # Imported only here, since sweeps and plans have no use for matplotlib.
        from fedmoo_app.report.compose import compose
        from fedmoo_app.report.files import save_html
        from fedmoo_app.report.stored import read_run

        save_html(compose([read_run(folder.path)]), path)
    except Exception as error:
        return f"Warning: the run is saved, but its report is not ({error!r})."
    return f"  report   {path}"


def _failure_kind(error: BaseException) -> str:
    if isinstance(error, DivergenceError):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "interrupted"


def _save_model(job: Job, folder: RunFolder) -> dict[str, str]:
    federation = job.federation
    state = job.coordinator.judge.state_dict(job.coordinator.weights)
    description = {
        "model": job.settings.model,
        "input_shape": federation.input_shape,
        "class_names": federation.class_names,
        "mean": federation.mean.tolist(),
        "std": federation.std.tolist(),
        "feature_names": federation.feature_names,
    }
    folder.write_model(state, description)
    return {"weights_sha256": weights_sha256(state)}


def _warn_if_sites_are_unscored(job: Job, summary: dict[str, Any], log: Log) -> None:
    """A simulation tests on the whole test set, but real sites only on the pool's."""
    scored = sum("test" in scores for scores in summary["clients"].values())
    if job.federation.holding is None and 0 < scored < len(job.federation.roster):
        log(
            f"Warning: the test scores cover {scored} of the {len(job.federation.roster)} sites. "
            "The model may serve the others worse."
        )


def _warn_if_guessing(job: Job, summary: dict[str, Any], log: Log) -> None:
    """Adam under an overwhelming criterion collapses the model without ever overflowing."""
    class_sizes = job.federation.roster.label_counts.sum(axis=0)
    guessing = class_sizes.max() / class_sizes.sum()
    if summary["test"] and summary["test"]["accuracy"] <= guessing + 0.01:
        log(
            f"Warning: the model is no better than always guessing one class ({guessing:.2f}). "
            "The criteria may outweigh the objectives, or the learning rate or rounds may be off."
        )
