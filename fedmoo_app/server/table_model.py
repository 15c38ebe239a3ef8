"""The server's copy of a table's model, and how its history reaches the clients."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.downloads import Downlink, Download
from fedmoo_app.server.ledger import Room
from fedmoo_app.server.model import ServerModel
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.update_path import SumsPath
from fedmoo_app.tabular import TABLE_TASKS, TREES
from fedmoo_app.tabular.boosting import penalty_of
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.forest import UNIT
from fedmoo_app.tabular.history import SUFFIX_BYTES, Model, Replay, suffix
from fedmoo_app.tabular.linear import Design
from fedmoo_app.tabular.modules import effective_nodes, state_of
from fedmoo_app.tabular.rows import Rows
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.metrics.decision import Decision, positive_class
from fedmoo_app.tasks.metrics.tally import Tally
from fedmoo_app.tasks.objectives import build_objective
from fedmoo_app.tasks.trial import blaming, check_objective


def as_weights(history: bytes) -> Vector:
    """The round takes a model for an array, whatever its type."""
    weights: NDArray[Any] = np.frombuffer(history, np.uint8)
    return weights


class TableModel(ServerModel):
    """Its weights are the bytes of a history. It has no network, and so no frozen tensors."""

    def __init__(
        self, settings: ModelSettings, local: LocalTraining, federation: Federation
    ) -> None:
        schema = federation.schema
        if settings.task not in TABLE_TASKS:
            problem = f"is for {' and '.join(TABLE_TASKS)}, and not for task={settings.task}"
            raise SettingError("model", settings.model, problem, "cnn")
        if schema.input_kind != "table":
            problem = f"needs a table, and the inputs are of the kind {schema.input_kind}"
            raise SettingError("model", settings.model, problem, "cnn")
        self._settings, self.local, self._data = settings, local, federation.data
        self.features = Features(schema)
        self.design, self.replay = Design(self.features), Replay(self.features, settings.seed)
        self.penalty = penalty_of(local.settings, self.features)
        task = build_task(settings.task, schema)
        outputs, targets = torch.zeros(2, task.outputs), task.trial_targets(2)
        self.task = task.suited_to(outputs, 2)
        self.task.rows_per_subject = federation.rows_per_subject
        # By this it learns the shapes of its sums, which it checks the clients' against.
        self.task.tally(outputs, targets)
        if settings.positive_class and self.task.decision:
            positive = positive_class(schema.class_names, settings.positive_class)
            self.task = self.task.deciding(Decision(positive))
        for client in {own.objective: own for own in self._clients()}.values():
            objective = build_objective(client.objective, self.task, client.label_counts)
            with blaming("objectives", client.objective, "focal:2"):
                check_objective(objective, outputs + 0.5, targets)
        self.layout = Layout((Entry("coefficients", (self.design.size,), Role.SHARED),))
        # The history of `init-from`. The algorithm adds its first records for `initial_weights`.
        self.start = b""
        self.initial_weights = as_weights(b"")
        self.frozen, self.frozen_digest = np.zeros(0, np.uint8), ""
        self._built_digest = self.base_digest = self.base_revision = ""
        self.reference_bytes, self.warnings = 0, []

    def of(self, weights: Vector) -> Model:
        return self.replay(weights.tobytes())

    def name_of(self, weights: Vector) -> str:
        return self.of(weights).kind

    def tree_sizes(self, model: Model) -> tuple[int, int]:
        """The trees and their leaves."""
        nodes = effective_nodes(model.forest)
        trees = np.count_nonzero(model.forest.depths[nodes] == 0)
        return int(trees), int(len(nodes) + trees) // 2

    @property
    def least_rows(self) -> int:
        """The `min-category-rows` of simulated clients. A site's own is not known here."""
        return self._data.least_rows if self._data else 0

    @property
    def is_quick_to_test(self) -> bool:
        return self.has_data

    @property
    def keeps_published_base(self) -> bool:
        return False

    def test_tally(self, weights: Vector, rows: NDArray[np.int64] | None = None) -> Tally:
        test = self._test_rows if rows is None else self._rows(rows)
        outputs = self.features.as_task_outputs(test.margins(self.of(weights)))
        return self.task.tally(torch.from_numpy(outputs), torch.from_numpy(test.targets))

    def trial_loss(self, weights: Vector) -> float:
        """Every value is finite and bounded, so this model cannot diverge."""
        return 0.0

    def seconds_a_sample(self) -> float:
        return 0.0

    def criteria(self, weights: Vector, previous: Vector) -> dict[str, float]:
        """They act on the nodes' values, or on the standardised coefficients."""
        model, terms = self.of(weights), self.local.scalarization.terms
        values: NDArray[Any] = self.design.by_output(model.coefficients)[:, 1:]
        if model.kind == TREES:
            values = model.forest.values[model.forest.depths > 0] * UNIT
        norms = {"l2": np.square(values).sum(), "l1": abs(values).sum()}
        return {t.spec: t.coefficient * float(norms[t.spec.strip().lower()[:2]]) for t in terms}

    def central_values(self, weights: Vector, previous: Vector) -> dict[str, float]:
        return {}

    def state_dict(self, weights: Vector) -> dict[str, Tensor]:
        return state_of(self.of(weights))

    def take_state_dict(self, state: dict[str, Tensor], strict: bool = True) -> Vector:
        raise FedmooError(
            f"model={self._settings.model} cannot go on from given arrays. Use init-from, or set "
            "model=cnn."
        )

    def take_frozen(self, values: Payload) -> None:
        pass

    def _check_stability(self) -> None:
        pass

    def _clients(self) -> list[Any]:
        return list(self._data.clients.values()) if self._data else []

    @cached_property
    def _test_rows(self) -> Rows:
        return self._rows(None)

    def _rows(self, rows: NDArray[np.int64] | None) -> Rows:
        assert self._data is not None
        dataset = self._data.dataset
        return Rows(dataset, "test", dataset.usable("test", rows), self.design)


