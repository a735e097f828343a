"""Is a replay the same as its forward pass? There is a quick check, and a thorough one.

The quick one, `ReplayCheck`, is always on. It takes a `Digest` of each tensor that is saved for
backward or returned. The gradient depends on the replay through those tensors alone, so other
differences do no harm. A digest is a list of weighted sums, and every entry of the tensor is in
one of them. Unlike a hash, it moves only a little if a kernel rounds in another way.

The thorough one, `OpLog`, is what `verify=True` turns on. It compares every bit that an op reads.
"""

import ctypes
import math
import zlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from sparsegrad_lab._internal.objects import tensors_inside
from sparsegrad_lab._internal.ops import Args, Kwargs, facts, written
from sparsegrad_lab._internal.torch_private import (
    DispatchMode,
    OpOverload,
    has_plain_memory,
    only_modes,
    sparse_parts,
    tensors_in,
    without_autocast,
    without_dispatch_modes,
    without_function_modes,
)
from sparsegrad_lab.meters.counting import MemoryCounter

MAX_PER_SUM = 256  # the most entries in one sum of a digest
SMALL = 2048  # a tensor of up to this many entries is its own digest, which is quicker
PIECE = 2**20  # the most entries that are copied at once
NOISY_FACTOR = 8  # how much further a single sum may move when all of them are rounded differently
MOST_INTEGER_ERROR = 0.2  # the root mean square error of indices and masks that rounding explains
HUGE = 1e8  # a sum this large would hide what its ordinary entries do

# This lets NumPy read any memory. `tensor.numpy()` would forbid resizing the tensor for good.
_MEMORY: Any = ctypes.c_char * 2**48


