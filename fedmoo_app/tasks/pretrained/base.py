"""What every pretrained model offers, whichever library it is from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedmoo_app.records.schema import Schema

# A scored chunk is sized by its stored samples, which may be far smaller than the model's.
_MOST_SCORED_AT_ONCE = 32


def is_within(name: str, layers: Iterable[str]) -> bool:
    return any(not layer or f"{name}.".startswith(f"{layer}.") for layer in layers)


class PaddedSample(NamedTuple):
    """Inputs for `padded_outputs`, and the step from its result to the sample's outputs."""

    inputs: dict[str, Tensor]
    finish: Callable[[Tensor], Tensor] = torch.clone


def padded_length(length: int, most: int) -> int:
    """The next of 16, 32, 48, 64, 96 and so on. Few lengths make for large passes."""
    step = max(16, 2 ** (length.bit_length() - 2))
    return max(length, min(most, (length // step + 1) * step))


class Pretrained(nn.Module, ABC):
    """`net` is the library's own model. `head` names the layers that are new for the task."""

    def __init__(self, net: Any, head: list[str]) -> None:
        super().__init__()
        self.net: Any = net
        self.head = head
        # The revision on the hub that it was loaded from, if any.
        self.commit = ""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self.outputs(x)
        return torch.cat([self.outputs(part) for part in x.split_with_sizes(_sizes(len(x)))])

    @abstractmethod
    def outputs(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        """Write it in its library's form, and return the Python that loads it from `folder`."""

    @abstractmethod
    def reloaded(self, folder: Path) -> Any:
        """What its library loads from the `folder` that `save` wrote."""

    @abstractmethod
    def compared(self, net: Any, folder: Path, schema: Schema) -> Iterator[tuple[Tensor, Tensor]]:
        """Made-up samples, each with what `net` answers when used as the `folder` prescribes."""

    def output_layers(self, outputs: int) -> list[Any]:
        """Those of the head that give the outputs; a distilled model has two."""
        layers = (layer for name in self.head for layer in self.get_submodule(name).modules())
        return [
            layer
            for layer in layers
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == outputs
        ]

    def renew_head(self, labels: Iterable[str], schema: Schema, outputs: int) -> None:
        """A published head of the right size is of use only if it is for the very same classes."""
        own = [name.casefold() for name in schema.class_names or schema.tag_names]
        if not own or own != [str(label).casefold() for label in labels]:
            for layer in self.output_layers(outputs):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def cheaper_apart(self, x: Tensor) -> list[Tensor]:
        """Groups of the batch's rows that take less arithmetic than the whole, if there are any."""
        return []

    def padded_alone(self, x: Tensor) -> PaddedSample | None:
        """For DP-SGD: one sample, in a shape that depends on no other. None if it has none."""
        return None

    def padded_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """It runs under `vmap`, so it cannot read values."""
        raise NotImplementedError

    def token_picks(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """Ways to cut a sample's hidden states down to the one token that its head may read."""
        return []

    @abstractmethod
    def reading(self) -> object:
        """Whatever beside the weights decides its outputs, as a value whose text is stable."""

    def base_digest(self) -> str:
        """Of what it was published with. Names play no part, as a library may change them."""
        tensors = (
            tensor
            for name, tensor in self.state_dict().items()
            if ".lora_" not in name and not is_within(name, self.head)
        )
        return digest_of(tensors, ascii(self.reading()))


def digest_of(tensors: Iterable[Tensor], prefix: str = "") -> str:
    """Of their values, in any order."""
    values = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in tensors)
    digests = [hashlib.sha256(each.numpy().data).digest() for each in values]
    return hashlib.sha256(b"".join([prefix.encode(), *sorted(digests)])).hexdigest()


def library_parts(module: nn.Module) -> list[str]:
    """The layers of a user's model that are whole models of transformers, timm or torchvision."""
    return [
        name
        for name, layer in module.named_modules()
        if hasattr(layer, "pretrained_cfg")
        or type(layer).__module__.startswith(("transformers.models.", "torchvision.models."))
    ]


def _sizes(samples: int) -> list[int]:
    whole, rest = divmod(samples, _MOST_SCORED_AT_ONCE)
    return [_MOST_SCORED_AT_ONCE] * whole + [rest] * (rest > 0)
