"""What a run says about its pool."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedmoo_app.base.text import listed
from fedmoo_app.server.server import Server
from fedmoo_app.strategies.selectors.cheap_pool import thin_classes
from fedmoo_app.strategies.selectors.cost_aware import CostAware

# A step of more than twice the way to an optimum ends further from it than it began.
_MOST_STEADY_WEIGHT = 2


def selection_lines(selector: str, server: Server, class_names: Sequence[str]) -> Iterator[str]:
    enrolment, pool, price = server.enrolment, server.selector.pool, server.enrolment.costs.price
    if server.protection.privacy and not server.protection.hides_cohort:
        selector = "in turn"
    if enrolment.costs.priced:
        yield (
            f"Selection: {selector}; the mean price per MB is {price[pool].mean():.3g} in the "
            f"pool and {price.mean():.3g} over all clients."
        )
    else:
        yield f"Selection: {selector}; no prices were given, so all clients count as equally dear."
    own = server.selector
    if isinstance(own, CostAware) and np.ptp(price) and own.heaviest_weight > _MOST_STEADY_WEIGHT:
        yield (
            f"Warning: the prices differ so much that a dear client's rare update is multiplied by "
            f"up to {own.heaviest_weight:.1f}, which can throw training back. Raise n-sc, or set "
            "selector=uniform."
        )
    has_classes = enrolment.roster.label_counts.shape[1] > 1
    if has_classes and not enrolment.iid and len(thin := thin_classes(enrolment, pool)):
        yield (
            f"Warning: the pool has few or no samples of class "
            f"{listed([class_names[each] for each in thin])}. Raise n-ac."
        )
