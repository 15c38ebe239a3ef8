"""Loads a site's data under its own keys, with errors that do not quote them."""

import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, NoSamplesError, SettingError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.groups import refused
from fedmoo_app.data.lazy import LazySamples, Raw
from fedmoo_app.data.loading import load_dataset, locate_dataset, names_function
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import listed_names, normalise_name
from fedmoo_app.data.readers.tables import AbsentColumnsError
from fedmoo_app.data.tables.identifiers import classes_identify
from fedmoo_app.data.targets import target_array
from fedmoo_app.records.site_config import SiteConfig

_UNREADABLE = "cannot be read; the SuperNode's own log says why"
# An error about one of these keys quotes no data, so it may go to the server.
_OPEN_KEYS = ("model", "columns", "encoding", "label-map", "groups")

_Error = TypeVar("_Error", bound=FedmooError)


class LackedColumnsError(FedmooError):
    """The run drops columns that the site does not have. Its arguments are their names."""


def without_dropping(settings: DataSettings, lacked: Collection[str]) -> DataSettings:
    words = settings.options.drop_columns.split(",")
    kept = ",".join(word for word in words if normalise_name(word) not in lacked)
    return replace(settings, options=replace(settings.options, drop_columns=kept))


def check_dropped_somewhere(dropped: str, lacked: Mapping[str, Collection[str]]) -> None:
    """`lacked` is by site. A name that all lack is misspelt, and its column would train."""
    for name in listed_names(dropped):
        if lacked and all(name in own for own in lacked.values()):
            rest = ",".join(each for each in listed_names(dropped) if each != name)
            raise SettingError("drop-columns", dropped, f'no site has a column "{name}"', rest)


def model_at(site: SiteConfig, model: str) -> str:
    """A pretrained model under the name of the site's own copy, if it has one."""
    name = ModelName.parse(model)
    return str(replace(name, name=site.model_path)) if name and site.model_path else model


def options_at(site: SiteConfig, run: ReadOptions) -> ReadOptions:
    """The run's options under the site's keys. Only the site may clear identifying columns."""
    keys = {key: getattr(site, key, "") or value for key, value in run.table}
    dropped = (run.drop_columns, site.drop_columns)
    if run.conventions.site_drops_alone and site.drop_columns:
        dropped = ("", site.drop_columns)
    return replace(
        run,
        text_column=site.text_column or run.text_column,
        takes_image_ids=bool(site.image_column),
        subject_column=site.subject_column or run.subject_column,
        drop_columns=",".join(filter(None, dropped)),
        pretrained=model_at(site, run.pretrained),
        table=run.table.replaced(**keys),
        category_columns=",".join(filter(None, (run.category_columns, site.category_columns))),
        cleared_columns=site.category_columns,
        # It trains on rare categories that other sites have disclosed; only its card omits them.
        min_category_rows=0,
        conventions=run.conventions.model_copy(update={"keeps_identifiers": False}),
    )


