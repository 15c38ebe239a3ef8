"""Plan for each dataset without it, train the planned pairs, and print how they did.

    python experiments/validate_planner.py --data-dir DATA

Plans and trained points are kept in results/, so a second call only prints. Delete both files
there to remake everything.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from training import trained

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import print_now
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.settings import Settings, parse_settings
from fedmoo_app.report.markdown import spread, table
from fedmoo_app.surrogate.evaluation import Evaluator
from fedmoo_app.surrogate.fitting import Surrogate, fit, fitted
from fedmoo_app.surrogate.plan import make_plan
from fedmoo_app.surrogate.points import read_points
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search import objective

FORMAT = 1
RESULTS = Path(__file__).parent / "results"
PLANS, TRAINED = RESULTS / "planner-plans.json", RESULTS / "planner-validation.jsonl"
PARTITIONS = 80
SEEDS = (0, 1, 2)
EVERYONE, RULE = (PARTITIONS, PARTITIONS), (PARTITIONS // 2, 5)
BUDGETS = {"38.75% budget": 0.3875, "63.12% budget": 0.63125}
KEEP, TRADE_OFF, DIMINISHING = "keep:0.99", "trade-off", "diminishing returns"
FIXED, SINGLE = "rule (40, 5)", "best single pair"

Pair = tuple[int, int]
# One dataset's measured runs, by pair and seed.
Grid = dict[Pair, dict[int, Measurement]]
Runs = dict[str, Grid]
# By dataset and question: n_ac, n_sc and what was predicted for them.
Plans = dict[str, dict[str, dict[str, Any]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--plan-only", action="store_true")
    arguments = parser.parse_args()
    corpus = read_points()
    # Repeated seeds serve only as truth.
    plans = stored_plans(PLANS, lambda: plan_all([point for point in corpus if point.seed == 0]))
    if arguments.plan_only:
        return
    planned = to_train(plans, by_pair(corpus), arguments.data_dir)
    runs = by_pair([*corpus, *trained(planned, TRAINED)])
    for questions in (list(BUDGETS), [KEEP], [TRADE_OFF, DIMINISHING]):
        print(f"\n{kept_table(plans, runs, questions)}")
    for make_table in (hindsight_table, regret_table, prediction_table):
        print(f"\n{make_table(plans, runs)}")


def stored_plans(file: Path, make: Callable[[], Plans]) -> Plans:
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"format": FORMAT, "plans": make()}, indent=1) + "\n")
    plans: Plans = json.loads(file.read_text())["plans"]
    return plans


def by_pair(points: Iterable[Measurement]) -> Runs:
    runs: Runs = defaultdict(lambda: defaultdict(dict))
    for point in points:
        if point.partitions == PARTITIONS:
            runs[point.dataset][point.n_ac, point.n_sc][point.seed] = point
    return runs


def plan_all(corpus: Sequence[Measurement]) -> Plans:
    runs = by_pair(corpus)
    plans: Plans = {}
    for dataset, question, surrogate in held_out(runs, corpus):
        full = float(question.total_bytes(*EVERYONE))
        questions = {
            name: replace(question, goal="best", budget_bytes=round(share * full))
            for name, share in BUDGETS.items()
        }
        plan = make_plan(question, surrogate).plain()
        n_ac, n_sc = best_single_pair([runs[other] for other in runs if other != dataset])
        plans[dataset] = {
            **{name: make_plan(q, surrogate).plain()["chosen"] for name, q in questions.items()},
            KEEP: {**plan["chosen"], "regressors": plan["regressors"]},
            TRADE_OFF: plan["trade_off"],
            DIMINISHING: plan["diminishing_returns"],
            FIXED: {"n_ac": RULE[0], "n_sc": RULE[1]},
            SINGLE: {"n_ac": n_ac, "n_sc": n_sc},
        }
    return plans


def held_out(
    runs: Runs, corpus: Sequence[Measurement]
) -> Iterator[tuple[str, Question, Surrogate]]:
    """Each dataset of `runs`, easiest first, with a surrogate fitted on the rest of `corpus`."""
    evaluator = Evaluator(corpus)
    for dataset in sorted(runs, key=lambda name: runs[name][EVERYONE][0].complexity.csg):
        print_now(f"Planning without {dataset}.")
        surrogate = fitted(fit(evaluator, without=dataset))
        yield dataset, question_for(runs[dataset][EVERYONE][0]), surrogate


def question_for(run: Measurement) -> Question:
    """From only what is known before training."""
    return Question(
        partitions=PARTITIONS,
        samples_per_client=run.samples_per_client,
        classes=run.classes,
        complexity=run.complexity,
        rounds=run.rounds,
        parameters=run.parameters,
        settings=run.settings,
        goal=KEEP,
    )


def best_single_pair(others: Sequence[Grid]) -> Pair:
    """The pair of lowest mean regret, among those measured on every one of the datasets."""
    each = [regrets(runs) for runs in others]
    shared = sorted(set.intersection(*map(set, each)))
    return min(shared, key=lambda pair: sum(regret[pair] for regret in each))


def regrets(runs: Grid) -> dict[Pair, float]:
    """Each pair's excess on the paper's objective, relative to the best measured pair."""
    losses = [statistics.fmean(run.loss for run in seeds.values()) for seeds in runs.values()]
    values = objective(np.array([cost_percent(pair) for pair in runs]), np.array(losses))
    return dict(zip(runs, (values / values.min() - 1).tolist(), strict=True))


def to_train(plans: Plans, corpus: Runs, data_dir: str) -> list[Settings]:
    points = []
    for seed in SEEDS:
        for dataset, answers in plans.items():
            config = {**corpus[dataset][EVERYONE][0].settings, "data-dir": data_dir, "seed": seed}
            for n_ac, n_sc in dict.fromkeys(map(pair_of, answers.values())):
                if seed not in corpus[dataset].get((n_ac, n_sc), {}):
                    points.append(parse_settings({**config, "n-ac": n_ac, "n-sc": n_sc}))
    return points


def kept_table(plans: Plans, runs: Runs, questions: Sequence[str]) -> str:
    """Accuracy as a share of full participation's with the same seed: mean ± s.d. over seeds."""
    header = ["dataset", "full participation"]
    rows = [[name, spread(accuracies(runs[name], EVERYONE), 3)] for name in plans]
    medians = ["median", ""]
    for question in questions:
        pairs = [pair_of(answers[question]) for answers in plans.values()]
        kept = [kept_by_seed(runs[name], pair) for name, pair in zip(plans, pairs, strict=True)]
        header += [question, "cost %", "kept %"]
        for row, pair, shares in zip(rows, pairs, kept, strict=True):
            row += [str(pair), f"{cost_percent(pair):.2f}", spread(shares, 2)]
        middle, noise = np.median([np.mean(kept, axis=1), np.std(kept, axis=1, ddof=1)], axis=1)
        cost = statistics.median(map(cost_percent, pairs))
        medians += ["", f"{cost:.2f}", f"{middle:.2f} ± {noise:.2f}"]
    return table(header, [*rows, medians])


