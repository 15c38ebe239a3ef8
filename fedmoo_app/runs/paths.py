"""Settings that name files, made absolute before they reach a process that runs elsewhere."""

import os
from pathlib import Path

from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.loading import locate_dataset
from fedmoo_app.launch.isolation import REAL_HOME
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.progress import Log


def with_absolute_paths(settings: Settings) -> Settings:
    paths = {key: str(_expanded(text).absolute()) for key, text in _named(settings).items()}
    settings = settings.updated(paths)
    if dataset := _dataset_path(settings):
        return settings.updated({"dataset": str(dataset)})
    return settings


def resolved_by_daemon(settings: Settings, log: Log) -> Settings:
    """`with_absolute_paths` in a ServerApp, whose directory is seldom the one its user expects."""
    why = (
        f"Flower's daemon resolves relative paths against {Path.cwd()}, where it was first "
        "started, not against the directory of this `flwr run`; give an absolute path"
    )
    for key, text in _named(settings).items():
        path = _expanded(text)
        if key != "output-dir" and not path.is_absolute() and not os.path.exists(path):  # noqa: PTH110
            problem = f"there is no {path.absolute()}. {why}"
            raise SettingError(key, text, problem, f"/absolute/path/{path.name}")
    try:
        resolved = with_absolute_paths(settings)
    except SettingError as error:
        if _expanded(settings.dataset).is_absolute():
            raise
        key, value, problem, example = error.args
        raise SettingError(key, value, f"{problem}. {why}", example) from None
    before = settings.as_config()
    for key, value in resolved.as_config().items():
        if value != before[key]:
            log(f'Path: {key}="{before[key]}" is {value}')
    return resolved


def _named(settings: Settings) -> dict[str, str]:
    costs = settings.client_costs
    paths = {
        "data-dir": settings.data_dir,
        "client-costs": "" if costs.partition(":")[0].strip() == "lognormal" else costs,
        "surrogate": settings.surrogate,
        "output-dir": settings.output_dir,
    }
    return {key: text for key, text in paths.items() if text}


def _dataset_path(settings: Settings) -> Path | None:
    name = settings.dataset
    return locate_dataset(str(_expanded(name)) if name[0] == "~" else name, settings.data_dir)


def _expanded(text: str) -> Path:
    # An isolated daemon has a HOME of its own, which is not what a tilde means.
    if text.startswith("~/") and REAL_HOME in os.environ:
        return Path(os.environ[REAL_HOME], text[2:])
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on "~draft.npz"
