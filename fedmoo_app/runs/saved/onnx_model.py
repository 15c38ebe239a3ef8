"""`model.onnx`: a graph from raw inputs to features, the model's own, and one to the answers.

`_features` and `_standardised` make the module's inputs, `_network` makes logits or values of them,
and `_add_answers` applies the task.
"""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnxscript import opset20
from torch import Tensor, nn

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.inputs import UNIT_RATIO, pixel_level
from fedmoo_app.data.lazy import NamedArrays, Raw
from fedmoo_app.data.prediction.preprocessing import LARGEST_DEVIATIONS, Preprocessing
from fedmoo_app.data.tables import features
from fedmoo_app.records.schema import ID_KINDS, TRIAL_SAMPLES, Input, Schema
from fedmoo_app.runs.saved.onnx_graph import OPSET, Axes, Graph, Value
from fedmoo_app.runs.saved.onnx_table import (
    XGBOOST_FEATURES,
    columns_of,
    fills_gaps,
    table_features,
)
from fedmoo_app.tabular.modules import Linear, Trees
from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.multilabel import Multilabel
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.regression import Regression
from fedmoo_app.tasks.trial import trial_inputs

if TYPE_CHECKING:
    from fedmoo_app.runs.saved.model import SavedModel

_BUILT_IN = (Classification, Multilabel, Regression)
# Of a probability; or of a target's deviation, or else of the largest value.
_TOLERANCE = 1e-3

# The graph's inputs by name, and the same samples as the saved model takes them.
_Trial = tuple[dict[str, np.ndarray], Raw]
_Answers = dict[str, np.ndarray]


def write_onnx(model: "SavedModel", file: Path) -> None:
    """Raises unless the file gives the model's own answers."""
    graph, trials, due = Graph(), [], []
    for number, (given, raw) in enumerate(_trials(model.preprocessing)):
        try:
            due.append(_answers_of(model, raw))
            trials.append(given)
        except Exception:
            # A model may not take every size, such as a single sample after its own `squeeze()`.
            if not number:
                raise
    unscaled, schema = _features(graph, model), model.preprocessing.schema
    if isinstance(model.module, Trees):
        graph.output(XGBOOST_FEATURES, unscaled[0], np.float32, ["N", *schema.input_shape])
    inputs = [_standardised(graph, x, model.preprocessing) for x in unscaled]
    _add_answers(graph, model, _network(graph, model, inputs), due[0])
    names = {"class_names": schema.class_names, "target_names": schema.target_names}
    graph.save(file, {key: json.dumps(each) for key, each in names.items() if each})
    session = _session(file)
    for given, answers in zip(trials, due, strict=True):
        _compare(dict(zip(answers, session.run([*answers], given), strict=True)), answers, model)


def sample_input(schema: Schema) -> tuple[str, type[np.generic], tuple[int, ...]]:
    """The name, the type and one sample's shape of the input, where there is only one."""
    if schema.input_kind == "image":
        return "pixels", np.float32, (*schema.input_shape[1:], schema.input_shape[0])
    if schema.input_kind in ID_KINDS:
        return "token_ids", np.int64, schema.input_shape
    return "samples", np.float32, schema.input_shape


def _features(graph: Graph, model: "SavedModel") -> list[Value]:
    """Unscaled, with their axes in torch's order. Only a table's gaps are NaN."""
    schema = model.preprocessing.schema
    if schema.inputs:
        return [
            _finite(graph, x) if each.dtype == "float32" else x
            for each in schema.inputs
            for x in [graph.input(each.name, each.dtype, _axes(each))]
        ]
    name, dtype, shape = sample_input(schema)
    if not schema.feature_names:
        x = graph.input(name, dtype, ["N", *shape])
        x = _finite(graph, x) if dtype is np.float32 else x
    else:
        x = table_features(graph, model.preprocessing)
        if dtype is np.int64:
            is_broken = graph.op("Greater", x, graph.op("Floor", x))
            x = graph.cast(graph.refusing(x, is_broken, "A token id is no whole number"), dtype)
    if model.highest_id is not None:
        cause = f"The model knows no token id above {model.highest_id}"
        x = graph.refusing(x, graph.op("Greater", x, model.highest_id), cause)
    if schema.input_kind == "image":
        x = graph.op("Transpose", _in_training_unit(graph, x, model), perm=[0, 3, 1, 2])
    return [x]


def _axes(described: Input) -> Axes:
    return [
        None if axis in described.varying else "N" if axis == described.batch_axis else size
        for axis, size in enumerate(described.shape)
    ]


