"""Running a step once under torch's profiler, with notes on what its memory is for.

The profiler records every op, and the address and size of every block that the allocator hands
out. It does not know a block's purpose. Hooks know the purpose (this layer is running, this tensor
was saved, that one is optimizer state), but they miss checkpoints' random state, replays and
scratch space. So we use both. Each hook writes a note, and leaves a marker with the note's number
in the profile. That puts notes, ops and allocations on one clock.

A note never holds a tensor, because that would change the memory that is being measured.
"""

import gc
import os
import re
import sys
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.autograd.profiler import profile, record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook as register_step_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as register_step_pre_hook

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.torch_private import Allocation, Op, TensorInfo, started_gpus

UNMETERED = {"mps"}  # devices whose allocator tells the profiler nothing
_PROFILER_LOCK = threading.RLock()  # torch has one profiler, and JupyterLab has several threads
_MARKER = "sparsegrad_lab.note."
_PROFILER_LOG_LINE = re.compile(
    rb"^(USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d .* \w+\.cpp:\d+\]"
    rb"|Memory block of unknown size was allocated"
)


class Place(NamedTuple):
    """A note that, from here on, the step is in this layer ("" for none) or in the optimizer."""

    layer: str
    updating: bool = False


class Sighting(NamedTuple):
    """A note that a hook saw a tensor, and knew what it is for."""

    role: str  # "saved", "output", "parameters", "gradients" or "optimizer state"
    layer: str
    device: torch.device
    address: int  # of its storage
    storage_bytes: int
    view: tuple[int, int]  # the offset and the bytes of the part of the storage that it covers
    storage: weakref.ref[torch.UntypedStorage]
    info: TensorInfo | None  # its shape and dtype, if those were asked for


Parents = tuple[Op, ...]  # the ops inside which something happened, outermost first
Event = tuple[Op | Allocation | Place | Sighting, Parents]


def trace(step: Callable[[], object], *, describe: bool = False) -> tuple[list[Event], bool]:
    """Runs `step`. Returns its events in order of time, and whether the ops have their inputs.

    With `describe`, the notes have their tensors' shapes, and the ops have their inputs. Two kinds
    of step are run a second time, without the inputs: one whose memory was changed by recording
    them, and one that uses `torch.func`, which refuses to run under saved-tensor hooks.
    """
    with ready_to_profile():
        watch_saves = True
        try:
            events, profiler = _Tracer(describe).run(step, watch_saves, record_inputs=describe)
            if not (describe and _kept_memory_alive(profiler)):
                return events, describe
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            watch_saves = False
        events, _ = _Tracer(describe).run(step, watch_saves, record_inputs=False)
        return events, False


@contextmanager
def ready_to_profile() -> Iterator[None]:
    """Inside, the profiler is free and quiet, and the same work takes the same memory.

    The garbage collector is paused, since it runs at no fixed moment and would give one step
    several peaks. It would also double the time that it takes to read the events.
    """
    if private.profiler_is_running():
        raise RuntimeError("measure uses torch's profiler, so call it outside any other profiler")
    with _PROFILER_LOCK, ExitStack() as stack, _profiler_log_hidden():
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        _warm_up_gpus()
        yield


def check_metered(tensor: Tensor) -> None:
    """Raises a ValueError if memory cannot be measured on the tensor's device."""
    if tensor.is_meta:
        raise ValueError(
            "memory cannot be measured on the meta device, whose tensors take none; "
            "sg.estimate(model, example) works out what the step would take"
        )
    if tensor.device.type in UNMETERED:
        raise ValueError(
            f"memory cannot be measured on device {str(tensor.device)!r}, whose allocator reports "
            "nothing to torch's profiler; use a copy of the model and the batch on the CPU"
        )


