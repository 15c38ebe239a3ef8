"""The whole method as one Flower strategy, for fedmoo's ServerApp or anyone else's."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import Tensor, bfloat16

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import SettingError, machine_limits_explained
from fedmoo_app.base.log import Log, print_now
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.internals import refuse_flowers_privacy
from fedmoo_app.flower.session import connect, with_arrivals
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.flower.transport import Dispatch, MessageTransport
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.records.run_folder import RoundLine, read_rounds
from fedmoo_app.records.site_cards import write_cards
from fedmoo_app.records.stored_config import migrated_app
from fedmoo_app.report.settings import has_criteria, spelled_out
from fedmoo_app.runs.execute import Hooks, execute
from fedmoo_app.runs.job import Job, prepare
from fedmoo_app.server.round import Round
from fedmoo_app.settings import DEFAULTS, Settings, parse_settings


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
        self.settings = parse_settings(migrated_app(run_config or {}))
        self.run_summary: dict[str, Any] = {}
        self._log, self._should_stop = log, should_stop or (lambda: False)
        self._session: tuple[Job, MessageTransport] | None = None
        self._sent: tuple[Round, list[Dispatch]] | None = None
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
        with machine_limits_explained(), torch_threads(settings.threads):
            channel = Channel(grid, self._should_stop)
            job, transport = self._connect(channel, settings, _state_dict(initial_arrays))

            def evaluate() -> None:
                if evaluate_fn and (metrics := evaluate_fn(job.server.rounds, _arrays(job))):
                    result.evaluate_metrics_serverapp[job.server.rounds] = metrics

            def successor(_: Job) -> Job:
                nonlocal job
                if isinstance(transport, SiteTransport) and not self._has_ended(job):
                    job = with_arrivals(job, transport, self._log)
                return job

            def warnings() -> list[str]:
                # A site's name would tell that it was in a cohort.
                if not isinstance(transport, SiteTransport) or job.server.hides_cohort:
                    return []
                return list(transport.directory.warnings.values())

            evaluate()
            if isinstance(transport, SiteTransport):
                transport.is_closing = lambda: self._has_ended(job)

            def on_folder(folder: Path) -> None:
                if job.server.overheads.link:
                    channel.meter.keep_in(folder)
                self._on_folder(folder, transport)

            hooks = Hooks(on_folder, evaluate, successor, warnings=warnings)
            summary = execute(job, transport, self._log, hooks)
            if isinstance(transport, SiteTransport):
                transport.finish(job.server.farewells)
            self.run_summary, result.arrays = summary.plain(), _arrays(job)
        for line in read_rounds(Path(summary.folder)):
            result.train_metrics_clientapp[line.round] = _train_metrics(line)
            if scores := _scores(line):
                result.evaluate_metrics_clientapp[line.round] = scores
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Open a round from `arrays`, unless they are empty.

        A round needs no messages if a probe has brought every update or nobody is present. Call
        `aggregate_train` all the same; it returns no arrays once it has given the model to save.
        """
        refuse_flowers_privacy()
        with torch_threads(self.settings.threads):
            given = None if arrays is self._handed_out else _state_dict(arrays)
            if self._session is None:
                channel = Channel(grid, self._should_stop)
                session = self._connect(channel, self.settings.updated(config), given)
                _refuse_keys_of_the_clock(session[0])
                self._session = session
            job, transport = self._session
            if given:
                job.server.weights = job.server.model.take_state_dict(given)
            return self._messages(None if self._finished else job.server.open_round(transport))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._session is None:
            return None, None
        job, transport = self._session
        if self._sent is None:
            if self._has_ended(job) and not self._finished:
                with torch_threads(self.settings.threads):
                    job.server.conclude(transport)
            # A pilot may have gone back to an earlier trial's weights.
            is_news = job.settings.pilot or job.server.model_to_save is not job.server.weights
            return _arrays(job) if is_news and not self._finished else None, None
        with torch_threads(self.settings.threads):
            result = job.server.close_round(*self._answered(replies))
            if self._has_ended(job):
                job.server.conclude(transport)
        # Arrays that come back changed are trained on, so an average is only for the end.
        self._handed_out = _arrays(job, None if self._has_ended(job) else job.server.weights)
        return self._handed_out, _train_metrics(job.server.line(result))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Only the last round has an evaluation of its own; earlier scores ride on training."""
        if self._session is None or self._finished:
            return []
        job, transport = self._session
        if not self._has_ended(job):
            return []
        self._finished = True
        return self._messages(job.server.open_final(transport))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._session is None or self._sent is None:
            return None
        job, _ = self._session
        with torch_threads(self.settings.threads):
            result = job.server.close_final(*self._answered(replies))
        return _scores(job.server.line(result))

    def summary(self) -> None:
        settings = self.settings
        keys = ["lambda", "criteria"] * has_criteria(settings.as_config())
        self._log(spelled_out(settings.as_listed(), [*keys, "selector", "aggregator", "codec"]))

    def _connect(
        self, channel: Channel, settings: Settings, initial: dict[str, Tensor] | None
    ) -> tuple[Job, MessageTransport]:
        log = self._log
        return connect(
            channel,
            settings,
            log,
            lambda each, sites: prepare(each, log, sites, initial, "flower"),
            None,
        )

    def _has_ended(self, job: Job) -> bool:
        return bool(job.server.stop_reason) or job.server.rounds >= job.settings.num_server_rounds

    def _on_folder(self, folder: Path, transport: MessageTransport) -> None:
        if isinstance(transport, SiteTransport):
            write_cards(folder, transport.sites)

    def _messages(self, current: Round | None) -> list[Message]:
        assert self._session is not None
        self._sent = (current, self._session[1].dispatches(current.request)) if current else None
        return [dispatch.message for dispatch in self._sent[1]] if self._sent else []

    def _answered(self, received: Iterable[Message]) -> tuple[Round, list[Reply]]:
        assert self._session is not None and self._sent is not None
        (current, dispatches), self._sent = self._sent, None
        return current, self._session[1].replies(current.request, dispatches, received)


def _refuse_keys_of_the_clock(job: Job) -> None:
    config = job.settings.as_config()
    for key in ("over-select", "round-deadline", "measure-costs"):
        if job.federation.data is None and config[key] != DEFAULTS[key]:
            problem = "on real sites needs `start`; in a loop of your own, you await the replies"
            raise SettingError(key, config[key], problem, DEFAULTS[key])


def _state_dict(arrays: ArrayRecord | None) -> dict[str, Tensor] | None:
    return arrays.to_torch_state_dict() if arrays else None


def _arrays(job: Job, weights: Vector | None = None) -> ArrayRecord:
    state = job.server.model.state_dict(job.server.model_to_save if weights is None else weights)
    # Flower's arrays are NumPy's, which has no bfloat16.
    return ArrayRecord({k: v.float() if v.dtype == bfloat16 else v for k, v in state.items()})


def _train_metrics(line: RoundLine) -> MetricRecord:
    metrics = {
        "train_loss": line.train_loss,
        "clients": len(line.cohort),
        "failures": len(line.failures),
    }
    return MetricRecord({key: value for key, value in metrics.items() if value is not None})


def _scores(line: RoundLine) -> MetricRecord:
    return MetricRecord(
        {
            f"{split}_{name}": value
            for split, scores in (("validation", line.validation), ("test", line.test))
            for name, value in (scores.plain() if scores else {}).items()
            if value is not None
        }
    )
