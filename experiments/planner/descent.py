"""Gradient descent for the planner's network, all members at once.

Each task and each job has an offset of its own, which only fitting knows. They take up what the
traits miss of its level, so that the network need not bend the effect of the design to do so.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from fedmoo_app.surrogate.probe.columns import JOB_COLUMNS


class Tuning(NamedTuple):
    members: int = 8
    widths: tuple[int, ...] = (48, 32)
    steps: int = 2500
    batch: int = 192
    rate: float = 0.01
    decay: float = 0.05
    # On the job's columns, in their spreads: it keeps the network from telling tasks apart.
    noise: float = 0.2
    luck: float = 2.0
    offset_penalty: float = 0.15
    # An error in stretched score beyond this counts linearly.
    usual_error: float = 0.02


TUNING = Tuning()
PLAIN_TUNING = Tuning(
    widths=(24,), steps=1500, decay=0.3, noise=0.6, offset_penalty=0.004, usual_error=0.01
)


def fitted(examples, tuning=TUNING):
    """`columns` and `members` of a NetworkFile."""
    raw = examples.columns
    least, most = np.quantile(raw, (0.001, 0.999), axis=0)
    columns = np.column_stack([raw.mean(axis=0), raw.std(axis=0).clip(min=1e-3), least, most])
    parts = (raw.clip(least, most) - columns[:, 0]) / columns[:, 1], raw[:, 0], examples.floor
    parts += np.arcsin(np.sqrt(examples.score)), np.log(examples.loss), examples.weight
    x, probe, floor, angle, log_loss, weight = (torch.tensor(part).float() for part in parts)
    groups = [
        torch.tensor(np.unique(names, return_inverse=True)[1])
        for names in (examples.task, examples.job)
    ]
    random, members = torch.Generator().manual_seed(0), tuning.members
    layers = [
        torch.randn(members, before + 1, after, generator=random) * before**-0.5
        for before, after in itertools.pairwise((x.shape[1], *tuning.widths, 2))
    ]
    layers[-1] *= 0.1
    offsets = [torch.zeros(members, int(group.max()) + 1, 2) for group in groups]
    for each in (*layers, *offsets):
        each.requires_grad_()
    optimizer = torch.optim.AdamW(
        [{"params": layers, "weight_decay": tuning.decay}, {"params": offsets, "weight_decay": 0}],
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, tuning.rate, tuning.steps, pct_start=0.1
    )
    shape, member = (members, tuning.batch), torch.arange(members)[:, None]
    # Each member weighs the runs otherwise, so that they disagree where few runs decide.
    runs = np.unique(examples.run, return_inverse=True)[1]
    luck = torch.empty(members, runs.max() + 1).exponential_(generator=random)[:, runs]
    count = tuning.steps * tuning.batch
    draws = torch.multinomial(weight * (1 + tuning.luck * luck), count, True, generator=random)
    for rows in draws.split(tuning.batch, dim=1):
        h = x[rows]
        h[..., -JOB_COLUMNS:] += tuning.noise * torch.randn(*shape, JOB_COLUMNS, generator=random)
        for layer in layers:
            h = torch.baddbmm(layer[:, -1:], h, layer[:, :-1])
            h = h if layer is layers[-1] else functional.silu(h)
        own = [offset[member, group[rows]] for offset, group in zip(offsets, groups, strict=True)]
        h = h + sum(own)
        score = 1 - (1 - floor[rows]) * torch.sigmoid(probe[rows] + h[..., 0])
        stretched = score.clamp(1e-4, 1 - 1e-5).sqrt().asin()
        predicted_loss = functional.logsigmoid(probe[rows]) + h[..., 1]
        misfit = functional.smooth_l1_loss(stretched, angle[rows], beta=tuning.usual_error)
        misfit += 0.08 * functional.smooth_l1_loss(predicted_loss, log_loss[rows], beta=0.1)
        penalty = own[0].square().mean() + 4 * own[1].square().mean()
        optimizer.zero_grad()
        (misfit + tuning.offset_penalty * penalty).backward()
        optimizer.step()
        schedule.step()
    by_member = zip(
        *(layer.detach().double().round(decimals=4).tolist() for layer in layers), strict=True
    )
    return {"columns": columns.round(5).tolist(), "members": [list(each) for each in by_member]}
