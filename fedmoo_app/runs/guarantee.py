"""What a private run guarantees, and what it does not, in plain words."""

import math
from collections.abc import Iterator
from typing import Any

from fedmoo_app.base.text import counted, listed
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.privacy.accounting import noise_for_one_step
from fedmoo_app.records.results import Guarantee
from fedmoo_app.runs.saved.warm_start import inherited_schema
from fedmoo_app.server.server import Server
from fedmoo_app.settings import Settings
from fedmoo_app.stages.attack import Attack
from fedmoo_app.stages.privacy.stage import Privacy
from fedmoo_app.strategies.update_path import SumsPath

# The length of the noise in the mean of all clients' updates, in clips, if one step spent epsilon.
_BEARABLE_NOISE = 1.0
SEEDED = "This run is not private: privacy-seed fixes its noise, so whoever knows it can remove it."


def protection_fields(settings: Settings, federation: Federation, server: Server) -> dict[str, Any]:
    """Those of a run's `Results`."""
    fields: dict[str, Any] = {}
    if hostile := _hostile(server):
        fields["hostile_clients"] = hostile
    if privacy := server.stages.get(Privacy):
        accountant, noise = privacy.accountant, privacy.noise_multiplier
        participations = privacy.participations
        path = server.enrolment.update_path
        has_lengths = not (path.codec.fixed_length and path.downlink_codec.fixed_length)
        has_lengths |= isinstance(path, SumsPath)
        if server.stop_reason in ("target", "plateau", *["budget"] * has_lengths):
            # A stop that the models decided proves no less than the whole budget.
            participations = privacy.noising.max_participations
        epsilon = accountant.spent(noise, participations)
        statement = _statement(settings, federation, privacy, epsilon)
        statistics = accountant.statistics**-0.5 if accountant.statistics else None
        fields["privacy"] = Guarantee(
            unit=settings.privacy,
            subject_columns=privacy.subject_columns,
            epsilon=epsilon,
            delta=settings.delta,
            noise_multiplier=noise,
            sampling_rate=accountant.sampling_rate,
            steps=participations * accountant.steps,
            statistics_noise_multiplier=statistics,
            statistics_delta=accountant.statistics_delta,
            noised_scores=bool(privacy.scores and privacy.scores.made),
            clip=privacy.clip,
            private=not settings.privacy_seed,
            statement=SEEDED if settings.privacy_seed else statement,
            not_covered=list(_not_covered(settings, federation, server)),
        )
    return fields


def protection_lines(settings: Settings, server: Server) -> Iterator[str]:
    """Before training."""
    if privacy := server.stages.get(Privacy):
        noising, clip = privacy.noising, "adaptive" if privacy.is_adaptive else privacy.clip
        unit = "subject" if privacy.subject_columns else settings.privacy
        yield (
            f"Privacy: each {unit}, at epsilon {settings.epsilon:g} and delta "
            f"{settings.delta:g}. Noise multiplier {noising.noise_multiplier:.3g} for "
            f"{counted(noising.max_participations * noising.steps, 'step')} at sampling rate "
            f"{noising.sampling_rate:.3g}; clip {clip}."
        )
        if share := privacy.statistics_share:
            yield f"Noised statistics and scores take {share:.0%} of that budget."
        yield from (f"Warning: {warning}" for warning in noise_warnings(server))
        if server.enrolment.n_sc < server.enrolment.n_ac and not privacy.hides_cohort:
            rounds = counted(noising.max_participations, "round")
            yield f"Clients take part cyclically, each in at most {rounds}."
        yield from (f"Note: {note}." for note in noise_notes(server))
    if hostile := _hostile(server):
        yield f"Attack: {settings.attack}, by client {listed(hostile, 10)}."


def noise_notes(server: Server) -> Iterator[str]:
    privacy, even_rate = server.stages.get(Privacy), server.enrolment.n_sc / server.enrolment.n_ac
    if privacy and privacy.hides_cohort and privacy.noising.sampling_rate > 1.5 * even_rate:
        yield "the cheapest client's chance sets the noise; selector=uniform needs less"


