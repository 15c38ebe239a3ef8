"""What the ServerApp and a node send each other: a greeting first, then rounds."""

from fedmoo_app.client.host import HostSettings
from fedmoo_app.data.federation import DataSettings
from fedmoo_app.data.sites import Agreement
from fedmoo_app.flower.wire import Content
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.records.sites import SiteCard


class NodeSettings(Content):
    """All that a node learns of the run's settings."""

    data: DataSettings
    host: HostSettings


class Greeting(Content):
    code: str
    settings: NodeSettings
    wants_complexity: bool


class Introduction(Content):
    """`site` is empty on a node that simulates clients; `problem` says why it cannot take part."""

    code: str
    location: str = ""
    site: str = ""
    card: SiteCard | None = None
    problem: str = ""


class RequestMessage(Content):
    """Complete in itself, since a SuperNode starts a new process for every message."""

    code: str
    settings: NodeSettings
    request: Request
    agreement: Agreement | None = None


class ReplyMessage(Content):
    server_round: int
    replies: list[Reply]
