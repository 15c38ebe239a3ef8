"""Train a plan's pilot runs on the local engine, and score them on validation samples."""

import contextlib
import statistics
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.local import LocalTransport
from fedmoo_app.runs.progress import Log
from fedmoo_app.server.model import Judge
from fedmoo_app.server.server import Coordinator
from fedmoo_app.surrogate.pilot import Observation, PilotRun, pilot_runs, pilot_share
from fedmoo_app.surrogate.question import Question

# Selectors that ask for exactly n_sc updates a round, and for nothing else.
PLAIN_SELECTORS = ("cost-aware", "uniform")
_MOST_SCORED_SAMPLES = 2000
_SCORED_ROUNDS = 5
# A pilot run is plain training: nothing may stop it early or add to its traffic.
_PLAIN = {
    "budget-mb": 0,
    "target-accuracy": 0,
    "patience": 0,
    "eval-every": 0,
    "downlink": "selected",
    "required-clients": "",
}


def check_pilot(settings: Settings, federation: Federation) -> None:
    if federation.holding is None:
        problem = "pilot runs are simulated, and with real sites the coordinator has no data"
        raise SettingError("pilot", True, problem, False)
    if not any(len(client.shard.validation) for client in federation.holding.clients.values()):
        problem = "leaves no validation samples to score a pilot on"
        raise SettingError("validation-fraction", settings.validation_fraction, problem, 0.2)


def train_pilot(
    settings: Settings, federation: Federation, question: Question, log: Log
) -> tuple[list[Observation], dict[str, Any]]:
    """The runs' scores, and a report of them for the plan."""
    runs = pilot_runs(question)
    scored = _scored_on_validation(federation, settings.seed)
    observations: list[Observation] = []
    for run in runs:
        last, averaged = _train(settings, federation, scored, run)
        observations += [last, averaged]
        log(
            f"Pilot: n_ac={run.n_ac}, n_sc={run.n_sc}, {run.rounds} rounds: "
            f"validation accuracy {last.accuracy:.4f}, and {averaged.accuracy:.4f} for the mean "
            f"of the last {run.averaged_rounds} models."
        )
    report = {
        "cost_percent": 100 * pilot_share(question, runs),
        "runs": [asdict(run) for run in runs],
        "observations": [asdict(seen) for seen in observations],
    }
    return observations, report


def _scored_on_validation(federation: Federation, seed: int) -> Federation:
    """The same clients, with their pooled validation samples in place of the test set."""
    holding = federation.holding
    assert holding is not None
    rows = np.concatenate([client.shard.validation for client in holding.clients.values()])
    rows = np.sort(generator(seed, "pilot").permutation(rows)[:_MOST_SCORED_SAMPLES])
    dataset = holding.dataset
    dataset = replace(dataset, x_test=dataset.x_train[rows], y_test=dataset.y_train[rows])
    return replace(federation, holding=replace(holding, dataset=dataset))


def _train(
    settings: Settings, federation: Federation, scored: Federation, run: PilotRun
) -> tuple[Observation, Observation]:
    """The median scores of the last rounds, and the scores of the last models' mean."""
    counts = {"n-ac": run.n_ac, "n-sc": run.n_sc, "num-server-rounds": run.rounds}
    selector = settings.selector if settings.selector in PLAIN_SELECTORS else "uniform"
    settings = settings.updated({**_PLAIN, **counts, "selector": selector})
    judge = Judge(settings, scored)
    coordinator = Coordinator(settings, federation.roster, judge, run.n_ac, run.n_sc)
    scores, mean = [], np.zeros_like(coordinator.weights)
    with contextlib.closing(LocalTransport(settings, federation)) as transport:
        while request := coordinator.open_round():
            coordinator.close_round(transport.exchange(request))
            rounds_left = run.rounds - request.server_round
            if rounds_left < _SCORED_ROUNDS:
                scores.append(judge.test_scores(coordinator.weights))
            if rounds_left < run.averaged_rounds:
                mean += coordinator.weights / run.averaged_rounds
    last = (statistics.median(score[key] for score in scores) for key in ("loss", "accuracy"))
    averaged = judge.test_scores(mean)
    return run.last(*last), run.averaged(averaged["loss"], averaged["accuracy"])
