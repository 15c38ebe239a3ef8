"""`model=trees` and `model=linear`: clients send sums over their rows, and the server fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.keys import Keys
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import SumWeights, Transport
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.fitted import Fitted
from fedmoo_app.stages.base import Algorithm, Ban, Need, Run
from fedmoo_app.strategies.update_path import SumsPath
from fedmoo_app.tabular import LINEAR, TABLE_MODELS, TREES
from fedmoo_app.tabular.boosting import Cohort, PrivateBoosting
from fedmoo_app.tabular.disclosure import EXACT_FIT_REFUSAL
from fedmoo_app.tabular.fitting import Fit
from fedmoo_app.tabular.history import Model
from fedmoo_app.tabular.inference import Inference

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.server import Server
    from fedmoo_app.strategies.aggregators.base import Contribution
    from fedmoo_app.strategies.selectors.base import Selector

_NO_SPLITS = (
    "No tree has a split, so the model predicts one value for all rows. The columns may say "
    "nothing about the target, the run may be too short, or min-category-rows may hide the rows of "
    "very small sites."
)
_RARE_CLASSES = (
    "The trees learned nothing from the columns of {:,} training rows, whose class has fewer than "
    "min-category-rows rows at their site. Lower that key, or set model=linear and "
    "secure-aggregation=true."
)
_FEW_ROWS = (
    "The linear model was fitted to {:,} of the {:,} training rows. The others are at sites that "
    "were away, or that withhold them under min-category-rows. With model=linear and "
    "secure-aggregation=true, sites withhold none."
)


class TableKeys(Keys):
    model: str
    clip: float | str = "auto"


class TableFitting(Algorithm):
    """The global model is the history of `tabular/history.py`, which also says what to sum next."""

    name, Config, trains_networks = "table", TableKeys, False

    def __init__(self, config: TableKeys, run: Run) -> None:
        from fedmoo_app.server.table_model import TableModel, as_weights

        enrolment, path = run.selector.enrolment, run.selector.enrolment.update_path
        assert isinstance(run.model, TableModel) and isinstance(path, SumsPath) and run.allowance
        if config.model == LINEAR and enrolment.n_sc < enrolment.n_ac:
            problem = "is below n-ac, but model=linear equals the pooled fit only if all take part"
            raise SettingError("n-sc", enrolment.n_sc, problem, enrolment.n_ac)
        self._table, self._path, self._selector = run.model, path, run.selector
        self._as_weights, self._is_private = as_weights, bool(run.terms.privacy)
        table, self._sum_weights = run.model, SumWeights()
        self._fit = Fit.sized(
            table.features, config.model, run.allowance, table.penalty, self._is_private
        )
        pool = run.selector.pool
        self._take(self._fit.begin(table.replay(table.start), self._cohort(pool, enrolment.n_sc)))
        table.initial_weights = self._weights
        self._fitted: Fitted | None = None
        self._asks_everyone = enrolment.n_sc == enrolment.n_ac

    @classmethod
    def trains(cls, model: str, trainer: str) -> bool:
        return model in TABLE_MODELS

    @classmethod
    def build(cls, config: TableKeys, run: Run) -> Self:
        return cls(config, run)

    @classmethod
    def check(cls, config: TableKeys) -> None:
        if config.clip == "adaptive":
            problem = f"does not go with model={config.model}, whose rows' terms have a fixed bound"
            raise SettingError("clip", config.clip, problem, "auto")

    @classmethod
    def bans(cls, config: TableKeys) -> Iterator[Ban]:
        by = f"model={config.model}"
        for need in (Need.MODEL_UPDATES, Need.LOCAL_STEPS):
            yield Ban(need, by, "it is for a network that clients train, and these send sums")
        if config.model != TREES:
            yield Ban(Need.NOISED_SAMPLES, by, "only model=trees has a private variant")
            yield Ban(Need.L1_PENALTY, by, "Newton's method needs a smooth penalty, such as l2")

    def between_rounds(self, server: Server, transport: Transport, is_last: bool) -> None:
        if is_last:
            self._describe(self._table.of(server.model_to_save))
        elif not server.stop_reason:
            server.stop_reason = self._fit.stop_reason

    def open(self, current: Round) -> None:
        """Clients weight their own sums before they round them, so the server only adds."""
        clients = np.array(sorted(current.cohort), np.int64)
        sizes = self._selector.enrolment.roster.sizes[clients]
        weights = np.array([current.cohort[client] for client in clients.tolist()]) / sizes
        if len(clients):
            weights *= sizes.sum() / (weights @ sizes)
        if len(clients) and self._is_private:
            # All add the same noise, which would drown the sums of a small client.
            weights *= np.minimum(1, sizes / sizes.mean())
        rounded = (float(f"{weight:.6g}") for weight in weights)
        pairs = zip(clients.tolist(), rounded, strict=True)
        self._sum_weights = SumWeights({client: weight for client, weight in pairs if weight != 1})
        current.cohort, current.rescales = dict.fromkeys(current.cohort, 1.0), False

    def send(self, current: Round) -> None:
        if self._sum_weights.by_client:
            current.request = current.request.including(self._sum_weights)

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        """A site that refuses its sums will do so in every round, and the fit would lack it."""
        yield from updates
        for client, reason in current.traffic.failures.items():
            if reason.startswith(EXACT_FIT_REFUSAL):
                name = self._selector.enrolment.roster.names[client]
                raise FedmooError(
                    f"At client {name!r}, {reason}. Set secure-aggregation=true, so that the "
                    "server sees only the total, or lower min-category-rows there."
                )

    def apply(self, current: Round, weights: Vector, sums: NDArray[Any]) -> Vector:
        clients, trees = np.array(sorted(current.aggregation.train_losses)), self._fit.trees
        if isinstance(trees, PrivateBoosting) and (noising := current.request.get(Noising)):
            own = [self._sum_weights.by_client.get(client, 1.0) for client in clients.tolist()]
            trees.noise = noising.noise_multiplier * noising.clip * math.hypot(*own)
        cohort, is_whole = (
            self._cohort(clients, len(clients)),
            len(clients) == len(self._selector.pool),
        )
        self._take(self._fit.next(self._model, sums, cohort, is_whole))
        return self._weights

    def to_save(self, weights: Vector) -> Vector:
        return self._closed

    def prepare(self, server_round: int) -> None:
        self._path.resize(*self._fit.sizes(self._model), self._fit.most_growth(self._model))

    def summary_fields(self) -> dict[str, Any]:
        leaves = self._fitted and self._fitted.leaves
        return {"fitted": self._fitted, **({"parameters": leaves} if leaves else {})}

    def add_client(self, selector: Selector) -> None:
        self._selector = selector

    def state(self) -> State:
        return self._fit.state() | {"history": self._weights}

    def restore(self, state: State) -> None:
        self._fit.restore(state)
        self._take(self._table.of(state["history"]))

    def _take(self, model: Model) -> None:
        self._model, self._weights = model, self._as_weights(model.history)
        self._closed = self._as_weights(model.history + self._fit.closing(model))
        self._table.replay.remember(model)

    def _cohort(self, clients: NDArray[np.int64], count: int) -> Cohort:
        roster = self._selector.enrolment.roster
        rows = round(roster.sizes[clients].mean() * count)
        return Cohort.of(roster.label_counts[clients], rows, self._table.features)._replace(
            clients=count
        )

    def _rare_class_warnings(self) -> list[str]:
        """A few rows are worth a warning if they may be much of the smallest class."""
        roster, pool = self._selector.enrolment.roster, self._selector.pool
        if self._is_private or self._table.features.is_regression:
            return []
        counts = roster.label_counts[pool]
        kept = (counts * (counts >= self._table.least_rows)).sum(axis=0)
        left_out = int(roster.sizes[pool].sum() - kept.sum())
        return [_RARE_CLASSES.format(left_out)] * bool(left_out > 0.1 * kept.min())

    def _describe(self, model: Model) -> None:
        table, trees, linear = self._table, self._fit.trees, self._fit.linear
        losses = {TREES: trees and trees.best_loss, LINEAR: linear and linear.loss}
        fields: dict[str, Any] = {
            "validation_losses": {kind: loss for kind, loss in losses.items() if loss is not None}
        }
        if model.kind == TREES:
            fields["trees"], fields["leaves"] = table.tree_sizes(model)
            table.warnings = [] if fields["trees"] else [_NO_SPLITS]
            table.warnings += self._rare_class_warnings()
        elif linear and linear.losses:
            positive = table.task.decision.positive if table.task.decision else 1
            inference = Inference(table.design, linear, model.coefficients, positive)
            fields, table.warnings = fields | inference.fields(), list(inference.warnings())
            rows = int(self._selector.enrolment.roster.sizes[self._selector.pool].sum())
            if linear.prior and self._asks_everyone and fields["rows"] < 0.9 * rows:
                table.warnings.append(_FEW_ROWS.format(fields["rows"], rows))
        self._fitted = Fitted(kind=model.kind, **fields)
