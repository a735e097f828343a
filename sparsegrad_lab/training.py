"""A small training loop, which also keeps each sparse layer's statistics.

`fit` and `evaluate` get their batches from `_internal.loading`, and pass over them with
`run_epoch`. That leaves the model and the loss to `averaging.LossAverage`, and counts the accuracy.
"""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device
from torch.utils.data import Dataset
from tqdm import tqdm

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.loading import batches_of, device_of, prepared
from sparsegrad_lab._internal.state import handled_signals, private_rng, signals_delayed, train_mode
from sparsegrad_lab.averaging import LossAverage
from sparsegrad_lab.batches import DefaultLoss, LossFn, Nested
from sparsegrad_lab.sparse.observers import Tally, tally

Batches = Iterable[Nested]  # each a pair (inputs, targets), or inputs alone


class Score(NamedTuple):
    loss: float  # that of all the data as one batch
    accuracy: float  # from 0 to 1; NaN unless it is clear which label belongs to which scores


class Progress(NamedTuple):
    """What `fit` tells its callback after each step."""

    step: int  # from 1 to `steps`, over all epochs
    steps: int | None  # None for a stream with no length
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
    """What `fit` returns. Every list has one entry for each epoch."""

    train: list[Score] = field(default_factory=list)  # averaged while the weights were moving
    test: list[Score] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # training alone
    layers: dict[str, LayerHistory] = field(default_factory=dict)
    # The sparse layers' backward products that were kept, over those of dense layers in their
    # place. This is how papers count, and it does not depend on the path that ran.
    work: list[float] = field(default_factory=list)


