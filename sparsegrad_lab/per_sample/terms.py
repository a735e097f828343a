"""A parameter's per-sample gradients, kept in whichever form is smallest.

Each form can give the (B, *shape) gradients, their squared norms, their weighted sum, and a bound
on their norms that squares nothing. The caller gives the result the parameter's shape.
"""

from typing import Any, NamedTuple

import torch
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


def _flat(values: Tensor) -> Tensor:
    return values.flatten(1) if values.dim() > 1 else values.unsqueeze(1)


def _squared(values: Tensor) -> Tensor:
    norms = vector_norm(_flat(values), dim=1)
    return norms * norms


def _size(factor: Tensor) -> Tensor:
    return _flat(factor).abs().sum(1)


class Dense(NamedTuple):
    values: Tensor  # (B, *shape)

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Squares:
        squared = _squared(self.values)
        return Squares(squared, squared, squared)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        return torch.mv(_flat(self.values).T, scale)

    def bound(self) -> Tensor:
        return _size(self.values)


class Outer(NamedTuple):
    """Sample b's gradient is the sum over t of the outer products g[b, t] ⊗ x[b, t]."""

    g: Tensor  # (B, T, out)
    x: Tensor  # (B, T, in)

    def dense(self) -> Tensor:
        return self.g.mT * self.x if self.g.shape[1] == 1 else self.g.mT.bmm(self.x)

    def squared_norms(self) -> Squares:
        g, x = self
        if g.shape[1] == 1:
            gg, xx = _squared(g), _squared(x)
            return Squares(squared := gg * xx, squared, gg.minimum(xx))
        gg, xx = g.bmm(g.mT), x.bmm(x.mT)
        return _from_products(gg * xx, gg.amax((1, 2)).minimum(xx.amax((1, 2))))

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """The ordinary product, with the narrower of each sample's factors rescaled."""
        (g, x), scale = self, scale.view(-1, 1, 1)
        g, x = (g * scale, x) if g.shape[2] <= x.shape[2] else (g, x * scale)
        return g.flatten(0, 1).T.mm(x.flatten(0, 1))

    def bound(self) -> Tensor:
        return _size(self.g) * _size(self.x)


class Lookup(NamedTuple):
    """Sample b adds g[b, t] to row ids[b, t] of a table: an `Outer` with one-hot factors."""

    ids: Tensor  # (B, T)
    g: Tensor  # (B, T, width)
    rows: int

    def dense(self) -> Tensor:
        return self.added_to(self.g.new_zeros(len(self.g), self.rows, self.g.shape[2]))

    def added_to(self, tables: Tensor) -> Tensor:
        return tables.scatter_add_(1, self.ids[..., None].expand_as(self.g), self.g)

    def squared_norms(self) -> Squares:
        same_row = self.ids[:, :, None] == self.ids[:, None, :]
        return _from_products((self.g @ self.g.mT) * same_row)

    def weighted_sum(self, scale: Tensor, table: Tensor | None = None) -> Tensor:
        scaled = (self.g * scale[:, None, None]).flatten(0, 1)
        table = scaled.new_zeros(self.rows, scaled.shape[1]) if table is None else table
        return table.index_add_(0, self.ids.flatten(), scaled)

    def bound(self) -> Tensor:
        return _size(self.g)


class Tied(NamedTuple):
    """An `Outer` plus a `Lookup`: a table that is also the output layer."""

    g: Tensor  # (B, T, rows)
    x: Tensor  # (B, T, width)
    ids: Tensor  # (B, S)
    h: Tensor  # (B, S, width), the lookup's gradient

    def parts(self) -> tuple[Outer, Lookup]:
        return Outer(self.g, self.x), Lookup(self.ids, self.h, self.g.shape[2])

    def dense(self) -> Tensor:
        outer, lookup = self.parts()
        return lookup.added_to(outer.dense())

    def squared_norms(self) -> Squares:
        """|a + b|² = |a|² + |b|² + 2 a·b, and a product with one-hot rows only picks entries."""
        a, b = (part.squared_norms() for part in self.parts())
        picked = self.g.gather(2, self.ids[:, None].expand(-1, self.g.shape[1], -1))
        both = (picked * (self.x @ self.h.mT)).sum((1, 2))
        return Squares(a.norm + b.norm + 2 * both, a.apart + b.apart, a.factor.minimum(b.factor))

    def weighted_sum(self, scale: Tensor) -> Tensor:
        outer, lookup = self.parts()
        return lookup.weighted_sum(scale, outer.weighted_sum(scale))

    def bound(self) -> Tensor:
        outer, lookup = self.parts()
        return outer.bound() + lookup.bound()


Term = Dense | Outer | Lookup | Tied


def transposed(term: Term, shape: torch.Size) -> Term:
    """The term of a matrix, given that of its transpose, which has this shape."""
    if isinstance(term, Outer):
        return Outer(term.x, term.g)
    return Dense(term.dense().reshape(-1, *shape).mT)


def compact(term: Term) -> Term:
    """Multiply the factors out unless that is much larger. It spares the Gram matrices' work."""
    if isinstance(term, Outer):
        (_, T, rows), columns = term.g.shape, term.x.shape[2]
        return Dense(term.dense()) if 4 * T * (rows + columns) > 3 * rows * columns else term
    if isinstance(term, Lookup) and term.g.shape[1] ** 2 > term.rows * term.g.shape[2]:
        return Dense(term.dense())
    return term


def combine(terms: list[Term]) -> Term:
    """One term for all uses of a weight. Their norms must not be added: the uses interfere."""
    if len(terms) == 1:
        return terms[0]
    lookups = [term for term in terms if isinstance(term, Lookup)]
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(lookups) + len(outers) < len(terms):
        first, *others = (term.dense() for term in terms)
        return Dense(sum((other.reshape(first.shape) for other in others), first))
    g, x = (_joined([term[i] for term in outers]) for i in (0, 1))
    ids, h = (_joined([term[i] for term in lookups]) for i in (0, 1))
    if outers and lookups:
        return Tied(g, x, ids, h)
    return compact(Outer(g, x) if outers else Lookup(ids, h, lookups[0].rows))


def _joined(factors: list[Any]) -> Any:
    return torch.cat(factors, 1) if len(factors) > 1 else next(iter(factors), None)


def regroup(term: Term, outer: int, inner: int) -> Term:
    """Bring each sample's rows together, in a batch reshaped to outer × B × inner rows."""

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (outer, -1, inner)).movedim(1, 0)

    if outer == inner == 1:
        return term
    if isinstance(term, Dense):
        return Dense(rows(term.values).sum((1, 2)))
    return type(term)(*(rows(t).flatten(1, 3) if isinstance(t, Tensor) else t for t in term))  # type: ignore[arg-type]
