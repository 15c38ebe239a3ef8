"""The jobs on which default runs are validated. Each is given only the keys that describe its data.

`write_files` cuts the tables that some of them read, into DATA/jobs. No choice in the planner was
made on these jobs' test sets.
"""

import csv
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)


class RealJob(NamedTuple):
    kind: str
    family: str
    metric: str
    keys: dict
    # The keys of the run that a warm start continues.
    before: dict | None = None


def normalised_cnn(input_shape, num_classes):
    """A user's model, with BatchNorm and torch's default initialisation."""
    layers = []
    for given, filters in ((input_shape[0], 8), (8, 16)):
        conv = nn.Conv2d(given, filters, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(filters), nn.ReLU(), nn.MaxPool2d(2)]
    width = 16 * (input_shape[1] // 4) * (input_shape[2] // 4)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, num_classes))


def deep_mlp(input_shape, num_classes):
    """Another, which needs a higher rate than the built-in models."""
    layers = [nn.Flatten(), nn.Linear(int(np.prod(input_shape)), 64), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, num_classes))


def _job(kind, family, metric, dataset, before=None, **keys):
    named = {key.replace("_", "-"): value for key, value in keys.items()}
    return RealJob(kind, family, metric, {"dataset": dataset, **named}, before)


def _classes(*held):
    return {"partition": "labels:" + "/".join(held), "num_partitions": len(held)}


_ADULT = {
    "columns": ADULT_COLUMNS,
    "label-column": "income",
    "label-map": "<=50K.:<=50K/>50K.:>50K",
}
_COVER = {"label_column": "Cover_Type"}
_FIXED = {"n-ac": 20, "n-sc": 5}
_OLD_ADULT = {"dataset": "jobs/adult-earlier", **_ADULT}
JOBS = {
    "usps": _job("images", "usps", "accuracy", "usps.npz"),
    "kannada": _job(
        "images", "kannada", "accuracy", "kannada-mnist.npz", partition="dirichlet:0.3"
    ),
    "stl10": _job("images", "stl10", "accuracy", "stl10.npz"),
    "cifar100": _job("images", "cifar", "accuracy", "cifar100.npz"),
    "one digit each": _job(
        "disjoint labels", "digits", "accuracy", "digits", **_classes(*"0123456789")
    ),
    "two digits each": _job(
        "disjoint labels",
        "usps",
        "accuracy",
        "usps.npz",
        **_classes("2,8", "4,9", "1,6", "3,7", "0,5"),
    ),
    "two land uses each": _job(
        "disjoint labels",
        "eurosat",
        "accuracy",
        "jobs/eurosat-8.npz",
        **_classes("0,1", "2,3", "4,5", "6,7"),
    ),
    "heart": _job("few sites", "heart", "auc", "heart", partition="site:hospital"),
    "covertype by area": _job(
        "few sites",
        "covertype",
        "accuracy",
        "covertype.csv",
        **_COVER,
        partition="site:Wilderness_Area",
    ),
    "two clients": _job(
        "few sites", "notmnist", "accuracy", "jobs/notmnist-part.npz", num_partitions=2
    ),
    "2% positives": _job("rare classes", "synthetic", "auc", "jobs/rare.npz"),
    "readmissions": _job(
        "rare classes", "diabetes130", "auc", "jobs/readmissions", partition="site:payer"
    ),
    "tcga": _job(
        "rare classes",
        "tcga",
        "auc",
        "tcga-brca",
        label_column="E",
        drop_columns="T",
        partition="site:centre",
    ),
    "adult": _job("tables", "adult", "auc", "adult", **_ADULT, partition="site:occupation"),
    "covertype": _job("tables", "covertype", "accuracy", "covertype.csv", **_COVER),
    "california": _job(
        "tables",
        "california",
        "r2",
        "california.csv",
        task="regression",
        label_column="median_house_value",
    ),
    "sst2": _job("text", "sst2", "accuracy", "sst2", text_column="text"),
    "requests": _job("text", "top", "accuracy", "jobs/requests", text_column="text"),
    "har": _job("signals", "har", "accuracy", "har.npz", partition="site"),
    "har, three axes": _job("signals", "har", "accuracy", "jobs/har-part.npz", num_partitions=8),
    "adult continued": _job("warm starts", "adult", "auc", "adult", _OLD_ADULT | _FIXED, **_ADULT),
    "usps continued": _job(
        "warm starts", "usps", "accuracy", "usps.npz", {"dataset": "jobs/usps-earlier.npz"} | _FIXED
    ),
    "own cnn": _job("own models", "usps", "accuracy", "usps.npz", model="real_jobs:normalised_cnn"),
    "own mlp": _job(
        "own models", "covertype", "accuracy", "covertype.csv", **_COVER, model="real_jobs:deep_mlp"
    ),
}


