"""The rest of the evidence: runs around the plans of a network fitted to all runs so far.

python experiments/planner/refine.py DATA FIRST_PASS LAST_PASS [PATTERN]

A space-filling design is mostly poor designs, and a search finds the corners where its network is
too hopeful. These runs are where plans are made. A few are of full participation. From UNSEEN_FROM
on, the network has not seen the job's family, so it errs as it will on a user's data.
"""

import dataclasses
import functools
import math
import os
import sys
import zlib

import numpy as np
from descent import TUNING
from evidence import UNSEEN_FROM, all_examples, stored_traits
from fit import FOLDS, network_of
from jobs import all_jobs, between
from measure import measure_missing
from spread import Job
from tasks import TASKS

from fedmoo_app.runs.planning.question import question_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings
from fedmoo_app.surrogate.probe.outside import Outside
from fedmoo_app.surrogate.probe.predictors import NetworkPredictor
from fedmoo_app.surrogate.search.space import RunSpace
from fedmoo_app.surrogate.search.whole_run import best_genes

PATIENCE = {3: 0.55, 6: 0.35, 13: 0.1}
# Of the whole run, for each weight. The standard case's 0.01% is 102, and its 1% is 10,240.
BITS = (80, 8000)
JITTER, REFIT_EVERY, FULL_SHARE, FULL_SECONDS = 0.1, 110, 0.08, 8


def near_a_plan(config, job, traits, network, rng):
    question = question_of(set_up(parse_settings(config | {"eval-clients": 0})), traits, "all")
    patience = rng.choice(list(PATIENCE), p=list(PATIENCE.values()))
    affordable = 16 * patience / (job.seconds(1, 1, 101, 16) - job.seconds(1, 1, 1, 16)) * 100
    most_samples = min(question.most_samples, affordable)
    space = RunSpace(dataclasses.replace(question, most_samples=most_samples))
    most = between(rng.random(), *BITS) * job.parameters / 8
    levels = most / np.array([27, 9, 3, 1])
    genes = best_genes(space, NetworkPredictor(network, traits, Outside()), levels)
    runs = space.runs((genes + rng.normal(0, JITTER, genes.shape)).clip(0, 1), levels)
    d = runs.designs
    seconds = [job.seconds(*each) for each in zip(d.rounds, d.n_sc, d.steps, d.batch, strict=True)]
    row = max([0, *np.flatnonzero(np.array(seconds) < 1.5 * patience)])
    unused = ("eval-every", "weight-average")
    return {key: value for key, value in space.settings(runs, row).items() if key not in unused}


def design(name, number, jobs, described, traits, network):
    job, rng = described(name), np.random.default_rng([zlib.crc32(name.encode()), number, 1])
    is_quick = job.seconds(200, job.clients, math.ceil(job.samples / 32), 32) < 1.5 * FULL_SECONDS
    if rng.random() < FULL_SHARE and is_quick:
        return {"n-ac": job.clients, "n-sc": job.clients, "num-server-rounds": 200}
    return near_a_plan(jobs[name], job, traits[name], network(), rng)


@functools.lru_cache(len(FOLDS))
def quick_network(left_out, _stage):
    examples = all_examples()
    seen = examples.rows(~np.isin(examples.family, left_out))
    return network_of(seen, TUNING._replace(members=4, steps=1500))


def runs(jobs, passes):
    described, traits = functools.cache(lambda name: Job(name, jobs[name])), stored_traits()
    order = [(n, i) for n in passes for i in np.random.default_rng(n).permutation(len(jobs))]
    for count, (number, index) in enumerate(order):
        name = list(jobs)[index]
        fold = next(fold for fold in FOLDS if TASKS[name.partition("/")[0]].family in fold)
        knows = ((), count // REFIT_EVERY) if number < UNSEEN_FROM else (fold, 0)
        network = functools.partial(quick_network, *knows)
        yield (
            name,
            f"refine {number}",
            functools.partial(design, name, number, jobs, described, traits, network),
        )


def main(data, first, last, pattern=""):
    os.chdir(data)
    jobs = all_jobs(pattern)
    measure_missing(runs(jobs, range(int(first), int(last) + 1)), jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
