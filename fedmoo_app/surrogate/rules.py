"""The rule that chooses the counts of a job whose score cannot be predicted."""

import math
from dataclasses import dataclass

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted
from fedmoo_app.base.traffic import Amount
from fedmoo_app.records.plan import SafePlan, SafePoint
from fedmoo_app.surrogate.predictor import Rule
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search.counts import largest

USUAL_COHORT, _SMALLEST_COHORT = 10, 2
# A budget cuts the rounds to this many before it leaves out any client's data.
_FEWEST_ROUNDS = 20


def selecting(n_ac: int, n_sc: int, rounds: int | None = None) -> str:
    """A design as the subject of a sentence."""
    when = f"each of {rounds:,} rounds" if rounds and rounds > 1 else "each round"
    return f"Selecting {n_sc:,} of {counted(n_ac, 'enrolled client')} in {when}"


def no_evidence(novelty: str) -> str:
    return f"The planner has no evidence for {novelty}, so it predicts no score."


@dataclass(frozen=True)
class CautiousRule(Rule):
    """Enrol every client and train up to ten per round. A budget shrinks the cohort first."""

    # What sets the job apart from the evidence.
    novelty: str
    # The bytes of the initial weights, if each client must be sent them before any delta.
    start_bytes: int

    def recommend(self, question: Question) -> SafePlan:
        n_ac, n_sc = self._counts(question)
        rounds, budget = question.rounds, question.budget_bytes
        nbytes, notes = float(question.total_bytes(n_ac, n_sc)), []
        if nbytes > budget:
            paid = int(largest(1, rounds, lambda n: question.total_bytes(n_ac, n_sc, n) <= budget))
            notes.append(f"The budget ends the run after about {paid} of its {rounds} rounds.")
        return SafePlan(
            format=2,
            scope="counts",
            chosen=SafePoint(
                n_ac=n_ac,
                n_sc=n_sc,
                cost_percent=float(question.cost_percent(n_ac, n_sc)),
                megabytes=min(budget, nbytes) / MEGABYTE,
                settings={"n-ac": n_ac, "n-sc": n_sc, **question.presets},
                predicted_loss=None,
                predicted_accuracy=None,
            ),
            reason=f"{selecting(n_ac, n_sc)} is a safe choice. It enrols every client and "
            f"trains up to {USUAL_COHORT} per round, as far as fixed counts and the budget allow.",
            warnings=(no_evidence(self.novelty),),
            notes=tuple(notes),
            dataset="",
        )

    def _counts(self, question: Question) -> tuple[int, int]:
        clients, rounds = question.traits.clients, question.rounds

        def fits(n_ac: Amount, n_sc: Amount, rounds: Amount) -> Amount:
            # A reply may fail, so the run reserves a scorer's initial weights twice until they
            # have arrived. Under a broadcast they all arrive in the first round.
            run = question.participation(n_ac, n_sc, rounds)
            twice = np.minimum(run.scorers, run.receivers) * self.start_bytes
            reserved = twice + question.total_bytes(n_ac, n_sc, 1 if run.broadcasts else rounds)
            return max(question.total_bytes(n_ac, n_sc, rounds), reserved) <= question.budget_bytes

        fixed_ac, fixed_sc = question.given("n-ac"), question.given("n-sc")
        least_sc = fixed_sc or min(_SMALLEST_COHORT, fixed_ac or clients)
        # Covering every class matters more than rounds, as long as each client trains once.
        least_ac = largest(
            max(least_sc, question.least_pool),
            question.covering_pool,
            lambda n: fits(n, least_sc, min(rounds, math.ceil(n / least_sc))),
        )
        few = min(rounds, _FEWEST_ROUNDS)
        n_ac = fixed_ac or int(largest(least_ac, clients, lambda n: fits(n, least_sc, few)))
        most_sc = min(USUAL_COHORT, n_ac)
        return n_ac, fixed_sc or int(largest(least_sc, most_sc, lambda n: fits(n_ac, n, rounds)))
