"""A real site's own data, as one client."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import listed
from fedmoo_app.client.site.data import (
    LackedColumnsError,
    check_classes_may_leave,
    load_own,
    model_at,
    options_at,
    without_dropping,
)
from fedmoo_app.client.site.light import has_table_model
from fedmoo_app.client.site.privacy_budget import SiteBudget
from fedmoo_app.client.site.terms import demands_privacy, is_test_client, scores_sent
from fedmoo_app.data.clients.federation import (
    DataSettings,
    HostData,
    check_inherited,
    client_of,
    with_labels_of,
)
from fedmoo_app.data.clients.partitions import Shard, partition
from fedmoo_app.data.conforming import check_fits, conformed, note_lost_classes
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.sites.agreement import PRESUMED_CLASSES, Agreement
from fedmoo_app.data.sites.disclosure import disclosed, layout_of, without_rare_groups
from fedmoo_app.data.sites.label_codings import is_another_coding
from fedmoo_app.data.tables.respelling import respelt
from fedmoo_app.data.tables.subjects import refuse_subjects_as_clients, rows_per_subject
from fedmoo_app.data.tags import common_tags
from fedmoo_app.privacy.accounting import noise_for_one_step
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.privacy.statistics import Statistics
from fedmoo_app.protocol.protection import UNNOISED_REFUSAL, Terms
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import Answer, Query
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.rows import Objective, is_own_objective

_COST_KEYS = {"price", "bandwidth", "speed", "availability"}
_RECODE = "If they are codings of the same classes, match them with label-map in its node config"


class Site:
    """Its errors may quote its data only if not `discreet`.

    One that `has_joined` the run trusts what it then found in a pass over lazy data.
    `lacked` are the columns that the run drops and the site does not have, as far as known.
    """

    def __init__(
        self,
        settings: DataSettings,
        config: SiteConfig,
        discreet: bool = True,
        has_joined: bool = False,
        lacked: Sequence[str] = (),
    ) -> None:
        self.config, self.lacked = config, tuple(lacked)
        self._discreet, self._has_joined = discreet, has_joined
        self._settings, self._is_private = settings, bool(settings.privacy)
        self.is_test_client = is_test_client(config, settings)
        fixed, is_fixed = settings.inherited, settings.options.is_private
        self.dataset = self._load(fixed.feature_names if fixed and is_fixed else ())
        self.least_rows = max(config.min_category_rows, settings.options.min_category_rows)
        if fixed:
            self.dataset = respelt(self.dataset, fixed, settings.options)
            own = self.dataset if is_fixed else self._with_features_of(fixed)
            own = own if is_fixed else replace(own, schema=self._named(own, fixed))
            if is_fixed and discreet and demands_privacy(config):
                # From refusals, a server could count the rows of any classes that it names.
                own = conformed(own, with_labels_of(own.schema, fixed))
            with _quietly() if discreet and settings.privacy else contextlib.nullcontext():
                label = config.label_column or settings.label_column
                check_inherited(own, replace(settings, label_column=label))
        refuse_subjects_as_clients(self.dataset, settings.privacy)
        self._fills = options_at(config, settings.options).table.missing == "fill"
        (self._shard,) = partition(
            self.dataset,
            "iid",
            1,
            samples_per_client=0 if self.is_test_client else settings.samples_per_client,
            validation_fraction=settings.validation_fraction,
            seed=settings.seed,
            caps_subjects=settings.privacy == "sample",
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
        self._has_own_scaling = not settings.options.pretrained

    def card(self, host: HostSettings, complexity: dict[str, float] | None = None) -> SiteCard:
        counts, digest, model = self.dataset.label_counts(self._shard.train), "", host.model
        schema = self.tried_schema
        is_plain = (model.task, self.objective) == ("classification", "cross-entropy")
        if has_table_model(host, schema) and not is_own_objective(self.objective):
            Objective(self.objective, Features(schema), counts)
        elif not is_plain or ModelName.parse(model.model):
            # Imported only here, as a light site has no torch.
            from fedmoo_app.client.site.trial import tried_base_digest

            model = model.replaced(model=model_at(self.config, model.model))
            tried = np.ones(len(schema.class_names) or 1, np.int64) if self._is_private else counts
            digest = tried_base_digest(model, schema, self.objective, tried)
        scores = scores_sent(self.config, host.terms)
        held_out = len(self._shard.validation), len(self._shard.test)
        return SiteCard(
            **self._disclosed(counts),
            name=self.config.name,
            subject_column=self.dataset.subject_column,
            is_one_subject=self.dataset.clients_are_subjects,
            rows_per_subject=1 if self._is_private else rows_per_subject(self.dataset.subject_test),
            scores=scores,
            held_out=held_out if scores == "all" and not self._is_private else None,
            priority=self.config.priority,
            costs=self.config.model_dump(include=_COST_KEYS, exclude_none=True),
            complexity=complexity if scores == "all" else None,
            base_digest=digest,
        )

    @property
    def tried_schema(self) -> Schema:
        """For trial runs whose outcome the server learns. Under privacy, it depends on no value."""
        own = self.dataset.schema
        if not self._is_private:
            return own
        labels: dict[str, Any] = {"class_names": PRESUMED_CLASSES if own.class_names else ()}
        labels |= {"target_levels": 2 * (own.target_kind == "whole")}
        return self._settings.inherited or Schema(**layout_of(self.dataset) | labels)

    @property
    def validates(self) -> bool:
        return len(self._shard.validation) > 0 and not self.is_test_client

    def answers(self, queries: Sequence[Query], terms: Terms) -> list[Answer]:
        """Noised here under `privacy=sample`. Under `privacy=client`, the server adds the noise."""
        if not self._settings.options.is_private or self._settings.inherited:
            raise FedmooError(UNNOISED_REFUSAL)
        of_clients, answers = terms.privacy == "client", []
        statistics = Statistics(
            self.dataset, [self._shard], of_clients, self.least_rows, leave=of_clients
        )
        for query in queries:
            if not (
                query.noise_multiplier >= noise_for_one_step(terms.epsilon, terms.delta)
                and 0 <= query.delta <= terms.delta
            ):
                raise FedmooError(f"the run's noise is too weak for epsilon={terms.epsilon:g}")
            exact = statistics.exact(query)
            stream = secret_stream(
                terms.privacy_seed, ascii((self.config.name, replace(query, run=""))), 0
            )
            if demands_privacy(self.config):
                subject = ascii((self._settings, self.least_rows, replace(query, run=""), exact))
                budget = SiteBudget(self.config, terms)
                stream = budget.release(query.run, query.noise_multiplier, query.delta, subject)
            own = statistics.without_identifiers(query, exact)
            answers.append(own if of_clients else statistics.noised(query, exact, stream))
            for channel, names in zip(query.channels, answers[-1].names, strict=True):
                if channel.source == "class":
                    check_classes_may_leave(self.config, self._settings, self.dataset, list(names))
        return answers

    def host_data(self, agreement: Agreement) -> HostData:
        dataset = self._under(agreement.data)
        shard = self._shard
        if self.is_test_client:
            shard = Shard(shard.train[:0], np.arange(len(dataset.y_train)), shard.test)
        client = client_of(dataset, shard, self.objective, self._settings.privacy)
        note_lost_classes(self.dataset, dataset)
        if not (self._is_private or self.is_test_client or len(client.shard.train)):
            raise FedmooError("all its classes are too rare to name, here and at the other sites")
        number = agreement.names.index(self.config.name)
        return HostData(dataset, {number: client}, np.empty(0, np.int64), 0, self.least_rows)

    def misfit(self, agreed: Schema, other_classes: Sequence[Sequence[str]] = ()) -> str:
        """Why its data cannot join a run that has begun. No site joins a private one."""
        if self._is_private:
            return ""
        try:
            own = self._with_features_of(agreed)
            # A test client's rows of other classes are left out, and counted.
            labelled = with_labels_of(own.schema, agreed) if self.is_test_client else None
            check_fits(labelled or self._named(own, agreed), agreed)
            is_usable = len(self._under(agreed).usable("train", self._shard.train))
        except FedmooError as error:
            problem, is_of_classes, _ = str(error).partition(". To learn")
            return f"{problem}. {_RECODE}" if is_of_classes else problem
        column = self.config.label_column or self._settings.label_column
        if (
            is_usable
            and not self.is_test_client
            and self._hides_another_coding(own, agreed, other_classes)
        ):
            return (
                f'with the classes that are too rare to name, its labels in column "{column}" look '
                f"like another coding than the other sites'. {_RECODE}. If the difference is real, "
                f'set accept-differences="{self._settings.label_column}"'
            )
        if is_usable:
            return ""
        classes = listed(agreed.class_names, 6)
        problem = f'none of its labels in column "{column}" is among the classes {classes}'
        if self.is_test_client:
            return f"{problem}. {_RECODE}"
        return (
            f"{problem}, and it has too few rows to name its own. {_RECODE}; if not, lower "
            "min-category-rows there"
        )

    def _hides_another_coding(
        self, own: Dataset, agreed: Schema, other_classes: Sequence[Sequence[str]]
    ) -> bool:
        settings = self._settings
        is_accepted = settings.tolerance.accepts(settings.label_column)
        if is_accepted or settings.options.conventions.lenient or self._is_common().all():
            return False
        comparisons = (other_classes, [agreed.class_names])
        return any(is_another_coding(own.class_names, others) for others in comparisons)

    def _load(self, features: tuple[str, ...]) -> Dataset:
        while True:
            settings = without_dropping(self._settings, self.lacked)
            try:
                return load_own(settings, self.config, self._discreet, self._has_joined, features)
            except LackedColumnsError as error:
                self.lacked += error.args

    def _under(self, agreed: Schema) -> Dataset:
        """The site's data under the agreed labels, features and scaling."""
        dataset = self._with_features_of(agreed)
        is_known = {*self._named(dataset, agreed).class_names} <= {*agreed.class_names}
        if not (is_known or self._is_private or self.is_test_client):
            raise FedmooError("it has a class that was not known when the run began")
        if dataset.columns and agreed.feature_names not in ((), dataset.feature_names):
            raise FedmooError("it leaves out a column that the run's model needs")
        return without_rare_groups(conformed(dataset, agreed), self.least_rows)

    def _disclosed(self, counts: NDArray[np.int64]) -> dict[str, Any]:
        if self._is_private:
            public, size = (
                self._settings.inherited,
                client_of(self.dataset, self._shard, "", self._settings.privacy).size,
            )
            fields = (
                public.schema_fields() | {"column_terms": {}} if public else layout_of(self.dataset)
            )
            return fields | {"label_counts": [size], "has_statistics": False}
        fields = disclosed(self.dataset, self._spread(), self.least_rows, self._fills)
        if not self.dataset.class_names:
            return fields | {"label_counts": counts.tolist()}
        is_named = self._is_common()
        return fields | {
            "class_names": tuple(itertools.compress(self.dataset.class_names, is_named)),
            "label_counts": counts[is_named].tolist(),
            "unnamed": int(counts[~is_named].sum()),
        }

    def _is_common(self) -> NDArray[np.bool_]:
        """Whether each class may be named: it has enough rows, or a public schema names it."""
        dataset, public = self.dataset, self._settings.inherited
        is_public = np.isin(dataset.class_names, public.class_names if public else ())
        return np.asarray(
            is_public | (dataset.label_counts(dataset.usable("train")) >= self.least_rows)
        )

    def _named(self, dataset: Dataset, fixed: Schema) -> Schema:
        """Its schema without the rare classes, whose rows it does not use if `fixed` lacks them."""
        if tags := dataset.schema.tag_names:
            common = common_tags(dataset.y_train, tags, self.least_rows)
            return dataset.schema.changed(tag_names=common)
        if not (dataset.class_names and fixed.class_names):
            return dataset.schema
        names = tuple(itertools.compress(dataset.class_names, self._is_common()))
        return dataset.schema.changed(class_names=names or fixed.class_names)

    def _with_features_of(self, fixed: Schema) -> Dataset:
        is_own = fixed.feature_names in ((), self.dataset.feature_names)
        if self.dataset.cells is not None:
            raise FedmooError("it was asked to train before the run's features were chosen")
        own = (
            self.dataset if is_own or not self.dataset.columns else self._load(fixed.feature_names)
        )
        return respelt(own, fixed, self._settings.options)

    def _spread(self) -> list[float]:
        """A dataset gives a constant feature a deviation of 1, which would distort the pool's."""
        std, x = self.dataset.std.copy(), self.dataset.x_train
        if self._has_own_scaling and isinstance(x, np.ndarray):
            for channel in np.flatnonzero(std == 1):
                if np.nanmin(x[..., channel]) == np.nanmax(x[..., channel]):
                    std[channel] = 0
        return list(map(float, std))


def _uses_label_counts(objective: str) -> bool:
    return objective.partition(":")[0].strip().lower() == "class-weighted"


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
