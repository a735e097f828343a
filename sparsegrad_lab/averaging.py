"""The loss of many batches together, as if they had been one batch.

The mean of the batches' losses is not that, since a loss need not divide by the number of samples.
Cross-entropy divides by the labels that it does not ignore, or by their classes' weights, and a
masked mean divides by the sum of its mask. So we watch the torch functions that compute a loss,
and write it as a sum of terms, each with the count that it was divided by. The terms are then
averaged over the batches one by one, with those counts as their weights.
"""

import math
from collections import defaultdict
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsegrad_lab._state import mode, private_rng, untouched
from sparsegrad_lab._undo import WhileAlive
from sparsegrad_lab.batches import DefaultLoss, LossFn, count, forward, labels_of, take

PROBE = 4  # samples that are run once and twice, to see how an unusual loss grows with the batch


class _Term(NamedTuple):
    value: Any  # what it adds to the loss
    count: Any = None  # what it was divided by, if that is known
    is_sure: bool = False  # whether it is one of torch's losses, whose count is certain


def _is_number(x: Any) -> bool:
    return type(x) is Tensor and not x.dim() and x.is_floating_point()


class _Terms(TorchFunctionMode):
    """Notes the terms of each number that a torch function returns."""

    def __init__(self) -> None:
        super().__init__()
        self.found: WhileAlive[list[_Term]] = WhileAlive()

    def of(self, x: Any) -> list[_Term]:
        """A number that we did not see being made is one term, with no known count."""
        return self.found.get(x) or [_Term(x.detach().clone() if isinstance(x, Tensor) else x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and _is_number(result) and args:
            name = getattr(func, "__name__", "").strip("_")
            if terms := self._terms(name, result.detach().clone(), args, kwargs or {}):
                self.found[result] = terms
        return result

    def _terms(self, name: str, value: Tensor, args: Any, kwargs: Any) -> list[_Term] | None:
        x, other = args[0], args[1] if len(args) > 1 else None
        if kwargs.get("reduction") == "mean" and isinstance(other, Tensor):
            if name in ("cross_entropy", "nll_loss") and not other.is_floating_point():
                counted, weight = other != kwargs["ignore_index"], kwargs["weight"]
                total = (counted if weight is None else weight[other[counted]]).sum()
                return [_Term(value, total, True)]
            return [_Term(value, x.numel(), True)] if x.shape == other.shape else None
        if name in ("mean", "sum", "to", "float", "double", "clone") and _is_number(x):
            return self.found.get(x)
        if name == "mean":
            return [_Term(value, x.numel())]
        if kwargs or not any(self.found.get(each) for each in args):
            # Only a sum is noted, so that a division can give it a count.
            return [_Term(value)] if name == "sum" or "reduction" in kwargs else None
        match name:
            case "neg":
                return self._scaled(x, -1)
            case "add" | "radd" | "sub":
                return self.of(x) + self._scaled(other, -1 if name == "sub" else 1)
            case "mul" | "rmul":
                return self._scaled(x, other) if self.found.get(x) else self._scaled(other, x)
            case "div" | "truediv" if self.found.get(x):
                other = torch.as_tensor(other).detach().clone()
                return [
                    _Term(term.value / other, other if term.count is None else term.count)
                    for term in self.of(x)
                ]
        return [_Term(value)]

    def _scaled(self, x: Any, factor: Any) -> list[_Term]:
        factor = factor.detach() if isinstance(factor, Tensor) else factor
        return [term._replace(value=term.value * factor) for term in self.of(x)]


class LossAverage:
    """Runs a model and its loss on one batch after another, and keeps their `mean`.

    A loss that is a sum over the batch is averaged over the samples.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn | None = None) -> None:
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be a function or None, got {loss_fn!r:.80}")
        self.model, self.given = model, loss_fn
        self.loss_fn: Any = loss_fn  # the one in use, which may be a `DefaultLoss`
        self.is_a_sum = False
        self._growth: list[str] = []  # for each term, what grows with the batch: "value" or "count"
        self.reset()

    def reset(self) -> None:
        """Start a new mean. What was found out about the loss is kept."""
        self._totals, self._weights = defaultdict[int, float](float), defaultdict[int, float](float)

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
        if len(terms) != len(self._growth):
            self._growth = self._probe(inputs, targets, terms)
            self.is_a_sum = "value" in self._growth
        weights = []
        for i, (term, grows) in enumerate(zip(terms, self._growth, strict=True)):
            is_counted = term.count is not None and (grows == "count" or term.count == 0)
            weight = term.count if is_counted else samples
            self._totals[i] += term.value if grows == "value" else weight and term.value * weight
            self._weights[i] += weight
            weights += [weight] * is_counted
        return output, loss, next(filter(None, weights), 0 if weights else samples)

    def _run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor, list[_Term]]:
        watcher = _Terms()
        may_have_own_loss = targets is None or labels_of(inputs, None) is not None
        with watcher if may_have_own_loss else nullcontext():  # watching costs a little time
            output = forward(self.model, inputs)
        with watcher:
            loss = self.loss_fn(output, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
            raise ValueError(f"loss_fn must return one number, as a tensor, got {got}")
        terms = [
            _Term(float(value), None if count is None else float(count), is_sure)
            for value, count, is_sure in watcher.of(loss)
        ]
        watcher.found.clear()
        return output, loss, terms

    def _probe(self, inputs: Any, targets: Any, terms: list[_Term]) -> list[str]:
        """Doubling a batch doubles the value of a sum, and the count of a mean over the batch."""
        growth = ["count" if term.is_sure else "" for term in terms]
        if all(growth):
            return growth
        if getattr(self.given, "reduction", None) == "sum":
            return ["value"] * len(terms)
        rows, model = [*range(min(PROBE, count((inputs, targets))))], self.model
        # A model that needs a whole batch cannot be asked, and its loss is taken for a mean.
        with suppress(Exception), untouched(model), mode(model, training=False), torch.no_grad():
            with private_rng():
                once, twice = (self._run(*take((inputs, targets), n * rows))[2] for n in (1, 2))
            for i, (a, b) in enumerate(zip(once, twice, strict=True)):
                if abs(b.value) > 1.5 * abs(a.value):
                    growth[i] = growth[i] or "value"
                elif a.count is not None and (a.count < 1 or b.count > 1.5 * a.count):
                    growth[i] = "count"
        return growth
