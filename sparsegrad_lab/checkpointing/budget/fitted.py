"""What `fit_budget` returns: the user's model under a second name, whose calls follow a plan.

The two objects share one `__dict__`, so they never disagree about a weight, a mode or a hook, even
one that is bound to the first. The second is of a subclass, which keeps the plan in a slot.

A training loop may call a module inside the model, as Lightning's `self.net(x)` does. So a module
that leads to the plan's blocks is handed out under a second name too, as a `Part`.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import nn

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab.checkpointing.budget.follower import Follower, saves_belong_to_another
from sparsegrad_lab.checkpointing.budget.plans import Plan

OF_THE_PLAN = "schedule", "predicted_peak_bytes", "bounds", "example_shape"


def own(module: Any) -> dict[str, Any]:
    """Returns what a second name does not share. A new instance, such as a slice, has nothing."""
    try:
        return object.__getattribute__(module, "_own")
    except AttributeError:
        object.__setattr__(module, "_own", {})
        return own(module)


def plan_of(module: nn.Module) -> Plan | None:
    follower = own(module).get("follower") if isinstance(module, Fitted) else None
    return follower and follower.plan


def _handed_out(parent: Any, value: Any) -> Any:
    """Returns the value, or its `Part` if it is a child whose calls have to follow the plan."""
    follower = own(parent).get("follower")
    if not (follower and isinstance(value, nn.Module)) or follower.watch.in_forward:
        return value
    key = next((key for key, child in private.members(parent).items() if child is value), None)
    name = f"{own(parent).get('name', '')}.{key}".lstrip(".")
    # A replay must find what its forward pass found.
    may_be_replayed = private.backward_pass() is not None or saves_belong_to_another()
    if may_be_replayed or name not in follower.names:
        return value
    if given(own(parent).get(f".{key}", parent)) is not value:
        own(parent)[f".{key}"] = _second_name(Part, value, follower=follower, name=name)
    return own(parent)[f".{key}"]


@private.uncompiled
def _run(module: nn.Module, twin: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns the result of `call`, which runs `module`, under the twin's plan if it has one."""
    if (follower := own(twin).get("follower")) is None:
        return call(*args, **kwargs)
    return follower.run(own(twin).get("name", ""), module, call, args, kwargs)


class Part:
    """A module inside a fitted model. It equals the module itself, and is copied as that."""

    __slots__ = ()

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Inside a wrapper it may be called by the model itself. A replay has to do the same.
        if (follower := own(self).get("follower")) and private.backward_pass() is None:
            own(self)["is_inner"] = follower.watch.in_forward
        if own(self).get("is_inner"):
            return given(self)(*args, **kwargs)
        return _run(given(self), self, given(self), args, kwargs)

    def __getattr__(self: Any, name: str) -> Any:
        return _handed_out(self, getattr(given(self), name))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        setattr(given(self), name, given(value) if isinstance(value, Part) else value)

    __class__ = property(lambda self: type(given(self)))  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return vars(self) is getattr(other, "__dict__", None)

    def __hash__(self) -> int:
        return object.__hash__(own(self).get("model", self))

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return given(self).__reduce_ex__(protocol)


