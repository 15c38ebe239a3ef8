"""Spreads a run's bytes evenly over its remaining rounds, by steering the automatic steps."""

from typing import NamedTuple

from fedmoo_app.codecs.lattice import coarseness_for
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.update_path import UpdatePath

# Bits per weight. A round with fewer is wasted, so the run ends early instead. More do not help.
LEAST_BITS, MOST_BITS = 0.04, 12.0
# One direction never pushes the other below this, because fewer rounds do less harm.
_USABLE_BITS = 0.7
# The exponent with which one round's error changes a correction, and the largest correction.
_GAIN, _MOST_CORRECTION = 0.6, 8.0
_MEMORY = 0.7
# The bytes that a transfer takes at any step. They matter for a tiny model.
_HEADERS = 64


class Lengths(NamedTuple):
    """The bytes of one download and one upload, without buffers and initial weights."""

    download: float
    upload: float


class Pace:
    """Shares out the bytes that remain after any direction whose step it cannot steer."""

    def __init__(self, upload_share: float, path: UpdatePath) -> None:
        self._share, self._size = upload_share, path.parameters
        self.steers_uploads, self.steers_downloads = path.steers_uploads, path.steers_downloads
        buffers = 4 * path.buffers
        self._recent = Lengths(path.usual_download_nbytes - buffers, path.usual_nbytes - buffers)
        # The ratio of the bytes to ask the codec for to the bytes that are wanted.
        self._corrections = Lengths(1.0, 1.0)

    def targets(self, nbytes: float, to_come: Demand) -> Lengths:
        down, up = (1 - self._share) * nbytes, self._share * nbytes
        if not self.steers_uploads:
            rest = nbytes - to_come.uploads * self._recent.upload
            down = max(rest, min(down, to_come.downloads * _USABLE_BITS * self._size / 8))
        if not self.steers_downloads:
            rest = nbytes - to_come.downloads * self._recent.download
            up = max(rest, min(up, to_come.uploads * _USABLE_BITS * self._size / 8))
        return Lengths(down / max(1, to_come.downloads), up / max(1, to_come.uploads))

    def bounded(self, targets: Lengths) -> Lengths:
        least, most = (bits * self._size / 8 for bits in (LEAST_BITS, MOST_BITS))
        return Lengths(*(min(max(each, least), most + _HEADERS) for each in targets))

    def download_bits(self, targets: Lengths) -> float:
        return self._bits(targets.download * self._corrections.download)

    def upload_coarseness(self, targets: Lengths) -> float:
        """A result of 0 lets the codec choose the step."""
        bits = self._bits(targets.upload * self._corrections.upload)
        return coarseness_for(bits) if self.steers_uploads else 0.0

    def note(self, targets: Lengths, sent: Lengths) -> None:
        """A length of 0 means that the round gave no measurement for that direction."""
        recent, corrections = [], []
        for before, correction, target, length in zip(
            self._recent, self._corrections, targets, sent, strict=True
        ):
            if length > 0:
                before = _MEMORY * before + (1 - _MEMORY) * length
                correction *= min(max(target / length, 0.5), 2.0) ** _GAIN
            recent.append(before)
            corrections.append(min(max(correction, 1 / _MOST_CORRECTION), _MOST_CORRECTION))
        self._recent, self._corrections = Lengths(*recent), Lengths(*corrections)

    def state(self) -> State:
        return {"recent": list(self._recent), "corrections": list(self._corrections)}

    def restore(self, state: State) -> None:
        self._recent = Lengths(*state.get("recent", self._recent))
        self._corrections = Lengths(*state.get("corrections", self._corrections))

    def _bits(self, nbytes: float) -> float:
        return min(8 * nbytes / self._size, MOST_BITS)
