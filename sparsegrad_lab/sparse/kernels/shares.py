"""The compiled twin of `plan_budget`, for the two built-in policies.

It is little arithmetic. But a layer's products push numpy's code out of the caches, and fetching
it again for a few numbers takes a tenth of a small model's step.
"""

import numpy as np
from numpy import ndarray

from sparsegrad_lab._kernels.runtime import ALONE, Team, kernel
from sparsegrad_lab.sparse import shares
from sparsegrad_lab.sparse.policies import Fixed, Policy, TinyProp


@kernel("float32[::1], int64, UniTuple(float64, 4), float64[::1], int64[::1]")
def _on_a_line(
    team: Team, Y: ndarray, N: int, line: tuple[float, ...], ratio: ndarray, K: ndarray
) -> float:
    """Returns the new Y_max, or -1 if a sample is not finite."""
    S_min, S_max, damping, Y_max = line
    Y_max = np.float64(np.float32(Y_max))
    for error in Y:
        if not error < np.inf:
            return -1.0
        Y_max = max(Y_max, np.float64(error))
    for i in range(len(Y)):
        ratio[i] = (S_min + (S_max - S_min) * Y[i] / (Y_max or 1.0)) * damping
        K[i] = min(max(np.rint(N * ratio[i]), 1), N)
    return Y_max


def plan_budget(Y: ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> shares.Budget:
    if type(policy) is TinyProp:
        line = policy.S_min, policy.S_max, policy.zeta**depth, Y_max * policy.decay
    elif type(policy) is Fixed:
        line = policy.ratio, policy.ratio, 1.0, float(Y_max)
    else:
        return shares.plan_budget(Y, N, policy, Y_max, depth)
    ratio, K = np.empty(len(Y)), np.empty(len(Y), np.int64)
    if (largest := _on_a_line(ALONE, Y, N, line, ratio, K)) < 0:
        return shares.plan_budget(Y, N, policy, Y_max, depth)
    return shares.Budget(Y, largest, ratio, K, N, True)
