"""Partitions a dataset's samples among clients."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.flower_partitioners import NOBODY, FlowerRule
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.data.tables.subjects import numbered, usual_labels
from fedmoo_app.data.targets import strata

_LABELS_EXAMPLE = "labels:2,8/4,9/1,6"
_LARGEST_ALPHA = 1e12  # even shares already; far larger values overflow the gamma draws

_Groups = list[list[str]]


@dataclass(frozen=True, eq=False)
class Shard:
    """A client's samples: `train` and `validation` index x_train, `test` indexes x_test."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Partitioning:
    """One shard a client, and the indices into x_train that only the server gets."""

    shards: list[Shard]
    reserved: np.ndarray


@dataclass(frozen=True)
class SiteRule:
    """A natural partition: by a table's column, or with none by the entries of a folder."""

    column: str


def site_rule(kind: str) -> SiteRule | None:
    rule = _parse(kind)
    return rule if isinstance(rule, SiteRule) else None


def is_iid(kind: str) -> bool:
    return _parse(kind) is None


def partition(
    dataset: Dataset,
    kind: str,
    num_partitions: int,
    *,
    samples_per_client: int,
    validation_fraction: float,
    seed: int,
    reserved: int = 0,
    caps_subjects: bool = False,
) -> Partitioning:
    """Disjoint shards, each with something to train on; the same in every process for a seed.

    Under a natural partition the dataset's sites are the clients, whatever `num_partitions` says.
    """
    rule = _parse(kind)
    if isinstance(rule, SiteRule):
        num_partitions = _site_count(dataset, kind)
    _check_sizes(dataset, num_partitions, samples_per_client, validation_fraction, reserved)
    if len(dataset.subject_train):
        dealt = _of_subjects(dataset, kind, num_partitions, seed, reserved)
        shards = _validated(dataset, dealt.shards, validation_fraction, seed)
        cap = partial(_first_subjects, dataset) if caps_subjects else _first_rows
        return Partitioning([cap(each, samples_per_client) for each in shards], dealt.reserved)
    rng = generator(seed, "partition")
    # The order is shuffled, so that any run of a client's samples is a random subset of them.
    train = rng.permutation(len(dataset.y_train))
    test = generator(seed, "partition-test").permutation(len(dataset.y_test))
    is_spare = np.ones(len(train), dtype=bool)
    if isinstance(rule, SiteRule):
        is_spare = _ranks(dataset.site_train[train]) > 0
    is_reserved = np.zeros_like(is_spare)
    y_train, y_test, classes = _classes(dataset, kind, rule)
    is_reserved[is_spare] = _balanced_mask(y_train[train[is_spare]], reserved)
    kept, train = train[is_reserved], train[~is_reserved]
    labels = (y_train[train], y_test[test])

    least_train = 1
    if rule is None:
        owners = [np.arange(len(y)) % num_partitions for y in labels]
    elif isinstance(rule, SiteRule):
        owners = [dataset.site_train[train], dataset.site_test[test]]
    elif isinstance(rule, FlowerRule):
        owners = [rule.owners(labels[0], num_partitions, seed)]
        owners.append(_mirrored_owners(labels, owners[0], classes))
    elif isinstance(rule, float):
        least_train = 2
        owners = _dirichlet_owners(labels, classes, rule, num_partitions, rng)
        for least in range(1, least_train + 1):
            _top_up(owners[0], num_partitions, least)
    else:
        holders = _holders(dataset, kind, rule, num_partitions)
        owners = [_even_owners(y, holders, num_partitions) for y in labels]
        _check_nobody_is_empty(owners[0], kind, rule, num_partitions)
    if reserved or isinstance(rule, FlowerRule | float):
        # Reserving takes rare classes off the front of the order. These rules deal each class in
        # runs, which leaves a client's samples sorted by class.
        order = generator(seed, "partition-order").permutation(len(train))
        train, owners[0] = train[order], owners[0][order]

    shards = []
    for own, own_test in zip(
        _grouped(train, owners[0], num_partitions),
        _grouped(test, owners[1], num_partitions),
        strict=True,
    ):
        held_out = max(0, min(round(validation_fraction * len(own)), len(own) - least_train))
        trained = len(own) - held_out
        if 0 < samples_per_client < trained:
            held_out, trained = round(held_out * samples_per_client / trained), samples_per_client
        shards.append(Shard(own[:trained], own[len(own) - held_out :], own_test))
    return Partitioning(shards, kept)


