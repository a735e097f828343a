"""Where a rule would give a wrong answer, and what the user is told.

`Unsupported` sends the three functions to their fallback, and stops `expand_weights`. Batch norm
is a ValueError everywhere, since under it no route has an answer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.layers import OwnProducts
from sparsegrad_lab._internal.ops import assigns_data, op_name
from sparsegrad_lab._internal.torch_private import BatchNorm, gradient_hooks, tensors_in, will_run
from sparsegrad_lab.per_sample.hooks import TwoWayTracker
from sparsegrad_lab.per_sample.moves import BATCH_NORM, Axis, Where

STRAY = (
    "a weight is used outside any rule: by a custom autograd.Function, or through a reference "
    "or a view kept outside its module"
)
HOOKED = "a weight has a gradient hook, which would have to see each sample's gradient"


class Unsupported(RuntimeError):
    """No rule covers this use of a weight. The three functions then take their fallback."""

    def __str__(self) -> str:
        return f"{self.args[0]}. per_sample_grads takes a slower route that handles this"


def batch_norm_error(where: str) -> ValueError:
    return ValueError(
        f"{where} normalises over the batch, so one sample's gradient depends on the others. Use "
        "GroupNorm or LayerNorm instead, or give it running statistics and call .eval() on it"
    )


def refuse_batch_norm(model: nn.Module) -> None:
    checks.module("model", model)
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
            raise batch_norm_error(f"Batch norm {name!r} ({type(module).__name__})")


def refuse_own_products(name: str, module: nn.Module) -> None:
    if isinstance(module, OwnProducts):
        raise Unsupported(f"there is no per-sample rule for {type(module).__name__} {name!r}")


def refuse_hooks(parameters: Iterable[Tensor]) -> None:
    if any(gradient_hooks(parameter)[0] for parameter in parameters):
        raise Unsupported(HOOKED)


def refuse_second_expansion(parameter: nn.Parameter, expanded: type) -> None:
    if isinstance(parameter, expanded):
        raise ValueError("the model is already expanded: batch sizes and reductions cannot mix")


def refuse_lazy(parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ValueError("model has a lazy layer with no weights yet; call it once beforehand")


def refuse_other_batch(x: Tensor, batch_size: int, batch_dim: int) -> None:
    raise ValueError(
        f"batch_size={batch_size} does not match dimension {batch_dim} of the model's input, of "
        f"shape {tuple(x.shape)}{'' if x.dim() else ' (0-dimensional)'}"
    )


def refuse_call(op: Any, args: Any, expanded: type) -> None:
    """What a wrapper cannot do in its weight's place."""
    if assigns_data(op, op.__name__) and isinstance(args[0], expanded):
        raise Unsupported("the forward pass assigns to a weight's .data")
    if op is Tensor.register_hook:
        raise Unsupported(HOOKED)
    if op in (torch.autograd.grad, torch.autograd.backward):
        raise Unsupported(f"autograd.{op.__name__} is asked for an expanded weight's own gradient")


def refuse_without_rule(op: Any, result: Any) -> None:
    """Reading a weight's shape, say, does no harm. A result that needs a gradient does."""
    if any(tensor.grad_fn is not None for tensor in tensors_in([result])):
        raise Unsupported(f"there is no per-sample rule for a weight in {op_name(op)}")


def refuse_odd_weight(op: Any, made: Tensor) -> None:
    if made.layout != torch.strided or made.is_nested or made.is_complex():
        raise Unsupported(f"{op_name(op)} makes a weight that is sparse, nested or complex")


def refuse_own_loss(_: Tensor) -> None:
    raise Unsupported(
        "the model's own loss is one number for the whole batch; compute one for each sample from "
        "its other outputs"
    )


def refuse_odd_call(name: str, x: Any, given: dict[str, Any], expanded: type, session: Any) -> None:
    """A rule needs a real, dense batch x, and every trainable argument expanded by one session."""
    if not isinstance(x, Tensor) or isinstance(x, expanded) or x.dim() == 0:
        kind = "0-dimensional" if type(x) is Tensor else f"a {type(x).__name__}"
        raise Unsupported(f"the input of {name} must be a batch of samples, but is {kind}")
    for key, value in given.items():
        if isinstance(value, expanded):
            if vars(value)["session"] is not session:
                raise Unsupported(f"{name} mixes weights of two contexts, and so their reductions")
        elif isinstance(value, Tensor) and value.requires_grad:
            raise Unsupported(f"{name} has a trainable plain {key} beside expanded weights")
    if x.is_complex() or given.get("max_norm") or x.layout != torch.strided:
        raise Unsupported(f"the rule for {name} covers no max_norm, complex or sparse input")


def refuse_mixed(where: Where, what: str) -> Axis:
    """The batch's axis, if each sample still has a part of its own."""
    if where == BATCH_NORM:
        raise batch_norm_error("Batch norm in training mode")
    if isinstance(where, str):
        raise Unsupported(f"{what} comes after {where}, which may mix samples")
    if where is None:
        raise Unsupported(f"{what} is the same for all samples")
    return where


def refuse_odd_batch(name: str, x: Tensor, axis: Axis, size: int, given: dict[str, Any]) -> None:
    if name == "batch_norm" and axis.dim == 1:
        raise Unsupported("batch_norm takes the samples for its channels")
    bias = given.get("bias") if name == "linear" else None
    if bias is not None and bias.shape != given["weight"].shape[:-1]:
        raise Unsupported("the rule for linear needs a bias with one entry for each output")
    if given.get("scale_grad_by_freq") and x.shape[axis.dim] != size:
        raise Unsupported("scale_grad_by_freq counts words in a batch that is merged with time")


def refuse_in_backward(name: str, tracker: TwoWayTracker, g: Tensor, x: Any) -> None:
    if tracker.in_forward:
        raise Unsupported("the forward pass calls backward itself")
    if why := tracker.mixed(g):
        raise Unsupported(
            f"the gradient of {name} comes through a hook or a custom Function, after {why}, "
            "which may mix samples"
        )
    if x is not None and isinstance(where := tracker.where(x), str):
        refuse_mixed(where, f"the input of {name}, as saved-tensor hooks gave it back,")


class SecondOrder(torch.autograd.Function):
    """Marks a gradient that went past a weight. Rules cannot see its dependence on that weight."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, anchor: Tensor) -> Tensor:
        ctx.anchor = anchor.grad_fn
        return g.view_as(g)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        if will_run(ctx.anchor):
            raise Unsupported("the loss depends on a gradient, as a gradient penalty does")
        return g, None
