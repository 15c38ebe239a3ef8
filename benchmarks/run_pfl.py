"""One of pfl's processes, running FederatedAveraging: `-m benchmarks.run_pfl FOLDER SETUP`."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import task
from fedmoo_app.backends.rows import batch_sizes
from fedmoo_app.base.machine import usable_cores


class Classifier(nn.Module):
    """pfl asks a model for its loss and its metrics."""

    def __init__(self, network: nn.Module, is_compiled: bool) -> None:
        super().__init__()
        self.network = network
        # pfl's own option compiles `forward`, which it never calls.
        if is_compiled:
            network.compile()

    def train(self, mode: bool = True) -> Self:
        """A frozen base stays without dropout, as it does in fedmoo."""
        return self

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Weighted]:
        # pfl always evaluates in its first round, and no contender is to evaluate.
        return {"samples": Weighted.from_unweighted(len(y))}


class EqualBatches(Dataset):
    """As fedmoo cuts them: a short last one would cost accuracy."""

    def iter(self, batch_size: int | None) -> Iterator[list[Tensor]]:
        sizes = batch_sizes(len(self), batch_size or len(self))
        return map(list, zip(*(each.split(sizes) for each in self.raw_data), strict=True))


class Timer(TrainingProcessCallback):
    def __init__(self, folder: Path) -> None:
        self._clock = task.RoundClock(folder)

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self._clock.tick()
        return False, Metrics()


def main(folder: Path, setup: str) -> None:
    workers = len(os.environ.get("PFL_WORKER_ADDRESSES", "").split(","))
    is_first = os.environ.get("PFL_WORKER_RANK", "0") == "0"
    torch.set_num_threads(usable_cores() // workers)
    # Importing it joins the other processes.
    from pfl.model.pytorch import PyTorchModel

    settings, run = task.settings_in(folder), folder / "run"
    run.mkdir(exist_ok=True)
    network, clients = task.initial_model(settings), task.client_tensors(settings)
    classifier = Classifier(network, "compiled" in setup)
    trainable = [each for each in classifier.parameters() if each.requires_grad]
    model = PyTorchModel(
        classifier,
        local_optimizer_create=functools.partial(task.optimizer, settings),
        central_optimizer=torch.optim.SGD(trainable, lr=1.0),
    )
    sampler = task.cohorts(settings).__next__
    # With these, pfl evens out its processes' work.
    sizes = {number: len(y) for number, (_, y) in enumerate(clients)}
    is_even = workers == 1 or len(set(sizes.values())) == 1
    users = FederatedDataset(
        lambda user: EqualBatches(clients[user]), sampler, None if is_even else sizes
    )
    weighting = [] if len(set(sizes.values())) == 1 else [WeightByDatapoints()]
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=settings.num_server_rounds,
            evaluation_frequency=settings.num_server_rounds,
            train_cohort_size=settings.n_sc,
            val_cohort_size=0,
        ),
        SimulatedBackend(training_data=users, val_data=None, postprocessors=weighting),
        model,
        NNTrainHyperParams(
            local_batch_size=settings.batch_size,
            local_num_epochs=settings.local_epochs,
            local_learning_rate=settings.learning_rate,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer(run)] if is_first else [],
        send_metrics_to_platform=False,
    )
    if is_first:
        state = {name: each.contiguous() for name, each in network.state_dict().items()}
        save_file(state, run / task.MODEL_FILE)


if __name__ == "__main__":
    # The processes meet at a file, since the port that pfl asks for would be open to all hosts.
    join, meeting = torch.distributed.init_process_group, Path(sys.argv[1], "meeting").as_uri()
    torch.distributed.init_process_group = lambda **given: join(**given | {"init_method": meeting})
    main(Path(sys.argv[1]), sys.argv[2])
