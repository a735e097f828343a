"""A recurrent cell's backward pass under `group_param_grads`, step by step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sparsegrad_lab.blocksparse.grouping import Group
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs.grouping import recipe
from sparsegrad_lab.labs.grouping.recipe import STEPS

MOST_GROUP = 12


@dataclass(frozen=True)
class GroupingSettings:
    group_size: int
    segment: int  # steps that share a gate
    batch_size: int


@dataclass(frozen=True, eq=False)
class Pass:
    groups: tuple[Group, ...]
    time: np.ndarray  # of each allocation or release in backward, in steps since it began
    bytes: np.ndarray  # that the step holds after it
    gradient: torch.Tensor


def _in_time(step: recipe.Step) -> Pass:
    events = [event for event in step.memory.timeline if event.phase != "before"]
    held = np.cumsum([event.bytes for event in events])
    # Each step of backward begins by making tanh's gradient.
    starts = [
        i
        for i, e in enumerate(events)
        if (e.phase, e.layer) == ("backward", "Tanh") and e.bytes > 0
    ]
    time = np.interp(range(starts[0], len(events)), [*starts, len(events)], range(STEPS + 1))
    return Pass(step.groups, time, held[starts[0] :], step.gradient)


@dataclass(frozen=True, eq=False)
class GroupingResult:
    settings: GroupingSettings
    grouped: Pass
    plain: Pass
    axis_bytes: int  # the peak with the largest groups

    @property
    def waiting_bytes(self) -> int:
        return max(group.bytes for group in self.grouped.groups)

    @property
    def agrees(self) -> bool:
        return recipe.agree(self.grouped.gradient, self.plain.gradient)

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "gate", "first step", "last step", "pairs", "rows", "waiting bytes"
        for each in self.grouped.groups:
            yield (
                each.segment,
                each.steps[0],
                each.steps[-1],
                len(each.steps),
                each.samples,
                each.bytes,
            )

    def __str__(self) -> str:
        return recipe.describe(self.grouped, self.plain)


def figures(settings: GroupingSettings) -> Call[str]:
    step = call(recipe.run_cell, **vars(settings))
    return call(recipe.describe, step.named("grouped"), step.having(group_size=None).named("plain"))


def run(settings: GroupingSettings) -> GroupingResult:
    largest = replace(settings, group_size=MOST_GROUP, segment=STEPS)
    steps = (*figures(settings).args, *figures(largest).args)
    grouped, plain, *ends = (call(_in_time, step).kept().run() for step in steps)
    return GroupingResult(settings, grouped, plain, max(int(end.bytes.max()) for end in ends))
