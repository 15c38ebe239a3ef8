"""A real site's own data, as one client."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.client.site_data import load_own, model_at, options_at
from fedmoo_app.data.agreement import Agreement
from fedmoo_app.data.conforming import check_fits, conformed
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.disclosure import disclosed, without_rare_groups
from fedmoo_app.data.federation import DataSettings, HostData, check_inherited, client_of
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.partitions import partition
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.records.site_config import SiteConfig

_COST_KEYS = {"price", "bandwidth", "speed", "availability"}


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
        self.config, self._load = config, partial(load_own, settings, config, discreet, has_joined)
        self.dataset = self._load()
        if settings.inherited:
            with _quietly() if discreet and settings.privacy else contextlib.nullcontext():
                check_inherited(self._with_features_of(settings.inherited), settings)
        self.least_rows = max(config.min_category_rows, settings.options.min_category_rows)
        self._fills = options_at(config, settings.options).table.missing == "fill"
        (self._shard,) = partition(
            self.dataset,
            "iid",
            1,
            samples_per_client=settings.samples_per_client,
            validation_fraction=settings.validation_fraction,
            seed=settings.seed,
        ).shards
        self.objective = config.objective or settings.objectives
        if not config.objective and "/" in settings.objectives:
            problem = "lists are for simulated clients; a site sets `objective` in its node config"
            raise SettingError("objectives", settings.objectives, problem, "cross-entropy")
        if "/" in settings.priorities:
            problem = "lists are for simulated clients; a site sets `priority` in its node config"
            raise SettingError("priorities", settings.priorities, problem, "1")
        if settings.privacy == "sample" and _uses_label_counts(self.objective):
            problem = "lets one sample change the others' weights, which privacy=sample forbids"
            raise SettingError("objective", self.objective, problem, "focal:2")
        self._is_private, self._public = bool(settings.privacy), settings.inherited
        self._has_own_scaling = not settings.options.pretrained

    def card(self, model: ModelSettings, complexity: dict[str, float] | None = None) -> SiteCard:
        counts, digest = self.dataset.label_counts(self._shard.train), ""
        is_plain = (model.task, self.objective) == ("classification", "cross-entropy")
        if not is_plain or ModelName.parse(model.model):
            # Late, as a light site has no torch.
            from fedmoo_app.client.site_trial import tried_base_digest

            model = replace(model, model=model_at(self.config, model.model))
            digest = tried_base_digest(model, self.dataset.schema, self.objective, counts)
        return SiteCard(
            **self._disclosed(),
            name=self.config.name,
            label_counts=[int(counts.sum())] if self._is_private else counts.tolist(),
            priority=self.config.priority,
            costs=self.config.model_dump(include=_COST_KEYS, exclude_none=True),
            complexity=complexity,
            base_digest=digest,
        )

    @property
    def validates(self) -> bool:
        return len(self._shard.validation) > 0

    def host_data(self, agreement: Agreement) -> HostData:
        dataset = self._under(agreement.data)
        client = client_of(dataset, self._shard, self.objective)
        number = agreement.names.index(self.config.name)
        return HostData(dataset, {number: client}, np.empty(0, np.int64))

    def misfit(self, agreed: Schema) -> str:
        """Why its data cannot join a run that has begun, if so."""
        try:
            check_fits(self._with_features_of(agreed).schema, agreed)
            self._under(agreed)
        except FedmooError as error:
            return "they differ" if self._is_private else str(error).partition(". To learn")[0]
        return ""

    def _under(self, agreed: Schema) -> Dataset:
        """The site's data under the agreed labels, features and scaling."""
        if set(self.dataset.class_names) - set(agreed.class_names):
            raise FedmooError("it has a class that was not known when the run began")
        dataset = self._with_features_of(agreed)
        if dataset.columns and agreed.feature_names not in ((), dataset.feature_names):
            raise FedmooError("it leaves out a column that the run's model needs")
        return without_rare_groups(conformed(dataset, agreed), self.least_rows)

    def _disclosed(self) -> dict[str, Any]:
        if self._is_private and self._public:
            return self._public.schema_fields() | {"column_terms": {}}
        return disclosed(self.dataset, self._spread(), self.least_rows, self._fills)

    def _with_features_of(self, fixed: Schema) -> Dataset:
        is_own = fixed.feature_names in ((), self.dataset.feature_names)
        return (
            self.dataset if is_own or not self.dataset.columns else self._load(fixed.feature_names)
        )

    def _spread(self) -> list[float]:
        """A dataset gives a constant feature a deviation of 1, which would distort the pool's."""
        std, x = self.dataset.std.copy(), self.dataset.x_train
        if self._has_own_scaling and isinstance(x, np.ndarray):
            for channel in np.flatnonzero(std == 1):
                if np.nanmin(x[..., channel]) == np.nanmax(x[..., channel]):
                    std[channel] = 0
        return list(map(float, std))


def _uses_label_counts(objective: str) -> bool:
    from fedmoo_app.tasks.objectives import uses_label_counts

    return uses_label_counts(objective)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """How the data differ from a public schema may name a rare class."""
    try:
        yield
    except SettingError as error:
        logging.getLogger("fedmoo").error("%s", error)
        raise FedmooError(
            f"its data do not fit the schema of {error.args[0]}; the SuperNode's own log says why"
        ) from None
