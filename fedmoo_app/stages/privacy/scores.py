"""The noised test scores of a private run on real sites, which are paid for out of its epsilon."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.stages.privacy.journal import Journal
from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.noised_scores import (
    NoisedScores,
    cell_count,
    edges_for,
    noised_scores,
)

# Of the budget in 1 / multiplier^2: the least and the most. Small data get the most.
_SHARES = 0.005, 0.08
# The share grows until the test samples are so many times the noise.
_MARGIN = 300
_TEST_SAMPLES_A_TRAINING_SAMPLE = 0.25


class ScoreRelease:
    """The journal has each release, before it is asked for and then with its counts.

    So a model is scored once, however often its run is resumed.
    """

    def __init__(self, budget_noise: float, sizes: Sequence[int], journal: Journal) -> None:
        """`budget_noise` is the multiplier of one Gaussian step that spends all of epsilon."""
        self._samples, self._sites = _TEST_SAMPLES_A_TRAINING_SAMPLE * sum(sizes), len(sizes)
        share = (_MARGIN * budget_noise * math.sqrt(len(sizes)) / self._samples) ** 2
        self.noise_multiplier = budget_noise / math.sqrt(float(np.clip(share, *_SHARES)))
        self.allowed, self._journal = 1, journal

    @property
    def made(self) -> int:
        return sum("counts" not in note for note in self._journal.notes)

    def query(self, weights: Vector, decision: Decision | None) -> ScoreQuery | None:
        if self.scores(weights, decision) or self.made >= self.allowed:
            return None
        self._journal.note({"model": _name(weights, decision)})
        deviation = self.noise_multiplier * math.sqrt(self._sites)
        return ScoreQuery(self.noise_multiplier, edges_for(decision, self._samples, deviation))

    def receive(
        self,
        query: ScoreQuery,
        weights: Vector,
        decision: Decision | None,
        answers: list[list[float]],
    ) -> None:
        cells = cell_count(query.edges)
        if sound := [a for a in answers if len(a) == cells and all(abs(n) < 1e15 for n in a)]:
            counts = {"counts": np.sum(sound, axis=0).round(2).tolist(), "sites": len(sound)}
            self._journal.note({"model": _name(weights, decision), "edges": query.edges} | counts)

    def scores(self, weights: Vector, decision: Decision | None) -> NoisedScores | None:
        for note in self._journal.notes:
            if "counts" in note and note["model"] == _name(weights, decision):
                noise, sites = self.noise_multiplier, note["sites"]
                return noised_scores(note["counts"], note["edges"], decision, noise, sites)
        return None


def _name(weights: Vector, decision: Decision | None) -> str:
    return f"{zlib.crc32(weights.tobytes()):08x} {decision.margin if decision else 0}"
