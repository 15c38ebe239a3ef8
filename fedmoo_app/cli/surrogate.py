"""`fedmoo surrogate fit` and `fedmoo surrogate evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import plain_lines
from fedmoo_app.cli.arguments import AsJson

if TYPE_CHECKING:
    from fedmoo_app.records.surrogate_file import SurrogateFile

Points = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[POINTS]...",
        help="Design-point files, or folders of them; by default the shipped points.",
        show_default=False,
    ),
]
Regressors = Annotated[
    list[str] | None,
    typer.Option("--regressor", help="Compare only this regressor; may be repeated."),
]

app = typer.Typer(no_args_is_help=True, help="Fit and compare the planner's regressors.")


@app.command()
def fit(
    output: Annotated[Path, typer.Option(help="The surrogate file to write.")],
    points: Points = None,
    regressors: Regressors = None,
    with_shipped: Annotated[
        bool, typer.Option("--with-shipped", help="Add the shipped points to yours.")
    ] = False,
) -> None:
    """Write a surrogate file with the regressors of lowest held-out regret."""
    from fedmoo_app.surrogate.paper.fitting import read_surrogate_file
    from fedmoo_app.surrogate.paper.points import CORPUS

    if output.exists():
        try:
            read_surrogate_file(output)
        except FedmooError:
            raise FedmooError(f"{output} exists and is no surrogate; choose another.") from None
    file = _fitted([CORPUS, *points] if points and with_shipped else points, regressors)
    file.save(output)
    print(plain_lines(_table(file)))
    print(f"\nPlan with it: fedmoo plan surrogate={output.absolute()}")


@app.command()
def evaluate(points: Points = None, regressors: Regressors = None, as_json: AsJson = False) -> None:
    """Compare the regressors, leaving one dataset out at a time."""
    file = _fitted(points, regressors)
    if as_json:
        head = file.model_dump(include={"format", "chosen"})
        print(json.dumps({**head, **file.evaluation.model_dump()}, indent=1))
    else:
        print(plain_lines(_table(file)))


def _fitted(paths: list[Path] | None, regressors: list[str] | None) -> "SurrogateFile":
    from fedmoo_app.surrogate.paper import fitting
    from fedmoo_app.surrogate.paper.points import read_points
    from fedmoo_app.surrogate.paper.regressors import REGRESSORS

    points = read_points(paths) if paths else None
    return fitting.fit(points, regressors=dict.fromkeys(regressors or REGRESSORS))


def _table(file: "SurrogateFile") -> str:
    evaluation = file.evaluation
    held_out = "one dataset" if evaluation.held_out == "datasets" else "a fifth of the points"
    lines = [f"Holding out {held_out} at a time, of: {', '.join(evaluation.datasets)}."]
    for target, chosen in file.chosen.items():
        lines += ["", f"{target:<14}{'measure':<9}{'R^2':>9}{'MSE':>9}{'rank':>9}{'regret':>9}"]
        for score in evaluation.scores:
            if score.target == target:
                figures = (score.r2, score.mse, score.rank_correlation, score.regret)
                cells = "".join(f"{'-':>9}" if f is None else f"{f:9.4f}" for f in figures)
                won = (score.regressor, score.measure) == (chosen.regressor, chosen.measure)
                lines.append(f"{score.regressor:<14}{score.measure:<9}{cells}{'  chosen' * won}")
    return "\n".join(lines)
