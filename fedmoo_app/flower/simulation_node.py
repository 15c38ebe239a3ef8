"""A node that hosts simulated clients."""

import sys
from collections.abc import Iterator

from fedmoo_app.backends.devices import choose_device, torch_threads
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.client.host import ClientHost, build_host
from fedmoo_app.client.table_host import TableHost
from fedmoo_app.data.clients.federation import simulate
from fedmoo_app.flower.messages import NodeSettings
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.stages import client_stages

# One host a process, which all of a Ray actor's nodes share.
_hosts: dict[NodeSettings, ClientHost | TableHost] = {}


def replies_to(settings: NodeSettings, request: Request) -> Iterator[Reply]:
    with torch_threads(settings.host.threads):
        yield from host_for(settings).answer(request)


def host_for(settings: NodeSettings) -> ClientHost | TableHost:
    if settings not in _hosts:
        while _hosts:
            _hosts.popitem()[1].close()
        choose_device(settings.host.model.device)
        with torch_threads(settings.host.threads):
            data = simulate(settings.data).data
            assert data is not None
            cores = max(granted_cores(), min(settings.cores, usable_cores()))
            workers = max(1, cores // settings.host.threads)
            _hosts[settings] = build_host(
                settings.host, data, client_stages(settings.host), workers
            )
    return _hosts[settings]


def granted_cores() -> int:
    """A Ray actor's CPUs; on a SuperNode, where Ray is never loaded, the machine's."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    return usable_cores()