def noise_warnings(server: Server) -> Iterator[str]:
    """Known before training."""
    privacy, clients = server.stages.get(Privacy), server.enrolment.n_ac
    if privacy and privacy.is_of_clients:
        terms = privacy.terms
        noise = noise_for_one_step(terms.epsilon, terms.delta)
        needed = math.ceil(noise * math.sqrt(server.model.layout.parameters) / _BEARABLE_NOISE)
        if clients < needed:
            yield (
                f"There are too few clients for epsilon={terms.epsilon:g}: with {clients:,}, the "
                f"noise outweighs their updates, and the model will be poor. This model needs "
                f"at least about {needed:,}. With few clients, privacy=sample suits better."
            )


def _hostile(server: Server) -> list[str]:
    attack, names = server.stages.get(Attack), server.enrolment.roster.names
    return [names[client] for client in attack.hostile] if attack else []


def _statement(settings: Settings, federation: Federation, privacy: Privacy, epsilon: float) -> str:
    columns = [f'"{each}"' for each in privacy.subject_columns]
    subject = "all the data of any one client"
    if not privacy.is_of_clients:
        units = [f"all the rows that a client has of any one subject in {listed(columns)}"]
        units = units * bool(columns) + ["any one training sample"] * (
            "" in federation.subject_columns
        )
        subject = ", or at the other sites of ".join(units)
    covered = [
        "every model of this run" if privacy.is_of_clients else "every update and model of this run"
    ]
    covered += ["its classes, features and scaling"] * bool(federation.noised)
    factor = math.exp(min(epsilon, 700))
    times = f"{factor:,.{int(factor < 100)}f}" if factor < 1e9 else f"{factor:.0e}"
    what = ", and ".join(covered) + "," * (len(covered) > 1)
    sentences = [
        f"Noise limits what {what} can tell of {subject}.",
        f"Any conclusion is at most {times} times as likely with it as without it (epsilon "
        f"{epsilon:.3g}), but for a chance of 1 in {1 / settings.delta:,.0f} (delta).",
    ]
    if federation.data:
        sentences.append("This was a simulation, so whoever ran it had all the data.")
    elif privacy.is_of_clients:
        sums = "the cohort's sum" if settings.secure_aggregation else "each update"
        sums += " and each site's statistics" * bool(federation.noised)
        sentences.append(f"The server must be trusted: it sees {sums} before it adds the noise.")
    else:
        sentences.append(
            "Each site adds the noise itself, so this holds against the server too at a site that "
            "pins its code and sets privacy=sample in its node config."
        )
    if privacy.scores and privacy.scores.made:
        sentences.append("The test scores are from noised counts, paid for out of that epsilon.")
    if _has_exact_scores(settings, privacy):
        sentences.append("Exact scores were asked for, and they are outside the guarantee.")
    return " ".join(sentences)


def _has_exact_scores(settings: Settings, privacy: Privacy) -> bool:
    return privacy.has_exact_scores and settings.eval_clients != 0


def _not_covered(settings: Settings, federation: Federation, server: Server) -> Iterator[str]:
    privacy = server.stages.get(Privacy)
    assert privacy is not None
    if settings.privacy_seed:
        yield "everything, since privacy-seed fixes the noise"
    has_subjects = bool(privacy.subject_columns)
    units = "subjects" if has_subjects else "samples"
    yield f"each client's name, number of training {units} and costs"
    if has_subjects:
        yield "a subject's rows at several clients together, which add up as several runs do"
    if federation.noised:
        yield "the layout of the data: the shape of a sample and the names of the columns"
    elif not (settings.schema_from or inherited_schema(settings)):
        yield (
            "the data's shape and ranges, the names of classes, columns and categories, and means "
            "and deviations, which the release that began this run took exactly; the model has them"
        )
    if _has_exact_scores(settings, privacy):
        asker = "exact-scores" if settings.exact_scores else "a site's own `scores`"
        chosen = ", and the round and threshold that they chose" * settings.exact_scores
        yield f"the validation and test samples, whose scores have no noise ({asker}){chosen}"
    elif federation.data:
        yield "the simulation's test set, whose overall scores have no noise"
    if federation.roster.outside:
        yield "the samples of test-clients, whose scores have no noise"
    for stage in server.stages:
        yield from stage.reveals()
    if settings.init_from:
        yield "what the model of init-from had learned"
    if server.hides_cohort:
        yield "who was selected, to whoever sees the network or the server's terminal"
    else:
        yield "who took part in which round"
    if settings.privacy == "client" and not server.enrolment.update_path.codec.fixed_length:
        yield "the lengths of the updates in bytes"
    yield "each client's timing, and whether it failed or could not use its data as the run asked"
    yield "other runs on the same data, such as those that chose the settings"
