"""The loss of many batches together, as if they had been one batch.

The mean of the batches' losses is not that, since a loss need not divide by the number of samples.
Cross-entropy divides by the labels that it does not ignore, or by their classes' weights, and a
masked mean divides by the sum of its mask. So we watch the torch functions that compute a loss,
and write it as a sum of terms, each with the count that it was divided by. The terms are then
averaged over the batches one by one, with those counts as their weights.
"""

import math
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import WeakIdDict, dry_run, mode
from sparsegrad_lab._internal.torch_private import FunctionMode
from sparsegrad_lab.batches import DefaultLoss, LossFn, count, forward, labels_of, take

PROBE = 4  # samples that are run once and twice, to see how an unusual loss grows with the batch
UNCHANGED = "sum", "mean", "to", "float", "double", "clone", "view", "squeeze", "nan_to_num"


class _Term(NamedTuple):
    value: Any  # what it adds to the loss
    count: Any = None  # what it was divided by, if that is known
    is_sure: bool = False  # whether it is one of torch's losses, whose count is certain


class _Terms(FunctionMode):
    """Notes the terms of each number that a torch function returns."""

    def __init__(self) -> None:
        super().__init__()
        self.found: WeakIdDict[list[_Term]] = WeakIdDict()
        self.unclamped: WeakIdDict[Tensor] = WeakIdDict()
        self.saw_times_zero = False

    def of(self, x: Any) -> list[_Term]:
        """A number that we did not see being made is one term, with no known count."""
        return self.found.get(x) or [_Term(x.detach().clone() if isinstance(x, Tensor) else x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or type(result) is not Tensor or not args:
            return result
        if result.dim() and not self.found.entries:  # the loss has not begun
            return result
        name, x = getattr(func, "__name__", "").strip("_"), args[0]
        if name == "stack" and all(map(self.found.get, x)):
            self.found[result] = [term for number in x for term in self.of(number)]
        elif name in UNCHANGED and (terms := self.found.get(x)):
            self.found[result] = self._scaled(x, 1 / x.numel()) if name == "mean" else terms
        elif name.startswith("clamp") and not result.dim():
            self.unclamped[result] = x.detach()
        elif not result.dim() and result.is_floating_point():
            self.found[result] = self._terms(name, result.detach().clone(), args, kwargs or {})
        return result

    def _terms(self, name: str, value: Tensor, args: Any, kwargs: Any) -> list[_Term]:
        """An empty list stands for a number that is no part of a loss, as far as we can tell."""
        x, other, weight = args[0], args[1] if len(args) > 1 else None, kwargs.get("weight")
        if kwargs.get("reduction") == "mean" and isinstance(other, Tensor):
            if name in ("cross_entropy", "nll_loss") and not other.is_floating_point():
                counted = other != kwargs["ignore_index"]
                total = (counted if weight is None else weight[other[counted]]).sum()
                return [_Term(value, total, True)]
            if name in ("mse_loss", "l1_loss") and weight is not None:
                return [_Term(value, weight.detach().sum(), True)]
            return [_Term(value, x.numel(), True)] if x.shape == other.shape else []
        if name in ("mean", "nanmean"):
            return [_Term(value, x.numel() if name == "mean" else (~x.isnan()).sum())]
        if kwargs or not any(self.found.get(each) for each in args):
            # A sum is noted, so that a division can give it a count.
            return [_Term(value)] if name in ("sum", "nansum") or "reduction" in kwargs else []
        match name:
            case "neg":
                return self._scaled(x, -1)
            case "add" | "radd" | "sub":
                return self.of(x) + self._scaled(other, -1 if name == "sub" else 1)
            case "mul" | "rmul":
                return self._scaled(x, other) if self.found.get(x) else self._scaled(other, x)
            case "div" | "truediv" if self.found.get(x):
                guarded = self.unclamped.get(other)  # as in `total / count.clamp(min=1)`
                divisor = torch.as_tensor(other if guarded is None else guarded).detach().abs()
                terms = self._scaled(x, 1 / torch.as_tensor(other, dtype=value.dtype))
                return [
                    _Term(term.value, divisor if term.count is None else term.count * divisor)
                    for term in terms
                ]
        return [_Term(value)]

    def _scaled(self, x: Any, factor: Any) -> list[_Term]:
        self.saw_times_zero |= type(factor) in (int, float) and not factor
        factor = factor.detach() if isinstance(factor, Tensor) else factor
        return [term._replace(value=term.value * factor) for term in self.of(x)]


class LossAverage:
    """Runs a model and its loss on one batch after another, and keeps their `mean`.

    A loss that is a sum over the batch is averaged over the samples.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn | None = None) -> None:
        checks.optional_function("loss_fn", loss_fn)
        self.model, self.given = model, loss_fn
        self.loss_fn: Any = loss_fn  # the one in use, which may be a `DefaultLoss`
        self._growth: dict[int, str] = {}  # for each term: "value", "count", or "" for neither
        self.reset()

    def reset(self) -> None:
        """Start a new mean. What was found out about the loss is kept."""
        self._totals, self._weights = defaultdict[int, float](float), defaultdict[int, float](float)

    @property
    def is_a_sum(self) -> bool:
        return "value" in self._growth.values()

    @property
    def mean(self) -> float:
        """The loss of all batches so far. It is NaN if they had nothing that counts."""
        means = [self._totals[i] / weight for i, weight in self._weights.items() if weight]
        return sum(means) if means else math.nan

    def add(self, inputs: Any, targets: Any) -> tuple[Any, Tensor, float]:
        """Returns the output, the loss, and this batch's weight in the mean.

        The weight is 0 for a batch whose labels are all ignored, and whose loss is therefore NaN.
        """
        if self.given is None:
            self.loss_fn = DefaultLoss(inputs, targets, self.loss_fn)
        output, loss, terms = self._run(inputs, targets)
        samples = count(targets) or count(inputs) or 1
        for rows in (PROBE, None):  # the first few may have a loss of 0, so then it takes them all
            unsure = (i for i, term in enumerate(terms) if abs(term.value) > 0 and not term.is_sure)
            if unknown := {*unsure} - {*self._growth}:
                self._growth |= self._probe((inputs, targets), rows, unknown)
        counts = []
        for i, term in enumerate(terms):
            grows = "count" if term.is_sure else self._growth.get(i, "count")
            is_counted = (term.count and grows == "count") or (
                term.count == 0 and not abs(term.value) > 0
            )
            weight = term.count if is_counted else samples
            self._totals[i] += term.value if grows == "value" else weight and term.value * weight
            self._weights[i] += weight
            counts += [weight] if is_counted else []
        is_empty = bool(counts) and not any(abs(term.value) > 0 for term in terms)
        return output, loss, next(filter(None, counts), 0 if is_empty else samples)

    def _run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor, list[_Term]]:
        watcher = _Terms()
        may_have_own_loss = targets is None or labels_of(inputs, None) is not None
        with ExitStack() as stack:
            if may_have_own_loss:  # other models are not watched, since that costs a little time
                stack.enter_context(watcher)
            output = forward(self.model, inputs)
            if not may_have_own_loss:
                stack.enter_context(watcher)
            loss = self.loss_fn(output, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
            raise ValueError(f"loss_fn must return one number, as a tensor, got {got}")
        terms = [
            _Term(float(value), None if count is None else float(count), is_sure)
            for value, count, is_sure in watcher.of(loss)
        ]
        watcher.found.clear()
        watcher.unclamped.clear()
        value, parts = loss.item(), [term.value for term in terms]
        if watcher.saw_times_zero and parts == [0]:  # the usual loss of a batch with no labels
            terms = [_Term(0, 0)]
        elif abs(sum(parts) - value) > 0.05 * sum(map(abs, parts)):  # it was changed in place
            terms = [_Term(value)]
        return output, loss, terms

    def _probe(self, batch: Any, most: int | None, unknown: set[int]) -> dict[int, str]:
        """Returns what grows in each term when the first rows are doubled: its value or count."""
        if getattr(self.given, "reduction", None) == "sum":
            return dict.fromkeys(unknown, "value")
        rows, model, growth = [*range(count(batch))][:most], self.model, {}
        try:
            with dry_run(model), mode(model, training=False):
                once, twice = (self._run(*take(batch, n * rows))[2] for n in (1, 2))
        except Exception:  # a model that needs a whole batch has its loss taken for a mean
            return dict.fromkeys(unknown, "")
        for i, (a, b) in enumerate(zip(once, twice, strict=False)):
            if i in unknown and abs(b.value) > 1.5 * abs(a.value):
                growth[i] = "value"
            elif i in unknown and abs(a.value) > 0:
                growth[i] = "count" if a.count and b.count and b.count > 1.5 * a.count else ""
        return dict.fromkeys(unknown if len(rows) == count(batch) else (), "") | growth
