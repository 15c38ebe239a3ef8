"""`trainable`: all of a model, its head, or its head and low-rank adapters (Hu et al., 2022)."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.data.extras import import_extra
from fedmoo_app.tasks.calling import trying
from fedmoo_app.tasks.outputs import main_output
from fedmoo_app.tasks.pretrained.base import Pretrained, is_within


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


def choose_trainable(module: nn.Module, trainable: Trainable, trial: Tensor, outputs: int) -> None:
    """Frozen layers stay in `eval()`, so they keep their statistics and drop nothing out."""
    if not trainable.freezes:
        return
    head = head_of(module, trial, outputs)
    if trainable.rank:
        _add_adapters(module, head, trainable.rank)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(is_within(name, head) or ".lora_" in f".{name}")
    module.eval().training = True


def head_of(module: nn.Module, trial: Tensor, outputs: int) -> list[str]:
    """A pretrained model's new layers, or else the last with parameters that the outputs pass."""
    if isinstance(module, Pretrained):
        return module.head
    called = []
    with contextlib.ExitStack() as stack, trying(module), torch.enable_grad():
        for name, layer in module.named_modules():
            if name and any(each.requires_grad for each in layer.parameters(recurse=False)):
                hook = layer.register_forward_hook(lambda *_, name=name: called.append(name))
                stack.enter_context(hook)
        returned = module(trial.clone())
    # A task of the user's may read all of what it returns.
    with contextlib.suppress(FedmooError, RuntimeError):
        main = main_output(
            returned, lambda each: each.numel() in (len(trial) * outputs, len(trial))
        )
        for name in reversed(called):
            own = [each for each in module.get_submodule(name).parameters() if each.requires_grad]
            parts = torch.autograd.grad(main.sum(), own, retain_graph=True, allow_unused=True)
            if any(part is not None for part in parts):
                return [name]
    return called[-1:] or [""]


def merge_adapters(module: nn.Module) -> None:
    """Add them to their layers, which then have their plain classes and names again."""
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "lora_A") and hasattr(layer, "get_base_layer"):
            adapted: Any = layer
            adapted.merge()
            module.set_submodule(name, adapted.get_base_layer())
        vars(layer).pop("peft_config", None)


def _add_adapters(module: nn.Module, head: list[str], rank: int) -> None:
    try:
        peft = import_extra("pretrained", "peft")
    except FedmooError as error:
        raise SettingError("trainable", f"lora:{rank}", str(error), "head") from None
    net, prefix = (module.net, "net.") if isinstance(module, Pretrained) else (module, "")
    layers = [
        name
        for name, layer in net.named_modules()
        if _is_adaptable(layer) and not is_within(prefix + name, head)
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
    for layer in net.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            # Its fused path would pass the adapters by, and any hook turns that off.
            layer.register_forward_pre_hook(lambda *_: None)


def _is_adaptable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer.groups == 1 and type(layer).__module__.startswith("torch.")
    # GPT-2's linear layers are of a class named Conv1D.
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"
