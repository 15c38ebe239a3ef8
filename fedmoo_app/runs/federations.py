"""From settings to a run's clients, simulated or real.

A private run without a public schema gets one here, from noised statistics of the clients' data.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.text import listed
from fedmoo_app.data.clients.federation import (
    DataSettings,
    Federation,
    load_simulated,
    simulate,
    with_test_clients,
)
from fedmoo_app.data.clients.outside import checked_test_clients, named_sites
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.conforming import has_few_strangers
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.readers.builtin import canonical_name
from fedmoo_app.data.readers.cells import category_of, is_gap, listed_names
from fedmoo_app.data.sites.agreement import (
    PRESUMED_CLASSES,
    federate,
    not_excluded,
    united_layout,
    with_test_sites,
)
from fedmoo_app.data.sites.disclosure import layout_of
from fedmoo_app.privacy.randomness import Stream, secret_stream
from fedmoo_app.privacy.schema import Holders, Needs, noised_schema
from fedmoo_app.privacy.statistics import Statistics, added, as_one_unit, is_sound, noised
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.protocol.statistics import Answer, Query
from fedmoo_app.records.schema import NoisedSchema, Schema
from fedmoo_app.records.site_cards import SITES, SiteCard, read_cards
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import Settings
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.tasks.networks.models import MODELS


@dataclass(frozen=True)
class Sites:
    """`ask` returns the answers of the sites that it names, in the order of their names."""

    cards: Sequence[SiteCard]
    ask: Callable[[Sequence[str], Sequence[Query]], list[list[Answer]]]


def simulated(
    settings: Settings,
    known: NoisedSchema | None = None,
    load: Callable[[DataSettings], Dataset] = load_simulated,
) -> Federation:
    """`known` is the schema that another process has made for this run."""
    _check_study_keys(settings, is_simulated=True)
    known = known or settings.origin.noised
    data = data_settings(settings, known)
    dataset = load(data)
    if data.options.is_private and not data.inherited:
        known = _of_one_holder(settings, data, dataset)
        data = data_settings(settings, known)
        dataset = dataset if dataset.cells is None else load(data)
    federation = _with_schema(simulate(data, dataset), known)
    return with_test_clients(federation, data, load) if _has_test_clients(settings) else federation


def of_sites(
    settings: Settings, sites: Sites, known: NoisedSchema | None = None, late: Sequence[str] = ()
) -> Federation:
    known = known or settings.origin.noised
    data = for_sites(settings, known)
    outside = checked_test_clients(settings.test_clients, sorted(c.name for c in sites.cards))
    tested = [card for card in sites.cards if card.name in outside]
    sites = replace(sites, cards=[card for card in sites.cards if card.name not in outside])
    if data.options.is_private and not data.inherited:
        asked = replace(sites, cards=not_excluded(sites.cards, data.tolerance))
        known = _of_many_holders(settings, asked)
    fixed = known.data if known else data.inherited
    federation = federate(sites.cards, fixed, late, data.tolerance, settings.conventions)
    federation = _with_schema(federation, known)
    return with_test_sites(federation, tested, data.tolerance) if tested else federation


def for_sites(settings: Settings, known: NoisedSchema | None = None) -> DataSettings:
    """A private run whose schema has no noise takes that schema from the stored cards."""
    _check_study_keys(settings, is_simulated=False)
    data = data_settings(settings, known)
    if not data.privacy or data.options.is_private or data.inherited:
        return data
    folder = expanded(settings.output_dir)
    cards = list(read_cards(folder).values())
    if not cards and settings.sites:
        raise FedmooError(f"Cannot resume: {folder / SITES} is missing, and has the run's schema.")
    if not cards:
        return data
    schema = federate(cards, conventions=settings.conventions).schema
    return replace(data, inherited=schema, is_agreed=True)


def _has_test_clients(settings: Settings) -> bool:
    return bool(settings.test_clients.replace(",", "").strip())


def _check_study_keys(settings: Settings, is_simulated: bool) -> None:
    """Before any data are read, or any privacy is spent."""
    if settings.privacy and not settings.num_server_rounds:
        problem = "gives only a table of the data, which has no noise and does not go with privacy"
        raise SettingError("num-server-rounds", 0, problem, 100)
    if not _has_test_clients(settings):
        return
    names, personal = settings.test_clients, parse_personalisation(settings.personalise)
    problems: dict[str, object] = {
        f"needs real sites or partition=site, and partition={settings.partition} deals all "
        "clients from one dataset": is_simulated and not site_rule(settings.partition),
        "sends scores without noise, so under privacy it needs exact-scores=true": (
            settings.privacy and not settings.exact_scores
        ),
        f"does not go with personalise={settings.personalise}, whose shared model has untrained "
        "layers": personal and personal.local,
    }
    for key in ("required-clients", "excluded-clients"):
        others = [each.strip() for each in str(settings.as_config()[key]).split(",")]
        both = named_sites(names, list(filter(None, others)))
        problems[f"names {listed(both)}, as {key} does"] = both
    for problem in (problem for problem, applies in problems.items() if applies):
        raise SettingError("test-clients", names, problem, "")


def _with_schema(federation: Federation, known: NoisedSchema | None) -> Federation:
    warnings = [*federation.warnings, *(known.warnings if known else ())]
    return replace(federation, noised=known, warnings=warnings)


def _of_one_holder(settings: Settings, data: DataSettings, dataset: Dataset) -> NoisedSchema:
    """A simulation has all the data in one place, so it adds the noise once."""
    whole = simulate(data, replace(dataset, unused_train=np.empty(0, np.int64)))
    dealt = whole.data
    assert dealt is not None
    excluded = data.excluded(whole.roster.names)
    shards = [client.shard for number, client in dealt.clients.items() if number not in excluded]
    of_clients, least = settings.privacy == "client", settings.min_category_rows
    statistics = Statistics(dataset, shards, of_clients, least)

    def ask(queries: Sequence[Query]) -> list[Answer]:
        return [statistics.noised(q, statistics.exact(q), _stream(settings, q)) for q in queries]

    units = statistics.units
    holders = Holders(ask, lambda schema: has_few_strangers(dataset, schema), units, units)
    placeholder = {"class_names": PRESUMED_CLASSES if dataset.class_names else ()}
    public = dataset.class_names if canonical_name(settings.dataset) else ()
    return _estimated(settings, Schema(**layout_of(dataset) | placeholder), holders, public)


def _of_many_holders(settings: Settings, sites: Sites) -> NoisedSchema:
    names, of_clients = sorted(card.name for card in sites.cards), settings.privacy == "client"
    # Under privacy=client, the classes that the server is trusted to see.
    seen: set[str] = set()

    def pooled(query: Query, answers: Sequence[Answer]) -> Answer:
        if not of_clients:
            return added(answers)
        total = added(list(map(as_one_unit, answers)))
        seen.update(total.names[0] if query.channels[0].source == "class" else ())
        return noised(query, total, _stream(settings, query), 1, of_clients)

    def ask(queries: Sequence[Query]) -> list[Answer]:
        by_site = sites.ask(names, queries)
        for name, own in zip(names, by_site, strict=True):
            if len(own) != len(queries) or not all(map(is_sound, queries, own)):
                raise FedmooError(f"Site {name!r} cannot take part: its statistics are malformed.")
        return list(map(pooled, queries, zip(*by_site, strict=True)))

    sizes, warnings = [card.size for card in sites.cards], list[str]()
    counts = (len(sizes), len(sizes)) if of_clients else (sum(sizes), max(sizes), len(sizes))
    layout = united_layout(sites.cards, warnings)
    holders = Holders(ask, lambda schema: seen <= set(schema.class_names), *counts)
    found = _estimated(settings, layout, holders)
    return found.model_copy(update={"warnings": (*warnings, *found.warnings)})


def _estimated(
    settings: Settings, layout: Schema, holders: Holders, classes: tuple[str, ...] = ()
) -> NoisedSchema:
    needs = Needs(
        vocabulary=layout.input_kind == "tokens" and settings.model in MODELS,
        white=layout.input_kind == "image" and ModelName.parse(settings.model) is not None,
        classes=classes,
        kept_columns=listed_names(settings.keep_columns),
        named_classes={category_of(n) for n in LabelMap(settings.label_map).names if not is_gap(n)},
    )
    return noised_schema(layout, holders, needs, settings.pick(Terms), secrets.token_hex(12))


def _stream(settings: Settings, query: Query) -> Stream:
    purpose = ascii((query.kind, [channel.source for channel in query.channels]))
    return secret_stream(settings.privacy_seed, purpose, 0)
