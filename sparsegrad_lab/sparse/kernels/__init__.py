"""CPU kernels that skip the dropped entries, for float32. Importing this compiles or loads them.

Read in this order: select (find the kept entries), entries (list them), rows (the one inner
loop), linear, conv. The plumbing (registers, the compiler, threads) is in `_kernels`.
"""

from sparsegrad_lab.sparse.kernels.conv import conv_gradients
from sparsegrad_lab.sparse.kernels.linear import linear_gradients
from sparsegrad_lab.sparse.kernels.select import errors, top_mask
from sparsegrad_lab.sparse.selection import Ranking

__all__ = ["COMPILED", "conv_gradients", "linear_gradients"]

COMPILED = Ranking(errors, top_mask)
