"""The pieces that several recipes use. A script includes those that it needs."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import LossFn, count, each_tensor, forward, loss_of, split, take
from sparsegrad_lab.training import first_batch

Batch = Any  # a pair (inputs, targets), or one of the two, in any form that sg.fit takes
Data = Any  # a data set or a loader of such batches

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=0.01),
    "SGD + momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=0.001),
}


def seed(number: int = 0) -> None:
    torch.default_generator.manual_seed(number)  # the CPU's alone


def built_in(make: Callable[[], nn.Module], number: int = 0) -> nn.Module:
    """Returns a new model, which has the same weights for the same number."""
    seed(number)
    return make()


def first(batch: Batch, samples: int | None = None) -> Batch:
    """Returns a copy of the first samples of a batch, or of all of them."""
    return each_tensor(lambda tensor: tensor.detach().clone(), take(batch, slice(samples)))


def resized(batch: Batch, samples: int) -> Batch:
    """Returns the first samples of a batch. If it has too few, each is repeated beside itself.

    Starting over instead would give every micro-batch the statistics of the whole.
    """
    return first(take(batch, torch.arange(samples) * count(batch) // max(samples, count(batch))))


def with_no_targets(inputs: Batch) -> Batch:
    return inputs, None


def models_own_loss(output: object, targets: object) -> Tensor:
    """Returns the loss that the model computed itself."""
    return loss_of(output, None, None)


def fashion(samples: int, test: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the first images of Fashion-MNIST, and their labels."""
    return first(sg.load_dataset("fashion-mnist")[test].tensors, samples)


def batch_from(data: Data, samples: int) -> Batch:
    """Returns a loader's first batch, or a random one of a data set, which may be sorted."""
    seed()
    if isinstance(data, Dataset):
        data = DataLoader(data, samples, shuffle=not isinstance(data, IterableDataset))
    return split(next(iter(data)))


def example_of(model: nn.Module, data: Data, samples: int = 32) -> Batch:
    """Returns a copy of one batch of a (train, test) pair's training data."""
    with rewound(*data):
        return first(first_batch(model, data[0], samples))


def with_shapes(model: nn.Module, batch: Batch) -> nn.Module:
    """Returns a copy whose lazy layers have seen an input, and so have their parameters."""
    seed()
    model = copy.deepcopy(model)
    with torch.no_grad():
        forward(model, first(batch[0], 2))
    return model


def with_frozen_body(model: nn.Module, batch: Batch, trained: float) -> nn.Module:
    """Returns a copy in which only this share of the layers learns: those that run last."""
    model, called = copy.deepcopy(model), dict[nn.Module, None]()
    probe = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for module in probe.modules():
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda module, _: called.setdefault(module))
    with torch.no_grad():
        forward(probe, first(batch[0]))
    order = list(called)
    layers = [i for i, m in enumerate(order) if any(p.dim() > 1 for p in m.parameters(False))]
    layers = layers or [*range(len(order))]  # perhaps only norms and biases are trained
    body = layers[-math.ceil(trained * len(layers))]
    last = {p for m in order[body:] for p in m.parameters()}
    tied = {p for m in order[:body] for p in m.parameters(recurse=False)}
    for parameter in {*model.parameters()} - (last - tied or last):
        parameter.requires_grad_(False)
    return model


def trial_step(model: nn.Module, batch: Batch, loss_fn: LossFn | None) -> None:
    """Runs forward and backward on one batch, and changes no weight."""
    batches: Data = [first(batch)]
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    sg.fit(model, loader, epochs=1, optimizer=optimizer, loss_fn=loss_fn, progress=False)


@contextmanager
def rewound(*loaders: Data) -> Iterator[None]:
    """Gives loaders the same random numbers in every run, and then puts their generators back."""
    with ExitStack() as stack:
        owners = [*loaders, *(getattr(loader, "batch_sampler", None) for loader in loaders)]
        for owner in (*owners, *(getattr(owner, "sampler", None) for owner in owners)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        yield


class Tested(NamedTuple):
    """How well a model does on the test data, and how well it did before training."""

    accuracy: float  # NaN unless each sample has a class for its label
    loss: float
    first_accuracy: float = 0.0
    first_loss: float = 1.0

    @property
    def measure(self) -> str:
        return "test loss removed" if math.isnan(self.accuracy) else "test accuracy"

    @property
    def score(self) -> float:
        """Returns the accuracy or, if there is none, the share of the loss that is gone."""
        removed = (self.first_loss - self.loss) / (abs(self.first_loss) or 1)
        removed = max(removed, -1.0) if math.isfinite(removed) else -1.0  # a run may diverge
        return removed if math.isnan(self.accuracy) else self.accuracy

    @property
    def complaint(self) -> str:
        """Returns a message if training has hardly helped, which makes any comparison empty."""
        has_fallen = self.loss < self.first_loss - 0.02 * abs(self.first_loss)
        if has_fallen or self.accuracy > self.first_accuracy + 0.1:
            return ""
        losses = f"its test loss went from {self.first_loss:.3g} to {self.loss:.3g}"
        return f"Dense training learned nothing: {losses}. Try another lr, or more epochs."
