"""The lattice's speed and size on one core: `python -m benchmarks.coding`."""

import os
import statistics
import timeit
from collections.abc import Callable

import numpy as np

from fedmoo_app.codecs.deltas import Delta, LatticePoint, Origin
from fedmoo_app.codecs.lattice import Lattice, root_mean_square
from fedmoo_app.protocol.arrays import Vector

# As many as ResNet-18 has.
WEIGHTS = 11_200_000
_LAYERS, _REPEATS = 40, 7
Timed = tuple[int, Callable[[], object], Callable[[], object]]


def made_up_update(rng: np.random.Generator) -> Vector:
    """Heavy tails, and layers of different scales."""
    scales = np.repeat(rng.lognormal(0, 0.5, _LAYERS), WEIGHTS // _LAYERS)
    update = (rng.laplace(size=WEIGHTS) * scales).astype(np.float32)
    return update / np.float32(root_mean_square(update))


def upload(step: float, rng: np.random.Generator) -> Timed:
    codec, update = Lattice(step), made_up_update(rng)
    payload = codec.encode(update, rng)
    return len(payload), lambda: codec.encode(update, rng), lambda: codec.decode(payload, WEIGHTS)


def download(step: float, rng: np.random.Generator) -> Timed:
    """With the rounding and the hashes."""
    start = Origin(made_up_update(rng))
    earlier = start.parameters + 10 * made_up_update(rng)
    held, model = LatticePoint.nearest(start, earlier, step), earlier + made_up_update(rng)

    def encode() -> np.ndarray:
        return LatticePoint.nearest(start, model, step).packed(held)

    def decode() -> Vector:
        return Delta.read(payload, WEIGHTS).added_to(start, held).parameters()

    payload = encode()
    return len(payload), encode, decode


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rng = np.random.default_rng(0)
    print("| payload | step / RMS | bits a weight | encoding | decoding |\n|---|---|---|---|---|")
    for prepare, step in ((upload, 6), (upload, 2), (upload, 0.5), (download, 3), (download, 1)):
        nbytes, *works = prepare(step, rng)
        seconds = (statistics.median(timeit.repeat(w, number=1, repeat=_REPEATS)) for w in works)
        speeds = " | ".join(f"{WEIGHTS / each / 1e6:.0f}" for each in seconds)
        print(f"| {prepare.__name__} | {step} | {8 * nbytes / WEIGHTS:.2f} | {speeds} |")


if __name__ == "__main__":
    main()
