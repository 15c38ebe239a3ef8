"""`augment`: random changes to each training batch, drawn from the client's own generator."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.registry import Method, Number, look_up, names_user_code
from fedmoo_app.base.seeds import global_generators
from fedmoo_app.records.schema import Schema
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.tasks.networks.calling import NamedTensors, channels_first

# Takes and returns samples channels last.
_Pair = tuple[Tensor, Tensor]
Change = Callable[[Tensor, Tensor, np.random.Generator], _Pair]
_EXAMPLE = "flip,crop:4"


def _moved(x: Tensor, y: Tensor, axis: int, sources: np.ndarray) -> _Pair:
    """Each sample takes its own row of `sources` along an axis. A mask moves with its image."""
    sides, index = x.shape[1:-1], torch.from_numpy(sources).to(x.device, non_blocking=True)

    def along(values: Tensor, dim: int) -> Tensor:
        shape = [len(values)] + [-1 if each == dim else 1 for each in range(1, values.ndim)]
        return values.gather(dim, index.view(shape).expand_as(values))

    if y.ndim > len(sides) and y.shape[-len(sides) :] == sides:
        y = along(y, y.ndim - len(sides) - 1 + axis)
    elif y.shape[1:-1] == sides:
        y = along(y, axis)
    return along(x, axis), y


def flip(x: Tensor, y: Tensor, rng: np.random.Generator) -> _Pair:
    """Left and right, for half of the samples."""
    columns = np.arange(x.shape[-2])
    return _moved(x, y, x.ndim - 2, np.where(rng.random((len(x), 1)) < 0.5, columns[::-1], columns))


@dataclass(frozen=True)
class Crop:
    """A window of the sample's own size, after mirroring `padding` values on to every edge."""

    padding: float

    def __call__(self, x: Tensor, y: Tensor, rng: np.random.Generator) -> _Pair:
        for axis, side in enumerate(x.shape[1:-1], start=1):
            most = min(int(self.padding) or max(1, side // 8), side - 1)
            places = np.abs(np.arange(side) + rng.integers(-most, most + 1, (len(x), 1)))
            x, y = _moved(x, y, axis, np.minimum(places, 2 * (side - 1) - places))
        return x, y


@dataclass(frozen=True)
class UserChange:
    """`function(x)` returns a batch like `x`; `function(x, y)` returns both."""

    function: Callable[..., object]
    takes_targets: bool

    def __call__(self, x: Tensor, y: Tensor, rng: np.random.Generator) -> _Pair:
        given = channels_first(x).clone()
        with global_generators(int(rng.integers(2**31)), torch.default_generator):
            pair = self.function(given, y.clone()) if self.takes_targets else self.function(given)
        new_x, new_y = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, y)
        if not (isinstance(new_x, Tensor) and isinstance(new_y, Tensor)):
            raise FedmooError("must return a tensor, or the pair (x, y)")
        if new_x.shape != given.shape or len(new_y) != len(y):
            raise FedmooError(f"must keep the shape {tuple(given.shape)}, not {tuple(new_x.shape)}")
        return new_x.detach().to(x.dtype).movedim(1, -1).contiguous(), new_y


_PADDING = Number("a whole number of pixels", 0, lambda n: 0 <= n <= 1e6 and n == int(n))
AUGMENTATIONS: dict[str, Method[Callable[..., Change]]] = {
    "flip": Method(lambda: flip),
    "crop": Method(Crop, _PADDING),
}


class Augmentation:
    def __init__(self, spec: str, crops_real_targets: bool = False) -> None:
        self._spec, self._crops_real_targets = spec, crops_real_targets
        self._changes = [_change(each.strip()) for each in spec.split(",") if each.strip()]
        self.may_mix_samples = any(isinstance(each, UserChange) for each in self._changes)

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        if not self._changes:
            return batch
        x, y = batch[0].dense, batch[1]
        # Real values as long as a signal may be its future, so only whole numbers are its mask.
        targets_stay = x.ndim == 3 and y.is_floating_point() and not self._crops_real_targets
        for change in self._changes:
            if targets_stay and isinstance(change, Crop):
                x = change(x, y.new_empty(len(y)), rng)[0]
            else:
                x, y = change(x, y, rng)
        return NamedTensors.of_dense(x), y

    def check_suits(self, schema: Schema) -> None:
        if schema.inputs and self._changes:
            problem = (
                "is for one input of a fixed shape, but the dataset has several inputs or a "
                "collate function. Transform the samples in the Dataset instead"
            )
            raise SettingError("augment", self._spec, problem, "")
        axes, kind = len(schema.input_shape) - 1, schema.input_kind
        for change in self._changes:
            is_spatial = axes >= (2 if change is flip else 1) and kind not in ("tokens", "text")
            if not (isinstance(change, UserChange) or is_spatial):
                problem = (
                    f"flips are for images and volumes, crops also for signals; not for {kind}"
                )
                raise SettingError("augment", self._spec, problem, "my_module:function")
            if not (isinstance(change, UserChange) or self._crops_real_targets):
                self._check_targets(schema)

    def _check_targets(self, schema: Schema) -> None:
        """Refuses those that may have to move with the sample, but would not."""
        sides, shape = schema.input_shape[1:], schema.target_shape
        has_sides = sides in (shape[-len(sides) :], shape[:-1])
        if len(sides) == 1 and has_sides and schema.target_kind != "whole":
            problem = (
                f"the targets have the signal's own {sides[0]} steps, so they may be a forecast, "
                "which must stay, or a value for each step, which must move with the signal"
            )
        elif len(sides) > 1 and sum(side > 1 for side in shape) > 1 and not has_sides:
            problem = (
                f"targets of shape {shape} may be points or a map of another size, which cannot "
                f"move with samples of the sides {sides}"
            )
        else:
            return
        remedy = "Leave it out, or name a function(x, y) that returns both as they should be"
        raise SettingError("augment", self._spec, f"{problem}. {remedy}", "my_module:function")


def _change(spec: str) -> Change:
    if not names_user_code(spec, AUGMENTATIONS):
        factory, numbers = look_up("augment", spec, AUGMENTATIONS, " or module:function")
        return factory(*numbers)
    function = load_callable("augment", spec, _EXAMPLE)
    called = function.forward if isinstance(function, torch.nn.Module) else function
    required = [
        each
        for each in inspect.signature(called).parameters.values()
        if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    return UserChange(function, len(required) > 1)
