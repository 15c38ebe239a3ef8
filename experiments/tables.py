"""Trees and linear models on real tables, beside pooled XGBoost and each client alone.

    python experiments/tables.py DATA_FOLDER [PART ...]   # measure what results/tables.jsonl lacks
    python experiments/tables.py --show                   # print what is stored

The parts are `scores`, `small-leaves`, `budgets`, `protected`, `linear` and `scale`. The last one
takes times, so it needs an idle machine, and is measured only if it is named.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xgboost
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import fedmoo_app
from fedmoo_app.runs.federations import simulated
from fedmoo_app.settings import parse_settings

RESULTS = Path(__file__).parent / "results" / "tables.jsonl"
SEEDS = (0, 1, 2)
ADULT = {
    "dataset": "adult",
    "columns": "age,workclass,fnlwgt,education,education-num,marital-status,occupation,"
    "relationship,race,sex,capital-gain,capital-loss,hours-per-week,native-country,income",
    "label-column": "income",
    "label-map": "<=50K.:<=50K/>50K.:>50K",
}
HOUSES = {"dataset": "california.csv", "label-column": "median_house_value", "task": "regression"}
COVER = {"dataset": "covertype.csv", "label-column": "Cover_Type"}
IID = {"partition": "iid", "num-partitions": 10}
CASES = {
    "Adult by occupation": ADULT | {"partition": "site:occupation"},
    "california by site": HOUSES | {"partition": "site:ocean_proximity"},
    "california, 10 IID": HOUSES | IID,
    "covertype by site": COVER | {"partition": "site:Wilderness_Area"},
    "covertype, 10 IID": COVER | IID,
    "diabetes130, 10 IID": {"dataset": "diabetes130.csv", "label-column": "readmitted"} | IID,
    "Parkinsons by subject": {
        "dataset": "parkinsons.csv",
        "label-column": "total_UPDRS",
        "drop-columns": "motor_UPDRS",
        "task": "regression",
        "partition": "site:subject#",
    },
    "heart by hospital": {"dataset": "heart", "partition": "site:hospital"},
}
SCALE_ROWS = (250_000, 500_000, 1_000_000)


def federated(config, **arrays):
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        summary = fedmoo_app.run(config, output_dir=folder, log=lambda line: None, **arrays)
    sent = [own["down_bytes"] + own["up_bytes"] for own in summary["clients"].values()]
    return {
        "score": summary["test"][summary["metric"]],
        "loss": summary["test"]["loss"],
        "auc": summary["test"].get("auc"),
        "kind": summary["fitted"]["kind"],
        "rounds": summary["rounds"],
        "most_kb": max(sent) / 1000,
        "mean_kb": statistics.fmean(sent) / 1000,
        "weights": summary["weights_sha256"][:16],
        "epsilon": (summary.get("privacy") or {}).get("epsilon"),
        "cpu_seconds": round(time.process_time() - began, 1),
    }, summary


def boosted(x, y, train, validation, classes, threads=1):
    """XGBoost's defaults, but for a rate of 0.1 and early stopping. Returns its predictor."""
    keys = {"eta": 0.1, "nthread": threads}
    if classes:
        keys |= {"objective": "multi:softprob", "num_class": classes}
    if classes == 2:
        # A client may hold one class, whose share XGBoost would refuse as a start.
        keys = {"eta": 0.1, "nthread": threads, "objective": "binary:logistic"}
        keys["base_score"] = (y[train].sum() + 0.5) / (len(train) + 1)
    data, stop = xgboost.DMatrix(x[train], y[train]), {"num_boost_round": 50}
    if len(validation):
        held_out = [(xgboost.DMatrix(x[validation], y[validation]), "validation")]
        stop = {"num_boost_round": 3000, "evals": held_out, "early_stopping_rounds": 30}
    model = xgboost.train(keys, data, verbose_eval=False, **stop)
    model = model[: model.best_iteration + 1] if len(validation) else model
    return lambda rows: model.predict(xgboost.DMatrix(rows))


def scores_of(predicted, y, schema):
    if not schema.class_names:
        loss = np.mean(np.square(predicted - y)) / schema.target_std[0] ** 2
        return {"score": float(r2_score(y, predicted)), "loss": float(loss)}
    classes, chances = len(schema.class_names), predicted.astype(float)
    chances = np.column_stack([1 - chances, chances]) if classes == 2 else chances
    chances /= chances.sum(axis=1, keepdims=True)
    return {
        "score": float(np.mean(chances.argmax(axis=1) == y)),
        "loss": float(log_loss(y, chances, labels=range(classes))),
        "auc": float(roc_auc_score(y, chances[:, 1])) if classes == 2 else None,
    }


def pooled(config):
    """On the run's own features, and its own training, validation and test rows."""
    data = simulated(parse_settings(config)).data
    table, shards = data.dataset, [each.shard for each in data.clients.values()]
    train = np.concatenate([each.train for each in shards])
    validation = np.concatenate([each.validation for each in shards])
    predict = boosted(table.x_train, table.y_train, train, validation, table.num_classes)
    return scores_of(predict(table.x_test), table.y_test, table.schema)


def alone(config):
    """Each client's own XGBoost model scores that client's test rows."""
    data = simulated(parse_settings(config)).data
    table, shards = data.dataset, [each.shard for each in data.clients.values()]
    shards = [each for each in shards if len(each.test)]
    predicted = [
        boosted(table.x_train, table.y_train, each.train, each.validation, table.num_classes)(
            table.x_test[each.test]
        )
        for each in shards
    ]
    y = np.concatenate([table.y_test[each.test] for each in shards])
    return scores_of(np.concatenate(predicted), y, table.schema)


