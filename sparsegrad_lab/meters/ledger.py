"""Reading the events of a step, to find which blocks of memory it holds and what they are for.

A *block* is one piece of memory from the allocator. `Ledger` gives each block a *kind*, from where
the step was when the block was allocated:

    in forward                                   activations
    in a checkpoint's replay                     recomputed
    in backward                                  gradients (of parameters and of activations)
    in the optimizer, and kept in its state      optimizer state
    gone before its op or the optimizer returns  scratch

The allocator says nothing of *old* blocks, which were there before the step. Those that a hook saw
(parameters, optimizer state, the input batch) and that outlive the step form the *floor* of the
timeline. Old blocks that the step discards, such as the last step's gradients, count nowhere. So a
first step and a later one agree.

`DescribingLedger` also finds each block's shape, the op that made it, and the backward nodes that
read it. The allocator knows none of that. But the profiler records the inputs of every op, each
with the address of its storage, so a block is described by its uses. Addresses are used again, so
a use belongs to the block that is at its address at that time.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import groupby, takewhile
from typing import NamedTuple

import torch

from sparsegrad_lab._internal.torch_private import Allocation, Op, TensorInfo
from sparsegrad_lab._internal.units import MIB
from sparsegrad_lab.meters.tracing import Event, Parents, Place, Sighting

_NODE = "autograd::engine::evaluate_function: "  # the op around a node, its hooks and its sums
_TO_NUMPY = "aten::resolve_neg"  # the last op of `Tensor.numpy`


@dataclass(eq=False)
class Block:
    size: int  # in bytes
    kind: str
    layer: str
    phase: str  # in which it was allocated; "before" for an old block
    op: Op | None = None  # the outermost torch op that allocated it
    saved: bool = False  # whether it was kept for backward
    views: set[tuple[int, int]] = field(default_factory=set)  # the parts of an old block in use


Entry = tuple[str, Block, int]  # the phase, the block, and +1 to allocate it or -1 to release it


class Ledger:
    """Keeps an entry for each allocation and each release on one device.

    `read` hands each event to `run`, `allocate`, `release` or `sight`, which subclasses extend.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.place = Place("")
        self.phase = "forward"
        self.layer_of_node: dict[int, str] = {}  # by the node's sequence number
        self.live: dict[int, Block] = {}  # the step's own blocks that are in memory, by address
        self.old: dict[int, Block] = {}  # by address
        self.entries: list[Entry] = []

    def read(self, events: list[Event]) -> None:
        """Takes in the events, which must be in order of time."""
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
            elif event.bytes > 0:
                self.allocate(event, parents)
            elif event.address in self.live:
                self.release(event, parents)

    def run(self, op: Op, parents: Parents) -> None:
        """Follows the phase of the step, and notes the layer of each node that autograd makes."""
        if op.is_backward:
            self.phase = "backward"
        elif _is_recorded(op):
            self.layer_of_node[op.sequence] = self.place.layer
            if not any(parent.is_backward for parent in parents):
                self.phase = "forward"

    def allocate(self, event: Allocation, parents: Parents) -> None:
        """Enters a new block, with the kind and the layer that the step's position suggests."""
        layer, kind = self.place.layer, "activations"
        if self.place.updating and self.phase == "update":
            kind = "scratch"  # until it is sighted in the optimizer's state
        elif depths := [depth for depth, op in enumerate(parents) if op.is_backward]:
            node, *inside_node = parents[depths[-1] :]
            # Backward formulas run with autograd off, and a replay turns it back on.
            kind = "recomputed" if any(op.sequence >= 0 for op in inside_node) else "gradients"
            layer = layer or self.layer_of_node.get(node.sequence, "")
        block = Block(event.bytes, kind, layer, self.phase, _outermost_torch_op(parents))
        self.live[event.address] = block
        self.entries.append((self.phase, block, +1))

    def release(self, event: Allocation, parents: Parents) -> None:
        """Enters the end of a block. Where that happens may tell more of what it was for."""
        block = self.live.pop(event.address)
        if block.op is not None and block.op is _outermost_torch_op(parents):
            block.kind = "scratch"
        # What backward lets go of was kept for it, even if no hook saw it being saved.
        if block.phase == "forward" and any(op.is_backward for op in parents):
            block.saved = True
        self.entries.append((self.phase, block, -1))

    def sight(self, seen: Sighting, parents: Parents) -> None:
        """Gives a block the role in which a hook saw it. An unknown block joins the floor."""
        if seen.role == "output":  # which tells only a shape
            return
        block = self.live.get(seen.address)
        if block is None:
            if seen.storage() is None or not seen.storage_bytes:  # it did not outlive the step
                return
            block = self.old.setdefault(seen.address, Block(0, "activations", seen.layer, "before"))
            # A batch may be a view of a whole data set, so count only the parts in use.
            block.views.add(seen.view)
            block.size = min(seen.storage_bytes, sum(size for _, size in block.views))
        if seen.role == "saved":
            block.saved = True
        else:
            block.kind, block.layer = seen.role, seen.layer

    def timeline(self) -> list[Entry]:
        """Returns the floor's entries and then the step's. A *moment* is an index of this list."""
        return [("before", block, +1) for block in self.old.values()] + self.entries


