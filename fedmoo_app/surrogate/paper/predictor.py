"""The paper's regressors as a predictor, with warnings for what the design points do not cover."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedmoo_app.records.plan import PlanPoint
from fedmoo_app.records.surrogate_file import Choice
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.keys import UNSEEN_BY_REGRESSORS
from fedmoo_app.surrogate.paper.complexity import ceiling
from fedmoo_app.surrogate.paper.evaluation import TRAINING_KEYS, trained_with
from fedmoo_app.surrogate.paper.features import OVERLAP_NOISE, Inputs, overlap, steps_per_round
from fedmoo_app.surrogate.paper.fitting import Surrogate, read_surrogate_file
from fedmoo_app.surrogate.predictor import BadnessErrors, Forecast, ScorePredictor
from fedmoo_app.surrogate.question import Question

MARGIN = 1.1


class RegressorPredictor(ScorePredictor):
    """It predicts from the counts and the rounds, for the job and the other keys of one question.

    `defaults` has the run config's defaults, which a design point does not list.
    """

    def __init__(
        self, surrogate: Surrogate, question: Question, defaults: Mapping[str, Any]
    ) -> None:
        assert question.complexity is not None
        self._surrogate, self._config, self._defaults = surrogate, question.config, defaults
        self._overlap = overlap(question.complexity, question.traits.classes)
        loss, accuracy = surrogate.scores["loss"], surrogate.scores["accuracy"]
        self.errors = BadnessErrors(loss.level_errors, accuracy.level_errors, accuracy.kept_errors)
        self.regressors = {
            target: Choice(regressor=score.regressor, measure=score.measure)
            for target, score in surrogate.scores.items()
        }

    def inputs(self, traits: Traits, designs: Designs) -> Inputs:
        ones, size = np.ones(len(designs.n_ac)), traits.samples_per_client
        return Inputs(
            n_ac=designs.n_ac,
            n_sc=designs.n_sc,
            samples_per_client=ones * size,
            rounds=designs.rounds,
            steps_per_round=ones * steps_per_round(size, self._config),
            classes=ones * traits.classes,
            overlap=np.outer(ones, self._overlap),
        )

    def predict(self, traits: Traits, designs: Designs) -> Forecast:
        inputs, models = self.inputs(traits, designs), self._surrogate.models
        return Forecast.from_badness({target: models[target].predict(inputs) for target in models})

    def warnings(self, question: Question, chosen: PlanPoint) -> Iterator[str]:
        if self._surrogate.held_out == "points":
            yield (
                "The surrogate has fewer than three datasets, so its intervals come from held-out "
                "points and are too narrow for any other dataset."
            )
        sizes = _sizes(question, self._surrogate, chosen.n_ac, chosen.n_sc)
        if outside := [*self._unmeasured_keys(question), *sizes]:
            yield f"The design points do not cover {', '.join(outside)}."

    def _unmeasured_keys(self, question: Question) -> Iterator[str]:
        points, config = self._surrogate.points, question.config
        for key in (*TRAINING_KEYS, *UNSEEN_BY_REGRESSORS):
            usual = self._defaults.get(key) if key in UNSEEN_BY_REGRESSORS else None
            stated = (trained_with(point, key) for point in points)
            known = {usual if each is None else each for each in stated} - {None}
            if (value := config.get(key)) is not None and known and value not in known:
                yield f"{key}={value} (measured: {' or '.join(sorted(map(str, known)))})"
        is_flat = config["model"] == "cnn" and not question.traits.axes
        if is_flat and {point.dataset for point in points} <= _shipped_datasets():
            yield "a table (measured: images)"


def _shipped_datasets() -> set[str]:
    return set(read_surrogate_file().evaluation.datasets)


def _sizes(question: Question, surrogate: Surrogate, n_ac: int, n_sc: int) -> Iterator[str]:
    points, shard = surrogate.points, question.traits.samples_per_client
    rounds = [point.rounds for point in points]
    rounds += [score.round for point in points for score in point.curve if score.round]
    pools = [point.n_ac * point.samples_per_client for point in points]
    sizes: list[tuple[str, float, list[float]]] = [
        ("samples per client", shard, [point.samples_per_client for point in points]),
        ("rounds", question.rounds, [*rounds]),
        ("classes", question.traits.classes, [point.classes for point in points]),
        ("available clients", n_ac, [point.n_ac for point in points]),
        ("selected clients", n_sc, [point.n_sc for point in points]),
        ("samples in the pool", n_ac * shard, pools),
    ]
    for name, size, measured in sizes:
        if not min(measured) / MARGIN <= size <= max(measured) * MARGIN:
            yield f"{size:,.0f} {name} (measured: {min(measured):,.0f} to {max(measured):,.0f})"
    everything = question.traits.clients * shard
    if n_ac * shard <= max(pools) * MARGIN < everything:
        yield f"{everything:,.0f} samples for the best accuracy (measured: up to {max(pools):,.0f})"
    assert question.complexity is not None
    most = ceiling(question.traits.classes).csg
    shares = [point.complexity.csg / ceiling(point.classes).csg for point in points]
    low, high, slack = min(shares) * most, max(shares) * most, OVERLAP_NOISE * most
    if not low / MARGIN - slack <= (csg := question.complexity.csg) <= high * MARGIN + slack:
        yield f"a complexity (CSG) of {csg:.2f} (measured: {low:.2f} to {high:.2f})"
