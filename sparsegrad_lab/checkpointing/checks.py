"""Is a replay the same as its first run? A quick check that is always on, and a thorough one.

The quick one takes a `Sample` of each tensor that is saved for backward or returned. The gradient
depends on the replay through those tensors alone, so other differences do no harm. The thorough
one, `verify=True`, compares every bit that every op reads.
"""

import ctypes
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab._ops import facts, written
from sparsegrad_lab._torch_private import (
    OpWatcher,
    has_plain_memory,
    sparse_parts,
    tensors_in,
    undispatched,
)

SAMPLED = 96  # values of each tensor
SPREADS = 8  # sets of places, so that tensors of one size are not all sampled in the same rows

# Memory of any length. `tensor.numpy()` would forbid resizing the tensor for good.
_MEMORY: Any = ctypes.c_char * 2**48
_RAW = {size: np.dtype(f"u{size}" if size < 16 else "V16") for size in (1, 2, 4, 8, 16)}


class ReplayMismatch(RuntimeError):
    """A checkpoint's replay differed from its first run, so its gradients would be wrong."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} Likely causes: a closure over a loop variable; a global, a "
            "closure's list or object, or a tensor's .data that changed since the forward pass "
            "(pass these as arguments instead); random numbers from Python or NumPy (draw them "
            "outside); the dropout of a recurrent layer on cuDNN, which cannot be replayed."
        )


class Sample(NamedTuple):
    shape: Any
    dtype: torch.dtype
    values: Any  # bytes on a CPU; elsewhere a tensor, since reading it would stall the device
    pattern: Any = None  # the same, of a sparse tensor's indices

    def numbers(self) -> Tensor:
        if isinstance(self.values, Tensor):
            return self.values.cpu()
        return torch.frombuffer(bytearray(self.values), dtype=self.dtype)

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape and tuple(self.shape)}"


@lru_cache(1024)
def _places(shape: torch.Size, strides: tuple[int, ...], spread: int) -> tuple[np.ndarray, int]:
    """Offsets from a tensor's first value, and how far they reach.

    Steps of the golden ratio cover it evenly, and fall in step with none of its sizes.
    """
    count, steps = shape.numel(), np.arange(SAMPLED) + spread * SAMPLED
    places = np.arange(count) if count <= SAMPLED else steps * (5**0.5 - 1) / 2 % 1 * count
    indices = np.unravel_index(np.sort(places).astype(np.int64), shape or (1,))
    offsets = np.asarray(strides or (0,), np.int64) @ indices
    return offsets, int(offsets.max()) + 1


def sample(tensor: Tensor, number: int) -> Sample:
    """Call it `unseen`. On a CPU NumPy reads the values, and so takes nothing from a budget."""
    if not has_plain_memory(tensor):
        with undispatched():
            parts = (
                sparse_parts(tensor.detach()) if type(tensor) in (Tensor, nn.Parameter) else None
            )
        values = [sample(part, number).values for part in parts] if parts else [None]
        return Sample(None if tensor.is_nested else tensor.shape, tensor.dtype, *values)
    shape, dtype = tensor.shape, tensor.dtype
    if 0 in shape or not (address := tensor.data_ptr()):
        return Sample(shape, dtype, None)
    offsets, reach = _places(shape, tensor.stride(), number % SPREADS)
    if tensor.is_cpu:
        memory = np.frombuffer(_MEMORY.from_address(address), _RAW[dtype.itemsize], reach)
        return Sample(shape, dtype, memory[offsets].tobytes())
    with undispatched():
        index = torch.from_numpy(offsets).to(tensor.device, non_blocking=True)
        return Sample(shape, dtype, tensor.detach().as_strided((reach,), (1,))[index])


def differences(first: list[Sample], again: list[Sample]) -> Iterator[int]:
    """Where the two lists differ by more than a kernel that sums in another order explains."""
    rounded = False
    for i, (a, b) in enumerate(zip(first, again, strict=False)):
        if a[:2] != b[:2] or not _identical(a.pattern, b.pattern):
            yield i
        elif a.values is None or b.values is None or _identical(a.values, b.values):
            continue
        elif a.dtype.is_floating_point or a.dtype.is_complex:
            rounded = True
            if not _close(a.numbers(), b.numbers(), {each.dtype for each in first}):
                yield i
        # After rounding, the odd maximum or mask falls the other way.
        elif (a.numbers() != b.numbers()).sum() > rounded * SAMPLED // 50:
            yield i


def _identical(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) else a == b


def _close(a: Tensor, b: Tensor, dtypes: set[torch.dtype]) -> bool:
    """To half the digits of the run's coarsest dtype, whose rounding reaches all the others."""
    epsilon = max(torch.finfo(d).eps for d in dtypes if d.is_floating_point or d.is_complex)
    a, b = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
    sizes, same = a[(a != 0) & a.isfinite()].abs(), torch.isclose(a, b, 0, 0, equal_nan=True)
    errors = (a - b).abs() / (a.abs() + (sizes.median() if len(sizes) else 0))
    return bool(errors.masked_fill(same, 0).square().mean().sqrt() <= min(epsilon**0.5, 0.01))


def place(op: str | None, modules: tuple[nn.Module, ...]) -> str:
    """Such as "gelu in GELU 'mlp.1'"."""
    op = op or "a custom or scripted function"
    if not modules:
        return op
    name = next((n for n, module in modules[0].named_modules() if module is modules[-1]), "")
    return f"{op} in {type(modules[-1]).__name__}" + (f" {name!r}" if name else "")


class OpLog(OpWatcher):
    """Writes down each op with a checksum of what it reads, or compares with such a log."""

    def __init__(self, expected: list[tuple[str, int]] | None = None) -> None:
        super().__init__()
        self.entries: list[tuple[str, int]] = []
        self.expected, self.paused = None if expected is None else iter(expected), False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.paused and (entry := _fingerprint(op, args, kwargs)):
            if self.expected is None:
                self.entries.append(entry)
            elif (first := next(self.expected, ("nothing more", 0))) != entry:
                how = "on other values" if first[0] == entry[0] else f"where forward ran {first[0]}"
                raise ReplayMismatch(f"The replay ran {entry[0]} {how}.")
        return op(*args, **kwargs)

    def finish(self) -> None:
        if self.expected and next(self.expected, None):
            raise ReplayMismatch("The replay ran fewer ops than the forward pass.")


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
        if has_plain_memory(tensor) and not any(tensor is other for other in skipped):
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return about.name, checksum
