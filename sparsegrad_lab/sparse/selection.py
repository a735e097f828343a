"""From a gradient to a mask: how many entries each sample keeps, and which.

A gradient is (samples, units) or (samples, channels, *positions), and a sample's N entries are
all those after the first dimension. Everything is vectorised and runs on any device.

`top` and `shared` are meProp's two forms (Sun et al., ICML 2017). `sampled` is importance
sampling: it trades their bias for variance. `random` is the control.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.sparse.policies import Policy


class Rule:
    """What selection knows of a layer. It is read when backward runs, which also raises Y_max."""

    policy: Policy
    depth: int
    # A float and not a buffer: `model.half()` would round a buffer, or overflow it.
    Y_max: float

    def choose(self, g: Tensor, ranking: "Ranking") -> "Selection":
        return select(g, self, ranking)


class Ranking(NamedTuple):
    """The two passes over a gradient that take time. The kernels have a twin of each."""

    errors: Callable[[Tensor], np.ndarray]
    top_mask: Callable[[Tensor, np.ndarray], Tensor]


@dataclass(frozen=True)
class Budget:
    """What the policy allows one batch. The arrays have one entry per sample."""

    Y: np.ndarray  # the error, sum |g|
    Y_max: float  # the largest Y so far, this batch included
    ratio: np.ndarray  # the policy's share, before rounding
    K: np.ndarray  # entries to keep
    N: int  # entries there are
    finite: bool  # False if any sample has an inf or a NaN


@dataclass(frozen=True)
class Selection:
    """The backward pass uses `values` where `mask` is True. Both have the gradient's shape."""

    values: Tensor  # the gradient itself, except that `sampled` scales it up
    mask: Tensor
    K: np.ndarray  # (samples,) entries kept
    budget: Budget
    units: Tensor | None = None  # the kept units or channels, if all samples share them

    @property
    def count(self) -> int:
        return sum(self.K.tolist())

    @property
    def density(self) -> float:
        return self.count / self.mask.numel() if self.mask.numel() else 1.0

    def masked(self) -> Tensor:
        # A product is faster than `where`, and safe: an inf or a NaN is never dropped.
        return (
            self.values
            if self.density == 1
            else self.mask.view(torch.uint8).to(self.values.dtype).mul_(self.values)
        )


def _magnitude(g: Tensor) -> Tensor:
    """In float16, a hundred gradients of 1000 would already sum to inf."""
    magnitude = g.detach().abs()
    return magnitude.to(torch.promote_types(magnitude.dtype, torch.float32))


def errors(g: Tensor) -> np.ndarray:
    """Y for each sample. Summed in float64 on the CPU, where the kernels must agree with it."""
    magnitude = _magnitude(g).flatten(1)
    Y = magnitude.sum(1, dtype=torch.float64 if g.is_cpu else None)
    return Y.to(magnitude.dtype).cpu().numpy()


