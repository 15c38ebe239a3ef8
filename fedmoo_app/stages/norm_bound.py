"""`norm-bound`: a defence that clips each update on the server."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.norms import length_of
from fedmoo_app.privacy.clipping import shortened
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.stages.base import Ban, Need, Run, Stage
from fedmoo_app.strategies.aggregators.base import Contribution

if TYPE_CHECKING:
    from fedmoo_app.server.round import Round


class NormBoundKeys(Keys):
    topic = Topic.PRIVACY

    norm_bound: Annotated[float, Field(ge=0, le=1e9)] | Literal["median"] = key(
        0.0,
        "The server clips each update to this L2 norm, or to the round's `median` norm. "
        "0 means no clipping.",
        problem='must be "median" or a number from 0 to 1e9',
    )


def defence_ban(defence: str) -> Ban:
    return Ban(Need.HONEST_CLIENTS, defence, "a hostile client could steer it by what it claims")


class NormBound(Stage):
    name, Config = "norm_bound", NormBoundKeys

    def __init__(self, bound: float | Literal["median"]) -> None:
        self._follows_median = isinstance(bound, str)
        self._bound = math.inf if isinstance(bound, str) else bound

    @classmethod
    def build(cls, config: NormBoundKeys, run: Run) -> Self | None:
        return cls(config.norm_bound) if config.norm_bound else None

    @classmethod
    def needs(cls, config: NormBoundKeys) -> dict[str, Need]:
        return {"norm-bound": Need.SINGLE_UPDATES | Need.MODEL_UPDATES} if config.norm_bound else {}

    @classmethod
    def bans(cls, config: NormBoundKeys) -> Iterator[Ban]:
        if config.norm_bound:
            yield defence_ban("norm-bound")

    def open(self, current: Round) -> None:
        current.is_robust = True

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        if self._follows_median and (held := list(updates)):
            self._bound, updates = float(np.median([length_of(u.delta) for u in held])), iter(held)
        for update in updates:
            yield replace(update, delta=shortened(update.delta, self._bound))

    def on_total(self, current: Round, total: Vector) -> Vector:
        # An aggregator may also go by what clients claim, such as their steps.
        return shortened(total, self._bound * max(1, math.fsum(current.cohort.values())))
