"""Check numpy arrays and hand them to the machine code."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.kernels.architecture import Architecture, BatchNorm, Mode
from fedmoo_app.kernels.builder import aligned_zeros
from fedmoo_app.kernels.clipping import CLIP, FIRST_NORM
from fedmoo_app.kernels.descent import ask_for_change, first_state
from fedmoo_app.kernels.layer import Control, Goal
from fedmoo_app.kernels.library import Kernels
from fedmoo_app.kernels.loss import LABEL_OUT_OF_RANGE
from fedmoo_app.kernels.team import Team
from fedmoo_app.protocol.descent import Descent, Stretch

Floats = NDArray[np.float32]

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
# Samples pass this many at a time, which bounds the memory, unless BatchNorm needs them all.
_CHUNK = 32


class CompiledNetwork:
    """A network's logits and gradients. It owns scratch memory, so give each thread its own.

    `weights` holds `model.parameters()` flattened and joined in order, and then any buffers; `out`
    is as long as the parameters. `x` is N x H x W x C or N x F. All arrays are C-contiguous, and
    float32 except the labels. Training writes running statistics into `weights`.

    Each call also uses `spare_cores()`, which changes no bit of its results.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, kernels = architecture, Kernels(architecture)
        self._weights_shape = (architecture.parameters + architecture.buffers,)
        self._classes, self._joins_samples = architecture.classes, architecture.has(BatchNorm)
        self._memory, self._multiplications = kernels.memory, architecture.multiplications
        self._scratch, self._temporary, self._rows, self._spare = map(
            aligned_zeros,
            (self._memory.scratch.size, self._memory.temporary, 0, architecture.parameters),
        )
        self._control = self._scratch[: 2 * len(Control)].view(np.int64)
        self._control[Control.TEMPORARY] = self._temporary.ctypes.data
        self._spare_address = self._spare.ctypes.data
        self._take_step = kernels.take_step
        self._team = Team(kernels.run, kernels.assist, self._scratch.ctypes.data)

    @property
    def key(self) -> int:
        """Dropout's next draws follow from it."""
        return int(self._control[Control.KEY])

    @key.setter
    def key(self, key: int) -> None:
        self._control[Control.KEY] = key

    def logits(self, weights: Floats, x: Floats, mode: Mode = Mode.EVALUATE) -> Floats:
        """The N x classes outputs."""
        inputs = self._inputs(weights, x, mode)
        logits = np.empty((len(x), self._classes), np.float32)
        self._run(mode, Goal.LOGITS, [len(x)], (*inputs, logits.ctypes.data, 0))
        return logits

    def cross_entropy_gradient(
        self, weights: Floats, x: Floats, y: NDArray[np.int64], out: Floats, mode: Mode = Mode.TRAIN
    ) -> float:
        """Return the mean cross-entropy for int64 labels `y`; overwrite `out` with its gradient."""
        given = *self._inputs(weights, x, mode), _address("y", y, (len(x),), _INT64)
        target = self._output(out, weights, x, y)
        loss = self._run(mode, Goal.CROSS_ENTROPY, [len(x)], (*given, target))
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
        inputs = self._inputs(weights, x, mode)
        given = _address("logit_gradient", logit_gradient, (len(x), self._classes))
        target = self._output(out, weights, x, logit_gradient)
        self._run(mode, Goal.GRADIENT, [len(x)], (*inputs, given, target))

    def clipped_sum(
        self,
        weights: Floats,
        x: Floats,
        y: NDArray[np.int64] | Callable[[Floats], Floats],
        clip: float,
        out: Floats,
    ) -> NDArray[np.float64]:
        """Overwrite `out` with the sum of the samples' clipped gradients, and return their norms.

        Each sample is a batch of its own, and its gradient counts as zero if it is not finite. `y`
        has the labels for cross-entropy, or maps the logits to each loss's gradient in its row.
        The running statistics stay as they are.
        """
        inputs, is_apart = self._inputs(weights, x, Mode.REHEARSE), self._memory.keeps_apart
        run = functools.partial(self._run, Mode.REHEARSE, sizes=[len(x)], singly=not is_apart)
        if callable(y):
            key, logits = self.key, np.empty((len(x), self._classes), np.float32)
            run(Goal.LOGITS, arrays=(*inputs, logits.ctypes.data, 0))
            # The second forward pass must drop the same values.
            self.key, goal = key, Goal.GRADIENT
            held: NDArray[Any] = y(logits)
            given = _address("the logits' gradient", held, logits.shape)
        else:
            goal, given = Goal.CROSS_ENTROPY, _address("y", held := y, (len(x),), _INT64)
        target, sums = self._output(out, weights, x, held), 0
        if not is_apart:
            out.fill(0)
            target, sums = self._spare_address, target
        norms = np.empty(FIRST_NORM + len(x))
        norms[CLIP] = clip
        loss = run(goal, arrays=(*inputs, given, target), clipping=(norms.ctypes.data, sums))
        if loss == LABEL_OUT_OF_RANGE:
            raise self._bad_labels(held)
        return norms[FIRST_NORM:]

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
        if not target.flags.writeable:
            raise FedmooError("weights must be writable")
        target[size:], stepping = start[size:], (anchor, state.ctypes.data)
        for stretch, following in itertools.pairwise(itertools.chain(stretches, [None])):
            assert stretch is not None
            x, y, sizes = stretch
            samples = self._samples(x)
            if min(sizes) < 1 or sum(sizes) > len(x):
                raise FedmooError(f"{len(x)} samples do not make batches of {list(sizes)}")
            if as_change and following is None:
                ask_for_change(state)
            labels = _address("y", y, (len(x),), _INT64)
            arrays = result if steps else anchor, result, samples, labels, self._spare_address
            loss = self._run(Mode.TRAIN, Goal.CROSS_ENTROPY, sizes, arrays, stepping)
            if loss == LABEL_OUT_OF_RANGE:
                raise self._bad_labels(y)
            total, steps = total + loss, steps + len(sizes)
        if as_change and self.architecture.buffers:
            target[size:] -= start[size:]
        return total / steps

    def follow(
        self, start: Floats, gradients: Iterable[Floats], descent: Descent, weights: Floats
    ) -> None:
        """Take a step in `weights` with each gradient, which is spoilt, before asking for the next.

        A proximal term pulls towards `start`.
        """
        size = self.architecture.parameters
        state, anchor = first_state(descent, size), _address("start", start, self._weights_shape)
        addresses = state.ctypes.data, _address("weights", weights, self._weights_shape), anchor
        for gradient in gradients:
            self._take_step(size, *addresses, self._output(gradient, start, weights))

    def __reduce__(self) -> tuple[Callable[[Architecture], "CompiledNetwork"], tuple[Architecture]]:
        """A copy must not keep the address of this object's scratch."""
        return CompiledNetwork, (self.architecture,)

    def _run(
        self,
        mode: Mode,
        goal: Goal,
        sizes: Sequence[int],
        arrays: tuple[int, ...],
        stepping: tuple[int, int] = (0, 0),
        clipping: tuple[int, int] = (0, 0),
        singly: bool = False,
    ) -> float:
        """The three tuples hold addresses, in the order of `Control`."""
        counts, chunk = np.array(sizes, np.int64), max(sizes)
        if singly:
            chunk = 1
        elif not (mode and self._joins_samples):
            chunk = min(chunk, _CHUNK)
        if (size := chunk * self._memory.rows.size) > len(self._rows):
            rows = aligned_zeros(size)
            self._rows, self._control[Control.ROWS] = rows, rows.ctypes.data
        addresses = *arrays, counts.ctypes.data, *stepping, *clipping
        self._control[: Control.ROWS] = mode, chunk, goal, *addresses
        kind = goal, bool(stepping[0]), bool(clipping[0]), chunk.bit_length()
        work, own_size = chunk * self._multiplications, self._memory.own_size(chunk)
        return self._team.call(len(sizes), kind, sum(sizes), work, own_size)

    def _inputs(self, weights: Floats, x: Floats, mode: Mode) -> tuple[int, int, int]:
        """The weights are also the target of the running statistics."""
        samples, address = self._samples(x), _address("weights", weights, self._weights_shape)
        if mode is Mode.TRAIN and self._joins_samples and not weights.flags.writeable:
            raise FedmooError("weights must be writable")
        return address, address, samples

    def _samples(self, x: Floats) -> int:
        count = len(x) if isinstance(x, np.ndarray) and x.ndim else 1
        if count == 0:
            raise FedmooError("x holds no samples")
        return _address("x", x, (count, *self.architecture.sample_shape))

    def _output(self, out: Floats, *inputs: NDArray[Any]) -> int:
        address = _address("out", out, (self.architecture.parameters,))
        if not out.flags.writeable or any(np.may_share_memory(out, array) for array in inputs):
            raise FedmooError("out must be writable and must not overlap the other arrays")
        return address

    def _bad_labels(self, y: NDArray[Any]) -> FedmooError:
        return FedmooError(
            f"labels run from {y.min()} to {y.max()}, "
            f"but the model has classes 0 to {self._classes - 1}"
        )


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
