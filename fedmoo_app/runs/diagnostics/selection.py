"""What a run prints and warns about its pool of enrolled clients."""

from collections.abc import Iterator

import numpy as np

from fedmoo_app.base.text import listed
from fedmoo_app.runs.planning.evidence import covering_pool_size
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.server import Server
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.strategies.selectors.cheap_pool import thin_classes
from fedmoo_app.strategies.selectors.class_cover import missing_classes
from fedmoo_app.strategies.selectors.cost_aware import CostAware

# A step of more than twice the distance to an optimum ends further from it than it began.
_MOST_STEADY_WEIGHT = 2


def selection_lines(setup: Setup, server: Server) -> Iterator[str]:
    selector, pool, costs = setup.settings.selector, server.selector.pool, server.enrolment.costs
    if costs.priced:
        if server.stages.get(Privacy) and not server.hides_cohort:
            selector = "clients take part in turn"
        prices = f"{costs.price[pool].mean():.3g}"
        if len(pool) < len(costs.price):
            prices += f" among the enrolled clients and {costs.price.mean():.3g} among all clients"
        yield f"Selection: {selector}. The mean price per MB is {prices}."
    yield from (f"Warning: {warning}." for warning in selection_warnings(setup, server))


def selection_warnings(setup: Setup, server: Server) -> Iterator[str]:
    """Without their closing full stops."""
    own, price = server.selector, server.enrolment.costs.price
    if isinstance(own, CostAware) and np.ptp(price) and own.heaviest_weight > _MOST_STEADY_WEIGHT:
        yield (
            "the prices differ so much that an expensive client is rarely selected, and its update "
            f"is then multiplied by up to {own.heaviest_weight:.1f}, which can destabilise "
            "training. Raise n-sc, or set selector=uniform"
        )
    if server.enrolment.holds.shape[1] > 1:
        yield from _on_classes(setup, server)


def _on_classes(setup: Setup, server: Server) -> Iterator[str]:
    enrolment, pool, admission = server.enrolment, server.selector.pool, setup.admission
    holds, names = enrolment.holds, np.array(setup.federation.schema.class_names)
    missing = scarce = missing_classes(holds, admission, pool)
    if enrolment.roster.label_counts.shape[1] > 1 and not enrolment.iid:
        scarce = np.union1d(missing, thin_classes(enrolment, pool))
    if len(scarce):
        effect, remedy = "", "Raise n-ac"
        if len(missing):
            effect = f" The model cannot learn class {listed(names[missing].tolist())} at all."
            needed = covering_pool_size(setup)
            # Such a pool is that of a run which an earlier release began.
            remedy = f"{remedy} to at least {needed}" if needed > len(pool) else "Start a new run"
        yield (
            "the enrolled clients have few or no samples of class "
            f"{listed(names[scarce].tolist())}.{effect} {remedy}"
        )
    if (excluded := holds.any(axis=0) & ~holds[admission.eligible].any(axis=0)).any():
        yield (
            f"only excluded-clients have samples of class {listed(names[excluded].tolist())}, "
            "which the model therefore cannot learn"
        )
