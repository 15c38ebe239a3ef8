"""The matrix product that convolutions and linear layers come down to."""

from dataclasses import dataclass

from fedmoo_app.kernels.builder import (
    LANES,
    Function,
    Index,
    Module,
    Pointer,
    Variable,
    balanced,
    vector_spans,
)

WIDEST_PANEL = 4 * LANES


def panel_width(module: Module) -> int:
    """The columns of one tile."""
    return LANES * max(1, module.accumulators // 6)


@dataclass(frozen=True)
class Product:
    """target (+)= left @ right. Of `rows` and `depth`, the one that is None comes with each call.

    `left` has the distances between its rows and between its columns. So have the others, but
    their second one is only for a panel's first column: within a panel, columns are neighbours.
    """

    rows: int | None
    depth: int | None
    columns: int
    target: tuple[int, int]
    left: tuple[int, int]
    right: tuple[int, int]
    adds: bool = True
    # Of a tile. Fewer make less code to compile.
    most_rows: int = 12

    def call(
        self, f: Function, count: Index, target: Pointer, left: Pointer, right: Pointer
    ) -> None:
        if self not in f.module.shared:
            f.module.shared[self] = self._emit(Function(f.module, "product", pointers=3))
        f.call(f.module.shared[self], count, target, left, right)

    def _emit(self, f: Function) -> Function:
        target, left, right = f.pointers
        for column, columns in f.tiles(self.columns, panel_width(f.module)):
            spans = vector_spans(columns)
            most = min(self.most_rows, f.module.accumulators // len(spans))
            most = balanced(self.rows, most) if self.rows else most
            for row, rows in f.tiles(self.rows or f.count, most):
                corner = target + row * self.target[0] + column * self.target[1]
                first = left + row * self.left[0]
                self._tile(f, corner, first, right + column * self.right[1], rows, spans)
        f.finish()
        return f

    def _tile(
        self,
        f: Function,
        target: Pointer,
        left: Pointer,
        right: Pointer,
        rows: int,
        spans: list[tuple[int, int]],
    ) -> None:
        sums = [[Variable(f.zeros()) for _ in spans] for _ in range(rows)]
        with f.loop(self.depth or f.count) as step:
            factors, right_row = left + step * self.left[1], right + step * self.right[0]
            vectors = [right_row.load(*span) for span in spans]
            for row, totals in enumerate(sums):
                factor = factors[row * self.left[0]].broadcast()
                for total, vector in zip(totals, vectors, strict=True):
                    total.add_product(factor, vector)
        for row, totals in enumerate(sums):
            for total, (lane, width) in zip(totals, spans, strict=True):
                place, value = row * self.target[0] + lane, total.get()
                target.store(
                    place, value + target.load(place, width) if self.adds else value, width
                )
