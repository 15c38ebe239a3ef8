"""The summary that the terminal shows at the end of a run."""

from collections.abc import Iterator
from dataclasses import replace

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted, score_text
from fedmoo_app.records.plan import Plan
from fedmoo_app.records.results import STOPS, Results
from fedmoo_app.records.run_folder import BEST_MODEL, Summary
from fedmoo_app.report.baselines import alone_sentences, pooled_sentences
from fedmoo_app.report.page import Page, Paragraph, Topic
from fedmoo_app.report.scores import score_lines, threshold_sentence
from fedmoo_app.report.seeds import Repeats
from fedmoo_app.report.stored import Run
from fedmoo_app.report.words import bounded, is_known, joined, megabytes_text


def summary_page(run: Run) -> Page:
    """For a run that has finished. The baselines are told in the report's own sentences."""
    summary = run.summary
    assert summary is not None
    setting = Repeats(run.name, [replace(run, summary=summary.as_used())])
    topics = {
        "skipped": skipped_sentences(summary),
        "test": _test(summary),
        "clients": _clients(summary, setting),
        "personal": _personal(summary, setting),
        "limits": _constraints(summary),
        "privacy": _privacy(summary),
        "planned": _plan(summary),
        "alone": alone_sentences(setting) if summary.baselines else (),
        "pooled": pooled_sentences(setting),
        "best": _best(summary),
        "traffic": _traffic(summary),
        "cost": _cost(summary),
        "folder": [summary.folder],
    }
    parts = (Topic(name, list(filter(None, sentences))) for name, sentences in topics.items())
    return Page.of(Paragraph(stop_sentence(summary)), *(each for each in parts if each.paragraphs))


def stop_sentence(summary: Summary) -> str:
    return f"Finished after {counted(summary.rounds, 'round')}: {STOPS[summary.stop_reason]}."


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
    yield from score_lines(summary.test.plain(), summary.intervals or {}, summary.metric)
    if summary.intervals:
        is_noised = summary.privacy and summary.privacy.noised_scores
        source = "estimated from noised counts of" if is_noised else "measured on"
        yield (
            f"The scores were {source} {summary.test_samples:,} test samples, and the "
            "brackets hold 95% intervals."
        )
    if summary.positive_class is not None and summary.threshold is not None:
        yield threshold_sentence(summary.positive_class, summary.threshold)


def _clients(summary: Summary, setting: Repeats) -> Iterator[str]:
    if summary.worst_client is None:
        return
    interval = (summary.clients[summary.worst_client].intervals or {}).get(summary.metric)
    worst, noun = bounded(summary.worst_client_accuracy or 0, interval), setting.noun
    yield (
        f"On its own test samples, {noun} {summary.worst_client} has the worst "
        f"{setting.metric.label}, {worst}."
    )
    deviation = score_text(summary.client_accuracy_std or 0, interval)
    yield f"The standard deviation over the {noun}s is {deviation}."
    scored = sum(each.test is not None for each in summary.clients.values())
    if scored < summary.n_ac:
        yield f"These figures cover {scored:,} of the {summary.n_ac:,} enrolled {noun}s."


def _personal(summary: Summary, setting: Repeats) -> Iterator[str]:
    if not (personal := summary.personal) or (score := personal.of(summary.metric)) is None:
        return
    noun = setting.noun
    yield (
        f"With each {noun}'s own model on its own test samples, the {setting.metric.label} is "
        f"{score_text(score)}."
    )
    worst = score_text(personal.worst_client_accuracy or 0)
    yield f"The worst is {worst}, at {noun} {personal.worst_client}."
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
        yield from (f"Not covered: {each}" for each in own.not_covered)


def _plan(summary: Summary) -> Iterator[str]:
    if isinstance(plan := summary.plan, Plan):
        chosen = plan.chosen
        low, high = chosen.accuracy_interval
        yield (
            f"The plan predicted a test {plan.metric} of {chosen.predicted_accuracy:.3f} "
            f"({low:.3f} to {high:.3f}), for {megabytes_text(chosen.megabytes * MEGABYTE)}."
        )


def _best(summary: Summary) -> Iterator[str]:
    if (best := summary.best) and best.round != summary.rounds:
        yield (
            f"The model of round {best.round} had the lowest validation loss, "
            f"{score_text(best.validation_loss)}, and is saved as {BEST_MODEL}."
        )


def _traffic(summary: Summary) -> Iterator[str]:
    cost = summary.cost
    total, training = map(megabytes_text, (cost.total_bytes, cost.train_bytes))
    if cost.is_upper_bound:
        yield f"At most {total} were sent, {training} of them for training."
        yield "Only this upper bound is known, because the sample of clients stays secret."
        return
    yield f"{total} were sent, {training} of them for training."
    if cost.down_bytes is not None and cost.up_bytes is not None:
        down, up = map(megabytes_text, (cost.down_bytes, cost.up_bytes))
        yield f"The server sent {down} and received {up}."


def _cost(summary: Summary) -> Iterator[str]:
    cost = summary.cost
    if cost.spend is not None:
        prices = "At the clients' prices" if cost.priced else "At the default price of 1 per MB"
        yield f"{prices}, the traffic costs {cost.spend:,.2f}."
    if cost.modelled_seconds is not None:
        yield f"The modelled time is {cost.modelled_seconds:,.1f} s."
