"""The measured runs that a validation compares its predictions with."""

from collections.abc import Sequence
from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import print_now
from fedmoo_app.launch.ray_pool import train_on_ray
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.sweep import run_sweep
from fedmoo_app.surrogate.points import read_points


def trained(points: Sequence[Settings], file: Path) -> Sequence[Measurement]:
    """Train the points that `file` lacks, and return all that it holds."""
    if run_sweep(points, file, print_now, train_on_ray):
        raise FedmooError("Some points failed; run this again to retry them.")
    return read_points(file)
