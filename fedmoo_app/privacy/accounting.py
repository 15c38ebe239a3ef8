"""Epsilon of Gaussian steps with Poisson sampling, by the privacy loss distribution.

Google's `dp-accounting` does the work. It is imported on use, as most runs have no need of it.
"""

import bisect
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fedmoo_app.privacy.gaussian import gaussian_epsilon, gaussian_noise

# Below this, the distribution takes long to compute, and the noise hardly harms.
_LEAST_NOISE = 0.2
_PRECISION = 1.002
_MOST_TURNS = 10**7


class Steps(NamedTuple):
    noise_multiplier: float
    sampling_rate: float
    count_: int


@dataclass(frozen=True)
class Accountant:
    """For a budget of `epsilon`. A turn has `steps` steps, each sampling at `sampling_rate`.

    The run's noised statistics come on top. They are Gaussian steps without sampling, whose
    1 / multiplier^2 add up to `statistics`, and their thresholds take `statistics_delta`.
    """

    epsilon: float
    delta: float
    sampling_rate: float
    steps: int
    statistics: float = 0.0
    statistics_delta: float = 0.0

    def spent(self, noise: float, turns: int) -> float:
        """An upper bound."""
        training = (Steps(noise, self.sampling_rate, turns * self.steps),) if turns else ()
        return epsilon_of(training, self.statistics, self._delta_left, self.epsilon)

    def noise_for(self, turns: int) -> float:
        """The least multiplier that keeps to the budget."""
        left = noise_for_one_step(self.epsilon, self._delta_left) ** -2 - self.statistics
        high = math.sqrt(turns * self.steps / left)
        if self.sampling_rate == 1:
            return high * _PRECISION
        # Sampling never lowers the noise by much more than its rate.
        low = max(_LEAST_NOISE, high * self.sampling_rate / 2)
        high = max(low, high * _PRECISION)
        while high > low * _PRECISION:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.allows(middle, turns) else (middle, high)
        while not self.allows(high, turns):
            high *= _PRECISION**5
        return high

    def most_turns(self, noise: float) -> int:
        beyond = 1
        while beyond < _MOST_TURNS and self.allows(noise, beyond):
            beyond *= 2
        tried = range(beyond // 2 + 1, beyond)
        return beyond // 2 + bisect.bisect(tried, False, key=lambda n: not self.allows(noise, n))

    def allows(self, noise: float, turns: int) -> bool:
        return self.spent(noise, turns) <= self.epsilon

    @property
    def _delta_left(self) -> float:
        return self.delta - self.statistics_delta


def noise_for_one_step(epsilon: float, delta: float) -> float:
    """Without sampling."""
    return gaussian_noise(epsilon, delta)


@functools.lru_cache(maxsize=1024)
def epsilon_of(training: tuple[Steps, ...], statistics: float, delta: float, scale: float) -> float:
    """Of those steps, and others without sampling whose 1 / multiplier^2 add up to `statistics`.

    `scale` is about the epsilon that is expected.
    """
    if delta <= 0:
        return math.inf
    sampled = [each for each in training if each.sampling_rate < 1]
    statistics += math.fsum(count / noise**2 for noise, rate, count in training if rate == 1)
    if not sampled:
        return gaussian_epsilon(statistics**-0.5, delta) if statistics else 0.0
    import dp_accounting as dp

    # The grid's error grows with the root of the steps. This keeps it near a thousandth.
    grid = min(scale, 10) / 50 / math.sqrt(max(sum(each.count_ for each in sampled), 100))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid)
    for noise, rate, count in sampled:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)
    if statistics:
        accountant.compose(dp.GaussianDpEvent(statistics**-0.5))
    return float(accountant.get_epsilon(delta))
