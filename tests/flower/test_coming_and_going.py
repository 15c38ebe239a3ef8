"""Real sites that come late, answer late or never finish an upload."""

import threading

import numpy as np
import pytest
from three_sites import CONFIG, EAST, NORTH, WEST, failures, rounds

import fedmoo_app
from fedmoo_app.base.errors import SettingError
from fedmoo_app.protocol.exchange import LATE

TWO = CONFIG | {"sites": 2, "n-ac": 2, "n-sc": 2}


def with_arrival(make_grid, sites, newcomer):
    """It comes during round 2."""
    grid = make_grid(sites[:2])

    def interfere(node, order, serve):
        if (node, order.request.server_round) == (EAST, 2):
            grid.join(newcomer)
        return serve()

    grid.interfere = interfere
    return grid


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"codec": "lattice", "downlink-codec": "lattice", "pace-mb": 1.0},
        {"selector": "oort", "codec": "topk:0.3", "aggregator": "yogi:0.01"},
        {"selector": "cyclic", "measure-costs": True, "personalise": "ditto"},
    ],
)
def test_a_late_site_trains_from_the_next_round_under_the_same_scaling_and_resumes(
    make_grid, on_grid, sites, tmp_path, settings
):
    newcomer = {**sites[2], "name": "aaa"}
    config = TWO | settings | {"output-dir": str(tmp_path), "resume": True}
    run = on_grid(with_arrival(make_grid, sites, newcomer), config)
    assert "Site 'aaa' joins from round 3" in run.log
    assert [len(line["cohort"]) for line in rounds(run.summary)] == [2, 2, 3, 3]
    assert not any(failures(run.summary)) and run.summary["clients"]["aaa"]["down_bytes"]
    without = on_grid(make_grid(sites[:2]), TWO | settings).summary
    x = np.ones((1, 3))
    ours, theirs = (fedmoo_app.load_model(each["folder"]) for each in (run.summary, without))
    assert (ours.preprocess(x) == theirs.preprocess(x)).all()

    resumed = on_grid(make_grid([newcomer, *sites[:2]]), config | {"num-server-rounds": 6}).summary
    assert [len(line["cohort"]) for line in rounds(resumed)] == [2, 2, 3, 3, 3, 3]
    if not settings:
        whole = on_grid(with_arrival(make_grid, sites, newcomer), TWO | {"num-server-rounds": 6})
        assert resumed["weights_sha256"] == whole.summary["weights_sha256"]


@pytest.mark.parametrize(
    ("shape", "label", "settings", "reason"),
    [
        (4, "cat", {}, "its data do not fit the run"),
        (3, "yak", {}, "its data do not fit the run"),
        (3, "cat", {"sites": "east,north"}, "`sites` does not name it"),
        (3, "cat", {"correction": "scaffold"}, "correction=scaffold depends on who began"),
    ],
)
def test_a_late_site_that_cannot_join_changes_nothing(
    make_grid, on_grid, sites, tmp_path, shape, label, settings, reason
):
    x = np.random.default_rng(0).normal(size=(30, shape))
    np.savez(tmp_path / "late.npz", x_train=x, y_train=[label] * 30)
    grid = with_arrival(make_grid, sites, {"data-path": str(tmp_path / "late.npz")})
    run = on_grid(grid, TWO | settings)
    assert run.log.count(f"is left out: {reason}") == 1, run.log
    undisturbed = on_grid(make_grid(sites[:2]), TWO | settings).summary
    assert run.summary["weights_sha256"] == undisturbed["weights_sha256"]


def test_a_site_that_is_away_is_not_charged(make_grid, on_grid, sites):
    def interfere(node, order, serve):
        if (node, order.request.server_round) == (WEST, 1):
            del grid.contexts[NORTH]
        return serve()

    grid = make_grid(sites)
    grid.interfere = interfere
    summary = on_grid(grid, CONFIG).summary
    north = summary["clients"]["north"]
    assert north["down_bytes"] == north["up_bytes"] == 4 * summary["parameters"]


