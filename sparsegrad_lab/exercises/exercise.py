"""An exercise is a solution, seeded cases, and the usual mistakes written as code.

A wrong answer is diagnosed by what it does: if it gives the same results as one of the mistakes,
it has made that mistake, however it is written. Where the lesson says how to get the numbers, an
answer that has them right must then obey the exercise's `rule`, which watches it run.
"""

import copy
import math
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab._internal.torch_private import tree_map
from sparsegrad_lab.exercises.pictures import MOST_BARS, Bars, Grids, agree
from sparsegrad_lab.exercises.verdict import Function, Task, Verdict, Wrong

Case = tuple[Any, ...]  # the arguments of one call, whose types differ from exercise to exercise
Results = dict[str, np.ndarray]  # the things that are compared, by their names
Outcome = Results | Exception
Observed = Mapping[str, object]  # the results, before they become arrays
USE_TORCH = "Autograd records only torch's ops, so do not use NumPy or detach()."


def numbers(*shape: int) -> Tensor:
    """Returns random values of distinct magnitudes. A small tensor has tenths, to check by hand."""
    count = math.prod(shape)
    signs = 2 * torch.randint(2, (count,)) - 1
    return ((torch.randperm(count) + 1) * signs / (10 if count <= 40 else count)).view(shape)


def between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


def gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@dataclass(frozen=True, kw_only=True)
class Exercise(Task):
    """An exercise for `check(answer, exercise)`, which compares the answer with `solution`.

    `cases()` gives a list of argument tuples, drawn with torch's seeded random numbers. The first
    should be small enough to draw. `mistakes` maps what to say to a function that goes wrong in
    that way, or to a list of such functions. `observe(function, *case)` returns the results that
    are compared. `rule(function)` fails an answer by returning False, or by raising `Wrong` or an
    AssertionError whose words follow "gets the right numbers, but".
    """

    cases: Callable[[], Sequence[Case]]
    mistakes: Mapping[str, Function | list[Function]] = field(default_factory=dict)
    observe: Callable[..., Observed] = lambda function, *case: {"the result": function(*case)}
    rule: Callable[[Function], object] = lambda _: None

    def __post_init__(self) -> None:
        for name in ("solution", "cases", "observe", "rule"):
            if not callable(value := getattr(self, name)):
                raise TypeError(f"{name} must be a function, got {value!r:.80}")
        if not (isinstance(self.hints, list | tuple) and all(type(h) is str for h in self.hints)):
            raise TypeError(f"hints must be a list of strings, got {self.hints!r:.80}")
        if not isinstance(self.errors, Mapping):
            raise TypeError(f"errors must map parts of messages to causes, got {self.errors!r:.80}")
        if not isinstance(self.mistakes, Mapping) or not all(callable(w) for _, w in self._ways()):
            raise TypeError(f"mistakes must map messages to functions, got {self.mistakes!r:.80}")

    def mark(self, function: Function, seed: int) -> Verdict:
        cases, right = self._solved(seed)
        theirs = [self._outcome(function, case) for case in cases]
        for i, case in enumerate(cases):
            if _difference(theirs[i], right[i]) and self._only_rounding(function, case, i, seed):
                theirs[i] = right[i]
        wrong = [i for i in range(len(cases)) if _difference(theirs[i], right[i])]
        raised = [i for i in wrong if isinstance(theirs[i], Exception)]
        differing = [i for i in wrong if i not in raised]
        # Errors alone are alike for too many mistakes, so one is named only on wrong numbers.
        mistake = self._mistake(cases, theirs) if differing else ""
        shown = (differing if mistake else raised or wrong or [0])[0]
        outcome = theirs[shown]
        name = _difference(outcome, right[shown]) or next(iter(right[0]))
        if isinstance(outcome, Exception):
            fault = self.explain(outcome, function)
        elif wrong:
            fault = f"is wrong on {len(wrong)} of {len(cases)} cases.\n"
            fault += mistake or _compare(name, outcome[name], right[shown][name])
        else:
            fault = self._broken_rule(function, seed)
        message = fault or f"is right on all {len(cases)} cases."
        return self.verdict(not fault, message, *self._picture(name, cases, theirs, right, shown))

    def _solved(self, seed: int) -> tuple[list[Case], list[Results]]:
        """Returns the cases and their right results. A fault here is the author's, so it raises."""
        with private_rng(seed):
            cases = list(self.cases())
        if not cases or not all(isinstance(case, tuple) for case in cases):
            wanted = "a list of argument tuples, such as [(x,), (y,)]"
            raise ValueError(f"cases must return {wanted}, got {_describe(cases)}")
        right = []
        for case in cases:
            if isinstance(outcome := self._outcome(self.solution, case), Exception):
                fault = self.explain(outcome, self.solution)
                raise ValueError(f"solution must solve {_describe(case)}, but it {fault}")
            right.append(outcome)
        return cases, right

    def _only_rounding(self, function: Function, case: Case, i: int, seed: int) -> bool:
        """Returns whether the i-th case fell where a sum cancels, or `round` can go both ways.

        Then the answer is right on that case in float64, which a mistake is not. It is also right
        on another draw of the case, which a formula that is too inexact for float32 is not.
        """

        def agrees(case: Case) -> bool:
            theirs, right = self._outcome(function, case), self._outcome(self.solution, case)
            return not isinstance(right, Exception) and not _difference(theirs, right)

        with private_rng(seed):
            _, *draws = (list(self.cases())[i : i + 1] for _ in range(4))
        if not any(agrees(other) for draw in draws for other in draw):
            return False
        default_dtype = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)
            return agrees(tree_map(_in_float64, copy.deepcopy(case)))
        finally:
            torch.set_default_dtype(default_dtype)

    def _named(self, arguments: Case) -> list[str]:
        """Returns a name for each argument, also if the solution takes `*more` or has defaults."""
        names = self.parameters
        return [names[min(i, len(names) - 1)] for i in range(len(arguments))]

    def _outcome(self, function: Function, case: Case) -> Outcome:
        """Returns what `observe` sees of the function on a copy of the case, or else the error."""

        def guarded(*arguments: object) -> object:
            before = [x.detach().clone() if isinstance(x, Tensor) else None for x in arguments]
            if (result := function(*arguments)) is None:
                raise Wrong("returned None.")
            for name, old, new in zip(self._named(arguments), before, arguments, strict=True):
                if old is not None and isinstance(new, Tensor) and not _unchanged(old, new):
                    raise Wrong(f"overwrote its argument {name}. Change a copy of it instead.")
            return result

        try:
            with private_rng(0), torch.enable_grad():
                seen = self.observe(guarded, *copy.deepcopy(case))
            if not (isinstance(seen, Mapping) and seen):
                raise TypeError(f"observe must return a dict of results, got {seen!r:.80}")
            return {name: as_array(value) for name, value in seen.items()}
        except BaseException as error:
            # In torch 2.6, a checkpoint that raises keeps its hooks on while its frame lives.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, Exception):
                return error
            raise

    def _ways(self) -> Iterator[tuple[str, Function]]:
        """Yields each way to make a usual mistake, after the message that it gets."""
        for message, ways in self.mistakes.items():
            yield from ((message, way) for way in (ways if isinstance(ways, list) else [ways]))

    def _mistake(self, cases: list[Case], theirs: list[Outcome]) -> str:
        """Returns the message of the first mistake that has these outcomes, or "" if none has."""
        for message, way in self._ways():
            if all(map(_alike, theirs, (self._outcome(way, case) for case in cases))):
                return message
        return ""

    def _broken_rule(self, function: Function, seed: int) -> str:
        """Returns how the function breaks the rule, or "" if it does not."""
        try:
            with private_rng(seed), torch.enable_grad():
                if self.rule(function) is False:
                    raise Wrong
        except (Wrong, AssertionError) as error:
            return f"gets the right numbers, but {str(error) or 'not in the way that is asked.'}"
        except Exception as error:
            return f"is right on the first cases, but on another it {self.explain(error, function)}"
        return ""

    def _picture(
        self, name: str, cases: list[Case], theirs: list[Outcome], right: list[Results], shown: int
    ) -> tuple[Bars | Grids, str]:
        """Returns a picture of the result `name`, and the text of the case that it is for.

        Counts are drawn for all cases, and anything else for the case that is `shown`.
        """
        yours = [None if isinstance(outcome, Exception) else outcome[name] for outcome in theirs]
        names, results = self._named(cases[shown]), [outcome[name] for outcome in right]
        counts = all(r.dtype.kind == "i" and not r.ndim and r > 0 for r in results)
        if counts and len(cases) <= MOST_BARS and all(type(x) is int for c in cases for x in c):
            values = [x.item() if x is not None and x.size == 1 else math.nan for x in yours]
            labels = [", ".join(map(str, case)) for case in cases]
            return Bars(", ".join(names), labels, values, [r.item() for r in results]), ""
        pairs = zip(names, cases[shown], strict=True)
        case = "\n".join(f"{parameter} = {_describe(value)}" for parameter, value in pairs)
        return Grids(name, yours[shown], results[shown]), case