class ReplayMismatch(RuntimeError):
    """A checkpoint's replay differed from its forward pass, so its gradients would be wrong."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} A checkpoint runs its function again in backward (the replay), "
            "and both runs must agree. The function may read something that changed in between: "
            "a loop variable, a global, an outside list or object, or a tensor's .data. Pass such "
            "values as arguments. Draw any random numbers from Python or NumPy outside the "
            "function. The dropout of a recurrent layer on cuDNN cannot be replayed."
        )


Sums = np.ndarray | Tensor  # an array on a CPU, and a tensor on a GPU, which reading would stall


class Digest(NamedTuple):
    """A short summary of a tensor, which changes if any one of its entries does."""

    shape: torch.Size | None
    dtype: torch.dtype
    sums: Sums | None = None  # a tensor whose values cannot be read has none
    index_sums: Sums | None = None  # the sums of a sparse tensor's indices
    order: tuple[int, ...] = ()  # the order in which its dimensions were read
    per_sum: int = 1  # the number of entries in each sum

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape and tuple(self.shape)}"


class _Origin(NamedTuple):
    """Says where a tensor was saved."""

    op: str | None
    modules: tuple[nn.Module, ...]  # those that were running, the outermost first
    is_workspace: bool  # it may be an op's scratch space, whose unwritten parts hold anything


class ReplayCheck:
    """The digests of one forward pass, with which its replays are compared."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.saved: list[Digest] = []
        self.origins: list[_Origin] = []  # one for each saved tensor
        self.returned: list[Digest] = []

    def note_saved(
        self, x: Tensor, op: str | None, modules: list[nn.Module], is_workspace: bool, reads: bool
    ) -> None:
        self.saved.append(digest(x, reads=reads))
        self.origins.append(_Origin(op, tuple(modules), is_workspace))

    def digest_again(self, n: int, tensor: Tensor) -> Digest:
        """Returns the digest of the n-th tensor that a replay saves."""
        with without_function_modes():
            return digest(tensor, *self.saved[n : n + 1])

    def digests_of(self, output: object) -> list[Digest]:
        """Returns the digests of the tensors in an output that take part in the gradient."""
        with without_function_modes():
            tensors = [tensor for tensor in tensors_inside(output) if tensor.requires_grad]
            return [digest(tensor, *self.returned[n : n + 1]) for n, tensor in enumerate(tensors)]

    def require_same_saved(self, saved: list[Digest]) -> list[int]:
        """Raises if a saved tensor differs. Returns the numbers of the workspaces that differ."""
        with without_function_modes(), without_dispatch_modes():
            different = list(_differences(self.saved, saved))
        for n in different:
            if saved[n][:2] != self.saved[n][:2]:  # the shape or the dtype
                raise ReplayMismatch(
                    f"The replay saved {saved[n]} where {self._place(n)} saved {self.saved[n]}."
                )
            if not self.origins[n].is_workspace:
                raise ReplayMismatch(f"The replay saved different values for {self._place(n)}.")
        return different

    def require_same(self, saved: list[Digest], returned: list[Digest]) -> None:
        """Raises unless a finished replay has saved and returned what the forward pass did."""
        workspaces, count = self.require_same_saved(saved), len(saved)
        if count != len(self.saved):
            raise ReplayMismatch(
                f"The replay saved {count} tensors for backward, but the first run saved "
                f"{len(self.saved)}. The two runs begin to differ at {self._place(count)}."
            )
        with without_function_modes(), without_dispatch_modes():
            different = list(_differences(self.saved + self.returned, saved + returned))
        is_equal = len(returned) == len(self.returned) and all(n < count for n in different)
        # A workspace that differs is excused only by an output that does not.
        if not is_equal or (workspaces and not returned):
            place = self._place(workspaces[0] if workspaces else count)
            raise ReplayMismatch(f"The replay returned different values, starting at {place}.")

    def explain_failure(self, saved: list[Digest], error: Exception) -> ReplayMismatch:
        """Returns the error for a replay that raised. An earlier difference is raised instead."""
        self.require_same_saved(saved)
        return ReplayMismatch(f"The replay failed near {self._place(len(saved))}, with {error!r}.")

    def _place(self, n: int) -> str:
        """Returns where the n-th tensor was saved, in words such as "gelu in GELU 'mlp.1'"."""
        if not self.origins:
            return self.name
        op, modules, _ = self.origins[min(n, len(self.origins) - 1)]
        op = op or "a custom or scripted function"
        if not modules:
            return op
        name = next((name for name, each in modules[0].named_modules() if each is modules[-1]), "")
        return f"{op} in {type(modules[-1]).__name__}" + (f" {name!r}" if name else "")


def digest(tensor: Tensor, first: Digest | None = None, *, reads: bool = True) -> Digest:
    """Returns a digest, in the order of `first`. Unless it `reads`, it leaves the values out."""
    if not has_plain_memory(tensor):
        with without_dispatch_modes():
            if parts := type(tensor) in (Tensor, nn.Parameter) and sparse_parts(tensor.detach()):
                values, indices = (digest(part.contiguous()) for part in parts)
                return values._replace(shape=tensor.shape, index_sums=indices.sums, order=())
        return Digest(None if tensor.is_nested else tensor.shape, tensor.dtype)
    shape, dtype = tensor.shape, tensor.dtype
    if not reads or 0 in shape or not (address := tensor.data_ptr()):
        return Digest(shape, dtype)
    order, per_sum, is_ready = _layout(shape, tensor.stride())
    if first is not None and first.shape == shape and first.order not in (order, ()):
        order, is_ready = first.order, False
    if is_ready and dtype == torch.float32 and tensor.is_cpu:  # the usual case needs no copy
        memory = np.frombuffer(_MEMORY.from_address(address), np.float32, shape.numel())
        sums = _sums(memory, per_sum)
        if sums is not None:
            return Digest(shape, dtype, sums, None, order, per_sum)
    # On a GPU the copies and the sums take the device's memory, so a budget has to count them.
    counted = only_modes(lambda mode: isinstance(mode, MemoryCounter))
    with without_dispatch_modes() if tensor.is_cpu else counted, without_autocast():
        x = tensor.detach().permute(order)
        x = torch.view_as_real(x.resolve_conj()) if dtype.is_complex else x
        each = [_sums_of_a_copy(piece, per_sum) for piece in _pieces(x, per_sum)]
        joined = np.hstack(each) if x.is_cpu else torch.cat(each)
        return Digest(shape, dtype, joined, None, order, per_sum)


