"""A linear fit's coefficients in the columns' own units, their intervals, and its warnings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedmoo_app.base.text import listed
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.records.fitted import Coefficient
from fedmoo_app.tabular.features import Doubles
from fedmoo_app.tabular.linear import Design, LinearFit, LinearLosses

INTERCEPT = "(intercept)"
# The summary lists no more, and the model's file has them all.
_MOST_LISTED = 20_000


class Inference:
    """`positive` is the class, of two, whose log-odds the coefficients are to be of."""

    def __init__(
        self, design: Design, fit: LinearFit, coefficients: Doubles, positive: int
    ) -> None:
        self._design, self._fit, self._coefficients = design, fit, coefficients
        self._losses, features = LinearLosses(*fit.losses), design.features
        self._terms = [INTERCEPT, *(features.names[place] for place in design.used)]
        self._is_collinear = (
            fit.is_collinear if fit.has_hessian else np.zeros(design.shape[1], bool)
        )
        self._freedom = self._losses.rows - np.count_nonzero(~self._is_collinear)
        classes, count = features.schema.class_names, design.shape[0]
        self._outcomes = features.schema.target_names or tuple(f"y{n}" for n in range(count))
        self._scale: Doubles = np.ones(count)
        self._reference_class: str | None = None
        if features.is_regression:
            self._scale = features.target_scaling[1]
        elif design.is_multinomial:
            self._outcomes, self._reference_class = classes[1:], classes[0]
        else:
            self._outcomes, self._reference_class = (classes[positive],), classes[1 - positive]
            self._scale *= 1 if positive else -1

    def fields(self) -> dict[str, Any]:
        """Those of `Fitted`."""
        return {
            "rows": round(self._losses.rows),
            "reference_class": self._reference_class,
            "coefficients": list(self._listed()) if self._design.size <= _MOST_LISTED else [],
            "without_intervals": self._why_no_intervals(),
        }

    def warnings(self) -> Iterator[str]:
        fit, terms = self._fit, [f'"{term}"' for term in self._terms]
        collinear = [
            f"{terms[term]} follows from {listed([terms[n] for n in others], 3)}"
            if others
            else f"{terms[term]} is constant"
            for term, others in fit.collinear_terms()
        ]
        if collinear:
            yield (
                "Collinear columns have no effect of their own to estimate, so the model leaves "
                f"out the later ones: {'; '.join(collinear[:4])}"
                f"{f'; and {len(collinear) - 4} more' * (len(collinear) > 4)}. Choose which to "
                "keep with drop-columns."
            )
        if fit.outcome == "separated":
            names = [terms[n] for n in np.flatnonzero(self._separating().any(axis=0)) if n]
            yield (
                f"The classes are separated by {listed(names or terms[:1], 5)}: some rows are "
                "predicted with certainty, so those coefficients have no finite estimate and no "
                "interval. Merge rare categories, drop those columns, or set lambda=0.1 for a "
                "ridge penalty."
            )
        elif not (fit.outcome == "converged" or fit.prior):
            yield (
                "The linear model has not converged, so it differs from the pooled fit. Resume "
                "with more rounds or a larger budget."
            )
        if fit.waits and not fit.prior:
            yield "A client was away in the last rounds, so the fit leaves out its rows."

    def _why_no_intervals(self) -> str:
        fit, losses = self._fit, self._losses
        reasons = {
            "the fit has a prior, as it competed with trees; model=linear has none": fit.prior,
            "lambda's penalty shrinks them": fit.is_penalised,
            "the Hessian is too large for the budget or for the server": not fit.has_hessian,
            "objectives or priorities weight the rows": losses.weighted_rows,
            "the fit has not converged": fit.outcome not in ("converged", "separated"),
            "there are no more rows than terms": self._freedom <= 0,
            "a site withholds its squared errors (scores)": self._design.features.is_regression
            and losses.scored_rows < losses.rows,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def _separating(self) -> np.ndarray:
        """Outcomes x terms. These coefficients would go on growing."""
        design, fit = self._design, self._fit
        if fit.outcome != "separated":
            return np.zeros(design.shape, bool)
        steps = fit.direction.reshape(design.shape)
        is_moving = abs(steps * design.units) > 0.01
        is_moving[:, 0] = abs(steps @ design.to_own_units()[0]) > 0.01
        return is_moving

    def _errors(self) -> Doubles:
        design, fit, own_units = self._design, self._fit, self._design.to_own_units()
        covariance, (count, terms) = fit.covariance(design), design.shape
        starts = terms * np.arange(count) * design.is_multinomial
        blocks = (covariance[start : start + terms, start : start + terms] for start in starts)
        variances = np.array([((own_units @ block) * own_units).sum(axis=1) for block in blocks])
        if design.features.is_regression:
            variances *= fit.squared_gradients[:, None] / self._freedom
        return np.asarray(np.sqrt(variances.clip(0)) * abs(self._scale[:, None]))

    def _listed(self) -> Iterator[Coefficient]:
        from scipy.stats import norm, t

        design, features, separating = self._design, self._design.features, self._separating()
        estimates = self._coefficients.reshape(design.shape) @ design.to_own_units().T
        estimates *= self._scale[:, None]
        if features.is_regression:
            estimates[:, 0] += features.target_scaling[0]
        errors = np.zeros(design.shape) if self._why_no_intervals() else self._errors()
        law = t(max(1, self._freedom)) if features.is_regression else norm()
        reach, p_values = law.ppf(0.975) * errors, 2 * law.sf(abs(estimates) / errors.clip(1e-150))
        for at in np.ndindex(design.shape):
            name, estimate = self._terms[at[1]], float(estimates[at])
            fields: dict[str, Any] = {"estimate": estimate}
            if "=" in name and (reference := design.references.get(column_of(name))) is not None:
                fields["reference"] = features.names[reference].partition("=")[2]
            if self._is_collinear[at[1]]:
                fields |= {"estimate": None, "problem": "collinear"}
            elif separating[at]:
                fields["problem"] = "separation"
            elif errors[at] > 0:
                fields["interval"] = estimate - reach[at], estimate + reach[at]
                fields |= {"standard_error": errors[at], "p_value": p_values[at]}
            yield Coefficient(term=name, outcome=self._outcomes[at[0]], **fields)