def _unchanged(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and bool(((old == new) | (old.isnan() & new.isnan())).all())


def _in_float64(value: object) -> object:
    if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.is_floating_point()):
        return value.double()
    return value


def as_array(value: object) -> np.ndarray:
    """Returns a result's numbers. They may come from torch, NumPy or Python, and in lists."""
    try:
        if isinstance(value, list | tuple):
            return np.array([*map(as_array, value)])
        if isinstance(value, Real):
            return np.array(value if isinstance(value, int | np.integer) else float(value))
        plain = value.copy() if isinstance(value, np.ndarray) else value  # a[::-1] has no tensor
        return torch.as_tensor(plain).to_dense().numpy(force=True)
    except (TypeError, ValueError, RuntimeError):
        wanted = "a number, a tensor, or a list of them that have one shape"
        raise Wrong(f"must return {wanted}, got {value!r:.80}") from None


def _difference(theirs: Outcome, right: Results) -> str | None:
    """Returns the name of the first result that differs, if there is one."""
    for name, wanted in right.items():
        if isinstance(theirs, Exception) or not agree(theirs[name], wanted).all():
            return name
    return None


def _alike(theirs: Outcome, its: Outcome) -> bool:
    """Returns whether two outcomes have the same numbers, or are both errors of any kind."""
    if isinstance(its, Exception):
        return isinstance(theirs, Exception)
    return not _difference(theirs, its)


def _compare(name: str, theirs: np.ndarray, right: np.ndarray) -> str:
    """Returns what can be said of a difference that is none of the usual mistakes."""
    if theirs.size == 1 and not right.ndim:
        return f"In the first wrong case it gives {theirs.item():g}, and should give {right:g}."
    if theirs.shape != right.shape:
        return f"The shape of {name} is {theirs.shape}, and should be {right.shape}."
    if not np.isfinite(theirs).all():
        return f"There is a NaN or an infinity in {name}. Look for a division by zero."
    theirs = theirs.astype(float)
    factor = (theirs * right).sum() / ((right**2).sum() or 1)
    if factor and np.allclose(theirs, factor * right, rtol=1e-4, atol=1e-6):
        return f"Every entry of {name} is {factor:.3g} times what it should be."
    return f"The outlined entries of {name} differ."


def _describe(value: object) -> str:
    """Returns an argument on one line: its values if they are few, or else its shape."""
    return textwrap.shorten(_text(value), 260, placeholder=" …")


def _text(value: object) -> str:
    if isinstance(value, Tensor):
        if value.numel() > 40:
            return f"<tensor of shape {tuple(value.shape)}>"
        value = value.tolist()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        left, right = "[]" if isinstance(value, list) else "()"
        return left + ", ".join(map(_text, value)) + right
    if isinstance(value, nn.Sequential):
        return f"Sequential({', '.join(type(module).__name__ for module in value)})"
    return f"{value:.3g}" if isinstance(value, float) else getattr(value, "__name__", repr(value))
