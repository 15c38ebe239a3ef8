"""One of a search's runs as the run-config keys that a plan sets."""

import math

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.base import Config
from fedmoo_app.surrogate.brief import Brief
from fedmoo_app.surrogate.design_keys import criteria_decay, design_values
from fedmoo_app.surrogate.space import Runs

_CLIP = 2.0
# A run within one size of the front's below its money counts as bound by it.
_NEARLY, _MOST_IF_CHEAPER = 0.7, 3


def planned_keys(brief: Brief, runs: Runs, row: int) -> Config:
    scale, given = brief.traits.scale, design_values(brief.config, brief.traits)
    own = {name: float(values[row]) for name, values in vars(runs.designs).items()}
    momentum, scorers = own["momentum"], int(runs.scorers[row])
    planned: Config = {
        "n-ac": int(own["n_ac"]),
        "n-sc": int(own["n_sc"]),
        "num-server-rounds": int(own["rounds"]),
        "selector": "cyclic" if own["takes_turns"] else "cost-aware",
        "downlink": "selected",
        "codec": "lattice",
        "downlink-codec": "lattice",
        "pace-mb": _pace(brief, runs, row) / MEGABYTE,
        "upload-share": min(max(round(float(runs.upload_share[row]), 3), 0.001), 0.999),
        "local-steps": int(own["steps"]),
        "batch-size": math.ceil(own["batch"]),
        "learning-rate": _short(own["rate"] / given["rate"] * brief.config["learning-rate"]),
        "clip-gradient": _short(_CLIP * math.sqrt(scale)),
        "weight-decay": _short(
            max(0.0, round(own["decay"] * scale - criteria_decay(brief.config), 9))
        ),
        "aggregator": f"nesterov:{momentum:.2f}" if momentum else "mean",
        "weight-average": own["average"],
        "eval-every": int(runs.eval_every[row]),
        "eval-clients": "all" if scorers == own["n_ac"] else scorers,
    }
    left_out = set(brief.fixed) | ({"local-steps"} if "local-epochs" in brief.fixed else set())
    if not brief.is_paced:
        left_out |= {"pace-mb", "upload-share"}
    planned |= brief.presets
    left_out -= brief.presets.keys()
    return {key: value for key, value in planned.items() if key not in left_out}


def _pace(brief: Brief, runs: Runs, row: int) -> float:
    """Where money binds, it sets the pace, since the clients drawn may well be cheaper."""
    nbytes = float(runs.nbytes[row])
    binds = runs.spend[row] > _NEARLY * brief.budget_spend and brief.budget_seconds == math.inf
    return min(_MOST_IF_CHEAPER * nbytes, brief.budget_bytes) if binds else nbytes


def _short(value: float) -> float:
    return float(f"{value:.2g}")
