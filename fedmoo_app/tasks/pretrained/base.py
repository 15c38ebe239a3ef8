"""What every pretrained model offers, whichever library it is from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# A scored chunk is sized by its stored samples, which may be far smaller than the model's.
_MOST_SCORED_AT_ONCE = 32


def is_within(name: str, layers: Iterable[str]) -> bool:
    return any(not layer or f"{name}.".startswith(f"{layer}.") for layer in layers)


class Pretrained(nn.Module, ABC):
    """`net` is the library's own model. `head` names the layers that are new for the task."""

    def __init__(self, net: Any, head: list[str]) -> None:
        super().__init__()
        self.net: Any = net
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self.outputs(x)
        return torch.cat([self.outputs(part) for part in x.split_with_sizes(_sizes(len(x)))])

    @abstractmethod
    def outputs(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def save(self, folder: Path, labels: Sequence[str], problem: str) -> str:
        """Write it in its library's form, and return the Python that loads it from `folder`."""

    def base_digest(self) -> str:
        """Of what it was published with. Names play no part, as a library may change them."""
        digests = [
            hashlib.sha256(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()).digest()
            for name, tensor in self.state_dict().items()
            if ".lora_" not in name and not is_within(name, self.head)
        ]
        return hashlib.sha256(
            b"".join([type(self).__name__.encode(), *sorted(digests)])
        ).hexdigest()


def _sizes(samples: int) -> list[int]:
    whole, rest = divmod(samples, _MOST_SCORED_AT_ONCE)
    return [_MOST_SCORED_AT_ONCE] * whole + [rest] * (rest > 0)
