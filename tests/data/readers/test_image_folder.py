from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedmoo_app.base import limits
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.loading import load_dataset


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4), 7)).save(name, **options)


def classes(folder, size=(4, 4), names=("ant", "bee")):
    for name in names:
        for number in range(2):
            save(f"{folder}/{name}/{number}.png", Image.new("L", size, 7))


def test_every_mode_gives_the_colour_that_a_viewer_shows():
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    save("d/train/a/1.PNG", Image.new("L", (4, 4), 50))
    save("d/train/a/2.png", palette)
    save("d/train/a/3.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)))
    save("d/train/b/4.png", Image.fromarray(np.full((4, 4), 257 * 200, np.uint16)))
    save("d/train/b/deeper/5.TIF", Image.new("CMYK", (4, 4), (255, 0, 0, 0)))
    save("d/test/b/6.bmp", Image.new("1", (9, 2), 1))
    for stray in ("d/.DS_Store", "d/train/a/._1.png", "d/train/a/Thumbs.db", "d/__MACOSX/a/1.png"):
        Path(stray).parent.mkdir(parents=True, exist_ok=True)
        Path(stray).write_bytes(b"junk")
    data = load_dataset("d")
    expected = [[50] * 3, [10, 20, 30], [255] * 3, [200] * 3, [0, 255, 255]]
    assert data.x_train[:, 0, 0].tolist() == expected and (data.x_test == 255).all()
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 0, 0, 1, 1], [1])
    assert data.notes == ("1 of 6 images were resized to 4x4",)


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
def test_exif_rotation(ending):
    upright = np.repeat([[0] * 8, [255] * 8], 8, axis=0).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a/1", "a/2", "b/1", "b/2"):
        save(f"d/{name}.{ending}", Image.fromarray(np.rot90(upright)), exif=exif)
    np.testing.assert_allclose(load_dataset("d").x_train[0, ..., 0], upright, atol=2)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ([(256, 100)] * 3, (1, 100, 256)),
        ([(400, 300)] * 3, (1, 48, 64)),
        ([(10, 10), (20, 12), (900, 900)], (1, 12, 20)),
    ],
)
def test_the_size_rule(sizes, shape):
    for number, size in enumerate(sizes):
        classes(f"{number}", size)
        Path("d/train").mkdir(parents=True, exist_ok=True)
        Path(f"{number}/ant").rename(f"d/train/{number}")
    save("d/test/0/1.png")
    assert load_dataset("d").input_shape == shape


def test_val_is_the_test_split_unless_there_is_a_labelled_one():
    classes("d/unpacked/Training")
    classes("d/unpacked/valid", names=["bee"])
    save("d/unpacked/test/unlabelled.png")
    assert load_dataset("d").y_test.tolist() == [1, 1]
    classes("d/unpacked/test", names=["ant"])
    data = load_dataset("d")
    assert data.y_test.tolist() == [0, 0] and "left out: valid" in data.notes[0]


@pytest.mark.parametrize(
    "folders",
    [
        ("seg_train", "seg_test", "seg_pred"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train/train", "val", "test/test"),
    ],
)
def test_splits_may_have_longer_names_and_wrappers(folders):
    classes(f"d/{folders[0]}")
    classes(f"d/{folders[1]}", names=["bee"])
    save(f"d/{folders[2]}/unlabelled.png")
    data = load_dataset("d")
    assert (data.class_names, data.y_test.tolist()) == (("ant", "bee"), [1, 1])


@pytest.mark.parametrize("sites", [("north", "south"), ("north/2024", "south/2025")])
def test_neither_a_stray_image_nor_depth_hides_sites(sites):
    for site in sites:
        classes(f"d/{site}")
    save("d/north/logo.png")
    with pytest.raises(SettingError, match="unclear which are the classes"):
        load_dataset("d")


def test_class_names():
    classes("scenes", names=["blood_test", "freight_train"])
    assert load_dataset("scenes").class_names == ("blood_test", "freight_train")
    classes("numbers", names=["10", "9"])
    classes("vehicles", names=["car", "train"])
    assert load_dataset("numbers").class_names == ("9", "10")
    assert load_dataset("vehicles").class_names == ("car", "train")


def test_corrupt_images_are_named():
    classes("d")
    Path("d/ant/0.png").write_bytes(b"")
    Path("d/bee/1.png").write_bytes(b"<html>")
    with pytest.raises(SettingError, match=r"ant.0\.png is damaged.*bee.1\.png is damaged"):
        load_dataset("d")


def test_site_folders_are_not_taken_for_classes():
    classes("d/north")
    classes("d/south/train", names=["bee"])
    classes("d/south/test", names=["bee"])
    classes("d/west", names=["ant"])
    with pytest.raises(SettingError, match='partition="site"'):
        load_dataset("d")
    data = load_dataset("d", site_folders=True)
    assert (data.site_names, data.class_names) == (("north", "south", "west"), ("ant", "bee"))
    assert (data.site_train.tolist(), data.y_train.tolist()) == ([0, 0, 1, 1, 2], [0, 1, 1, 1, 0])
    assert data.site_test.tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("limit", ["IMAGE_PIXELS", "DECODED_BYTES"])
def test_limits(monkeypatch, limit):
    classes("d")
    monkeypatch.setattr(limits, limit, 15)
    with pytest.raises(SettingError, match="the limit"):
        load_dataset("d")
