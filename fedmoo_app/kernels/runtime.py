"""Check numpy arrays and hand them to the machine code."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.kernels.architecture import Architecture, BatchNorm, Mode
from fedmoo_app.kernels.descent import ask_for_change, first_state
from fedmoo_app.kernels.layer import Control
from fedmoo_app.kernels.library import Kernels
from fedmoo_app.kernels.loss import LABEL_OUT_OF_RANGE
from fedmoo_app.protocol.descent import Descent, Stretch

Floats = NDArray[np.float32]

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_CACHE_LINE = 64
# Samples pass this many at a time, which bounds the memory, unless BatchNorm needs them all.
_CHUNK = 32


class CompiledNetwork:
    """A network's logits and gradients. It owns scratch memory, so give each thread its own.

    `weights` holds `model.parameters()` flattened and joined in order, and then any buffers; `out`
    is as long as the parameters. `x` is N x H x W x C or N x F. All arrays are C-contiguous, and
    float32 except the labels. Training writes running statistics into `weights`.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self._kernels = architecture, Kernels(architecture)
        self._weights_shape = (architecture.parameters + architecture.buffers,)
        self._classes, self._joins_samples = architecture.classes, architecture.has(BatchNorm)
        memory = self._kernels.memory
        self._regions = [aligned_zeros(size) for size in (memory.scratch.size, memory.temporary, 0)]
        self._control = self._regions[0][: 2 * len(Control)].view(np.int64)
        self._spare = aligned_zeros(architecture.parameters)
        self._spare_address = self._spare.ctypes.data
        self._capacity, self._addresses = 0, [0]

    @property
    def key(self) -> int:
        """Dropout's next draws follow from it."""
        return int(self._control[Control.KEY])

    @key.setter
    def key(self, key: int) -> None:
        self._control[Control.KEY] = key

    def logits(self, weights: Floats, x: Floats, mode: Mode = Mode.EVALUATE) -> Floats:
        """The N x classes outputs."""
        arguments = self._arguments(weights, x, mode)
        logits = np.empty((len(x), self._classes), np.float32)
        self._kernels.logits(len(x), *arguments, logits.ctypes.data)
        return logits

    def cross_entropy_gradient(
        self, weights: Floats, x: Floats, y: NDArray[np.int64], out: Floats, mode: Mode = Mode.TRAIN
    ) -> float:
        """Return the mean cross-entropy for int64 labels `y`; overwrite `out` with its gradient."""
        arguments = self._arguments(weights, x, mode)
        labels = _address("y", y, (len(x),), _INT64)
        target = self._output(out, weights, x, y)
        loss = self._kernels.cross_entropy(len(x), *arguments, target, labels)
        if loss == LABEL_OUT_OF_RANGE:
            raise self._bad_labels(y)
        return loss

    def gradient(
        self,
        weights: Floats,
        x: Floats,
        logit_gradient: Floats,
        out: Floats,
        mode: Mode = Mode.TRAIN,
    ) -> None:
        """Overwrite `out` with the gradient of any loss, given its gradient in the logits."""
        arguments = self._arguments(weights, x, mode)
        given = _address("logit_gradient", logit_gradient, (len(x), self._classes))
        target = self._output(out, weights, x, logit_gradient)
        self._kernels.gradient(len(x), *arguments, target, given)

    def descend(
        self,
        start: Floats,
        stretches: Iterable[Stretch],
        descent: Descent,
        target: Floats,
        as_change: bool = False,
    ) -> float:
        """Train from `start` on cross-entropy, and return the batches' mean loss.

        `target` gets the weights, or how they changed. A stretch is one call of the kernels.
        """
        size, total, steps = self.architecture.parameters, 0.0, 0
        state, anchor = first_state(descent, size), _address("start", start, self._weights_shape)
        result = _address("target", target, self._weights_shape)
        target[size:] = start[size:]
        for stretch, following in itertools.pairwise(itertools.chain(stretches, [None])):
            assert stretch is not None
            x, y, sizes = stretch
            *memory, _, samples = self._arguments(target, x, Mode.TRAIN, max(sizes))
            if min(sizes) < 1 or sum(sizes) > len(x):
                raise FedmooError(f"{len(x)} samples do not make batches of {list(sizes)}")
            if as_change and following is None:
                ask_for_change(state)
            labels, counts = _address("y", y, (len(x),), _INT64), np.array(sizes, np.int64)
            given = result if steps else anchor, samples, self._spare_address, labels
            rest = counts.ctypes.data, anchor, state.ctypes.data, result
            loss = self._kernels.descend(len(sizes), *memory, *given, *rest)
            if not loss >= 0 and not 0 <= y.min() <= y.max() < self._classes:
                raise self._bad_labels(y)
            total, steps = total + loss, steps + len(sizes)
        if as_change and self.architecture.buffers:
            target[size:] -= start[size:]
        return total / steps

    def __reduce__(self) -> tuple[Callable[[Architecture], "CompiledNetwork"], tuple[Architecture]]:
        """A copy must not keep the address of this object's scratch."""
        return CompiledNetwork, (self.architecture,)

    def _arguments(self, weights: Floats, x: Floats, mode: Mode, batch: int = 0) -> tuple[int, ...]:
        count = len(x) if isinstance(x, np.ndarray) and x.ndim else 1
        if count == 0:
            raise FedmooError("x holds no samples")
        given = (
            _address("weights", weights, self._weights_shape),
            _address("x", x, (count, *self.architecture.sample_shape)),
        )
        if mode is Mode.TRAIN and (batch or self._joins_samples) and not weights.flags.writeable:
            raise FedmooError("weights must be writable")
        chunk = batch or count
        chunk = chunk if mode and self._joins_samples else min(chunk, _CHUNK)
        if chunk > self._capacity:
            self._regions[2] = aligned_zeros(chunk * self._kernels.memory.rows.size)
            self._capacity, self._addresses = chunk, [each.ctypes.data for each in self._regions]
        self._control[Control.MODE], self._control[Control.CHUNK] = mode, chunk
        return *self._addresses, *given

    def _output(self, out: Floats, *inputs: NDArray[Any]) -> int:
        address = _address("out", out, (self.architecture.parameters,))
        if not out.flags.writeable or any(np.may_share_memory(out, array) for array in inputs):
            raise FedmooError("out must be writable and must not overlap the other arrays")
        return address

    def _bad_labels(self, y: NDArray[np.int64]) -> FedmooError:
        return FedmooError(
            f"labels run from {y.min()} to {y.max()}, "
            f"but the model has classes 0 to {self._classes - 1}"
        )


def aligned_zeros(size: int) -> Floats:
    """Zeros that begin at a cache line."""
    array = np.zeros(size + _CACHE_LINE, np.float32)
    return array[-array.ctypes.data % _CACHE_LINE // array.itemsize :]


def _address(
    name: str, array: object, shape: tuple[int, ...], dtype: np.dtype[Any] = _FLOAT32
) -> int:
    if not isinstance(array, np.ndarray):
        raise FedmooError(f"{name} must be a numpy array, not a {type(array).__name__}")
    if array.dtype != dtype or array.shape != shape:
        raise FedmooError(
            f"{name} must be {dtype} of shape {shape}, not {array.dtype} of shape {array.shape}"
        )
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise FedmooError(f"{name} must be C-contiguous and aligned to its item size")
    return array.ctypes.data
