"""Each round's figures as TensorBoard scalars, for `tensorboard=true`."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.records.settings import Settings

_WRITER_MODULE = "torch.utils.tensorboard"


def check_tensorboard(settings: Settings) -> None:
    if settings.tensorboard:
        try:
            importlib.import_module("tensorboard")
            importlib.import_module(_WRITER_MODULE)
        except ImportError as error:
            problem = f'needs the extra ({error}); in the checkout: pip install ".[tensorboard]"'
            raise SettingError("tensorboard", True, problem, False) from None


@contextlib.contextmanager
def tensorboard_log(
    settings: Settings, folder: Path, first_round: int
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Takes lines of `rounds.jsonl`. What an earlier attempt logged from `first_round` is void."""
    if not settings.tensorboard:
        yield lambda line: None
        return
    path = folder / "tensorboard"
    try:
        writer = importlib.import_module(_WRITER_MODULE).SummaryWriter(path, purge_step=first_round)
    except OSError as error:
        raise FedmooError(f"Cannot write {path}: {error.strerror}") from error

    def add(line: Mapping[str, Any]) -> None:
        for tag, value in _scalars(line).items():
            if value is not None:
                writer.add_scalar(tag, value, line["round"])
        writer.flush()

    with contextlib.closing(writer):
        yield add


def _scalars(line: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        "train/loss": line["train_loss"],
        "train/objective": line["objective"],
        "train/clients": len(line["cohort"]),
        "train/failures": len(line["failures"]),
        "cost/megabytes": line["bytes"]["total"] / MEGABYTE,
        "cost/spend": line["spend"],
        "cost/seconds": line["seconds"],
        **{
            f"{group}/{name}": value
            for group in ("validation", "test", "criteria")
            for name, value in (line[group] or {}).items()
        },
    }
