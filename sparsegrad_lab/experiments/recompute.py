"""A small real function run under `recompute`, with its trace cut into frames."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.checkpointing.recompute.trace import COMPUTED, Node, Trace
from sparsegrad_lab.checkpointing.recompute.tracer import recompute

SIZE = 512  # every tensor is SIZE × SIZE, which is 1 MiB
# Kept as text, so that the picture and `code()` show exactly what runs.
FUNCTIONS = {
    "SiLU written out": "h = x @ A; y = (h * torch.reciprocal(1 + torch.exp(-h))) @ B",
    "gated unit": "y = (torch.nn.functional.silu(x @ A) * (x @ B)) @ C",
    "diamond": "h = 2 * (x @ A); y = (h.sin() * h.cos()) @ B",
    "untracked operand": "y = (x @ A + x).sin() @ B",
    "three parents": "y = (x @ A + x @ B + x @ C).relu() @ A",
}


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

    def __str__(self) -> str:
        ours, turn = self.playback, self.playback.frames[len(self.playback.ops)]
        needed = (f"{n.op} {n.state} ×{n.n_required}" for n in turn.nodes if n.n_required)
        return (
            f"{self.function}: {', '.join(needed)}\n"
            f"  saved {ours.saved_bytes / 2**20:g} MiB (plain {self.plain.saved_bytes / 2**20:g}), "
            f"at most {ours.peak_bytes / 2**20:g} MiB held, {len(ours.frames[-1].replayed)} replays"
        )


@lru_cache(128)
@private_rng(0)
@torch.enable_grad()
def play(function: str, strategy: str, overrides: tuple[tuple[int, str], ...] = ()) -> Playback:
    weights = {name: nn.Parameter(torch.randn(SIZE, SIZE) / SIZE**0.5) for name in "ABC"}
    names: dict[str, Any] = {"torch": torch, "x": torch.randn(SIZE, SIZE), **weights}
    with recompute(strategy, overrides=dict(overrides)) as trace:
        exec(FUNCTIONS[function], names)
    nodes, turn = tuple(replace(n) for n in trace.nodes if n.op != "parameter"), len(trace.events)
    names["y"].sum().backward()
    return Playback(_frames(trace, nodes, turn), nodes)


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
