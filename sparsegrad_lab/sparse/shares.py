"""How many entries each sample may keep: from its error Y and the layer's Y_max to its K.

Y_max needs care when batches differ in size. A mean loss divides each gradient by the size of its
batch. A sample in a batch of 8 then seems four times as wrong as it does in a batch of 32, and a
plain running maximum would never forget it.

A layer cannot see what the loss divides by: nothing, the number of samples, or the number of
tokens. So it keeps a record for each of these divisors, with the division undone. Under a wrong
divisor some batches stand out, and inflate that record's maximum. The layer therefore follows the
record that gives the smallest Y_max for a batch of average size. While all batches are equal, so
are the records, and Y_max is the published one.

For example, take a mean loss and batches of 32, 32 and 8, whose largest errors are 1, 1 and 4. The
record for "nothing" has a maximum of 4 in 3 batches. The record for "samples" scales the last error
by 8 / 32, and has a maximum of 1 in 2.25 batches of 32. Dividing by the number of batches brings
both to one scale, and 1 / 2.25 is less than 4 / 3. So the layer keeps a Y_max of 1, and uses
1 × 32 / 8 = 4 for the short batch.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsegrad_lab.sparse.policies import Policy, TinyProp

SLACK = 1e-6  # by which rounding may take a share outside 0 to 1

# The largest divisor so far, the largest error as it would have been with that divisor, and how
# many batches of that size all the batches add up to. `torch.load` accepts such plain tuples.
Record = tuple[int, float, float]
History = tuple[float, Sequence[Record]]  # the layer's Y_max, and a record for each divisor


def add_batch(
    history: History, errors: list[float], divisors: Sequence[int], decay: float, precision: str
) -> tuple[History, float]:
    """Returns the history with this batch's errors in it, and Y_max at this batch's scale.

    `precision` is "f" or "d", as in the state dict, so that a resumed run is exact.
    """
    stored_max, before = history
    if not errors:
        return history, stored_max
    before = before or [(divisor, stored_max, 0.0) for divisor in divisors]
    batch_max, records, least = max(errors), [], math.inf
    for (old_divisor, largest, batches), divisor in zip(before, divisors, strict=True):
        new_divisor = max(old_divisor, divisor)
        old_scale, batch_scale = decay * (old_divisor / new_divisor), divisor / new_divisor
        (largest,) = array(precision, [max(largest * old_scale, batch_max * batch_scale)])
        batches = batches * old_scale + batch_scale
        records.append((new_divisor, largest, batches))
        if largest / batches <= least:
            least, stored_max, scale = largest / batches, largest, batch_scale
    return (stored_max, tuple(records)), max(stored_max / scale, batch_max)


class Shares(NamedTuple):
    """What the policy allows one batch. The arrays have one entry per sample."""

    Y: np.ndarray  # the error, sum |g|
    Y_max: float  # the largest Y so far, this batch included, at this batch's scale
    ratio: np.ndarray  # the share to keep, from the policy; `record` has the same name for it
    K: np.ndarray  # the number of entries to keep
    N: int  # the number of entries that a sample has
    finite: bool  # False if any sample has an inf or a NaN


def plan_shares(Y: np.ndarray, N: int, policy: Policy, Y_max: float, depth: int) -> Shares:
    """Returns each sample's share, and K, which is share × N rounded and at least 1."""
    errors = Y.tolist()  # on a batch's few numbers, Python's own functions beat numpy's
    if not all(map(math.isfinite, errors)):
        # A sample with an inf or a NaN keeps everything: GradScaler has to see it.
        finite, ratio, K = np.isfinite(Y), np.ones(len(Y)), np.full(len(Y), N, np.int64)
        rest = plan_shares(Y[finite], N, policy, Y_max, depth)
        ratio[finite], K[finite] = rest.ratio, rest.K
        return Shares(Y, Y_max, ratio, K, N, finite=False)
    if not errors:
        return Shares(Y, Y_max, np.empty(0), np.empty(0, np.int64), N, finite=True)
    ratio, least, most = _ask_policy(policy, Y, Y_max, depth)
    K = np.rint(ratio * N).astype(np.int64)  # half goes to even
    if least * N < 1 or most > 1:
        K = np.minimum(np.maximum(K, 1), N)
    return Shares(Y, Y_max, ratio, K, N, finite=True)


def _ask_policy(
    policy: Policy, Y: np.ndarray, Y_max: float, depth: int
) -> tuple[np.ndarray, float, float]:
    """Returns the share for each Y, the least and the largest, after checking a user's policy."""
    share = policy.share(Y.astype(np.float64), Y_max, depth)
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
