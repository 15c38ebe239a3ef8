"""The server's own copy of the model: its start, its frozen tensors and its central scores."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.build import ModelSettings, build_backend
from fedmoo_app.backends.devices import choose_device
from fedmoo_app.backends.flat import frozen_values
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.federation import Federation
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.models import build_model
from fedmoo_app.tasks.trial import blaming, check_objective, trial_batch

_CPU = torch.device("cpu")


class ServerModel:
    """Building one also proves that the model, the objectives and the criteria work."""

    def __init__(
        self, settings: ModelSettings, local: LocalTraining, federation: Federation
    ) -> None:
        self._settings, self._input_shape = settings, federation.input_shape
        self.local, self._data = local, federation.data
        self.task = build_task(federation.class_names)
        # The clients may have a GPU where the server has none.
        device = choose_device("cpu" if settings.device == "cpu" else "auto")
        self._backend = build_backend(settings, self._input_shape, self.task, device)
        self._model = self._backend.model
        self.layout = self._model.layout
        self.initial_weights = self._model.weights().copy()
        self.frozen = self._model.frozen()
        self.frozen_digest = self._built_digest = self.layout.frozen_digest(self.frozen)
        self._test = Samples(self._data.dataset, "test", device) if self._data else None
        self._reference: Batch | None = None
        # What each client of the pool is sent of the held-out samples.
        self.reference_bytes = 0
        if self._data and local.scalarization.needs_held_out:
            dataset, rows = self._data.dataset, self._data.held_out
            x, y = Samples(dataset, "train", _CPU).fetch(rows)
            self._reference = x.to(device), y.to(device)
            self.reference_bytes = dataset.x_train[rows].nbytes + dataset.y_train[rows].nbytes
        self._try_out(federation)

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def has_held_out(self) -> bool:
        return self._data is not None and len(self._data.held_out) > 0

    @property
    def frozen_download_bytes(self) -> int:
        """What every client will need, as far as the server can tell: 0 if they build the same."""
        is_rebuilt = self.frozen_digest == self._built_digest and self._is_repeatable
        return 0 if is_rebuilt else self.layout.frozen_nbytes

    def test_scores(self, weights: Vector) -> dict[str, float]:
        assert self._test is not None
        self._model.load(weights)
        return self.task.scores(self._backend.tally(self._test.chunks(np.arange(len(self._test)))))

    def held_out_loss(self, weights: Vector) -> float:
        assert self._data is not None
        self._model.load(weights)
        chunks = Samples(self._data.dataset, "train", _CPU).chunks(self._data.held_out)
        moved = ((x.to(self._model.device), y) for x, y in chunks)
        return self.task.scores(self._backend.tally(moved))["loss"]

    def criteria(self, weights: Vector, previous: Vector) -> dict[str, float]:
        self._model.load(weights)
        point = self._backend.point(self._model.anchor(previous), self._reference)
        return self.local.scalarization.values(point)

    def state_dict(self, weights: Vector) -> dict[str, Tensor]:
        self._model.load(weights)
        return self._model.state_dict()

    def take_state_dict(self, state: dict[str, Tensor], strict: bool = True) -> Vector:
        """Return its weights. Its frozen tensors become the run's."""
        try:
            weights = self._model.load_state_dict(state, strict)
        except RuntimeError as error:
            problem = f"The given arrays do not fit the model {self._settings.model!r}: {error}"
            raise FedmooError(problem) from None
        self.frozen = self._model.frozen()
        self.frozen_digest = self.layout.frozen_digest(self.frozen)
        return weights

    def take_frozen(self, values: Payload) -> None:
        if values is not self.frozen:
            self._model.load_frozen(values)
            self.frozen, self.frozen_digest = values, self.layout.frozen_digest(values)

    @cached_property
    def _is_repeatable(self) -> bool:
        if not self.layout.frozen:
            return True
        settings = self._settings
        again = build_model(settings.model, self._input_shape, self.task.outputs, settings.seed)
        return self.layout.frozen_digest(frozen_values(again, self.layout)) == self._built_digest

    def _try_out(self, federation: Federation) -> None:
        backend, model = self._backend, self._model
        x, y = trial_batch(self._input_shape, self.task, model.device)
        with blaming("model", self._settings.model, "cnn"):
            outputs, due = backend.outputs(x), (len(x), self.task.outputs)
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            if found != due:
                raise FedmooError(f"must return logits of shape {due}, not {found}")
            backend.gradient(x, y, self.task.loss, torch.empty_like(model.parameters))
            model.check_frozen()
        model.load(self.initial_weights)
        point = backend.point(model.anchor(self.initial_weights), self._reference)
        for term in self.local.scalarization.terms:
            with blaming("criteria", term.spec, "l2:0.01"):
                term.criterion.check(point)
        self.local.check_stability()
        if self._data:
            label_counts = federation.roster.label_counts.sum(axis=0)
            for spec in dict.fromkeys(client.objective for client in self._data.clients.values()):
                check_objective("objectives", spec, self.task, label_counts)
