"""How many nodes to simulate, and what each asks of Ray."""

import math
from dataclasses import dataclass

# A process costs seconds and hundreds of MB for torch, and its threads share one copy of the data.
_CLIENTS_PER_PROCESS = 2
_MOST_PROCESSES = 16
# Each process on a GPU holds a CUDA context of its own, and trains many clients together.
_PROCESSES_PER_GPU = 4


@dataclass(frozen=True)
class Resources:
    """`total_cpus` is 0 on a cluster, which has its own size."""

    nodes: int
    cpus_each: int
    gpus_each: float
    total_cpus: int

    def federation_config(self) -> str:
        text = (
            f"num-supernodes={self.nodes} client-resources-num-cpus={self.cpus_each} "
            f"client-resources-num-gpus={self.gpus_each}"
        )
        return f"{text} init-args-num-cpus={self.total_cpus}" if self.total_cpus else text


def size_engine(
    *, cores: int, gpus: int, threads: int, cohort: int, nodes: int = 0, cluster: bool = False
) -> Resources:
    """Use `gpus` GPUs. If `nodes` is 0, choose a number. Nodes that do not fit share workers."""
    if cluster:
        share = 1 / _PROCESSES_PER_GPU if gpus else 0.0
        return Resources(nodes or min(cohort, 2 * _MOST_PROCESSES), threads, share, 0)
    fitting = max(1, cores // threads)
    if gpus:
        fitting = min(fitting, gpus * _PROCESSES_PER_GPU)
        nodes = nodes or min(fitting, cohort)
    else:
        nodes = nodes or max(1, min(fitting // _CLIENTS_PER_PROCESS, _MOST_PROCESSES, cohort))
    processes = min(nodes, fitting)
    cpus_each = cores // processes
    # Ray counts in ten-thousandths, and a share rounded up would not fit.
    share = 10_000 // math.ceil(processes / gpus) / 10_000 if gpus else 0.0
    return Resources(nodes, cpus_each, share, processes * cpus_each)


def gpu_share(threads: int, cpus: float, gpus: float) -> float:
    """Return a sweep point's share of a GPU. It follows its share of the cores, within a limit."""
    if not gpus:
        return 0.0
    points = min(_PROCESSES_PER_GPU, max(1, math.floor(cpus / threads / gpus)))
    return 10_000 // points / 10_000
