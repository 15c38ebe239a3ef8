"""The space-filling part of the evidence: Halton points over the planned keys, for every job.

python experiments/planner/spread.py DATA PASSES [PATTERN]

A pass gives each job one run. A point that would take too long is passed over, so heavy designs
are measured more often on small tasks. Every fourth run is plain: float32 at the default settings.
"""

import functools
import math
import os
import sys
import zlib

import numpy as np
from jobs import all_jobs, between, facts
from measure import measure_missing
from scipy.stats import qmc
from tasks import TASKS

from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings

# The seconds that a run may be expected to take, and how often.
PATIENCE = {2.5: 0.45, 5: 0.35, 10: 0.15, 25: 0.05}
# A head's rate, clipping and decay are scaled to features of this mean squared length.
USUAL_ENERGY = 30
MOST_PASSES_OVER_THE_DATA = 200


class Job:
    def __init__(self, name, config):
        setup, task = set_up(parse_settings(config)), name.partition("/")[0]
        sizes, shape = setup.federation.roster.sizes, setup.federation.schema.input_shape
        self.clients, self.samples = len(sizes), float(sizes.mean())
        self.parameters, kind = setup.path.parameters, TASKS[task].kind
        self.scale = facts(task)[2] / USUAL_ENERGY if kind == "head" else 1.0
        is_convolved = kind in ("image", "signal") and config.get("model") != "mlp"
        self._sample_seconds = 1e-6 + 4e-11 * self.parameters
        self._sample_seconds += is_convolved * 2e-8 * math.prod(shape[1:]) * (0.6 + 0.4 * shape[0])
        self._step_seconds = 1e-4 + 2e-9 * self.parameters + 1.5e-4 * TASKS[task].is_regression
        if kind == "signal":
            self._step_seconds, self._sample_seconds = 8e-4, 8e-7 * shape[1]
        elif kind == "text":
            self._step_seconds, self._sample_seconds = 4e-4 + 4e-9 * self.parameters, 2e-6

    def seconds(self, rounds, n_sc, steps, batch):
        """Roughly, on one core."""
        step = self._step_seconds + min(batch, self.samples) * self._sample_seconds
        coding = 6e-4 + 1.5e-8 * self.parameters
        return rounds * (1e-3 + 2 * coding + n_sc * (steps * step + coding))


def frugal(job, place):
    cohort, rounds, bits, share, steps, batch, rate, damping, decay, unusual = place
    n_sc = round(between(cohort, 0.8, min(16, job.clients)))
    rounds, batch = round(between(rounds, 12, 800)), round(between(batch, 8, 64))
    steps = round(between(steps, 1.2, 300))
    nbytes = between(bits, 0.5, 9) / 8 * job.parameters * rounds * n_sc
    design = {
        "n-ac": job.clients,
        "n-sc": n_sc,
        "num-server-rounds": rounds,
        "selector": "cyclic",
        "downlink": "selected",
        "codec": "lattice",
        "downlink-codec": "lattice",
        "pace-mb": float(f"{nbytes / 1e6:.3g}"),
        "upload-share": round(0.18 + 0.42 * share, 2),
        "local-steps": steps,
        "batch-size": batch,
        "learning-rate": float(f"{between(rate, 0.012, 0.3) / job.scale:.2g}"),
        "aggregator": f"nesterov:{max(0, 1 - between(damping, 0.15, 1.3)):.2f}",
        "clip-gradient": float(f"{2 * math.sqrt(job.scale):.2g}"),
        "weight-decay": float(f"{between(decay, 1e-4, 2e-2) * job.scale:.2g}"),
    }
    # As where a user has set these.
    if unusual < 0.04:
        design |= {"codec": "float32", "downlink-codec": "float32", "pace-mb": 0.0}
    elif unusual < 0.1:
        design["n-ac"] = max(n_sc, round(job.clients * between(unusual / 0.06 % 1, 0.1, 0.7)))
    elif unusual < 0.15:
        design["selector"] = "cost-aware"
    passes = rounds * n_sc * steps * min(batch, job.samples) / job.clients / job.samples
    is_sensible = 0.2 < passes < MOST_PASSES_OVER_THE_DATA
    return design, job.seconds(rounds, n_sc, steps, batch) if is_sensible else math.inf


def plain(job, place):
    pool, cohort, rounds = place[:3]
    n_ac = round(between(min(1, 1.8 * pool), max(2, job.clients / 20), job.clients))
    n_sc = round(between(min(1, 1.3 * cohort), 1.6, n_ac))
    rounds = (30, 100, 200, 200)[int(4 * rounds)]
    design = {"n-ac": n_ac, "n-sc": min(n_ac, n_sc), "num-server-rounds": rounds}
    return design, job.seconds(rounds, n_sc, math.ceil(job.samples / 32), 32) / 1.5


def runs(jobs, passes):
    described = functools.cache(lambda name: Job(name, jobs[name]))
    streams = {draw: qmc.Halton(10, seed=1) for draw in (frugal, plain)}
    for number in range(passes):
        for index in np.random.default_rng(number).permutation(len(jobs)):
            name = list(jobs)[index]
            rng = np.random.default_rng([zlib.crc32(name.encode()), number])
            patience = rng.choice(list(PATIENCE), p=list(PATIENCE.values()))
            draw = plain if (index + number) % 4 == 0 else frugal
            for _ in range(200):
                design, seconds = draw(described(name), streams[draw].random()[0].tolist())
                if seconds <= patience:
                    yield name, f"spread {number}", design
                    break


def main(data, passes, pattern=""):
    os.chdir(data)
    jobs = all_jobs(pattern)
    measure_missing(runs(jobs, int(passes)), jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
