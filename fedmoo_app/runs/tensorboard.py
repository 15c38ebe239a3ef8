"""Each round's figures as TensorBoard scalars, for `tensorboard=true`."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.files import writing
from fedmoo_app.records.run_folder import RoundLine

_WRITER_MODULE = "torch.utils.tensorboard"


def check_tensorboard() -> None:
    try:
        importlib.import_module("tensorboard")
        importlib.import_module(_WRITER_MODULE)
    except ImportError as error:
        problem = f'needs the extra ({error}); in the checkout: pip install ".[tensorboard]"'
        raise SettingError("tensorboard", True, problem, False) from None


@contextlib.contextmanager
def tensorboard_log(folder: Path, first_round: int) -> Iterator[Callable[[RoundLine], None]]:
    """What an earlier attempt logged from `first_round` on is void."""
    path = folder / "tensorboard"
    with writing(path):
        writer = importlib.import_module(_WRITER_MODULE).SummaryWriter(path, purge_step=first_round)

    def add(line: RoundLine) -> None:
        for tag, value in _scalars(line.plain()).items():
            if value is not None:
                writer.add_scalar(tag, value, line.round)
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
