"""The errors for a model on which the rules would give a wrong answer.

`Unsupported` sends the three public functions to their fallback, and stops `expand_weights`. Batch
norm in training mode is a ValueError everywhere, since under it no route has an answer.
"""

from collections.abc import Callable, Iterable
from typing import NoReturn

from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import BatchNorm
from sparsegrad_lab.per_sample.axes import MIXED_BY_BATCH_NORM, Axis, Location, Tracker

OUTSIDE_ANY_RULE = (
    "a weight is used where no per-sample rule can see it: by a custom autograd.Function, or "
    "through a reference or a view kept outside its module"
)
HOOKED_WEIGHT = "a weight has a gradient hook, which would have to see each sample's gradient"
INNER_BACKWARD = "the forward pass calls backward itself"
LEAVES_TORCH = (
    "a value computed from the batch is converted to Python or NumPy before backward ends, as in "
    "x.max().item() or x.numpy(), and may mix samples"
)


class Unsupported(RuntimeError):
    """The rules do not hold for this model, for the reason given."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}. Use per_sample_grads, which handles this by a slower route"


def refusing_hook(reason: str) -> Callable[..., NoReturn]:
    """Returns a hook for something that does no harm, unless backward comes to it."""

    def hook(*_: object) -> NoReturn:
        raise Unsupported(reason)

    return hook


def refuse_batch_norm(model: nn.Module) -> None:
    """Raises a ValueError if one of the model's layers uses the statistics of the batch."""
    checks.module("model", model)
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
            raise _batch_norm_error(f"Batch norm {name!r} ({type(module).__name__})")


def _batch_norm_error(layer: str) -> ValueError:
    return ValueError(
        f"{layer} normalises over the batch, so one sample's gradient depends on the others. Use "
        "GroupNorm or LayerNorm instead, or give it running statistics and call .eval() on it"
    )


def refuse_hooks(parameters: Iterable[Tensor]) -> None:
    if any(private.gradient_hooks(parameter)[0] for parameter in parameters):
        raise Unsupported(HOOKED_WEIGHT)


def require_axis(where: Location, what: str) -> Axis:
    """Returns a tensor's batch axis, or refuses if the samples have no parts of their own in it."""
    if where == MIXED_BY_BATCH_NORM:
        raise _batch_norm_error("Batch norm in training mode")
    if isinstance(where, str):
        raise Unsupported(f"{what} comes after {where}, which may mix samples")
    if where is None:
        raise Unsupported(f"{what} is the same for all samples")
    return where


class NumberGuard(private.FunctionMode):
    """Refuses a number from the batch that leaves torch, as in `h / h.max().item()`.

    Python keeps no record of where a number came from, so the batch cannot be followed through it.
    The number may come back into the model with all the samples mixed in it. So may the outcome of
    `if h.max() > 1`. A branch on integers, on masks or on `isnan` is let through, since models use
    those to check their inputs and to skip needless work.

    Outside the model, a number may only be on its way to a log. It is refused only if a tensor of
    the batch is computed afterwards, and backward goes through that tensor.
    """

    CONVERSIONS = "tolist", "numpy", "array", "dlpack"  # the tracker sees no primitive op for these
    COMPARISONS = "lt", "le", "gt", "ge"

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.has_left = False  # whether a real number has left since the model was last called
        self.compares_reals: WeakIdDict[bool] = WeakIdDict()  # for the results of comparisons

    def _on_leaving(self, x: Tensor) -> None:
        if self.tracker.locate(x):
            if self.tracker.in_forward or private.backward_pass() is not None:
                raise Unsupported(LEAVES_TORCH)
            self.has_left |= x.is_floating_point()

    def __torch_function__(
        self,
        op: Callable[..., object],
        types: Args,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        name, tracker = getattr(op, "__name__", ""), self.tracker
        x = args[0] if args else None
        self.has_left &= not tracker.in_forward
        is_branch = name in ("__bool__", "item") and self.compares_reals.get(x)
        if is_branch or name.strip("_") in self.CONVERSIONS:
            self._on_leaving(args[0])
        tracker.on_item = None if name == "one_hot" else self._on_leaving  # it only checks a range
        try:
            result = op(*args, **(kwargs or {}))
        finally:
            tracker.on_item = None
        if type(result) is not Tensor or not isinstance(x, Tensor):
            return result
        if name.strip("_") in self.COMPARISONS:
            self.compares_reals[result] = x.requires_grad or (x.is_floating_point() and not x.dim())
        elif name in ("any", "all") and self.compares_reals.get(x):
            self.compares_reals[result] = True
        may_use_number = self.has_left and result.requires_grad and result is not x
        if may_use_number and result.dim() and tracker.locate(result):
            result.register_hook(refusing_hook(LEAVES_TORCH))
        return result
