"""Takes `torch.compile` off a user's model.

Compiled code skips the hooks that find a head, and recompiles for each client thread's copy.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fedmoo_app.base.notes import tell_once


class Uncompiled(nn.Module):
    """Stands in for the wrapper of `torch.compile`, so that the tensors keep their names."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self._orig_mod, self.training = inner, inner.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # `copy` asks an empty instance for its special methods.
            if name.startswith("_"):
                raise
            return getattr(self._orig_mod, name)


def uncompiled(module: nn.Module) -> nn.Module:
    """Wherever a layer is wrapped, compiled in place, or has a compiled `forward`."""
    if not _may_be_compiled():
        return module
    from torch._dynamo import OptimizedModule

    holder, was_compiled = nn.ModuleList([module]), False
    for name, layer in reversed(list(holder.named_modules(remove_duplicate=False))):
        if isinstance(layer, OptimizedModule):
            holder.set_submodule(name, Uncompiled(layer._orig_mod))
        elif layer._compiled_call_impl is not None:
            layer._compiled_call_impl = None
        elif (forward := _plain_forward(layer)) is not None:
            vars(layer)["forward"] = forward
        else:
            continue
        was_compiled = True
    if was_compiled:
        tell_once("Note: the model runs without torch.compile, which changes only its speed.")
    return holder[0]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """For a pass whose hooks must run, even within a compiled function that the model calls."""
    with contextlib.ExitStack() as stack:
        if _may_be_compiled():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _may_be_compiled() -> bool:
    """Importing the compiler only to find out would take a second."""
    return "torch._dynamo" in sys.modules


def _plain_forward(layer: nn.Module) -> Callable[..., Any] | None:
    forward = layer.forward
    plain: Callable[..., Any] | None = getattr(forward, "_torchdynamo_orig_callable", None)
    if plain is None or getattr(forward, "_torchdynamo_disable", False):
        return None
    return types.MethodType(plain, layer) if isinstance(forward, types.MethodType) else plain
