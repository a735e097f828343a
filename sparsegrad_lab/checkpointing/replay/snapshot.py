"""What one run of a function depended on, so that a second can be the same and change nothing.

A function's result can depend on more than its arguments, and it can change more than its result.
So the first run is followed by a `watcher`, and whatever a replay will need is put aside:

    it is given an object, or calls a module   what they hold: a cache, a mode, hooks (`_objects`)
    it draws random numbers                    the generators' states
    it writes to a tensor from outside         the old values: batch norm's statistics, spectral
                                               norm's vectors, the input of an in-place ReLU
    it only reads such a tensor                its version, so that a later change is an error

A replay works on copies of the old values, so the model is updated once.

Watching a first run call by call, to fill its `Snapshot`.

We watch calls from Python, such as `F.linear`, and go by their names to tell what they write to.
Watching the primitive ops inside them would be surer, but that alone adds 15% to a small step.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.lazy import LazyModuleMixin

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import Objects, StandIn, thaw
from sparsegrad_lab._internal.ops import read_by_call, storage_of, written_by_call
from sparsegrad_lab._internal.state import random_state, replaced, set_random_state
from sparsegrad_lab._internal.torch_private import tensors_in, version, without_function_modes
from sparsegrad_lab.checkpointing.replay.contexts import (
    Interceptor,
    Redirect,
    Surroundings,
    around_modules,
    takes_a_fast_path,
)


def unchanged(tensor: Tensor, seen: int) -> Tensor:
    """Autograd's own check, which it skips for whatever passes through saved-tensor hooks."""
    if version(tensor) == seen:
        return tensor
    raise RuntimeError(
        f"A tensor of shape {tuple(tensor.shape)} needed for gradient computation has been "
        "modified by an inplace operation since the forward pass, so a replay would give a wrong "
        "gradient. Call backward before changing it (before optimizer.step(), say), or clone it."
    )


def writable(values: Tensor, requires_grad: bool) -> Tensor:
    """A copy that is not a leaf, since autograd forbids in-place ops on those."""
    with torch.enable_grad():
        return values.detach().requires_grad_(requires_grad).clone()


class Outside(StandIn):
    """A tensor that was there before the run, as it was then."""

    old: Any = None  # its values, if the run wrote to it
    kept: Any = None  # if a replay is given a stand-in for it: its values, until `hand_over`
    tangent: Any = None  # in forward-mode differentiation
    attributes: Any = None
    read = overwritten = replaced = False

    def __init__(self, tensor: Tensor) -> None:
        self.original, self.version = weakref.ref(tensor), version(tensor)
        self.needs_grad, self.is_leaf = tensor.requires_grad, private.is_leaf(tensor)

    def values(self, with_graph: bool = False) -> Tensor:
        if self.overwritten:
            return self.old
        if with_graph and self.read and self.tangent is None:
            return self.kept
        if self.read:
            return self.kept.detach()
        with (
            without_function_modes()
        ):  # it only came along in some object, so its version does not matter
            return self.kept.data

    def make(self, values: Tensor) -> None:
        if self.overwritten:
            tensor = values.clone() if self.is_leaf else writable(values, self.needs_grad)
        else:
            tensor = values if values.requires_grad else values.detach()
        tensor.requires_grad_(self.needs_grad or tensor.requires_grad)
        if self.tangent is not None:
            tensor = forward_ad.make_dual(tensor, self.tangent)
        vars(tensor).update(self.attributes or ())
        self.tensor = tensor


