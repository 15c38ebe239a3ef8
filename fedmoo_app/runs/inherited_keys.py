"""A run with `init-from` reads its data and builds its model by the keys of that run."""

import contextlib

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.base import Config
from fedmoo_app.records.checkpoint import read_checkpoint
from fedmoo_app.records.run_folder import OWN_MODELS, Summary, summary_in
from fedmoo_app.runs.arrays import NAME as ARRAYS
from fedmoo_app.settings import Settings
from fedmoo_app.tabular import EITHER

_OF_THE_MODEL = {"task", "model", "input-kind", "positive-class"}
# A new file has its own sheets and encoding, and may have another header.
_OF_THE_FILES = {
    *("label-column", "text-column", "image-column", "subject-column", "columns", "label-map"),
    *("keep-columns", "drop-columns", "category-columns", "missing", "missing-values"),
    "decimal-mark",
}
_OF_THE_LABEL = {"task", "positive-class", "label-map", "keep-columns", "drop-columns"}
_OF_THE_RATE = ("model", "trainable", "trainer", "optimizer", "momentum")


def with_inherited_keys(settings: Settings) -> Settings:
    """Keys that the user has set are kept. A folder never makes a run import code."""
    earlier = _earlier_config(settings) if settings.init_from else {}
    keys, inherited = settings.declared, Config()
    for name in earlier.keys() & _still_apt(settings, earlier) - settings.chosen_keys:
        value = earlier[name]
        is_code = keys[name].names_code and ":" in str(value) and not ModelName.parse(str(value))
        if value != keys[name].default and not is_code:
            inherited[name] = value
    if inherited.get("model") == EITHER:
        # It imports torch, which must wait until Flower has been started.
        from fedmoo_app.runs.clashes import needs_a_network

        # The user may never have chosen that model, so the key selects a network as in a first run.
        if needs_a_network(settings):
            del inherited["model"]
    return settings.updated(inherited)


def earlier_rate(settings: Settings) -> float | None:
    """The learning rate with which the run of `init-from` trained the same model alike."""
    summary, now = _earlier_summary(settings), settings.as_config()
    if not summary or any(summary.config.get(key, now[key]) != now[key] for key in _OF_THE_RATE):
        return None
    rate = summary.pilot.learning_rate if summary.pilot else summary.config["learning-rate"]
    return float(f"{rate:.3g}")


def earlier_trainable(settings: Settings) -> str:
    """That of the run of `init-from`."""
    summary = _earlier_summary(settings)
    return str(summary.config.get("trainable", "all")) if summary else "all"


def _still_apt(settings: Settings, earlier: Config) -> set[str]:
    """The keys whose meaning the user's own keys have not changed."""
    now, names = settings.as_config(), set(_OF_THE_MODEL)
    changed = {key for key in settings.chosen_keys & earlier.keys() if now[key] != earlier[key]}
    if ARRAYS not in (settings.dataset, earlier.get("dataset")):
        names |= _OF_THE_FILES
        clients = int(earlier.get("num-partitions", 0))
        has_room = all((count or 0) <= clients for count in settings.fixed_counts)
        if has_room and not changed & {"partition", "num-partitions"}:
            names |= {"partition", "num-partitions"}
    return names - _OF_THE_LABEL if changed & {"label-column", "task"} else names


def _earlier_config(settings: Settings) -> Config:
    """A resumed run has the keys that it began with. Any fault of the files is reported later."""
    with contextlib.suppress(FedmooError, OSError):
        is_resumed = settings.resume and settings.output_dir
        if saved := is_resumed and read_checkpoint(expanded(settings.output_dir)):
            return saved.config
    summary = _earlier_summary(settings)
    return summary.config if summary else {}


def _earlier_summary(settings: Settings) -> Summary | None:
    if not settings.init_from:
        return None
    with contextlib.suppress(FedmooError, OSError):
        path = expanded(settings.init_from)
        folder = path if path.is_dir() else path.parent
        return summary_in(folder.parent if folder.name == OWN_MODELS else folder)
    return None
