"""Private training against its peers, which are in the `benchmark` extra.

python -m benchmarks.privacy speed --mnist DATASET --sst2 DATASET

times plain and DP-SGD rounds of W2 (`cnn`) and W5 (LoRA), and W2's private round in Opacus. Opacus
has the same model, clients, sampling rate, noise and cores. Its batches are in memory, and its
noise is from torch's ordinary generator. Its modes are timed first, and the fastest one trains.

python -m benchmarks.privacy accuracy DATA

runs pfl under the settings of the MNIST runs at epsilon 4 in `experiments/privacy.py`. It has the
same clients and initial weights, and calibrates its noise by its own accountant. Its cohorts have
a fixed size, where fedmoo's are Poisson samples, and it is given the exact scaling for free.
Finished runs are not repeated.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import task
from benchmarks.cases import Config, all_cases
from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import silent
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.records.point_log import read_log
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.settings import DEFAULTS, Settings, parse_settings
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.stages.weight_average import WeightAverage

RESULTS = Path(__file__).parents[1] / "experiments" / "results"
_PRIVATE = {"privacy": "sample", "epsilon": 8.0, "clip": 1.0}
_OPACUS_MODES = ("hooks", "ew", "ghost")
_STEPS_OF_A_TRIAL = 20
# Of the test accuracies, as each contender draws its own samples and noise.
_TOLERANCE = 0.04


class Timing(NamedTuple):
    """`seconds` is a mean without the first round, since Poisson samples vary in size."""

    seconds: float
    accuracy: float | None
    way: str
    noising: Noising | None = None


def _fedmoo(config: Config, is_scored: bool) -> Timing:
    with torch_threads(1):
        job, times = prepare(parse_settings(config), silent), []
        server = job.server
        with local_transport(job.settings, job.federation) as transport:
            while current := server.open_round(transport):
                result = server.close_round(current, current.exchanged())
                if result.failures:
                    raise FedmooError(next(iter(result.failures.values())))
                times.append(result.seconds)
            backend, accuracy = transport.host.backend, None
    if is_scored:
        test = Samples(job.federation.data.dataset, "test", backend.model.device)
        backend.model.load(server.weights)
        accuracy = backend.task.scores(backend.tally(test.chunks(np.arange(len(test)))))["accuracy"]
    noising = server.stages.get(Privacy).noising if "privacy" in config else None
    return Timing(float(np.mean(times[1:])), accuracy, backend.description, noising)


def _opacus_client(
    config: Config, noising: Noising, mode: str, weights: np.ndarray, steps: int, client: int
) -> tuple[np.ndarray, float]:
    """The trained weights, and the seconds that the steps took."""
    from opacus import PrivacyEngine

    warnings.simplefilter("ignore")
    torch.seed()
    settings = parse_settings(config)
    network, (x, y) = task.initial_model(settings), task.client_tensors(settings)[client]
    vector_to_parameters(torch.tensor(weights), network.parameters())
    model, optimizer, *rest, _ = PrivacyEngine().make_private(
        module=network,
        optimizer=task.optimizer(settings, network.parameters(), settings.learning_rate),
        criterion=(loss := torch.nn.CrossEntropyLoss()),
        # It only tells Opacus the expected batch size. Indexing a tensor is faster.
        data_loader=DataLoader(TensorDataset(x, y), settings.batch_size),
        noise_multiplier=noising.noise_multiplier,
        max_grad_norm=noising.clip,
        grad_sample_mode=mode,
        # Its checks of Poisson sampling's use would only add time.
        poisson_sampling=False,
    )
    loss, start = rest[0] if rest else loss, time.perf_counter()
    for _ in range(steps):
        (rows,) = torch.where(torch.rand(len(y)) < noising.sampling_rate)
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return parameters_to_vector(network.parameters()).detach().numpy(), time.perf_counter() - start


def _opacus(config: Config, noising: Noising) -> Timing:
    """FedAvg, with a process for each core, or more threads where clients are fewer than cores."""
    settings = parse_settings(config)
    network, clients = task.initial_model(settings), range(int(settings.n_sc))
    weights, times = parameters_to_vector(network.parameters()).detach().numpy(), []
    workers, context = min(usable_cores(), len(clients)), multiprocessing.get_context("spawn")
    threads = (usable_cores() // workers,)
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, threads) as pool:

        def trained(mode: str, steps: int) -> list[tuple[np.ndarray, float]]:
            own = functools.partial(_opacus_client, config, noising, mode, weights, steps)
            return list(pool.map(own, clients))

        a_step = {
            mode: min(seconds for _, seconds in trained(mode, _STEPS_OF_A_TRIAL))
            / _STEPS_OF_A_TRIAL
            for mode in _OPACUS_MODES
        }
        fastest = min(a_step, key=a_step.get)
        for _ in range(settings.num_server_rounds):
            start = time.perf_counter()
            weights = np.mean([own for own, _ in trained(fastest, noising.steps)], axis=0)
            times.append(time.perf_counter() - start)
    vector_to_parameters(torch.from_numpy(weights), network.parameters())
    modes = ", ".join(f"{mode} {1000 * each:.1f} ms" for mode, each in a_step.items())
    way = f"{fastest} (a step takes: {modes})"
    return Timing(float(np.mean(times[1:])), _accuracy(settings, network), way)


def _accuracy(settings: Settings, network: torch.nn.Module) -> float:
    with tempfile.TemporaryDirectory() as folder:
        state = {name: each.clone() for name, each in network.state_dict().items()}
        save_file(state, weights := Path(folder, task.MODEL_FILE))
        return task.scores(settings, weights)["accuracy"]


def compare_speed(mnist: str | None, sst2: str | None, rounds: int) -> int:
    cases, problems = {case.name: case.config for case in all_cases(quick=False)}, []
    print(f"{usable_cores()} cores, torch {torch.__version__}, {rounds} rounds.")
    for name, case, dataset in (("cnn", "w2/local", mnist), ("LoRA", "w5/local", sst2)):
        if not dataset:
            continue
        # Private runs take their clients in rotation.
        config = cases[case] | {
            "dataset": dataset,
            "selector": "cyclic",
            "num-server-rounds": rounds,
        }
        plain = _fedmoo(config, name == "cnn")
        private = _fedmoo(config | _PRIVATE, name == "cnn")
        rows = {"plain": plain, "DP-SGD": private}
        ratios = f"DP-SGD takes {private.seconds / plain.seconds:.2f} times a plain round"
        if name == "cnn":
            rows["Opacus"] = peer = _opacus(config, private.noising)
            ratios += f", and is {peer.seconds / private.seconds:.1f} times as fast as Opacus"
            if abs(peer.accuracy - private.accuracy) > _TOLERANCE:
                problems.append("The accuracies of fedmoo's DP-SGD and of Opacus differ.")
        for label, own in rows.items():
            score = "" if own.accuracy is None else f", accuracy {own.accuracy:.3f}"
            print(f"{name}, {label}: {own.seconds:.3f} s a round{score}; {own.way}")
        print(f"{name}: {ratios}.", flush=True)
    for problem in problems:
        print(f"Error: {problem}", file=sys.stderr)
    return int(bool(problems))


def trained_by_pfl(settings: Settings) -> dict[str, float]:
    # Here, so that timing DP-SGD does not need pfl.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import (
        CentrallyAppliedPrivacyMechanism,
        GaussianMechanism,
        PLDPrivacyAccountant,
    )

    from benchmarks.run_pfl import Classifier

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
    accuracy = _accuracy(plain, classifier.network)
    return {"noise_multiplier": accountant.cohort_noise_parameter, "accuracy": accuracy}


def compare_with_pfl(data: str) -> None:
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
                print(json.dumps(own | trained_by_pfl(settings)), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.privacy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("accuracy").add_argument("data", help="where MNIST lies")
    add = commands.add_parser("speed").add_argument
    add("--mnist", metavar="DATASET", help="a name or a path; `cnn` is left out without it")
    add("--sst2", metavar="DATASET", help="a table of `text` and `label`; likewise for LoRA")
    add("--rounds", type=int, default=5, help="the first of them is not timed")
    arguments = parser.parse_args()
    if arguments.command == "accuracy":
        compare_with_pfl(arguments.data)
        return 0
    if arguments.rounds < 2 or not (arguments.mnist or arguments.sst2):
        parser.error("speed needs --mnist or --sst2, and at least 2 rounds")
    return compare_speed(arguments.mnist, arguments.sst2, arguments.rounds)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FedmooError as failure:
        sys.exit(f"Error: {failure}")
