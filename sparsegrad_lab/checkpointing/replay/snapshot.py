"""What a forward pass depended on, so that its replay can be the same and change nothing.

A function's result can depend on more than its arguments, and it can change more than its result.
So a `Watcher` follows the forward pass, and puts aside in a `Snapshot` what a replay will need:

    if the function                          the snapshot has
    is given an object, or calls a module    what they hold: a cache, a mode, hooks
    draws random numbers                     the states of the generators
    writes to an external tensor             the old values: batch norm's statistics, spectral
                                             norm's vectors, the input of an in-place ReLU
    only reads an external tensor            its version, so that a later change is an error

An *external* tensor is one that existed before the function was called. A replay is handed copies
of the old values, so the model is updated only once.

The watcher is a torch function mode. It sees calls from Python, such as `F.linear`, and tells from
their names what they write to. A dispatch mode would see the primitive ops inside them, which is
surer, but that alone adds 15% to a small step.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import ObjectSnapshot, StandIn, rebuild
from sparsegrad_lab._internal.ops import Args, Kwargs, read_by_call, storage_of, written_by_call
from sparsegrad_lab._internal.state import (
    gradients_set_aside,
    random_state,
    replaced,
    scratch_buffers,
    set_random_state,
)
from sparsegrad_lab.checkpointing.replay.contexts import Contexts


def require_unchanged(tensor: Tensor, seen: int) -> Tensor:
    """Returns the tensor, and raises if it was changed in place since its version was `seen`.

    Autograd makes this check itself, but not for what passes through saved-tensor hooks.
    """
    if private.version(tensor) == seen:
        return tensor
    raise RuntimeError(
        f"A tensor of shape {tuple(tensor.shape)} needed for gradient computation has been "
        "modified by an inplace operation since the forward pass, so a replay would give a wrong "
        "gradient. Call backward before changing it (before optimizer.step(), say), or clone it."
    )


def writable_copy(values: Tensor, requires_grad: bool) -> Tensor:
    """Returns a copy that is not a leaf, since autograd forbids in-place ops on those."""
    with torch.enable_grad():
        return values.detach().requires_grad_(requires_grad).clone()


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view, made under no_grad, of a weight that has changed since
        return True


class External(StandIn):
    """What is known about a tensor that existed before the forward pass.

    Most, such as weights, are only referred to weakly, and a replay finds them where they are. An
    argument, or an activation that a module has kept, is *held*: the snapshot keeps its values,
    and gives a replay a new tensor with those.
    """

    was_read = was_overwritten = False  # by the forward pass
    is_held = False  # this stays True when `release_arguments` hands the values on
    held: Tensor | None = None  # the tensor, for as long as the snapshot itself keeps it
    old_values: Tensor | None = None  # a copy from before the forward pass wrote to it
    tangent: Tensor | None = None  # in forward-mode differentiation
    attributes: dict[str, object] | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.original = weakref.ref(tensor)  # calling it gives the tensor, or None if it is gone
        self.version = private.version(tensor)
        self.requires_grad, self.is_leaf = tensor.requires_grad, _is_leaf(tensor)

    def hold(self, tensor: Tensor) -> None:
        self.is_held, self.held, self.attributes = True, tensor, dict(vars(tensor))
        if (tangent := forward_ad.unpack_dual(tensor).tangent) is not None:
            self.tangent = tangent.detach().requires_grad_(tangent.requires_grad)

    def values(self, with_graph: bool) -> Tensor:
        """Returns the values that a held tensor had when the forward pass began."""
        if self.old_values is not None:
            return self.old_values
        assert self.held is not None
        if self.was_read:
            return self.held if with_graph and self.tangent is None else self.held.detach()
        # It only came along in some object. `.data` has a version of its own, so it may change.
        with private.without_function_modes():
            return self.held.data

    def for_replay(self, values: Tensor) -> Tensor:
        """Returns a tensor with these values that is like the original in all else."""
        if self.was_overwritten:
            tensor = values.clone() if self.is_leaf else writable_copy(values, self.requires_grad)
        else:
            tensor = values if values.requires_grad else values.detach()
        tensor.requires_grad_(self.requires_grad or tensor.requires_grad)
        if self.tangent is not None:
            tensor = forward_ad.make_dual(tensor, self.tangent)
        vars(tensor).update(self.attributes or ())
        return tensor


class Snapshot:
    """The state that one call of a function began with.

    The forward pass runs inside `capture`, and each replay inside `restored`. In between, the
    arguments are kept by whoever took them with `release_arguments`.
    """

    def __init__(self) -> None:
        self.external: dict[int, External] = {}  # by the tensor's id
        self.arguments: list[External] = []
        self.activations: list[External] = []  # results of earlier work, which a module has kept
        self.objects, self.contexts, self.random = ObjectSnapshot(), Contexts(), random_state()
        self.called: set[str] = set()  # names of torch functions, and of attributes as in ".data"
        self.scripted: list[nn.Module] = []  # TorchScript modules, which cannot be watched

    @contextmanager
    def capture(
        self, function: Callable[..., object], args: Args = (), kwargs: Kwargs | None = None
    ) -> Iterator["Watcher"]:
        """Records what the call of `function` that is made inside depends on."""
        kwargs, watcher = kwargs or {}, Watcher(self)
        self.objects.on_tensor = self._hold_activation
        try:
            with private.without_function_modes():
                self.call = self.objects.record_arguments((args, kwargs), self._hold_argument)
                for each in (function, *private.parametrization_cache()):
                    self.objects.record_callable(each)
                for value in (*args, *kwargs.values()):
                    if isinstance(value, Tensor):  # it may be read where the watcher cannot see
                        self.add(value).was_read = True
            with watcher, _module_hooks(watcher):
                yield watcher
        finally:
            self.objects.finish()

    def find(self, tensor: Tensor) -> External | None:
        """Returns the entry of an external tensor. An id alone may be that of a dead tensor."""
        external = self.external.get(id(tensor))
        return external if external is not None and external.original() is tensor else None

    def add(self, tensor: Tensor) -> External:
        """Returns the entry of an external tensor, and makes one if there is none."""
        if (external := self.find(tensor)) is None:
            external = self.external[id(tensor)] = External(tensor)
        return external

    def _hold(self, tensor: Tensor, among: list[External]) -> External:
        # A tensor that is met twice stays one tensor. Attention, for one, tests `query is key`.
        if not (external := self.add(tensor)).is_held:
            external.hold(tensor)
            among.append(external)
        return external

    def _hold_argument(self, tensor: Tensor) -> Tensor | External:
        """Returns the argument's entry. A weight or an inference tensor is passed on as it is."""
        is_weight = type(tensor) is not Tensor and tensor.requires_grad and tensor.is_leaf
        if is_weight or isinstance(tensor, nn.Parameter) or tensor.is_inference():
            return tensor
        return self._hold(tensor, self.arguments)

    def _hold_activation(self, tensor: Tensor) -> Tensor | External:
        """Returns a leaf as it is. Other tensors are held, or they would keep their graph alive."""
        return tensor if _is_leaf(tensor) else self._hold(tensor, self.activations)

    def copy_before_writing(self, target: Tensor) -> None:
        """Puts aside the values of every external tensor that shares the target's memory."""
        storage = storage_of(target)
        for external in self.external.values():
            tensor = None if external.was_overwritten else external.original()
            if tensor is not None and storage_of(tensor) is storage:
                external.was_overwritten, external.old_values = True, tensor.detach().clone()

    def missed_a_write(self) -> bool:
        """Returns whether an argument was changed by something that the watcher could not see."""
        return any(
            private.version(each.held) != each.version
            for each in self.arguments
            if each.held is not None and each.was_read and not each.was_overwritten
        )

    def may_change_saved_tensors(self) -> bool:
        """Returns whether the function may write to a tensor after saving it, unknown to autograd.

        That can happen through `.data`, and when RReLU draws its noise.
        """
        return not self.called.isdisjoint((".data", "rrelu", "rrelu_"))

    def argument_values(self) -> list[Tensor]:
        """Returns the tensors among the arguments, with the values that they had at first.

        A function that takes gradients may need to know how they depend on each other, so then
        they keep their graph.
        """
        return [each.values(with_graph="grad" in self.called) for each in self.arguments]

    def release_arguments(self) -> list[Tensor]:
        """Returns `argument_values()`, and from then on keeps none of them."""
        for each in self.activations:
            each.held = each.values(with_graph="grad" in self.called)
        values = self.argument_values()
        for each in self.arguments:
            each.held = each.old_values = None
        self.external = {key: e for key, e in self.external.items() if e.original() is not None}
        return values

    def roll_back(self) -> None:
        """Undoes, for good, what the forward pass did to tensors and generators."""
        set_random_state(self.random)
        for each in self.external.values():
            if each.old_values is not None and (tensor := each.original()) is not None:
                if tensor.shape == each.old_values.shape:
                    tensor.data.copy_(each.old_values)
                else:
                    tensor.data = each.old_values

    @contextmanager
    def restored(
        self, arguments: Sequence[Tensor]
    ) -> Iterator[tuple[Args, Kwargs, dict[int, Tensor]]]:
        """Inside, all that was recorded is as it was at first, and no change outlasts the block.

        It gives the args and kwargs for a replay, and the copies that stand for the tensors that
        the function writes to, by the id of the original.
        """
        with self.contexts.restored(), ExitStack() as stack:
            copies: dict[int, Tensor] = {}
            for external, values in self._prepare_tensors(arguments, stack).items():
                stack.callback(setattr, external, "tensor", None)
                external.tensor = external.for_replay(values)
                if external.was_overwritten and (original := external.original()) is not None:
                    copies[id(original)] = external.tensor
            stack.enter_context(self.objects.restored())
            stack.callback(set_random_state, random_state(*self.random))
            set_random_state(self.random)
            args, kwargs = rebuild(self.call)
            for module in self.scripted:
                stack.enter_context(scratch_buffers(module))
            if "backward" in self.called:  # which must not add to a `.grad` twice
                tensors = (each.original() for each in self.external.values())
                leaves = [tensor for tensor in tensors if tensor is not None and tensor.is_leaf]
                stack.enter_context(gradients_set_aside(leaves))
            if copies:
                stack.enter_context(_UseCopies(copies))
                stack.enter_context(_module_hooks())
            yield args, kwargs, copies

    def _prepare_tensors(self, args: Sequence[Tensor], stack: ExitStack) -> dict[External, Tensor]:
        """Returns the first values of each tensor that a replay is given a stand-in for.

        Raises if any other tensor that the forward pass read has been changed since. A weight that
        has only been frozen or thawed gets its old `requires_grad` back, until `stack` ends.
        """
        values = dict(zip(self.arguments, args, strict=False))
        for each in self.activations:
            values[each] = each.values(with_graph=True)
            if each.held is not None and each.was_read and not each.was_overwritten:
                require_unchanged(each.held, each.version)
        with private.without_function_modes():
            for each in self.external.values():
                if not each.is_held and (tensor := each.original()) is not None:
                    if each.old_values is not None:
                        values[each] = each.old_values
                    else:
                        require_unchanged(tensor, each.version)
                        if tensor.requires_grad != each.requires_grad and tensor.is_leaf:
                            stack.callback(tensor.requires_grad_, tensor.requires_grad)
                            tensor.requires_grad_(each.requires_grad)
        return values


