"""The graph's bounds, against scipy, enumeration and simulation; and Shamir's scheme."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import hypergeom

from fedmoo_app.privacy import graph, shamir
from fedmoo_app.privacy.graph import degree_of, is_good, largest_degree, threshold_of
from fedmoo_app.stages.masks import secure_sum
from fedmoo_app.stages.masks.secure_sum import neighbourhoods


def chances(n, k):
    """Of exposure and of failure, from the paper's events."""
    t, colluders = threshold_of(k + 1), (n - 1) // 2
    absent = n - math.ceil(n * t / (k + 1))
    opened = n * hypergeom.sf(t - 1, n - 1, colluders, k)
    apart = n * (n - 1) / 2 * hypergeom.pmf(k, n, colluders + absent, k)
    return opened + apart, n * hypergeom.cdf(t - 1, n - 1, n - 1 - n // 5, k)


@pytest.mark.parametrize(
    ("n", "peers", "threshold"),
    [(300, 200, 134), (500, 256, 172), (1000, 352, 236), (10_000, 556, 372), (100_000, 628, 420)],
)
def test_the_degree_is_the_least_that_keeps_both_chances(n, peers, threshold):
    assert (degree_of(n), threshold_of(peers + 1)) == (peers, threshold)
    exposure, failure = chances(n, peers)
    assert exposure < 2**-40 and failure < 2**-20
    assert float(graph.chance_of_exposure(n, peers)) == pytest.approx(exposure, rel=1e-6, abs=0)
    assert float(graph.chance_of_failure(n, peers)) == pytest.approx(failure, rel=1e-6, abs=0)
    for fewer in range(graph.LARGEST_COMPLETE, peers, 2):
        exposure, failure = chances(n, fewer)
        assert (exposure >= 2**-40 or failure >= 2**-20) and not is_good(n, fewer)


def test_a_complete_graph_survives_just_the_dropouts_that_leave_two_honest_updates():
    for n in range(3, 201):
        colluders = max(count for count in range(n) if 2 * count < n)
        safe = [left for left in range(3, n + 1) if left - colluders >= 2]
        assert degree_of(n) == n - 1 and threshold_of(n) == min(safe) <= n - n // 5
    assert [threshold_of(n) for n in range(3, 9)] == [3, 3, 4, 4, 5, 5]


def test_the_largest_degree_covers_every_smaller_cohort():
    degrees = [degree_of(n) for n in range(1, 601)]
    assert degrees != sorted(degrees)
    assert [largest_degree(n) for n in range(1, 601)] == list(itertools.accumulate(degrees, max))


def is_connected(holders, left):
    reached, edge = set(), {min(left)}
    while edge:
        reached |= edge
        edge = left.intersection(peer for each in edge for peer in holders[each]) - reached
    return reached == left


def test_the_bounds_are_the_mean_counts_of_bad_events_on_a_small_ring(monkeypatch):
    n, k, t = 11, 6, 5
    monkeypatch.setattr(graph, "LARGEST_COMPLETE", 2)
    monkeypatch.setattr(graph, "DROPOUTS", Fraction(3, n))
    monkeypatch.setattr(secure_sum, "degree_of", lambda _: k)
    holders = neighbourhoods(everyone := set(range(n)))
    peers = set(holders[0]) - {0}

    def share(of, size, event):
        found = [event(set(each)) for each in itertools.combinations(of, size)]
        return Fraction(sum(found), len(found))

    def is_enough(gone):
        return all(len(set(each) - gone) >= t for each in holders.values())

    lost = share(everyone - {0}, 3, lambda gone: len(peers - gone) < t)
    assert graph.chance_of_failure(n, k) == n * lost > 0
    # The server unmasks after three dropouts at most. Five clients are fewer than half.
    assert share(everyone, 3, is_enough) > 0 == share(everyone, 4, is_enough)
    opened = share(everyone - {0}, 5, lambda siding: len(peers & siding) >= t)
    two_gaps = share(everyone, 5 + 3, lambda bad: peers <= bad)
    assert graph.chance_of_exposure(n, k) == n * opened + math.comb(n, 2) * two_gaps
    apart = share(everyone, 5 + 3, lambda bad: not is_connected(holders, everyone - bad))
    assert 0 < apart <= math.comb(n, 2) * two_gaps


def test_no_round_of_a_thousand_is_exposed_or_lost_at_the_stated_shares():
    siding, gone = set(range(499)), set(range(499, 699))
    graphs = [neighbourhoods(set(range(1000))) for _ in range(3)]
    assert graphs[0] != graphs[1]
    for holders in graphs:
        assert {len(set(each)) for each in holders.values()} == {353}
        assert max(len(siding.intersection(holders[c])) for c in range(499, 1000)) < 236
        assert min(len(set(each) - gone) for each in holders.values()) >= 236
        assert is_connected(holders, set(range(699, 1000)))


def test_the_modulus_passes_fermats_test_and_fits_a_seed():
    assert {pow(base, shamir.PRIME - 1, shamir.PRIME) for base in range(2, 30)} == {1}
    assert shamir.PRIME.bit_length() == 8 * shamir.SEED_BYTES


def test_shares_lie_on_the_textbooks_polynomial():
    # 1234 + 166 x + 94 x^2
    points = {2: 1942, 4: 3402, 5: 4414}
    assert shamir.seed_of({x: y.to_bytes(16) for x, y in points.items()}) == (1234).to_bytes(16)


@pytest.mark.parametrize("seed", [bytes(16), (shamir.PRIME - 1).to_bytes(16), b"sixteen bytes..."])
@pytest.mark.parametrize(("count", "threshold"), [(3, 3), (7, 5), (353, 236)])
def test_any_threshold_of_shares_opens_a_seed_and_one_fewer_does_not(seed, count, threshold):
    shares, rng = shamir.shares_of(seed, count, threshold), np.random.default_rng(0)
    assert not {*shares} & {*shamir.shares_of(seed, count, threshold)}
    for _ in range(3):
        points = [(int(x) + 1, shares[x]) for x in rng.permutation(count)[:threshold]]
        assert shamir.seed_of(dict(points)) == seed != shamir.seed_of(dict(points[1:]))
