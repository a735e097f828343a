"""The loss of many batches together, as if they had been one batch.

The mean of the batches' losses is not that, since a loss need not divide by the number of samples.
Cross-entropy divides by the labels that it does not ignore, or by their classes' weights, and a
masked mean divides by the sum of its mask. So we watch the torch functions that compute a loss,
and write it as a sum of *terms*, each with its *divisor*. The terms are then averaged over the
batches one by one, with those divisors as their weights.

The divisor of one of torch's mean losses is certain. Any other term could be a sum over the batch,
or be divided by a constant. To find out, we run a few samples, and then the same samples twice
over, and see what has grown: the term's value (a sum), its divisor (a mean), or neither.
"""

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import WeakIdDict, dry_run, train_mode
from sparsegrad_lab._internal.torch_private import FunctionMode
from sparsegrad_lab.batches import DefaultLoss, LossFn, Nested, count, forward, labels_of, take

_FEW_SAMPLES = 4
# The result of these functions has the same terms as their argument.
_KEEP_TERMS = "sum", "mean", "to", "float", "double", "clone", "view", "squeeze", "nan_to_num"

_Growth = Literal["value", "divisor", "neither"]
_Number = TypeVar("_Number")  # tensors while the loss is being computed, and floats afterwards


class _Term(NamedTuple, Generic[_Number]):
    value: _Number  # what it adds to the loss
    divisor: _Number | float | None = None  # what it was divided by, if that is known
    is_certain: bool = False  # whether it is one of torch's mean losses


def _is_nonzero(term: _Term[float]) -> bool:
    """Returns False for 0, and also for NaN, which is the mean of nothing."""
    return abs(term.value) > 0


