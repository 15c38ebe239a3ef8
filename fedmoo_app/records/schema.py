"""What a run's samples and targets look like, and how they are scaled."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, model_validator

from fedmoo_app.base import limits
from fedmoo_app.records.base import Record

InputKind = Literal["image", "table", "signal", "volume", "tokens", "raw", "text", "tensors"]
# A class a sample; or arrays of real numbers, of whole numbers, or of 0 and 1. A language model's
# targets are the "token"s of its own text, and a tagger's are a "tag" for each word.
TargetKind = Literal["class", "real", "whole", "flag", "token", "tag"]
Shape = tuple[Annotated[int, Field(ge=1)], ...]

ID_KINDS = ("tokens", "text")
# With these targets, each token id of a text has a mark: see `data.marked_text`.
MARKED_KINDS = ("token", "tag")
UNSCALED_KINDS = (*ID_KINDS, "raw", "tensors")
TRIAL_SAMPLES = 2
# Of a made-up text with marks.
TRIAL_TOKENS = 8
_MOST_INPUT_VALUES = 2**30


class Input(Record):
    """One tensor of a user's own batches. Those that go by position are named "0", "1" and so on.

    It says enough to make up a trial batch, as the server of real sites has no samples.
    """

    name: str
    dtype: Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"]
    # In a batch of `TRIAL_SAMPLES`, with a typical size for each axis that is `varying`.
    shape: Shape
    # None if the samples share the tensor. The axis varies if they are concatenated along it.
    batch_axis: NonNegativeInt | None = 0
    varying: tuple[NonNegativeInt, ...] = ()
    # What fills it in a trial batch, where not any values would do: a mask, lengths or offsets,
    # or a Dataset's `trial_item`.
    fill: tuple[
        Annotated[int | float, Field(ge=-_MOST_INPUT_VALUES, le=_MOST_INPUT_VALUES)], ...
    ] = ()
    # The id that ends every sequence, where a model may look for it. 0 stands for none.
    end_id: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        """With None for a size that varies."""
        return tuple(
            None if axis in self.varying else size
            for axis, size in enumerate(self.shape)
            if axis != self.batch_axis or axis in self.varying
        )

    def fits(self, other: "Input") -> bool:
        mine, theirs = self.sample_shape, other.sample_shape
        is_alike = (self.dtype == "float32", len(mine)) == (other.dtype == "float32", len(theirs))
        pairs = zip(mine, theirs, strict=False)
        return is_alike and all(None in pair or pair[0] == pair[1] for pair in pairs)

    def __str__(self) -> str:
        return f"{self.name} ({' x '.join(str(n or 'any') for n in self.sample_shape) or 1})"

    @model_validator(mode="after")
    def _can_be_made_up(self) -> Self:
        if math.prod(self.shape) > _MOST_INPUT_VALUES:
            raise ValueError("an input is too large")
        if self.batch_axis is not None and self.batch_axis >= len(self.shape):
            raise ValueError("an input lacks its batch axis")
        return self


def described(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{each.dtype} {each}" for each in inputs)


class Schema(Record):
    """All that a task and a model know of the data. Shapes are one sample's, in torch's order."""

    model_config = ConfigDict(allow_inf_nan=False)

    input_kind: InputKind
    input_shape: Shape = Field(min_length=1)
    # For each position of the first axis: a channel, or a table's feature.
    mean: tuple[float, ...]
    std: tuple[NonNegativeFloat, ...]
    # A table's features, one-hot ones as "column=value".
    feature_names: tuple[str, ...] = ()
    # As "column=-999.0,999.0": the numbers that are gaps, where not `gap_codes.usual_codes`.
    gap_codes: tuple[Annotated[str, Field(pattern=r"=(-?\d+\.\d+(,|$))*$")], ...] = ()
    # Of tokens and text: the highest id, plus one.
    vocabulary: NonNegativeInt = 0
    # Several are separated by commas, and make each sample a pair of texts.
    text_column: str = ""
    is_pair: bool = False
    # Of the kind "tensors", whose `input_shape` is (1,) and whose values are never scaled.
    inputs: tuple[Input, ...] = ()

    target_kind: TargetKind = "class"
    class_names: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    tag_names: tuple[str, ...] = Field(default=(), max_length=limits.CLASSES)
    # The columns that the targets came from, if from any. A language model of plain text has none.
    target_names: tuple[str, ...] = ()
    target_shape: Shape = ()
    # One typical sample's, if a collate function pads the targets. `target_shape` is then (1,).
    padded_target_shape: Shape = ()
    # Of whole numbers: the highest, plus one.
    target_levels: NonNegativeInt = 0
    # For each target of a vector, or else one for all.
    target_mean: tuple[float, ...] = ()
    target_std: tuple[NonNegativeFloat, ...] = ()

    # Only a site's card may withhold them all.
    needs_class_names: ClassVar[bool] = True

    @property
    def has_marks(self) -> bool:
        """If so, `input_shape` is (2, the model's limit), and samples may have any length."""
        return self.target_kind in MARKED_KINDS

    @property
    def target_size(self) -> int:
        return math.prod(self.target_shape)

    @property
    def input_size(self) -> int:
        """The number of values in a typical sample."""
        values = sum(math.prod(each.shape) for each in self.inputs) // TRIAL_SAMPLES
        return values or math.prod(self.input_shape)

    def has_inputs_of(self, other: "Schema") -> bool:
        theirs = {each.name: each for each in other.inputs}
        names = {each.name for each in self.inputs}
        return names == theirs.keys() and all(each.fits(theirs[each.name]) for each in self.inputs)

    def schema_fields(self) -> dict[str, Any]:
        """Without those of batches, pairs and tags where it has none, as releases stored it."""
        absent = [name for name in ("inputs", "is_pair", "tag_names") if not getattr(self, name)]
        absent += [] if self.inputs else ["padded_target_shape"]
        return {name: getattr(self, name) for name in Schema.model_fields if name not in absent}

    def with_features(self, positions: Sequence[int]) -> "Schema":
        keys = ("feature_names", "mean", "std")
        fields = {key: [getattr(self, key)[n] for n in positions] for key in keys}
        return self.changed(input_shape=(len(positions),), **fields)

    def changed(self, **fields: Any) -> "Schema":
        return Schema(**self.schema_fields() | fields)

    @model_validator(mode="before")
    @classmethod
    def _kind_of_older_files(cls, stored: Any) -> Any:
        """They knew only tables and images."""
        if isinstance(stored, Mapping):
            # A validator that runs first is handed JSON's lists, which strict tuples refuse.
            stored = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
            if isinstance(stored.get("inputs"), tuple):
                stored["inputs"] = tuple(map(Input.model_validate, stored["inputs"]))
            shape = stored.get("input_shape")
            is_flat = isinstance(shape, tuple) and len(shape) == 1
            stored.setdefault("input_kind", "table" if is_flat else "image")
        return stored

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        width, features = self.input_shape[0], self.feature_names
        if not len(self.mean) == len(self.std) == width:
            raise ValueError("the scaling does not fit the input shape")
        if self.input_kind == "image" and len(self.input_shape) != 3:
            raise ValueError("an image has three axes")
        if bool(self.inputs) != (self.input_kind == "tensors"):
            raise ValueError("needs inputs if and only if they are of the kind tensors")
        if features and not (len(features),) == (len(set(features)),) == self.input_shape:
            raise ValueError("needs one name for each feature")
        has_classes = self.target_kind == "class"
        if bool(self.class_names) != has_classes and (self.class_names or self.needs_class_names):
            raise ValueError("needs class names if and only if its targets are classes")
        if bool(self.tag_names) != (self.target_kind == "tag"):
            raise ValueError("needs tag names if and only if its targets are tags")
        due = self.target_size if len(self.target_shape) == 1 else 1
        due *= not (has_classes or self.has_marks)
        if not len(self.target_mean) == len(self.target_std) == due:
            raise ValueError("the targets' scaling does not fit their shape")
        return self


class NoisedSchema(Record):
    """A private run's schema, with what its statistics cost.

    `run` is the name under which sites have booked that. `precision` is the sum of
    1 / multiplier^2 over its Gaussian steps, and `delta` what its thresholds took.
    """

    run: str
    data: Schema
    precision: NonNegativeFloat
    delta: NonNegativeFloat
    # Whole sentences, on what the noise hid.
    warnings: tuple[str, ...] = ()
