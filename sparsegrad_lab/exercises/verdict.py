"""`check` gives a `Task` a learner's function, and the task returns a `Verdict` on it."""

import ast
import html
import inspect
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from IPython.display import Markdown, display

from sparsegrad_lab.exercises.pictures import SCREEN, Bars, Budgets, Grids, draw
from sparsegrad_lab.labs._shared.script import UNBROKEN
from sparsegrad_lab.labs._shared.style import DROPPED, RECOMPUTED, WRONG, in_hex
from sparsegrad_lab.labs._shared.view import LEAST_NARROW

Function = Callable[..., Any]  # an answer or a solution, which may take and return anything
Picture = Bars | Budgets | Grids
# These rules are for the next output. Its picture scrolls before its text gets too small to read,
# and turns dark with JupyterLab's theme.
PICTURE = ".jp-OutputArea-child:has(.sg-verdict) + * img"
RULES = (
    f"<style>{PICTURE} {{ min-width: {LEAST_NARROW}px }} [data-jp-theme-light=false] {PICTURE} "
    "{ filter: invert(0.93) hue-rotate(180deg) }</style>"
)


class Wrong(Exception):
    """An answer has a fault that is not in its numbers. The message follows the answer's name."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """A verdict is true if the answer passed. A notebook shows its message, picture and hints."""

    passed: bool
    message: str
    case: str  # the arguments that the picture is for
    picture: Picture | None
    hints: tuple[str, ...]
    way_to_solution: str = ""  # never the solution itself, which a saved notebook would keep

    @cached_property
    def png(self) -> bytes:
        return b"" if self.picture is None else draw(self.picture)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message

    def _ipython_display_(self) -> None:
        """Shows plain outputs and no widget, so that a saved notebook keeps them."""
        unwritten = self.message.endswith("not written yet.")
        colour = RECOMPUTED if self.passed else DROPPED if unwritten else WRONG
        case = (
            f"\n\nThe picture below shows the result for these arguments:\n{html.escape(self.case)}"
            if self.case
            else ""
        )
        box = (
            '<pre class="sg-verdict mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; '
            f'word-break: normal; border-left: 4px solid {in_hex(colour)}; padding-left: 8px">'
            f"<b>{html.escape(self.message)}</b>{case}</pre>{RULES}"
        )
        display({"text/html": box, "text/plain": self.message}, raw=True)
        if self.png:
            size = {"image/png": {"width": SCREEN.width}}
            display({"image/png": self.png, "text/plain": "<picture>"}, raw=True, metadata=size)
        if not self.passed and (help := self._help()):
            display(Markdown(f"{help}\n\n{UNBROKEN}"))

    def _help(self) -> str:
        """Returns the hints as Markdown, each folded inside the one before it."""
        stages = {f"Hint {stage}": hint for stage, hint in enumerate(self.hints, 1)}
        text = ""
        for title, help in reversed((stages | {"Solution": self.way_to_solution}).items()):
            if help:
                text = f"<details><summary>{title}</summary>\n\n{help}\n\n{text}</details>"
        return text


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """An `Exercise` and the challenge both have a solution, hints, and words for an error."""

    solution: Function
    hints: Sequence[str] = ()  # Markdown
    errors: Mapping[str, str] = field(default_factory=dict)  # part of a message -> its usual cause

    @abstractmethod
    def mark(self, function: Function, seed: int) -> Verdict:
        """Returns the verdict on a learner's function."""

    @property
    def name(self) -> str:
        return getattr(self.solution, "__name__", "<unnamed>")

    @property
    def parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self.solution).parameters)
        except ValueError:  # torch's own functions have no signature
            return ["argument"]

    @property
    def solution_code(self) -> str:
        """The annotations are left out, so that the code runs in the lesson as it is."""
        source = inspect.getsource(self.solution)
        (definition,) = (node for node in ast.parse(source).body if type(node) is ast.FunctionDef)
        body = "\n".join(source.splitlines()[definition.body[0].lineno - 1 :])
        body = re.sub(r"(:| ->) Tensor( \| int)?", "", body)
        return f"def {self.name}({', '.join(self.parameters)}):\n{body}"

    def verdict(
        self, passed: bool, message: str, picture: Picture | None = None, case: str = ""
    ) -> Verdict:
        return Verdict(passed, f"{self.name} {message}", case, picture, tuple(self.hints))

    def explain(self, error: Exception, function: Function) -> str:
        """Returns words that follow the function's name: what it raised, where, and usually why."""
        if isinstance(error, NotImplementedError) and not error.args:
            return "is not written yet."
        kind, text = type(error).__name__, str(error)
        causes = [cause for part, cause in self.errors.items() if part in f"{kind}: {text}"]
        if not isinstance(error, Wrong):
            code = getattr(inspect.unwrap(function), "__code__", None)
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f.line for f in frames if code and f.filename == code.co_filename and f.line]
            place = f" at `{lines[-1]}`" if lines else ""
            text = f"raised {kind}{place}: " + text.partition("\n")[0][:300]
        return "\n".join([text, *causes[:1]])
