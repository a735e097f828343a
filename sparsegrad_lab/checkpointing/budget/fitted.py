"""What `fit_budget` returns: the user's model under a second name, whose forward follows a plan.

The two objects share one `__dict__`, so they never disagree about a weight, a mode or a hook, even
one that is bound to the first. The second is of a subclass, which keeps the plan in a slot.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import uncompiled

Model = TypeVar("Model", bound=nn.Module)

OF_THE_PLAN = "schedule", "predicted_peak_bytes", "bounds", "example_shape"


def own(module: nn.Module) -> dict[str, Any]:
    """Returns what a fitted model does not share. A new instance, such as a slice, has nothing."""
    try:
        return object.__getattribute__(module, "_own")
    except AttributeError:
        object.__setattr__(module, "_own", {})
        return own(module)


def around_forward(stack: ExitStack, module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Until `stack` ends it, the module's forward is `wrapper(forward, *args, **kwargs)`."""
    forward, table = module.forward, own(module) if isinstance(module, Fitted) else vars(module)
    stack.enter_context(replaced(table, "forward", wraps(forward)(partial(wrapper, forward))))


class _Forward:
    """A method that can be assigned to, as accelerate does, without touching the given model."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        @uncompiled
        @wraps(plain)  # the Trainer reads its signature
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = own(model).get("inner") or MethodType(plain, model)
            if (plan := own(model).get("plan")) is None:
                return inner(*args, **kwargs)
            return plan.run(model, inner, *args, **kwargs)

        self.function = forward

    def __get__(self, model: Any, _: Any = None) -> Any:
        if model is None:
            return self.function
        return own(model).get("forward") or MethodType(self.function, model)

    def __set__(self, model: Any, forward: Any) -> None:
        own(model)["forward"] = forward

    def __delete__(self, model: Any) -> None:
        own(model).pop("forward", None)


class Fitted:
    __slots__ = ()
    unfitted: Any  # the model's class

    def __getattr__(self: Any, name: str) -> Any:
        """The model's own attributes come first: a diffusion model may have a `schedule`."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if (plan := own(self).get("plan")) is None or name not in ("plan", *OF_THE_PLAN):
                raise
        return plan if name == "plan" else getattr(plan, name)

    def extra_repr(self: Any) -> str:
        parts = super().extra_repr(), str(own(self).get("plan", ""))  # type: ignore[misc]
        return "\n".join(filter(None, parts))

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot import a class that was made on the spot."""
        rest = {key: value for key, value in own(self).items() if key not in ("model", "plan")}
        return fitted, (given(self), own(self).get("plan")), rest

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        own(self).update(state)

    def __copy__(self: Any) -> Any:
        return fitted(copy.copy(given(self)), own(self).get("plan"))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _, (model, plan), rest = self.__reduce_ex__(4)
        model = copy.deepcopy(model, memo)
        twin = memo.setdefault(id(self), fitted(model, plan))
        twin.__setstate__(copy.deepcopy(rest, memo))
        return twin


@cache
def fitted_class(base: Any) -> Any:
    """Returns a subclass with the same names, by which transformers saves and knows a model."""
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"__slots__": ("_own",), "forward": _Forward(base.forward), "unfitted": base}
    return type(base)(base.__name__, (Fitted, base), names | members)


def _sharing(cls: type, module: nn.Module) -> Any:
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def given(model: Model) -> Model:
    """Returns the model without its plan, if it has one."""
    if not isinstance(model, Fitted):
        return model
    return own(model)["model"] if "model" in own(model) else _sharing(model.unfitted, model)


def fitted(model: Any, plan: Any) -> Any:
    """Returns a second object for the same model, whose forward follows the plan."""
    twin = _sharing(fitted_class(model.__class__), model)
    own(twin).update(model=model, inner=vars(model).get("forward"))
    if plan is not None:
        own(twin)["plan"] = plan
    return twin
