"""What fedmoo assumes of Flower's internals, and what it does with another version of Flower."""

import ast
import time
from pathlib import Path

import pytest
from flwr.common.constant import (
    HEARTBEAT_PATIENCE,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    ErrorCode,
)
from flwr.simulation.ray_transport import ray_actor
from flwr.supernode import start_client_internal
from flwr.supernode.servicer.runtime import runtime_handlers

import fedmoo_app
from fedmoo_app.flower import internals

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}


@pytest.fixture(params=["1.42.7", "1.43.0"])
def is_supported(request, monkeypatch):
    monkeypatch.setattr(internals.metadata, "version", lambda _: request.param)
    return request.param.startswith("1.42")


def test_no_other_module_imports_more_than_flowers_public_api():
    package, importers = Path(fedmoo_app.__file__).parent, set()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            if any(name.startswith("flwr.") and name not in PUBLIC for name in names):
                importers.add(file.parent.relative_to(package).as_posix())
    assert importers == {"flower/internals"}


def test_the_copied_constants_are_those_of_the_installed_flower():
    assert internals.check_version("")
    assert internals.CLIENT_APP_ERROR == ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    assert internals.MESSAGE_UNAVAILABLE == ErrorCode.MESSAGE_UNAVAILABLE
    assert internals.HEARTBEAT_PATIENCE == HEARTBEAT_PATIENCE
    assert internals.NODE_UNAVAILABLE == ErrorCode.NODE_UNAVAILABLE
    assert internals.MOST_SECONDS_AHEAD == SYSTEM_TIME_TOLERANCE
    assert internals.MOST_SECONDS_BEHIND == SYSTEM_TIME_TOLERANCE + TIMESTAMP_TOLERANCE


def test_a_supernode_always_starts_but_is_patched_only_if_supported(
    is_supported, monkeypatch, capsys
):
    for name in ("time", "http_request_response", "_push_messages"):
        monkeypatch.setattr(start_client_internal, name, getattr(start_client_internal, name))
    monkeypatch.setattr(runtime_handlers, "acquire_task", runtime_handlers.acquire_task)
    clocks = []
    monkeypatch.setattr(
        "flwr.supernode.cli.flower_supernode", lambda: clocks.append(start_client_internal.time)
    )
    internals.run_supernode(has_superexec=True)
    assert [each is not time for each in clocks] == [is_supported]
    warning = "supports Flower 1.42, but 1.43.0 is installed, so this SuperNode polls"
    assert (warning in capsys.readouterr().out) != is_supported


def test_rays_workers_are_limited_only_if_supported(is_supported, monkeypatch, capsys):
    monkeypatch.setattr(ray_actor, "pool_size_from_resources", lambda needs: 64 // needs)
    internals.limit_ray_workers(3)
    sizes = [ray_actor.pool_size_from_resources(needs) for needs in (1, 32)]
    assert sizes == [3 if is_supported else 64, 2]
    assert ("Warning" in capsys.readouterr().out) != is_supported
