"""A torch model whose whole state is one float32 vector: trainable parameters, then the rest."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import Vector

_UNSHARED = "register it with persistent=False"


@dataclass(frozen=True)
class _Slot:
    tensor: Tensor
    view: Tensor


@dataclass(frozen=True)
class _Seat:
    """A layer's attribute, and the memory in which it must live."""

    layer: nn.Module
    name: str
    tensor: Tensor
    home: Tensor


def state_problem(module: nn.Module) -> str:
    """Why the model's state cannot be averaged, if it cannot."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            return f"its state {name} is no tensor"
        if isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            return f"{name} is lazy; let the factory call the model on a batch first"
        if not value.isfinite().all():
            return f"{name} is not finite; if it is a constant buffer, {_UNSHARED}"
    return ""


class FlatModel:
    """Re-seats the model's tensors as views of `vector`, so that one operation updates them all.

    Buffers and frozen parameters follow the trainable ones and are out of reach of criteria,
    optimisers and codecs.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device)
        self.trainable = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        seen = {id(parameter) for parameter in self.trainable.values()}
        others = {
            id(tensor): tensor
            for tensor in module.state_dict(keep_vars=True).values()
            if id(tensor) not in seen
        }
        tensors: list[Tensor] = [*self.trainable.values(), *others.values()]
        sizes = [tensor.numel() for tensor in tensors]
        self.vector = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        self.parameters = self.vector[: sum(sizes[: len(self.trainable)])]
        self._other_dtypes: list[_Slot] = []
        for tensor, part in zip(tensors, self.vector.split_with_sizes(sizes), strict=True):
            view = part.view(tensor.shape).copy_(tensor.detach())
            if tensor.dtype == torch.float32:
                tensor.data = view
            else:
                self._other_dtypes.append(_Slot(tensor, view))
        shared = seen | others.keys()
        self._seats = [
            _Seat(layer, name, tensor, tensor.detach())
            for layer in module.modules()
            for named in (layer.named_parameters, layer.named_buffers)
            for name, tensor in named(recurse=False)
            if id(tensor) in shared
        ]

    @property
    def has_buffers(self) -> bool:
        return len(self.vector) > len(self.parameters)

    def reseat(self, keep_values: bool = True) -> None:
        """Take back the tensors that `forward` replaced, as max-norm layers do with `.data =`."""
        for seat in self._seats:
            current = getattr(seat.layer, seat.name)
            if current.data_ptr() == seat.home.data_ptr():
                continue
            if keep_values:
                if current.shape != seat.home.shape:
                    raise FedmooError(f"{seat.name} changes shape; if it is a cache, {_UNSHARED}")
                seat.home.copy_(current.detach())
            seat.tensor.data = seat.home
            setattr(seat.layer, seat.name, seat.tensor)

    def load(self, weights: Vector) -> None:
        self.reseat(keep_values=False)
        if self.vector.is_cpu:
            np.copyto(self.vector.numpy(), weights)
        else:
            self.vector.copy_(torch.tensor(weights))
        for slot in self._other_dtypes:
            slot.tensor.data.copy_(
                slot.view if slot.tensor.is_floating_point() else slot.view.round()
            )

    def weights(self) -> Vector:
        """The current state. On the CPU it is a view, valid until the model next changes."""
        for slot in self._other_dtypes:
            slot.view.copy_(slot.tensor.detach())
        return self.vector.cpu().numpy()

    def state_dict(self) -> dict[str, Tensor]:
        """Separate CPU tensors in their own dtypes, as the plain model loads them."""
        return {name: tensor.cpu().clone() for name, tensor in self.module.state_dict().items()}
