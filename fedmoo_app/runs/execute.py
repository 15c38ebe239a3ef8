"""Train a prepared job on any transport, and fill its folder."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.base.log import Log, one_plain_line
from fedmoo_app.base.text import listed
from fedmoo_app.protocol.exchange import LATE, Transport
from fedmoo_app.records.results import Baselines
from fedmoo_app.records.run_folder import (
    CLIENTS,
    FINISHED_SUMMARY,
    MODEL,
    REPORT,
    ClientEntry,
    ClientList,
    RoundLine,
    Summary,
)
from fedmoo_app.report.drawing_process import run_report
from fedmoo_app.report.files import save_report
from fedmoo_app.report.render.terminal import as_lines
from fedmoo_app.report.stored import Run
from fedmoo_app.report.summary import summary_page
from fedmoo_app.runs.baselines import train_baselines
from fedmoo_app.runs.diagnostics.closing import closing_warnings
from fedmoo_app.runs.diagnostics.opening import positive_class_lines
from fedmoo_app.runs.folder import RunFolder
from fedmoo_app.runs.guarantee import protection_fields
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.progress import ProgressReporter
from fedmoo_app.runs.resume import Checkpointer
from fedmoo_app.runs.saved.own_models import save_own_models
from fedmoo_app.runs.saved.saving import save_models
from fedmoo_app.runs.status import HasSites, StatusFile
from fedmoo_app.runs.study import outside_test, study_fields, table_alone
from fedmoo_app.runs.summary import final_scores, progress_so_far, with_bytes, with_calibration
from fedmoo_app.runs.tensorboard import tensorboard_log
from fedmoo_app.server.keys import Limits
from fedmoo_app.server.round import Observer
from fedmoo_app.server.round_result import RoundResult

_UNFINISHED = "The baselines have not finished. Resuming the run trains them again."
_UNCHOSEN = (
    f"The run stopped before its last model was validated, so {MODEL} has the threshold 0.5. "
    "Resume the run to have the rule choose one."
)
_STILL_FINISHED = (
    "The saved models are still those that the run finished with after round {}, and "
    f"{FINISHED_SUMMARY} has their scores. The later rounds are only in the checkpoint."
)
# As many test scores as a run of 100 rounds has by default.
_CURVE_POINTS = 10
# Two rounds are near if they differ by at most this share.
_NEAR = 0.1


@dataclass(frozen=True)
class Hooks:
    """For whoever runs the job: the folder holds its first checkpoint; a round made a model."""

    on_folder: Callable[[Path], None] = lambda folder: None
    on_model: Callable[[], None] = lambda: None
    # Between rounds: the job to go on with, which is another one if a site has joined.
    successor: Callable[[Job], Job] = lambda job: job
    # On what befell real sites during the run.
    warnings: Callable[[], Sequence[str]] = tuple


def execute(job: Job, transport: Transport, log: Log, hooks: Hooks | None = None) -> Summary:
    """A failed run gets a summary too, before its error is raised."""
    progress = ProgressReporter(log, job.server.model.task.main_metric, job.settings.pick(Limits))
    log = one_plain_line(log)
    with contextlib.closing(RunFolder(job.settings.output_dir, job.settings.resume)) as folder:
        log(f"Run folder: {folder.path}")
        task, given = job.server.model.task, job.settings.positive_class
        for line in positive_class_lines(task, given) if job.settings.num_server_rounds else ():
            log(line)
        told = len(job.warnings)
        recorder = _Recorder(job, transport, folder, log, progress, hooks or Hooks())
        with contextlib.closing(recorder.status):
            summary = recorder.train() if job.settings.num_server_rounds else recorder.describe()
        for warning in summary.warnings[told:]:
            log(_remark("Warning", warning))
        run = Run("", summary, ClientList.load(folder.path / CLIENTS), [])
        for line in as_lines(summary_page(run)):
            log(line)
        log(_write_report(folder))
    return summary


class _Recorder(Observer):
    def __init__(
        self,
        job: Job,
        transport: Transport,
        folder: RunFolder,
        log: Log,
        progress: ProgressReporter,
        hooks: Hooks,
    ) -> None:
        self._job, self._server, self._transport = job, job.server, transport
        self._folder, self._log, self._progress, self._hooks = folder, log, progress, hooks
        # The latest round's line is in the checkpoint, since it may await the clients' scores.
        earlier = folder.cut_rounds(max(0, job.server.rounds - 1))
        self._seconds: list[float] = []
        self._selected, self._late = Counter[str](), Counter[str]()
        for line in earlier:
            self._count(line)
        self._checkpoints = self._checkpointer()
        self._to_tensorboard: Callable[[RoundLine], None] = lambda line: None
        self._sites = transport if isinstance(transport, HasSites) else None
        self.status = StatusFile(folder.path, self._sites, job.server.hides_cohort)

    def describe(self) -> Summary:
        """A run without rounds has neither a model nor a checkpoint."""
        self._list_clients()
        self._server.stop_reason = "rounds"
        return self._write_summary([], **table_alone(self._job, self._transport))

    def train(self) -> Summary:
        self._checkpoints.write()
        self._server.is_studied = True
        try:
            self._update_status()
            self._list_clients()
            with contextlib.ExitStack() as stack:
                if self._job.settings.tensorboard:
                    logger = tensorboard_log(self._folder.path, len(self._seconds) + 1)
                    self._to_tensorboard = stack.enter_context(logger)
                last = self._server.run(self._transport, self)
            self._checkpoints.write()
            scores = with_calibration(self._server, last, final_scores(self._server, last))
            scores |= study_fields(self._job, self._transport, last)
            outside, doubts = outside_test(self._job, self._transport, last)
            scores |= outside
            warnings = [*closing_warnings(self._job, last), *self._on_late_clients(), *doubts]
        except BaseException as error:
            self._salvage(error)
            raise
        with self._folder.replacing_results() as draft:
            results = save_models(self._job, draft, last.pooled_ranks("validation")) | scores
            if self._server.model.local.personalisation:
                save_own_models(self._server, draft, results["weights_sha256"])
            if self._job.settings.baselines:
                # They take long, and whoever interrupts them must still have a finished run.
                results["baselines"] = Baselines(alone=None, pooled=None, notes=[_UNFINISHED])
            summary = self._write_summary(warnings, draft, **results)
        if not self._job.settings.baselines:
            return summary
        results["baselines"] = train_baselines(self._job, self._transport, last, self._log)
        for note in results["baselines"].notes:
            self._log(_remark("Note", note))
        return self._write_summary(warnings, **results)

    def _checkpointer(self) -> Checkpointer:
        job = self._job
        return Checkpointer(self._folder, job.server, job.settings, job.federation, job.counts)

    def _list_clients(self) -> None:
        self._folder.write_clients(_client_list(self._job))
        self._hooks.on_folder(self._folder.path)

    def on_model(self, result: RoundResult) -> None:
        self._score_for_the_curve(result)
        self._hooks.on_model()
        self._checkpoints.note_boundary()
        self._update_status()
        if (job := self._hooks.successor(self._job)) is not self._job:
            self._job = job
            self._checkpoints = self._checkpointer()
            self._list_clients()
            self._checkpoints.write()

    def on_result(self, result: RoundResult) -> None:
        line = self._server.line(result)
        seconds = self._sites.training_seconds(line.round) if self._sites else {}
        if seconds and not self._server.hides_cohort:
            line = line.model_copy(update={"site_seconds": seconds})
        self._count(line)
        self._folder.append_round(line)
        self._to_tensorboard(line)
        self._progress.add(line, self._job.settings.num_server_rounds)
        self._update_status()

    def _update_status(self) -> None:
        settings, server = self._job.settings, self._server
        most, left = settings.num_server_rounds, self._progress.seconds_left
        if left is None and self._seconds:
            left = self._seconds[-1] * max(0, most - server.rounds)
        self.status.update(server.rounds, most, server.ledger.total_bytes, settings.megabytes, left)

    def _score_for_the_curve(self, result: RoundResult) -> None:
        """A plan makes evaluations rare to save bytes, but a simulation's test set costs none.

        The scores decide nothing.
        """
        job, model = self._job, self._server.model
        if result.test or "eval-every" not in job.counts.settings:
            return
        due = _curve_rounds(job.settings.num_server_rounds, job.settings.eval_every)
        if result.server_round in due and model.is_quick_to_test and not model.layout.local:
            scored = replace(result, test=model.test_scores(self._server.model_to_save))
            # The line has only the scores that a private run may store.
            published = self._server.line(scored).test
            result.test = published.model_dump(exclude_unset=True) if published else None

    def _count(self, line: RoundLine) -> None:
        self._seconds.append(line.seconds)
        self._selected.update(line.cohort)
        self._late.update(name for name in line.cohort if line.failures.get(name) == LATE)

    def _on_late_clients(self) -> list[str]:
        names = [repr(name) for name, count in self._late.items() if count == self._selected[name]]
        warning = (
            f"Client {listed(names, 5)} was late whenever it was selected, so the model has "
            "learned nothing from its data. Raise round-deadline, or lower over-select."
        )
        return [warning] * bool(names)

    def _salvage(self, error: BaseException) -> None:
        server, boundary = self._server, self._checkpoints.boundary
        usable = boundary["rounds"] > 0 and not isinstance(error, DivergenceError)
        if usable:
            # The error may have struck halfway through a round.
            server.restore(boundary)
        server.stop_reason = _failure_kind(error)
        # The first error matters more than one met while recording it.
        with contextlib.suppress(FedmooError):
            if usable:
                self._checkpoints.write()
                self._log(
                    f"Stopped after round {server.rounds}. To go on, run again with "
                    f"resume=true output-dir={self._folder.path}"
                )
            has_model = usable and server.rounds > server.health.skipped_rounds
            for warning in self._record_stop(str(error), has_model):
                self._log(_remark("Warning", warning))
            self._log(_write_report(self._folder))

    def _record_stop(self, error: str, has_model: bool) -> list[str]:
        """Returns its warnings. An unvalidated model never replaces a finished one."""
        if finished := self._folder.keep_finished():
            warnings = [_STILL_FINISHED.format(finished.rounds)]
            fields = {"weights_sha256", "best", "positive_class", "threshold"}
            kept = finished.model_dump(include=fields, exclude_unset=True)
            self._write_summary(warnings, error=error, finished_round=finished.rounds, **kept)
            return warnings
        warnings = [_UNCHOSEN] if has_model and self._server.threshold.goal else []
        with self._folder.replacing_results() as draft:
            saved = save_models(self._job, draft, b"") if has_model else {}
            self._write_summary(warnings, draft, error=error, **saved)
        return warnings

    def _write_summary(
        self, warnings: Sequence[str], draft: Path | None = None, **results: Any
    ) -> Summary:
        plan = self._job.counts.plan
        progress = progress_so_far(self._server, self._seconds)
        if not self._server.hides_cohort:
            progress["cost"]["message_bytes"] = self._transport.message_bytes
        results["clients"] = with_bytes(self._server, results.get("clients", {}))
        summary = Summary(
            format=1,
            config=self._job.settings.as_config(),
            folder=str(self._folder.path),
            planned=plan is not None,
            plan=plan,
            warnings=[*self._job.warnings, *self._hooks.warnings(), *warnings],
            notes=self._job.notes,
            **protection_fields(self._job.settings, self._job.federation, self._server),
            **progress | results,
        )
        self._folder.write_summary(summary, draft)
        return summary


def _curve_rounds(rounds: int, eval_every: int) -> set[int]:
    """They are closer together at first, where the curve is steep.

    A round is left out if the run evaluates so near it that its score would add little.
    """
    due = {math.ceil(rounds * number**2 / _CURVE_POINTS**2) for number in range(1, _CURVE_POINTS)}
    evaluated = range(eval_every, rounds, eval_every) if eval_every else ()
    return {each for each in due if all(abs(each - other) > _NEAR * each for other in evaluated)}


def _client_list(job: Job) -> ClientList:
    federation, pool = job.federation, set(job.server.selector.pool.tolist())
    classes = federation.schema.class_names
    rows = zip(federation.roster.names, federation.roster.label_counts.tolist(), strict=True)
    return ClientList(
        format=1,
        dataset=federation.name,
        sites=federation.data is None,
        metric=job.server.model.task.main_metric,
        higher_is_better=job.server.model.task.higher_is_better,
        class_names=list(classes)
        if len(classes) == federation.roster.label_counts.shape[1]
        else [],
        input_kind=federation.schema.input_kind,
        clients=[
            ClientEntry(name=name, enrolled=number in pool, label_counts=counts)
            for number, (name, counts) in enumerate(rows)
        ],
    )


def _write_report(folder: RunFolder) -> str:
    """The line to log. The run is safe on disk by now, and no failure here may fail it."""
    path = folder.path / REPORT
    try:
        save_report(run_report(folder.path), path)
    except Exception as error:
        return f"Warning: the run is saved, but its report is not ({error!r})."
    return f"  report   {path}"


def _remark(kind: str, sentence: str) -> str:
    return f"{kind}: {sentence[0].lower()}{sentence[1:]}"


def _failure_kind(error: BaseException) -> str:
    if isinstance(error, DivergenceError):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "interrupted"