def _finite(graph: Graph, x: Value) -> Value:
    is_bad = graph.op("Or", graph.op("IsNaN", x), graph.op("IsInf", x))
    return graph.refusing(x, is_bad, "The input holds NaN or infinity")


def _in_training_unit(graph: Graph, x: Value, model: "SavedModel") -> Value:
    """As `Preprocessing.check_pixel_range` has it, but whole numbers stand in for bytes."""
    op, mean, std = graph.op, model.preprocessing.mean, model.preprocessing.std
    scaled, level = op("Div", op("Sub", x, mean), std), pixel_level(mean, std)
    squares = op("ReduceMean", op("Mul", scaled, scaled), keepdims=0)
    is_far = op("Greater", squares, np.float32(LARGEST_DEVIATIONS**2))
    peak, least = op("ReduceMax", op("Abs", x), keepdims=0), np.float32(level / UNIT_RATIO)
    is_dark = op("And", op("Greater", peak, np.float32(0)), op("Less", peak, least))
    if level <= 510:
        has_fractions = graph.any(op("Greater", x, op("Floor", x)))
        is_unit = op("LessOrEqual", peak, np.float32(1))
        is_dark = op("And", is_dark, op("Or", has_fractions, is_unit))
    cause = (
        "The pixels are in another unit than those of the training data, which had mean "
        f"{mean.mean():.3g} and deviation {std.mean():.3g}"
    )
    return graph.refusing(x, op("Or", is_far, is_dark), cause)


def _standardised(graph: Graph, x: Value, preprocessing: Preprocessing) -> Value:
    """As `Scaling` does it."""
    schema = preprocessing.schema
    if schema.inputs or schema.input_kind in ID_KINDS:
        return x
    shape = (-1, *[1] * (len(schema.input_shape) - 1))
    x = graph.op("Sub", x, preprocessing.mean.reshape(shape))
    x = graph.op("Div", x, preprocessing.std.reshape(shape))
    return graph.op("Where", graph.op("IsNaN", x), np.float32(0), x) if schema.feature_names else x


def _network(graph: Graph, model: "SavedModel", inputs: Sequence[Value]) -> list[Value]:
    """For a built-in task, N x K float32 logits or standardised targets; else its own answers."""
    if isinstance(module := model.module, Trees):
        return [_ensemble(graph, module, inputs[0])]
    if isinstance(module, Linear):
        weight, bias = (each.detach().numpy() for each in (module.weight, module.bias))
        return [graph.op("Gemm", inputs[0], weight, bias, transB=1)]
    with _quietly(), torch.no_grad():
        program = _traced(model)
        converted = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=OPSET,
            verbose=False,
            custom_translation_table={torch.ops.aten._adaptive_avg_pool3d.default: _average_pool},
        )
    assert converted is not None
    # The trace holds only for these sizes, and ONNX would forget that.
    ranges = {str(symbol): each for symbol, each in program.range_constraints.items()}
    checked = []
    for x, traced in zip(inputs, converted.model.graph.inputs, strict=True):
        for axis, size in enumerate(traced.shape or ()):
            if sizes := ranges.get(str(size)):
                x = _within(graph, x, axis, float(sizes.lower), float(sizes.upper))
        checked.append(x)
    return graph.insert(converted.model, checked)


def _ensemble(graph: Graph, module: Trees, x: Value) -> Value:
    """It compares the same float32 values as the module, so every row reaches the same leaves."""
    own = {name: each.numpy() for name, each in module.state_dict().items()}
    is_gap = graph.op("Greater", graph.op("Gather", x, own["gap_flag"], axis=1), own["gap_level"])
    x = graph.op("Where", is_gap, np.float32("nan"), x)
    # Each output's bias is a tree of one leaf, so that no output is without trees.
    outputs = np.arange(len(own["bias"]))
    left, roots = (np.append(own[name], len(own["left"]) + outputs) for name in ("left", "root"))
    value, output = np.append(own["value"], own["bias"]), np.append(own["output"], outputs)
    feature, threshold, gaps_right = (
        np.pad(own[name], (0, len(outputs))) for name in ("feature", "threshold", "gaps_right")
    )
    is_split, tree = left != np.arange(len(left)), np.zeros_like(left)
    tree[roots] = np.arange(len(roots))
    for _ in range(own["depth"].max(initial=0)):
        tree[left[is_split]] = tree[left[is_split] + 1] = tree[is_split]
    # A tree's nodes are listed together, and numbered from its root.
    nodes, number = np.argsort(tree, stable=True), np.zeros_like(left)
    number[nodes] = np.arange(len(nodes)) - tree[nodes].searchsorted(tree[nodes])
    by_node = {
        "treeids": tree,
        "nodeids": number,
        "modes": np.where(is_split, "BRANCH_LEQ", "LEAF"),
        "featureids": feature,
        "values": threshold * is_split,
        "truenodeids": number[left] * is_split,
        "falsenodeids": number[left + is_split] * is_split,
        "missing_value_tracks_true": (1 - gaps_right) * is_split,
    }
    by_leaf = {"treeids": tree, "nodeids": number, "ids": output[tree], "weights": value}
    leaves = nodes[~is_split[nodes]]
    return graph.ml_op(
        "TreeEnsembleRegressor",
        x,
        n_targets=len(outputs),
        **{f"nodes_{name}": each[nodes].tolist() for name, each in by_node.items()},
        **{f"target_{name}": each[leaves].tolist() for name, each in by_leaf.items()},
    )


