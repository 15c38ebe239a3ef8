import shutil

import numpy as np
import pytest
from harness import DEFAULT_HOST
from three_sites import CONFIG, EAST, NORTH, WEST, failures, rounds

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.site.site import Site
from fedmoo_app.data.sites.agreement import Agreement, federate
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.site_config import parse_site_config
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings
from fedmoo_app.surrogate.paper import complexity

pytestmark = pytest.mark.slow


def test_sites_with_different_classes_train_one_model(make_grid, on_grid, sites):
    grid = make_grid(sites)
    summary = on_grid(grid, {**CONFIG, "num-server-rounds": 10}).summary
    assert grid.orders[0][1].briefing.agreement.data.class_names == ("cat", "dog", "emu")
    assert list(summary["clients"]) == ["east", "north", "west"]
    assert summary["test"]["accuracy"] > 0.95
    # One message a site and round, and one for the final scores.
    assert len(grid.orders) == 3 * 11


def test_the_order_of_node_ids_does_not_matter(make_grid, on_grid, sites):
    one, other = (on_grid(make_grid(each), CONFIG).summary for each in (sites, sites[::-1]))
    assert one["weights_sha256"] == other["weights_sha256"]


def test_a_sites_objective_and_priority_take_effect(make_grid, on_grid, sites):
    def first_round(**east):
        grid = make_grid([{**sites[0], **east}, *sites[1:]])
        on_grid(grid, {**CONFIG, "num-server-rounds": 1})
        answers = [wire.unpack(ReplyMessage, reply.content) for reply in grid.received[3:6]]
        updates = np.array([answer.replies[0].update.view(np.float32) for answer in answers])
        return updates, grid.orders[-1][1].request.weights - grid.orders[0][1].request.weights

    plain, step = first_round()
    np.testing.assert_allclose(step, plain.mean(axis=0), atol=1e-6)
    _, step = first_round(priority=4)
    np.testing.assert_allclose(step, np.average(plain, axis=0, weights=[4, 1, 1]), atol=1e-6)
    focal, _ = first_round(objective="focal:2")
    assert (focal != plain).any(axis=1).tolist() == [True, False, False]


def test_complexity_is_measured_only_for_a_plan(make_grid, on_grid, sites, monkeypatch):
    measured = []

    def measure(dataset):
        measured.append(dataset.class_names)
        if dataset.num_classes == 1:
            raise FedmooError("one class")
        return Complexity(0.1, 0.1, 0.05)

    monkeypatch.setattr(complexity, "dataset_complexity", measure)
    on_grid(make_grid(sites), CONFIG)
    assert measured == []
    auto = {"n-ac": "auto", "n-sc": "auto", "plan-scope": "counts"}
    summary = on_grid(make_grid(sites), CONFIG | auto).summary
    assert len(measured) == 3 and summary["planned"] and summary["n_ac"] == 3


def test_a_site_that_dies_fails_fast_and_trains_again_after_a_restart(
    make_grid, on_grid, sites, clock
):
    grid = make_grid(sites)

    def interfere(node, order, serve):
        moment = (node, order.request.server_round)
        if moment == (NORTH, 2):
            del grid.contexts[NORTH]
            return None
        if moment == (WEST, 3):
            grid.join(sites[1])
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, {**CONFIG, "sites": 3})
    assert failures(run.summary) == [{}, {"north": "it is offline"}, {}, {}]
    assert ["north" in line["cohort"] for line in rounds(run.summary)] == [True, True, False, True]
    assert "Site 'north' is away: it is offline" in run.log and "Site 'north' is back" in run.log
    assert clock.now < 10


def test_an_outage_of_most_sites_is_waited_out(make_grid, on_grid, sites, clock, monkeypatch):
    grid = make_grid(sites)
    return_at = []

    def interfere(node, order, serve):
        if node != EAST and order.request.server_round == 2:
            del grid.contexts[node]
            return_at[:] = [clock.now + 30]
            return None
        return serve()

    def sleep(seconds):
        clock.now += seconds
        if return_at and clock.now > return_at[0]:
            return_at.clear()
            grid.join(sites[1])
            grid.join(sites[2])

    monkeypatch.setattr(clock, "sleep", sleep)
    grid.interfere = interfere
    run = on_grid(grid, {**CONFIG, "sites": 3})
    assert "Too many sites are away" in run.log
    assert run.summary["skipped_rounds"] == 1
    assert failures(run.summary)[-1] == {}


