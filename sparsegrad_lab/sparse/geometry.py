"""A convolution's options, with the dense forward and backward that torch has for them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Geometry(NamedTuple):
    """A convolution's options, in the order that F.conv1d and F.conv2d take them."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (F.conv1d if len(self.stride) == 1 else F.conv2d)(x, weight, bias, *self)

    def output_shape(self, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        sides = zip(x[2:], weight[2:], *self[:3], strict=True)
        spans = ((n + 2 * pad - gap * (size - 1), step) for n, size, step, pad, gap in sides)
        return x[0], weight[0], *((span - 1) // step + 1 for span, step in spans)

    def gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the dense input and weight gradients, as the plain layer computes them."""
        if g.is_complex():  # torch builds these from real convolutions; let it unwind them
            return torch.func.vjp(self.convolve, x, weight)[1](g)
        stride, padding, dilation, groups = self
        wanted = [needs_x, needs_weight, False]
        return torch.ops.aten.convolution_backward(
            g, x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups, wanted
        )[:2]
