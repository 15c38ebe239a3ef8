"""The run-config keys that say what is planned, and every list of keys that planning uses."""

from typing import Annotated, Literal

from pydantic import Field

from fedmoo_app.base.keys import Keys, Topic, When, key

Count = Annotated[int, Field(ge=1)] | Literal["auto"]
_NO_COUNT = 'must be "auto" or a whole number from 1'


class PlanKeys(Keys):
    topic = Topic.PLANNING

    n_ac: Count = key(
        "auto",
        "This many clients are enrolled in the pool. With `auto`, the number is planned.",
        problem=_NO_COUNT,
        planned=True,
    )
    n_sc: Count = key(
        "auto",
        "This many clients are selected in each round. With `auto`, the number is planned.",
        problem=_NO_COUNT,
        planned=True,
        guesses="clients-per-round cohort cohort-size fraction-fit fraction-train",
    )
    plan_scope: Literal["counts", "all"] = key(
        "counts",
        "A plan sets the two `counts`, or [`all` keys that are `auto`](../how-to/plan.md). "
        "With `auto` it sets all of them, unless you set a count, `surrogate` or `regressor`.",
        problem="must be 'auto', 'counts' or 'all'",
        derived=True,
        needs=When.WHOLE_RUN_PLANNED,
    )
    compute_limit: float = key(
        1.0,
        "In a plan of the whole run, the clients compute at most this many times as much as under "
        "full participation, or as a "
        "[plan for fine-tuning](../how-to/fine-tune.md#the-defaults) would.",
        gt=0,
        le=1e6,
        needs=When.WHOLE_RUN_PLANNED,
    )
    plan_goal: str = key(
        "keep:0.99",
        "The plan's [goal](../how-to/plan.md#choose-a-goal) is `keep:SHARE`, `trade-off`, "
        "`diminishing-returns` or `best`. With `auto` it is `best` under a budget. Without "
        "one it is `diminishing-returns` for a whole run, and `keep:0.99` for the counts.",
        derived=True,
        needs=When.PLANNED,
    )
    surrogate: str = key(
        "",
        "The counts are planned with this file from `fedmoo surrogate fit`. Empty means the "
        "built-in surrogate.",
        needs=When.PLANNED,
        path=True,
    )
    regressor: str = key(
        "",
        "The counts are planned with [this regressor](../how-to/plan.md#other-surrogates), such "
        "as `adaboost`. Empty means the surrogate's own.",
        needs=When.PLANNED,
    )


COUNTS = ("n-ac", "n-sc")
# Only the user can know good values of these for an unfamiliar model.
OF_THE_OPTIMISER = frozenset({"learning-rate", "weight-decay", "batch-size"})

ONLY_FOR_COUNTS = ("surrogate", "regressor")
ONLY_FOR_WHOLE_RUNS = ("budget-spend", "budget-seconds")
# These are no part of the run that a plan's point stands for.
NOT_REPRODUCED = frozenset(
    {"plan-scope", "plan-goal", "compute-limit", "output-dir", "resume", *ONLY_FOR_COUNTS}
)

# The networks' runs cover a range of these. Each maps to its field of `Designs`.
RANGED = {
    "num-server-rounds": "rounds",
    "learning-rate": "rate",
    "batch-size": "batch",
    "local-steps": "steps",
    "local-epochs": "steps",
    "weight-decay": "decay",
}
# The networks' runs used only these methods.
MEASURED_METHODS = {
    "selector": ("cyclic", "cost-aware", "uniform"),
    "aggregator": ("mean", "nesterov"),
    "codec": ("float32", "lattice"),
    "downlink-codec": ("float32", "lattice"),
}
# All of the networks' runs left these at their defaults.
NEVER_VARIED = (
    *("lambda", "criteria", "scalarization", "objectives", "priorities", "optimizer", "momentum"),
    *("learning-rate-decay", "schedule", "warmup-rounds", "augment"),
    *("constraints", "correction", "personalise"),
)
# The `plain` network's runs left these at their defaults too.
DEFAULT_IN_PLAIN_RUNS = frozenset(
    {*RANGED, "aggregator", "codec", "downlink-codec", "momentum", "schedule"}
) - {"num-server-rounds"}
# Design points may differ in these, but the regressors do not see them.
UNSEEN_BY_REGRESSORS = (
    *("lambda", "criteria", "learning-rate-decay", "momentum", "weight-decay", "clip-gradient"),
    *("schedule", "warmup-rounds", "local-steps", "augment", "weight-average"),
)
