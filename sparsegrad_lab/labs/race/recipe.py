"""Training one model under one policy, with the backward work and the seconds counted."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Sized
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import count, forward, scores, split
from sparsegrad_lab.labs._shared.recipe import Batch, Data, first, seed

BATCH_SIZE, READINGS = 32, 10
OUTLIER_AT, OUTLIER_SIZE = 0.3, 32  # of the way through the run, and times the usual gradient
GLANCE = 250  # test samples on the way, in a timed run: all of them would take longer than it


def wide_cnn() -> nn.Module:
    """Returns a model that is large enough for its backward products to be most of a step."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, 64, 3, padding=1),
            act1=nn.ReLU(),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(64, 128, 3, padding=1),
            act2=nn.ReLU(),
            conv3=nn.Conv2d(128, 128, 3, padding=1),
            act3=nn.ReLU(),
            pool3=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            head=nn.Linear(128 * 7 * 7, 10),
        )
    )


class Run(NamedTuple):
    """A training run so far. The arrays have an entry for each reading, from before training on."""

    policy: sg.Policy | None
    accuracy: np.ndarray
    flops: np.ndarray  # of the backward products that were kept, so far
    seconds: np.ndarray  # of whole steps so far
    kept: dict[str, np.ndarray]  # each sparse layer's share between the readings
    updated: np.ndarray  # for each unit of the first layer, the share of steps that reached it
    steps: np.ndarray  # so far

    @property
    def is_finished(self) -> bool:
        return len(self.accuracy) > READINGS

    def __str__(self) -> str:
        return (
            f"{self.policy or 'dense'}: accuracy {self.accuracy[-1]:.1%} for "
            f"{self.flops[-1] / 1e9:.2f} GFLOP, in {self.steps[-1]} steps and "
            f"{self.seconds[-1]:.1f} seconds"
        )


def any_backward(model: nn.Module, example: Batch) -> None:
    """Runs a backward pass that needs no targets."""
    output: Any = scores(forward(model, first(example)))
    output.square().sum().backward()


def layer_costs(model: nn.Module, example: Batch) -> dict[str, float]:
    """Returns each layer's dense backward FLOPs for one sample, from the input to the output."""
    probe: Any = copy.deepcopy(model)
    probe = sg.sparsify(probe, sg.Fixed(1.0), dense_head=False, example=first(example))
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
    data: Data,
    sparse: dict[str, Any] | None,  # the arguments for sparsify
    epochs: int,
    outlier: bool,  # one batch's gradient is far too large, as after a spike in the loss
    number: int,  # runs with the same number get the same batches
    seconds: float = 0,  # of whole steps, in place of the epochs
    batch_size: int = BATCH_SIZE,
    rate: float = 3e-3,
    watch: Callable[[Run], object] = lambda run: None,
) -> Run:
    """Trains with Adam, at a rate that falls to 0 along a cosine, and returns the run.

    A reading is a test of the model after each tenth of the run. `watch` gets the run at each one.
    """
    seed(number)
    model, (samples, test) = sg.densify(copy.deepcopy(model)).train(), data
    shuffler, sparse = torch.Generator().manual_seed(number), copy.deepcopy(sparse)

    def an_epoch() -> list[list[int]]:
        order = torch.randperm(len(samples), generator=shuffler)
        return [batch.tolist() for batch in order.split(batch_size)]

    batches = [batch for _ in range(epochs) for batch in an_epoch()]  # `after_step` may change it
    loader = DataLoader(samples, batch_sampler=batches)
    example, _ = split(next(iter(loader)))
    costs = layer_costs(model, example)
    if sparse:
        sg.sparsify(model, **sparse, example=first(example))
    any_backward(copy.deepcopy(model), example)  # no compiling on the clock
    optimizer, glance = torch.optim.Adam(model.parameters(), rate), test
    if seconds and isinstance(test, Dataset) and isinstance(test, Sized):
        glance = Subset(test, torch.randperm(len(test), generator=shuffler)[:GLANCE].tolist())

    layer = model.get_submodule(next(iter(costs)))
    weight = max(layer.parameters(), key=Tensor.dim)
    units = int(weight.dim() == 2 and not isinstance(layer, nn.Linear))  # their axis; GPT-2's is 1
    reached, steps, runs = torch.zeros(weight.shape[units]), list[Any](), list[Run]()
    accuracy, read_at = [sg.evaluate(model, glance).accuracy], [0]  # `read_at` counts steps
    clock, done, is_outlier = 0.0, 0.0, False

    def work(step: Any) -> float:
        return step.samples * sum(cost * step.kept.get(name, 1) for name, cost in costs.items())

    def share(name: str, start: int, stop: int) -> float:
        stretch = steps[min(start, stop - 1) : stop]  # one step may span several readings
        shares = [step.kept.get(name, 0) * step.samples for step in stretch]
        return sum(shares) / sum(step.samples for step in stretch)

    def take_reading() -> Run:
        accuracy.append(sg.evaluate(model, glance if len(read_at) < READINGS else test).accuracy)
        read_at.append(len(steps))
        flops = np.cumsum([0, *map(work, steps)])[read_at]
        times = np.cumsum([0, *(step.seconds for step in steps)])[read_at]
        names = (name for name in costs if name in steps[0].kept)
        kept = {n: np.array([share(n, *ends) for ends in pairwise(read_at)]) for n in names}
        policy, updated = sparse["policy"] if sparse else None, reached.numpy() / len(steps)
        return Run(policy, np.array(accuracy), flops, times, kept, updated, np.array(read_at))

    def enlarge_gradient(module: nn.Module, inputs: object, output: object) -> None:
        if is_outlier and (logits := scores(output)) is not None and logits.requires_grad:
            logits.register_hook(lambda g: OUTLIER_SIZE * g)

    def after_step(step: Any) -> None:
        nonlocal clock, done, is_outlier
        steps.append(step)
        clock += step.seconds
        before, done = done, min(clock / seconds, 1) if seconds else len(steps) / len(batches)
        is_outlier = before < OUTLIER_AT <= done
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        if done == 1:
            del batches[len(steps) :]
        elif len(steps) == len(batches):
            batches.extend(an_epoch())
        if weight.grad is not None:
            reached.add_(weight.grad.movedim(units, 0).flatten(1).abs().amax(1).cpu() > 0)
        while len(read_at) <= READINGS * done:
            runs.append(take_reading())
            watch(runs[-1])

    if outlier:
        model.register_forward_hook(enlarge_gradient)
    options: dict[str, Any] = {"optimizer": optimizer, "seed": number, "callback": after_step}
    sg.fit(model, loader, epochs=1, progress=False, **options)
    return runs[-1]
