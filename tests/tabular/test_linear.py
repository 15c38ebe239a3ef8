"""`model=linear` against statsmodels."""

import harness
import numpy as np
import pytest
import statsmodels.api as sm
from clinics import clinics, written
from sklearn.linear_model import LogisticRegression

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.report.coefficients import coefficient_sections
from fedmoo_app.report.stored import Run
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages.tables import TableFitting
from fedmoo_app.tabular.boosting import Losses
from fedmoo_app.tabular.linear import LinearLosses

TERMS = ["age", "dose", "dose=(missing)", "ward=a", "ward=c"]
ORACLES = {"ill": sm.Logit, "grade": sm.MNLogit, "cost": sm.OLS}


def fit(config, tamper=None, **keys):
    done = harness.run(parse_settings(config | {"model": "linear"} | keys), tamper=tamper)
    done.fitted = done.server.stages.get(TableFitting).summary_fields()["fitted"]
    done.warnings = " ".join(done.server.model.warnings)
    return done


def listed(done, field):
    return np.array([getattr(each, field) for each in done.fitted.coefficients], float)


def pooled(done, terms=TERMS):
    table = done.job.federation.data.dataset
    x = np.where(np.isnan(table.x_train), table.mean, table.x_train).astype(float)
    return sm.add_constant(x[:, list(map(table.feature_names.index, terms))]), table.y_train


@pytest.mark.parametrize(
    ("target", "is_masked"), [("ill", False), ("grade", False), ("cost", False), ("ill", True)]
)
def test_it_equals_the_pooled_fit_with_its_errors_and_intervals(tmp_path, target, is_masked):
    done = fit(written(clinics(), tmp_path, target) | {"secure-aggregation": is_masked})
    x, y = pooled(done)
    oracle = ORACLES[target](y.astype(float).ravel(), x).fit(disp=0)
    assert done.server.stop_reason == "converged" and not done.warnings
    assert [each.term for each in done.fitted.coefficients][1:6] == TERMS
    assert done.fitted.coefficients[4].reference == "b"
    for field, due in (("estimate", "params"), ("standard_error", "bse"), ("p_value", "pvalues")):
        np.testing.assert_allclose(listed(done, field), getattr(oracle, due).T.ravel(), 1e-7, 1e-8)
    np.testing.assert_allclose(listed(done, "interval"), oracle.conf_int().reshape(-1, 2), 1e-6)


def test_the_report_has_the_odds_of_the_positive_class(tmp_path):
    config = written(clinics(), tmp_path)
    usual, other = fit(config), fit(config | {"positive-class": "no"})
    np.testing.assert_allclose(listed(other, "estimate"), -listed(usual, "estimate"))
    (section,) = coefficient_sections(Run("", usual, None, []))
    age, table = usual.fitted.coefficients[1], section.parts[1]
    row = dict(zip(table.columns, table.rows[1], strict=True))
    assert "'yes' against 'no'" in section.parts[0].text and row["term"] == "age"
    due = np.exp([age.estimate, *age.interval])
    np.testing.assert_allclose([row["odds ratio"], row["95% from"], row["95% to"]], due)


def test_a_collinear_column_is_named_and_left_out(tmp_path):
    done = fit(written(clinics().assign(months=lambda own: 12 * own.age + 3), tmp_path))
    assert '"months" follows from "age"' in done.warnings
    assert done.fitted.coefficients[-1].problem == "collinear"
    oracle = sm.Logit(*pooled(done)[::-1]).fit(disp=0)
    np.testing.assert_allclose(listed(done, "standard_error")[:-1], oracle.bse, 1e-6)


def test_a_separating_category_is_named_and_the_other_terms_keep_their_intervals(tmp_path):
    frame = clinics()
    frame.loc[frame.index[frame.ill == "yes"][:30], "ward"] = "d"
    done = fit(written(frame, tmp_path))
    assert 'separated by "ward=d":' in done.warnings and done.server.stop_reason == "converged"
    assert [each.problem for each in done.fitted.coefficients] == [""] * 6 + ["separation"]
    x, y = pooled(done, [*TERMS, "ward=d"])
    oracle = sm.Logit(y[x[:, -1] == 0], x[x[:, -1] == 0, :-1]).fit(disp=0)
    np.testing.assert_allclose(listed(done, "estimate")[:-1], oracle.params, 1e-5)
    np.testing.assert_allclose(listed(done, "standard_error")[:-1], oracle.bse, 1e-4)


def test_complete_separation_ends_with_a_warning_and_a_penalty_mends_it(tmp_path):
    frame = clinics(300).assign(ill=lambda own: np.where(own.age > 50, "yes", "no"))
    config = written(frame, tmp_path) | {"keep-columns": "age"}
    assert 'separated by "age"' in fit(config).warnings
    mended = fit(config | {"lambda": 0.1})
    assert not mended.warnings and "penalty" in mended.fitted.without_intervals


def test_lambda_and_priorities_give_the_penalised_and_weighted_fit(tmp_path):
    keys = {"lambda": 0.5, "criteria": "l2:0.01", "priorities": "3/1/1/1"}
    done = fit(written(clinics(), tmp_path) | keys)
    (x, y), data = pooled(done), done.job.federation.data
    weights = np.where(np.isin(np.arange(len(y)), data.clients[0].shard.train), 3.0, 1.0)
    std = data.dataset.std[list(map(data.dataset.feature_names.index, TERMS))]
    oracle = LogisticRegression(C=1 / (0.02 * weights.sum()), solver="newton-cholesky", tol=1e-12)
    oracle.fit(x[:, 1:] / std, y, weights)
    np.testing.assert_allclose(listed(done, "estimate")[1:], oracle.coef_[0] / std, 1e-4)


