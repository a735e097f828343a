"""The passes over a gradient that the picks are made of, in torch and for any device.

A gradient is (samples, units) or (samples, channels, *positions), and a sample's N entries are
all those after the first dimension. The kernels have a twin of each pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.sparse.policies import Policy
from sparsegrad_lab.sparse.shares import Budget, plan_budget

FEW = 2**16  # entries, for which drawing a random number each takes no time worth saving


class Lots(NamedTuple):
    """An entry's uniform number is its place's minus its sample's, modulo 1.

    Even if the samples share one row of places, any two of those are independent, which is all
    that a gradient's mean and variance depend on.
    """

    places: Tensor  # (samples, N) or (1, N)
    samples: Tensor  # (samples,)

    @staticmethod
    def draw(samples: int, N: int, like: Tensor) -> "Lots":
        """For a large gradient, a number for every entry would take longer than the products."""
        kind: Any = {
            "dtype": torch.promote_types(like.dtype.to_real(), torch.float32),
            "device": like.device,
        }
        if samples * N <= FEW:
            return Lots(torch.rand(samples, N, **kind), torch.zeros(samples, **kind))
        return Lots(torch.rand(1, N, **kind), torch.rand(samples, **kind))


class Ranking(NamedTuple):
    survey: Callable[[Tensor, bool], tuple[np.ndarray, Tensor | None]]
    plan_budget: Callable[[np.ndarray, int, Policy, float, int], Budget]
    top_mask: Callable[[Tensor, np.ndarray], Tensor]
    split_at: Callable[[Tensor, float], tuple[int, float]]
    count_drawn: Callable[[Tensor, float, Lots], np.ndarray]


def magnitudes(g: Tensor) -> Tensor:
    """In float16, a hundred gradients of 1000 would already sum to inf."""
    magnitude = g.detach().abs()
    return magnitude.to(torch.promote_types(magnitude.dtype, torch.float32))


def _row_sums(values: Tensor) -> Tensor:
    """In float64 on the CPU, where the kernels must agree with it."""
    return values.flatten(1).sum(1, dtype=torch.float64 if values.is_cpu else None)


def survey(g: Tensor, summed: bool) -> tuple[np.ndarray, Tensor | None]:
    """Y for each sample; and if asked for, the sum over the samples, which a linear bias gets."""
    magnitude = magnitudes(g)
    return _row_sums(magnitude).to(magnitude.dtype).cpu().numpy(), g.sum(0) if summed else None


def top_mask(scores: Tensor, K: np.ndarray) -> Tensor:
    """True at the K[i] largest magnitudes of sample i. Among equals, the first ones win."""
    magnitude = scores.detach().flatten(1).abs().nan_to_num_(torch.inf, torch.inf)
    counts = torch.from_numpy(K).to(scores.device).unsqueeze(1)
    cut = magnitude.topk(int(K.max())).values.gather(1, counts - 1)  # each row's K-th largest
    above, tied = magnitude > cut, magnitude == cut
    places_left = counts - above.sum(1, keepdim=True)
    return (above | (tied & (tied.cumsum(1) <= places_left))).reshape(scores.shape)


def split_at(g: Tensor, cut: float) -> tuple[int, float]:
    """How many magnitudes lie above the cut, and the sum of the others."""
    magnitude = magnitudes(g)
    over = magnitude > cut
    return int(over.count_nonzero()), float(_row_sums(magnitude.masked_fill_(over, 0)).sum())


def drawn(g: Tensor, cut: float, lots: Lots) -> Tensor:
    """True with the probability min(1, |g| / cut)."""
    uniform = (lots.places - lots.samples[:, None]).remainder_(1)
    return uniform.mul_(cut).view(g.shape) < magnitudes(g)


def count_drawn(g: Tensor, cut: float, lots: Lots) -> np.ndarray:
    return drawn(g, cut, lots).flatten(1).count_nonzero(1).cpu().numpy()


IN_TORCH = Ranking(survey, plan_budget, top_mask, split_at, count_drawn)