class Snapshot:
    """`begin` with a call, `hand_over` its arguments to be kept, and `rewind` for a replay."""

    def __init__(self) -> None:
        self.outside: dict[int, Outside] = {}  # by the tensor's id
        self.arguments: list[Outside] = []
        self.results: list[Outside] = []  # of earlier work, which some module has kept
        self.objects, self.surroundings = Objects(), Surroundings()
        self.random = random_state()

    def begin(self, stack: ExitStack, function: Any, args: Any = (), kwargs: Any = None) -> None:
        kwargs = kwargs or {}
        self.objects.hold = self._hold_result
        stack.callback(self.objects.close)
        with without_function_modes():
            self.call = self.objects.note_arguments((args, kwargs), self._hold_argument)
            self.objects.note_callable(function)
            for cache in private.parametrization_cache():
                self.objects.note_callable(cache)
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor):  # even if it is only read out of our sight
                    self.see(value).read = True

    def find(self, tensor: Tensor) -> Outside | None:
        known = self.outside.get(id(tensor))
        return known if known is not None and known.original() is tensor else None

    def see(self, tensor: Tensor) -> Outside:
        if (known := self.find(tensor)) is None:
            known = self.outside[id(tensor)] = Outside(tensor)
        return known

    def _hold(self, tensor: Tensor, among: list[Outside]) -> Outside:
        """A tensor that is met twice stays one: attention, for one, tests `query is key`."""
        if not (known := self.see(tensor)).replaced:
            known.replaced, known.kept, known.attributes = True, tensor, dict(vars(tensor))
            if (tangent := forward_ad.unpack_dual(tensor).tangent) is not None:
                known.tangent = tangent.detach().requires_grad_(tangent.requires_grad)
            among.append(known)
        return known

    def _hold_argument(self, tensor: Tensor) -> Any:
        """A weight, expanded ones included, must reach the replay as itself."""
        is_special = type(tensor) is not Tensor and tensor.requires_grad and tensor.is_leaf
        if is_special or isinstance(tensor, nn.Parameter) or tensor.is_inference():
            return tensor
        return self._hold(tensor, self.arguments)

    def _hold_result(self, tensor: Tensor) -> Any:
        """A result kept from the last step must not keep that step's graph alive."""
        return tensor if private.is_leaf(tensor) else self._hold(tensor, self.results)

    def preserve(self, target: Tensor) -> None:
        """It is about to be written to, and with it every tensor on the same memory."""
        storage = storage_of(target)
        for known in self.outside.values():
            tensor = None if known.overwritten else known.original()
            if tensor is not None and storage_of(tensor) is storage:
                known.overwritten, known.old = True, tensor.detach().clone()

    def hand_over(self, with_graph: bool) -> list[Tensor]:
        """What the arguments held. From here on the snapshot keeps none of them.

        A function that takes gradients may need to know how its tensors depend on each other.
        """
        for known in self.results:
            known.kept = known.values(with_graph)
        values = [known.values(with_graph) for known in self.arguments]
        for known in self.arguments:
            known.kept = known.old = None
        self.outside = {key: k for key, k in self.outside.items() if k.original() is not None}
        return values

    def written_unseen(self) -> bool:
        return any(
            known.read and not known.overwritten and version(known.kept) != known.version
            for known in self.arguments
        )

    def roll_back(self) -> None:
        """Undo, for good, what the run did to tensors and generators."""
        set_random_state(self.random)
        for known in self.outside.values():
            if known.overwritten and (tensor := known.original()) is not None:
                if tensor.shape == known.old.shape:
                    tensor.data.copy_(known.old)
                else:
                    tensor.data = known.old

    def rewind(self, stack: ExitStack, arguments: list[Tensor]) -> tuple[Any, Any, Redirect]:
        """Set everything up as it was. Returns args, kwargs and the copies that are in use."""
        self.surroundings.restore(stack)
        given = dict(zip(self.arguments, arguments, strict=False))
        for known in self.results:
            given[known] = known.values(with_graph=True)
            if known.read and not known.overwritten:
                unchanged(known.kept, known.version)
        redirect = Redirect()
        for known in self.outside.values():
            if (tensor := known.original()) is not None and not known.replaced:
                if known.overwritten:
                    given[known] = known.old
                else:
                    self._check(stack, known, tensor)
        stack.callback(_let_go, [*given])
        for known, values in given.items():
            known.make(values)
            if known.overwritten and (tensor := known.original()) is not None:
                redirect.copies[id(tensor)] = known.tensor
        self.objects.visit(stack)
        stack.callback(set_random_state, random_state(*self.random))
        set_random_state(self.random)
        args, kwargs = thaw(self.call)
        return args, kwargs, redirect

    def leaves(self) -> list[Tensor]:
        tensors = (known.original() for known in self.outside.values())
        return [tensor for tensor in tensors if tensor is not None and tensor.is_leaf]

    def _check(self, stack: ExitStack, known: Outside, tensor: Tensor) -> None:
        with without_function_modes():
            unchanged(tensor, known.version)
            if tensor.requires_grad != known.needs_grad and tensor.is_leaf:  # frozen since, say
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(known.needs_grad)