def _is_recorded(op: Op) -> bool:
    """Returns whether this is a forward op that ran while autograd was recording."""
    return not op.is_backward and op.sequence >= 0 and op.name != "aten::detach"


def _outermost_torch_op(parents: Parents) -> Op | None:
    return next((op for op in parents if op.name.startswith("aten::")), None)


@dataclass(frozen=True)
class LiveTensor:
    """One block of memory, as the user sees it. Its views share it, and are not listed."""

    bytes: int
    shape: tuple[int, ...] | None  # None if no tensor was seen that fills the block
    dtype: torch.dtype | None
    kind: str
    layer: str  # "" for none
    op: str  # that made it; "" if it is older than the step
    waiting: str  # the backward node that reads it next, "" for none, "?" if unknown


class Life(NamedTuple):
    """A block from its start to its end, in moments of the timeline."""

    born: int
    end: int  # the first moment without it
    changes: tuple[int, ...]  # the moments from which another node is waiting for it, or none
    states: tuple[LiveTensor, ...]  # before the first change, and after each

    def at(self, moment: int) -> LiveTensor:
        return self.states[bisect_right(self.changes, moment)]


class _Seen(IntEnum):
    """How a tensor was seen. The first of these tells best which shape its block was made with."""

    AS_GRAD = auto()  # a `.grad` is shaped like its leaf, though the product behind it may not be
    AS_RESULT = auto()  # even a view has to be taken of the op's result first
    INSIDE_MAKER = auto()  # the op that makes it may work on it in another shape
    AS_SAVED = auto()  # backward gets what was saved, and that is often a transpose


class _Read(NamedTuple):
    until: int  # the time at which the node is done with the block
    node: Op
    label: str


@dataclass
class _Uses:
    """What the ops and the hooks have shown of one block."""

    maker: Op | None = None  # the op that made it; None for an old block too
    source: Op | None = None  # the backward node that made it as a gradient
    seen: list[tuple[_Seen, TensorInfo]] = field(default_factory=list)
    reads: list[_Read] = field(default_factory=list)


class DescribingLedger(Ledger):
    """A ledger that also notes the uses of each block, from which `lives` describes it."""

    def __init__(self, device: torch.device, ops_have_inputs: bool) -> None:
        super().__init__(device)
        self.no_reader = "" if ops_have_inputs else "?"  # without the inputs, no read is seen
        self.uses: dict[Block, _Uses] = {}
        # These go by address, since an old block may be used before it is sighted. It outlives the
        # step, so no other block has had its address.
        self.old_uses: defaultdict[int, _Uses] = defaultdict(_Uses)
        self.times: list[int] = []  # one for each entry
        # Like `layer_of_node`, but also by the number of backward nodes around the op. On a GPU,
        # a replay runs in another thread, whose sequence numbers repeat those of the forward pass.
        self.layer_at_depth: dict[tuple[int, int], str] = {}

    def run(self, op: Op, parents: Parents) -> None:
        super().run(op, parents)
        nodes = _backward_nodes(parents)
        if _is_recorded(op):
            self.layer_at_depth[op.sequence, len(nodes)] = self.place.layer
        how = _Seen.AS_GRAD if op.name.endswith("::AccumulateGrad") else None
        inputs = [self._use(x, (*parents, op), how) for x in op.inputs if x.device == self.device]
        if nodes and inputs:
            read = _Read(_end_of_read(op, parents), nodes[-1], self._label(nodes))
            for uses in inputs:
                if not _is_among(uses.maker, parents):  # the maker is writing it, not reading
                    uses.reads.append(read)

    def allocate(self, event: Allocation, parents: Parents) -> None:
        super().allocate(event, parents)
        block, nodes = self.live[event.address], _backward_nodes(parents)
        source = nodes[-1] if nodes and block.kind == "gradients" else None
        self.uses[block] = _Uses(_maker(parents), source)
        self.times.append(event.start)

    def release(self, event: Allocation, parents: Parents) -> None:
        uses = self.uses[self.live[event.address]]
        if uses.source and event.start < uses.source.end:  # the node made it for its own use
            uses.source = None
        super().release(event, parents)
        self.times.append(event.start)

    def sight(self, seen: Sighting, parents: Parents) -> None:
        super().sight(seen, parents)
        if seen.info is not None:
            how = {"gradients": _Seen.AS_GRAD, "output": _Seen.AS_RESULT}.get(seen.role)
            self._use(seen.info, parents, how)

    def _use(self, tensor: TensorInfo, parents: Parents, how: _Seen | None) -> _Uses:
        """Adds the tensor to the uses of its block, and returns those. `how` may be left open."""
        block = self.live.get(tensor.address)
        uses = self.old_uses[tensor.address] if block is None else self.uses[block]
        if how is None and _is_among(uses.maker, parents):
            how = _Seen.INSIDE_MAKER
        elif how is None and uses.maker and not uses.source and _in_backward_formula(parents):
            how = _Seen.AS_SAVED
        uses.seen.append((how or _Seen.AS_RESULT, tensor))
        return uses

    def _label(self, nodes: list[Op]) -> str:
        """Returns the name and the layer of the innermost node, such as "AddmmBackward0 of fc2"."""
        node = nodes[-1]
        name = node.name.removeprefix(_NODE).removeprefix("torch::autograd::")
        layer = self.layer_of_node.get(node.sequence, "")
        layer = self.layer_at_depth.get((node.sequence, len(nodes) - 1), layer)
        return f"{name} of {layer}" if layer else name

    def lives(self) -> tuple[Life, ...]:
        """Returns the life of every block, largest first."""
        self.uses |= {block: self.old_uses[address] for address, block in self.old.items()}
        timeline = self.timeline()
        starts = {block: moment for moment, (_, block, sign) in enumerate(timeline) if sign > 0}
        ends = {block: moment for moment, (_, block, sign) in enumerate(timeline) if sign < 0}
        blocks = sorted(starts, key=lambda block: -block.size)
        return tuple(self._life(b, starts[b], ends.get(b, len(timeline))) for b in blocks)

    def _life(self, block: Block, born: int, end: int) -> Life:
        uses, is_old = self.uses[block], block.phase == "before"
        # A node's last ops only shape the gradient that it hands on, so it does not wait for that.
        reads = [read for read in uses.reads if read.node is not uses.source]
        reads.sort(key=lambda read: read.until)
        last_reads = [[*same][-1] for _, same in groupby(reads, key=lambda read: read.label)]
        changes = tuple(len(self.old) + bisect_left(self.times, read.until) for read in last_reads)

        op = "" if is_old else "(no op)"  # a Python number's tensor, or a random state
        if uses.maker:
            op = uses.maker.name.removeprefix("aten::")
        slack = 0 if is_old else _most_rounding(self.device, block.size)
        shape, dtype = _shape_and_dtype(uses.seen, block.size, slack)
        states = tuple(
            LiveTensor(block.size, shape, dtype, block.kind, block.layer, op, waiting)
            for waiting in [*(read.label for read in last_reads), self.no_reader]
        )
        return Life(born, end, changes, states)


