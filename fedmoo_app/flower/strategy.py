"""The whole method as one Flower strategy, for fedmoo's ServerApp or anyone else's."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.channel import Mailbox
from fedmoo_app.flower.session import connect
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.flower.transport import MessageTransport, Parcel
from fedmoo_app.protocol.exchange import Reply, Request, Vector
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.records.sites import write_register
from fedmoo_app.runs.job import Job, execute
from fedmoo_app.runs.progress import Log, print_now
from fedmoo_app.tasks.models import build_model


class FedMooStrategy(Strategy):
    """Built from run config; the nodes must run `fedmoo_app.client_app:app`.

    `start` is a whole run, with its folder. The four hooks serve a loop of your own: they make
    the same decisions, but write no folder, retry nothing and hold a round's replies at once.
    """

    def __init__(
        self,
        run_config: Mapping[str, object] | None = None,
        *,
        log: Log = print_now,
        should_stop: Callable[[], bool] | None = None,
    ) -> None:
        self.settings = parse_settings(run_config or {})
        self.run_summary: dict[str, Any] = {}
        self._log, self._should_stop = log, should_stop or (lambda: False)
        self._session: tuple[Job, MessageTransport] | None = None
        self._sent: tuple[Request, list[Parcel]] | None = None
        self._handed_out: ArrayRecord | None = None
        self._finished = False

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """What is left out comes from the run config, which `train_config` and `evaluate_config`
        may also override. Arrays are the model's `state_dict`. Sets `run_summary`.
        """
        given = {"num-server-rounds": num_rounds, "round-timeout": timeout}
        overrides = {key: value for key, value in given.items() if value is not None}
        settings = self.settings.updated(
            {**(train_config or {}), **(evaluate_config or {}), **overrides}
        )
        result = Result()
        with torch_threads(settings.threads):
            job, transport = connect(Mailbox(grid, self._should_stop), settings, self._log)
            coordinator = job.coordinator
            if initial_arrays and not coordinator.rounds:
                coordinator.weights = _flattened(job, initial_arrays)

            def evaluate() -> None:
                if evaluate_fn and (metrics := evaluate_fn(coordinator.rounds, _arrays(job))):
                    result.evaluate_metrics_serverapp[coordinator.rounds] = metrics

            def on_model(_: object) -> None:
                # Not earlier, since a run begins only in an empty folder.
                if isinstance(transport, SiteTransport) and job.settings.output_dir:
                    write_register(Path(job.settings.output_dir), transport.sites)
                evaluate()

            evaluate()
            coordinator.on_model = on_model
            self.run_summary = execute(job, transport, self._log)
            result.arrays = _arrays(job)
        with Path(self.run_summary["folder"], "rounds.jsonl").open(encoding="utf-8") as lines:
            for record in map(json.loads, lines):
                result.train_metrics_clientapp[record["round"]] = _train_metrics(record)
                if scores := _scores(record):
                    result.evaluate_metrics_clientapp[record["round"]] = scores
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Open a round from `arrays`, unless they are empty.

        A round needs no messages if a probe has brought every update or nobody is present. Call
        `aggregate_train` all the same; it returns no arrays once the run has stopped.
        """
        with torch_threads(self.settings.threads):
            if self._session is None:
                settings = self.settings.updated(config)
                self._session = connect(Mailbox(grid, self._should_stop), settings, self._log)
            job, transport = self._session
            if arrays and arrays is not self._handed_out:
                job.coordinator.weights = _flattened(job, arrays)
            return self._messages(None if self._finished else job.coordinator.open_round(transport))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._session is None or self._sent is None:
            return None, None
        job, _ = self._session
        with torch_threads(self.settings.threads):
            record = job.coordinator.close_round(self._replies(replies))
        self._handed_out = _arrays(job)
        return self._handed_out, _train_metrics(record.as_json(job.federation.roster))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Only the last round has an evaluation of its own; earlier scores ride on training."""
        if self._session is None or self._finished:
            return []
        job, _ = self._session
        coordinator = job.coordinator
        if not coordinator.stop_reason and coordinator.rounds < job.settings.num_server_rounds:
            return []
        self._finished = True
        return self._messages(coordinator.final_request())

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._session is None or self._sent is None:
            return None
        job, _ = self._session
        with torch_threads(self.settings.threads):
            record = job.coordinator.finish(self._replies(replies))
        return _scores(record.as_json(job.federation.roster))

    def summary(self) -> None:
        settings = self.settings
        self._log(
            f"Lambda {settings.lambda_:g}, criteria {settings.criteria or 'none'}, selector "
            f"{settings.selector}, aggregator {settings.aggregator}, codec {settings.codec}."
        )

    def _messages(self, request: Request | None) -> list[Message]:
        assert self._session is not None
        self._sent = (request, self._session[1].parcels(request)) if request else None
        return [parcel.message for parcel in self._sent[1]] if self._sent else []

    def _replies(self, received: Iterable[Message]) -> list[Reply]:
        assert self._session is not None and self._sent is not None
        sent, self._sent = self._sent, None
        return self._session[1].replies(*sent, received)


def _arrays(job: Job) -> ArrayRecord:
    return ArrayRecord(job.coordinator.judge.state_dict(job.coordinator.weights))


def _flattened(job: Job, arrays: ArrayRecord) -> Vector:
    federation, name = job.federation, job.settings.model
    module = build_model(name, federation.input_shape, len(federation.class_names))
    try:
        module.load_state_dict(arrays.to_torch_state_dict())
    except RuntimeError as error:
        raise FedmooError(f"The given arrays do not fit the model {name!r}: {error}") from None
    return FlatModel(module, torch.device("cpu")).weights().copy()


def _train_metrics(record: Mapping[str, Any]) -> MetricRecord:
    metrics = {
        "train_loss": record["train_loss"],
        "clients": len(record["cohort"]),
        "failures": len(record["failures"]),
    }
    return MetricRecord({key: value for key, value in metrics.items() if value is not None})


def _scores(record: Mapping[str, Any]) -> MetricRecord:
    return MetricRecord(
        {
            f"{split}_{name}": value
            for split in ("validation", "test")
            for name, value in (record[split] or {}).items()
            if value is not None
        }
    )
