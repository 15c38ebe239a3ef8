"""Recognise the torch models that the kernels reproduce."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from fedmoo_app.kernels.architecture import (
    MAX_PARAMETERS,
    Add,
    Architecture,
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    LogSoftmax,
    MaxPool,
    Node,
    Operation,
    Pair,
    Relu,
    Shape,
    Window,
)
from fedmoo_app.kernels.fusion import fused
from fedmoo_app.kernels.tracing import Sum, UnsupportedError, calls_of

_MOST_POOLED = 25

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def match_architecture(model: nn.Module, input_shape: tuple[int, ...]) -> Architecture | str:
    """Describe `model`, or say why the kernels cannot compute it."""
    try:
        return _architecture(model, tuple(map(int, input_shape)))
    except UnsupportedError as reason:
        return str(reason)


def _architecture(model: nn.Module, shape: tuple[int, ...]) -> Architecture:
    _require(len(shape) in (1, 3) and min(shape) > 0, "the samples are neither images nor rows")
    _check_plain(model)
    matcher = _Matcher(model, shape)
    for layer, sources in calls_of(model, shape):
        matcher.add(layer, sources)
    architecture = fused(matcher.finished())
    _require(architecture.is_within_limits, "the model computes too much for one sample")
    return architecture


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def _check_plain(model: nn.Module) -> None:
    parameters = list(model.parameters())
    _require(all(each.requires_grad for each in parameters), "the model has frozen parameters")
    _require(
        sum(map(Tensor.numel, parameters)) <= MAX_PARAMETERS, "the model has too many parameters"
    )
    _require(
        all(type(p) is nn.Parameter and p.dtype == torch.float32 and p.numel() for p in parameters),
        "the model's parameters are not plain float32",
    )
    hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    hooks += [getattr(module, name) for module in model.modules() for name in _HOOKS]
    hooks += [each._backward_hooks for each in parameters]
    hooks += ["forward" in vars(module) for module in model.modules()]
    _require(not any(hooks), "the model has hooks")


def _pair(value: Any) -> Pair:
    sides = (value,) if isinstance(value, int) else tuple(value)
    return sides[0], sides[-1]


class _Matcher:
    def __init__(self, model: nn.Module, shape: tuple[int, ...]) -> None:
        self._is_training, self._sample_shape = model.training, (*shape[1:], shape[0])
        tensors = [*model.parameters(), *model.buffers()]
        starts = itertools.accumulate(map(Tensor.numel, tensors), initial=0)
        self._unclaimed = dict(zip(map(id, tensors), starts, strict=False))
        self._parameters = sum(map(Tensor.numel, model.parameters()))
        self._buffers = sum(map(Tensor.numel, model.buffers()))
        self._nodes: list[Node] = []
        self._shapes = [Shape(*(1, 1, *self._sample_shape)[-3:])]
        # By call: the node that holds its result, and whether torch has that as an image.
        self._results = [(0, len(shape) == 3)]
        if len(shape) == 1:
            self._results = [(self._append(Flatten(), (0,), self._shapes[0]), False)]

    def add(self, layer: nn.Module, calls: tuple[int, ...]) -> None:
        sources, (is_image, *_) = zip(*(self._results[each] for each in calls), strict=True)
        name = type(layer).__name__
        unknown = f"the model has a layer of the kind {name}"
        try:
            operation, shape = self._operation(layer, self._shapes[sources[0]], is_image)
        except LookupError:
            raise UnsupportedError(unknown) from None
        _require(min(shape) > 0, f"the model's {name} has no outputs")
        _require(
            len({self._shapes[each] for each in sources}) == 1, "the model adds unequal shapes"
        )
        if operation is None:
            self._results.append((sources[0], is_image and type(layer) is not nn.Flatten))
            return
        reads_images = isinstance(operation, Conv | Flatten)
        _require(
            reads_images or 0 not in sources, f"the model's {name} reads the images themselves"
        )
        stays_image = is_image and not isinstance(operation, Flatten)
        self._results.append((self._append(operation, sources, shape), stays_image))

    def finished(self) -> Architecture:
        _require(not self._unclaimed, "the model has tensors that its layers do not use")
        is_row = self._results[-1] == (len(self._nodes), False)
        _require(self._parameters and is_row, "the model returns no row of outputs")
        return Architecture(self._sample_shape, tuple(self._nodes), self._parameters, self._buffers)

    def _append(self, operation: Operation, sources: tuple[int, ...], shape: Shape) -> int:
        self._nodes.append(Node(operation, sources, shape))
        self._shapes.append(shape)
        return len(self._nodes)

    def _claim(self, tensor: Tensor | None, *shape: int) -> int:
        _require(id(tensor) in self._unclaimed, "a layer lacks a tensor, or shares one")
        assert tensor is not None
        _require(tensor.shape == shape, "a layer does not fit what it is given")
        return self._unclaimed.pop(id(tensor))

    def _bias(self, layer: nn.Conv2d | nn.Linear) -> int | None:
        return None if layer.bias is None else self._claim(layer.bias, len(layer.weight))

    def _operation(
        self, layer: Any, given: Shape, is_image: bool
    ) -> tuple[Operation | None, Shape]:
        """None for a layer that changes nothing. Raises LookupError for one that is unknown."""
        kind, name = type(layer), type(layer).__name__
        # A whole model in `eval()` says nothing about its parts.
        trains = layer.training or not self._is_training
        unusual = f"the model's {name} has settings that they lack"
        if kind is nn.Identity:
            return None, given
        if kind is Sum:
            return Add(), given
        if kind in (nn.ReLU, nn.LeakyReLU):
            slope = getattr(layer, "negative_slope", 0.0)
            _require(slope >= 0, unusual)
            return Relu(slope), given
        if kind is nn.Dropout or (kind is nn.Dropout2d and is_image):
            _require(layer.p < 1, unusual)
            return Dropout(layer.p, kind is nn.Dropout2d) if trains and layer.p else None, given
        if kind is (nn.BatchNorm2d if is_image else nn.BatchNorm1d):
            _require(trains and layer.momentum is not None, unusual)
            vectors = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
            weight, bias, mean, variance = (self._claim(each, given.channels) for each in vectors)
            count = self._claim(layer.num_batches_tracked)
            return BatchNorm(weight, bias, mean, variance, count, layer.momentum, layer.eps), given
        if kind is nn.Flatten:
            _require((layer.start_dim, layer.end_dim) == (1, -1), unusual)
            return Flatten() if is_image else None, Shape(1, 1, given.pixels * given.channels)
        if is_image:
            return self._windowed(layer, given, unusual)
        if kind is nn.Linear:
            weight = self._claim(layer.weight, len(layer.weight), given.channels)
            return Dense(weight, self._bias(layer)), Shape(1, 1, len(layer.weight))
        if kind is nn.LogSoftmax and layer.dim in (1, -1, None):
            return LogSoftmax(), given
        raise LookupError

    def _windowed(self, layer: Any, given: Shape, unusual: str) -> tuple[Operation, Shape]:
        kind = type(layer)
        if kind is nn.AdaptiveAvgPool2d:
            sides = list(zip(given, _pair(layer.output_size), strict=False))
            _require(all(wanted and side % wanted == 0 for side, wanted in sides), unusual)
            kernel = _pair(side // wanted for side, wanted in sides)
            window = Window(kernel, kernel)
            return AveragePool(window), window.over(given, given.channels)
        if kind not in (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d):
            raise LookupError
        kernel, padding = _pair(layer.kernel_size), layer.padding
        if isinstance(padding, str):
            _require(padding == "valid" or all(side % 2 for side in kernel), unusual)
            padding = [side // 2 * (padding == "same") for side in kernel]
        window = Window(kernel, _pair(layer.stride or kernel), _pair(padding))
        is_plain = _pair(getattr(layer, "dilation", 1)) == (1, 1) and min(window.padding) >= 0
        _require(is_plain and not getattr(layer, "ceil_mode", False), unusual)
        if kind is nn.Conv2d:
            _require((layer.groups, layer.padding_mode) == (1, "zeros"), unusual)
            weight = self._claim(layer.weight, len(layer.weight), given.channels, *kernel)
            return Conv(window, weight, self._bias(layer)), window.over(given, len(layer.weight))
        if kind is nn.AvgPool2d:
            _require(window.padding == (0, 0) and layer.divisor_override is None, unusual)
            return AveragePool(window), window.over(given, given.channels)
        is_covered = all(2 * pad <= side for pad, side in zip(window.padding, kernel, strict=True))
        _require(window.taps <= _MOST_POOLED and is_covered and not layer.return_indices, unusual)
        return MaxPool(window), window.over(given, given.channels)
