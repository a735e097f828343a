"""The trace that `recompute` yields: the graph's nodes, and what happened to them in order.

It holds no tensors, so keeping it keeps nothing alive.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

COMPUTED, RECOMPUTE = "Computed", "Recompute"


@dataclass(eq=False, slots=True)
class Node:
    """One block of memory: an op's result, and every view of it."""

    id: int
    op: str  # "input" or "parameter" for a tensor that was there before
    parents: tuple[int, ...]
    bytes: int
    state: str  # Computed: stored. Recompute: kept as its op and parents, until it is replayed
    n_required: int = 0  # requests from backward, plus an edge from each needed Recompute child


class Event(NamedTuple):
    """Kinds: "compute" and "require" in forward; "replay", "release" and "drop" in backward."""

    kind: str
    node: int
    n_required: int  # afterwards


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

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

    def log(self, kind: str, node: Node) -> None:
        self.events.append(Event(kind, node.id, node.n_required))
