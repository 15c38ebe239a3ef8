"""The sites of a federation on one machine: described by the user, or cut from one dataset."""

import os
import shlex
from pathlib import Path

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.loading import names_function
from fedmoo_app.data.readers import npz
from fedmoo_app.records.site_config import SiteConfig, parse_site_config
from fedmoo_app.runs.federations import simulated
from fedmoo_app.settings import DEFAULTS, Settings

_EXAMPLE = 'Example: --site "name=north data-path=north.csv price=0.02"'


def described_site(text: str) -> SiteConfig:
    """Parse a path, or node config as KEY=VALUE words. Paths become absolute."""
    config = {"data-path": text}
    if "=" in text and not os.path.exists(text):  # noqa: PTH110 - Path's raises on long names
        try:
            words = [word.partition("=") for word in shlex.split(text)]
        except ValueError as error:
            raise FedmooError(f"--site {text!r}: {error}. {_EXAMPLE}") from None
        if stray := [key for key, equals, _ in words if not (key and equals)]:
            raise FedmooError(f"--site {text!r}: {stray[0]!r} is not KEY=VALUE. {_EXAMPLE}")
        config = {key: value for key, _, value in words}
    site = parse_site_config(config)
    paths = {} if names_function(site.data_path) else {"data_path": site.data_path}
    paths |= {"model_path": site.model_path} if site.model_path else {}
    return site.model_copy(update={key: str(expanded(paths[key]).absolute()) for key in paths})


def as_simulation(settings: Settings, count: int) -> Federation:
    # The sites themselves hold samples out and cap them.
    whole = settings.replaced(num_partitions=count, validation_fraction=0, samples_per_client=0)
    # Test clients get files like the others, but shape nothing of how those are written.
    apart = ",".join(filter(None, (settings.excluded_clients, settings.test_clients)))
    return simulated(whole.replaced(excluded_clients=apart, test_clients=""))


def split_into_sites(
    settings: Settings, count: int, folder: Path, federation: Federation | None = None
) -> tuple[Settings, list[SiteConfig]]:
    """Write a file for each simulated client. Its objective and priority go in its node config."""
    federation = federation or as_simulation(settings, count)
    roster, pooled = federation.roster, federation.data
    assert pooled is not None
    if len(roster) != count:
        problem = f"makes {len(roster)} sites, so it needs --sites {len(roster)}"
        raise SettingError("partition", settings.partition, problem, "iid")
    if federation.schema.inputs:
        problem = (
            "has several inputs or a collate function, which --sites cannot write into files. "
            "Give each site with --site; its data-path reaches the function as `path`"
        )
        raise SettingError("dataset", settings.dataset, problem, "digits")
    folder.mkdir()
    data, sites = pooled.dataset, []
    for number, client in pooled.clients.items():
        path = folder / f"{number}.npz"
        rows = {"train": client.shard.train, "test": client.shard.test}
        rows = {split: own for split, own in rows.items() if len(own)}
        groups = {
            f"{column}_{split}": keys
            for split, own in rows.items()
            for column, keys in data.groups(split, own).items()
        }
        npz.write_prepared(path, data.schema, {k: data.raw(k, v) for k, v in rows.items()}, groups)
        terms = {"objective": client.objective, "priority": float(roster.priorities[number])}
        # The data were read as one, so the run's own minimum has been applied already.
        terms["min-category-rows"] = 1
        sites.append(
            parse_site_config({"data-path": str(path), "name": roster.names[number], **terms})
        )
    reset = {key: DEFAULTS[key] for key in ("objectives", "priorities")}
    reset |= {"min_category_rows": 0}
    # Partitions of one dataset share its units and labels, however much their data differ.
    reset |= {} if site_rule(settings.partition) else {"accept_differences": "all"}
    # A function would otherwise be asked to read the sites' files.
    reset |= {"dataset": DEFAULTS["dataset"]} if data.is_lazy else {}
    return settings.replaced(**reset), sites
