"""A parameter's per-sample gradients, kept in whichever form is smallest.

Each form can give the (B, *shape) gradients, their squared norms, and their weighted sum.
The caller gives the result the parameter's shape.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm


class Squares(NamedTuple):
    """Each is (B,). The last two tell `norms` whether the first can be trusted."""

    norm: Tensor  # squared
    apart: Tensor  # what that would be, if a sample's rows did not interfere
    factor: Tensor  # about the smaller factor's squared norm


def _from_products(products: Tensor, factor: Tensor | None = None) -> Squares:
    apart = products.diagonal(dim1=1, dim2=2).sum(1)
    return Squares(products.sum((1, 2)), apart, apart if factor is None else factor)


class Dense(NamedTuple):
    values: Tensor  # (B, *shape)

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Squares:
        squared = vector_norm(self.values.reshape(len(self.values), -1), dim=1).square()
        return Squares(squared, squared, squared)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        return scale @ self.values.reshape(len(self.values), -1)


class Outer(NamedTuple):
    """Sample b's gradient is the sum over t of the outer products g[b, t] ⊗ x[b, t]."""

    g: Tensor  # (B, T, out)
    x: Tensor  # (B, T, in)

    def dense(self) -> Tensor:
        return self.g.mT * self.x if self.g.shape[1] == 1 else self.g.mT @ self.x

    def squared_norms(self) -> Squares:
        g, x = self
        if g.shape[1] == 1:
            gg, xx = vector_norm(g, dim=(1, 2)).square_(), vector_norm(x, dim=(1, 2)).square_()
            return Squares(squared := gg * xx, squared, gg.minimum(xx))
        gg, xx = g @ g.mT, x @ x.mT
        return _from_products(gg * xx, gg.amax((1, 2)).minimum(xx.amax((1, 2))))

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """The ordinary product, with each sample's g rescaled."""
        return (self.g * scale[:, None, None]).flatten(0, 1).T @ self.x.flatten(0, 1)


class Lookup(NamedTuple):
    """Sample b adds g[b, t] to row ids[b, t] of a table: an `Outer` with one-hot factors."""

    ids: Tensor  # (B, T)
    g: Tensor  # (B, T, width)
    rows: int

    def dense(self) -> Tensor:
        table = self.g.new_zeros(len(self.g), self.rows, self.g.shape[2])
        return table.scatter_add_(1, self.ids[..., None].expand_as(self.g), self.g)

    def squared_norms(self) -> Squares:
        same_row = self.ids[:, :, None] == self.ids[:, None, :]
        return _from_products((self.g @ self.g.mT) * same_row)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        scaled = (self.g * scale[:, None, None]).flatten(0, 1)
        return scaled.new_zeros(self.rows, scaled.shape[1]).index_add_(
            0, self.ids.flatten(), scaled
        )


Term = Dense | Outer | Lookup


def compact(term: Term) -> Term:
    """Multiply the factors out if that is smaller, as for a convolution's many positions."""
    if isinstance(term, Outer):
        (_, T, rows), columns = term.g.shape, term.x.shape[2]
        return Dense(term.dense()) if T * (rows + columns) > rows * columns else term
    if isinstance(term, Lookup) and term.g.shape[1] ** 2 > term.rows * term.g.shape[2]:
        return Dense(term.dense())
    return term


def combine(terms: list[Term]) -> Term:
    """One term for all uses of a weight. Their norms must not be added: the uses interfere."""
    if len(terms) == 1:
        return terms[0]
    lookups = [term for term in terms if isinstance(term, Lookup)]
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(lookups) == len(terms):
        ids, g = (torch.cat([term[i] for term in lookups], 1) for i in (0, 1))  # type: ignore[misc]
        return compact(Lookup(ids, g, lookups[0].rows))
    if len(lookups) + len(outers) == len(terms):
        outers += [Outer(F.one_hot(ids, rows).to(g.dtype), g) for ids, g, rows in lookups]
        return compact(Outer(*(torch.cat(factors, 1) for factors in zip(*outers, strict=True))))
    return Dense(torch.stack([term.dense().unsqueeze(-1).flatten(1) for term in terms]).sum(0))


def regroup(term: Term, outer: int, inner: int) -> Term:
    """Bring each sample's rows together, in a batch reshaped to outer × B × inner rows."""

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (outer, -1, inner)).movedim(1, 0)

    if outer == inner == 1:
        return term
    if isinstance(term, Dense):
        return Dense(rows(term.values).sum((1, 2)))
    first, second = (rows(factor).flatten(1, 3) for factor in term[:2])
    return Outer(first, second) if isinstance(term, Outer) else Lookup(first, second, term.rows)
