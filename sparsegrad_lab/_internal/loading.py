"""Batches for `fit` and `evaluate`, from data sets, loaders, lists and streams."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import dry_run, mode

_SEQUENCE_LAYERS = nn.RNNBase, nn.Conv1d, nn.MultiheadAttention, nn.Flatten


def batches_of(
    name: str, data: Any, model: nn.Module, batch_size: int, epochs: int = 1, shuffle: bool = False
) -> Iterable[Any]:
    """Returns the batches of the argument `name`. They have a length if the data has one."""
    batch_size = checks.integer("batch_size", batch_size, 1)
    if type(data) is TensorDataset:
        return _TensorBatches(data.tensors, batch_size, shuffle)
    if isinstance(data, DataLoader):
        return data
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not isinstance(data, Dataset):
        arrays = Tensor | np.ndarray
        is_one_batch = isinstance(batches.split(data)[1], arrays) or isinstance(data, Mapping)
        if is_one_batch or isinstance(data, arrays | str) or not (is_indexed or np.iterable(data)):
            raise TypeError(
                f"{name} must be a Dataset, a DataLoader, or a list or stream of samples or of "
                f"batches, got a {type(data).__name__}; wrap two tensors in "
                "TensorDataset(inputs, targets), and one batch in a list"
            )
        if isinstance(data, Iterator) and epochs > 1:
            raise ValueError(
                f"{name} is a {type(data).__name__}, which can be read only once, but epochs is "
                f"{epochs}; pass epochs=1, or a list or an IterableDataset"
            )
        first = [*itertools.islice(data, 1)]
        data = itertools.chain(first, data) if isinstance(data, Iterator) else data
        if not (first and _is_sample(first[0], model)):
            return data
        data = data if is_indexed else _Stream(data)

    def collate(samples: list[Any]) -> Any:
        try:
            return default_collate([_with_tensors(sample, model) for sample in samples])
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"{name} must give samples made of tensors, arrays or numbers, all of one size; "
                f"otherwise pass a DataLoader whose collate_fn pads or converts them, or one with "
                f"batch_size=None if it gives batches ({error})"
            ) from error

    shuffle = shuffle and is_indexed and not isinstance(data, IterableDataset) and len(data) > 0
    return DataLoader(data, batch_size, shuffle, collate_fn=collate)


def prepared(batch: Any, model: nn.Module, device: Any) -> tuple[Any, Any]:
    """Returns the inputs and the targets of a batch, as tensors on the device."""
    inputs, targets = batches.split(_with_tensors(batch, model))
    if hasattr(inputs, "to") and not isinstance(inputs, Mapping):  # such as a batch of graphs
        inputs = [inputs.to(device)]
    return batches.each_value(lambda x: x.to(device), (inputs, targets), Tensor | PackedSequence)


def device_of(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)


def _with_tensors(item: Any, model: nn.Module) -> Any:
    """Returns the sample or batch with tensors for its NumPy arrays and its lists of numbers.

    A list beside tensors, such as their lengths, is an argument of the model and stays a list.
    """

    def tensor(values: Any) -> Any:
        with suppress(ValueError):  # its rows may differ in length
            if (array := np.array(values)).dtype.kind in "biuf":
                made = torch.from_numpy(array)
                if not made.is_floating_point():
                    return made
                dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
                return made.to(next(dtypes, torch.get_default_dtype()))
        return values

    def convert(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part
        part = batches.each_value(tensor, part, np.ndarray)
        return part if batches.tensors(part) else batches.each_value(tensor, part, list)

    inputs, targets = batches.split(item)
    return convert(item) if inputs is item else (convert(inputs), convert(targets))


def _is_sample(item: Any, model: nn.Module) -> bool:
    """Returns whether an item of a list or a stream is one sample, and not a batch."""
    inputs, targets = prepared(item, model, device_of(model))
    labels = batches.labels_of(inputs, targets)
    if isinstance(labels, Number | np.generic) or getattr(labels, "ndim", None) == 0:
        return True
    rank = max((x.dim() for x in batches.tensors(inputs)), default=0)
    reads_sequences = any(isinstance(module, _SEQUENCE_LAYERS) for module in model.modules())
    is_clear = rank not in (1, 2, 3) or (rank == 2 and not reads_sequences)
    if is_clear and batches.count(labels) in (0, batches.count(inputs)):
        return False

    # A vector, a sequence or an image looks like a batch too, so the model has to decide.
    def scores(inputs: Any) -> Tensor | None:
        with suppress(Exception), dry_run(model), mode(model, training=False):
            return batches.scores(batches.forward(model, inputs()))
        return None

    twice = scores(lambda: batches.take(inputs, [0, 0]))
    if twice is not None and len(twice) == 2 and (rank > 2 or twice[0].allclose(twice[1], 1e-2)):
        return False  # its rows are samples
    return scores(lambda: batches.each_tensor(lambda x: x[None].clone(), inputs)) is not None


class _Stream(IterableDataset[Any]):
    def __init__(self, samples: Iterable[Any]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)


class _TensorBatches:
    """Batches cut straight from tensors. A DataLoader would fetch and stack every sample."""

    def __init__(self, tensors: tuple[Tensor, ...], batch_size: int, shuffle: bool) -> None:
        self.tensors, self.batch_size, self.shuffle = tensors, batch_size, shuffle

    def __len__(self) -> int:
        return math.ceil(len(self.tensors[0]) / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.tensors[0]))
        for start in range(0, len(order), self.batch_size):
            yield [tensor[order[start : start + self.batch_size]] for tensor in self.tensors]
