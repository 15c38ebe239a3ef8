"""Builds an ONNX graph from single operators and from whole models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

# The first with regular expressions.
OPSET = 20
_IR_VERSION = 10
# The last version with `TreeEnsembleRegressor`, which more runtimes have than its successor.
_ML, _ML_OPSET = "ai.onnx.ml", 3
# One protobuf file holds 2 GiB.
_MOST_BYTES_INSIDE = 2 * 10**9

Value = ir.Value
Axes = Sequence[int | str | None]


class Graph:
    """An operand that is no `Value` becomes a constant, so it needs the operator's own type."""

    def __init__(self) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="fedmoo")
        self._tape = ir.tape.Tape(self._graph)
        self._functions: list[ir.Function] = []
        self._messages: dict[ir.Node | None, str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Axes) -> Value:
        self._graph.inputs.append(value := ir.val(name, _type(dtype), list(shape)))
        return value

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Axes) -> None:
        """Outputs are listed in the order of their names."""
        value = self.op("Identity", value)
        value.name, value.dtype, value.shape = name, _type(dtype), ir.Shape(shape)
        self._graph.outputs.insert(sum(str(x.name) < name for x in self._graph.outputs), value)

    def op(self, name: str, *operands: Value | ArrayLike, **attributes: Any) -> Value:
        return self._tape.op(name, list(map(self._value, operands)), attributes)

    def ml_op(self, name: str, x: Value, **attributes: Any) -> Value:
        self._graph.opset_imports[_ML] = _ML_OPSET
        return self._tape.op(name, [x], attributes, domain=_ML)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", x, to=int(_type(dtype)))

    def distinct(self, x: Value) -> tuple[Value, Value]:
        """The distinct values of a vector, and each value's position among them."""
        values, _, positions = self._tape.op_multi_out("Unique", [x], num_outputs=3)
        return values, positions

    def any(self, flags: Value) -> Value:
        most = self.op("ReduceMax", self.cast(flags, np.int32), keepdims=0)
        return self.op("Greater", most, np.int32(0))

    def refusing(self, x: Value, is_bad: Value, message: str) -> Value:
        """`x`, unless any of `is_bad` is true.

        ONNX has no assertion, but an index out of range is an error that quotes its node's name.
        """
        index = self.cast(self.any(is_bad), np.int64)
        checked = self.op("Gather", self.op("Unsqueeze", x, [0]), index)
        self._messages[checked.producer()] = message
        return checked

    def insert(self, model: ir.Model, operands: Sequence[Value]) -> list[Value]:
        """Takes over the model's nodes, with `operands` as its inputs, and returns its outputs."""
        inner = model.graph
        for domain, version in inner.opset_imports.items():
            if (own := self._graph.opset_imports.setdefault(domain, version)) != version:
                raise ValueError(f"the model has version {version} of its operators, not {own}")
        given = dict(zip(inner.inputs, operands, strict=True))
        outputs = [given.get(each, each) for each in inner.outputs]
        nodes, weights = list(inner), list(inner.initializers.values())
        inner.outputs.clear()
        inner.initializers.clear()
        inner.remove(nodes)
        ir.convenience.replace_all_uses_with(list(given), list(operands))
        for each in weights:
            each.name = f"Weight {len(self._graph.initializers)} {each.name}"
            self._graph.register_initializer(each)
        self._graph.extend(nodes)
        self._functions += model.functions.values()
        return outputs

    def save(self, file: Path, metadata: Mapping[str, str]) -> None:
        """Inner names have a capital and a space, which no column's name has."""
        for number, node in enumerate(self._graph.all_nodes()):
            node.name = f"{self._messages.get(node, node.op_type)} ({number})"
            # Torch notes the paths of the source files here.
            node.metadata_props.clear()
            for place, value in enumerate(node.outputs):
                if value not in self._graph.outputs:
                    value.name = f"Value {number}.{place}"
        model = ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="fedmoo",
            functions=self._functions,
            metadata_props=dict(metadata),
        )
        tensors = (each.const_value for each in self._graph.initializers.values())
        is_large = sum(each.nbytes for each in tensors if each is not None) > _MOST_BYTES_INSIDE
        ir.save(model, file, external_data=f"{file.name}.data" if is_large else None)

    def _value(self, operand: Value | ArrayLike) -> Value:
        if isinstance(operand, Value):
            return operand
        array, name = np.asarray(operand), f"Constant {len(self._graph.initializers)}"
        if array.dtype.kind == "O":
            texts = [each.encode() for each in array.flat]
            return self._tape.initializer(ir.StringTensor(texts, shape=ir.Shape(array.shape)), name)
        return self._tape.initializer(ir.tensor(array), name)


def _type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
