"""A model's final scores: in sentences, as figures, and as a confusion matrix."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedmoo_app.base.text import counted, score_text
from fedmoo_app.report.metric import ACCURACY, AUC, Interval, label_of
from fedmoo_app.report.page import Cell, Facts, Paragraph, Part, Score, Table
from fedmoo_app.report.seeds import Repeats, interval_of, mean
from fedmoo_app.report.stored import Run
from fedmoo_app.report.study import outside_sentences
from fedmoo_app.report.words import amount, bounded, digits, with_interval

# These have lines of their own, after that of all other scores.
_GROUPS = (("auc", "average_precision"), ("balanced_accuracy", "sensitivity", "specificity"))


def final_score(setting: Repeats, name: str) -> Score | None:
    if (value := setting.score(name)) is None:
        return None
    metric, interval = setting.metric, interval_of(setting.finals, name)
    of_accuracy = interval_of(setting.finals, ACCURACY.name)
    if interval is None and 0 <= value <= 1:
        # A classifier's scores are shares of the same samples, and about as uncertain.
        return Score(value, digits(metric, value, of_accuracy))
    return with_interval(metric, value, interval)


def quality_sentences(setting: Repeats) -> Iterator[str]:
    metric, finals = setting.metric, setting.finals
    if (score := final_score(setting, metric.name)) is None:
        yield f"There is no final test {metric.label}."
        yield from _last_seen(setting.first)
        return
    samples = round(mean(final.test_samples for final in finals) or 0)
    basis = f" on {counted(samples, 'sample')} kept out of training" if samples else ""
    asides = [f"95% interval {score.note}"] if score.note else []
    asides += [] if metric.higher_is_better else ["lower is better"]
    aside = f" ({'; '.join(asides)})" if asides else ""
    is_share = metric == ACCURACY and setting.first.has_classes
    meaning = f": it is right {_percent(score.value)} of the time" if is_share else ""
    yield f"Its test {metric.label} is {score.text}{basis}{aside}{meaning}."
    interval = interval_of(finals, metric.name)
    if (seeds := setting.scores(metric.name))[1:]:
        lowest, highest = (digits(metric, end(seeds), interval) for end in (min, max))
        spread = f"all gave {lowest}" if lowest == highest else f"gave {lowest} to {highest}"
        yield f"That is the mean of {len(seeds):,} runs with different seeds, which {spread}."
    if metric == ACCURACY and (confusion := finals[0].confusion) and any(map(any, confusion)):
        sizes = np.sum(confusion, axis=1)
        guessing = digits(metric, sizes.max() / sizes.sum(), interval)
        yield f"Always predicting the most common class would score {guessing}."
    elif metric.name == "r2":
        yield "A perfect model would score 1, and always predicting the mean would score 0."
        yield from _usual_error(setting)
    yield from _two_classes(setting)
    yield from () if finals[1:] else outside_sentences(finals[0])
    roster, scored = setting.first.roster, sum(bool(c.test) for c in finals[0].clients.values())
    if roster and roster.sites and scored < len(roster.clients):
        yield f"Only {scored:,} of the {len(roster.clients):,} sites were scored."


def _last_seen(run: Run) -> Iterator[str]:
    for line in reversed(run.rounds):
        if (score := run.metric.of(line.test)) is not None:
            yield f"After round {line.round:,} it was {run.metric.text(score)}."
            return


def _usual_error(setting: Repeats) -> Iterator[str]:
    """Several targets have no one unit."""
    names = (name for final in setting.finals if final.test for name in final.test.model_dump())
    if (error := setting.score("mae")) is not None and not any(":" in name for name in names):
        yield f"On average it is off by {amount(error)}, in the target's own unit."


def _two_classes(setting: Repeats) -> Iterator[str]:
    positive = setting.finals[0].positive_class
    found, cleared = setting.score("sensitivity"), setting.score("specificity")
    if positive is not None and found is not None and cleared is not None:
        yield (
            f"It finds {_percent(found)} of the samples of class “{positive}”, and wrongly flags "
            f"{_percent(1 - cleared)} of the others."
        )
    if positive is not None and (auc := final_score(setting, AUC.name)):
        yield (
            f"Its AUC is {auc.text}. The AUC measures how well it separates the two classes: "
            "0.5 is guessing and 1 is perfect."
        )


def _percent(share: float) -> str:
    """A share just under 1 is not rounded to 100%, nor one just above 0 to 0%."""
    # Rounded first, so that a tie goes the way of the score beside it.
    text = f"{round(share, 2):.0%}"
    return {"0%": "under 1%", "100%": "over 99%"}.get(text, text) if 0 < share < 1 else text


def score_lines(
    scores: Mapping[str, float | None], intervals: Mapping[str, Interval], metric: str
) -> Iterator[str]:
    """The main metric first, and the loss last in its line. Scores without a value are left out."""
    texts = {
        name: f"{label_of(name)} {bounded(value, intervals.get(name))}"
        for name, value in scores.items()
        if value is not None
    }
    if (f1 := scores.get("f1")) is not None:
        # It has no interval of its own, and rests on the same counts.
        texts["f1"] = f"F1 {score_text(f1, intervals.get('accuracy'))}"
    later = [[texts.pop(n) for n in group if n in texts and n != metric] for group in _GROUPS]
    first = [texts[name] for name in sorted(texts, key=lambda n: (n != metric, n == "loss"))]
    yield from (", ".join(line) for line in (first, *later) if line)


def threshold_sentence(positive_class: str, threshold: float) -> str:
    return f"The model predicts {positive_class!r} when its probability is above {threshold:.4g}."


def score_parts(setting: Repeats) -> Iterator[Part]:
    finals = setting.finals
    names = setting.metric.with_all(final.test.model_dump() for final in finals if final.test)
    scores = {
        f"test {k}": score for k, name in names.items() if (score := final_score(setting, name))
    }
    if not scores:
        return
    yield Facts(scores)
    notes = [f"These are means over {len(finals):,} seeds."] if finals[1:] else []
    if any(score.note for score in scores.values()):
        notes.append("The range under a score is its 95% interval.")
    threshold, positive = mean(final.threshold for final in finals), finals[0].positive_class
    if threshold is not None and positive is not None:
        notes.append(threshold_sentence(positive, threshold))
    if notes:
        yield Paragraph(" ".join(notes))
    yield from _confusion(setting)


def _confusion(setting: Repeats) -> Iterator[Table]:
    classes = setting.first.roster.class_names if setting.first.roster else []
    seeds = [
        matrix
        for final in setting.finals
        if (matrix := final.confusion) and {len(matrix), *map(len, matrix)} == {len(classes)}
    ]
    if not seeds:
        return
    counts, style = (np.mean(seeds, axis=0).tolist(), ",.1f") if seeds[1:] else (seeds[0], ",")
    rows: list[list[Cell]] = [[name, *row] for name, row in zip(classes, counts, strict=True)]
    columns = {"actual class": "", **{f"predicted {name}": style for name in classes}}
    yield Table("confusion", "Confusion matrix of the test samples", columns, rows)
