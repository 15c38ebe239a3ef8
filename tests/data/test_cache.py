import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from fedmoo_app.data import assembly, cache
from fedmoo_app.data.loading import load_dataset

X = np.arange(40, dtype=np.uint8).reshape(10, 4)
Y = np.arange(10) % 2


def save(x):
    np.savez("a.npz", x_train=x, y_train=Y, x_test=x, y_test=Y, class_names=["é", "b"])


@pytest.fixture(autouse=True)
def decoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save(X)
    spy = Mock(wraps=assembly.build_dataset)
    monkeypatch.setattr(assembly, "build_dataset", spy)
    return spy


def test_a_second_load_maps_plain_read_only_arrays(decoder):
    load_dataset("a.npz")
    cached = load_dataset("./a.npz")
    assert decoder.call_count == 1
    assert type(cached.x_train) is np.ndarray and isinstance(cached.x_train.base, np.memmap)
    assert not cached.x_train.flags.writeable
    np.testing.assert_equal(vars(cached), vars(assembly.make_dataset("a", X, Y, X, Y, ["é", "b"])))


def test_a_changed_source_replaces_its_entry_and_spares_those_who_use_it(tmp_path):
    before = load_dataset("a.npz")
    save(X + 1)
    os.utime("a.npz", (1, 1))
    assert (load_dataset("a.npz").x_train == X + 1).all() and (before.x_train == X).all()
    assert len(list(tmp_path.rglob("x_train.npy"))) == 1


@pytest.mark.parametrize("hashed_bytes", [0, 1 << 24])
def test_new_content_of_the_same_size_and_date_is_read(monkeypatch, decoder, hashed_bytes):
    monkeypatch.setattr(cache, "_HASHED_BYTES", hashed_bytes)
    file = Path("a.npz")
    before = file.stat()
    for _ in range(2):
        load_dataset("a.npz")
    save(X + 1)
    while True:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if file.stat().st_ctime_ns != before.st_ctime_ns:  # the clock may be coarse
            break
    assert (load_dataset("a.npz").x_train == X + 1).all() and decoder.call_count == 2


def test_a_small_source_needs_no_true_times(monkeypatch):
    monkeypatch.setattr(cache, "_stamps", lambda files: {str(file): [1] for file in files})
    load_dataset("a.npz")
    save(X + 1)
    assert (load_dataset("a.npz").x_train == X + 1).all()


@pytest.mark.parametrize("name", ["x_train.npy", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda b: b[:-5], lambda b: b[:-5] + bytes(5), None])
def test_a_damaged_entry_is_rebuilt(tmp_path, decoder, name, damage):
    load_dataset("a.npz")
    (file,) = tmp_path.rglob(name)
    if damage:
        file.write_bytes(damage(file.read_bytes()))
        os.utime(file, (1, 1))  # on a coarse clock, the write could share the tick of the build
    else:
        file.unlink()
    for _ in range(2):
        assert (load_dataset("a.npz").x_train == X).all()
    assert decoder.call_count == 2


def test_an_unwritable_cache_is_skipped(tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert (load_dataset("a.npz").x_train == X).all()


def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    assert (load_dataset("a.npz").x_train == X).all()
    assert not list(tmp_path.rglob("*.npy"))


def test_racing_processes_decode_once():
    script = """
import time
from fedmoo_app.data import assembly
from fedmoo_app.data import loading
make = assembly.build_dataset
def slowly(*args, **arrays):
    print("decoded")
    time.sleep(0.5)
    return make(*args, **arrays)
assembly.build_dataset = slowly
print(loading.load_dataset("a.npz").x_train.sum())
"""
    command = [sys.executable, "-c", script]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    words = [word for racer in racers for word in racer.communicate()[0].split()]
    assert sorted(words) == ["780", "780", "780", "decoded"]
