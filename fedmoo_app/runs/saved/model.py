"""A finished run's model, with the preprocessing and the task that it was trained with."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedmoo_app.backends.rows import scored_at_once
from fedmoo_app.base.errors import FedmooError, is_out_of_memory
from fedmoo_app.base.files import reading, write_atomically
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.lazy import NamedArrays, Raw
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.prediction.preprocessing import NewSamples, PathLike, Preprocessing
from fedmoo_app.data.prediction.scoring_data import own_samples, scoring_data
from fedmoo_app.data.readers.cells import listed_names
from fedmoo_app.data.readers.own import is_dataset
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.records.base import finite_only
from fedmoo_app.records.checksum import with_checksum
from fedmoo_app.records.run_folder import (
    OWN_MODELS,
    SUMMARY,
    ModelDescription,
    Summary,
    finished_summary,
)
from fedmoo_app.runs.saved.model_file import blueprint_in, description_in, model_file, restored
from fedmoo_app.runs.saved.own_models import own_tensors, untrained_layers
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.build import TASKS, build_task
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.tally import total
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import NamedTensors, input_dtype, trying, with_batch_axis
from fedmoo_app.tasks.networks.models import MODELS
from fedmoo_app.tasks.pretrained.token_models import NEW_TOKENS, LanguageModel
from fedmoo_app.tasks.token_tasks import TokenClassification
from fedmoo_app.tasks.trial import blaming, trial_inputs

OwnData = Dataset[Any] | DataLoader[Any]


@dataclass(frozen=True, eq=False)
class SavedModel:
    """`module` is a plain torch module in evaluation mode; `preprocess` makes its input."""

    module: nn.Module
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    label_column: str = "label"
    task: Task | None = None
    has_published_base: bool = False
    # Of a model that would take a higher token id for 0.
    highest_id: int | None = None
    blueprint: Blueprint | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A table model's inputs, in order; categories as "column=value"."""
        return self.preprocessing.feature_names

    @property
    def target_names(self) -> tuple[str, ...]:
        """The columns that a task without classes predicts, in order."""
        return self.preprocessing.schema.target_names

    @property
    def positive_class(self) -> str | None:
        """Of two classes, the one that `predict` says above `threshold`."""
        decision = self._task.decision
        return self.class_names[decision.positive] if decision else None

    @property
    def threshold(self) -> float | None:
        return self._task.decision.threshold if self._task.decision else None

    def preprocess(self, samples: NewSamples | OwnData) -> Any:
        """The module's input, from raw arrays, images, texts, a table, their paths or a Dataset.

        It is a tensor, or else the tuple or the dict of a model with several inputs.
        """
        (raw,) = self._parts(samples, 0)
        return self._tensors(raw).plain()

    def probabilities(self, samples: NewSamples | OwnData) -> NDArray[np.float32]:
        """N x K, in the order of `class_names` or of `target_names`."""
        chances: NDArray[np.float32] = self._joined(self._task.probabilities, samples)
        return chances

    def predict(self, samples: NewSamples | OwnData) -> Any:
        """A list of class names; or, for a task without classes, an array.

        Where targets vary in length, it is a list with an array for each sample. A language
        model gives the texts of `generate`, and a tagger a list of tags for each sentence.
        """
        if isinstance(self.module, LanguageModel):
            return self.generate(samples)
        if self.preprocessing.schema.tag_names:
            return [tags for raw in self._parts(samples, 0) for tags in self._tags(raw)]
        predicted = self._joined(self._task.predictions, samples)
        if self.class_names and predicted.ndim == 1 and predicted.dtype.kind == "i":
            return [self.class_names[best] for best in predicted]
        return predicted

    def generate(self, prompts: NewSamples | Any, max_new_tokens: int = NEW_TOKENS) -> list[str]:
        """A language model's answer to each prompt or chat, by greedy decoding."""
        if not isinstance(self.module, LanguageModel):
            raise FedmooError("only a model of task=language-model generates text; use predict")
        texts = self._generated(self._parts(prompts, 0), max_new_tokens)
        return [text for part in texts for text in part]

    def evaluate(
        self,
        data: PathLike | OwnData,
        *,
        data_dir: str = "",
        label_column: str = "",
        site_folders: bool = False,
    ) -> dict[str, Any]:
        """Scores on the test split of any supported data, or on all samples if it has none."""
        if inputs := {*listed_names(label_column)} & {*map(column_of, self.feature_names)}:
            raise FedmooError(
                f'"{min(inputs)}" is an input of the model, so it cannot be the label'
            )
        task, step = self._task, scored_at_once(self.preprocessing.schema)
        given = None if isinstance(data, str | os.PathLike) else data
        name = str(data) if given is None else f"the {type(data).__name__}"
        label_column = label_column or self.label_column
        found = scoring_data(
            name, data_dir, label_column, site_folders, self.preprocessing, _whole(given)
        )
        with torch.no_grad():
            tallies = (
                task.tally(self._outputs(raw), torch.tensor(targets, device=self._device))
                for raw, targets in found.batches(step)
            )
            tally = total(tallies)
        result: dict[str, Any] = {
            "format": 1,
            "data": name,
            "scored": "test" if found.has_test else "all",
            "samples": tally.samples,
            "metric": task.main_metric,
            **finite_only(task.scores(tally)),
            **task.evidence(tally),
            **task.decision_fields(),
        }
        if isinstance(task, Classification):
            rows = zip(self.class_names, tally.sums["correct"], tally.sums["actual"], strict=True)
            result["classes"] = {
                name: {"samples": actual, "accuracy": correct / actual}
                for name, correct, actual in rows
                if actual
            }
        return result | {"notes": list(dict.fromkeys(found.notes))}

    def export(self, folder: PathLike) -> Path:
        """Write it into a new folder, in a form that loads without fedmoo; its README says how."""
        from fedmoo_app.runs.saved.export import export

        written = export(self, folder)
        # By these, `init-from` notices a damaged export.
        for file in sorted(written.rglob("*.safetensors")):
            with reading(file):
                write_atomically(file, with_checksum(file.read_bytes()))
        return written

    @cached_property
    def _task(self) -> Task:
        return self.task or Classification(self.preprocessing.schema)

    @property
    def _device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def _input_dtype(self) -> torch.dtype:
        return input_dtype(self.module, trial_inputs(self.preprocessing.schema).to(self._device))

    def _parts(self, samples: Any, size: int) -> Iterator[Raw]:
        """A Dataset is read `size` items at a time, or with 0 all at once."""
        notes: list[str] = []
        # Of several inputs, a tuple or a dict is one batch, and any other sequence holds items.
        is_batch = isinstance(samples, Mapping | tuple | np.ndarray | torch.Tensor)
        if self.preprocessing.schema.inputs and isinstance(samples, str | os.PathLike):
            raise FedmooError(f"the model takes {self.preprocessing.encoder}, not a text or a file")
        if is_dataset(samples) or (self.preprocessing.schema.inputs and not is_batch):
            yield from own_samples(_whole(samples), self.preprocessing, size, notes)
        else:
            yield self.preprocessing.raw(self.preprocessing.inputs_of(samples), notes)
        for note in notes:
            tell_once(f"Note: {note}.")

    def _generated(self, parts: Iterable[Raw], most: int) -> Iterator[list[str]]:
        if isinstance(most, bool) or not isinstance(most, int) or most < 1:
            raise FedmooError(f"max_new_tokens must be a whole number from 1, not {most!r}")
        unfinished = 0
        for raw in parts:
            x = cast(torch.Tensor, self._tensors(raw).to(self._device).plain())
            found = cast(LanguageModel, self.module).generate(x, most)
            unfinished += sum(not has_ended for _, has_ended in found)
            yield [text for text, _ in found]
        if unfinished:
            tell_once(
                f"Note: {unfinished:,} of the texts had not ended after {most:,} new tokens, or "
                "when the model's context was full."
            )

    @torch.no_grad()
    def _tags(self, raw: Raw) -> list[list[str]]:
        task = cast(TokenClassification, self._task)
        numbers = (task.predictions(each).cpu().numpy() for each in self._batches([raw]))
        return [tags for rows in numbers for tags in task.named(rows)]

    def _tensors(self, raw: Raw) -> NamedTensors:
        return NamedTensors.of(raw, self.preprocessing.standardised).cast(self._input_dtype)

    def _outputs(self, raw: Raw) -> Any:
        try:
            if self.highest_id is not None and np.asarray(raw).max() > self.highest_id:
                raise IndexError
            returned = self._tensors(raw).to(self._device).passed_to(self.module)
        except (IndexError, RuntimeError) as error:
            if isinstance(raw, NamedArrays):
                if is_out_of_memory(error):
                    raise
                due = self.preprocessing.encoder
                raise FedmooError(f"the model raised {error!r}; it takes {due}") from error
            if self.preprocessing.schema.input_kind != "tokens" or isinstance(error, RuntimeError):
                raise
            ids = f"{raw.min()} to {raw.max()}"
            raise FedmooError(f"the model does not know all token ids from {ids}") from error
        return with_batch_axis(self._task.read(returned), len(raw))

    def _batches(self, parts: Iterable[Raw]) -> Iterator[Any]:
        step = scored_at_once(self.preprocessing.schema)
        for raw in parts:
            if isinstance(raw, NamedArrays):
                yield self._outputs(raw)
            else:
                yield from (self._outputs(raw[i : i + step]) for i in range(0, len(raw), step))

    @torch.no_grad()
    def _joined(self, of_outputs: Callable[[Any], torch.Tensor], samples: Any) -> Any:
        schema = self.preprocessing.schema
        batches = self._batches(self._parts(samples, scored_at_once(schema)))
        parts = [of_outputs(outputs).cpu().numpy() for outputs in batches]
        if schema.padded_target_shape or len({part.shape[1:] for part in parts}) > 1:
            return [row for part in parts for row in part]
        return np.concatenate(parts)

    @torch.no_grad()
    def _answers(self, raw: Raw) -> tuple[np.ndarray, np.ndarray | None]:
        """Predictions, and probabilities if the task has any, from one pass."""
        predicted, chances = [], []
        for outputs in self._batches([raw]):
            predicted.append(self._task.predictions(outputs).cpu())
            with suppress(FedmooError):
                chances.append(self._task.probabilities(outputs).cpu())
        return torch.cat(predicted).numpy(), torch.cat(chances).numpy() if chances else None


