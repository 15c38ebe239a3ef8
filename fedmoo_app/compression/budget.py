"""The count of a grid's bytes, and the division of a budget among its rounds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral, Real

from fedmoo_app.base.errors import SettingError
from fedmoo_app.codecs.arrays import rounding
from fedmoo_app.codecs.arrays.rounding import Allowance, Forecast

# Estimates err, so this many rounds' bytes are kept back.
_SPARE_ROUNDS = 0.3
# Uploads get at least this share of the bytes, however long the downloads are.
_LEAST_UPLOAD_SHARE = 0.15
# Replies may take this share of what is left, or as much as they are known to need. The rest is
# for messages that are sent before they arrive. Once replies are seen to be late, it is less.
_SHARE_FOR_REPLIES, _SHARE_FOR_LATE_REPLIES = 1 / 2, 1 / 16


@dataclass
class GridTraffic:
    """The bytes of all records that were sent, and what they would have been uncompressed."""

    down_bytes: int = 0
    up_bytes: int = 0
    plain_down_bytes: int = 0
    plain_up_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.down_bytes + self.up_bytes

    @property
    def plain_bytes(self) -> int:
        return self.plain_down_bytes + self.plain_up_bytes

    @property
    def factor(self) -> float:
        return self.plain_bytes / self.total_bytes if self.total_bytes else 1.0

    def __str__(self) -> str:
        return (
            f"{megabytes(self.total_bytes)} ({megabytes(self.down_bytes)} down, "
            f"{megabytes(self.up_bytes)} up) in place of {megabytes(self.plain_bytes)}, "
            f"a factor of {self.factor:.1f}"
        )


class Budget:
    """A hard limit on `traffic`. With `rounds`, it is also spread evenly over them."""

    def __init__(self, traffic: GridTraffic, budget_mb: float, rounds: int | None) -> None:
        self._traffic, self.nbytes, self.rounds = traffic, int(budget_mb * 1e6), rounds
        # The number of replies that are awaited, and the sum of their limits.
        self.awaited = self._reserved = self.longest_reply = self._longest_update = 0
        # The limits of the replies that are awaited no longer, but may still travel.
        self._overdue = 0
        # The bytes that were charged beyond those that travelled.
        self._padding = 0
        self.round = 0
        self._round_key: Hashable = None
        # Training messages, and downloads of a new model: in this round, and in the earlier ones.
        self._uploads = self._downloads = self._earlier_uploads = self._earlier_downloads = 0
        self._cohort = 1
        # Models to train on: in the first round, in later ones, and those that a node already had.
        self._first_models = self._later_models = self._cached_models = 0

    def open(self, key: Hashable, messages: int, nodes: int) -> None:
        """Note a batch of training messages. Batches with the same `key` belong to one round."""
        if key is None or key != self._round_key:
            self._earlier_uploads += self._uploads
            self._earlier_downloads += self._downloads
            self._uploads = self._downloads = 0
            self.round, self._round_key = self.round + 1, key
            # Legacy strategies send one message at a time, so their first cohort is unknown.
            self._cohort = max(1, nodes) if messages == 1 else messages

    def note_model(self, is_cached: bool) -> None:
        """Note a model to train on. A node that has just evaluated it needs no download."""
        if self.round == 1:
            self._first_models += not is_cached
        else:
            self._later_models += 1
            self._cached_models += is_cached

    def count(self, uploads: int, downloads: int) -> None:
        self._uploads += uploads
        self._downloads += downloads

    def allowance(self, newcomers: int, share: float = 1.0) -> Allowance | None:
        """Return what a record may take that is this `share` of its message."""
        if self.rounds is None:
            return None
        # A first round with an evaluation sends two models, where later rounds send one.
        extra = self._first_models * self._cached_models / (self._later_models or 1)
        downloads = self._per_round(self._earlier_downloads - extra) * (self._rounds_after + 1)
        newcomers = min(newcomers, math.ceil(downloads))
        return Allowance(share * self._unspent, newcomers, max(1.0, downloads - newcomers))

    def reserve(self, limit: int) -> None:
        self._reserved += limit
        self.awaited += 1

    def release(self, limit: int) -> None:
        self._reserved -= limit
        self.awaited -= 1

    def hold(self, limit: int) -> None:
        """Count an overdue reply's limit as spent. A negative one takes that back."""
        self._overdue += limit

    def charge(self, nbytes: int, padded: int = 0) -> None:
        """Note a reply, which counts as `padded` bytes if it is shorter.

        A reply's length depends on its update. Later steps and limits reach every node, so they
        must not depend on that length while the server may be adding noise for privacy.
        """
        self._padding += max(0, padded - nbytes)
        self.longest_reply = max(self.longest_reply, nbytes, padded)

    def note_update(self, nbytes: int) -> None:
        self._longest_update = max(self._longest_update, nbytes)

    def splits_round(self, limit: int, is_batch: bool) -> bool:
        """Return whether a round that starts with this limit might pay for only some replies.

        Where messages come one at a time, the last ones get as little as half of the first's limit.
        """
        return not self._uploads and limit < (1.01 if is_batch else 2) * self._longest_update

    def refund_padding(self) -> None:
        self._padding = 0

    @property
    def has_trained(self) -> bool:
        return self._uploads + self._earlier_uploads > 0

    @property
    def is_held(self) -> bool:
        """Whether replies that have yet to come may free some bytes."""
        return bool(self.awaited or self._overdue)

    def reply_bytes(
        self, newcomers: int, forecast: Forecast, unsent: int, replies: int, is_only: bool
    ) -> tuple[int, int]:
        """Return the bytes that each of some replies should aim at, and the most it may have.

        `is_only` says that nothing else will be sent before the reply has come.
        """
        share = (self._unspent - self._reserved - unsent) // replies
        target = self._target(newcomers, forecast, unsent)
        usual = int(share * (_SHARE_FOR_LATE_REPLIES if self._overdue else _SHARE_FOR_REPLIES))
        limit = share if is_only else min(share, max(usual, 3 * target, 2 * self.longest_reply))
        return min(target, limit), limit

    def _target(self, newcomers: int, forecast: Forecast, unsent: int) -> int:
        """A target of 0 stands for the default steps."""
        if not (allowance := self.allowance(newcomers)):
            return 0
        spare = allowance.nbytes - unsent - allowance.newcomers * forecast.whole
        unclaimed = spare - allowance.downloads * forecast.delta
        share = min((1 - rounding.DOWNLOAD_SHARE) * spare, unclaimed)
        uploads = self._per_round(self._earlier_uploads) * (self._rounds_after + 1)
        return max(1, int(max(share, _LEAST_UPLOAD_SHARE * spare) / uploads))

    @property
    def _unspent(self) -> int:
        return self.nbytes - self._traffic.total_bytes - self._overdue - self._padding

    @property
    def _rounds_after(self) -> float:
        return max(0, (self.rounds or 0) - self.round) + _SPARE_ROUNDS

    def _per_round(self, earlier: float) -> float:
        return max(1.0, earlier / (self.round - 1)) if self.round > 1 else self._cohort


def check(budget_mb: object, num_rounds: object) -> None:
    if budget_mb is not None and (
        isinstance(budget_mb, bool)
        or not isinstance(budget_mb, Real)
        or not 0 < float(budget_mb) < math.inf
    ):
        raise SettingError("budget_mb", budget_mb, "it must be a positive number or None", 20)
    if num_rounds is not None and (
        isinstance(num_rounds, bool) or not isinstance(num_rounds, Integral) or int(num_rounds) < 1
    ):
        raise SettingError("num_rounds", num_rounds, "it must be a positive whole number", 50)


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.0f} MB" if nbytes >= 1e8 else f"{nbytes / 1e6:.3g} MB"
