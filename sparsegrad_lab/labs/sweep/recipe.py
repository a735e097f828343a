"""Training one model under one policy, for its accuracy, its backward work and its last masks."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import sparsegrad_lab as sg
from sparsegrad_lab.batches import split
from sparsegrad_lab.labs._shared.recipe import Batch, Data, first, seed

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
    accuracy: float
    work: float  # the sparse layers' kept products over dense ones, in the whole run
    masks: tuple[Masks, ...]

    def __str__(self) -> str:
        return f"{self.policy or 'dense'}: accuracy {self.accuracy:.1%}, work {self.work:.1%}"


def evenly(count: int, most: int) -> np.ndarray:
    """Returns up to `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def last_masks(model: nn.Module, batch: Batch) -> tuple[Masks, ...]:
    """Returns the masks of a few layers, from a step that changes no weight."""
    with sg.record(model) as records:
        sg.fit(model, [batch], epochs=1, lr=0, progress=False)
    names, found = [name for name, uses in records.items() if uses], []
    for index in evenly(len(names), MOST_LAYERS):
        use = records[names[index]][0]
        mask = use.mask.flatten(1).cpu().numpy()
        rows = use.Y.argsort(descending=True, stable=True).numpy()[evenly(len(mask), BATCH_SIZE)]
        marks = mask[rows][:, evenly(mask.shape[1], MOST_ENTRIES)]
        found.append(Masks(names[index], mask.shape[1], mask[rows].mean(1), marks))
    return tuple(found)


def try_policy(
    model: nn.Module, data: Data, number: int, policy: sg.Policy | None, epochs: int
) -> PolicyRun:
    """Trains with `fit`'s defaults and a dense head. The same number gives the same batches."""
    seed(number)
    model, (samples, test) = sg.densify(copy.deepcopy(model)).train(), data
    # A short last batch is dropped, as it was in the runs of the stored sweep.
    size = min(BATCH_SIZE, len(samples))
    orders = [torch.randperm(len(samples))[: len(samples) // size * size] for _ in range(epochs)]
    loader = DataLoader(samples, batch_sampler=torch.cat(orders).view(-1, size).tolist())
    batch = next(iter(loader))
    if policy:
        sg.sparsify(model, policy, example=first(split(batch)[0]))
    history = sg.fit(model, loader, test, epochs=1, seed=number, progress=False)
    return PolicyRun(policy, history.test[0].accuracy, history.work[0], last_masks(model, batch))