def plan_budget(Y: np.ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> Budget:
    values = Y.tolist()
    if not all(map(math.isfinite, values)):
        # A sample with an inf or a NaN keeps everything: GradScaler has to see it.
        finite = np.isfinite(Y)
        rest = plan_budget(np.where(finite, Y, 0), N, policy, Y_max, depth)
        ratio, K = np.where(finite, rest.ratio, 1), np.where(finite, rest.K, N)
        return Budget(Y.astype(np.float64), rest.Y_max, ratio, K, N, finite=False)
    if values:
        # Rounded to Y's precision, which is the state dict's, so a resumed run is exact.
        Y_max = max(float(Y.dtype.type(Y_max * policy.decay)), *values)
    Y = Y.astype(np.float64)
    ratio = _checked(policy.share(Y, Y_max, depth), policy, Y)
    K = np.minimum(np.maximum(np.rint(N * ratio), 1), N)  # rint rounds half to even
    return Budget(Y, Y_max, ratio, K.astype(np.int64), N, finite=True)


def _checked(share: Any, policy: Policy, Y: np.ndarray) -> np.ndarray:
    """A subclass may return anything. One number serves all samples."""
    ratio = np.asarray(share)
    if ratio.dtype.kind not in "biuf" or ratio.shape not in (Y.shape, ()):
        got = f"{share!r:.80} of shape {ratio.shape}"
    elif np.isnan(ratio := np.full(Y.shape, ratio, np.float64)).any():
        got = f"nan for Y = {Y[np.isnan(ratio)][0]:g}"
    else:
        return ratio
    raise ValueError(
        f"{type(policy).__name__}.share must return one number from 0 to 1 for each of the "
        f"{len(Y)} samples, got {got}"
    )


def top_mask(scores: Tensor, K: np.ndarray) -> Tensor:
    """True at the K[i] largest magnitudes of sample i. Among equals, the first ones win."""
    magnitude = scores.detach().flatten(1).abs().nan_to_num_(torch.inf, torch.inf)
    counts = torch.from_numpy(K).to(scores.device).unsqueeze(1)
    cut = magnitude.topk(int(K.max())).values.gather(1, counts - 1)  # each row's K-th largest
    above, tied = magnitude > cut, magnitude == cut
    places_left = counts - above.sum(1, keepdim=True)
    return (above | (tied & (tied.cumsum(1) <= places_left))).reshape(scores.shape)


IN_TORCH = Ranking(errors, top_mask)


def pick_top(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    return Selection(g, ranking.top_mask(g, budget.K), budget.K, budget)


def pick_random(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    lots = torch.rand(g.shape, dtype=torch.float32, device=g.device)
    return Selection(g, ranking.top_mask(lots, budget.K), budget.K, budget)


def keep_probability(magnitude: Tensor, total: int) -> Tensor:
    """p = min(1, magnitude / cut), with the cut at which p sums to `total`."""
    if magnitude.count_nonzero() <= total:
        return magnitude.sign()
    cut, certain = magnitude.sum() / total, 0
    # Capping an entry at 1 frees budget for the rest, which may push more of them over.
    while certain < (capped := int((over := magnitude > cut).count_nonzero())) < total:
        cut, certain = magnitude.masked_fill(over, 0).sum() / (total - capped), capped
    return (magnitude / cut).clamp_(max=1)


def pick_sampled(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    p = keep_probability(_magnitude(g), int(budget.K.sum()))
    mask = torch.rand(g.shape, dtype=p.dtype, device=g.device) < p
    values = (g / p.where(mask, 1)).to(g.dtype)  # so that each entry's expected value is g
    return Selection(values, mask, mask.flatten(1).count_nonzero(1).cpu().numpy(), budget)


def pick_shared(g: Tensor, budget: Budget, ranking: Ranking) -> Selection:
    units = g.shape[1]
    share = min(max(budget.ratio.mean(), budget.ratio.min()), budget.ratio.max())  # exact if equal
    count = np.rint([units * share]).clip(1, units).astype(np.int64)
    if g.dim() == 2:
        sums = _magnitude(g)
    else:  # each feature map's sum, with no copy of the whole gradient
        sums = torch.from_numpy(ranking.errors(g.flatten(0, 1))).view(-1, units).to(g.device)
    chosen = ranking.top_mask(sums.sum(0, keepdim=True), count)
    mask = chosen.view(1, units, *[1] * (g.dim() - 2)).expand(g.shape)
    K = count.repeat(len(g)) * (budget.N // units)
    return Selection(g, mask, K, budget, chosen[0].nonzero()[:, 0])


_PICKS = {"top": pick_top, "random": pick_random, "sampled": pick_sampled, "shared": pick_shared}


def select(g: Tensor, rule: Rule, ranking: Ranking) -> Selection:
    """What a layer keeps of the gradient g at its output."""
    policy = rule.policy
    budget = plan_budget(ranking.errors(g), g.shape[1:].numel(), policy, rule.Y_max, rule.depth)
    if budget.finite:
        rule.Y_max = budget.Y_max
    # Two picks pool the batch, so one sample's inf or NaN leaves them nothing to compare.
    if min(budget.K.tolist(), default=budget.N) == budget.N or (
        not budget.finite and policy.pick in ("sampled", "shared")
    ):
        everything = torch.ones((), dtype=torch.bool, device=g.device).expand(g.shape)
        return Selection(g, everything, np.full(len(g), budget.N), budget)
    return _PICKS[policy.pick](g, budget, ranking)
