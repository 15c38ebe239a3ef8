import gzip
import io
import json
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.loading import load_dataset, locate_dataset
from fedmoo_app.data.readers.idx import FILE_NAMES
from fedmoo_app.records import checkpoint
from fedmoo_app.records.conventions import Conventions

COLOUR = np.random.default_rng(0).integers(256, size=(10, 6, 5, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
Y = np.arange(10) % 2


@pytest.fixture(autouse=True)
def torchvision(tmp_path, monkeypatch):
    """Work in an empty folder, with a torchvision that cannot reach the network."""
    monkeypatch.chdir(tmp_path)
    datasets = Mock()
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=datasets))
    return datasets


def refusal(name, data_dir=""):
    with pytest.raises(SettingError) as caught:
        load_dataset(name, str(data_dir))
    assert caught.value.args[:2] == ("dataset", name)
    return str(caught.value)


def write_idx(folder, ending="", pack=bytes, labels=Y):
    folder.mkdir(parents=True, exist_ok=True)
    images = np.resize(GREY, (len(labels), *GREY.shape[1:]))
    for name, array in zip(FILE_NAMES, (images, labels, GREY[:4], labels[:4]), strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / (name + ending)).write_bytes(pack(header + array.astype("u1").tobytes()))


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write_parquet(file, images=COLOUR, labels=Y, names=("ant", "bee"), column="label"):
    file.parent.mkdir(parents=True, exist_ok=True)
    cells = [{"bytes": i if isinstance(i, bytes) else png(i), "path": "x.png"} for i in images]
    features = {"info": {"features": {column: {"names": names, "_type": "ClassLabel"}}}}
    metadata = {"huggingface": json.dumps(features)} if names else None
    pq.write_table(pa.table({"photo": cells, column: labels}, metadata=metadata), file)


def test_digits():
    data = load_dataset("Digits")
    assert (data.name, data.input_shape, data.num_classes) == ("digits", (1, 8, 8), 10)
    assert (len(data.y_train), len(data.y_test), data.x_train.max()) == (1438, 359, 16)


def test_builtin_names_win_then_the_current_folder_then_data_dir(tmp_path):
    for path in ("store/cifar10", "store/both", "both", "mnist"):
        (tmp_path / path).mkdir(parents=True)
    assert locate_dataset("cifar10", "store") is locate_dataset("mnist", "") is None
    assert locate_dataset("./cifar10", "store") == tmp_path / "store/cifar10"
    assert locate_dataset("both", "store") == tmp_path / "both"


def test_unknown_names_and_paths(tmp_path):
    assert "fashion-mnist" in refusal("mnsit")
    assert str(tmp_path / "store" / "a.npz") in refusal("a.npz", "store")
    assert "must be a path" in refusal("")
    (tmp_path / "empty").mkdir()
    assert "is not an .npz file" in refusal("empty")


def test_npz():
    np.savez("my.set.npz", X_train=GREY, y_train=Y, X_test=GREY[:2], y_test=Y[:2], notes=[0])
    data = load_dataset("my.set.npz")
    assert data.name == "my.set" and data.y_train.tolist() == Y.tolist()
    np.testing.assert_array_equal(data.x_train, COLOUR[..., :1])
    np.testing.assert_array_equal(data.x_test, COLOUR[:2, ..., :1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": Y}, "no array y_train; it holds x_train, labels"),
        ({"y_train": Y, "test_x": GREY, "test_y": Y}, "no array x_test"),
        ({"y_train": Y.astype(object)}, "never unpickled"),
        ({"y_train": Y / 2}, "row 1 of y_train"),
    ],
)
def test_bad_npz_content(arrays, message):
    np.savez("a.npz", x_train=GREY, **arrays)
    assert message in refusal("a.npz")


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[:300] + bytes(9) + b[309:]]
)
def test_damaged_npz(tmp_path, damage):
    file = tmp_path / "a.npz"
    np.savez(file, x_train=GREY, y_train=Y)
    file.write_bytes(damage(file.read_bytes()))
    assert "a.npz is damaged" in refusal("a.npz")


@pytest.mark.parametrize("folder", ["", "fashion-mnist", "FashionMNIST/raw"])
@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_files_need_no_download(tmp_path, torchvision, folder, ending, pack):
    write_idx(tmp_path / folder, ending, pack)
    data = load_dataset("Fashion_MNIST", str(tmp_path))
    assert (data.name, data.class_names) == ("fashion-mnist", ("T-shirt/top", "Trouser"))
    np.testing.assert_array_equal(data.x_train[..., 0], GREY)
    assert data.y_test.tolist() == [0, 1, 0, 1] and not torchvision.mock_calls


