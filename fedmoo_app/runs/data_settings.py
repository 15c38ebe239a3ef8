"""The settings' share for whoever loads the data."""

from fedmoo_app.data.federation import DataSettings
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.clashes import Need, needs_of, terms_of
from fedmoo_app.runs.resume import began_under_first_rules
from fedmoo_app.runs.warm_start import inherited_schema
from fedmoo_app.strategies.terms import group_columns
from fedmoo_app.tasks.build import task_class


def data_settings(settings: Settings) -> DataSettings:
    holds_out = any(Need.HELD_OUT in need for need in needs_of(settings).values())
    inherited = inherited_schema(settings)
    kind: str = settings.input_kind
    if kind == "auto" and inherited and inherited.input_kind != "text":
        kind = inherited.input_kind
    options = settings.pick(
        ReadOptions,
        input_kind=kind,
        cleared_columns=settings.category_columns,
        features=(),
        group_columns=group_columns(terms_of(settings)),
        has_first_rules=began_under_first_rules(settings),
        target_kind=task_class(settings.task).target_kind,
        pretrained=settings.model if ModelName.parse(settings.model) else "",
    )
    held_out = settings.reference_samples if holds_out else 0
    return settings.pick(DataSettings, held_out=held_out, options=options, inherited=inherited)
