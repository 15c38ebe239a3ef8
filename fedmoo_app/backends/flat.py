"""A torch model whose weights are one float32 vector, as its layout orders them."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.modes import Modes
from fedmoo_app.backends.recurrent import suit_recurrent_layers
from fedmoo_app.backends.roles import (
    UNSHARED,
    check_state,
    layout_of,
    state_of,
    trainable_of,
)
from fedmoo_app.backends.shared_tensors import is_shareable, share
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.layout import Layout, Role
from fedmoo_app.tasks.networks.calling import NamedTensors, input_dtype

_WHOLE_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_TRAVELS = (Role.SHARED, Role.BUFFER)


@dataclass(frozen=True)
class _Converted:
    """A tensor of another dtype than float32, and its place in the vector."""

    tensor: Tensor
    view: Tensor


@dataclass(frozen=True)
class _Binding:
    """A layer's attribute, and the memory in which it must live."""

    layer: nn.Module
    name: str
    tensor: Tensor
    home: Tensor


class FlatModel:
    """Rebinds the model's tensors to views of `vector`, so that one operation updates them all.

    Where it has local tensors, `vector` is longer than the weights that travel: see `whole`.
    Large frozen tensors are shared with other models. `trial` is a batch on the device to use.
    `build` is called a second time only for a model with frozen tensors that cannot be copied.
    """

    def __init__(
        self, build: Callable[[], nn.Module], trial: NamedTensors, precision: str = "float32"
    ) -> None:
        module = build()
        check_state(module)
        self.module, self.device = module.to(trial.device), trial.device
        if self.device.type != "cpu":
            suit_recurrent_layers(module)
        self.modes, self.is_mixed = Modes(module), precision == "bfloat16"
        self.may_round_frozen = precision == "frozen-16-bit"
        self.input_dtype = input_dtype(module, trial)
        self.layout = layout = layout_of(module, trial.cast(self.input_dtype), build)
        self.trainable, state = trainable_of(module), state_of(module)
        tensors = [*self.trainable.values(), *(state[e.name] for e in layout.having(Role.BUFFER))]
        sizes = [tensor.numel() for tensor in tensors]
        self.vector = torch.empty(sum(sizes), dtype=torch.float32, device=self.device)
        self.parameters = self.vector[: layout.parameters]
        self._converted: list[_Converted] = []
        for tensor, part in zip(tensors, self.vector.split_with_sizes(sizes), strict=True):
            view = part.view(tensor.shape).copy_(tensor.detach())
            if tensor.dtype == torch.float32:
                tensor.data = view
            else:
                self._converted.append(_Converted(tensor, view))
        # Trainable ones learn in float32 all the same, as small steps would be rounded away.
        self._cast = [each for each in self._converted if each.tensor.requires_grad]
        self.is_float32 = not self._cast and self.input_dtype == torch.float32
        self._bindings = self._bindings_of(tensors)
        self._frozen = {entry.name: state[entry.name] for entry in layout.having(Role.FROZEN)}
        self._note_frozen()
        # A mask over `vector`, if it has local tensors, and their values before any training.
        self.is_local: NDArray[np.bool_] = np.empty(0, bool)
        self._first_local: Vector = np.empty(0, np.float32)

    def keep_local(self, names: Collection[str]) -> None:
        """Those of them that training changes."""
        entries = [
            replace(each, role=Role.LOCAL) if each.name in names and each.role in _TRAVELS else each
            for each in self.layout.entries
        ]
        trained = [each for each in entries if each.role is not Role.FROZEN]
        marks = np.array([each.role is Role.LOCAL for each in trained])
        self.is_local = marks.repeat([each.size for each in trained])
        self.layout, self._first_local = Layout(tuple(entries)), self.weights()[self.is_local]

    def whole(self, weights: Vector, local: Vector | None = None) -> Vector:
        """With the given local values, or else with those that it has or that all start from."""
        is_whole = len(weights) == len(self.vector)
        if is_whole and local is None:
            return weights
        whole = np.empty(len(self.vector), np.float32)
        whole[~self.is_local] = self.travelling(weights) if is_whole else weights
        whole[self.is_local] = self._first_local if local is None else local
        return whole

    def travelling(self, whole: Vector) -> Vector:
        return whole[~self.is_local] if self.layout.local else whole

    def call(self, x: NamedTensors) -> Any:
        """What the model returns for a batch."""
        self.cast_parameters()
        return x.cast(self.input_dtype).passed_to(self.module)

    def training_precision(self) -> AbstractContextManager[object]:
        """Around a forward pass that trains. The weights stay float32."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.is_mixed else nullcontext()

    def cast_parameters(self) -> None:
        """Bring those of another precision up to date with the vector."""
        for each in self._cast:
            each.tensor.data.copy_(each.view)

    @cached_property
    def frozen_digest(self) -> str:
        return self.layout.frozen_digest(self.frozen())

    def rebind(self, keep_values: bool = True) -> None:
        """Take back the tensors that `forward` replaced, as max-norm layers do with `.data =`."""
        for binding in self._bindings:
            current = getattr(binding.layer, binding.name)
            if current.data_ptr() == binding.home.data_ptr():
                continue
            if keep_values:
                if current.shape != binding.home.shape:
                    raise FedmooError(f"{binding.name} changes shape; if it is a cache, {UNSHARED}")
                binding.home.copy_(current.detach())
            binding.tensor.data = binding.home
            setattr(binding.layer, binding.name, binding.tensor)

    def load(self, weights: Vector) -> None:
        self.rebind(keep_values=False)
        weights = self.whole(weights)
        if self.vector.is_cpu:
            np.copyto(self.vector.numpy(), weights)
        else:
            self.vector.copy_(sent_to(self.device, weights))
        self.spread()

    def undoing(self, layers: Collection[nn.Module] = ()) -> Callable[[], None]:
        """A function that undoes whatever forward passes write into the model from now on.

        They may be known to call only some `layers`.
        """
        kept = {id(binding.tensor) for binding in (*self._bindings, *self._frozen_bindings)}
        caches = [
            (layer, name, buffer, buffer.clone())
            for layer in layers or self.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if id(buffer) not in kept
        ]
        vector = self.gathered().clone()

        def undo() -> None:
            self.rebind(keep_values=False)
            self.vector.copy_(vector)
            self.spread()
            for layer, name, buffer, values in caches:
                buffer.data = values.clone()
                setattr(layer, name, buffer)

        return undo

    def spread(self) -> None:
        """From `vector` to the tensors that do not live in it."""
        for each in self._converted:
            each.tensor.data.copy_(
                each.view if each.tensor.is_floating_point() else each.view.round()
            )

    def weights(self) -> Vector:
        """The whole of them. On the CPU they are a view, valid until the model next changes."""
        return self.gathered().cpu().numpy()

    def gathered(self) -> Tensor:
        """`vector`, with the present values of the tensors that do not live in it."""
        for each in self._converted:
            if not each.tensor.requires_grad:
                each.view.copy_(each.tensor.detach())
        return self.vector

    def anchor(self, weights: Vector) -> Tensor:
        """The trainable part of `weights`, shared rather than copied where torch allows it."""
        weights = self.whole(weights)
        trainable = weights[: len(self.parameters)]
        tensor = torch.from_numpy(trainable) if weights.flags.writeable else torch.tensor(trainable)
        return tensor.to(self.device)

    def frozen(self) -> Payload:
        return frozen_values(self.module, self.layout, self._first_local)

    def load_frozen(self, values: Payload) -> None:
        start = 0
        self._unshare_frozen()
        for tensor in self._frozen.values():
            if tensor.nbytes:
                raw = torch.tensor(values[start : start + tensor.nbytes])
                tensor.data.copy_(raw.view(tensor.dtype).view(tensor.shape))
            start += tensor.nbytes
        self._first_local = values[start:].copy().view(np.float32)
        self._note_frozen()

    def load_state_dict(self, state: dict[str, Tensor], strict: bool = True) -> Vector:
        """Take on all of it, frozen tensors too, and return the weights."""
        self.rebind(keep_values=False)
        self._unshare_frozen()
        self.module.load_state_dict(state, strict)
        for each in self._cast:
            each.view.copy_(each.tensor.detach())
        self._note_frozen()
        whole = self.weights().copy()
        if self.layout.local:
            self._first_local = whole[self.is_local]
        return self.travelling(whole)

    def state_dict(self) -> dict[str, Tensor]:
        """Separate CPU tensors in their own dtypes, as the plain model loads them."""
        return {
            name: tensor.cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.module.state_dict().items()
        }

    def check_frozen(self) -> None:
        """A change that the layout's trial missed would reach the next client, but no server."""
        sums = zip(self._frozen_bindings, self._checksums(), self._frozen_sums, strict=True)
        for binding, now, then in sums:
            if now != then:
                name = next(name for name, each in self._frozen.items() if each is binding.tensor)
                raise FedmooError(
                    f"{name} is frozen, but the model changed it; make it a buffer of a layer in "
                    "training mode"
                )

    def _unshare_frozen(self) -> None:
        for tensor in filter(is_shareable, self._frozen.values()):
            tensor.data = tensor.data.clone()

    def _note_frozen(self) -> None:
        tensors = list(self._frozen.values())
        self._shared = [share(each, int(_checksum(each))) for each in filter(is_shareable, tensors)]
        self._frozen_bindings = self._bindings_of(tensors)
        self._frozen_sums = self._checksums()
        vars(self).pop("frozen_digest", None)

    def _checksums(self) -> list[int]:
        """Of the values' bits, since a write through `.data` leaves no other trace."""
        sums = [_checksum(getattr(each.layer, each.name)) for each in self._frozen_bindings]
        return torch.stack(sums).tolist() if sums else []

    def _bindings_of(self, tensors: list[Tensor]) -> list[_Binding]:
        wanted = set(map(id, tensors))
        return [
            _Binding(layer, name, tensor, tensor.detach())
            for layer in self.module.modules()
            for named in (layer.named_parameters, layer.named_buffers)
            for name, tensor in named(recurse=False)
            if id(tensor) in wanted
        ]


def _checksum(tensor: Tensor) -> Tensor:
    bits = _WHOLE_NUMBERS.get(tensor.itemsize, torch.int64)
    return tensor.detach().view(bits).sum(dtype=bits).long()


def frozen_values(module: nn.Module, layout: Layout, local: Vector | None = None) -> Payload:
    """`local` stands in for the module's own local values."""
    state = state_of(module)
    tensors = [state[entry.name].detach().cpu() for entry in layout.having(Role.FROZEN)]
    if local is None:
        tensors += [state[entry.name].detach().cpu().float() for entry in layout.having(Role.LOCAL)]
    elif len(local):
        tensors.append(torch.from_numpy(local))
    parts = [tensor.contiguous().reshape(-1).view(torch.uint8).numpy() for tensor in tensors]
    return np.concatenate([np.empty(0, np.uint8), *parts])
