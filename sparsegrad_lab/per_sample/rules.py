"""One rule per op: each sample's gradient for the op's weights.

A rule takes the output gradient g and then the op's own arguments. Both g and the input have the
samples along their first dimension. It sums over everything but the batch and the weight's own
dimensions, and returns {argument name: a (B, *shape) tensor, or its factors}.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab.per_sample.terms import Lookup, Outer

Rule = Callable[..., dict[str, Any]]
RULES: dict[Callable[..., Any], Rule] = {}


def register_rule(*ops: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Decorator: use this rule when a weight is passed to one of these torch functions."""
    for op in ops:
        if not callable(op):
            raise TypeError(f"op must be a torch function such as F.prelu, got {op!r}")

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def rows(tensor: Tensor, features: int = 1) -> Tensor:
    """(B, *anything, *features) as (B, T, *features)."""
    if (between := tensor.dim() - 1 - features) == 0:
        return tensor.unsqueeze(1)
    return tensor if between == 1 else tensor.flatten(1, between)


def positions(tensor: Tensor) -> Tensor:
    """(B, channels, *anything) as (B, channels, T)."""
    return tensor.unsqueeze(-1).flatten(2)


@register_rule(F.linear)
def linear(g: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> dict[str, Any]:
    g = g if weight.dim() > 1 else g[..., None]
    outer = Outer(rows(g), rows(input))
    if bias is None:
        return {"weight": outer}
    return {"weight": outer, "bias": g.clone() if g.dim() == 2 else outer.g.sum(1)}


@register_rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    g: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> dict[str, Any]:
    """A linear layer on patches, with one row for each position."""
    x = patches(input, weight.shape[2:], stride, padding, dilation)  # (B, in × taps, T)
    g = positions(g)
    if groups == 1:
        return {"weight": Outer(g.mT, x.mT), "bias": g.sum(2)}
    return {
        "weight": g.unflatten(1, (groups, -1)) @ x.unflatten(1, (groups, -1)).mT,
        "bias": g.sum(2),
    }


def patches(x: Tensor, taps: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> Tensor:
    def each(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(taps) // len(values))

    spans = [gap * (size - 1) + 1 for size, gap in zip(taps, each(dilation), strict=True)]
    if padding == "same":  # an odd one out goes on the right
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(pad, pad) for pad in each(0 if padding == "valid" else padding)]
    x = F.pad(x, [side for pair in reversed(pads) for side in pair])
    for dim, (span, step, gap) in enumerate(zip(spans, each(stride), each(dilation), strict=True)):
        x = x.unfold(2 + dim, span, step)[..., ::gap]
    x = x.movedim(tuple(range(-len(taps), 0)), tuple(range(2, 2 + len(taps))))
    return x.reshape(len(x), x.shape[1] * math.prod(taps), x.shape[2 + len(taps) :].numel())


@register_rule(F.embedding)
def embedding(
    g: Tensor,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> dict[str, Any]:
    ids, g = rows(input, 0).long(), rows(g)
    if padding_idx is not None:
        g = g * (ids != padding_idx % len(weight))[..., None]
    if scale_grad_by_freq:  # by how often a word occurs in its own sample
        g = g / (ids[:, :, None] == ids[:, None, :]).sum(2, keepdim=True)
    return {"weight": Lookup(ids, g, len(weight))}


# Every norm ends in normalised * weight + bias, so its rule normalises again without those.


@register_rule(F.layer_norm)
def layer_norm(
    g: Tensor,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> dict[str, Any]:
    ones, dims = input.new_ones(normalized_shape), len(normalized_shape)
    # The CPU kernel is only vectorised if it is given both.
    normalised = torch.layer_norm(input, normalized_shape, ones, torch.zeros_like(ones), eps)
    return {"weight": rows(normalised.mul_(g), dims).sum(1), "bias": rows(g, dims).sum(1)}


@register_rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    g: Tensor, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> dict[str, Any]:
    normalised = F.rms_norm(input, normalized_shape, eps=eps)
    return {"weight": rows(g * normalised, len(normalized_shape)).sum(1)}


def per_channel(g: Tensor, normalised: Tensor) -> dict[str, Any]:
    return {"weight": positions(g * normalised).sum(2), "bias": positions(g).sum(2)}


@register_rule(F.group_norm)
def group_norm(
    g: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> dict[str, Any]:
    return per_channel(g, torch.group_norm(input, num_groups, eps=eps))


@register_rule(F.instance_norm)
def instance_norm(
    g: Tensor,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> dict[str, Any]:
    if use_input_stats:
        return per_channel(g, F.instance_norm(input, eps=eps))
    return batch_norm(g, input, running_mean, running_var, eps=eps)


@register_rule(F.batch_norm)
def batch_norm(
    g: Tensor,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> dict[str, Any]:
    """With its running statistics only. In training it mixes samples, and never gets here."""
    return per_channel(g, F.batch_norm(input, running_mean, running_var, eps=eps))
