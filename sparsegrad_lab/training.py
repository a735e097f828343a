"""A small training loop, which also keeps each sparse layer's statistics."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from tqdm import tqdm

from sparsegrad_lab import _checks
from sparsegrad_lab._accuracy import hits
from sparsegrad_lab._state import mode, private_rng
from sparsegrad_lab.batches import LossFn, count, each_tensor, forward, loss_of, split
from sparsegrad_lab.sparse.observers import Tally, tally

Batches = Iterable[Any]  # each a pair (inputs, targets), or inputs alone


class Score(NamedTuple):
    loss: float  # the mean over samples
    accuracy: float  # from 0 to 1; NaN unless it is clear which label belongs to which scores


class Progress(NamedTuple):
    """What `fit` tells its callback after each step."""

    step: int  # from 1 to `steps`, over all epochs
    steps: int
    samples: int  # this and the rest are of this step alone
    loss: float
    seconds: float  # of forward, backward and the update
    kept: dict[str, float]  # K / N of each sparse layer that ran


@dataclass
class LayerHistory:
    """A sparse layer's means over the samples of each epoch."""

    ratio: list[float] = field(default_factory=list)  # the policy's share
    K: list[float] = field(default_factory=list)
    kept: list[float] = field(default_factory=list)  # K / N: the share after rounding


@dataclass
class History:
    """One entry per epoch in every list."""

    train: list[Score] = field(default_factory=list)  # averaged while the weights were moving
    test: list[Score] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # training alone
    layers: dict[str, LayerHistory] = field(default_factory=dict)
    # The sparse layers' backward products that were kept, over those of dense layers in their
    # place. This is how papers count, and it does not depend on the path that ran.
    work: list[float] = field(default_factory=list)


def run_epoch(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None,
    device: Any,
    optimizer: torch.optim.Optimizer | None = None,
    after_batch: Callable[[int, float, float], object] = lambda samples, loss, seconds: None,
) -> Score:
    """One pass over the batches, training if there is an optimizer."""
    summed = getattr(loss_fn, "reduction", "mean") == "sum"
    samples = labels = 0
    total_loss = correct = 0.0
    for batch in batches:
        inputs, targets = split(batch)
        if hasattr(inputs, "to") and not isinstance(inputs, Mapping):
            inputs = (inputs.to(device),)  # one argument, even if it is a PackedSequence
        else:
            inputs = each_tensor(lambda x: x.to(device), inputs)
        targets = each_tensor(lambda x: x.to(device), targets)
        start = time.perf_counter()
        with torch.set_grad_enabled(optimizer is not None):
            outputs = forward(model, inputs)
            loss = loss_of(outputs, targets, loss_fn)
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        value, seconds = loss.item(), time.perf_counter() - start
        # Count what was seen: the last batch may be short, or dropped.
        size = count(targets) or count(inputs)
        samples += size
        total_loss += value * (1 if summed else size)
        right, counted = hits(outputs, inputs, targets, loss_fn)
        correct, labels = correct + right, labels + counted
        del outputs  # a language model's logits would otherwise last through the next forward
        after_batch(size, value, seconds)
    if not samples:
        raise ValueError("the data gave no samples; it needs at least one full batch")
    return Score(total_loss / samples, correct / labels if labels else math.nan)


def evaluate(
    model: nn.Module,
    data: Dataset[Any] | Batches,
    *,
    loss_fn: LossFn | None = None,
    batch_size: int = 256,
) -> Score:
    """(mean loss, accuracy from 0 to 1) on a data set or a loader, in evaluation mode."""
    _checks.module("model", model)
    with mode(model, training=False), private_rng():
        return run_epoch(model, _batches("data", data, batch_size), loss_fn, _device(model))


