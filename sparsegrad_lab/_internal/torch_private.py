"""Every private torch name that we use, so that a new torch release has one file to break.

A name is here only if torch's public API cannot do its job, or not within the time of one op.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from traceback import clear_frames, walk_stack
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn
from torch._C._autograd import _profiler_enabled as profiler_is_running
from torch._C._profiler import RecordScope, _EventType, _TensorMetadata
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import tree_map

# These, and all that is defined below.
__all__ = ["FakeTensor", "dispatch_modes", "function_modes", "profiler_is_running", "tree_map"]

Function = TypeVar("Function", bound=Callable[..., Any])


# Tensors and ops

OpOverload = torch._ops.OpOverload  # the type of a primitive op, such as aten.add.Tensor
_NO_TENSORS = {int, float, bool, type(None)}
_plain_kinds: dict[int, bool] = {}  # by a tensor's dispatch keys, which decide it


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    """Returns a count that goes up with every in-place change. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor.detach()`, which shares the version counter even in a dispatch mode."""
    key = torch._C.DispatchKey.ADInplaceOrView
    with torch._C._SetExcludeDispatchKeyGuard(key, False):
        return tensor.detach()


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's values lie in a storage, where its strides say."""
    if (keys := torch._C._dispatch_keys(tensor).raw_repr()) not in _plain_kinds:
        _plain_kinds[keys] = (
            type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
            and torch._C._has_storage(tensor)
            and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
        )
    return _plain_kinds[keys]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns a sparse tensor's values and indices, and None for any other tensor."""
    if tensor.is_sparse:
        return tensor._values(), tensor._indices()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.col_indices()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.values(), tensor.row_indices()
    return None


def hollow_subclass(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """Returns a tensor of this class with the shape, strides and dtype of `like`, and no memory."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), dtype=like.dtype, device=device)


def leaf_subclass(cls: type, values: torch.Tensor) -> Any:
    """Returns a leaf of this class that shares `values` and requires a gradient."""
    return torch.Tensor._make_subclass(cls, values, True)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the tensors among an op's arguments or results, in order."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, torch._C.TensorBase):  # Tensor's own test is several times slower
            found.append(value)
        elif type(value) in _NO_TENSORS:
            continue
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def overloads_of(func: object) -> list[OpOverload]:
    """Returns the primitive ops that a function of `torch.ops` stands for. Others have none."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return [getattr(func, name) for name in func.overloads()]
    return [func] if isinstance(func, torch._ops.OpOverload) else []


def unwrap_op(op: OpOverload) -> tuple[Callable[..., Any], bool]:
    """Returns the op without the Python around it, and whether it may write to an argument."""
    return op._op, op._schema.is_mutable


@cache
def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def declared_writes(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    """Returns the tensors that this call changes in place, going by the op's schema."""
    places = _arguments_written(op)
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


@cache
def _arguments_written(op: OpOverload) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


# Fake tensors, which have no values

NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
FAKE_LOGGER = fake_tensor.log  # It prints a traceback for each error that a fake op raises.


def fake_mode() -> Any:
    """Returns a dispatch mode in which every op takes and makes fake tensors."""
    return fake_tensor.FakeTensorMode()


# Optimizers


def step_hooks(optimizer: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the tables of the hooks that run before and after the optimizer's step."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def step_is_watched(optimizer: Any) -> bool:
    """Returns whether a scheduler or a hook is told of each step."""
    everywhere = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return "step" in vars(optimizer) or any((*step_hooks(optimizer), *everywhere))


@contextmanager
def without_step_hooks(optimizer: Any, pre_only: bool = False) -> Iterator[None]:
    """Inside, the optimizer's own hooks do not run."""
    with ExitStack() as stack:
        for table in step_hooks(optimizer)[: 2 - pre_only]:
            stack.callback(table.update, table.copy())
            table.clear()
        yield


# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of every kind
PARAMETERS, BUFFERS = "_parameters", "_buffers"  # the attributes in which a module keeps those
FORWARDS = "forward", "_conv_forward"  # a subclass that overrides one computes in its own way
GLOBAL_HOOKS: tuple[dict[int, Any], ...] = (  # the tables of hooks around every module
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_hooks_with_kwargs,
)


def members(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of children. `named_children` would skip a repeated one."""
    return module._modules


class CustomState(nn.Module):
    """A layer that takes part in how it is saved, loaded and moved, through three methods.

    Torch's public hooks for state dicts live on the instance. They would be pickled with it, and a
    layer that `sparsify` converts, or an earlier release stored, would not have them.
    """

    def _on_save(self, state: dict[str, Any], prefix: str) -> Any:
        """Adds to a state dict that already has the parameters and buffers.

        What it returns needs no key. It goes into the metadata, and is `_on_load`'s `note`.
        """

    def _on_load(
        self,
        load: Callable[[], None],
        state: dict[str, Any],
        prefix: str,
        errors: list[str],
        note: Any = None,
    ) -> None:
        """Loads from `state`, which is this layer's own copy. `load()` does torch's part.

        `load_state_dict` raises what is put in `errors`.
        """
        load()

    def _on_convert(self, convert: Callable[[], object]) -> None:
        """Runs for `to`, `half` and their like. `convert()` does torch's part."""
        convert()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if note := self._on_save(destination, prefix):
            getattr(destination, "_metadata", {}).get(prefix[:-1], {})["note"] = note

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        load = partial(super()._load_from_state_dict, state_dict, prefix, *args)
        self._on_load(load, state_dict, prefix, args[-1], args[0].get("note"))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._on_convert(partial(super()._apply, fn, recurse))
        return self


class CustomConvolution:
    """A mixin that sends a convolution layer to `_convolve(plain, input, weight, bias, pads)`.

    `plain()` is torch's result, and `pads` is (left, right) for each dimension from the last.
    """

    def _conv_forward(self: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any) -> Any:
        plain = partial(super()._conv_forward, input, weight, bias)  # type: ignore[misc]
        return self._convolve(plain, input, weight, bias, self._reversed_padding_repeated_twice)


def parametrization_cache() -> list[dict[Any, Any]]:
    """Returns the globals that `parametrize.cached` works by, if it is on."""
    parametrize = nn.utils.parametrize
    return [parametrize._cache, vars(parametrize)] if parametrize._cache_enabled else []


def lazy_hook(module: Any, action: Callable[[], None]) -> tuple[Any, int, Callable[..., None]]:
    """Returns the table and key of the hook that makes a lazy module's weights, and a new hook.

    The new hook calls `action` in its place.
    """
    handle = module._initialize_hook

    def once(*_: Any) -> None:
        action()
        handle.remove()

    return module._forward_pre_hooks, handle.id, once


class Replicated:
    """A mixin that is shown each copy that `nn.DataParallel` makes of it, by `_on_replica`."""

    __slots__ = ()

    def _replicate_for_data_parallel(self: Any) -> Any:
        return self._on_replica(super()._replicate_for_data_parallel())  # type: ignore[misc]


def inside_ddp() -> bool:
    """Returns whether this is a forward pass of DistributedDataParallel."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


# Modes, which intercept calls of torch functions or primitive ops

without_subclasses = torch._C.DisableTorchFunctionSubclass  # inside, subclasses intercept nothing
without_function_modes = torch._C.DisableTorchFunction  # nor do function modes
without_dispatch_modes = torch._C._DisableTorchDispatch  # nor do dispatch modes
without_autocast = torch._C._DisableAutocast
transform_is_active = torch._C._are_functorch_transforms_active  # vmap, grad and their like
outside_transforms = torch._C._DisableFuncTorch


class FunctionMode(TorchFunctionMode):
    """A mode that sees every call of a torch function from Python, and that Ctrl+C cannot break.

    Torch takes a mode off for a moment each time that it calls one. After an interrupt in that
    moment, a plain mode would fail to exit, or would come back when the traceback is collected.
    """

    def __enter__(self) -> Self:
        self.modes_below = len(function_modes())
        return super().__enter__()

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            clear_frames(traceback)  # which lets torch finish putting the mode back
        if len(function_modes()) > self.modes_below:
            super().__exit__(kind, error, traceback)


class TransparentMode(FunctionMode):
    """A function mode that must not change results, so a checkpoint takes it off where it would.

    In evaluation, torch may run a transformer layer as one fused op, which treats padding in
    another way. It does not take that path under any function mode.
    """


class DispatchMode(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` sees every primitive op, below autograd and autocast."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard against the compiler costs more than most modes do

    def __init_subclass__(cls) -> None:
        """Tells the compiler once, instead of at every op, to keep out of the mode."""
        super().__init_subclass__()
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)


