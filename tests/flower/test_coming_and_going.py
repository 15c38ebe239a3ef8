"""Real sites that come late, answer late or never finish an upload."""

import itertools
import threading

import httpx
import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from three_sites import CONFIG, EAST, NORTH, WEST, failures, rounds

import fedmoo_app
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.protocol.exchange import LATE

pytestmark = pytest.mark.slow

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


def test_a_late_site_that_the_budget_cannot_pay_for_changes_nothing(make_grid, on_grid, sites):
    payload = TWO | {"ledger": "payload"}
    spent = on_grid(make_grid(sites[:2]), payload | {"num-server-rounds": 3}).summary["cost"]
    config = payload | {"budget-mb": 1.01 * spent["total_bytes"] / 1e6}
    run = on_grid(with_arrival(make_grid, sites, sites[2]), config)
    assert "is left out: what is left of the budget cannot pay" in run.log
    undisturbed = on_grid(make_grid(sites[:2]), config).summary
    assert run.summary["rounds"] == undisturbed["rounds"] == 3
    assert run.summary["weights_sha256"] == undisturbed["weights_sha256"]
    assert run.summary["cost"]["total_bytes"] == spent["total_bytes"]


def test_a_late_site_that_would_make_settings_clash_is_turned_away(make_grid, on_grid, sites):
    config = TWO | {"selector": "power-of-choice", "n-sc": 1, "over-select": 2}
    run = on_grid(with_arrival(make_grid, sites, sites[2]), config)
    assert "is left out: over-select=2.0: does not go with selector=power-of-choice" in run.log
    assert run.summary["n_ac"] == 2


def test_a_harder_newcomer_is_no_plateau(make_grid, on_grid, sites, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 3)), rng.choice(["cat", "dog", "emu"], 400)
    np.savez(tmp_path / "noise.npz", x_train=x, y_train=y)
    grid = with_arrival(make_grid, sites, {"data-path": str(tmp_path / "noise.npz")})
    summary = on_grid(grid, TWO | {"patience": 1, "eval-every": 1, "num-server-rounds": 3}).summary
    first, second, _ = (line["validation"]["loss"] for line in rounds(summary))
    assert second > first and summary["rounds"] == 3 and summary["best"]["round"] > 1


POOL_OF_ONE = CONFIG | {"n-ac": 1, "n-sc": 1, "required-clients": "east", "num-server-rounds": 12}


def with_departures(make_grid, sites, nodes):
    def interfere(node, order, serve):
        reply = serve()
        if order.request.server_round == 2:
            for each in nodes:
                del grid.contexts[each]
        return reply

    grid = make_grid(sites)
    grid.interfere = interfere
    return grid


def test_only_the_pool_counts_for_a_quorum(make_grid, on_grid, sites):
    config = POOL_OF_ONE | {"wait-timeout": 10}
    summary = on_grid(with_departures(make_grid, sites, [NORTH, WEST]), config).summary
    assert (summary["rounds"], summary["skipped_rounds"]) == (12, 0)
    with pytest.raises(FedmooError, match=r"8 rounds in a row had too few sites.* Away: east\."):
        on_grid(with_departures(make_grid, sites, [EAST]), config)


def test_a_site_that_is_away_is_not_charged(make_grid, on_grid, sites):
    def interfere(node, order, serve):
        if (node, order.request.server_round) == (WEST, 1):
            del grid.contexts[NORTH]
        return serve()

    grid = make_grid(sites)
    grid.interfere = interfere
    summary = on_grid(grid, CONFIG | {"ledger": "payload"}).summary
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
    run = on_grid(grid, CONFIG | closing | {"sites": 3, "ledger": "payload"})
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
    assert [line["skipped"] for line in rounds(summary)] == [True, False, False, False]


