"""One rule for each op, which returns each sample's gradient for the op's weights.

A rule takes g, the gradient of the op's output, and then the op's own arguments under their own
names. Both g and the input have the samples along their first dimension. The rule does what the
op's backward does for a weight, but leaves out the sum over the samples. It returns a dict from the
name of each weight argument to a tensor of (B, *the weight's shape), or to that tensor's factors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsegrad_lab.per_sample.grad_sample import Lookup, Outer

RuleResult = Mapping[str, Tensor | Outer | Lookup]
Rule = Callable[..., RuleResult]
SomeRule = TypeVar("SomeRule", bound=Rule)
Ints = int | Sequence[int]  # one for all dimensions, or one for each
RULES: dict[Callable[..., object], Rule] = {}


def register_rule(*ops: Callable[..., object]) -> Callable[[SomeRule], SomeRule]:
    """Returns a decorator that makes a function the rule for these torch functions."""
    for op in ops:
        if not callable(op):
            raise TypeError(f"op must be a torch function such as F.prelu, got {op!r}")

    def register(rule: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def rows(tensor: Tensor, features: int = 1) -> Tensor:
    """Returns a tensor of (B, *anything, *features) as (B, T, *features)."""
    if (between := tensor.dim() - 1 - features) == 0:
        return tensor.unsqueeze(1)
    return tensor if between == 1 else tensor.flatten(1, between)


def positions(tensor: Tensor) -> Tensor:
    """Returns a tensor of (B, channels, *anything) as (B, channels, T)."""
    return tensor.unsqueeze(-1).flatten(2)


@register_rule(F.linear)
def linear(g: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> RuleResult:
    """Each position of a sample adds the outer product of its rows of g and of the input."""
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
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> RuleResult:
    """A convolution is a linear layer on patches of the input, one for each position."""
    x, g = patches(input, weight.shape[2:], stride, padding, dilation), positions(g)
    if groups == 1:
        return {"weight": Outer(g.mT, x.mT), "bias": g.sum(2)}
    by_group = g.unflatten(1, (groups, -1)) @ x.unflatten(1, (groups, -1)).mT
    return {"weight": by_group, "bias": g.sum(2)}


def patches(
    x: Tensor, kernel: torch.Size, stride: Ints, padding: Ints | str, dilation: Ints
) -> Tensor:
    """Returns (B, channels × kernel entries, T), as `F.unfold` does for two dimensions."""
    dims = len(kernel)

    def each(value: Ints) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (dims // len(values))

    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, each(dilation), strict=True)]
    if padding == "same":  # an odd one out goes on the right
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(pad, pad) for pad in each(0 if isinstance(padding, str) else padding)]
    x = F.pad(x, [side for pair in reversed(pads) for side in pair])
    for dim, (span, step, gap) in enumerate(zip(spans, each(stride), each(dilation), strict=True)):
        x = x.unfold(2 + dim, span, step)[..., ::gap]
    x = x.movedim(tuple(range(-dims, 0)), tuple(range(2, 2 + dims)))
    return x.reshape(len(x), x.shape[1] * kernel.numel(), x.shape[2 + dims :].numel())


@register_rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    g: Tensor, input: Tensor, normalized_shape: list[int], weight: Tensor, eps: float | None = None
) -> RuleResult:
    """The op ends in `normalised * weight`, so we normalise the input again, with no weight."""
    normalised = F.rms_norm(input, normalized_shape, eps=eps)
    return {"weight": rows(g * normalised, len(normalized_shape)).sum(1)}


# The ops below are written in Python, and hand on all their optional arguments as keywords. So
# their rules name only those that they need.


@register_rule(F.embedding)
def embedding(g: Tensor, input: Tensor, weight: Tensor, **options: int | None) -> dict[str, Lookup]:
    """Each position of a sample adds its row of g to the row of the table that it looked up."""
    ids, g = rows(input, 0).long(), rows(g)
    if (padding_idx := options.get("padding_idx")) is not None:
        g = g * (ids != padding_idx % len(weight))[..., None]
    if options.get("scale_grad_by_freq"):  # by how often a word occurs in its own sample
        g = g / (ids[:, :, None] == ids[:, None, :]).sum(2, keepdim=True)
    return {"weight": Lookup(ids, g, len(weight))}


@register_rule(F.layer_norm)
def layer_norm(
    g: Tensor, input: Tensor, normalized_shape: list[int], eps: float, **_: object
) -> RuleResult:
    """This op and the norms below end in `normalised * weight + bias`."""
    ones, dims = input.new_ones(normalized_shape), len(normalized_shape)
    # The CPU kernel is only vectorised if it is given both a weight and a bias.
    normalised = torch.layer_norm(input, normalized_shape, ones, torch.zeros_like(ones), eps)
    return {"weight": rows(normalised.mul_(g), dims).sum(1), "bias": rows(g, dims).sum(1)}


@register_rule(F.group_norm)
def group_norm(g: Tensor, input: Tensor, num_groups: int, eps: float, **_: object) -> RuleResult:
    return per_channel(g, torch.group_norm(input, num_groups, eps=eps))


@register_rule(F.batch_norm)
def batch_norm(
    g: Tensor, input: Tensor, running_mean: Tensor, running_var: Tensor, eps: float, **_: object
) -> RuleResult:
    """This is for evaluation mode. In training the op mixes samples, and is refused."""
    return per_channel(g, F.batch_norm(input, running_mean, running_var, eps=eps))


@register_rule(F.instance_norm)
def instance_norm(
    g: Tensor, input: Tensor, use_input_stats: bool, eps: float, **others: Tensor
) -> RuleResult:
    if use_input_stats:
        return per_channel(g, F.instance_norm(input, eps=eps))
    return batch_norm(g, input, others["running_mean"], others["running_var"], eps)


def per_channel(g: Tensor, normalised: Tensor) -> RuleResult:
    """Returns the gradients for a norm that has one weight and one bias for each channel."""
    return {"weight": positions(g * normalised).sum(2), "bias": positions(g).sum(2)}
