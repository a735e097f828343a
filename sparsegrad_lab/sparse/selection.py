"""Which entries of a gradient a layer keeps. `select` is the way in.

A gradient is (samples, units) or (samples, channels, *positions), and a sample's N entries are
all those after the first dimension. A policy's `pick` names one of four ways to keep K of them:

    top       the K largest of each sample (meProp: Sun et al., ICML 2017)
    shared    the same units for all samples, which is meProp's other form
    sampled   importance sampling, which trades the bias of those two for variance
    random    any K, as a control

The picks are made of a few passes over the gradient, which a `Backend` provides. The last part of
this file has them in torch, for any device, and `kernels/select.py` has them compiled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.sparse.policies import Policy
from sparsegrad_lab.sparse.shares import History, Shares, add_batch, plan_shares

FEW = 2**16  # entries, for which drawing a random number each takes no time worth saving
MANY = 100  # samples, from which numpy's functions are faster than Python's


class Selector:
    """What backward needs of a sparse layer. It reads the settings, and updates `Y_max`."""

    policy: Policy
    depth: int
    # A float and not a buffer: `model.half()` would round a buffer, or overflow it.
    Y_max: float
    _history: History = 0.0, ()

    def current_history(self) -> History:
        """Returns how Y_max came about. A Y_max that was assigned starts a new history."""
        return self._history if self._history[0] == self.Y_max else (self.Y_max, ())

    def select(
        self, g: Tensor, Y: np.ndarray, backend: "Backend", sequences: int = 0
    ) -> "Selection":
        """Returns what is kept of g. `SparseLinear` explains `sequences`."""
        if not sequences:
            return select(g, Y, self, backend, (1, len(Y), len(Y)))
        tokens = int(np.count_nonzero(Y)) or 1  # padding has Y = 0
        return select(g, Y, self, backend, (1, sequences, tokens))


def select(
    g: Tensor, Y: np.ndarray, layer: Selector, backend: "Backend", divisors: Sequence[int]
) -> "Selection":
    """Returns what a layer keeps of the gradient g at its output, and updates its Y_max.

    Y is each sample's error. `divisors` are what the loss may have divided by (see `shares`).
    """
    policy, (samples, *sizes) = layer.policy, g.shape
    pick, N = policy.pick, math.prod(sizes)
    candidates = Y if len(Y) < MANY else Y.max(initial=-np.inf, where=np.inf > Y, keepdims=True)
    errors = [*filter(math.isfinite, candidates.tolist())]
    history, Y_max_for_batch = add_batch(
        layer.current_history(), errors, divisors, policy.decay, Y.dtype.char
    )
    shares = backend.plan_shares(Y, N, policy, Y_max_for_batch, layer.depth)
    # The other picks may pool the batch, where one sample's inf or NaN leaves nothing to compare.
    can_pick = samples * N and (shares.finite or pick in ("top", "random"))
    if not can_pick or (isinstance(pick, str) and _total(shares.K) == samples * N):
        kept = Selection(g, np.full(samples, N, np.int64), shares)
    elif isinstance(pick, str):
        kept = _PICKS[pick](g, shares, backend)
    else:
        kept = _pick_with(pick, g, shares)
    if shares.finite:
        vars(layer).update(Y_max=history[0], _history=history)  # a module's `setattr` is slow
    return kept


def _total(K: np.ndarray) -> int:
    return sum(K.tolist()) if len(K) < MANY else int(K.sum())


# What is kept. A mask is made only when something asks for it, since the kernels need none.


@dataclass
class Selection:
    """The backward pass uses `values` where `mask` is True. This base class keeps everything."""

    g: Tensor
    K: np.ndarray  # the number of entries that each sample kept
    shares: Shares

    def __post_init__(self) -> None:
        self.count: int = _total(self.K)

    @property
    def mask(self) -> Tensor:
        return torch.ones((), dtype=torch.bool, device=self.g.device).expand(self.g.shape)

    @property
    def values(self) -> Tensor:
        return self.g

    @property
    def density(self) -> float:
        return self.count / size if (size := self.g.numel()) else 1.0

    def masked(self) -> Tensor:
        """Returns the values, with zeros for the entries that were dropped."""
        if self.density == 1:
            return self.values
        # A product is faster than `where`, and safe: an inf or a NaN is never dropped.
        return self.mask.view(torch.uint8).to(self.g.dtype).mul_(self.values)


@dataclass
class Marked(Selection):
    """The kept entries are marked in a mask that is there already."""

    marks: Tensor
    units: Tensor | None = None  # the kept units or channels, if all samples share them

    @property
    def mask(self) -> Tensor:
        return self.marks


@dataclass
class Top(Selection):
    """Each sample keeps its K largest magnitudes."""

    backend: "Backend"

    @cached_property
    def mask(self) -> Tensor:
        return self.backend.top_mask(self.g, self.K)


@dataclass
class Sampled(Selection):
    """An entry is kept with the probability p = min(1, |g| / cut)."""

    cut: float
    draws: "Draws"

    @cached_property
    def mask(self) -> Tensor:
        return _drawn(self.g, self.cut, self.draws)

    @property
    def values(self) -> Tensor:
        """Returns g / p, so that each entry's expected value is g."""
        p = _magnitudes(self.g).div_(self.cut).clamp_(max=1)
        return (self.g / p.where(self.mask, 1)).to(self.g.dtype)


