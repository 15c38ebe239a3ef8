"""From `model`, `trainable` and a schema to a torch module, the same in every process."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedmoo_app.base.errors import FedmooError, SettingError, is_out_of_memory
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.data.lazy import are_positions
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions
from fedmoo_app.records.schema import ID_KINDS, Schema, described
from fedmoo_app.tasks.networks.calling import NamedTensors, input_dtype, trying
from fedmoo_app.tasks.networks.models import MODELS, for_ids
from fedmoo_app.tasks.networks.trainable import freeze_around, head_of, parse_trainable
from fedmoo_app.tasks.networks.uncompiled import uncompiled
from fedmoo_app.tasks.pretrained import load_pretrained
from fedmoo_app.tasks.trial import blaming, trial_inputs

_KIND_OF_LAYER = {nn.Embedding: "tokens", nn.Conv1d: "signal", nn.Conv3d: "volume"}


@dataclass(frozen=True)
class Blueprint:
    model: str
    trainable: str
    seed: int
    schema: Schema
    outputs: int
    conventions: Conventions = USUAL_CONVENTIONS
    # False where a saved model shows that its base was no sentence encoder.
    may_pool: bool = True
    # False for a model that only predicts, and so needs less memory.
    trains: bool = True

    def build(self) -> nn.Module:
        """It does not disturb torch's generator."""
        trainable = parse_trainable(self.trainable)
        name = ModelName.parse(self.model)
        if self.schema.inputs and (name or self.model in MODELS):
            problem = (
                "takes one input of a fixed shape, but the dataset has several inputs or a collate "
                f"function: {described(self.schema.inputs)}. Name a model of your own, or give "
                "each item one tensor"
            )
            raise SettingError("model", self.model, problem, "my_models:build")
        if self.schema.target_kind == "token" and trainable.freezes and not trainable.rank:
            problem = "a language model has no new head to train"
            raise SettingError("trainable", self.trainable, problem, "lora:4")
        use = "predict" if not self.trains else "frozen" if trainable.freezes else "all"
        rules = self.conventions, self.may_pool, use
        pretrained = load_pretrained(name, self.schema, self.outputs, *rules) if name else None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(integer_seed(self.seed, "model"))
            module = uncompiled(self._from_factory()) if pretrained is None else pretrained
            with self.blamed(module):
                self._make_lazy_layers(module)
                if trainable.freezes:
                    only_called = self.conventions.called_layers_only
                    freeze_around(self.head(module), module, trainable.rank, only_called)
        return module

    def head(self, module: nn.Module) -> list[str]:
        return head_of(
            module, self.trial(module), self.outputs, self.conventions.called_layers_only
        )

    def trial(self, module: nn.Module) -> NamedTensors:
        """A batch that the module takes as it is."""
        x = trial_inputs(self.schema)
        x = x.to(next(module.parameters(), x).device)
        return x.cast(input_dtype(module, x))

    def blamed(self, module: nn.Module) -> AbstractContextManager[None]:
        """A model that fails may have been written for another kind of input than `auto` chose."""
        if inputs := self.schema.inputs:
            how = "by position" if are_positions(each.name for each in inputs) else "by name"
            hint = f". Its forward gets made-up values for these, {how}: {described(inputs)}"
            spare = ". Name in drop-columns any that it does not take" * (how == "by name")
            spare += ". If it needs particular values, give the Dataset a `trial_item`"
            return blaming("model", self.model, "my_models:build", hint + spare)
        kind, shape = self.schema.input_kind, self.schema.input_shape
        meant = [_KIND_OF_LAYER.get(type(layer), kind) for layer in module.modules()]
        others = [each for each in meant if each != kind and kind not in ID_KINDS]
        advice = f"; for its layers, try input-kind={others[0]}" if others else ""
        return blaming("model", self.model, "cnn", f". Its inputs are {kind}, {shape}{advice}")

    def _from_factory(self) -> nn.Module:
        name, shape = self.model, _shape_for_factory(self.schema)
        if name not in MODELS and ":" not in name:
            known = f"{', '.join(MODELS)}, trees, linear"
            problem = f"is not one of {known}, timm:NAME, hf:NAME or module:factory"
            raise SettingError("model", name, problem, "cnn")
        factory = MODELS.get(name) or load_callable("model", name, "my_models:build")
        try:
            if name in MODELS and self.schema.input_kind in ID_KINDS:
                return for_ids(name, self.schema, self.outputs)
            extras = {"schema": self.schema} if _takes_schema(factory) else {}
            module = factory(shape, self.outputs, **extras)
        except SettingError:
            raise
        except FedmooError as error:
            raise SettingError("model", name, str(error), "my_models:build") from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"factory({shape}, {self.outputs}) raised {error!r}"
            raise SettingError("model", name, problem, "cnn") from error
        if not isinstance(module, nn.Module):
            problem = f"returned a {type(module).__name__}, not a torch.nn.Module"
            raise SettingError("model", name, problem, "cnn")
        return module

    def _make_lazy_layers(self, module: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            with trying(module), torch.no_grad():
                self.trial(module).passed_to(module)


def _shape_for_factory(schema: Schema) -> Any:
    """One sample's. Several inputs have a tuple or a dict of shapes, as `forward` takes them."""
    shapes = {each.name: each.sample_shape for each in schema.inputs} or {"0": schema.input_shape}
    if not are_positions(shapes):
        return shapes
    return shapes["0"] if len(shapes) == 1 else tuple(shapes.values())


def _takes_schema(factory: Callable[..., object]) -> bool:
    try:
        return "schema" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False
