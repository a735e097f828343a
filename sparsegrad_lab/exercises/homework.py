"""A homework's notebook calls these. nbgrader marks it, and a test scores unless it raises."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace

from IPython.display import display

from sparsegrad_lab import exercises
from sparsegrad_lab.exercises import Exercise
from sparsegrad_lab.exercises.verdict import Function, Verdict

__all__ = ["check", "require"]


class NotPassed(AssertionError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would quote the hidden tests."""
        return [str(self)]


def check(function: Function, name: str | Exercise | None = None, *, seed: int = 0) -> Verdict:
    """Returns the verdict of `exercises.check`, with hints but without the way to the solution."""
    return replace(exercises.check(function, name, seed=seed), way_to_solution="")


def require(function: Function, name: str | Exercise, seeds: Sequence[int] = (0,)) -> None:
    """Checks with each seed until one fails, shows the last verdict, and raises if it failed."""
    if not isinstance(seeds, Sequence) or not seeds:
        raise ValueError(f"seeds must be a list of at least one integer, got {seeds!r}")
    with redirect_stderr(sys.stdout):  # or one warning would cost a right answer its points
        for seed in seeds:
            if not (verdict := check(function, name, seed=seed)):
                break
        display(verdict)
    if not verdict:
        raise NotPassed(f"No points yet: {verdict.message.splitlines()[0]}")
