"""Picks from the settings what the data loaders need."""

from dataclasses import replace

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.marked_text import transformers_name
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.records.schema import MARKED_KINDS, NoisedSchema, Schema
from fedmoo_app.runs.clashes import needs_of, refuse_banned, terms_of
from fedmoo_app.runs.saved.warm_start import inherited_schema
from fedmoo_app.settings import Settings
from fedmoo_app.stages.base import Need
from fedmoo_app.strategies.terms import group_columns
from fedmoo_app.tasks.build import task_class


def data_settings(settings: Settings, noised: NoisedSchema | None = None) -> DataSettings:
    """`noised` is a private run's schema, once it has one."""
    refuse_banned(settings)
    conventions, noised = settings.conventions, noised or settings.origin.noised
    holds_out = any(Need.HELD_OUT in need for need in needs_of(settings).values())
    if task_class(settings.task).target_kind in MARKED_KINDS:
        transformers_name(settings.model)
    inherited = inherited_schema(settings)
    kind: str = settings.input_kind
    if kind == "auto" and inherited and inherited.input_kind not in ("text", "tensors"):
        kind = inherited.input_kind
    options = settings.pick(
        ReadOptions,
        input_kind=kind,
        cleared_columns=settings.category_columns,
        features=(),
        takes_image_ids=True,
        reads_test_clients=False,
        is_private=bool(settings.privacy) and not conventions.exact_schema,
        group_columns=group_columns(terms_of(settings)),
        target_kind=task_class(settings.task).target_kind,
        masks_labels=settings.task == "multilabel" and not conventions.needs_all_labels,
        pretrained=settings.model if ModelName.parse(settings.model) else "",
    )
    if settings.schema_from:
        if inherited:
            problem = "does not go with init-from, whose run has a schema of its own"
            raise SettingError("schema-from", settings.schema_from, problem, "")
        inherited = _public_schema(settings, options)
    held_out = settings.reference_samples if holds_out else 0
    inherited, is_agreed = noised.data if noised else inherited, noised is not None
    return settings.pick(
        DataSettings, held_out=held_out, options=options, inherited=inherited, is_agreed=is_agreed
    )


def _public_schema(settings: Settings, options: ReadOptions) -> Schema:
    """Its file is read by the run's keys. It need not have the column of the sites or subjects."""
    stratified = options.conventions.model_copy(update={"unstratified_split": False})
    plain = replace(options, is_private=False, conventions=stratified)
    try:
        schema = load_dataset(
            settings.schema_from,
            label_column=settings.label_column,
            options=replace(plain, group_columns=(), min_category_rows=0, subject_column="none"),
        ).schema
    except FedmooError as error:
        problem = error.args[2] if isinstance(error, SettingError) else str(error).rstrip(".")
        raise SettingError("schema-from", settings.schema_from, problem, "public.csv") from None
    sites = site_rule(settings.partition)
    others = {
        normalise_name(sites.column) if sites else "",
        normalise_name(settings.subject_column),
    } - {"none"}
    kept = [n for n, name in enumerate(schema.feature_names) if column_of(name) not in others]
    return schema if len(kept) == len(schema.feature_names) else schema.with_features(kept)
