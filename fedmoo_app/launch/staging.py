"""Writes a Flower app that consists of the installed package and one run's settings."""

import shutil
import sys
from pathlib import Path

import tomli_w

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.flower.fingerprint import PACKAGE
from fedmoo_app.settings import DEFAULTS, Settings

_MODULES = ("server_app", "client_app")
_ENTRY = """\
import fedmoo_app.{module}

app = fedmoo_app.{module}.app
"""
# The caller's import path comes last: it finds the user's own modules and shadows nothing.
# Flower hands the resulting path on to Ray's workers.
_PATH = """\
import sys

sys.path += [entry for entry in {path!a} if entry not in sys.path]
"""
# This code imports the running copy of fedmoo, and not another that happens to be installed.
IMPORT_THIS_PACKAGE = f"""\
import sys

sys.path.insert(0, {str(PACKAGE.parent)!a})
import fedmoo_app

del sys.path[0]
"""
_FEW_WORKERS = """\
from fedmoo_app.flower.internals import limit_ray_workers

limit_ray_workers({most})
"""


def stage_app(
    settings: Settings, folder: Path, is_local: bool = False, most_workers: int = 0
) -> None:
    """The package is bundled unless every node `is_local`. `most_workers` limits Ray's workers."""
    _check_portable(settings)
    opening = _PATH.format(path=[str(Path(entry).absolute()) for entry in sys.path])
    if is_local:
        opening += IMPORT_THIS_PACKAGE
    else:
        shutil.copytree(
            PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__")
        )
    _write(settings, folder, opening, _FEW_WORKERS.format(most=most_workers) * bool(most_workers))


def write_thin_app(settings: Settings, folder: Path) -> None:
    """Write an app without the package, for a server and sites that all have it installed."""
    _check_portable(settings)
    try:
        if folder.exists() and any(folder.iterdir()):
            raise FedmooError(f"{folder} is not empty. Name a new folder for the app.")
        _write(settings, folder, "")
    except OSError as error:
        raise FedmooError(f"Cannot write the app to {folder}: {error.strerror}.") from None


def _check_portable(settings: Settings) -> None:
    config = settings.as_config()
    for key, declared in settings.declared.items():
        if declared.names_code and "__main__:" in str(config[key]):
            problem = "Flower's processes cannot import __main__; move the function to a module"
            raise SettingError(key, config[key], problem, "my_module:function")
    for key, value in config.items():
        if str(value).encode(errors="replace").decode() != str(value):
            problem = "is not UTF-8, as Flower needs; rename it, or use --engine local"
            raise SettingError(key, value, problem, DEFAULTS[key])


def _write(settings: Settings, folder: Path, opening: str, for_clients: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for module in _MODULES:
        text = opening + _ENTRY.format(module=module) + for_clients * (module == "client_app")
        (folder / f"staged_{module}.py").write_text(text)
    app = {
        "publisher": "fedmoo",
        "components": {"serverapp": "staged_server_app:app", "clientapp": "staged_client_app:app"},
        "config": settings.as_listed(),
    }
    project = {
        "name": "fedmoo",
        "version": "0.0.0",
        "description": "One run of fedmoo",
        "license": "Apache-2.0",
    }
    document = {"project": project, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(document), encoding="utf-8")
