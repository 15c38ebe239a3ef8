"""What every selector, codec, correction and aggregator in the registries must do."""

import numpy as np
import pytest
from harness import download_lengths

from fedmoo_app.base.errors import SettingError
from fedmoo_app.codecs import CODECS, build_codec
from fedmoo_app.contracts import Contract
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.settings import run_config
from fedmoo_app.strategies.aggregators import AGGREGATORS
from fedmoo_app.strategies.aggregators.robust import Robust
from fedmoo_app.strategies.corrections import CORRECTIONS
from fedmoo_app.strategies.selectors import SELECTORS

pytestmark = pytest.mark.slow

METHODS = [
    *({"selector": name} for name in SELECTORS),
    *(
        {"aggregator": name} | ({"n_sc": 5} if issubclass(method.factory, Robust) else {})
        for name, method in AGGREGATORS.items()
        if name != "mean"
    ),
    *({"correction": name} for name in CORRECTIONS),
    *({"codec": name} for name in CODECS if name != "float32"),
    *(
        {"downlink_codec": name}
        for name in CODECS
        if name != "float32" and not build_codec(name).feeds_back
    ),
]
COMMON = {"client_costs": "lognormal:1", "downlink": "selected"}


@pytest.fixture(scope="module", params=METHODS, ids=lambda m: "=".join(next(iter(m.items()))))
def method(request):
    return COMMON | request.param


@pytest.fixture(scope="module")
def plain(train, method):
    return train(**method)


@pytest.mark.parametrize("settings", METHODS, ids=lambda m: "=".join(next(iter(m.items()))))
def test_it_passes_the_published_contract(settings):
    type("BuiltIn", (Contract,), {"settings": run_config({}, settings)})().check()


def test_hosts_workers_and_reply_order_change_no_record(train, method, plain):
    assert train(**method, hosts=3, workers=2, backwards=True).records == plain.records


def test_the_ledger_holds_every_byte_that_travelled_and_its_price(plain):
    downloads, down, up, training = {}, np.zeros(8), np.zeros(8), 0
    for (request, replies), lengths in zip(plain.exchanges, download_lengths(plain), strict=True):
        for client, task in request.work.items():
            mean = request.message_bytes if Work.TRAIN in task else 0
            key = client, request.server_round, Work.TEST in task
            downloads.setdefault(key, lengths[client] + mean)
        for reply in (reply for reply in replies if reply.update is not None):
            up[reply.client] += reply.update.nbytes
            if str(reply.client) in plain.records[request.server_round - 1]["cohort"]:
                training += reply.update.nbytes
                training += downloads[reply.client, request.server_round, False]
    for (client, *_), nbytes in downloads.items():
        down[client] += nbytes
    assert np.array_equal(plain.ledger.directions, [down, up])
    assert plain.ledger.total_bytes == down.sum() + up.sum()
    assert plain.ledger.spend == pytest.approx((down + up) @ plain.ledger.costs.price / 1e6)
    assert plain.ledger.train_bytes == training


def test_no_client_trains_twice_in_a_round(plain):
    trainings = [
        (request.server_round, client)
        for request, _ in plain.exchanges
        for client, task in request.work.items()
        if Work.TRAIN in task
    ]
    assert len(trainings) == len(set(trainings))


def test_the_final_scores_are_of_the_saved_model(plain):
    request, _ = plain.exchanges[-1]
    saved = plain.server.model_to_save
    assert np.array_equal(plain.hosts[0].downloaded(request.weights), saved)
    assert plain.records[-1]["test"] == plain.server.model.test_scores(saved)
    assert (saved is plain.weights) != plain.server.enrolment.update_path.sends_differences


def test_a_budget_ends_the_run_and_changes_nothing_before(train, method, plain):
    run = train(**method, budget_mb=0.7 * plain.ledger.total_bytes / 1e6)
    assert run.server.stop_reason == "budget"
    assert np.array_equal(run.weights, plain.models[run.server.rounds - 1])


@pytest.mark.parametrize("selector", SELECTORS)
def test_selectors_respect_admission_and_absence(train, selector, tmp_path):
    costs = tmp_path / "costs.csv"
    costs.write_text(
        "client,price,availability\n" + "".join(f"{c},{c + 1},0.4\n" for c in range(8))
    )
    named = {"required_clients": "7, 6", "excluded_clients": "0,1", "n_ac": 3}
    run = train(selector=selector, client_costs=str(costs), num_server_rounds=14, **named)
    pool = run.server.selector.pool
    assert len(pool) == 3 and {6, 7} <= set(pool) and not {0, 1} & set(pool)
    present = {n: set(run.server.enrolment.present(pool, n)) for n in range(1, 15)}
    for request, _ in run.exchanges[:-1]:
        assert set(request.work) <= present[request.server_round]
    empty = [not clients for clients in present.values()]
    assert any(empty) and [record["skipped"] for record in run.records] == empty


@pytest.mark.parametrize("selector", SELECTORS)
def test_selectors_work_with_a_pool_of_one(train, selector):
    run = train(selector=selector, n_ac=1, n_sc=1, num_server_rounds=3)
    assert [len(record["cohort"]) for record in run.records] == [1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codec": "fedpaq:1"}, "bits from 2 to 16"),
        ({"codec": "fedpaq:2.5"}, "bits from 2 to 16"),
        ({"codec": "topk:0"}, "a share above 0"),
        ({"downlink_codec": "topk:0.1"}, "downlink-codec=.*whole model"),
        ({"downlink_codec": "zip"}, "downlink-codec=.*not one of"),
        ({"codec": "lattice:0"}, "a step from 1e-12"),
        ({"saved_step": 0.01}, "saved-step=0.01: is for downlink-codec=lattice"),
        ({"weight_average": 1}, "weight-average=1: must be less than 1"),
        ({"eval_clients": -1}, 'eval-clients=-1: must be "all" or a whole number'),
        ({"eval_clients": 0, "patience": 2}, "eval-clients=0: leaves patience=2 without"),
        ({"eval_clients": 0, "baselines": True}, "eval-clients=0: leaves baselines=true without"),
        ({"required_clients": "9"}, "there is no client 9"),
        ({"required_clients": "1", "excluded_clients": "1"}, "required-clients too"),
        ({"excluded_clients": "1,2,3"}, "n-ac=6: is more than the 5"),
        ({"required_clients": "0,1,2,3,4,5,6"}, "n-ac=6: is fewer than the 7"),
        ({"client_costs": "lognormal:-1"}, "sigma"),
        ({"selector": "divfl", "downlink": "selected", "budget_mb": 0.5}, "need 0.6 MB"),
        ({"patience": 2, "eval_every": 0}, "eval-every=0: leaves patience=2"),
        ({"target_accuracy": 0.9, "validation_fraction": 0}, "validation-fraction=0.*target-acc"),
    ],
)
def test_a_bad_setting_is_refused_by_name(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)
