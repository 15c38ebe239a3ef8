"""The task in plain PyTorch: what the peers train, and how every contender's model is scored."""

import functools
import json
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.federation import simulate
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.records.settings import Settings, parse_settings
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.tasks.blueprint import Blueprint

MODEL_FILE = "model.safetensors"
_TEST_BATCH = 256


@functools.cache
def settings_in(folder: Path) -> Settings:
    return parse_settings(json.loads((folder / "config.json").read_text()))


def initial_model(settings: Settings) -> nn.Module:
    dataset = load_dataset(settings.dataset, settings.data_dir)
    return Blueprint(
        settings.model, "all", settings.seed, dataset.schema, dataset.num_classes
    ).build()


@functools.cache
def client_tensors(settings: Settings) -> list[tuple[Tensor, Tensor]]:
    """The very samples that fedmoo's clients hold, standardised beforehand."""
    hosted = simulate(data_settings(settings)).data
    assert hosted is not None
    dataset, rows = hosted.dataset, [client.shard.train for client in hosted.clients.values()]
    return [_tensors(dataset, dataset.x_train[own], dataset.y_train[own]) for own in rows]


def optimizer(settings: Settings, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """An l2 criterion is weight decay, which is how the peers get it."""
    scalarization = Scalarization(settings.lambda_, settings.criteria, settings.scalarization)
    decay = 2 * scalarization.alpha * sum(term.coefficient for term in scalarization.terms)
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
    model = initial_model(settings).train()
    if weights:
        model.load_state_dict(load_file(weights))
    dataset = load_dataset(settings.dataset, settings.data_dir)
    x, y = _tensors(dataset, dataset.x_test, dataset.y_test)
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


def _tensors(dataset: Dataset, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
    images = torch.from_numpy(dataset.standardised(x)).permute(0, 3, 1, 2)
    return images.clone(memory_format=torch.contiguous_format), torch.tensor(y)