def _within(graph: Graph, x: Value, axis: int, least: float, most: float) -> Value:
    """Torch assumes that every size is at least 2. The trials show whether 1 works too."""
    for test, bound, side in ("Less", least, "least"), ("Greater", most, "most"):
        if 2 < bound < 2**62 or (side == "most" and bound == 2):
            size = graph.op("Shape", x, start=axis, end=axis + 1)
            cause = f"Axis {axis} of an input must have a size of at {side} {bound:.0f}"
            x = graph.refusing(x, graph.op(test, size, int(bound)), cause)
    return x


class _Network(nn.Module):
    def __init__(self, model: "SavedModel", names: Sequence[str]) -> None:
        super().__init__()
        self.module, self._names = model.module, names
        self._task, self._dtype = model._task, model._input_dtype

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        task = self._task
        x = NamedTensors(dict(zip(self._names, inputs, strict=True)), 0).cast(self._dtype)
        # Its `forward` splits the batch, which would fix the batch's size.
        if isinstance(self.module, Pretrained):
            outputs = task.read(self.module.outputs(x["0"]))
        else:
            outputs = task.read(x.passed_to(self.module))
        if isinstance(task, BuiltIn) and type(task) in _BUILT_IN:
            outputs = outputs if isinstance(task, Regression) else task.unsquashed(outputs)
            return [outputs.reshape(-1, task.width or task.outputs)]
        answers = [task.predictions(outputs)]
        with contextlib.suppress(FedmooError):
            answers.append(task.probabilities(outputs))
        return answers


def _traced(model: "SavedModel") -> torch.export.ExportedProgram:
    schema = model.preprocessing.schema
    trial = trial_inputs(schema)
    inputs = [torch.as_tensor(trial.plain())] if trial.is_dense else list(trial.values())
    free = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(each) if size in ("N", None)}
        for each in [*map(_axes, schema.inputs)] or [["N"]]
    ]
    arguments = _Network(model, list(trial)).eval(), (inputs,)
    try:
        return torch.export.export(*arguments, dynamic_shapes=(free,), strict=False)
    except Exception as error:
        # This way is slower, but it can follow `len(x)`.
        with contextlib.suppress(Exception):
            return torch.export.export(*arguments, dynamic_shapes=(free,), strict=True)
        raise error


def _average_pool(x: Any, output_size: Sequence[int]) -> Any:
    """Torch cannot convert an adaptive pool in 3D, which is one matrix along each axis."""
    op: Any = opset20
    sides = list(x.shape[-3:])
    for side, size in zip(sides, output_size, strict=True):
        matrix = np.zeros((side, size), np.float32)
        for place in range(size):
            start, end = place * side // size, -(-(place + 1) * side // size)
            matrix[start:end, place] = 1 / (end - start)
        weights = op.Reshape(op.Constant(value_floats=matrix.ravel().tolist()), [side, size])
        x = op.MatMul(op.Transpose(x, perm=[0, 1, 3, 4, 2]), op.CastLike(weights, x))
    return x


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs its progress, and prints whole graphs where it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _add_answers(graph: Graph, model: "SavedModel", outputs: list[Value], due: _Answers) -> None:
    """`due` shows the types and the ranks."""
    task, schema, op = model._task, model.preprocessing.schema, graph.op
    x, shape = outputs[0], [-1, *schema.target_shape]
    if type(task) is Classification:
        if task.width == 1:
            # One logit is the second class's, against 0 for the first.
            x = op("Pad", x, [0, 1, 0, 0])
        best = op("ArgMax", x, axis=1, keepdims=0)
        if task.decision and task.decision.log_odds:
            margins = op("Sub", op("Gather", x, 1, axis=1), op("Gather", x, 0, axis=1))
            is_second = op("Greater", graph.cast(margins, np.float64), task.decision.margin)
            best = graph.cast(is_second, np.int64)
        outputs = [best, op("Softmax", x, axis=1)]
    elif type(task) is Multilabel:
        x = op("Reshape", x, shape)
        outputs = [graph.cast(op("Greater", x, np.float32(0)), np.int64), op("Sigmoid", x)]
    elif type(task) is Regression:
        shift, scale = (each.numpy() for each in task.scaling)
        values = op("Add", op("Mul", graph.cast(x, np.float64), scale), shift)
        outputs = [op("Reshape", values, shape)]
    for (name, example), x in zip(due.items(), outputs, strict=True):
        if example.dtype == object:
            x = op("Gather", np.array(schema.class_names, object), x)
        sizes = [None] * (example.ndim - 1) if schema.inputs else example.shape[1:]
        graph.output(name, x, example.dtype, ["N", *sizes])


