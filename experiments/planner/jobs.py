"""The federations that are measured: each task under several splits, sizes and models."""

import csv
import functools
import math
import re

import numpy as np
from scipy.stats import qmc
from tasks import TASKS, path_of
from torch import nn

JOBS_A_TASK = 6
FEWEST_SAMPLES = 8
# These quick classifiers get two more jobs each.
SMALL = (
    *("mnist-small", "usps", "usps-noisy", "usps-3", "digits", "kannada-backgrounds", "stl10-4"),
    *("notmnist-shifted", "fashion-small", "fashion-5", "devanagari-20", "cifar10-small", "cover"),
    *("eurosat-small", "cifar100-25", "parkinsons-4", "har-statistics", "digits-table", "domains"),
    *("fashion-components", "kannada-wrong", "cifar10-2", "kannada-head", "kannada-rows"),
)


def linear(input_shape, num_classes):
    """A head, for the tasks whose samples are a pretrained model's features."""
    return nn.Linear(input_shape[0], num_classes)


def between(place, low, high):
    """Evenly on a log scale, for a place in [0, 1]."""
    return low * (high / low) ** place


@functools.cache
def facts(task):
    """Its training samples, whether it has sites, their mean squared length, and its classes."""
    if TASKS[task].kind == "text":
        with (path_of(task) / "train.csv").open(encoding="utf-8") as file:
            labels = [row["label"] for row in csv.DictReader(file)]
        return len(labels), False, 1.0, sorted(set(labels))
    with np.load(path_of(task)) as arrays:
        x, classes = arrays["x_train"], list(map(str, np.unique(arrays["y_train"])))
        energy = float(np.square(x[:500], dtype=float).sum(1).mean())
        return len(x), "client_train" in arrays, energy, classes


def data_keys(name, seed):
    task = TASKS[name]
    config = {"dataset": str(path_of(name)), "seed": seed, "validation-fraction": 0.0}
    if task.kind == "text":
        return config | {"text-column": "text"}
    config |= {"input-kind": {"head": "raw", "table": "raw"}.get(task.kind, task.kind)}
    config |= {"model": "jobs:linear"} if task.kind == "head" else {}
    return config | ({"task": "regression"} if task.is_regression else {})


def job(name, place, seed):
    task, (samples, has_sites, *_) = TASKS[name], facts(name)
    split, skew, clients, share, model = place
    config = data_keys(name, seed)
    if task.kind in ("image", "table") and model > 0.75:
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


def few_clients(name, place, seed):
    """Two to ten clients, with up to 6,000 samples in all."""
    count, skew = round(between(place[0], 1.6, 10.4)), between(place[1], 0.1, 3)
    config = data_keys(name, seed) | {"num-partitions": count}
    config |= {"samples-per-client": 6000 // count} if facts(name)[0] > 6000 else {}
    return config | ({"partition": f"dirichlet:{skew:.2g}"} if skew < 1 else {})


def disjoint_labels(name, place, seed):
    """Each client holds one to a third of the classes, and each class is at one or two clients."""
    classes = np.random.default_rng(seed).permutation(facts(name)[3]).tolist()
    each = round(between(place[0], max(0.8, len(classes) / 12), max(1, len(classes) / 3)))
    groups = [classes[first : first + each] for first in range(0, len(classes), each)]
    if place[1] > 0.7:
        groups += [(classes[1:] + classes[:1])[n : n + each] for n in range(0, len(classes), each)]
    partition = "labels:" + "/".join(map(",".join, groups))
    return data_keys(name, seed) | {"partition": partition, "num-partitions": len(groups)}


def all_jobs(pattern=""):
    """Their run config by name, as in `usps/3`, if the regular expression is found in it."""
    places = qmc.Halton(5, seed=0).random(len(TASKS) * JOBS_A_TASK)
    names = [(task, number) for task in TASKS for number in range(JOBS_A_TASK)]
    pairs = enumerate(zip(names, places.tolist(), strict=True))
    jobs = {f"{task}/{n}": job(task, place, 1000 + seed) for seed, ((task, n), place) in pairs}
    for seed, (task, place) in enumerate(zip(SMALL, places.tolist(), strict=False), 3000):
        jobs[f"{task}/few"] = few_clients(task, place, seed)
        jobs[f"{task}/disjoint"] = disjoint_labels(task, place[2:], seed)
    return {name: config for name, config in jobs.items() if re.search(pattern, name)}
