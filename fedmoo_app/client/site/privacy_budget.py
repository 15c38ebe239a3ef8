"""The privacy that a site has granted. Each grant is on disk before anything leaves under it.

All its runs are composed by the accountant, and must keep to `max-epsilon` at `max-delta`.
"""

import contextlib
import hashlib
import hmac
import json
import math
import secrets
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path

from filelock import FileLock

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically, writing
from fedmoo_app.privacy.accounting import Steps, epsilon_of, noise_for_one_step
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.protocol.protection import Noising, Terms
from fedmoo_app.records.privacy_file import Grant, PrivacyFile, Release
from fedmoo_app.records.site_config import SiteConfig

# Another release of the accountant's library may differ in the last digits.
_TOLERANCE = 1.001
_LEAST_NOISE = 0.01


class SiteBudget:
    """The site's privacy budget, as it is charged by one run with these `terms`."""

    def __init__(self, config: SiteConfig, terms: Terms) -> None:
        self._config, self._terms, self._path = config, terms, _file(config)

    def check_room(self, run: str) -> None:
        """Before a run begins, as if it were one Gaussian step. Its grants are checked exactly."""
        config, terms, file = self._config, self._terms, self._read()
        if config.max_epsilon is None:
            return
        # A run that never trained may have asked for the same statistics, which are booked once.
        others = file.runs.keys() - {run}
        limit = config.max_epsilon * _TOLERANCE

        def fits(epsilon: float) -> bool:
            own = noise_for_one_step(epsilon, terms.delta) ** -2
            return self._spent(file, others.__contains__, config.max_delta, own) <= limit

        if not fits(terms.epsilon):
            left, beyond = 0.0, terms.epsilon
            for _ in range(10):
                middle = (left + beyond) / 2
                left, beyond = (middle, beyond) if fits(middle) else (left, middle)
            left = math.floor(10 * left + 0.05) / 10
            raise FedmooError(
                f"the run asks for epsilon={terms.epsilon:g}, and {left:g} is left of its "
                f"max-epsilon of {config.max_epsilon:g}"
            )

    def allows_exact_schema(self, run: str, keys: str) -> bool:
        """The reading keys then decide which rows count, so the run may use only one set."""
        reading = hashlib.sha256(keys.encode()).hexdigest()[:24]
        grant = self._read().runs.get(run)
        if not (grant and grant.allows_exact_schema):
            return False
        if not grant.reading:
            with self._changing() as file:
                grant = file.runs[run] = file.runs[run].model_copy(update={"reading": reading})
        return grant.reading == reading

    def take_turn(self, noising: Noising) -> None:
        """Charges one round of training, and repeats the accounting if its figures have changed."""
        terms = self._terms
        with self._changing() as file:
            before = file.runs.get(noising.run)
            file.runs[noising.run] = grant = Grant(
                date=before.date if before else date.today().isoformat(),
                unit=terms.privacy,
                epsilon=max(terms.epsilon, before.epsilon if before else 0),
                delta=terms.delta,
                noise_multiplier=noising.noise_multiplier,
                sampling_rate=noising.sampling_rate,
                steps=noising.steps,
                turns=noising.max_participations,
                taken=before.taken + 1 if before else 1,
                allows_exact_schema=bool(before and before.allows_exact_schema),
                reading=before.reading if before else "",
            )
            may_grow = {"epsilon", "turns", "taken"}
            if before and before.model_dump(exclude=may_grow) != grant.model_dump(exclude=may_grow):
                raise FedmooError("the run's noise differs from what it first granted")
            if grant.taken > grant.turns:
                raise FedmooError(f"it has trained as often as epsilon={terms.epsilon:g} allows")
            if not before or before.turns != grant.turns:
                self._check(file, noising.run, grant.epsilon)

    def return_turn(self, run: str) -> None:
        with self._changing() as file:
            file.runs[run] = file.runs[run].model_copy(update={"taken": file.runs[run].taken - 1})

    def release(self, run: str, noise_multiplier: float, delta: float, subject: str = "") -> Stream:
        """Books one Gaussian step, and returns its noise.

        One `subject` always gets the same noise, so releasing it again costs nothing.
        """
        if not (noise_multiplier >= _LEAST_NOISE and delta >= 0):
            raise self._too_weak()
        with self._changing() as file:
            text = (subject or secrets.token_hex()).encode(errors="backslashreplace")
            key = hmac.digest(bytes.fromhex(file.secret), text, "sha256")
            if (name := hashlib.sha256(key).hexdigest()[:24]) not in file.releases:
                today = date.today().isoformat()
                file.releases[name] = Release(
                    date=today, run=run, noise_multiplier=noise_multiplier, delta=delta
                )
                self._check(file, run, self._terms.epsilon)
            elif file.releases[name].run not in file.runs:
                # It passes from a run that never trained to the one that uses it.
                file.releases[name] = file.releases[name].model_copy(update={"run": run})
        return Stream(key)

    def _check(self, file: PrivacyFile, run: str, epsilon: float) -> None:
        config, grant = self._config, file.runs.get(run)
        if grant and not (
            0 < grant.sampling_rate <= 1
            and grant.noise_multiplier >= _LEAST_NOISE
            and grant.steps > 0
        ):
            raise self._too_weak()
        if not self._spent(file, run.__eq__, self._terms.delta) <= _TOLERANCE * epsilon:
            raise self._too_weak()
        limit = math.inf if config.max_epsilon is None else config.max_epsilon
        if (
            limit < math.inf
            and self._spent(file, lambda _: True, config.max_delta) > _TOLERANCE * limit
        ):
            raise FedmooError(
                f"with its other runs, this one would pass its max-epsilon of {limit:g}. The "
                "statistics of one that never trained count too, unless this one asks for the same"
            )

    def _spent(
        self, file: PrivacyFile, counts: Callable[[str], bool], delta: float, more: float = 0.0
    ) -> float:
        training = tuple(
            Steps(grant.noise_multiplier, grant.sampling_rate, grant.turns * grant.steps)
            for run, grant in file.runs.items()
            if counts(run)
        )
        releases = [each for each in file.releases.values() if counts(each.run)]
        statistics = more + math.fsum(each.noise_multiplier**-2 for each in releases)
        left = delta - math.fsum(each.delta for each in releases)
        return epsilon_of(training, statistics, left, self._terms.epsilon)

    def _too_weak(self) -> FedmooError:
        return FedmooError(f"the run's noise is too weak for epsilon={self._terms.epsilon:g}")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[PrivacyFile]:
        """Nothing is written if the change raises."""
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._path}.lock"):
                old = self._read()
                secret = old.secret or secrets.token_hex(32)
                yield (
                    file := PrivacyFile(
                        format=2, runs=old.runs, releases=old.releases, secret=secret
                    )
                )
                write_atomically(self._path, f"{json.dumps(file.plain(), indent=2)}\n".encode())
                self._path.chmod(0o600)

    def _read(self) -> PrivacyFile:
        """A damaged file is an error, because starting afresh would reset the budget."""
        return (
            PrivacyFile.load(self._path) if self._path.exists() else PrivacyFile(format=2, runs={})
        )


def _file(config: SiteConfig) -> Path:
    if config.privacy_file:
        return locations.expanded(config.privacy_file)
    readable = "".join(each for each in config.name[:40] if each.isalnum() and each.isascii())
    digest = hashlib.sha256(config.name.encode(errors="replace")).hexdigest()[:8]
    return locations.home() / "privacy" / f"{readable}-{digest}.json"