def _answers_of(model: "SavedModel", raw: Raw) -> _Answers:
    predicted, chances = model._answers(raw)
    if model.class_names and predicted.ndim == 1 and predicted.dtype.kind == "i":
        predicted = np.array(model.class_names, object)[predicted]
    return {"prediction": predicted} | ({} if chances is None else {"probabilities": chances})


def _trials(preprocessing: Preprocessing) -> Iterator[_Trial]:
    """Made-up samples, in batches of other sizes than torch traces."""
    schema, rng = preprocessing.schema, generator(0, "trial")
    if schema.inputs:
        yield from _collated_trials(schema)
        return
    name, dtype, shape = sample_input(schema)
    # A table's rows are cheap, and should show every category.
    for count in (300 if schema.feature_names else 5, 1):
        stored = (count, *schema.input_shape[1:], schema.input_shape[0])
        if dtype is np.int64:
            x = rng.integers(max(1, schema.vocabulary), size=stored)
        else:
            x = preprocessing.mean + preprocessing.std * rng.standard_normal(stored, np.float32)
        if schema.feature_names:
            yield _table_trial(preprocessing, x, rng)
        else:
            yield {name: x if name == "pixels" else np.moveaxis(x, -1, 1).reshape(-1, *shape)}, x


def _table_trial(preprocessing: Preprocessing, x: np.ndarray, rng: np.random.Generator) -> _Trial:
    given, table, has_gaps = {}, {}, fills_gaps(preprocessing)
    for column in columns_of(preprocessing):
        if column.is_number:
            cells = x[:, column.positions[None]].astype(np.float64)
            cells[(rng.random(len(x)) < 0.1) & has_gaps] = np.nan
        else:
            names = [*column.positions, "a new category", *[""] * has_gaps]
            cells = np.resize(rng.permutation(np.array(names, object)), len(x))
        given[column.input] = table[column.name] = cells
    counts = features.Encoder(preprocessing.feature_names)
    return given, preprocessing.transformed(preprocessing.inputs_of(table), counts, [])


def _collated_trials(schema: Schema) -> Iterator[_Trial]:
    for draw, (count, longer) in enumerate([(TRIAL_SAMPLES, 0), (5, 0), (1, 0), (3, 1), (3, 20)]):
        arrays = {name: x.numpy() for name, x in trial_inputs(schema, draw).items()}
        for each in schema.inputs:
            for axis, size in enumerate(_axes(each)):
                due = count if size == "N" else each.shape[axis] + longer * (size is None)
                arrays[each.name] = arrays[each.name].take(range(due), axis, mode="wrap")
        yield arrays, NamedArrays(arrays, count)


def _session(file: Path) -> Any:
    # Official builds report their use to Microsoft, unless this is set before they load.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _compare(found: _Answers, due: _Answers, model: "SavedModel") -> None:
    for name, own in due.items():
        theirs = found[name]
        if theirs.shape != own.shape:
            raise FedmooError(
                f"the converted model gave its {name} the shape {theirs.shape}, not {own.shape}"
            )
        if own.dtype.kind != "f":
            # Rounding may tip a near tie, and the probabilities then show that it was one.
            if (theirs != own).sum() > own.size // 100 + ("probabilities" in due):
                raise FedmooError("the converted model predicted other labels than the run")
            continue
        unit = np.abs(own[np.isfinite(own)]).max(initial=0.1) if name == "prediction" else 1
        if type(model._task) is Regression:
            shift, scale = (each.numpy() for each in model._task.scaling)
            theirs, own = ((each.reshape(len(each), -1) - shift) / scale for each in (theirs, own))
            unit = np.abs(own[np.isfinite(own)]).max(initial=1)
        if not np.allclose(theirs, own, 0, _TOLERANCE * unit, equal_nan=True):
            error = np.abs(theirs - own).max()
            raise FedmooError(f"the converted model's {name} missed the run's by up to {error:.2g}")
