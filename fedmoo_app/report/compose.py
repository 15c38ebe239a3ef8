"""Which sections a report has, given what it is of."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fedmoo_app.records.plan import Plan
from fedmoo_app.report import plans, runs, sweeps
from fedmoo_app.report.clients import client_sections
from fedmoo_app.report.groups import Point, group_seeds
from fedmoo_app.report.page import Page, Section
from fedmoo_app.report.plans import Forecast
from fedmoo_app.report.stored import Run, Source, Sweep


def compose(
    sources: Sequence[Source], forecasts: Callable[[Sweep], Sequence[Forecast]] = lambda _: ()
) -> Page:
    """A single run is shown in full, and several are compared."""
    given = _told_apart([source for source in sources if isinstance(source, Run)])
    swept = [source for source in sources if isinstance(source, Sweep)]
    asked = [source for source in sources if isinstance(source, Plan)]
    finished = [point for run in given if (point := run.as_point())]
    sections: list[Section] = []
    if len(given) == 1:
        sections += [runs.outcome_section(given[0]), runs.accuracy_section(given[0])]
        sections += client_sections(given[0])
    elif given:
        sections.append(runs.comparison_section(given))
        if parts := list(sweeps.lambda_parts(group_seeds(finished))):
            sections.append(Section("Lambda front", parts))
    points = [*finished, *(point for sweep in swept for point in sweep.points)]
    sections += _plan_sections(asked, given, points)
    for sweep in swept:
        sections += sweeps.sweep_sections(sweep, forecasts(sweep))
    if len(given) == 1 and given[0].summary:
        sections.append(runs.settings_section(given[0].summary))
    return Page(_title(sources), sections)


def _plan_sections(asked: list[Plan], given: list[Run], points: list[Point]) -> Iterator[Section]:
    """Runs' own plans are shown too, each distinct one once."""
    own = [(run.summary.plan, run.as_point()) for run in given if run.summary and run.summary.plan]
    distinct = {plan.model_dump_json(): plan for plan in [*asked, *(plan for plan, _ in own)]}
    found: dict[Forecast, None] = {}
    for plan in distinct.values():
        measured = [point for point in points if plans.answers(plan, point)]
        # Excluded clients make a run differ from its own plan's inputs.
        measured += [
            point
            for its_plan, point in own
            if point and its_plan == plan and point["rounds"] == plan.inputs.rounds
            if point not in measured
        ]
        yield plans.plan_section(plan, measured)
        found |= {each: None for point in measured if (each := plans.forecast(plan, point))}
    if len(found) > 1:
        caption = "Runs whose (n_ac, n_sc) is on a plan's front, against that plan's prediction."
        parts = list(plans.forecast_parts(list(found), caption))
        yield Section("The plans' predictions against actual loss", parts)


def _told_apart(given: list[Run]) -> list[Run]:
    times = Counter(run.name for run in given)
    return [
        replace(run, name=f"{run.name} ({number})") if times[run.name] > 1 else run
        for number, run in enumerate(given, start=1)
    ]


def _title(sources: Sequence[Source]) -> str:
    if len(sources) == 1:
        only = sources[0]
        name = f"for {only.dataset}" if isinstance(only, Plan) else only.name
        return f"{type(only).__name__} {name}"
    kinds = Counter(type(source).__name__.lower() for source in sources)
    return ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in kinds.items())
