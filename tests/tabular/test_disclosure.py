"""What a server can learn of single rows from a site's replies for trees."""

from dataclasses import replace

import harness
import numpy as np
import pandas as pd
import pytest
from clinics import TARGETS, clinics, written

from fedmoo_app.client.downloads import ModelFiles
from fedmoo_app.client.table_host import TableHost
from fedmoo_app.codecs.golomb import unpack_integers
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.settings import parse_settings
from fedmoo_app.tabular import disclosure
from fedmoo_app.tabular.boosting import Losses
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.rows import Rows

RULED = {"model": "trees", "min-category-rows": 5, "accept-differences": "all"}


def grow(frame, folder, target="ill", **keys):
    keys = {"num-server-rounds": 16, "validation-fraction": 0, "subject-column": "none"} | keys
    return harness.run(parse_settings(written(frame, folder, target) | RULED | keys))


def common_values():
    """No value is rare at a site, and the targets are coin tosses."""
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.permutation(400) % 6 for n in range(4)}
    heads = rng.integers(2, size=400)
    return pd.DataFrame(columns).assign(
        clinic=np.arange(400) % 4, ill=heads, cost=heads + 0.5, grade=0
    )


def left_rows(model, binned):
    """Candidates x rows: whether the row is in the candidate's leaf and on its left."""

    def goes_left(tests):
        return (binned[:, tests[:, 0]].T - tests[:, 1:2]) % 256 <= tests[:, 2:3]

    forest, nodes = model.forest, model.leaves[model.candidates.leaves]
    found = goes_left(model.candidates.tests)
    while (is_child := forest.depths[nodes] > 0).any():
        tests = forest.tests[forest.parents[nodes]]
        found &= (goes_left(tests) == (nodes == tests[:, 3])[:, None]) | ~is_child[:, None]
        nodes = forest.parents[nodes]
    return found


def sent_sums(done):
    """For each reply: the model, the site's rows, which of them each sum is over, and the sums."""
    table, data = done.server.model, done.job.federation.data
    for client, own in data.clients.items():
        rows = Rows(data.dataset, "train", own.shard.train, table.design)
        for weights, (_, replies) in zip(done.models, done.exchanges[1:], strict=False):
            model, update = table.of(weights), replies[client].update
            if len(model.leaves) and update is not None:
                integers = unpack_integers(update[8 * len(Losses._fields) + 1 :], len(model.steps))
                sums = (integers * model.steps).reshape(2, -1)
                yield model, rows, left_rows(model, rows.binned(model.bins)), sums


def right_guesses(done):
    """Of a row's target, from two cuts of a column that differ by only that row."""
    found = []
    for model, rows, is_left, (gradients, _) in sent_sums(done):
        sizes, own = is_left.sum(axis=1), model.candidates
        is_sent, columns = np.minimum(sizes, sizes[own.totals] - sizes) >= 5, own.tests[:, 0]
        is_nested = (own.leaves[:, None] == own.leaves) & (columns[:, None] == columns)
        is_near = is_nested & (sizes[:, None] == sizes + 1) & is_sent & is_sent[:, None]
        for more, fewer in np.argwhere(is_near):
            is_heads = rows.targets[is_left[more] ^ is_left[fewer]].item() > 0.7
            found.append(np.sign(gradients[more] - gradients[fewer]) * (-1 if is_heads else 1))
    assert len(found) > 100
    return np.mean(found) / 2 + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ill", "cost"])
def test_two_cuts_that_differ_by_one_row_do_not_give_its_target(tmp_path, target):
    exact, ruled = (
        right_guesses(grow(common_values(), tmp_path, target, **{"min-category-rows": least}))
        for least in (0, 5)
    )
    assert exact > 0.8 and ruled < 0.6


def test_cuts_of_a_column_differ_by_many_rows_and_each_has_noise(tmp_path):
    errors = []
    for model, _, is_left, sums in sent_sums(grow(common_values(), tmp_path, "cost")):
        own, left = model.candidates, is_left.sum(axis=1)
        sources = disclosure._sources(own, left, 5)
        is_sent = (sources >= 0) & (left[own.totals] >= 5)
        np.testing.assert_array_equal(sums, sums[:, sources] * is_sent)
        rows, columns = is_left[sources] & is_sent[:, None], own.leaves * 100 + own.tests[:, 0]
        one, other = np.argwhere(columns[:, None] == columns).T
        for each in (rows, rows ^ rows[own.totals], rows[one] ^ rows[other]):
            assert not {1, 2, 3, 4} & {*each.sum(axis=1)}
        assert abs(left - rows.sum(axis=1)).max() < 5
        # A regression's Hessian counts the rows. Its rounding adds a sixth of the squared step.
        steps = model.steps[len(left) :]
        is_fine = is_sent & (sources == np.arange(len(left))) & (steps < 2)
        errors += list(((sums[1] - left) ** 2 - steps**2 / 6)[is_fine])
    assert len(errors) > 500 and np.mean(errors) == pytest.approx(0.5**2, 0.3)


def with_lone_rows():
    frame = clinics(600).assign(clinic=np.arange(600) % 2)
    return frame.assign(ill=frame.ill.mask(frame.clinic == 0, "no").mask(frame.index < 6, "yes"))


