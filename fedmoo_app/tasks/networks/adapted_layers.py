"""LoRA layers for models that read a layer's weight instead of calling it. Needs peft."""

from typing import Any

from peft.tuners.lora import layer as lora
from torch import Tensor, nn


class _AdaptedWeight:
    """Peft's own `weight` is the frozen one, so `F.linear(x, layer.weight)` skips the adapter."""

    @property
    def weight(self: Any) -> Tensor:
        frozen: Tensor = self.get_base_layer().weight
        if self.merged or self.disable_adapters:
            return frozen
        names = [name for name in self.active_adapters if name in self.lora_A]
        return sum((self.get_delta_weight(name).to(frozen.dtype) for name in names), frozen)


class Linear(_AdaptedWeight, lora.Linear): ...


class Conv1d(_AdaptedWeight, lora.Conv1d): ...


class Conv2d(_AdaptedWeight, lora.Conv2d): ...


class Conv3d(_AdaptedWeight, lora.Conv3d): ...


_ADAPTED: dict[type, type] = {
    lora.Linear: Linear,
    lora.Conv1d: Conv1d,
    lora.Conv2d: Conv2d,
    lora.Conv3d: Conv3d,
}


def route_through_adapters(net: nn.Module) -> None:
    """Also where an adapted layer is used by its weight, or under a second name."""
    layers: list[Any] = [layer for layer in net.modules() if type(layer) in _ADAPTED]
    by_base = {id(layer.get_base_layer()): layer for layer in layers}
    for layer in layers:
        layer.__class__ = _ADAPTED[type(layer)]
    for name, layer in list(net.named_modules(remove_duplicate=False)):
        if id(layer) in by_base and not name.endswith(".base_layer"):
            net.set_submodule(name, by_base[id(layer)])
