"""A small training loop, which also keeps each sparse layer's statistics.

Counting right answers. Where a batch does not show what a right answer is, the count is NaN.

With one label a sample there is no doubt. With a label for each position, the loss decides what
a score is compared with: a causal language model's takes the label of the *next* position.
"""

import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from tqdm import tqdm

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.loading import batches_of, device_of, prepared
from sparsegrad_lab._internal.state import mode, private_rng
from sparsegrad_lab.averaging import LossAverage
from sparsegrad_lab.batches import (
    DefaultLoss,
    LossFn,
    class_axes,
    count,
    labels_of,
    scores,
    tensors,
)
from sparsegrad_lab.sparse.observers import Tally, tally

Batches = Iterable[Any]  # each a pair (inputs, targets), or inputs alone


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
    """One entry per epoch in every list."""

    train: list[Score] = field(default_factory=list)  # averaged while the weights were moving
    test: list[Score] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # training alone
    layers: dict[str, LayerHistory] = field(default_factory=dict)
    # The sparse layers' backward products that were kept, over those of dense layers in their
    # place. This is how papers count, and it does not depend on the path that ran.
    work: list[float] = field(default_factory=list)


def run_epoch(
    average: LossAverage,
    batches: Batches,
    device: Any,
    optimizer: torch.optim.Optimizer | None = None,
    after_batch: Callable[[int, float, float], object] = lambda samples, loss, seconds: None,
) -> Score:
    """The score of one pass over the batches, which trains the model if there is an optimizer."""
    model, correct, labels, has_samples = average.model, 0.0, 0, False
    norms = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
    signals = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    average.reset()
    for batch in batches:
        inputs, targets = prepared(batch, model, device)
        size, start = count(targets) or count(inputs), time.perf_counter()
        if not size and any(x.dim() for x in tensors((inputs, targets))):
            after_batch(0, math.nan, 0.0)
            continue
        torch.clear_autocast_cache()  # its copies of the weights are from before the last update
        if optimizer is None:
            with torch.no_grad():
                outputs, loss, _ = average.add(inputs, targets)
        else:
            with torch.enable_grad(), ExitStack() as unfinished:
                for buffer in (b for norm in norms for b in norm.buffers(recurse=False)):
                    if not nn.parameter.is_lazy(buffer):  # a half step leaves no trace in them
                        unfinished.callback(buffer.copy_, buffer.clone())
                optimizer.zero_grad()
                outputs, loss, weight = average.add(inputs, targets)
                # With every label ignored there is nothing to learn, but other processes may wait.
                if weight or isinstance(model, nn.parallel.DistributedDataParallel):
                    loss.backward()
                    with _held_back(signals):
                        optimizer.step()
                        unfinished.pop_all()
        value, seconds, has_samples = loss.item(), time.perf_counter() - start, True
        right, counted = hits(outputs, inputs, targets, average.loss_fn)
        correct, labels = correct + right, labels + counted
        del outputs, loss  # a language model's logits would otherwise last through the next forward
        after_batch(size, value, seconds)
    if not has_samples:
        raise ValueError("the data gave no samples; it needs at least one full batch")
    return Score(average.mean, correct / labels if labels else math.nan)


@contextmanager
def _held_back(signals: list[Any]) -> Iterator[None]:
    """These signals, such as Ctrl+C, are handled only when the block has ended."""
    arrived: list[int] = []
    try:
        with ExitStack() as stack:
            # Only the main thread handles signals, so no other needs protection.
            for number in signals if threading.current_thread() is threading.main_thread() else ():
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def evaluate(
    model: nn.Module,
    data: Dataset[Any] | Batches,
    *,
    loss_fn: LossFn | None = None,
    batch_size: int = 256,
) -> Score:
    """Returns the loss and the accuracy from 0 to 1, in evaluation mode, on data as in `fit`."""
    checks.module("model", model)
    with private_rng():
        return _score(LossAverage(model, loss_fn), batches_of("data", data, model, batch_size))


