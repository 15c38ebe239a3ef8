"""One copy of each large frozen tensor for all the models of a process, which only read it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

# A smaller tensor is not worth sharing.
FEWEST_VALUES = 2**16

Derived = TypeVar("Derived")

_SHARED: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def is_shareable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() >= FEWEST_VALUES and tensor.is_contiguous()


def share(tensor: Tensor, checksum: int) -> Tensor:
    """Move it into the memory of an equal tensor. Others find it while the result is kept."""
    key = tensor.shape, tensor.dtype, checksum
    with _LOCK:
        known: Tensor | None = _SHARED.get(key)
        if known is None or not torch.equal(known, tensor):
            known = _SHARED[key] = tensor.detach()
    tensor.data = known
    return known


def derived(weight: Tensor, make: Callable[[Tensor], Derived]) -> Derived:
    """What `make` makes of a shared tensor. Keep that too, so that its address is not reused."""
    key = weight.data_ptr(), weight.shape, make
    with _LOCK:
        known: Derived | None = _SHARED.get(key)
        if known is None:
            known = _SHARED[key] = make(weight)
    return known
