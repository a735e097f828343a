"""The pieces that several recipes use. A script includes those that it needs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sparsegrad_lab as sg
from sparsegrad_lab.batches import (
    count,
    cross_entropy,
    each_tensor,
    forward,
    loss_of,
    split,
    squared_error,
    take,
)

OPTIMIZERS: dict[str, Any] = {
    "SGD": partial(torch.optim.SGD, lr=0.01),
    "SGD + momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=0.001),
}


def seed(number: int = 0) -> None:
    torch.default_generator.manual_seed(number)  # the CPU's alone


def built_in(make: Callable[[], nn.Module], number: int = 0) -> nn.Module:
    seed(number)
    return make()


def first(batch: Any, samples: int | None = None) -> Any:
    """A copy of the first samples of a batch, or of its inputs."""
    return each_tensor(lambda tensor: tensor.detach().clone(), take(batch, slice(samples)))


def resized(batch: Any, samples: int) -> Any:
    """The first samples of a batch. If it has too few, each is repeated beside itself.

    Starting over instead would give every micro-batch the statistics of the whole.
    """
    return first(take(batch, torch.arange(samples) * count(batch) // max(samples, count(batch))))


def with_no_targets(inputs: Any) -> tuple[Any, None]:
    return inputs, None


def models_own_loss(output: Any, targets: Any) -> Tensor:
    """The loss that the model computed itself."""
    return loss_of(output, None, None)


def label_loss(output: Any, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The cross-entropy of the output's scores."""
    return cross_entropy(output, targets, reduction)


def value_loss(output: Any, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error of the output's scores."""
    return squared_error(output, targets, reduction)


def fashion(samples: int, test: bool = False) -> Any:
    """The first images of Fashion-MNIST, and their labels."""
    return first(sg.load_dataset("fashion-mnist")[test].tensors, samples)


def batch_from(data: Any, samples: int) -> Any:
    """A loader's first batch, or a random one of a data set: an ImageFolder is sorted by class."""
    seed()
    if isinstance(data, Dataset):
        data = DataLoader(data, samples, shuffle=not isinstance(data, IterableDataset))
    return split(next(iter(data)))


def with_shapes(model: nn.Module, batch: Any) -> nn.Module:
    """A copy whose lazy layers have seen an input, and so have their parameters."""
    seed()
    model = copy.deepcopy(model)
    with torch.no_grad():
        forward(model, first(batch[0], 2))
    return model
