"""A sweep's named methods: from the sweep file to the table for a paper."""

import csv

import pytest
from scipy.stats import ttest_rel

from fedmoo_app import FedmooError
from fedmoo_app.cli.sweep import table
from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.compose import compose
from fedmoo_app.report.files import save_figures
from fedmoo_app.report.methods import method_sections
from fedmoo_app.report.page import Notice, Page, Table, noted_text
from fedmoo_app.report.seeds import with_defaults
from fedmoo_app.report.stored import read_source
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.runs.sweeps.sweep import run_sweep
from fedmoo_app.runs.sweeps.sweep_file import read_methods, read_sweep

BASE, OURS = [0.70, 0.80, 0.90], [0.72, 0.83, 0.94]


def runs(method, tests, validation=0.5, metric="accuracy", fields=None, **settings):
    return [
        {
            "dataset": settings.get("dataset", "digits"),
            "seed": seed,
            "settings": {key.replace("_", "-"): value for key, value in settings.items()},
            "methods": {method: int(method != "FedAvg")},
            "metric": metric,
            "higher_is_better": metric != "error",
            "validation": validation and {metric: validation},
            "test": {metric: test},
            "cost": {"total_bytes": 4200},
            **(fields or {}),
        }
        for seed, test in enumerate(tests)
    ]


def parts(points):
    return [part for section in method_sections(points) for part in section.parts]


def rows(points, name="methods"):
    (found,) = (each for each in parts(points) if isinstance(each, Table) and each.name == name)
    return [list(map(noted_text, row, found.columns.values())) for row in found.rows]


def notices(points):
    return " ".join(each.text for each in parts(points) if isinstance(each, Notice))


def test_validation_chooses_and_differences_are_paired_by_seed():
    points = runs("Ours", [0.99] * 3, 0.6, learning_rate=1)
    points += runs("Ours", OURS, 0.7, learning_rate=2)[::-1] + runs("FedAvg", BASE)
    low, high = ttest_rel(OURS, BASE).confidence_interval()
    assert rows(points) == [
        ["FedAvg", "3", "0.8000 ± 0.1000", "", "0.00420"],
        ["Ours", "3", "0.8300 ± 0.1100", f"+0.0300 ({low:+.4f} to {high:+.4f})", "0.00420"],
    ]
    assert rows(points, "method-settings")[1] == ["Ours", "learning-rate=2", "2", "0.7000 ± 0.0000"]


def test_the_lowest_score_wins_where_lower_is_better():
    points = runs("A", [1], 0.6, "error", momentum=0.1) + runs("A", [2], 0.5, "error", momentum=0.9)
    assert rows(points, "method-settings")[0][1] == "momentum=0.9"


def test_without_validation_scores_nothing_is_chosen():
    points = runs("FedAvg", BASE, None, momentum=0)
    points += runs("Ours", OURS, None, momentum=0) + runs("Ours", BASE, None, momentum=0.9)
    assert [row[2] for row in rows(points)] == ["0.8000 ± 0.1000", "not chosen"]
    assert "No setting was chosen for Ours" in notices(points)


def test_a_setting_does_not_win_by_its_failed_seeds():
    points = runs("A", BASE, 0.6, momentum=0) + runs("A", [0.99], 0.99, momentum=0.9)
    assert rows(points)[0][2] == "0.8000 ± 0.1000" and "fewer seeds" in notices(points)


def test_one_shared_seed_gives_no_interval():
    assert rows(runs("FedAvg", BASE) + runs("Ours", OURS[:1]))[1][3] == "+0.0200"


def test_personal_models_are_chosen_and_tested_by_their_own_scores():
    def personal(own, shared):
        fields = {"personal": {"accuracy": own, "validation": {"accuracy": own}}}
        return runs("A", [shared], shared, fields=fields, momentum=own)

    assert rows(personal(0.9, 0.1) + personal(0.8, 0.7))[0][2] == "0.9000"


