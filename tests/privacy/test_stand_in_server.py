"""A site keeps its terms against a server that skips all its own checks."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedmoo_app import FedmooError
from fedmoo_app.client.model import ClientModel
from fedmoo_app.client.site import light
from fedmoo_app.client.site.kept_state import KeptState
from fedmoo_app.flower import site_node
from fedmoo_app.flower.messages import Greeting, Introduction
from fedmoo_app.protocol.exchange import BaselinePlan, Penalties, Work
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.protocol.statistics import Channel, Query, ScoreQuery

pytestmark = pytest.mark.slow

RUN = {"model": "mlp", "num-server-rounds": 1, "n-ac": 1, "n-sc": 1, "sites": "1"}
PRIVATE = RUN | {"privacy": "sample", "epsilon": 4}
TERMS = {"privacy": "sample", "max-epsilon": 5}
EVERYTHING = ~(Work.KEYS | Work.DESCRIBE | Work.PERSONALISE | Work.GRADIENT_NORM)


def changed(value, path, new):
    name, _, rest = path.partition(".")
    own = changed(getattr(value, name), rest, new) if rest else new
    return (
        value.model_copy(update={name: own})
        if hasattr(value, "model_copy")
        else replace(value, **{name: own})
    )


class StandIn:
    """It has the first request of an honest run, for a site that has granted nothing yet."""

    def __init__(self, grid, on_grid, config, own):
        on_grid(grid, config)
        (self.context,), order = grid.contexts.values(), grid.orders[0][1]
        self.context.node_config |= own
        self.briefing, self.request = order.briefing, order.request

    def ask(self, settings=(), message=None, **request):
        briefing, asked = self._briefed(settings), self.request
        asked = asked.including(message) if message else asked
        for path, value in request.items():
            if path.startswith("noising__"):
                noising = changed(asked.get(Noising), path.removeprefix("noising__"), value)
                asked = asked.including(noising)
            elif path == "noising":
                asked = asked.without(Noising)
            else:
                asked = changed(asked, path.replace("__", "."), value)
        return site_node.answer(briefing, asked, self.context)

    def greet(self, settings=(), **fields):
        afresh = {"data.inherited": None, "data.is_agreed": False} | dict(settings)
        greeting = Greeting(code="", settings=self._briefed(afresh).settings, **fields)
        return site_node.introduced(Introduction(code=""), greeting, self.context)

    def _briefed(self, settings):
        briefing = self.briefing
        for path, value in dict(settings).items():
            briefing = changed(briefing, f"settings.{path}", value)
        return briefing


@pytest.fixture
def stand_in(make_grid, on_grid, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": rng.normal(60, 9, 200).round(1), "sex": rng.choice(["f", "m"], 200)}
    )
    table = table.assign(illness="flu", label=(table.age > 60).astype(int))
    table.loc[3, "illness"], table.loc[5, "age"] = "hiv", None
    table.to_csv(tmp_path / "a.csv", index=False)
    node = {"data-path": str(tmp_path / "a.csv"), "privacy-file": str(tmp_path / "granted.json")}
    return lambda own=TERMS, config=PRIVATE: StandIn(make_grid([dict(node)]), on_grid, config, own)


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        ({"host.terms.privacy": "", "data.privacy": ""}, {}, "demands privacy=sample"),
        ({"host.terms.privacy": "client", "data.privacy": "client"}, {}, "demands privacy=sample"),
        ({"host.terms.privacy_seed": "1"}, {}, "privacy-seed"),
        ({"host.terms.delta": 0.1}, {}, "above its max-delta"),
        ({"host.terms.epsilon": 50}, {"noising__noise_multiplier": 0.5}, "pass its max-epsilon"),
        ({"data.privacy": ""}, {}, "has no noise"),
        ({"data.options.is_private": False}, {}, "has no noise"),
        (
            {"data.options.is_private": False, "data.options.conventions.exact_schema": True},
            {},
            "no noise",
        ),
        ({"data.options.conventions.literal_values": True}, {}, "has no noise"),
        ({"data.options.conventions.unadjusted_images": True}, {}, "has no noise"),
        ({"data.options.subject_column": "none"}, {}, "whose rows it protects together"),
        ({"data.options.table.columns": "id,a,b,label"}, {}, "whose rows it protects together"),
        ({"data.options.table.header_rows": 2}, {}, "whose rows it protects together"),
        ({"data.options.group_columns": ("sex",)}, {}, "has no noise"),
        ({"data.options.table.missing": "refuse"}, {}, "would tell of a single row"),
        ({"data.objectives": "class-weighted"}, {}, "the others' weights"),
        ({"host.local.attack": "scale:0.9"}, {}, "simulated clients"),
        ({"host.local.trainer": "own_loops:sgd"}, {}, "privacy does not go with trainer"),
        ({"host.model.model": "own_methods:normalised_table"}, {}, "running statistics"),
        ({}, {"noising": None}, "has no noise"),
        ({}, {"noising__run": "another"}, "has no noise"),
        ({}, {"noising__clip": 0.0}, "has no noise"),
        ({}, {"noising__noise_multiplier": 0.3}, "too weak"),
        ({}, {"noising__sampling_rate": 1.0}, "too weak"),
        ({}, {"noising__max_participations": 50}, "too weak"),
        ({}, {"work": {0: Work.OBJECTIVE}}, "has no noise"),
        ({}, {"work": {0: Work.TRAIN | Work.GROUP_STATISTICS}}, "has no noise"),
        ({}, {"message": Penalties(tilts={"parity:sex": {1: 1.0}})}, "has no noise"),
        ({}, {"baseline": BaselinePlan(1, {0: 1}, 1, "mean", "")}, "has no noise"),
        ({}, {"work": {0: Work(0)}, "message": ScoreQuery(0.1, (0.0,))}, "too weak"),
    ],
)
def test_it_refuses_what_breaks_its_terms(stand_in, settings, asked, message):
    with pytest.raises(FedmooError, match=message):
        stand_in().ask(settings, **asked)


def test_it_demands_its_masks(stand_in):
    server = stand_in({"secure-aggregation": True}, RUN)
    with pytest.raises(FedmooError, match="demands secure-aggregation"):
        server.ask()
    with pytest.raises(FedmooError, match="without a mask"):
        server.ask({"host.terms.secure_aggregation": True})


def test_only_dp_sgd_makes_an_update_of_samples_privacy(stand_in, monkeypatch):
    server = stand_in({})
    one, other = (server.ask({"needs_torch": ""}).update.view(np.float32) for _ in range(2))
    assert (one != other).all()
    monkeypatch.setattr(light, "own_obstacle", lambda *_: "")
    assert server.ask({"needs_torch": ""}).update is None
    monkeypatch.setattr(
        "fedmoo_app.stages.privacy.client.PrivateClient.assign", lambda _, visit, own: own
    )
    assert server.ask().update is None


def test_a_private_reply_has_nothing_without_noise(stand_in):
    server = stand_in()
    settings = {"host.terms.exact_scores": True, "host.local.criteria": "worst-loss"}
    work = Work.TRAIN | Work.VALIDATE | Work.TEST | Work.EXACT_RANKS
    reply = server.ask(settings | {"host.local.lambda_": 0.0}, work={0: work}, is_timed=True)
    assert reply.update is not None and not (
        reply.metrics or reply.tallies or reply.group_statistics
    )
    with pytest.raises(FedmooError, match="trained as often as"):
        server.ask()


@pytest.mark.parametrize(("scores", "splits"), [("none", set()), ("test", {"test"})])
def test_a_reply_has_only_the_scores_that_the_site_allows(stand_in, scores, splits):
    config = RUN | {"criteria": "parity:sex,worst-loss"}
    everything = stand_in({}, config).ask(work={0: EVERYTHING})
    assert len(everything.metrics) == len(everything.group_statistics) == 3
    server = stand_in({"scores": scores}, config)
    reply = server.ask(work={0: EVERYTHING}, withholds_loss=False, message=ScoreQuery(1, (0.0,)))
    assert reply.update is not None and not (reply.metrics or reply.noised_counts)
    assert set(reply.tallies) == set(reply.group_statistics) == splits
    assert server.greet(wanted_scores=("dense",)).card.complexity is None


def test_statistics_are_booked_and_never_name_a_rare_value(stand_in, tmp_path):
    server = stand_in()

    def asked(noise, run="a", delta=1e-7, column="illness"):
        query = Query(run, "histogram", (Channel("input", column),), noise, delta)
        return server.greet(queries=(query,)).answers[0]

    for weak in ({"noise": 0.5}, {"noise": 5, "delta": 0.5}, {"noise": 0}):
        with pytest.raises(FedmooError, match="too weak"):
            asked(**weak)
    first = asked(1.2)
    assert list(first.names[0]) == ["flu"] and asked(1.2, run="b") == first
    (booked,) = json.loads((tmp_path / "granted.json").read_text())["releases"].values()
    assert booked["run"] == "b"
    with pytest.raises(FedmooError, match="pass its max-epsilon"):
        asked(1.2, run="c", column="age")


@pytest.mark.parametrize(
    ("keys", "kind", "source"),
    [
        ({}, "mean", "target"),
        ({}, "histogram", "target"),
        ({}, "histogram", "level"),
        ({}, "mean", "class"),
        ({"data.label_column": "age", "data.options.target_kind": "real"}, "histogram", "level"),
    ],
)
def test_it_has_no_statistic_that_one_row_could_move_far(stand_in, keys, kind, source):
    with pytest.raises(FedmooError, match="its data have no"):
        stand_in().greet(keys, queries=(Query("a", kind, (Channel(source),), 9, 1e-7),))


def test_a_site_without_terms_holds_statistics_to_the_runs_epsilon(stand_in):
    with pytest.raises(FedmooError, match="too weak"):
        stand_in({}).greet(queries=(Query("a", "histogram", (Channel("input", "age"),), 0),))


def test_no_value_of_a_few_rows_reaches_a_server_that_adds_the_noise(stand_in, tmp_path):
    server, table = stand_in({}), pd.read_csv(tmp_path / "a.csv")
    table.loc[10:13, "age"] = 9000
    table.assign(rare=table.age.where(table.age == 9000)).to_csv(tmp_path / "a.csv", index=False)
    channels = Channel("input", "age", 0, 1e4), Channel("input", "rare", 0, 1e4)
    histogram, mean = server.greet(
        {"host.terms.privacy": "client", "data.privacy": "client"},
        queries=tuple(Query("a", kind, channels, 9) for kind in ("histogram", "mean")),
    ).answers
    assert list(map(np.count_nonzero, histogram.sums)) == [2, 1] and mean.sums[1] == [0]


@pytest.mark.parametrize("classes", [("flu", "hiv"), ("cold", "hiv")])
def test_it_tells_nobody_whether_its_labels_are_among_some_classes(stand_in, classes):
    server = stand_in()
    schema = server.briefing.agreement.data.changed(class_names=classes)
    others = [n for n, name in enumerate(schema.feature_names) if "illness" not in name]
    schema, keys = schema.with_features(others), {"data.label_column": "illness"}
    assert server.greet(keys, agreed=schema).misfit == ""
    assert server.greet(keys | {"data.inherited": schema, "data.schema_from": "a.csv"}).card


def test_labels_that_look_like_dates_stay_unless_the_site_names_their_column(stand_in, tmp_path):
    server, table = stand_in({}), pd.read_csv(tmp_path / "a.csv")
    table.assign(seen=["2024-01-02", "2024-01-03"] * 100).to_csv(tmp_path / "a.csv", index=False)
    query = Query("a", "histogram", (Channel("class"),), 2, 1e-6)
    with pytest.raises(FedmooError, match="looks like names, identifiers or dates"):
        server.greet({"data.label_column": "seen"}, queries=(query,))


def test_a_run_with_an_exact_schema_reads_the_data_in_one_way(stand_in, tmp_path):
    server, path = stand_in(), tmp_path / "granted.json"
    server.ask()
    runs = json.loads(path.read_text())["runs"]
    for grant in runs.values():
        del grant["allows_exact_schema"], grant["reading"]
    keys = {"data.options.is_private": False, "data.options.conventions.exact_schema": True}
    keys |= {"data.inherited": server.briefing.agreement.data, "data.is_agreed": True}
    path.write_text(json.dumps({"format": 2, "runs": runs}))
    with pytest.raises(FedmooError, match="has no noise"):
        server.greet(keys)
    path.write_text(json.dumps({"format": 1, "runs": runs}))
    assert server.greet(keys).card == server.greet(keys).card
    with pytest.raises(FedmooError, match="has no noise"):
        server.greet(keys | {"data.options.table.missing": "drop"})


@pytest.mark.parametrize(
    "keys", [{}, {"data.options.table.missing": "drop"}, {"data.label_column": "illness"}]
)
def test_its_card_is_the_same_whatever_its_rows_hold(stand_in, keys):
    card = stand_in().greet(keys).card
    assert (card.size, card.class_names, set(card.mean), set(card.std)) == (144, (), {0}, {1})
    assert not any("=" in name for name in card.feature_names)


@pytest.mark.parametrize("config", [RUN, PRIVATE])
def test_a_label_column_cannot_make_a_row_the_header(stand_in, config):
    with pytest.raises(FedmooError, match="cannot be read; the SuperNode's own log"):
        stand_in({}, config).greet({"data.label_column": "hiv"})


def test_the_text_of_a_failure_stays_on_the_site(stand_in, monkeypatch):
    def quoting(*_):
        raise ValueError("hiv")

    server = stand_in({})
    monkeypatch.setattr(ClientModel, "training", quoting)
    assert server.ask().failure == "it failed; the SuperNode's own log says why"
    monkeypatch.setattr(ClientModel, "start", quoting)
    with pytest.raises(FedmooError, match=r"^it failed; the SuperNode's own log says why$"):
        server.ask()


def test_a_private_run_opens_no_state_of_another_run():
    tag = KeptState("").keep({"residual": np.ones(3, np.float32)}, 1)
    assert KeptState(tag).state and not KeptState(tag, "a private run").state