def against_statsmodels(config):
    import statsmodels.api as sm

    config = config | {"model": "linear"}
    own, summary = federated(config)
    table = simulated(parse_settings(config)).data.dataset
    fit = sm.Logit(table.y_train, sm.add_constant(table.x_train.astype(float))).fit(disp=0)
    listed = summary["fitted"]["coefficients"]
    ours = np.array([[each["estimate"], each["standard_error"]] for each in listed]).T
    gaps = abs(ours - [fit.params, fit.bse]).max(axis=1)
    return own | {"coefficient_gap": gaps[0], "error_gap": gaps[1]}


def at_scale(method, rows):
    """In a process of its own, on 20 numbers of which 10 matter. A fifth of the rows test."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 20), np.float32)
    odds = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + abs(x[:, 3]) + (x[:, 4] > 0.5) * x[:, 5]
    odds += x[:, 6:10] @ [0.5, -0.4, 0.3, 0.2] - 1
    y = (odds + rng.logistic(size=rows) > 0).astype(np.int64)
    began, cpu = time.perf_counter(), time.process_time()
    if method == "XGBoost":
        train, validation, test = np.split(np.arange(rows), [rows * 72 // 100, rows * 8 // 10])
        chances = boosted(x, y, train, validation, 2, threads=0)(x[test]).astype(float)
        found = {"score": np.mean((chances > 0.5) == y[test]), "loss": log_loss(y[test], chances)}
    else:
        found = federated(IID | {"model": "trees"}, x=x, y=y)[0]
    return found | {
        "seconds": round(time.perf_counter() - began, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


def in_a_process(method, rows):
    command = [sys.executable, __file__, "--scale", method, str(rows)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def jobs(folder):
    """The part, the case, the method, the seed, and the function that measures it."""

    def run(config, **keys):
        return lambda: federated(config | {k.replace("_", "-"): v for k, v in keys.items()})[0]

    for seed in SEEDS:
        for case, keys in CASES.items():
            config = keys | {"dataset": str(folder / keys["dataset"]), "seed": seed}
            yield "scores", case, "default", seed, run(config)
            yield "scores", case, "pooled XGBoost", seed, lambda own=config: pooled(own)
            yield "scores", case, "each alone", seed, lambda own=config: alone(own)
            yield "small-leaves", case, "5 rows", seed, run(config, min_category_rows=5)
            if keys["partition"] == "iid":
                yield "budgets", case, "100 kB", seed, run(config, budget_mb=1)
            if case.startswith("Adult"):
                private = {"model": "trees", "privacy": "sample", "epsilon": 1}
                yield "protected", case, "epsilon 1", seed, run(config, **private)
                yield "protected", case, "masks", seed, run(config, secure_aggregation=True)
            if case.startswith("heart"):
                yield "linear", case, "linear", seed, lambda c=config: against_statsmodels(c)
                masked = config | {"secure-aggregation": True, "ledger": "wire"}
                yield (
                    "linear",
                    case,
                    "linear, masks, wire",
                    seed,
                    lambda c=masked: against_statsmodels(c),
                )
    for rows in SCALE_ROWS:
        for method in ("trees", "XGBoost"):
            yield "scale", f"{rows:,} rows", method, 0, lambda m=method, r=rows: in_a_process(m, r)


def stored():
    return [json.loads(line) for line in RESULTS.open()] if RESULTS.exists() else []


def measure(folder, parts):
    done = {(each["case"], each["method"], each["seed"]) for each in stored()}
    for part, case, method, seed, job in jobs(folder):
        if (part in parts if parts else part != "scale") and (case, method, seed) not in done:
            line = json.dumps({"part": part, "case": case, "method": method, "seed": seed} | job())
            print(line, flush=True)
            with RESULTS.open("a") as file:
                print(line, file=file)


def show():
    groups = {}
    for each in stored():
        groups.setdefault((each["case"], each["method"]), []).append(each)
    print("| case | method | seeds | score | loss | AUC | rounds | most kB a client | other |")
    print("|---" * 9 + "|")
    order = {case: place for place, case in enumerate(CASES)}
    for (case, method), runs in sorted(groups.items(), key=lambda pair: order.get(pair[0][0], 99)):

        def spread(name, runs=runs):
            values = [each[name] for each in runs if each.get(name) is not None]
            deviation = f" ± {statistics.stdev(values):.3f}" if values[1:] else ""
            return f"{statistics.fmean(values):.3f}{deviation}" if values else ""

        def most(name, form, runs=runs):
            values = [each[name] for each in runs if each.get(name) is not None]
            return format(max(values), form) if values else ""

        names = ("epsilon", "coefficient_gap", "error_gap", "cpu_seconds", "seconds", "peak_mb")
        other = [f"{name} {text}" for name in names if (text := most(name, ".3g"))]
        other += sorted({each["kind"] for each in runs if "kind" in each})
        scores = [spread(name) for name in ("score", "loss", "auc")]
        cells = [case, method, len(runs), *scores, most("rounds", "d"), most("most_kb", ".0f")]
        print("|", " | ".join(map(str, [*cells, ", ".join(other)])), "|")


if __name__ == "__main__":
    if sys.argv[1] == "--show":
        show()
    elif sys.argv[1] == "--scale":
        print(json.dumps(at_scale(sys.argv[2], int(sys.argv[3]))))
    else:
        measure(Path(sys.argv[1]).absolute(), sys.argv[2:])
