"""A Flower app made of the installed package and one run's settings."""

import shutil
import sys
from pathlib import Path

import tomli_w

from fedmoo_app.base.errors import SettingError
from fedmoo_app.flower.fingerprint import PACKAGE
from fedmoo_app.records.settings import DEFAULTS, Settings

# The caller's import path comes last: it finds the user's own modules and shadows nothing.
# Flower hands the resulting path on to Ray's workers.
_ENTRY = """\
import sys

sys.path += [entry for entry in {path!a} if entry not in sys.path]

import fedmoo_app.{module}

app = fedmoo_app.{module}.app
"""


def stage_app(settings: Settings, folder: Path) -> None:
    config = settings.as_config()
    for key in ("dataset", "task", "model", "criteria", "objectives", "selector", "augment"):
        if "__main__:" in str(config[key]):
            problem = "Flower's processes cannot import __main__; move the function to a module"
            raise SettingError(key, config[key], problem, "my_module:function")
    for key, value in config.items():
        if str(value).encode(errors="replace").decode() != str(value):
            problem = "is not UTF-8, as Flower needs; rename it, or use --engine local"
            raise SettingError(key, value, problem, DEFAULTS[key])
    shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    path = [str(Path(entry).absolute()) for entry in sys.path]
    for module in ("server_app", "client_app"):
        (folder / f"staged_{module}.py").write_text(_ENTRY.format(path=path, module=module))
    app = {
        "publisher": "fedmoo",
        "components": {"serverapp": "staged_server_app:app", "clientapp": "staged_client_app:app"},
        "config": config,
    }
    project = {
        "name": "fedmoo",
        "version": "0.0.0",
        "description": "One run of fedmoo",
        "license": "Apache-2.0",
    }
    document = {"project": project, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(document), encoding="utf-8")
