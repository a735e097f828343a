"""Small real functions, run under `recompute`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsegrad_lab as sg

SIZE = 512  # every tensor is SIZE × SIZE, which is 1 MiB


# The picture shows the bodies of these five as they are written.
def silu_written_out(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    h = x @ A
    return (h * torch.reciprocal(1 + torch.exp(-h))) @ B


def gated_unit(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    return (F.silu(x @ A) * (x @ B)) @ C


def diamond(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    h = 2 * (x @ A)
    return (h.sin() * h.cos()) @ B


def untracked_operand(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    return (x @ A + x).sin() @ B


def three_parents(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    return (x @ A + x @ B + x @ C).relu() @ A


class Traced:
    """Runs forward and backward. `overrides` holds pairs of a node's id and its class.

    `nodes` are as forward left them, without the parameters. The first `turn` events of the
    `trace` are those of forward.
    """

    def __init__(self, function: Callable[..., Tensor], strategy: str, overrides: Any = ()) -> None:
        weights = [nn.Parameter(torch.randn(SIZE, SIZE) / SIZE**0.5) for _ in "ABC"]
        x = torch.randn(SIZE, SIZE)
        with sg.recompute(strategy, overrides=dict(overrides)) as trace:
            y = function(x, *weights)
        self.nodes = tuple(copy.copy(node) for node in trace.nodes if node.op != "parameter")
        self.trace, self.turn = trace, len(trace.events)
        y.sum().backward()


def held(traced: Traced) -> list[float]:
    """Returns the MiB that are held at the end of forward, and after each event of backward."""
    store = {node.id for node in traced.nodes if node.n_required and node.state == "Computed"}
    sizes = [sum(traced.trace.nodes[number].bytes for number in store)]
    for kind, number, _ in traced.trace.events[traced.turn :]:
        if kind == "replay":
            store.add(number)
        elif kind == "drop":
            store.discard(number)
        sizes.append(sum(traced.trace.nodes[number].bytes for number in store))
    return [size / 2**20 for size in sizes]


def describe(ours: Traced, plain: Traced) -> str:
    needed = (f"{n.op} {n.state} ×{n.n_required}" for n in ours.nodes if n.n_required)
    return (
        f"{', '.join(needed)}\n  saved {held(ours)[0]:g} MiB (plain {held(plain)[0]:g}), "
        f"at most {max(held(ours)):g} MiB held, {len(ours.trace.replayed)} replays"
    )