# In a hook of a backward node, this turns a mode on. Autograd takes it off when the node is done.
enter_for_this_node = torch._C._push_on_torch_dispatch_stack


@contextmanager
def only_modes(stays: Callable[[object], bool]) -> Iterator[None]:
    """Inside, the dispatch modes for which `stays` is true are on, and all others are off."""
    with torch.utils._python_dispatch._disable_current_modes() as modes, ExitStack() as stack:
        for mode in filter(stays, reversed(modes)):
            stack.enter_context(mode)  # type: ignore[arg-type]
        yield


def is_the_only_mode(mode: DispatchMode) -> bool:
    """Returns whether this dispatch mode is on, and no other is."""
    return torch._C._len_torch_dispatch_stack() == 1 and torch._C._get_dispatch_stack_at(0) is mode


@cache
def without_override_check(function: FunctionType) -> Callable[..., Any]:
    """Returns a copy of a Python function of torch's that does not hand itself to a subclass.

    Its body runs instead, and the subclass sees each call that the body makes.
    """
    checks = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


# Autograd

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_OP_WRAPPERS = "torch._ops", "torch._compile", "torch._dynamo.eval_frame"
will_run = torch._C._will_engine_execute_node  # does this backward pass need the node?
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph  # during backward
next_node_number = torch._C._autograd._get_sequence_nr  # autograd numbers each thread's nodes


