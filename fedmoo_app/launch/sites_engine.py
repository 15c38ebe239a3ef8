"""`fedmoo federation`: one run on real SuperNodes that last as long as it does."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmoo_app.backends.devices import choose_device, torch_threads
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import cache_in
from fedmoo_app.base.log import Log
from fedmoo_app.client.site.data import check_dropped_somewhere
from fedmoo_app.client.site.privacy_budget import SiteBudget
from fedmoo_app.client.site.site import Site
from fedmoo_app.client.site.terms import check_terms, demands_privacy
from fedmoo_app.launch.engine import working_directory
from fedmoo_app.launch.local_sites import as_simulation, described_site, split_into_sites
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import stream_run
from fedmoo_app.launch.superlink import scratch_folder
from fedmoo_app.launch.supernodes import local_federation
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import Answer, Query
from fedmoo_app.records.plan import Counts
from fedmoo_app.records.schema import NoisedSchema
from fedmoo_app.records.site_cards import as_at_the_start, naming_changed, read_cards
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.runs.federations import Sites, for_sites, of_sites
from fedmoo_app.runs.job import checked_folder, prepare
from fedmoo_app.runs.paths import with_absolute_paths
from fedmoo_app.runs.planning.traits import scores_wanted
from fedmoo_app.settings import Settings
from fedmoo_app.surrogate.site_scores import site_scores


def run_federation(
    settings: Settings, descriptions: Sequence[str], count: int, log: Log
) -> dict[str, Any]:
    """The sites are those of `descriptions`, or `count` parts of the run's dataset."""
    if bool(descriptions) == bool(count):
        raise FedmooError("Give either --site for each site, or --sites N to split `dataset`.")
    if settings.sites:
        raise SettingError("sites", settings.sites, "--site or --sites gives the sites here", "")
    settings = with_absolute_paths(settings)
    choose_device(settings.device)
    with scratch_folder() as scratch:
        sites, noised = [described_site(text) for text in descriptions], None
        if count:
            whole = as_simulation(settings, count)
            settings, sites = split_into_sites(settings, count, scratch / "data", whole)
            noised = whole.noised
        settings = settings.replaced(sites=str(len(sites)))
        with cache_in(scratch / "cache" if count else None):
            counts = _prepared(settings, sites, log, noised)
            app = scratch / "app"
            stage_app(settings, app, is_local=True)
            log(
                "Starting a SuperLink and one SuperNode per site, with TLS and node authentication."
            )
            with local_federation(scratch, working_directory(app), sites) as superlink:
                log(f"The SuperLink is at {superlink.address}.")
                return stream_run(superlink, app, [], log, lambda: counts)


def _prepared(
    settings: Settings, configs: Sequence[SiteConfig], log: Log, noised: NoisedSchema | None = None
) -> Counts:
    """The sites' data are on this machine, so the job is prepared before Flower starts."""
    saved = checked_folder(settings)
    data, host = for_sites(settings, noised), settings.pick(HostSettings)
    run, wanted = saved.privacy_run if saved else "", scores_wanted(settings)
    sites, cards, validates = [], [], False
    for config in sorted(configs, key=lambda config: config.name):
        with _naming_site(config):
            sites.append(site := Site(data, config, discreet=False))
            check_terms(config, host, data, run)
            if demands_privacy(config):
                SiteBudget(config, host.terms).check_room(run)
            cards.append(site.card(host, site_scores(site.dataset, () if config.light else wanted)))
            validates |= site.validates and cards[-1].scores == "all"
    known = read_cards(Path(settings.output_dir)) if saved else {}
    cards = as_at_the_start(cards, known)
    if not saved:
        check_dropped_somewhere(settings.drop_columns, {s.config.name: s.lacked for s in sites})

    def answers(site: Site, queries: Sequence[Query]) -> list[Answer]:
        with _naming_site(site.config):
            return site.answers(queries, host.terms)

    def ask(asked: Sequence[str], queries: Sequence[Query]) -> list[list[Answer]]:
        return [answers(site, queries) for site in sites if site.config.name in asked]

    present = Sites(cards, ask)
    federation = of_sites(settings, present, noised, saved.late_sites if saved else ())
    with torch_threads(settings.threads), naming_changed(cards, known):
        return prepare(settings, log, replace(federation, validates=validates)).counts


@contextlib.contextmanager
def _naming_site(config: SiteConfig) -> Iterator[None]:
    try:
        yield
    except FedmooError as error:
        raise FedmooError(f"Site {config.name!r} cannot take part: {error}") from None
