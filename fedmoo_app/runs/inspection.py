"""How a site's data are read and what it would disclose, found without any run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.client.site.data import check_dropped_somewhere
from fedmoo_app.client.site.site import Site
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.dataset import Column
from fedmoo_app.data.loading import locate_dataset, names_function
from fedmoo_app.data.readers.cells import MISSING, listed_names
from fedmoo_app.data.readers.site_folder import site_entries
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.data.sites.agreement import federate, united_layout
from fedmoo_app.data.sites.disagreements import DisagreementError, Tolerance
from fedmoo_app.data.tables.features import feature_name
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.records.site_config import SiteConfig, parse_site_config
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import DEFAULTS, Settings, all_keys, parse_settings
from fedmoo_app.tasks.keys import FINE_TUNED

_NODE_KEYS = {field.alias for field in SiteConfig.model_fields.values()} - {"data-path"}
_RUN_KEYS = {name for name, key in all_keys().items() if key.inspected}


def inspect(data: str, config: Mapping[str, str]) -> dict[str, Any]:
    """`config` is node config, and run config where a site has no such key."""
    # Only a tokenizer is worth a download.
    keys = _NODE_KEYS | _RUN_KEYS - (set() if config.get("task") in FINE_TUNED else {"model"})
    if unknown := sorted(config.keys() - keys):
        known = ", ".join(sorted(map(str, keys)))
        raise FedmooError(f"{unknown[0]} is no key of inspect. The keys are {known}.")
    for_run = {key: value for key, value in config.items() if key in DEFAULTS}
    settings = parse_settings(for_run)
    own = {key: value for key, value in config.items() if key in _NODE_KEYS}
    if site_rule(settings.partition):
        # It is the run's then, and one site may lack a column.
        own.pop("drop-columns", None)
    sites, cards, lacked = [], [], {}
    for node_config in _sites(data, settings):
        with _without_data_path():
            site = Site(
                data_settings(settings), parse_site_config(own | node_config), discreet=False
            )
            cards.append(site.card(settings.pick(HostSettings)))
        sites.append(_described(site, cards[-1], settings))
        lacked[site.config.name] = site.lacked
    check_dropped_somewhere(settings.drop_columns, lacked)
    warnings: list[str] = []
    if len(cards) > 1 and not settings.privacy:
        try:
            warnings += federate(cards, tolerance=settings.pick(Tolerance)).warnings
        except DisagreementError as error:
            warnings.append(f"A run on these sites would be refused. {error}")
    elif len(cards) > 1 and not settings.schema_from:
        united_layout(cards, warnings)
    return {"format": 1, "sites": sites, "warnings": warnings}


@contextmanager
def _without_data_path() -> Iterator[None]:
    """A site blames that key for a fault in its file, but inspect has no such key."""
    try:
        yield
    except SettingError as error:
        key, path, problem, _ = error.args
        if key != "data-path":
            raise
        raise FedmooError(problem if Path(path).name in problem else f"{path}: {problem}") from None


def _sites(data: str, settings: Settings) -> Iterator[dict[str, str]]:
    path = locate_dataset(data)
    if path is None and not names_function(data):
        raise FedmooError(f"{data} is a public dataset's name; inspect takes a path or a function.")
    rule = site_rule(settings.partition)
    if settings.partition != "iid" and not (rule and not rule.column and path and path.is_dir()):
        raise FedmooError(
            "inspect takes DATA as one site's, or with partition=site as a folder of sites. "
            "Leave a column of sites out with drop-columns."
        )
    if not rule:
        yield {"data-path": str(path or data)}
        return
    columns = Columns(settings.label_column, "", data_settings(settings).options)
    for name, entry in site_entries(Path(path or data), columns)[0].items():
        yield {"data-path": str(entry), "name": name}


def _categories(column: Column) -> set[str]:
    return set(column.features) - {column.name, feature_name(column.name, MISSING)}


def _described(site: Site, card: SiteCard, settings: Settings) -> dict[str, Any]:
    dataset, disclosed = site.dataset, set(card.feature_names)
    return {
        "name": card.name,
        "training_samples": len(dataset.y_train),
        "test_samples": len(dataset.y_test),
        "label_column": settings.label_column if dataset.columns or card.text_column else "",
        "dropped_columns": [n for n in listed_names(settings.drop_columns) if n not in site.lacked],
        "min_category_rows": site.least_rows,
        "has_public_schema": bool(settings.privacy and settings.schema_from),
        "columns": [
            {key: value for key, value in asdict(column).items() if key != "is_text"}
            | {"features": len(column.features)}
            | {"categories": len(_categories(column))}
            | {"undisclosed_categories": len(_categories(column) - disclosed)}
            | {"undisclosed_features": len(set(column.features) - disclosed)}
            for column in dataset.columns
        ],
        "disclosed": card.model_dump(mode="json"),
    }
