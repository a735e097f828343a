"""Is a replay the same as its first run? A quick check that is always on, and a thorough one.

The quick one takes a `Digest` of each tensor that is saved for backward or returned. The gradient
depends on the replay through those tensors alone, so other differences do no harm. A digest is a
list of weighted sums, and every entry of the tensor is in one of them. Unlike a hash, it moves only
a little if a kernel rounds in another way. The thorough check, `verify=True`, compares every bit
that every op reads.
"""

import ctypes
import math
import zlib
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsegrad_lab._internal.ops import facts, written
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    has_plain_memory,
    sparse_parts,
    tensors_in,
    without_autocast,
    without_dispatch_modes,
)

FOLD = 256  # the most entries in one sum of a digest
SMALL = 2048  # a tensor of up to this many entries is its own digest, which is quicker
PIECE = 2**20  # the most entries that are copied at once
HUGE = 1e8  # a sum this large would hide what its ordinary entries do

# Memory of any length. `tensor.numpy()` would forbid resizing the tensor for good.
_MEMORY: Any = ctypes.c_char * 2**48


class ReplayMismatch(RuntimeError):
    """A checkpoint's replay differed from its first run, so its gradients would be wrong."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} Likely causes: a closure over a loop variable; a global, a "
            "closure's list or object, or a tensor's .data that changed since the forward pass "
            "(pass these as arguments instead); random numbers from Python or NumPy (draw them "
            "outside); the dropout of a recurrent layer on cuDNN, which cannot be replayed."
        )


class Digest(NamedTuple):
    shape: Any
    dtype: torch.dtype
    sums: Any = None  # an array on a CPU; elsewhere a tensor, since reading it would stall the GPU
    pattern: Any = None  # the same, of a sparse tensor's indices
    order: tuple[int, ...] = ()  # in which its dimensions were read
    fold: int = 1  # entries in each sum

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape and tuple(self.shape)}"


def digest(tensor: Tensor, first: Digest | None = None) -> Digest:
    """Returns a digest, with the entries in the same order as in `first`."""
    if not has_plain_memory(tensor):
        with without_dispatch_modes():
            if parts := type(tensor) in (Tensor, nn.Parameter) and sparse_parts(tensor.detach()):
                values, indices = (digest(part.contiguous()) for part in parts)
                return values._replace(shape=tensor.shape, pattern=indices.sums, order=())
        return Digest(None if tensor.is_nested else tensor.shape, tensor.dtype)
    shape, dtype = tensor.shape, tensor.dtype
    if 0 in shape or not (address := tensor.data_ptr()):
        return Digest(shape, dtype)
    order, fold, is_ready = _layout(shape, tensor.stride())
    if first is not None and first.shape == shape and first.order != order:
        order, is_ready = first.order, False
    if is_ready and dtype == torch.float32 and tensor.is_cpu:  # the usual case needs no copy
        sums = _sums(np.frombuffer(_MEMORY.from_address(address), np.float32, shape.numel()), fold)
        if sums is not None:
            return Digest(shape, dtype, sums, None, order, fold)
    with without_dispatch_modes(), without_autocast():
        x = tensor.detach().permute(order)
        x = torch.view_as_real(x.resolve_conj()) if dtype.is_complex else x
        each = [_sums_of_a_copy(piece, fold) for piece in _pieces(x, fold)]
        return Digest(
            shape, dtype, np.hstack(each) if x.is_cpu else torch.cat(each), None, order, fold
        )


@lru_cache(1024)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> tuple[tuple[int, ...], int, bool]:
    """Returns the order of the dimensions in memory, the number of entries in each sum, and
    whether the memory can be summed as it lies, with no gaps and no entries left over.
    """
    order = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
    count, has_gaps = 1, False
    for dim in reversed(order):
        has_gaps |= shape[dim] > 1 and strides[dim] != count
        count *= shape[dim]
    fold = 1 if count <= SMALL else min(FOLD, 1 << (count // 128).bit_length())
    return order, fold, not (has_gaps or count % fold)


def _pieces(x: Tensor, fold: int) -> list[Tensor]:
    """Splits x into small pieces, so that the entries of one sum stay together if they can."""
    if x.numel() <= PIECE:
        return [x]
    row = x.numel() // len(x)
    if row > PIECE and not row % fold:
        return [piece for part in x for piece in _pieces(part, fold)]
    step = fold // math.gcd(row, fold)
    return [*x.split(max(PIECE // row // step, 1) * step)]


@cache
def _weights(fold: int, dtype: Any) -> np.ndarray:
    """Unequal weights show an entry that moves. With few digits, they keep integers exact."""
    i = np.arange(fold)[:, None]
    return ((-1.0) ** i * (0.5 + i * 157 % FOLD / (2 * FOLD))).astype(dtype)


def _sums(values: np.ndarray, fold: int, limit: float = HUGE) -> np.ndarray | None:
    """Returns the weighted sums, or None if their norm is not below the limit."""
    if fold == 1:
        return values.copy()
    # One small product for each sum. A large one would start threads that fight with torch's.
    with np.errstate(all="ignore"):
        sums = (values.reshape(-1, 1, fold) @ _weights(fold, values.dtype)).ravel()
        return sums if sums.dot(sums) < limit**2 else None


def _sums_of_a_copy(x: Tensor, fold: int) -> Any:
    is_narrow = x.dtype.itemsize <= 4 if x.is_floating_point() else x.dtype == torch.bool
    dtype, count = np.float32 if is_narrow else np.float64, x.numel()
    weights = torch.from_numpy(_weights(fold, dtype)).to(x.device, non_blocking=True)

    def empty() -> Tensor:  # NumPy's memory takes nothing from a budget
        size = count + -count % fold
        return torch.from_numpy(np.empty(size, dtype)) if x.is_cpu else weights.new_empty(size)

    values = empty()
    values[count:] = 0
    values[:count].view(x.shape).copy_(x)
    limit = HUGE if x.is_floating_point() else math.inf
    if x.is_cpu and (sums := _sums(values.numpy(), fold, limit)) is not None:
        return sums
    if x.is_floating_point():  # infinities and huge numbers, as in a mask, count by their logarithm
        huge = torch.hardshrink(values.nan_to_num_(1e33, 1e36, -1e36), HUGE / FOLD, out=empty())
        values.sub_(huge).add_(huge.asinh_(), alpha=0.01)
    return (
        _sums(values.numpy(), fold, math.inf)
        if x.is_cpu
        else (values.view(-1, fold) @ weights).ravel()
    )


def differences(first: list[Digest], again: list[Digest]) -> Iterator[int]:
    """Where the two lists differ by more than a kernel that sums in another order explains."""
    rounded = False
    for i, (a, b) in enumerate(zip(first, again, strict=False)):
        if a[:2] != b[:2] or not _identical(a.pattern, b.pattern):
            yield i
        elif a.sums is None or b.sums is None or _identical(a.sums, b.sums):
            continue
        elif a.dtype.is_floating_point or a.dtype.is_complex:
            # Half the digits of the run's coarsest dtype, whose rounding reaches all the others.
            real = (each.dtype for each in first if each.dtype.is_floating_point)
            limit = min(max(torch.finfo(d).eps for d in (a.dtype, *real)) ** 0.5, 0.01)
            errors = _errors(a, b)
            # Where most sums are equal to the last bit, one entry alone is held to that limit.
            is_noisy = rounded or np.count_nonzero(errors) > len(errors) / 4
            most = limit * (8 if is_noisy else 2 / a.fold**0.5)
            if np.mean(errors**2) > limit**2 or errors.max() > most:
                yield i
            rounded = True
        elif not rounded or np.mean(_errors(a, b) ** 2) > 0.04:
            yield i  # but after rounding, the odd maximum or mask may fall the other way


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.tobytes() == b.tobytes()
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b


def _errors(first: Digest, again: Digest) -> np.ndarray:
    """Returns each sum's change, from 0 to 1, relative to its size plus the median size."""
    a, b = (torch.as_tensor(each.sums).cpu().numpy().astype(float) for each in (first, again))
    if a.shape != b.shape:  # a sparse tensor with another number of entries
        return np.ones(1)
    a, b = (np.nan_to_num(sums, nan=1e100, posinf=1e200, neginf=-1e200) for sums in (a, b))
    sizes = abs(a if a.any() else b)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    scale = abs(a) + (np.median(sizes) if len(sizes) else 1)
    return np.minimum(abs(a - b), scale) / scale


def place(op: str | None, modules: tuple[nn.Module, ...]) -> str:
    """Such as "gelu in GELU 'mlp.1'"."""
    op = op or "a custom or scripted function"
    if not modules:
        return op
    name = next((n for n, module in modules[0].named_modules() if module is modules[-1]), "")
    return f"{op} in {type(modules[-1]).__name__}" + (f" {name!r}" if name else "")


class OpLog(DispatchMode):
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
