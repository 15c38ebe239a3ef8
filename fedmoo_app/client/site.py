"""A real site's own data, as one client."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.agreement import Agreement, aligned
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.federation import DataSettings, HostData, client_of
from fedmoo_app.data.loading import load_dataset, locate_dataset
from fedmoo_app.data.partitions import partition
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.trial import check_objective

_COST_KEYS = {"price", "bandwidth", "speed", "availability"}


class Site:
    """Its errors may quote its data only if not `discreet`."""

    def __init__(self, settings: DataSettings, config: SiteConfig, discreet: bool = True) -> None:
        self.config = config
        label_column = config.label_column or settings.label_column
        self.dataset = _load_own(config.data_path, label_column, discreet)
        (self._shard,) = partition(
            self.dataset,
            "iid",
            1,
            samples_per_client=settings.samples_per_client,
            validation_fraction=settings.validation_fraction,
            seed=settings.seed,
        ).shards
        self._objective = config.objective or settings.objectives
        if not config.objective and "/" in settings.objectives:
            problem = "lists are for simulated clients; a site sets `objective` in its node config"
            raise SettingError("objectives", settings.objectives, problem, "cross-entropy")
        if "/" in settings.priorities:
            problem = "lists are for simulated clients; a site sets `priority` in its node config"
            raise SettingError("priorities", settings.priorities, problem, "1")

    def card(self, complexity: dict[str, float] | None = None) -> SiteCard:
        label_counts = client_of(self.dataset, self._shard, self._objective).label_counts
        task = build_task(self.dataset.class_names)
        check_objective("objective", self._objective, task, label_counts)
        return SiteCard(
            name=self.config.name,
            input_shape=self.dataset.input_shape,
            feature_names=self.dataset.feature_names,
            class_names=self.dataset.class_names,
            label_counts=label_counts.tolist(),
            mean=self.dataset.mean.tolist(),
            std=_spread(self.dataset).tolist(),
            priority=self.config.priority,
            costs=self.config.model_dump(include=_COST_KEYS, exclude_none=True),
            complexity=complexity,
        )

    def host_data(self, agreement: Agreement) -> HostData:
        """The site's data under the agreed labels, features and scaling."""
        unknown = set(self.dataset.class_names) - set(agreement.class_names)
        if unknown:
            raise FedmooError(f"its class {min(unknown)!r} was not known when the run began")
        own, agreed = self.dataset.feature_names, agreement.feature_names
        if unknown := set(own) - set(agreed):
            raise FedmooError(f"its feature {min(unknown)!r} was not known when the run began")
        numbers = np.array([agreement.class_names.index(each) for each in self.dataset.class_names])
        dataset = replace(
            self.dataset,
            x_train=aligned(self.dataset.x_train, own, agreed),
            x_test=aligned(self.dataset.x_test, own, agreed),
            feature_names=agreed,
            y_train=numbers[self.dataset.y_train],
            y_test=numbers[self.dataset.y_test],
            class_names=agreement.class_names,
            mean=np.array(agreement.mean, np.float32),
            std=np.array(agreement.std, np.float32),
        )
        client = client_of(dataset, self._shard, self._objective)
        number = agreement.names.index(self.config.name)
        return HostData(dataset, {number: client}, np.empty(0, np.int64))


def _load_own(path: str, label_column: str, discreet: bool) -> Dataset:
    try:
        locate_dataset(path)
    except SettingError:
        problem = f"there is no {Path(path).absolute()}"
        raise SettingError("data-path", path, problem, "/data/ward.csv") from None
    try:
        return load_dataset(path, label_column=label_column, allow_one_class=True)
    except FedmooError as error:
        problem = error.args[2] if isinstance(error, SettingError) else str(error)
        if discreet:
            logging.getLogger("fedmoo").error("%s", error)
            problem = "cannot be read; the SuperNode's own log says why"
        raise SettingError("data-path", path, problem, "/data/ward.csv") from None


def _spread(dataset: Dataset) -> np.ndarray:
    """A dataset gives a constant feature a deviation of 1, which would distort the pooled one."""
    std = dataset.std.copy()
    for channel in np.flatnonzero(std == 1):
        if np.ptp(dataset.x_train[..., channel]) == 0:
            std[channel] = 0
    return std
