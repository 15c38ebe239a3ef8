"""The input columns of the networks, for a job and its designs."""

import numpy as np

from fedmoo_app.records.traits import CURVE_PARTS, Learnability, Traits
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs

# A task of middling difficulty stands in for one that could not be probed.
_MIDDLING = Learnability(samples=4000, errors=(0.45, 0.34, 0.27), linear_error=0.4, curvature=25)
# More bits per weight than this are as good as float32.
_MOST_BITS = 6.0
JOB_COLUMNS = 17
# Counted from the end of a row: how much the random features gain over the raw inputs.
NONLINEARITY = 2 - JOB_COLUMNS


def chance(traits: Traits) -> float:
    """The score of a model that has learnt nothing."""
    if traits.is_ranked:
        return 0.5
    return 1 / traits.classes if traits.classes else 0.0


def samples_met(traits: Traits, designs: Designs) -> Floats:
    """The distinct samples that a run is expected to train on."""
    visits = designs.rounds * designs.n_sc / designs.n_ac
    at_random = 1 - (1 - designs.n_sc / designs.n_ac) ** designs.rounds
    met = np.where(designs.takes_turns > 0, np.minimum(visits, 1), at_random)
    seen = visits / met * designs.steps * designs.batch / traits.samples_per_client
    return np.asarray(designs.n_ac * met * traits.samples_per_client * np.tanh(seen))


def probe_badness(traits: Traits, samples: Floats) -> Floats:
    """The log-odds of the probe's error after so many samples, along its learning curve."""
    probe = traits.learnability or _MIDDLING
    sizes = np.log(probe.samples / np.array(CURVE_PARTS))
    odds = _odds(traits, np.array(probe.errors))
    # Beyond its samples the curve flattens, and a small probe's own slope is mostly chance.
    trust = probe.samples / (probe.samples + 300)
    slope = trust * min(0.0, (odds[2] - odds[0]) / (sizes[2] - sizes[0])) - (1 - trust) * 0.25
    beyond = np.log(samples) - np.log(samples).clip(sizes[0], sizes[2])
    return np.asarray(np.interp(np.log(samples), sizes, odds) + 0.75 * slope * beyond)


def job_columns(traits: Traits) -> Floats:
    probe, usual = traits.learnability or _MIDDLING, probe_badness(traits, np.array([250, 4000]))
    linear, rich = _odds(traits, np.array([probe.linear_error, probe.errors[-1]]))
    return np.array(
        [
            *(usual[1], usual[0] - usual[1], linear - rich, np.log(max(2, traits.classes))),
            *(not traits.classes, traits.baseline - chance(traits), np.log(traits.parameters)),
            *(traits.hidden == "none", traits.axes == 1, traits.axes > 1),
            *(np.sqrt(traits.target_skew), traits.size_skew**0.5, traits.is_natural),
            *(np.log(_curvature(traits)), traits.hidden == "words", traits.is_ranked),
            traits.is_ranked * -np.log(max(1e-4, 1 - traits.baseline)),
        ],
        float,
    )


def design_columns(traits: Traits, designs: Designs) -> Floats:
    """One row for each design. Column 0 is the probe's badness, which the network corrects."""
    d, size = designs, traits.samples_per_client
    met, batch = samples_met(traits, d), np.minimum(d.batch, size)
    gain = 1 / (1 - d.momentum)
    local = d.rate * d.steps
    travel = local * gain * d.rounds
    memory = np.minimum(d.average / (1 - d.average), d.rounds / 2)
    sampling = np.sqrt(1 / d.n_sc - 1 / traits.clients)
    left_out = np.sqrt(1 / d.n_ac - 1 / traits.clients)
    skew = np.sqrt(traits.target_skew + 1 / size)
    down, up = (np.minimum(bits, _MOST_BITS) for bits in (d.down_bits, d.up_bits))
    sizes: tuple[Floats | float, ...] = (
        *(met, d.n_sc, d.rounds, d.steps, batch, d.rate, gain, local, travel, d.rate * gain),
        *(d.steps * batch / size, d.rounds * d.n_sc * d.steps * batch / met),
        *(d.n_ac / d.n_sc, size, 1 + memory, 0.02 + d.decay * travel, d.decay + 3e-4),
        *(d.rounds / gain, down, up, up * d.n_sc, d.rate * _curvature(traits)),
    )
    others = (
        *(sampling, skew * sampling, skew * left_out, skew * sampling / np.sqrt(1 + memory)),
        *(traits.target_skew * np.log(d.steps), traits.target_skew * sampling),
        # On a hard task, a client with few samples of each class memorises them.
        np.log1p(d.steps * batch / size)
        * _difficulty(traits)
        * min(1, traits.classes / size) ** 0.5,
        *(memory / d.rounds, 1 / (1 + memory), d.is_clipped, d.takes_turns),
    )
    columns = np.broadcast_arrays(probe_badness(traits, met), *map(np.log, sizes), *others)
    return np.column_stack(columns)


def _difficulty(traits: Traits) -> float:
    return min(1.0, (traits.learnability or _MIDDLING).errors[-1])


def _curvature(traits: Traits) -> float:
    return max(0.5, (traits.learnability or _MIDDLING).curvature / traits.scale)


def _odds(traits: Traits, relative_errors: Floats) -> Floats:
    guessed = chance(traits) if traits.is_ranked else traits.baseline
    shares = relative_errors * (1 - guessed) / (1 - chance(traits))
    shares = shares.clip(0.004, 0.98)
    return np.asarray(np.log(shares / (1 - shares)))
