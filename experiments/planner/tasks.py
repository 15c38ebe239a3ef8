"""The tasks that the planner learns from. All are cut from training sets, so no test set is seen.

python experiments/planner/tasks.py DATA

writes DATA/tasks/NAME.npz, or a folder of tables for a text. A task's family holds it out
together with all of the same origin.
"""

import csv
import functools
import json
import os
import sys
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from real_jobs import ADULT_COLUMNS
from scipy import ndimage
from sklearn import datasets
from sklearn.decomposition import PCA

from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.table_keys import TableKeys

SCORED = 1500


class Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    sites: np.ndarray | None = None

    def rows(self, rows):
        return Samples(*(None if part is None else part[rows] for part in self))


def scored_of(samples):
    """So many of the first samples are held out of a task."""
    return min(SCORED, len(samples.y) // 4)


def read(name, most=11500, natural=False, input_kind="auto"):
    def source(_, rng):
        dataset = load_dataset(name, ".", site_folders=natural, options=ReadOptions(input_kind))
        rows = rng.permutation(len(dataset.y_train))[:most]
        return Samples(*dataset.raw("train", rows), dataset.site_train[rows] if natural else None)

    return source


def table(name, label, site="", task="classification", **options):
    """Encoded and scaled as a run would."""

    def source(_, rng):
        kind = "class" if task == "classification" else "real"
        read_as = ReadOptions(target_kind=kind, subject_column="none", **options)
        dataset = load_dataset(name, ".", label_column=label, site_column=site, options=read_as)
        x = dataset.standardised(dataset.x_train)
        found = Samples(x, dataset.y_train, dataset.site_train if site else None)
        return found.rows(rng.permutation(len(x)))

    return source


def bundled(loader):
    def source(_, rng):
        x, y = loader(return_X_y=True)
        return scaled(Samples(x, y).rows(rng.permutation(len(y))), rng)

    return source


def scaled(samples, _):
    x = samples.x.reshape(len(samples.x), -1).astype(np.float32)
    return samples._replace(x=(x - x.mean(axis=0)) / (x.std(axis=0) + 1e-3 * x.std()))


def classes(count):
    def step(samples, rng):
        kept = np.sort(rng.permutation(samples.y.max() + 1)[:count])
        samples = samples.rows(np.isin(samples.y, kept))
        return samples._replace(y=np.searchsorted(kept, samples.y))

    return step


def merged(count):
    return lambda samples, _: samples._replace(y=samples.y % count)


def unbalanced(samples, rng):
    chances = np.geomspace(1, 0.05, samples.y.max() + 1)
    return samples.rows(rng.random(len(samples.y)) < rng.permutation(chances)[samples.y])


def rare(positive, share=1.0):
    """One class against the others, thinned to at most this share of the samples."""

    def step(samples, rng):
        y = (samples.y == positive) * 1
        chance = share / max(1e-9, 1 - share) * (y == 0).sum() / y.sum()
        return samples._replace(y=y).rows((y == 0) | (rng.random(len(y)) < chance))

    return step


def dominated(samples, rng):
    """The first class has about four samples in five."""
    chance = (samples.y == 0).sum() / (samples.y != 0).sum() / 4
    return samples.rows((samples.y == 0) | (rng.random(len(samples.y)) < chance))


def first(count):
    return lambda samples, _: samples.rows(slice(count))


def wrong_labels(share):
    def step(samples, rng):
        is_wrong = rng.random(len(samples.y)) < share
        return samples._replace(y=np.where(is_wrong, rng.permutation(samples.y), samples.y))

    return step


def with_values(samples, x):
    is_image = samples.x.dtype == np.uint8
    return samples._replace(x=x.clip(0, 255).astype(np.uint8) if is_image else x.astype(np.float32))


def noise(size):
    def step(samples, rng):
        x = samples.x.astype(np.float32)
        return with_values(samples, x + size * x.std() * rng.standard_normal(x.shape, np.float32))

    return step


def backgrounds(samples, rng):
    """Smooth random colours, so that no other family's images are mixed in."""
    count, height, width, _ = samples.x.shape
    coarse = torch.from_numpy(255 * rng.random((count, 3, 4, 4), np.float32))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return with_values(samples, np.abs(smooth.permute(0, 2, 3, 1).numpy() - samples.x))


def halved(samples, _):
    count, height, width, channels = samples.x.shape
    blocks = samples.x.reshape(count, height // 2, 2, width // 2, 2, channels)
    return with_values(samples, blocks.mean(axis=(2, 4)))


def shifted(samples, rng):
    moves = rng.integers(-3, 4, (len(samples.x), 2))
    pairs = zip(samples.x, moves, strict=True)
    return samples._replace(x=np.array([np.roll(x, move, (0, 1)) for x, move in pairs]))


def turned(samples, rng):
    """Each quarter turn of a class is a class of its own."""
    turns = rng.integers(0, 4, len(samples.x))
    x = np.array([np.rot90(x, turn) for x, turn in zip(samples.x, turns, strict=True)])
    return Samples(x, 4 * samples.y + turns)


def paired(samples, rng):
    """Two images side by side, with a class for each pair. Scored ones pair among themselves."""
    scored, count = scored_of(samples), len(samples.y)
    other = np.concatenate([rng.permutation(scored), scored + rng.permutation(count - scored)])
    x = np.concatenate([samples.x, samples.x[other]], axis=2)
    return Samples(x, (samples.y.max() + 1) * samples.y + samples.y[other])


def angles(samples, rng):
    turns = rng.uniform(-45, 45, len(samples.x)).astype(np.float32)
    pairs = zip(samples.x, turns, strict=True)
    x = np.array([ndimage.rotate(x, turn, reshape=False, order=1) for x, turn in pairs])
    return samples._replace(x=x, y=turns)


def rows_as_channels(samples, _):
    return samples._replace(x=samples.x[..., 0].astype(np.float32))


def as_signal(channels):
    """As a file holds it: channels first."""
    return lambda samples, _: samples._replace(x=samples.x.swapaxes(1, 2)[:, :channels, ::2])


def statistics(samples, rng):
    x = samples.x.astype(np.float32)
    parts = [x.mean(1), x.std(1), x.min(1), x.max(1), np.abs(np.diff(x, axis=1)).mean(1)]
    return scaled(samples._replace(x=np.hstack(parts)), rng)


def components(count):
    def step(samples, rng):
        x = samples.x.reshape(len(samples.x), -1).astype(np.float32)
        return scaled(samples._replace(x=PCA(count, random_state=0).fit_transform(x)), rng)

    return step


def quantiles(count):
    def step(samples, _):
        y = samples.y.ravel()
        return samples._replace(y=np.searchsorted(np.quantile(y, np.arange(1, count) / count), y))

    return step


@torch.no_grad()
def resnet_features(samples, _):
    import timm

    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    parts = []
    for part in torch.from_numpy(samples.x.copy()).permute(0, 3, 1, 2).split(100):
        larger = torch.nn.functional.interpolate(part / 255, (80, 80), mode="bicubic")
        parts.append(net((larger.expand(-1, 3, -1, -1) - 0.45) / 0.225))
    return samples._replace(x=torch.cat(parts).numpy())


@functools.cache
@torch.no_grad()
def sentence_features():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, net = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    with Path("sst2/train.csv").open(encoding="utf-8") as file:
        rows = sorted(list(csv.DictReader(file))[::2], key=lambda row: len(row["text"]))
    parts = []
    for first in range(0, len(rows), 64):
        texts = [row["text"] for row in rows[first : first + 64]]
        given = tokenizer(texts, padding=True, return_tensors="pt")
        mask = given["attention_mask"][..., None]
        parts.append((net(**given).last_hidden_state * mask).sum(1) / mask.sum(1))
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    return Samples(torch.cat(parts).numpy(), labels)


def sentences(_, rng):
    return sentence_features().rows(rng.permutation(len(sentence_features().y)))


def texts(name, text_of, label_of, commonest=1000):
    """From a table or a file of JSON lines. Only so many of the labels are kept."""

    def source(_, rng):
        with Path(name).open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))
        labels = [str(label_of(row)) for row in rows]
        _, y, counts = np.unique(labels, return_inverse=True, return_counts=True)
        kept = np.flatnonzero(np.isin(y, np.argsort(-counts)[:commonest]))
        return Samples(np.array(list(map(text_of, rows))), y).rows(rng.permutation(kept))

    return source


