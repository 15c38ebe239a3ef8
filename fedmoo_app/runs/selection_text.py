"""What a run says about its pool."""

from collections.abc import Iterator, Sequence

from fedmoo_app.data.readers.delimited import listed
from fedmoo_app.server.server import Coordinator
from fedmoo_app.strategies.selectors.cheap_pool import thin_classes


def selection_lines(coordinator: Coordinator, class_names: Sequence[str]) -> Iterator[str]:
    selector, enrolment = coordinator.settings.selector, coordinator.enrolment
    pool, price = coordinator.selector.pool, enrolment.costs.price
    if enrolment.costs.priced:
        yield (
            f"Selection: {selector}; the mean price per MB is {price[pool].mean():.3g} in the "
            f"pool and {price.mean():.3g} over all clients."
        )
    else:
        yield f"Selection: {selector}; no prices were given, so all clients count as equally dear."
    if not enrolment.iid and len(thin := thin_classes(enrolment, pool)):
        yield (
            f"Warning: the pool has few or no samples of class "
            f"{listed([class_names[each] for each in thin])}. Raise n-ac."
        )
