"""Every list of run-config keys that planning uses."""

COUNTS = ("n-ac", "n-sc")
# A plan of the whole run may set these, unless the user has.
PLANNABLE = frozenset(
    {
        *(*COUNTS, "num-server-rounds", "selector", "eval-every", "eval-clients"),
        *("downlink", "codec", "downlink-codec", "pace-mb", "upload-share"),
        *("local-steps", "local-epochs", "batch-size", "learning-rate", "weight-decay"),
        *("clip-gradient", "aggregator", "weight-average", "clip"),
    }
)
# Only the user can know good values of these for an unfamiliar model.
OF_THE_OPTIMISER = frozenset({"learning-rate", "weight-decay", "batch-size"})

ONLY_FOR_COUNTS = ("pilot", "surrogate", "regressor")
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
    {*RANGED, "aggregator", "weight-average", "codec", "downlink-codec", "momentum", "schedule"}
) - {"num-server-rounds"}
# Design points may differ in these, but the regressors do not see them.
UNSEEN_BY_REGRESSORS = (
    *("lambda", "criteria", "learning-rate-decay", "momentum", "weight-decay", "clip-gradient"),
    *("schedule", "warmup-rounds", "local-steps", "augment", "weight-average"),
)
