"""`trainable`: all of a model, its head, or its head and low-rank adapters (Hu et al., 2022)."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.data.extras import import_extra
from fedmoo_app.tasks.networks.calling import NamedTensors, trying
from fedmoo_app.tasks.networks.outputs import main_output
from fedmoo_app.tasks.networks.uncompiled import eagerly
from fedmoo_app.tasks.pretrained.base import Pretrained, is_within

_WEIGHTED = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


@dataclass(frozen=True)
class Trainable:
    freezes: bool
    rank: int = 0


def _is_rank(number: float) -> bool:
    return 1 <= number <= 1024 and number == int(number)


TRAINABLE: dict[str, Method[Any]] = {
    "all": Method(lambda: Trainable(False)),
    "head": Method(lambda: Trainable(True)),
    "lora": Method(
        lambda rank: Trainable(True, int(rank)), Number("a rank from 1 to 1024", 8, _is_rank)
    ),
}


def parse_trainable(spec: str) -> Trainable:
    factory, numbers = look_up("trainable", spec, TRAINABLE)
    trainable: Trainable = factory(*numbers)
    return trainable


def freeze_around(head: list[str], module: nn.Module, rank: int, only_called: bool) -> None:
    """Frozen layers stay in `eval()`, so they keep their statistics and drop nothing out."""
    if rank:
        _add_adapters(module, head, rank, only_called)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(is_within(name, head) or ".lora_" in f".{name}")
    module.eval().training = True


class _WeightReads(TorchFunctionMode):
    """Adds to `used` each operation that takes a layer's weight: the layer's name, the result."""

    def __init__(self, module: nn.Module, used: list[tuple[str, Tensor | None]]) -> None:
        super().__init__()
        self._used = used
        self._names = {
            id(layer.weight): name
            for name, layer in module.named_modules()
            if name and isinstance(layer, _WEIGHTED) and "weight" in layer._parameters
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.grad_fn is not None:
            given = map(id, (*args, *(kwargs or {}).values()))
            self._used += [(self._names[each], result) for each in given if each in self._names]
        return result


def head_of(
    module: nn.Module, trial: NamedTensors, outputs: int, only_called: bool = False
) -> list[str]:
    """A pretrained model's new layers, or else the last with parameters that the outputs pass."""
    if isinstance(module, Pretrained):
        return module.head
    used: list[tuple[str, Tensor | None]] = []
    with contextlib.ExitStack() as stack, trying(module), torch.enable_grad(), eagerly():
        for name, layer in module.named_modules():
            if name and any(each.requires_grad for each in layer.parameters(recurse=False)):
                hook = layer.register_forward_hook(lambda *_, name=name: used.append((name, None)))
                stack.enter_context(hook)
        if not only_called:
            stack.enter_context(_WeightReads(module, used))
        returned = trial.clone().passed_to(module)
    # A task of the user's may read all of what it returns.
    with contextlib.suppress(FedmooError, RuntimeError):
        main = main_output(
            returned, lambda each: each.numel() in (trial.samples * outputs, trial.samples)
        )
        for name, read in reversed(used):
            own = [each for each in module.get_submodule(name).parameters() if each.requires_grad]
            # A weight may also be read for something else, such as a penalty.
            inputs: list[Tensor] = [*own] if read is None else [read]
            parts = torch.autograd.grad(main.sum(), inputs, retain_graph=True, allow_unused=True)
            if any(part is not None for part in parts):
                return [name]
    return [name for name, read in used if read is None][-1:] or [""]


def merge_adapters(module: nn.Module) -> None:
    """Add them to their layers, which then have their plain classes and names again."""
    for layer in _adapted(module, remove_duplicate=True).values():
        layer.merge()
    drop_adapters(module)


def drop_adapters(module: nn.Module) -> None:
    for name, layer in _adapted(module, remove_duplicate=False).items():
        module.set_submodule(name, layer.get_base_layer())
    for layer in module.modules():
        vars(layer).pop("peft_config", None)


def has_adapters(module: nn.Module) -> bool:
    return bool(_adapted(module, remove_duplicate=True))


def _adapted(module: nn.Module, remove_duplicate: bool) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=remove_duplicate)
        if "lora_A" in layer._modules and hasattr(layer, "get_base_layer")
    }


def _add_adapters(module: nn.Module, head: list[str], rank: int, only_called: bool) -> None:
    try:
        peft = import_extra("pretrained", "peft")
    except FedmooError as error:
        raise SettingError("trainable", f"lora:{rank}", str(error), "head") from None
    net, prefix = (module.net, "net.") if isinstance(module, Pretrained) else (module, "")
    # A language model's output layer may share its weight with the embeddings.
    output = (
        module.net.get_output_embeddings() if isinstance(module, Pretrained) and not head else None
    )
    layers = [
        name
        for name, layer in net.named_modules()
        if _is_adaptable(layer) and layer is not output and not is_within(prefix + name, head)
    ]
    model_type = getattr(getattr(net, "config", None), "model_type", "")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type)
    # The query and value projections, where the model has attention under a known name.
    endings = usual or ("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "qkv")
    targets = [name for name in layers if name.rpartition(".")[2] in endings] or layers
    if not targets:
        problem = "the model has no linear or convolutional layer before its head"
        raise SettingError("trainable", f"lora:{rank}", problem, "head")
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        peft.inject_adapter_in_model(config, net)
    if not only_called:
        from fedmoo_app.tasks.networks.adapted_layers import route_through_adapters

        route_through_adapters(net)
    for layer in net.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            # Its fused path would pass the adapters by, and any hook turns that off.
            layer.register_forward_pre_hook(lambda *_: None)


def _is_adaptable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1 and type(layer).__module__.startswith("torch.")
    # GPT-2's linear layers are of a class named Conv1D.
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"