def fit(
    model: nn.Module,
    train: Dataset[Nested] | Batches,
    test: Dataset[Nested] | Batches | None = None,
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
    """Trains the model in place, and returns its history.

    The data is a data set or a list of samples, which are shuffled and batched, or a loader, a list
    of batches or a stream, which are read in their order. With no `loss_fn(output, targets)`, the
    loss is the model's own, or else cross-entropy for labels and the squared error for real values.

    The default optimizer is Adam, whose rate falls from `lr` to 0 along a cosine. On a stream with
    no length the rate stays at `lr`. Your own `optimizer` is used as it is. `seed` fixes shuffling
    and dropout, and not the global state. `callback` is given a `Progress` after each step, while
    the step's gradients are still there.

    After an error or Ctrl+C, the model and the optimizer are as the last whole update left them.
    """
    checks.module("model", model)
    checks.optional_function("callback", callback)
    epochs = checks.integer("epochs", epochs, 1)
    train_batches = batches_of("train", train, model, batch_size, epochs, shuffle=True)
    test_batches = None if test is None else batches_of("test", test, model, batch_size, epochs)
    steps, sets_rate = None, optimizer is None
    with suppress(TypeError):  # a loader has a `__len__` even if its stream has none
        steps = epochs * len(train_batches)  # type: ignore[arg-type]
    if optimizer is None:
        optimizer = torch.optim.Adam(model.parameters(), lr)
    elif not isinstance(optimizer, torch.optim.Optimizer):
        wanted = "an optimizer object, such as SGD(model.parameters(), 0.1)"
        raise TypeError(f"optimizer must be {wanted}, got {optimizer!r}")
    rate_note = f", rate fixed at {lr}" if sets_rate and not steps else ""
    history, average = History(), LossAverage(model, loss_fn)
    step, epoch_start = 0, 0.0

    def after_batch(samples: int, loss: float, seconds: float) -> None:
        nonlocal step, epoch_start
        step += 1
        if sets_rate and steps:
            optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        bar.set_postfix_str(f"loss {loss:.3f}{rate_note}", refresh=False)
        bar.update()
        if callback is not None:
            paused = time.perf_counter()
            kept = {name: sums.K / sums.N for name, sums in step_tallies.items() if sums.N}
            step_tallies.update({name: Tally() for name in step_tallies})
            callback(Progress(step, steps, samples, loss, seconds, kept))
            epoch_start += time.perf_counter() - paused  # the callback's time does not count

    with (
        nullcontext() if seed is None else private_rng(seed),
        train_mode(model, training=True),
        nullcontext(dict[str, Tally]()) if callback is None else tally(model) as step_tallies,
        tqdm(total=steps, unit="step", disable=not progress) as bar,
    ):
        for epoch in range(1, epochs + 1):
            bar.set_description_str(f"epoch {epoch}/{epochs}", refresh=False)
            epoch_start = time.perf_counter()
            with tally(model) as tallies:
                score = run_epoch(average, train_batches, device_of(model), optimizer, after_batch)
            history.seconds.append(time.perf_counter() - epoch_start)
            history.train.append(score)
            _add_sparse_layers(history, tallies)
            if test_batches is not None:
                history.test.append(_test(average, test_batches))
    return history


def _add_sparse_layers(history: History, tallies: dict[str, Tally]) -> None:
    """Adds to the history what the sparse layers kept in one epoch."""
    dense = sum(sums.dense_products for sums in tallies.values())
    history.work.append(sum(sums.products for sums in tallies.values()) / dense if dense else 1.0)
    for name, sums in tallies.items():
        layer = history.layers.setdefault(name, LayerHistory())
        layer.ratio.append(sums.mean(sums.ratio))
        layer.K.append(sums.mean(sums.K))
        layer.kept.append(sums.K / sums.N if sums.N else math.nan)


def evaluate(
    model: nn.Module,
    data: Dataset[Nested] | Batches,
    *,
    loss_fn: LossFn | None = None,
    batch_size: int = 256,
) -> Score:
    """Returns the loss and the accuracy from 0 to 1, in evaluation mode, on data as in `fit`."""
    checks.module("model", model)
    with private_rng():  # even a look at the first item may draw random numbers
        return _test(LossAverage(model, loss_fn), batches_of("data", data, model, batch_size))


def first_batch(model: nn.Module, data: Dataset[Nested] | Batches, batch_size: int = 32) -> Nested:
    """Returns the inputs and the targets of one batch, as `fit` would give them to the model."""
    batch = next(iter(batches_of("data", data, model, batch_size)))
    return prepared(batch, model, device_of(model))


def _test(average: LossAverage, data: Batches) -> Score:
    """Returns the score in evaluation mode, and leaves the modes and the random state alone."""
    with train_mode(average.model, training=False), private_rng():
        return run_epoch(average, data, device_of(average.model))


def run_epoch(
    average: LossAverage,
    data: Batches,
    device: Device,
    optimizer: torch.optim.Optimizer | None = None,
    after_batch: Callable[[int, float, float], object] = lambda samples, loss, seconds: None,
) -> Score:
    """Returns the score of one pass over the batches. With an optimizer, it trains the model."""
    step = torch.no_grad()(average.add) if optimizer is None else _training_step(average, optimizer)
    correct, labels, has_samples = 0.0, 0, False
    average.reset()
    for batch in data:
        inputs, targets = prepared(batch, average.model, device)
        samples = batches.count(targets) or batches.count(inputs)
        if not samples and any(x.dim() for x in batches.tensors((inputs, targets))):  # it is empty
            after_batch(0, math.nan, 0.0)
            continue
        start = time.perf_counter()
        torch.clear_autocast_cache()  # its copies of the weights are from before the last update
        output, loss, _ = step(inputs, targets)
        value, seconds = loss.item(), time.perf_counter() - start
        right, counted = _count_correct(output, batches.labels_of(inputs, targets), average.loss_fn)
        correct, labels, has_samples = correct + right, labels + counted, True
        del output, loss  # a language model's logits would otherwise last through the next forward
        after_batch(samples, value, seconds)
    if not has_samples:
        raise ValueError("the data gave no samples; it needs at least one full batch")
    return Score(average.mean, correct / labels if labels else math.nan)


def _training_step(
    average: LossAverage, optimizer: torch.optim.Optimizer
) -> Callable[[Nested, Nested], tuple[Nested, Tensor, float]]:
    """Returns a function like `average.add` that also updates the model, wholly or not at all."""
    norms = [m for m in average.model.modules() if getattr(m, "track_running_stats", False)]
    is_distributed = isinstance(average.model, nn.parallel.DistributedDataParallel)
    signals = handled_signals()

    def step(inputs: Nested, targets: Nested) -> tuple[Nested, Tensor, float]:
        with torch.enable_grad(), ExitStack() as roll_back:
            # The forward pass changes batch norm's statistics. Only an update makes that final.
            for buffer in (buffer for norm in norms for buffer in norm.buffers(recurse=False)):
                if not nn.parameter.is_lazy(buffer):
                    roll_back.callback(buffer.copy_, buffer.clone())
            optimizer.zero_grad()
            output, loss, weight = average.add(inputs, targets)
            # With every label ignored there is nothing to learn, but other processes may wait.
            if weight or is_distributed:
                loss.backward()
                with signals_delayed(signals):
                    optimizer.step()
                    roll_back.pop_all()
        return output, loss, weight

    return step


def _count_correct(output: object, labels: object, loss_fn: LossFn) -> tuple[float, int]:
    """Returns how many labels the highest score got right, and how many were not ignored.

    The first number is NaN if it is unclear what a right answer is. With one label for each sample
    that is clear. With a label for each position, the loss decides what a score is compared with:
    that of a causal language model takes the label of the *next* position.
    """
    scores = batches.scores(output)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or scores is None:
        return math.nan, 0
    axes = batches.class_axes(output, labels)
    if isinstance(loss_fn, DefaultLoss) and loss_fn.axis is not None:
        axis = loss_fn.axis
    elif _is_torch_loss(loss_fn) or labels.dim() == 1 or (scores is output and axes == [1]):
        axis = 1
    else:
        return math.nan, 0
    if axis not in axes or (classes := scores.shape[axis]) < 2:
        return math.nan, 0
    options = getattr(loss_fn, "keywords", {})  # those of a partial
    ignored = getattr(loss_fn, "ignore_index", options.get("ignore_index", -100))
    labels = labels.long()
    counted = (labels >= 0) & (labels < classes) & (labels != ignored)
    return int((counted & (scores.argmax(axis) == labels)).sum()), int(counted.sum())


def _is_torch_loss(loss_fn: LossFn) -> bool:
    """Returns whether it is torch's cross-entropy or `nll_loss`, which never shift the labels."""
    function = getattr(loss_fn, "func", loss_fn)  # inside a partial
    is_module = type(function) in (nn.CrossEntropyLoss, nn.NLLLoss)
    return is_module or function in (F.cross_entropy, F.nll_loss)
