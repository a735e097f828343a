"""Y_max, the largest error that a layer has seen, when batches differ in size.

A mean loss divides each gradient by the size of its batch. A sample in a batch of 8 then seems
four times as wrong as it does in a batch of 32, and a plain running maximum would never forget it.

A layer cannot see what the loss divides by: nothing, the number of samples, or the number of
tokens. So it keeps a record for each of these divisors, with the division undone. Under a wrong
divisor some batches stand out, and inflate that record's maximum. The layer therefore follows the
record that gives the smallest Y_max for a batch of average size. While all batches are equal, so
are the records, and Y_max is the published one.
"""

import math
from array import array
from collections.abc import Sequence

# The largest divisor so far, the largest error as it would have been with that divisor, and how
# many batches of that size all the batches add up to. `torch.load` accepts such plain tuples.
Record = tuple[int, float, float]
History = tuple[float, Sequence[Record]]  # the layer's Y_max, and a record for each divisor


def with_batch(
    history: History, errors: list[float], divisors: Sequence[int], decay: float, precision: str
) -> tuple[History, float]:
    """Return the history with this batch's errors in it, and Y_max at this batch's scale.

    `precision` is "f" or "d", as in the state dict, so that a resumed run is exact.
    """
    Y_max, before = history
    if not errors:
        return history, Y_max
    before = before or [(divisor, Y_max, 0.0) for divisor in divisors]
    top, records, least = max(errors), [], math.inf
    for (unit, largest, batches), divisor in zip(before, divisors, strict=True):
        most = max(unit, divisor)
        old, new = decay * (unit / most), divisor / most
        (largest,) = array(precision, [max(largest * old, top * new)])
        batches = batches * old + new
        records.append((most, largest, batches))
        if largest / batches <= least:
            least, Y_max, scale = largest / batches, largest, new
    return (Y_max, tuple(records)), max(Y_max / scale, top)
