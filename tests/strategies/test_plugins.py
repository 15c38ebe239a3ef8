import numpy as np
import pytest

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.contracts import Contract

OWN = {
    "aggregator": "own_methods:Median",
    "correction": "own_methods:Homesick",
    "codec": "own_methods:Half",
    "downlink-codec": "own_methods:Half",
}


def contract(settings):
    return type("Own", (Contract,), {"settings": settings})()


def test_users_methods_pass_the_contract_together():
    contract(OWN).check()


@pytest.mark.parametrize(
    ("settings", "test", "fault"),
    [
        ({"aggregator": "own_methods:Forgetful"}, "test_it_resumes_exactly", "after a resume"),
        ({"aggregator": "own_methods:Overwriting"}, "test_it_resumes_exactly", "after a resume"),
        ({"correction": "own_methods:Counting"}, "test_the_seed_alone_decides", "other hosts"),
    ],
)
def test_the_contract_finds_faults(settings, test, fault):
    with pytest.raises(AssertionError, match=fault):
        getattr(contract(settings), test)()


def test_a_number_after_the_class_is_its_last_argument(train):
    own = train(aggregator="own_methods:Heavy:0.8")
    assert np.array_equal(own.weights, train(aggregator="momentum:0.8").weights)


def test_a_users_reduce_and_codec_are_what_the_server_uses(train):
    run = train(aggregator=OWN["aggregator"], codec=OWN["codec"], n_sc=3, num_server_rounds=1)
    request, replies = run.exchanges[0]
    deltas = [reply.update.view(np.float16).astype(np.float32) for reply in replies]
    assert np.array_equal(run.weights, request.weights + np.median(deltas, axis=0))
    assert run.ledger.directions.up.sum() == 3 * 2 * len(run.weights)


def test_they_work_on_nodes_and_under_a_plan(make_grid, on_grid, small):
    config = small | OWN
    assert (
        on_grid(make_grid(2), config).summary["weights_sha256"]
        == fedmoo_app.run(config)["weights_sha256"]
    )
    planned = fedmoo_app.run(config | {"n-ac": "auto", "n-sc": "auto", "plan-scope": "counts"})
    assert any("aggregator=own_methods:Median" in each for each in planned["plan"]["warnings"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aggregator": "own_methods:Half"}, "is no subclass of fedmoo_app.Aggregator"),
        ({"aggregator": "own_methods:Median:3"}, "cannot be built: TypeError"),
        ({"aggregator": "own_methods:Heavy:x"}, "only a number may follow"),
        ({"aggregator": "nowhere:Heavy"}, "cannot be imported"),
        ({"aggregator": "adam:0"}, "adam takes a rate above 0"),
        ({"codec": "own_methods:Boastful"}, "made 2000 bytes of 1000 values, and nbytes says 1000"),
        ({"downlink_codec": "own_methods:Bytes"}, "downlink-codec=.*flat array of uint8"),
        ({"correction": "own_methods:Undeclared"}, "'home' into the state, which `keeps` must"),
        ({"aggregator": "own_methods:Misspelt"}, "overrides none of reduce, step"),
        ({"correction": "own_methods:Returning"}, "must change the gradient in place"),
        ({"correction": "own_methods:Unasked"}, "needs sends_mean = True"),
        ({"correction": "own_methods:Aliasing"}, "must be a copy"),
        ({"codec": "own_methods:Hiding"}, "NaN decodes to finite values"),
        ({"correction": "scafold"}, "not one of scaffold, feddyn or module:Class"),
    ],
)
def test_a_faulty_one_is_refused_before_training(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)


def test_a_step_of_the_wrong_shape_is_named(train):
    with pytest.raises(FedmooError, match=r"step must give a NumPy vector of \d+ values"):
        train(aggregator="own_methods:Short")


def test_an_objective_that_was_not_asked_for_is_named(train):
    with pytest.raises(FedmooError, match="must set needs_objective"):
        train(aggregator="own_methods:Curious")
