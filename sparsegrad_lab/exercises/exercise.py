"""An exercise is a solution, seeded cases, and the usual mistakes written as code.

A wrong answer is diagnosed by what it does: if it gives the same results as one of the mistakes,
it has made that mistake, however it is written. Where the lesson says how to get the numbers, an
answer that has them right must then obey the exercise's `rule`, which watches it run.
"""

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab._internal.torch_private import tree_map
from sparsegrad_lab.exercises.pictures import MOST_BARS, Bars, Grids, agree
from sparsegrad_lab.exercises.task import Function, Task, Wrong
from sparsegrad_lab.exercises.verdict import Verdict, describe

Outcome = dict[str, np.ndarray] | Exception
USE_TORCH = "Autograd records only torch's ops, so use no NumPy and no detach()."


def numbers(*shape: int) -> Tensor:
    """Random values of distinct magnitudes. In a small tensor they are tenths, to check by hand."""
    count = math.prod(shape)
    signs = 2 * torch.randint(2, (count,)) - 1
    return ((torch.randperm(count) + 1) * signs / (10 if count <= 40 else count)).view(shape)


def between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


def gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _result(function: Function, *arguments: Any) -> dict[str, Any]:
    return {"the result": function(*arguments)}


@dataclass(frozen=True, kw_only=True)
class Exercise(Task):
    """An exercise for `check(answer, exercise)`, which compares the answer with `solution`.

    `cases()` gives a list of argument tuples, drawn with torch's seeded random numbers. The first
    should be small enough to draw. `mistakes` maps what to say to a function that goes wrong in
    that way, or to a list of such functions.
    """

    cases: Callable[[], Sequence[tuple[Any, ...]]]
    mistakes: Mapping[str, Any] = field(default_factory=dict)
    observe: Callable[..., Mapping[str, Any]] = _result  # (function, *case) -> what is compared
    rule: Callable[[Function], Any] = lambda _: None  # raises or asserts, in words to follow "but"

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
        theirs = list(self._outcomes(function, cases))
        for i in range(len(cases)):
            if _difference(theirs[i], right[i]) and self._only_rounding(function, cases, i, seed):
                theirs[i] = right[i]
        wrong = [i for i in range(len(cases)) if _difference(theirs[i], right[i])]
        raised = [i for i in wrong if isinstance(theirs[i], Exception)]
        # Errors alone are alike for too many mistakes, so one is named only on wrong numbers.
        mistake = self._mistake(cases, theirs) if wrong != raised else ""
        shown = ([i for i in wrong if i not in raised] if mistake else raised or wrong or [0])[0]
        first = theirs[shown]
        name = _difference(first, right[shown]) or next(iter(right[0]))
        picture, case = self._picture(name, cases, theirs, right, shown)
        if isinstance(first, Exception):
            fault = self.explain(first, function)
        elif wrong:
            fault = f"is wrong on {len(wrong)} of {len(cases)} cases.\n"
            fault += mistake or _compare(name, first[name], right[shown][name])
        else:
            fault = self._broken_rule(function, seed)
        return self.verdict(
            not fault, fault or f"is right on all {len(cases)} cases.", picture, case
        )

    def _solved(self, seed: int) -> tuple[list[Any], list[Any]]:
        """The cases and their right outcomes. A fault here is the author's, so it is raised."""
        with private_rng(seed):
            cases = list(self.cases())
        if not cases or not all(isinstance(case, tuple) for case in cases):
            wanted = "a list of argument tuples, such as [(x,), (y,)]"
            raise ValueError(f"cases must return {wanted}, got {describe(cases)}")
        right = list(self._outcomes(self.solution, cases))
        for case, outcome in zip(cases, right, strict=True):
            if isinstance(outcome, Exception):
                fault = self.explain(outcome, self.solution)
                raise ValueError(f"solution must solve {describe(case)}, but it {fault}")
        return cases, right

    def _only_rounding(self, function: Function, cases: Sequence[Any], i: int, seed: int) -> bool:
        """Did case `i` happen to fall where a sum cancels, or where `round` can go either way?

        Then the answer is right on that case in float64, which a mistake is not. It is also right
        on another draw of the case, which a formula that is too inexact for float32 is not.
        """

        def agrees(case: Any) -> bool:
            theirs, right = (next(self._outcomes(f, [case])) for f in (function, self.solution))
            return not isinstance(right, Exception) and not _difference(theirs, right)

        with private_rng(seed):
            _, *draws = (list(self.cases())[i : i + 1] for _ in range(4))
        if not any(agrees(case) for draw in draws for case in draw):
            return False
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            return agrees(tree_map(_in_float64, copy.deepcopy(cases[i])))

    def _named(self, arguments: Sequence[Any]) -> list[str]:
        """A name for each argument, also where the solution takes `*more` or has defaults."""
        names = self.parameters
        return [names[min(i, len(names) - 1)] for i in range(len(arguments))]

    def _outcomes(self, function: Function, cases: Sequence[Any]) -> Iterator[Outcome]:
        def guarded(*arguments: Any) -> Any:
            before = [x.detach().clone() if isinstance(x, Tensor) else x for x in arguments]
            if (result := function(*arguments)) is None:
                raise Wrong("returned None.")
            for name, old, new in zip(self._named(arguments), before, arguments, strict=True):
                if isinstance(new, Tensor) and not _unchanged(old, new):
                    raise Wrong(f"overwrote its argument {name}, which the caller still needs.")
            return result

        def outcome(case: Any) -> Outcome:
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

        return map(outcome, cases)

    def _ways(self) -> Iterator[tuple[str, Function]]:
        for message, ways in self.mistakes.items():
            yield from ((message, way) for way in (ways if isinstance(ways, list) else [ways]))

    def _mistake(self, cases: Sequence[Any], theirs: list[Outcome]) -> str:
        for message, way in self._ways():
            if all(map(_alike, theirs, self._outcomes(way, cases))):
                return message
        return ""

    def _broken_rule(self, function: Function, seed: int) -> str:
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
        self, name: str, cases: Sequence[Any], theirs: list[Outcome], right: list[Any], shown: int
    ) -> tuple[Bars | Grids, str]:
        """Counts are drawn for all cases, and anything else for the one that is `shown`."""
        yours = [None if isinstance(outcome, Exception) else outcome[name] for outcome in theirs]
        names, results = self._named(cases[shown]), [outcome[name] for outcome in right]
        counts = all(r.dtype.kind == "i" and not r.ndim and r > 0 for r in results)
        if counts and len(cases) <= MOST_BARS and all(type(x) is int for c in cases for x in c):
            values = [x.item() if x is not None and x.size == 1 else math.nan for x in yours]
            labels = [", ".join(map(str, case)) for case in cases]
            return Bars(", ".join(names), labels, values, [r.item() for r in results]), ""
        pairs = zip(names, cases[shown], strict=True)
        case = "\n".join(f"{parameter} = {describe(value)}" for parameter, value in pairs)
        return Grids(name, yours[shown], results[shown]), case


