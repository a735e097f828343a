"""A linear layer that stores, and multiplies, only the blocks of its layout."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.types import Device

from sparsegrad_lab._internal import checks, torch_private
from sparsegrad_lab._internal.layers import OwnProducts, check_features, copy_of
from sparsegrad_lab._internal.torch_private import CustomState, uncompiled, version
from sparsegrad_lab.blocksparse import layouts
from sparsegrad_lab.blocksparse.products import Blocks, Gate, linear


class BlockSparseLinear(CustomState, OwnProducts):
    """A linear layer from (*, in_blocks × block_size) to (*, out_blocks × block_size).

    `layout` is boolean (out_blocks, in_blocks). `weight` is (blocks, b, b): the layout's blocks row
    by row, each (out, in). With `gated=True` there is a learnable `gate` of (blocks,), at first all
    1, that scales each block. A gate of 0 is *closed*, and its block is skipped.
    """

    layout: Tensor
    bias: nn.Parameter | None
    gate: nn.Parameter | None
    _tables: tuple[Blocks, Tensor | None, int]  # with the buffer and the version that they are of

    def __init__(
        self,
        layout: Tensor | ArrayLike,
        block_size: int,
        bias: bool = True,
        gated: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layout, b = layouts.checked(layout), checks.integer("block_size", block_size, 1)
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype must be a real floating-point type, got {dtype}")
        self.block_size, (self.out_features, self.in_features) = b, (b * n for n in layout.shape)

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = empty(int(layout.sum()), b, b)
        self.register_parameter("bias", empty(self.out_features) if bias else None)
        self.register_parameter("gate", empty(len(self.weight)) if gated else None)
        self._adopt(Blocks(layout.numpy()))
        self.reset_parameters()

    def _adopt(self, blocks: Blocks) -> None:
        """Makes this the layout, on the weight's device."""
        self.register_buffer("layout", torch.tensor(blocks.layout, device=self.weight.device))
        self._tables = blocks, self.layout, version(self.layout)

    @property
    def blocks(self) -> Blocks:
        """Returns the lookup tables. They follow `layout`, which DistributedDataParallel writes."""
        blocks, layout, seen = self._tables
        # A version can miss a change, but reading the buffer would stall any other device.
        stale = self.layout.is_cpu or layout is not self.layout or version(layout) != seen
        if stale and not self.layout.is_meta:
            with torch_private.outside_transforms():
                values = self.layout.numpy(force=True)
            blocks = blocks if np.array_equal(values, blocks.layout) else Blocks(values)
            self._tables = blocks, self.layout, version(self.layout)
        return blocks

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws from nn.Linear's distribution. An output's fan-in counts the blocks in its row."""
        rows = torch.tensor(self.blocks.by_row.target, device=self.weight.device)
        in_row = torch.tensor(self.blocks.layout.sum(1).clip(1), device=self.weight.device)
        bound = (in_row * self.block_size).float().rsqrt()
        self.weight.uniform_(-1, 1).mul_(bound[rows, None, None])
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bound.repeat_interleave(self.block_size))
        if self.gate is not None:
            self.gate.fill_(1)

    @uncompiled  # the compiler would trade the kernels for slower code
    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        """Returns the output. A `gate` of (blocks,) is used in place of the layer's own."""
        return linear(*self.operands(input, gate))

    def operands(
        self, input: Tensor, gate: Gate = None
    ) -> tuple[Blocks, Tensor, Tensor, Gate, Tensor | None]:
        """Returns the arguments for `linear`, after checking that they fit each other."""
        check_features(input, "in_features", self.in_features)
        blocks, weight, bias, b = self.blocks, self.weight, self.bias, self.block_size
        outputs, inputs = (b * n for n in blocks.layout.shape)
        bias_fits = bias is None or bias.shape == (outputs,)
        if weight.shape != (len(blocks), b, b) or inputs != self.in_features or not bias_fits:
            raise ValueError(
                f"a layout of shape {blocks.layout.shape} with {len(blocks)} blocks needs a weight "
                f"of {len(blocks), b, b} and a bias of ({outputs},), got a weight of "
                f"{tuple(weight.shape)}; build a new layer, or load all from one state dict"
            )
        return blocks, input, weight, self._gate(gate, weight), bias

    def _gate(self, given: Gate, weight: Tensor) -> Gate:
        """Returns the given gate, or else the layer's own, after checking it."""
        gate, count = self.gate if given is None else given, len(weight)
        is_tensor = isinstance(gate, Tensor)
        if gate is None or (is_tensor and gate.shape == (count,) and gate.device == weight.device):
            return gate
        got = f"{tuple(gate.shape)} on {gate.device}" if is_tensor else repr(gate)
        raise ValueError(
            f"gate must be a tensor of shape ({count},) on {weight.device}, "
            f"one value for each block, got {got:.80}"
        )

    def to_dense(self, gate: Tensor | None = None) -> Tensor:
        """Returns the layer's (out, in) matrix, gates included. It can be differentiated."""
        weight, table, b = self.weight, self.blocks.by_row, self.block_size
        gate = self._gate(gate, weight)
        values = weight if gate is None else weight * gate[:, None, None].to(weight)
        places = tuple(torch.tensor(i, device=values.device) for i in (table.target, table.source))
        grid = values.new_zeros(*self.layout.shape, b, b).index_put(places, values)
        return grid.transpose(1, 2).reshape(self.out_features, self.in_features)

    @staticmethod
    def from_linear(
        linear: nn.Linear,
        block_size: int,
        density: float | None = None,
        *,
        layout: Tensor | ArrayLike | None = None,
        gated: bool = False,
    ) -> "BlockSparseLinear":
        """Returns a layer with a copy of some of the blocks of `linear`.

        Those are the largest `density` of them, or those of `layout`, or else all non-zero ones.
        """
        grid = layouts.blocks_of(linear, block_size).detach()
        if density is not None and layout is not None:
            raise ValueError(
                f"pass density or layout, not both; got density={density} and a layout"
            )
        if density is not None:
            layout = layouts.by_magnitude(linear, block_size, density)
        layout = layouts.checked(grid.ne(0).any(3).any(2) if layout is None else layout)
        if layout.shape != grid.shape[:2]:
            raise ValueError(
                f"layout must have shape {tuple(grid.shape[:2])} for this layer, "
                f"got {tuple(layout.shape)}"
            )
        layer = BlockSparseLinear(layout, block_size, bias=False, device="meta")
        layer.weight = copy_of(grid[layout], linear.weight.requires_grad)
        if linear.bias is not None:
            layer.bias = copy_of(linear.bias, linear.bias.requires_grad)
        if gated:
            layer.gate = nn.Parameter(grid.new_ones(len(layer.weight)))
        layer._adopt(layer.blocks)
        return layer.train(linear.training)

    def _on_convert(self, convert: Callable[[], object]) -> None:
        blocks, layout = self.blocks, self.layout
        convert()
        if self.layout is not layout:  # to_empty() would wipe it, and type() make it a float
            self._adopt(blocks)

    def _on_load(
        self,
        load: Callable[[], None],
        state: dict[str, Tensor],
        prefix: str,
        errors: list[str],
        note: object = None,
    ) -> None:
        """Takes the saved layout, with however many blocks. If it does not fit, nothing changes."""
        layout, weight = state.get(prefix + "layout"), state.get(prefix + "weight")
        if layout is not None and not layout.is_meta:
            count, b = int(layout.count_nonzero()), self.block_size
            shapes = {
                "layout": self.layout.shape,
                "weight": (count, b, b),
                "bias": (self.out_features,),
                "gate": (count,),
            }
            wrong = [
                f"{prefix}{name} must have shape {tuple(shape)}, got {tuple(saved.shape)}"
                for name, shape in shapes.items()
                if (saved := state.get(prefix + name)) is not None and saved.shape != shape
            ]
            if wrong:
                errors.extend(wrong)
                return
            for parameter in (self.weight, self.gate) if weight is not None else ():
                if parameter is not None and len(parameter) != count:
                    _resize(parameter, count)
        load()
        self._tables = self._tables[0], None, 0  # so that the next call looks at the buffer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"block_size={self.block_size}, blocks={len(self.weight)} of {self.layout.numel()}, "
            f"bias={self.bias is not None}, gated={self.gate is not None}"
        )


def _resize(parameter: Tensor, count: int) -> None:
    """Gives the parameter `count` blocks in place, so that it stays the same object."""
    resized = parameter.new_ones(count, *parameter.shape[1:])
    # A live graph keeps the node that fills `.grad`, with the old shape in it.
    # Only a change of dtype makes torch start a new one.
    other = torch.float16 if resized.dtype == torch.float32 else torch.float32
    parameter.grad, parameter.data = None, resized[:0].to(other)
    parameter.data = resized
