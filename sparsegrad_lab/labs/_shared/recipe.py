"""The pieces that several recipes use. A script includes those that it needs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import count, each_tensor, forward, loss_of, split, take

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


def with_shapes(model: nn.Module, batch: Batch) -> nn.Module:
    """Returns a copy whose lazy layers have seen an input, and so have their parameters."""
    seed()
    model = copy.deepcopy(model)
    with torch.no_grad():
        forward(model, first(batch[0], 2))
    return model
