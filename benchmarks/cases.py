"""What is measured: the workloads, and who runs each."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Config = dict[str, Any]

# Stand for the datasets that the command line names.
CIFAR10, MNIST, SST2 = "CIFAR-10", "MNIST", "SST-2"
SMALL_CIFAR10, MANY_DIGITS = "CIFAR-10, cut down", "MNIST, repeated"

# How far apart a workload's test accuracies may lie. The contenders draw their own cohorts and
# batch orders, and W3 is tested on few images.
TOLERANCES = {"w1": 0.05, "w2": 0.02, "w3": 0.05, "w4": 0.05, "w5": 0.05}
TITLES = {
    "w1": "W1: many small clients",
    "w2": "W2: few large clients",
    "w3": "W3: a large model",
    "w4": "W4: BatchNorm, dropout and unequal clients",
    "w5": "W5: LoRA on a small transformer",
}
# W6 is timed as a whole command, with several seeds. Each run must reach the accuracy, and the
# means of two checkouts may differ by the tolerance.
W6, W6_TITLE = "w6", "W6: a planned run within a budget, from its start to its exit"
W6_LEAST_ACCURACY, W6_TOLERANCE = 0.985, 0.002
# Ends the name of a case that another checkout of fedmoo runs.
OTHER = "@other"
# By the end of a case's name: pfl's processes, one a core or one in all, and `torch.compile`.
PFL_SETUPS = {
    "pfl": "pfl",
    "pfl-processes": "pfl, a process a core",
    "pfl-compiled": "pfl, compiled",
    "pfl-processes-compiled": "pfl, a process a core, compiled",
}

_COMMON: Config = {
    "lambda": 0.0,
    "selector": "uniform",
    "downlink": "selected",
    "eval-every": 0,
    "validation-fraction": 0.0,
    "learning-rate": 0.05,
    "device": "cpu",
}


@dataclass(frozen=True)
class Case:
    """`runner` is ray or local for fedmoo, else flower or a set-up of pfl.

    The first rounds are `warm_up`. A `cold` case has neither its data nor its kernels cached.
    """

    name: str
    label: str
    runner: str
    config: Config
    warm_up: int = 1
    one_core: bool = False
    by_default: bool = True
    cold: bool = False
    checkout: Path = Path(__file__).resolve().parent.parent

    @property
    def is_fedmoo(self) -> bool:
        return self.runner in ("ray", "local")

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def rounds(self) -> int:
        return int(self.config["num-server-rounds"])


def _config(dataset: str, model: str, pool: int, cohort: int, images: int, rounds: int) -> Config:
    return _COMMON | {
        "dataset": dataset,
        "model": model,
        "num-partitions": pool,
        "n-ac": pool,
        "n-sc": cohort,
        "samples-per-client": images,
        "num-server-rounds": rounds,
    }


def _contest(group: str, config: Config, warm_up: int) -> list[Case]:
    labels = {
        "ray": "fedmoo, `flwr run` on Ray",
        "local": "fedmoo, local",
        "flower": "stock Flower",
        **PFL_SETUPS,
    }
    return [Case(f"{group}/{key}", label, key, config, warm_up) for key, label in labels.items()]


def with_other_checkout(cases: list[Case], checkout: Path) -> list[Case]:
    """Each of fedmoo's cases in a workload is followed by the same case for the other checkout."""
    both = []
    for case in cases:
        both.append(case)
        if case.is_fedmoo and case.group in (*TITLES, W6):
            label = f"{case.label}, other checkout"
            both.append(replace(case, name=case.name + OTHER, label=label, checkout=checkout))
    return both


def all_cases(quick: bool) -> list[Case]:
    """`quick` shrinks everything, to show that the runners work; its figures mean nothing."""

    def size(full: int, small: int) -> int:
        return small if quick else full

    cifar10 = SMALL_CIFAR10 if quick else CIFAR10
    w1 = _config(cifar10, "lenet", size(1000, 8), size(50, 4), 50, size(20, 4))
    w1 |= {"batch-size": 10}
    w2 = _config(MNIST, "cnn", 5, 5, size(8000, 128), 4) | {"batch-size": 64, "optimizer": "adam"}
    w2 |= {"learning-rate": 0.001, "lambda": 0.5, "criteria": "l2:0.01"}
    w3 = _config(SMALL_CIFAR10, "resnet18", size(10, 2), size(10, 2), 32, size(10, 3))
    w4 = _config(
        cifar10, "benchmarks.models:ordinary_cnn", size(200, 8), size(20, 4), 0, size(12, 3)
    )
    w4 |= {"partition": "dirichlet:0.5", "batch-size": 32}
    w5 = _config(SST2, "hf:sentence-transformers/all-MiniLM-L6-v2", size(20, 4), 4, 64, size(8, 3))
    w5 |= {"text-column": "text", "trainable": "lora:4", "batch-size": 16, "optimizer": "adam"}
    w5 |= {"learning-rate": 0.003}
    # The README's command. Release ac60215 plans a whole run only when it is told to.
    w6: Config = {"dataset": MNIST, "budget-mb": 2.0, "plan-scope": "all"}
    w6 |= {"budget-mb": 0.2, "compute-limit": 0.05} if quick else {}
    plain = w1 | {"model": "benchmarks.models:lenet_without_kernels"}
    coded = w1 | {"codec": "lattice", "downlink-codec": "lattice"}
    warm_up = size(2, 1)

    def scale(runner: str, clients: int, rounds: int) -> Case:
        config = _config(
            MANY_DIGITS, "lenet", size(clients, clients // 20), 50, 5, size(rounds, 20)
        )
        label = f"{runner}, {config['n-ac']:,} clients"
        name = f"scale/{runner}-{clients}"
        return Case(name, label, runner, config, 5, by_default=runner == "local")

    def peak(cohort: int) -> Case:
        config = _config(SMALL_CIFAR10, "resnet18", size(80, 8), size(cohort, cohort // 10), 8, 2)
        # Memory does not depend on the rate, and BatchNorm on so few images diverges easily.
        config |= {"learning-rate": 1e-6}
        return Case(f"peak/{cohort}", f"n_sc {config['n-sc']}", "local", config)

    return [
        *_contest("w1", w1, warm_up),
        Case("w1/local-1", "fedmoo, local, one core", "local", w1, warm_up, one_core=True),
        Case("w1/pfl-1", "pfl, one core", "pfl", w1, warm_up, one_core=True),
        Case("w1/autograd", "fedmoo, local, without kernels", "local", plain, warm_up),
        Case("w1/ray-lattice", "fedmoo, on Ray, lattice", "ray", coded, warm_up),
        Case("w1/local-lattice", "fedmoo, local, lattice", "local", coded, warm_up),
        Case(
            "w1/local-1-lattice",
            "fedmoo, local, one core, lattice",
            "local",
            coded,
            warm_up,
            one_core=True,
        ),
        *_contest("w2", w2, 1),
        *_contest("w3", w3, warm_up),
        *_contest("w4", w4, warm_up),
        *(case for case in _contest("w5", w5, warm_up) if case.runner != "flower"),
        Case("w6/local", "fedmoo", "local", w6),
        Case("w6/first", "fedmoo, with empty caches", "local", w6, cold=True),
        scale("local", 1000, 500),
        scale("local", 100_000, 500),
        *(peak(cohort) for cohort in (10, 80)),
        *(scale("ray", clients, 50) for clients in (1000, 100_000)),
    ]
