"""CPU kernels that skip the dropped entries, in float32 or bfloat16. Importing this compiles them.

Read in this order: `select` ranks a gradient's entries, and `entries` lists the kept ones. `linear`
and `conv` multiply those lists, and `costs` says when that is faster than a dense product. The
compiler, the threads and the vector instructions are in `_internal/kernels`.
"""

from sparsegrad_lab.sparse.kernels.conv import conv_gradients
from sparsegrad_lab.sparse.kernels.costs import break_even
from sparsegrad_lab.sparse.kernels.linear import TALL, linear_gradients
from sparsegrad_lab.sparse.kernels.select import COMPILED

__all__ = ["COMPILED", "TALL", "break_even", "conv_gradients", "linear_gradients"]
