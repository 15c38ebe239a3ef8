"""What a finished run warns of. Each is a whole sentence or two, for the summary and the log."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from fedmoo_app.base.text import listed, score_text
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import PERSONAL_SPLITS
from fedmoo_app.runs.diagnostics.constraints import constraint_warnings
from fedmoo_app.runs.guarantee import SEEDED, noise_warnings
from fedmoo_app.runs.job import Job
from fedmoo_app.runs.summary import deciding_task
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.stages.best_model import KeepBest
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.metrics.intervals import auc_deviation
from fedmoo_app.tasks.metrics.tally import Tally

_GUESSING = "The model is no better than always guessing"
_UNMOVED = "The saved model has the parameters that the run started with."
_LIKELY_CAUSES = (
    "The criteria may outweigh the objectives, or the learning rate or rounds may be off."
)
# Above chance: what counts as nothing, and what counts as something even on a few samples.
_NO_LEAD, _CLEAR_LEAD = 0.01, 0.1


def closing_warnings(job: Job, last: RoundResult) -> Iterator[str]:
    task = deciding_task(job.server, last.pooled_ranks("validation"))
    last = last.recounted(task)
    yield from [SEEDED] * bool(job.settings.privacy_seed)
    yield from job.server.model.warnings
    yield from noise_warnings(job.server)
    yield from _on_coarse_steps(job)
    yield from _on_the_threshold(job, task, last)
    yield from constraint_warnings(job, last)
    yield from _on_lost_state(job)
    # The saved model lacks what its clients keep local, so theirs are judged.
    has_local = job.server.model.layout.local
    if test := last.pooled_tally(PERSONAL_SPLITS["test"]) if has_local else last.overall_test():
        judge = _on_classes if isinstance(task, Classification) else _on_other_tasks
        yield from judge(job, task, test)
    if not has_local:
        yield from _on_reversed_labels(job, task, last)
    # A simulation tests on the whole test set, but real sites only on the pool's.
    scored, clients = len(last.tallies.get("test", ())), len(job.federation.roster)
    scored = last.noised_test.sites if last.noised_test else scored
    if job.federation.data is None and 0 < scored < clients:
        yield (
            f"The test scores cover {scored} of the {clients} sites. "
            "The model may serve the others worse."
        )


def _on_lost_state(job: Job) -> Iterator[str]:
    states, names = job.server.states, job.federation.roster.names
    if losers := [repr(names[client]) for client in sorted({*states.losers, *states.newly_lost()})]:
        yield (
            f"Site {listed(losers, 5)} lost the state that it had kept under its FEDMOO_HOME, and "
            "began it afresh. That weakens its own model, and biases a correction."
        )


def _on_coarse_steps(job: Job) -> Iterator[str]:
    server, settings, path = job.server, job.settings, job.server.enrolment.update_path
    start = server.model.initial_weights[: path.parameters]

    def is_start(weights: Vector) -> bool:
        return np.array_equal(weights[: path.parameters], start)

    if path.codec.step and is_start(server.weights):
        yield (
            f"{_UNMOVED} Every update may have rounded to 0; try a finer step than "
            f"codec={settings.codec}."
        )
    elif (best := server.stages.get(KeepBest)) and best.saved_round == 0:
        return
    elif path.sends_differences and is_start(server.model_to_save) and not is_start(server.weights):
        step = f"downlink-codec={settings.downlink_codec}"
        step = f"saved-step={settings.saved_step:g}" if settings.saved_step else step
        yield (
            f"{_UNMOVED} All that training changed was rounded away; try a finer step than "
            f"{step}{', or a larger budget-mb' * bool(settings.budget_mb)}."
        )


def _on_the_threshold(job: Job, task: Task, last: RoundResult) -> Iterator[str]:
    if not task.decision:
        return
    tallies, positive = last.tallies.get("validation", {}).values(), task.decision.positive
    needs = zip((positive, 1 - positive), job.server.threshold.samples_needed(), strict=True)
    is_met = job.server.threshold.decision(positive, last.pooled_ranks("validation"))
    for number, needed in needs:
        if (found := sum(tally.sums["actual"][number] for tally in tallies)) < needed:
            outcome = "may not hold for new samples" if is_met else "gave way to 0.5"
            yield (
                f"Too few validation samples are {task.schema.class_names[number]!r} for "
                f"threshold={job.settings.threshold}: {found}, where it needs {needed}. "
                f"The rule {outcome}; raise validation-fraction."
            )


def _on_classes(job: Job, task: Task, test: Tally) -> Iterator[str]:
    """By balanced accuracy, which a constant model cannot win however rare a class is."""
    scores, intervals = task.scores(test), task.intervals(test)
    if "balanced_accuracy" not in intervals:
        return
    actual, predicted = test.sums["actual"], test.sums["predicted"]
    chance = 1 / sum(map(bool, actual))
    balanced, bounds = scores["balanced_accuracy"], intervals["balanced_accuracy"]
    ranks_well = "auc" in intervals and intervals["auc"][0] > 0.5
    is_in_doubt = not ranks_well and bounds[0] <= chance
    guesses = balanced <= chance + (_CLEAR_LEAD if is_in_doubt else _NO_LEAD)
    if job.server.terms.withholds_scores:
        # Figures by class would give the class counts away.
        yield from [f"{_GUESSING} one class. The noise may outweigh the data."] * guesses
        return
    sizes = np.array(actual) if job.settings.privacy else job.federation.roster.label_counts.sum(0)
    objective = "focal:2" if job.settings.privacy == "sample" else "class-weighted"
    has_rule = bool(task.decision) and job.settings.privacy != "client"
    remedy = f"Try {'threshold=balanced or ' * has_rule}objectives={objective}."
    if guesses:
        cause = _LIKELY_CAUSES
        if ranks_well and task.decision:
            auc = score_text(scores["auc"], intervals["auc"])
            cause = f"Yet its AUC is {auc}, so another threshold would serve."
        yield (
            f"{_GUESSING} one class: its balanced accuracy is {score_text(balanced, bounds)}, "
            f"and guessing has {chance:.2f}. {cause}"
        )
    rare = sizes < (sizes.max() if task.decision else sizes.mean() / 2)
    names = task.schema.class_names
    if unsaid := [repr(names[n]) for n in rare.nonzero()[0] if actual[n] and not predicted[n]]:
        yield f"The model never predicts the rarer class {listed(unsaid, 5)} in the test. {remedy}"


def _on_other_tasks(job: Job, task: Task, test: Tally) -> Iterator[str]:
    scores, sizes = task.scores(test.unranked()), job.federation.roster.label_counts.sum(axis=0)
    guessing = sizes.max() / sizes.sum()
    if len(sizes) > 1 and scores.get("accuracy", math.nan) <= guessing + _NO_LEAD:
        yield f"{_GUESSING} one class ({guessing:.2f}). {_LIKELY_CAUSES}"
    if scores.get("r2", math.nan) <= 0:
        yield f"{_GUESSING} the mean. {_LIKELY_CAUSES}"


def _on_reversed_labels(job: Job, task: Task, last: RoundResult) -> Iterator[str]:
    tallies = last.tallies.get("test", {})
    mixed = {c: each for c, each in tallies.items() if task.decision and all(each.sums["actual"])}
    if not mixed:
        return
    # Among many clients, some fall below the usual bound by chance.
    bound = NormalDist().inv_cdf(0.05 / max(2, len(mixed)))
    found = []
    for client, tally in mixed.items():
        subjects = [max(1, rows / task.rows_per_subject) for rows in tally.sums["actual"]]
        highest = 0.5 + bound * auc_deviation(0.5, *subjects)
        if highest > 0 and (auc := task.scores(tally).get("auc", math.nan)) < highest:
            found.append((job.federation.roster.names[client], auc))
    if found:
        names, aucs = [repr(name) for name, _ in found], [f"{auc:.2f}" for _, auc in found]
        yield (
            f"At client {listed(names, 5)} the test AUC is significantly below 0.5 "
            f"({listed(aucs, 5)}). The labels there may be coded the other way round; check them, "
            "and recode them in the data or with label-map."
        )