def write_files():
    """In the data folder, which must be the working directory."""
    folder, rng = Path("jobs"), np.random.default_rng(0)
    if folder.exists():
        return
    folder.mkdir()
    y = (rng.random(25000) < 0.02) * 1
    x = (rng.normal(size=(len(y), 10)) + 0.5 * y[:, None]).astype(np.float32)
    np.savez(
        folder / "rare.npz", x_train=x[:5000], y_train=y[:5000], x_test=x[5000:], y_test=y[5000:]
    )
    _write_part("eurosat.npz", "eurosat-8", 4000, classes=8)
    _write_part("notmnist.npz", "notmnist-part", 4000)
    _write_part("usps.npz", "usps-earlier", 5400)
    _write_part("har.npz", "har-part", 3000, inputs=lambda x: x[:, :3, ::2])
    _write_readmissions(folder / "readmissions", rng)
    _write_requests(folder / "requests")
    (folder / "adult-earlier").mkdir()
    lines = Path("adult/adult.data").read_text().splitlines(keepends=True)
    (folder / "adult-earlier/adult.data").write_text("".join(lines[: 3 * len(lines) // 4]))
    (folder / "adult-earlier/adult.test").write_text(Path("adult/adult.test").read_text())


def _write_part(source, name, samples, classes=1000, inputs=lambda x: x):
    arrays = {}
    with np.load(source) as file:
        for split, most in (("train", samples), ("test", None)):
            x, y = file[f"x_{split}"], file[f"y_{split}"]
            rows = np.random.default_rng(0).permutation(np.flatnonzero(y < classes))[:most]
            arrays |= {f"x_{split}": inputs(x[rows]), f"y_{split}": y[rows]}
    np.savez(f"jobs/{name}.npz", **arrays)


def _write_readmissions(folder, rng):
    """One stay of each patient. The label is readmission within 30 days, and payers are sites."""
    with Path("diabetes130.csv").open() as file:
        stays = {}
        for row in csv.DictReader(file):
            stays.setdefault(row["patient_nbr"], []).append(row)
    rows = [own[rng.integers(len(own))] for own in stays.values()]
    payers, counts = np.unique([row["payer_code"] for row in rows], return_counts=True)
    common = set(payers[np.argsort(-counts)[:11]])
    left_out = (
        "encounter_id",
        "patient_nbr",
        "payer_code",
        "diag_1",
        "diag_2",
        "diag_3",
        "readmitted",
    )
    table = [
        {key: value for key, value in row.items() if key not in left_out}
        | {"payer": row["payer_code"] or "unknown" if row["payer_code"] in common else "other"}
        | {"label": int(row["readmitted"] == "<30")}
        for row in (rows[number] for number in rng.permutation(len(rows)))
    ]
    folder.mkdir()
    _write_table(folder / "train.csv", table[:12000])
    _write_table(folder / "test.csv", table[12000:])


def _write_requests(folder):
    """Each request's intent is its label, if that is one of the twenty commonest."""
    tables = {}
    for split in ("train", "test"):
        rows = map(json.loads, Path("top", f"{split}.jsonl").read_text().splitlines())
        tables[split] = [{"text": r["prompt"], "label": r["answer"].split()[0][4:]} for r in rows]
    names, counts = np.unique([row["label"] for row in tables["train"]], return_counts=True)
    common = set(names[np.argsort(-counts)[:20]])
    folder.mkdir()
    for split, table in tables.items():
        _write_table(folder / f"{split}.csv", [row for row in table if row["label"] in common])


def _write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