def test_the_problem_is_not_tuned_but_a_method_may_have_conditions_of_its_own():
    points = []
    for dataset, clients in (("a", 10), ("b", 50)):
        for budget in (1, 5):
            keys = {"dataset": dataset, "budget_mb": budget}
            points += runs("FedAvg", [budget / 10], budget, num_partitions=clients, **keys)
            points += runs("Central", [0.9], num_partitions=1, **keys)
    assert [(*row[:3], row[5]) for row in rows(points)][4:] == [
        ("b", "1", "FedAvg", ""),
        ("b", "1", "Central", "+0.8000"),
        ("b", "5", "FedAvg", ""),
        ("b", "5", "Central", "+0.4000"),
    ]


def test_a_planned_key_is_told_from_one_that_was_set_to_its_default():
    planned = {"planned_settings": {"batch-size": 8}}
    points = runs("A", BASE, 0.6, batch_size=32) + runs(
        "A", OURS, 0.7, fields=planned, batch_size=32
    )
    assert rows(with_defaults(points, {"batch-size": 32}), "method-settings")[0][1:3] == [
        "batch-size=auto",
        "2",
    ]


def test_names_are_text_in_latex_and_csv(tmp_path):
    name = r"=[a_b] 5% & \input{x} $^~#<--"
    save_figures(Page.of(*parts(runs("FedAvg", OURS) + runs(name, BASE))), tmp_path)
    assert (tmp_path / "methods.tex").read_text().splitlines()[1:] == [
        r"\begin{tabular}{lrrrr}",
        r"\toprule",
        r"method & seeds & test accuracy & difference from FedAvg & MB \\",
        r"\midrule",
        r"FedAvg & 3 & 0.8300 $\pm$ 0.1100 &  & 0.00420 \\",
        r"={[}a\_b{]} 5\% \& \textbackslash{}input\{x\} \$\textasciicircum{}\textasciitilde{}\#"
        r"\textless{}-{}- & 3 & 0.8000 $\pm$ 0.1000 & $-$0.0300 ($-$0.0548 to $-$0.0052) & "
        r"0.00420 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    with (tmp_path / "methods.csv").open() as file:
        _, row = csv.DictReader(file)
    ends = [float(row[f"difference from FedAvg {end}"]) for end in ("low", "high")]
    assert row["method"] == f"'{name}" and float(row["test accuracy SD"]) == pytest.approx(0.1)
    assert ends == pytest.approx(ttest_rel(BASE, OURS).confidence_interval())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[settings]\nname = "A"', r"its own \[\[runs\]\] block"),
        ('[[runs]]\nname = ["A", "B"]', "must be one text"),
        ('[[runs]]\nname = " "', "must be one text"),
    ],
)
def test_a_misplaced_name_is_refused(tmp_path, text, cause):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(FedmooError, match=cause):
        read_sweep(tmp_path / "sweep.toml", {})


@pytest.mark.slow
def test_stored_runs_take_their_names_without_training_again(tmp_path, capsys):
    path, output, trained = tmp_path / "sweep.toml", tmp_path / "points.jsonl", []

    def train(points):
        trained.extend(points)
        yield from ((each, train_point(each)) for each in points)

    def sweep(blocks):
        shared = 'model = "mlp"\nn-ac = 4\nn-sc = 1\nnum-server-rounds = 2\nschedule = "cosine"'
        path.write_text(f'[settings]\n{shared}\noptimizer = "adam"\n{blocks}')
        assert not run_sweep(
            read_sweep(path, {}), output, print, train, methods=read_methods(path, {})
        )
        return [point.get("methods") for point in read_log(output)]

    assert sweep("[[runs]]\nlambda = 0.0") == [None]
    named = '[[runs]]\nname = "Fed*"\nlambda = 0.0\n'
    named += '[[runs]]\nname = "{x} {lambda}"\nlambda = [0.0, 0.5]'
    assert sweep(named) == [{"Fed*": 0, "{x} 0.0": 1}, {"{x} 0.5": 2}] and len(trained) == 2
    table(output)
    assert r"difference from Fed\*" in capsys.readouterr().out
    opening, methods, *_ = compose([read_source(output)]).sections
    assert "each method's best setting" in opening.parts[0].caption and methods.title == "Methods"
