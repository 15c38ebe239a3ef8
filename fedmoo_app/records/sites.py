"""The sites' cards in the run folder, so that a run can resume while a site is away."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.sites import SiteCard

FILE = "sites.json"


class _Register(BaseModel):
    format: Literal[1]
    sites: list[SiteCard]


def write_register(folder: Path, cards: Iterable[SiteCard]) -> None:
    """Once a run, as its sites never change."""
    path, partial = folder / FILE, folder / f"{FILE}.partial"
    if path.exists():
        return
    register = _Register(format=1, sites=sorted(cards, key=lambda card: card.name))
    try:
        partial.write_text(register.model_dump_json() + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise FedmooError(f"Cannot write {path}: {error.strerror}") from None


def read_register(folder: Path) -> dict[str, SiteCard]:
    path = folder / FILE
    try:
        return {card.name: card for card in _Register.model_validate_json(path.read_bytes()).sites}
    except FileNotFoundError:
        return {}
    except (OSError, ValidationError):
        raise FedmooError(
            f"{path} is unreadable, or of another release. Delete it to resume with every site "
            "present."
        ) from None
