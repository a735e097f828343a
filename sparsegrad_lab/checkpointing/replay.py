"""Running a function a second time, exactly as it ran the first, and without side effects.

A function's result can depend on more than its arguments, and it can change more than its result.
The first run is watched op by op, and whatever a replay will need is put aside:

    it calls a module                    the module's attributes (its mode, say)
    it draws random numbers              the generator's state
    it writes to a tensor it was given   the old values: batch norm's statistics, spectral norm's
                                         vectors, the input of an in-place ReLU
    it only reads such a tensor          its version, so that a later change is an error

A replay works on copies of those old values, so the model is updated once.
"""

import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsegrad_lab._ops import facts, storage_of, written
from sparsegrad_lab._state import attributes_of, attributes_replaced
from sparsegrad_lab._torch_private import OpWatcher, tensors_in, tree_map, version


class ReplayMismatch(RuntimeError):
    """A checkpoint's replay differed from its first run, so its gradients would be wrong."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} Likely causes: a closure over a loop variable (pass it as an "
            "argument instead); a global or a list that changed since the forward pass; random "
            "numbers from Python or NumPy; a GPU op that is not deterministic."
        )


class Snapshot:
    """What one run of a function depended on. Run it under `watching`, then under `replaying`."""

    def __init__(self, verify: bool = False) -> None:
        self.modules: dict[nn.Module, dict[str, Any]] = {}
        self.generators: dict[Any, Tensor] = {}  # by Generator, or by device for the default one
        self.versions = WeakIdKeyDictionary()  # a tensor from outside -> its version
        self.old_values = WeakIdKeyDictionary()  # one that was written to -> what it held
        self.log: list[tuple[str, int]] | None = [] if verify else None

    @contextmanager
    def watching(self, function: Callable[..., Any]) -> Iterator[None]:
        thread = threading.get_ident()

        def note(module: nn.Module, inputs: Any = None) -> None:
            if module not in self.modules and threading.get_ident() == thread:
                self.modules[module] = attributes_of(module)

        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            note(owner)  # a bound method runs no hooks
        with register_module_forward_pre_hook(note), _FirstRun(self):
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        for tensor, seen in self.versions.items():
            if tensor not in self.old_values:
                unchanged(tensor, seen)
        with ExitStack() as stack:
            stack.enter_context(attributes_replaced(self.modules))
            for source, state in self.generators.items():
                stack.callback(_set_state, source, _get_state(source))
                _set_state(source, state)
            if self.old_values:
                copies = {
                    id(t): writable(old, t.requires_grad) for t, old in self.old_values.items()
                }
                stack.enter_context(_Redirect(copies))
            # Watched even with no log, since torch splits some ops up differently under a watcher.
            replay = stack.enter_context(_Replay(self.log))
            yield
            if next(replay.expected, None):
                raise ReplayMismatch("The replay ran fewer ops than the forward pass.")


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


class _FirstRun(OpWatcher):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.made_here = WeakIdKeyDictionary()  # storages
        self.outside = WeakIdKeyDictionary()  # a storage -> the tensors first seen on it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, snapshot, about = kwargs or {}, self.snapshot, facts(op)
        inputs = tensors_in((args, *kwargs.values()))
        for tensor in inputs:
            storage = storage_of(tensor)
            if storage not in self.made_here and tensor not in snapshot.versions:
                snapshot.versions[tensor] = version(tensor)
                self.outside.setdefault(storage, []).append(weakref.ref(tensor))
        for target in written(op, args, kwargs):
            for reference in self.outside.get(storage_of(target), ()):
                if (tensor := reference()) is not None and tensor not in snapshot.old_values:
                    snapshot.old_values[tensor] = tensor.detach().clone()
        if about.random:
            given = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)]
            device = kwargs.get("device") or (inputs[0].device if inputs else "cpu")
            source = given[0] if given else torch.device(device)
            if source not in snapshot.generators:
                snapshot.generators[source] = _get_state(source)
        if snapshot.log is not None and (entry := _fingerprint(op, args, kwargs)):
            snapshot.log.append(entry)

        result = op(*args, **kwargs)
        for storage in map(storage_of, tensors_in([result])):
            if storage not in self.outside or about.name == "lift_fresh":  # torch.tensor([...])
                self.made_here[storage] = True
        return result


class _Replay(OpWatcher):
    def __init__(self, log: list[tuple[str, int]] | None) -> None:
        super().__init__()
        self.checking, self.expected = log is not None, iter(log or ())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.checking and (entry := _fingerprint(op, args, kwargs)):
            name, _ = first = next(self.expected, ("nothing more", 0))
            if first != entry:
                how = "on other values" if name == entry[0] else f"where forward ran {name}"
                raise ReplayMismatch(f"The replay ran {entry[0]} {how}.")
        return op(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    """Hands every torch function the copy in place of the original."""

    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda value: self.copies.get(id(value), value), (args, kwargs))
        return func(*args, **(kwargs or {}))


def _fingerprint(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, int] | None:
    """An op's name and a checksum of what it reads. Equal inputs all along mean an equal run."""
    about = facts(op)
    if op.is_view or about.copies:
        return None  # autocast caches casts; whatever reads these next is checked anyway
    # Memory that is about to be filled, or that only lends its shape, may hold anything.
    skipped = written(op, args, kwargs)
    if about.shape_only:
        skipped = [args[0]]
    constants = [a for a in (*args, *kwargs.values()) if isinstance(a, int | float | str)]
    checksum = zlib.crc32(repr(constants).encode())
    for tensor in tensors_in((args, *kwargs.values())):
        if tensor.layout == torch.strided and not any(tensor is other for other in skipped):
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return about.name, checksum


def _get_state(source: Any) -> Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(source).get_rng_state(source)


def _set_state(source: Any, state: Tensor) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(state)
    elif source.type in ("cpu", "meta"):
        torch.set_rng_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)
