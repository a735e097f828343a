"""Lessons 02 and 03 ask for the mask, TinyProp's K, an unbiased pick, and a sum of kept rows."""

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab.exercises.exercise import Case, Exercise, as_array, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import watch


def keep_largest(g: Tensor, K: Tensor) -> Tensor:
    rank = g.abs().argsort(dim=1, descending=True).argsort(dim=1)  # 0 for a row's largest
    return g * (rank < K[:, None])


def _keeping(score: Tensor, g: Tensor, K: Tensor) -> Tensor:
    return g * (score.argsort(dim=1, descending=True).argsort(dim=1) < K[:, None])


KEEP_LARGEST = Exercise(
    solution=keep_largest,
    cases=lambda: [
        (numbers(3, 6), torch.tensor([2, 1, 4])),
        (numbers(2, 5), torch.tensor([5, 1])),
        *((numbers(b, N), torch.randint(1, N, (b,))) for b, N in [(1, 9), (8, 8), (6, 50)]),
    ],
    hints=(
        "Go by magnitude, one row at a time, and keep the sign. A loop with `topk` will do.",
        "Without a loop: `argsort` twice gives each entry's rank in its row. Compare that with "
        "`K[:, None]`.",
    ),
    mistakes={
        "That ranks by value, so large negative entries are lost. Rank by g.abs().": (
            lambda g, K: _keeping(g, g, K)
        ),
        "The right entries are kept, but their signs are lost.": (
            lambda g, K: keep_largest(g, K).abs()
        ),
        "That keeps the smallest entries. Sort with descending=True.": (
            lambda g, K: _keeping(-g.abs(), g, K)
        ),
        "That is the mask itself. Multiply g by it.": lambda g, K: keep_largest(g, K) != 0,
        "Each row keeps one entry too many.": lambda g, K: keep_largest(g, K + 1),
        "Each row keeps one entry too few: the K-th largest belongs in.": (
            lambda g, K: keep_largest(g, K - 1)
        ),
        "Every row keeps the same number of entries. Row i has its own, K[i].": [
            lambda g, K: keep_largest(g, K[:1]),
            lambda g, K: keep_largest(g, K.max()[None]),
        ],
        "One argsort says which entry has each rank. A second turns that into each entry's rank.": (
            lambda g, K: g * (g.abs().argsort(dim=1, descending=True) < K[:, None])
        ),
    },
)


def tinyprop_K(
    g: Tensor, Y_max: float, S_min: float, S_max: float, zeta: float, depth: int
) -> Tensor:
    N, Y = g.shape[1], g.abs().sum(dim=1)
    share = (S_min + (S_max - S_min) * Y / Y.max().clamp(min=Y_max)) * zeta**depth
    return (N * share).round().clamp(1, N).long()


def _K_but(
    error: Function = lambda g: g.abs().sum(1),
    largest: Function = lambda old, Y: max(old, Y.max()),
    rounded: Function = lambda K: K.round().clamp(min=1),
    power: Function = int,
) -> Function:
    """Returns `tinyprop_K` with one of its steps replaced."""

    def K(g: Tensor, Y_max: float, S_min: float, S_max: float, zeta: float, depth: int) -> Tensor:
        Y, N = error(g), g.shape[1]
        share = S_min + (S_max - S_min) * Y / largest(Y_max, Y)
        return rounded(N * share * zeta ** power(depth)).clamp(max=N)

    return K


def _errors(samples: int, N: int, *settings: float) -> Case:
    """Returns a case with errors of several sizes, in which no K could round both ways."""
    g = numbers(samples, N) * torch.tensor([[0.6], [1], [0.3], [0.1], [0]])[:samples]
    near = (_K_but(rounded=torch.frac)(g, *settings) - 0.5).abs().min() < 1e-3
    return _errors(samples, N, *settings) if near else (g, *settings)


TINYPROP_K = Exercise(
    solution=tinyprop_K,
    cases=lambda: [
        (torch.tensor([[1.0, -1] * 5, [0.5, -0.5] * 5, [0.0] * 10]), 10.0, 0.2, 0.8, 1.0, 0),
        _errors(5, 100, 80.0, 0.1, 0.8, 0.9, 2),
        _errors(4, 64, 5.0, 0.05, 0.5, 0.7, 1),
        _errors(5, 30, 20.0, 0.0, 0.6, 0.5, 3),
        _errors(5, 200, 70.0, 0.3, 1.0, 0.8, 0),
    ],
    hints=(
        "Start from `Y = g.abs().sum(dim=1)`. This batch may raise `Y_max`.",
        "Then follow the formula: the line, times `zeta**depth`, times N. Finish with `round()` "
        "and `clamp(1, N)`.",
    ),
    mistakes={
        "Y sums magnitudes. Without abs(), positive and negative entries cancel.": _K_but(
            error=lambda g: g.sum(1)
        ),
        "Y is the sum of a row's magnitudes, and not their mean or their norm.": [
            _K_but(error=lambda g: g.abs().mean(1)),
            _K_but(error=lambda g: g.norm(dim=1)),
        ],
        "Y_max must include this batch, or Y / Y_max can pass 1.": _K_but(
            largest=lambda old, _: old
        ),
        "That forgets earlier batches. Use the larger of Y_max and this batch's largest Y.": _K_but(
            largest=lambda _, Y: Y.max()
        ),
        "All samples share one Y_max, which includes the largest Y of the whole batch.": [
            _K_but(largest=lambda old, Y: Y.clamp(min=old)),
            _K_but(largest=lambda old, Y: Y.cummax(0).values.clamp(min=old)),
        ],
        "That rounds down: long() and int() cut the fraction off. Call round() first.": _K_but(
            rounded=lambda K: K.floor().clamp(min=1)
        ),
        "That rounds up. Use round(), which goes to the nearest whole number.": _K_but(
            rounded=lambda K: K.ceil().clamp(min=1)
        ),
        "K is a number of entries, so round it.": _K_but(rounded=lambda K: K.clamp(min=1)),
        "The line rises by S_max − S_min, so that it ends at S_max.": (
            lambda g, Y_max, S_min, S_max, *rest: tinyprop_K(g, Y_max, S_min, S_min + S_max, *rest)
        ),
        "K must be at least 1, even for a sample with no error.": _K_but(rounded=torch.round),
        "The share must be multiplied by zeta ** depth.": _K_but(power=lambda _: 0),
        "zeta applies once for each layer of depth: zeta ** depth.": _K_but(power=lambda _: 1),
    },
)