class Draws(NamedTuple):
    """A uniform random number for each entry: its place's minus its sample's, modulo 1.

    For a large gradient, drawing a number for every entry would take longer than the products, so
    the samples share one row of places. Any two entries' numbers are still independent, which is
    all that a gradient's mean and variance depend on.
    """

    places: Tensor  # (samples, N) or (1, N)
    samples: Tensor  # (samples,)

    @staticmethod
    def draw(samples: int, N: int, like: Tensor) -> "Draws":
        dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
        is_small = samples * N <= FEW
        places = torch.rand(samples if is_small else 1, N, dtype=dtype, device=like.device)
        shifts = places.new_zeros(samples)
        return Draws(places, shifts if is_small else shifts.uniform_())


# The picks.


def _pick_top(g: Tensor, shares: Shares, backend: "Backend") -> Selection:
    return Top(g, shares.K, shares, backend)


def _pick_random(g: Tensor, shares: Shares, backend: "Backend") -> Selection:
    scores = torch.rand(g.shape, dtype=torch.float32, device=g.device)
    return Marked(g, shares.K, shares, backend.top_mask(scores, shares.K))


def _pick_sampled(g: Tensor, shares: Shares, backend: "Backend") -> Selection:
    cut = _find_cut(g, shares, backend)
    draws = Draws.draw(len(shares.K), shares.N, g)
    return Sampled(g, backend.count_drawn(g, cut, draws), shares, cut, draws)


def _find_cut(g: Tensor, shares: Shares, backend: "Backend") -> float:
    """Returns the cut at which the probabilities min(1, |g| / cut) sum to the batch's K."""
    total, certain = int(shares.K.sum()), 0
    if backend.split_at(g, 0.0)[0] <= total:  # there is room for all but the zeros
        return 0.0
    cut = sum(shares.Y.tolist()) / total
    while True:  # capping an entry at 1 leaves more for the rest, which may push others over
        capped, rest = backend.split_at(g, cut)
        if not certain < capped < total:
            return cut
        cut, certain = rest / (total - capped), capped


