"""A plan on trial: one real step under the meter."""

from collections import Counter
from dataclasses import replace
from functools import partial

from sparsegrad_lab._graph import leaves_among, nodes_under
from sparsegrad_lab._state import set_gradients_aside
from sparsegrad_lab._torch_private import Allocation, Op, next_node_number, without_autocast
from sparsegrad_lab._undo import Undo
from sparsegrad_lab.checkpointing.fitted import around_forward
from sparsegrad_lab.checkpointing.losses import Needs, estimate
from sparsegrad_lab.checkpointing.plans import Block, BlockPlan
from sparsegrad_lab.checkpointing.rehearsal import Rehearsal
from sparsegrad_lab.meters.ledger import Ledger
from sparsegrad_lab.meters.memory import busiest_device
from sparsegrad_lab.meters.tracing import trace


class Trial(Ledger):
    """One real step by a plan. It notes the memory in use at each autograd node."""

    def __init__(self, rehearsal: Rehearsal, plan: BlockPlan) -> None:
        self.plan, self.spans, model = plan, dict[Block, range](), rehearsal.model

        def step() -> None:
            output = model(*args, **kwargs)
            self.turn = next_node_number()
            loss = rehearsal.loss_fn(output)
            self.loss = estimate([loss.grad_fn], self.turn)
            set_gradients_aside(undo, leaves_among(nodes_under([loss.grad_fn])))
            with without_autocast():
                loss.backward()

        with Undo() as undo, undo:
            args, kwargs = undo.enter(rehearsal.take())
            set_gradients_aside(undo, model.parameters())
            around_forward(undo, model, partial(replace(plan, spans=self.spans).run, model))
            events = trace(step)[0]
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
        """Where the peak is, and what it is made of."""
        kinds = Counter[str]()
        for _, block, sign in self.entries[: self.highest]:
            kinds[block.kind] += sign * block.size
        end = max((span.stop for span in self.spans.values()), default=self.turn)
        names = (repr(str(block)) for block, span in self.spans.items() if self.peak_node in span)
        layer = self.entries[self.highest - 1][1].layer
        outside = repr(layer) if layer and self.peak_node < end else "the output layer and the loss"
        return next(names, outside), kinds
