"""Training one model under one policy, for its accuracy, its backward work and its last masks."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn
from sparsegrad_lab.labs._shared.recipe import (
    Batch,
    Data,
    Tested,
    example_of,
    first,
    rewound,
    seed,
    trial_step,
)

BATCH_SIZE, MOST_LAYERS, MOST_ENTRIES = 32, 3, 128


class Masks(NamedTuple):
    """What one layer keeps of one batch, at the end of training."""

    layer: str
    N: int
    shares: np.ndarray  # K / N of up to 32 samples, the one with the largest error first
    marks: np.ndarray  # for each of them, whether some evenly spaced entries are kept


class PolicyRun(NamedTuple):
    """One policy's training run with one seed. With no policy, the run is dense."""

    policy: sg.Policy | None
    test: Tested
    work: float  # the sparse layers' kept products over dense ones, in the whole run
    masks: tuple[Masks, ...]

    @property
    def accuracy(self) -> float:
        """Returns the score, which is the accuracy if the data has one."""
        return self.test.score

    def __str__(self) -> str:
        name = self.policy or "dense"
        return f"{name}: {self.test.measure} {self.accuracy:.1%}, work {self.work:.1%}"


def evenly(count: int, most: int) -> np.ndarray:
    """Returns up to `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def last_masks(model: nn.Module, batch: Batch, loss_fn: LossFn | None) -> tuple[Masks, ...]:
    """Returns the masks of a few layers, from a step that changes no weight."""
    with sg.record(model) as records:
        trial_step(model, batch, loss_fn)
    names, found = [name for name, uses in records.items() if uses], []
    for index in evenly(len(names), MOST_LAYERS):
        use = records[names[index]][0]
        mask = use.mask.flatten(1).cpu().numpy()
        rows = use.Y.argsort(descending=True, stable=True).numpy()[evenly(len(mask), BATCH_SIZE)]
        marks = mask[rows][:, evenly(mask.shape[1], MOST_ENTRIES)]
        found.append(Masks(names[index], mask.shape[1], mask[rows].mean(1), marks))
    return tuple(found)


def try_policy(
    model: nn.Module,
    data: Data,
    number: int,
    policy: sg.Policy | None,
    epochs: int,
    lr: float = 3e-3,
    loss_fn: LossFn | None = None,
) -> PolicyRun:
    """Trains with `fit` and a dense head. The same number gives the same batches."""
    seed(number)
    model, (samples, test) = sg.densify(copy.deepcopy(model)).train(), data
    if isinstance(samples, TensorDataset):
        # A short last batch is dropped, as it was in the runs of the stored sweep.
        size = min(BATCH_SIZE, len(samples))
        orders = [
            torch.randperm(len(samples))[: len(samples) // size * size] for _ in range(epochs)
        ]
        samples, epochs = (
            DataLoader(samples, batch_sampler=torch.cat(orders).view(-1, size).tolist()),
            1,
        )
    batch = example_of(model, (samples, test), BATCH_SIZE)
    if policy:
        sg.sparsify(model, policy, example=first(batch[0]))
    with rewound(*data):
        before = sg.evaluate(model, test, loss_fn=loss_fn)
        history = sg.fit(
            model, samples, epochs=epochs, lr=lr, loss_fn=loss_fn, seed=number, progress=False
        )
        loss, accuracy = sg.evaluate(model, test, loss_fn=loss_fn)
    tested, work = (
        Tested(accuracy, loss, before.accuracy, before.loss),
        float(np.mean(history.work)),
    )
    return PolicyRun(policy, tested, work, last_masks(model, batch, loss_fn))
