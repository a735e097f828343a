"""Norms that can be trusted, and the clipped sums that go with them.

A term's squared norm is quick to find, but it can overflow, underflow, or cancel: when a weight's
uses nearly undo each other, as in a siamese network, the Gram matrices leave only rounding noise.
So each such sample is multiplied out on its own, for its norm and again for its part of the sum,
unless the term is too small to matter beside the others, as in the first layers of a deep model.
"""

from collections import defaultdict
from itertools import compress
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sparsegrad_lab.per_sample.terms import Dense, Term

CANCELLED = 1 / 16  # of the squared norm that the uses would have, if they did not interfere


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def scaled_norm(values: Tensor) -> Tensor:
    """Along the first dimension. Divided by the largest first, no square is out of range."""
    largest = values.abs().amax(0).nan_to_num(1, 1).clamp(min=torch.finfo(values.dtype).tiny)
    return largest * vector_norm(values / largest, dim=0)


def rounded_inwards(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Towards zero, so that half precision cannot lift a clipped gradient over its limit."""
    if values.dtype == dtype:
        return values
    near = values.to(dtype)
    return near.where(near.abs() <= values.abs(), near.nextafter(torch.zeros_like(near)))


class Normed:
    """Some parameters' terms, with each sample's `norms` over all of them, in float32 or better."""

    def __init__(self, terms: dict[str, Term]) -> None:
        self.terms, self.doubtful = terms, defaultdict[str, list[int]](list)
        each = [_widened(term).squared_norms() for term in terms.values()]
        table = torch.stack([row for rows in zip(*each, strict=True) for row in rows])
        squared, apart, factor = table.chunk(3)  # each is (terms, B)
        limits = torch.finfo(table.dtype)
        least, most = limits.tiny / limits.eps, limits.max / len(terms)
        lowest, highest = map(float, table.aminmax())
        may_cancel = any(squares.norm is not squares.apart for squares in each)
        in_range = least < lowest and highest < most
        if in_range and not (may_cancel and (squared <= CANCELLED * apart).any()):
            self.norms = squared.sum(0).sqrt_()
            return
        trusted = (
            (squared > CANCELLED * apart) & (squared.minimum(factor) > least) & (squared < most)
        )
        norms = squared.where(trusted, 0).sqrt()
        negligible = limits.eps * norms.amax(0)
        # With no factors, a square can only underflow if the gradient is that small.
        dense = torch.tensor([[isinstance(t, Dense)] for t in terms.values()], device=table.device)
        trusted |= dense & (squared <= least) & (negligible.square() > least)
        for i, (name, doubts) in enumerate(zip(terms, (~trusted).tolist(), strict=True)):
            if samples := [b for b, doubt in enumerate(doubts) if doubt]:
                settled = _only(terms[name], samples).bound() <= negligible[samples]
                for b in compress(samples, (~settled).tolist()):
                    self.doubtful[name].append(b)
                    norms[i, b] = scaled_norm(one_sample(terms[name], b))
        self.norms = scaled_norm(norms)

    def take_sum(self, scale: Tensor) -> tuple[str, Tensor]:
        """The last term's name and weighted sum. Its factors are released."""
        name, term = self.terms.popitem()
        doubtful, term = self.doubtful[name], _widened(term)
        dtype = _dtype(term)
        quick = scale.to(dtype, copy=True) if doubtful or scale.dtype != dtype else scale
        for b in doubtful:
            quick[b] = 0
        total = term.weighted_sum(quick)
        for b in doubtful:
            total += scale[b] * one_sample(term, b).view_as(total)
        return name, total


def _dtype(term: Term) -> torch.dtype:
    return term.values.dtype if isinstance(term, Dense) else term.g.dtype


def _widened(term: Any) -> Term:
    if (dtype := _dtype(term)) == wide(dtype):
        return term
    return type(term)(*(t.to(wide(dtype)) if _has_values(t) else t for t in term))


def _only(term: Any, samples: list[int] | slice) -> Term:
    return _widened(type(term)(*(t[samples] if isinstance(t, Tensor) else t for t in term)))


def one_sample(term: Term, b: int) -> Tensor:
    return _only(term, slice(b, b + 1)).dense().flatten()


def _has_values(field: object) -> TypeGuard[Tensor]:
    """Unlike a lookup's ids."""
    return isinstance(field, Tensor) and (field.is_floating_point() or field.is_complex())
