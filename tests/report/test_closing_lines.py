"""What the terminal says at the end of a run."""

from fedmoo_app.records.run_folder import ClientList, Summary
from fedmoo_app.runs.progress import closing_lines

SITES = ("north", "south", "east")
COST = {"modelled_bits": 1, "train_bytes": 2_000_000, "total_bytes": 2_500_000}
COST |= {"down_bytes": 2_100_000, "up_bytes": 400_000, "spend": 2.5, "modelled_seconds": 12}
GUARANTEE = {"unit": "sample", "epsilon": 4, "delta": 1e-5, "private": True, "statement": ""}
GUARANTEE |= {"noise_multiplier": 1, "sampling_rate": 0.1, "steps": 9, "clip": 1}


def printed(**fields):
    given = {"n_ac": 3, "n_sc": 2, "parameters": 1, "rounds": 9, "stop_reason": "rounds"}
    given |= {"cost": COST, "config": {}, "folder": "results/run"}
    clients = [{"name": name, "enrolled": True, "label_counts": [9]} for name in SITES]
    roster = ClientList(format=1, dataset="visits", sites=True, class_names=[], clients=clients)
    return closing_lines(Summary(format=1, **given | fields), roster)


def test_a_run_on_sites_is_summed_up_under_labels():
    lines = printed(
        skipped_rounds=1,
        test={"loss": 0.5, "accuracy": 0.8123},
        test_samples=200,
        intervals={"accuracy": (0.75, 0.86)},
        clients={"north": {"test": {"accuracy": 0.7}}},
        worst_client="north",
        worst_client_accuracy=0.7,
        client_accuracy_std=0.05,
        constraints={"parity:sex": {"limit": 0.05, "test": 0.08, "weight": 2, "met": False}},
    )
    assert lines == [
        "Finished after 9 rounds: all rounds done.",
        "  skipped  1 round was skipped, because too few clients answered.",
        "  test     accuracy 0.81 (0.75 to 0.86), loss 0.5000",
        "           The scores were measured on 200 test samples, and the brackets hold 95% "
        "intervals.",
        "  clients  On its own test samples, site north has the worst accuracy, 0.7000.",
        "           The standard deviation over the sites is 0.0500.",
        "           These figures cover 1 of the 3 enrolled sites.",
        "  limits   parity:sex <= 0.05 is not met: its test value is 0.08 and its weight is 2.",
        "  traffic  2.5 MB were sent, 2.0 MB of them for training.",
        "           The server sent 2.1 MB and received 0.400 MB.",
        "  cost     At the default price of 1 per MB, the traffic costs 2.50.",
        "           The modelled time is 12.0 s.",
        "  folder   results/run",
    ]


def test_a_private_run_names_whom_it_protects_and_how_to_get_scores():
    privacy = GUARANTEE | {"subject_columns": ["patient"], "not_covered": ["each site's name"]}
    text = "\n".join(printed(privacy=privacy, cost=COST | {"is_upper_bound": True}))
    assert "no site sent any" in text and "set exact-scores=true" in text
    assert "Each subject is protected with epsilon 4 at delta 1e-05." in text
    assert "Not covered: each site's name" in text
    assert "At most 2.5 MB were sent" in text and "received" not in text
