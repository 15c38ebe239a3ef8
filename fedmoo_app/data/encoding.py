"""The one route from arrays, images, tables and texts to a model's unscaled samples.

Training fits an `Encoder` to its data. Sites and saved models make one from the run's schema.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data import pictures, text
from fedmoo_app.data.content import Content, Inputs, Picture, Piece
from fedmoo_app.data.dataset import Column, Stored, features_of
from fedmoo_app.data.inputs import check_images_share_a_unit, kind_of, sample_array, torch_shape
from fedmoo_app.data.lazy import LazySamples, NamedArrays, Raw
from fedmoo_app.data.marked_text import language_tokenizer, word_tokenizer
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.tables import kept_columns
from fedmoo_app.data.tables import features, gaps
from fedmoo_app.data.tables.columns import Rows, read_columns
from fedmoo_app.data.tables.gap_codes import as_stored, doubtful_code
from fedmoo_app.data.tables.private import PrivateTable, read_privately
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.records.schema import MARKED_KINDS, Input, InputKind, Schema, TargetKind, described

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Encoder:
    """Without a `shape`, it leaves samples in their own. `pretrained` tokenizes the texts."""

    kind: InputKind
    shape: tuple[int, ...] = ()
    feature_names: tuple[str, ...] = ()
    inputs: tuple[Input, ...] = ()
    pretrained: str = ""
    refuses_gaps: bool = False
    # These two decide how texts are tokenized.
    target_kind: TargetKind = "class"
    is_pair: bool = False

    @classmethod
    def of(cls, schema: Schema, pretrained: str = "", refuses_gaps: bool = False) -> "Encoder":
        layout = schema.input_kind, schema.input_shape, schema.feature_names, schema.inputs
        return cls(*layout, pretrained, refuses_gaps, schema.target_kind, schema.is_pair)

    def transform(self, inputs: Inputs, notes: list[str], role: str = "the input") -> Raw:
        """For all but tables, whose parts are counted together in `rows`."""
        kind = self.kind
        if isinstance(inputs, NamedArrays):
            return self._named(inputs, role)
        if isinstance(inputs, list) and kind == "image":
            return pictures.stack_as(inputs, self.shape)
        if isinstance(inputs, list) and kind == "raw":
            raise FedmooError(
                f"the model takes {self}, as its data gave them; apply their transform to the "
                "images first"
            )
        is_marked = self.target_kind in MARKED_KINDS
        if (
            isinstance(inputs, np.ndarray)
            and kind == "text"
            and (is_marked or text.is_text(inputs))
        ):
            return self.token_ids(inputs, notes)
        if isinstance(inputs, np.ndarray) and kind not in ("text", "tensors"):
            # An array that cannot be an image is left to `conform`, which names the model's shape.
            is_other = kind == "image" and self.shape and inputs.ndim not in (3, 4)
            return self.conform(sample_array(role, inputs, "raw" if is_other else kind), notes)
        given = {list: "images", np.ndarray: "numbers"}.get(type(inputs), "a table")
        raise FedmooError(f"the model takes {self}, not {given}")

    def token_ids(
        self, texts: np.ndarray, notes: list[str], is_private: bool = False
    ) -> np.ndarray:
        """Of texts, of rows of texts that make pairs, or of what `text_records` reads."""
        if self.target_kind == "token":
            return language_tokenizer(self.pretrained).encode(texts.tolist(), notes, is_private)
        if self.target_kind == "tag":
            return word_tokenizer(self.pretrained).encode(texts.tolist(), notes)
        if not self.is_pair:
            return text.token_ids(texts.ravel().tolist(), self.pretrained, notes)
        if texts.ndim != 2 or texts.shape[1] < 2:
            raise FedmooError("the model takes pairs of texts")
        seconds = list(map(" ".join, texts[:, 1:].tolist()))
        return text.token_ids(texts[:, 0].tolist(), self.pretrained, notes, seconds)

    def rows(self, tables: Sequence[TypedTable], counts: features.Encoder) -> np.ndarray:
        """`counts` adds up the gaps and the unknown categories."""
        is_scaled = self.kind == "table"
        for table in tables if self.refuses_gaps or not is_scaled else ():
            why = gaps.REFUSED if self.refuses_gaps else gaps.UNSCALED
            gaps.refuse_gaps(table, self.feature_names, why)
        x = counts.encode(tables)
        return x if is_scaled else sample_array("the table", x, self.kind)

    def conform(self, x: Raw, notes: list[str], feature_names: Sequence[str] = ()) -> Raw:
        """From another encoder's samples. Only images and named features can be converted."""
        if isinstance(x, NamedArrays):
            return self._named(x, "the input")
        if feature_names and self.feature_names:
            return aligned(x, feature_names, self.feature_names)
        shape = torch_shape(x)
        if (self.shape in ((), shape) and not self.inputs) or self.target_kind in MARKED_KINDS:
            return x
        if not self.can_resize(shape):
            given = x.shape[1:] if self.kind == "image" else shape
            raise FedmooError(f"the model takes {self}, not samples of shape {given}")
        notes.append(f"samples of shape {x.shape[1:]} were converted to {self}")
        return pictures.fit_arrays(x, self.shape)

    def can_resize(self, shape: tuple[int, ...]) -> bool:
        return self.kind == "image" and len(shape) == 3 and {shape[0], self.shape[0]} <= {1, 3}

    def __str__(self) -> str:
        if self.inputs:
            return f"the tensors {described(self.inputs)}"
        if self.kind == "table" or self.feature_names:
            form = "table rows" if self.feature_names else "arrays"
            return f"{form} of {self.shape[0]} features"
        if self.kind != "image":
            return "texts" if self.kind == "text" else f"{self.kind} inputs of shape {self.shape}"
        channels, height, width = self.shape
        return f"images of shape {(height, width, channels)}"

    def _named(self, batch: NamedArrays, role: str) -> NamedArrays:
        """Sizes are left to the model, as a few samples cannot show all that may vary."""
        given, arrays = batch.arrays, {}
        if {n: x.ndim for n, x in given.items()} != {i.name: len(i.shape) for i in self.inputs}:
            found = listed([f"{name} of shape {x.shape}" for name, x in given.items()])
            raise FedmooError(f"the model takes {self}, not a batch with {found}")
        for each in self.inputs:
            x = given[each.name]
            if x.dtype.kind == "f" and np.isnan(x).any():
                raise FedmooError(f'"{each.name}" of {role} holds NaN')
            # A list of Python numbers may happen to hold only whole ones.
            arrays[each.name] = x.astype(np.float32, copy=False) if each.dtype == "float32" else x
        return replace(batch, arrays=arrays)


