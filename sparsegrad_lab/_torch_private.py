"""Every private torch name we use, so that a new torch release has one file to break."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch._C._autograd import _profiler_enabled as profiler_is_running
from torch._C._profiler import RecordScope, _EventType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

__all__ = ["profiler_is_running", "tree_flatten", "tree_map", "tree_unflatten"]  # and those below

unwrapped = torch._C.DisableTorchFunctionSubclass  # inside, subclasses intercept nothing
without_autocast = torch._C._DisableAutocast
transform_is_active = torch._C._are_functorch_transforms_active  # vmap, grad and their like
outside_transforms = torch._C._DisableFuncTorch
will_run = torch._C._will_engine_execute_node  # does this backward pass need the node?
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph  # during backward

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of every kind
PARAMETERS, BUFFERS = "_parameters", "_buffers"  # the attributes in which a module keeps those
FORWARDS = "forward", "_conv_forward"  # a subclass that overrides one computes in its own way


def members(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children. `named_children` would skip a repeated one."""
    return module._modules


class CustomState(nn.Module):
    """A layer with a say in how it is saved, loaded and moved. Each hook is given torch's part."""

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        """Add to a state dict that already has the parameters and buffers."""

    def _on_load(
        self, load: Callable[[], None], state: dict[str, Any], prefix: str, errors: list[str]
    ) -> None:
        """`state` is this layer's own copy. `load_state_dict` raises what is put in `errors`."""
        load()

    def _on_convert(self, convert: Callable[[], object]) -> None:
        """For `to`, `half` and their like."""
        convert()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._on_save(destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        load = partial(super()._load_from_state_dict, state_dict, prefix, *args)
        self._on_load(load, state_dict, prefix, args[-1])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._on_convert(partial(super()._apply, fn, recurse))
        return self


class CustomConvolution:
    """Ahead of a convolution class, sends it to `_convolve(plain, input, weight, bias, pads)`.

    `plain()` is torch's result, and `pads` is (left, right) for each dimension from the last.
    """

    def _conv_forward(self: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any) -> Any:
        plain = partial(super()._conv_forward, input, weight, bias)  # type: ignore[misc]
        return self._convolve(plain, input, weight, bias, self._reversed_padding_repeated_twice)


class OpWatcher(TorchDispatchMode):
    """Its `__torch_dispatch__` sees every primitive op, below autograd and autocast."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard against the compiler costs more than most watchers do

    def __init_subclass__(cls) -> None:
        """So tell the compiler once, instead of at every op, to keep out of the watcher."""
        super().__init_subclass__()
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)


class Op(NamedTuple):
    name: str
    start: int  # nanoseconds
    end: int
    sequence: int  # links a forward op to its backward node; -1 with grad mode off
    is_backward: bool


class Allocation(NamedTuple):
    start: int
    address: int
    bytes: int  # negative for a release
    device: torch.device


def profiler_events(profile: Any) -> Iterator[tuple[Op | Allocation, tuple[Op, ...]]]:
    """Each event of a finished profile, with the ops it ran inside, outermost first.

    The public event list has no addresses, so it cannot pair an allocation with its release.
    """
    pending: list[tuple[Any, tuple[Op, ...]]]
    pending = [(root, ()) for root in profile.kineto_results.experimental_event_tree()]
    while pending:
        node, parents = pending.pop()
        fields = node.extra_fields
        if node.tag == _EventType.Allocation:
            yield (
                Allocation(node.start_time_ns, fields.ptr, fields.alloc_size, fields.device),
                parents,
            )
        elif node.tag == _EventType.TorchOp:
            is_backward = fields.scope == RecordScope.BACKWARD_FUNCTION or node.name.startswith(
                "autograd::engine::evaluate_function"
            )
            op = Op(
                node.name, node.start_time_ns, node.end_time_ns, fields.sequence_number, is_backward
            )
            yield op, parents
            parents = (*parents, op)
        pending.extend((child, parents) for child in node.children)


def library_path() -> str:
    """torch's compiled core, through which the libraries that it links can be reached."""
    return str(torch._C.__file__)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    """Goes up with every in-place change. Inference tensors cannot be changed, and have none."""
    return 0 if tensor.is_inference() else tensor._version


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """`detach()` that shares the version counter even inside an `OpWatcher`."""
    key = torch._C.DispatchKey.ADInplaceOrView
    with torch._C._SetExcludeDispatchKeyGuard(key, False):
        return tensor.detach()


@cache
def _arguments_written(op: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results, in order."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, torch._C.TensorBase):  # Tensor's own test is several times slower
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def declared_writes(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that this call changes in place, going by the op's schema."""
    places = _arguments_written(op)
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def backward_pass() -> int | None:
    """A number for the backward pass that is running, if one is."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_this_pass(callback: Callable[[], Any]) -> None:
    """The running backward pass holds `callback`, and lets go of it even if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_ddp() -> bool:
    """Is this a forward pass of DistributedDataParallel?"""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


def saves_are_hooked() -> bool:
    """Whether saved-tensor hooks are on, as they are inside a checkpoint."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is None or top(False) is not None


def leaf_subclass(cls: type, values: torch.Tensor) -> Any:
    """A leaf of this class that shares `values` and requires a gradient, as nn.Parameter does."""
    return torch.Tensor._make_subclass(cls, values, True)
