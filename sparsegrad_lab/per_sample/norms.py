"""Norms that can be trusted, and the clipped sums that go with them.

A term's squared norm is quick to find, but it can overflow, underflow, or cancel: when a weight's
uses nearly undo each other, as in a siamese network, the Gram matrices leave only rounding noise.
So each such sample is multiplied out on its own, for its norm and again for its part of the sum.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sparsegrad_lab.per_sample.terms import Term, in_range

CANCELLED = 1 / 16  # of the squared norm that the uses would have, if they did not interfere


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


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
    """A term with its samples' `norms`, in float32 or better."""

    def __init__(self, term: Term) -> None:
        self.term: Any = term
        squared, apart = self._part(slice(None)).squared_norms()
        doubtful = ~((squared > CANCELLED * apart) & in_range(squared))
        self.norms, self.doubtful = squared.sqrt(), list[int]()
        if doubtful.any():
            self.norms[doubtful] = 0
            factors = (t.reshape(len(t), -1).any(1) for t in self.term if _has_values(t))
            self.doubtful = torch.stack([doubtful, *factors]).all(0).nonzero()[:, 0].tolist()
            for b in self.doubtful:
                self.norms[b] = scaled_norm(self.sample(b))

    def _part(self, samples: slice) -> Term:
        def part(t: Tensor) -> Tensor:
            return t[samples].to(wide(t.dtype)) if _has_values(t) else t[samples]

        return type(self.term)(*(part(t) if isinstance(t, Tensor) else t for t in self.term))

    def sample(self, b: int) -> Tensor:
        return self._part(slice(b, b + 1)).dense().flatten()

    def weighted_sum(self, scale: Tensor) -> Tensor:
        term, quick = self._part(slice(None)), scale.to(self.norms.dtype, copy=True)
        quick[self.doubtful] = 0
        total = term.weighted_sum(quick).flatten()
        for b in self.doubtful:
            total += scale[b] * self.sample(b)
        return total


def _has_values(field: object) -> TypeGuard[Tensor]:
    """Unlike a lookup's ids."""
    return isinstance(field, Tensor) and (field.is_floating_point() or field.is_complex())
