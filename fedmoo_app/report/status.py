"""What `fedmoo status` says of a run, whether it is running, has ended or has died."""

import socket
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import psutil

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.base.text import counted, score_text
from fedmoo_app.records.base import Record
from fedmoo_app.records.results import STOPS
from fedmoo_app.records.run_folder import (
    CLIENTS,
    ROUNDS,
    STATUS,
    ClientList,
    LiveStatus,
    RoundLine,
    Summary,
    read_rounds,
    summary_in,
)
from fedmoo_app.report.metric import label_of
from fedmoo_app.report.page import Cell, Page, Part, Table, Topic
from fedmoo_app.report.words import duration_text, traffic_text

# A run on another machine counts as dead once its status is this old.
_STALE_SECONDS = 60.0
_RECENT_ROUNDS = 20


class LatestScore(Record):
    split: str
    metric: str
    value: float
    round: int


class SiteStatus(Record):
    name: str
    state: str | None
    # Why it is away.
    reason: str | None
    seconds_since_contact: float | None
    seconds_per_round: float | None
    failures: int
    last_failure: str | None


class RunStatus(Record):
    """`unknown` is a run without a summary whose release kept no status."""

    format: Literal[1] = 1
    state: Literal["running", "finished", "failed", "interrupted", "diverged", "died", "unknown"]
    reason: str
    rounds: int
    most_rounds: int | None
    score: LatestScore | None
    total_bytes: int
    budget_bytes: int | None
    seconds_left: float | None
    failures: int
    sites: list[SiteStatus]


def read_status(folder: Path) -> RunStatus:
    with reading(folder):
        if not (folder / ROUNDS).is_file():
            raise FedmooError(
                f"{folder} has no {ROUNDS}. Give a run's folder. A run makes it once its sites "
                "are there and its plan is made."
            )
    # In this order, so that a run which ends meanwhile does not seem to have died.
    live, now = _live_status(folder), time.time()
    is_running = bool(live and _is_alive(live, now))
    summary, lines = summary_in(folder), list(read_rounds(folder))
    rounds = max(len(lines), live.rounds if live else 0)
    # A stop may cut one round short. More are from a resumed run, which outgrew the summary.
    if summary and (is_running or rounds > summary.rounds + (not (live and live.writer))):
        summary = None
    roster = ClientList.load(folder / CLIENTS) if (folder / CLIENTS).exists() else None
    if summary:
        config, nbytes = summary.config, summary.cost.total_bytes
        limits = [float(config.get(key, 0)) for key in ("budget-mb", "pace-mb")]
        rounds, budget = summary.rounds, min(filter(None, limits), default=0.0)
        most = number if isinstance(number := config.get("num-server-rounds"), int) else None
    else:
        nbytes = live.total_bytes if live else lines[-1].bytes.total if lines else 0
        budget, most = (live.budget_mb, live.most_rounds) if live else (0.0, None)
    state, reason = _state(summary, live, is_running, now)
    return RunStatus(
        state=state,
        reason=reason,
        rounds=rounds,
        most_rounds=most,
        score=_score(summary, lines, roster.metric if roster else "accuracy"),
        total_bytes=nbytes,
        budget_bytes=round(budget * MEGABYTE) or None,
        seconds_left=live.seconds_left if live and is_running else None,
        failures=sum(len(line.failures) for line in lines),
        sites=_sites(roster, live, lines, now) if roster and roster.sites else [],
    )