def fit(
    model: nn.Module,
    train: Dataset[Any] | Batches,
    test: Dataset[Any] | Batches | None = None,
    *,
    epochs: int = 3,
    batch_size: int = 32,
    lr: float = 3e-3,
    optimizer: torch.optim.Optimizer | None = None,
    loss_fn: LossFn | None = None,
    seed: int | None = None,
    progress: bool = True,
    callback: Callable[[Progress], object] | None = None,
) -> History:
    """Train the model in place, on a data set (shuffled) or a loader (as it comes).

    With no `loss_fn(output, targets)`, the loss is the model's own, or else cross-entropy.
    It trains by default with Adam, whose rate falls from `lr` to 0 along a cosine. Your own
    `optimizer` is used as it is. `seed` fixes shuffling and dropout, and not the global state.
    `callback` is given a `Progress` after each step, while the step's gradients are still there.

    An error or an interrupt puts the model and the optimizer back as they were. The weights
    reached until then are on the exception, as `state_dict`.
    """
    _checks.module("model", model)
    epochs = _checks.integer("epochs", epochs, 1)
    batches = _batches("train", train, batch_size, shuffle=True)
    if test is not None:
        _batches("test", test, batch_size)  # fail now, not after an epoch
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one argument, or None, got {callback!r}")
    steps = epochs * len(batches)
    schedule = None
    if optimizer is None:
        optimizer = torch.optim.Adam(model.parameters(), lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    elif not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be like SGD(model.parameters(), 0.1), got {optimizer!r}")

    history, step, start = History(), itertools.count(1), 0.0
    by_step: Any = tally(model) if callback is not None else nullcontext({})

    def after_batch(samples: int, loss: float, seconds: float) -> None:
        nonlocal start
        if schedule is not None:
            schedule.step()
        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        bar.update()
        if callback is not None:
            paused = time.perf_counter()
            kept = {name: sums.K / sums.N for name, sums in latest.items() if sums.N}
            latest.update({name: Tally() for name in latest})
            callback(Progress(next(step), steps, samples, loss, seconds, kept))
            start += time.perf_counter() - paused  # the history's seconds are training's alone

    with (
        nullcontext() if seed is None else private_rng(seed),
        _undone_on_failure(model, optimizer),
        mode(model, training=True),
        by_step as latest,
        tqdm(total=steps, unit="step", disable=not progress) as bar,
    ):
        for epoch in range(1, epochs + 1):
            bar.set_description_str(f"epoch {epoch}/{epochs}", refresh=False)
            start = time.perf_counter()
            with tally(model) as tallies:
                score = run_epoch(model, batches, loss_fn, _device(model), optimizer, after_batch)
            history.seconds.append(time.perf_counter() - start)
            history.train.append(score)
            dense = sum(sums.dense_products for sums in tallies.values())
            history.work.append(sum(s.products for s in tallies.values()) / dense if dense else 1.0)
            for name, sums in tallies.items():
                layer = history.layers.setdefault(name, LayerHistory())
                layer.ratio.append(sums.mean(sums.ratio))
                layer.K.append(sums.mean(sums.K))
                layer.kept.append(sums.K / sums.N if sums.N else math.nan)
            if test is not None:
                history.test.append(evaluate(model, test, loss_fn=loss_fn))
    return history


@contextmanager
def _undone_on_failure(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    grads = [(p, None if p.grad is None else p.grad.clone()) for p in model.parameters()]
    try:
        yield
    except BaseException as error:
        error.state_dict = copy.deepcopy(model.state_dict())  # type: ignore[attr-defined]
        error.add_note(
            "fit put the model back as it was. To keep the training done so far, "
            "call model.load_state_dict(sys.last_value.state_dict)."
        )
        model.load_state_dict(before[0])
        optimizer.load_state_dict(before[1])
        for parameter, grad in grads:
            parameter.grad = grad
        raise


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


def _batches(name: str, data: Any, batch_size: int, shuffle: bool = False) -> Any:
    batch_size = _checks.integer("batch_size", batch_size, 1)
    if type(data) is TensorDataset:
        return _TensorBatches(data.tensors, batch_size, shuffle)
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size, shuffle and not isinstance(data, IterableDataset))
    if isinstance(data, DataLoader) or (
        isinstance(data, list | tuple) and all(isinstance(b, list | tuple | Mapping) for b in data)
    ):
        return data
    raise TypeError(
        f"{name} must be a Dataset, a DataLoader or a list of batches, got a "
        f"{type(data).__name__}; wrap two tensors in TensorDataset(inputs, targets), and one batch "
        "in a list"
    )


def _device(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)
