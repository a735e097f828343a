"""The lessons' exercises: `check` your function, ask for a `hint`, or read the `solution`."""

from collections.abc import Callable
from typing import Any

from IPython.display import Markdown

from sparsegrad_lab import _checks
from sparsegrad_lab.exercises import (
    blocks,
    challenge,
    grid,
    language,
    memory,
    per_sample,
    replay,
    schedules,
    sparse,
    sweep,
)
from sparsegrad_lab.exercises.exercise import Task
from sparsegrad_lab.exercises.verdict import Verdict

__all__ = ["NAMES", "check", "hint", "solution"]

_TOPICS = memory, sparse, grid, replay, schedules, per_sample, blocks, challenge, language, sweep
_TASKS: dict[str, Task] = {task.name: task for topic in _TOPICS for task in topic.EXERCISES}
NAMES = tuple(_TASKS)


def _task(name: Any) -> Task:
    _checks.one_of("the exercise's name", name, _TASKS)
    return _TASKS[name]


def check(function: Callable[..., Any], name: str | None = None) -> Verdict:
    """Run your function on the seeded cases of the exercise with its name, or with `name`.

    The verdict has `passed`, `message` and `png`. An error in your function becomes its message.
    """
    if not callable(function):
        raise TypeError(f"function must be the function that you wrote, got {function!r:.80}")
    return _task(getattr(function, "__name__", None) if name is None else name).mark(function)


def hint(name: str, stage: int = 1) -> Markdown:
    """Each stage gives more away than the one before."""
    hints = _task(name).hints
    if _checks.integer("stage", stage, 1) > len(hints):
        raise ValueError(f"stage must be from 1 to {len(hints)}, got {stage}; next is solution()")
    return Markdown(hints[stage - 1])


def solution(name: str) -> Markdown:
    return Markdown(_task(name).solution_text)
