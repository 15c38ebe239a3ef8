"""What models return, as people write them: tuples, dicts, and a last layer that squashes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed

_USUAL_KEYS = ("logits", "logit", "out", "output", "prediction", "predictions", "pred")
_MOVES_ONLY = {
    *("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "ToCopy", "Clone", "Alias"),
    *("Permute", "Transpose", "T", "Select", "Slice", "Index", "Split", "Unbind", "Cat"),
}
_TINY = 1e-30


def main_output(returned: Any, fits: Callable[[Tensor], bool] = lambda _: True) -> Tensor:
    """Of several tensors: the one with a usual name, or else the first that `fits`."""
    if isinstance(returned, Tensor):
        return returned.float()
    if hasattr(returned, "logits"):
        return main_output(returned.logits, fits)
    if isinstance(returned, Mapping):
        tensors = {str(key): each for key, each in returned.items() if isinstance(each, Tensor)}
        named = [tensors[key] for key in _USUAL_KEYS if key in tensors]
        fitting = [each for each in tensors.values() if fits(each)]
        if not named and len(fitting) != 1:
            raise FedmooError(
                f"returns a dict of {listed(list(map(str, returned)))}, and it is unclear which "
                'to train on; name that one "logits"'
            )
        return (named or fitting)[0].float()
    if isinstance(returned, tuple | list):
        parts = [each for each in returned if isinstance(each, Tensor)]
        if parts:
            return next(filter(fits, parts), parts[0]).float()
    raise FedmooError(f"must return a tensor, or a tuple or dict with one, not {returned!r:.60}")


def last_step(outputs: Tensor) -> Any:
    """The node of the graph that computed the values, however they were moved since."""
    # `vmap` wraps a tensor, and the wrapper has no graph.
    while _functorch.is_batchedtensor(outputs):
        outputs = _functorch.get_unwrapped(outputs)
    return _before_moves(outputs.grad_fn)


def last_operation(outputs: Tensor) -> str:
    """Such as "Softmax" or "Sigmoid". The graph tells what values alone leave in doubt."""
    node = last_step(outputs)
    if _name(node) == "Exp" and _name(_before_moves(node.next_functions[0][0])) == "LogSoftmax":
        return "Softmax"
    return _name(node)


def _before_moves(node: Any) -> Any:
    while _name(node) in _MOVES_ONLY and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return node


def _name(node: Any) -> str:
    return "" if node is None else str(node.name().partition("Backward")[0])


def unsquashed(outputs: Tensor, operation: str) -> Tensor:
    """Logits, from the probabilities that a last `operation` made of them."""
    if operation == "Softmax":
        return outputs.clamp(min=_TINY).log()
    if operation == "Sigmoid":
        return outputs.clamp(min=_TINY).log() - torch.log((1 - outputs).clamp(min=1e-7))
    return outputs
