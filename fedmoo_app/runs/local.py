"""The local engine: requests go straight to a host in this process."""

import contextlib
from collections.abc import Iterator

from fedmoo_app.base.machine import usable_cores, with_spare_cores
from fedmoo_app.client.host import build_host
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.settings import Settings
from fedmoo_app.stages import client_stages


class LocalTransport:
    def __init__(self, settings: HostSettings, federation: Federation, cores: int = 0) -> None:
        assert federation.data is not None, "the local engine simulates its clients"
        self.workers = workers = max(1, (cores or usable_cores()) // settings.threads)
        self.host = build_host(
            settings, federation.data, client_stages(settings), workers, beside_server=True
        )
        self.message_bytes = 0

    def exchange(self, request: Request) -> Iterator[Reply]:
        self.message_bytes += request.weights.nbytes + request.message_bytes
        self.message_bytes += 0 if request.frozen is None else request.frozen.nbytes
        for reply in self.host.answer(request):
            if reply.update is not None:
                self.message_bytes += reply.update.nbytes
            yield reply

    def close(self) -> None:
        self.host.close()


@contextlib.contextmanager
def local_transport(
    settings: Settings, federation: Federation, cores: int = 0
) -> Iterator[LocalTransport]:
    """The server scores while no client trains, so it may use their cores."""
    transport = LocalTransport(settings.pick(HostSettings), federation, cores)
    with contextlib.closing(transport), with_spare_cores(lambda: transport.workers - 1):
        yield transport
