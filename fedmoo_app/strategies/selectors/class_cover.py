"""Pools in which every class has a holder: the set cover problem, over clients and classes."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.strategies.selectors.enrolment import Admission, Clients, Enrolment

Mask = NDArray[np.bool_]

# The integer programme's time grows steeply with both.
_MOST_CLASSES_SOLVED, _MOST_CLASS_SETS_SOLVED = 30, 1000


def missing_classes(holds: Mask, admission: Admission, pool: Clients) -> NDArray[np.int64]:
    """Those that an eligible client holds and the pool lacks. `holds` is clients x classes."""
    return np.flatnonzero(holds[admission.eligible].any(axis=0) & ~holds[pool].any(axis=0))


def smallest_cover(holds: Mask, admission: Admission) -> Clients:
    """The required clients, then as few others as it can find that hold the remaining classes."""
    required, others = np.flatnonzero(admission.required), np.flatnonzero(admission.eligible)
    wanted = holds[others][:, missing_classes(holds, admission, required)]
    added = _greedy_cover(wanted)
    # The greedy search finds a client that holds everything, so two cannot be improved on.
    if len(added) > 2 and wanted.shape[1] <= _MOST_CLASSES_SOLVED:
        added = min(added, _solved_cover(wanted) or added, key=len)
    return np.concatenate([required, others[added]])


def with_every_class(enrolment: Enrolment, pool: Clients, candidates: Clients) -> Clients:
    """`pool` itself unless it lacks a class; else with some members replaced by `candidates`.

    Both are in order of preference.
    """
    holds, admission = enrolment.holds, enrolment.admission
    if not len(missing := missing_classes(holds, admission, pool)):
        return pool
    if enrolment.resumed_pool is not None:
        # An earlier release may have left the class out.
        return enrolment.resumed_pool
    members = np.concatenate([pool, candidates[_greedy_cover(holds[candidates][:, missing])]])
    holders, kept = holds[members].sum(axis=0), np.ones(len(members), bool)
    excess = len(members) - len(pool)
    for place in reversed(range(len(members))):
        own = holds[members[place]]
        if excess and not admission.required[members[place]] and (holders[own] > 1).all():
            kept[place], holders, excess = False, holders - own, excess - 1
    if not excess:
        return members[kept]
    cover = smallest_cover(holds, admission)
    if len(cover) > len(pool) and enrolment.iid:
        # Clients that were dealt the same mix lack about as many classes as one another.
        return pool
    other = np.concatenate([cover, pool[~np.isin(pool, cover)]])[: len(pool)]
    return other if len(missing_classes(holds, admission, other)) < len(missing) else pool


def _greedy_cover(holds: Mask) -> list[int]:
    """Rows that cover every column. Each adds the most columns, and is the first such row."""
    rows, gains, is_open = [], holds.sum(axis=1), np.ones(holds.shape[1], bool)
    while gains.any():
        rows.append(int(gains.argmax()))
        covered = holds[rows[-1]] & is_open
        gains, is_open = gains - holds[:, covered].sum(axis=1), is_open & ~covered
    return rows


def _solved_cover(holds: Mask) -> list[int]:
    """Empty if the problem is too large, or no solution was found."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    sets, rows = np.unique(holds, axis=0, return_index=True)
    if len(sets) > _MOST_CLASS_SETS_SOLVED:
        return []
    ones = np.ones(len(sets))
    solution = milp(
        ones,
        integrality=ones,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(sets.T.astype(float), 1),
        # A limit on nodes, unlike one on time, gives the same pool on every run.
        options={"node_limit": 200},
    )
    if solution.x is None:
        return []
    chosen = np.sort(rows[solution.x > 0.5])
    # In greedy order, so that a pool too small for all of them loses little.
    return [int(chosen[row]) for row in _greedy_cover(holds[chosen])]
