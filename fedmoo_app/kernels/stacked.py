"""A small built-in model's architecture, as `matching.py` would read it from the torch model."""

import math

from fedmoo_app.kernels.architecture import (
    Architecture,
    Conv,
    Dense,
    Flatten,
    MaxPool,
    Node,
    Operation,
    Relu,
    Shape,
    Window,
)
from fedmoo_app.kernels.fusion import fused
from fedmoo_app.tasks.networks.stacks import KERNEL, Stack


def architecture_of(stack: Stack, input_shape: tuple[int, ...]) -> Architecture:
    sample_shape = (*input_shape[1:], input_shape[0])
    nodes: list[Node] = []
    shape, start = Shape(*(1, 1, *sample_shape)[-3:]), 0
    window, halving = Window((KERNEL,) * 2, padding=(stack.padding,) * 2), Window((2, 2), (2, 2))

    def append(operation: Operation, output: Shape) -> Shape:
        nodes.append(Node(operation, (len(nodes),), output))
        return output

    for number, weights in enumerate(stack.weight_shapes):
        bias, units = start + math.prod(weights), weights[0]
        if len(weights) > 2:
            shape = append(Relu(), append(Conv(window, start, bias), window.over(shape, units)))
            shape = append(MaxPool(halving), halving.over(shape, units))
        else:
            is_first = number == len(stack.channels[1:])
            append(Flatten() if is_first else Relu(), Shape(1, 1, weights[1]))
            append(Dense(start, bias), Shape(1, 1, units))
        start = bias + units
    return fused(Architecture(sample_shape, tuple(nodes), start))
