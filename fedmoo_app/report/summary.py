"""The summary that the terminal shows at the end of a run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted, score_text
from fedmoo_app.records.plan import Plan
from fedmoo_app.records.results import STOPS, Results
from fedmoo_app.records.run_folder import BEST_MODEL, Summary
from fedmoo_app.report.baselines import alone_sentences, pooled_sentences
from fedmoo_app.report.coefficients import model_sentences
from fedmoo_app.report.metric import label_of
from fedmoo_app.report.page import Notice, Page, Paragraph, Topic
from fedmoo_app.report.scores import threshold_sentence
from fedmoo_app.report.seeds import Repeats
from fedmoo_app.report.settings import has_modelled_time
from fedmoo_app.report.stored import Run
from fedmoo_app.report.study import importance_sentences, outside_sentences, table_parts
from fedmoo_app.report.words import (
    bounded,
    duration_text,
    is_known,
    joined,
    money_text,
    traffic_text,
)

_OF_CLASSES = ("accuracy", "balanced_accuracy", "auc", "f1", "loss")
# Between accuracy and balanced accuracy, beyond which the rarer classes do notably worse.
_NOTABLE_GAP = 0.03
_MOST_SITES_PRINTED = 6
_PARTS = {
    "models": "models and updates",
    "greetings": "greetings and settings",
    "app": "the app",
    "repeats": "repeated or lost messages",
    "envelopes": "Flower's envelopes",
}


def summary_page(run: Run) -> Page:
    """For a run that has finished. The baselines are told in the report's own sentences."""
    summary = run.summary
    assert summary is not None
    setting = Repeats(run.name, [replace(run, summary=summary.as_used())])
    if run.is_only_described:
        return Page.of(
            *table_parts(summary, _MOST_SITES_PRINTED),
            *(Notice(each, "note") for each in summary.study_notes),
            *[Topic("traffic", list(_traffic(summary, setting.noun)))]
            * bool(summary.cost.total_bytes),
            Topic("folder", [summary.folder]),
        )
    topics = {
        "skipped": skipped_sentences(summary),
        "pilot": pilot_sentences(summary),
        "model": model_sentences(summary.fitted),
        "test": _test(summary),
        "outside": outside_sentences(summary),
        "columns": importance_sentences(summary),
        "planned": _plan(summary),
        "personal": _personal(summary, setting.noun),
        "clients": _clients(setting),
        "limits": _constraints(summary),
        "privacy": _privacy(summary),
        "alone": alone_sentences(setting) if summary.baselines else (),
        "pooled": pooled_sentences(setting),
        "best": _best(summary),
        "traffic": _traffic(summary, setting.noun),
        "cost": _cost(summary, setting.noun),
        "folder": [summary.folder],
    }
    parts = (Topic(name, list(filter(None, sentences))) for name, sentences in topics.items())
    return Page.of(Paragraph(stop_sentence(summary)), *(each for each in parts if each.paragraphs))


def stop_sentence(summary: Summary) -> str:
    cause = "" if summary.stop_reason == "rounds" else f", because {STOPS[summary.stop_reason]}"
    return f"Finished after {counted(summary.rounds, 'round')}{cause}."


def skipped_sentences(results: Results) -> Iterator[str]:
    if count := results.skipped_rounds:
        verb = "was" if count == 1 else "were"
        yield f"{counted(count, 'round')} {verb} skipped, because too few clients answered."


def _test(summary: Summary) -> Iterator[str]:
    if not summary.test:
        yield "There are no test scores, because no site sent any."
        if summary.privacy and not summary.config.get("exact-scores"):
            yield "In a private run, set exact-scores=true to ask for them."
        return
    scores, intervals = summary.test.plain(), summary.intervals or {}
    if (main := scores.get(summary.metric)) is not None:
        interval = intervals.get(summary.metric)
        ends = " to ".join(score_text(end, interval) for end in interval or ())
        is_noised = summary.privacy and summary.privacy.noised_scores
        basis = ", estimated from noised counts of" if is_noised else " on"
        samples = f"{basis} {counted(count, 'sample')}" if (count := summary.test_samples) else ""
        yield (
            f"The {label_of(summary.metric)} is {score_text(main, interval)}"
            f"{ends and f' (95% interval {ends})'}{samples}."
        )
    others = [
        f"{label_of(name)} {bounded(scores[name], intervals.get(name))}"
        for name in _telling_scores(summary, scores)
    ]
    if others:
        yield f"It has {joined(others)}."
    if summary.positive_class is not None and summary.threshold not in (None, 0.5):
        yield threshold_sentence(summary.positive_class, summary.threshold or 0)


def _telling_scores(summary: Summary, scores: Mapping[str, Any]) -> list[str]:
    """Those that say something which the main score does not. The report has them all."""
    known = [name for name, value in scores.items() if value is not None]
    if summary.positive_class is not None:
        names = ["accuracy", "auc", "sensitivity", "specificity"]
    elif {"accuracy", "f1"} <= set(known) and summary.metric in _OF_CLASSES:
        gap = abs(scores["accuracy"] - (scores.get("balanced_accuracy") or scores["accuracy"]))
        names = ["accuracy", *["balanced_accuracy"] * (gap > _NOTABLE_GAP)]
    else:
        names = [name for name in known if ":" not in name and name != "loss"]
    names += [summary.plan.metric] if isinstance(summary.plan, Plan) else []
    return [name for name in dict.fromkeys(names) if name in known and name != summary.metric]


