"""Warnings for questions that the design points do not cover."""

from collections.abc import Iterator, Sequence

from fedmoo_app.records.design_point import Measurement
from fedmoo_app.surrogate.complexity import ceiling
from fedmoo_app.surrogate.evaluation import TRAINING_KEYS, trained_with
from fedmoo_app.surrogate.features import OVERLAP_NOISE
from fedmoo_app.surrogate.fitting import Surrogate, read_surrogate_file
from fedmoo_app.surrogate.question import Question

MARGIN = 1.1
# The design points may differ in these too, but the regressors take no account of it.
_OTHER_KEYS = (
    *("lambda", "criteria", "learning-rate-decay", "momentum", "weight-decay", "clip-gradient"),
    *("schedule", "warmup-rounds", "local-steps", "augment", "weight-average"),
)


def coverage_warnings(
    question: Question, surrogate: Surrogate, n_ac: int, n_sc: int
) -> Iterator[str]:
    if surrogate.outside:
        yield from surrogate.outside.warnings
        return
    if surrogate.held_out == "points":
        yield (
            "The surrogate has fewer than three datasets, so its intervals come from held-out "
            "points and are too narrow for any other dataset."
        )
    if outside := [*_keys(question, surrogate.points), *_sizes(question, surrogate, n_ac, n_sc)]:
        yield f"Outside the design points: {', '.join(outside)}."


def _keys(question: Question, points: Sequence[Measurement]) -> Iterator[str]:
    for key in (*TRAINING_KEYS, *_OTHER_KEYS):
        usual = question.defaults.get(key) if key in _OTHER_KEYS else None
        stated = (trained_with(point, key) for point in points)
        known = {usual if each is None else each for each in stated} - {None}
        if (value := question.settings.get(key)) is not None and known and value not in known:
            yield f"{key}={value} (measured: {' or '.join(sorted(map(str, known)))})"
    is_flat = (
        question.traits and question.settings.get("model") == "cnn" and not question.traits.axes
    )
    if is_flat and {point.dataset for point in points} <= _shipped_datasets():
        yield "a table (measured: images)"


def _shipped_datasets() -> set[str]:
    return set(read_surrogate_file().evaluation.datasets)


def _sizes(question: Question, surrogate: Surrogate, n_ac: int, n_sc: int) -> Iterator[str]:
    points, shard = surrogate.points, question.samples_per_client
    rounds = [point.rounds for point in points]
    rounds += [score.round for point in points for score in point.curve if score.round]
    pools = [point.n_ac * point.samples_per_client for point in points]
    sizes: list[tuple[str, float, list[float]]] = [
        ("samples per client", shard, [point.samples_per_client for point in points]),
        ("rounds", question.rounds, [*rounds]),
        ("classes", question.classes, [point.classes for point in points]),
        ("available clients", n_ac, [point.n_ac for point in points]),
        ("selected clients", n_sc, [point.n_sc for point in points]),
        ("samples in the pool", n_ac * shard, pools),
    ]
    for name, size, measured in sizes:
        if not min(measured) / MARGIN <= size <= max(measured) * MARGIN:
            yield f"{size:,.0f} {name} (measured: {min(measured):,.0f} to {max(measured):,.0f})"
    everything = question.partitions * shard
    if n_ac * shard <= max(pools) * MARGIN < everything:
        yield f"{everything:,.0f} samples for the best accuracy (measured: up to {max(pools):,.0f})"
    assert question.complexity is not None
    most = ceiling(question.classes).csg
    shares = [point.complexity.csg / ceiling(point.classes).csg for point in points]
    low, high, slack = min(shares) * most, max(shares) * most, OVERLAP_NOISE * most
    if not low / MARGIN - slack <= (csg := question.complexity.csg) <= high * MARGIN + slack:
        yield f"a complexity (CSG) of {csg:.2f} (measured: {low:.2f} to {high:.2f})"
