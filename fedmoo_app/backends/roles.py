"""Reads a torch model's layout."""

import contextlib
import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.layout import Entry, Layout, Role

UNSHARED = "register it with persistent=False"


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
            raise FedmooError(f"{name} is lazy; let the factory call the model on a batch first")
        if not value.isfinite().all():
            raise FedmooError(f"{name} is not finite; if it is a constant buffer, {UNSHARED}")
    if not trainable_of(module):
        raise FedmooError("has no trainable parameters")
    for name, parameter in trainable_of(module).items():
        if parameter.dtype != torch.float32:
            raise FedmooError(f"parameter {name} is {parameter.dtype}, not float32")


def trainable_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def layout_of(module: nn.Module, trial: Tensor) -> Layout:
    """`module` is in its training modes, and `trial` is a batch that it takes.

    Frozen are the parameters that need no gradient and the buffers of layers that stay in
    `eval()`, unless a trial shows that the model changes them all the same.
    """
    trainable = trainable_of(module)
    seen = set(map(id, trainable.values()))
    others = {name: each for name, each in state_of(module).items() if id(each) not in seen}
    live = {
        id(each) for layer in module.modules() if layer.training for each in layer.buffers(False)
    }
    frozen = {name for name, each in others.items() if id(each) not in live}
    frozen -= _changed_by_forward(module, frozen, trial)
    non_negative = {
        id(each)
        for layer in module.modules()
        if isinstance(layer, _NormBase)
        for each in (layer.running_var, layer.num_batches_tracked)
    }

    def entry(name: str, tensor: Tensor, role: Role) -> Entry:
        return Entry(name, tuple(tensor.shape), role, tensor.itemsize, id(tensor) in non_negative)

    shared = [entry(name, each, Role.SHARED) for name, each in trainable.items()]
    rest = [
        entry(n, each, Role.FROZEN if n in frozen else Role.BUFFER) for n, each in others.items()
    ]
    return Layout((*shared, *rest))


def stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor is written to or replaced, except by writes through `.data`."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _changed_by_forward(module: nn.Module, names: set[str], trial: Tensor) -> set[str]:
    if not names:
        return set()
    # A model that cannot be copied or run is taken at its word; later checks name its faults.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        twin, original = copy.deepcopy(module), state_of(module)
        # The detached tensors keep the old memory, so that no new tensor gets its address.
        before = {name: (stamp(each), each.detach()) for name, each in state_of(twin).items()}
        for parameter in trainable_of(twin).values():
            # So that a moving average of them has somewhere to move.
            parameter.add_(0.01)
        twin(trial.clone())
        twin.eval()(trial.clone())
        after = twin.state_dict(keep_vars=True)
        return {
            name
            for name in names
            if stamp(after[name]) != before[name][0] or not torch.equal(after[name], original[name])
        }
    return set()
