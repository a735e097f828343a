"""Training one model in one way, with the backward work and the seconds counted."""

import copy
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sized
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn, count, scores
from sparsegrad_lab.labs._shared.recipe import (
    OPTIMIZERS,
    Batch,
    Data,
    Tested,
    example_of,
    first,
    rewound,
    seed,
    trial_step,
    with_frozen_body,
)
from sparsegrad_lab.sparse.observers import tally

READINGS = 10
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


class Way(NamedTuple):
    """How a run differs from plain training."""

    policy: sg.Policy | None = None
    dense_head: bool = True
    trained: float = 1.0  # the share of the layers that learn; the earlier ones are frozen
    bfloat16: bool = False


class Run(NamedTuple):
    """A training run so far. The arrays have an entry for each reading, from before training on."""

    way: Way
    tests: list[Tested]
    flops: np.ndarray  # of the backward products that were kept, so far
    seconds: np.ndarray  # of whole steps so far
    kept: dict[str, np.ndarray]  # each sparse layer's share between the readings
    updated: np.ndarray  # for each unit of the first layer, the share of steps that reached it
    steps: np.ndarray  # so far

    @property
    def accuracy(self) -> np.ndarray:
        """Returns the scores, which are accuracies if the data has those."""
        return np.array([test.score for test in self.tests])

    @property
    def is_finished(self) -> bool:
        return len(self.tests) > READINGS

    def __str__(self) -> str:
        policy, _, trained, bfloat16 = self.way
        name = policy or ("bfloat16" if bfloat16 else "frozen body" if trained < 1 else "dense")
        return (
            f"{name}: {self.tests[0].measure} {self.accuracy[-1]:.1%} for "
            f"{self.flops[-1] / 1e9:.2f} GFLOP, in {self.steps[-1]} steps and "
            f"{self.seconds[-1]:.1f} seconds"
        )


class Finished(Exception):
    """Ends a run in the middle of an epoch."""


def layer_costs(model: nn.Module, example: Batch, loss_fn: LossFn | None) -> dict[str, float]:
    """Returns each layer's dense backward FLOPs for one sample, from the input to the output."""
    probe: Any = copy.deepcopy(model)
    sg.sparsify(probe, sg.Fixed(1.0), dense_head=False, example=first(example[0]))
    with tally(probe) as sums:
        trial_step(probe, example, loss_fn)
    names = sorted(sums, key=lambda name: -probe.get_submodule(name).depth)
    return {name: 2 * sums[name].dense_products / count(example) for name in names}


def train_once(
    model: nn.Module,
    data: Data,
    way: Way,
    epochs: int,
    outlier: bool,  # one batch's gradient is far too large, as after a spike in the loss
    number: int,  # runs with the same number get the same batches
    seconds: float = 0,  # of whole steps, in place of the epochs
    batch_size: int = 32,
    lr: float = 3e-3,
    optimizer: str = "Adam",
    loss_fn: LossFn | None = None,
    watch: Callable[[Run], object] = lambda run: None,
) -> Run:
    """Trains at a rate that falls to 0 along a cosine, and returns the run.

    A reading is a test of the model after each tenth of the run. `watch` gets the run at each one.
    """
    seed(number)
    model, (samples, test) = sg.densify(copy.deepcopy(model)).train(), data
    example, way = example_of(model, data, batch_size), copy.deepcopy(way)
    if way.trained < 1:
        model = with_frozen_body(model, example, way.trained)
    costs = layer_costs(model, example, loss_fn)
    if way.policy:
        rows = optimizer == "SGD" and batch_size == 1  # then SGD touches only the kept rows
        options: dict[str, Any] = {"dense_head": way.dense_head, "sparse_grad": rows}
        sg.sparsify(model, way.policy, example=first(example[0]), **options)
    trial_step(copy.deepcopy(model), example, loss_fn)  # no compiling on the clock
    updater, glance = OPTIMIZERS[optimizer](model.parameters(), lr=lr), test
    if seconds and isinstance(test, Dataset) and isinstance(test, Sized):
        order = torch.randperm(len(test), generator=torch.Generator().manual_seed(number))
        glance = Subset(test, order[:GLANCE].tolist())

    layer = model.get_submodule(next(iter(costs), ""))
    weight = max(layer.parameters(), key=Tensor.dim)
    units = int(weight.dim() == 2 and not isinstance(layer, nn.Linear))  # their axis; GPT-2's is 1
    reached, steps, runs = torch.zeros(weight.shape[units]), list[Any](), list[Run]()
    with rewound(test):
        start = sg.evaluate(model, glance, loss_fn=loss_fn)
    tests, read_at = (
        [Tested(start.accuracy, start.loss, start.accuracy, start.loss)],
        [0],
    )  # it counts steps
    clock, done, is_outlier = 0.0, 0.0, False

    def work(step: Any) -> float:
        return step.samples * sum(cost * step.kept.get(name, 1) for name, cost in costs.items())

    def share(name: str, start: int, stop: int) -> float:
        stretch = steps[min(start, stop - 1) : stop]  # one step may span several readings
        shares = [step.kept.get(name, 0) * step.samples for step in stretch]
        return sum(shares) / sum(step.samples for step in stretch)

    def take_reading() -> Run:
        now = sg.evaluate(model, glance if len(read_at) < READINGS else test, loss_fn=loss_fn)
        tests.append(Tested(now.accuracy, now.loss, start.accuracy, start.loss))
        read_at.append(len(steps))
        flops = np.cumsum([0, *map(work, steps)])[read_at]
        times = np.cumsum([0, *(step.seconds for step in steps)])[read_at]
        names = (name for name in costs if name in steps[0].kept)
        kept = {n: np.array([share(n, *ends) for ends in pairwise(read_at)]) for n in names}
        return Run(
            way, [*tests], flops, times, kept, reached.numpy() / len(steps), np.array(read_at)
        )

    def enlarge_gradient(module: nn.Module, inputs: object, output: object) -> None:
        if is_outlier and (logits := scores(output)) is not None and logits.requires_grad:
            logits.register_hook(lambda g: OUTLIER_SIZE * g)

    def after_step(step: Any) -> None:
        nonlocal clock, done, is_outlier
        steps.append(step)
        clock += step.seconds
        before = done
        done = min(clock / seconds, 1) if seconds else len(steps) / (epochs * step.steps)
        is_outlier = before < OUTLIER_AT <= done
        updater.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * done)) / 2
        if weight.grad is not None:
            rows = weight.grad.to_dense().movedim(units, 0).reshape(len(reached), -1)
            reached.add_(rows.any(1).cpu())
        while len(read_at) <= READINGS * done:
            runs.append(take_reading())
            watch(runs[-1])
        if done >= 1:
            raise Finished

    if outlier:
        model.register_forward_hook(enlarge_gradient)
    options = {"batch_size": batch_size, "loss_fn": loss_fn, "callback": after_step}
    precision = torch.autocast(weight.device.type, torch.bfloat16, enabled=way.bfloat16)
    with suppress(Finished), rewound(*data), precision:
        for shuffle in itertools.count(1000 * number):
            sg.fit(
                model, samples, epochs=1, optimizer=updater, seed=shuffle, progress=False, **options
            )
    return runs[-1]