def _clients(setting: Repeats) -> Iterator[str]:
    """With personal models, each client is scored with its own."""
    run, noun, (summary,) = setting.first, setting.noun, setting.finals
    if not (worst := run.worst_client()):
        return
    (name, score), metric = worst, run.client_metric
    own = summary.clients[name]
    samples = f" on {counted(own.test_samples, 'sample')}" if own.test_samples else ""
    scored = sum(each.test is not None for each in summary.clients.values())
    among = f"Of the {scored:,} {noun}s that were scored, {noun}"
    yield (
        f"{among if scored < summary.n_ac else noun.capitalize()} {name} has the worst test "
        f"{metric.label}, {bounded(score, (own.intervals or {}).get(metric.name))}{samples}."
    )


def _personal(summary: Summary, noun: str) -> Iterator[str]:
    if not (personal := summary.personal) or (score := personal.of(summary.metric)) is None:
        return
    yield (
        f"With each {noun}'s own model on its own test samples, the {label_of(summary.metric)} is "
        f"{score_text(score)}."
    )
    if summary.test_samples != summary.as_used().test_samples:
        yield f"These figures cover only the {counted(len(personal.clients), f'enrolled {noun}')}."


def _constraints(summary: Summary) -> Iterator[str]:
    for spec, own in (summary.constraints or {}).items():
        values = {"validation value": own.validation, "test value": own.test, "weight": own.weight}
        figures = joined([f"its {name} is {v:.4g}" for name, v in values.items() if is_known(v)])
        yield f"{spec} <= {own.limit:g} is {'met' if own.met else 'not met'}: {figures}."


def _privacy(summary: Summary) -> Iterator[str]:
    if (own := summary.privacy) and own.private:
        unit = "subject" if own.subject_columns else own.unit
        yield f"Each {unit} is protected with epsilon {own.epsilon:.3g} at delta {own.delta:g}."
        yield from ["The report lists what this guarantee does not cover."] * bool(own.not_covered)


def _plan(summary: Summary) -> Iterator[str]:
    if isinstance(plan := summary.plan, Plan):
        predicted = bounded(plan.chosen.predicted_accuracy, plan.chosen.accuracy_interval)
        yield f"The plan predicted a test {label_of(plan.metric)} of {predicted}."


def pilot_sentences(results: Results) -> Iterator[str]:
    if pilot := results.pilot:
        rates = joined([f"{trial.learning_rate:.2g}" for trial in pilot.trials])
        yield (
            f"The first {counted(pilot.rounds, 'round')} tried the learning rates {rates}, and the "
            f"run went on with {pilot.learning_rate:.2g}."
        )


def saved_round_sentences(results: Results) -> Iterator[str]:
    if results.saved_round == 0:
        yield "Training did not improve on init-from's validation scores, so its model is saved."
    elif results.saved_round not in (None, results.rounds):
        yield f"The model of round {results.saved_round} validated best, and is the one saved."


def _best(summary: Summary) -> Iterator[str]:
    yield from saved_round_sentences(summary)
    if (best := summary.best) and best.round not in (summary.rounds, summary.saved_round):
        yield (
            f"The model of round {best.round} had the lowest validation loss, "
            f"{score_text(best.validation_loss)}, and is saved as {BEST_MODEL}."
        )


def _traffic(summary: Summary, noun: str) -> Iterator[str]:
    cost, budget = summary.cost, float(summary.config.get("budget-mb", 0))
    total = traffic_text(cost.total_bytes / MEGABYTE)
    total += f" of its budget of {traffic_text(budget)}" if budget else ""
    if cost.is_upper_bound:
        yield f"The run sent at most {total}. Its sample of {noun}s is secret."
    elif cost.down_bytes is None or cost.up_bytes is None:
        yield f"The run sent {total}."
    else:
        down, up = (traffic_text(each / MEGABYTE) for each in (cost.down_bytes, cost.up_bytes))
        yield f"The run sent {total}: {down} to the {noun}s and {up} to the server."
    if cost.parts:
        parts = ((_PARTS.get(part, part), n / MEGABYTE) for part, n in cost.parts.items() if n)
        yield f"Of that, {joined([f'{name} took {traffic_text(mb)}' for name, mb in parts])}."
    if cost.idle_bytes:
        idle = traffic_text(cost.idle_bytes / MEGABYTE)
        yield f"Polling by waiting {noun}s added about {idle}, which no budget counts."


def _cost(summary: Summary, noun: str) -> Iterator[str]:
    cost = summary.cost
    if cost.spend is not None and (cost.priced or summary.config.get("budget-spend")):
        prices = f"At the {noun}s' prices" if cost.priced else "At the default price of 1 per MB"
        yield f"{prices}, the traffic costs {money_text(cost.spend)}."
    if cost.modelled_seconds is not None and has_modelled_time(summary.config):
        yield f"The modelled time is {duration_text(cost.modelled_seconds)}."
