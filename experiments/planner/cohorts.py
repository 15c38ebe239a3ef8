"""The evidence for plans of the counts: small cohorts, side by side, at the default settings.

python experiments/planner/cohorts.py DATA

A weight average removes most of a small cohort's noise, so that its bytes are better spent on a
larger pool. Only runs that differ in nothing else measure so small an effect.
"""

import math
import os
import sys

from evidence import stored_traits
from jobs import all_jobs
from measure import measure_missing
from spread import Job

COHORTS, ROUNDS = (2, 3, 8), 200
FEWEST_CLIENTS, MOST_SKEW, MOST_SECONDS = 20, 0.2, 4


def runs(jobs):
    traits = stored_traits()
    for name, config in jobs.items():
        own = traits[name]
        is_dealt = not own.is_natural and own.target_skew < MOST_SKEW
        if own.metric != "accuracy" or not is_dealt or own.clients < FEWEST_CLIENTS:
            continue
        job = Job(name, config)
        if job.seconds(ROUNDS, COHORTS[-1], math.ceil(job.samples / 32), 32) <= MOST_SECONDS:
            for n_sc in COHORTS:
                design = {"n-ac": job.clients, "n-sc": n_sc, "num-server-rounds": ROUNDS}
                yield name, f"cohorts {n_sc}", design


def main(data):
    os.chdir(data)
    jobs = all_jobs()
    measure_missing(runs(jobs), jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
