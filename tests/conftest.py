import gc
import os
import random
from types import SimpleNamespace

import harness
import numpy as np
import pytest
import torch
from fake_grid import clock, make_grid, on_grid, small  # noqa: F401

import fedmoo_app
from fedmoo_app.settings import parse_settings, run_config

# Otherwise onnxruntime reports its use, from the moment that it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FOUR_CLIENTS = {"num-partitions": 4, "n-ac": 4, "n-sc": 4, "num-server-rounds": 2, "device": "cpu"}


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.path.name.startswith(("test_real_", "test_combinations")))


def pytest_collection_finish():
    """Otherwise each full collection walks all that torch and transformers have imported."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Flower's sampling and noise, and new torch layers, draw from the global generators."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def repeatable_privacy_noise(request, monkeypatch):
    """Sites refuse `privacy-seed`. Each draw is new, but a test gets the same ones in every run."""
    draw = random.Random(request.node.nodeid).randbytes
    seeded = SimpleNamespace(token_bytes=draw, token_hex=lambda size=32: draw(size).hex())
    for module in ("privacy.randomness", "client.site.privacy_budget"):
        monkeypatch.setattr(f"fedmoo_app.{module}.secrets", seeded)


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    # The workers share one cache, so that each kernel is compiled once.
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDMOO_HOME", str(home := tmp_path_factory.mktemp("home")))
        (home / "noise-key").write_bytes(bytes(32))
        patch.setenv("XDG_CACHE_HOME", str(shared / "user-cache"))
        yield


@pytest.fixture(autouse=True)
def reports_only_where_tested(request, monkeypatch):
    """Drawing a page takes far longer than the small runs of most tests."""
    if request.path.parent.name != "report":
        monkeypatch.setattr("fedmoo_app.runs.execute._write_report", lambda folder: "")


@pytest.fixture(autouse=True)
def onnx_only_where_tested(request, monkeypatch):
    """Converting a model takes seconds."""
    if request.path.name != "test_export.py":
        monkeypatch.setattr("fedmoo_app.runs.saved.export._write_onnx", lambda *_: "Not tested.")


@pytest.fixture(scope="session")
def settings_of():
    return lambda **changes: parse_settings(run_config(FOUR_CLIENTS, changes))


@pytest.fixture(scope="session")
def train_four(settings_of):
    """Four clients for two rounds, without a folder; returns the server and its lines."""

    def run(cores=1, **changes):
        done = harness.run(settings_of(**changes), workers=cores)
        return done.server, done.records

    return run


@pytest.fixture(scope="session")
def train():
    return harness.train


@pytest.fixture(scope="session")
def enrol():
    return harness.enrol


@pytest.fixture
def fit(tmp_path_factory):
    """A whole small run on the local engine. Its summary has the log as well."""

    def run(**settings):
        lines, folder = [], tmp_path_factory.mktemp("run")
        given = {
            "num_partitions": 4,
            "num_server_rounds": 10,
            "device": "cpu",
            "output_dir": folder,
        }
        given |= {} if "n_ac" in settings else {"n_ac": 4, "n_sc": 4}
        return fedmoo_app.run(log=lines.append, **given | settings) | {"log": "\n".join(lines)}

    return run
