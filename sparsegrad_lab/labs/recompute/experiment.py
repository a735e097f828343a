"""A function's trace under `recompute`, cut into frames."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sparsegrad_lab.checkpointing.recompute import COMPUTED, Node, Trace
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs.recompute import recipe

FUNCTIONS = {
    "SiLU written out": recipe.silu_written_out,
    "gated unit": recipe.gated_unit,
    "diamond": recipe.diamond,
    "untracked operand": recipe.untracked_operand,
    "three parents": recipe.three_parents,
}
Overrides = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Frame:
    nodes: tuple[Node, ...]  # as they are at this moment, if computed yet
    replayed: frozenset[int]
    active: int  # the node that just changed
    text: str

    def held(self, replayed: bool) -> int:
        """Bytes in the store that were kept from forward, or else made again."""
        nodes = (n for n in self.nodes if n.n_required and n.state == COMPUTED)
        return sum(n.bytes for n in nodes if (n.id in self.replayed) == replayed)


@dataclass(frozen=True)
class Playback:
    frames: tuple[Frame, ...]  # one before forward, one per op, then one per event of backward
    nodes: tuple[Node, ...]  # as forward left them, parameters apart

    @property
    def ops(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.parents)

    @property
    def saved_bytes(self) -> int:
        return self.frames[len(self.ops)].held(replayed=False)

    @property
    def peak_bytes(self) -> int:
        return max(frame.held(False) + frame.held(True) for frame in self.frames)


@dataclass(frozen=True)
class RecomputeResult:
    function: str
    playback: Playback
    plain: Playback
    step: int
    figures: str
    replays: tuple[bool, ...]  # the switch of each op; none where nothing can be replayed

    @property
    def formula(self) -> str:
        """The function's body, on one line."""
        _, *body = inspect.getsource(FUNCTIONS[self.function]).splitlines()
        return "; ".join(line.strip().replace("return", "y =") for line in body)

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "step", "event", "stored bytes", "replayed bytes"
        for step, frame in enumerate(self.playback.frames):
            yield step, frame.text, frame.held(replayed=False), frame.held(replayed=True)

    def __str__(self) -> str:
        return f"{self.function}: {self.figures}"


def _traced(function: str, strategy: str, overrides: Overrides = ()) -> Call[recipe.Traced]:
    traced = call(recipe.run_traced, FUNCTIONS[function], strategy).kept(128)
    return traced.having(overrides=overrides) if overrides else traced


def figures(function: str, strategy: str, overrides: Overrides) -> Call[str]:
    ours = _traced(function, strategy, overrides).named("traced")
    return call(recipe.describe, ours, plain=_traced(function, "none"))


def play(function: str, strategy: str, overrides: Overrides = ()) -> Playback:
    traced = _traced(function, strategy, overrides).run()
    return Playback(_frames(*traced), traced.nodes)


def _frames(trace: Trace, nodes: tuple[Node, ...], turn: int) -> tuple[Frame, ...]:
    now: dict[int, Node] = {}
    shown, replayed, frames = {node.id: node for node in nodes}, set[int](), []

    def add(active: int, text: str) -> None:
        frames.append(Frame(tuple(map(replace, now.values())), frozenset(replayed), active, text))

    events = [(index, event) for index, event in enumerate(trace.events) if event.node in shown]
    latest = -1
    for index, (kind, number, n_required) in events:
        if index >= turn and len(frames) <= sum(bool(node.parents) for node in nodes):
            add(latest, "Forward is done. Backward will need the nodes that have a count.")
        if kind == "compute" and shown[number].parents:
            add(
                latest, f"Forward has run {shown[latest].op}." if latest >= 0 else "Forward starts."
            )
            latest = number
        node = now.setdefault(number, replace(shown[number]))
        node.n_required = n_required
        if kind == "replay":
            node.state = COMPUTED
            replayed.add(number)
        if index >= turn:
            what = {
                "replay": "is replayed from its parents",
                "drop": "is needed no more, and is dropped",
            }
            add(number, f"Backward: {node.op} {what.get(kind, 'has been read: its count falls')}.")
    return tuple(frames)
