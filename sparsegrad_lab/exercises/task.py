"""What an exercise and the challenge share: a solution, hints, and words for an error."""

import ast
import inspect
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsegrad_lab.exercises.verdict import Verdict

Function = Callable[..., Any]


class Wrong(Exception):
    """A fault that is not in the numbers. The message goes on from the function's name."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    solution: Function
    hints: Sequence[str] = ()  # Markdown
    errors: Mapping[str, str] = field(default_factory=dict)  # part of a message -> its usual cause

    @abstractmethod
    def mark(self, function: Function, seed: int) -> Verdict: ...

    @property
    def name(self) -> str:
        return getattr(self.solution, "__name__", "<unnamed>")

    @property
    def parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self.solution).parameters)
        except ValueError:  # one of torch's own
            return ["argument"]

    @property
    def solution_code(self) -> str:
        """The annotations are left out, so that the code runs in the lesson as it is."""
        source = inspect.getsource(self.solution)
        definition: Any = ast.parse(source).body[0]
        header = f"def {self.name}({', '.join(self.parameters)}):"
        body = "\n".join(source.splitlines()[definition.body[0].lineno - 1 :])
        return f"{header}\n{re.sub('(:| ->) (Tensor|Any)', '', body)}"

    def verdict(self, passed: bool, message: str, picture: Any = None, case: str = "") -> Verdict:
        return Verdict(passed, f"{self.name} {message}", case, picture, tuple(self.hints))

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
