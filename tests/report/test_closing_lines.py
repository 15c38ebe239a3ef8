"""What the terminal says at the end of a run."""

from fedmoo_app.records.run_folder import ClientList, Summary
from fedmoo_app.report.compose import compose
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.render.terminal import as_lines
from fedmoo_app.report.stored import Run
from fedmoo_app.report.summary import summary_page

SITES = ("north", "south", "east")
COST = {"modelled_bits": 1, "train_bytes": 2_000_000, "total_bytes": 2_500_000}
COST |= {"down_bytes": 2_100_000, "up_bytes": 400_000, "spend": 2.5, "modelled_seconds": 12}
GUARANTEE = {"unit": "sample", "epsilon": 4, "delta": 1e-5, "private": True, "statement": ""}
GUARANTEE |= {"noise_multiplier": 1, "sampling_rate": 0.1, "steps": 9, "clip": 1}


def run_of(**fields):
    given = {"n_ac": 3, "n_sc": 2, "parameters": 1, "rounds": 9, "stop_reason": "rounds"}
    given |= {"cost": COST, "config": {}, "folder": "results/run"}
    clients = [{"name": name, "enrolled": True, "label_counts": [9]} for name in SITES]
    roster = ClientList(format=1, dataset="visits", sites=True, class_names=[], clients=clients)
    return Run("run", Summary(format=1, **given | fields), roster, [])


def printed(**fields):
    return as_lines(summary_page(run_of(**fields)))


def test_a_run_on_sites_is_summed_up_under_labels():
    lines = printed(
        skipped_rounds=1,
        test={"loss": 0.5, "accuracy": 0.8123},
        test_samples=200,
        intervals={"accuracy": (0.75, 0.86)},
        clients={"north": {"test": {"accuracy": 0.7}}, "east": {"test": {"accuracy": 0.9}}},
        constraints={"parity:sex": {"limit": 0.05, "test": 0.08, "weight": 2, "met": False}},
    )
    assert lines == [
        "Finished after 9 rounds.",
        "  skipped  1 round was skipped, because too few clients answered.",
        "  test     The accuracy is 0.81 (95% interval 0.75 to 0.86) on 200 samples.",
        "  clients  Of the 2 sites that were scored, site north has the worst test accuracy, "
        "0.7000.",
        "  limits   parity:sex <= 0.05 is not met: its test value is 0.08 and its weight is 2.",
        "  traffic  The run sent 2.5 MB: 2.1 MB to the sites and 400 kB to the server.",
        "  folder   results/run",
    ]


def test_a_private_run_names_whom_it_protects_and_how_to_get_scores():
    privacy = GUARANTEE | {"subject_columns": ["patient"], "not_covered": ["each site's name"]}
    text = "\n".join(printed(privacy=privacy, cost=COST | {"is_upper_bound": True}))
    assert "no site sent any" in text and "set exact-scores=true" in text
    assert "Each subject is protected with epsilon 4 at delta 1e-05." in text
    assert "The report lists what this guarantee does not cover." in text
    assert "sent at most 2.5 MB" in text and "to the server" not in text


def test_money_and_modelled_time_are_told_only_where_the_user_gave_them_a_meaning():
    assert not any(line.startswith("  cost") for line in printed())
    config = {"client-costs": "costs.csv", "budget-mb": 3}
    text = "\n".join(printed(cost=COST | {"priced": True}, config=config, stop_reason="budget"))
    assert "9 rounds, because another round would exceed the budget." in text
    assert "sent 2.5 MB of its budget of 3.0 MB" in text
    assert "the traffic costs 2.50" in text and "The modelled time is 12 seconds" in text


def test_clients_of_a_regression_are_compared_by_their_errors():
    """North's targets hardly vary, so its r2 is absurd although its error is the smallest."""
    clients = {"north": {"r2": -4454.0, "rmse": 2.0}, "east": {"r2": 0.1, "rmse": 9.0}}
    run = run_of(
        metric="r2",
        test={"r2": 0.5, "rmse": 6.0},
        clients={name: {"test": scores, "validation": scores} for name, scores in clients.items()},
        worst_client="north",
        worst_client_accuracy=-4454.0,
    )
    terminal, report = "\n".join(as_lines(summary_page(run))), as_markdown(compose([run]))
    assert "site east has the worst test rmse, 9.0000" in terminal
    assert "The worst test rmse is 9.0000, at site east" in report
    assert "454" not in terminal + report + as_markdown(compose([run, run]))
