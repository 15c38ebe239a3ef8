"""The run-config keys that choose how clients are selected and how updates are aggregated."""

from fedmoo_app.base.keys import Keys, Topic, key


class AggregatorKeys(Keys):
    topic = Topic.TRAINING

    aggregator: str = key(
        "mean",
        "The server aggregates updates by `mean`, `momentum:BETA`, `nesterov:BETA`, `adam:RATE`, "
        "`yogi:RATE`, `adagrad:RATE`, `muon:RATE`, `fednova`, `median`, `trimmed:SHARE`, "
        "`krum:F`, `mgda:EPSILON`, `qffl:Q`, or your own `module:Class`.",
        planned=True,
        names_code=True,
        guesses="strategy algorithm",
    )


class SelectorKeys(Keys):
    topic = Topic.TRAFFIC

    selector: str = key(
        "cost-aware",
        "Clients are selected by `cost-aware`, `uniform`, `cyclic`, `divfl`, `filfl`, "
        "`criticalfl`, `power-of-choice`, `oort`, or your own `module:Class`.",
        planned=True,
        names_code=True,
    )
    client_costs: str = key(
        "",
        "The clients' costs come from this CSV file, or are drawn by `lognormal:SIGMA`. "
        "Empty means that all clients cost the same.",
        resume="checked",
        path=True,
    )
    required_clients: str = key("", "These comma-separated clients are always enrolled.")
    excluded_clients: str = key("", "These comma-separated clients are never enrolled.")
    test_clients: str = key(
        "",
        "These comma-separated sites neither train nor shape the run, and score the final model "
        "on all their rows as [an outside test](scores.md#an-outside-test).",
        guesses="test-sites holdout-clients external-sites",
    )
    measure_costs: bool = key(
        False, "Real sites are selected by their measured bandwidth and speed."
    )
    reference_samples: int = key(
        100,
        "The server keeps this many samples, for the `reference` criterion, `filfl` and "
        "[selectors that ask for them](api.md#selector).",
        ge=1,
    )
