"""Training one model under one policy, with the backward work and the seconds counted."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import count, forward, scores, split
from sparsegrad_lab.labs._shared.recipe import first, seed

BATCH_SIZE, READINGS = 32, 10
OUTLIER_AT = 0.3  # of the way through the run


class Run(NamedTuple):
    """The arrays have one entry per reading, the first from before any training."""

    policy: Any
    accuracy: np.ndarray
    flops: np.ndarray  # of the backward products that were kept, so far
    seconds: np.ndarray  # of whole steps so far
    kept: dict[str, np.ndarray]  # each sparse layer's share between the readings
    updated: np.ndarray  # for each unit of the first layer, the share of steps that reached it

    @property
    def is_finished(self) -> bool:
        return len(self.accuracy) > READINGS

    def __str__(self) -> str:
        return (
            f"{self.policy or 'dense'}: accuracy {self.accuracy[-1]:.1%} for "
            f"{self.flops[-1] / 1e9:.2f} GFLOP, in {self.seconds[-1]:.1f} seconds"
        )


def any_backward(model: nn.Module, example: Any) -> None:
    output: Any = scores(forward(model, first(example)))
    output.square().sum().backward()


def layer_costs(model: nn.Module, example: Any) -> dict[str, float]:
    """Each layer's dense backward FLOPs for one sample, from the input to the output."""
    probe: Any = sg.sparsify(
        copy.deepcopy(model), sg.Fixed(1.0), dense_head=False, example=first(example)
    )
    with sg.record(probe) as records:
        any_backward(probe, example)
    layers = {name: probe.get_submodule(name) for name, uses in records.items() if uses}
    costs: dict[str, float] = {}
    for name in sorted(layers, key=lambda name: -layers[name].depth):
        entries = sum(use.mask.numel() for use in records[name]) / count(example)
        products = 2 if costs else 1  # nobody wants the first layer's input gradient
        weights = max(map(Tensor.numel, layers[name].parameters()))
        costs[name] = 2 * products * entries * (weights // records[name][0].mask.shape[1])
    return costs


def train_once(
    model: nn.Module,
    data: Any,
    sparse: dict[str, Any] | None,  # the arguments for sparsify
    epochs: int,
    outlier: bool,  # one batch is cut to its hardest sample, which a mean loss weighs 32 times
    number: int,  # runs with the same number get the same batches
    watch: Callable[[Run], object] = lambda run: None,
) -> Run:
    """`fit`, with a reading of the test accuracy after each tenth of the steps."""
    seed(number)
    model, (samples, test) = sg.densify(copy.deepcopy(model)).train(), data
    orders = [torch.randperm(len(samples)) for _ in range(epochs)]
    batches = [batch.tolist() for order in orders for batch in order.split(BATCH_SIZE)]
    loader = DataLoader(samples, batch_sampler=batches)
    example, _ = split(next(iter(loader)))
    costs = layer_costs(model, example)
    if sparse:
        sg.sparsify(model, **sparse, example=first(example))
        any_backward(copy.deepcopy(model), example)  # no compiling on the clock

    layer = model.get_submodule(next(iter(costs)))
    weight = max(layer.parameters(), key=Tensor.dim)
    units = int(weight.dim() == 2 and not isinstance(layer, nn.Linear))  # their axis; GPT-2's is 1
    reached, steps, runs = torch.zeros(weight.shape[units]), list[Any](), list[Run]()
    accuracy = [sg.evaluate(model, test).accuracy]
    ends = [len(batches) * reading // READINGS for reading in range(READINGS + 1)]

    def work(step: Any) -> float:
        return step.samples * sum(cost * step.kept.get(name, 1) for name, cost in costs.items())

    def share(name: str, stretch: list[Any]) -> float:
        shares = [step.kept.get(name, 0) * step.samples for step in stretch]
        return sum(shares) / (sum(step.samples for step in stretch) or 1)

    def loss_of(index: int) -> float:
        return sg.evaluate(model, Subset(samples, [index])).loss

    def after_step(step: Any) -> None:
        steps.append(step)
        if outlier and len(steps) == int(OUTLIER_AT * len(batches)):
            # An image that is mastered has a small gradient, even at 32 times the weight.
            batches[len(steps)] = [max(batches[len(steps)], key=loss_of)]
        if weight.grad is not None:
            reached.add_(weight.grad.movedim(units, 0).flatten(1).abs().amax(1).cpu() > 0)
        while len(accuracy) <= READINGS and ends[len(accuracy)] <= step.step:
            accuracy.append(sg.evaluate(model, test).accuracy)
            read = ends[: len(accuracy)]
            run = Run(
                sparse and sparse["policy"],
                np.array(accuracy),
                np.cumsum([0, *map(work, steps)])[read],
                np.cumsum([0, *(each.seconds for each in steps)])[read],
                {
                    n: np.array([share(n, steps[a:b]) for a, b in pairwise(read)])
                    for n in costs
                    if n in steps[0].kept
                },
                reached.numpy() / len(steps),
            )
            runs.append(run)
            watch(run)

    sg.fit(model, loader, epochs=1, seed=number, progress=False, callback=after_step)
    return runs[-1]
