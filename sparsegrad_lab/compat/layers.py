"""TinyProp's published layers: our sparse layers, configured by one shared, mutable object."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from sparsegrad_lab._internal import checks
from sparsegrad_lab.sparse.layers import (
    SparseGradConv1d,
    SparseGradConv2d,
    SparseGradLayer,
    SparseGradLinear,
)
from sparsegrad_lab.sparse.policies import Policy, TinyProp, check_policy
from sparsegrad_lab.sparse.selection import (
    IN_TORCH,
    Backend,
    Marked,
    Selection,
    Selector,
    errors_and_sum,
    select,
)
from sparsegrad_lab.sparse.shares import Shares

_NO_DIVISORS = 1, 1, 1  # as published, Y_max takes no account of a batch's size


@dataclass(eq=False)
class TinyPropParams:
    """The layers share these settings, so a change reaches each at its next backward pass."""

    S_min: float
    S_max: float
    zeta: float
    number_of_layers: int

    def __post_init__(self) -> None:
        TinyProp(self.S_min, self.S_max, self.zeta)  # raises on bad values
        checks.integer("number_of_layers", self.number_of_layers, 0)


class TinyPropLayer(SparseGradLayer):
    """The common base. `trainOneEpoch` appends each epoch's means to `epochBpr` and `epochK`."""

    # The sums of each batch's mean share and mean K, which `trainOneEpoch` sets back to 0.
    miniBatchBpr = miniBatchK = 0.0

    def __init__(self, params: TinyPropParams, layer_number: int, *args: Any) -> None:
        if not isinstance(params, TinyPropParams):
            raise TypeError(f"tinyPropParams must be a TinyPropParams, got {params!r}")
        # Programs do number layers past number_of_layers: the share grows, and K is clamped.
        depth = params.number_of_layers - checks.integer("layer_number", layer_number, 0)
        if depth < 0 and params.zeta == 0:
            raise ValueError(
                f"with zeta=0, layer_number must be at most number_of_layers="
                f"{params.number_of_layers}, got {layer_number}"
            )
        super().__init__(*args, policy=TinyProp(params.S_min, params.S_max, params.zeta))
        del self._policy
        self.depth = depth
        self.tpParams = params
        self.epochBpr: list[float] = []
        self.epochK: list[float] = []

    @property
    def policy(self) -> Policy:
        """Returns the rule that `tpParams` describes, unless a policy has been assigned."""
        params = self.tpParams
        return vars(self).get("_policy") or TinyProp(params.S_min, params.S_max, params.zeta)

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = check_policy(policy)

    @property
    def layerPosition(self) -> int:
        return self.depth

    @layerPosition.setter
    def layerPosition(self, depth: int) -> None:
        self.depth = depth

    def BPR(self, params: TinyPropParams, Y: Any) -> Any:
        """Returns the share kept of samples with the errors Y, a tensor or a number."""
        return TinyProp(params.S_min, params.S_max, params.zeta).share(Y, self.Y_max, self.depth)

    def selectGradients(self, grad_output: Tensor, params: TinyPropParams) -> tuple[Tensor, Tensor]:
        """Returns the (2, kept) indices and the values that a (samples, N) gradient keeps.

        They come sample by sample, the largest first. `Y_max` and the sums move as in backward.
        """
        if not isinstance(grad_output, Tensor) or grad_output.dim() != 2:
            got = getattr(grad_output, "shape", grad_output)
            raise ValueError(f"grad_output must be a tensor of (samples, N), got {got!r:.80}")

        def share(Y: np.ndarray, Y_max: float, depth: int) -> np.ndarray:
            self.Y_max = Y_max
            given = torch.as_tensor(self.BPR(params, torch.from_numpy(Y)))
            return given.numpy(force=True).clip(0, 1)  # a subclass's BPR may count on K's clamp

        stand_in, policy = Selector(), SimpleNamespace(share=share, pick="top", decay=1.0)
        vars(stand_in).update(policy=policy, depth=self.depth, Y_max=self.Y_max)
        Y, _ = errors_and_sum(grad_output, False)
        mask = self._counted(select(grad_output, Y, stand_in, IN_TORCH, _NO_DIVISORS)).mask
        order = grad_output.detach().abs().argsort(dim=1, descending=True, stable=True)
        samples, ranks = mask.gather(1, order).nonzero().T
        indices = torch.stack([samples, order[samples, ranks]])
        return indices, grad_output[*indices]

    def select(self, g: Tensor, Y: np.ndarray, backend: Backend, sequences: int = 0) -> Selection:
        """Returns what is kept. It calls the published methods only if a subclass changed one."""
        kind = type(self)
        if (kind.BPR, kind.selectGradients) == (TinyPropLayer.BPR, TinyPropLayer.selectGradients):
            return self._counted(select(g, Y, self, backend, _NO_DIVISORS))
        flat = g.flatten(1)
        indices, kept = self.selectGradients(flat, self.tpParams)
        places = tuple(indices.long())
        mask = torch.zeros_like(flat, dtype=torch.bool).index_put_(places, g.new_ones(()).bool())
        K, N = mask.sum(1).cpu().numpy(), flat.shape[1]
        shares = Shares(Y, self.Y_max, K / N, K, N, finite=True)
        values = torch.zeros_like(flat).index_put(places, kept)
        return Marked(values.reshape(g.shape), K, shares, mask.reshape(g.shape))

    def _counted(self, kept: Selection) -> Selection:
        if len(kept.K):
            self.miniBatchBpr += float(kept.shares.ratio.mean())
            self.miniBatchK += kept.count / len(kept.K)
        return kept


class TinyPropLinear(TinyPropLayer, SparseGradLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        tinyPropParams: TinyPropParams,
        layer_number: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            tinyPropParams, layer_number, in_features, out_features, bias, device, dtype
        )


class _TinyPropConv(TinyPropLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        tinyPropParams: TinyPropParams,
        layer_number: int,
        stride: int | tuple[int, ...] = 1,
        padding: str | int | tuple[int, ...] = 0,
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size)
        options = (stride, padding, dilation, groups, bias, padding_mode, device, dtype)
        super().__init__(tinyPropParams, layer_number, *sizes, *options)


class TinyPropConv1d(_TinyPropConv, SparseGradConv1d):
    pass


class TinyPropConv2d(_TinyPropConv, SparseGradConv2d):
    pass
