"""Real sites: what each tells the coordinator, and what all agree on before training."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedmoo_app.backends.preflight import check_objective
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import case_clash, tell_once
from fedmoo_app.data.dataset import Dataset, check_pixel_levels, pixel_level
from fedmoo_app.data.federation import Federation, Holding, Roster, client_of
from fedmoo_app.data.loading import load_dataset, locate_dataset
from fedmoo_app.data.partitions import partition
from fedmoo_app.records.settings import Settings

_COST_KEYS = {"price", "bandwidth", "speed", "availability"}
# Settings list sites between commas, and the log prints their names.
_NAME = r"^[^,\x00-\x1f\x7f-\x9f]*$"


class SiteConfig(BaseModel):
    """A SuperNode's `--node-config`."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
    )

    data_path: str = Field(min_length=1, examples=["/data/ward.csv"])
    name: str = Field("", max_length=100, pattern=_NAME, examples=["north"])
    label_column: str = Field("", examples=["label"])
    objective: str = Field("", examples=["focal:2"])
    priority: float = Field(1.0, ge=1e-9, le=1e9, examples=[2])
    price: float | None = Field(None, ge=0, examples=[0.02])
    bandwidth: float | None = Field(None, gt=0, examples=[20])
    speed: float | None = Field(None, gt=0, examples=[500])
    availability: float | None = Field(None, gt=0, le=1, examples=[0.9])


class SiteCard(BaseModel):
    """All that a site discloses before training."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=100, pattern=_NAME)
    input_shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1)
    feature_names: tuple[str, ...] = ()
    class_names: tuple[str, ...]
    label_counts: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(ge=0)], ...]
    priority: float = Field(ge=1e-9, le=1e9)
    costs: dict[str, Annotated[float, Field(ge=0)]]
    complexity: dict[str, float] | None = None

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        channels, classes, features = self.input_shape[0], self.class_names, self.feature_names
        if not len(classes) == len(set(classes)) == len(self.label_counts):
            raise ValueError("needs one count for each class")
        if not any(self.label_counts):
            raise ValueError("has no samples")
        if not len(self.mean) == len(self.std) == channels:
            raise ValueError("needs a mean and a deviation for each channel")
        if features and not (len(features),) == (len(set(features)),) == self.input_shape:
            raise ValueError("needs one name for each feature")
        return self

    def has_same_data(self, other: "SiteCard") -> bool:
        terms = {"priority", "costs", "complexity"}
        return self.model_dump(exclude=terms) == other.model_dump(exclude=terms)


class Agreement(BaseModel):
    """What the coordinator sends back: client numbers, labels, features and input scaling."""

    names: tuple[str, ...]
    class_names: tuple[str, ...]
    feature_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, federation: Federation) -> "Agreement":
        return cls(
            names=tuple(federation.roster.names),
            class_names=federation.class_names,
            feature_names=federation.feature_names,
            mean=federation.mean.tolist(),
            std=federation.std.tolist(),
        )


def expected_sites(settings: Settings) -> tuple[int, list[str]]:
    """How many sites `sites` asks for, and their names if it gives them."""
    text = settings.sites.strip()
    if text.lstrip("-").replace(".", "").isdecimal():
        if not text.isdecimal() or int(text) < 1:
            raise SettingError("sites", settings.sites, "must be 1 or more, or names", "3")
        return int(text), []
    names = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    return len(names), names


def refuse_sites(settings: Settings) -> None:
    if settings.sites.strip():
        problem = "real sites need `fedmoo federation` or `flwr run . CONNECTION`, not a simulation"
        raise SettingError("sites", settings.sites, problem, "")


def is_site(node_config: Mapping[str, object]) -> bool:
    """Any key but Flower's own marks a site, so that a misspelt `data-path` is an error."""
    return bool(_own_keys(node_config))


def parse_site_config(node_config: Mapping[str, object]) -> SiteConfig:
    examples = {field.alias: field.examples or [] for field in SiteConfig.model_fields.values()}
    try:
        return SiteConfig.model_validate({**_own_keys(node_config), "name": site_name(node_config)})
    except ValidationError as invalid:
        worst = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = str(worst["loc"][0])
        if key not in examples:
            known = ", ".join(map(str, examples))
            raise FedmooError(f"{key} is no node-config key. The keys are {known}.") from None
        raise SettingError(key, node_config.get(key, ""), worst["msg"], examples[key][0]) from None


def site_name(node_config: Mapping[str, object]) -> str:
    """Known even if the config is invalid, so that the error can name its site."""
    name = str(node_config.get("name", "")).strip()
    return name or Path(str(node_config.get("data-path", ""))).stem or "unnamed"


def _own_keys(node_config: Mapping[str, object]) -> dict[str, object]:
    flower_keys = ("partition-id", "num-partitions")
    return {key: value for key, value in node_config.items() if key not in flower_keys}


