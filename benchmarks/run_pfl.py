"""pfl's FederatedAveraging in one process: `python -m benchmarks.run_pfl FOLDER`."""

import functools
import sys
from pathlib import Path

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import task
from fedmoo_app.base.machine import usable_cores


class Classifier(nn.Module):
    """pfl asks a model for its loss and its metrics."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Weighted]:
        # pfl always evaluates in its first round, and no contender is to evaluate.
        return {"samples": Weighted.from_unweighted(len(y))}


class Timer(TrainingProcessCallback):
    def __init__(self, folder: Path) -> None:
        self._clock = task.RoundClock(folder)

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self._clock.tick()
        return False, Metrics()


def main(folder: Path) -> None:
    torch.set_num_threads(usable_cores())
    settings, run = task.settings_in(folder), folder / "run"
    run.mkdir()
    classifier = Classifier(task.initial_model(settings))
    model = PyTorchModel(
        classifier,
        local_optimizer_create=functools.partial(task.optimizer, settings),
        central_optimizer=torch.optim.SGD(classifier.parameters(), lr=1.0),
    )
    clients = task.client_tensors(settings)
    sampler = get_user_sampler("minimize_reuse", list(range(len(clients))))
    users = FederatedDataset.from_slices(clients, sampler)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=settings.num_server_rounds,
            evaluation_frequency=settings.num_server_rounds,
            train_cohort_size=settings.n_sc,
            val_cohort_size=0,
        ),
        SimulatedBackend(training_data=users, val_data=None),
        model,
        NNTrainHyperParams(
            local_batch_size=settings.batch_size,
            local_num_epochs=settings.local_epochs,
            local_learning_rate=settings.learning_rate,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer(run)],
        send_metrics_to_platform=False,
    )
    save_file(classifier.network.state_dict(), run / task.MODEL_FILE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
