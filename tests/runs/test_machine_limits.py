"""What the machine refuses is one message, on every entry point."""

import errno
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.cli import main as cli

SMALL = {"n-ac": 2, "n-sc": 2, "num-partitions": 2, "num-server-rounds": 1, "device": "cpu"}
OVERLONG = "x" * 5000


@pytest.fixture
def command(monkeypatch):
    """Runs `fedmoo` on an ASCII terminal; returns its exit code, output and errors."""

    def run(*arguments):
        out = io.TextIOWrapper(io.BytesIO(), "ascii")
        err = io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace")
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            for name, value in {"stdout": out, "stderr": err, "path": [*sys.path]}.items():
                patch.setattr(sys, name, value)
            patch.setattr(sys, "argv", ["fedmoo", *map(str, arguments)])
            patch.setattr("signal.signal", lambda *_: None)
            cli.main()
        return ended.value.code, *(each.detach().getvalue().decode() for each in (out, err))

    return run


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", [OVERLONG, "x" * 300, f"new/{'x' * 300}"], ids=len)
def test_an_overlong_output_dir(tmp_path, name, resume):
    with pytest.raises(SettingError, match=r"^output-dir=.*name too long"):
        fedmoo_app.run(SMALL, output_dir=tmp_path / name, resume=resume)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("look", ["stat", "iterdir"])
def test_an_unreadable_output_dir(tmp_path, monkeypatch, look, resume):
    """Simulated, since root may read anything."""
    real = getattr(Path, look)

    def refusing(path, **options):
        if path.is_relative_to(tmp_path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return real(path, **options)

    with monkeypatch.context() as patch, pytest.raises(SettingError, match="Permission denied"):
        patch.setattr(Path, look, refusing)
        fedmoo_app.run(SMALL, output_dir=tmp_path, resume=resume)


@pytest.mark.parametrize("key", ["dataset", "data-dir", "client-costs", "surrogate", "output-dir"])
@pytest.mark.parametrize("path", [OVERLONG, "a\0b"], ids=len)
def test_any_path_that_the_system_refuses(key, path):
    config = {**SMALL, "n-sc": "auto", "dataset": "absent.npz" if key == "data-dir" else "digits"}
    with pytest.raises(FedmooError, match=f"{OVERLONG[:50]}|null character"):
        fedmoo_app.run({**config, key: path})


@pytest.mark.parametrize(
    "arguments",
    [
        ["report", OVERLONG],
        ["table", OVERLONG],
        ["sweep", OVERLONG],
        ["evaluate", OVERLONG, "digits"],
        ["federation-keys", OVERLONG, "--site", "north"],
        ["federation-app", OVERLONG],
        ["surrogate", "fit", "--output", OVERLONG],
        ["surrogate", "evaluate", OVERLONG],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_with_an_overlong_path(command, arguments):
    code, _, errors = command(*arguments)
    assert code == 1 and errors.startswith("Error: ") and "name too long" in errors


def too_large(*_, **__):
    return np.empty(2**60, np.uint8)


def too_large_for_torch(*_, **__):
    import torch

    return torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("entry", [fedmoo_app.run, fedmoo_app.plan])
@pytest.mark.parametrize(
    ("place", "allocate", "message"),
    [
        ("data.loading.load_cached", too_large, r'dataset="digits": does not fit in .* memory'),
        ("data.clients.federation.partition", too_large, "ran out of memory"),
        ("server.model.Samples", too_large_for_torch, "ran out of memory"),
    ],
)
def test_data_that_outgrow_memory(monkeypatch, entry, place, allocate, message):
    monkeypatch.setattr(f"fedmoo_app.{place}", allocate)
    with pytest.raises(FedmooError, match=message):
        entry(SMALL)


@pytest.fixture
def accented(tmp_path):
    y = np.array(["caf\xe9", "th\xe9"] * 20)
    np.savez(tmp_path / "boissons-\xe9t\xe9", x_train=np.arange(40.0)[:, None] % 2, y_train=y)
    return tmp_path / "boissons-\xe9t\xe9.npz"


def test_accented_names_on_an_ascii_terminal(command, accented, tmp_path):
    pairs = [f"{key}={value}" for key, value in SMALL.items()]
    folder = tmp_path / "r\xe9sultat"
    for arguments in (
        ["run", "--engine", "local", *pairs, f"dataset={accented}", f"output-dir={folder}"],
        ["evaluate", folder, accented],
        ["complexity", accented, "--embedding", "none"],
    ):
        code, output, _ = command(*arguments)
        assert code == 0 and r"\xe9" in output


def test_the_function_prints_on_an_ascii_terminal_too(accented, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        fedmoo_app.run(SMALL, dataset=accented)
    assert rb"caf\xe9" in terminal.detach().getvalue()


def test_a_working_directory_that_is_gone(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    code, _, errors = command("plan")
    assert code == 1 and "working directory no longer exists" in errors


@pytest.mark.parametrize("key", ["dataset", "output-dir"])
def test_a_path_that_is_no_text_is_named_before_flower_starts(key, tmp_path):
    with pytest.raises(SettingError, match=f"^{key}=.*is not (text|UTF-8)"):
        fedmoo_app.run({**SMALL, key: tmp_path / "caf\udce9"}, engine="flower", log=lambda _: None)
