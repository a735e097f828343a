"""An exercise is a solution, seeded cases, and the usual mistakes written as code.

A wrong answer is diagnosed by what it does: if it gives the same results as one of the mistakes,
it has made that mistake, however it is written. Where the lesson says how to get the numbers, an
answer that has them right must then obey the exercise's `rule`, which watches it run.
"""

import ast
import copy
import inspect
import math
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.exercises.pictures import Bars, Grids, agree
from sparsegrad_lab.exercises.verdict import Verdict, describe

Function = Callable[..., Any]
Outcome = dict[str, np.ndarray] | Exception


class Wrong(Exception):
    """A fault that is not in the numbers. The message goes on from the function's name."""


def numbers(*shape: int) -> Tensor:
    """Random values of distinct magnitudes. In a small tensor they are tenths, to check by hand."""
    count = math.prod(shape)
    signs = 2 * torch.randint(2, (count,)) - 1
    return ((torch.randperm(count) + 1) * signs / (10 if count <= 40 else count)).view(shape)


def gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    solution: Function
    hints: tuple[str, ...]  # Markdown
    errors: Mapping[str, str] = field(default_factory=dict)  # part of a message -> its usual cause

    @abstractmethod
    def mark(self, function: Function) -> Verdict: ...

    @property
    def name(self) -> str:
        return self.solution.__name__

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.solution).parameters)

    @property
    def solution_text(self) -> str:
        """Markdown. The annotations are left out, so that the code runs in the lesson as it is."""
        source = inspect.getsource(self.solution)
        definition: Any = ast.parse(source).body[0]
        header = f"def {self.name}({', '.join(self.parameters)}):"
        body = "\n".join(source.splitlines()[definition.body[0].lineno - 1 :])
        return f"```python\n{header}\n{re.sub('(:| ->) (Tensor|Any)', '', body)}\n```"

    def verdict(self, passed: bool, message: str, picture: Any = None, case: str = "") -> Verdict:
        help = () if passed else (*self.hints, self.solution_text)
        return Verdict(passed, f"{self.name} {message}", case, picture, help)

    def explain(self, error: Exception, function: Function) -> str:
        if isinstance(error, NotImplementedError) and not error.args:
            return "is not written yet."
        text, bare = str(error), f"{type(error).__name__}: {error}"  # without the answer's own line
        if not isinstance(error, Wrong):
            code = getattr(inspect.unwrap(function), "__code__", None)
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f.line for f in frames if code and f.filename == code.co_filename and f.line]
            place = f" at `{lines[-1]}`" if lines else ""
            text = f"raised {type(error).__name__}{place}: {text.partition(chr(10))[0]:.300}"
        causes = [cause for part, cause in self.errors.items() if part in bare]
        return "\n".join([text, *causes[:1]])


def _result(function: Function, *arguments: Any) -> dict[str, Any]:
    return {"the result": function(*arguments)}


@dataclass(frozen=True, kw_only=True)
class Exercise(Task):
    cases: Callable[[], Sequence[tuple[Any, ...]]]  # arguments; the first is small enough to draw
    mistakes: Mapping[str, Any]  # what to say -> a function that goes wrong in that way, or a list
    observe: Callable[..., Mapping[str, Any]] = _result  # (function, *case) -> what is compared
    rule: Callable[[Function], None] = lambda _: None  # raises `Wrong`, to follow "but"

    def mark(self, function: Function) -> Verdict:
        with private_rng(0):
            cases = self.cases()
        right: list[Any] = list(self._outcomes(self.solution, cases))
        theirs = list(self._outcomes(function, cases))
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
            fault = self._broken_rule(function)
        return self.verdict(
            not fault, fault or f"is right on all {len(cases)} cases.", picture, case
        )

    def _outcomes(self, function: Function, cases: Sequence[Any]) -> Iterator[Outcome]:
        def guarded(*arguments: Any) -> Any:
            before = [x.detach().clone() if isinstance(x, Tensor) else x for x in arguments]
            if (result := function(*arguments)) is None:
                raise Wrong("returned None.")
            for name, old, new in zip(self.parameters, before, arguments, strict=True):
                if isinstance(new, Tensor) and not torch.equal(old, new):
                    raise Wrong(f"overwrote its argument {name}, which the caller still needs.")
            return result

        def outcome(case: Any) -> Outcome:
            try:
                with private_rng(0), torch.enable_grad():
                    seen = self.observe(guarded, *copy.deepcopy(case))
                return {name: _array(value) for name, value in seen.items()}
            except Exception as error:
                return error

        return map(outcome, cases)

    def _mistake(self, cases: Sequence[Any], theirs: list[Outcome]) -> str:
        for message, ways in self.mistakes.items():
            for way in ways if isinstance(ways, list) else [ways]:
                if all(map(_alike, theirs, self._outcomes(way, cases))):
                    return message
        return ""

    def _broken_rule(self, function: Function) -> str:
        try:
            with private_rng(0), torch.enable_grad():
                self.rule(function)
        except Wrong as error:
            return f"gets the right numbers, but {error}"
        except Exception as error:
            return f"is right on the first cases, but on another it {self.explain(error, function)}"
        return ""

    def _picture(
        self, name: str, cases: Sequence[Any], theirs: list[Outcome], right: list[Any], shown: int
    ) -> tuple[Bars | Grids, str]:
        """Single numbers are drawn for all cases, and a tensor for the one that is `shown`."""
        yours = [None if isinstance(outcome, Exception) else outcome[name] for outcome in theirs]
        if all(isinstance(x, int) for x in cases[0]):
            values = [x.item() if x is not None and x.size == 1 else math.nan for x in yours]
            labels = [", ".join(map(str, case)) for case in cases]
            wanted = [outcome[name].item() for outcome in right]
            return Bars(", ".join(self.parameters), labels, values, wanted), ""
        pairs = zip(self.parameters, cases[shown], strict=True)
        case = "\n".join(f"{parameter} = {describe(value)}" for parameter, value in pairs)
        return Grids(name, yours[shown], right[shown][name]), case


def _array(value: Any) -> np.ndarray:
    try:
        dtype = None if isinstance(value, Tensor | int | list) else torch.float64
        return torch.as_tensor(value, dtype=dtype).numpy(force=True)
    except (TypeError, ValueError, RuntimeError):
        wanted = "a number, a list of numbers or one tensor (torch.stack joins rows)"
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
    if theirs.shape != right.shape:
        return f"The shape of {name} is {theirs.shape}, and should be {right.shape}."
    if not right.ndim:
        return f"In the first of them it gives {theirs:g}, and should give {right:g}."
    if not np.isfinite(theirs).all():
        return f"There is a NaN or an infinity in {name}. Look for a division by zero."
    theirs = theirs.astype(float)
    factor = (theirs * right).sum() / ((right**2).sum() or 1)
    if factor and np.allclose(theirs, factor * right, rtol=1e-4, atol=1e-6):
        return f"Every entry of {name} is {factor:.3g} times what it should be."
    return f"The outlined entries of {name} differ."