def _takes_the_fused_path(module: nn.Module) -> bool:
    """Returns whether torch may run this module as one fused op, if no function mode is on."""
    may_be_fused = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
    return (
        isinstance(module, may_be_fused)
        and not module.training
        and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
    )


@contextmanager
def _module_hooks(watcher: "Watcher | None" = None) -> Iterator[None]:
    """Tells the watcher of each module that this thread calls, and keeps the fused path open."""
    thread = threading.get_ident()
    taken_off: list[tuple[nn.Module, private.TransparentMode]] = []

    def before(module: nn.Module, inputs: Args) -> None:
        if threading.get_ident() != thread:
            return
        if watcher is not None:
            watcher.enter_module(module, inputs)
        for mode in private.function_modes()[::-1] if _takes_the_fused_path(module) else ():
            if not isinstance(mode, private.TransparentMode):
                break
            taken_off.append((module, mode))
            mode.__exit__(None, None, None)

    def after(module: nn.Module, inputs: Args, output: object) -> None:
        if threading.get_ident() != thread:
            return
        while taken_off and taken_off[-1][0] is module:
            taken_off.pop()[1].__enter__()
        if watcher is not None:
            watcher.leave_module(module)

    try:
        with register_module_forward_pre_hook(before), register_module_forward_hook(after):
            yield
    finally:
        while taken_off:  # an error has passed over `after`
            taken_off.pop()[1].__enter__()


