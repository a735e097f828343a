"""Running a step once under the profiler, with notes on what its memory is for.

The allocator knows the address and size of every block but not its purpose. Hooks know the
purpose (this layer is running, this tensor was saved, that one is optimizer state) but miss
checkpoints' random state, replays and scratch space. So each hook leaves a `Note` and a marker
in the profile, which puts both on one clock. Hooks keep addresses only: holding a tensor would
change what is being measured.
"""

import gc
import os
import re
import sys
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab._internal.torch_private import (
    AROUND_MODULES,
    AROUND_UPDATES,
    EVEN_AFTER_AN_ERROR,
    Allocation,
    Op,
    TensorInfo,
    has_plain_memory,
    profiler_events,
    profiler_is_running,
    started_gpus,
    tensors_in,
    view_base,
    without_dispatch_modes,
    without_function_modes,
)

UNMETERED = {"mps"}  # devices whose allocator tells the profiler nothing
# Torch has one profiler, and JupyterLab runs widgets in a thread.
_one_at_a_time = threading.RLock()
_MARKER = "sparsegrad_lab.note."
_PROFILER_NOISE = re.compile(
    rb"^(USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d .* \w+\.cpp:\d+\]"
    rb"|Memory block of unknown size was allocated"
)


class Place(NamedTuple):
    """From here on, the step is in this layer ("" for none) or in the optimizer."""

    layer: str
    updating: bool = False


class Sighting(NamedTuple):
    """A tensor seen in a role: "saved", or a kind of the timeline."""

    role: str
    layer: str
    device: torch.device
    address: int
    storage_bytes: int
    view: tuple[int, int]  # the offset and bytes of the part of the storage it covers
    storage: weakref.ref[Any]
    tensor: TensorInfo | None  # if the step is being described


Note = Place | Sighting | TensorInfo
Event = tuple[Op | Allocation | Note, tuple[Op, ...]]  # with the ops it happened inside


def check_metered(tensor: Tensor) -> None:
    if tensor.device.type in UNMETERED:
        raise ValueError(
            f"memory cannot be measured on device {str(tensor.device)!r}, whose allocator reports "
            "nothing to torch's profiler; use a copy of the model and the batch on the CPU"
        )


def _glimpse(tensor: Tensor) -> TensorInfo | None:
    with (
        without_function_modes()
    ):  # a checkpoint's watcher would take these questions for part of the step
        if not has_plain_memory(tensor):
            return None
        address = tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
        return TensorInfo(
            tensor.device, address, tuple(tensor.shape), tensor.stride(), tensor.dtype
        )


