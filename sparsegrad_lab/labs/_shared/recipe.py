"""The pieces that several recipes use. A script includes those that it needs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import sparsegrad_lab as sg


def seed(number: int = 0) -> None:
    torch.default_generator.manual_seed(number)  # the CPU's alone


def built_in(make: Callable[[], nn.Module], number: int = 0) -> nn.Module:
    seed(number)
    return make()


def first(batch: Any, samples: int | None = None) -> Any:
    """A copy of the first samples of every tensor in a batch."""
    if isinstance(batch, Tensor):
        return batch[:samples].detach().clone()
    if isinstance(batch, dict):
        return {name: first(part, samples) for name, part in batch.items()}
    parts = [first(part, samples) for part in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)


def fashion(samples: int, test: bool = False) -> Any:
    """The first images of Fashion-MNIST, and their labels."""
    return first(sg.load_dataset("fashion-mnist")[test].tensors, samples)


def batch_from(data: Any, samples: int) -> Any:
    """A loader's first batch, or a random one of a data set: an ImageFolder is sorted by class."""
    seed()
    if isinstance(data, Dataset):
        data = DataLoader(data, samples, shuffle=not isinstance(data, IterableDataset))
    return next(iter(data))


def forward(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def with_shapes(model: nn.Module, batch: Any) -> nn.Module:
    """A copy whose lazy layers have seen an input, and so have their parameters."""
    seed()
    model = copy.deepcopy(model)
    with torch.no_grad():
        forward(model, first(batch[0], 2))
    return model
