"""A parameter's per-sample gradients, kept as factors where those are smaller, and their norms.

A linear layer's gradient for one sample is a sum of outer products. The factors of those are often
far smaller than the gradient, and they are enough to find its norm and a weighted sum over the
samples, which is all that clipping needs. So a `GradSample` has one of four forms, and each form
has these methods:

    dense()              the gradients themselves, which the caller reshapes to (B, *shape)
    squared_norms()      each sample's squared norm
    weighted_sum(scale)  the sum of the gradients, each times its entry of `scale`
    bound()              an upper bound on each sample's norm, found without squaring anything

A squared norm is quick to find, but it can overflow, underflow or cancel. It cancels when the uses
of a weight nearly undo each other, as in a siamese network, so that only rounding noise is left.
`Norms` looks out for all three.
"""

from collections import defaultdict
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sparsegrad_lab.batches import each_tensor

CANCELLED = 1 / 16  # a squared norm has cancelled if it is at most this share of `Squares.of_terms`


class Squares(NamedTuple):
    """Each sample's squared norm, with two more numbers that tell whether it can be trusted."""

    total: Tensor  # the squared norm
    of_terms: Tensor  # the sum of the squared norms of the sample's outer products
    factor: Tensor  # about the squared norm of the smaller factor, which may underflow by itself


class Dense(NamedTuple):
    """The gradients are written out."""

    values: Tensor  # (B, *shape)

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self) -> Squares:
        squared = _squared(self.values)
        return Squares(squared, squared, squared)

    def weighted_sum(self, scale: Tensor) -> Tensor:
        return torch.mv(_flat(self.values).T, scale)

    def bound(self) -> Tensor:
        return _sum_of_sizes(self.values)


class Outer(NamedTuple):
    """Sample b's gradient is the sum over t of the outer products g[b, t] ⊗ x[b, t]."""

    g: Tensor  # (B, T, out)
    x: Tensor  # (B, T, in)

    def dense(self) -> Tensor:
        return self.g.mT * self.x if self.g.shape[1] == 1 else self.g.mT.bmm(self.x)

    def squared_norms(self) -> Squares:
        """The squared norm is the sum over s and t of (g[s] · g[t]) (x[s] · x[t])."""
        g, x = self
        if g.shape[1] == 1:
            gg, xx = _squared(g), _squared(x)
            return Squares(squared := gg * xx, squared, gg.minimum(xx))
        gg, xx = g.bmm(g.mT), x.bmm(x.mT)
        return _sum_of_pairs(gg * xx, gg.amax((1, 2)).minimum(xx.amax((1, 2))))

    def weighted_sum(self, scale: Tensor) -> Tensor:
        """This is the ordinary product, with the narrower of each sample's factors rescaled."""
        (g, x), scale = self, scale.view(-1, 1, 1)
        g, x = (g * scale, x) if g.shape[2] <= x.shape[2] else (g, x * scale)
        return g.flatten(0, 1).T.mm(x.flatten(0, 1))

    def bound(self) -> Tensor:
        return _sum_of_sizes(self.g) * _sum_of_sizes(self.x)


class Lookup(NamedTuple):
    """Sample b adds g[b, t] to row ids[b, t] of a table. It is an `Outer` with a one-hot factor."""

    ids: Tensor  # (B, T)
    g: Tensor  # (B, T, width)
    rows: int

    def dense(self, add_to: Tensor | None = None) -> Tensor:
        B, _, width = self.g.shape
        tables = self.g.new_zeros(B, self.rows, width) if add_to is None else add_to
        return tables.scatter_add_(1, self.ids[..., None].expand_as(self.g), self.g)

    def squared_norms(self) -> Squares:
        same_row = self.ids[:, :, None] == self.ids[:, None, :]
        return _sum_of_pairs((self.g @ self.g.mT) * same_row)

    def weighted_sum(self, scale: Tensor, add_to: Tensor | None = None) -> Tensor:
        scaled = (self.g * scale[:, None, None]).flatten(0, 1)
        table = scaled.new_zeros(self.rows, scaled.shape[1]) if add_to is None else add_to
        return table.index_add_(0, self.ids.flatten(), scaled)

    def bound(self) -> Tensor:
        return _sum_of_sizes(self.g)


