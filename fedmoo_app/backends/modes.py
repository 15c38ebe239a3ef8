"""Training and evaluation mode, for a model some of whose layers are meant to stay in `eval()`."""

from collections.abc import Iterator

from torch import nn


class Modes:
    """Build it from the model as its factory returned it. It leaves the model in training mode."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # A whole model in `eval()`, as checkpoint loaders return it, says nothing about its parts.
        chosen = module.modules() if module.training else _within_frozen_parts(module)
        self._left_in_eval = [layer for layer in chosen if not layer.training]
        self._apply(True)

    def set_training(self, training: bool) -> None:
        # Module.train visits every layer, which is too slow for each step.
        if self._module.training != training:
            self._apply(training)

    def _apply(self, training: bool) -> None:
        self._module.train(training)
        for layer in self._left_in_eval:
            layer.training = False


def _within_frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """A layer without parameters goes with the frozen layers beside it."""
    trainable = {parameter.requires_grad for parameter in module.parameters()}
    if True not in trainable:
        yield from module.modules()
    elif False in trainable:
        for part in module.children():
            yield from _within_frozen_parts(part)
