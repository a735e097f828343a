"""Which entries of a gradient are kept.

`top` and `shared` are meProp's two forms (Sun et al., ICML 2017). `sampled` is importance
sampling: it trades their bias for variance. `random` is the control.

A mask is made only when something asks for it. The kernels list the kept entries without one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.sparse.ranking import Lots, Ranking, drawn, magnitudes
from sparsegrad_lab.sparse.shares import Budget


@dataclass
class Selection:
    """The backward pass uses `values` where `mask` is True. Both have the gradient's shape."""

    g: Tensor
    K: np.ndarray  # (samples,) entries kept
    budget: Budget

    def __post_init__(self) -> None:
        self.count: int = sum(self.K.tolist())

    @property
    def mask(self) -> Tensor:
        """This base keeps everything."""
        return torch.ones((), dtype=torch.bool, device=self.g.device).expand(self.g.shape)

    @property
    def values(self) -> Tensor:
        return self.g

    @property
    def density(self) -> float:
        return self.count / size if (size := self.g.numel()) else 1.0

    def masked(self) -> Tensor:
        if self.density == 1:
            return self.values
        # A product is faster than `where`, and safe: an inf or a NaN is never dropped.
        return self.mask.view(torch.uint8).to(self.g.dtype).mul_(self.values)


@dataclass
class Marked(Selection):
    marks: Tensor
    units: Tensor | None = None  # the kept units or channels, if all samples share them

    @property
    def mask(self) -> Tensor:
        return self.marks


@dataclass
class Top(Selection):
    ranking: Ranking

    @cached_property
    def mask(self) -> Tensor:
        return self.ranking.top_mask(self.g, self.K)


@dataclass
class Sampled(Selection):
    """An entry is kept with the probability p = min(1, |g| / cut)."""

    cut: float
    lots: Lots

    @cached_property
    def mask(self) -> Tensor:
        return drawn(self.g, self.cut, self.lots)

    @property
    def values(self) -> Tensor:
        """Divided by p, so that each entry's expected value is g."""
        p = magnitudes(self.g).div_(self.cut).clamp_(max=1)
        return (self.g / p.where(self.mask, 1)).to(self.g.dtype)


def pick_top(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    return Top(g, budget.K, budget, ranking)


def pick_random(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    lots = torch.rand(g.shape, dtype=torch.float32, device=g.device)
    return Marked(g, budget.K, budget, ranking.top_mask(lots, budget.K))


def find_cut(g: Tensor, budget: Budget, ranking: Ranking) -> float:
    """The cut at which the probabilities min(1, |g| / cut) sum to the batch's K."""
    total, certain = int(budget.K.sum()), 0
    if ranking.split_at(g, 0.0)[0] <= total:  # there is room for all but the zeros
        return 0.0
    cut = sum(budget.Y.tolist()) / total
    while True:  # capping an entry at 1 frees budget for the rest, which may push more over
        capped, rest = ranking.split_at(g, cut)
        if not certain < capped < total:
            return cut
        cut, certain = rest / (total - capped), capped


def pick_sampled(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    cut = find_cut(g, budget, ranking)
    lots = Lots.draw(len(budget.K), budget.N, g)
    return Sampled(g, ranking.count_drawn(g, cut, lots), budget, cut, lots)


def pick_shared(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    units = g.shape[1]
    share = min(max(budget.ratio.mean(), budget.ratio.min()), budget.ratio.max())  # exact if equal
    count = np.rint([units * share]).clip(1, units).astype(np.int64)
    if g.dim() == 2:
        sums = magnitudes(g)
    else:  # each feature map's sum, with no copy of the whole gradient
        sums = (
            torch.from_numpy(ranking.survey(g.flatten(0, 1), False)[0]).view(-1, units).to(g.device)
        )
    chosen = ranking.top_mask(sums.sum(0, keepdim=True), count)
    mask = chosen.view(1, units, *[1] * (g.dim() - 2)).expand(g.shape)
    K = count.repeat(len(g)) * (budget.N // units)
    return Marked(g, K, budget, mask, chosen[0].nonzero()[:, 0])


def pick_with(function: Callable[[Tensor, Tensor], Any], g: Tensor, budget: Budget) -> Selection:
    """The user's own. It gets copies, since autograd may pass the same g to other layers."""
    name = getattr(function, "__name__", None) or f"{function!r:.80}"
    rows = g.clone(memory_format=torch.contiguous_format).flatten(1)
    try:
        kept = function(rows, torch.tensor(budget.K, device=g.device))
    except Exception as error:
        error.add_note(f"pick={name} was called as {name}(g, K), with g of {tuple(rows.shape)}")
        raise
    if not isinstance(kept, Tensor):
        got = f"{kept!r:.80}"
    elif kept.shape != rows.shape:
        got = f"shape {tuple(kept.shape)}"
    elif kept.layout != torch.strided or not (kept.is_floating_point() or kept.is_complex()):
        got = f"a {kept.layout} tensor of {kept.dtype}"
    elif kept.isnan().any():
        got = f"nan for sample {int(kept.isnan().any(1).nonzero()[0])}"
    else:
        values = kept.to(g).reshape(g.shape)
        mask = values != 0
        return Marked(values, mask.flatten(1).count_nonzero(1).cpu().numpy(), budget, mask)
    raise ValueError(
        f"pick={name} must return g with the dropped entries zero, as a tensor of shape "
        f"{tuple(rows.shape)}, got {got}"
    )


BY_NAME = {"top": pick_top, "random": pick_random, "sampled": pick_sampled, "shared": pick_shared}