class HistoryDownload(Download):
    """Each client is charged for the records that it lacks, and a site is sent only those.

    Simulated clients share hosts, which get the whole history.
    """

    def __init__(self, weights: Vector, link: "HistoryDownlink", is_last: bool) -> None:
        super().__init__(lambda: suffix(weights.tobytes(), 0), SUFFIX_BYTES + len(weights))
        self._weights, self._link, self._is_last = weights, link, is_last

    @property
    def kept(self) -> Vector:
        return self._weights

    def nbytes(self, clients: Clients) -> NDArray[np.int64]:
        return SUFFIX_BYTES + len(self._weights) - self._starts(clients)

    def estimated_nbytes(self, clients: Clients) -> NDArray[Any]:
        return self.nbytes(clients)

    def most_bytes(self, clients: Clients, count: int, is_tight: bool) -> int:
        return int(np.sort(self.nbytes(clients))[::-1][:count].sum())

    def own_payloads(self, clients: Sequence[int]) -> dict[int, Payload]:
        if not self._link.is_to_sites:
            return {}
        history, starts = self._weights.tobytes(), self._starts(np.array(clients, np.int64))
        return {
            c: suffix(history, start) for c, start in zip(clients, starts.tolist(), strict=True)
        }

    def note_received(self, clients: Clients) -> None:
        # A run that goes on does so without the records that closed this history.
        if not self._is_last:
            self._link.held = self._link.held.copy()
            self._link.held[clients] = len(self._weights)

    def _starts(self, clients: Clients) -> NDArray[np.int64]:
        return self._link.held[clients].clip(max=len(self._weights))


class HistoryDownlink(Downlink):
    def __init__(self, model: ServerModel, enrolment: Enrolment) -> None:
        assert isinstance(enrolment.update_path, SumsPath)
        self._sums, self.is_to_sites = enrolment.update_path, not model.has_data
        # By client: how much of the history it has.
        self.held = np.zeros(len(enrolment.roster.addresses), np.int64)

    def download(self, weights: Vector, server_round: int) -> Download:
        return HistoryDownload(weights, self, is_last=False)

    def final(self, weights: Vector, scorers: Clients, room: Room) -> Download:
        return HistoryDownload(weights, self, is_last=True)

    def final_as_scored(self, scored: Download, scorers: Clients, room: Room) -> Download:
        return self.final(scored.kept, scorers, room)

    def final_reserve(self, weights: Vector, rounds: int, scorers: Clients, is_tight: bool) -> int:
        lacking = HistoryDownload(weights, self, is_last=True).nbytes(scorers)
        return int(lacking.sum()) + len(scorers) * self._sums.most_growth

    def state(self) -> State:
        return {"held": self.held}

    def restore(self, state: State) -> None:
        self.held = np.pad(state["held"], (0, len(self.held) - len(state["held"])))
