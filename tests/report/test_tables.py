import pytest

from fedmoo_app.report.fronts import lambda_fronts
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.seeds import group_seeds
from fedmoo_app.report.sweeps import sweep_tables


def point(mix, objective, penalty, accuracy, seed=0, criterion="l2:1"):
    return {
        "seed": seed,
        "settings": {"lambda": mix, "criteria": criterion, "seed": seed},
        "objective": objective,
        "criteria": {criterion: penalty, "proximal:1": 100 * mix},
        "validation": {"accuracy": accuracy},
        "test": {"accuracy": 0.5, "f1": 0.5},
    }


POINTS = [
    point(0.9, 0.8, 1.0, 0.80),
    point(0.0, 0.1, 9.0, 0.98),
    point(0.3, 0.5, 5.0, 0.91),
    point(0.6, 0.3, 2.0, 0.94),
    point(0.6, 0.5, 4.0, 0.96, seed=1),
]


def test_the_front_averages_seeds_ignores_proximal_and_marks_dominated_runs():
    (front,) = lambda_fronts(group_seeds(POINTS))
    assert [(run.lambda_, run.dominated) for run in front.runs] == [
        (0.0, False),
        (0.3, True),
        (0.6, False),
        (0.9, False),
    ]
    assert (front.runs[2].objective, front.runs[2].criteria) == pytest.approx((0.4, 3.0))


def test_the_largest_lambda_is_chosen_on_validation_accuracy():
    assert "at 0.93 or more is 0.6 (0.9500)" in as_markdown(sweep_tables(POINTS, 0.93))
    assert "No lambda keeps validation accuracy at 0.99" in as_markdown(sweep_tables(POINTS, 0.99))
    assert "0.9500 ± 0.0141" in as_markdown(sweep_tables(POINTS))


def test_runs_that_differ_in_more_than_lambda_share_no_front():
    assert not lambda_fronts(group_seeds([POINTS[0], point(0.1, 1, 1, 1, criterion="l1:1")]))


def test_a_key_that_older_points_lack_separates_only_what_differs():
    def with_decay(decay, seed):
        newer = point(0.1, 1, 1, 1, seed)
        return newer | {"settings": newer["settings"] | {"decay": decay}}

    older = point(0.1, 1, 1, 1)
    assert len(group_seeds([older, with_decay(1, seed=1)])) == 1
    assert len(group_seeds([older, with_decay(0.9, seed=0)])) == 2
    assert len(group_seeds([older, with_decay(0.9, seed=1), with_decay(0.8, seed=2)])) == 3


def test_control_characters_are_spelled_out():
    text = as_markdown(sweep_tables([POINTS[0], point(0.1, 1, 1, 1, criterion="a\x1b[2J\nb")]))
    assert r"a\\x1b\[2J\\nb" in text and "\x1b" not in text
