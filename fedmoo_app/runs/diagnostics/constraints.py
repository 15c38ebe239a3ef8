"""What a finished run warns of in its constraints and its groups."""

import math
from collections.abc import Iterator

from fedmoo_app.base.text import counted, listed
from fedmoo_app.records.run_folder import BEST_MODEL
from fedmoo_app.runs.job import Job
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.stages.constraints import Constraints
from fedmoo_app.strategies.fairness import added

# With fewer samples, a group's rate has a standard error of 0.1.
_FEWEST_IN_A_GROUP = 25


def constraint_warnings(job: Job, last: RoundResult) -> Iterator[str]:
    if not (constraints := job.server.stages.get(Constraints)):
        return
    standings, local = constraints.standings(last), job.server.model.local
    heard = last.scorers
    unheard = [job.federation.roster.names[c] for c in job.server.scorers if c not in heard]
    if unheard and standings.keys() & local.group_criteria.keys():
        yield f"Client {listed(unheard, 5)} did not score, so the constraints leave it out."
    for spec in local.fairness:
        yield from _on_groups(spec, last)
    for spec, own in standings.items():
        value = own["test"] if math.isnan(own["validation"]) else own["validation"]
        if math.isnan(value):
            yield f"The constraint on {spec} could not be measured, as too few groups were scored."
        elif not own["met"]:
            steadier = " or schedule=cosine" * (job.settings.schedule != "cosine")
            advice = f"It may need more rounds{steadier}, or lie beyond this model."
            if own["limit"] <= 0 <= value:
                advice = "A limit of 0 or less is seldom within reach."
            if best := job.server.best:
                advice = f"{BEST_MODEL}, of round {best.server_round}, meets every limit."
            yield (
                f"The constraint on {spec} is not met: it is {value:.4g}, and the limit is "
                f"{own['limit']:g}. {advice}"
            )


def _on_groups(spec: str, last: RoundResult) -> Iterator[str]:
    by_client = {
        split: [each.get(spec, {}) for each in own] for split, own in last.group_statistics.items()
    }
    for split in ("validation", "test"):
        counts = [count for count, _ in added(by_client.get(split, [])).values()]
        if counts[1:] and min(counts) < _FEWEST_IN_A_GROUP:
            yield (
                f"Of the {len(counts)} groups of {spec}, the smallest has "
                f"{counted(min(counts), f'{split} sample')}, so the gap is largely chance. Merge "
                "rare groups, or leave their cells empty."
            )
            break
    held = [set(sums) for own in by_client.values() for sums in own if len(sums) > 1]
    reached = set(held[0] if held else ())
    while more := [own for own in held if own & reached and own - reached]:
        reached.update(*more)
    if any(own - reached for own in held):
        yield (
            f"Some clients have no group of {spec} in common with the others. If they spell the "
            "same groups differently, as M and male, the gap is wrong."
        )
