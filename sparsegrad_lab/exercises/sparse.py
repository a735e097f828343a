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
        "In each row, choose the entries with the largest absolute values, and keep their signs. "
        "You can loop over the rows and use `topk`.",
        "Without a loop: call `argsort` twice to get each entry's rank in its row, counted from 0. "
        "Keep the entries whose rank is below `K[:, None]`.",
    ),
    mistakes={
        "You keep the largest values, so large negative entries are lost. Choose by g.abs().": (
            lambda g, K: _keeping(g, g, K)
        ),
        "The right entries are kept, but their signs are lost. Use g.abs() only to choose them.": (
            lambda g, K: keep_largest(g, K).abs()
        ),
        "That keeps the smallest entries. Sort with descending=True.": (
            lambda g, K: _keeping(-g.abs(), g, K)
        ),
        "That is the mask itself. Multiply g by it.": lambda g, K: keep_largest(g, K) != 0,
        "Each row keeps one entry too many. Row i must keep exactly K[i] entries.": (
            lambda g, K: keep_largest(g, K + 1)
        ),
        "Each row keeps one entry too few. Keep the K[i]-th largest entry of row i too.": (
            lambda g, K: keep_largest(g, K - 1)
        ),
        "Every row keeps the same number of entries. Row i must keep K[i] entries.": [
            lambda g, K: keep_largest(g, K[:1]),
            lambda g, K: keep_largest(g, K.max()[None]),
        ],
        "One argsort tells you which entry has each rank, but you need the rank of each entry. "
        "Call argsort again on its result.": (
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
        "Each sample's error is `Y = g.abs().sum(dim=1)`. If the largest Y is above `Y_max`, use "
        "it as the new `Y_max`.",
        "Then compute `S_min + (S_max - S_min) * Y / Y_max`. Multiply it by `zeta**depth` and by "
        "N, the length of a row. Finish with `round()` and `clamp(1, N)`.",
    ),
    mistakes={
        "The error Y is the sum of a row's magnitudes. Use abs() before the sum, or positive and "
        "negative entries cancel.": _K_but(error=lambda g: g.sum(1)),
        "The error Y must be the sum of a row's magnitudes, and not their mean or their norm.": [
            _K_but(error=lambda g: g.abs().mean(1)),
            _K_but(error=lambda g: g.norm(dim=1)),
        ],
        "Y_max must include this batch, or else Y / Y_max can be above 1. Use the larger of Y_max "
        "and this batch's largest error Y.": _K_but(largest=lambda old, _: old),
        "You ignore the argument Y_max, which comes from earlier batches. Use the larger of Y_max "
        "and this batch's largest error Y.": _K_but(largest=lambda _, Y: Y.max()),
        "Your Y_max differs between samples. They must all share one Y_max, which includes the "
        "largest error Y of the whole batch.": [
            _K_but(largest=lambda old, Y: Y.clamp(min=old)),
            _K_but(largest=lambda old, Y: Y.cummax(0).values.clamp(min=old)),
        ],
        "Your code rounds down, as long() and int() do. Call round() first.": _K_but(
            rounded=lambda K: K.floor().clamp(min=1)
        ),
        "That rounds up. Use round(), which goes to the nearest whole number.": _K_but(
            rounded=lambda K: K.ceil().clamp(min=1)
        ),
        "Your K is not a whole number. It counts entries, so round it.": (
            _K_but(rounded=lambda K: K.clamp(min=1))
        ),
        "Your shares are too large. Multiply Y / Y_max by S_max - S_min, so that the largest error "
        "gets exactly S_max.": (
            lambda g, Y_max, S_min, S_max, *rest: tinyprop_K(g, Y_max, S_min, S_min + S_max, *rest)
        ),
        "K must be at least 1, even for a sample with no error. Use clamp(min=1).": (
            _K_but(rounded=torch.round)
        ),
        "zeta is missing. Multiply the share by zeta ** depth.": _K_but(power=lambda _: 0),
        "You multiply by zeta exactly once. Multiply by zeta ** depth instead.": (
            _K_but(power=lambda _: 1)
        ),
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
        "`p[j]` is the probability of keeping entry j. Make `p` proportional to `g.abs()`, with a "
        "sum of K. Then limit each entry of `p` to at most 1.",
        "Entry j becomes `g[j] / p[j]` if `u[j] < p[j]`, and 0 otherwise. Use `torch.where`, so "
        "that an entry with p = 0 becomes 0 and not NaN.",
    ),
    mistakes={
        "The kept entries are not divided by their probability p, so on average the gradient is "
        "too small. Divide them by p.": lambda g, K, u: g * (u < _chance(g, K)),
        "Some of your probabilities p are above 1. Use clamp(max=1), so that an entry that is "
        "always kept stays unchanged.": (
            lambda g, K, u: torch.where(u < _chance(g, K), g / _chance(g, K), 0)
        ),
        "Your probabilities add up to 1, so about one entry is kept. Multiply them by K.": (
            lambda g, _, u: sampled(g, 1, u)
        ),
        "You keep an entry if u > p, which has the probability 1 − p. Keep it if u < p.": (
            lambda g, K, u: torch.where(u > _chance(g, K), g / _chance(g, K), 0)
        ),
        "The kept entries are multiplied by p. Divide them by p instead, so that the result equals "
        "g on average.": lambda g, K, u: g * (u < _chance(g, K)) * _chance(g, K).clamp(max=1),
        "The signs are lost. Use g.abs() only to compute the probabilities, and divide g itself.": (
            lambda g, K, u: sampled(g, K, u).abs()
        ),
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
            "saves no work. Select the kept rows first, with weight[units]."
        )


SUM_OF_ROWS = Exercise(
    solution=sum_of_rows,
    rule=_reads_kept_rows_only,
    cases=lambda: [
        (numbers(b, K), torch.rand(b, N).argsort(dim=1)[:, :K], numbers(N, width))
        for b, K, N, width in [(2, 2, 5, 3), (4, 1, 6, 6), (1, 3, 4, 2), (16, 5, 40, 12)]
    ],
    hints=(
        "Sample i needs only the rows `weight[units[i]]`. Multiply each row by the matching entry "
        "of `values[i]`, and add the rows.",
        "`weight[units]` has the shape (samples, K, in). Multiply it by `values[:, :, None]`, and "
        "sum over `dim=1`.",
    ),
    mistakes={
        "The rows are right, but each must be multiplied by its value before the sum.": (
            lambda _, units, weight: weight[units].sum(1)
        ),
        "You use the first K rows of weight. Sample i needs the rows that units[i] lists.": (
            lambda values, units, weight: values @ weight[: units.shape[1]]
        ),
        "Each row replaces the one before it. Add all K rows of a sample instead.": (
            lambda values, units, weight: sum_of_rows(values[:, -1:], units[:, -1:], weight)
        ),
        "Your code sums over the samples. Sum over each sample's K rows instead, with dim=1.": (
            lambda values, units, weight: (values[:, :, None] * weight[units]).sum(0)
        ),
    },
    errors={
        "out of bounds": "weight has the shape (out, in), so each unit has a row of it. Use "
        "weight[units]."
    },
)
