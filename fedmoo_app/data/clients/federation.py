"""Who the clients are, and which samples they hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import tell_and_keep, tell_once
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.base.traffic import Link
from fedmoo_app.data.clients.exclusion import without_clients
from fedmoo_app.data.clients.partitions import Shard, is_iid, partition, site_rule
from fedmoo_app.data.conforming import check_fits, check_mostly_fits, conformed, note_lost_classes
from fedmoo_app.data.dataset import Dataset, features_of
from fedmoo_app.data.groups import refused
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import CLASSIFYING, ReadOptions
from fedmoo_app.data.prediction.dataset_shift import refuse_shifted
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.data.sites.disagreements import STRICT, Tolerance, simulated_disagreements
from fedmoo_app.data.sites.disclosure import without_rare_classes
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.data.tables.label_copies import copies_among, copy_warning, private_copy_warnings
from fedmoo_app.data.tables.respelling import respelt
from fedmoo_app.data.tables.subjects import (
    not_for_new_subjects,
    refuse_subjects_as_clients,
    rows_per_subject,
)
from fedmoo_app.records.schema import NoisedSchema, Schema
from fedmoo_app.records.site_cards import SiteCard


@dataclass(frozen=True)
class DataSettings:
    """`held_out` is how many training samples the server keeps to itself.

    `inherited` is the schema of the run that this one starts from, or of `schema_from`, or the one
    that a private run `is_agreed` on. Under `privacy`, no client tells its class counts or schema.
    """

    dataset: str
    data_dir: str
    label_column: str
    partition: str
    num_partitions: int
    samples_per_client: int
    validation_fraction: float
    objectives: str
    priorities: str
    seed: int
    held_out: int
    options: ReadOptions = CLASSIFYING
    init_from: str = ""
    inherited: Schema | None = None
    schema_from: str = ""
    privacy: str = ""
    is_agreed: bool = False
    tolerance: Tolerance = STRICT

    def excluded(self, names: Sequence[str]) -> list[int]:
        """The clients that shape neither the schema nor the overall scores."""
        kept = self.tolerance.compared(names)
        # A run that excludes every client is refused later.
        if self.options.conventions.unfiltered_schema or not len(kept):
            return []
        return sorted({*range(len(names))} - {*kept.tolist()})

    def options_for(self, fixed: Schema | None) -> ReadOptions:
        return replace(self.options, features=fixed.feature_names) if fixed else self.options


@dataclass(frozen=True)
class Roster:
    """What the server knows of each client; a client's number is its row.

    Without classes, or under privacy, `label_counts` has one column: the clients' sizes.
    """

    names: list[str]
    label_counts: NDArray[np.int64]
    priorities: NDArray[np.float64]
    # What real sites say they cost, by client: price, bandwidth, speed, availability.
    declared_costs: Sequence[Mapping[str, float]] = ()
    # The cap on a client's importance.
    ceiling: float = math.inf
    # By client, the samples in classes that it does not name. Empty if there are none.
    unnamed: Sequence[int] = ()
    # The clients that do not report their training losses.
    withholding: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        sizes: NDArray[np.int64] = self.label_counts.sum(axis=1) + np.array(self.unnamed or 0)
        return sizes

    @cached_property
    def importance(self) -> NDArray[np.float64]:
        """A client's weight in the mean of the objectives, before normalising."""
        return (self.sizes * self.priorities).clip(max=self.ceiling)


