"""An update that is still where it was trained, and is rounded there for the lattice."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.codecs.entropy import Integers, chunk_slices
from fedmoo_app.codecs.lattice import Roundable


class DeviceUpdate(Roundable):
    """Only its whole numbers are copied to the host, where the entropy coder runs."""

    def __init__(self, values: Tensor) -> None:
        self._values, self.size = values, len(values)
        lengths = [values.abs().max().double(), values.norm(dtype=torch.float64)]
        self.largest, self._length = torch.stack(lengths).tolist()

    def root_mean_square(self) -> float:
        return float(self._length / self.size**0.5)

    def rounded(self, step: float, rng: np.random.Generator) -> Iterator[Integers]:
        levels = self._values / step
        noise = torch.rand(self.size, device=levels.device, generator=_generator(levels, rng))
        floors = levels.floor()
        floors += levels.sub_(floors) > noise
        numbers = floors.to(torch.int8 if self.largest / step < 126 else torch.int32).cpu().numpy()
        return (numbers[place].astype(np.int32) for place in chunk_slices(self.size))


def _generator(like: Tensor, rng: np.random.Generator) -> torch.Generator:
    generator = torch.Generator(like.device if like.is_cuda else "cpu")
    return generator.manual_seed(int(rng.integers(2**63)))
