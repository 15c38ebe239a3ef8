"""A run's settings as a page shows them: those that had an effect, and the model for what it is."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmoo_app.report.page import Cell
from fedmoo_app.report.stored import LOCAL_KEYS, Run

_OFF_AT_ZERO = (
    *("min-category-rows", "samples-per-client", "momentum", "weight-decay", "warmup-rounds"),
    *("local-steps", "budget-mb", "target-accuracy", "patience", "pilot", "resume", "tensorboard"),
    *("saved-step", "weight-average", "pace-mb", "budget-spend", "budget-seconds"),
)
# Tables of runs have columns of their own for the counts.
_UNCOMPARED = (*LOCAL_KEYS, "n-ac", "n-sc")
_DENSE = {"cnn": "one hidden layer", "mlp": "two hidden layers"}


def spelled(value: Cell) -> Cell:
    return str(value).lower() if isinstance(value, bool) else value


def spelled_out(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={spelled(settings[key])}" for key in keys if key in settings)


def shown_settings(run: Run) -> dict[str, Cell]:
    idle = _idle_keys(run)
    shown = {key: spelled(value) for key, value in run.config.items() if key not in idle}
    return shown | {"model": _model_name(run)} if "model" in shown else shown


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Those that differ, and had an effect on at least one of the runs."""
    configs = [run.config for run in runs if run.summary]
    keys = dict.fromkeys(key for run in runs for key in shown_settings(run))
    return [k for k in keys if k not in _UNCOMPARED and len({each.get(k) for each in configs}) > 1]


def has_criteria(run: Run) -> bool:
    return bool(run.config.get("lambda") and run.config.get("criteria"))


def _model_name(run: Run) -> str:
    """The built-in models take their form from the data, and "cnn" may have no convolution."""
    model = str(run.config["model"])
    if model not in _DENSE:
        return model
    if run.input_kind == "text":
        return "bag of words"
    if run.input_kind == "table":
        return f"dense network with {_DENSE[model]}"
    return "default network" if model == "cnn" and not run.input_kind else model


def _idle_keys(run: Run) -> set[str]:
    config = run.config
    active = {
        ("criteria", "scalarization"): has_criteria(run),
        ("lambda",): config.get("criteria"),
        ("plan-goal", "surrogate", "regressor"): run.summary and run.summary.planned,
        ("plan-scope", "compute-limit"): config.get("plan-scope") == "all",
        ("upload-share",): config.get("pace-mb"),
        ("wait-timeout",): run.has_sites,
        ("dataset", "partition", "num-partitions"): not run.has_sites,
        ("num-partitions",): not str(config.get("partition")).startswith("site"),
        ("decimal-mark", "missing"): run.input_kind in ("table", "text", ""),
        ("objectives",): run.has_classes or config.get("objectives") != "cross-entropy",
        ("threshold",): run.roster and len(run.roster.class_names) == 2,
    }
    idle = {key for keys, is_active in active.items() if not is_active for key in keys}
    return idle | {k for k, v in config.items() if v == "" or (k in _OFF_AT_ZERO and not v)}
