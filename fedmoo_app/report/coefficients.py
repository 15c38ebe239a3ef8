"""A table's model in a report: which kind it is, and a linear model's coefficients."""

import math
from collections.abc import Iterator

from fedmoo_app.base.text import counted
from fedmoo_app.records.fitted import Coefficient, Fitted
from fedmoo_app.report.page import ANY_SIZE, Cell, Paragraph, Part, Section, Table
from fedmoo_app.report.stored import Run

_PROBLEMS = {"": None, "collinear": "left out as collinear", "separation": "separates the classes"}
_NAMES = {"trees": "the trees", "linear": "the linear model"}


def model_sentences(fitted: Fitted | None) -> Iterator[str]:
    if not fitted:
        return
    if fitted.kind == "trees":
        trees, leaves = (
            counted(fitted.trees or 0, "tree"),
            counted(fitted.leaves or 0, "leaf", "leaves"),
        )
        yield f"The model has {trees} with {leaves}."
    else:
        yield "The model is linear, and the report lists its coefficients."
    if len(fitted.validation_losses) > 1:
        losses = (
            f"{loss:.4g} for {_NAMES[kind]}" for kind, loss in fitted.validation_losses.items()
        )
        yield f"It was chosen by the validation loss, which is {' and '.join(losses)}."


def coefficient_sections(run: Run) -> Iterator[Section]:
    fitted = run.summary and run.summary.fitted
    if not (fitted and fitted.coefficients):
        return
    has_odds = fitted.reference_class is not None
    outcomes = list(dict.fromkeys(each.outcome for each in fitted.coefficients))
    columns = {"outcome": "", "term": "", "compared with": ""}
    numbers = ["odds ratio" if has_odds else "coefficient", "95% from", "95% to"]
    numbers += ["coefficient"] * has_odds + ["standard error"]
    columns |= dict.fromkeys(numbers, ANY_SIZE) | {"p": ".2g", "remark": ""}
    rows = [_row(each, has_odds, len(outcomes) > 1) for each in fitted.coefficients]
    title = "Odds ratios" if has_odds else "Coefficients"
    parts: list[Part] = [
        Paragraph(" ".join(_explanation(fitted, outcomes))),
        Table("coefficients", title, columns, rows, for_paper=True).without_empty_columns(),
    ]
    yield Section(title, parts, folded=len(rows) > 60)


def _explanation(fitted: Fitted, outcomes: list[str]) -> Iterator[str]:
    if fitted.reference_class is None:
        target = outcomes[0] if len(outcomes) == 1 else "its target"
        yield f"A coefficient is the change in {target} for one unit of a column."
    else:
        own = repr(outcomes[0]) if len(outcomes) == 1 else "its class"
        yield (
            f"An odds ratio multiplies the odds of {own} against {fitted.reference_class!r}, for "
            "one unit of a column."
        )
    yield "The other columns are held fixed, and a category is compared with the commonest one."
    if any(each.term.endswith("=(missing)") for each in fitted.coefficients):
        yield "A gap among numbers counts as the column's mean, and has a term of its own."
    if fitted.without_intervals:
        yield f"There are no intervals, because {fitted.without_intervals}."
    else:
        yield (
            f"The fit has {counted(fitted.rows or 0, 'row')}. Its Wald intervals treat them as "
            "independent, so they are too narrow if a subject has several rows."
        )


def _row(own: Coefficient, has_odds: bool, names_outcome: bool) -> list[Cell]:
    estimate = None if own.problem else own.estimate
    effects = [estimate, *(own.interval or (None, None))]
    if has_odds:
        effects = [
            *(None if each is None else math.exp(min(each, 700)) for each in effects),
            estimate,
        ]
    names = [own.outcome if names_outcome else None, own.term, own.reference or None]
    return [*names, *effects, own.standard_error, own.p_value, _PROBLEMS[own.problem]]
