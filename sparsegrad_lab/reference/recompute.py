"""Op-level recompute (Burn, pull request 1239): store costly results, and replay cheap ones.

Write a model as `run("mm", run("sin", run("mm", x, A)), B)` and call backward as usual.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OPS: dict[str, Any] = {  # forward, and backward from the output's gradient g and the inputs
    "mm": (torch.mm, lambda g, a, b: (g @ b.T, a.T @ g)),
    "add": (torch.add, lambda g: (g, g)),  # of equal shapes, as is mul
    "mul": (torch.mul, lambda g, a, b: (g * b, g * a)),
    "sin": (torch.sin, lambda g, a: (g * a.cos(),)),
    "cos": (torch.cos, lambda g, a: (-g * a.sin(),)),
}
MEMORY_BOUND = {"add", "mul", "sin", "cos"}


class Node:
    """A result. It is Computed if it has a value, and Recompute if it has an op and parents."""

    def __init__(self, value: Any, op: Any = None, parents: Sequence["Node"] = ()) -> None:
        self.value, self.op, self.parents = value, op, parents
        self.n_required = 0  # reads still to come: by backward steps, and by children's replays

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
    """One op. It keeps its inputs' nodes, where plain autograd would keep their tensors."""

    @staticmethod
    def forward(ctx: Any, name: str, nodes: list[Node], *inputs: Tensor) -> Tensor:
        forward, ctx.gradients = OPS[name]
        ctx.nodes = [] if name == "add" else nodes  # the gradients of a sum read nothing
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
    # A recipe keeps its parents alive, and nobody else would keep one that needs no gradient.
    if name in MEMORY_BOUND and all(x.requires_grad for x in inputs):
        y.node = Node(None, OPS[name][0], nodes)
    else:
        y.node = Node(y.detach())
    return y