def test_fashion_mnist_is_not_taken_for_mnist(tmp_path):
    write_idx(tmp_path, labels=np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, *range(10)]))
    assert "hold fashion-mnist" in refusal("mnist", tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_folder_by_path_and_its_damage(tmp_path, pack):
    write_idx(tmp_path / "letters", pack=pack)
    assert load_dataset("letters").class_names == ("0", "1")
    file = tmp_path / "letters" / FILE_NAMES[0]
    file.write_bytes(file.read_bytes()[:-10])
    assert f"{FILE_NAMES[0]} is damaged" in refusal("letters")
    file.write_bytes(b"<html>Not found</html>")
    assert "not an IDX file" in refusal("letters")
    file.unlink()
    assert f"has no {FILE_NAMES[0]}" in refusal("letters")


def test_a_download_goes_to_the_home_folder_once(tmp_path, monkeypatch, torchvision):
    monkeypatch.setenv("FEDMOO_HOME", str(tmp_path))
    torchvision.MNIST.side_effect = lambda root, **_: write_idx(tmp_path / root / "MNIST/raw")
    assert load_dataset("mnist").x_train.shape == (10, 6, 5, 1)
    torchvision.MNIST.assert_any_call(str(tmp_path / "data"), train=True, download=True)
    torchvision.MNIST.reset_mock()
    load_dataset("mnist")
    torchvision.MNIST.assert_not_called()


@pytest.mark.parametrize(("name", "class_name"), [("svhn", "SVHN"), ("STL-10", "STL10")])
def test_torchvision_sets_with_channels_first(tmp_path, torchvision, name, class_name):
    def dataset(root, split, download):
        count = {"train": 10, "test": 4}[split]
        return SimpleNamespace(data=COLOUR[:count].transpose(0, 3, 1, 2), labels=Y[:count])

    setattr(torchvision, class_name, dataset)
    data = load_dataset(name, str(tmp_path))
    assert data.name == class_name.lower() and data.y_train.tolist() == Y.tolist()
    np.testing.assert_array_equal(data.x_test, COLOUR[:4])


def test_torchvision_cifar10(tmp_path, torchvision):
    torchvision.CIFAR10 = lambda root, train, download: SimpleNamespace(
        data=COLOUR if train else COLOUR[:4],
        targets=list(Y if train else Y[:4]),
        classes=["a", "b"],
    )
    data = load_dataset("CIFAR_10", str(tmp_path))
    assert (data.class_names, len(data.y_test)) == (("a", "b"), 4)
    np.testing.assert_array_equal(data.x_train, COLOUR)


def test_a_failed_download_says_where_the_files_go(tmp_path, torchvision):
    torchvision.CIFAR10.side_effect = URLError("no route")
    message = refusal("cifar10", tmp_path)
    assert "download failed" in message and "no route" in message
    assert f"batches.meta into {tmp_path / 'cifar-10-batches-py'}" in message
    assert socket.getdefaulttimeout() is None


def test_files_that_torchvision_rejects(tmp_path, torchvision):
    for name in ("train_32x32.mat", "test_32x32.mat"):
        (tmp_path / name).touch()
    torchvision.SVHN.side_effect = RuntimeError("Dataset not found or corrupted.")
    assert "delete them to download them again" in refusal("svhn", tmp_path)


@pytest.mark.parametrize("kind", ["turned", "transparent", "deep", "large"])
def test_images_in_parquet_are_those_of_the_same_files_in_a_folder(tmp_path, kind):
    rng, files, labels = np.random.default_rng(0), [], [0] * 5 + [1] * 5
    shape = {"transparent": (9, 12, 4), "deep": (9, 12), "large": (300, 280, 3)}.get(
        kind, (9, 12, 3)
    )
    for number, label in enumerate(labels):
        dtype = np.uint16 if kind == "deep" else np.uint8
        image = Image.fromarray(rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype))
        (exif := Image.Exif())[0x0112] = 6 if kind == "turned" else 1
        files.append(tmp_path / "folder" / ("ant", "bee")[label] / f"{number}.png")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        image.save(files[-1], exif=exif)
    write_parquet(tmp_path / "all.parquet", [file.read_bytes() for file in files], labels)
    packed, loose = (load_dataset(str(tmp_path / name)) for name in ("all.parquet", "folder"))
    assert packed.input_shape == loose.input_shape
    pixels = [
        sorted(x.tobytes() for x in (*each.x_train, *each.x_test)) for each in (packed, loose)
    ]
    assert pixels[0] == pixels[1]