def most_credible(claims: NDArray[np.int64] | NDArray[np.float64]) -> float:
    """Three times the lower median, which a minority cannot raise by what it claims."""
    return 3 * float(np.sort(claims)[(len(claims) - 1) // 2])


@dataclass(frozen=True)
class ClientData:
    """`size` is the public number of its training samples, which counts unused ones too.

    Under `privacy=sample`, it is that of its subjects.
    """

    shard: Shard
    objective: str
    label_counts: NDArray[np.int64]
    size: int


@dataclass(frozen=True)
class HostData:
    """The data that one host has: a whole simulation, or one site's own."""

    dataset: Dataset
    clients: Mapping[int, ClientData]
    held_out: NDArray[np.int64]
    rows_of_unknown_classes: int = 0
    # The `min-category-rows` that holds here.
    least_rows: int = 0


@dataclass(frozen=True)
class Federation:
    """What the server knows. With real sites it has no samples, and `data` is None."""

    name: str
    schema: Schema
    roster: Roster
    data: HostData | None = None
    # Real sites' own complexity scores, by client; None where a site gave none.
    site_complexities: Sequence[Mapping[str, float] | None] = ()
    # Whether the clients are known to hold the same mix of classes.
    iid: bool = False
    # Real sites' digests of their copies of a pretrained model, by client.
    base_digests: Sequence[str] = ()
    # Whole sentences, on sites whose data disagree.
    warnings: Sequence[str] = ()
    # Real sites' means and standard deviations of targets that are no classes, by client.
    target_moments: Sequence[tuple[Sequence[float], Sequence[float]]] = ()
    # Real sites' cards, by client. The last `late` of them joined after the schema was fixed.
    cards: Sequence[SiteCard] = ()
    late: int = 0
    # False if it is known that no real site sends validation scores.
    validates: bool = True
    # Where `schema` came from noised statistics.
    noised: NoisedSchema | None = None
    # The clients' subject columns, "" for those whose rows are independent.
    subject_columns: frozenset[str] = frozenset({""})
    # The test samples' design effect, by which the effective sample size is smaller.
    rows_per_subject: float = 1.0
    # Of real sites that have been greeted.
    link: Link | None = None


def load_simulated(settings: DataSettings) -> Dataset:
    sites = site_rule(settings.partition)
    return load_dataset(
        settings.dataset,
        settings.data_dir,
        label_column=settings.label_column,
        site_column=sites.column if sites else "",
        site_folders=sites is not None and not sites.column,
        allow_one_class=settings.inherited is not None or settings.options.is_private,
        options=settings.options_for(settings.inherited),
    )


def simulate(settings: DataSettings, dataset: Dataset | None = None) -> Federation:
    """Split one dataset among clients. Every process derives the same split from the settings."""
    dataset = dealt = dataset or load_simulated(settings)
    unused = len(dataset.unused_train) + len(dataset.unused_test)
    if settings.inherited:
        dataset = respelt(dataset, settings.inherited, settings.options)
        check_inherited(dataset, settings)
        dataset = conformed(dataset, settings.inherited)
        # A private run's statistics came from a partition by the data's own classes, so keep it.
        dealt = dealt if settings.options.is_private else dataset
    elif not (settings.options.is_private or settings.options.conventions.unfiltered_schema):
        dataset = without_rare_classes(dataset, settings.options.min_category_rows)
    note_lost_classes(dealt, dataset)
    unknown = len(dataset.unused_train) + len(dataset.unused_test) - unused
    if not len(dataset.usable("test")):
        raise FedmooError(f"No test sample of {dataset.name} has a target that the model knows.")
    for column, keys in dataset.groups("train", np.arange(len(dataset.y_train))).items():
        if np.count_nonzero(np.unique(keys)) < 2:
            raise refused(column, "has fewer than two groups in the training data")
    reserved = settings.held_out
    if reserved > len(dataset.y_train) // 2:
        problem = f"is more than half of the {len(dataset.y_train)} training samples"
        raise SettingError("reference-samples", reserved, problem, len(dataset.y_train) // 10 or 1)
    split = partition(
        dealt,
        settings.partition,
        settings.num_partitions,
        samples_per_client=settings.samples_per_client,
        validation_fraction=settings.validation_fraction,
        seed=settings.seed,
        reserved=reserved,
        caps_subjects=settings.privacy == "sample",
    )
    count = len(split.shards)
    names = list(dataset.site_names) or [str(number) for number in range(count)]
    objectives = _per_client("objectives", settings.objectives, count, "cross-entropy/focal:2")
    priorities = _per_client("priorities", settings.priorities, count, "2/1")
    clients = {
        number: client_of(dataset, shard, objectives[number], settings.privacy)
        for number, shard in enumerate(split.shards)
    }
    counts = np.stack([client.label_counts for client in clients.values()])
    if settings.privacy:
        counts = np.array([[client.size] for client in clients.values()])
    elif not counts.any(axis=1).all():
        problem = "leaves a client only classes that are too rare to name"
        raise SettingError("min-category-rows", settings.options.min_category_rows, problem, 0)
    roster = Roster(
        names=names,
        label_counts=counts,
        priorities=np.array([parse_priority("priorities", text) for text in priorities]),
    )
    if excluded := settings.excluded(names):
        dataset = without_clients(
            dataset, split.shards, excluded, settings.options, bool(settings.inherited)
        )
    data = HostData(
        dataset,
        clients,
        dataset.usable("train", split.reserved),
        unknown,
        settings.options.min_category_rows,
    )
    # Clients that are subjects differ naturally, and their rows come from a single source.
    refuses = not (settings.options.conventions.lenient or dataset.clients_are_subjects)
    warnings = (
        simulated_disagreements(dealt, settings.tolerance, refuses) if dealt.cells is None else []
    )
    if settings.privacy:
        # They quote the data, so they are for the terminal alone.
        warnings += private_copy_warnings(dataset, settings.options)
        while warnings:
            tell_once(f"Warning: {warnings.pop(0)}")
    warnings += [copy_warning(*each) for each in copies_among(dataset.columns).items()]
    if dataset.clients_are_subjects:
        refuse_subjects_as_clients(dataset, settings.privacy)
        warnings.append(not_for_new_subjects("Each client's", dataset.subject_column))
    return Federation(
        dataset.name,
        dataset.schema,
        roster,
        data,
        iid=is_iid(settings.partition),
        warnings=warnings,
        subject_columns=frozenset({dataset.subject_column}),
        rows_per_subject=rows_per_subject(dataset.subject_test),
    )


def check_inherited(dataset: Dataset, settings: DataSettings) -> None:
    assert settings.inherited is not None
    if settings.is_agreed:
        return
    key = "schema-from" if settings.schema_from else "init-from"
    _refuse_input_as_label(dataset, settings, key)
    try:
        if settings.options.is_private:
            check_mostly_fits(dataset, settings.inherited)
        else:
            check_fits(dataset.schema, settings.inherited)
        if not (settings.privacy or settings.options.conventions.lenient):
            refuse_shifted(dataset, settings.inherited, settings.tolerance.accept_differences)
    except FedmooError as error:
        value, problem = settings.schema_from or settings.init_from, str(error).rstrip(".")
        if settings.schema_from:
            problem = problem.partition(". To learn other")[0]
        raise SettingError(key, value, problem, "") from None
    own = {*dataset.feature_names, *features_of(dataset.columns)}
    known = settings.inherited.feature_names
    known += tuple(map(column_of, known)) if settings.options.is_private else ()
    if unused := sorted(own - set(known)):
        tell_and_keep(f"the model of {key} has no use for {listed(unused)}")


def _refuse_input_as_label(dataset: Dataset, settings: DataSettings, key: str) -> None:
    """It goes by a table's header alone, so it is safe under privacy."""
    if not (settings.inherited and dataset.columns) or settings.options.conventions.lenient:
        return
    labels = {*Columns(settings.label_column).label_names} - {each.name for each in dataset.columns}
    inputs = {column_of(name) for name in settings.inherited.feature_names}
    if both := sorted(label for label in labels if label.replace("=", "_") in inputs):
        problem = (
            f'"{both[0]}" is an input of its model, so that column cannot also be the '
            f"label. Choose another label-column, or leave out {key}"
        )
        raise SettingError(key, settings.schema_from or settings.init_from, problem, "")


def client_of(dataset: Dataset, shard: Shard, objective: str, privacy: str = "") -> ClientData:
    train, validation = (dataset.usable("train", rows) for rows in (shard.train, shard.validation))
    usable = Shard(train, validation, dataset.usable("test", shard.test))
    size = dataset.subject_count(shard.train) if privacy == "sample" else len(shard.train)
    return ClientData(usable, objective, dataset.label_counts(train), size)


def parse_priority(key: str, text: str) -> float:
    priority = finite_number(text)
    if priority is None or not 1e-9 <= priority <= 1e9:
        raise SettingError(key, text, "a priority is a number from 1e-9 to 1e9", "2")
    return priority


def _per_client(key: str, text: str, clients: int, example: str) -> list[str]:
    """Entries between slashes, repeated in turn over the clients."""
    entries = [entry.strip() for entry in text.split("/")]
    if len(entries) > clients:
        problem = f"has {len(entries)} entries for {clients} clients (num-partitions)"
        raise SettingError(key, text, problem, example)
    return [entries[client % len(entries)] for client in range(clients)]
