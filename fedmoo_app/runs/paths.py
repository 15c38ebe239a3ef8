"""Settings that name files or sites. Paths are made absolute for processes that run elsewhere."""

import contextlib
import os
from pathlib import Path

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.log import Log
from fedmoo_app.data.clients.costs import names_file
from fedmoo_app.data.loading import locate_dataset
from fedmoo_app.data.model_names import ModelName, at_commit
from fedmoo_app.records.checkpoint import read_checkpoint
from fedmoo_app.runs.inherited_keys import with_inherited_keys
from fedmoo_app.settings import Settings


def refuse_sites(settings: Settings) -> None:
    if settings.sites.strip():
        problem = "real sites need `fedmoo federation` or `flwr run . CONNECTION`, not a simulation"
        raise SettingError("sites", settings.sites, problem, "")


def with_absolute_paths(settings: Settings, has_dataset: bool = True) -> Settings:
    """Also with the keys of `init-from`, since they may name a model's folder."""
    settings = with_inherited_keys(settings)
    paths = {name: str(expanded(text).absolute()) for name, text in _named(settings).items()}
    settings = settings.replaced(**paths)
    if name := ModelName.parse(settings.model):
        settings = _with_first_revision(settings.replaced(model=f"{name.library}:{name.source}"))
    if not has_dataset:
        return settings
    dataset = locate_dataset(settings.dataset, settings.data_dir)
    return settings.replaced(dataset=str(dataset)) if dataset else settings


def _with_first_revision(settings: Settings) -> Settings:
    """A resumed run keeps the pretrained model that it began with, if the hub's has changed."""
    name = ModelName.parse(settings.model)
    if not (name and not name.folder and settings.resume and settings.output_dir):
        return settings
    # Whatever is wrong with the folder or the model is named later.
    with contextlib.suppress(FedmooError, OSError), name.loading():
        saved = read_checkpoint(expanded(settings.output_dir))
        if saved and saved.base_revision not in ("", name.commit(asks_hub=True)):
            first = at_commit(settings.model, saved.base_revision, or_newest=True)
            if saved.config["model"] in (settings.model, first):
                return settings.replaced(model=first)
    return settings


def resolved_by_daemon(settings: Settings, log: Log) -> Settings:
    """`with_absolute_paths` in a ServerApp, whose directory is seldom the one its user expects."""
    settings = with_inherited_keys(settings)
    why = (
        f"Flower's daemon resolves relative paths against {Path.cwd()}, where it was first "
        "started, not against the directory of this `flwr run`; give an absolute path"
    )
    for name, text in _named(settings).items():
        path, key = expanded(text), name.replace("_", "-")
        if key != "output-dir" and not path.is_absolute() and not os.path.exists(path):  # noqa: PTH110
            problem = f"there is no {path.absolute()}. {why}"
            raise SettingError(key, text, problem, f"/absolute/path/{path.name}")
    try:
        resolved = with_absolute_paths(settings)
    except SettingError as error:
        if expanded(settings.dataset).is_absolute():
            raise
        key, value, problem, example = error.args
        raise SettingError(key, value, f"{problem}. {why}", example) from None
    before = settings.as_config()
    for key, value in resolved.as_config().items():
        if value != before[key]:
            log(f'Path: {key}="{before[key]}" is {value}')
    return resolved


def _named(settings: Settings) -> dict[str, str]:
    paths = {k.field: getattr(settings, k.field) for k in settings.declared.values() if k.path}
    if not names_file(settings.client_costs):
        del paths["client_costs"]
    return {name: text for name, text in paths.items() if text}
