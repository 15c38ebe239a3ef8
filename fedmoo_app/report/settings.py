"""A run's settings as a page shows them: those that had an effect, and the model for what it is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedmoo_app.base.keys import AUTO, When
from fedmoo_app.records.plan import Plan, SafePlan
from fedmoo_app.records.stored_config import AUTO_KEYS
from fedmoo_app.report.page import Cell
from fedmoo_app.report.stored import LOCAL_KEYS, Run
from fedmoo_app.settings import all_keys
from fedmoo_app.tabular import TABLE_MODELS

# Tables of runs have columns of their own for the counts.
_UNCOMPARED = (*LOCAL_KEYS, "n-ac", "n-sc")
_OF_NETWORKS = {
    *("trainable", "optimizer", "learning-rate", "learning-rate-decay", "schedule", "batch-size"),
    *("local-epochs", "aggregator", "codec", "downlink-codec", "scalarization", "compute-limit"),
    *("device", "precision", "threads"),
}
_DENSE = {"cnn": "one hidden layer", "mlp": "two hidden layers"}


def spelled(value: Cell) -> Cell:
    return str(value).lower() if isinstance(value, bool) else value


def spelled_out(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={spelled(settings[key])}" for key in keys if key in settings)


def shown_settings(run: Run) -> dict[str, Cell]:
    idle = _idle_keys(run)
    shown = {key: spelled(value) for key, value in run.config.items() if key not in idle}
    shown |= {name: "hidden" for name, key in all_keys().items() if key.secret and name in shown}
    if run.summary and isinstance(plan := run.summary.plan, Plan) and "plan-goal" in shown:
        # A budget changes what the stored default means.
        shown["plan-goal"] = plan.goal
    if "model" in shown:
        shown["model"] = model_name(str(shown["model"]), run.input_kind)
    return shown


def labelled_settings(run: Run) -> dict[str, Cell]:
    """The settings in effect that describe the method, by their labels."""
    shown = shown_settings(run)
    return {
        key.label: shown[name] for name, key in all_keys().items() if key.label and name in shown
    }


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Those that differ, and had an effect on at least one of the runs."""
    configs = [run.config for run in runs if run.summary]
    keys = dict.fromkeys(key for run in runs for key in shown_settings(run))
    return [k for k in keys if k not in _UNCOMPARED and len({each.get(k) for each in configs}) > 1]


def has_criteria(config: Mapping[str, Any]) -> bool:
    return bool(config.get("lambda") and config.get("criteria"))


def has_modelled_time(config: Mapping[str, Any]) -> bool:
    """Without any of these keys, it rests on default speeds and decides nothing."""
    keys = ("client-costs", "budget-seconds", "round-deadline")
    return any(map(config.get, keys)) or config.get("over-select", 1) != 1


def model_name(model: str, input_kind: str) -> str:
    """The built-in models take their form from the data, and "cnn" may have no convolution."""
    if model not in _DENSE:
        return model
    if input_kind == "text":
        return "bag of words"
    if input_kind == "table":
        return f"dense network with {_DENSE[model]}"
    return "default network" if model == "cnn" and not input_kind else model


def _idle_keys(run: Run) -> set[str]:
    config, plan = run.config, run.summary and run.summary.plan
    holds = {
        When.PLANNED: run.summary and run.summary.planned,
        When.WHOLE_RUN_PLANNED: plan.scope == "all" if plan else config.get("plan-scope") == "all",
        When.CRITERIA_WEIGHTED: has_criteria(config),
        When.REAL_SITES: run.has_sites,
        When.SIMULATED: not run.has_sites,
        When.PARTITIONED: not (run.has_sites or str(config.get("partition")).startswith("site")),
        When.TABLE: run.input_kind in ("table", "text", ""),
        When.TWO_CLASSES: run.roster and len(run.roster.class_names) == 2,
    }
    idle = {AUTO_KEYS, *(name for name, value in config.items() if value == "")}
    for name, key in all_keys().items():
        is_off = not (config.get(name) or key.default or key.always_shown)
        is_met = holds[key.needs] if isinstance(key.needs, When) else config.get(key.needs or "")
        if is_off or (key.needs and not is_met):
            idle.add(name)
    if not run.has_classes and config.get("objectives") == "cross-entropy":
        idle.add("objectives")
    if config.get("model") in TABLE_MODELS:
        idle |= _OF_NETWORKS
    if config.get("local-steps") not in (None, 0, AUTO):
        idle.add("local-epochs")
    if isinstance(plan, SafePlan):
        idle.add("plan-goal")
    selector, criteria = str(config.get("selector")), str(config.get("criteria"))
    # A selector of the user's own, module:Class, may ask for them.
    if not (re.search(r"filfl|:[^\W\d]", selector) or "reference" in criteria):
        idle.add("reference-samples")
    return idle
