"""Plans from sites' own probes beside those from the pooled data's, and how both train.

python experiments/planner/sites.py DATA NETWORKS
"""

import os
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

from held_out import DATASETS, trained, without

from fedmoo_app.report.render.markdown import table
from fedmoo_app.runs.planning.plan import plan_job
from fedmoo_app.runs.planning.traits import traits_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings
from fedmoo_app.surrogate.site_scores import site_scores

CASES = (("usps", "cifar10"), (5, 12), ("iid", "dirichlet:0.5"))
JOB = {"samples-per-client": 300, "budget-mb": 0.8, "eval-clients": 2}


def as_sites(federation):
    dataset, scores = federation.data.dataset, []
    for number, client in federation.data.clients.items():
        x, y = dataset.raw("train", client.shard.train)
        name = f"{dataset.fingerprint} {number} {hash(client.shard.train.tobytes())}"
        own = replace(dataset, x_train=x, y_train=y, fingerprint=name)
        scores.append(site_scores(own, ["convolved"]))
    return replace(federation, data=None, iid=False, site_complexities=scores)


def main(data, networks):
    networks, rows = Path(networks).absolute(), []
    os.chdir(data)
    for name, sites, split in product(*CASES):
        config = JOB | {"dataset": DATASETS[name][0], "num-partitions": sites, "partition": split}
        pooled = set_up(parse_settings(config | {"plan-scope": "all"}))
        rows.append([name, sites, split])
        for setup in (pooled, replace(pooled, federation=as_sites(pooled.federation))):
            with without(DATASETS[name][1], networks):
                chosen = plan_job(setup, traits_of(setup), "all").chosen
            measured = trained(config | chosen.settings | {"eval-every": 0})["accuracy"]
            rows[-1] += [f"{chosen.predicted_accuracy:.3f}", f"{measured:.3f}"]
    figures = [f"{a}: {b}" for a in ("pooled", "sites") for b in ("predicted", "measured")]
    print(table(["dataset", "sites", "partition", *figures], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
