"""Where a process computes."""

import contextlib
from collections.abc import Iterator

import torch

from fedmoo_app.base.errors import SettingError


def choose_device(setting: str) -> torch.device:
    """Ray hides the GPUs that it did not grant, so a visible GPU is one to use."""
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        problem = (
            "torch sees no GPU here. Under `flwr run`, Ray grants one only with "
            '--federation-config "client-resources-num-gpus=0.25"'
        )
        raise SettingError("device", setting, problem, "auto")
    return torch.device("cpu")


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """The thread count changes rounding, so it is a setting and not a property of the machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
