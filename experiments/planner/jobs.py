"""The federations that are measured: each task under several splits, sizes and models."""

import functools
import math
from pathlib import Path

import numpy as np
from scipy.stats import qmc
from tasks import TASKS
from torch import nn

JOBS_A_TASK = 6
FEWEST_SAMPLES = 8


def linear(input_shape, num_classes):
    """A head, for the tasks whose samples are a pretrained model's features."""
    return nn.Linear(input_shape[0], num_classes)


def between(place, low, high):
    """Evenly on a log scale, for a place in [0, 1]."""
    return low * (high / low) ** place


@functools.cache
def facts(task):
    """Its training samples, whether it has sites, and its samples' mean squared length."""
    with np.load(Path("tasks", f"{task}.npz")) as arrays:
        x = arrays["x_train"]
        return (
            len(x),
            "client_train" in arrays,
            float(np.square(x[:500], dtype=float).sum(1).mean()),
        )


def job(name, place, seed):
    task, (samples, has_sites, _) = TASKS[name], facts(name)
    split, skew, clients, share, model = place
    config = {"dataset": f"tasks/{name}.npz", "seed": seed, "validation-fraction": 0.0}
    config |= {"input-kind": {"head": "raw", "table": "raw"}.get(task.kind, task.kind)}
    config |= {"task": "regression"} if task.is_regression else {}
    if task.kind == "head":
        config["model"] = "jobs:linear"
    elif task.kind != "signal" and model > 0.75:
        config["model"] = "lenet" if task.kind == "image" and model > 0.9 else "mlp"
    if has_sites and split > 0.45:
        return config | {"partition": "site"}
    # Half of the jobs use all of their task's samples.
    used = between(min(1, 2 * share), min(samples, 800), samples)
    most = min(1000, used / FEWEST_SAMPLES)
    # Most federations have tens of clients.
    count = round(between(math.acos(1 - 2 * clients) / math.pi / 2 + clients / 2, 4, most))
    config |= {"num-partitions": count}
    config |= {"samples-per-client": round(used / count)} if used < samples else {}
    is_skewed = (split % 0.45 / 0.45 if has_sites else split) > 0.4
    return config | (
        {"partition": f"dirichlet:{between(skew, 0.06, 1.5):.2g}"} if is_skewed else {}
    )


def all_jobs():
    """Their run config by name, as in `usps/3`."""
    places = qmc.Halton(5, seed=0).random(len(TASKS) * JOBS_A_TASK)
    names = [(task, number) for task in TASKS for number in range(JOBS_A_TASK)]
    pairs = enumerate(zip(names, places.tolist(), strict=True))
    return {f"{task}/{n}": job(task, place, 1000 + seed) for seed, ((task, n), place) in pairs}