def _of_subjects(
    dataset: Dataset, kind: str, clients: int, seed: int, reserved: int
) -> Partitioning:
    """Deals each subject, or each site's part of one, as one sample of its usual class."""
    fields: dict[str, Any] = {}
    numbers = []
    for split, keys in (("train", dataset.subject_train), ("test", dataset.subject_test)):
        y, sites = dataset.split(split)[1], getattr(dataset, f"site_{split}")
        if len(sites):
            keys = np.unique(np.column_stack([sites, keys]), axis=0, return_inverse=True)[1].ravel()
        firsts, usual, own = usual_labels(keys, y if dataset.class_names else np.zeros_like(keys))
        fields[f"y_{split}"] = usual if dataset.class_names else y[firsts]
        fields[f"site_{split}"] = sites[firsts] if len(sites) else sites
        numbers.append(own)
    count = len(fields["y_train"])
    kept = -(-reserved * count // len(dataset.y_train))
    if clients > count - kept:
        problem = (
            f'is more than the {count - kept} subjects in "{dataset.subject_column}" that train, '
            "and each stays with one client unless subject-column=none"
        )
        raise SettingError("num-partitions", clients, problem, max(1, count - kept))
    subjects = replace(dataset, subject_train=numbers[0][:0], **fields)
    dealt = partition(
        subjects,
        kind,
        clients,
        samples_per_client=0,
        validation_fraction=0,
        seed=seed,
        reserved=kept,
    )

    def rows(own: np.ndarray, groups: list[np.ndarray]) -> list[np.ndarray]:
        owners = np.full(own.max() + 1, NOBODY)
        for owner, members in enumerate(groups):
            owners[members] = owner
        order = generator(seed, "partition-rows").permutation(len(own))
        return _grouped(order, owners[own[order]], len(groups))

    *train, spare = rows(numbers[0], [*(each.train for each in dealt.shards), dealt.reserved])
    test = rows(numbers[1], [each.test for each in dealt.shards])
    shards = [Shard(own, own[:0], tested) for own, tested in zip(train, test, strict=True)]
    return Partitioning(shards, spare[:reserved])


def _validated(dataset: Dataset, shards: list[Shard], fraction: float, seed: int) -> list[Shard]:
    """Subjects are drawn once for all clients, since one may be at several sites."""
    numbers = numbered(dataset.subject_train)[1]
    order = generator(seed, "partition-validation").permutation(numbers.max() + 1)
    is_drawn = order < math.ceil(fraction * len(order) - 0.25)
    for shard in shards:
        if is_drawn[numbers[shard.train]].all():
            is_drawn[numbers[shard.train[0]]] = False
    validated = []
    for shard in shards:
        is_held = is_drawn[numbers[shard.train]]
        validated.append(Shard(shard.train[~is_held], shard.train[is_held], shard.test))
    return validated


def _first_rows(shard: Shard, most: int) -> Shard:
    if not 0 < most < len(shard.train):
        return shard
    held_out = round(len(shard.validation) * most / len(shard.train))
    return Shard(shard.train[:most], shard.validation[:held_out], shard.test)


def _first_subjects(dataset: Dataset, shard: Shard, most: int) -> Shard:
    """Where subjects are protected, a cap on rows would tell how many rows each one has."""
    numbers = numbered(dataset.subject_train)[1][shard.train]
    is_kept = np.isin(numbers, np.unique(numbers)[: most or None])
    return Shard(shard.train[is_kept], shard.validation, shard.test)


def _parse(kind: str) -> float | _Groups | SiteRule | FlowerRule | None:
    """Nothing for `iid`, alpha for `dirichlet`, groups of class names for `labels`."""
    name, colon, argument = kind.partition(":")
    name = name.strip().lower()
    if name == "iid" and not colon:
        return None
    if name == "site":
        if colon and not argument.strip():
            raise SettingError("partition", kind, "needs a column after the colon", "site:hospital")
        return SiteRule(argument.strip())
    if name == "flwr":
        return FlowerRule.parse(kind, argument)
    if name == "dirichlet":
        try:
            alpha = float(argument)
        except ValueError:
            alpha = math.nan
        if not 0 < alpha < math.inf:
            problem = "needs a finite number above 0 after the colon"
            raise SettingError("partition", kind, problem, "dirichlet:0.5")
        return min(alpha, _LARGEST_ALPHA)
    if name == "labels":
        groups = [[item.strip() for item in group.split(",")] for group in argument.split("/")]
        if not all(all(group) for group in groups):
            problem = 'needs class names, with "," inside a group and "/" between groups'
            raise SettingError("partition", kind, problem, _LABELS_EXAMPLE)
        if any(len(set(group)) < len(group) for group in groups):
            problem = "names a class twice in one group"
            raise SettingError("partition", kind, problem, _LABELS_EXAMPLE)
        return groups
    problem = "is not iid, dirichlet:ALPHA, labels:GROUP/GROUP/..., site, site:COLUMN or flwr:NAME"
    raise SettingError("partition", kind, problem, "dirichlet:0.5")


def _classes(dataset: Dataset, kind: str, rule: object) -> tuple[np.ndarray, np.ndarray, int]:
    """The classes (or strata) of the training and the test samples, and their number."""
    y_train, y_test = dataset.y_train, dataset.y_test
    if dataset.class_names:
        return y_train, y_test, dataset.num_classes
    if not isinstance(rule, float | FlowerRule | list):
        return np.zeros(len(y_train), np.int64), np.zeros(len(y_test), np.int64), 1
    if isinstance(rule, list):
        raise SettingError("partition", kind, "needs a task with classes", "dirichlet:0.5")
    if not y_train.size:
        problem = "needs all targets in memory, and this dataset's are too large"
        raise SettingError("partition", kind, problem, "iid")
    if dataset.schema.tag_names:
        y_train, y_test = y_train.max(axis=1), y_test.max(axis=1)
    train, test = strata(y_train, y_test)
    return train, test, int(max(train.max(), test.max())) + 1


def _site_count(dataset: Dataset, kind: str) -> int:
    if not dataset.site_names:
        raise SettingError("partition", kind, f"{dataset.name} was loaded without sites", "iid")
    sizes = np.bincount(dataset.site_train, minlength=len(dataset.site_names))
    if not sizes.all():
        problem = f'the site "{dataset.site_names[sizes.argmin()]}" has only test samples'
        raise SettingError("partition", kind, problem, "iid")
    return len(sizes)


def _check_sizes(
    dataset: Dataset, clients: int, samples_per_client: int, fraction: float, reserved: int
) -> None:
    total = len(dataset.y_train)
    if samples_per_client < 0:
        raise SettingError("samples-per-client", samples_per_client, "must be 0 or more", 0)
    if not 0 <= fraction < 1:
        raise SettingError("validation-fraction", fraction, "must be at least 0 and below 1", 0.2)
    if not 0 <= reserved < total:
        raise FedmooError(
            f"the server cannot keep {reserved} of the {total} training samples "
            f"of {dataset.name} and leave some for the clients"
        )
    available = total - reserved
    if clients < 1:
        raise SettingError("num-partitions", clients, "must be at least 1", min(10, available))
    most = min(limits.CLIENTS, limits.CELLS // max(1, dataset.num_classes))
    if clients > most:
        raise SettingError("num-partitions", clients, f"is above the limit of {most:,}", 10)
    if clients > available:
        problem = f"is more than the {available} training samples of {dataset.name}"
        if reserved:
            problem += f" that remain after the server keeps {reserved}"
        raise SettingError("num-partitions", clients, problem, min(10, available))


def _ranks(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal keys come before it."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _grouped(values: np.ndarray, keys: np.ndarray, count: int) -> list[np.ndarray]:
    """The values under each key 0..count-1, in their order."""
    order = np.argsort(keys, kind="stable")
    bounds = np.searchsorted(keys[order], np.arange(count + 1)).tolist()
    ordered = values[order]
    return [ordered[bounds[key] : bounds[key + 1]] for key in range(count)]


def _balanced_mask(labels: np.ndarray, count: int) -> np.ndarray:
    """Take from each class in turn; the last sample of a class goes only when no other is left."""
    mask = np.zeros(len(labels), dtype=bool)
    if count:
        ranks = _ranks(labels)
        is_last = ranks == np.bincount(labels)[labels] - 1
        mask[np.lexsort((ranks, is_last))[:count]] = True
    return mask


def _dirichlet_owners(
    labels: tuple[np.ndarray, ...],
    classes: int,
    alpha: float,
    clients: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    owners = [np.empty_like(y) for y in labels]
    members = [_grouped(np.arange(len(y)), y, classes) for y in labels]
    for label in range(classes):
        edges = rng.dirichlet(np.full(clients, alpha)).cumsum()[:-1]
        # Evenly spaced points with a random offset round the shares without favouring a client.
        offset = rng.random()
        for owner, by_class in zip(owners, members, strict=True):
            size = len(by_class[label])
            points = (np.arange(size) + offset) / max(size, 1)
            owner[by_class[label]] = np.searchsorted(edges, points, side="right")
    return owners


def _mirrored_owners(
    labels: tuple[np.ndarray, ...], train_owners: np.ndarray, classes: int
) -> np.ndarray:
    """Deal each class's test samples in the proportions of its training samples."""
    owners = np.full(len(labels[1]), NOBODY)
    members = _grouped(np.arange(len(owners)), labels[1], classes)
    for rows, holders in zip(members, _grouped(train_owners, labels[0], classes), strict=True):
        if len(rows) and len(holders):
            points = (2 * np.arange(len(rows)) + 1) * len(holders) // (2 * len(rows))
            owners[rows] = np.sort(holders)[points]
    return owners


def _top_up(owners: np.ndarray, clients: int, least: int) -> None:
    """Move samples from the largest clients to those below `least`, as far as they reach."""
    shortfall = np.maximum(least - np.bincount(owners, minlength=clients), 0)
    if shortfall.any():
        takers = np.repeat(np.arange(clients), shortfall)
        ranks = _ranks(owners)
        moved = np.argsort(-ranks, kind="stable")[: len(takers)]
        moved = moved[ranks[moved] >= least]
        owners[moved] = takers[: len(moved)]


def _holders(dataset: Dataset, kind: str, groups: _Groups, clients: int) -> list[np.ndarray]:
    """The clients of each class."""
    # "T-shirt/top" is written "T-shirt-top", because "/" and "," separate names.
    known = [name.replace("/", "-").replace(",", "-") for name in dataset.class_names]
    # A number is a class's position, unless that could be mistaken for a name.
    positions = {} if any(map(str.isdecimal, known)) else {str(i): n for i, n in enumerate(known)}
    named = [matched((positions.get(name, name) for name in group), known) for group in groups]
    for name in (name for group in named for name in group):
        if name not in known:
            problem = f'{dataset.name} has no class "{name}"; its classes are {", ".join(known)}'
            raise SettingError("partition", kind, problem, f"labels:{known[0]}/{known[1]}")
    if clients < len(groups):
        problem = f'is fewer than the {len(groups)} groups of partition="{kind}"'
        raise SettingError("num-partitions", clients, problem, len(groups))
    turn = np.arange(clients) % len(groups)
    return [np.flatnonzero(np.array([name in group for group in named])[turn]) for name in known]


def _even_owners(labels: np.ndarray, holders: list[np.ndarray], clients: int) -> np.ndarray:
    owners = np.full(len(labels), NOBODY)
    sizes = np.zeros(clients, dtype=np.int64)
    by_class = _grouped(np.arange(len(labels)), labels, len(holders))
    for members, takers in zip(by_class, holders, strict=True):
        if len(takers):
            smallest_first = takers[np.argsort(sizes[takers], kind="stable")]
            owners[members] = smallest_first[np.arange(len(members)) % len(takers)]
            sizes += np.bincount(owners[members], minlength=clients)
    return owners


def _check_nobody_is_empty(owners: np.ndarray, kind: str, groups: _Groups, clients: int) -> None:
    sizes = np.bincount(owners[owners != NOBODY], minlength=clients)
    if sizes.all():
        return
    client = int(sizes.argmin())
    names = ",".join(groups[client % len(groups)])
    problem = f'leaves client {client} without a training sample of the classes "{names}"'
    if client < len(groups):
        raise SettingError("partition", kind, problem, "iid")
    raise SettingError("num-partitions", clients, problem, len(groups))
