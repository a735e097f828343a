"""Numbers that leave torch, as in `h / h.max().item()`.

Python keeps no record of where a number came from, so the batch cannot be followed through it. The
number may come back into the model with all the samples mixed in it. So may the outcome of
`if h.max() > 1`. A branch on integers, on masks or on `isnan` is let through, since models use
those to check their inputs and to skip needless work.
"""

from typing import Any

from torch import Tensor

from sparsegrad_lab._internal.state import WeakIdDict
from sparsegrad_lab._internal.torch_private import FunctionMode, backward_pass
from sparsegrad_lab.per_sample.hooks import TwoWayTracker
from sparsegrad_lab.per_sample.refusals import Unsupported

CONVERSIONS = "tolist", "numpy", "array", "dlpack"  # the tracker sees no primitive op for these
COMPARISONS = "lt", "le", "gt", "ge"


def _refuse(_: object = None) -> None:
    raise Unsupported(
        "a number that comes from the batch leaves torch before backward is over, as in "
        "x.max().item() or x.numpy(), and may mix samples"
    )


class EscapeWatcher(FunctionMode):
    """Refuses such a number at once inside the model, and outside it only if it can do harm."""

    def __init__(self, tracker: TwoWayTracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.has_escaped = False  # since the model was last called
        self.outcomes: WeakIdDict[bool] = WeakIdDict()  # of comparing real numbers

    def _escapes(self, x: Tensor) -> None:
        if self.tracker.where(x):
            if self.tracker.in_forward or backward_pass() is not None:
                _refuse()
            self.has_escaped |= x.is_floating_point()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tracker = getattr(func, "__name__", ""), self.tracker
        x = args[0] if args else None
        self.has_escaped &= not tracker.in_forward
        if name.strip("_") in CONVERSIONS or (
            name in ("__bool__", "item") and self.outcomes.get(x)
        ):
            self._escapes(args[0])
        tracker.on_item = None if name == "one_hot" else self._escapes  # it only checks a range
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            tracker.on_item = None
        if type(result) is not Tensor or not isinstance(x, Tensor):
            return result
        if name.strip("_") in COMPARISONS:
            self.outcomes[result] = x.requires_grad or (x.is_floating_point() and not x.dim())
        elif name in ("any", "all") and self.outcomes.get(x):
            self.outcomes[result] = True
        # A loss that is only printed does no harm. One that is computed afterwards may use it.
        is_late = self.has_escaped and result.requires_grad and result is not x
        if is_late and result.dim() and tracker.where(result):
            result.register_hook(_refuse)
        return result
