"""Which sections a report has, given what it is of."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fedmoo_app.base.text import counted
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Plan, SafePlan
from fedmoo_app.report import plans, runs, sweeps
from fedmoo_app.report.clients import client_sections
from fedmoo_app.report.coefficients import coefficient_sections
from fedmoo_app.report.disclosure import privacy_sections
from fedmoo_app.report.fronts import constraint_front_parts, constraint_sections, lambda_parts
from fedmoo_app.report.methods import method_sections
from fedmoo_app.report.metric import by_metric
from fedmoo_app.report.opening import (
    described_sections,
    opening_section,
    remark_sections,
    result_sections,
)
from fedmoo_app.report.page import Page, Section
from fedmoo_app.report.plans import Forecast
from fedmoo_app.report.seeds import (
    Repeats,
    completed,
    group_seeds,
    of_runs,
    of_sweep,
    with_defaults,
)
from fedmoo_app.report.stored import Point, Run, Source, Sweep
from fedmoo_app.report.study import study_sections


def compose(
    sources: Sequence[Source],
    forecasts: Callable[[Sweep], Sequence[Forecast]] = lambda _: (),
    defaults: Config | None = None,
) -> Page:
    """The answers come first. Then a single run is shown in full, and several are compared.

    `defaults` are the run config's, for the keys that older runs and points lack.
    """
    given = _told_apart([source for source in sources if isinstance(source, Run)])
    given = _with_defaults(given, defaults or {})
    if len(sources) == len(given) == 1 and given[0].is_only_described:
        return Page(_title(sources), [*study_sections(given[0]), *described_sections(given[0])])
    swept = [
        replace(source, points=with_defaults(source.points, defaults or {}))
        for source in sources
        if isinstance(source, Sweep)
    ]
    asked = [source for source in sources if isinstance(source, Plan | SafePlan)]
    finished = [point for run in given if (point := run.as_point())]
    repeated = of_runs(
        [replace(run, summary=run.summary and run.summary.as_used()) for run in given]
    )
    settings = [*repeated, *(each for sweep in swept for each in of_sweep(sweep))]
    sections = []
    if settings:
        chart = runs.opening_chart(repeated) if given else sweeps.opening_chart(swept[0])
        sections.append(opening_section(settings, chart))
    sections += [section for sweep in swept for section in method_sections(sweep.points)]
    sections += [*result_sections(settings), *remark_sections(settings)]
    if given[1:]:
        sections += _comparisons(given, repeated)
    elif given:
        for own_sections in (
            privacy_sections,
            constraint_sections,
            runs.personal_sections,
            study_sections,
        ):
            sections += own_sections(given[0])
    if len(repeated) == 1:
        sections += runs.method_sections(repeated[0])
    if len(given) == 1:
        sections += coefficient_sections(given[0])
        sections += [runs.score_section(given[0]), *client_sections(given[0])]
    points = [*finished, *(point for sweep in swept for point in sweep.points)]
    sections += _plan_sections(asked, given, points)
    for sweep in swept:
        sections += sweeps.sweep_sections(sweep, forecasts(sweep))
    if len(given) == 1 and given[0].summary:
        sections.append(runs.settings_section(given[0]))
    sections.sort(key=lambda section: section.folded)
    # Plans that stand alone are what the reader came for.
    sections = [replace(each, folded=each.folded and bool(settings)) for each in sections]
    return Page(_title(sources), sections)


def _comparisons(given: list[Run], repeated: list[Repeats]) -> Iterator[Section]:
    split = by_metric(given, lambda run: run.metric)
    for metric, own in split.items():
        which = f": {metric.label}" if len(split) > 1 else ""
        compared = runs.comparison_parts(own, [each for each in repeated if each.metric == metric])
        yield Section(f"Runs side by side{which}", list(compared), folded=False)
        finished = [point for run in own if (point := run.as_point())]
        if parts := list(lambda_parts(group_seeds(finished))):
            yield Section(f"Lambda front{which}", parts)
        if parts := list(constraint_front_parts(group_seeds(finished))):
            yield Section(f"Constraint fronts{which}", parts, folded=False)


def _plan_sections(
    asked: list[Plan | SafePlan], given: list[Run], points: list[Point]
) -> Iterator[Section]:
    """Runs' own plans are shown too, each distinct one once."""
    own = [(run.summary.plan, run.as_point()) for run in given if run.summary and run.summary.plan]
    distinct = {plan.model_dump_json(): plan for plan in [*asked, *(plan for plan, _ in own)]}
    found: dict[Forecast, None] = {}
    for plan in distinct.values():
        if isinstance(plan, SafePlan):
            yield plans.safe_plan_section(plan)
            continue
        measured = [point for point in points if plans.answers(plan, point)]
        # Excluded clients make a run differ from its own plan's inputs.
        measured += [
            point
            for its_plan, point in own
            if point and its_plan == plan
            if plan.scope == "all" or point["rounds"] == plan.inputs.rounds
            if point not in measured
        ]
        yield plans.plan_section(plan, measured)
        found |= {each: None for point in measured if (each := plans.forecast(plan, point))}
    if len(found) > 1:
        caption = "Each dot is a run whose client counts lie on a plan's predicted front."
        parts = list(plans.forecast_parts(list(found), caption))
        yield Section("The plans' predictions against actual loss", parts)


def _told_apart(given: list[Run]) -> list[Run]:
    times = Counter(run.name for run in given)
    return [
        replace(run, name=f"{run.name} ({number})") if times[run.name] > 1 else run
        for number, run in enumerate(given, start=1)
    ]


def _with_defaults(given: list[Run], defaults: Config) -> list[Run]:
    configs = completed([run.config for run in given], defaults)
    return [
        replace(run, summary=run.summary and run.summary.model_copy(update={"config": config}))
        for run, config in zip(given, configs, strict=True)
    ]


def _title(sources: Sequence[Source]) -> str:
    names = ["Plan" if isinstance(each, SafePlan) else type(each).__name__ for each in sources]
    if len(sources) == 1:
        only = sources[0]
        name = f"for {only.dataset}" if isinstance(only, Plan | SafePlan) else only.name
        return f"{names[0]} {name}"
    kinds = Counter(map(str.lower, names))
    return ", ".join(counted(count, kind) for kind, count in kinds.items())
