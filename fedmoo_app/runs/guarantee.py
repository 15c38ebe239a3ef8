"""What a private run guarantees, and what it does not, in plain words."""

import math
from collections.abc import Iterator
from typing import Any

from fedmoo_app.base.text import counted, listed
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.results import Guarantee
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.warm_start import inherited_schema
from fedmoo_app.server.privacy import Privacy
from fedmoo_app.server.server import Server
from fedmoo_app.strategies.attacks import hostile_clients

SEEDED = "This run is not private: privacy-seed fixes its noise, so whoever knows it can remove it."


def protection_fields(settings: Settings, federation: Federation, server: Server) -> dict[str, Any]:
    """Those of a run's `Results`."""
    fields: dict[str, Any] = {}
    if hostile := _hostile(settings, server):
        fields["hostile_clients"] = hostile
    if privacy := server.protection.privacy:
        accountant, noise, turns = privacy.accountant, privacy.noise_multiplier, privacy.turns_taken
        path = server.enrolment.update_path
        has_lengths = not (path.codec.fixed_length and path.downlink_codec.fixed_length)
        if server.stop_reason in ("target", "plateau", *["budget"] * has_lengths):
            # A stop that the models decided proves no less than the whole budget.
            turns = privacy.noising.turns
        epsilon = accountant.spent(noise, turns)
        fields["privacy"] = Guarantee(
            unit=settings.privacy,
            epsilon=epsilon,
            delta=settings.delta,
            noise_multiplier=noise,
            sampling_rate=accountant.sampling_rate,
            steps=turns * accountant.steps,
            clip=privacy.clip,
            private=not settings.privacy_seed,
            statement=SEEDED if settings.privacy_seed else _statement(privacy, epsilon),
            not_covered=list(_not_covered(settings, federation, server)),
        )
    return fields


def protection_lines(settings: Settings, server: Server) -> Iterator[str]:
    """Before training."""
    if privacy := server.protection.privacy:
        noising, clip = privacy.noising, "adaptive" if privacy.is_adaptive else privacy.clip
        yield (
            f"Privacy: each {settings.privacy}, at epsilon {settings.epsilon:g} and delta "
            f"{settings.delta:g}. Noise multiplier {noising.noise_multiplier:.3g} for "
            f"{counted(noising.turns * noising.steps, 'step')} at sampling rate "
            f"{noising.sampling_rate:.3g}; clip {clip}."
        )
        if server.enrolment.n_sc < server.enrolment.n_ac and not privacy.is_secret:
            yield f"Clients take turns, each in at most {counted(noising.turns, 'round')}."
        elif (
            noising.sampling_rate > 1.5 * server.enrolment.n_sc / server.enrolment.n_ac
            and privacy.is_secret
        ):
            yield "Note: the cheapest client's chance sets the noise; selector=uniform needs less."
    if hostile := _hostile(settings, server):
        yield f"Attack: {settings.attack}, by client {listed(hostile, 10)}."


def _hostile(settings: Settings, server: Server) -> list[str]:
    names = server.enrolment.roster.names
    return [names[client] for client in hostile_clients(settings.attack, len(names), settings.seed)]


def _statement(privacy: Privacy, epsilon: float) -> str:
    if privacy.is_of_clients:
        sums = "the cohort's sum" if privacy.terms.secure_aggregation else "each update"
        subject, seen = "all the data of any one client", "every model of this run"
        trust = f"The server must be trusted: it sees {sums} before it adds the noise."
    else:
        subject, seen = "any one training sample", "every update and model of this run"
        trust = "That holds against the server too, since each client adds the noise itself."
    factor = math.exp(min(epsilon, 700))
    times = f"{factor:,.{int(factor < 100)}f}" if factor < 1e9 else f"{factor:.0e}"
    return (
        f"Noise limits what {seen} can tell of {subject}. Any conclusion is at most {times} times "
        f"as likely with it as without it (epsilon {epsilon:.3g}), but for a chance of 1 in "
        f"{1 / privacy.terms.delta:,.0f} (delta). {trust}"
    )


def _not_covered(settings: Settings, federation: Federation, server: Server) -> Iterator[str]:
    if settings.privacy_seed:
        yield "everything, since privacy-seed fixes the noise"
    yield "each client's name, number of training samples and costs"
    if not (settings.schema_from or inherited_schema(settings)):
        yield (
            "the data's shape and ranges, the names of classes, columns and categories, and means "
            "and deviations; the model file has them too. schema-from gives public ones"
        )
    if federation.data or settings.eval_clients != 0:
        remedy = "" if federation.data else "; eval-clients=0 withholds them"
        yield f"the validation and test samples, whose scores have no noise{remedy}"
    if settings.personalise:
        yield "the clients' own models, and their scores"
    if settings.init_from:
        yield "what the model of init-from had learned"
    if server.protection.hides_cohort:
        length = " and, under a budget, the run's length" * settings.has_budget
        yield f"the cohorts' sizes, which show in the traffic{length}"
        yield "who was selected, to whoever sees the network, the run's costs or its checkpoint"
    else:
        yield "who took part in which round"
    if settings.privacy == "client" and not server.enrolment.update_path.codec.fixed_length:
        yield "the lengths of the updates in bytes"
    yield "each client's timing and failures, with the text of its errors"
    yield "other runs on the same data, such as those that chose the settings"
