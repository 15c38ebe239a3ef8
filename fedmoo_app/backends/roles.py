"""Reads a torch model's layout."""

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedmoo_app.backends.modes import Modes
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.layout import LARGEST_STEP, Entry, Layout, Role
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.pretrained.base import Pretrained

UNSHARED = "register it with persistent=False"
# A model may change a tensor only now and then, so a small one is tried for many steps.
_MOST_TRIAL_STEPS, _TRIAL_VALUES = 128, 2**24


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The model's own tensors. One that is tied to another has only its first name."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        firsts.setdefault(id(tensor), (name, tensor))
    return dict(firsts.values())


def check_state(module: nn.Module) -> None:
    """Raises if the model's state cannot be trained and averaged."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise FedmooError(f"its state {name} is no tensor")
        if isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise FedmooError(f"{name} is lazy, and `forward` never reaches it")
        if value.layout != torch.strided:
            raise FedmooError(
                f"{name} is a sparse tensor, which cannot be averaged or saved; use to_dense(), "
                f"or if it is a constant buffer, {UNSHARED}"
            )
        if not _is_finite(value.detach()):
            raise FedmooError(f"{name} is not finite; if it is a constant buffer, {UNSHARED}")
    trainable = trainable_of(module)
    if not trainable:
        raise FedmooError("has no trainable parameters")
    for name, parameter in trainable.items():
        if not parameter.is_floating_point():
            raise FedmooError(f"parameter {name} is {parameter.dtype}, not real numbers")


def _is_finite(tensor: Tensor) -> bool:
    """A finite sum proves it, and takes a fraction of the time on a large model."""
    is_proved = tensor.dtype in (torch.float32, torch.bfloat16) and tensor.sum().isfinite()
    return bool(is_proved or tensor.isfinite().all())


def trainable_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def layout_of(module: nn.Module, trial: NamedTensors, rebuild: Callable[[], nn.Module]) -> Layout:
    """`module` is in its training modes, and `trial` is a batch that it takes."""
    trainable = trainable_of(module)
    seen = set(map(id, trainable.values()))
    others = {name: each for name, each in state_of(module).items() if id(each) not in seen}
    frozen = _frozen_names(module, trial, rebuild)
    bounds = {
        id(tensor): limits
        for layer in module.modules()
        if isinstance(layer, _NormBase)
        for tensor, limits in (
            (layer.running_mean, (LARGEST_STEP, False)),
            (layer.running_var, (LARGEST_STEP**2, True)),
            (layer.num_batches_tracked, (LARGEST_STEP**2, True)),
        )
    }

    def entry(name: str, tensor: Tensor, role: Role) -> Entry:
        return Entry(name, tuple(tensor.shape), role, tensor.itemsize, *bounds.get(id(tensor), ()))

    roles = {name: Role.FROZEN if name in frozen else Role.BUFFER for name in others}
    shared = [entry(name, each, Role.SHARED) for name, each in trainable.items()]
    return Layout((*shared, *(entry(name, each, roles[name]) for name, each in others.items())))


def _frozen_names(
    module: nn.Module, trial: NamedTensors, rebuild: Callable[[], nn.Module]
) -> set[str]:
    """Those that look frozen, less any that a trial on a twin of the model changes all the same."""
    if not _idle(module):
        return set()
    # A pretrained base is too large to copy, and `check_frozen` would notice a change to it.
    parameters = module.parameters() if isinstance(module, Pretrained) else ()
    base = {id(each): each for each in parameters if not each.requires_grad}
    try:
        twin = copy.deepcopy(module, dict(base))
    except Exception:
        twin = rebuild().to(trial.device)
        Modes(twin)
    before = {
        name: each if id(each) in base else each.detach().clone()
        for name, each in state_of(twin).items()
    }
    # The detached tensors keep the old memory, so that no new tensor gets its address.
    stamps = {name: (_stamp(each), each.detach()) for name, each in state_of(twin).items()}
    idle, size = _idle(twin), sum(each.numel() for each in before.values())
    values = sum(each.numel() for each in trial.values())
    steps = max(1, min(_MOST_TRIAL_STEPS, _TRIAL_VALUES // (size + 100 * values)))
    if any(isinstance(layer, Pretrained) for layer in twin.modules()):
        # Their libraries' layers do the same at every step.
        steps = 1
    # A model that cannot run the trial is refused by the server, with the cause.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        # Every process must come to the same layout.
        torch.default_generator.manual_seed(0)
        for parameter in trainable_of(twin).values():
            # So that a moving average of them has somewhere to move.
            parameter.add_(0.01)
        for _ in range(steps):
            trial.clone().passed_to(twin)
        # Its `forward` may itself have put layers in `eval()`.
        idle = _idle(twin)
        trial.clone().passed_to(twin.eval())
    after = twin.state_dict(keep_vars=True)
    return {
        name
        for name in idle & before.keys()
        if _stamp(after[name]) == stamps[name][0]
        and (after[name] is before[name] or torch.equal(after[name], before[name]))
    }


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Shows a write that happened to leave the value alone, unless it went through `.data`."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _idle(module: nn.Module) -> set[str]:
    """Parameters that need no gradient, and the buffers of layers that do not train."""
    live = {
        id(buffer)
        for layer in module.modules()
        # Torchvision and timm each have such a class, which ignores its mode.
        if layer.training and not type(layer).__name__.startswith("FrozenBatchNorm")
        for buffer in layer.buffers(recurse=False)
    }
    state = state_of(module)
    return {name for name, each in state.items() if not (each.requires_grad or id(each) in live)}