def mentions(kind):
    return texts(
        "bc5cdr/train.jsonl", lambda row: " ".join(row["tokens"]), lambda row: kind in row["tags"]
    )


class Task(NamedTuple):
    family: str
    kind: str
    steps: tuple
    is_regression: bool = False


def image(family, *steps):
    return Task(family, "image", steps)


def signal(family, *steps):
    return Task(family, "signal", steps)


def tabular(family, *steps):
    return Task(family, "table", steps)


def head(family, *steps):
    return Task(family, "head", steps)


def text(family, *steps):
    return Task(family, "text", steps)


def regression(task):
    return task._replace(is_regression=True)


def adult(label, site="", task="classification"):
    return table("adult/adult.data", label, site, task, table=TableKeys(columns=ADULT_COLUMNS))


def parkinsons(site=""):
    dropped = "motor_UPDRS" if site else "motor_UPDRS,subject#"
    return table("parkinsons.csv", "total_UPDRS", site, "regression", drop_columns=dropped)


MNIST, FASHION, CIFAR = (read(name, 50000) for name in ("mnist.npz", "fashion-mnist", "./cifar10"))
USPS, KANNADA, NOTMNIST = read("usps.npz"), read("kannada-mnist.npz"), read("notmnist.npz")
DEVANAGARI, EUROSAT = read("devanagari.npz", 25000), read("eurosat.npz")
HAR = read("har.npz", natural=True, input_kind="signal")
COVER = table("covertype.csv", "Cover_Type", "Wilderness_Area")
HOUSES = table("california.csv", "median_house_value", "ocean_proximity", "regression")
STAYS = table(
    "diabetes130.csv", "readmitted", "payer_code", drop_columns="encounter_id,patient_nbr"
)
TEXT, PROMPT = itemgetter("text"), itemgetter("prompt")

