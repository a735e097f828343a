"""From the samples' errors to the number of entries that each may keep."""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsegrad_lab.sparse.policies import Policy, TinyProp

SLACK = 1e-6  # by which rounding may take a share outside 0 to 1


class Budget(NamedTuple):
    """What the policy allows one batch. The arrays have one entry per sample."""

    Y: np.ndarray  # the error, sum |g|
    Y_max: float  # the largest Y so far, this batch included, at this batch's scale
    ratio: np.ndarray  # the policy's share, before rounding
    K: np.ndarray  # entries to keep
    N: int  # entries there are
    finite: bool  # False if any sample has an inf or a NaN


def plan_budget(Y: np.ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> Budget:
    errors = Y.tolist()  # on a batch's few numbers, Python's own functions beat numpy's
    if not all(map(math.isfinite, errors)):
        # A sample with an inf or a NaN keeps everything: GradScaler has to see it.
        finite, ratio, K = np.isfinite(Y), np.ones(len(Y)), np.full(len(Y), N, np.int64)
        rest = plan_budget(Y[finite], N, policy, Y_max, depth)
        ratio[finite], K[finite] = rest.ratio, rest.K
        return Budget(Y, Y_max, ratio, K, N, finite=False)
    if not errors:
        return Budget(Y, Y_max, np.empty(0), np.empty(0, np.int64), N, finite=True)
    ratio, least, most = shares(policy, Y, Y_max, depth)
    K = np.rint(ratio * N).astype(np.int64)  # half goes to even
    if least * N < 1 or most > 1:
        K = np.minimum(np.maximum(K, 1), N)
    return Budget(Y, Y_max, ratio, K, N, True)


def shares(
    policy: Policy, Y: np.ndarray, Y_max: float, depth: int
) -> tuple[np.ndarray, float, float]:
    """The share for each Y, the least and the largest. A user's rule may return anything."""
    share: Any = policy.share(Y.astype(np.float64), Y_max, depth)
    ratio = np.asarray(share)
    if ratio.dtype.kind not in "biuf" or ratio.shape not in (Y.shape, ()):
        got = f"{share!r:.80} of shape {ratio.shape}"
    else:
        ratio = ratio.astype(np.float64) if ratio.shape else np.full(Y.shape, ratio, np.float64)
        each = ratio.tolist()
        least, most = min(each), max(each)
        is_ours = type(policy) is TinyProp  # which passes 1 only at compat's depths below 0
        if is_ours or (least >= -SLACK and most <= 1 + SLACK and not math.isnan(sum(each))):
            return ratio, least, most
        wrong = next(i for i, one in enumerate(each) if not -SLACK <= one <= 1 + SLACK)
        got = f"{each[wrong]:g} for Y = {Y[wrong]:g}"
    raise ValueError(
        f"{type(policy).__name__}.share must return one number from 0 to 1 for each of the "
        f"{len(Y)} samples, got {got}"
    )