def hindsight_table(plans: Plans, runs: Runs) -> str:
    """The cheapest measured pair that kept 99%, on the seeds that it has."""
    rows, costs = [], []
    for name in plans:
        full = runs[name][EVERYONE]
        keeping = [
            pair
            for pair, seeds in runs[name].items()
            if statistics.fmean(run.accuracy / full[s].accuracy for s, run in seeds.items()) >= 0.99
        ]
        cheapest = min(keeping, key=cost_percent)
        costs.append(cost_percent(cheapest))
        rows.append([name, str(cheapest), f"{costs[-1]:.2f}"])
    rows.append(["median", "", f"{statistics.median(costs):.2f}"])
    return table(["dataset", "cheapest in hindsight", "cost %"], rows)


def regret_table(plans: Plans, runs: Runs) -> str:
    rivals = (TRADE_OFF, FIXED, SINGLE)
    rows, figures = [], []
    for name, answers in plans.items():
        regret = regrets(runs[name])
        pairs = [pair_of(answers[rival]) for rival in rivals]
        figures.append([100 * regret[pair] for pair in pairs])
        cells = (f"{100 * regret[pair]:.1f} at {pair}" for pair in pairs)
        rows.append([name, str(min(regret, key=regret.__getitem__)), *cells])
    for label, summary in (("median", np.median(figures, 0)), ("mean", np.mean(figures, 0))):
        rows.append([label, "", *(f"{value:.1f}" for value in summary)])
    return table(["dataset", "best measured", *(f"regret %: {rival}" for rival in rivals)], rows)


def prediction_table(plans: Plans, runs: Runs) -> str:
    """What the surrogate that had not seen a dataset said of its `keep` plan."""
    rows = []
    for name, answers in plans.items():
        said, pair = answers[KEEP], pair_of(answers[KEEP])
        rows.append(
            [
                name,
                f"{runs[name][EVERYONE][0].complexity.csg:.2f}",
                *("{regressor}, {measure}".format(**m) for m in said["regressors"].values()),
                "{:.3f} ({:.3f} to {:.3f})".format(
                    said["predicted_accuracy"], *said["accuracy_interval"]
                ),
                f"{statistics.fmean(accuracies(runs[name], pair)):.3f}",
            ]
        )
    return table(["dataset", "CSG", "for loss", "for accuracy", "predicted", "measured"], rows)


def pair_of(answer: dict[str, Any]) -> Pair:
    return answer["n_ac"], answer["n_sc"]


def cost_percent(pair: Pair) -> float:
    return 50 * sum(pair) / PARTITIONS


def accuracies(runs: Grid, pair: Pair) -> list[float]:
    return [runs[pair][seed].accuracy for seed in SEEDS]


def kept_by_seed(runs: Grid, pair: Pair) -> list[float]:
    return [100 * runs[pair][seed].accuracy / runs[EVERYONE][seed].accuracy for seed in SEEDS]


if __name__ == "__main__":
    try:
        main()
    except FedmooError as error:
        raise SystemExit(f"Error: {error}") from None
