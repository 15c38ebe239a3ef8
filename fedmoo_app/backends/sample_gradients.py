"""Each sample's gradient of one tensor, in a form that is cheap to measure and to add up.

The norms come from layers' inputs and output gradients (Goodfellow, 2015; Li et al., 2022), and so
does the clipped sum, without a second backward pass (Bu et al., 2023). The first axis of every
tensor here is the samples'.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# So that rounding leaves a clipped gradient within its bound.
_JUST_UNDER = 1 - 1e-5
# The relative error of one operation in float32.
_ROUNDING = 2.0**-24
# The factor that would clip a longer gradient is too small for float32.
_LONGEST = 1e28


class Whole(NamedTuple):
    values: Tensor

    def squared_norms(self) -> Tensor:
        """Row by row, since long sums in float32 are inexact."""
        if self.values.ndim < 3:
            return self.values.reshape(len(self.values), -1).double().square().sum(dim=1)
        rows: Tensor = torch.linalg.vector_norm(self.values.flatten(2), dim=2)
        return rows.double().square().sum(dim=1)

    def write_sum(self, factors: Tensor, out: Tensor) -> None:
        torch.mv(self.values.reshape(len(factors), -1).T, factors, out=out.view(-1))

    def whole(self, shape: torch.Size) -> Tensor:
        return self.values


class Products(NamedTuple):
    """A linear layer's: the sum over a sample's places of output gradient times input."""

    inputs: Tensor
    outputs: Tensor

    def squared_norms(self) -> Tensor:
        """An upper bound. Terms may cancel, so it includes the most that rounding can hide."""
        lengths = [torch.linalg.vector_norm(x, dim=2, dtype=torch.float64) for x in self]
        terms: Tensor = lengths[0] * lengths[1]
        if terms.shape[1] == 1:
            return terms[:, 0].square()
        first, second = (
            x / length.float().clamp(min=torch.finfo().tiny)[..., None]
            for x, length in zip(self, lengths, strict=True)
        )
        cosines = (first @ first.mT).double() * (second @ second.mT)
        squares = (terms[:, None] @ cosines @ terms[..., None]).view(-1)
        error = _ROUNDING * (first.shape[2] + second.shape[2] + 8) * terms.sum(dim=1).square()
        return torch.add(squares, error)

    def write_sum(self, factors: Tensor, out: Tensor) -> None:
        scaled = (self.outputs * factors[:, None, None]).flatten(0, 1)
        torch.mm(scaled.T, self.inputs.flatten(0, 1), out=out.view(len(out), -1))

    def whole(self, shape: torch.Size) -> Tensor:
        return (self.outputs.mT @ self.inputs).view(-1, *shape)


class TableRows(NamedTuple):
    """An embedding's: a vector for each place, which belongs to the row that `ids` names."""

    ids: Tensor
    vectors: Tensor

    def merged(self) -> "TableRows":
        """With one vector for each of a sample's ids, and zeros where an id is repeated."""
        ids, order = self.ids.sort(dim=1, stable=True)
        firsts = torch.empty_like(ids).scatter_(1, order, torch.searchsorted(ids, ids))
        return TableRows(ids, TableRows(firsts, self.vectors).whole(self.vectors.shape[1:]))

    def squared_norms(self) -> Tensor:
        """Once they are `merged`."""
        return Whole(self.vectors).squared_norms()

    def write_sum(self, factors: Tensor, out: Tensor) -> None:
        scaled = self.vectors * factors[:, None, None]
        out.zero_().index_add_(0, self.ids.flatten(), scaled.flatten(0, 1))

    def whole(self, shape: torch.Size) -> Tensor:
        count = len(self.ids)
        rows = self.ids + shape[0] * torch.arange(count, device=self.ids.device)[:, None]
        tables = self.vectors.new_zeros(count * shape[0], shape[1])
        return tables.index_add_(0, rows.flatten(), self.vectors.flatten(0, 1)).view(count, *shape)


SampleGradients = Whole | Products | TableRows


def are_products_smaller(places: int, shape: torch.Size) -> bool:
    """Than the whole gradient of a weight of that shape."""
    return places * (shape[0] + shape[1:].numel()) < shape.numel()


def total_of(uses: Sequence[SampleGradients], shape: torch.Size) -> SampleGradients:
    """Over every use of one tensor, since the norm of a sum does not follow from its terms'."""
    kinds = set(map(type, uses))
    if kinds in ({Products}, {TableRows}):
        joined = [torch.cat(x, dim=1) if len(x) > 1 else x[0] for x in zip(*uses, strict=True)]
        if kinds == {TableRows}:
            return TableRows(*joined).merged()
        if are_products_smaller(joined[0].shape[1], shape):
            return Products(*joined)
    first, *others = (each.whole(shape) for each in uses)
    return Whole(sum(others, first))


def write_clipped_sum(
    gradients: Sequence[tuple[SampleGradients, Tensor]], clip: float, is_left_out: Tensor | None
) -> Tensor:
    """Each tensor's part goes into the tensor beside it. Returns the norms before clipping.

    A gradient that is not finite counts as zeros, since a failure would tell of the data too.
    """
    norms = torch.stack([each.squared_norms() for each, _ in gradients]).sum(dim=0).sqrt()
    is_usable = norms < _LONGEST
    factors = (_JUST_UNDER * clip / norms).clamp(max=1).where(is_usable, 0).float()
    if is_left_out is not None:
        factors = factors.masked_fill(is_left_out, 0)
    # A GPU would have to be waited for.
    is_finite = norms.is_cpu and bool(is_usable.all())
    for each, out in gradients:
        finite = each if is_finite else type(each)(*(x.nan_to_num(0, 0, 0) for x in each))
        finite.write_sum(factors, out)
    return norms
