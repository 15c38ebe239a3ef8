"""Turns the arrays, images, tables or texts that a reader found into stored samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data import pictures, text
from fedmoo_app.data.content import Content, Picture, Piece
from fedmoo_app.data.dataset import Column, Stored, features_of
from fedmoo_app.data.inputs import check_images_share_a_unit, kind_of, sample_array
from fedmoo_app.data.lazy import LazySamples
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.tables import kept_columns
from fedmoo_app.data.tables import features, gaps
from fedmoo_app.data.tables.columns import Rows, read_columns
from fedmoo_app.data.tables.gap_codes import as_stored, doubtful_code
from fedmoo_app.data.tables.private import PrivateTable, read_privately
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.records.schema import InputKind

Mask = NDArray[np.bool_]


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


def encode_inputs(
    content: Content,
    options: ReadOptions,
    labels: np.ndarray | None,
    sites: NDArray[np.int64],
    is_test: Mask,
    notes: list[str],
) -> Encoded:
    inputs = [piece.inputs for piece in content.pieces]
    forms = sorted({_form(each) for each in inputs})
    if len(forms) > 1:
        raise FedmooError(f"it mixes {' and '.join(forms)}; all parts need one kind of data")
    if options.text_column and not content.text_column and forms != ["datasets"]:
        raise FedmooError(f'it holds {forms[0]}, and so no text-column="{options.text_column}"')
    if known := content.prepared:
        splits = _split(cast(list[np.ndarray], inputs), is_test)
        return Encoded(splits, known.input_kind, known.feature_names)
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
        texts = [each for part in cast(list[np.ndarray], inputs) for each in part.ravel().tolist()]
        return Encoded(_split([text.token_ids(texts, options.pretrained, notes)], is_test), kind)
    return Encoded(_split(_arrays(content.pieces, kind), is_test), kind, guess=guess)


def holds_tables(content: Content) -> bool:
    return all(_form(piece.inputs) == "tables" for piece in content.pieces)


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
    own = features_of(columns)
    names = features.wanted_features(tables, options) or own
    is_refused = options.table.missing == "refuse"
    for table in tables if is_refused or kind != "table" else ():
        gaps.refuse_gaps(table, *((own, gaps.REFUSED) if is_refused else (names, gaps.UNSCALED)))
    encoder = features.Encoder(names)
    x = encoder.encode(tables)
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
    notes += encoder.notes()
    if kind == "table":
        kept = kept_columns(tables[0], options)
        notes += [
            f'in column "{name}", {code:.7g} is read as a value; if it stands for a gap, set '
            f"missing-values={name}:{code:.7g}"
            for name, values in zip(names, x.T, strict=True)
            if "=" not in name and name not in kept and (code := doubtful_code(values))
        ]
    x = x if kind == "table" else sample_array("the table", x, kind)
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
        x = by_source[role] = sample_array(role, cast(np.ndarray, piece.inputs), kind)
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
