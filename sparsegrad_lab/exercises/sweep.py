"""Lesson 11 asks for the work of a run in a sweep, and for the sweep's Pareto front."""

import torch
from torch import Tensor

from sparsegrad_lab.exercises.exercise import Exercise
from sparsegrad_lab.exercises.verdict import Function


def backward_work(K: Tensor, N: Tensor, cost: Tensor) -> Tensor:
    return (K.sum(dim=1) * cost).sum() / (K.shape[1] * (N * cost).sum())


def _layers(layers: int, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    N = 10 * (torch.randperm(9)[:layers] + 1)
    K = 1 + (N[:, None] * torch.rand(layers, samples) * torch.rand(layers, 1)).long()
    return K, N, 5 * (torch.randperm(20)[:layers] + 1)


BACKWARD_WORK = Exercise(
    solution=backward_work,
    cases=lambda: [_layers(*size) for size in [(2, 3), (1, 4), (3, 3), (5, 32)]],
    hints=(
        "Count the multiply-adds of all kept entries, then those of all entries, and divide.",
        "Layer i keeps `K[i].sum()` entries out of `samples * N[i]`, and each costs `cost[i]`.",
    ),
    mistakes={
        "That is the mean of the layers' shares. A layer with more products must weigh more.": (
            lambda K, N, cost: (K / N[:, None]).mean()
        ),
        "That counts entries. Those of a layer with more inputs cost more: weigh them by cost.": (
            lambda K, N, cost: backward_work(K, N, torch.ones_like(cost))
        ),
        "A layer's dense work is N times its cost, and not its cost alone.": (
            lambda K, N, cost: ((K / N[:, None]).mean(1) * cost).sum() / cost.sum()
        ),
        "The kept entries are of all samples, and the dense ones of a single sample.": (
            lambda K, N, cost: backward_work(K, N, cost) * K.shape[1]
        ),
    },
)


def pareto_front(work: Tensor, accuracy: Tensor) -> Tensor:
    no_worse = (work[:, None] <= work) & (accuracy[:, None] >= accuracy)  # [i, j]: run i against j
    better = (work[:, None] < work) | (accuracy[:, None] > accuracy)
    return ~(no_worse & better).any(dim=0)


def _runs(count: int) -> tuple[Tensor, Tensor]:
    work = torch.rand(count)
    return work, 0.6 + 0.2 * work + 0.1 * torch.rand(count)


def _in_order(step: int) -> Function:
    """Returns `pareto_front` where runs are sorted by work, and only earlier ones beat a run."""

    def front(work: Tensor, accuracy: Tensor) -> list[bool]:
        order = sorted(range(len(work))[::step], key=lambda i: float(work[i]))
        seen = (order[: order.index(i) + 1] for i in range(len(work)))
        return [bool(pareto_front(work[runs], accuracy[runs])[-1]) for runs in seen]

    return front


PARETO_FRONT = Exercise(
    solution=pareto_front,
    cases=lambda: [
        (torch.tensor([0.4, 0.1, 0.2, 0.8, 0.3]), torch.tensor([0.84, 0.7, 0.8, 0.83, 0.75])),
        (torch.tensor([0.1, 0.1, 0.2, 0.3, 0.3]), torch.tensor([0.7, 0.8, 0.8, 0.9, 0.9])),
        (torch.tensor([0.3, 0.2, 0.1, 0.1]), torch.tensor([0.9, 0.8, 0.8, 0.7])),
        *map(_runs, (1, 12, 40)),
    ],
    hints=(
        "Take one run at a time, and look for another that beats it. Two loops will do.",
        "Run i beats run j if it is no worse in both, and better in one. `work[:, None] <= work` "
        "compares all pairs at once.",
    ),
    mistakes={
        "Those are the runs that are beaten. The front is the others.": (
            lambda work, accuracy: ~pareto_front(work, accuracy)
        ),
        "That takes more work to be better. Less is.": (
            lambda work, accuracy: pareto_front(-work, accuracy)
        ),
        "Those runs beat no other. Ask whether another beats them.": (
            lambda work, accuracy: pareto_front(-work, -accuracy)
        ),
        "Every run beats itself here. To beat one, a run must be better in at least one way.": (
            lambda work, accuracy: torch.zeros_like(work, dtype=torch.bool)
        ),
        "A run is also beaten by one that ties with it in one way and is better in the other.": [
            lambda w, a: ~((w[:, None] < w) & (a[:, None] > a)).any(0),
            lambda w, a: ~((w[:, None] <= w) & (a[:, None] > a)).any(0),
            lambda w, a: ~((w[:, None] < w) & (a[:, None] >= a)).any(0),
        ],
        "Of two runs with the same work, the more accurate one wins, whichever comes first.": [
            _in_order(1),
            _in_order(-1),
        ],
    },
)
