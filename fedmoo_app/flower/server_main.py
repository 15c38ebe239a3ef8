"""fedmoo's own ServerApp: the strategy, with a line to its launcher and errors as one message."""

import logging
from collections.abc import Mapping
from pathlib import Path

from flwr.serverapp import Grid
from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import print_now
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.handover import Handover
from fedmoo_app.flower.session import connect
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.flower.transport import MessageTransport
from fedmoo_app.runs.job import Job, take_over
from fedmoo_app.settings import Settings


def serve(grid: Grid, run_config: Mapping[str, object]) -> None:
    launcher = Handover.inherited()
    try:
        strategy = (
            _LaunchedStrategy(run_config, launcher) if launcher else FedMooStrategy(run_config)
        )
        strategy.start(grid)
    except (FedmooError, KeyboardInterrupt) as error:
        if launcher:
            launcher.report_error(error)
        else:
            print_now(f"Error: {error}")
        _hide_traceback(error)
        # Only an exception makes Flower mark the run as failed.
        raise
    if launcher:
        launcher.report_summary(strategy.run_summary)


class _LaunchedStrategy(FedMooStrategy):
    def __init__(self, run_config: Mapping[str, object], launcher: Handover) -> None:
        super().__init__(run_config, log=launcher.log(), should_stop=launcher.should_stop)
        self._launcher = launcher

    def _connect(
        self, channel: Channel, settings: Settings, initial: dict[str, Tensor] | None
    ) -> tuple[Job, MessageTransport]:
        counts = self._launcher.counts()
        if counts is None:
            return super()._connect(channel, settings, initial)
        return connect(
            channel, settings, self._log, lambda each, sites: take_over(each, counts, sites), counts
        )

    def _on_folder(self, folder: Path, transport: MessageTransport) -> None:
        super()._on_folder(folder, transport)
        self._launcher.report_folder(folder)


def _hide_traceback(error: BaseException) -> None:
    """Drop Flower's own report of `error`: its traceback, and the generic advice after it."""

    def is_news(record: logging.LogRecord) -> bool:
        repeats_error = record.exc_info and record.exc_info[1] is error
        return not (repeats_error or str(record.msg).startswith("Exit Code:"))

    logging.getLogger("flwr").addFilter(is_news)
