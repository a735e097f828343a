"""The books of a traced step: which blocks of memory it holds, and what for.

Every block the allocator hands out gets a kind, from where the step was at that moment:

    in forward                                   activations
    in a checkpoint's replay                     recomputed
    in backward                                  gradients (of parameters and of activations)
    in the optimizer, and kept in its state      optimizer state
    gone before its op or the optimizer returns  scratch

The allocator is silent about blocks older than the step. Those we saw in use (parameters,
state, the input batch) and that outlive it form the timeline's floor. Old blocks that the step
discards, such as the last step's gradients, count nowhere: a first step and a later one agree.
"""

from dataclasses import dataclass, field

import torch

from sparsegrad_lab._internal.torch_private import Allocation, Op, TensorInfo
from sparsegrad_lab.meters.tracing import Event, Place, Sighting


@dataclass(eq=False)
class Block:
    size: int
    kind: str
    layer: str
    phase: str
    op: Op | None = None  # the outermost torch op that allocated it
    saved: bool = False
    views: set[tuple[int, int]] = field(default_factory=set)


class Ledger:
    """Reads the events in order and keeps the books for one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.place = Place("")
        self.phase = "forward"
        self.layer_of_node: dict[int, str] = {}
        self.live: dict[int, Block] = {}
        self.old: dict[int, Block] = {}
        self.entries: list[tuple[str, Block, int]] = []  # phase, block, +1 or -1

    def read(self, events: list[Event]) -> None:
        for event, parents in events:
            if isinstance(event, Place):
                self.place = event
                if event.updating:
                    self.phase = "update"
            elif isinstance(event, Op):
                self.run(event, parents)
            elif event.device != self.device:
                continue
            elif isinstance(event, Sighting):
                self.sight(event, parents)
            elif isinstance(event, TensorInfo):
                self.glimpse(event, parents)
            elif event.bytes > 0:
                self.allocate(event, parents)
            elif event.address in self.live:
                self.release(event, parents)

    def run(self, op: Op, parents: tuple[Op, ...]) -> None:
        if op.is_backward:
            self.phase = "backward"
        elif op.sequence >= 0 and op.name != "aten::detach":  # autograd is recording
            self.layer_of_node[op.sequence] = self.place.layer
            if not any(parent.is_backward for parent in parents):
                self.phase = "forward"

    def allocate(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        layer, kind = self.place.layer, "activations"
        nodes = [i for i, op in enumerate(parents) if op.is_backward]
        if nodes:
            # Backward formulas run with autograd off, and a replay turns it back on.
            replaying = any(op.sequence >= 0 for op in parents[nodes[-1] + 1 :])
            kind = "recomputed" if replaying else "gradients"
            layer = layer or self.layer_of_node.get(parents[nodes[-1]].sequence, "")
        elif self.place.updating and self.phase == "update":
            kind = "scratch"  # until it is sighted in the optimizer's state
        block = Block(event.bytes, kind, layer, self.phase, _torch_op(parents))
        self.live[event.address] = block
        self.entries.append((self.phase, block, +1))

    def release(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        block = self.live.pop(event.address)
        if block.op is not None and block.op is _torch_op(parents):
            block.kind = "scratch"
        # What backward lets go of was kept for it, even if no hook saw it being saved.
        if block.phase == "forward" and any(op.is_backward for op in parents):
            block.saved = True
        self.entries.append((self.phase, block, -1))

    def glimpse(self, seen: TensorInfo, parents: tuple[Op, ...]) -> None:
        """A shape changes no figure, so it is left to `Describer`."""

    def sight(self, seen: Sighting, parents: tuple[Op, ...]) -> None:
        block = self.live.get(seen.address)
        if block is None:
            if seen.storage() is None or not seen.storage_bytes:
                return
            block = self.old.setdefault(seen.address, Block(0, "activations", seen.layer, "before"))
            # A batch may be a view of a whole data set, so count only the parts in use.
            block.views.add(seen.view)
            block.size = min(seen.storage_bytes, sum(size for _, size in block.views))
        if seen.role == "saved":
            block.saved = True
        else:
            block.kind, block.layer = seen.role, seen.layer


def _torch_op(parents: tuple[Op, ...]) -> Op | None:
    return next((op for op in parents if op.name.startswith("aten::")), None)