class _Notebook:
    def __init__(self, describe: bool) -> None:
        self.describe = describe
        self.notes: list[Note] = []
        self.names: dict[nn.Module, str] = {}
        self.owners: dict[int, str] = {}  # id of a parameter -> its layer
        self.roots: Counter[str] = Counter()
        self.stack = [""]

    def write(self, note: Note) -> None:
        # A marker is an op, which a verifying checkpoint would look for again in its replay.
        with (
            without_dispatch_modes(),
            torch.profiler.record_function(f"{_MARKER}{len(self.notes)}"),
        ):
            self.notes.append(note)

    def see(self, role: str, layer: str, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
                continue
            check_metered(tensor)
            try:
                storage = tensor.untyped_storage()
                view = (int(tensor.storage_offset()), tensor.numel() * tensor.element_size())
                where = (tensor.device, storage.data_ptr(), storage.nbytes(), view)
            except RuntimeError:  # sparse tensors and torch.func's wrappers have no storage
                continue
            seen = _glimpse(tensor) if self.describe else None
            self.write(Sighting(role, layer, *where, weakref.ref(storage), seen))

    def see_parameters(self, layer: str, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            owner = self.owners.setdefault(id(parameter), layer)
            self.see("parameters", owner, [parameter])
            self.see("gradients", owner, [parameter.grad if parameter.is_leaf else None])

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if module not in self.names:  # an outermost module: name everything inside it
            root = type(module).__name__
            self.roots[root] += 1
            again = self.roots[root] > 1
            root += f" {self.roots[root]}" if again else ""
            for name, inner in module.named_modules(prefix=root if again else ""):
                layer = self.names.setdefault(inner, name or root)
                self.see_parameters(layer, inner.parameters(recurse=False))
                self.see("parameters", layer, inner.buffers(recurse=False))
        self.stack.append(self.names[module])
        self.write(Place(self.stack[-1]))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.describe:  # the profiler tells only of inputs, and no op may ever take this one
            for seen in filter(None, map(_glimpse, tensors_in([output]))):
                self.write(seen)
        if len(self.stack) > 1:  # `enter` may have raised
            self.stack.pop()
        self.write(Place(self.stack[-1]))

    def pack(self, tensor: Tensor) -> Tensor:
        role = "parameters" if isinstance(view_base(tensor), nn.Parameter) else "saved"
        self.see(role, self.stack[-1], [tensor])
        return tensor.detach()  # the tensor itself would tie a cycle with its grad_fn

    def before_update(self, *_: Any) -> None:
        self.write(Place("", updating=True))

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            self.see_parameters("", group["params"])
        for parameter, state in optimizer.state.items():
            if isinstance(state, dict):
                self.see("optimizer state", self.owners.get(id(parameter), ""), state.values())
        self.write(Place(self.stack[-1]))


def trace(step: Callable[[], object], *, describe: bool = False) -> tuple[list[Event], bool]:
    """Run `step`, and return its ops, allocations and notes in order of time.

    With `describe`, notes tell the shapes of their tensors, and ops their inputs if that can be
    done without changing the step's memory. The second result says whether they do.
    """
    if profiler_is_running():
        raise RuntimeError("measure uses torch's profiler, so call it outside any other profiler")
    with _one_at_a_time, ExitStack() as stack:
        # The collector runs at no fixed moment, so it would give one step several peaks. It also
        # doubles the time of reading the events.
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        watch_saves = True
        try:
            events = _trace(step, _Notebook(describe), watch_saves=True, inputs=describe)
            if events is not None:
                return events, describe
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            watch_saves = False  # torch.func refuses to run under those hooks
        return _trace(step, _Notebook(describe), watch_saves=watch_saves, inputs=False) or [], False


def _warm_up() -> None:
    """cuBLAS takes a workspace at each thread's first product, and keeps it for good."""
    for device in started_gpus():
        with torch.enable_grad():
            x = torch.ones(8, 8, device=device, requires_grad=True)
            torch.autograd.grad(torch.addmm(x[0], x, x).sum(), x)


def _in_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
    """Global hooks hear every thread. The profiler is on in ours, and in autograd's helpers."""
    return lambda *args: hook(*args) if profiler_is_running() else None


def _trace(
    step: Callable[[], object], book: _Notebook, *, watch_saves: bool, inputs: bool
) -> list[Event] | None:
    """None if recording the ops' inputs kept some memory from being released."""
    _warm_up()
    with ExitStack() as stack:
        _hold_profiler_noise(stack)
        hooks: Any = book.enter, book.leave, book.before_update, book.after_update
        for table, hook in zip(AROUND_MODULES + AROUND_UPDATES, hooks, strict=True):
            stack.enter_context(replaced(table, id(book), _in_this_thread(hook)))
        stack.enter_context(
            replaced(EVEN_AFTER_AN_ERROR, id(book), True)
        )  # a checkpoint ends its replay by raising
        if watch_saves:
            stack.enter_context(saved_tensors_hooks(book.pack, lambda tensor: tensor))
        profile = _start_profile(stack, inputs=inputs)
        step()

    events: list[Event] = []
    for event, parents in sorted(profiler_events(profile), key=lambda pair: pair[0].start):
        if isinstance(event, Op) and event.name.startswith(_MARKER):
            events.append((book.notes[int(event.name.removeprefix(_MARKER))], parents))
        else:
            events.append((event, parents))
    return None if inputs and _held_memory(profile) else events


def _start_profile(stack: ExitStack, *, inputs: bool = False) -> Any:
    profile = torch.autograd.profiler.profile(profile_memory=True, record_shapes=inputs)
    stack.callback(lambda: profiler_is_running() and profile.__exit__(None, None, None))
    profile.__enter__()
    return profile


def _held_memory(profile: Any) -> bool:
    """Discard a finished profile, and see whether that releases a block.

    It has a weak reference to each input. That frees a plain tensor's memory in time, but not the
    tensors inside another: inside vmap's wrappers, or a compressed sparse matrix.
    """
    with ExitStack() as stack:
        _hold_profiler_noise(stack)
        witness = _start_profile(stack)
        profile.kineto_results = None
    return any(isinstance(event, Allocation) for event, _ in profiler_events(witness))


def _hold_profiler_noise(stack: ExitStack) -> None:
    """The profiler logs from C++, past sys.stderr. Hold that stream, then pass the rest on."""
    if sys.platform == "win32":  # where Python cannot write to a console that was redirected
        return
    sys.stderr.flush()
    held, real = tempfile.TemporaryFile(), os.fdopen(os.dup(2), "wb")  # noqa: SIM115

    def pass_on() -> None:
        if not real.closed:
            sys.stderr.flush()
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(line for line in held if not _PROFILER_NOISE.search(line))
            real.close()
        held.close()

    stack.callback(pass_on)
    os.dup2(held.fileno(), 2)
