"""The picture shows the pairs that wait for their product in backward, above the memory in use."""

from collections.abc import Hashable, Iterator

import numpy as np

from sparsegrad_lab._internal.units import KIB, MIB, bytes_unit
from sparsegrad_lab.labs._shared import style
from sparsegrad_lab.labs._shared.panel import Key
from sparsegrad_lab.labs._shared.regions import Region, strips
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.grouping.experiment import MOST_GROUP, GroupingResult
from sparsegrad_lab.labs.grouping.recipe import STEPS

PAIRS: Key = {"waiting": style.STORED, "multiplied as one": style.KEPT}
CURVES: Key = {"grouped": style.STORED, "plain": {"color": style.DENSE}}


class GroupingView(View[GroupingResult]):
    height = 500
    about = "The pairs that wait for their product at each step of backward, and the memory in use."
    hint = "Point at a step for its group and its memory."

    def layout(self, result: GroupingResult) -> Hashable:
        return result.axis_bytes

    def background(self, result: GroupingResult) -> None:
        self.pairs = self.panel((65, 50, 820, 200), (58, 50, 492, 200), ylabel="pairs (g, x)")
        self.pairs.set(title="Backward through time", ylim=(0, MOST_GROUP + 3))
        self.pairs.set_yticks(range(0, MOST_GROUP + 1, 4))
        self.pairs.key(PAIRS, loc="lower right", bbox_to_anchor=(1.01, 1.08))
        name, self.unit = bytes_unit(result.axis_bytes)
        top = 1.2 * result.axis_bytes / self.unit
        self.memory = self.panel((65, 325, 820, 125), (58, 325, 492, 125), ylim=(0, top))
        self.memory.set(title="Memory in use", ylabel=name)
        self.memory.set_xlabel("time step; backward starts from the last")
        self.memory.key(CURVES, loc="lower right", bbox_to_anchor=(1.01, 1.12))
        for panel in (self.pairs, self.memory):
            panel.set_xlim(0, STEPS)
            panel.label_spans(range(STEPS + 1), map(str, reversed(range(STEPS))))

    def foreground(self, result: GroupingResult) -> None:
        groups, panel = result.grouped.groups, self.pairs
        for segment in range(groups[0].segment + 1) if groups[0].segment else ():
            steps = [step for group in groups if group.segment == segment for step in group.steps]
            left, right = STEPS - 1 - steps[0], STEPS - steps[-1]
            if segment % 2:
                panel.axvspan(left, right, color=style.PALE, linewidth=0, zorder=0)
            label = f"gates #{segment + 1}" if len(steps) > 2 + self.narrow else str(segment + 1)
            panel.text((left + right) / 2, MOST_GROUP + 2, label, ha="center", size=9)
        seams = []  # the lines between the pairs of a column
        for group in groups:
            for count, step in enumerate(group.steps, 1):
                x, is_last = STEPS - 0.5 - step, count == len(group.steps)
                panel.box((x - 0.4, 0, 0.8, count), style.KEPT if is_last else style.STORED)
                seams += [(level, x - 0.4, x + 0.4) for level in range(1, count)]
            panel.text(x, count + 0.3, str(len(group.steps)), ha="center", color=style.KEPT, size=9)
        if seams:
            panel.hlines(*np.transpose(seams), color=style.PAPER, linewidth=1.2)
        products = f"{len(groups)} products in place of {STEPS}"
        panel.caption(f"{products}. Waiting pairs take up to {result.waiting_bytes // KIB:,} KiB")

        grouped, plain = result.grouped, result.plain
        self.memory.fill_steps(grouped.time, grouped.bytes / self.unit, style.STORED)
        self.memory.step(plain.time, plain.bytes / self.unit, where="post", **style.THIN)
        peaks = (run.bytes.max() / MIB for run in (grouped, plain))
        self.memory.caption("The peak is {:.2f} MiB, and the plain one {:.2f}".format(*peaks))

    def regions(self, result: GroupingResult) -> Iterator[Region]:
        texts = []
        for group in result.grouped.groups:
            size = len(group.steps)
            product = (
                f"one product of {group.samples} rows, from {group.bytes // KIB:,} KiB of pairs"
            )
            for count, step in enumerate(group.steps, 1):
                state = product if count == size else f"pair {count} of {size} waits"
                texts.append(f"time step {step}, with gates #{group.segment + 1}\n{state}")
        yield strips("pairs", self.pairs, range(STEPS + 1), texts)
        peaks = [
            [run.bytes[run.time // 1 == step].max() / MIB for step in range(STEPS)]
            for run in (result.grouped, result.plain)
        ]
        fields = np.arange(STEPS)[::-1], *np.array(peaks)
        text = "step {0}, at most\ngrouped\t{1} MiB\nplain\t{2} MiB"
        yield Region("memory", self.memory, range(STEPS + 1), self.memory.get_ylim(), text, fields)
