"""What the experiments on bytes share: 80 clients of 100 samples, and budgets in its terms."""

import functools
import statistics
import tomllib
from collections import defaultdict
from pathlib import Path

from fedmoo_app.base.errors import DivergenceError
from fedmoo_app.base.log import print_now
from fedmoo_app.records.point_log import read_log
from fedmoo_app.runs.sweeps.design_point import id_parts, settings_id, train_point
from fedmoo_app.runs.sweeps.sweep import run_sweep
from fedmoo_app.settings import parse_settings

HERE = Path(__file__).parent
STANDARD = {"num-partitions": 80, "samples-per-client": 100, "validation-fraction": 0.0, "n-ac": 80}
FULL_MB = {"mnist": 2626.816, "devanagari": 4105.984}
FULL_MB |= dict.fromkeys(("cifar10", "mnist-m", "eurosat"), 3857.664)
_REFERENCES = (
    HERE.parent / "fedmoo_app" / "surrogate" / "corpus" / "points.jsonl",
    HERE / "results" / "full-participation.jsonl",
)


def full_bytes(parameters):
    """The training bytes of full participation: 80 clients, 200 rounds, float32 each way."""
    return 80 * 200 * 2 * 4 * parameters


@functools.cache
def full_accuracy():
    """Of the final model, by dataset and partition, then by seed."""
    found = defaultdict(dict)
    for path in _REFERENCES:
        for point in read_log(path):
            if point["n_sc"] == 80:
                case = point["dataset"], point["settings"]["partition"]
                found[case][point["seed"]] = point["test"]["accuracy"]
    return dict(found)


def recipe():
    return tomllib.loads((HERE / "thousandth.toml").read_text())["settings"]


def budget(name, percent):
    return {"budget-mb": round(FULL_MB[name] * percent / 100, 6)}


def trained(configs, results, data):
    """The design point of each config, or None if it diverged. Stored ones are not run again.

    Without `data`, nothing is.
    """
    path = HERE / "results" / results
    points = [parse_settings(config | {"data-dir": data or "."}) for config in configs]
    if data:
        distinct = list({settings_id(each): each for each in points}.values())
        # The public datasets are downloaded after the published points were written.
        run_sweep(distinct, path, print_now, _train, trusts_old=True)
    stored = {id_parts(point)[0]: point for point in read_log(path)}
    return [stored.get(settings_id(each)) for each in points]


def spread(values, digits=3):
    values = list(values)
    return f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def _train(points):
    for settings in points:
        try:
            yield settings, train_point(settings)
        except DivergenceError:
            yield settings, "it diverged"
