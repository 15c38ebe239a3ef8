"""A real site's own data, as one client."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedmoo_app.backends.build import ModelSettings
from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.agreement import Agreement
from fedmoo_app.data.conforming import conformed
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.federation import DataSettings, HostData, check_inherited, client_of
from fedmoo_app.data.lazy import LazySamples
from fedmoo_app.data.loading import load_dataset, locate_dataset, names_function
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.partitions import partition
from fedmoo_app.data.readers import own
from fedmoo_app.data.targets import target_array
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.objectives import build_objective
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.trial import blaming, check_objective

_COST_KEYS = {"price", "bandwidth", "speed", "availability"}
_UNREADABLE = "cannot be read; the SuperNode's own log says why"


def model_at(site: SiteConfig, model: str) -> str:
    """A pretrained model under the name of the site's own copy, if it has one."""
    name = ModelName.parse(model)
    return str(replace(name, name=site.model_path)) if name and site.model_path else model


class Site:
    """Its errors may quote its data only if not `discreet`.

    One that `has_joined` the run trusts what it then found in a pass over lazy data.
    """

    def __init__(
        self,
        settings: DataSettings,
        config: SiteConfig,
        discreet: bool = True,
        has_joined: bool = False,
    ) -> None:
        self.config, self._inherited = config, settings.inherited
        self.dataset = _load_own(settings, config, discreet, has_joined)
        if settings.inherited:
            check_inherited(self.dataset.schema, settings)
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
        self._has_own_scaling = not settings.options.pretrained

    def card(self, model: ModelSettings, complexity: dict[str, float] | None = None) -> SiteCard:
        schema = self.dataset.schema
        # A site may hold one class, but no model has fewer than two.
        padded = schema.changed(class_names=("0", "1")) if len(schema.class_names) == 1 else schema
        task = build_task(model.task, padded)
        self._check_objective(task)
        model = replace(model, model=model_at(self.config, model.model))
        # A factory is not tried here, as it may need all the federation's classes.
        module = model.blueprint(task).build() if ModelName.parse(model.model) else None
        return SiteCard(
            **schema.schema_fields() | {"std": self._spread()},
            name=self.config.name,
            label_counts=self.dataset.label_counts(self._shard.train).tolist(),
            priority=self.config.priority,
            costs=self.config.model_dump(include=_COST_KEYS, exclude_none=True),
            complexity=complexity,
            base_digest=module.base_digest() if isinstance(module, Pretrained) else "",
        )

    def host_data(self, agreement: Agreement) -> HostData:
        """The site's data under the agreed labels, features and scaling."""
        agreed: Schema = agreement.data
        if unknown := set(self.dataset.class_names) - set(agreed.class_names):
            raise FedmooError(f"its class {min(unknown)!r} was not known when the run began")
        unknown = set(self.dataset.feature_names) - set(agreed.feature_names)
        if unknown and not self._inherited:
            raise FedmooError(f"its feature {min(unknown)!r} was not known when the run began")
        dataset = conformed(self.dataset, agreed)
        client = client_of(dataset, self._shard, self._objective)
        number = agreement.names.index(self.config.name)
        return HostData(dataset, {number: client}, np.empty(0, np.int64))

    def _check_objective(self, task: Task) -> None:
        """There is no model yet, so it must take one of the shapes that a classifier may return."""
        counts = self.dataset.label_counts(self._shard.train)
        counts = np.pad(counts, (0, max(0, 2 - len(counts))))
        objective = build_objective(self._objective, task, counts, "objective")
        if objective == task.loss or not task.schema.class_names:
            return None
        errors = []
        for shape in ((2, task.outputs), *([(2, 1), (2,)] if task.outputs == 2 else [])):
            try:
                with blaming("objective", self._objective, "focal:2"):
                    return check_objective(objective, torch.full(shape, 0.5), task.trial_targets(2))
            except SettingError as error:
                errors.append(error)
        raise errors[0]

    def _spread(self) -> list[float]:
        """A dataset gives a constant feature a deviation of 1, which would distort the pool's."""
        std, x = self.dataset.std.copy(), self.dataset.x_train
        if self._has_own_scaling and isinstance(x, np.ndarray):
            for channel in np.flatnonzero(std == 1):
                if np.ptp(x[..., channel]) == 0:
                    std[channel] = 0
        return list(map(float, std))


def _load_own(
    settings: DataSettings, config: SiteConfig, discreet: bool, has_joined: bool
) -> Dataset:
    """`data-path` is a path, a function, or the `path` of the run's function."""
    name, path = config.data_path, ""
    if not names_function(name):
        if names_function(settings.dataset) and own.takes_path(settings.dataset):
            name, path = settings.dataset, name
        else:
            try:
                locate_dataset(name)
            except SettingError:
                problem = f"there is no {Path(name).absolute()}"
                raise SettingError("data-path", name, problem, "/data/ward.csv") from None
    options = replace(
        settings.options,
        text_column=config.text_column or settings.options.text_column,
        drop_columns=config.drop_columns or settings.options.drop_columns,
        pretrained=model_at(config, settings.options.pretrained),
    )
    label_column = config.label_column or settings.label_column
    key = hashlib.sha256(ascii((config.name, name, path, label_column, options)).encode())
    memo = own.Memo(locations.cache() / "labels" / key.hexdigest()[:24], has_joined)
    try:
        dataset = load_dataset(
            name, path, label_column=label_column, allow_one_class=True, options=options, memo=memo
        )
    except FedmooError as error:
        if isinstance(error, SettingError) and error.args[0] == "model":
            raise
        problem = error.args[2] if isinstance(error, SettingError) else str(error)
        if discreet:
            logging.getLogger("fedmoo").error("%s", error)
            problem = _UNREADABLE
        raise SettingError("data-path", config.data_path, problem, "/data/ward.csv") from None
    if dataset.guess and not has_joined:
        tell_once(f"Note on {dataset.name}: its inputs are {dataset.guess}.")
    return _with_discreet_errors(dataset) if discreet else dataset


def _with_discreet_errors(dataset: Dataset) -> Dataset:
    """Lazy samples are read, and may fail, at any time."""
    train, test = dataset.x_train, dataset.x_test
    if not (isinstance(train, LazySamples) and isinstance(test, LazySamples)):
        return dataset

    def reader(items: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            x, y = train.reader(items, seed)
            kind = dataset.schema.target_kind
            return x, y if kind == "class" else target_array("the targets", y, kind)
        except FedmooError as error:
            logging.getLogger("fedmoo").error("%s", error)
            raise FedmooError(f"a sample {_UNREADABLE}") from None

    return replace(
        dataset, x_train=replace(train, reader=reader), x_test=replace(test, reader=reader)
    )