def _score(average: LossAverage, batches: Batches) -> Score:
    with mode(average.model, training=False), private_rng():
        return run_epoch(average, batches, device_of(average.model))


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
    """Train the model in place, and return its history.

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
    epochs = checks.integer("epochs", epochs, 1)
    batches = batches_of("train", train, model, batch_size, epochs, shuffle=True)
    test_batches = None if test is None else batches_of("test", test, model, batch_size, epochs)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one argument, or None, got {callback!r}")
    steps, decays = None, optimizer is None
    with suppress(TypeError):  # a loader has a `__len__` even if its stream has none
        steps = epochs * len(batches)  # type: ignore[arg-type]
    if optimizer is None:
        optimizer = torch.optim.Adam(model.parameters(), lr)
    elif not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be like SGD(model.parameters(), 0.1), got {optimizer!r}")

    history, counter, start = History(), itertools.count(1), 0.0
    average, note = LossAverage(model, loss_fn), f", rate fixed at {lr}" * (decays and not steps)
    by_step: Any = tally(model) if callback is not None else nullcontext({})

    def after_batch(samples: int, loss: float, seconds: float) -> None:
        nonlocal start
        step = next(counter)
        if decays and steps:
            optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        bar.set_postfix_str(f"loss {loss:.3f}{note}", refresh=False)
        bar.update()
        if callback is not None:
            paused = time.perf_counter()
            kept = {name: sums.K / sums.N for name, sums in latest.items() if sums.N}
            latest.update({name: Tally() for name in latest})
            callback(Progress(step, steps, samples, loss, seconds, kept))
            start += time.perf_counter() - paused  # the history's seconds are training's alone

    with (
        nullcontext() if seed is None else private_rng(seed),
        mode(model, training=True),
        by_step as latest,
        tqdm(total=steps, unit="step", disable=not progress) as bar,
    ):
        for epoch in range(1, epochs + 1):
            bar.set_description_str(f"epoch {epoch}/{epochs}", refresh=False)
            start = time.perf_counter()
            with tally(model) as tallies:
                score = run_epoch(average, batches, device_of(model), optimizer, after_batch)
            history.seconds.append(time.perf_counter() - start)
            history.train.append(score)
            dense = sum(sums.dense_products for sums in tallies.values())
            history.work.append(sum(s.products for s in tallies.values()) / dense if dense else 1.0)
            for name, sums in tallies.items():
                layer = history.layers.setdefault(name, LayerHistory())
                layer.ratio.append(sums.mean(sums.ratio))
                layer.K.append(sums.mean(sums.K))
                layer.kept.append(sums.K / sums.N if sums.N else math.nan)
            if test_batches is not None:
                history.test.append(_score(average, test_batches))
    return history


def _is_torch_loss(loss_fn: LossFn) -> bool:
    function = getattr(loss_fn, "func", loss_fn)  # inside a partial
    return function in (F.cross_entropy, F.nll_loss) or type(function) in (
        nn.CrossEntropyLoss,
        nn.NLLLoss,
    )


def hits(output: Any, inputs: Any, targets: Any, loss_fn: LossFn) -> tuple[float, int]:
    """How many labels the highest score got right, and of how many. Ignored ones do not count."""
    labels = labels_of(inputs, targets)
    found = scores(output)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or found is None:
        return math.nan, 0
    axes = class_axes(output, labels)
    if isinstance(loss_fn, DefaultLoss) and loss_fn.axis is not None:
        axis = loss_fn.axis
    elif _is_torch_loss(loss_fn) or labels.dim() == 1 or (found is output and axes == [1]):
        axis = 1
    else:
        return math.nan, 0
    if axis not in axes or (classes := found.shape[axis]) < 2:
        return math.nan, 0
    options = getattr(loss_fn, "keywords", {})
    ignored = getattr(loss_fn, "ignore_index", options.get("ignore_index", -100))
    labels = labels.long()
    counts = (labels >= 0) & (labels < classes) & (labels != ignored)
    return int((counts & (found.argmax(axis) == labels)).sum()), int(counts.sum())
