import socket

import pytest

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.launch.isolation import require_reachable_cluster
from fedmoo_app.launch.ray_pool import train_on_ray
from fedmoo_app.runs.sweeps.sweep import run_sweep
from fedmoo_app.settings import parse_settings


@pytest.fixture
def head():
    """A port of our own, which refuses connections until it listens."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield server


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_cluster_is_reachable_once_it_listens(head, monkeypatch, scheme):
    address = f"{scheme}127.0.0.1:{head.getsockname()[1]}"
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(FedmooError, match=f"Cannot reach RAY_ADDRESS={address}: .*unset"):
        require_reachable_cluster()
    head.listen()
    require_reachable_cluster()


def test_a_run_and_a_sweep_refuse_a_dead_cluster(head, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{head.getsockname()[1]}")
    with pytest.raises(FedmooError, match="Cannot reach RAY_ADDRESS"):
        fedmoo_app.run(engine="flower", n_ac=4, n_sc=2, output_dir=tmp_path / "run")
    with pytest.raises(FedmooError, match="Cannot reach RAY_ADDRESS"):
        run_sweep([parse_settings({})], tmp_path / "out.jsonl", print, train_on_ray)


def test_a_mistyped_port_is_named(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:63x9")
    with pytest.raises(FedmooError, match=r"Cannot reach RAY_ADDRESS.*Port"):
        require_reachable_cluster()
