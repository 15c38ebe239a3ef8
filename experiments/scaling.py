"""How the time of `mgda`, `divfl` and the pool's class cover grows. Run it on an idle machine.

python experiments/scaling.py
"""

import time

import numpy as np

from fedmoo_app.data.clients.costs import load_costs
from fedmoo_app.data.clients.federation import Roster
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.strategies.aggregators import build_aggregator
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.selectors import build_selector
from fedmoo_app.strategies.selectors.cheap_pool import thin_classes
from fedmoo_app.strategies.selectors.enrolment import Admission, Enrolment
from fedmoo_app.strategies.update_path import UpdatePath

SIZE = 20_000


class KnownUpdates:
    def updates(self, clients):
        return {}


def updates(count):
    """Of clients in ten kinds, each with its own noise."""
    rng = np.random.default_rng(0)
    kinds = rng.standard_normal((10, SIZE), np.float32)
    return [kinds[n % 10] + rng.standard_normal(SIZE, np.float32) for n in range(count)]


def enrolment(clients, classes, n_ac, n_sc):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(100, rng.dirichlet([0.1] * classes, clients))
    roster = Roster(list(map(str, range(clients))), counts, np.ones(clients))
    costs, ones = load_costs("lognormal:1", roster, 0), np.ones(clients)
    layout = Layout((Entry("weight", (SIZE,), Role.SHARED),))
    path = UpdatePath(CodecSettings(), layout)
    return Enrolment(
        roster, costs, Admission.of(roster, "", ""), n_ac, n_sc, 0, False, ones, ones, path
    )


def timed(work):
    start = time.process_time()
    result = work()
    return f"{time.process_time() - start:.2f} s", result


def mgda(count):
    given = [Contribution(n, 1 / count, delta) for n, delta in enumerate(updates(count))]
    return timed(lambda: build_aggregator("mgda:0.1", [(SIZE,)]).reduce(given))[0]


def divfl(count):
    selector, deltas = (
        build_selector("divfl", enrolment(count, 10, count, count // 10)),
        updates(count),
    )

    def one_round(changed):
        for client in changed:
            selector.observe(client, deltas[client], {})
        return selector.select(1, selector.pool, KnownUpdates())

    first, cohort = timed(lambda: one_round(range(count)))
    return f"first round {first}, later ones {timed(lambda: one_round(cohort))[0]}"


def cover(clients, classes, n_ac):
    given = enrolment(clients, classes, n_ac, 1)
    seconds, selector = timed(lambda: build_selector("cost-aware", given))
    thin, price = len(thin_classes(given, selector.pool)), given.costs.price[selector.pool].sum()
    return f"{seconds}, {thin} thin classes, price {price:.2f}"


def main():
    mgda(3), cover(20, 10, 3)
    for count in (100, 500, 2000):
        print(f"{count} clients: mgda {mgda(count)}; divfl {divfl(count)}", flush=True)
    for case in (
        (1000, 10, 20),
        (1000, 100, 20),
        (1000, 100, 100),
        (10_000, 100, 100),
        (10_000, 1000, 100),
    ):
        print(f"clients, classes and n_ac {case}: {cover(*case)}", flush=True)


if __name__ == "__main__":
    main()
