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
        "Compute the cost of all the kept entries, and divide it by the cost of all the entries.",
        "Layer i keeps `K[i].sum()` of its `samples * N[i]` entries. Each entry costs `cost[i]`.",
    ),
    mistakes={
        "That is the mean of the layers' shares, but a layer with more work must count more. Add "
        "up the kept work and the dense work of all the layers, and then divide.": (
            lambda K, N, cost: (K / N[:, None]).mean()
        ),
        "You count entries, but their cost differs between layers. Multiply each layer's counts by "
        "its cost.": lambda K, N, cost: backward_work(K, N, torch.ones_like(cost)),
        "You weight each layer's share by its cost alone. Weight it by its dense work, which is N "
        "times its cost.": lambda K, N, cost: ((K / N[:, None]).mean(1) * cost).sum() / cost.sum(),
        "You count the kept entries of all the samples, but the dense entries of a single sample. "
        "Also divide by the number of samples.": (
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
        "Take one run at a time, and look for another run that beats it. You can use two loops.",
        "Run i beats run j if it is at least as good in both work and accuracy, and better in one "
        "of them. `work[:, None] <= work` compares all pairs at once.",
    ),
    mistakes={
        "Those are the runs that are beaten. Return True for the other runs instead.": (
            lambda work, accuracy: ~pareto_front(work, accuracy)
        ),
        "You treat more work as better. A run is better if it needs less work.": (
            lambda work, accuracy: pareto_front(-work, accuracy)
        ),
        "You return the runs that beat no other run. Return those that no other run beats.": (
            lambda work, accuracy: pareto_front(-work, -accuracy)
        ),
        "No run is on your front, probably because each run beats itself. To beat another run, a "
        "run must be strictly better in work or in accuracy.": (
            lambda work, accuracy: torch.zeros_like(work, dtype=torch.bool)
        ),
        "You keep too many runs. A run is also beaten by one with equal work and higher accuracy, "
        "or with equal accuracy and less work.": [
            lambda w, a: ~((w[:, None] < w) & (a[:, None] > a)).any(0),
            lambda w, a: ~((w[:, None] <= w) & (a[:, None] > a)).any(0),
            lambda w, a: ~((w[:, None] < w) & (a[:, None] >= a)).any(0),
        ],
        "Your result depends on the order of the runs. If two have the same work, the more "
        "accurate one beats the other, whichever comes first.": [
            _in_order(1),
            _in_order(-1),
        ],
    },
)