class Site:
    """One site's own data, as one client. Its errors may quote them only if not `discreet`."""

    def __init__(self, settings: Settings, config: SiteConfig, discreet: bool = True) -> None:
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
        check_objective("objective", self._objective, label_counts)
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

    def holding(self, agreement: Agreement) -> Holding:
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
            x_train=_aligned(self.dataset.x_train, own, agreed),
            x_test=_aligned(self.dataset.x_test, own, agreed),
            feature_names=agreed,
            y_train=numbers[self.dataset.y_train],
            y_test=numbers[self.dataset.y_test],
            class_names=agreement.class_names,
            mean=np.array(agreement.mean, np.float32),
            std=np.array(agreement.std, np.float32),
        )
        client = client_of(dataset, self._shard, self._objective)
        number = agreement.names.index(self.config.name)
        return Holding(dataset, {number: client}, np.empty(0, np.int64))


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


def _aligned(values: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """The last axis in the agreed order; a category that the site lacks is 0 throughout."""
    if own == agreed:
        return values
    positions = {name: position for position, name in enumerate(agreed)}
    aligned = np.zeros((*values.shape[:-1], len(agreed)), values.dtype)
    aligned[..., [positions[name] for name in own]] = values
    return aligned


def federate(cards: Sequence[SiteCard]) -> Federation:
    """Number the sites by name, unite their classes and features, and pool their scaling."""
    cards = sorted(cards, key=lambda card: card.name)
    _check_compatible(cards)
    class_names = _united([card.class_names for card in cards])
    if len(class_names) < 2:
        raise FedmooError(f"All sites hold only the class {class_names[0]!r}; two are needed.")
    label_counts = np.zeros((len(cards), len(class_names)), np.int64)
    for row, card in zip(label_counts, cards, strict=True):
        row[[class_names.index(name) for name in card.class_names]] = card.label_counts
    roster = Roster(
        names=[card.name for card in cards],
        label_counts=label_counts,
        priorities=np.array([card.priority for card in cards]),
        declared_costs=[card.costs for card in cards],
    )
    features = _united_features(cards)
    for kind, names in (("classes", class_names), ("features", features)):
        for note in case_clash(names, f"among the sites' {kind}"):
            tell_once(f"Note: {note}.")
    means, stds = np.stack(
        [_aligned(np.array([card.mean, card.std]), card.feature_names, features) for card in cards],
        axis=1,
    )
    # Taken about one site's mean, so that a feature that is constant everywhere has no spread.
    mean = means[0] + np.average(means - means[0], axis=0, weights=roster.sizes)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=roster.sizes))
    return Federation(
        name="sites",
        input_shape=(len(features),) if features else cards[0].input_shape,
        class_names=class_names,
        mean=mean.astype(np.float32),
        std=np.where(std > 0, std, 1).astype(np.float32),
        roster=roster,
        site_complexities=[card.complexity for card in cards],
        feature_names=features,
    )


def _check_compatible(cards: Sequence[SiteCard]) -> None:
    name, count = Counter(card.name for card in cards).most_common(1)[0]
    if count > 1:
        raise FedmooError(f"{count} sites are named {name!r}; give each its own `name`.")
    first = cards[0]
    for card in cards[1:]:
        for one, other in ((first, card), (card, first)):
            if extra := _columns(one) - _columns(other):
                raise FedmooError(
                    f"Site {other.name!r} lacks columns that {one.name!r} has: "
                    f"{', '.join(sorted(extra))}. All sites need the same columns, of one kind."
                )
        if not first.feature_names and card.input_shape != first.input_shape:
            raise FedmooError(
                f"Site {first.name!r} has samples of shape {first.input_shape}, "
                f"but {card.name!r} has {card.input_shape}."
            )
    if len(first.input_shape) == 3:
        check_pixel_levels({f"site {c.name!r}": pixel_level(c.mean, c.std) for c in cards})


def _columns(card: SiteCard) -> set[str]:
    parts = (name.partition("=") for name in card.feature_names)
    return {f"{column!r} ({'categories' if equals else 'numbers'})" for column, equals, _ in parts}


def _united_features(cards: Sequence[SiteCard]) -> tuple[str, ...]:
    """The first site's order of columns, each with every site's categories."""
    columns = dict.fromkeys(name.partition("=")[0] for name in cards[0].feature_names)
    rank = {column: number for number, column in enumerate(columns)}
    names = {name for card in cards for name in card.feature_names}
    return tuple(sorted(names, key=lambda name: (rank[name.partition("=")[0]], name)))


def _united(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """A site's own order if it holds every class, else sorted, numbers by value."""
    everything = {name for names in lists for name in names}
    for names in lists:
        if len(names) == len(everything):
            return names
    return tuple(sorted(everything, key=lambda n: (int(n) if n.isdecimal() else np.inf, n)))
