"""CPU kernels generated for the exact shapes of a network, in place of autograd."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from fedmoo_app.kernels.runtime import CompiledNetwork

__all__ = ["CompiledNetwork", "compile_network"]

# Imports are late, as the kernels run without torch, and models run where LLVM does not load.


def compile_network(model: "nn.Module", input_shape: tuple[int, ...]) -> "CompiledNetwork | None":
    """Compile `model` for samples of shape (C, H, W) or (F,); None means use autograd.

    It takes only models that are a function of their parameters. Runs also compile those with
    BatchNorm or dropout, and keep that state themselves.
    """
    from fedmoo_app.kernels.architecture import Dropout
    from fedmoo_app.kernels.matching import match_architecture
    from fedmoo_app.kernels.runtime import CompiledNetwork

    architecture = match_architecture(model, input_shape)
    if isinstance(architecture, str) or architecture.buffers or architecture.has(Dropout):
        return None
    return CompiledNetwork(architecture)


def __getattr__(name: str) -> Any:
    if name != "CompiledNetwork":
        raise AttributeError(name)
    from fedmoo_app.kernels.runtime import CompiledNetwork

    return CompiledNetwork
