"""A site has the last word: it checks the run, and each request, against its own node config."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path

from filelock import FileLock

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically, writing
from fedmoo_app.privacy.accounting import Accountant
from fedmoo_app.protocol.exchange import Reply, Request, Work
from fedmoo_app.protocol.protection import Noising, Terms
from fedmoo_app.records.privacy_file import Grant, PrivacyFile
from fedmoo_app.records.site_config import SiteConfig

# They tell of the training samples without noise.
_UNNOISED = Work.OBJECTIVE | Work.RMS_LOSS | Work.GRADIENT_NORM | Work.SURVEY
UNNOISED_REFUSAL = "it was asked for something that has no noise, in a private run"


def check_terms(config: SiteConfig, terms: Terms, run: str) -> None:
    """`run` is empty for one that has not begun."""
    if config.secure_aggregation and not terms.secure_aggregation:
        raise FedmooError("it demands secure-aggregation=true")
    if not demands_privacy(config):
        return
    if not terms.privacy or config.privacy not in ("", terms.privacy):
        raise FedmooError(f"it demands privacy={config.privacy or 'sample or privacy=client'}")
    if terms.privacy_seed:
        raise FedmooError("it demands privacy, and a run with privacy-seed has none")
    if terms.delta > config.max_delta:
        raise FedmooError(f"delta={terms.delta:g} is above its max-delta of {config.max_delta:g}")
    if config.max_epsilon is not None:
        runs = _read(_file(config)).runs
        left = config.max_epsilon - math.fsum(runs[other].epsilon for other in runs.keys() - {run})
        if terms.epsilon > left + 1e-9:
            raise FedmooError(
                f"the run asks for epsilon={terms.epsilon:g}, and {max(left, 0):g} is left of its "
                f"max-epsilon of {config.max_epsilon:g}"
            )


def admit(config: SiteConfig, terms: Terms, request: Request) -> None:
    """Raises unless the request keeps the run's promises. A turn is on disk before it begins."""
    noising, ((client, work),) = request.noising, request.work.items()
    if terms.privacy and (request.baseline or work & _UNNOISED or not noising):
        raise FedmooError(UNNOISED_REFUSAL)
    keying = request.keying.get(client)
    if terms.secure_aggregation and Work.TRAIN in work and not (keying and keying.masking):
        raise FedmooError("it was asked for an update without a mask")
    if not (noising and Work.TRAIN in work and demands_privacy(config)):
        check_terms(config, terms, noising.run if noising else "")
        return
    with _changing(_file(config)) as runs:
        check_terms(config, terms, noising.run)
        runs[noising.run] = _with_a_turn(runs.get(noising.run), terms, noising)


def released(config: SiteConfig, request: Request, reply: Reply) -> Reply:
    """Without the scores that the site withholds. A turn in which it could not train is returned.

    The run chooses the validation samples, so with their scores it could reach any sample.
    """
    is_void = (reply.lacks or reply.lacks_frozen) and Work.TRAIN in request.work[reply.client]
    if is_void and request.noising and demands_privacy(config):
        with _changing(_file(config)) as runs:
            grant = runs[request.noising.run]
            runs[request.noising.run] = grant.model_copy(update={"taken": grant.taken - 1})
    return replace(reply, tallies={s: own for s, own in reply.tallies.items() if sends(config, s)})


def sends(config: SiteConfig, split: str) -> bool:
    """Whether it lets that split's scores leave."""
    return (config.scores or ("test" if demands_privacy(config) else "all")) in ("all", split)


@contextlib.contextmanager
def _changing(file: Path) -> Iterator[dict[str, Grant]]:
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            yield (runs := _read(file).runs)
            text = json.dumps(PrivacyFile(format=1, runs=runs).plain(), indent=2)
            write_atomically(file, f"{text}\n".encode())


def _with_a_turn(before: Grant | None, terms: Terms, noising: Noising) -> Grant:
    """It does the run's accounting again, whenever the figures are new."""
    grant = Grant(
        date=before.date if before else date.today().isoformat(),
        unit=terms.privacy,
        epsilon=max(terms.epsilon, before.epsilon if before else 0),
        delta=terms.delta,
        noise_multiplier=noising.noise_multiplier,
        sampling_rate=noising.sampling_rate,
        steps=noising.steps,
        turns=noising.turns,
        taken=before.taken if before else 0,
    )
    if grant != before:
        may_grow = {"epsilon", "turns"}
        if before and before.model_dump(exclude=may_grow) != grant.model_dump(exclude=may_grow):
            raise FedmooError("the run's noise differs from what it first granted")
        is_sane = (
            0 < grant.sampling_rate <= 1 and grant.noise_multiplier >= 0.01 and grant.steps > 0
        )
        accountant = Accountant(terms.epsilon, terms.delta, grant.sampling_rate, grant.steps)
        # Another release of the library may differ in the last digits.
        if (
            not is_sane
            or accountant.spent(grant.noise_multiplier, grant.turns) > 1.001 * grant.epsilon
        ):
            raise FedmooError(f"the run's noise is too weak for epsilon={terms.epsilon:g}")
    if grant.taken >= grant.turns:
        raise FedmooError(f"it has trained as often as epsilon={terms.epsilon:g} allows")
    return grant.model_copy(update={"taken": grant.taken + 1})


def demands_privacy(config: SiteConfig) -> bool:
    return bool(config.privacy) or config.max_epsilon is not None


def _file(config: SiteConfig) -> Path:
    if config.privacy_file:
        return locations.expanded(config.privacy_file)
    readable = "".join(each for each in config.name[:40] if each.isalnum() and each.isascii())
    digest = hashlib.sha256(config.name.encode(errors="replace")).hexdigest()[:8]
    return locations.home() / "privacy" / f"{readable}-{digest}.json"


def _read(file: Path) -> PrivacyFile:
    """One that is damaged is an error, and never a fresh start."""
    return PrivacyFile.load(file) if file.exists() else PrivacyFile(format=1, runs={})
