import numpy as np

from fedmoo_app.client.downloads import FrozenFile


def test_each_site_and_model_has_a_file_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    owners = [("east", "a:build"), ("east", "b:build"), ("west", "a:build")]
    for number, owner in enumerate(owners):
        FrozenFile(*owner).write(np.array([number], np.uint8))
    assert [FrozenFile(*owner).read().tolist() for owner in owners] == [[0], [1], [2]]


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    file = FrozenFile("east", "a:build")
    file.write(np.ones(3, np.uint8))
    assert file.read() is None
