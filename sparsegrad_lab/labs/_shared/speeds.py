"""Reading a curve of speeds."""

from collections.abc import Sequence

import numpy as np


def break_even(shares: Sequence[float], speeds: Sequence[float]) -> float | None:
    """The share beyond which sparse is never faster, between the points on either side."""
    last = max((i for i, speed in enumerate(speeds) if speed >= 1), default=None)
    if last is None or last == len(speeds) - 1:
        return None
    pair = np.log([[speeds[last + 1], speeds[last]], [shares[last + 1], shares[last]]])
    return float(np.exp(np.interp(0, *pair)))
