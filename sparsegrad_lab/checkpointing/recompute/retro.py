"""Values that backward needs, each either stored or kept as a *retro forward*.

A retro forward is an op, its constants and its parents. Every holder of a value (a backward step,
or a needed child's retro forward) counts once in its n_required. The walks use a stack, since
recursion would overflow on a long chain, and stop at whatever is already there, so a stack of
diamonds costs no more than a chain.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsegrad_lab._torch_private import alias, version, without_autocast
from sparsegrad_lab.checkpointing.recompute.trace import Node, Trace
from sparsegrad_lab.checkpointing.snapshot import unchanged


class Retro:
    """A Recompute node. After its one replay it holds the result, and lets its parents go."""

    def __init__(self, op: Any, args: Any, kwargs: Any, parents: list["Use"], like: Tensor) -> None:
        self.call: Any = op, _replaced(args, Tensor, iter(parents)), kwargs
        self.parents = parents
        self.layout = like.shape, like.stride()
        self.result: Any = None

    def replay(self) -> None:
        op, args, kwargs = self.call
        result = op(*_replaced(args, Use, map(Use.fetch, self.parents)), **kwargs)
        if result.stride() != self.layout[1]:  # views of it count on the original layout
            result = result.new_empty_strided(*self.layout).copy_(result)
        self.result, self.call, self.parents = result, None, []


class Use:
    """One holder's view of a node: the tensor itself if Computed, else where to find it."""

    def __init__(self, node: Node, retro: Retro | None, tensor: Tensor) -> None:
        self.node, self.retro = node, retro
        self.count = node, retro is not None  # what the trace knows of it
        if retro is None:
            self.tensor, self.version = alias(tensor), version(tensor)
        else:
            self.view = tensor.shape, tensor.stride(), tensor.storage_offset()

    def fetch(self) -> Tensor:
        if self.retro is not None:
            return self.retro.result.as_strided(*self.view)
        return unchanged(self.tensor, self.version)

    def keep_a_copy(self) -> None:
        """The tensor is about to be overwritten."""
        self.tensor = self.fetch().clone()
        self.version = version(self.tensor)


def _replaced(args: Any, kind: type, values: Iterator[Any]) -> list[Any]:
    """The arguments, with the next of `values` in place of each one of that kind."""
    return [
        next(values)
        if isinstance(a, kind)
        else _replaced(a, kind, values)
        if type(a) is list
        else a
        for a in args
    ]


class Request:
    """What autograd saves in place of a tensor.

    Autograd deletes it after the backward step, or with the graph. That is the release, so
    `retain_graph=True` and a forward pass with no backward need no code of their own.
    """

    def __init__(self, use: Use, trace: Trace) -> None:
        self.use, self.trace = use, trace
        trace.require(self, use.count)

    def retrieve(self) -> Tensor:
        """Replay whatever is missing, parents first."""
        if self.use.retro is None or self.use.retro.result is not None:
            return self.use.fetch()
        waiting = [self.use]
        with torch.no_grad(), without_autocast():
            while waiting:
                node, retro = waiting[-1].node, waiting[-1].retro
                if retro is None or retro.result is not None:
                    waiting.pop()
                elif missing := [p for p in retro.parents if p.retro and p.retro.result is None]:
                    waiting += reversed(missing)
                else:
                    retro.replay()
                    self.trace.replay(node)
            return self.use.fetch()
