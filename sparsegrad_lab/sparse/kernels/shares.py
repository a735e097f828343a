"""The compiled twin of `plan_budget`, for the two built-in policies.

It is little arithmetic. But a layer's products push numpy's code out of the caches, and fetching
it again for a few numbers takes a tenth of a small model's step.
"""

import numpy as np
from numpy import ndarray

from sparsegrad_lab._internal.kernels.runtime import ALONE, Team, kernel
from sparsegrad_lab.sparse import shares
from sparsegrad_lab.sparse.policies import Fixed, Policy, TinyProp


@kernel("float32[::1], int64, UniTuple(float64, 4), float64[::1], int64[::1]")
def _on_a_line(
    team: Team, Y: ndarray, N: int, line: tuple[float, ...], ratio: ndarray, K: ndarray
) -> bool:
    """Fill in `ratio` and K. Returns whether every sample is finite."""
    S_min, S_max, damping, Y_max = line
    for i in range(len(Y)):
        if not Y[i] < np.inf:
            return False
        ratio[i] = (S_min + (S_max - S_min) * Y[i] / (Y_max or 1.0)) * damping
        K[i] = min(max(np.rint(N * ratio[i]), 1), N)
    return True


def plan_budget(Y: ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> shares.Budget:
    if type(policy) is TinyProp:
        line = policy.S_min, policy.S_max, policy.zeta**depth, Y_max
    elif type(policy) is Fixed:
        line = policy.ratio, policy.ratio, 1.0, Y_max
    else:
        return shares.plan_budget(Y, N, policy, Y_max, depth)
    ratio, K = np.empty(len(Y)), np.empty(len(Y), np.int64)
    if not _on_a_line(ALONE, Y, N, line, ratio, K):
        return shares.plan_budget(Y, N, policy, Y_max, depth)
    return shares.Budget(Y, Y_max, ratio, K, N, True)