class Watcher(private.TransparentMode):
    """Sees each call of a module or of a torch function in a forward pass, and fills a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot, self.is_paused = snapshot, False
        # By id: each tensor that the forward pass has made, and the function that made it.
        self.made: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self.modules: list[nn.Module] = []  # those that are running, the outermost first
        self.op: str | None = None  # the torch function that is running
        self.operands: list[Tensor] = []  # and its tensors

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        snapshot, given = self.snapshot, (*args, *kwargs.values())
        name, operands = getattr(func, "__name__", "a function"), private.tensors_in(given)
        is_attribute = name in ("__get__", "__set__")
        snapshot.called.add(f".{func.__self__.__name__}" if is_attribute else name)

        # Before the call, put aside whatever it is about to change.
        if targets := written_by_call(func, name, args, kwargs):
            self._note_writes(targets)
        elif name in ("requires_grad_", "__set__"):
            self._note_reads(operands)
        for value in given:
            if type(value) is torch.Generator and value not in snapshot.random:
                snapshot.random = random_state(value) | snapshot.random

        self.op, self.operands = name, operands
        try:
            result = func(*args, **kwargs)
        finally:
            self.op, self.operands = None, []

        # A call that neither makes nor changes a tensor has only asked for a shape, or the like.
        if (results := private.tensors_in([result])) or targets:
            self._note_reads(read_by_call(name, operands))
            for tensor in results:
                if not self._was_made_here(tensor) and snapshot.find(tensor) is None:
                    self.made[id(tensor)] = weakref.ref(tensor), name
        elif name.startswith("register_") and operands and not self._was_made_here(operands[0]):
            for hooks in private.gradient_hooks(operands[0]):  # a replay must not add the hook too
                snapshot.objects.record_callable(hooks)
        return result

    def _was_made_here(self, tensor: Tensor) -> bool:
        return id(tensor) in self.made and self.made[id(tensor)][0]() is tensor

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._was_made_here(tensor):
                with private.without_function_modes():
                    if not nn.parameter.is_lazy(tensor):
                        self.snapshot.add(tensor).was_read = True

    def _note_writes(self, targets: list[Tensor]) -> None:
        self._note_reads(targets)
        with private.without_function_modes():
            for target in targets:
                self.snapshot.copy_before_writing(target)

    def may_be_a_workspace(self, saved: Tensor) -> bool:
        """Returns whether a saved tensor may be an op's own scratch space, with unwritten parts.

        It is not if it needs a gradient, if the op was handed it, if it is external, or if it was
        computed in the open for a custom autograd Function.
        """
        base = private.view_base(saved)
        if saved.requires_grad or self.snapshot.find(base) is not None:
            return False
        if self.op is not None:
            return not any(base is private.view_base(operand) for operand in self.operands)
        return not self._was_made_here(base) or "empty" in self.made[id(base)][1]

    def enter_module(self, module: nn.Module, inputs: Args) -> None:
        """Records a module before it runs."""
        if self.is_paused:
            return
        self.modules.append(module)
        with private.without_function_modes():
            self.snapshot.objects.record_module(module)
        if _takes_the_fused_path(module):  # its calls will not be seen, and it only reads
            self._note_reads([*private.tensors_in(inputs), *module.parameters()])
        elif isinstance(module, torch.jit.ScriptModule):  # nor will these, and it may write
            self.snapshot.scripted.append(module)
            self._note_writes(private.tensors_in(inputs))
        elif isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            self._record_after_initialization(module)

    def leave_module(self, module: nn.Module) -> None:
        """Notes that it has returned, and with it any inner module that raised an error."""
        if not self.is_paused and module in self.modules:
            while self.modules.pop() is not module:
                pass

    def _record_after_initialization(self, module: Any) -> None:
        """Records a lazy module again, once it has made its weights.

        A replay then finds the weights there, and only has to skip the random numbers they took.
        """
        initialize, objects = module.initialize_parameters, self.snapshot.objects

        def initialize_and_record(*args: object, **kwargs: object) -> None:
            vars(module).pop("initialize_parameters", None)
            with private.without_function_modes(), private.without_dispatch_modes():
                initialize(*args, **kwargs)
                state = random_state()
                with replaced(*private.lazy_hook(module, lambda: set_random_state(state))):
                    objects.record_again(module)

        module.initialize_parameters = initialize_and_record


class _UseCopies(private.TransparentMode):
    """Hands every torch function a copy in place of each tensor that a replay would write to."""

    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self.copies = copies  # by the id of the original

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = func(*self._with_copies(args), **self._with_copies(kwargs or {}))
        # After `count += 1`, the name `count` must still mean the original.
        return args[0] if args and result is self.copies.get(id(args[0]), self) else result

    def _with_copies(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._with_copies, value))
        if type(value) is dict:
            return {key: self._with_copies(item) for key, item in value.items()}
        return self.copies.get(id(value), value)
