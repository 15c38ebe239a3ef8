"""What boosted trees learn, and the noise of the private variant."""

from dataclasses import replace

import harness
import numpy as np
import pytest
import xgboost
from clinics import clinics, written
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.codecs.golomb import pack_integers, unpack_integers
from fedmoo_app.kernels import trees as kernels
from fedmoo_app.privacy.gaussian import gaussian_epsilon
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.runs.guarantee import protection_fields
from fedmoo_app.settings import parse_settings
from fedmoo_app.tabular import boosting
from fedmoo_app.tabular.bins import Bins
from fedmoo_app.tabular.history import Kind, record
from fedmoo_app.tabular.rows import (
    ClientRows,
    Disclosure,
    Noise,
    Objective,
    Rows,
    Terms,
    hessian_scale,
)

PRIVATE = {"privacy": "sample", "epsilon": 4, "privacy-seed": "1"}


def grow(config, rounds=30, **keys):
    done = harness.run(
        parse_settings(config | {"model": "trees", "num-server-rounds": rounds} | keys)
    )
    done.model, done.test = (
        done.server.model.of(done.server.model_to_save),
        done.records[-1]["test"],
    )
    return done


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return written(clinics(), tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def plain(config):
    return grow(config)


def client_rows(done, rows):
    table, dataset = done.server.model, done.job.federation.data.dataset
    train, validation = (Rows(dataset, "train", own, table.design) for own in (rows, rows[:0]))
    objective = Objective("cross-entropy", table.features, np.ones(2))
    return ClientRows(train, validation, table.design, objective, Disclosure())


@pytest.mark.parametrize("least", [0, 5])
def test_masks_and_numpy_give_the_very_same_trees(config, monkeypatch, least):
    config = config | {"min-category-rows": least}
    usual, masked = grow(config, 10), grow(config | {"secure-aggregation": True}, 10)
    monkeypatch.setattr(kernels, "_compiled", tuple)
    for other in (masked, grow(config, 10)):
        assert other.model.history == usual.model.history


def test_they_learn_a_curve_and_gaps_as_pooled_xgboost_does(plain):
    table = plain.job.federation.data.dataset
    pooled = xgboost.XGBClassifier(n_estimators=40, learning_rate=0.1, max_depth=3, n_jobs=1)
    chances = pooled.fit(table.x_train, table.y_train).predict_proba(table.x_test)[:, 1]
    assert plain.test["auc"] > roc_auc_score(table.y_test, chances) - 0.02


def test_they_learn_from_a_column_that_varies_only_between_clients(tmp_path):
    frame = clinics(800).assign(clinic=np.arange(800) % 8)
    frame = frame.assign(height=frame.clinic * 10.5, cost=frame.clinic % 3 + frame.age / 1000)
    keys = {"subject-column": "none", "accept-differences": "all", "keep-columns": "height"}
    assert grow(written(frame, tmp_path, "cost") | keys).test["r2"] > 0.95


def test_a_few_huge_outliers_do_not_hide_a_column(tmp_path):
    frame = clinics(600)
    frame = frame.assign(
        cost=frame.age + frame.index % 5, age=frame.age.mask(frame.index % 100 == 0, 10**9)
    )
    keys = {"accept-differences": "all", "partition": "iid", "num-partitions": 2}
    assert grow(written(frame, tmp_path, "cost") | keys, 48).test["r2"] > 0.9


def test_they_learn_an_interaction_of_categories_that_have_no_main_effects(tmp_path):
    rows = np.arange(800)
    one, other, clinic = rows % 2, rows // 2 % 2, rows // 4 % 2
    columns = {"age": one, "dose": other, "clinic": clinic, "cost": one ^ other}
    config = written(clinics(800).assign(**columns), tmp_path, "cost")
    assert grow(config | {"drop-columns": "ill,grade,ward"}, 20).test["r2"] > 0.9


def test_a_large_table_takes_its_rows_in_parts(config, plain, monkeypatch):
    monkeypatch.setattr(boosting, "_ROWS_A_ROUND", 450)
    done = grow(config)
    assert done.model.parts == 2 and done.test["auc"] > plain.test["auc"] - 0.03


def test_they_stop_on_noise_and_keep_the_best_round(tmp_path):
    frame = clinics(300).assign(ill=np.random.default_rng(1).choice(["no", "yes"], 300))
    done = grow(written(frame, tmp_path), 295)
    state = done.server.state()["table"]["trees"]
    assert done.server.stop_reason == "plateau" and done.server.rounds < 150
    assert done.records[-1]["validation"]["loss"] == pytest.approx(state["best_loss"], 1e-5)


def test_criteria_shrink_the_leaves_and_objectives_weight_the_gradients(config, tmp_path):
    def size(**keys):
        forest = grow(config | keys, 8).model.forest
        return abs(forest.values[forest.depths > 0]).sum()

    assert size(criteria="l2:1") < size() / 3 and size(criteria="l1:10") == 0
    frame = clinics(2000)
    rare = written(frame[(frame.ill == "no") | (frame.index % 6 == 0)], tmp_path)
    weighted, usual = grow(rare, 15, objectives="class-weighted"), grow(rare, 15)
    assert weighted.test["sensitivity"] > usual.test["sensitivity"] + 0.1


def test_the_built_in_focal_loss_has_the_gradients_of_autograd(config):
    from fedmoo_app.client.table_host import _by_autograd

    done, rng = grow(config, 1), np.random.default_rng(0)
    features, margins, y = done.model.features, rng.normal(size=(1, 50)), rng.integers(2, size=50)
    loss, gradients = _by_autograd("focal:2", "classification", features.schema)(margins, y)
    own = Objective("focal:2", features, np.ones(2))(margins, y)
    assert own.loss == pytest.approx(loss, 1e-5)
    np.testing.assert_allclose(own.gradients, gradients, 1e-4, 1e-6)


def test_the_minimum_costs_little_accuracy(config, plain):
    assert grow(config | {"min-category-rows": 5}).test["auc"] > plain.test["auc"] - 0.015


def test_bins_follow_the_quantiles_of_a_heavy_tail(plain):
    features, rng = plain.model.features, np.random.default_rng(0)
    x = np.full((20_000, features.count), -9, np.float32)
    values = rng.lognormal(0, 3, len(x)) * (rng.random(len(x)) < 0.5)
    x[:, 0] = (values - values.mean()) / values.std()
    bins = Bins.first(features, 32)
    for is_last in (False, False, True):
        counts = [bins.counts(part) for part in np.split(x, 4)]
        bins = bins.refined(bins.refinement(sum(counts).astype(float), 255, is_last))
    sizes = np.sort(np.bincount(bins.of(x)[:, 0]))
    assert 100 < len(sizes) <= 256 and sizes[-1] < 0.65 * len(x) and sizes[-2] < 0.05 * len(x)


def test_a_record_that_points_outside_the_table_is_refused(plain):
    model = plain.server.model.of(plain.models[10])
    following = plain.models[11].tobytes()[len(model.history) :]
    narrow = replace(model, bins=Bins.first(model.features, 2))
    for start, records in (
        (narrow, following),
        (model, following[:-3]),
        (model, record(Kind.BINS)),
    ):
        with pytest.raises(ValueError, match=r"record|code|buffer"):
            start.extended(records)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(-3, 3) | st.integers(-(2**17), 2**17), max_size=100))
