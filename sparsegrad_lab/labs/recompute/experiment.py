"""A function's trace under `recompute`, cut into frames."""

import inspect
from dataclasses import replace
from typing import NamedTuple

from sparsegrad_lab.checkpointing.recompute import CLASSES, COMPUTED, RECOMPUTE, Node
from sparsegrad_lab.labs._shared.calls import Call, call
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs.recompute import recipe

FUNCTIONS = {
    "SiLU written out": recipe.silu_written_out,
    "gated unit": recipe.gated_unit,
    "diamond": recipe.diamond,
    "untracked operand": recipe.untracked_operand,
    "three parents": recipe.three_parents,
}
SWITCHES = [f"replay_{number}" for number in range(1, 8)]  # the controls, one for each op
EVENTS = {"replay": "is replayed from its parents", "drop": "is no longer needed, and is freed"}


class Frame(NamedTuple):
    """One moment of the forward or the backward pass."""

    nodes: tuple[Node, ...]  # as they are at this moment, if computed yet
    replayed: frozenset[int]
    active: int  # the node that just changed
    text: str

    def held(self, replayed: bool) -> int:
        """Returns the bytes that are held in replayed nodes, or else in those from forward."""
        nodes = (n for n in self.nodes if n.n_required and n.state == COMPUTED)
        return sum(n.bytes for n in nodes if (n.id in self.replayed) == replayed)


class Playback:
    """A trace as `frames`: one before forward, one for each op, and one for each backward event.

    `nodes` are as forward left them, without the parameters, and `ops` are those that have parents.
    """

    def __init__(self, traced: recipe.Traced) -> None:
        self.nodes, self.ops = traced.nodes, tuple(node for node in traced.nodes if node.parents)
        self.frames = _frames(traced, len(self.ops))
        self.saved_bytes = self.frames[len(self.ops)].held(replayed=False)
        self.peak_bytes = max(frame.held(False) + frame.held(True) for frame in self.frames)


def _frames(traced: recipe.Traced, ops: int) -> tuple[Frame, ...]:
    """Returns the frames, by applying the trace's events to copies of the nodes, one by one."""
    now: dict[int, Node] = {}
    shown, replayed, frames = {node.id: node for node in traced.nodes}, set[int](), list[Frame]()

    def add(active: int, text: str) -> None:
        frames.append(Frame(tuple(map(replace, now.values())), frozenset(replayed), active, text))

    def name(number: int) -> str:
        place = [*shown].index(number)
        return f"node {place} ({shown[number].op})" if place else "x"

    latest = -1  # the op that forward ran last
    for index, (kind, number, n_required) in enumerate(traced.trace.events):
        if number not in shown:
            continue
        is_backward = index >= traced.turn
        if is_backward and len(frames) <= ops:
            add(latest, "Forward is done. Backward will need the nodes that have a count.")
        if kind == "compute" and shown[number].parents:
            add(latest, f"Forward has run {name(latest)}." if frames else "Forward starts.")
            latest = number
        node = now.setdefault(number, replace(shown[number]))
        node.n_required = n_required
        if kind == "replay":
            node.state = COMPUTED
            replayed.add(number)
        if is_backward:
            what = EVENTS.get(kind, "has been read, so its count falls")
            add(number, f"Backward: {name(number)} {what}.")
    return tuple(frames)


def _traced(function: str, strategy: str) -> Call[recipe.Traced]:
    return call(recipe.Traced, FUNCTIONS[function], strategy).kept(128)


def usual_ops(function: str) -> tuple[Node, ...]:
    """Returns a function's ops, in the states that `recompute` gives them by itself."""
    return Playback(_traced(function, "balanced").run()).ops


class RecomputeResult(Result):
    """The `playback` under the chosen switches, and the `plain` one that stores everything.

    `replays` has the switch of each op, and is empty where nothing can be replayed.
    """

    def __init__(self, settings: Settings) -> None:
        self.function, self.step = settings.function, settings.step
        switches = tuple(getattr(settings, name) for name in SWITCHES)
        self.replays = () if settings.strategy == "none" else switches
        overrides = tuple(
            (node.id, CLASSES[is_replayed])
            for node, is_replayed in zip(usual_ops(self.function), switches, strict=False)
            if is_replayed != (node.state == RECOMPUTE)
        )
        ours, plain = _traced(self.function, settings.strategy), _traced(self.function, "none")
        ours = ours.having(overrides=overrides) if overrides else ours
        self.playback, self.plain = Playback(ours.run()), Playback(plain.run())
        figures = call(recipe.describe, ours.named("traced"), plain=plain)
        self.calls, self.figures = [figures], figures.run()

    @property
    def formula(self) -> str:
        """Returns the function's body, on one line."""
        _, *body = inspect.getsource(FUNCTIONS[self.function]).splitlines()
        return "; ".join(line.strip().replace("return", "y =") for line in body)

    def table(self) -> Table:
        yield "step", "event", "stored bytes", "replayed bytes"
        for step, frame in enumerate(self.playback.frames):
            yield step, frame.text, frame.held(replayed=False), frame.held(replayed=True)

    def __str__(self) -> str:
        return f"{self.function}: {self.figures}"
