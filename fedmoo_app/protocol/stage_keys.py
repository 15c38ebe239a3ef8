"""The run-config keys of the features that a round can do without, with one class for each."""

from typing import Annotated, Literal

from pydantic import Field

from fedmoo_app.base.keys import Keys, Topic, key


class ConstraintKeys(Keys):
    topic = Topic.TRAINING

    constraints: str = key(
        "",
        "The server enforces these comma-separated [limits on criteria](../how-to/constrain.md), "
        "such as `parity:sex<=0.05`.",
        names_code=True,
        label="Constraints",
    )


class CorrectionKeys(Keys):
    topic = Topic.TRAINING

    correction: str = key(
        "",
        "Client drift is corrected by `scaffold`, `feddyn:ALPHA`, or your own `module:Class`.",
        names_code=True,
        label="Correction",
    )


class PersonalisationKeys(Keys):
    topic = Topic.TRAINING

    personalise: str = key(
        "",
        "Each client gets [a model of its own](../how-to/personalise.md), by `finetune:ROUNDS`, "
        "`ditto:MU`, `head` or `batchnorm`.",
        label="Personalise",
    )


class WeightAverageKeys(Keys):
    topic = Topic.TRAINING

    weight_average: float = key(
        0.0,
        "The saved model is a [moving average](methods.md#the-weight-average) of the global "
        "model, with this decay. 0 means that the last model is saved.",
        ge=0,
        lt=1,
        planned=True,
    )


class DeadlineKeys(Keys):
    topic = Topic.TRAFFIC

    over_select: float = key(
        1.0,
        "The server asks this many times `n-sc` clients, and "
        "[closes the round](costs.md#closing-a-round-early) once `n-sc` have answered.",
        ge=1,
        le=100,
    )
    round_deadline: float = key(
        0.0,
        "After this many seconds, a round closes with the clients that have answered. "
        "0 means no deadline.",
        ge=0,
        le=1e9,
        resume="free",
    )


class PrivacyKeys(Keys):
    topic = Topic.PRIVACY

    privacy: Literal["", "client", "sample"] = key(
        "", "Differential privacy protects each `client` or each `sample`. Empty turns it off."
    )
    epsilon: float = key(
        0.0,
        "This is the privacy budget of the whole run. A private run needs at least 0.01.",
        ge=0,
        le=1000,
        resume="grows",
        needs="privacy",
        inspected=True,
    )
    delta: float = key(
        1e-5,
        "This is the delta of the guarantee. Keep it well below one over the number of clients, "
        "or of samples.",
        ge=1e-12,
        le=0.1,
        needs="privacy",
    )
    clip: Annotated[float, Field(ge=1e-9, le=1e6)] | Literal["auto", "adaptive"] = key(
        "auto",
        "Each client's update, or each sample's gradient, is clipped to this L2 norm, which may "
        "be `adaptive`. Unless a plan sets it, it is adaptive for clients and 1 for samples.",
        problem='must be "auto", "adaptive" or a number from 1e-9 to 1e6',
        planned=True,
        needs="privacy",
    )
    exact_scores: bool = key(
        False,
        "In a private run, clients send [scores without noise](../how-to/privacy.md#scores), "
        "which the guarantee does not cover.",
        needs="privacy",
        inspected=True,
    )
    privacy_seed: str = key(
        "",
        "This seed fixes the noise and the sampling. It is for tests, since the run is then not "
        "private.",
        needs="privacy",
        secret=True,
    )


class SecureAggregationKeys(Keys):
    topic = Topic.PRIVACY

    secure_aggregation: bool = key(
        False, "Clients mask their updates, so that the server sees only the sum."
    )


class NormBoundKeys(Keys):
    topic = Topic.PRIVACY

    norm_bound: Annotated[float, Field(ge=0, le=1e9)] | Literal["median"] = key(
        0.0,
        "The server clips each update to this L2 norm, or to the round's `median` norm. "
        "0 means no clipping.",
        problem='must be "median" or a number from 0 to 1e9',
    )
