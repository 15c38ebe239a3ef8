"""The sites' cards. A run's folder keeps them, so that it can resume while a site is away."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.text import listed
from fedmoo_app.records.base import Versioned
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_config import SITE_NAME

SITES = "sites.json"

# Exact scores of all its samples or of its test samples, noised ones of those, or none.
ScoresSent = Literal["all", "test", "noised", "none"]
# They say nothing of a site's samples, or may change between the parts of a run.
_Count = Annotated[int, Field(ge=0, lt=2**40)]
_TERMS = ("priority", "costs", "complexity", "scores", "held_out")


class SiteCard(Schema):
    """All that a site discloses before training.

    Without classes, or under privacy, it has one count: its size. Under privacy it does not have
    `statistics`: its schema is the run's, or has only the layout of the data.
    """

    needs_class_names: ClassVar[bool] = False

    name: str = Field(min_length=1, max_length=100, pattern=SITE_NAME)
    label_counts: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...]
    # Its training samples in classes that are too rare to name.
    unnamed: int = Field(0, ge=0, lt=2**40)
    has_statistics: bool = True
    # It `is_one_subject` if all its rows are of one. Under privacy it tells no `rows_per_subject`.
    subject_column: str = ""
    is_one_subject: bool = False
    rows_per_subject: float = Field(1.0, ge=1, le=1e9)
    # Those that it sends in this run.
    scores: ScoresSent = "all"
    # Its validation and test samples, if it sends all scores without privacy.
    held_out: tuple[_Count, _Count] | None = None
    priority: float = Field(ge=1e-9, le=1e9)
    costs: dict[str, Annotated[float, Field(ge=0)]]
    complexity: dict[str, float] | None = None
    # Of its copy of a pretrained model.
    base_digest: str = ""
    # A table's columns that have no features here: "withheld" by the site, "unused" for too many
    # or too rare values, or "empty". Those that it has "cleared" itself have. None in format 1.
    column_terms: dict[str, Literal["unused", "withheld", "empty", "cleared"]] | None = None
    # The columns that repeat its label.
    label_copies: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        classes = self.class_names
        if len(set(classes)) < len(classes) or len(self.label_counts) not in (len(classes), 1):
            raise ValueError("needs one count for each class")
        if not self.size:
            raise ValueError("has no samples")
        return self

    @property
    def size(self) -> int:
        return sum(self.label_counts) + self.unnamed

    def has_same_data(self, other: "SiteCard") -> bool:
        """`other` is the card of the run's start. One of format 1 disclosed more of a table."""
        if not self.has_statistics:
            return self.size == other.size
        terms = set(_TERMS)
        if self.unnamed > other.unnamed:
            # Before format 3, a card named every class.
            terms |= {"class_names", "label_counts", "unnamed"}
            own, first = (
                set(zip(c.class_names, c.label_counts, strict=False)) for c in (self, other)
            )
            if not (own <= first and self.size == other.size):
                return False
        if other.column_terms is None:
            terms |= {"column_terms"}
        if other.column_terms is None and self.feature_names:
            terms |= {"feature_names", "input_shape", "mean", "std"}
            mine, theirs = (dict(zip(c.feature_names, c.mean, strict=False)) for c in (self, other))
            if {mine[name] == theirs[name] for name in mine.keys() & theirs.keys()} != {True}:
                return False
        return self.model_dump(exclude=terms) == other.model_dump(exclude=terms)


def as_at_the_start(cards: Iterable[SiteCard], known: Mapping[str, SiteCard]) -> list[SiteCard]:
    """A resumed run keeps the features that it began with."""
    return [
        first.model_copy(update={key: getattr(card, key) for key in _TERMS})
        if (first := known.get(card.name)) and card.has_same_data(first)
        else card
        for card in cards
    ]


@contextlib.contextmanager
def naming_changed(cards: Iterable[SiteCard], known: Mapping[str, SiteCard]) -> Iterator[None]:
    """A checkpoint knows only that some site's data differ. The cards know whose."""
    try:
        yield
    except FedmooError as error:
        changed = [repr(c.name) for c in cards if not c.has_same_data(known.get(c.name, c))]
        if not changed or type(error) is not FedmooError:
            raise
        cause = f"The data of site {listed(changed, 5)} have changed since the run began."
        raise FedmooError(f"{error} {cause}") from None


class SiteList(Versioned):
    format: Literal[1, 2, 3, 4]  # type: ignore[assignment]
    sites: list[SiteCard]


def write_cards(folder: Path, cards: Iterable[SiteCard]) -> None:
    """Those that the folder has already stay as they first were."""
    known, given = read_cards(folder), {card.name: card for card in cards}
    if given.keys() - known.keys():
        sites = [card for _, card in sorted((given | known).items())]
        stored = SiteList(format=4 if sites[0].inputs else 3, sites=sites)
        write_atomically(folder / SITES, f"{stored.model_dump_json()}\n".encode())


def read_cards(folder: Path) -> dict[str, SiteCard]:
    path = folder / SITES
    try:
        return {card.name: card for card in SiteList.model_validate_json(path.read_bytes()).sites}
    except FileNotFoundError:
        return {}
    except (OSError, ValidationError):
        raise FedmooError(
            f"{path} is damaged, or was written by a newer fedmoo. Delete it to resume with "
            "every site present."
        ) from None