def _whole(given: object) -> object:
    """So that a list of two items is not taken for a pair of splits."""
    return (given, None) if isinstance(given, list) else given


def load_model(
    run_folder: PathLike,
    *,
    client: str | int | None = None,
    model: str = "",
    task: str = "",
    **table_keys: str | int,
) -> SavedModel:
    """Load the model of a run folder, or a `model.safetensors` file.

    With `client`, it is that client's own model, of a run that set `personalise`.

    `table_keys`, such as `encoding`, say how new tables are read where that differs from the run.

    A run with a `module:factory` model or a `module:Name` task needs that reference again,
    because importing it runs code, and a file must not decide which.
    """
    file = model_file(run_folder)
    description = description_in(file)
    if description is None and file.parent.name == OWN_MODELS:
        raise FedmooError(f"{file} is only a part of a model; load the run, and name the client")
    if description is None:
        raise FedmooError(f"{file} is damaged, or was not saved by fedmoo")
    if client is None:
        _refuse_untrained(file, description)
    _refuse_unnamed_code(file, description, model, task)
    model, schema = model or description.model, description.changed()
    built = build_task(task or description.task, schema)
    blueprint = blueprint_in(file, description, model, built.outputs)
    model = blueprint.model
    module = restored(file, description, model, built.outputs)
    if client is not None:
        try:
            unknown = module.load_state_dict(own_tensors(file, str(client)), False).unexpected_keys
        except RuntimeError as error:
            unknown = [error]
        if unknown:
            raise FedmooError(f"the own model of client {client!r} does not fit {file}")
    # In format 1 every model's outputs counted as logits.
    if description.format > 1:
        x = trial_inputs(schema)
        with blaming("model", model, description.model), trying(module), torch.enable_grad():
            returned = x.cast(input_dtype(module, x)).passed_to(module)
            built = built.suited_to(built.read(returned), x.samples)
    if built.decision and description.positive_class is not None:
        positive = schema.class_names.index(description.positive_class)
        built = built.deciding(
            Decision(positive, description.threshold, description.threshold_log_odds)
        )
    column = description.label_column or _label_column(file, built)
    if schema.has_marks and not {*schema.target_names} - {schema.text_column}:
        column = "none"
    elif schema.has_marks:
        column = schema.target_names[0]
    keys = description.table.for_new_files(table_keys)
    preprocessing = Preprocessing(
        schema,
        model if ModelName.parse(model) else "",
        keys,
        column,
        description.conventions,
        masks_labels=description.task == "multilabel"
        and not description.conventions.needs_all_labels,
        has_noised_schema=description.has_noised_schema,
        dropped_keys=description.dropped_keys,
    )
    is_published = bool(description.base_digest)
    is_bounded = schema.input_kind == "tokens" and model in MODELS
    highest = schema.vocabulary - 1 if is_bounded and not description.takes_unknown_ids else None
    # A table's model takes its shape from its file.
    plan = None if model in TABLE_MODELS else blueprint
    return SavedModel(
        module, schema.class_names, preprocessing, column, built, is_published, highest, plan
    )


