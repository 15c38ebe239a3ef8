"""Made-up applicants at three offices. Men are accepted more often, and their scores show it."""

import numpy as np
import pandas as pd

OFFICES = {"east": 0.2, "north": 0.5, "west": 1.0}


def applicants(count, seed):
    rng = np.random.default_rng(seed)
    office = rng.choice(list(OFFICES), count)
    is_man = rng.random(count) < [OFFICES[each] for each in office]
    skill, score = rng.normal(size=count), rng.normal(size=count) + 2 * is_man
    return pd.DataFrame(
        {
            "office": office,
            "sex": np.where(is_man, "Mxle", "Fxmale"),
            "region": rng.choice(["a", "b", "c"], count, p=[0.5, 0.3, 0.2]),
            "skill": skill.round(3),
            "score": score.round(3),
            "label": np.where(skill + 0.5 * score + rng.normal(0, 0.4, count) > 0.7, "yes", "no"),
        }
    )


def save_applicants(folder, change=lambda table: table):
    """Returns run config, and the test rows."""
    folder.mkdir(parents=True, exist_ok=True)
    train, test = applicants(2400, 0), applicants(3000, 1)
    change(train).to_csv(folder / "train.csv", index=False)
    change(test).to_csv(folder / "test.csv", index=False)
    config = {"dataset": str(folder), "partition": "site:office", "drop-columns": "sex"}
    config |= {"n-ac": 3, "n-sc": 3, "num-server-rounds": 20, "eval-every": 5, "device": "cpu"}
    return config | {"validation-fraction": 0.25, "batch-size": 64}, test


def offices(folder):
    """Their node configs."""
    for office, rows in applicants(2400, 0).groupby("office"):
        rows.drop(columns="office").to_csv(folder / f"{office}.csv", index=False)
    return [{"data-path": str(folder / f"{office}.csv")} for office in OFFICES]
