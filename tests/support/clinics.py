"""A small table of four clinics, with a category, gaps, and targets of every kind."""

import numpy as np
import pandas as pd

TARGETS = {
    "ill": {"label-column": "ill", "drop-columns": "grade,cost"},
    "grade": {"label-column": "grade", "drop-columns": "ill,cost"},
    "cost": {"label-column": "cost", "drop-columns": "ill,grade", "task": "regression"},
}


def clinics(rows=1200, seed=0):
    """The targets depend on the square of `dose`, which no linear model finds, and on its gaps."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 90, rows), rng.normal(size=rows).round(2)
    ward, is_gap = rng.choice(["a", "b", "c"], rows, p=[0.3, 0.5, 0.2]), rng.random(rows) < 0.15
    risk = (age - 55) / 20 + 2 * np.where(is_gap, 1, dose.clip(-2, 2) ** 2 - 1) + (ward == "c")
    columns = {
        "clinic": rng.choice(["east", "north", "south", "west"], rows),
        "age": age,
        "dose": np.where(is_gap, np.nan, dose),
        "ward": ward,
        "ill": np.where(risk + rng.logistic(size=rows) > 0, "yes", "no"),
        "grade": np.array(["low", "mid", "top"])[
            np.digitize(risk + rng.logistic(size=rows), [-1, 1])
        ],
        "cost": (500 + 100 * risk + rng.normal(0, 30, rows)).round(),
    }
    return pd.DataFrame(columns)


def written(frame, folder, target="ill"):
    """The run config of a simulation in which each clinic is a client."""
    frame.to_csv(folder / "table.csv", index=False)
    return {"dataset": str(folder / "table.csv"), "partition": "site:clinic"} | TARGETS[target]