def with_delays(make_grid, sites, clock, seconds):
    """Each node's replies to orders take so long."""
    grid, due = make_grid(sites), {}
    pull = grid.pull_messages

    def interfere(node, order, serve):
        reply = serve()
        due[reply.metadata.reply_to_message_id] = clock.now + seconds[node]
        return reply

    grid.interfere = interfere
    grid.pull_messages = lambda ids: pull([each for each in ids if due.get(each, 0) <= clock.now])
    return grid


@pytest.mark.parametrize("closing", [{"round-deadline": 5}, {"n-sc": 2, "over-select": 1.5}])
def test_a_round_closes_without_a_slow_site_whose_work_is_paid_for(
    make_grid, on_grid, sites, clock, closing
):
    grid = with_delays(make_grid, sites, clock, {EAST: 1, NORTH: 1, WEST: 100})
    run = on_grid(grid, CONFIG | closing | {"sites": 3})
    assert failures(run.summary) == [{"west": LATE}, {}, {}, {}] and "1 late" in run.log
    assert run.summary["clients"]["west"]["up_bytes"] == 4 * run.summary["parameters"]
    assert sum(line["cohort"].count("west") for line in rounds(run.summary)) == 1
    assert not run.summary["skipped_rounds"]


def test_after_most_were_late_the_few_others_do_not_train_alone(make_grid, on_grid, sites, clock):
    seconds = {EAST: 1, NORTH: 50, WEST: 50}
    grid = with_delays(make_grid, sites, clock, seconds)
    delayed = grid.interfere

    def only_the_first_round(node, order, serve):
        if order.request.server_round > 1:
            seconds[node] = 1
        return delayed(node, order, serve)

    grid.interfere = only_the_first_round
    summary = on_grid(grid, CONFIG | {"sites": 3, "round-deadline": 5}).summary
    assert failures(summary) == [{"north": LATE, "west": LATE}, {}, {}, {}]
    assert [len(line["cohort"]) for line in rounds(summary)] == [3, 3, 3, 3]


def test_measured_times_replace_the_declared_ones(make_grid, on_grid, sites, clock):
    def turns_of_the_slow_boaster(**keys):
        boasting = [*sites[:2], {**sites[2], "bandwidth": 1000, "speed": 1e6}]
        grid = with_delays(make_grid, boasting, clock, {EAST: 0.1, NORTH: 0.1, WEST: 20})
        config = CONFIG | {"n-sc": 1, "num-server-rounds": 30, "learning-rate": 0.01} | keys
        return sum(line["cohort"] == ["west"] for line in rounds(on_grid(grid, config).summary))

    assert turns_of_the_slow_boaster(**{"measure-costs": True}) <= 4 < turns_of_the_slow_boaster()


def test_an_upload_that_never_ends_costs_one_timeout(make_grid, on_grid, sites, clock):
    grid, stalled, released = make_grid(sites), set(), threading.Event()
    pull = grid.pull_messages

    def interfere(node, order, serve):
        reply = serve()
        if (node, order.request.server_round) == (NORTH, 2):
            stalled.add(reply.metadata.reply_to_message_id)
        return reply

    def blocking(ids):
        return [] if stalled & set(ids) and released.wait() else pull(ids)

    grid.interfere, grid.pull_messages = interfere, blocking
    summary = on_grid(grid, CONFIG | {"sites": 3, "round-timeout": 30}).summary
    released.set()
    assert failures(summary)[1] == {"north": "no reply within 30 s (round-timeout)"}
    assert not summary["skipped_rounds"] and clock.now < 40


@pytest.mark.parametrize("stop", [{"patience": 2}, {"target-accuracy": 0.9}])
def test_a_stop_is_refused_if_no_site_sends_validation_scores(make_grid, on_grid, sites, stop):
    grid = make_grid([{**site, "scores": "test"} for site in sites])
    with pytest.raises(SettingError, match=next(iter(stop))):
        on_grid(grid, CONFIG | stop)
    assert not grid.orders