def backward_seen_by_modes() -> Callable[..., None]:
    """Returns `torch.autograd.backward`, in a form that function modes see. Torch 2.6's is not."""
    backward: Any = torch.autograd.backward
    is_seen = "handle_torch_function" in backward.__code__.co_names
    return backward if is_seen else wrap_torch_function(lambda roots, *_, **__: [roots])(backward)


def backward_pass() -> int | None:
    """Returns a number for the backward pass that is running, if one is."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_this_pass(callback: Callable[[], Any]) -> None:
    """Calls `callback` when the running backward pass ends. One that fails just lets go of it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def innermost_pack_hook() -> object:
    """Returns the saved-tensor hook that is on, or None. Torch tells from 2.8 on."""
    return _top_hooks and (_top_hooks(False) or [None])[0]


def saves_are_hooked() -> bool:
    """Returns whether saved-tensor hooks may be on, as they are inside a checkpoint."""
    return _top_hooks is None or innermost_pack_hook() is not None


def replays_run_to_the_end() -> bool:
    """Returns whether we are inside torch's `set_checkpoint_early_stop(False)`."""
    return torch.utils.checkpoint._enable_checkpoint_early_stop is False


def in_dual_level() -> bool:
    """Returns whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def node_number(node: Any) -> int:
    """Returns the node's number. Backward runs the highest first, and a leaf's is the highest."""
    return int(node._sequence_nr())


def result_bytes(node: Any, number: int) -> int:
    """Returns the size of one result of the op whose backward step this node is."""
    result = node._input_metadata[number]
    return 0 if result.is_nested_tensor else math.prod(result.shape) * result.dtype.itemsize


@cache
def saved_names(kind: type) -> list[str]:
    """Returns the names of the tensors that nodes of this class save."""
    return [
        name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")
    ]


def saved_by(node: Any) -> list[torch.Tensor]:
    """Returns the tensors that a node holds, without unpacking any. Torch 2.6 shows none."""
    found = (getattr(node, f"_raw_saved_{name}") for name in saved_names(node.__class__))
    each = (x for value in found for x in (value if type(value) is tuple else [value]))
    return tensors_in(getattr(x, "data", None) for x in each)


def constant_factor(node: Any) -> torch.Tensor | None:
    """Returns the factor, if this node's op has multiplied by one float32 number in a tensor."""
    if node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    factor = node._saved_other
    return factor if factor.dtype == torch.float32 and factor.numel() == 1 else None


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    """Returns two tables: the hooks that see a gradient, and those that run after `.grad`."""
    with without_function_modes():
        return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def has_hooks(*registers: Callable[..., Any]) -> bool:
    """Returns whether any of these methods of nodes has added a hook. A new one joins its table."""
    with ExitStack() as stack:
        return any(len(stack.enter_context(add(id)).hooks_dict_ref()) > 1 for add in registers)


def hooks_registered() -> int:
    """Returns a count that goes up whenever a hook is registered on a tensor, node or module."""
    return torch.utils.hooks.RemovableHandle.next_id


def roots_of_backward() -> list[Any]:
    """Returns the nodes at which the running backward pass began. A GPU's has its own thread."""
    others = [
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    ]
    for top in (sys._getframe(1), *others):
        for frame, _ in walk_stack(top):
            if frame.f_code.co_name == "_engine_run_backward":
                return [getattr(output, "grad_fn", None) for output in frame.f_locals["t_outputs"]]
    return []


def called_from_python() -> bool:
    """Returns whether the op that `__torch_dispatch__` sees in backward comes from Python code.

    Such code is a hook or a custom Function. Torch's own formulas are C++, so the only frames
    between their ops and autograd's engine are those of dispatch modes. A function mode cannot tell
    this instead: torch takes it off for backward, and it does not see TorchScript or extensions.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_name == "__torch_dispatch__"
        or frame.f_globals.get("__name__") in _OP_WRAPPERS
    ):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name != "_engine_run_backward"


# The compiler

_eager: dict[object, Any] = {}  # for each `without_compiler` that is open, the stance to go back to
_eager_lock = threading.RLock()


def uncompiled(function: Function) -> Function:
    """Returns what `torch.compiler.disable` would, but without importing the slow compiler."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call  # type: ignore[return-value]