def aligned(values: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """The last axis in the agreed order. A category that is not its own is 0 throughout."""
    if own == agreed:
        return values
    positions = {name: position for position, name in enumerate(agreed)}
    kept = [number for number, name in enumerate(own) if name in positions]
    aligned = np.zeros((*values.shape[:-1], len(agreed)), values.dtype)
    aligned[..., [positions[own[number]] for number in kept]] = values[..., kept]
    return aligned


@dataclass(frozen=True)
class Encoded:
    """The training samples, then the test samples."""

    splits: Sequence[Stored]
    kind: InputKind
    feature_names: tuple[str, ...] = ()
    guess: str = ""
    columns: tuple[Column, ...] = ()
    private: PrivateTable | None = None
    gap_codes: tuple[str, ...] = ()
    is_pair: bool = False


def fit_transform(
    content: Content,
    options: ReadOptions,
    labels: np.ndarray | None,
    sites: NDArray[np.int64],
    is_test: Mask,
    notes: list[str],
) -> Encoded:
    """Chooses the kind, the images' size or a table's features from the training samples."""
    inputs = [piece.inputs for piece in content.pieces]
    forms = sorted({_form(each) for each in inputs})
    if len(forms) > 1:
        raise FedmooError(f"it mixes {' and '.join(forms)}; all parts need one kind of data")
    if options.text_column and not content.text_column and forms != ["datasets"]:
        raise FedmooError(f'it holds {forms[0]}, and so no text-column="{options.text_column}"')
    if known := content.prepared:
        splits = _split(cast(list[np.ndarray], inputs), is_test)
        return Encoded(splits, known.input_kind, known.feature_names, is_pair=known.is_pair)
    if content.text_column or options.target_kind in MARKED_KINDS:
        return _from_texts(inputs, options, is_test, notes)
    if forms == ["datasets"]:
        parts = cast(list[LazySamples], inputs)
        whole = replace(parts[0], items=np.concatenate([each.items for each in parts]))
        return Encoded((whole.only(~is_test), whole.only(is_test)), whole.kind, (), content.guess)
    if forms == ["images"]:
        kind = _allowed(options.input_kind, ("image",), "image files")
        every = [picture for each in cast(list[list[Picture]], inputs) for picture in each]
        if options.conventions.unadjusted_images:
            every = pictures.as_first_read(every)
        x = pictures.stack_for_training(
            every, ~is_test, notes, bool(options.pretrained), options.is_private
        )
        return Encoded(_split([x], is_test), kind)
    if forms == ["tables"]:
        return _from_tables(content, options, labels, sites, is_test, notes)
    kind, guess = kind_of(cast(np.ndarray, inputs[0]), options.input_kind)
    if kind == "text":
        return _from_texts([cast(np.ndarray, x).ravel() for x in inputs], options, is_test, notes)
    return Encoded(_split(_arrays(content.pieces, kind), is_test), kind, guess=guess)


def holds_tables(content: Content) -> bool:
    return all(_form(piece.inputs) == "tables" for piece in content.pieces)


def _from_texts(
    parts: Sequence[Inputs], options: ReadOptions, is_test: Mask, notes: list[str]
) -> Encoded:
    if options.input_kind != "auto":
        setting = f"input-kind={options.input_kind}"
        raise FedmooError(f"its samples are text, which {setting} does not take")
    texts = np.concatenate([cast(np.ndarray, part).astype(object) for part in parts])
    encoder = Encoder("text", pretrained=options.pretrained, target_kind=options.target_kind)
    encoder = replace(encoder, is_pair=texts.ndim == 2)
    ids = encoder.token_ids(texts, notes, options.is_private)
    return Encoded(_split([ids], is_test), "text", is_pair=encoder.is_pair)


def _from_tables(
    content: Content,
    options: ReadOptions,
    labels: np.ndarray | None,
    sites: NDArray[np.int64],
    is_test: Mask,
    notes: list[str],
) -> Encoded:
    kind = _allowed(options.input_kind, ("table", "raw", "tokens"), "a table's columns")
    tables = [cast(TypedTable, piece.inputs) for piece in content.pieces]
    if options.is_private:
        read = read_privately(tables, content.non_features, options, kind == "table", notes)
        x = (
            read.x
            if kind == "table" or len(read.cells)
            else sample_array("the table", read.x, kind)
        )
        names, codes = read.feature_names, _gap_codes(tables[0], read.feature_names, kind)
        return Encoded(_split([x], is_test), kind, names, "", read.columns, read, codes)
    rows = Rows(tables, labels, sites, ~is_test, content.target_names)
    columns = read_columns(rows, content.non_features, options, notes)
    names = features.wanted_features(tables, options) or features_of(columns)
    encoder = Encoder(kind, feature_names=names, refuses_gaps=options.table.missing == "refuse")
    counts = features.Encoder(names)
    x = encoder.rows(tables, counts)
    blocks = np.split(x, np.cumsum(list(map(len, tables)))[:-1])
    by_owner: dict[str, list[int]] = {}
    for number, piece in enumerate(content.pieces):
        features.refuse_totals(tables[number], names, blocks[number])
        by_owner.setdefault(piece.owner, []).append(number)
    for numbers in by_owner.values():
        own_tables, own_blocks = [tables[n] for n in numbers], [blocks[n] for n in numbers]
        for column, clash in features.unit_clashes(own_tables, names, own_blocks).items():
            if column not in kept_columns(tables[0], options):
                raise FedmooError(f"{clash}. If the difference is real, name it in keep-columns")
            notes.append(clash)
    notes += counts.notes()
    if kind == "table":
        kept = kept_columns(tables[0], options)
        notes += [
            f'in column "{name}", {code:.7g} is read as a value; if it stands for a gap, set '
            f"missing-values={name}:{code:.7g}"
            for name, values in zip(names, x.T, strict=True)
            if "=" not in name and name not in kept and (code := doubtful_code(values))
        ]
    codes = _gap_codes(tables[0], names, kind)
    return Encoded(_split([x], is_test), kind, names, columns=columns, gap_codes=codes)


def _gap_codes(table: TypedTable, names: Sequence[str], kind: InputKind) -> tuple[str, ...]:
    if table.is_literal or kind != "table":
        return ()
    return as_stored({name: table.codes(name) for name in names if name in table.spellings})


def _form(inputs: object) -> str:
    if isinstance(inputs, np.ndarray):
        return "texts" if text.is_text(inputs) else "arrays"
    if isinstance(inputs, LazySamples):
        return "datasets"
    return "images" if isinstance(inputs, list) else "tables"


def _allowed(setting: str, kinds: tuple[InputKind, ...], what: str) -> InputKind:
    if setting not in ("auto", *kinds):
        raise FedmooError(
            f"input-kind={setting} needs arrays, as in an .npz file; {what} can be read as "
            f"{' or '.join(kinds)}"
        )
    return kinds[0] if setting == "auto" else cast(InputKind, setting)


def _split(parts: list[np.ndarray], is_test: Mask) -> Sequence[np.ndarray]:
    first = len(parts[0])
    if len(parts) == 2 and is_test[first:].all() and not is_test[:first].any():
        return parts  # spares large arrays a copy
    x = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return x[~is_test], x[is_test]


def _arrays(pieces: list[Piece], kind: InputKind) -> list[np.ndarray]:
    by_source: dict[str, np.ndarray] = {}
    arrays: list[np.ndarray] = []
    for piece in pieces:
        role = piece.whose + ("x_test" if piece.is_test else "x_train")
        x = by_source[role] = cast(np.ndarray, Encoder(kind).transform(piece.inputs, [], role))
        first = arrays[0] if arrays else x
        if piece.owner and (x.shape[1:], x.dtype) != (first.shape[1:], first.dtype):
            raise FedmooError(
                f"site {piece.owner} has {x.dtype} samples of shape {x.shape[1:]}, "
                f"but the first site has {first.dtype} of shape {first.shape[1:]}"
            )
        if x.shape[1:] != first.shape[1:]:
            raise FedmooError(
                f"training samples have shape {first.shape[1:]}, "
                f"but test samples have shape {x.shape[1:]}"
            )
        arrays.append(x)
    if kind == "image":
        check_images_share_a_unit(by_source)
    return arrays