@lru_cache(1024)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> tuple[tuple[int, ...], int, bool]:
    """Returns how to read a tensor for its digest.

    That is the order of its dimensions in memory, the number of entries in each sum, and whether
    the memory can be summed as it lies, with no gaps and no entries left over.
    """
    order = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
    count, has_gaps = 1, False
    for dim in reversed(order):
        has_gaps |= shape[dim] > 1 and strides[dim] != count
        count *= shape[dim]
    per_sum = 1 if count <= SMALL else min(MAX_PER_SUM, 1 << (count // 128).bit_length())
    return order, per_sum, not (has_gaps or count % per_sum)


def _pieces(x: Tensor, per_sum: int) -> list[Tensor]:
    """Returns x in small pieces, which keep the entries of one sum together if they can."""
    if x.numel() <= PIECE:
        return [x]
    row = x.numel() // len(x)
    if row > PIECE and not row % per_sum:
        return [piece for part in x for piece in _pieces(part, per_sum)]
    step = per_sum // math.gcd(row, per_sum)
    return [*x.split(max(PIECE // row // step, 1) * step)]


@cache
def _weights(per_sum: int, dtype: DTypeLike) -> np.ndarray:
    """Returns the weights of one sum, as a column.

    They are unequal, so that an entry that moves shows. They have few digits, so that sums of
    integers are exact.
    """
    i = np.arange(per_sum)[:, None]
    return ((-1.0) ** i * (0.5 + i * 157 % MAX_PER_SUM / (2 * MAX_PER_SUM))).astype(dtype)


def _sums(values: np.ndarray, per_sum: int, limit: float = HUGE) -> np.ndarray | None:
    """Returns the weighted sums, or None if their norm is not below the limit."""
    if per_sum == 1:
        return values.copy()
    # One small product for each sum. A large one would start threads that fight with torch's.
    with np.errstate(all="ignore"):
        sums = (values.reshape(-1, 1, per_sum) @ _weights(per_sum, values.dtype)).ravel()
        return sums if sums.dot(sums) < limit**2 else None


def _sums_of_a_copy(x: Tensor, per_sum: int) -> Any:
    """Returns the sums of a tensor that has gaps, another dtype or huge values, or is on a GPU."""
    is_narrow = x.dtype.itemsize <= 4 if x.is_floating_point() else x.dtype == torch.bool
    dtype, count = np.float32 if is_narrow else np.float64, x.numel()
    weights = torch.from_numpy(_weights(per_sum, dtype)).to(x.device, non_blocking=True)

    def empty() -> Tensor:  # NumPy's memory takes nothing from a budget
        size = count + -count % per_sum
        return torch.from_numpy(np.empty(size, dtype)) if x.is_cpu else weights.new_empty(size)

    values = empty()
    values[count:] = 0
    values[:count].view(x.shape).copy_(x)
    limit = HUGE if x.is_floating_point() else math.inf
    if x.is_cpu and (sums := _sums(values.numpy(), per_sum, limit)) is not None:
        return sums
    if x.is_floating_point():  # infinities and huge numbers, as in a mask, count by their logarithm
        values.nan_to_num_(1e33, 1e36, -1e36)
        huge = torch.hardshrink(values, HUGE / MAX_PER_SUM, out=empty())
        values.sub_(huge).add_(huge.asinh_(), alpha=0.01)
    if x.is_cpu:
        return _sums(values.numpy(), per_sum, math.inf)
    return (values.view(-1, per_sum) @ weights).ravel()


def _differences(first: list[Digest], again: list[Digest]) -> Iterator[int]:
    """Yields each index at which the lists differ by more than rounding can explain."""
    rounded = False  # has an earlier tensor been rounded in another way?
    for i, (a, b) in enumerate(zip(first, again, strict=False)):
        if a[:2] != b[:2] or not _identical(a.index_sums, b.index_sums):
            yield i
        elif a.sums is None or b.sums is None or _identical(a.sums, b.sums):
            continue
        elif a.dtype.is_floating_point or a.dtype.is_complex:
            # Half the digits of the run's coarsest dtype, whose rounding reaches all the others.
            real = (each.dtype for each in first if each.dtype.is_floating_point)
            limit = min(max(torch.finfo(d).eps for d in (a.dtype, *real)) ** 0.5, 0.01)
            errors = _errors(a, b)
            # Where most sums are equal to the last bit, one entry alone is held to that limit. It
            # moves its sum by about 1 / sqrt(per_sum) of the sum's size.
            is_noisy = rounded or np.count_nonzero(errors) > len(errors) / 4
            most = limit * (NOISY_FACTOR if is_noisy else 2 / a.per_sum**0.5)
            if np.mean(errors**2) > limit**2 or errors.max() > most:
                yield i
            rounded = True
        elif not rounded or np.mean(_errors(a, b) ** 2) > MOST_INTEGER_ERROR**2:
            yield i  # after a difference in rounding, a few indices or mask entries may change


def _identical(a: Sums | None, b: Sums | None) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.tobytes() == b.tobytes()
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b


def _errors(first: Digest, again: Digest) -> np.ndarray:
    """Returns each sum's change, from 0 to 1, relative to its size plus the median size."""
    a, b = (torch.as_tensor(each.sums).cpu().double().numpy() for each in (first, again))
    if a.shape != b.shape:  # a sparse tensor with another number of entries
        return np.ones(1)
    a, b = (np.nan_to_num(sums, nan=1e100, posinf=1e200, neginf=-1e200) for sums in (a, b))
    sizes = abs(a if a.any() else b)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    scale = abs(a) + (np.median(sizes) if len(sizes) else 1)
    return np.minimum(abs(a - b), scale) / scale


class OpLog(DispatchMode):
    """Writes down each op with a checksum of what it reads, or compares each with `expected`."""

    def __init__(self, expected: list[tuple[str, int]] | None = None) -> None:
        super().__init__()
        self.entries: list[tuple[str, int]] = []
        self.expected, self.is_paused = None if expected is None else iter(expected), False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not self.is_paused and (entry := _fingerprint(op, args, kwargs)):
            if self.expected is None:
                self.entries.append(entry)
            elif (first := next(self.expected, ("stopping", 0))) != entry:
                how = "on different values" if first[0] == entry[0] else f"in place of {first[0]}"
                raise ReplayMismatch(f"The replay ran {entry[0]} {how}.")
        return op(*args, **kwargs)

    def finish(self) -> None:
        if self.expected and next(self.expected, None):
            raise ReplayMismatch("The replay ran fewer ops than the forward pass.")


def _fingerprint(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[str, int] | None:
    """Returns an op's name and a checksum of its inputs. If all are equal, so is the run."""
    about = facts(op)
    if op.is_view or about.copies:
        return None  # autocast caches casts; whatever reads these next is checked anyway
    # Memory that is about to be filled, or that only lends its shape, may hold anything.
    skipped = [args[0]] if about.shape_only else written(op, args, kwargs)
    constants = [a for a in (*args, *kwargs.values()) if isinstance(a, int | float | str)]
    checksum = zlib.crc32(repr(constants).encode())
    for tensor in tensors_in((args, *kwargs.values())):
        if has_plain_memory(tensor) and not any(tensor is other for other in skipped):
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach())
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return about.name, checksum
