"""What each block of memory is: its shape, the op that made it, and who reads it in backward.

The allocator knows none of that. But the profiler records the inputs of every op, each with the
address of its storage, so a block is described by its uses. Addresses are reused, so a use belongs
to the block that is at its address at that time.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto

import torch

from sparsegrad_lab._internal.torch_private import Allocation, Op, TensorInfo
from sparsegrad_lab.meters.ledger import Block, Ledger
from sparsegrad_lab.meters.live import Life, LiveTensor
from sparsegrad_lab.meters.tracing import Sighting

NO_OP = "(no op)"  # made a Python number's tensor, or a random state
_ENGINE = "autograd::engine::evaluate_function: "  # around a node, its hooks and its sums
_TO_NUMPY = "aten::resolve_neg"  # the last op of `Tensor.numpy`


class _Trust(IntEnum):
    """Which use tells the shape that a tensor was made with, best first. Ties go to the earlier."""

    GRAD = auto()  # a `.grad` is shaped like its leaf, though the product behind it may not be
    RESULT = auto()  # even a view has to be taken of the op's result first
    INNER = auto()  # the op that makes it may work on it in another shape
    SAVED = auto()  # backward gets what was saved, and that is often a transpose


@dataclass
class _Story:
    maker: Op | None = None  # None also for a block that is older than the step
    node: Op | None = None  # the backward node that made it, other than by a replay
    looks: list[tuple[_Trust, TensorInfo]] = field(default_factory=list)
    reads: list[tuple[int, Op, str]] = field(default_factory=list)  # until when, node, its label


class Describer(Ledger):
    """A ledger that also notes the uses of each block."""

    def __init__(self, device: torch.device, has_inputs: bool) -> None:
        super().__init__(device)
        self.nobody = "" if has_inputs else "?"  # without the ops' inputs, no read is seen
        self.stories: dict[Block, _Story] = {}
        # By address, since an old block may be used before it is sighted. It outlives the step,
        # so no other block has had its address.
        self.old_stories: defaultdict[int, _Story] = defaultdict(_Story)
        self.times: list[int] = []  # of the entries
        # By depth of backward passes too: a GPU's replays are numbered by another thread.
        self.layer_at_depth: dict[tuple[int, int], str] = {}

    def allocate(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        super().allocate(event, parents)
        block, nodes = self.live[event.address], _nodes(parents)
        node = nodes[-1] if nodes and block.kind == "gradients" else None
        self.stories[block] = _Story(_maker(parents), node)
        self.times.append(event.start)

    def release(self, event: Allocation, parents: tuple[Op, ...]) -> None:
        super().release(event, parents)
        self.times.append(event.start)

    def sight(self, seen: Sighting, parents: tuple[Op, ...]) -> None:
        super().sight(seen, parents)
        if seen.tensor is not None:
            self.use(seen.tensor, parents, _Trust.GRAD if seen.role == "gradients" else None)

    def glimpse(self, seen: TensorInfo, parents: tuple[Op, ...]) -> None:
        self.use(seen, parents, _Trust.RESULT)

    def run(self, op: Op, parents: tuple[Op, ...]) -> None:
        super().run(op, parents)
        nodes = _nodes(parents)
        if not op.is_backward and op.sequence >= 0 and op.name != "aten::detach":
            self.layer_at_depth[op.sequence, len(nodes)] = self.place.layer
        inputs = [seen for seen in op.inputs if seen.device == self.device]
        trust = _Trust.GRAD if op.name.endswith("::AccumulateGrad") else None
        stories = [self.use(seen, (*parents, op), trust) for seen in inputs]
        if nodes and stories:
            read = _until(op, parents, nodes[-1]), nodes[-1], self.label(nodes)
            for story in stories:
                if not _is_among(story.maker, parents):  # that one is writing it
                    story.reads.append(read)

    def use(self, seen: TensorInfo, parents: tuple[Op, ...], trust: _Trust | None = None) -> _Story:
        block = self.live.get(seen.address)
        story = self.old_stories[seen.address] if block is None else self.stories[block]
        if trust is None:
            trust = _Trust.RESULT
            if _is_among(story.maker, parents):
                trust = _Trust.INNER
            elif story.maker and not story.node and _in_formula(parents):
                trust = _Trust.SAVED
        story.looks.append((trust, seen))
        return story

    def label(self, nodes: list[Op]) -> str:
        node = nodes[-1]
        name = node.name.removeprefix(_ENGINE).removeprefix("torch::autograd::")
        layer = self.layer_of_node.get(node.sequence, "")
        layer = self.layer_at_depth.get((node.sequence, len(nodes) - 1), layer)
        return f"{name} of {layer}" if layer else name

    def lives(self) -> tuple[Life, ...]:
        """Of every block, largest first. The timeline has the old blocks, and then the entries."""
        floor = len(self.old)
        ends = {block: floor + i for i, (_, block, sign) in enumerate(self.entries) if sign < 0}
        blocks = [(block, self.old_stories[address]) for address, block in self.old.items()]
        blocks += [(block, self.stories[block]) for _, block, _ in self.entries]
        lives = [
            self.life(block, story, moment, ends.get(block, len(blocks)))
            for moment, (block, story) in enumerate(blocks)
            if moment != ends.get(block)
        ]
        return tuple(sorted(lives, key=lambda life: -life.states[0].bytes))

    def life(self, block: Block, story: _Story, born: int, end: int) -> Life:
        floor, is_old = len(self.old), block.phase == "before"
        # A node's last ops only shape what it hands on, so it does not wait for that itself.
        giver = story.node
        if giver and end - floor < len(self.times) and self.times[end - floor] < giver.end:
            giver = None
        changes, waiting = list[int](), list[str]()
        for until, node, label in sorted(story.reads, key=lambda read: read[0]):
            if node is not giver:
                if waiting[-1:] == [label]:
                    del changes[-1], waiting[-1]
                changes.append(floor + bisect_left(self.times, until))
                waiting.append(label)
        op = story.maker.name.removeprefix("aten::") if story.maker else "" if is_old else NO_OP
        slack = 0 if is_old else _rounding(self.device, block.size)
        facts = block.size, *_look(story, block.size, slack), block.kind, block.layer, op
        states = tuple(LiveTensor(*facts, label) for label in [*waiting, self.nobody])
        return Life(born, end, tuple(changes), states)


def _nodes(parents: tuple[Op, ...]) -> list[Op]:
    """The backward nodes among them. A reentrant checkpoint runs some inside its own."""
    return [op for op in parents if op.is_backward and op.name.startswith(_ENGINE)]


def _is_among(op: Op | None, parents: tuple[Op, ...]) -> bool:
    return op is not None and any(op is parent for parent in parents)


def _maker(parents: tuple[Op, ...]) -> Op | None:
    """The outermost op, which is the one that was asked for: `linear`, and not its `addmm`."""
    maker = None
    for op in reversed(parents):
        if op.is_backward:
            break
        if "::" in op.name:
            maker = op
    return maker


def _in_formula(parents: tuple[Op, ...]) -> bool:
    """In backward, and not within an op of a replay."""
    for op in reversed(parents):
        if op.is_backward or op.sequence >= 0:
            return op.is_backward
    return False


def _until(op: Op, parents: tuple[Op, ...], node: Op) -> int:
    """The time at which the node is done with this op's inputs."""
    if op.is_backward:  # it is being handed its gradients, and its ops tell the rest
        return op.start
    if op.name == _TO_NUMPY and _maker(parents) is None:  # a kernel that the profiler cannot see
        return next((parent for parent in reversed(parents) if parent.is_backward), node).end
    return op.end  # an op allocates its result first, and reads afterwards


def _rounding(device: torch.device, size: int) -> int:
    """A GPU's allocator rounds up to 512 bytes, and splits no less than 1 MiB off a large block."""
    return 0 if device.type == "cpu" else 511 + 2**20 * (size > 2**20)


def _look(
    story: _Story, size: int, slack: int
) -> tuple[tuple[int, ...] | None, torch.dtype | None]:
    """The shape and dtype. A slice or a broadcast tells only the dtype."""
    looks = [seen for _, seen in sorted(story.looks, key=lambda look: look[0])]
    for seen in looks:
        repeats = any(n > 1 and not step for n, step in zip(seen.shape, seen.strides, strict=False))
        if 0 <= size - math.prod(seen.shape) * seen.dtype.itemsize <= slack and not repeats:
            return seen.shape, seen.dtype
    return None, looks[0].dtype if looks else None
