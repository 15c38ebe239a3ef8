"""A table's model as a torch module, which is how it is saved, and its trees in XGBoost's format.

Like a network, the module takes standardised rows whose gaps are filled. It also keeps its history,
from which `init-from` goes on.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedmoo_app.tabular import TREES
from fedmoo_app.tabular.features import Features
from fedmoo_app.tabular.forest import NO_CUT, UNIT, Forest
from fedmoo_app.tabular.history import Derivatives, Kind, Model, record
from fedmoo_app.tabular.linear import Design

HISTORY = "history"
_TREES_AT_ONCE = 32


class Linear(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        _register(self, state, ("weight", "bias"))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class Trees(nn.Module):
    """A row goes from a node to `left` + 1 if its `feature` is above the `threshold`, and else to
    `left`. A leaf is its own `left`, and adds its `value` to its tree's output.
    """

    # By node. A gap goes right where `gaps_right`.
    feature: Tensor
    threshold: Tensor
    gaps_right: Tensor
    left: Tensor
    value: Tensor
    hessian: Tensor
    # By tree, from the shallowest to the deepest.
    root: Tensor
    depth: Tensor
    output: Tensor
    # By feature: the indicator of its gaps, and the value above which that is set.
    gap_flag: Tensor
    gap_level: Tensor
    # By output.
    bias: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        _register(self, state, ("value", "bias"))
        self._depths: list[int] = self.depth.tolist()

    def forward(self, x: Tensor) -> Tensor:
        is_gap, far = x[:, self.gap_flag] > self.gap_level, torch.finfo(x.dtype).max
        x = x.clamp(-far / 2, far / 2)
        both = torch.cat([x.masked_fill(is_gap, -far), x.masked_fill(is_gap, far)], dim=1)
        column, total = self.feature + self.gaps_right * x.shape[1], 0 * x[:, :1] + self.bias
        for start in range(0, len(self._depths), _TREES_AT_ONCE):
            own = slice(start, start + _TREES_AT_ONCE)
            node = self.root[own].expand(x.shape[0], -1)
            for _ in range(max(self._depths[own])):
                node = self.left[node] + (both.gather(1, column[node]) > self.threshold[node])
            outputs = nn.functional.one_hot(self.output[own], len(self.bias))
            total = total + self.value[node] @ outputs.to(x.dtype)
        return total


def _register(module: nn.Module, state: Mapping[str, Tensor], parameters: tuple[str, ...]) -> None:
    for name in (*type(module).__annotations__, HISTORY):
        if name in parameters:
            module.register_parameter(name, nn.Parameter(state[name]))
        else:
            module.register_buffer(name, state[name])


def module_of(kind: str, state: Mapping[str, Tensor]) -> nn.Module:
    """Raises KeyError if a tensor is missing."""
    return (Trees if kind == TREES else Linear)(state).eval()


def state_of(model: Model) -> dict[str, Tensor]:
    arrays = _of_trees(model) if model.kind == TREES else _of_coefficients(model)
    return {name: torch.tensor(values) for name, values in arrays.items()}


def _of_coefficients(model: Model) -> dict[str, NDArray[Any]]:
    design, features = Design(model.features), model.features
    terms = features.as_task_outputs(design.by_output(model.coefficients)).T
    weight = np.zeros((len(terms), features.count), np.float32)
    weight[:, design.used] = terms[:, 1:]
    history = record(Kind.COEFFICIENTS, model.coefficients, [Derivatives.NONE])
    return {"weight": weight, "bias": terms[:, 0].copy(), HISTORY: np.frombuffer(history, np.uint8)}


def _of_trees(model: Model) -> dict[str, NDArray[Any]]:
    forest, features, nodes = model.forest, model.features, effective_nodes(model.forest)
    assert model.bins is not None
    places = np.full(len(forest), -1)
    places[nodes] = np.arange(len(nodes))
    feature, shift, cut, left = forest.tests[nodes].T
    is_split = (cut != NO_CUT) & (places[left] >= 0)
    starts = model.bins.cut_counts.cumsum() - model.bins.cut_counts
    threshold = np.full(len(nodes), np.finfo(np.float32).max, np.float32)
    threshold[is_split] = np.concatenate(model.bins.cuts)[
        (starts[feature] + cut + shift - 1)[is_split]
    ]
    trees = forest.trees_of(nodes)
    root, depth, output = trees[np.argsort(trees[:, 1], stable=True)].T
    width, has_gaps = len(features.schema.class_names) or features.outputs, features.gap_flags >= 0
    bias = np.zeros(width, np.float32)
    unsplit = np.setdiff1d(forest.roots, nodes)
    np.add.at(bias[-features.outputs :], forest.outputs[unsplit], forest.values[unsplit] * UNIT)
    return {
        "feature": feature * is_split,
        "threshold": threshold,
        "gaps_right": shift * is_split,
        "left": np.where(is_split, places[left], places[nodes]),
        "value": (forest.along_paths(forest.values, nodes)[nodes] * UNIT).astype(np.float32),
        "hessian": forest.hessians[nodes].astype(np.float32),
        "root": places[root],
        "depth": depth.copy(),
        "output": output + width - features.outputs,
        "gap_flag": features.gap_flags.clip(0),
        "gap_level": np.where(has_gaps, features.halfway[features.gap_flags], np.float32("inf")),
        "bias": bias,
        HISTORY: np.frombuffer(model.history, np.uint8),
    }


def effective_nodes(forest: Forest) -> NDArray[np.int64]:
    """Those of the splits that have a value at or below them."""
    has_value, is_split = forest.values != 0, np.zeros(len(forest), bool)
    for depth in range(forest.depths.max(initial=0), 0, -1):
        parents = forest.parents[has_value & (forest.depths == depth)]
        has_value[parents] = is_split[parents] = True
    return np.flatnonzero(is_split[forest.parents])


def as_xgboost(module: Trees, features: Features) -> bytes:
    """XGBoost's JSON model. It takes the features unscaled, with NaN for a gap among numbers, and
    answers with probabilities or in the targets' own units.
    """
    own = {name: each.detach().numpy() for name, each in module.state_dict().items()}
    feature, count = own["feature"], features.outputs
    skipped = len(own["bias"]) - count
    shift, scale = features.target_scaling if features.is_regression else (0, np.ones(count))
    conditions = _raw_thresholds(own["threshold"], features.mean[feature], features.std[feature])
    # Without an indicator of its gaps, a feature's gap is its mean.
    is_left = np.where(
        features.gap_flags[feature] >= 0, own["gaps_right"] == 0, own["threshold"] >= 0
    )
    trees = [
        _tree([value], [0], [False], [1.0], [-1], features.count)
        for value in (shift + scale * own["bias"][skipped:]).tolist()
    ]
    outputs = (own["output"] - skipped).tolist()
    for root, output in zip(own["root"].tolist(), outputs, strict=True):
        nodes, lefts = [root], []
        for node in nodes:
            left = int(own["left"][node])
            lefts.append(-1 if left == node else len(nodes))
            nodes += [] if left == node else [left, left + 1]
        values = np.where(
            np.array(lefts) < 0, scale[output] * own["value"][nodes], conditions[nodes]
        )
        tests = values.tolist(), feature[nodes].tolist(), is_left[nodes].tolist()
        trees.append(_tree(*tests, own["hessian"][nodes].tolist(), lefts, features.count))
    objective: dict[str, Any] = {
        "name": "reg:squarederror",
        "reg_loss_param": {"scale_pos_weight": "1"},
    }
    if not features.is_regression:
        objective |= {"name": "binary:logistic"}
    if is_multiclass := count > 1 and not features.is_regression:
        objective = {
            "name": "multi:softprob",
            "softmax_multiclass_param": {"num_class": str(count)},
        }
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": [0, len(trees)],
        "tree_info": [*range(count), *outputs],
        "trees": [tree | {"id": number} for number, tree in enumerate(trees)],
    }
    learner = {
        # XGBoost's own feature names may not have brackets or "<", which categories often do.
        "attributes": {
            "features": json.dumps(features.names),
            "classes": json.dumps(features.schema.class_names),
        },
        "feature_names": [],
        "feature_types": [],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": "0.5" if skipped else "0",
            "boost_from_average": "0",
            "num_class": str(count * is_multiclass),
            "num_feature": str(features.count),
            "num_target": str(1 if is_multiclass else count),
        },
        "objective": objective,
    }
    return json.dumps({"learner": learner, "version": [2, 1, 0]}, separators=(",", ":")).encode()


def _tree(
    values: list[float],
    features: list[int],
    is_left: list[bool],
    hessians: list[float],
    lefts: list[int],
    width: int,
) -> dict[str, Any]:
    parents, values = [2**31 - 1] * len(lefts), [float(f"{each:.9g}") for each in values]
    for node, left in enumerate(lefts):
        if left >= 0:
            parents[left] = parents[left + 1] = node
    sizes = {"num_deleted": 0, "num_feature": width, "num_nodes": len(lefts), "size_leaf_vector": 1}
    return {
        "tree_param": {name: str(size) for name, size in sizes.items()},
        "left_children": lefts,
        "right_children": [left + (left >= 0) for left in lefts],
        "parents": parents,
        "split_indices": features,
        "split_conditions": values,
        "split_type": [0] * len(lefts),
        "default_left": list(map(int, is_left)),
        "base_weights": [0.0] * len(lefts),
        "loss_changes": [0.0] * len(lefts),
        "sum_hessian": [float(f"{each:.5g}") for each in hessians],
        **{f"categories{end}": [] for end in ("", "_nodes", "_segments", "_sizes")},
    }


def _raw_thresholds(
    thresholds: NDArray[np.float32], mean: NDArray[Any], std: NDArray[Any]
) -> NDArray[np.float32]:
    """The least float32 that standardises to above each, by bisection over all of them."""

    def as_floats(ranks: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.where(ranks < 0, 2**31 - ranks, ranks).astype(np.uint32).view(np.float32)

    high = np.full(len(thresholds), int(np.finfo(np.float32).max.view(np.uint32)))
    low, mean, std = -high, mean.astype(np.float32), std.astype(np.float32)
    with np.errstate(over="ignore"):
        for _ in range(32):
            middle = (low + high) // 2
            is_above = (as_floats(middle) - mean) / std > thresholds
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return as_floats(high)