TASKS = {
    "mnist": image("mnist", MNIST),
    "mnist-small": image("mnist", MNIST, halved),
    "mnist-parity": image("mnist", read("mnist.npz"), halved, shifted, merged(2)),
    "mnist-m": image("mnist", read("mnist-m.npz")),
    "writers": image("mnist", read("writers.npz", 20000, natural=True)),
    "usps": image("usps", USPS),
    "usps-noisy": image("usps", USPS, noise(1.5)),
    "usps-3": image("usps", USPS, classes(3), backgrounds),
    "digits": image("digits", read("digits")),
    "kannada": image("kannada", KANNADA),
    "kannada-backgrounds": image("kannada", KANNADA, halved, backgrounds),
    "kannada-wrong": image("kannada", KANNADA, halved, wrong_labels(0.3)),
    "notmnist": image("notmnist", NOTMNIST),
    "notmnist-shifted": image("notmnist", NOTMNIST, halved, shifted),
    "notmnist-unbalanced": image("notmnist", NOTMNIST, halved, noise(0.7), unbalanced),
    "fashion": image("fashion", FASHION),
    "fashion-small": image("fashion", FASHION, halved),
    "fashion-5": image("fashion", read("fashion-mnist", 20000), classes(5), halved, backgrounds),
    "devanagari": image("devanagari", DEVANAGARI),
    "devanagari-small": image("devanagari", DEVANAGARI, halved),
    "devanagari-20": image("devanagari", DEVANAGARI, classes(20), halved, noise(1.0)),
    "cifar10": image("cifar", read("./cifar10", 20000)),
    "cifar10-small": image("cifar", CIFAR, halved),
    "cifar10-2": image("cifar", CIFAR, classes(2), halved),
    "cifar100": image("cifar", read("cifar100.npz")),
    "cifar100-25": image("cifar", read("cifar100.npz"), classes(25), halved),
    "stl10": image("stl10", read("stl10.npz")),
    "stl10-4": image("stl10", read("stl10.npz"), classes(4), halved),
    "eurosat": image("eurosat", EUROSAT),
    "eurosat-small": image("eurosat", EUROSAT, halved),
    "har": signal("har", HAR, as_signal(6)),
    "har-noisy": signal("har", HAR, as_signal(3), noise(0.5)),
    "usps-rows": signal("usps", USPS, rows_as_channels),
    "devanagari-rows": signal("devanagari", read("devanagari.npz"), halved, rows_as_channels),
    "fashion-rows": signal("fashion", read("fashion-mnist"), rows_as_channels),
    "adult": tabular("adult", adult("income", "occupation")),
    "adult-marriage": tabular("adult", adult("marital-status")),
    "heart": tabular("heart", table("heart/train.csv", "label", "hospital")),
    "tcga": tabular("tcga", table("tcga-brca/train.csv", "E", "centre", drop_columns="T")),
    "cancer": tabular("cancer", bundled(datasets.load_breast_cancer)),
    "parkinsons-4": tabular("parkinsons", parkinsons(), quantiles(4)),
    "har-statistics": tabular("har", HAR, statistics),
    "digits-table": tabular("digits", bundled(datasets.load_digits)),
    "fashion-components": tabular("fashion", FASHION, halved, components(30)),
    "devanagari-components": tabular("devanagari", DEVANAGARI, halved, components(60)),
    "parkinsons": regression(tabular("parkinsons", parkinsons("subject#"))),
    "adult-age": regression(tabular("adult", adult("age", "occupation", "regression"))),
    "diabetes": regression(tabular("diabetes", bundled(datasets.load_diabetes))),
    "usps-angles": regression(image("usps", USPS, angles)),
    "notmnist-angles": regression(image("notmnist", NOTMNIST, halved, angles)),
    "eurosat-head": head("eurosat", read("eurosat.npz", 5000), resnet_features),
    "cifar100-head": head("cifar", read("cifar100.npz", 6000), resnet_features),
    "kannada-head": head("kannada", read("kannada-mnist.npz", 3000), resnet_features),
    "sst2-head": head("sst2", sentences),
    "mnist-pairs": image("mnist", read("mnist.npz"), halved, paired),
    "notmnist-pairs": image("notmnist", NOTMNIST, classes(6), halved, paired),
    "stl10-pairs": image("stl10", read("stl10.npz"), halved, paired),
    "eurosat-pairs": image("eurosat", EUROSAT, classes(8), halved, paired),
    "kannada-turns": image("kannada", KANNADA, turned),
    "stl10-turns": image("stl10", read("stl10.npz"), turned),
    "fashion-turns": image("fashion", read("fashion-mnist"), halved, backgrounds, turned),
    "adult-rich": tabular("adult", adult("income", "occupation"), first(14000), rare(1)),
    "adult-rare": tabular("adult", adult("income"), first(14000), rare(1, 0.04)),
    "tcga-deaths": tabular("tcga", table("tcga-brca/train.csv", "E", "centre", drop_columns="T")),
    "cancer-rare": tabular(
        "cancer", bundled(datasets.load_breast_cancer), noise(1.5), rare(0, 0.15)
    ),
    "stays-rare": tabular("diabetes130", STAYS, first(14000), rare(0)),
    "cover-rare": tabular("covertype", COVER, rare(1, 0.025)),
    "cover-dominated": tabular("covertype", COVER, dominated),
    "houses-rare": tabular("california", HOUSES, quantiles(10), rare(7)),
    "parkinsons-rare": tabular("parkinsons", parkinsons("subject#"), quantiles(6), rare(5)),
    "har-rare": tabular("har", HAR, statistics, noise(1.0), rare(1, 0.03)),
    "components-rare": tabular(
        "fashion", FASHION, first(12000), halved, components(12), rare(6, 0.015)
    ),
    "fashion-rare": image("fashion", read("fashion-mnist"), halved, rare(6, 0.05)),
    "cifar-rare": image("cifar", CIFAR, first(11000), halved, rare(3)),
    "sst2-head-rare": head("sst2", sentences, rare(1, 0.1)),
    "cover": tabular("covertype", COVER),
    "stays": tabular("diabetes130", STAYS, first(14000)),
    "houses": regression(tabular("california", HOUSES)),
    "sst2": text("sst2", texts("sst2/train.csv", TEXT, itemgetter("label"))),
    "domains": text("top", texts("top/train.jsonl", PROMPT, itemgetter("domain"))),
    "intents": text("top", texts("top/train.jsonl", PROMPT, lambda r: r["answer"].split()[0], 12)),
    "roles": text("shakespeare", texts("shakespeare.csv", TEXT, itemgetter("role"), 8)),
    "diseases": text("bc5cdr", mentions("B-Disease")),
    "chemicals": text("bc5cdr", mentions("B-Chemical"), rare(1, 0.12)),
    "kannada-rows": signal("kannada", KANNADA, halved, noise(0.5), rows_as_channels),
    "devanagari-hard": image("devanagari", DEVANAGARI, halved, backgrounds, noise(1.2)),
    "devanagari-turns": image("devanagari", DEVANAGARI, classes(25), halved, noise(1.5), turned),
    "notmnist-hard": image("notmnist", NOTMNIST, halved, shifted, backgrounds, noise(0.7), turned),
}


def write(name, folder):
    samples, rng = None, np.random.default_rng(0)
    for step in TASKS[name].steps:
        samples = step(samples, rng)
    scored = scored_of(samples)
    arrays = {}
    for split, rows in (("train", slice(scored, None)), ("test", slice(scored))):
        x, y, sites = samples.rows(rows)
        arrays |= {f"x_{split}": x, f"y_{split}": y}
        arrays |= {} if sites is None else {f"client_{split}": sites}
    if TASKS[name].kind != "text":
        np.savez(folder / f"{name}.npz", **arrays)
        return
    (folder / name).mkdir()
    for split in ("train", "test"):
        with (folder / name / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)
            csv.writer(file).writerows([("text", "label"), *rows])


def path_of(name):
    return Path("tasks", name if TASKS[name].kind == "text" else f"{name}.npz")


def main(data):
    os.chdir(data)
    folder = Path("tasks")
    folder.mkdir(exist_ok=True)
    for name in TASKS:
        if not path_of(name).exists():
            write(name, folder)
            print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
