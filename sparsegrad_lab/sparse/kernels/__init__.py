"""CPU kernels that skip the dropped entries, for float32. Importing this compiles or loads them.

Read in this order: select and shares (rank the entries), entries (list the kept ones), rows and
linear (a linear layer's products), canvas and conv (a convolution's), costs (when they pay). The
plumbing (registers, the compiler, threads) is in `_kernels`.
"""

from sparsegrad_lab.sparse.kernels.conv import conv_gradients
from sparsegrad_lab.sparse.kernels.costs import break_even
from sparsegrad_lab.sparse.kernels.linear import linear_gradients
from sparsegrad_lab.sparse.kernels.select import count_drawn, split_at, survey, top_mask
from sparsegrad_lab.sparse.kernels.shares import plan_budget
from sparsegrad_lab.sparse.ranking import Ranking

__all__ = ["COMPILED", "break_even", "conv_gradients", "linear_gradients"]

COMPILED = Ranking(survey, plan_budget, top_mask, split_at, count_drawn)