def test_a_restart_ends_the_wait_for_the_old_node(make_grid, on_grid, sites, clock):
    grid = make_grid(sites)

    def interfere(node, order, serve):
        if node == NORTH:
            grid.join(sites[1])
            return None
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, {**CONFIG, "sites": 3})
    assert failures(run.summary) == [{"north": "it restarted during the round"}, {}, {}, {}]
    assert clock.now < 10


def test_a_restart_under_the_same_id_is_noticed_between_two_polls(make_grid, on_grid, sites, clock):
    grid = make_grid(sites)

    def interfere(node, order, serve):
        if (node, order.request.server_round) == (NORTH, 1):
            grid.restarts[NORTH] += 1
            return None
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, {**CONFIG, "sites": 3})
    assert failures(run.summary) == [{"north": "it restarted"}, {}, {}, {}]
    assert "Site 'north' is back" in run.log and clock.now < 10


def test_a_site_that_is_absent_at_a_resume_joins_later(make_grid, on_grid, sites, tmp_path):
    config = {**CONFIG, "output-dir": str(tmp_path), "resume": True, "wait-timeout": 20}
    on_grid(make_grid(sites), {**config, "num-server-rounds": 1})
    with pytest.raises(FedmooError, match=r"Missing: north, west\. Here: east"):
        on_grid(make_grid(sites[:1]), config)

    grid = make_grid([*sites[:2], {**sites[0], "name": "new"}])

    def interfere(node, order, serve):
        if (node, order.request.server_round) == (EAST, 3):
            grid.join(sites[2])
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, config)
    assert ["west" in line["cohort"] for line in rounds(run.summary)] == [True, False, False, True]
    assert "Site 'new' joins from round" in run.log and "Site 'west' is back" in run.log

    (tmp_path / "sites.json").write_text("{")
    with pytest.raises(FedmooError, match="Delete it to resume with every site present"):
        on_grid(make_grid(sites), config)


def test_a_site_that_hangs_costs_one_timeout(make_grid, on_grid, sites, clock):
    grid = make_grid(sites)

    def interfere(node, order, serve):
        grid.mute.add(WEST)
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, {**CONFIG, "sites": 3, "round-timeout": 100})
    assert failures(run.summary) == [{"west": "no reply within 100 s (round-timeout)"}, {}, {}, {}]
    assert 100 < clock.now < 110


def test_a_site_that_returns_with_other_data_is_left_out(make_grid, on_grid, sites):
    grid = make_grid(sites)

    def interfere(node, order, serve):
        if node == NORTH:
            del grid.contexts[NORTH]
            grid.join({**sites[0], "name": "north"})
            return None
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, CONFIG)
    assert "Site 'north' is back with other data" in run.log
    assert not any("north" in line["cohort"] for line in rounds(run.summary)[1:])


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("east, south,west", "Missing: south. Here: east, west"), (5, "Missing: 2. Here: east, n")],
)
def test_the_wait_has_a_limit_and_says_who_is_missing(make_grid, on_grid, sites, wanted, message):
    with pytest.raises(FedmooError, match=message):
        on_grid(make_grid(sites), {**CONFIG, "sites": wanted, "wait-timeout": 20})


def test_only_the_named_sites_take_part(make_grid, on_grid, sites):
    config = {**CONFIG, "sites": "east,north", "n-ac": 2, "n-sc": 2}
    run = on_grid(make_grid([*sites, {"data-path": "nowhere.csv"}]), config)
    assert list(run.summary["clients"]) == ["east", "north"]
    assert "Site 'west' is left out" in run.log


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "has no `data-path` and would simulate"),
        ({"data-path": "nowhere.csv"}, "Site 'nowhere' cannot take part: data-path=.*there is no"),
        ({"name": "south", "datapath": "x"}, "Site 'south'.*datapath is no node-config key"),
        ({"data-path": "x.csv", "priority": 0}, "Site 'x'.*priority=0"),
    ],
)
def test_a_misconfigured_node_is_named(make_grid, on_grid, sites, extra, message):
    with pytest.raises(FedmooError, match=message):
        on_grid(make_grid([*sites, extra]), CONFIG)


def test_two_sites_cannot_share_a_name(make_grid, on_grid, sites):
    with pytest.raises(FedmooError, match="2 sites are named 'east'"):
        on_grid(make_grid([*sites, sites[0]]), CONFIG)


