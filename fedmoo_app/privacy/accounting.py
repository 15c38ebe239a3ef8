"""Epsilon of Gaussian steps with Poisson sampling, by the privacy loss distribution.

Google's `dp-accounting` does the work. It is imported on use, as most runs have no need of it.
"""

import bisect
import functools
import math
from dataclasses import dataclass

from fedmoo_app.privacy.gaussian import gaussian_epsilon, gaussian_noise

# Below this, the distribution takes long to compute, and the noise hardly harms.
_LEAST_NOISE = 0.2
_PRECISION = 1.002
_MOST_TURNS = 10**7


@dataclass(frozen=True)
class Accountant:
    """For a budget of `epsilon`. A turn has `steps` steps, each sampling at `sampling_rate`."""

    epsilon: float
    delta: float
    sampling_rate: float
    steps: int

    def spent(self, noise: float, turns: int) -> float:
        """An upper bound."""
        return _epsilon(self, noise, turns * self.steps) if turns else 0.0

    def noise_for(self, turns: int) -> float:
        """The least multiplier that keeps to the budget."""
        high = math.sqrt(turns * self.steps) * noise_for_one_step(self.epsilon, self.delta)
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


def noise_for_one_step(epsilon: float, delta: float) -> float:
    """Without sampling."""
    return gaussian_noise(epsilon, delta)


@functools.lru_cache(maxsize=1024)
def _epsilon(of: Accountant, noise: float, steps: int) -> float:
    import dp_accounting as dp

    if of.sampling_rate == 1:
        return gaussian_epsilon(noise / math.sqrt(steps), of.delta)
    # The grid's error grows with the root of the steps. This keeps it near a thousandth.
    grid = min(of.epsilon, 10) / 50 / math.sqrt(max(steps, 100))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid)
    accountant.compose(dp.PoissonSampledDpEvent(of.sampling_rate, dp.GaussianDpEvent(noise)), steps)
    return float(accountant.get_epsilon(of.delta))
