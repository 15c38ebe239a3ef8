"""The task in plain PyTorch: what the peers train, and how every contender's model is scored."""

import functools
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.federation import HostData, simulate
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import Settings, parse_settings
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import channels_first

MODEL_FILE = "model.safetensors"
_TEST_BATCH, _COUNTED_SAMPLES = 256, 100


@functools.cache
def settings_in(folder: Path) -> Settings:
    return parse_settings(json.loads((folder / "config.json").read_text()))


def _dataset(settings: Settings) -> Dataset:
    return _hosted(settings).dataset


@functools.cache
def _hosted(settings: Settings) -> HostData:
    hosted = simulate(data_settings(settings)).data
    assert hosted is not None
    return hosted


def initial_model(settings: Settings) -> nn.Module:
    schema, classes = _dataset(settings).schema, _dataset(settings).num_classes
    return Blueprint(settings.model, settings.trainable, settings.seed, schema, classes).build()


def cohorts(settings: Settings) -> Iterator[int]:
    """The clients that fedmoo's uniform selector draws, round after round."""
    for number in itertools.count(1):
        rng = generator(settings.seed, "cohort", number)
        yield from rng.choice(settings.num_partitions, int(settings.n_sc), replace=False).tolist()


@functools.cache
def client_tensors(settings: Settings) -> list[tuple[Tensor, Tensor]]:
    """The very samples that fedmoo's clients hold, shuffled and standardised beforehand."""
    rng, clients = np.random.default_rng(0), _hosted(settings).clients.values()
    return [_tensors(settings, "train", rng.permutation(own.shard.train)) for own in clients]


def operations_a_round(settings: Settings) -> float:
    """The floating-point operations of the products in a mean round, as torch counts them.

    Samples pass alone, so no text is padded. A convolution's padding does count.
    """
    model, clients = initial_model(settings).eval(), client_tensors(settings)
    each = -(-_COUNTED_SAMPLES // len(clients))
    samples = [(x[[n]], y[[n]]) for x, y in clients[:_COUNTED_SAMPLES] for n in range(each)]
    with FlopCounterMode(display=False) as counter:
        for x, y in samples:
            functional.cross_entropy(model(x), y).backward()
    a_round = int(settings.n_sc) * sum(len(y) for _, y in clients) / len(clients)
    return counter.get_total_flops() / len(samples) * a_round


def optimizer(settings: Settings, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """An l2 criterion is weight decay, which is how the peers get it."""
    scalarization = Scalarization(settings.lambda_, settings.criteria, settings.scalarization)
    decay = 2 * scalarization.alpha * sum(term.coefficient for term in scalarization.terms)
    parameters = [each for each in parameters if each.requires_grad]
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, lr, weight_decay=decay, fused=True)
    return torch.optim.SGD(parameters, lr, weight_decay=decay)


class RoundClock:
    """Writes a peer's round times where fedmoo writes its own."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "rounds.jsonl"
        self._start = time.perf_counter()

    def tick(self) -> None:
        seconds = time.perf_counter() - self._start
        with self._path.open("a") as lines:
            lines.write(json.dumps({"seconds": seconds}) + "\n")
        self._start = time.perf_counter()


@torch.no_grad()
def scores(settings: Settings, weights: Path | None) -> dict[str, float]:
    """Test accuracy and loss of saved weights, or of the initial model.

    BatchNorm uses each test batch's statistics, since pfl does not average the running ones.
    """
    model = initial_model(settings).eval()
    for layer in model.modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
    if weights:
        missing, unknown = model.load_state_dict(load_file(weights), strict=False)
        trained = {name for name, each in model.named_parameters() if each.requires_grad}
        assert not unknown and not trained & set(missing)
    x, y = _tensors(settings, "test", np.arange(len(_dataset(settings).y_test)))
    logits = torch.cat([model(batch) for batch in x.split(_TEST_BATCH)])
    return {
        "accuracy": float((logits.argmax(dim=1) == y).float().mean()),
        "loss": float(functional.cross_entropy(logits, y)),
    }


def cut_down(dataset: Dataset, path: Path, train: int, test: int) -> None:
    """Testing a large model on a whole test split would take longer than its rounds."""
    rng = np.random.default_rng(0)
    kept = rng.permutation(len(dataset.y_train))[:train]
    tested = rng.permutation(len(dataset.y_test))[:test]
    np.savez(
        path,
        x_train=dataset.x_train[kept],
        y_train=dataset.y_train[kept],
        x_test=dataset.x_test[tested],
        y_test=dataset.y_test[tested],
    )


def repeated(dataset: Dataset, path: Path, train: int) -> None:
    """No dataset here has enough samples for a hundred thousand clients."""
    rows = np.arange(train) % len(dataset.y_train)
    x, y = dataset.raw("train", rows)
    np.savez(path, x_train=x, y_train=y, x_test=dataset.x_test, y_test=dataset.y_test)


def _tensors(settings: Settings, split: str, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    raw, y = _dataset(settings).raw(split, rows)
    x = torch.from_numpy(_dataset(settings).standardised(raw))
    return channels_first(x), torch.tensor(y)
