"""The coordinator's own copy of the model: its starting weights and its central scores."""

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.devices import choose_device
from fedmoo_app.backends.preflight import check_learner, check_objective, trial_batch
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.errors import SettingError
from fedmoo_app.client.trainer import Learner
from fedmoo_app.data.federation import Federation
from fedmoo_app.protocol.exchange import Vector
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.criteria import needs_reference
from fedmoo_app.strategies.update_path import UpdateFormat


class Judge:
    """Building one also proves that the model, the objectives and the criteria work."""

    def __init__(self, settings: Settings, federation: Federation) -> None:
        holding, classes = federation.holding, len(federation.class_names)
        # The clients may have a GPU where the coordinator has none.
        device = choose_device("cpu" if settings.device == "cpu" else "auto")
        self._test = Samples(holding.dataset, "test", device) if holding else None
        self.reference_bytes = 0
        reference = None
        if holding and len(holding.reference):
            dataset, shared = holding.dataset, holding.reference
            x, y = Samples(dataset, "train", torch.device("cpu")).fetch(shared)
            reference = x.to(device), y.to(device)
            self.reference_bytes = dataset.x_train[shared].nbytes + dataset.y_train[shared].nbytes
        elif needs_reference(settings.criteria):
            problem = "reference needs samples of the coordinator's own, and with sites it has none"
            raise SettingError("criteria", settings.criteria, problem, "l2:0.001")
        self._learner = Learner(settings, federation.input_shape, classes, device, reference)
        check_learner(self._learner, trial_batch(federation.input_shape, device), classes)
        if holding:
            for spec in dict.fromkeys(client.objective for client in holding.clients.values()):
                check_objective("objectives", spec, federation.roster.label_counts.sum(axis=0))
        self.initial_weights = self._learner.network.weights().copy()
        self.update_format = UpdateFormat.of(settings, self._learner.network)
        self.alpha = self._learner.scalarization.alpha

    @property
    def has_data(self) -> bool:
        return self._test is not None

    def test_scores(self, weights: Vector) -> dict[str, float]:
        assert self._test is not None
        self._learner.network.load(weights)
        return self._learner.tally(self._test, np.arange(len(self._test))).scores()

    def criteria(self, weights: Vector, previous: Vector) -> dict[str, float]:
        self._learner.network.load(weights)
        point = self._learner.point(self._learner.anchor(previous))
        return self._learner.scalarization.values(point)

    def state_dict(self, weights: Vector) -> dict[str, Tensor]:
        self._learner.network.load(weights)
        return self._learner.network.state_dict()
