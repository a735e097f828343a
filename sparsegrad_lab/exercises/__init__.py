"""The lessons' exercises: `check` your function, ask for a `hint`, or read the `solution`."""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from IPython.display import Markdown

from sparsegrad_lab._internal import checks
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
from sparsegrad_lab.exercises.exercise import Exercise
from sparsegrad_lab.exercises.task import Task
from sparsegrad_lab.exercises.verdict import Verdict

__all__ = ["NAMES", "Exercise", "check", "hint", "solution"]

_TOPICS = memory, sparse, grid, replay, schedules, per_sample, blocks, challenge, language, sweep
_TASKS: dict[str, Task] = {task.name: task for topic in _TOPICS for task in topic.EXERCISES}
NAMES = tuple(_TASKS)


def _task(name: Any) -> Task:
    if isinstance(name, Exercise):
        return name
    checks.one_of("name, unless it is an Exercise,", name, _TASKS)
    return _TASKS[name]


def check(
    function: Callable[..., Any], name: str | Exercise | None = None, *, seed: int = 0
) -> Verdict:
    """Run your function on the cases of the exercise with its name, or with `name`.

    `name` may also be an `Exercise` of your own, and another `seed` gives other cases. The verdict
    has `passed`, `message` and `png`. An error in your function becomes its message.
    """
    if not callable(function):
        raise TypeError(f"function must be the function that you wrote, got {function!r:.80}")
    task = _task(getattr(function, "__name__", None) if name is None else name)
    verdict = task.mark(function, checks.integer("seed", seed, 0))
    if task is name:
        return verdict
    call = f'from sparsegrad_lab.exercises import solution\nsolution("{task.name}")'
    return replace(verdict, way_to_solution=f"Run this in a new cell:\n\n{_fenced(call)}")


def hint(name: str | Exercise, stage: int = 1) -> Markdown:
    """Each stage gives more away than the one before."""
    if not (hints := _task(name).hints):
        raise ValueError(f"name must be an exercise that has hints, got {_task(name).name}")
    if checks.integer("stage", stage, 1) > len(hints):
        raise ValueError(f"stage must be from 1 to {len(hints)}, got {stage}; next is solution()")
    return Markdown(hints[stage - 1])


def solution(name: str | Exercise) -> Markdown:
    """The code that the answers are compared with."""
    if isinstance(name, Exercise):
        return Markdown(_fenced(textwrap.dedent(inspect.getsource(name.solution)).rstrip()))
    return Markdown(_fenced(_task(name).solution_code))


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"
