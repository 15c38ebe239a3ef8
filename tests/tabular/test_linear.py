"""`model=linear` against statsmodels."""

import harness
import numpy as np
import pytest
import statsmodels.api as sm
from clinics import clinics, written
from sklearn.linear_model import LogisticRegression

from fedmoo_app.report.coefficients import coefficient_sections
from fedmoo_app.report.stored import Run
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages.tables import TableFitting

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