class _Forward:
    """A method that can be assigned to, as accelerate does, without touching the given model."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        @wraps(plain)
        def forward(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
            model = given(twin)
            return _run(model, twin, lambda *a, **k: model.forward(*a, **k), args, kwargs)

        # The Trainer reads the signature. accelerate would follow `__wrapped__` past the plan.
        vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))
        self.function = forward

    def __get__(self, model: Any, _: Any = None) -> Any:
        if model is None:
            return self.function
        return own(model).get("forward") or MethodType(self.function, model)

    def __set__(self, model: Any, forward: Any) -> None:
        own(model)["forward"] = forward

    def __delete__(self, model: Any) -> None:
        own(model).pop("forward", None)


class Fitted(private.Replicated):
    __slots__ = ()
    unfitted: Any  # the model's class
    own_attributes = staticmethod(own)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """This covers the model's hooks, and a forward that a trainer has put in place of ours."""
        return _run(self, self, super().__call__, args, kwargs)  # type: ignore[misc]

    def __getattr__(self: Any, name: str) -> Any:
        """The model's own attributes come first: a diffusion model may have a `schedule`."""
        try:
            return _handed_out(self, super().__getattr__(name))  # type: ignore[misc]
        except AttributeError:
            if (plan := plan_of(self)) is None or name not in ("plan", *OF_THE_PLAN):
                raise
        return plan if name == "plan" else getattr(plan, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, given(value) if isinstance(value, Part) else value)

    def extra_repr(self: Any) -> str:
        return "\n".join(filter(None, (super().extra_repr(), str(plan_of(self) or ""))))  # type: ignore[misc]

    def _on_replica(self: Any, replica: Any) -> Any:
        twin = fitted(given(replica), plan_of(self))
        if plan_of(self):  # Each device has its own watch, but the user is told only once.
            ours, theirs = own(self)["follower"].watch, own(twin)["follower"].watch
            theirs.told, theirs.excess = ours.told, ours.excess
        return twin

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot import a class that was made on the spot."""
        return fitted, (given(self), plan_of(self)), {"forward": own(self).get("forward")}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        own(self).update(state)

    def __copy__(self: Any) -> Any:
        return fitted(copy.copy(given(self)), plan_of(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo.setdefault(id(self), fitted(copy.deepcopy(given(self), memo), plan_of(self)))
        twin.forward = copy.deepcopy(own(self).get("forward"), memo)
        return twin


def _giving_layers_as_they_are(getter: Callable[..., Any]) -> Callable[..., Any]:
    """peft looks for the result of `get_output_embeddings` among `modules()`, by identity."""

    @wraps(getter)
    def get(*args: Any, **kwargs: Any) -> Any:
        found: Any = getter(*args, **kwargs)
        is_a_layer = isinstance(found, Part) and not private.members(given(found))
        return given(found) if is_a_layer else found

    return get


@cache
def subclass(mixin: type, base: Any) -> Any:
    """Returns a subclass with the same names, by which transformers saves and knows a model."""
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": ("_own",), "unfitted": base}
    if mixin is Fitted:
        members["forward"] = _Forward(base.forward)
    for name in {name for name in dir(base) if name.startswith("get_")} - {"get_extra_state"}:
        if inspect.isfunction(getter := inspect.getattr_static(base, name)):
            members[name] = _giving_layers_as_they_are(getter)
    if hasattr(base, "__getitem__"):
        members["__getitem__"] = lambda self, key: _handed_out(self, base.__getitem__(self, key))
    if hasattr(base, "__iter__"):
        members["__iter__"] = lambda self: (_handed_out(self, each) for each in base.__iter__(self))
    if issubclass(base, nn.ModuleDict):
        members["values"] = lambda self: [self[key] for key in self]
        members["items"] = lambda self: [(key, self[key]) for key in self]
    return type(base)(base.__name__, (mixin, base), members)


def _sharing(cls: type, module: Any) -> Any:
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _second_name(mixin: type, model: Any, **unshared: object) -> Any:
    if isinstance(model, Part | Fitted):  # It has a plan of its own.
        return model
    own(twin := _sharing(subclass(mixin, model.__class__), model)).update(unshared, model=model)
    return twin


def given(model: Any) -> Any:
    """Returns the model without its plan, if it has one."""
    if not isinstance(model, Part | Fitted):
        return model
    return own(model)["model"] if "model" in own(model) else _sharing(model.unfitted, model)


def fitted(model: Any, plan: Plan | None) -> Any:
    """Returns a second object for the same model, whose calls follow the plan."""
    return _second_name(Fitted, model, follower=plan and Follower(model, plan))