def test_a_residual_stays_on_its_site_and_outlasts_a_restart(make_grid, on_grid, sites):
    config = {**CONFIG, "codec": "topk:0.1"}
    grid = make_grid(sites)
    remembering = on_grid(grid, config).summary
    assert not any(order.request.client_state for _, order in grid.orders)
    answers = [wire.unpack(ReplyMessage, reply.content) for reply in grid.received[3:]]
    assert all(answer.replies[0].client_state == {} for answer in answers)

    def restarting(loses_disk):
        def interfere(node, order, serve):
            grid.contexts[node].state.array_records.clear()
            if loses_disk:
                shutil.rmtree(locations.site_runs(), ignore_errors=True)
            return serve()

        grid = make_grid(sites)
        grid.interfere = interfere
        return on_grid(grid, config).summary["weights_sha256"]

    assert restarting(loses_disk=False) == remembering["weights_sha256"]
    assert restarting(loses_disk=True) != remembering["weights_sha256"]


def table_site(folder, name, header, row):
    path = folder / f"{name}.csv"
    path.write_text("\n".join([header, *(row(n) for n in range(20))]))
    settings = parse_settings({"validation-fraction": 0})
    return Site(data_settings(settings), parse_site_config({"data-path": str(path)}))


def test_tables_are_aligned_by_name_and_pooled_exactly(tmp_path):
    one = table_site(
        tmp_path, "a", "dose,ward,unit,label", lambda n: f"0.5,{'xy'[n % 3 > 0]},0.1,{n % 2}"
    )
    other = table_site(tmp_path, "b", "label,unit,ward,dose", lambda n: f"{n % 2},0.1,z,{n / 7}")
    federation = federate([other.card(DEFAULT_HOST), one.card(DEFAULT_HOST)])
    assert federation.schema.feature_names == ("dose", "ward=x", "ward=y", "ward=z", "unit")
    a, b = (site.host_data(Agreement.of(federation)).dataset.x_train for site in (one, other))
    assert (a[:, 0] == 0.5).all() and not a[:, 3].any()
    assert (b[:, 1:4] == [0, 0, 1]).all()
    pooled = np.concatenate([a, b])
    np.testing.assert_allclose(federation.schema.mean, pooled.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(federation.schema.std, [*pooled.std(axis=0)[:4], 1], rtol=1e-5)


def test_tables_with_other_columns_are_refused(tmp_path):
    one = table_site(tmp_path, "a", "dose,age,label", lambda n: f"{n / 3},{n / 7},{n % 2}")
    other = table_site(tmp_path, "b", "dose,mass,label", lambda n: f"{n / 3},{n / 7},{n % 2}")
    with pytest.raises(FedmooError, match="Site 'b' lacks columns that 'a' has: 'age'"):
        federate([one.card(DEFAULT_HOST), other.card(DEFAULT_HOST)])


def test_an_error_that_quotes_the_data_stays_on_the_site(tmp_path, caplog):
    with pytest.raises(FedmooError, match="own log says why") as raised:
        table_site(tmp_path, "a", "dose,label", lambda n: f"{n / 3 or 'Smith'},{n % 2}")
    assert "Smith" in caplog.text and "Smith" not in str(raised.value)


def test_sites_with_pixels_in_different_units_are_refused(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 256, (20, 4, 4), np.uint8), np.arange(20) % 2
    np.savez(tmp_path / "bytes.npz", x=x, y=y)
    np.savez(tmp_path / "shares.npz", x=x / 255, y=y)
    configs = [parse_site_config({"data-path": str(path)}) for path in tmp_path.glob("*.npz")]
    with pytest.raises(FedmooError, match=r"pixels of site 'shares' .* 'bytes' .* same unit"):
        federate(
            [
                Site(data_settings(parse_settings({})), config).card(DEFAULT_HOST)
                for config in configs
            ]
        )


@pytest.mark.parametrize("pool", [2, 3])
def test_a_run_says_when_its_test_scores_leave_sites_out(make_grid, on_grid, sites, pool):
    run = on_grid(make_grid(sites), {**CONFIG, "n-ac": pool, "n-sc": 2})
    assert ("the test scores cover 2 of the 3 sites" in run.log) == (pool == 2)
    assert "cover 3" not in run.log
