"""Op-level recompute (Burn, pull request 1239): replay cheap ops, store the rest.

Write a model as `run("mm", run("sin", run("mm", x, A)), B)`, and call backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Each op's forward, and its backward from the output's gradient g and the inputs.
OPS: dict[str, Any] = {
    "mm": (torch.mm, lambda g, a, b: (g @ b.T, a.T @ g)),
    "add": (torch.add, lambda g: (g, g)),  # add and mul need equal shapes
    "mul": (torch.mul, lambda g, a, b: (g * b, g * a)),
    "sin": (torch.sin, lambda g, a: (g * a.cos(),)),
    "cos": (torch.cos, lambda g, a: (-g * a.sin(),)),
}
MEMORY_BOUND = {"add", "mul", "sin", "cos"}


class Node:
    """A result: Computed if it has a value, Recompute if it has an op and parents."""

    def __init__(self, value: Any, op: Any = None, parents: Sequence[Any] = ()) -> None:
        self.value, self.op, self.parents = value, op, parents
        self.n_required = 0  # reads to come, by backward steps and children's replays

    def require(self) -> None:
        self.n_required += 1
        if self.n_required == 1:  # now that it is needed, so are its parents
            for parent in self.parents:
                parent.require()

    def read(self) -> Tensor:
        if self.value is None:  # the retro forward, after which the node is Computed
            self.value = self.op(*[parent.read() for parent in self.parents])
            self.parents = ()
        value = self.value
        self.n_required -= 1
        if self.n_required == 0:  # that was the last reader
            self.value = None
        return value


class Step(torch.autograd.Function):
    """One op. It keeps its inputs' nodes, where autograd would keep their tensors."""

    @staticmethod
    def forward(ctx: Any, name: str, nodes: list[Node], *inputs: Tensor) -> Tensor:
        forward, ctx.gradients = OPS[name]
        ctx.nodes = [] if name == "add" else nodes  # add's backward reads nothing
        for node in ctx.nodes:
            node.require()
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(g, *[node.read() for node in ctx.nodes])


def run(name: str, *inputs: Tensor) -> Any:
    """The op's result, which carries its `node`."""
    nodes = [getattr(x, "node", None) or Node(x.detach()) for x in inputs]
    y = Step.apply(name, nodes, *inputs)
    # A replay keeps the op's inputs alive. If one of them needs no gradient, nothing
    # else would have kept it, so then we store the result after all.
    if name in MEMORY_BOUND and all(x.requires_grad for x in inputs):
        y.node = Node(None, OPS[name][0], nodes)
    else:
        y.node = Node(y.detach())
    return y