def _backward_nodes(parents: Parents) -> list[Op]:
    """Returns the backward nodes among the ops. A reentrant checkpoint runs some inside its own."""
    return [op for op in parents if op.is_backward and op.name.startswith(_NODE)]


def _is_among(op: Op | None, parents: Parents) -> bool:
    return op is not None and any(op is parent for parent in parents)


def _maker(parents: Parents) -> Op | None:
    """Returns the op that forward or a backward node asked for: `linear`, and not its `addmm`."""
    inside_node = takewhile(lambda op: not op.is_backward, reversed(parents))
    ops = [op for op in inside_node if "::" in op.name]
    return ops[-1] if ops else None


def _in_backward_formula(parents: Parents) -> bool:
    """Returns whether these ops are part of backward, and not part of a replay inside it."""
    for op in reversed(parents):
        if op.is_backward or op.sequence >= 0:
            return op.is_backward
    return False


def _end_of_read(op: Op, parents: Parents) -> int:
    """Returns the time at which the backward node around `op` is done with the op's inputs."""
    if op.is_backward:  # the node is only being handed its gradients, and its ops tell the rest
        return op.start
    if op.name == _TO_NUMPY and _maker(parents) is None:  # a kernel that the profiler cannot see
        return next(parent for parent in reversed(parents) if parent.is_backward).end
    return op.end  # an op allocates its result first, and reads afterwards


def _most_rounding(device: torch.device, size: int) -> int:
    """Returns by how many bytes a block of this size can be larger than its tensor.

    A GPU's allocator rounds up to 512 bytes, and splits no less than 1 MiB off a large block.
    """
    return 0 if device.type == "cpu" else 511 + (MIB if size > MIB else 0)


def _shape_and_dtype(
    seen: list[tuple[_Seen, TensorInfo]], size: int, slack: int
) -> tuple[tuple[int, ...] | None, torch.dtype | None]:
    """Returns the shape and dtype of the best tensor that fills a block, up to `slack` bytes.

    Among equals, the earliest is best. A slice or a broadcast tells only the dtype.
    """
    tensors = [tensor for _, tensor in sorted(seen, key=lambda pair: pair[0])]
    for x in tensors:
        is_broadcast = any(n > 1 and not step for n, step in zip(x.shape, x.strides, strict=False))
        if 0 <= size - math.prod(x.shape) * x.dtype.itemsize <= slack and not is_broadcast:
            return x.shape, x.dtype
    return None, tensors[0].dtype if tensors else None
