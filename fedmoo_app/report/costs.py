"""What a run cost: rounds, time, traffic and, where there are prices, spend."""

from collections.abc import Iterator

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted
from fedmoo_app.report.repeats import Repeats, mean
from fedmoo_app.report.words import amount


def cost_sentences(setting: Repeats) -> Iterator[str]:
    runs, summary = setting.runs, setting.first.summary
    rounds = round(mean(r.summary.rounds if r.summary else len(r.rounds) for r in runs) or 0)
    seconds = mean(sum(line.seconds for line in run.rounds) for run in runs)
    # A simulation's time says little of what real sites would need.
    kind = "" if setting.first.has_sites else " of simulation"
    time = f" in {_duration(seconds)}{kind}" if seconds else ""
    verb = "exchanged" if setting.first.has_sites else "would have exchanged"
    verb += " at most" * bool(summary and summary.cost.is_upper_bound)
    who = "On average, a run" if runs[1:] else "It" if summary else "So far it"
    time += ", not counting set-up" if time else ""
    time += " and the models for comparison" if time and summary and summary.baselines else ""
    yield (
        f"{who} took {counted(rounds, 'round')} of training{time}. "
        f"The {setting.holder}s and the server {verb} {_traffic(setting.megabytes)}."
    )
    costs = [run.summary.cost for run in runs if run.summary]
    if costs and all(cost.up_bytes is not None for cost in costs):
        down, up = mean(c.down_bytes for c in costs), mean(c.up_bytes for c in costs)
        down_text, up_text = (_traffic((each or 0) / MEGABYTE) for each in (down, up))
        yield f"Of that, {down_text} went down to the {setting.holder}s and {up_text} came up."
    if (spend := mean(cost.spend for cost in costs if cost.priced)) is not None:
        shown = f"{spend:,.2f}" if spend >= 0.1 else amount(spend)
        is_drawn = str(setting.first.config.get("client-costs")).startswith("lognormal:")
        prices = "prices drawn at random" if is_drawn else f"the {setting.holder}s' own prices"
        yield f"At {prices}, that is a spend of {shown}."
    roster = setting.first.roster
    if summary and roster and summary.n_sc < len(roster.clients):
        yield (
            f"{summary.n_ac:,} of {counted(len(roster.clients), setting.holder)} were enrolled, "
            f"and {summary.n_sc:,} selected in each round."
        )


def _traffic(megabytes: float) -> str:
    if megabytes < 1:
        return f"{amount(1000 * megabytes)} kB"
    return f"{amount(megabytes)} MB" if megabytes < 1000 else f"{amount(megabytes / 1000)} GB"


def _duration(seconds: float) -> str:
    for unit, length in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second") if seconds >= 1 else "under a second"
