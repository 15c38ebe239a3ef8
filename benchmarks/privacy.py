"""pfl under the settings of the MNIST runs at epsilon 4 in `experiments/privacy.py`.

python -m benchmarks.privacy DATA      # it needs the `benchmark` extra

It has the same clients and initial weights, and calibrates its noise by its own accountant. Its
cohorts have a fixed size, where fedmoo's are Poisson samples, and it is given the exact scaling
for free. Finished runs are not repeated.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism, PLDPrivacyAccountant
from safetensors.torch import save_file
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks import task
from benchmarks.run_pfl import Classifier
from fedmoo_app.records.point_log import read_log
from fedmoo_app.settings import DEFAULTS, Settings, parse_settings
from fedmoo_app.stages.weight_average import WeightAverage

RESULTS = Path(__file__).parents[1] / "experiments" / "results"


class Averaging(TrainingProcessCallback):
    """So that both contenders save the same running average."""

    def __init__(self, decay: float, network: torch.nn.Module) -> None:
        self._average, self._network = WeightAverage(decay), network

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self._average.add(self._weights())
        return False, Metrics()

    def on_train_end(self, **_: object) -> None:
        average = torch.from_numpy(self._average.to_save(self._weights()))
        vector_to_parameters(average, self._network.parameters())

    def _weights(self) -> np.ndarray:
        return parameters_to_vector(self._network.parameters()).detach().numpy()


def trained(settings: Settings) -> dict[str, float]:
    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002
    plain = settings.updated({"privacy": "", "epsilon": 0, "clip": DEFAULTS["clip"]})
    clients, n_sc = task.client_tensors(plain), int(settings.n_sc)
    accountant = PLDPrivacyAccountant(
        num_compositions=settings.num_server_rounds,
        sampling_probability=n_sc / len(clients),
        mechanism="gaussian",
        epsilon=settings.epsilon,
        delta=settings.delta,
    )
    noise = GaussianMechanism.from_privacy_accountant(accountant, float(settings.clip))
    classifier = Classifier(task.initial_model(plain), is_compiled=False)
    momentum = float(settings.aggregator.removeprefix("nesterov:"))
    server = torch.optim.SGD(classifier.parameters(), 1.0, momentum, nesterov=True)
    users = FederatedDataset.from_slices(
        clients, get_user_sampler("random", list(range(len(clients))))
    )
    FederatedAveraging().run(
        NNAlgorithmParams(settings.num_server_rounds, settings.num_server_rounds, n_sc, 0),
        SimulatedBackend(users, None, postprocessors=[CentrallyAppliedPrivacyMechanism(noise)]),
        PyTorchModel(classifier, functools.partial(task.optimizer, settings), server),
        NNTrainHyperParams(
            local_batch_size=settings.batch_size,
            local_num_epochs=settings.local_epochs,
            local_learning_rate=settings.learning_rate,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Averaging(settings.weight_average, classifier.network)],
        send_metrics_to_platform=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        state = {name: each.clone() for name, each in classifier.network.state_dict().items()}
        save_file(state, weights := Path(folder, task.MODEL_FILE))
        accuracy = task.scores(plain, weights)["accuracy"]
    return {"noise_multiplier": accountant.cohort_noise_parameter, "accuracy": accuracy}


def main(data: str) -> None:
    torch.set_num_threads(1)
    output = RESULTS / "privacy-pfl.jsonl"
    output.touch()
    done = {json.loads(line)["id"] for line in output.read_text().splitlines()}
    points = [each for each in read_log(RESULTS / "privacy.jsonl") if each["dataset"] == "mnist"]
    for point in points:
        if point["settings"]["epsilon"] == 4 and point["id"] not in done:
            config = point["settings"] | point["planned_settings"] | {"n-sc": point["n_sc"]}
            settings = parse_settings(config | {"data-dir": data})
            own = {"id": point["id"], "epsilon": settings.epsilon, "seed": settings.seed}
            with output.open("a") as file:
                print(json.dumps(own | trained(settings)), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
