"""Train a plan's pilot runs on the local engine, and score them on validation samples."""

import statistics
from dataclasses import replace

import numpy as np

from fedmoo_app.base.log import Log
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.records.plan import Observation, Pilot, PilotRun
from fedmoo_app.runs.clashes import refuse_unmet
from fedmoo_app.runs.local import local_transport
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import Settings
from fedmoo_app.stages.base import Need
from fedmoo_app.strategies.selectors import selector_class
from fedmoo_app.surrogate.pilot import (
    averaged_observation,
    averaged_rounds,
    pilot_runs,
    pilot_share,
)
from fedmoo_app.surrogate.question import Question

_NEEDS = {"pilot": Need.SIMULATION | Need.VALIDATION_SAMPLES}
_MOST_SCORED_SAMPLES = 2000
_SCORED_ROUNDS = 5


def train_pilot(settings: Settings, federation: Federation, question: Question, log: Log) -> Pilot:
    refuse_unmet(_NEEDS, settings, federation)
    runs = pilot_runs(question)
    scored = _scored_on_validation(federation, settings.seed)
    observations: list[Observation] = []
    for run in runs:
        last, averaged = _train(_plain(settings, run), scored, run)
        observations += [last, averaged]
        log(
            f"Pilot: n_ac={run.n_ac}, n_sc={run.n_sc}, {run.rounds} rounds: "
            f"validation accuracy {last.accuracy:.4f}, and {averaged.accuracy:.4f} for the mean "
            f"of the last {averaged_rounds(run)} models."
        )
    cost_percent = 100 * pilot_share(question, runs)
    return Pilot(cost_percent=cost_percent, runs=runs, observations=tuple(observations))


def _scored_on_validation(federation: Federation, seed: int) -> Federation:
    """The same clients, with their pooled validation samples in place of the test set."""
    data = federation.data
    assert data is not None
    rows = np.concatenate([client.shard.validation for client in data.clients.values()])
    rows = np.sort(generator(seed, "pilot").permutation(rows)[:_MOST_SCORED_SAMPLES])
    dataset = data.dataset
    x_test, y_test = dataset.raw("train", rows)
    dataset = replace(dataset, x_test=x_test, y_test=y_test, unused_test=rows[:0])
    return replace(federation, data=replace(data, dataset=dataset))


def _plain(settings: Settings, run: PilotRun) -> Settings:
    """Nothing may stop a pilot run early or add to its traffic."""
    return settings.replaced(
        n_ac=run.n_ac,
        n_sc=run.n_sc,
        num_server_rounds=run.rounds,
        selector=settings.selector
        if selector_class(settings.selector).draws_plainly
        else "uniform",
        budget_mb=0.0,
        pace_mb=0.0,
        target_accuracy=0.0,
        patience=0,
        eval_every=0,
        downlink="selected",
        required_clients="",
    )


def _train(
    settings: Settings, federation: Federation, run: PilotRun
) -> tuple[Observation, Observation]:
    """The median scores of the last rounds, and the scores of the last models' mean."""
    server = set_up(settings, federation).server(run.n_ac, run.n_sc)
    scores, mean = [], np.zeros_like(server.weights)
    with local_transport(settings, federation) as transport:
        while current := server.open_round(transport):
            server.close_round(current, current.exchanged())
            rounds_left = run.rounds - server.rounds
            if rounds_left < _SCORED_ROUNDS:
                scores.append(server.model.test_scores(server.weights))
            if rounds_left < averaged_rounds(run):
                mean += server.weights / averaged_rounds(run)
    last = {key: statistics.median(score[key] for score in scores) for key in ("loss", "accuracy")}
    averaged = server.model.test_scores(mean)
    return (
        Observation(**run.plain(), **last),
        averaged_observation(run, averaged["loss"], averaged["accuracy"]),
    )
