"""Train and score the `keep:0.99` plans for the federations of large-clients.toml.

    python experiments/validate_large_clients.py --data-dir DATA

As in validate_planner.py, each plan comes from a surrogate that never saw its dataset, and plans
and trained points are kept in results/.
"""

import argparse
from pathlib import Path

from training import trained
from validate_planner import (
    KEEP,
    RESULTS,
    Plans,
    Runs,
    by_pair,
    held_out,
    kept_table,
    stored_plans,
    to_train,
)

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.sweep_file import read_sweep
from fedmoo_app.surrogate.plan import make_plan
from fedmoo_app.surrogate.points import read_points

SWEEP = Path(__file__).with_name("large-clients.toml")
PLANS, TRAINED = RESULTS / "large-clients-plans.json", RESULTS / "large-clients.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    data_dir = parser.parse_args().data_dir
    runs = by_pair(trained(read_sweep(SWEEP, {"data-dir": data_dir}), TRAINED))
    plans = stored_plans(PLANS, lambda: plan_all(runs))
    runs = by_pair(trained(to_train(plans, runs, data_dir), TRAINED))
    print(f"\n{kept_table(plans, runs, [KEEP])}")


def plan_all(runs: Runs) -> Plans:
    corpus = [point for point in read_points() if point.seed == 0]
    plans: Plans = {}
    for dataset, question, surrogate in held_out(runs, corpus):
        plan = make_plan(question, surrogate).plain()
        plans[dataset] = {KEEP: {**plan["chosen"], "regressors": plan["regressors"]}}
    return plans


if __name__ == "__main__":
    try:
        main()
    except FedmooError as error:
        raise SystemExit(f"Error: {error}") from None