class _Tracer:
    """The hooks of one run of a step, and the notes that they have written."""

    def __init__(self, describe: bool) -> None:
        self.describe = describe
        self.notes: dict[str, Place | Sighting] = {}  # by the name of their marker
        self.names: dict[nn.Module, str] = {}
        self.layer_of_parameter: dict[int, str] = {}  # by the parameter's id
        self.models: Counter[str] = Counter()  # how many outermost modules each class has had
        self.running = [""]  # the layers that have been entered and not left, innermost last

    def run(
        self, step: Callable[[], object], watch_saves: bool, record_inputs: bool
    ) -> tuple[list[Event], profile]:
        """Runs `step` under the hooks and the profiler. Returns its events, and the profiler."""
        with (
            register_module_forward_pre_hook(_if_profiled(self.before_forward)),
            # A checkpoint ends its replay by raising, so this hook must run after an error too.
            register_module_forward_hook(_if_profiled(self.after_forward), always_call=True),
            register_step_pre_hook(_if_profiled(self.before_update)),
            register_step_post_hook(_if_profiled(self.after_update)),
            saved_tensors_hooks(self.on_save, lambda x: x) if watch_saves else nullcontext(),
            profile(profile_memory=True, record_shapes=record_inputs) as profiler,
            record_function(private.ROOT_OP),
        ):
            step()
        recorded = sorted(private.profiler_events(profiler), key=lambda pair: pair[0].start)
        events: list[Event] = [
            (self.notes.get(event.name, event) if isinstance(event, Op) else event, parents)
            for event, parents in recorded
        ]
        return events, profiler

    def before_forward(self, module: nn.Module, inputs: object) -> None:
        if module not in self.names:
            self.name_layers(module)
        self.running.append(self.names[module])
        self.write(Place(self.running[-1]))

    def after_forward(self, module: nn.Module, inputs: object, output: object) -> None:
        if self.describe:  # the profiler records only inputs, and no op may ever take this output
            self.note_tensors("output", self.running[-1], private.tensors_in([output]))
        if len(self.running) > 1:  # `before_forward` may have raised
            self.running.pop()
        self.write(Place(self.running[-1]))

    def before_update(self, *_: object) -> None:
        self.write(Place("", updating=True))

    def after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            self.note_parameters("", [parameter])
            if isinstance(state := optimizer.state.get(parameter), dict):
                layer = self.layer_of_parameter.get(id(parameter), "")
                self.note_tensors("optimizer state", layer, state.values())
        self.write(Place(self.running[-1]))

    def on_save(self, tensor: Tensor) -> Tensor:
        role = "parameters" if isinstance(private.view_base(tensor), nn.Parameter) else "saved"
        self.note_tensors(role, self.running[-1], [tensor])
        return tensor.detach()  # the tensor itself would form a cycle with its grad_fn

    def name_layers(self, model: nn.Module) -> None:
        """Names an outermost module and all inside it, and notes their parameters and buffers.

        The model is named after its class. A second "Net" is "Net 2", with layers like "Net 2.fc".
        """
        kind = type(model).__name__
        self.models[kind] += 1
        prefix = f"{kind} {self.models[kind]}" if self.models[kind] > 1 else ""
        for name, module in model.named_modules(prefix=prefix):
            layer = self.names.setdefault(module, name or kind)
            self.note_parameters(layer, module.parameters(recurse=False))
            self.note_tensors("parameters", layer, module.buffers(recurse=False))

    def note_parameters(self, layer: str, parameters: Iterable[Tensor]) -> None:
        """Notes each parameter and its gradient. A shared one stays with its first layer."""
        for parameter in parameters:
            owner = self.layer_of_parameter.setdefault(id(parameter), layer)
            self.note_tensors("parameters", owner, [parameter])
            self.note_tensors("gradients", owner, [parameter.grad if parameter.is_leaf else None])

    def note_tensors(self, role: str, layer: str, values: Iterable[object]) -> None:
        """Writes a `Sighting` for each value that is a tensor with a storage."""
        with private.without_function_modes():  # a checkpoint would take these calls for the step's
            for x in values:
                if not isinstance(x, Tensor) or nn.parameter.is_lazy(x):
                    continue
                check_metered(x)
                try:
                    storage, info = x.untyped_storage(), None
                    view = int(x.storage_offset()), x.numel() * x.element_size()
                    address, size = storage.data_ptr(), storage.nbytes()
                except RuntimeError:  # sparse tensors and torch.func's wrappers have no storage
                    continue
                if self.describe and private.has_plain_memory(x):
                    info = TensorInfo(x.device, address, tuple(x.shape), x.stride(), x.dtype)
                reference = weakref.ref(storage)
                self.write(Sighting(role, layer, x.device, address, size, view, reference, info))

    def write(self, note: Place | Sighting) -> None:
        """Keeps the note, and leaves its marker in the profile."""
        marker = f"{_MARKER}{len(self.notes)}"
        # A marker is an op, which a verifying checkpoint would look for again in its replay.
        with private.without_dispatch_modes(), record_function(marker):
            self.notes[marker] = note


def _if_profiled(hook: Callable[..., None]) -> Callable[..., None]:
    """Returns a hook that ignores other threads than the step's and those of its backward pass."""
    return lambda *args: hook(*args) if private.profiler_is_running() else None


def _kept_memory_alive(profiler: profile) -> bool:
    """Discards a finished profile, and returns whether that released any memory.

    A profile has a weak reference to each input. That lets a plain tensor's memory go in time, but
    not that of a tensor inside another one, such as vmap's wrapper or a compressed sparse matrix.
    """
    with profile(profile_memory=True) as observer, record_function(private.ROOT_OP):
        profiler.kineto_results = None
    return any(isinstance(event, Allocation) for event, _ in private.profiler_events(observer))


def _warm_up_gpus() -> None:
    """Runs a small product, because cuBLAS takes a workspace at each thread's first, for good."""
    for device in started_gpus():
        with torch.enable_grad():
            x = torch.ones(8, 8, device=device, requires_grad=True)
            torch.autograd.grad(torch.addmm(x[0], x, x).sum(), x)


@contextmanager
def _profiler_log_hidden() -> Iterator[None]:
    """Holds standard error back, and then passes on all of it but the profiler's own lines.

    The profiler logs from C++, past `sys.stderr`, so it is file descriptor 2 that is redirected.
    """
    if sys.platform == "win32":  # where Python cannot write to a console that was redirected
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _PROFILER_LOG_LINE.search(line))