class Tied(NamedTuple):
    """The gradient is the sum of two, as for an embedding table that is also the output layer."""

    outer: Outer
    lookup: Lookup

    def dense(self) -> Tensor:
        return self.lookup.dense(add_to=self.outer.dense())

    def squared_norms(self) -> Squares:
        """|a + b|² = |a|² + |b|² + 2 a·b, and a product with one-hot rows only picks entries."""
        outer, lookup = self
        a, b = outer.squared_norms(), lookup.squared_norms()
        picked = outer.g.gather(2, lookup.ids[:, None].expand(-1, outer.g.shape[1], -1))
        both = (picked * (outer.x @ lookup.g.mT)).sum((1, 2))
        total = a.total + b.total + 2 * both
        return Squares(total, a.of_terms + b.of_terms, a.factor.minimum(b.factor))

    def weighted_sum(self, scale: Tensor) -> Tensor:
        return self.lookup.weighted_sum(scale, add_to=self.outer.weighted_sum(scale))

    def bound(self) -> Tensor:
        return self.outer.bound() + self.lookup.bound()


GradSample = Dense | Outer | Lookup | Tied
GradSamples = dict[str, GradSample]  # by name; a parameter that the model did not use is left out


def _flat(values: Tensor) -> Tensor:
    return values.flatten(1) if values.dim() > 1 else values.unsqueeze(1)


def _squared(values: Tensor) -> Tensor:
    norms = vector_norm(_flat(values), dim=1)
    return norms * norms


def _sum_of_sizes(values: Tensor) -> Tensor:
    return _flat(values).abs().sum(1)


def _sum_of_pairs(products: Tensor, factor: Tensor | None = None) -> Squares:
    """Returns the squared norms of sums, given the (B, T, T) dot products of their terms."""
    of_terms = products.diagonal(dim1=1, dim2=2).sum(1)
    return Squares(products.sum((1, 2)), of_terms, of_terms if factor is None else factor)


def transposed(grad: GradSample, shape: torch.Size) -> GradSample:
    """Returns the gradients of a matrix, given those of its transpose, which has this shape."""
    if isinstance(grad, Outer):
        return Outer(grad.x, grad.g)
    return Dense(grad.dense().reshape(-1, *shape).mT)


def regroup(grad: GradSample | Tensor, rows: int, B: int, inner: int) -> GradSample:
    """Returns the gradients of the B samples, given a rule's result for each row of its input.

    A sample has several rows if the batch was merged with time. Row i is then a part of sample
    (i // inner) % B.
    """

    def by_sample(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, B, inner)).movedim(1, 0)

    if isinstance(grad, Tensor):
        return Dense(grad if rows == B else by_sample(grad).sum((1, 2)))
    return grad if rows == B else each_tensor(lambda t: by_sample(t).flatten(1, 3), grad)


def compact(grad: GradSample) -> GradSample:
    """Returns the dense form, whose norm is cheaper, if it is under 4/3 of the factors' size."""
    if isinstance(grad, Outer):
        (_, T, rows), columns = grad.g.shape, grad.x.shape[2]
        return Dense(grad.dense()) if 4 * T * (rows + columns) > 3 * rows * columns else grad
    if isinstance(grad, Lookup) and grad.g.shape[1] ** 2 > grad.rows * grad.g.shape[2]:
        return Dense(grad.dense())
    return grad


def combine(uses: list[GradSample]) -> GradSample:
    """Returns the sum over all uses of a weight. Their norms could not be added: they interfere."""
    if len(uses) == 1:
        return uses[0]
    outers = [use for use in uses if isinstance(use, Outer)]
    lookups = [use for use in uses if isinstance(use, Lookup)]
    if len(outers) + len(lookups) < len(uses):
        first = uses[0].dense()
        return Dense(sum((use.dense().reshape(first.shape) for use in uses[1:]), first))

    def joined(factors: list[Tensor]) -> Tensor:  # more uses are like a longer sequence
        return torch.cat(factors, 1) if len(factors) > 1 else factors[0]

    if outers:
        outer = Outer(joined([use.g for use in outers]), joined([use.x for use in outers]))
    if not lookups:
        return compact(outer)
    ids, g = joined([use.ids for use in lookups]), joined([use.g for use in lookups])
    lookup = Lookup(ids, g, lookups[0].rows)
    return Tied(outer, lookup) if outers else compact(lookup)


