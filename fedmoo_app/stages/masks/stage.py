"""`secure-aggregation`: the server learns only the sum of a round's updates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.codecs import build_codec
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.privacy.graph import LEAST_SUM
from fedmoo_app.privacy.masks import Figures
from fedmoo_app.protocol.exchange import (
    Reply,
    is_quorum,
)
from fedmoo_app.protocol.protection import Keying
from fedmoo_app.server.stage import Stateful
from fedmoo_app.stages.base import Ban, Need, Run, Stage
from fedmoo_app.stages.masks.client import MaskingClient
from fedmoo_app.stages.masks.secure_sum import SecureSum, most_key_bytes
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.update_path import SumsPath, UpdatePath

if TYPE_CHECKING:
    from fedmoo_app.server.model import ServerModel
    from fedmoo_app.server.round import Round


class SecureAggregationKeys(Keys):
    topic = Topic.PRIVACY

    secure_aggregation: bool = key(
        False, "Clients mask their updates, so that the server sees only the sum."
    )


_BANS = {
    Need.SINGLE_UPDATES: "it needs single updates",
    Need.FEEDBACK: "it goes by single clients' updates or losses",
    Need.EARLY_CLOSE: "a late update's mask would have been given away",
    Need.OWN_ENCODING: "masked values need one step for all, as with float32 or an unpaced lattice",
}


class SecureAggregation(Stage):
    name, Config, Client = "masks", SecureAggregationKeys, MaskingClient
    # A channel's key, an offer and the unmasking.
    key_exchanges = 3
    least_cohort = LEAST_SUM

    def __init__(self, run: Run) -> None:
        path, n_sc = run.selector.enrolment.update_path, run.selector.enrolment.n_sc
        if n_sc < LEAST_SUM:
            problem = f"is too few for secure-aggregation, whose sums have {LEAST_SUM} or more"
            raise SettingError("n-sc", n_sc, problem, LEAST_SUM)
        self._run, self._privacy = run, run.stages.get(Privacy)
        self._sum = SecureSum(path, build_codec(run.codec), n_sc == len(run.selector.pool))
        self._keying: dict[int, Keying] = {}

    @classmethod
    def build(cls, config: SecureAggregationKeys, run: Run) -> Self | None:
        return cls(run) if config.secure_aggregation else None

    @classmethod
    def needs(cls, config: SecureAggregationKeys) -> dict[str, Need]:
        return {"secure-aggregation": Need.FIXED_CLIENTS} if config.secure_aggregation else {}

    @classmethod
    def bans(cls, config: SecureAggregationKeys) -> Iterator[Ban]:
        if config.secure_aggregation:
            yield from (Ban(need, "secure-aggregation", why) for need, why in _BANS.items())

    @classmethod
    def usual_bytes(
        cls, config: SecureAggregationKeys, model: ServerModel, path: UpdatePath, n_sc: int
    ) -> int:
        return most_key_bytes(n_sc, path.upload_buffers) if config.secure_aggregation else 0

    def extra_bytes(self) -> int:
        enrolment = self._run.selector.enrolment
        path = enrolment.update_path
        # The cap of sums already allows for their 64 bits.
        return most_key_bytes(enrolment.n_sc, 0 if isinstance(path, SumsPath) else path.buffers)

    def open(self, current: Round) -> None:
        clip = self._privacy.update_clip if self._privacy else 0.0
        self._keying = self._sum.open(current.cohort, clip, current.traffic)
        current.excused = current.cohort.keys() - self._keying.keys()

    def send(self, current: Round) -> None:
        current.request = self._sum.onto(current.request, self._keying)

    def on_reply(self, current: Round, reply: Reply) -> None:
        self._sum.add(reply, current.traffic)

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        """Masked replies bring no single updates. After the last of them, it unmasks their sum."""
        yield from updates
        aggregation, survivors = current.aggregation, self._sum.survivors
        has_quorum = is_quorum(len(survivors), len(current.cohort), self._run.quorum)
        goes_on = current.number < self._run.schedule.num_server_rounds
        if not (total := self._sum.close(current.traffic, has_quorum, goes_on)):
            return
        aggregation.add_sum(Update(total.parameters, total.buffers), survivors)
        means = Figures(*(each / aggregation.weight for each in total.figures))
        self._sum.scale.note(means)
        if self._privacy:
            self._privacy.within = [means.within]
        else:
            aggregation.masked_loss = means.loss

    def checkpointed(self) -> dict[str, Stateful]:
        return {"sum_scale": self._sum.scale}
