"""Fits the planner's network to the evidence. It needs no data.

python experiments/planner/fit.py
"""

import json

import numpy as np
import torch
from descent import TUNING, fitted
from evidence import all_examples

from fedmoo_app.records.network_file import NetworkFile
from fedmoo_app.surrogate.network import SHIPPED, Network


def network_of(examples, tuning=TUNING):
    torch.set_num_threads(1)
    errors = {"score": (0, 0), "log_loss": (0, 0), "kept": (0, 0)}
    known = {"runs": len(set(examples.run)), "families": sorted(set(examples.family))}
    return Network(
        NetworkFile(format=1, **known, ranges={}, errors=errors, **fitted(examples, tuning))
    )


if __name__ == "__main__":
    SHIPPED.write_text(json.dumps(network_of(all_examples()).file.plain(), separators=(",", ":")))
