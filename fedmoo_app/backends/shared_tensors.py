"""One copy of each large frozen tensor for all the models of a process, which only read it."""

import threading
import weakref

import torch
from torch import Tensor

# A smaller tensor is not worth sharing.
FEWEST_VALUES = 2**16

_SHARED: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def is_shareable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() >= FEWEST_VALUES and tensor.is_contiguous()


def share(tensor: Tensor, checksum: int) -> Tensor:
    """Move it into the memory of an equal tensor. Others find it while the result is kept."""
    key = tensor.shape, tensor.dtype, checksum
    with _LOCK:
        known = _SHARED.get(key)
        if known is None or not torch.equal(known, tensor):
            known = _SHARED[key] = tensor.detach()
    tensor.data = known
    return known


def in_bfloat16(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A shared tensor, and its rounded copy. Keeping the first keeps its address from reuse."""
    key = weight.data_ptr(), weight.shape
    with _LOCK:
        rounded = _SHARED.get(key)
        if rounded is None:
            rounded = _SHARED[key] = weight.detach().bfloat16()
    return weight.detach(), rounded