def test_a_client_that_fails_in_the_last_rounds_is_waited_for(tmp_path):
    config = written(clinics(), tmp_path)

    def silent(request, reply):
        return None if reply.client == 2 and 3 <= request.server_round <= 9 else reply

    np.testing.assert_allclose(
        listed(fit(config, silent), "estimate"), listed(fit(config), "estimate")
    )


def test_a_budget_too_small_for_the_hessian_fits_by_gradients_alone(tmp_path):
    noise = {f"x{n}": np.random.default_rng(n).normal(size=1200).round(2) for n in range(60)}
    done = fit(written(clinics().assign(**noise), tmp_path) | {"budget-mb": 0.2})
    oracle = sm.Logit(*pooled(done, [*TERMS, *noise])[::-1]).fit(disp=0)
    assert done.ledger.total_bytes <= 200_000 and "Hessian" in done.fitted.without_intervals
    assert (abs(listed(done, "estimate") - oracle.params) < 0.02 * oracle.bse).all()


def with_a_lone_row(kind):
    """Twelve rows of the first clinic stand out in this way, and one of the second."""
    frame = clinics(400).assign(clinic=np.repeat(list("abcd"), 100), dose=lambda own: own.age % 7)
    is_odd = frame.index.isin([*range(12), 103])
    is_old = frame.age > 50
    return frame.assign(
        **{
            "category": {"ward": np.where(is_odd, "d", frame.ward)},
            "reference": {"ward": np.where(is_odd | (frame.clinic > "b"), "a", "b")},
            "gap": {"dose": frame.dose.mask(is_odd)},
            "number": {"dose": 2.5 * is_odd},
            "difference": {"one": 1 * is_old, "other": 1 * (is_old ^ is_odd)},
            "class": {"ill": np.where(is_odd | (is_old & (frame.clinic > "b")), "yes", "no")},
        }[kind]
    )


def shown(frame, folder, least):
    """The rows of the second clinic that its first Hessian and gradient give away exactly."""
    keys = {"model": "trees-or-linear", "validation-fraction": 0, "num-server-rounds": 1}
    config = written(frame, folder) | keys | {"accept-differences": "all"}
    done = harness.run(parse_settings(config | {"min-category-rows": least}))
    data, design = done.job.federation.data, done.server.model.design
    raw, y = data.dataset.raw("train", data.clients[1].shard.train)
    x, side, head = design.matrix(raw), design.size, len(Losses._fields + LinearLosses._fields) + 1
    reply = done.exchanges[0][1][1]
    sums = reply.update[: 8 * (head + side * (side + 3) // 2)].copy().view("<f8")[head:]
    gram = np.zeros((side, side))
    gram[np.triu_indices(side)] = 4 * sums[side:]
    gram += np.triu(gram, 1).T
    # With the sum over the positive rows, which the gradient at zero tells.
    known = np.column_stack([gram, gram[0] / 2 - sums[:side]])
    combinations = np.linalg.pinv(both := np.column_stack([x, y]), 1e-9)
    # Some combination of the columns is 1 for such a row, and 0 for all others.
    is_lone = np.diag(both @ combinations) > 1 - 1e-6
    return np.flatnonzero(is_lone & (abs((known @ combinations).T - x).max(axis=1) < 1e-4))


@pytest.mark.parametrize("kind", ["category", "reference", "gap", "number", "difference", "class"])
def test_beside_trees_no_lone_row_can_be_read_from_the_sums(tmp_path, kind):
    frame = with_a_lone_row(kind)
    assert len(shown(frame, tmp_path, 0)) == 1 and not len(shown(frame, tmp_path, 5))


def test_an_exact_fit_that_would_show_a_row_needs_masks(tmp_path):
    config = written(with_a_lone_row("category"), tmp_path)
    with pytest.raises(FedmooError, match=r"client 'b'.*column \"ward\".*secure-aggregation=true"):
        fit(config | {"min-category-rows": 5})
    masked = fit(config | {"min-category-rows": 5, "secure-aggregation": True})
    np.testing.assert_allclose(listed(masked, "estimate"), listed(fit(config), "estimate"), 1e-6)


def test_the_minimum_changes_nothing_where_no_row_stands_out(tmp_path):
    config = written(clinics(), tmp_path)
    assert fit(config | {"min-category-rows": 5}).fitted == fit(config).fitted


def test_small_sites_keep_their_hessians_and_a_lone_validation_row_to_themselves(tmp_path):
    noise = {f"x{n}": np.random.default_rng(n).normal(size=600).round(2) for n in range(8)}
    frame = clinics(600).assign(**noise, clinic=np.arange(600) % 30)
    config = written(frame, tmp_path, "cost") | {"model": "trees-or-linear"}
    config |= {"subject-column": "none", "num-server-rounds": 10, "drop-columns": "ill,grade,ward"}
    exact, own = (harness.run(parse_settings(config | {"min-category-rows": n})) for n in (0, 5))
    due, linear = (each.server.state()["table"]["linear"] for each in (exact, own))
    assert not np.triu(linear["hessian"], 1).any()
    assert linear["losses"][0] == sum(
        len(each.shard.train) + len(each.shard.validation) - 5
        for each in own.job.federation.data.clients.values()
    )
    assert linear["losses"][-1] < 1.15 * due["losses"][-1]
