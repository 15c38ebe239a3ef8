"""How far a plan from sites' own complexity scores is from the plan for the pooled data.

python experiments/site_plans.py --data-dir DATA
"""

import argparse
from dataclasses import asdict, replace
from itertools import product

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.report.markdown import table
from fedmoo_app.runs.plan_question import question_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.surrogate.complexity import measure_complexity
from fedmoo_app.surrogate.fitting import load_surrogate
from fedmoo_app.surrogate.plan import make_plan

DATASETS = ("usps.npz", "./cifar10")
SITES = (5, 12)
PARTITIONS = ("iid", "dirichlet:0.5")
SETTINGS = {"samples-per-client": 300, "num-server-rounds": 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    shared = {**SETTINGS, "data-dir": parser.parse_args().data_dir}
    surrogate = load_surrogate()
    rows = []
    for dataset, sites, partition in product(DATASETS, SITES, PARTITIONS):
        case = {"dataset": dataset, "num-partitions": sites, "partition": partition}
        # Everyone is enrolled, as in a run on real sites.
        settings = parse_settings({**shared, **case, "n-ac": sites})
        setup = set_up(settings)
        pooled = setup.federation
        row = [pooled.name, sites, partition]
        for federation in (pooled, as_sites(pooled)):
            question = question_of(replace(setup, federation=federation), surrogate.points)
            chosen = make_plan(question, surrogate).chosen
            row += [
                f"{question.complexity.csg:.2f}",
                chosen.n_sc,
                f"{chosen.predicted_accuracy:.3f}",
            ]
        rows.append(row)
    figures = [f"{a}: {b}" for a in ("pooled", "sites") for b in ("CSG", "n_sc", "accuracy")]
    print(table(["dataset", "sites", "partition", *figures], rows))


def as_sites(federation: Federation) -> Federation:
    hosted = federation.data
    assert hosted is not None
    x, y = hosted.dataset.x_train, hosted.dataset.y_train
    shards = [client.shard.train for client in hosted.clients.values()]
    scores = [asdict(measure_complexity(x[rows], y[rows])) for rows in shards]
    return replace(federation, data=None, iid=False, site_complexities=scores)


if __name__ == "__main__":
    try:
        main()
    except FedmooError as error:
        raise SystemExit(f"Error: {error}") from None
