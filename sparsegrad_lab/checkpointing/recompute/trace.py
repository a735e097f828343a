"""The trace that `recompute` yields: the graph's nodes, and what happened to them in order.

It holds no tensors, so keeping it keeps nothing alive.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

COMPUTED, RECOMPUTE = "Computed", "Recompute"


@dataclass(eq=False, slots=True)
class Node:
    """One block of memory: an op's result, and every view of it."""

    id: int
    op: str  # "input" or "parameter" for a tensor that was there before
    parents: tuple[int, ...]
    bytes: int
    state: str  # Computed: stored. Recompute: kept as its op and parents, until it is replayed
    count: int = field(default=0, repr=False)
    # What its retro forward reads, until it is replayed.
    reads: list["Hold"] = field(default_factory=list, repr=False)
    trace: Any = field(default=None, repr=False)

    @property
    def n_required(self) -> int:
        """Requests from backward, plus an edge from each needed Recompute child."""
        self.trace.settle()
        return self.count

    @n_required.setter
    def n_required(self, count: int) -> None:
        self.count = count

    def __copy__(self) -> "Node":
        """As it is now."""
        return replace(self, count=self.n_required)


Hold = tuple[Node, bool]  # a node, and whether its holder goes by the retro forward


class Event(NamedTuple):
    """Kinds: "compute" and "require" in forward; "replay", "release" and "drop" in backward."""

    kind: str
    node: int
    n_required: int  # afterwards


class Trace:
    """A request is released when autograd deletes it. That only joins a queue, which is worked off
    at the next look: Python would swallow an interrupt that landed in code run by a deletion.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._events: list[Event] = []
        self._requests: dict[weakref.ref[Any], Hold] = {}
        self._deleted: deque[weakref.ref[Any]] = deque()

    @property
    def events(self) -> list[Event]:
        self.settle()
        return self._events

    @property
    def needed(self) -> list[Node]:
        """The nodes that backward still needs, in either state. Empty once it has run."""
        return [node for node in self.nodes if node.n_required]

    @property
    def stored_bytes(self) -> int:
        """Of the needed nodes that are Computed, parameters apart."""
        return sum(n.bytes for n in self.needed if n.state == COMPUTED and n.op != "parameter")

    @property
    def replayed(self) -> list[Node]:
        return [self.nodes[event.node] for event in self.events if event.kind == "replay"]

    def add(self, op: str, parents: tuple[int, ...], size: int, reads: list[Hold] | None) -> Node:
        state = COMPUTED if reads is None else RECOMPUTE
        node = Node(len(self.nodes), op, parents, size, state, reads=reads or [], trace=self)
        self.nodes.append(node)
        self.events.append(Event("compute", node.id, 0))
        return node

    def require(self, request: object, hold: Hold) -> None:
        self.settle()
        self._requests[weakref.ref(request, self._deleted.append)] = hold
        self._count([hold], +1)

    def replay(self, node: Node) -> None:
        self.events.append(Event("replay", node.id, node.count))
        node.state, parents, node.reads = COMPUTED, node.reads, []
        self._count(parents[::-1], -1)

    def settle(self) -> None:
        while self._deleted:
            self._count([self._requests.pop(self._deleted.popleft())], -1)

    def _count(self, holds: list[Hold], change: int) -> None:
        """A Recompute node needs its parents for as long as it is needed itself."""
        while holds:
            node, by_retro = holds.pop()
            node.count += change
            kind = "require" if change > 0 else "release" if node.count else "drop"
            self._events.append(Event(kind, node.id, node.count))
            if by_retro and node.count == max(change, 0):
                holds += reversed(node.reads)
