"""A run's guarantee, and what it leaves out."""

from collections.abc import Iterator

from fedmoo_app.report.page import Cell, Facts, Part, Section, Table, Text
from fedmoo_app.report.stored import Run

_MASKED = (
    "Updates were masked, so a server that follows the protocol saw only sums of three or more. "
    "If fewer than half of the clients that began a round sided with it, it still learned no more "
    "than a sum of two or more other clients' updates. The masks are not counted in epsilon."
)


def privacy_sections(run: Run) -> Iterator[Section]:
    parts: list[Part] = []
    if run.summary and (own := run.summary.privacy):
        figures = {
            "protects each": "subject" if own.subject_columns else own.unit,
            "epsilon": f"{own.epsilon:.3g}" if own.private else "none",
            "delta": f"{own.delta:g}",
            "noise multiplier": f"{own.noise_multiplier:.3g}",
            "sampling rate": f"{own.sampling_rate:.3g}",
            "steps": f"{own.steps:,}",
        }
        if own.statistics_noise_multiplier:
            figures["noise multiplier of the statistics"] = f"{own.statistics_noise_multiplier:.3g}"
        rows: list[list[Cell]] = [[each] for each in own.not_covered]
        table = Table("not-covered", "What the guarantee does not cover", {"not covered": ""}, rows)
        parts += [Text(own.statement), Facts(figures), table]
    if run.config.get("secure-aggregation"):
        parts.append(Text(_MASKED))
    if parts:
        yield Section("Privacy", parts, folded=False)
