"""The machine's limit: its best rate on a large matrix product, by any library at hand."""

import timeit

import torch

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.machine import usable_cores

_SIDE = 2048


def operations_a_second() -> float:
    matrix = torch.randn(_SIDE, _SIDE)
    products = [lambda: matrix @ matrix, lambda: matrix.numpy() @ matrix.numpy()]
    if torch.backends.mkldnn.is_available():
        blocked = matrix.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(blocked, blocked))
    with torch_threads(usable_cores()):
        seconds = min(min(timeit.repeat(each, number=1, repeat=8)) for each in products)
    return 2 * _SIDE**3 / seconds
