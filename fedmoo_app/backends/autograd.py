"""A model's logits and gradients: by compiled kernels where they apply, else by autograd."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.small_maps import speed_up_small_maps
from fedmoo_app.kernels import compile_network
from fedmoo_app.tasks.objectives import Objective, cross_entropy


def channels_first(x: Tensor) -> Tensor:
    """Samples are stored channels last; torch models take them channels first."""
    if x.ndim != 4:
        return x
    permuted = x.permute(0, 3, 1, 2)
    # With one channel, `contiguous` keeps strides that make convolutions answer channels last,
    # on which a model's `view` fails.
    return permuted.reshape(-1).view(permuted.shape)


@contextlib.contextmanager
def _allowing_one_sample(module: nn.Module) -> Iterator[None]:
    """BatchNorm has no spread in one value a channel, so there it takes its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                stack.enter_context(layer.register_forward_pre_hook(choose_mode))
                stack.callback(layer.train)
        yield


class Network(FlatModel):
    """Used by one thread at a time."""

    def __init__(
        self, module: nn.Module, input_shape: tuple[int, ...], device: torch.device
    ) -> None:
        super().__init__(module, device)
        self._kernel = compile_network(module, input_shape) if device.type == "cpu" else None
        self._kernel_weights = self.parameters.numpy() if self._kernel else None
        self._channels_last = False
        if self._kernel is None and device.type == "cpu" and len(input_shape) == 3:
            speed_up_small_maps(module)
            self._channels_last = self._takes_channels_last(input_shape)

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        if self._kernel and self._kernel_weights is not None:
            return torch.from_numpy(self._kernel.logits(self._kernel_weights, x.numpy()))
        self.set_training(False)
        return self._forward(x)

    def gradient(
        self, x: Tensor, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        """Write the objective's gradient into `out` and return its value."""
        kernel, weights = self._kernel, self._kernel_weights
        if kernel is None or weights is None:
            self.set_training(training)
            loss = objective(self._forward(x), y)
            self.differentiate(loss, out)
            return loss.detach()
        if objective is cross_entropy:
            return kernel.cross_entropy_gradient(weights, x.numpy(), y.numpy(), out.numpy())
        logits = self.logits(x).requires_grad_()
        loss = objective(logits, y)
        (logit_gradient,) = torch.autograd.grad(loss, logits)
        kernel.gradient(weights, x.numpy(), logit_gradient.contiguous().numpy(), out.numpy())
        return loss.detach()

    def differentiate(self, scalar: Tensor, out: Tensor) -> None:
        parts = torch.autograd.grad(scalar, list(self.trainable.values()), materialize_grads=True)
        torch.cat([part.reshape(-1) for part in parts], out=out)
        self.reseat()

    def set_training(self, training: bool) -> None:
        # Module.train visits every layer, which is too slow for each step.
        if self.module.training != training:
            self.module.train(training)

    def _forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2) if self._channels_last else channels_first(x)
        alone = len(x) == 1
        with _allowing_one_sample(self.module) if alone else contextlib.nullcontext():
            logits: Tensor = self.module(x)
        # A model's `squeeze()` also drops a batch axis of one.
        return logits.reshape(1, -1) if alone else logits

    def _takes_channels_last(self, input_shape: tuple[int, ...]) -> bool:
        """Try it: pooling and normalising are faster that way, but a model's `view` may fail."""
        if not any(isinstance(layer, nn.Conv2d) for layer in self.module.modules()):
            return False
        channels, height, width = input_shape
        x = torch.randn(2, height, width, channels, generator=torch.Generator().manual_seed(0))
        initial = self.weights().copy()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                usual = self.module.eval()(channels_first(x.clone()))
                agrees = torch.allclose(self.module(x.permute(0, 3, 1, 2)), usual, 1e-3, 1e-4)
                self.module.train()(x.permute(0, 3, 1, 2))
            return agrees
        except Exception:
            return False
        finally:
            self.module.train()
            self.load(initial)