def status_page(status: RunStatus) -> Page:
    most = f" of at most {status.most_rounds:,}" if status.most_rounds else ""
    budget = f" of {traffic_text(status.budget_bytes / MEGABYTE)}" if status.budget_bytes else ""
    facts = {
        "state": ": ".join(filter(None, [status.state, status.reason])),
        "rounds": f"{status.rounds:,}{most}",
        "score": "none yet",
        "traffic": traffic_text(status.total_bytes / MEGABYTE) + budget,
    }
    if score := status.score:
        name = f"{score.split} {label_of(score.metric)}"
        facts["score"] = f"{name} {score_text(score.value)} in round {score.round:,}"
    if status.state == "running":
        left = status.seconds_left
        facts["time"] = "not known" if left is None else f"{duration_text(left)} left"
    if status.failures:
        facts["failures"] = counted(status.failures, "missing or bad update")
    parts: list[Part] = [Topic(heading, [text]) for heading, text in facts.items()]
    columns = {"site": "", "state": "", "last contact": "", "seconds a round": ",.1f"}
    columns |= {"failures": ",", "last problem": ""}
    rows: list[list[Cell]] = [
        [
            *(site.name, site.state, _ago(site.seconds_since_contact), site.seconds_per_round),
            *(site.failures, site.reason or site.last_failure),
        ]
        for site in status.sites
    ]
    title = "Sites" if status.state == "running" else "Sites, as the run last knew them"
    return Page.of(*parts, Table("sites", title, columns, rows))


def seconds_by_site(lines: Iterable[RoundLine]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for line in lines:
        for name, seconds in (line.site_seconds or {}).items():
            found[name].append(seconds)
    return dict(found)


def _live_status(folder: Path) -> LiveStatus | None:
    try:
        return LiveStatus.load(folder / STATUS)
    except FedmooError:
        return None


def _is_alive(live: LiveStatus, now: float) -> bool:
    if not (writer := live.writer):
        return False
    if writer.host != socket.gethostname():
        return now - live.written_at < _STALE_SECONDS
    try:
        process = psutil.Process(writer.pid)
        # Ids are used again. Setting the clock shifts the time at which a process seems to begin.
        is_same = abs(process.create_time() - writer.began) < _STALE_SECONDS
        is_fresh = now - live.written_at < _STALE_SECONDS
        return (is_same or is_fresh) and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _state(
    summary: Summary | None, live: LiveStatus | None, is_running: bool, now: float
) -> tuple[str, str]:
    if summary and summary.stop_reason in STOPS:
        return "finished", STOPS[summary.stop_reason]
    if summary:
        is_named = summary.stop_reason in ("interrupted", "diverged")
        return summary.stop_reason if is_named else "failed", summary.error
    if not live:
        return "unknown", "it has no summary, so it was killed or is still running"
    silence = now - live.written_at
    if is_running:
        stalled = f"its process has not reported for {duration_text(silence)}"
        return "running", stalled * (silence > _STALE_SECONDS)
    return "died", f"it last reported {_ago(silence)}; resume=true continues it"


def _score(summary: Summary | None, lines: Sequence[RoundLine], metric: str) -> LatestScore | None:
    """The latest one. A training loss stands in until the model has been scored."""
    results = [(summary.rounds, summary.as_used())] if summary else []
    for number, each in (*results, *((line.round, line) for line in reversed(lines))):
        for split in ("test", "validation"):
            if (scores := getattr(each, split)) and (value := scores.of(metric)) is not None:
                return LatestScore(split=split, metric=metric, value=value, round=number)
    for line in reversed(lines):
        if (loss := line.train_loss) is not None:
            return LatestScore(split="training", metric="loss", value=loss, round=line.round)
    return None


def _sites(
    roster: ClientList, live: LiveStatus | None, lines: Sequence[RoundLine], now: float
) -> list[SiteStatus]:
    failures = Counter(name for line in lines for name in line.failures)
    reasons = {name: why for line in lines for name, why in line.failures.items()}
    seconds, found = seconds_by_site(lines), []
    for name in (each.name for each in roster.clients):
        known, recent = live.sites.get(name) if live else None, seconds.get(name)
        contact = known.last_contact if known else None
        site = SiteStatus(
            name=name,
            state=known.state if known else None,
            reason=known.reason if known else None,
            seconds_since_contact=max(0.0, now - contact) if contact else None,
            seconds_per_round=statistics.median(recent[-_RECENT_ROUNDS:]) if recent else None,
            failures=failures[name],
            last_failure=reasons.get(name),
        )
        found.append(site)
    return found


def _ago(seconds: float | None) -> str | None:
    return None if seconds is None else f"{duration_text(seconds)} ago"
