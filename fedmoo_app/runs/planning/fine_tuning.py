"""Limits a plan to the computation that suits a large pretrained model."""

from dataclasses import replace

from fedmoo_app.settings import Settings
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search.space import FEWEST_ROUNDS

# The samples that all clients together train on, at compute-limit=1.
_SAMPLES = 8192
# The measured runs of small networks say nothing about these.
_LEFT_ALONE = frozenset({"aggregator", "pilot"})
_USUAL_COHORT = 2


def for_fine_tuning(question: Question, settings: Settings) -> Question:
    """The task's default rate stands, as a race of rates would take as long as the run."""
    visits = question.given("num-server-rounds", FEWEST_ROUNDS) * question.given(
        "n-sc", _USUAL_COHORT
    )
    # What the user has fixed may need more.
    samples = max(_SAMPLES, visits * settings.local_steps * settings.batch_size)
    presets = (
        {} if "learning-rate" in settings.chosen_keys else {"learning-rate": settings.learning_rate}
    )
    return replace(
        question,
        config={**question.config, **presets},
        presets=presets,
        fixed=question.fixed | _LEFT_ALONE,
        lacks_rate=settings.pilot,
        most_samples=settings.compute_limit * samples,
    )