def _let_go(stand_ins: list[Outside]) -> None:
    for known in stand_ins:
        known.tensor = None


def watch(
    stack: ExitStack, snapshot: Snapshot, function: Callable[..., Any], *call: Any
) -> "Watcher":
    """Until `stack` ends it. `call` is the function's args and kwargs, if a replay needs them."""
    snapshot.begin(stack, function, *call)
    watcher = Watcher(snapshot)
    stack.callback(setattr, watcher, "is_on", False)
    stack.enter_context(watcher)
    around_modules(stack, watcher.enter, watcher.leave)
    return watcher


class Watcher(Interceptor):
    """Sees each call of a module or of a torch function in the first run."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.is_on = True
        self.made: dict[int, tuple[weakref.ref[Tensor], str]] = {}  # each with its maker's name
        self.modules: list[nn.Module] = []  # those being called, outermost first
        self.scripted: list[nn.Module] = []
        self.names: set[str] = set()  # of all the functions called, and as ".data" of attributes
        self.op: str | None = None  # the one being called, and its tensors
        self.operands: list[Tensor] = []

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if not self.is_on:
            return
        self.modules.append(module)
        with without_function_modes():
            self.snapshot.objects.note_module(module)
        if takes_a_fast_path(module):  # with no watching
            self._see([*tensors_in(inputs), *module.parameters()])
        elif isinstance(module, torch.jit.ScriptModule):  # its calls cannot be seen
            self.scripted.append(module)
            self._before_writing(tensors_in(inputs))
        elif isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            self._skip_initialisation(module)

    def leave(self, module: nn.Module) -> None:
        if self.is_on and module in self.modules:
            while self.modules.pop() is not module:
                pass

    def _skip_initialisation(self, module: Any) -> None:
        """A replay finds the weights made, and only has to pass over their random numbers."""
        initialise, objects = module.initialize_parameters, self.snapshot.objects

        def once(*args: Any, **kwargs: Any) -> None:
            vars(module).pop("initialize_parameters", None)
            with without_function_modes(), private.without_dispatch_modes():
                initialise(*args, **kwargs)
                state = random_state()
                with ExitStack() as stack:
                    stack.enter_context(
                        replaced(*private.lazy_hook(module, lambda: set_random_state(state)))
                    )
                    objects.note_again(module)

        module.initialize_parameters = once

    def knows(self, memory: Tensor) -> bool:
        """Was it handed to this call, there before the run, or computed for a custom Function?"""
        given = (private.view_base(operand) for operand in self.operands)
        if any(memory is base for base in given) or self.snapshot.find(memory) is not None:
            return True
        return self.op is None and self._is_made(memory) and "empty" not in self.made[id(memory)][1]

    def _is_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self.made and self.made[id(tensor)][0]() is tensor

    def _see(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_made(tensor):
                with without_function_modes():
                    if not nn.parameter.is_lazy(tensor):
                        self.snapshot.see(tensor).read = True

    def _before_writing(self, targets: list[Tensor]) -> None:
        self._see(targets)
        with without_function_modes():
            for target in targets:
                self.snapshot.preserve(target)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        given, name = (*args, *kwargs.values()), getattr(func, "__name__", "a function")
        operands = tensors_in(given)
        if targets := written_by_call(func, name, args, kwargs):
            self._before_writing(targets)
        elif name in ("requires_grad_", "__set__"):
            self._see(operands)
        for value in given:
            if type(value) is torch.Generator and value not in self.snapshot.random:
                self.snapshot.random = random_state(value) | self.snapshot.random
        self.names.add(f".{func.__self__.__name__}" if name in ("__get__", "__set__") else name)
        self.op, self.operands = name, operands
        try:
            result = func(*args, **kwargs)
        finally:
            self.op, self.operands = None, []
        if (results := tensors_in([result])) or targets:  # and not just its shape, say
            self._see(read_by_call(name, operands))
            for tensor in results:
                if not self._is_made(tensor) and self.snapshot.find(tensor) is None:
                    self.made[id(tensor)] = weakref.ref(tensor), name
        elif name.startswith("register_") and operands and not self._is_made(operands[0]):
            for hooks in private.gradient_hooks(operands[0]):  # to which a replay must not add
                self.snapshot.objects.note_callable(hooks)
        return result
