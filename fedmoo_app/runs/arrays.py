"""`x=`, `y=` and `clients=`: data that the caller holds in memory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.clients.federation import DataSettings, Federation
from fedmoo_app.data.clients.partitions import SiteRule, site_rule
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.inputs import as_array
from fedmoo_app.settings import Settings
from fedmoo_app.tasks.keys import FINE_TUNED

NAME = "arrays"


@dataclass(frozen=True)
class Arrays:
    x: ArrayLike
    y: ArrayLike
    clients: ArrayLike | None

    @classmethod
    def given(
        cls,
        x: ArrayLike | None,
        y: ArrayLike | None,
        clients: ArrayLike | None,
        config: Mapping[str, object],
    ) -> "Arrays | None":
        if x is None and y is None and clients is None:
            return None
        if x is None or y is None or "dataset" in config:
            raise FedmooError("Give either both x and y, or dataset.")
        if config.get("task") in FINE_TUNED:
            x, y = _as_texts(x), _as_texts(y)
        if isinstance(clients, int):
            raise FedmooError("clients names each sample's client; their number is num_partitions.")
        return cls(
            _plain("x", x), _plain("y", y), None if clients is None else _plain("clients", clients)
        )

    def adjusted(self, settings: Settings) -> Settings:
        is_by_site = site_rule(settings.partition) == SiteRule("")
        if self.clients is None and site_rule(settings.partition):
            raise SettingError("partition", settings.partition, "needs clients= beside x", "iid")
        if self.clients is not None and "partition" in settings.model_fields_set and not is_by_site:
            problem = "would deal out samples that clients= has dealt already"
            raise SettingError("partition", settings.partition, problem, "site")
        settings = settings.replaced(dataset=NAME)
        return settings if self.clients is None else settings.replaced(partition="site")

    def federation(self, settings: Settings) -> Federation:
        """As for a file without a test split, a fifth is held out."""
        # Late, as it loads torch, and Flower is to start first.
        from fedmoo_app.runs.federations import simulated

        return simulated(settings, load=self._dataset)

    def _dataset(self, data: DataSettings) -> Dataset:
        dataset = make_dataset(
            NAME,
            self.x,
            self.y,
            allow_one_class=data.inherited is not None or data.options.is_private,
            options=data.options,
            clients=self.clients,
        )
        for note in dataset.notes:
            tell_once(f"Note on {NAME}: {note}.")
        return dataset

    def save(self, folder: Path) -> Path:
        """For other processes, which get the same dataset from it."""
        named = {"x": self.x, "y": self.y, "clients": self.clients}
        arrays: dict[str, Any] = {k: v for k, v in named.items() if v is not None}
        np.savez(folder / f"{NAME}.npz", **arrays)
        return folder / f"{NAME}.npz"


def _as_texts(values: ArrayLike) -> ArrayLike:
    """Lists of words, tags or messages differ in length, so they become JSON, as in a table."""
    if not isinstance(values, list | tuple):
        return values
    return [
        json.dumps(each, default=str) if isinstance(each, list | tuple) else each for each in values
    ]


def _plain(role: str, values: ArrayLike) -> np.ndarray:
    """One that an .npz file can hold."""
    array = as_array(role, values)
    return as_array(role, array.tolist()) if array.dtype.kind in "OT" else array