def test_parquet_shards(tmp_path):
    folder = tmp_path / "insects/data"
    write_parquet(folder / "train-00000-of-00002.parquet", COLOUR[:3], Y[:3])
    assert "1 of the 2 train shards" in refusal("insects")
    write_parquet(folder / "train-00001-of-00002.parquet", COLOUR[3:], Y[3:])
    write_parquet(folder / "test-00000-of-00001.parquet", COLOUR[:2], Y[:2])
    data = load_dataset("insects/")
    assert (data.name, data.class_names) == ("insects", ("ant", "bee"))
    assert (data.y_train.tolist(), data.y_test.tolist()) == (Y.tolist(), [0, 1])
    np.testing.assert_array_equal(data.x_train, COLOUR)


def test_parquet_mixes_grey_and_colour(tmp_path):
    write_parquet(tmp_path / "p/train.parquet", [GREY[0], COLOUR[1]], ["x", "y"], names=None)
    write_parquet(tmp_path / "p/test.parquet", GREY[:1], ["y"], names=None)
    data = load_dataset("p")
    grey = COLOUR[0, ..., :1].repeat(3, axis=2)
    np.testing.assert_array_equal(data.x_train, [grey, COLOUR[1]])
    np.testing.assert_array_equal(data.x_test, [grey])
    assert (data.class_names, data.y_test.tolist()) == (("x", "y"), [1])


def test_parquet_scales_deep_greys_and_ignores_an_unlabelled_test_split(tmp_path):
    write_parquet(tmp_path / "p/train.parquet", np.full((10, 2, 2), 40_000, np.uint16))
    write_parquet(tmp_path / "p/test.parquet", labels=[-1] * 10)
    data = load_dataset("p")
    assert (len(data.y_train), len(data.y_test)) == (8, 2)
    assert data.x_train.min() == np.float32(40_000) / 257


def test_a_run_begun_before_parquet_images_were_adjusted_resumes_twice(fit, tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(2**16, size=(40, 4, 4), dtype=np.uint16)
    write_parquet(tmp_path / "deep.parquet", images, [0, 1] * 20)
    given = {"dataset": tmp_path / "deep.parquet", "output_dir": tmp_path / "run", "resume": True}
    with monkeypatch.context() as patch:
        earlier = checkpoint.Origin(Conventions(unadjusted_images=True))
        patch.setattr("fedmoo_app.settings.origin_of", lambda _: earlier)
        fit(num_server_rounds=1, **given)
    state, _ = checkpoint.read_state(path := tmp_path / "run" / checkpoint.LATEST)
    del state["conventions"], state["implied_keys"]
    path.write_bytes(checkpoint.encode(state))
    assert [fit(num_server_rounds=rounds, **given)["rounds"] for rounds in (2, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": [*COLOUR[:9], b"junk"]}, "image in row 9 of"),
        ({"images": [*COLOUR[:9], png(COLOUR[9])[:70]]}, "image in row 9 of"),
        ({"images": [*COLOUR[:9], b""]}, "holds no image bytes"),
        ({"column": "kind"}, 'no column "label"; it has photo, kind'),
        ({"names": ["bee", "ant"]}, "other class names"),
    ],
)
def test_bad_parquet_content(tmp_path, changes, message):
    write_parquet(tmp_path / "p/train.parquet", **changes)
    write_parquet(tmp_path / "p/test.parquet")
    assert message in refusal("p")


@pytest.mark.parametrize("absent", [None, -1])
def test_parquet_rows_without_a_label_are_dropped_and_counted(tmp_path, absent):
    write_parquet(tmp_path / "p/train.parquet", labels=[*Y[:9], absent])
    write_parquet(tmp_path / "p/test.parquet")
    data = load_dataset("p")
    assert len(data.y_train) == 9
    assert "1 of 10 rows without a label, the first in row 9" in data.notes[0]


def test_parquet_without_images_or_cut_short(tmp_path):
    file = tmp_path / "train.parquet"
    pq.write_table(pa.table({"label": Y}), file)
    assert "no column to learn from" in refusal(".")
    file.write_bytes(file.read_bytes()[:-20])
    assert "train.parquet is damaged" in refusal(".")


def test_loading_does_not_import_torch(tmp_path):
    write_idx(tmp_path)
    script = (
        "import sys; from fedmoo_app.data import loading;"
        "import fedmoo_app.data.clients.partitions;"
        "loading.load_dataset('mnist', '.'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