@contextmanager
def without_compiler() -> Iterator[None]:
    """Inside, compiled functions run as they were written, in all threads.

    The public `set_stance` imports the compiler, and may not be called from a compiled function.
    """
    frames, key = sys.modules.get("torch._dynamo.eval_frame"), object()
    if frames is None or not hasattr(frames, "_stance"):
        yield
        return
    try:
        with _eager_lock:
            _eager[key] = next(iter(_eager.values()), frames._stance)
            vars(frames)["_stance"] = frames.DynamoStance("force_eager")
        yield
    finally:
        with _eager_lock:
            if [*_eager] == [key]:
                vars(frames)["_stance"] = _eager[key]
            _eager.pop(key, None)


# The profiler

# The profiler records the release of GPU memory only inside an op. So a step runs inside this one.
ROOT_OP = "sparsegrad_lab.root"


class TensorInfo(NamedTuple):
    """How a tensor looked, without the tensor."""

    device: torch.device
    address: int  # of its storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Op(NamedTuple):
    """One op that the profiler saw."""

    name: str
    start: int  # nanoseconds
    end: int
    sequence: int  # links a forward op to its backward node; -1 with grad mode off
    is_backward: bool
    inputs: tuple[TensorInfo, ...] = ()  # if the profile recorded shapes


class Allocation(NamedTuple):
    """One allocation or release that the profiler saw."""

    start: int
    address: int
    bytes: int  # negative for a release
    device: torch.device


def profiler_events(profile: Any) -> Iterator[tuple[Op | Allocation, tuple[Op, ...]]]:
    """Yields each event of a finished profile, with the ops it ran inside, outermost first.

    The public event list has no addresses, so it cannot pair an allocation with its release.
    """
    pending: list[tuple[Any, tuple[Op, ...]]]
    pending = [(root, ()) for root in profile.kineto_results.experimental_event_tree()]
    while pending:
        node, parents = pending.pop()
        fields = node.extra_fields
        if node.tag == _EventType.Allocation:
            start = node.start_time_ns
            yield Allocation(start, fields.ptr, fields.alloc_size, fields.device), parents
        elif node.tag == _EventType.TorchOp and node.name != ROOT_OP:
            is_backward = fields.scope == RecordScope.BACKWARD_FUNCTION or node.name.startswith(
                "autograd::engine::evaluate_function"
            )
            inputs = tuple(_tensors_among(fields.inputs)) if profile.record_shapes else ()
            times = node.start_time_ns, node.end_time_ns
            op = Op(node.name, *times, fields.sequence_number, is_backward, inputs)
            yield op, parents
            parents = (*parents, op)
        pending.extend((child, parents) for child in node.children)


def _tensors_among(inputs: list[Any]) -> Iterator[TensorInfo]:
    for each in inputs:
        if isinstance(each, list):
            yield from _tensors_among(each)
        elif type(each) is _TensorMetadata and (address := each.storage_data_ptr):
            yield TensorInfo(
                each.device, address, tuple(each.sizes), tuple(each.strides), each.dtype
            )


# Devices and libraries


def started_gpus() -> list[torch.device]:
    """Returns the GPUs that are in use. Touching any other would start it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    core: Any = torch._C
    return [torch.device("cuda", i) for i in range(count) if core._cuda_hasPrimaryContext(i)]


def default_generators() -> list[torch.Generator]:
    """Returns each device's random generator. A GPU that has not been started has none yet."""
    apple = [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []
    gpus = *torch.cuda.default_generators, *torch.xpu.default_generators
    return [torch.default_generator, *gpus, *apple]


def runs_on_onednn(x: torch.Tensor, weight: torch.Tensor, options: Sequence[Any]) -> bool:
    """Returns whether oneDNN would run a convolution. The options go from its stride to groups."""
    name = torch._C._select_conv_backend(x, weight, None, *options).name
    return not name.startswith(("Slow", "Nnpack"))  # oneDNN's transposed one has no name.


def multiplies_bfloat16(device: torch.device) -> bool:
    """Returns False for a CPU on which torch's bfloat16 products are ten times slower or worse."""
    has_onednn = torch.backends.mkldnn.is_available()
    return device.type != "cpu" or (has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    """Returns `F.linear` by oneDNN. The public way converts each tensor, and loses the gain."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def library_path() -> str:
    """Returns the path of torch's compiled core, through which its libraries can be reached."""
    return str(torch._C.__file__)