def test_a_site_that_is_still_busy_counts_against_the_quorum(make_grid, on_grid, sites, clock):
    seconds = {EAST: 1, NORTH: 1, WEST: 100}
    grid = with_delays(make_grid, sites, clock, seconds)
    delayed = grid.interfere

    def north_is_late_in_round_two(node, order, serve):
        seconds[NORTH] = 8 if order.request.server_round == 2 else 1
        return delayed(node, order, serve)

    grid.interfere = north_is_late_in_round_two
    second = rounds(on_grid(grid, CONFIG | {"sites": 3, "round-deadline": 5}).summary)[1]
    assert (second["cohort"], second["skipped"]) == (["east", "north"], True)


def test_a_run_that_nobody_was_in_time_for_resumes_with_a_longer_deadline(
    make_grid, on_grid, sites, clock, tmp_path
):
    config = POOL_OF_ONE | {"round-deadline": 1, "output-dir": str(tmp_path), "resume": True}
    with pytest.raises(FedmooError, match=r"8 rounds in a row .*closed before it"):
        on_grid(with_delays(make_grid, sites, clock, {EAST: 2}), config)
    slow = with_delays(make_grid, sites, clock, {EAST: 2})
    assert failures(on_grid(slow, config | {"round-deadline": 3}).summary)[-1] == {}


def test_a_deadline_shuns_no_site_for_a_speed_that_nobody_declared(make_grid, on_grid, sites):
    def cohorts(**keys):
        summary = on_grid(make_grid([*sites[:2], large]), CONFIG | {"n-sc": 1} | keys).summary
        return [line["cohort"] for line in rounds(summary)]

    large, epochs = {**sites[2], "priority": 30}, {"local-epochs": 40, "learning-rate": 0.001}
    assert cohorts(**epochs, **{"round-deadline": 0.5}) == cohorts(**epochs)


@pytest.mark.parametrize("key", ["over-select", "round-deadline"])
def test_a_loop_of_your_own_cannot_close_a_round_early(make_grid, sites, key):
    strategy = FedMooStrategy(CONFIG | {key: 2}, log=lambda line: None)
    with pytest.raises(SettingError, match=f"{key}.*loop of your own"):
        strategy.configure_train(1, ArrayRecord(), ConfigRecord(), make_grid(sites))


@pytest.mark.parametrize("selector", ["cost-aware", "oort"])
def test_measured_times_replace_the_declared_ones(make_grid, on_grid, sites, clock, selector):
    def turns_of_the_slow_boaster(**keys):
        boasting = [*sites[:2], {**sites[2], "bandwidth": 1000, "speed": 1e6}]
        grid = with_delays(make_grid, boasting, clock, {EAST: 0.1, NORTH: 0.1, WEST: 8})
        config = CONFIG | {"n-sc": 1, "num-server-rounds": 30, "learning-rate": 0.01} | keys
        config["selector"] = selector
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


@pytest.mark.parametrize("call", ["get_nodes", "push_messages", "pull_messages"])
def test_a_superlink_may_fail_now_and_then(make_grid, on_grid, sites, call):
    def failing(fates):
        def flaky(*arguments):
            httpx.Response(next(fates), request=httpx.Request("POST", "/")).raise_for_status()
            return sound(*arguments)

        sound = getattr(grid := make_grid(sites), call)
        setattr(grid, call, flaky)
        return grid

    shaken = on_grid(failing(itertools.cycle([500, 200, 200])), CONFIG).summary
    assert shaken["weights_sha256"] == on_grid(make_grid(sites), CONFIG).summary["weights_sha256"]
    with pytest.raises(FedmooError, match="status 500 10 times in a row"):
        on_grid(failing(itertools.repeat(500)), CONFIG)


@pytest.mark.parametrize("stop", [{"patience": 2}, {"target-accuracy": 0.9}])
def test_a_stop_is_refused_if_no_site_sends_validation_scores(make_grid, on_grid, sites, stop):
    grid = make_grid([{**site, "scores": "test"} for site in sites])
    with pytest.raises(SettingError, match=next(iter(stop))):
        on_grid(grid, CONFIG | stop)
    assert not grid.orders
