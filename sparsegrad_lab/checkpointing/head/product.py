"""The output layer's product, put off: how it is made later, and how it joins the graph."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab import _torch_private as private
from sparsegrad_lab._layers import autocast
from sparsegrad_lab._torch_private import tensors_in, version
from sparsegrad_lab.checkpointing.head.tiled import backward_of

Step = Callable[[Tensor], Tensor]


class Product:
    """x @ weight.T + bias, put off. `inputs` are those three, as autocast would have them."""

    def __init__(self, name: str, x: Tensor, weight: Tensor, bias: Any, listener: Any) -> None:
        self.name, self.inputs, self.listener = name, autocast(x, weight, bias), listener
        self.versions = [*map(version, tensors_in(self.inputs))]
        self.copies: list[Tensor] = []
        self.whole: Tensor | None = None
        self.scored = False
        self.was_made: list[bool] = []  # for the loss's backward step, which may outlive this
        self.first_row = self.inputs[1].detach()[0].clone()  # a fused optimizer bumps no version

    def check(self) -> None:
        now = tensors_in(self.inputs)[: 1 if self.copies else None]
        is_moved = len(now) > 1 and not torch.allclose(now[1][0], self.first_row, 0, 0, True)
        if is_moved or any(map(int.__ne__, map(version, now), self.versions)):
            raise RuntimeError(
                "The logits were put off to save memory, and the output layer or its input has "
                "changed since. Read them before that, or call backward first."
            )

    def compute(self) -> Tensor:
        self.check()
        x, *now = tensors_in(self.inputs)
        if self.copies:  # only the weights themselves lead back into the graph
            now = [t if torch.equal(t, c) else c for t, c in zip(now, self.copies, strict=True)]
        return through((lambda x: F.linear(x, *now),), x)

    def make(self) -> Tensor:
        if self.whole is None:
            self.whole = self.compute()
            self.was_made.append(True)
            self.listener.made_whole(self)
        return self.whole

    def outlast_the_update(self) -> None:
        """Backward is over, and an optimizer may come before the logits are read."""
        x, *weights = tensors_in(self.inputs)
        changed = [*map(version, weights)] != self.versions[1:]
        if self.whole is None and not (self.copies or changed):
            if any(weight.requires_grad for weight in weights) and x.numel() < x.shape[-1] ** 2:
                self.make()  # with so few rows they are smaller than the weights
            else:
                self.copies = [t.detach().clone() if t.requires_grad else t for t in weights]


def in_backward(product: weakref.ref[Product], was_made: list[bool], warn: Any) -> None:
    def if_still_held() -> None:
        if (alive := product()) is not None:
            alive.outlast_the_update()

    if was_made:
        warn()
    private.after_this_pass(if_still_held)


class Link(torch.autograd.Function):
    """Gives deferred logits their place in the graph, for a reader that Python does not see."""

    @staticmethod
    def forward(ctx: Any, cls: type, like: Tensor, steps: Any, *inputs: Any) -> Tensor:
        ctx.steps, ctx.inputs = steps, inputs
        ctx.set_materialize_grads(False)
        return private.hollow_subclass(cls, like, inputs[0].device)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():
            x, *weights = (t.view_as(t) for t in tensors_in(ctx.inputs))  # x may come from those
        values = through((lambda x: F.linear(x, *weights), *ctx.steps), x)
        return None, None, None, *backward_of(values, [x, *weights], ctx.needs_input_grad[3:], g)


def through(steps: tuple[Step, ...], values: Tensor) -> Tensor:
    """As in the forward pass, whatever modes its reader is in."""
    with torch.inference_mode(False), torch.enable_grad(), private.without_autocast():
        for step in steps:
            values = step(values)
    return values


class Fill(torch.autograd.Function):
    """`values`, in the place that `hollow` has in the graph."""

    @staticmethod
    def forward(ctx: Any, hollow: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return g, None
