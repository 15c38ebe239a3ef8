"""`fedmoo sweep` and `fedmoo table`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.arguments import Pairs, parse_pairs

MinAccuracy = Annotated[
    float | None,
    typer.Option(help="Print the largest lambda whose main metric is this good or better."),
]
_MOST_POINTS_PRINTED = 200


def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.toml", show_default=False)],
    pairs: Pairs = None,
    output: Annotated[
        Path | None, typer.Option(help="The design points' file; by default results/NAME.jsonl.")
    ] = None,
    cores: Annotated[
        int, typer.Option(min=0, help="Cores to use, here or on a cluster; 0: all.")
    ] = 0,
    min_accuracy: MinAccuracy = None,
) -> None:
    """Train many runs in parallel. Run it again to resume."""
    from fedmoo_app.base.log import print_now
    from fedmoo_app.launch.ray_pool import train_on_ray
    from fedmoo_app.runs.sweeps.sweep import run_sweep
    from fedmoo_app.runs.sweeps.sweep_file import read_methods, read_sweep

    overrides = parse_pairs(pairs)
    points, methods = read_sweep(file, overrides), read_methods(file, overrides)
    output = (output or Path("results") / f"{file.stem}.jsonl").absolute()
    train = partial(train_on_ray, cores=cores)
    if failures := run_sweep(points, output, print_now, train, methods=methods):
        raise FedmooError(f"{failures} of {len(points)} points failed; the rest are in {output}.")
    if len(points) <= _MOST_POINTS_PRINTED:
        print_now("")
        table(output, min_accuracy)
    print_now(f"\nAll points are in {output}.")
    if methods:
        command = shlex.join(["fedmoo", "report", str(output), "--figures", "figures"])
        print_now(f"For the table of methods as LaTeX and CSV, run: {command}")


def table(
    file: Annotated[Path, typer.Argument(metavar="POINTS.jsonl", show_default=False)],
    min_accuracy: MinAccuracy = None,
) -> None:
    """Print a sweep's results over seeds, its methods compared, and its lambda fronts."""
    from fedmoo_app.records.point_log import read_log
    from fedmoo_app.report.render.markdown import as_markdown
    from fedmoo_app.report.seeds import with_defaults
    from fedmoo_app.report.sweeps import sweep_tables
    from fedmoo_app.settings import Settings

    points = read_log(file)
    if not points:
        raise FedmooError(f"{file} holds no design points.")
    defaults = Settings.model_validate({}).as_config()
    print(as_markdown(sweep_tables(with_defaults(points, defaults), min_accuracy)))
