"""A batch as named tensors, and how a torch model is called on it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedmoo_app.data.dataset import Scaling
from fedmoo_app.data.lazy import NamedArrays, Raw, are_positions


@dataclass(frozen=True, eq=False, slots=True)
class NamedTensors(Mapping[str, Tensor]):
    """A batch's inputs. Those named "0", "1" and so on reach the model by position."""

    tensors: Mapping[str, Tensor]
    samples: int
    # True of one tensor in the stored layout, with a row for each sample and channels last.
    is_dense: bool = False

    @classmethod
    def of_dense(cls, x: Tensor) -> "NamedTensors":
        return cls({"0": x}, len(x), True)

    @classmethod
    def of(cls, raw: Raw, scaling: Scaling) -> "NamedTensors":
        """The last step of every route from data to a model."""
        if isinstance(raw, NamedArrays):
            return cls({name: torch.from_numpy(x) for name, x in raw.arrays.items()}, len(raw))
        return cls.of_dense(torch.from_numpy(scaling(raw)))

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def dense(self) -> Tensor:
        assert self.is_dense
        return self.tensors["0"]

    @property
    def device(self) -> torch.device:
        return next(iter(self.values())).device

    def clone(self) -> "NamedTensors":
        return self._mapped(Tensor.clone)

    def to(self, device: torch.device) -> "NamedTensors":
        return self._mapped(lambda x: x.to(device))

    def cast(self, dtype: torch.dtype) -> "NamedTensors":
        """Ids, lengths and masks keep their own types."""
        return self._mapped(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def plain(self) -> Tensor | tuple[Tensor, ...] | dict[str, Tensor]:
        """As a torch user would hold it."""
        if self.is_dense:
            return channels_first(self.dense)
        if not are_positions(self):
            return dict(self)
        return self["0"] if len(self) == 1 else tuple(self.values())

    def passed_to(self, module: nn.Module) -> Any:
        """A `forward` that takes one argument for all of them gets the dict or the tuple."""
        given = self.plain()
        if isinstance(given, Tensor):
            return module(given)
        if _takes_one_argument(type(module).forward, tuple(self)):
            return module(given if len(self) > 1 else next(iter(self.values())))
        return module(**given) if isinstance(given, dict) else module(*given)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "NamedTensors":
        changed = {name: change(x) for name, x in self.tensors.items()}
        return NamedTensors(changed, self.samples, self.is_dense)


@functools.lru_cache(maxsize=16)
def _takes_one_argument(forward: Callable[..., Any], names: tuple[str, ...]) -> bool:
    try:
        _, only = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):
        return False
    return only.kind <= only.POSITIONAL_OR_KEYWORD and only.name not in names


def channels_first(x: Tensor) -> Tensor:
    """Samples are stored channels last; torch models take them channels first."""
    if x.ndim < 3:
        return x
    permuted = x.movedim(-1, 1)
    # With one channel, `contiguous` keeps strides that make convolutions answer channels last,
    # on which a model's `view` fails.
    return permuted.reshape(-1).view(permuted.shape)


@contextlib.contextmanager
def trying(module: nn.Module) -> Iterator[None]:
    """In evaluation mode, and without a trace in the layers' modes or torch's generator."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        with torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def input_dtype(module: nn.Module, x: NamedTensors) -> torch.dtype:
    """For real inputs: float32, unless the trial batch `x` passes only in a parameter's type."""
    own = dict.fromkeys(each.dtype for each in module.parameters() if each.is_floating_point())
    if any(each.is_floating_point() for each in x.values()) and own.keys() - {torch.float32}:
        for dtype in (torch.float32, *own):
            with contextlib.suppress(Exception), trying(module), torch.no_grad():
                x.clone().cast(dtype).passed_to(module)
                return dtype
    return torch.float32


def with_batch_axis(outputs: Any, samples: int) -> Any:
    """A model's `squeeze()` also drops a batch axis of one."""
    if samples == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,):
        return outputs.unsqueeze(0)
    return outputs
