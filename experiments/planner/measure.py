"""Trains one run of the evidence, and scores several weight averages at several rounds of it.

A paced run spends its bytes evenly, so its first rounds are a run of their own on fewer bytes.
"""

import json
import time
from pathlib import Path

import torch
from evidence import RUNS, lines_of, stored_traits

from fedmoo_app.base.errors import DivergenceError
from fedmoo_app.base.log import silent
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.server.round import Observer
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages.weight_average import WeightAverage

SHARES_OF_THE_ROUNDS = (0.15, 0.4, 1.0)
# An average's memory, as a share of the rounds so far. The last model has none.
MEMORIES = (0.0, 0.05, 0.15, 0.3)
FEWEST_ROUNDS = 6


class Scorer(Observer):
    def __init__(self, server, metric):
        self._server, self._metric, self.scores = server, metric, []
        marks = {round(share * server.schedule.num_server_rounds) for share in SHARES_OF_THE_ROUNDS}
        self._averages = {
            (mark, decay): WeightAverage(decay)
            for mark in sorted(mark for mark in marks if mark >= FEWEST_ROUNDS)
            for decay in sorted({round(1 - 1 / (1 + share * mark), 3) for share in MEMORIES})
        }

    def on_model(self, result):
        server = self._server
        for (mark, decay), average in self._averages.items():
            if server.rounds <= mark:
                average.add(server.weights)
            if server.rounds == mark:
                scores = server.model.test_scores(average.to_save(server.weights))
                both = scores[self._metric], scores["loss"]
                self.scores.append([mark, decay, *(float(f"{each:.4g}") for each in both)])


def measured(job_config, metric, design):
    """`scores` has rows of round, decay, score and loss; a run that diverged has none."""
    torch.set_num_threads(1)
    settings = parse_settings(job_config | design | {"eval-every": 0, "eval-clients": 0})
    started = time.process_time()
    job = prepare(settings, silent)
    scorer = Scorer(job.server, metric)
    try:
        with local_transport(settings, job.federation, cores=1) as transport:
            job.server.run(transport, scorer)
    except DivergenceError:
        scorer.scores = []
    down, up = (int(each.sum()) for each in job.server.ledger.directions)
    return {
        "rounds": job.server.rounds,
        "down_bytes": down,
        "up_bytes": up,
        "seconds": round(time.process_time() - started, 1),
        "scores": scorer.scores,
    }


def measure_missing(runs, jobs):
    """`runs` yields a job's name, the run's name, and its design or what makes it.

    Several processes may share the work.
    """
    claims = Path("tasks", "claims")
    claims.mkdir(exist_ok=True)
    done = {(run["job"], run["run"]) for run in lines_of(RUNS)}
    traits = stored_traits()
    for job, name, design in runs:
        claim = claims / f"{job}-{name}".replace("/", "-")
        if (job, name) in done or claim.exists():
            continue
        claim.touch()
        design = design() if callable(design) else design
        record = {"format": 1, "job": job, "run": name, "settings": design}
        line = json.dumps(
            record | measured(jobs[job], traits[job].metric, design), separators=(",", ":")
        )
        with RUNS.open("a") as file:
            file.write(line + "\n")
