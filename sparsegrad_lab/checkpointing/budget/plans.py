"""A plan is plain data, which a fitted model follows in every training step.

A chain's plan is a schedule, whose replays may be nested. Any other model keeps its own forward,
and the plan says what each block does when that calls it.
"""

from dataclasses import astuple, dataclass, field, is_dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from sparsegrad_lab._internal.units import format_bytes
from sparsegrad_lab.checkpointing.head.deferred import Head
from sparsegrad_lab.checkpointing.schedule import Action, Chain, Schedule, Stage, unfold
from sparsegrad_lab.meters.counting import Ops
from sparsegrad_lab.meters.optimizers import Footprint

STORE, CHEAP, REPLAY = "store", "replay cheap ops", "replay all"
VERSION = 1  # This is the format of a pickled plan.


class Block(NamedTuple):
    """One call of a module, and what it does with its activations."""

    name: str
    number: int  # It counts the earlier calls of that module.
    part: tuple[int, int] | None  # The block may be only this slice of an nn.Sequential.
    action: str

    def __str__(self) -> str:
        return (self.name or "model") + ("[{}:{}]".format(*self.part) if self.part else "")


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """What a step does, and what it was measured to need. Sizes are in bytes."""

    blocks: tuple[Block, ...] = ()
    calls: dict[str, int] = field(default_factory=dict)  # Each of their modules ran this often.
    head: Head | None = None  # It is None unless the output layer is tiled.
    keywords: dict[str, Any] = field(default_factory=dict)  # They are added to a call without them.
    evictable: bool = True  # A stored block also keeps what a replay would need.
    tighter: "Plan | None" = None  # A step that starts with too little room follows this.

    # A chain has these in place of the blocks.
    names: tuple[str, ...] = ()  # These are its modules' names.
    bounds: tuple[int, ...] = ()  # Stage i is modules[bounds[i] : bounds[i + 1]].
    moves: tuple[Action, ...] = ()
    chain: Chain | None = None  # It has the stages' costs, from which to find another schedule.
    lasting: int = 0  # The step needs this much beyond those costs.

    budget: int = 0
    predicted_peak_bytes: int = 0
    least: int = 0  # This is the peak if every block is replayed, without the optimizer.
    optimizer: Footprint = field(default_factory=Footprint)
    ops: Ops = field(default_factory=dict)
    loss_bytes: int = 0  # The example's loss was measured to take this.
    loss_graph: tuple[int, tuple[str, ...]] = (0, ())  # This is what `graph_bytes` says of it.
    example_shape: tuple[int, ...] = ()  # It is the shape of the example's largest tensor.
    inputs: tuple[str, ...] = ()  # With these arguments, the model returns a loss of its own.

    @property
    def schedule(self) -> Schedule:
        """Returns a chain's schedule, or the blocks as a chain. Cheap ops do not show in that."""
        if self.moves:
            return Schedule(self.moves)
        replays = [block.action == REPLAY for block in self.blocks] or [False]
        return unfold(len(replays), lambda i, j, _: (i + replays[i], None, None), None)

    def __repr__(self) -> str:
        again = {block.name for block in self.blocks if block.number}
        runs, rows = self.schedule.runs, []
        for each in self.blocks:
            rows += [(f"{each}" + f", call {each.number + 1}" * (each.name in again), each.action)]
        for i, (a, b) in enumerate(pairwise(self.bounds)):
            name = self.names[a] + f" to {self.names[b - 1]}" * (b - a > 1)
            rows += [(name, {1: STORE, 2: REPLAY}.get(runs[i], f"{REPLAY}, {runs[i] - 1} times"))]
        rows += [(self.head.weight, str(self.head))] if self.head else []
        rows += [(f"{key}={value}", "in a training step") for key, value in self.keywords.items()]
        width = max((len(name) for name, _ in rows), default=0)
        title = f"Plan for a peak of {format_bytes(self.predicted_peak_bytes, 2)}"
        title += ", with the weights and the optimizer" * bool(self.optimizer.trainable)
        return "\n".join([title, *(f"  {name:{width}}  {what}" for name, what in rows)])

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (VERSION, _plain(self))


def _plain(value: Any) -> object:
    if isinstance(value, Plan):
        return {name: _plain(each) for name, each in vars(value).items()}
    value = astuple(value) if is_dataclass(value) else value  # type: ignore[arg-type]
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def load(version: int, data: dict[str, Any]) -> Plan:
    """Returns the plan that was pickled as these tuples, dicts, strings and numbers."""
    if version > VERSION:
        raise ValueError(f"this plan has format {version}; upgrade sparsegrad-lab to open it")
    readers: dict[str, Any] = {
        "blocks": lambda blocks: tuple(map(Block._make, blocks)),
        "moves": lambda moves: tuple(map(Action._make, moves)),
        "chain": lambda chain: Chain([Stage(*stage) for stage in chain[0]], *chain[1:]),
        "head": Head._make,
        "optimizer": Footprint._make,
        "tighter": lambda plan: load(version, plan),
    }
    parts = {name: read(data[name]) for name, read in readers.items() if data.get(name)}
    return Plan(**data | parts)
