"""Compare predictions without and with a pilot against the full runs of pilot-cases.toml.

    python experiments/validate_pilot.py --data-dir DATA

The surrogate has the shipped one's regressors, fitted without the dataset in question.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from training import trained

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import silent
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.settings import Settings, parse_settings
from fedmoo_app.records.sweep_file import read_sweep
from fedmoo_app.report.markdown import table
from fedmoo_app.runs.pilot import train_pilot
from fedmoo_app.runs.plan_question import question_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.surrogate.features import from_badness
from fedmoo_app.surrogate.fitting import Surrogate, fit, fitted, read_surrogate_file
from fedmoo_app.surrogate.pilot import calibrated

HERE = Path(__file__).parent
TRAINED = HERE / "results" / "pilot-cases.jsonl"
CASE_KEYS = ("dataset", "model", "optimizer", "partition")
ERRORS = ("accuracy error", "with pilot", "error in share kept", "with pilot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    overrides = {"data-dir": parser.parse_args().data_dir}
    points = trained(read_sweep(HERE / "pilot-cases.toml", overrides), TRAINED)
    cases: dict[tuple[str, ...], list[Measurement]] = defaultdict(list)
    for run in sorted(points, key=lambda run: (run.n_ac, run.n_sc)):
        cases[tuple(run.settings[key] for key in CASE_KEYS)].append(run)
    surrogates = {name: without(name) for name in {runs[0].dataset for runs in cases.values()}}
    rows, figures = [], []
    for case, runs in sorted(cases.items()):
        counts = {"n-ac": "auto", "n-sc": "auto"}
        settings = parse_settings({**runs[0].settings, **counts, **overrides})
        figures.append(errors(settings, surrogates[runs[0].dataset], runs))
        rows.append([*case, *(f"{value:.2f}" for value in figures[-1])])
    rows.append(["mean", "", "", "", *(f"{value:.2f}" for value in np.mean(figures, axis=0))])
    print(table([*CASE_KEYS, *ERRORS, "pilot's cost %"], rows))


def without(dataset: str) -> Surrogate:
    chosen = read_surrogate_file().chosen["accuracy"]
    return fitted(fit(None, dataset, [chosen.regressor], [chosen.measure]))


def errors(settings: Settings, surrogate: Surrogate, runs: list[Measurement]) -> list[float]:
    """Mean absolute errors in percentage points; shares are of the last, largest run."""
    with torch_threads(settings.threads):
        setup = set_up(settings)
        question = question_of(setup, surrogate.points)
        pilot = train_pilot(settings, setup.federation, question, silent)
    inputs = question.inputs([run.n_ac for run in runs], [run.n_sc for run in runs])
    measured = np.array([run.accuracy for run in runs])
    predicted = [
        from_badness("accuracy", each.models["accuracy"].predict(inputs))
        for each in (surrogate, calibrated(surrogate, question, pilot.observations))
    ]
    level = [np.abs(each - measured).mean() for each in predicted]
    shape = [np.abs(each / each[-1] - measured / measured[-1])[:-1].mean() for each in predicted]
    return [*(100 * float(error) for error in level + shape), pilot.cost_percent]


if __name__ == "__main__":
    try:
        main()
    except FedmooError as error:
        raise SystemExit(f"Error: {error}") from None
