"""Linear and convolution layers whose backward pass keeps part of the gradient.

Each subclasses its torch layer and gives the same output. The layer's job is to bring every
input to the one form that `functions` handles, and to remember Y_max between steps.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsegrad_lab import _checks
from sparsegrad_lab._layers import OwnProducts, autocast
from sparsegrad_lab._torch_private import CustomConvolution, CustomState
from sparsegrad_lab.sparse.functions import SparseConv, SparseLinear
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.policies import Policy, check_policy
from sparsegrad_lab.sparse.selection import Rule


class SparseGradLayer(Rule, CustomState, OwnProducts):
    """What the sparse layers share. `policy` and `depth` are read when backward runs."""

    plain: ClassVar[type[nn.Module]]  # what `densify` turns the layer into
    _factors: tuple[str, ...] = ("weight", "bias")  # a projection may have other names for them

    def __init__(self, *args: Any, policy: Policy, depth: int = 0) -> None:
        super().__init__(*args)
        self.policy = policy
        self.depth = _checks.integer("depth", depth, 0)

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

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        like = next(self.parameters(), torch.empty(0))
        dtype = torch.promote_types(like.real.dtype, torch.float32)
        state[prefix + "Y_max"] = torch.tensor(self.Y_max, dtype=dtype, device=like.device)

    def _on_load(
        self, load: Callable[[], None], state: dict[str, Any], prefix: str, errors: list[str]
    ) -> None:
        saved = state.pop(prefix + "Y_max", None)
        load()
        if saved is not None and not saved.is_meta and math.isfinite(saved):
            self.Y_max = float(saved)
        elif prefix + self._factors[0] in state:  # a plain layer's weights come with no history
            self.Y_max = 0.0


def sparse_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rule: Rule, sparse_grad: bool = False
) -> Tensor:
    """x is (*, in) and weight is (out, in). Each row of features is one sample."""
    if x.dim() == 2:
        return SparseLinear.apply(x, weight, bias, rule, sparse_grad)
    *leading, features = x.shape
    x = x.reshape(math.prod(leading), features)
    rows = SparseLinear.apply(x, weight, bias, rule, sparse_grad)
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
        device: Any = None,
        dtype: Any = None,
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
        if not torch.is_grad_enabled() or input.dim() == 0:
            return super().forward(input)
        if self.sparse_grad:  # a cast would make the gradient dense, so the Function casts
            (x, bias), weight = autocast(input, self.bias), self.weight
        else:
            x, weight, bias = autocast(input, self.weight, self.bias)
        return sparse_linear(x, weight, bias, self, self.sparse_grad)


class _SparseGradConv(CustomConvolution, SparseGradLayer):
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
        device: Any = None,
        dtype: Any = None,
        *,
        policy: Policy,
        depth: int = 0,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype, policy=policy, depth=depth)

    def _convolve(
        self: Any, plain: Any, input: Tensor, weight: Tensor, bias: Any, pads: list[int]
    ) -> Tensor:
        unbatched = input.dim() == weight.dim() - 1
        if not torch.is_grad_enabled() or not (unbatched or input.dim() == weight.dim()):
            return plain()
        x = input.unsqueeze(0) if unbatched else input

        # The convolution itself pads only with zeros, and equally on both sides.
        padding = tuple(pads[-2::-2])
        if self.padding_mode != "zeros" or pads[::2] != pads[1::2]:
            x = F.pad(x, pads, "constant" if self.padding_mode == "zeros" else self.padding_mode)
            padding = (0,) * len(padding)

        geometry = Geometry(tuple(self.stride), padding, tuple(self.dilation), self.groups)
        output = SparseConv.apply(*autocast(x, weight, bias), self, geometry)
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
