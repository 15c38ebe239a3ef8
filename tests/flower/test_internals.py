"""What fedmoo assumes of Flower's internals, and what it does with another version of Flower."""

import ast
import importlib
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from flwr.common.constant import (
    HEARTBEAT_PATIENCE,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    ErrorCode,
)
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.fleet.vce.backend import raybackend
from flwr.serverapp import ServerApp
from flwr.simulation.ray_transport import ray_actor
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import start_client_internal
from flwr.supernode.servicer.runtime import runtime_handlers

import fedmoo_app
from fedmoo_app import client_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower import channel, internals, simulation_node
from fedmoo_app.flower.internals.ray_engine import ActorPool, RayEngine
from fedmoo_app.flower.repeats import PROBE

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


@pytest.fixture
def engine(monkeypatch):
    """Flower's simulation engine, with this process in place of Ray's 4 actors of 2 CPUs."""
    simulation = importlib.import_module("flwr.simulation.run_simulation")
    one_at_a_time, run = threading.Lock(), Run.create_empty(1)
    run.primary_task_id, run.primary_task_type = 1, "flwr-simulation"
    run.federation_id = NOOP_FEDERATION_ID

    def process_message(message, context):
        with one_at_a_time:
            ray.messages.append(message)
            return client_app.app(message, context), context

    def serve(main, nodes=4):
        server, results = ServerApp(), []
        server.main()(lambda grid, _: results.append(main(grid)))
        simulation._run_simulation(nodes, None, client_app.app, server, run=run)
        return results[0]

    ray = SimpleNamespace(
        num_workers=4,
        client_resources={"num_cpus": 2, "num_gpus": 0.0},
        machines=[{"CPU": 8}],
        messages=[],
        build=lambda _: None,
        terminate=lambda: None,
        process_message=process_message,
        serve=serve,
    )
    monkeypatch.setattr(simulation, "event", lambda *_, **__: None)
    monkeypatch.setattr(raybackend, "RayBackend", lambda _: ray)
    monkeypatch.setattr("ray.nodes", lambda: [{"Resources": each} for each in ray.machines])
    monkeypatch.setattr(simulation_node, "_hosts", {})
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    return ray


@pytest.mark.slow
def test_a_small_cohort_gets_all_cores_without_polling_only_if_supported(
    is_supported, engine, on_grid, small, monkeypatch
):
    config, workers, build_host = small | {"n-sc": 2}, [], simulation_node.build_host
    if is_supported:
        monkeypatch.setattr(vce_api, "add_messages_to_queue", lambda *_: None)
    monkeypatch.setattr(simulation_node, "granted_cores", lambda: 2)
    monkeypatch.setattr(simulation_node, "usable_cores", lambda: 8)
    monkeypatch.setattr(
        simulation_node, "build_host", lambda *given: workers.append(given[3]) or build_host(*given)
    )
    summary = engine.serve(lambda grid: on_grid(grid, config | {"wait-timeout": 60}).summary)
    assert summary["weights_sha256"] == fedmoo_app.run(config)["weights_sha256"]
    assert workers == [4 if is_supported else 2]
    busy = {m.metadata.dst_node_id for m in engine.messages if m.metadata.message_type != "query"}
    assert len(busy) == (2 if is_supported else 4)
    assert len({each.metadata.message_id for each in engine.messages}) == len(engine.messages)


def test_a_reply_wakes_the_server(engine):
    def main(grid):
        line = channel.Channel(grid)
        line.actor_pool(60)
        probe = Message(RecordDict(), min(line.online()), "query", group_id=PROBE)
        line.send([probe])
        return line._engine._replied.wait(60), list(line.collect([probe])), probe

    has_woken, answered, probe = engine.serve(main)
    assert has_woken and answered == [probe.metadata.message_id]


def test_only_actors_on_one_machine_and_without_gpus_lend_their_cores(engine):
    def main(grid):
        # A grid of the user's own must see every message.
        assert RayEngine.behind(SimpleNamespace(state=grid.state)) is None
        line, pools = channel.Channel(grid), []
        for machines, gpus in [([8], 0), ([0, 8], 0), ([4, 4], 0), ([8], 0.25)]:
            engine.machines = [{"CPU": cpus} for cpus in machines]
            engine.client_resources["num_gpus"] = gpus
            pools.append(line.actor_pool(60))
        return pools

    assert engine.serve(main) == [ActorPool(4, cores) for cores in (8, 8, 0, 0)]


def test_waiting_for_ray_has_a_limit(engine):
    has_given_up = threading.Event()
    engine.build = lambda _: has_given_up.wait(60)

    def main(grid):
        try:
            with pytest.raises(FedmooError) as raised:
                channel.Channel(grid).actor_pool(0.01)
        finally:
            has_given_up.set()
        return str(raised.value)

    assert engine.serve(main) == "Gave up waiting for Ray after 0.01 s (wait-timeout)."
