"""How far a network is off on families that it has not seen, where plans are made."""

from collections import defaultdict

import numpy as np
from evidence import earlier_points, job_of, stored_traits
from sklearn.linear_model import GammaRegressor

from fedmoo_app.settings import DEFAULTS
from fedmoo_app.surrogate.designs import Designs, design_values
from fedmoo_app.surrogate.paper.evaluation import INTERVAL, kept_errors
from fedmoo_app.surrogate.predictor import stretched, to_badness, unstretched
from fedmoo_app.surrogate.probe.network import error_scale
from fedmoo_app.surrogate.probe.outside import Outside
from fedmoo_app.surrogate.probe.predictors import SmoothedNetwork


def held_out_errors(network, examples):
    """By the field of a NetworkFile, and then by that of its Errors.

    A whole run's scores are not yet scaled, and have their `Network.error_columns` beside them.
    """
    scores, losses = network.members(examples.columns, examples.floor)
    predicted = stretched(scores).mean(axis=0)
    score = stretched(examples.score) - predicted
    loss = np.log(examples.loss) - np.log(losses).mean(axis=0)
    # Of each run near a plan, the average that the network would have chosen.
    last = np.flatnonzero(examples.is_last & examples.is_near_a_plan)
    last = last[np.argsort(-predicted[last], kind="stable")]
    planned = last[np.unique(examples.run[last], return_index=True)[1]]
    plain = examples.is_last & examples.is_plain & ~examples.is_averaged
    full = {examples.job[row]: score[row] for row in np.flatnonzero(plain & examples.is_full)}
    kept = [
        (score[row] - full[job]) / error_scale(unstretched(predicted[row]))
        for row in planned
        if (job := examples.job[row]) in full
    ]
    badness = to_badness("accuracy", examples.score) - to_badness(
        "accuracy", unstretched(predicted)
    )
    count_kept = [
        error
        for grid in grids(network, set(examples.job))
        for error in kept_errors(grid["accuracy"], grid["predicted accuracy"])
    ]
    scored = np.column_stack([score, network.error_columns(examples.columns, stretched(scores))])
    has_classes = examples.floor[planned] > 0
    return {
        "error_weights": {"score": scored[planned]},
        **{
            field: {"score": scored[rows], "log_loss": loss[rows], "kept": kept}
            for field, rows in (
                ("errors", planned[has_classes & examples.is_planned_unseen[planned]]),
                # Too few of these were planned unseen.
                ("regression_errors", planned[~has_classes]),
            )
        },
        "count_errors": {"score": badness[plain], "log_loss": loss[plain], "kept": count_kept},
    }


def errors_of(residuals):
    def pooled(field, name):
        return np.concatenate([each[field][name] for each in residuals])

    weights = error_weights(pooled("error_weights", "score"))

    def ends(field, name):
        errors = pooled(field, name)
        if errors.ndim > 1:
            errors = errors[:, 0] / np.exp(errors[:, 1:] @ weights)
        low, high = np.quantile(errors, INTERVAL) if len(errors) else (0, 0)
        return round(min(low, 0), 4), round(max(high, 0), 4)

    found = {field: {name: ends(field, name) for name in by} for field, by in residuals[0].items()}
    return found | {"error_weights": weights.tolist()}


def error_weights(scored):
    """By a regression of the errors' sizes. The plain network has no runs near a whole plan."""
    if not len(scored):
        return np.zeros(3)
    sizes = np.abs(scored[:, 0]).clip(min=1e-4)
    return GammaRegressor(alpha=0).fit(scored[:, 1:], sizes).coef_.round(3)


def measured_grids(jobs):
    """Of each of these jobs with several measured pairs: its name, and its points by pair."""
    found = defaultdict(lambda: defaultdict(list))
    for point in earlier_points():
        found[job_of(point)[0]][point["n_ac"], point["n_sc"]].append(point)
    for job, by_pair in found.items():
        if job in jobs and len(by_pair) > 1:
            yield job, {pair: by_pair[pair] for pair in sorted(by_pair, key=lambda p: (sum(p), p))}


def grids(network, jobs):
    """The saved models' scores of those pairs, cheapest first, beside a plan's predictions."""
    traits = stored_traits()
    for job, by_pair in measured_grids(jobs):
        config = DEFAULTS | next(iter(by_pair.values()))[0]["settings"]
        values = design_values(config, traits[job]) | {"down_bits": 32, "up_bits": 32}
        predictor = SmoothedNetwork(network, traits[job], values, Outside())
        n_ac, n_sc = np.array(list(by_pair), float).T
        forecast = predictor.predict(traits[job], Designs.of(**values, n_ac=n_ac, n_sc=n_sc))
        grid = {"job": job, "cost": 50 * (n_ac + n_sc) / traits[job].clients}
        for target, predicted in (("loss", forecast.loss), ("accuracy", forecast.score)):
            means = [np.mean([p["test"][target] for p in points]) for points in by_pair.values()]
            grid[target] = np.array(means)
            grid[f"predicted {target}"] = predicted
        yield grid
