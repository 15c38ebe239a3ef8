"""A run's privacy and secure aggregation, as the rounds meet them."""

import math
from dataclasses import dataclass
from typing import Literal

from fedmoo_app.base.errors import SettingError
from fedmoo_app.codecs import build_codec
from fedmoo_app.data.federation import Federation
from fedmoo_app.privacy.graph import LEAST_SUM
from fedmoo_app.privacy.masks import Figures
from fedmoo_app.protocol.exchange import Request
from fedmoo_app.protocol.protection import Keying, Terms
from fedmoo_app.server.aggregation import Aggregation
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.privacy import Privacy
from fedmoo_app.server.private_selection import Poisson
from fedmoo_app.server.secret_costs import SecretCosts
from fedmoo_app.server.secure_sum import SecureSum
from fedmoo_app.server.stops import is_quorum
from fedmoo_app.server.sum_scale import SumScale
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.strategies.aggregators import Aggregator
from fedmoo_app.strategies.aggregators.optimizers import Momentum
from fedmoo_app.strategies.personalisation import Personalisation
from fedmoo_app.strategies.selectors.base import Cohort, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.tasks.classification import Classification

_BY_CLASS = ("sensitivity", "specificity", "balanced_accuracy")
_RATIOS_OF_COUNTS = {"auc", "average_precision", "f1", "micro_f1"}


@dataclass(frozen=True)
class ProtectionSettings:
    terms: Terms
    clip: float | str
    norm_bound: float | Literal["median"]
    codec: str
    quorum: float
    eval_clients: int | Literal["all"]


def may_act_on_scores(privacy: str, personal: Personalisation | None) -> bool:
    """Even on exact ones, not if they tell of a whole client or of local running statistics."""
    has_statistics = personal is not None and personal.local == "batchnorm"
    return not (privacy == "client" or (privacy and has_statistics))


class Protection:
    """With neither, it changes nothing."""

    def __init__(
        self,
        settings: ProtectionSettings,
        model: ServerModel,
        selector: Selector,
        federation: Federation,
        aggregator: Aggregator,
    ) -> None:
        self.terms = terms = settings.terms
        self.norm_bound, self._quorum = settings.norm_bound, settings.quorum
        self._pool, self._n_sc = selector.pool, selector.enrolment.n_sc
        self.privacy: Privacy | None = None
        if terms.privacy:
            momentum = aggregator.beta if isinstance(aggregator, Momentum) else 0.0
            self.privacy = Privacy(terms, settings.clip, selector, model, federation, momentum)
            if settings.eval_clients != 0 and isinstance(model.task, Classification):
                self.privacy.set_aside_for_scores(federation.cards)
        self.secret_costs = SecretCosts(selector) if isinstance(selector, Poisson) else None
        self.secure: SecureSum | None = None
        self._least, self._keying = 1, dict[int, Keying]()
        if terms.secure_aggregation:
            if self._n_sc < LEAST_SUM:
                problem = f"is too few for secure-aggregation, whose sums have {LEAST_SUM} or more"
                raise SettingError("n-sc", self._n_sc, problem, LEAST_SUM)
            scale = SumScale(build_codec(settings.codec), model.layout.parameters)
            self.secure = SecureSum(model.layout, scale, self._n_sc == len(self._pool))
            self._least = LEAST_SUM

    @property
    def stateful(self) -> dict[str, Privacy | SumScale | SecretCosts]:
        """Its parts, by their names in a checkpoint."""
        parts: dict[str, Privacy | SumScale | SecretCosts | None] = {
            "privacy": self.privacy,
            "sum_scale": self.secure.scale if self.secure else None,
            "secret_costs": self.secret_costs,
        }
        return {name: part for name, part in parts.items() if part}

    @property
    def hides_cohort(self) -> bool:
        return bool(self.privacy and self.privacy.is_secret)

    @property
    def withholds_scores(self) -> bool:
        """The run did not ask for exact ones, so none may steer it or tell of class counts."""
        return bool(self.terms.privacy) and not self.terms.exact_scores

    def told(self, scores: dict[str, float]) -> dict[str, float]:
        """Of a simulation's scores on its test set, from whose exact values class counts follow."""
        if not self.withholds_scores:
            return scores
        kept = {name: value for name, value in scores.items() if name not in _BY_CLASS}
        return kept | {name: round(kept[name], 4) for name in kept.keys() & _RATIOS_OF_COUNTS}

    @property
    def key_bytes(self) -> int:
        """The most that a client of the cohort adds beside a float32 update."""
        return self.secure.most_key_bytes(self._n_sc) if self.secure else 0

    @property
    def is_spent(self) -> bool:
        needed = max(self._least, math.ceil(self._quorum * self._n_sc))
        return bool(self.privacy) and len(self.eligible(self._pool)) < needed

    def eligible(self, clients: Clients) -> Clients:
        return self.privacy.with_turns_left(clients) if self.privacy else clients

    def open_round(self, cohort: Cohort, traffic: RoundTraffic) -> tuple[Cohort, list[int]]:
        """The cohort with its final weights, and those of it who can be asked to train."""
        privacy, self._keying = self.privacy, {}
        if len(cohort) < self._least and not self.hides_cohort:
            cohort = {}
        elif privacy:
            cohort = privacy.booked(cohort)
        if not self.secure:
            return cohort, list(cohort)
        clip = privacy.update_clip if privacy else 0.0
        self._keying = self.secure.open(cohort, clip, traffic)
        return cohort, list(self._keying)

    def onto(self, request: Request) -> Request:
        return self.secure.onto(request, self._keying) if self.secure else request

    def unmask(
        self, aggregation: Aggregation, cohort: Cohort, traffic: RoundTraffic, goes_on: bool
    ) -> None:
        if secure := self.secure:
            has_quorum = is_quorum(len(secure.survivors), len(cohort), self._quorum)
            if total := secure.close(traffic, has_quorum, goes_on):
                aggregation.add_sum(total, secure.survivors)
                secure.scale.note(Figures(*(each / aggregation.weight for each in total.figures)))