def _pick_shared(g: Tensor, shares: Shares, backend: "Backend") -> Selection:
    """Keeps the units or channels whose magnitudes have the largest sums over the batch."""
    units = g.shape[1]
    share = min(max(shares.ratio.mean(), shares.ratio.min()), shares.ratio.max())  # exact if equal
    count = np.rint([units * share]).clip(1, units).astype(np.int64)
    if g.dim() == 2:
        sums = _magnitudes(g)
    else:  # each feature map's sum, with no copy of the whole gradient
        of_each_map, _ = backend.errors_and_sum(g.flatten(0, 1), False)
        sums = torch.from_numpy(of_each_map).view(-1, units).to(g.device)
    chosen = backend.top_mask(sums.sum(0, keepdim=True), count)
    mask = chosen.view(1, units, *[1] * (g.dim() - 2)).expand(g.shape)
    K = count.repeat(len(g)) * (shares.N // units)
    return Marked(g, K, shares, mask, chosen[0].nonzero()[:, 0])


def _pick_with(function: Callable[[Tensor, Tensor], object], g: Tensor, shares: Shares) -> Marked:
    """Calls the user's own pick. It gets a copy, since autograd may pass g to other layers too."""
    name = getattr(function, "__name__", None) or f"{function!r:.80}"
    rows = g.clone(memory_format=torch.contiguous_format).flatten(1)
    try:
        kept = function(rows, torch.tensor(shares.K, device=g.device))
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
        return Marked(values, mask.flatten(1).count_nonzero(1).cpu().numpy(), shares, mask)
    raise ValueError(
        f"pick={name} must return g with the dropped entries zero, as a tensor of shape "
        f"{tuple(rows.shape)}, got {got}"
    )


_PICKS = {
    "top": _pick_top,
    "random": _pick_random,
    "sampled": _pick_sampled,
    "shared": _pick_shared,
}


# The passes over a gradient, in torch.


def _magnitudes(g: Tensor) -> Tensor:
    """Returns |g| in float32 at least. In float16, a hundred gradients of 1000 would sum to inf."""
    magnitude = g.detach().abs()
    return magnitude.to(torch.promote_types(magnitude.dtype, torch.float32))


def _row_sums(values: Tensor) -> Tensor:
    """Returns each sample's sum. On the CPU it is in float64, as the kernels must agree with it."""
    return values.flatten(1).sum(1, dtype=torch.float64 if values.is_cpu else None)


def errors_and_sum(g: Tensor, wants_sum: bool) -> tuple[np.ndarray, Tensor | None]:
    """Returns each sample's Y and, if wanted, the sum of g over the samples, for a linear bias."""
    magnitude = _magnitudes(g)
    return _row_sums(magnitude).to(magnitude.dtype).cpu().numpy(), g.sum(0) if wants_sum else None


def top_mask(scores: Tensor, K: np.ndarray) -> Tensor:
    """Returns True at the K[i] largest magnitudes of sample i. Among equals, the first ones win."""
    magnitude = scores.detach().flatten(1).abs().nan_to_num_(torch.inf, torch.inf)
    counts = torch.from_numpy(K).to(scores.device).unsqueeze(1)
    cut = magnitude.topk(int(K.max())).values.gather(1, counts - 1)  # each row's K-th largest
    above, tied = magnitude > cut, magnitude == cut
    places_left = counts - above.sum(1, keepdim=True)
    return (above | (tied & (tied.cumsum(1) <= places_left))).reshape(scores.shape)


def split_at(g: Tensor, cut: float) -> tuple[int, float]:
    """Returns how many magnitudes lie above the cut, and the sum of the others."""
    magnitude = _magnitudes(g)
    over = magnitude > cut
    return int(over.count_nonzero()), float(_row_sums(magnitude.masked_fill_(over, 0)).sum())


def _drawn(g: Tensor, cut: float, draws: Draws) -> Tensor:
    """Returns a mask in which each entry is True with the probability min(1, |g| / cut)."""
    uniform = (draws.places - draws.samples[:, None]).remainder_(1)
    return uniform.mul_(cut).view(g.shape) < _magnitudes(g)


def count_drawn(g: Tensor, cut: float, draws: Draws) -> np.ndarray:
    """Returns how many entries importance sampling keeps of each sample."""
    return _drawn(g, cut, draws).flatten(1).count_nonzero(1).cpu().numpy()


class Backend(NamedTuple):
    """The functions of these names, either in torch or compiled. Both give the same results."""

    errors_and_sum: Callable[[Tensor, bool], tuple[np.ndarray, Tensor | None]]
    plan_shares: Callable[[np.ndarray, int, Policy, float, int], Shares]
    top_mask: Callable[[Tensor, np.ndarray], Tensor]
    split_at: Callable[[Tensor, float], tuple[int, float]]
    count_drawn: Callable[[Tensor, float, Draws], np.ndarray]


IN_TORCH = Backend(errors_and_sum, plan_shares, top_mask, split_at, count_drawn)
