"""Check numpy arrays and hand them to the machine code."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.kernels.architecture import Architecture
from fedmoo_app.kernels.loss import LABEL_OUT_OF_RANGE
from fedmoo_app.kernels.program import Program

Floats = NDArray[np.float32]

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_CACHE_LINE = 64

_programs: dict[Architecture, Program] = {}
_compiling = threading.Lock()


class CompiledNetwork:
    """A network's logits and gradients. It owns scratch memory, so give each thread its own.

    `weights` and `out` hold `model.parameters()` flattened and joined in order.
    `x` is N x H x W x C or N x F. All arrays are C-contiguous, and float32 except the labels.
    """

    def __init__(self, architecture: Architecture) -> None:
        with _compiling:
            if architecture not in _programs:
                _programs[architecture] = Program(architecture)
            self._program = _programs[architecture]
        self._architecture = architecture
        self._sample_shape = architecture.sample_shape
        self._weights_shape = (architecture.parameters,)
        self._classes = architecture.classes
        self._scratch = np.zeros(self._program.scratch_size + _CACHE_LINE, np.float32)
        self._scratch_address = -(-self._scratch.ctypes.data // _CACHE_LINE) * _CACHE_LINE

    def logits(self, weights: Floats, x: Floats) -> Floats:
        """The N x classes outputs."""
        arguments = self._arguments(weights, x)
        logits = np.empty((len(x), self._classes), np.float32)
        self._program.logits(*arguments, logits.ctypes.data)
        return logits

    def cross_entropy_gradient(
        self, weights: Floats, x: Floats, y: NDArray[np.int64], out: Floats
    ) -> float:
        """Return the mean cross-entropy for int64 labels `y`; overwrite `out` with its gradient."""
        arguments = self._arguments(weights, x)
        labels = _address("y", y, (len(x),), _INT64)
        loss = self._program.cross_entropy(*arguments, labels, self._output(out, weights, x, y))
        if loss == LABEL_OUT_OF_RANGE:
            raise FedmooError(
                f"labels run from {y.min()} to {y.max()}, "
                f"but the model has classes 0 to {self._classes - 1}"
            )
        return loss

    def gradient(self, weights: Floats, x: Floats, logit_gradient: Floats, out: Floats) -> None:
        """Overwrite `out` with the gradient of any loss, given its gradient in the logits."""
        arguments = self._arguments(weights, x)
        given = _address("logit_gradient", logit_gradient, (len(x), self._classes))
        self._program.gradient(*arguments, given, self._output(out, weights, x, logit_gradient))

    def __reduce__(self) -> tuple[Callable[[Architecture], "CompiledNetwork"], tuple[Architecture]]:
        """A copy must not keep the address of this object's scratch."""
        return CompiledNetwork, (self._architecture,)

    def _arguments(self, weights: Floats, x: Floats) -> tuple[int, int, int, int]:
        count = len(x) if isinstance(x, np.ndarray) and x.ndim else 1
        if count == 0:
            raise FedmooError("x holds no samples")
        return (
            count,
            self._scratch_address,
            _address("weights", weights, self._weights_shape),
            _address("x", x, (count, *self._sample_shape)),
        )

    def _output(self, out: Floats, *inputs: NDArray[Any]) -> int:
        address = _address("out", out, self._weights_shape)
        if not out.flags.writeable or any(np.may_share_memory(out, array) for array in inputs):
            raise FedmooError("out must be writable and must not overlap the other arrays")
        return address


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
