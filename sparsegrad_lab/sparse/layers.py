"""Linear and convolution layers whose backward pass keeps part of the gradient.

Each subclasses its torch layer and gives the same output. The layer's job is to bring every
input to the one form that `functions` handles, and to remember Y_max between steps.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import OwnProducts, autocast
from sparsegrad_lab._internal.torch_private import CustomConvolution, CustomState, uncompiled
from sparsegrad_lab.sparse.advice import UncalledLayers
from sparsegrad_lab.sparse.functions import SparseConv, SparseLinear
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.policies import Policy, check_policy
from sparsegrad_lab.sparse.selection import Backend, Selection, Selector
from sparsegrad_lab.sparse.shares import History

# What a sparse layer holds beyond its parent's attributes.
SETTINGS = {"_policy", "depth", "Y_max", "_history", "sparse_grad", "_factors", "_runs_own_forward"}
SETTINGS |= {"_nesting", "_uncalled", "_given_depth", "_skipped"}


class SparseGradLayer(Selector, CustomState, OwnProducts):
    """What the sparse layers share. `policy` and `depth` are read when backward runs."""

    plain: ClassVar[type[nn.Module]]  # what `densify` turns the layer into
    _factors: tuple[str, ...] = ("weight", "bias")  # a projection may have other names for them
    _nesting = 0  # the number of parts of its name in the model that `sparsify` was given
    # Without an example, `sparsify` also counts layers that never run. Backward corrects `depth`.
    _uncalled: UncalledLayers | None = None
    _given_depth = 0  # what `sparsify` counted
    _skipped = 0  # how many uncalled layers have been subtracted from `depth`

    def __init__(self, *args: Any, policy: Policy, depth: int = 0) -> None:
        super().__init__(*args)
        self.policy = policy
        self.depth = checks.integer("depth", depth, 0)

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = check_policy(policy)

    def reset_parameters(self) -> None:
        getattr(super(), "reset_parameters", lambda: None)()  # a projection may have none
        self.Y_max = 0.0

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, policy={self.policy}, depth={self.depth}"

    def _note_call(self) -> None:
        """Takes this layer off the list of those that have not run."""
        # Without gradients, the compiler is left to trace the plain layer in one piece.
        if self._uncalled and (torch.is_grad_enabled() or not torch.compiler.is_compiling()):
            _mark_as_called(self)

    def select(self, g: Tensor, Y: np.ndarray, backend: Backend, sequences: int = 0) -> Selection:
        """Returns what is kept of g, after leaving layers that never ran out of `depth`."""
        skipped = self._uncalled.count_below(self._given_depth) if self._uncalled else self._skipped
        if skipped != self._skipped:
            self.depth = max(self.depth + self._skipped - skipped, 0)
            self._skipped = skipped
        return super().select(g, Y, backend, sequences)

    def _on_save(self, state: dict[str, Tensor], prefix: str) -> History:
        """Adds Y_max to the state dict, and returns its history for the metadata.

        Only a whole model's state dict gets the key. peft asks a part of the model for its keys,
        and then expects each of them in an adapter's file.
        """
        if prefix.count(".") >= self._nesting:
            like = next(self.parameters(), torch.empty(0))
            dtype = torch.promote_types(like.real.dtype, torch.float32)
            state[prefix + "Y_max"] = torch.tensor(self.Y_max, dtype=dtype, device=like.device)
        return self.current_history()

    def _on_load(
        self,
        load: Callable[[], None],
        state: dict[str, Tensor],
        prefix: str,
        errors: list[str],
        note: History | None = None,
    ) -> None:
        saved = state.pop(prefix + "Y_max", None)
        load()
        history = note or (0.0, ())  # a plain layer's weights come with none
        if saved is not None and not saved.is_meta and math.isfinite(saved):
            self.Y_max, self._history = float(saved), history
        elif prefix + self._factors[0] in state:
            self.Y_max, self._history = history[0], history


@uncompiled  # or else each layer would be compiled anew
def _mark_as_called(layer: SparseGradLayer) -> None:
    if layer._uncalled:
        layer._uncalled.names.pop(layer._given_depth, None)


def sparse_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, layer: Selector, sparse_grad: bool = False
) -> Tensor:
    """Returns F.linear(x, weight, bias), with a backward pass that takes each row as a sample."""
    x, bias = autocast(x, bias)
    if x.dim() == 2:
        return SparseLinear.apply(x, weight, bias, layer, sparse_grad, 0)
    *leading, features = x.shape
    x = x.reshape(math.prod(leading), features)
    rows = SparseLinear.apply(x, weight, bias, layer, sparse_grad, leading[0] if leading else 0)
    return rows.view(*leading, rows.shape[1])


class SparseGradLinear(SparseGradLayer, nn.Linear):
    """`nn.Linear`, with its arguments, plus the keywords `policy` and `depth`.

    `depth` counts the layers between this one and the output. Input is (*, in_features), and
    each row of features is one sample.

    With `sparse_grad=True` the weight's gradient is a sparse tensor of the rows that were kept,
    as `nn.Embedding(sparse=True)` gives, so that SGD touches no others.
    """

    plain = nn.Linear
    sparse_grad = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        policy: Policy,
        depth: int = 0,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, policy=policy, depth=depth)
        self.sparse_grad = sparse_grad

    def extra_repr(self) -> str:
        return super().extra_repr() + (", sparse_grad=True" if self.sparse_grad else "")

    def forward(self, input: Tensor) -> Tensor:
        self._note_call()
        if not torch.is_grad_enabled() or input.dim() == 0:
            return super().forward(input)
        return sparse_linear(input, self.weight, self.bias, self, self.sparse_grad)


class _SparseGradConv(CustomConvolution, SparseGradLayer):
    """What the two convolutions share. `CustomConvolution` sends `forward` to `_convolve`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: str | int | tuple[int, ...] = 0,
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        policy: Policy,
        depth: int = 0,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype, policy=policy, depth=depth)

    def _convolve(
        self: Any,
        torch_forward: Callable[[], Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pads: list[int],
    ) -> Tensor:
        self._note_call()
        unbatched = input.dim() == weight.dim() - 1
        if not torch.is_grad_enabled() or not (unbatched or input.dim() == weight.dim()):
            return torch_forward()
        x = input.unsqueeze(0) if unbatched else input

        # The convolution itself pads only with zeros, and equally on both sides.
        padding = tuple(pads[-2::-2])  # `pads` is (left, right) for each dimension from the last
        if self.padding_mode != "zeros" or pads[::2] != pads[1::2]:
            x = F.pad(x, pads, "constant" if self.padding_mode == "zeros" else self.padding_mode)
            padding = (0,) * len(padding)

        geometry = Geometry(tuple(self.stride), padding, tuple(self.dilation), self.groups)
        x, bias = autocast(x, bias)
        output = SparseConv.apply(x, weight, bias, self, geometry)
        return output.squeeze(0) if unbatched else output


class SparseGradConv1d(_SparseGradConv, nn.Conv1d):
    """`nn.Conv1d`, with its arguments, plus the keywords `policy` and `depth`.

    A sample's channels and positions compete for the same K places.
    """

    plain = nn.Conv1d


class SparseGradConv2d(_SparseGradConv, nn.Conv2d):
    """`nn.Conv2d`, with its arguments, plus the keywords `policy` and `depth`.

    A sample's channels and positions compete for the same K places.
    """

    plain = nn.Conv2d
