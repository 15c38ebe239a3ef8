"""Files that are right one by one, and could mislead together."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.conventions import Conventions

NOISE = np.random.default_rng(0).normal(size=60).tolist()
SORTED = ["no"] * 30 + ["yes"] * 30


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()


def write(name, **columns):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.mark.parametrize(("names", "sites"), [("north south", True), ("train1 train2", False)])
def test_a_row_counter_that_restarts_in_each_file_is_left_out(names, sites):
    for name in names.split():
        write(f"d/{name}.csv", row=range(60), noise=NOISE, label=SORTED)
    assert load_dataset("d", site_folders=sites).feature_names == ("noise",)


def test_a_row_counter_that_restarts_at_each_site_is_left_out():
    ages = [20 + number % 15 for number in range(120)]
    write("t.csv", row=[*range(60)] * 2, age=ages, ward="a" * 60 + "b" * 60, label=SORTED * 2)
    assert load_dataset("t.csv", site_column="ward").feature_names == ("age",)


@pytest.mark.parametrize(
    ("north", "south", "classes"),
    [("True False", "TRUE FALSE", ("false", "true")), ("00 01", "00 10", ("00", "01", "10"))],
)
def test_a_class_is_the_same_at_every_site(north, south, classes):
    write("d/north.csv", noise=NOISE, label=north.split() * 30)
    write("d/south.csv", noise=NOISE, label=south.split() * 30)
    assert load_dataset("d", site_folders=True).class_names == classes


def test_classes_that_differ_in_case_between_sites_are_one():
    write("d/north.csv", noise=NOISE, label=["Cat", "dog"] * 30)
    write("d/south.csv", noise=NOISE, label=["cat", "dog"] * 30)
    data = load_dataset("d", site_folders=True)
    assert data.class_names == ("Cat", "dog") and '"cat" as "Cat"' in data.notes[0]


@pytest.mark.parametrize(("name", "sites"), [("d", True), ("d/north.npz", False)])
def test_labels_from_1_beside_class_names_are_refused(name, sites):
    def classes(labels, **options):
        np.savez("d/north.npz", x=NOISE, y=labels * 20, class_names=["cat", "dog", "fox"])
        data = load_dataset(name, site_folders=sites, options=ReadOptions(**options))
        return data.class_names

    for labels in ([1, 2, 3], ["1", "2", "3"], [1.0, 2.0, 3.0], [-1, 0, 1]):
        with pytest.raises(SettingError, match="number them from 0 to 2"):
            classes(labels)
    assert (
        classes([10, 20, 30])
        == classes([1, 2, 3], conventions=Conventions(lenient=True))
        == ("cat", "dog", "fox")
    )
    assert classes([1, 2, 2]) == ("dog", "fox")


@pytest.mark.parametrize(
    ("x", "y", "group"),
    [
        ("x_train", "y_train", "y"),
        ("x", "y", "y"),
        ("train_images", "train_labels", "train_labels"),
    ],
)
def test_the_labels_of_an_archive_are_no_group(x, y, group):
    np.savez("a.npz", **{x: NOISE, y: [0, 1] * 30})
    with pytest.raises(SettingError, match="is the label itself"):
        load_dataset("a.npz", options=ReadOptions(group_columns=(group,)))


def test_two_versions_of_a_parquet_split_are_not_joined():
    for name in ("train", "train_scaled"):
        pq.write_table(pa.table({"noise": NOISE, "label": SORTED}), f"d/{name}.parquet")
    with pytest.raises(SettingError, match="several files for one split"):
        load_dataset("d")


def test_the_cache_notices_swapped_links():
    write("small.csv", noise=NOISE[:20], label=["a", "b"] * 10)
    write("large.csv", noise=NOISE, label=["a", "b"] * 30)
    for targets, sizes in ((("small", "large"), [16, 48]), (("large", "small"), [48, 16])):
        for site, target in zip(("north", "south"), targets, strict=True):
            Path(f"d/{site}.csv").unlink(missing_ok=True)
            Path(f"d/{site}.csv").symlink_to(f"../{target}.csv")
        assert np.bincount(load_dataset("d", site_folders=True).site_train).tolist() == sizes
