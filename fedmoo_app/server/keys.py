"""The run-config keys that the server acts on: budgets, evaluation, stops, nodes and outputs."""

from typing import Annotated, Literal

from pydantic import Field

from fedmoo_app.base.cost import Downlink
from fedmoo_app.base.keys import Keys, Topic, When, key


class DownlinkKeys(Keys):
    topic = Topic.TRAFFIC

    downlink: Downlink = key(
        "broadcast",
        "Each model is sent to the whole pool with `broadcast`, or only to the `selected` clients.",
        planned=True,
    )
    saved_step: float = key(
        0.0,
        "Under a lattice downlink, [the saved model](lattice.md#the-saved-model) is quantised "
        "with this step. 0 means the downlink's step.",
        ge=0,
        le=1e6,
    )


class Limits(Keys):
    topic = Topic.TRAFFIC

    budget_mb: float = key(
        0.0,
        "All traffic is limited to this many megabytes, of 10⁶ bytes each. 0 means no limit.",
        ge=0,
        resume="grows",
        guesses="budget mb bytes max-mb traffic",
    )
    budget_spend: float = key(
        0.0,
        "Traffic may cost this much money, at the clients' prices. 0 means no limit.",
        ge=0,
        resume="grows",
    )
    budget_seconds: float = key(
        0.0,
        "The modelled time is limited to this many seconds. 0 means no limit.",
        ge=0,
        resume="grows",
    )
    pace_mb: float = key(
        0.0,
        "A lattice's automatic steps are [adjusted](lattice.md#pacing) so that all rounds "
        "together send this many megabytes, and no more. 0 means no pacing.",
        ge=0,
        planned=True,
        resume="grows",
    )
    upload_share: float = key(
        0.35, "Uploads get this share of `pace-mb`.", gt=0, lt=1, planned=True, needs="pace-mb"
    )

    ledger: Literal["", "wire", "payload"] = key(
        "",
        "The run [counts](costs.md#on-the-wire) all its bytes on the `wire`, or only the `payload` "
        "of models, updates and keys. Empty means `wire` on real sites, and `payload` in a "
        "simulation.",
    )

    @property
    def megabytes(self) -> float:
        """The tighter of the two limits on bytes; 0 is none."""
        return min(filter(None, (self.budget_mb, self.pace_mb)), default=0.0)


class StopSettings(Keys):
    topic = Topic.TRAFFIC

    target_accuracy: float = key(
        0.0,
        "Training stops at this validation score, in the task's main metric. 0 means never.",
        ge=0,
    )
    patience: int = key(
        0,
        "Training stops after this many evaluations without a lower validation loss. "
        "0 means never.",
        ge=0,
        planned=True,
    )
    quorum: float = key(
        0.5,
        "A round counts only if this share of the selected clients answers.",
        gt=0,
        le=1,
    )


class EvaluationKeys(Keys):
    topic = Topic.TRAFFIC

    eval_every: int = key(
        10,
        "The model is evaluated once in this many rounds. 0 means only at the end.",
        ge=0,
        planned=True,
    )
    eval_clients: Annotated[int, Field(ge=0)] | Literal["all"] = key(
        "all",
        "This many clients, or `all`, [evaluate the model](costs.md#who-scores). "
        "0 leaves only the server's test set.",
        problem='must be "all" or a whole number from 0',
        planned=True,
    )


class BaselineKeys(Keys):
    topic = Topic.SCORES

    baselines: bool = key(
        False,
        "For comparison, each client also trains alone, and a simulation trains on the pooled "
        "data.",
        resume="free",
    )


class NodeKeys(Keys):
    topic = Topic.RUN

    sites: str = key(
        "",
        "The run waits for this number of real sites, or for those with these comma-separated "
        "names.",
        resume="checked",
    )
    wait_timeout: float = key(
        300.0,
        "The server waits this many seconds for nodes to connect.",
        gt=0,
        resume="free",
        needs=When.REAL_SITES,
        local=True,
    )
    round_timeout: float = key(
        3600.0,
        "Flower's nodes have this many seconds to answer in a round.",
        gt=0,
        resume="free",
        local=True,
    )


class OutputKeys(Keys):
    topic = Topic.RUN

    output_dir: str = key(
        "",
        "The run writes to this folder. Empty means a new one under `~/.fedmoo/runs`.",
        resume="free",
        local=True,
        path=True,
        guesses="output out out-dir folder",
    )
    resume: bool = key(
        False, "The run in `output-dir` continues from its checkpoint.", resume="free", local=True
    )
    tensorboard: bool = key(
        False,
        "The run also writes logs for "
        "[TensorBoard](../how-to/report.md#watch-a-run-in-tensorboard).",
        resume="free",
        local=True,
    )
