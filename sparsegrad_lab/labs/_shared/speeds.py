"""Reading a curve of speeds."""

from collections.abc import Sequence

import numpy as np


def break_even(shares: Sequence[float], speeds: Sequence[float]) -> float | None:
    """The share at which sparse stops being faster, between the points on either side."""
    i = next((i for i, speed in enumerate(speeds) if speed < 1), 0)
    if not i:
        return None
    pair = np.log([[speeds[i], speeds[i - 1]], [shares[i], shares[i - 1]]])
    return float(np.exp(np.interp(0, *pair)))
