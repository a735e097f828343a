"""The lessons' exercises: `check` your function, ask for a `hint`, or read the `solution`.

Read in this order:

1. `verdict` has the result of a check, and `Task`, which is anything that can be checked.
2. `exercise` has the usual kind of task, which compares an answer with a solution.
3. `work` watches an answer run, and `pictures` draws its result.
4. `homework` is what a homework's notebook calls.

Each other file holds the exercises of a lesson or two, and `memory` is a good one to start with.
Every task that such a file defines is found by its solution's name.
Learners see the body of a solution as it stands there, so a solution has no docstring.
"""

import inspect
import textwrap
from dataclasses import replace

from IPython.display import Markdown

from sparsegrad_lab._internal import checks
from sparsegrad_lab.exercises import (
    adapting,
    blocks,
    challenge,
    fit,
    grid,
    language,
    memory,
    per_sample,
    recompute,
    schedules,
    sparse,
    sweep,
)
from sparsegrad_lab.exercises.exercise import Exercise
from sparsegrad_lab.exercises.verdict import Function, Task, Verdict

__all__ = ["NAMES", "Exercise", "check", "hint", "solution"]

_TOPICS = [memory, sparse, grid, recompute, schedules, per_sample, blocks, challenge]
_TOPICS += language, sweep, fit, adapting
_TASKS = {t.name: t for topic in _TOPICS for t in vars(topic).values() if isinstance(t, Task)}
NAMES = tuple(_TASKS)


def _task(name: object) -> Task:
    if isinstance(name, Exercise):
        return name
    checks.one_of("name, unless it is an Exercise,", name, _TASKS)
    return _TASKS[str(name)]


def check(function: Function, name: str | Exercise | None = None, *, seed: int = 0) -> Verdict:
    """Runs your function on the cases of the exercise with its name, or with `name`.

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
    """Returns a hint for an exercise. Each stage gives more away than the one before."""
    if not (hints := _task(name).hints):
        raise ValueError(f"name must be an exercise that has hints, got {_task(name).name}")
    if checks.integer("stage", stage, 1) > len(hints):
        raise ValueError(f"stage must be from 1 to {len(hints)}, got {stage}; next is solution()")
    return Markdown(hints[stage - 1])


def solution(name: str | Exercise) -> Markdown:
    """Returns the code that the answers are compared with."""
    if isinstance(name, Exercise):
        return Markdown(_fenced(textwrap.dedent(inspect.getsource(name.solution)).rstrip()))
    return Markdown(_fenced(_task(name).solution_code))


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"