class LossAverage:
    """Runs a model and its loss on one batch after another, and keeps their `mean`.

    A loss that is a sum over the batch is averaged over the samples.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn | None = None) -> None:
        checks.optional_function("loss_fn", loss_fn)
        self.model, self._uses_default = model, loss_fn is None
        self.loss_fn: Any = loss_fn  # the user's, or else the `DefaultLoss` of the latest batch
        self._growth: dict[int, _Growth] = {}  # by the term's position in the loss
        self.reset()

    def reset(self) -> None:
        """Starts a new mean. What was found out about the loss is kept."""
        self._totals: defaultdict[int, float] = defaultdict(float)
        self._weights: defaultdict[int, float] = defaultdict(float)

    @property
    def is_a_sum(self) -> bool:
        """Returns whether the loss was found to be a sum over the batch."""
        return "value" in self._growth.values()

    @property
    def mean(self) -> float:
        """Returns the loss of all batches so far. It is NaN if they had nothing that counts."""
        means = [self._totals[i] / weight for i, weight in self._weights.items() if weight]
        return sum(means) if means else math.nan

    def add(self, inputs: Nested, targets: Nested) -> tuple[Nested, Tensor, float]:
        """Runs one batch. Returns the output, the loss, and the batch's weight in the mean.

        The weight is 0 for a batch whose labels are all ignored, and whose loss is therefore NaN.
        """
        if self._uses_default:
            self.loss_fn = DefaultLoss(inputs, targets, earlier=self.loss_fn)
        output, loss, terms = self._run(inputs, targets)
        self._find_growth(terms, (inputs, targets))
        samples, divisors = count(targets) or count(inputs) or 1, []
        for i, term in enumerate(terms):
            growth = "divisor" if term.is_certain else self._growth.get(i, "divisor")
            is_mean_of_nothing = term.divisor == 0 and not _is_nonzero(term)
            weight: float = samples
            if is_mean_of_nothing or (term.divisor and growth == "divisor"):
                weight = term.divisor or 0
                divisors.append(weight)
            if growth == "value":
                self._totals[i] += term.value
            elif weight:
                self._totals[i] += term.value * weight
            self._weights[i] += weight
        if any(divisors):  # the batch's weight is that of its first term with a divisor
            return output, loss, next(filter(None, divisors))
        is_empty = divisors and not any(map(_is_nonzero, terms))
        return output, loss, 0 if is_empty else samples

    def _run(self, inputs: Nested, targets: Nested) -> tuple[Nested, Tensor, list[_Term[float]]]:
        """Returns the output, the loss, and the terms of the loss."""
        tracker = _TermTracker()
        # Tracking costs a little time, so a model that cannot compute the loss itself is spared.
        may_have_own_loss = targets is None or labels_of(inputs, None) is not None
        with tracker if may_have_own_loss else nullcontext():
            output = forward(self.model, inputs)
        with tracker:
            loss = self.loss_fn(output, targets)
        return output, loss, tracker.finish(checks.loss(loss))

    def _find_growth(self, terms: list[_Term[float]], batch: Nested) -> None:
        """Finds out how each new term grows with the batch, unless that is certain."""
        uncertain = {i for i, term in enumerate(terms) if _is_nonzero(term) and not term.is_certain}
        for most in (_FEW_SAMPLES, None):  # the first few may have a loss of 0, so then take all
            if unknown := uncertain - self._growth.keys():
                self._growth |= self._growth_when_doubled(batch, most, unknown)

    def _growth_when_doubled(
        self, batch: Nested, most: int | None, unknown: set[int]
    ) -> dict[int, _Growth]:
        """Returns what grows in these terms when the first `most` samples are taken twice."""
        if getattr(self.loss_fn, "reduction", None) == "sum":
            return dict.fromkeys(unknown, "value")
        rows = [*range(count(batch))][:most]
        try:
            with dry_run(self.model), train_mode(self.model, training=False):
                once, twice = (self._run(*take(batch, index))[2] for index in (rows, rows + rows))
        except Exception:  # a model that needs a whole batch has its loss taken for a mean
            return dict.fromkeys(unknown, "neither")
        is_last_try = len(rows) == count(batch)
        growth: dict[int, _Growth] = dict.fromkeys(unknown if is_last_try else (), "neither")
        for i, (small, large) in enumerate(zip(once, twice, strict=False)):
            if i in unknown and abs(large.value) > 1.5 * abs(small.value):
                growth[i] = "value"
            elif i in unknown and _is_nonzero(small):
                is_mean = small.divisor and large.divisor and large.divisor > 1.5 * small.divisor
                growth[i] = "divisor" if is_mean else "neither"
        return growth


class _TermTracker(FunctionMode):
    """A function mode that works out the terms of each single number that torch computes."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: WeakIdDict[list[_Term[Tensor]]] = WeakIdDict()
        self.unclamped: WeakIdDict[Tensor] = WeakIdDict()  # what a number was before its `clamp`
        self.saw_times_zero = False

    def finish(self, loss: Tensor) -> list[_Term[float]]:
        """Returns the terms of the loss as floats, and lets go of all tensors."""
        terms = [
            _Term(float(value), None if divisor is None else float(divisor), is_certain)
            for value, divisor, is_certain in self._terms_of(loss)
        ]
        self.terms.clear()
        self.unclamped.clear()
        value, parts = loss.item(), [term.value for term in terms]
        if self.saw_times_zero and parts == [0]:  # the usual loss of a batch with no labels
            return [_Term(0, 0)]
        was_changed_in_place = abs(sum(parts) - value) > 0.05 * sum(map(abs, parts))
        return [_Term(value)] if was_changed_in_place else terms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or type(result) is not Tensor or not args:
            return result
        if result.dim() and not self.terms.entries:  # the loss has not begun
            return result
        name, x = getattr(func, "__name__", "").strip("_"), args[0]
        if name == "stack" and all(map(self.terms.get, x)):
            self.terms[result] = [term for number in x for term in self._terms_of(number)]
        elif name in _KEEP_TERMS and (terms := self.terms.get(x)):
            self.terms[result] = self._scaled(x, 1 / x.numel()) if name == "mean" else terms
        elif name.startswith("clamp") and not result.dim():
            self.unclamped[result] = x.detach()
        elif not result.dim() and result.is_floating_point():
            self.terms[result] = self._new_terms(name, result.detach().clone(), args, kwargs or {})
        return result

    def _new_terms(
        self, name: str, value: Tensor, args: Nested, kwargs: Nested
    ) -> list[_Term[Tensor]]:
        """Returns the terms of `value = name(*args, **kwargs)`, or none if it is not a loss."""
        x, other, weight = args[0], args[1] if len(args) > 1 else None, kwargs.get("weight")
        if kwargs.get("reduction") == "mean" and isinstance(other, Tensor):
            if name in ("cross_entropy", "nll_loss") and not other.is_floating_point():
                counted = other != kwargs["ignore_index"]
                total = (counted if weight is None else weight[other[counted]]).sum()
                return [_Term(value, total, is_certain=True)]
            if name in ("mse_loss", "l1_loss") and weight is not None:
                return [_Term(value, weight.detach().sum(), is_certain=True)]
            return [_Term(value, x.numel(), is_certain=True)] if x.shape == other.shape else []
        if name in ("mean", "nanmean"):
            return [_Term(value, x.numel() if name == "mean" else (~x.isnan()).sum())]
        if not kwargs and any(map(self.terms.get, args)):
            return self._arithmetic(name, value, x, other)
        # A sum is a term, so that a division can give it a divisor.
        return [_Term(value)] if name in ("sum", "nansum") or "reduction" in kwargs else []

    def _arithmetic(self, name: str, value: Tensor, x: Tensor, y: Nested) -> list[_Term[Tensor]]:
        """Returns the terms of `value = name(x, y)`, where `x` or `y` has terms already."""
        match name:
            case "neg":
                return self._scaled(x, -1)
            case "add" | "radd" | "sub":
                return self._terms_of(x) + self._scaled(y, -1 if name == "sub" else 1)
            case "mul" | "rmul":
                return self._scaled(x, y) if self.terms.get(x) else self._scaled(y, x)
            case "div" | "truediv" if self.terms.get(x):
                unclamped = self.unclamped.get(y)  # as in `total / count.clamp(min=1)`
                divisor = torch.as_tensor(y if unclamped is None else unclamped).detach().abs()
                terms = self._scaled(x, 1 / torch.as_tensor(y, dtype=value.dtype))
                return [
                    _Term(part, divisor if earlier is None else earlier * divisor)
                    for part, earlier, _ in terms
                ]
        return [_Term(value)]

    def _terms_of(self, x: Tensor) -> list[_Term[Tensor]]:
        """Returns the terms of a number. One that we did not see being made is a single term."""
        return self.terms.get(x) or [_Term(x.detach().clone() if isinstance(x, Tensor) else x)]

    def _scaled(self, x: Tensor, factor: Tensor | float) -> list[_Term[Tensor]]:
        """Returns the terms of `x * factor`."""
        self.saw_times_zero |= type(factor) in (int, float) and not factor
        factor = factor.detach() if isinstance(factor, Tensor) else factor
        return [term._replace(value=term.value * factor) for term in self._terms_of(x)]
