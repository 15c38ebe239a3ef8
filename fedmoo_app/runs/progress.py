"""What a run prints while it trains."""

import math
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.log import LiveLog, Log, Progress, one_plain_line
from fedmoo_app.base.text import counted, score_text
from fedmoo_app.protocol.exchange import LATE
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.report.metric import label_of
from fedmoo_app.report.words import is_known, traffic_text
from fedmoo_app.server.keys import Limits

# A log that cannot draw a bar gets this many lines, and one more after each long silence.
_LINES, _LONGEST_SILENCE = 20, 60.0
# Further clients that fail for the same reason are only counted.
_MOST_NAMED = 5
# With few clients in a round, one round's training loss says little.
_LOSSES_AVERAGED = 10


class ProgressReporter:
    """Turns each round's line into progress on a bar or in a log, and reports new failures."""

    def __init__(
        self, log: Log, metric: str, limits: Limits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._live, self._log = log if isinstance(log, LiveLog) else None, one_plain_line(log)
        self._metric, self._limits, self._clock = metric, limits, clock
        # The first round pays for compiling and for sending whole models, so rates start after it.
        self._first: tuple[RoundLine, float] | None = None
        self._logged_step, self._logged_at = -1, 0.0
        self._losses = deque[float](maxlen=_LOSSES_AVERAGED)
        self._scores: dict[str, tuple[int, float]] = {}
        self._constraints: dict[str, float] = {}
        self._named: dict[str, set[str]] = {}
        self._mishaps = Counter[str]()
        # As of the latest line.
        self.seconds_left: float | None = None

    def add(self, line: RoundLine, rounds: int) -> None:
        """`rounds` is the most that the run will have."""
        now = self._clock()
        first, began = self._first = self._first or (line, now)
        for warning in self._new_failures(line):
            self._log(f"Warning: {warning}.")
        self._remember(line)
        left = min([max(0, rounds - line.round), *self._rounds_within_budgets(first, line)])
        timed = line.round - first.round
        self.seconds_left = seconds = (now - began) / timed * left if timed else None
        progress = Progress(
            share=line.round / (line.round + left),
            rounds=f"round {line.round:>{len(str(rounds))}}/{rounds}",
            figures=" | ".join(self._figures(line)),
            time_left=_time_left(seconds) if seconds is not None and left >= 1 else "",
        )
        step = int(_LINES * line.round // (line.round + left))
        if self._live:
            self._live.show(progress)
        elif step > self._logged_step or now - self._logged_at >= _LONGEST_SILENCE:
            self._logged_step, self._logged_at = max(step, self._logged_step), now
            self._log(str(progress))

    def _new_failures(self, line: RoundLine) -> Iterator[str]:
        for name, reason in line.failures.items():
            self._mishaps["late" if reason == LATE else "failed"] += 1
            named = self._named.setdefault(reason, set())
            if reason != LATE and name not in named and len(named) < _MOST_NAMED:
                named.add(name)
                yield f"client {name!r} failed in round {line.round}: {reason.rstrip('.')}"
        if line.skipped:
            self._mishaps["skipped"] += 1
            if self._mishaps["skipped"] == 1:
                cause = "too few clients answered" if line.failures else "no client is available"
                yield f"round {line.round} was skipped, because {cause}"

    def _remember(self, line: RoundLine) -> None:
        if line.train_loss is not None:
            self._losses.append(line.train_loss)
        for split, scores in (("validation", line.validation), ("test", line.test)):
            if scores and (score := scores.of(self._metric)) is not None:
                self._scores[split] = line.round, score
        for spec, own in (line.constraints or {}).items():
            if (value := next(filter(is_known, (own.validation, own.test)), None)) is not None:
                self._constraints[spec] = value

    def _rounds_within_budgets(self, first: RoundLine, line: RoundLine) -> Iterator[float]:
        """How many more rounds each budget pays for. Pacing makes the bytes last."""
        limits = self._limits
        nbytes = 0 if limits.pace_mb else limits.budget_mb * MEGABYTE
        for budget, before, used in (
            (nbytes, first.bytes.total, line.bytes.total),
            (limits.budget_spend, first.spend, line.spend),
            (limits.budget_seconds, first.modelled_seconds, line.modelled_seconds),
        ):
            if budget and used > before:
                yield max(0, budget - used) * (line.round - first.round) / (used - before)

    def _figures(self, line: RoundLine) -> Iterator[str]:
        if split := next((each for each in ("test", "validation") if each in self._scores), ""):
            number, score = self._scores[split]
            # On a bar it goes without saying that the score is the latest one known.
            when = "" if self._live or number == line.round else f" in round {number}"
            yield f"{split} {label_of(self._metric)} {score_text(score)}{when}"
        elif self._losses:
            yield f"training loss {score_text(statistics.fmean(self._losses))}"
        budget = f" of {traffic_text(self._limits.budget_mb)}" if self._limits.budget_mb else ""
        yield traffic_text(line.bytes.total / MEGABYTE) + budget
        if self._limits.budget_spend:
            yield f"spent {line.spend:.3g} of {self._limits.budget_spend:g}"
        yield from (f"{spec} {value:.4g}" for spec, value in self._constraints.items())
        for kind, count in self._mishaps.items():
            yield f"{counted(count, 'round')} skipped" if kind == "skipped" else f"{count:,} {kind}"


def _time_left(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02} left" if hours else f"{minutes}:{rest:02} left"