def sampled(g: Tensor, K: int, u: Tensor) -> Tensor:
    p = (K * g.abs() / g.abs().sum()).clamp(max=1)
    return torch.where(u < p, g / p, 0)


def _chance(g: Tensor, K: int) -> Tensor:
    return K * g.abs() / g.abs().sum()


SAMPLED = Exercise(
    solution=sampled,
    cases=lambda: [
        (torch.tensor([1, -2, 0.5, 4, -0.5]), 2, torch.tensor([0.1, 0.4, 0.6, 0.9, 0.2])),
        (torch.tensor([9, -1, 0, 2.0]), 2, torch.tensor([0.7, 0.1, 0.3, 0.5])),
        # No tiny p is kept, for which an answer's guard such as p + 1e-6 would matter.
        *(
            (numbers(N) ** 3, K, torch.rand(N).clamp(min=0.02))
            for N, K in [(12, 6), (200, 10), (50, 30)]
        ),
    ],
    hints=(
        "`p` is in proportion to `g.abs()` and adds up to K, before it is capped at 1.",
        "Keep entry j where `u[j] < p[j]`, divided by `p[j]`. `torch.where` copes with p = 0.",
    ),
    mistakes={
        "The kept entries are not divided by p, so on average the gradient is too small.": (
            lambda g, K, u: g * (u < _chance(g, K))
        ),
        "p must be capped at 1. An entry that is always kept needs no correction.": (
            lambda g, K, u: torch.where(u < _chance(g, K), g / _chance(g, K), 0)
        ),
        "These p add up to 1, so about one entry is kept. Multiply them by K.": (
            lambda g, _, u: sampled(g, 1, u)
        ),
        "That keeps an entry with probability 1 − p. Compare the other way round.": (
            lambda g, K, u: torch.where(u > _chance(g, K), g / _chance(g, K), 0)
        ),
        "The kept entries are multiplied by p. Divide by it, to make up for the dropped ones.": (
            lambda g, K, u: g * (u < _chance(g, K)) * _chance(g, K).clamp(max=1)
        ),
        "The signs are lost. Only p goes by g.abs().": lambda g, K, u: sampled(g, K, u).abs(),
        "That draws new random numbers. Use the given u, so that the result can be checked.": (
            lambda g, K, u: sampled(g, K, torch.rand_like(u))
        ),
    },
)


def sum_of_rows(values: Tensor, units: Tensor, weight: Tensor) -> Tensor:
    return (values[:, :, None] * weight[units]).sum(dim=1)  # weight[units] is (samples, K, in)


def _reads_kept_rows_only(function: Function) -> None:
    """Puts NaN in the other rows. It spoils a product even with zeros."""
    units, weight = torch.randperm(1024)[:6].view(2, 3), torch.full((1024, 64), torch.nan)
    weight[units] = numbers(2, 3, 64)
    work = watch(lambda: function(numbers(2, 3), units, weight))
    if np.isnan(as_array(work.result)).any() or work.written >= weight.numel():
        raise Wrong(
            "it also reads the rows of weight that were not kept, as a dense product does, so it "
            "saves nothing. Pick out the rows in units first."
        )


SUM_OF_ROWS = Exercise(
    solution=sum_of_rows,
    rule=_reads_kept_rows_only,
    cases=lambda: [
        (numbers(b, K), torch.rand(b, N).argsort(dim=1)[:, :K], numbers(N, width))
        for b, K, N, width in [(2, 2, 5, 3), (4, 1, 6, 6), (1, 3, 4, 2), (16, 5, 40, 12)]
    ],
    hints=(
        "Sample i needs only the rows `weight[units[i]]`, each times one of its values.",
        "`weight[units]` is (samples, K, in). Multiply by `values[:, :, None]`, and sum over K.",
    ),
    mistakes={
        "The rows are right, but each must be multiplied by its value.": (
            lambda _, units, weight: weight[units].sum(1)
        ),
        "That takes the first K rows. Each sample has its own, in units.": (
            lambda values, units, weight: values @ weight[: units.shape[1]]
        ),
        "Each row replaces the one before it. Add a sample's K rows up.": (
            lambda values, units, weight: sum_of_rows(values[:, -1:], units[:, -1:], weight)
        ),
        "That sums over the samples. Each keeps its own gradient: sum over its K rows.": (
            lambda values, units, weight: (values[:, :, None] * weight[units]).sum(0)
        ),
    },
    errors={"out of bounds": "weight is (out, in), so a unit is a row of it, and not a column."},
)