def _unchanged(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and bool(((old == new) | (old.isnan() & new.isnan())).all())


def _in_float64(value: Any) -> Any:
    floating = isinstance(value, Tensor) and value.is_floating_point()
    return value.double() if floating or isinstance(value, nn.Module) else value


def as_array(value: Any) -> np.ndarray:
    """A result's numbers, whether they come from torch, NumPy or Python, or in lists of those."""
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


def _difference(theirs: Outcome, right: Any) -> str | None:
    """The name of the first thing that differs."""
    for name, wanted in right.items():
        if isinstance(theirs, Exception) or not agree(theirs[name], wanted).all():
            return name
    return None


def _alike(theirs: Outcome, its: Outcome) -> bool:
    """The same numbers, or an error from both. Which error depends on how the code is written."""
    return (
        isinstance(theirs, Exception)
        if isinstance(its, Exception)
        else not _difference(theirs, its)
    )


def _compare(name: str, theirs: np.ndarray, right: np.ndarray) -> str:
    """What can be said of a difference that is none of the usual mistakes."""
    if theirs.size == 1 and not right.ndim:
        return f"In the first of them it gives {theirs.item():g}, and should give {right:g}."
    if theirs.shape != right.shape:
        return f"The shape of {name} is {theirs.shape}, and should be {right.shape}."
    if not np.isfinite(theirs).all():
        return f"There is a NaN or an infinity in {name}. Look for a division by zero."
    theirs = theirs.astype(float)
    factor = (theirs * right).sum() / ((right**2).sum() or 1)
    if factor and np.allclose(theirs, factor * right, rtol=1e-4, atol=1e-6):
        return f"Every entry of {name} is {factor:.3g} times what it should be."
    return f"The outlined entries of {name} differ."
