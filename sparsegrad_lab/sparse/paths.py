"""Three ways to multiply the kept entries, and the one place that chooses between them.

    masked   dense products on the masked gradient: any device and dtype, differentiable again
    narrow   dense products on the kept units alone, when the whole batch shares them
    kernel   compiled CPU kernels that visit only the kept entries

The masked path defines the right answer, but skips no work, since a dense product multiplies
the zeros too. The other two turn dropped entries into time. `record` shows which one ran.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.kernels import LazyModule, can_take
from sparsegrad_lab._internal.torch_private import onednn_linear
from sparsegrad_lab.meters.flops import add_flops
from sparsegrad_lab.sparse.geometry import Geometry
from sparsegrad_lab.sparse.selection import IN_TORCH, Backend, Marked, Selection

if TYPE_CHECKING:
    from sparsegrad_lab.sparse import kernels
else:
    kernels = LazyModule("sparsegrad_lab.sparse.kernels")

# The gradients of the input, the weight and a convolution's bias. An unwanted one is None.
LayerGradients = tuple[Any, ...]
Needs = tuple[bool, ...]  # whether each of those is wanted
COMPILED_FOR = torch.float32, torch.bfloat16  # the kernels' sums are float32 for both
TINY = 50_000  # multiply-adds in a dense product; below this, compiling is not worth the wait
# Torch's float32 product is MKL's, which uses 512-bit registers on Intel's processors alone. oneDNN
# uses them on any, but first spends about a millisecond on each new shape.
USES_ONEDNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
LARGE = 2**25  # multiply-adds, from which that pays


def dense_products(g: Tensor, x: Tensor | None, weight: Tensor | None) -> LayerGradients:
    """Returns the gradients of x (samples, in) and weight (out, in), from g (samples, out)."""
    grad_x = None if weight is None else g @ weight.conj()
    grad_weight = None if x is None else g.T @ x.conj()
    return grad_x, grad_weight


def fastest_products(g: Tensor, x: Tensor | None, weight: Tensor | None) -> LayerGradients:
    """Returns what `dense_products` does, by the oneDNN library where that is faster."""
    sizes = [g.numel() * t.shape[1] for t in (x, weight) if t is not None]
    if not (sizes and sizes[0] >= LARGE and USES_ONEDNN and can_take(g, x, weight)):
        return dense_products(g, x, weight)
    add_flops(2 * sum(sizes))
    grad_x = None if weight is None else onednn_linear(g, weight.T)
    return grad_x, None if x is None else onednn_linear(g.T, x.T)


class Path:
    """The masked path, and the interface of the others."""

    name = "masked"

    def linear(self, kept: Selection, x: Tensor | None, weight: Tensor | None) -> LayerGradients:
        """Returns the input's gradient if `weight` is given, and the weight's if `x` is."""
        is_reference = type(kept) is Selection or _forced.get() is MASKED  # torch's, bit for bit
        return (dense_products if is_reference else fastest_products)(kept.masked(), x, weight)

    def conv(
        self, kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: Needs
    ) -> LayerGradients:
        """Returns the gradients of a convolution's input, weight and bias."""
        masked = kept.masked()
        # Unlike the linear layer's, this bias sums the masked gradient, as in TinyProp's code.
        grad_bias = masked.sum([0, *range(2, masked.dim())]) if needs[2] else None
        return *geometry.gradients(masked, x, weight.to(x.dtype), *needs[:2]), grad_bias

    def row_sparse(
        self, kept: Selection, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> LayerGradients:
        """Returns what `linear` does, with the weight's kept rows as a sparse tensor."""
        grad_x, units, rows = self.kept_rows(kept, x, weight)
        shape = kept.g.shape[1], x.shape[1]
        return grad_x, torch.sparse_coo_tensor(
            units, rows.to(dtype), shape, is_coalesced=True, check_invariants=False
        )

    def kept_rows(self, kept: Selection, x: Tensor, weight: Tensor | None) -> LayerGradients:
        """Returns the input's gradient, the kept units as (1, units), and their rows."""
        units, kept, weight = _kept_units(kept, weight)
        grad_x, rows = MASKED.linear(kept, x, weight)
        return grad_x, units[None], rows


MASKED = Path()


class Narrow(Path):
    """Leaves out the units that no sample kept, and takes the masked path on what remains."""

    name = "narrow"

    def linear(self, kept: Selection, x: Tensor | None, weight: Tensor | None) -> LayerGradients:
        units, narrowed, weight = _kept_units(kept, weight)
        grad_x, rows = MASKED.linear(narrowed, x, weight)
        return grad_x, _spread(rows, units, kept)

    def conv(
        self, kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: Needs
    ) -> LayerGradients:
        units, narrowed, weight = _kept_units(kept, weight)
        grad_x, *by_unit = MASKED.conv(narrowed, x, weight, geometry, needs)
        return grad_x, *(_spread(rows, units, kept) for rows in by_unit)


class Kernel(Path):
    """Hands the products to the compiled kernels, which are loaded on first use."""

    name = "kernel"

    def linear(self, kept: Selection, x: Tensor | None, weight: Tensor | None) -> LayerGradients:
        return kernels.linear_gradients(kept, x, weight)

    def conv(
        self, kept: Selection, x: Tensor, weight: Tensor, geometry: Geometry, needs: Needs
    ) -> LayerGradients:
        return kernels.conv_gradients(kept, x, weight, geometry, needs)

    def kept_rows(self, kept: Selection, x: Tensor, weight: Tensor | None) -> LayerGradients:
        units = np.flatnonzero(kept.mask.numpy().any(0))
        grad_x, rows = kernels.linear_gradients(kept, x, weight, units)
        return grad_x, torch.from_numpy(units[None]), rows


NARROW, KERNEL = Narrow(), Kernel()
PATHS = {path.name: path for path in (MASKED, NARROW, KERNEL)}
_forced: ContextVar[Path | None] = ContextVar("forced_path", default=None)


def _kept_units(kept: Selection, weight: Tensor | None) -> tuple[Tensor, Selection, Any]:
    """Returns the units that any sample kept, and the selection and the weight cut down to them."""
    units = getattr(kept, "units", None)
    units = kept.mask.any(0).nonzero()[:, 0] if units is None else units
    values, mask = kept.values.index_select(1, units), kept.mask.index_select(1, units)
    rows = None if weight is None else weight.index_select(0, units)
    return units, Marked(values, kept.K, kept.shares, mask), rows


def _spread(rows: Tensor | None, units: Tensor, whole: Selection) -> Tensor | None:
    """Returns the kept units' rows, among zeros for the others."""
    if rows is None:
        return None
    return rows.new_zeros(whole.g.shape[1], *rows.shape[1:]).index_copy_(0, units, rows)


@contextmanager
def force_path(path: str) -> Iterator[None]:
    """Inside, layers take this path wherever it can run, fast or not. "masked" never compiles."""
    checks.one_of("path", path, PATHS)
    before = _forced.get()
    try:
        _forced.set(PATHS[path])
        yield
    finally:
        _forced.set(before)


def choose_backend(g: Tensor, x: Tensor | None, weight: Tensor | None, fan_in: int) -> Backend:
    """Returns the compiled backend if it can take these tensors and they are not tiny.

    `fan_in` is the number of multiply-adds that one kept entry costs in each product.
    """
    forced = _forced.get()
    wanted = forced is KERNEL if forced else g.numel() * fan_in >= TINY
    return kernels.COMPILED if wanted and can_take(g, x, weight, dtypes=COMPILED_FOR) else IN_TORCH


def choose_path(
    kept: Selection, backend: Backend, fan_in: int, channels: int | None = None, groups: int = 1
) -> Path:
    """Returns the path that should be fastest. A convolution's filters have `channels` inputs."""
    forced, density, samples = _forced.get(), kept.density, len(kept.K)
    can_narrow = groups == 1 and forced in (None, NARROW) and (forced or density <= 0.6)
    if can_narrow and getattr(kept, "units", None) is not None:
        return NARROW
    if backend is not IN_TORCH and (
        forced or density < kernels.break_even(samples, fan_in, channels, groups, kept.g.dtype)
    ):
        return KERNEL
    is_one_row = channels is None and samples == 1  # so "all samples" keep the same units
    return NARROW if can_narrow and is_one_row else MASKED
