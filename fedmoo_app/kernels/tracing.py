"""Read a model as a list of torch layers and sums, where it is no more than that."""

import copy
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# Their classes hide nothing from a trace, so it needs no trial.
_LIBRARIES = ("torch.nn.", "torchvision.models.resnet", "fedmoo_app.tasks.networks.resnet")


class UnsupportedError(Exception):
    """Says what a model has or does that the kernels cannot."""


class Sum(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Call(NamedTuple):
    """`sources` count from 1 for the first call's result; 0 is the batch."""

    layer: nn.Module
    sources: tuple[int, ...]


def _dropout(kind: type[nn.Module]) -> Callable[..., nn.Module]:
    return lambda p=0.5, training=True, inplace=False: kind(p, inplace).train(training)


_AS_LAYER: dict[object, Callable[..., nn.Module]] = {
    **dict.fromkeys((functional.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys(
        (torch.flatten, torch.reshape, "flatten", "reshape", "view"), lambda *_, **__: nn.Flatten()
    ),
    **dict.fromkeys(
        (functional.log_softmax, torch.log_softmax, "log_softmax"),
        lambda dim=None, **_: nn.LogSoftmax(dim),
    ),
    "contiguous": nn.Identity,
    functional.leaky_relu: nn.LeakyReLU,
    functional.max_pool2d: nn.MaxPool2d,
    functional.avg_pool2d: nn.AvgPool2d,
    functional.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    functional.dropout: _dropout(nn.Dropout),
    functional.dropout2d: _dropout(nn.Dropout2d),
}


def calls_of(model: nn.Module, input_shape: tuple[int, ...]) -> list[Call]:
    """What `model` does in training. In evaluation it does the same, with every layer in eval()."""
    if all(type(each) is nn.Sequential or _is_torch_leaf(each) for each in model.modules()):
        return [Call(layer, (number,)) for number, layer in enumerate(_leaves(model))]
    try:
        if all(type(each).__module__.startswith(_LIBRARIES) for each in model.modules()):
            return _calls(fx.Tracer().trace(model), model)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            return _calls(_checked_graph(model, input_shape), model)
    except UnsupportedError:
        raise
    except Exception:
        raise UnsupportedError("the model's forward cannot be traced") from None


def _is_torch_leaf(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not list(module.children())


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _leaves(child)
    else:
        yield module


def _checked_graph(model: nn.Module, input_shape: tuple[int, ...]) -> fx.Graph:
    if not all(map(_is_plain, model.modules())):
        raise UnsupportedError("the model keeps objects whose use a trace cannot see")
    # Tracing runs the user's code, which must not change the model that trains.
    twin = copy.deepcopy(model if model.training else copy.deepcopy(model).train())
    before, graph = _hidden_state(twin), fx.Tracer().trace(twin)
    calls = _calls(graph, twin)
    is_same = _agree(twin, calls, (2, *input_shape))
    for each in (twin, *(call.layer for call in calls)):
        each.eval()
    in_evaluation = _calls(fx.Tracer().trace(twin), twin)
    is_same &= repr(calls) == repr(in_evaluation) and _agree(twin, calls, (3, *input_shape))
    if not (is_same and before == _hidden_state(twin)):
        raise UnsupportedError("the model's forward does more than call its layers")
    return graph


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES}


def _is_plain(module: nn.Module) -> bool:
    """A trace cannot see what `forward` takes from a generator, a list or another object."""

    def is_constant(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_constant, value))
        return value is None or isinstance(value, int | float | str)

    return type(module).__module__.startswith(_LIBRARIES) or (
        type(module).__call__ is nn.Module.__call__
        and all(map(is_constant, _own_attributes(module).values()))
    )


def _hidden_state(model: nn.Module) -> object:
    """A trace keeps one branch of a `forward` that counts its calls or draws at random."""
    _, keys, position, *_ = np.random.get_state()  # noqa: NPY002 - the generator that users call
    generators = random.getstate(), list(keys), position, torch.get_rng_state().tolist()
    return generators, [_own_attributes(module) for module in model.modules()]


def _calls(graph: fx.Graph, model: nn.Module) -> list[Call]:
    batch, *steps, output = [node for node in graph.nodes if not _reads_shape(node)]
    numbers, calls = {batch: 0}, []
    for node in steps:
        sources, layer = node.args[:1], None
        if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
            layer = model.get_submodule(str(node.target))
        elif node.op.startswith("call") and node.target in _AS_LAYER:
            layer = _AS_LAYER[node.target](*node.args[1:], **node.kwargs)
        elif node.target in (operator.add, torch.add) and not node.kwargs:
            sources, layer = node.args, Sum()
        if layer is None or not all(isinstance(each, fx.Node) for each in sources):
            name = getattr(node.target, "__name__", node.target)
            raise UnsupportedError(f"the model's forward uses {name}")
        # A trial on some samples need not show that the later reader gets other values.
        if getattr(layer, "inplace", False) and any(
            each > node and not _reads_shape(each) for each in node.all_input_nodes[0].users
        ):
            raise UnsupportedError("the model reads a tensor after changing it in place")
        calls.append(Call(layer, tuple(numbers[each] for each in sources)))
        numbers[node] = len(calls)
    if output.args[0] is not steps[-1] or not all(node.users for node in steps):
        raise UnsupportedError("the model computes more than one output")
    return calls


def _reads_shape(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and _reads_shape(node.args[0])
    if node.target is getattr:
        return bool(node.args[1] == "shape")
    return (node.op, node.target) == ("call_method", "size")


def _agree(model: nn.Module, calls: list[Call], shape: tuple[int, ...]) -> bool:
    """A graph shows neither `no_grad` nor autocast, nor whether a `view` only flattens."""

    def replay(batch: Tensor) -> Tensor:
        results = [batch]
        for layer, sources in calls:
            results.append(layer(*(results[each].clone() for each in sources)))
        return results[-1]

    x, results = torch.randn(shape, generator=torch.Generator().manual_seed(0)), []
    for network in (model, replay):
        with torch.random.fork_rng(devices=[]):
            logits = network(x.clone())
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        results.append([logits, *gradients])
    return all(torch.equal(own, plain) for own, plain in zip(*results, strict=True))
