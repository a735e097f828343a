"""Making batches for `fit` and `evaluate` from data sets, loaders, lists and streams.

A DataLoader gives batches, and a Dataset gives samples. A list or a stream could give either, so
`_is_sample` looks at its first item. Samples go through a DataLoader, and batches stay as they are.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import dry_run, train_mode
from sparsegrad_lab.batches import Nested

_SEQUENCE_LAYERS = nn.RNNBase, nn.Conv1d, nn.MultiheadAttention, nn.Flatten


def batches_of(
    name: str, data: Any, model: nn.Module, batch_size: int, epochs: int = 1, shuffle: bool = False
) -> Iterable[Nested]:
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
        if isinstance(data, Iterator):  # put back what was read
            data = itertools.chain(first, data)
        if not (first and _is_sample(first[0], model)):
            return data
        data = data if is_indexed else _Stream(data)

    def collate(samples: list[Nested]) -> Nested:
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


def prepared(batch: Nested, model: nn.Module, device: Device) -> tuple[Nested, Nested]:
    """Returns the inputs and the targets of a batch, as tensors on the device."""
    inputs, targets = batches.split(_with_tensors(batch, model))
    if hasattr(inputs, "to") and not isinstance(inputs, Mapping):  # such as a batch of graphs
        inputs = [inputs.to(device)]
    return batches.each_value(lambda x: x.to(device), (inputs, targets), Tensor | PackedSequence)


def device_of(model: nn.Module) -> torch.device | None:
    """Returns the device of the model's first parameter, or None if it has none."""
    return next((parameter.device for parameter in model.parameters()), None)


def _with_tensors(item: Nested, model: nn.Module) -> Nested:
    """Returns the sample or batch with tensors for its NumPy arrays and its lists of numbers.

    A list beside tensors, such as their lengths, is an argument of the model and stays a list.
    """

    def tensor(values: object) -> object:
        with suppress(ValueError):  # its rows may differ in length
            array = np.array(values)
            if array.dtype.kind in "biu":  # booleans and integers
                return torch.from_numpy(array)
            if array.dtype.kind == "f":  # real numbers get the model's dtype
                dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
                return torch.from_numpy(array).to(next(dtypes, torch.get_default_dtype()))
        return values

    def convert(part: Nested) -> Nested:
        if isinstance(part, Tensor):
            return part
        part = batches.each_value(tensor, part, np.ndarray)
        return part if batches.tensors(part) else batches.each_value(tensor, part, list)

    inputs, targets = batches.split(item)
    return convert(item) if inputs is item else (convert(inputs), convert(targets))


def _is_sample(item: Nested, model: nn.Module) -> bool:
    """Returns whether an item of a list or a stream is one sample, and not a batch."""
    inputs, targets = prepared(item, model, device_of(model))
    labels = batches.labels_of(inputs, targets)
    if isinstance(labels, Number | np.generic) or getattr(labels, "ndim", None) == 0:
        return True
    rank = max((x.dim() for x in batches.tensors(inputs)), default=0)
    reads_sequences = any(isinstance(module, _SEQUENCE_LAYERS) for module in model.modules())
    could_be_one_sample = rank in (1, 3) or (rank == 2 and reads_sequences)
    if not could_be_one_sample and batches.count(labels) in (0, batches.count(inputs)):
        return False

    # A vector, a sequence or an image looks like a batch too, so the model has to decide.
    def scores(make_inputs: Callable[[], object]) -> Tensor | None:
        """Returns the model's scores, or None if making the inputs or running them fails."""
        with suppress(Exception), dry_run(model), train_mode(model, training=False):
            return batches.scores(batches.forward(model, make_inputs()))
        return None

    # If the rows are samples, then the first row, given twice, gets the same scores twice.
    twice = scores(lambda: batches.take(inputs, [0, 0]))
    if twice is not None and len(twice) == 2 and (rank > 2 or twice[0].allclose(twice[1], 1e-2)):
        return False
    # Otherwise it is a sample if the model accepts it as a batch of one.
    return scores(lambda: batches.each_tensor(lambda x: x[None].clone(), inputs)) is not None


class _Stream(IterableDataset[Nested]):
    """Any iterable of samples, in a form that a DataLoader takes."""

    def __init__(self, samples: Iterable[Nested]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Nested]:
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