@pytest.mark.parametrize("least", [0, 5])
def test_no_reply_depends_on_where_the_few_rows_of_a_class_lie(tmp_path, least):
    done = grow(with_lone_rows(), tmp_path, **{"min-category-rows": least})
    data = done.job.federation.data
    x, own = data.dataset.x_train.copy(), data.clients[0].shard.train
    lone = own[data.dataset.y_train[own] == 1]
    assert 0 < len(lone) < 5
    x[lone] = x[data.clients[1].shard.train[: len(lone)]]
    host = harness.host_of(
        done.job.settings, replace(data, dataset=replace(data.dataset, x_train=x))
    )
    is_same = []
    for request, (sent, _) in done.exchanges[:-1]:
        (reply,) = host.answer(replace(request, work={0: Work.TRAIN}))
        is_loss = reply.metrics["train_loss"] == sent.metrics["train_loss"]
        is_same.append(is_loss and np.array_equal(reply.update, sent.update))
    assert np.mean(is_same) == 1 if least else np.mean(is_same) < 0.2


def test_rows_that_are_left_out_keep_their_class_as_likely(tmp_path):
    """The first site has 12 of the class, and each of the others has 4."""
    rows = np.arange(500)
    is_ill = (rows < 20) | ((rows % 5 == 0) & (rows < 60))
    frame = clinics(500).assign(clinic=rows % 5, ill=1 * is_ill)
    done = grow(frame, tmp_path)
    table, dataset = done.server.model, done.job.federation.data.dataset
    train = Rows(dataset, "train", np.arange(len(dataset.y_train)), table.design)
    chances = 1 / (1 + np.exp(-train.margins(table.of(done.server.model_to_save))))
    assert chances.mean() == pytest.approx(dataset.y_train.mean(), 0.2)
    ill = [
        dataset.y_train[own.shard.train].sum() for own in done.job.federation.data.clients.values()
    ]
    assert f"the columns of {sum(ill[1:])} training rows" in table.warnings[-1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [4, 7, 23, 200])
def test_every_value_of_the_coarse_table_is_shared(tmp_path, target, count):
    frame = clinics(400).assign(rare=lambda own: 2.5 * (own.index % 70 == 1))
    frame = frame.assign(age=frame.age.mask(frame.index == 2, 10**6))
    config = written(frame, tmp_path, target) | {"accept-differences": "all"}
    dataset = harness.simulated(parse_settings(config)).data.dataset
    raw, targets = dataset.raw("train", np.arange(count))
    table = disclosure.coarse_table(raw, targets, Features(dataset.schema), 5)
    assert len(table.raw) == {4: 0, 200: 200}.get(count, len(table.raw))
    for values in (*table.raw.T, table.targets):
        assert (np.unique(values, return_counts=True)[1] >= 5).all()
    assert not (table.raw > 100).any()
    if target == "cost" and count > 4:
        assert table.targets.mean() == pytest.approx(targets.mean(), 1e-3)


def test_the_noise_is_secret_and_asking_again_repeats_it(tmp_path):
    done = grow(common_values(), tmp_path, **{"num-server-rounds": 4})
    *_, (model, rows, _, _) = sent_sums(done)
    terms, features = np.ones((2, 1, len(rows))), model.features
    nudged = rows.raw() + np.float32(1e-3) * (np.arange(len(rows)) == 0)[:, None]
    tables = (
        disclosure.coarse_table(raw, rows.targets, features, 5)
        for raw in (rows.raw(), rows.raw(), nudged)
    )
    first, again, other = (
        disclosure.perturbed_sums(model, rows.binned(model.bins), terms, 5, each.secret)
        for each in tables
    )
    assert (first == again).all() and (first != other)[first != 0].all()


def test_whoever_knows_a_sites_rows_still_cannot_compute_its_noise(tmp_path, monkeypatch):
    done = grow(common_values(), tmp_path, **{"num-server-rounds": 4})
    request, (simulated, *_) = done.exchanges[3]
    settings, data = done.job.settings.pick(HostSettings), done.job.federation.data
    request = replace(request, work={0: Work.TRAIN})

    def sent(home):
        monkeypatch.setenv("FEDMOO_HOME", str(tmp_path / home))
        (reply,) = TableHost(settings, data, [], files=ModelFiles("a", "trees")).answer(request)
        return reply.update.tobytes()

    assert sent("one") == sent("one")
    assert (tmp_path / "one" / "noise-key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "file").touch()
    found = [simulated.update.tobytes(), *map(sent, ["one", "two", "file", "file"])]
    assert len(set(found)) == len(found)


def test_a_sites_noise_does_not_show_that_two_requests_have_the_same_sums(tmp_path):
    *_, (model, rows, _, _) = sent_sums(grow(common_values(), tmp_path, **{"num-server-rounds": 4}))
    coarse, terms = rows.coarsened(5), np.ones((2, 1, len(rows)))
    first, again, other = (
        coarse.split_sums(replace(model, history=history), terms, 5, b"secret")
        for history in (b"one", b"one", b"two")
    )
    assert (first == again).all() and (first != other)[first != 0].all()