def load_own(
    settings: DataSettings,
    config: SiteConfig,
    discreet: bool,
    has_joined: bool,
    features: tuple[str, ...] = (),
) -> Dataset:
    """`data-path` is a path, a function, or the `path` of the run's function."""
    name, path = config.data_path, ""
    if not names_function(name):
        if names_function(settings.dataset) and _takes_path(settings.dataset):
            name, path = settings.dataset, name
        else:
            try:
                locate_dataset(name)
            except SettingError:
                problem = f"there is no {Path(name).absolute()}"
                raise SettingError("data-path", name, problem, "/data/ward.csv") from None
    options = options_at(config, settings.options)
    _check_groups_may_leave(options.group_columns, config)
    texts = {normalise_name(options.text_column), *listed_names(options.text_column)}
    is_dropped = texts & {*listed_names(config.drop_columns)}
    if is_dropped and not config.text_column:
        problem = "is among this site's drop-columns, so the run may not train on it"
        raise SettingError("text-column", options.text_column, problem, "review")
    label_column = config.label_column or settings.label_column
    key = hashlib.sha256(ascii((config.name, name, path, label_column, options)).encode())
    memo = None
    if names_function(name):
        from fedmoo_app.data.readers.own import Memo

        memo = Memo(locations.cache() / "labels" / key.hexdigest()[:24], has_joined)
    options = replace(options, features=features)
    try:
        dataset = load_dataset(
            name, path, label_column=label_column, allow_one_class=True, options=options, memo=memo
        )
    except FedmooError as error:
        if isinstance(error, SettingError) and error.args[0] in _OPEN_KEYS:
            raise
        absent = _cause(error, AbsentColumnsError)
        lacked = {*map(normalise_name, absent.names if absent else ())}
        lacked &= {*listed_names(settings.options.drop_columns)}
        if lacked := lacked - {*listed_names(config.drop_columns)}:
            raise LackedColumnsError(*sorted(lacked)) from None
        problem = error.args[2] if isinstance(error, SettingError) else str(error)
        if discreet:
            logging.getLogger("fedmoo").error("%s", error)
            problem = "has no samples" if _cause(error, NoSamplesError) else _UNREADABLE
        raise SettingError("data-path", config.data_path, problem, "/data/ward.csv") from None
    # Under privacy, only the classes that pass the noise are judged, as no row may cause a refusal.
    named = dataset.class_names or dataset.schema.tag_names
    check_classes_may_leave(config, settings, dataset, () if settings.privacy else named)
    if dataset.guess and not has_joined:
        tell_once(f"Note on {dataset.name}: its inputs are {dataset.guess}.")
    return _with_discreet_errors(dataset) if discreet else dataset


def check_classes_may_leave(
    config: SiteConfig, settings: DataSettings, dataset: Dataset, classes: Sequence[str]
) -> None:
    """Labels are disclosed, so the run may not choose a withheld column as the label."""
    label_column, dropped = settings.label_column, config.drop_columns
    if config.label_column or not dataset.has_label_column:
        return
    if {normalise_name(label_column), *listed_names(label_column)} & {*listed_names(dropped)}:
        problem = "is among this site's drop-columns, but would be disclosed as labels"
    elif classes and classes_identify(label_column, classes):
        problem = "looks like names, identifiers or dates, which would be disclosed as classes"
    else:
        return
    problem += "; a site allows that by setting `label-column` in its node config"
    raise SettingError("label-column", label_column, problem, "diagnosis")


def _check_groups_may_leave(columns: tuple[str, ...], config: SiteConfig) -> None:
    """Counts by group are disclosed, so the run may not group by a column that the site drops."""
    withheld = {*listed_names(config.drop_columns)} - {*listed_names(config.category_columns)}
    if asked := withheld.intersection(columns):
        problem = "is among this site's drop-columns; its category-columns can allow counts"
        raise refused(min(asked), problem)


def _cause(error: BaseException | None, kind: type[_Error]) -> _Error | None:
    return error if error is None or isinstance(error, kind) else _cause(error.__cause__, kind)


def _with_discreet_errors(dataset: Dataset) -> Dataset:
    """Lazy samples are read, and may fail, at any time."""
    train, test = dataset.x_train, dataset.x_test
    if not (isinstance(train, LazySamples) and isinstance(test, LazySamples)):
        return dataset

    def reader(items: np.ndarray, seed: int) -> tuple[Raw, np.ndarray]:
        try:
            x, y = train.reader(items, seed)
            kind = dataset.schema.target_kind
            return x, y if kind == "class" else target_array("the targets", y, kind)
        except FedmooError as error:
            logging.getLogger("fedmoo").error("%s", error)
            raise FedmooError(f"a sample {_UNREADABLE}") from None

    return replace(
        dataset, x_train=replace(train, reader=reader), x_test=replace(test, reader=reader)
    )


def _takes_path(function: str) -> bool:
    # Imported only here, as a light site has no torch.
    from fedmoo_app.data.readers.own import takes_path

    return takes_path(function)
