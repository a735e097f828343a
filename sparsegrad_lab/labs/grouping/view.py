"""Pairs waiting for their product, step by step through backward, above the memory in use."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sparsegrad_lab._internal.units import bytes_unit
from sparsegrad_lab.labs._shared.regions import Region
from sparsegrad_lab.labs._shared.style import DENSE, KEPT, PALE, PAPER, STORED
from sparsegrad_lab.labs._shared.view import View, caption
from sparsegrad_lab.labs.grouping.experiment import MOST_GROUP, GroupingResult
from sparsegrad_lab.labs.grouping.recipe import STEPS


class GroupingView(View[GroupingResult]):
    height = 500
    about = "The pairs that wait for their product at each step of backward, and the memory in use."
    hint = "Point at a step for its group and its memory."

    def layout(self, result: GroupingResult) -> Hashable:
        return result.axis_bytes

    def background(self, result: GroupingResult) -> None:
        self.pairs = self.axes((65, 50, 820, 200), (58, 50, 492, 200), xlim=(0, STEPS))
        self.pairs.set(ylabel="pairs (g, x)", yticks=range(0, MOST_GROUP + 1, 4))
        self.pairs.set_ylim(0, MOST_GROUP + 3)
        self.pairs.set_title("Backward through time", pad=22)
        key = [Patch(color=STORED, label="waiting"), Patch(color=KEPT, label="multiplied as one")]
        self.pairs.legend(handles=key, ncols=2, loc="lower right", bbox_to_anchor=(1.01, 1.08))
        name, self.unit = bytes_unit(result.axis_bytes)
        top = 1.2 * result.axis_bytes / self.unit
        self.memory = self.axes((65, 325, 820, 125), (58, 325, 492, 125), xlim=(0, STEPS))
        self.memory.set(ylim=(0, top), ylabel=name)
        self.memory.set_title("Memory that the step holds", pad=22)
        self.memory.set_xlabel("time step: backward starts from the last")
        lines = [Patch(color=STORED, label="grouped"), Line2D([], [], color=DENSE, label="plain")]
        self.memory.legend(handles=lines, ncols=2, loc="lower right", bbox_to_anchor=(1.01, 1.12))
        for axes in (self.pairs, self.memory):
            axes.set_xticks(np.arange(STEPS) + 0.5, map(str, range(STEPS - 1, -1, -1)))
            axes.tick_params("x", length=0)

    def foreground(self, result: GroupingResult) -> None:
        groups, axes = result.grouped.groups, self.pairs
        for segment in range(groups[0].segment + 1):
            steps = [step for group in groups if group.segment == segment for step in group.steps]
            left, right = STEPS - 1 - steps[0], STEPS - steps[-1]
            if segment % 2:
                axes.axvspan(left, right, color=PALE, linewidth=0, zorder=0)
            label = f"gate {segment}" if len(steps) > 1 + self.narrow else str(segment)
            axes.text((left + right) / 2, MOST_GROUP + 2, label, ha="center", size=9)
        columns = [
            (STEPS - 0.5 - step, count, KEPT if count == len(group.steps) else STORED)
            for group in groups
            for count, step in enumerate(group.steps, 1)
        ]
        x, heights, colours = zip(*columns, strict=True)
        axes.bar(x, heights, 0.8, color=colours)
        seams = [(at, level) for at, height, _ in columns for level in range(1, height)]
        if seams:
            at, level = np.transpose(seams)
            axes.hlines(level, at - 0.4, at + 0.4, color=PAPER, linewidth=1.2)
        for group in groups:
            place = STEPS - 0.5 - group.steps[-1], len(group.steps) + 0.3
            axes.text(*place, str(group.samples), ha="center", color=KEPT, size=9)
        products = f"{len(groups)} products for {STEPS} steps, with their rows"
        caption(axes, f"{products}. At most {result.waiting_bytes // 1024:,} KiB wait")

        grouped, plain = result.grouped, result.plain
        self.memory.fill_between(
            grouped.time, grouped.bytes / self.unit, step="post", color=STORED, linewidth=0
        )
        self.memory.step(
            plain.time, plain.bytes / self.unit, where="post", color=DENSE, linewidth=0.8
        )
        peaks = (run.bytes.max() / 2**20 for run in (grouped, plain))
        caption(self.memory, "peak {:.2f} MiB, against {:.2f} plain".format(*peaks))

    def regions(self, result: GroupingResult) -> Iterator[Region]:
        texts = [
            f"step {step}, under gate {group.segment}\n"
            + (
                f"one product of {group.samples} rows, from {group.bytes // 1024:,} KiB of pairs"
                if count == len(group.steps)
                else f"pair {count} of {len(group.steps)} waits"
            )
            for group in result.grouped.groups
            for count, step in enumerate(group.steps, 1)
        ]
        yield Region("pairs", self.pairs, range(STEPS + 1), self.pairs.get_ylim(), texts)
        peaks = [
            [run.bytes[run.time // 1 == step].max() / 2**20 for step in range(STEPS)]
            for run in (result.grouped, result.plain)
        ]
        fields = np.arange(STEPS)[::-1], *np.array(peaks)
        text = "step {0}, at most\ngrouped\t{1} MiB\nplain\t{2} MiB"
        yield Region("memory", self.memory, range(STEPS + 1), self.memory.get_ylim(), text, fields)