class Norms:
    """Each sample's norm over all parameters, as `values`, in float32 or better.

    Where a squared norm cannot be trusted, that sample's gradient is multiplied out on its own,
    once for its norm and again for its part of the clipped sum.
    """

    def __init__(self, grads: GradSamples) -> None:
        self.grads = grads
        self.multiplied_out = defaultdict[str, list[int]](list)  # each parameter's samples
        each = [_widened(grad).squared_norms() for grad in grads.values()]
        # One table holds every total, then every sum over terms, then every factor.
        table = torch.stack([row for rows in zip(*each, strict=True) for row in rows])
        squares = Squares(*table.chunk(3))  # each of the three is (parameters, B)
        limits = torch.finfo(table.dtype)
        least, most = limits.tiny / limits.eps, limits.max / len(grads)
        lowest, highest = map(float, table.aminmax())
        may_cancel = any(one.total is not one.of_terms for one in each)
        cancels = may_cancel and (squares.total <= CANCELLED * squares.of_terms).any()
        if least < lowest and highest < most and not cancels:
            self.values = squares.total.sum(0).sqrt_()
        else:
            self.values = self._with_care(squares, least, most)

    def _with_care(self, squares: Squares, least: float, most: float) -> Tensor:
        """Returns the norms, when some squares have cancelled or are not within these limits."""
        squared, of_terms, factor = squares
        in_range = (squared.minimum(factor) > least) & (squared < most)
        trusted = in_range & (squared > CANCELLED * of_terms)
        norms = squared.where(trusted, 0).sqrt()
        # A gradient may be too small to matter beside the others, as in a deep model's first layer.
        negligible = torch.finfo(norms.dtype).eps * norms.amax(0)
        # With no factors, a square can only underflow if the gradient itself is that small.
        is_dense = trusted.new_tensor([[isinstance(grad, Dense)] for grad in self.grads.values()])
        trusted |= is_dense & (squared <= least) & (negligible.square() > least)
        for i, (name, row) in enumerate(zip(self.grads, trusted.tolist(), strict=True)):
            if samples := [b for b, is_trusted in enumerate(row) if not is_trusted]:
                is_small = _select(self.grads[name], samples).bound() <= negligible[samples]
                for b in compress(samples, (~is_small).tolist()):
                    self.multiplied_out[name].append(b)
                    norms[i, b] = safe_norm(one_sample(self.grads[name], b))
        return safe_norm(norms)

    def pop_weighted_sum(self, scale: Tensor) -> tuple[str, Tensor]:
        """Returns the last parameter's name and weighted sum, and lets go of its factors."""
        name, grad = self.grads.popitem()
        grad, samples = _widened(grad), self.multiplied_out[name]
        others = scale.to(_dtype(grad), copy=bool(samples))
        for b in samples:
            others[b] = 0
        total = grad.weighted_sum(others)
        for b in samples:
            total += scale[b] * one_sample(grad, b).view_as(total)
        return name, total


def one_sample(grad: GradSample, b: int) -> Tensor:
    """Returns sample b's gradient as a vector, in float32 or better."""
    return _select(grad, slice(b, b + 1)).dense().flatten()


def _select(grad: GradSample, samples: list[int] | slice) -> GradSample:
    return _widened(each_tensor(lambda t: t[samples], grad))


def _widened(grad: GradSample) -> GradSample:
    dtype = _dtype(grad)
    return grad if dtype == wide(dtype) else each_tensor(lambda t: t.to(wide(t.dtype)), grad)


def _dtype(grad: GradSample) -> torch.dtype:
    if isinstance(grad, Dense):
        return grad.values.dtype
    return (grad.outer if isinstance(grad, Tied) else grad).g.dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """Returns float32 for half precision, and any other dtype as it is."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def safe_norm(values: Tensor) -> Tensor:
    """Returns the norms along the first dimension, with no square that is out of range."""
    largest = values.abs().amax(0).nan_to_num(1, 1).clamp(min=torch.finfo(values.dtype).tiny)
    return largest * vector_norm(values / largest, dim=0)


def round_towards_zero(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values in this dtype, such that no clipped gradient is lifted over its limit."""
    if values.dtype == dtype:
        return values
    near = values.to(dtype)
    return near.where(near.abs() <= values.abs(), near.nextafter(torch.zeros_like(near)))
