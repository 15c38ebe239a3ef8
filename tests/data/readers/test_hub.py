import os
import sys

import numpy as np
import pytest
from PIL import Image

from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.clients.partitions import partition
from fedmoo_app.data.loading import load_dataset

LABELS = np.arange(80) % 4
DATA = make_dataset("d", np.arange(80), LABELS, np.arange(40), LABELS[:40])


@pytest.fixture(autouse=True)
def offline(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")


def shards(kind, seed=0):
    return partition(DATA, kind, 4, samples_per_client=0, validation_fraction=0, seed=seed).shards


def test_without_the_extra(monkeypatch):
    for module in ("datasets", "flwr_datasets", "flwr_datasets.partitioner"):
        monkeypatch.setitem(sys.modules, module, None)
    for use in (lambda: load_dataset("hf:a/b"), lambda: shards("flwr:IidPartitioner")):
        with pytest.raises(SettingError, match=r'pip install "\.\[hub\]'):
            use()


def test_a_hugging_face_table(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/train.csv").write_text("x,kind,label\n1.5,p,a\n2.5,q,b\n")
    (tmp_path / "d/test.csv").write_text("x,kind,label\n3.5,q,b\n")
    data = load_dataset("hf:d")
    assert data.feature_names == ("x", "kind=p", "kind=q")
    assert (data.x_test.tolist(), data.y_test.tolist()) == ([[3.5, 0, 1]], [1])


def test_a_local_folder_is_read_as_it_now_is(tmp_path):
    (tmp_path / "d").mkdir()
    for value in (1, 2):
        (tmp_path / "d/train.csv").write_text("x,label\n" + f"{value},a\n{value},b\n" * 3)
        os.utime(tmp_path / "d/train.csv", (1, 1))
        assert set(load_dataset("hf:d").x_train.flat) == {value}


def test_hugging_face_images(tmp_path):
    for shade, name in enumerate(["ant", "bee"]):
        (tmp_path / "d/train" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (3, 2), shade).save(tmp_path / f"d/train/{name}/{number}.png")
    data = load_dataset("hf:d")
    assert (data.class_names, data.input_shape) == (("ant", "bee"), (1, 2, 3))
    assert (data.x_train[:, 0, 0, 0] == data.y_train).all()


@pytest.mark.parametrize(
    "kind",
    [
        "flwr:ShardPartitioner:num_shards_per_partition=1",
        "flwr:PathologicalPartitioner:num_classes_per_partition=1,"
        "class_assignment_mode=deterministic,shuffle=False",
    ],
)
def test_local_test_sets_mirror_a_flower_partition(kind):
    for shard, again in zip(shards(kind), shards(kind), strict=True):
        (label,) = set(LABELS[shard.train])
        assert len(shard.train) == 20 and LABELS[shard.test].tolist() == [label] * 10
        assert shard.train.tolist() == again.train.tolist()


def test_flower_partitioners_that_cannot_work():
    assert [len(s.train) for s in shards("flwr:SizePartitioner:partition_sizes=[5,10,25,40]")] == [
        5,
        10,
        25,
        40,
    ]
    for kind, message in {
        "flwr:Shards": "names none of .*ShardPartitioner",
        "flwr:DirichletPartitioner": "alpha",
        "flwr:SizePartitioner:partition_sizes=[40,40]": "num-partitions=2",
    }.items():
        with pytest.raises(SettingError, match=message):
            shards(kind)
