import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_is_replaced_and_the_older_one_may_be_kept(tmp_path):
    folder = tmp_path / "new"
    for content in (b"first", b"second", b"third"):
        write_atomically(folder / "latest", content, older_as=folder / "older")
    assert contents(folder) == {"latest": b"third", "older": b"second"}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    write_atomically(tmp_path / "file", b"old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(FedmooError, match=r"Cannot write .*file: No space left"):
        write_atomically(tmp_path / "file", b"new", older_as=tmp_path / "older")
    assert contents(tmp_path) == {"file": b"old"}
