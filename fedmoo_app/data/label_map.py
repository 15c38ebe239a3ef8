"""`label-map`: labels merged and renamed, as in 1,2,3,4:ill/0:well."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.content import Content
from fedmoo_app.data.labels import label_names, numbered_if_possible
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import MISSING, TEXT, category_of, is_gap, parse_numeral, ranked
from fedmoo_app.data.tables.spellings import spelling_key

_EXAMPLE = "1,2,3,4:ill/0:well"


class LabelMap:
    """Other labels are unchanged. "/" and "," in a label are written as "-".

    It matches every spelling of a label. One that `is_literal` ignores only the case.
    """

    def __init__(self, spec: str, is_literal: bool = False) -> None:
        self._spelling = str.casefold if is_literal else spelling_key
        self._exact: dict[str, str] = {}
        for group in filter(str.strip, spec.split("/")):
            labels, _, name = (part.strip() for part in group.rpartition(":"))
            for label in map(str.strip, labels.split(",")):
                if not (label and name):
                    problem = 'needs LABELS:NAME, with "," between labels and "/" between groups'
                    raise SettingError("label-map", spec, problem, _EXAMPLE)
                if self._exact.setdefault(label, name) != name:
                    raise SettingError("label-map", spec, f'maps "{label}" twice', _EXAMPLE)
        self._loose = {self._loosely(label): name for label, name in self._exact.items()}

    @classmethod
    def of(cls, options: ReadOptions) -> "LabelMap":
        return cls(options.table.label_map, options.conventions.literal_values)

    def __bool__(self) -> bool:
        return bool(self._exact)

    @property
    def names(self) -> set[str]:
        return set(self._exact.values())

    def name_of(self, label: str) -> str | None:
        label = label.replace("/", "-") or MISSING
        return self._exact.get(label.replace(",", "-")) or self._loose.get(self._loosely(label))

    def applied(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels as text, and a mask of those that the map names."""
        if not self:
            return labels, np.zeros(len(labels), bool)
        distinct, codes = ranked(labels)
        names = {label: self.name_of(label) for label in distinct.tolist()}
        mapped = np.array([name or category_of(label) for label, name in names.items()], dtype=TEXT)
        return mapped[codes], np.array(list(map(bool, names.values())))[codes]

    def with_numbers(
        self, labels: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The labels as text, and as numbers where they are numeric."""
        text, is_mapped = self.applied(labels)
        names, codes = ranked(text[is_mapped])
        numbers = numbers.copy()
        numbers[is_mapped] = np.array([parse_numeral(name)[0] for name in names.tolist()])[codes]
        return text, numbers

    def notes(self, classes: Iterable[str]) -> list[str]:
        names = set(map(self._loosely, self.names))
        others = sorted(n for n in classes if not (self._loosely(n) in names or is_gap(n)))
        return [f"label-map leaves these labels as they are: {listed(others)}"] * bool(
            self and others
        )

    def _loosely(self, label: str) -> str | float:
        """1 and 1.0 are one label, and so are Yes and yes."""
        number = None if "_" in label else finite_number(label.replace(",", "."))
        return self._spelling(label.replace(",", "-")) if number is None else number


def with_label_map(content: Content, options: ReadOptions) -> Content:
    """Maps the labels of data that are not tables. A table's are mapped as its rows are read."""
    mapping = LabelMap.of(options)
    if not mapping or content.is_mapped or content.prepared:
        return content
    if options.target_kind != "class":
        problem = "needs classes, or a table's label-column"
        raise SettingError("label-map", options.table.label_map, problem, "")
    names = [mapping.applied(each)[0] for each in label_names(content)]
    if options.is_private:
        # As in a table, and in the classes that the run takes from this key.
        names = [np.array(list(map(category_of, each.tolist())), TEXT) for each in names]
    pieces = [
        replace(piece, labels=numbered_if_possible(labels))
        for piece, labels in zip(content.pieces, names, strict=True)
    ]
    notes = content.notes + mapping.notes({label for each in names for label in each.tolist()})
    return replace(content, pieces=pieces, class_names=None, notes=notes, is_mapped=True)
