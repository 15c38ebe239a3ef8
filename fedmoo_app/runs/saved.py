"""A finished run's model, with the preprocessing and class names that it was trained with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from fedmoo_app.backends.samples import channels_first
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Piece
from fedmoo_app.data.labels import label_names
from fedmoo_app.data.loading import find_source
from fedmoo_app.data.preprocessing import NewSamples, PathLike, Preprocessing
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.run_folder import DESCRIPTION, MODEL, SUMMARY, ModelDescription, Summary
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.models import MODELS, build_model

_VALUES_PER_BATCH = 1 << 18


@dataclass(frozen=True, eq=False)
class SavedModel:
    """`module` is a plain torch module in evaluation mode; `preprocess` makes its input."""

    module: nn.Module
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    label_column: str = "label"

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A table model's inputs, in order; categories as "column=value"."""
        return self.preprocessing.feature_names

    def preprocess(self, samples: NewSamples) -> torch.Tensor:
        """Standardised N x C x H x W or N x F, from raw arrays, images, a table, or their paths."""
        return self._tensor(self._raw(samples))

    def probabilities(self, samples: NewSamples) -> NDArray[np.float32]:
        """N x K, in the order of `class_names`."""
        return build_task(self.class_names).predictions(self._logits(self._raw(samples))).numpy()

    def predict(self, samples: NewSamples) -> list[str]:
        """A class name for each sample."""
        return [self.class_names[best] for best in self.probabilities(samples).argmax(axis=1)]

    def evaluate(
        self,
        data: PathLike,
        *,
        data_dir: str = "",
        label_column: str = "",
        site_folders: bool = False,
    ) -> dict[str, Any]:
        """Scores on the test split of any supported data, or on all samples if it has none."""
        columns = Columns(label_column or self.label_column)
        try:
            content = find_source(str(data), data_dir, columns, site_folders).read()
        except OSError as error:
            raise FedmooError(f"{data} cannot be read ({error})") from error
        has_test = any(piece.is_test for piece in content.pieces)
        notes, logits, labels = list(content.notes), [], []
        if site_folders and has_test:
            notes += _note_untested_sites(content.pieces)
        for piece, names in zip(content.pieces, label_names(content), strict=True):
            if piece.is_test == has_test:
                raw = self.preprocessing.raw(piece.inputs, notes)
                if len(raw) != len(names):
                    raise FedmooError(f"{data} has {len(raw)} samples, but {len(names)} labels")
                labels.append(self._class_numbers(names, data))
                logits.append(self._logits(raw).numpy())
        task = build_task(self.class_names)
        tally = task.tally(np.concatenate(logits), np.concatenate(labels))
        by_class = zip(self.class_names, tally.sums["correct"], tally.sums["actual"], strict=True)
        return {
            "format": 1,
            "data": str(data),
            "scored": "test" if has_test else "all",
            "samples": tally.samples,
            **task.scores(tally),
            "classes": {
                name: {"samples": actual, "accuracy": correct / actual}
                for name, correct, actual in by_class
                if actual
            },
            "notes": list(dict.fromkeys(notes)),
        }

    def _class_numbers(self, names: np.ndarray, data: PathLike) -> NDArray[np.int64]:
        numbers = {name: number for number, name in enumerate(self.class_names)}
        if unknown := sorted(set(names.tolist()) - set(numbers)):
            raise FedmooError(
                f"{data} has classes that the model does not know: {listed(unknown)}. "
                f"It knows {listed(self.class_names)}"
            )
        return np.array([numbers[name] for name in names.tolist()], dtype=np.int64)

    def _raw(self, samples: NewSamples) -> np.ndarray:
        notes: list[str] = []
        raw = self.preprocessing.raw(self.preprocessing.inputs_of(samples), notes)
        for note in notes:
            tell_once(f"Note: {note}.")
        return raw

    def _tensor(self, raw: np.ndarray) -> torch.Tensor:
        return channels_first(torch.from_numpy(self.preprocessing.standardised(raw)))

    @torch.no_grad()
    def _logits(self, raw: np.ndarray) -> torch.Tensor:
        device = next(self.module.parameters()).device
        step = max(1, _VALUES_PER_BATCH // raw[0].size)
        batches = (self._tensor(raw[start : start + step]) for start in range(0, len(raw), step))
        return torch.cat([self.module(batch.to(device)).cpu() for batch in batches])


def load_model(run_folder: PathLike, *, model: str = "") -> SavedModel:
    """Load the model of a run folder, or a `model.safetensors` file.

    A run that trained a `module:factory` model needs that reference again as `model`, because
    importing it runs code, and a file must not decide which.
    """
    path = expanded(os.fspath(run_folder))
    with reading(path):
        file = path if path.is_file() else path / MODEL
        description = _read_description(file)
    if not model and description.model not in MODELS:
        raise FedmooError(
            f"{file} names the model {description.model!r}, and importing it runs its code. "
            f"If you trust it, name it again: --model {description.model!r} on the command line, "
            f"or model={description.model!r} in load_model"
        )
    name = model or description.model
    module = build_model(name, description.input_shape, len(description.class_names))
    try:
        module.load_state_dict(load_file(file))
    except (RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise FedmooError(
            f"the weights in {file} do not fit the model {name!r}: {cause}"
        ) from error
    preprocessing = Preprocessing(
        description.input_shape,
        np.array(description.mean, np.float32),
        np.array(description.std, np.float32),
        description.feature_names,
    )
    return SavedModel(module.eval(), description.class_names, preprocessing, _label_column(file))


def _note_untested_sites(pieces: list[Piece]) -> list[str]:
    sites = [(str(p.sites[0]), p.is_test) for p in pieces if p.sites is not None and len(p.sites)]
    untested = {site for site, _ in sites} - {site for site, is_test in sites if is_test}
    if not untested:
        return []
    return [f"sites without a test split are not scored: {listed(sorted(untested))}"]


def _label_column(model_file: Path) -> str:
    """The label column that the run was given, as far as its summary tells."""
    try:
        return str(Summary.load(model_file.with_name(SUMMARY)).config["label-column"])
    except (FedmooError, KeyError):
        return "label"


def _read_description(file: Path) -> ModelDescription:
    if not file.is_file():
        raise FedmooError(f"there is no {file}; give the folder of a run that saved its model")
    try:
        with safe_open(file, "pt") as tensors:
            text = (tensors.metadata() or {})[DESCRIPTION]
        return ModelDescription.loads(text, file)
    except (OSError, SafetensorError, KeyError) as error:
        if file.suffix != ".safetensors":
            raise FedmooError(f"{file} is neither a run's folder nor its model") from error
        raise FedmooError(f"{file} is damaged, or was not saved by fedmoo") from error
