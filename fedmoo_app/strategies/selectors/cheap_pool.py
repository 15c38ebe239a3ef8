"""The cheapest pool in which every class keeps a fair share."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.strategies.selectors.class_cover import Mask, with_every_class
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.vectors import Floats

# A class's share of the pool's samples is at least this fraction of its share of everyone's.
FAIR_SHARE = 0.5
# Beside costs of at most 1 a client, these rank losing a class, then thinning one, then money.
_LOST_CLASS, _THIN_CLASS = 1e6, 1e4
_SPARES_PER_CLASS = 20
# The integer programme's time grows steeply with the classes.
_MOST_CLASSES_SOLVED = 30
_TRIED_FOR_A_SWAP = 8


def cheap_pool(enrolment: Enrolment, candidates: Clients) -> Clients:
    """`candidates` has the required clients first, and its order breaks ties."""
    costs, n_ac = enrolment.costs, enrolment.n_ac
    dearness = (costs.price / costs.availability)[candidates]
    if np.ptp(dearness) > 0:
        dearness /= enrolment.roster.importance[candidates]
    elif enrolment.iid:
        return with_every_class(enrolment, candidates[:n_ac], candidates)
    dearness[enrolment.admission.required[candidates]] = -1
    order = np.argsort(dearness, kind="stable")
    ranked = candidates[order]
    pool = ranked[:n_ac]
    if len(thin_classes(enrolment, pool)):
        pool = _covering_pool(enrolment, ranked, dearness[order].clip(min=0))
    # The search has a fixed effort, and may fall short.
    return with_every_class(enrolment, pool, ranked)


def thin_classes(enrolment: Enrolment, pool: Clients) -> NDArray[np.int64]:
    """The classes that have less than their fair share of the pool's samples."""
    return np.flatnonzero(_surplus(enrolment, pool).sum(axis=0) < -1e-9)


def _fair_shares(enrolment: Enrolment) -> NDArray[np.float64]:
    totals = enrolment.roster.label_counts[enrolment.admission.eligible].sum(axis=0)
    shares: NDArray[np.float64] = FAIR_SHARE * totals / totals.sum()
    return shares


def _surplus(enrolment: Enrolment, clients: Clients) -> NDArray[np.float64]:
    """Clients x classes: the samples that each holds beyond the class's fair share."""
    roster = enrolment.roster
    return roster.label_counts[clients] - np.outer(roster.sizes[clients], _fair_shares(enrolment))


def _covering_pool(enrolment: Enrolment, ranked: Clients, dearness: NDArray[np.float64]) -> Clients:
    n_ac, shares = enrolment.n_ac, _fair_shares(enrolment)
    held = shares > 0
    is_solved = held.sum() <= _MOST_CLASSES_SOLVED
    if enrolment.resumed_pool is not None and not is_solved:
        # An earlier release may have solved it.
        return enrolment.resumed_pool
    fair_samples = shares[held] * n_ac * enrolment.roster.sizes[ranked].mean()
    surplus = _surplus(enrolment, ranked)[:, held] / fair_samples
    # Of a large federation, only the cheapest overall and for each class are worth weighing.
    listed = np.arange(len(ranked)) < 2 * n_ac
    for column in surplus.T:
        listed[np.flatnonzero(column > 0)[: n_ac + _SPARES_PER_CLASS]] = True
    ranked, dearness, surplus = ranked[listed], dearness[listed], surplus[listed]
    holds = enrolment.roster.label_counts[ranked][:, held] > 0
    search = _solved if is_solved else _swapped
    required = enrolment.admission.required[ranked]
    return ranked[search(dearness / (dearness.max() or 1), surplus, holds, required, n_ac)]


def _swapped(costs: Floats, surplus: Floats, holds: Mask, required: Mask, n_ac: int) -> Mask:
    """From the cheapest pool, it swaps one client for another for as long as that helps."""

    def faults(totals: Floats, holders: NDArray[np.int64]) -> Floats:
        thin, lost = -totals.clip(max=0).sum(axis=-1), (holders == 0).sum(axis=-1)
        return np.asarray(_THIN_CLASS * thin + _LOST_CLASS * lost)

    is_in = np.arange(len(costs)) < n_ac
    totals, holders = surplus[is_in].sum(axis=0), holds[is_in].sum(axis=0)
    for _ in range(4 * n_ac if (is_in & ~required).any() else 0):
        members, short = np.flatnonzero(is_in & ~required), (totals < 0) | (holders == 0)
        # Newcomers are ranked by the classes that are short, and the best few tried in full.
        promise = costs + faults(
            totals[short] + surplus[:, short], holders[short] + holds[:, short]
        )
        ranking = np.argsort(promise, kind="stable")
        best = float(faults(totals, holders)) - 1e-9, -1, -1
        for new in ranking[~is_in[ranking]][:_TRIED_FOR_A_SWAP].tolist():
            after = totals + surplus[new] - surplus[members], holders + holds[new] - holds[members]
            values = faults(*after) + costs[new] - costs[members]
            best = min(best, (float(values.min()), new, int(members[values.argmin()])))
        _, new, old = best
        if new < 0:
            break
        is_in[new], is_in[old] = True, False
        totals, holders = totals + surplus[new] - surplus[old], holders + holds[new] - holds[old]
    return is_in


def _solved(costs: Floats, surplus: Floats, holds: Mask, required: Mask, n_ac: int) -> Mask:
    """An integer programme. Its slacks make it solvable where n_ac is too small for all classes."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    clients, classes = surplus.shape
    one, none = np.eye(classes), np.zeros((classes, classes))
    is_client = np.arange(clients + 2 * classes) < clients
    solution = milp(
        np.concatenate([costs, np.repeat([_THIN_CLASS, _LOST_CLASS], classes)]),
        integrality=is_client,
        bounds=Bounds(np.pad(required, (0, 2 * classes)), np.where(is_client, 1, np.inf)),
        constraints=[
            LinearConstraint(is_client.astype(float), n_ac, n_ac),
            LinearConstraint(np.hstack([surplus.T, one, none]), 0),
            LinearConstraint(np.hstack([holds.T, none, one]), 1),
        ],
        # A limit on nodes, unlike one on time, gives the same pool on every run.
        options={"node_limit": 200, "mip_rel_gap": 0.001},
    )
    return np.arange(clients) < n_ac if solution.x is None else solution.x[:clients] > 0.5