def test_integers_survive_their_code(values):
    assert unpack_integers(pack_integers(values), len(values)).tolist() == values


@pytest.fixture(scope="module")
def private(config):
    return grow(config | PRIVATE)


def test_a_private_run_accounts_for_one_full_step_a_round(private):
    done = private
    guarantee = protection_fields(done.job.settings, done.job.federation, done.server)["privacy"]
    precision = 30 / guarantee.noise_multiplier**2 + guarantee.statistics_noise_multiplier**-2
    due = gaussian_epsilon(precision**-0.5, 1e-5 - guarantee.statistics_delta)
    assert (guarantee.sampling_rate, guarantee.steps) == (1, 30)
    assert 3.9 < guarantee.epsilon == pytest.approx(due) and due <= 4 and done.test["auc"] > 0.7
    assert not any(reply.metrics for _, replies in done.exchanges for reply in replies)


def test_one_row_moves_private_sums_by_no_more_than_their_noise_allows(private, plain):
    """Also for a server that asks for many trees and many tests of each leaf."""
    for done in (private, plain):
        model = done.server.model.of(done.models[10])
        fine = replace(model, scales=model.scales._replace(dispersion=1e-4, clients=10**12))
        scale = np.repeat([1, hessian_scale(model.features)], len(model.steps) // 2)

        def sent(rows, noise=0.0, done=done, fine=fine, scale=scale):
            own = Noise(0.7, 1.0, lambda size: np.full(size, noise), np.ones(len(rows)))
            sums = client_rows(done, rows).noised_sums(fine, 1.0, np.random.default_rng(0), own)
            return sums * fine.steps * scale

        rows = np.arange(30)
        deviation = (sent(rows, 1.0) - sent(rows)).min()
        moves = [np.linalg.norm(sent(rows) - sent(np.delete(rows, row))) for row in rows]
        assert 0.3 * deviation < max(moves) <= deviation * 1.001


def test_a_row_whose_terms_overflow_adds_nothing_to_private_sums(private):
    model = private.server.model.of(private.models[10])

    def sent(gradient):
        own = client_rows(private, np.arange(1))
        own._objective._of_classes = lambda m, y: Terms(0, m * 0 + gradient, m * 0)
        with np.errstate(all="ignore"):
            noise = Noise(1, 1, np.zeros, np.ones(1))
            return own.noised_sums(model, 1.0, np.random.default_rng(0), noise)

    np.testing.assert_array_equal(sent(np.inf), sent(0))


def test_a_private_client_sends_no_counts_and_no_sums_that_were_accounted_as_sampled(
    private, plain
):
    request = private.exchanges[3][0].only([0])
    sampled = request.including(replace(request.get(Noising), sampling_rate=0.1))
    (reply,) = private.hosts[0].answer(replace(sampled, work={0: Work.TRAIN}))
    assert reply.update is None and "no noise" in reply.failure
    counting, noise = plain.server.model.of(plain.models[0]), Noise(1, 1, np.zeros, np.ones(9))
    with pytest.raises(FedmooError, match="nothing but the sums of leaves"):
        client_rows(plain, np.arange(9)).noised_sums(counting, 1, np.random.default_rng(0), noise)
