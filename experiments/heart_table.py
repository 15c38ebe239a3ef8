"""Prints the settings that heart-search.toml chose, and heart.toml's table, from their results.

python experiments/heart_table.py
"""

import math
import statistics
from pathlib import Path

from fedmoo_app.records.point_log import read_log

RESULTS = Path(__file__).with_name("results")
TUNED = ("model", "learning-rate", "criteria")
MODELS = ("federated", "pooled", "alone")
METRICS = ("accuracy", "auc", "loss")


def by_setting(name):
    groups = {}
    for point in read_log(RESULTS / f"{name}.jsonl"):
        groups.setdefault(tuple(point["settings"][key] for key in TUNED), []).append(point)
    return groups


def validation_loss(points, model):
    """Infinite for a setting that failed at any seed."""
    scores = [
        point["validation"] if model == "federated" else point["baselines"]["validation"][model]
        for point in points
    ]
    return statistics.fmean(each["loss"] if each else math.inf for each in scores)


def test_scores(point, model):
    """By row of the table."""
    is_federated = model == "federated"
    clients = (point if is_federated else point["baselines"])["clients"]
    rows = {name: own["test" if is_federated else model] for name, own in clients.items()}
    mean = {metric: statistics.fmean(own[metric] for own in rows.values()) for metric in METRICS}
    overall = point["test"] if is_federated else point["baselines"][model]
    return rows | {"mean of the four": mean, "all patients": overall}


def spread(values):
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"


def main():
    searched, chosen = by_setting("heart-search"), {}
    for model in MODELS:
        losses = {setting: validation_loss(each, model) for setting, each in searched.items()}
        chosen[model] = setting = min(losses, key=losses.get)
        pairs = " ".join(f"{key}={value}" for key, value in zip(TUNED, setting, strict=True))
        print(f"{model}: {pairs}, validation loss {losses[setting]:.4f}")
    final = by_setting("heart")
    seeds = {model: [test_scores(p, model) for p in final[chosen[model]]] for model in MODELS}
    print("\n| test set | model | accuracy | AUC | loss |\n|---|---|---|---|---|")
    for row in seeds["federated"][0]:
        for model in MODELS:
            cells = (spread([each[row][metric] for each in seeds[model]]) for metric in METRICS)
            print(f"| {row if model == MODELS[0] else ''} | {model} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
