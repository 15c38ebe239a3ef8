"""Writes small tables, and loads them with run-config keys."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import simulated

from fedmoo_app.client.site.site import Site
from fedmoo_app.data.sites.agreement import federate
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.site_config import parse_site_config
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings, run_config


def write(name, columns, has_header=True):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
        return path
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(*columns.values(), strict=True)
        csv.writer(file).writerows([columns, *rows] if has_header else rows)
    return path


def patients(rows=100, seed=0, scale=1, labels=("well", "ill"), **columns):
    rng, is_ill = np.random.default_rng(seed), np.arange(rows) % 2
    weight = (scale * (70 + 14 * is_ill + rng.normal(0, 5, rows))).round(2)
    others = {
        name: np.resize(np.array(each, object), rows).tolist() for name, each in columns.items()
    }
    return {"weight": weight.tolist(), **others, "label": [labels[each] for each in is_ill]}


def federation(dataset, **keys):
    return simulated(
        parse_settings(run_config({"num-partitions": 1}, {"dataset": dataset, **keys}))
    )


def loaded(dataset, **keys):
    return federation(dataset, **keys).data.dataset


def site(path, run=None, **node_config):
    """The site and its card."""
    settings = parse_settings(run_config(None, run or {}))
    config = parse_site_config(run_config(None, {"data_path": path, **node_config}))
    own = Site(data_settings(settings), config)
    return own, own.card(settings.pick(HostSettings))


def of_sites(*paths, run=None):
    return federate([site(path, run)[1] for path in paths])