def _refuse_untrained(file: Path, description: ModelDescription) -> None:
    if not (layers := untrained_layers(file, description)):
        return
    problem = (
        f"{file} has untrained layers, since under personalise={layers} each client trains its own"
    )
    if finished_summary(file.parent):
        raise FedmooError(
            f"{problem}. Name a client: --client NAME on the command line, or client=NAME in "
            "load_model"
        )
    remedy = "Resume its run until it finishes, and then name the run's folder and a client"
    # What an earlier release left of an unfinished run has no other model, and must still open.
    if description.format >= 3:
        raise FedmooError(f"{problem}. {remedy}")
    tell_once(f"Warning: {problem}, so its answers mean little. {remedy}.")


def _refuse_unnamed_code(file: Path, description: ModelDescription, model: str, task: str) -> None:
    is_known = description.model in (*MODELS, *TABLE_MODELS) or ModelName.parse(description.model)
    unnamed = {} if model or is_known else {"model": description.model}
    unnamed |= {} if task or description.task in TASKS else {"task": description.task}
    if unnamed:

        def each(form: str, between: str) -> str:
            return between.join(form.format(*pair) for pair in unnamed.items())

        raise FedmooError(
            f"{file} names {each('the {} {!r}', ' and ')}, and importing it runs its code. "
            f"If you trust it, name it again: {each('--{} {!r}', ' ')} on the command line, "
            f"or {each('{}={!r}', ', ')} in load_model"
        )


def _label_column(model_file: Path, task: Task) -> str:
    """The label column that the run was given, as far as the model or its summary tells."""
    if task.schema.target_names:
        return ",".join(task.schema.target_names)
    try:
        return str(Summary.load(model_file.with_name(SUMMARY)).config["label-column"])
    except (FedmooError, KeyError):
        return "label"
