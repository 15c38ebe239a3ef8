"""`fedmoo report`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedmoo_app.report.plans import Forecast
    from fedmoo_app.report.stored import Sweep

Sources = Annotated[
    list[Path],
    typer.Argument(
        metavar="RUN_OR_SWEEP_OR_PLAN...",
        help="Runs or folders of them, sweeps' .jsonl files, output of `fedmoo plan --json`.",
        show_default=False,
    ),
]
_FEWEST_PAIRS_TO_PREDICT = 3


def report(
    sources: Sources,
    output: Annotated[
        Path, typer.Option(help="The page to write: HTML, or Markdown if it ends in .md.")
    ] = Path("report.html"),
    figures: Annotated[
        Path | None,
        typer.Option(help="A folder for charts as PNG and PDF, and tables as CSV and LaTeX."),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Let --figures replace files that fedmoo did not write."),
    ] = False,
) -> None:
    """Write a report of runs, sweeps or plans as one page that works offline."""
    from fedmoo_app.base.log import print_now
    from fedmoo_app.report.compose import compose
    from fedmoo_app.report.files import save_figures, save_html, save_markdown
    from fedmoo_app.report.stored import read_source
    from fedmoo_app.settings import Settings

    read = [read_source(each) for path in sources for each in _expanded(path)]
    page = compose(read, _forecasts, Settings.model_validate({}).as_config())
    (save_markdown if output.suffix.lower() == ".md" else save_html)(page, output)
    print_now(f"Report: {output.absolute()}")
    if figures:
        written = save_figures(page, figures, overwrite)
        print_now(f"Figures and tables: {len(written)} files in {figures.absolute()}")


def _expanded(path: Path) -> list[Path]:
    """A folder of runs stands for each of them."""
    runs = [] if any(path.glob("rounds.jsonl")) else sorted(path.glob("*/rounds.jsonl"))
    return [file.parent for file in runs] or [path]


def _forecasts(sweep: "Sweep") -> "list[Forecast]":
    """For a sweep over client counts, what the shipped surrogate predicts for each point.

    The report itself only reads records, so the fitting is done here.
    """
    # The surrogate knows nothing of the jobs in format 2.
    known = [point for point in sweep.points if point["format"] == 1]
    if len({(point["n_ac"], point["n_sc"]) for point in known}) < _FEWEST_PAIRS_TO_PREDICT:
        return []
    from fedmoo_app.records.design_point import Measurement
    from fedmoo_app.report.plans import Forecast
    from fedmoo_app.surrogate.paper.features import examples_of, inputs_of
    from fedmoo_app.surrogate.paper.fitting import read_surrogate_file
    from fedmoo_app.surrogate.paper.points import read_points
    from fedmoo_app.surrogate.paper.regressors import fit_model
    from fedmoo_app.surrogate.predictor import from_badness

    by_dataset: dict[str, list[Measurement]] = {}
    for stored in known:
        # A run whose loss is not finite has nothing to compare.
        with contextlib.suppress(ValueError):
            point = Measurement.model_validate(stored)
            by_dataset.setdefault(point.dataset, []).append(point)
    shipped, choice = read_points(), read_surrogate_file().chosen["loss"]
    forecasts = []
    for dataset, points in sorted(by_dataset.items()):
        others = examples_of([point for point in shipped if point.dataset != dataset])
        model = fit_model(others, "loss", choice.regressor, choice.measure)
        losses = from_badness("loss", model.predict(inputs_of(points))).tolist()
        forecasts += [
            Forecast(dataset, point.n_ac, point.n_sc, loss, point.loss)
            for point, loss in zip(points, losses, strict=True)
        ]
    return forecasts
