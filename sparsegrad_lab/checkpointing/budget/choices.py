"""Choosing what each block does, for the least work within a budget.

Backward passes the blocks in the reverse of their order in forward. So while a block runs, in
either direction, memory holds what all the earlier blocks have kept, and the later ones count for
nothing. That makes it a knapsack problem with a limit at every block.

One real step, with every block replayed, gives the memory at each block and between them. The
`Recording` tells how much more each choice would keep. The chosen plan is then run and measured,
so its predicted peak is no estimate.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sparsegrad_lab._internal.ops import leaves_among, nodes_under
from sparsegrad_lab._internal.state import gradients_set_aside
from sparsegrad_lab._internal.torch_private import (
    Allocation,
    Op,
    next_node_number,
    without_autocast,
)
from sparsegrad_lab.checkpointing.budget.assumptions import Needs, estimate
from sparsegrad_lab.checkpointing.budget.blocks import Cut
from sparsegrad_lab.checkpointing.budget.example_step import ExampleStep
from sparsegrad_lab.checkpointing.budget.fitted import around_forward
from sparsegrad_lab.checkpointing.budget.plans import CHEAP, REPLAY, STORE, Block, BlockPlan
from sparsegrad_lab.checkpointing.budget.recording import FLOPS_PER_BYTE, Call, overwritten, size_of
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.meters.ledger import Ledger
from sparsegrad_lab.meters.memory import busiest_device
from sparsegrad_lab.meters.tracing import trace


class MeasuredPlan(Ledger):
    """One real step by a plan. It notes the memory in use at each autograd node."""

    def __init__(self, step: ExampleStep, plan: BlockPlan) -> None:
        self.plan, self.spans, model = plan, dict[Block, range](), step.model

        def run() -> None:
            output = model(*args, **kwargs)
            self.turn = next_node_number()
            loss = step.loss_fn(output)
            self.loss = estimate([loss.grad_fn], self.turn)
            stack.enter_context(gradients_set_aside(leaves_among(nodes_under([loss.grad_fn]))))
            with without_autocast():
                loss.backward()

        with ExitStack() as stack:
            args, kwargs = stack.enter_context(step.fresh_inputs())
            stack.enter_context(gradients_set_aside(model.parameters()))
            around_forward(stack, model, partial(replace(plan, spans=self.spans).run, model))
            events = trace(run)[0]
        super().__init__(busiest_device(events))
        self.node = self.peak = self.total = self.at_the_turn = 0
        self.moments: list[tuple[int, int, bool]] = []  # node, bytes, and whether in a replay
        self.read(events)

    def run(self, op: Op, parents: tuple[Op, ...]) -> None:
        super().run(op, parents)
        if op.sequence >= 0 and not any(parent.is_backward for parent in parents):
            if self.node < self.turn <= op.sequence and not self.at_the_turn:
                self.at_the_turn = self.total
            self.node = op.sequence

    def allocate(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        super().allocate(event, parents)
        self.total += event.bytes
        self.moments.append((self.node, self.total, self.live[event.address].kind == "recomputed"))
        if self.total > self.peak:
            self.peak, self.peak_node, self.highest = self.total, self.node, len(self.entries)

    def release(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        self.total -= self.live[event.address].size
        super().release(event, parents)

    def room_for_the_loss(self, budget: int) -> Needs:
        spare = budget - self.peak
        return Needs(max(budget - self.at_the_turn, self.loss.peak), self.loss.lasting + spare)

    def floor(self) -> tuple[str, dict[str, int]]:
        """Returns where the peak is, and what it is made of."""
        kinds = Counter[str]()
        for _, block, sign in self.entries[: self.highest]:
            kinds[block.kind] += sign * block.size
        end = max((span.stop for span in self.spans.values()), default=self.turn)
        names = (repr(str(block)) for block, span in self.spans.items() if self.peak_node in span)
        layer = self.entries[self.highest - 1][1].layer
        outside = repr(layer) if layer and self.peak_node < end else "the output layer and the loss"
        return next(names, outside), kinds


MOST_STATES = 2000
TRIES = 4
ESTIMATE_MARGIN = 1.03  # the estimate of the plain step's peak may be this much too high


class Option(NamedTuple):
    action: str
    kept: int  # from its forward to its backward, beyond what a replay holds
    peak: int  # while it runs, without what earlier blocks have kept
    work: float


def cheapest(options: list[list[Option]], between: list[int], limit: int) -> list[Option] | None:
    """Returns an option for each block, with the least work within `limit`, or None if none fit.

    `between[i]` is the peak ahead of block i, or after the last. We go through the blocks, and
    follow each way so far that no other beats on both memory and work.
    """
    kept, work, trail = np.zeros(int(between[0] <= limit), np.int64), np.zeros(1), []
    for choices, after in zip(options, between[1:], strict=True):
        more, peak, cost = (
            np.array(column)[:, None] for column in [*zip(*choices, strict=True)][1:]
        )
        fits = np.flatnonzero((kept + peak <= limit) & (kept + more + after <= limit))
        count, kept, work = len(kept), (kept + more).ravel(), (work + cost).ravel()
        ways = fits[np.lexsort((work[fits], kept[fits]))]
        ways = ways[work[ways] < np.minimum.accumulate(np.append(np.inf, work[ways]))[:-1]]
        if not len(ways):
            return None
        evenly = np.linspace(0, len(ways) - 1, min(len(ways), MOST_STATES))
        ways = ways[np.unique(evenly.round().astype(int))]
        kept, work = kept[ways], work[ways]
        trail.append(np.divmod(ways, count))
    way, chosen = len(kept) - 1, []
    for choices, (picks, earlier) in zip(options[::-1], trail[::-1], strict=True):
        chosen.append(choices[picks[way]])
        way = earlier[way]
    return chosen[::-1] if len(kept) else None


class Chooser:
    """The plans for one cut of the model."""

    def __init__(self, step: ExampleStep, cut: Cut, head: Head | None) -> None:
        self.step, self.cut, self.head = step, cut, head
        self.measured: dict[tuple[str, ...], MeasuredPlan] = {}

    def measure(self, actions: tuple[str, ...]) -> MeasuredPlan:
        if actions not in self.measured:
            blocks = (
                Block(c.name, c.number, c.part, a)
                for c, a in zip(self.cut.blocks, actions, strict=True)
            )
            plan = BlockPlan(
                blocks=tuple(blocks),
                calls=self._calls,
                head=self.head,
                keywords=self.cut.recording.keywords,
            )
            self.measured[actions] = MeasuredPlan(self.step, plan)
        return self.measured[actions]

    @cached_property
    def _calls(self) -> dict[str, int]:
        """Returns how often each block's module ran. Those that layer drop skipped have 0."""
        counts, names = self.cut.recording.calls, {block.name for block in self.cut.blocks} - {""}
        modules = dict(self.step.model.named_modules())
        kinds = {(name.rpartition(".")[0], type(modules[name])) for name in names}
        alike = (name for name, m in modules.items() if (name.rpartition(".")[0], type(m)) in kinds)
        return {name: counts[name] for name in alike if name}

    def all(self, action: str) -> MeasuredPlan:
        return self.measure((action,) * len(self.cut.blocks))

    @cached_property
    def table(self) -> tuple[list[list[Option]], list[int]]:
        """Returns the first two arguments of `cheapest`."""
        base = self.all(REPLAY)
        spans = [base.spans.get(block, range(0)) for block in base.plan.blocks]
        edges = np.maximum.accumulate([0, *(n for s in spans for n in (s.start, s.stop))]).tolist()
        with_replay, without = [0] * len(edges), [0] * len(edges)  # between, block, between, ...
        for node, size, is_replay in base.moments:
            i = bisect_right(edges, node) - 1
            with_replay[i] = max(with_replay[i], size)
            without[i] = max(without[i], size * (not is_replay))
        peaks = zip(self.cut.blocks, with_replay[1::2], without[1::2], strict=True)
        return [self._options(*each) for each in peaks], with_replay[::2]

    def _options(self, block: Call, with_replay: int, without: int) -> list[Option]:
        store = Option(STORE, self.cut.kept(block, block.saves), without, 0)
        stored, replayed = self.cut.recording.cheap(block)
        work = FLOPS_PER_BYTE * size_of(replayed)
        cheap = Option(CHEAP, self.cut.kept(block, stored), without, work)
        pays = cheap.kept < store.kept and not overwritten(stored, block.end)
        return [store, *[cheap] * pays, Option(REPLAY, 0, with_replay, block.work)]

    def _estimate(self, chosen: list[Option]) -> int:
        kept = np.cumsum([0, *(option.kept for option in chosen)])
        return int(max(*(kept + self.table[1]), *(kept[:-1] + [o.peak for o in chosen]), 0))

    @property
    def plain_peak(self) -> int:
        """Returns an estimate of the peak when every block is stored."""
        return self._estimate([options[0] for options in self.table[0]])

    def best(self, budget: int) -> MeasuredPlan:
        """Returns the cheapest plan within the budget, or else the leanest."""
        base = self.all(REPLAY)
        enough = max(budget, base.peak)
        if self.plain_peak <= ESTIMATE_MARGIN * enough and self.all(STORE).peak <= enough:
            return self.all(STORE)
        limit = budget
        for _ in range(TRIES if base.peak <= budget else 0):
            if (chosen := cheapest(*self.table, limit)) is None:
                break
            measured = self.measure(tuple(option.action for option in chosen))
            if measured.peak <= budget:
                return measured
            limit = self._estimate(chosen) - (measured.peak - budget)
        return base

    def cheap_throughout(self) -> Iterator[MeasuredPlan]:
        """Yields `recompute` around the whole model, for a forward that has few blocks."""
        recording = self.cut.recording
        stored = size_of(recording.cheap(recording.root)[0])
        if stored < self.cut.activations(recording.now):
            blocks = (Block("", 0, None, CHEAP),)
            yield MeasuredPlan(self.step, replace(self.all(REPLAY).plan, blocks=blocks))
