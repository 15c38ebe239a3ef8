"""What a report reads: run folders, plans and sweeps."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.records.base import Config, finite_only
from fedmoo_app.records.design_point import DesignPoint
from fedmoo_app.records.plan import Plan, SafePlan
from fedmoo_app.records.point_log import read_log
from fedmoo_app.records.results import Results
from fedmoo_app.records.run_folder import (
    CLIENTS,
    DESCRIPTION,
    MODEL,
    ROUNDS,
    SUMMARY,
    ClientList,
    ModelDescription,
    RoundLine,
    Summary,
    read_rounds,
)
from fedmoo_app.records.site_cards import SiteCard, read_cards
from fedmoo_app.report.metric import ACCURACY, Metric
from fedmoo_app.report.words import joined
from fedmoo_app.settings import all_keys

# A design point, or a finished run in the same shape.
Point = Mapping[str, Any]
# These say where and how a run was made, not what it is.
LOCAL_KEYS = tuple(name for name, key in all_keys().items() if key.local)
_KINDS = "a run's folder, a sweep's .jsonl file or the output of `fedmoo plan --json`"


@dataclass(frozen=True)
class Run:
    """One that was killed, or still goes on, has no summary."""

    name: str
    summary: Summary | None
    roster: ClientList | None
    rounds: list[RoundLine]
    cards: tuple[SiteCard, ...] = ()
    # Empty where nothing in an older folder tells.
    input_kind: str = ""

    @property
    def config(self) -> Config:
        return self.summary.config if self.summary else {}

    @property
    def dataset(self) -> str:
        return self.roster.dataset if self.roster else str(self.config.get("dataset", ""))

    @property
    def is_only_described(self) -> bool:
        return self.config.get("num-server-rounds") == 0

    @property
    def has_classes(self) -> bool:
        # A private run's list of clients has no classes.
        if self.roster and not self.config.get("privacy"):
            return bool(self.roster.class_names)
        return self.config.get("task", "classification") == "classification"

    @property
    def hides_cohorts(self) -> bool:
        return bool(self.config.get("privacy")) and not any(each.cohort for each in self.rounds)

    @property
    def has_sites(self) -> bool:
        return self.roster.sites if self.roster else bool(self.cards)

    @property
    def data_name(self) -> str:
        """All runs on real sites have one `dataset`, whichever sites came."""
        if not (self.roster and self.has_sites):
            return self.dataset
        return "sites " + joined(sorted(each.name for each in self.roster.clients), 4)

    @property
    def metric(self) -> Metric:
        said = self.summary or self.roster
        return Metric(said.metric, said.higher_is_better) if said else ACCURACY

    @property
    def client_metric(self) -> Metric:
        scored: list[Summary | RoundLine] = [
            *([self.summary] if self.summary else []),
            *self.rounds,
        ]
        found = (scores for each in scored for scores in (each.test, each.validation) if scores)
        return self.metric.for_clients(scores.model_dump() for scores in found)

    def worst_client(self) -> tuple[str, float] | None:
        """Its name and test score in `client_metric`, unless too few clients have one."""
        metric, clients = self.client_metric, self.summary.clients if self.summary else {}
        scores = {n: v for n, own in clients.items() if (v := metric.of(own.test)) is not None}
        if not self.summary or len(scores) < max(2, self.summary.n_ac / 2):
            return None
        return max(scores.items(), key=lambda each: metric.badness(each[1]))

    def as_point(self) -> Point | None:
        """A finished run, in the shape of a design point."""
        if not (self.summary and self.summary.test):
            return None
        config, clients = self.summary.config, self.roster.clients if self.roster else []
        samples = sum(sum(client.label_counts) for client in clients)
        return {
            **self.summary.model_dump(include=set(Results.model_fields)),
            "dataset": self.dataset,
            "seed": config.get("seed"),
            "samples_per_client": samples / max(1, len(clients)),
            "partitions": len(clients),
            "settings": {key: value for key, value in config.items() if key not in LOCAL_KEYS},
        }


@dataclass(frozen=True)
class Sweep:
    name: str
    points: list[Point]


Source = Run | Sweep | Plan | SafePlan


def read_source(path: Path) -> Source:
    with reading(path):
        if path.is_dir():
            return read_run(path)
        if path.is_file() and path.name in (SUMMARY, ROUNDS):
            return read_run(path.parent)
        with path.open("rb") as file:
            opening = file.readline(10_000)
        is_sweep = path.suffix == ".jsonl" or (
            b'"settings"' in opening and b'"chosen"' not in opening
        )
        return _read_sweep(path) if is_sweep else _read_plan(path)


def read_run(folder: Path) -> Run:
    if not (folder / ROUNDS).is_file():
        raise FedmooError(f"{folder} has no {ROUNDS}. Give {_KINDS}.")
    rounds = list(read_rounds(folder))
    summary = Summary.load(folder / SUMMARY) if (folder / SUMMARY).exists() else None
    # A stop may cut one round short. More are from a resumed run, which outgrew this summary.
    if summary and len(rounds) > summary.rounds + 1:
        summary = None
    roster = ClientList.load(folder / CLIENTS) if (folder / CLIENTS).exists() else None
    cards: tuple[SiteCard, ...] = ()
    # The page says less without them, which is better than no page.
    with contextlib.suppress(FedmooError):
        cards = tuple(read_cards(folder).values())
    kind = (roster and roster.input_kind) or (cards[0].input_kind if cards else _saved_kind(folder))
    return Run(folder.resolve().name, summary, roster, rounds, cards, kind)


def _saved_kind(folder: Path) -> str:
    try:
        with safe_open(folder / MODEL, "np") as tensors:
            text = (tensors.metadata() or {}).get(DESCRIPTION, "")
        return ModelDescription.loads(text, MODEL).input_kind
    except (OSError, SafetensorError, FedmooError):
        return ""


def _read_sweep(path: Path) -> Sweep:
    points = [
        finite_only(DesignPoint.parse(point, f"{path}, point {number},").model_dump())
        for number, point in enumerate(read_log(path), start=1)
    ]
    if not points:
        raise FedmooError(f"{path} holds no design points.")
    return Sweep(path.stem, points)


def _read_plan(path: Path) -> Plan | SafePlan:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if isinstance(stored, dict) and "front" in stored:
        return Plan.parse(stored, path)
    if isinstance(stored, dict) and {"chosen", "reason"} <= stored.keys():
        return SafePlan.parse(stored, path)
    raise FedmooError(f"{path} is not {_KINDS}.")
