"""A task of your own: Cox's proportional hazards, scored by Harrell's C-index.

The two label columns are the event (1, or 0 for censored) and the time in days:

    fedmoo run dataset=patients.csv label-column=event,days task=survival:Cox model=survival:linear

The C-index compares pairs of patients, who may be at different sites. So each site counts its
patients on a fixed grid of time and risk, and the pairs are counted on the sum of the grids. Pairs
in one step of time are left out. A grid says much about a small site's patients.
"""

import numpy as np
import torch
from torch import nn

import fedmoo_app

TIMES, RISKS, LONGEST_DAYS = 100, 200, 10_000


class Cox(fedmoo_app.Task):
    main_metric = "c_index"
    outputs = 1

    def loss(self, outputs, targets):
        """Breslow's partial likelihood, with the batch as the population at risk."""
        risk, (event, days) = outputs.flatten(), targets.T
        others = risk.expand(len(risk), -1).masked_fill(days < days[:, None], -torch.inf)
        return (event * (others.logsumexp(dim=1) - risk)).mean()

    def predictions(self, outputs):
        return outputs.flatten()

    def sums(self, outputs, targets):
        event, days = targets.T
        time = (TIMES * (days / LONGEST_DAYS).sqrt()).long().clamp(0, TIMES - 1)
        risk = (RISKS * (0.5 + outputs.flatten().asinh() / 6)).long().clamp(0, RISKS - 1)
        cells = time * RISKS + risk
        return {
            name: torch.bincount(some, minlength=TIMES * RISKS).view(TIMES, RISKS)
            for name, some in (("patients", cells), ("events", cells[event > 0]))
        }

    def metrics(self, sums):
        patients, events = sums["patients"], sums["events"]
        later = patients[::-1].cumsum(axis=0)[::-1] - patients
        later_and_safer = later.cumsum(axis=1) - later / 2
        pairs = (events * later.sum(axis=1, keepdims=True)).sum()
        return {"c_index": (events * later_and_safer).sum() / pairs}


def linear(shape, outputs):
    model = nn.Linear(shape[0], outputs, bias=False)
    nn.init.zeros_(model.weight)
    return model


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 5))
    death, last_visit = rng.exponential(1000 * np.exp(-x[:, 0])), rng.uniform(0, 3000, len(x))
    y = np.column_stack([death < last_visit, np.minimum(death, last_visit)])
    summary = fedmoo_app.run(
        x=x,
        y=y,
        task="survival:Cox",
        model="survival:linear",
        num_partitions=4,
        num_server_rounds=20,
    )
    print(summary["test"])
