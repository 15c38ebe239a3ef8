"""A head on a frozen backbone, whose features are computed once for each sample."""

import contextlib
import hashlib
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.batch_clipping import Alike
from fedmoo_app.backends.feature_store import FeatureStore
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.networks.outputs import last_step
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.trial import trial_inputs

# From what the head's first layer was given, and the sample, to what is kept.
_Keep = Callable[[Tensor, Tensor], Tensor]


class CachedHead(Autograd):
    """Samples pass the backbone one at a time, so that features do not depend on their batch."""

    name = "a head on cached features"

    def __init__(self, model: FlatModel, task: Task, head: list[str]) -> None:
        super().__init__(model, task, task.schema.input_shape)
        self._layers = [model.module.get_submodule(name) for name in head]
        self._trial = trial_inputs(task.schema).dense[:1].to(model.device)
        self._keep: _Keep = lambda given, _: given
        self._between: Callable[[Tensor], Tensor] = nn.Identity()
        self._stores: dict[str, FeatureStore] = {}
        self._shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: FlatModel, task: Task, head: list[str]) -> Self | None:
        """None unless the model's outputs are seen to be its head's, one layer after another."""
        backend, module = cls(model, task, head), model.module
        keeps = module.token_picks() if isinstance(module, Pretrained) else []
        for keep in (*keeps, backend._keep):
            for between in (nn.Identity(), torch.relu, torch.tanh):
                backend._keep, backend._between = keep, between
                with contextlib.suppress(Exception):
                    if backend._agrees():
                        # Features serve later runs too, and a head is too small to gain by it.
                        model.is_mixed = False
                        return backend
        return None

    def _forward(self, x: NamedTensors) -> Any:
        return self._head(self.head_inputs(x))

    def _called_layers(self) -> list[nn.Module]:
        return [each for layer in self._layers for each in layer.modules()]

    def _alike(self, x: Tensor) -> Iterator[Alike]:
        yield Alike.of(self.head_inputs(NamedTensors.of_dense(x)), self._head)

    def head_inputs(self, batch: NamedTensors) -> Tensor:
        x, store = batch.dense, self._store()
        keys = [hashlib.sha256(row.data).digest()[:20] for row in x.cpu().contiguous().numpy()]
        known, new = store.get(keys), {}
        for number, key in enumerate(keys):
            if key not in known:
                features = self._features(x[number : number + 1])
                known[key] = new[key] = features.cpu().numpy().tobytes()
        if new:
            store.put(new)
        values = np.frombuffer(bytearray().join(known[key] for key in keys), np.float32)
        return torch.from_numpy(values).view(-1, *self._shape).to(x.device)

    def _store(self) -> FeatureStore:
        """A trial's features stand for a library's code, the preprocessing and the rounding."""
        digest = self.model.frozen_digest
        if digest not in self._stores:
            features = self._features(self._trial)
            identity = digest.encode() + features.cpu().numpy().tobytes()
            identity += _own_code(self.model.module)
            self._stores[digest] = FeatureStore(hashlib.sha256(identity).hexdigest()[:32])
            self._shape = features.shape[1:]
        return self._stores[digest]

    @torch.no_grad()
    def _features(self, sample: Tensor) -> Tensor:
        return self._whole_pass(sample)[0]

    def _whole_pass(self, sample: Tensor) -> tuple[Tensor, Any]:
        given: list[Tensor] = []
        self.model.modes.set_training(False)
        with self._layers[0].register_forward_pre_hook(lambda _, x: given.append(x[0].clone())):
            outputs = super()._forward(NamedTensors.of_dense(sample.clone()))
        (features,) = given
        return self._keep(features, sample).float().contiguous(), outputs

    def _head(self, features: Tensor) -> Any:
        self.model.cast_parameters()
        for number, layer in enumerate(self._layers):
            features = self._between(features) if number else features
            features = layer(features.to(next(layer.parameters()).dtype))
        return self.task.read(features.flatten(1) if features[0].squeeze().ndim < 2 else features)

    def _agrees(self) -> bool:
        """On random weights, since a new head may be all zeros; and they must not reach back."""
        model = self.model
        initial, features = model.weights().copy(), self._features(self._trial)
        try:
            model.load(np.random.default_rng(0).normal(0, 0.1, len(initial)).astype(np.float32))
            last: list[Tensor] = []
            hook = self._layers[-1].register_forward_hook(lambda _, __, y: last.append(y))
            with hook, torch.enable_grad():
                again, outputs = self._whole_pass(self._trial)
            # A step after the head, such as a clamp, may well leave the trial's values alone.
            is_last = last_step(outputs) is last_step(last[-1])
            own = self._head(features)
            is_same = own.shape == outputs.shape and torch.allclose(own, outputs, 1e-3, 1e-4)
            return is_last and is_same and torch.allclose(again, features, 1e-3, 1e-4)
        finally:
            model.load(initial)


def _own_code(module: nn.Module) -> bytes:
    """The layers' settings, and the files of classes that are not torch's. An edit may change
    what real samples give, and not what the trial does.
    """
    if isinstance(module, Pretrained):
        return b""
    names = sorted({type(layer).__module__ for layer in module.modules()})
    files = [
        getattr(sys.modules.get(n), "__file__", "") for n in names if not n.startswith("torch.")
    ]
    try:
        return b"".join([repr(module).encode(), *(Path(file).read_bytes() for file in files)])
    except (OSError, TypeError):
        # As in a notebook: the features then serve this model alone.
        return secrets.token_bytes()
