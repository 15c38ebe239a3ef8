"""What the ServerApp and a node send each other: a greeting first, then rounds."""

from pydantic import Field

from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.sites.agreement import Agreement
from fedmoo_app.flower.wire import WireModel
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import Answer, Query
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard

LOST_SETTINGS = "it has lost the run's settings"


class NodeSettings(WireModel):
    """All that a node learns of the run's settings."""

    data: DataSettings
    host: HostSettings
    # Of a private run: the name under which sites have granted it their epsilon.
    run: str = ""
    # The setting, if any, for which a site cannot do with the kernels alone. A site adds its own.
    needs_torch: str = "this run"
    # On Ray: the cores that a host may use, which include those of the run's idle actors.
    cores: int = 0


class Greeting(WireModel):
    code: str
    # Only the first greeting has them, and a site keeps them for the later ones.
    settings: NodeSettings | None
    wanted_scores: tuple[str, ...] = ()
    # Of a run that has begun.
    agreed: Schema | None = None
    # The sets of classes that other sites name, for a site that has classes too rare to name.
    other_classes: tuple[tuple[str, ...], ...] = ()
    queries: tuple[Query, ...] = ()
    # The tag of the state that a site keeps for a run which goes on, or which has just finished.
    resumed_state: str = ""
    finished_state: str = ""
    finished_by: tuple[str, ...] = ()


class Introduction(WireModel):
    """`site` is empty on a node that simulates clients; `problem` says why it cannot take part."""

    code: str
    location: str = ""
    site: str = ""
    card: SiteCard | None = None
    backend: str = ""
    validates: bool = True
    # How its data differ from what was agreed.
    misfit: str = ""
    # The columns that the run drops, and that it does not have.
    lacked: tuple[str, ...] = ()
    # Whether it has deleted the `resumed_state`.
    has_pruned: bool = False
    answers: list[Answer] = Field(default_factory=list)
    problem: str = ""


class Briefing(WireModel):
    """What stays the same in all requests of a run."""

    code: str
    settings: NodeSettings
    agreement: Agreement | None = None


class RequestMessage(WireModel):
    """A site keeps the briefing under its `name`, so that it travels once."""

    usual_text = (
        b'"amendment":"","request":{"server_round":1,"weights":["float32",0,"uint8",0,1],"work":{'
        b'"0":1},"client_state":{},"frozen_digest":"","frozen":null,"baseline":null,"upload_cap":0'
        b',"upload_coarseness":0.0,"own_weights":{},"state_tags":{},"secrets":{},"messages":{'
        b'"PlainDescent":"[{\\"descent\\":[\\"sgd\\",0.05,0.0,0.0,0.0]}]"},"closing":null,'
        b'"is_timed":false,"withholds_loss":false,"keeps_model":false},"is_closing":false}'
        b'{"name":"","briefing":null,'
    )

    name: str
    briefing: Briefing | None
    # In place of `briefing`: its JSON, deflated against the settings of the site's greeting.
    amendment: bytes = b""
    request: Request
    # The run has had its last round, so a site may prune.
    is_closing: bool = False


class ReplyMessage(WireModel):
    usual_text = (
        b'{"server_round":1,"replies":[{"client":0,"update":["uint8",0,1],"metrics":{"objective":0.'
        b'"work_seconds":0."train_loss":0.},"tallies":{},"failure":"","client_state":{},'
        b'"lacks_frozen":false,"lacks":"","group_statistics":{},"state_tag":"","keyed":null,'
        b'"secrets":"","noised_counts":[],"description":null}]}'
    )

    server_round: int
    replies: list[Reply]
