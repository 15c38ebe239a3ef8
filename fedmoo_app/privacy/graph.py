"""Who masks with whom in secure aggregation, and how many shares open a seed.

A small cohort is a complete graph, whose bounds are certain. A larger one is a Harary graph in
random order, with the least degree that keeps the chances below (Bell et al., 2020).

The fractions are exact, and need no scipy, which a light site lacks.
"""

import functools
import math
from fractions import Fraction

# Bell et al.'s gamma and delta: the colluders are fewer than this share of a cohort, and the
# dropouts that a round must survive are at most this share.
COLLUDERS, DROPOUTS = Fraction(1, 2), Fraction(1, 5)
# Their sigma and eta: a round's graph exposes a client with a chance below 2^-40, and loses the
# round to those dropouts with a chance below 2^-20.
SECURITY, CORRECTNESS = 40, 20
# The server never sees a sum of fewer.
LEAST_SUM = 3
# Colluders subtract their own updates from a sum, so it must hold so many of others.
LEAST_HONEST = 2
# Up to here, a sparse graph would save under a third of the peers, and survive fewer dropouts.
LARGEST_COMPLETE = 200
# Between the colluders' share and the survivors', about where both tails need the same degree.
_SPARSE_THRESHOLD = Fraction(2, 3)


def most_colluders(cohort: int) -> int:
    return math.ceil(COLLUDERS * cohort) - 1


def threshold_of(holders: int) -> int:
    """The shares that open a seed. Its holders are a client and its peers.

    It depends on nothing else, so a client takes no threshold from the server. It is more than
    half, so that no two halves can each open one of a client's two seeds.
    """
    if holders <= LARGEST_COMPLETE:
        return max(LEAST_SUM, most_colluders(holders) + LEAST_HONEST)
    return math.ceil(_SPARSE_THRESHOLD * holders)


@functools.cache
def degree_of(cohort: int) -> int:
    """How many peers each client has."""
    sparse = range(LARGEST_COMPLETE, cohort - 1, 2)
    return next((degree for degree in sparse if is_good(cohort, degree)), cohort - 1)


def largest_degree(cohort: int) -> int:
    """Of this cohort and every smaller one.

    The degree grows with the cohort, but for the rounding of the two shares, which is periodic.
    """
    period = math.lcm(COLLUDERS.denominator, DROPOUTS.denominator)
    return max(degree_of(each) for each in range(max(1, cohort - period + 1), cohort + 1))


def is_good(cohort: int, degree: int) -> bool:
    """Whether that many peers, with their threshold, keep both promises."""
    if degree == cohort - 1:
        return cohort >= LEAST_SUM
    return (
        LARGEST_COMPLETE <= degree < cohort
        and chance_of_exposure(cohort, degree) < Fraction(1, 2**SECURITY)
        and chance_of_failure(cohort, degree) < Fraction(1, 2**CORRECTNESS)
    )


def chance_of_exposure(cohort: int, degree: int) -> Fraction:
    """A union bound: colluders can open some client's seeds, or the honest survivors fall apart."""
    colluders, threshold = most_colluders(cohort), threshold_of(degree + 1)
    opened = cohort * _tail(cohort - 1, colluders, degree, threshold)
    # Not only DROPOUTS: these are the most with which every neighbourhood can keep its threshold.
    dropouts = cohort * (degree + 1 - threshold) // (degree + 1)
    # It takes two gaps in the ring, each of half the degree.
    apart = math.comb(cohort, 2) * _tail(cohort, colluders + dropouts, degree, degree)
    return opened + apart


def chance_of_failure(cohort: int, degree: int) -> Fraction:
    """A union bound: some client has fewer surviving peers than the threshold."""
    too_many = degree - threshold_of(degree + 1) + 1
    return cohort * _tail(cohort - 1, math.floor(DROPOUTS * cohort), degree, too_many)


def _tail(population: int, marked: int, drawn: int, least: int) -> Fraction:
    """Of the hypergeometric distribution: that `least` or more of the drawn are marked."""
    others = population - marked
    least = max(least, drawn - others)
    if least > min(marked, drawn):
        return Fraction(0)
    total, ways = 0, math.comb(marked, least) * math.comb(others, drawn - least)
    for count in range(least, min(marked, drawn) + 1):
        total += ways
        ways *= (marked - count) * (drawn - count)
        ways //= (count + 1) * (others - drawn + count + 1)
    return Fraction(total, math.comb(population, drawn))
