"""A head on a frozen backbone, whose features are computed once for each sample."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.feature_store import FeatureStore
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.trial import trial_inputs

# From what the head's first layer was given to what is kept: the first token, the last, or all.
_Keep = Callable[[Tensor], Tensor]
_KEEPS: tuple[_Keep, ...] = (lambda x: x[:, :1], lambda x: x[:, -1:], lambda x: x)


class CachedHead(Autograd):
    """Samples pass the backbone one at a time, so that features do not depend on their batch."""

    def __init__(self, model: FlatModel, task: Task, head: list[str]) -> None:
        super().__init__(model, task, task.schema.input_shape)
        self._layers = [model.module.get_submodule(name) for name in head]
        self._trial = trial_inputs(task.schema)[:1].to(model.device)
        self._keep, self._between = _KEEPS[-1], nn.Identity().forward
        self._stores: dict[str, FeatureStore] = {}
        self._shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: FlatModel, task: Task, head: list[str]) -> Self | None:
        """None unless the model's outputs are seen to be its head's, one layer after another."""
        backend = cls(model, task, head)
        for keep in _KEEPS:
            for between in (nn.Identity().forward, torch.relu, torch.tanh):
                backend._keep, backend._between = keep, between
                with contextlib.suppress(Exception):
                    if backend._agrees():
                        return backend
        return None

    def _forward(self, x: Tensor) -> Any:
        store = self._store()
        keys = [hashlib.sha256(row.data).digest()[:20] for row in x.cpu().contiguous().numpy()]
        known, new = store.get(keys), {}
        for number, key in enumerate(keys):
            if key not in known:
                features = self._features(x[number : number + 1])
                known[key] = new[key] = features.cpu().numpy().tobytes()
        if new:
            store.put(new)
        values = np.frombuffer(bytearray().join(known[key] for key in keys), np.float32)
        return self._head(torch.from_numpy(values).view(-1, *self._shape).to(x.device))

    def _store(self) -> FeatureStore:
        """A trial's features stand for the code, the preprocessing and this machine's rounding."""
        digest = self.model.frozen_digest
        if digest not in self._stores:
            features = self._features(self._trial)
            identity = digest.encode() + features.cpu().numpy().tobytes()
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
            outputs = super()._forward(sample.clone())
        (features,) = given
        return self._keep(features).float().contiguous(), outputs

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
            with torch.no_grad():
                again, outputs = self._whole_pass(self._trial)
                own = self._head(features)
            is_same = own.shape == outputs.shape and torch.allclose(own, outputs, 1e-3, 1e-4)
            return is_same and torch.equal(again, features)
        finally:
            model.load(initial)
