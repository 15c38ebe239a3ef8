"""Where a process computes."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.recycling import empty_vector

_NO_GPU = (
    "torch sees no GPU here. Under `flwr run`, Ray grants one only with "
    '--federation-config "client-resources-num-gpus=0.25"'
)


def choose_device(setting: str) -> torch.device:
    """Ray hides the GPUs that it did not grant, so a visible GPU is one to use."""
    problems = []
    # The count includes GPUs on which CUDA does not start, whose fault is then told.
    for number in range(0 if setting == "cpu" else torch.cuda.device_count()):
        if not (fault := _fault_of(number)):
            # TF32 has three digits. cuDNN uses it by default, and cuBLAS if the environment asks.
            torch.backends.cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")
            return torch.device("cuda", number)
        problems.append(f"torch {torch.__version__} cannot compute on GPU {number} ({fault})")
        if setting == "auto":
            tell_once(f"Note: {problems[-1]}, so it is not used.")
    if setting == "cuda":
        raise SettingError("device", setting, "; ".join(problems) or _NO_GPU, "auto")
    return torch.device("cpu")


@functools.cache
def _fault_of(gpu: int) -> str:
    """A build of torch sees GPUs that it has no code for, and that fail at the first kernel."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ones = torch.ones(2, 2, device=torch.device("cuda", gpu))
            (ones @ ones).sum().item()
    except Exception as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


def sent_to(device: torch.device, array: NDArray[Any]) -> Tensor:
    """A copy. From pinned memory, the host need not wait for what the GPU has yet to do."""
    dtype = getattr(torch, array.dtype.name)
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    tensor.numpy()[...] = array
    return tensor.to(device, non_blocking=True)


def fetched(values: Tensor) -> Vector:
    """A copy on the host, in memory that is used again."""
    vector = empty_vector(len(values))
    torch.from_numpy(vector).copy_(values)
    return vector


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """The thread count changes rounding, so it is a setting and not a property of the machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
