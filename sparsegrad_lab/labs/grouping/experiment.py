"""A recurrent cell's backward pass under `group_param_grads`, step by step."""

import numpy as np

from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs.grouping import recipe
from sparsegrad_lab.labs.grouping.recipe import STEPS

MOST_GROUP = 12


class Pass:
    """The memory of one backward pass, over time.

    `time` says when each allocation or release happened, in steps of the cell since backward
    began, and `bytes` says how much was held after it.
    """

    def __init__(self, run: recipe.CellRun) -> None:
        events = [event for event in run.memory.timeline if event.phase != "before"]
        # Each step of backward begins by making tanh's gradient.
        is_start = [(e.phase, e.layer) == ("backward", "Tanh") and e.bytes > 0 for e in events]
        starts, end = np.flatnonzero(is_start), len(events)
        self.time = np.interp(range(starts[0], end), [*starts, end], range(STEPS + 1))
        self.bytes = np.cumsum([event.bytes for event in events])[starts[0] :]
        self.groups, self.gradient = run.groups, run.gradient


class GroupingResult(Result):
    """The grouped backward pass, beside that of plain autograd."""

    def __init__(self, settings: Settings) -> None:
        grouped = call(recipe.run_cell, **vars(settings))
        plain = grouped.having(group_size=None)
        # The axis is high enough for the largest groups, so that it stays put during a drag.
        tallest = grouped.having(group_size=MOST_GROUP, segment=STEPS), plain.having(segment=STEPS)
        passes = (call(Pass, run).kept().run() for run in (grouped, plain, *tallest))
        self.grouped, self.plain, *others = passes
        self.axis_bytes = max(int(each.bytes.max()) for each in others)
        self.waiting_bytes = max(group.bytes for group in self.grouped.groups)
        self.calls = [call(recipe.describe, grouped.named("grouped"), plain.named("plain"))]
        self.figures = recipe.describe(self.grouped, self.plain)

    @property
    def agrees(self) -> bool:
        return recipe.agree(self.grouped.gradient, self.plain.gradient)

    def table(self) -> Table:
        yield "gate", "first step", "last step", "pairs", "rows", "waiting bytes"
        for group in self.grouped.groups:
            steps = group.steps
            yield group.segment, steps[0], steps[-1], len(steps), group.samples, group.bytes
