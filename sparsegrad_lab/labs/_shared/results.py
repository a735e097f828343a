"""What an experiment gives a lab.

A result is made from the values of the lab's controls. Its constructor builds the calls of the
recipe, runs them, and keeps what the picture needs. Nothing changes it afterwards. The picture,
the summary, the CSV file and the script are all read from this one object, so they agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sparsegrad_lab.labs._shared.calls import Cache, Call

Settings = SimpleNamespace  # each control's value, under the control's name
Table = Iterator[tuple[object, ...]]  # a header, and then the rows
Progress = Callable[[float], None]  # is told the share of the work that is done


class Result(ABC):
    """The numbers that a lab shows for one setting of its controls."""

    calls: Sequence[Call[object]]  # the calls that its script makes
    figures: str  # what the script prints, in labs whose summary is that text

    @abstractmethod
    def table(self) -> Table:
        """Yields the rows of the CSV file."""

    def __str__(self) -> str:
        """Returns the summary."""
        return self.figures


class SlowResult(Result):
    """The result of training or timing, which takes too long to follow a slider.

    Its constructor only looks up what was measured earlier, in a cache that is called `found`.
    The lab's button calls `measure`, which adds to that cache.
    """

    job: Call[object]  # each of its turns is one measurement
    is_timing = True  # a timing differs from run to run, so it is worth taking again

    def measure(self, found: Cache, progress: Progress) -> None:
        """Runs the turns that are missing. If none is, a timing is taken again from the start.

        The old timings then stay until all of the new ones are there.
        """
        turns, retaken = list(self.job.turns()), Cache()
        missing = [turn for turn in turns if turn not in found]
        again = turns if self.is_timing and not missing else []
        for done, turn in enumerate(missing or again, 1):
            (found if missing else retaken).put(turn, turn.run())
            progress(done / len(missing or again))
        for turn in again:
            found.put(turn, retaken[turn])


def break_even(shares: Sequence[float], speeds: Sequence[float]) -> float | None:
    """Returns the share beyond which sparse is never faster, or None if it was not measured.

    It lies on the straight line, on logarithmic axes, between the points on either side.
    """
    last = max((i for i, speed in enumerate(speeds) if speed >= 1), default=None)
    if last is None or last == len(speeds) - 1:
        return None
    pair = np.log([[speeds[last + 1], speeds[last]], [shares[last + 1], shares[last]]])
    return float(np.exp(np.interp(0, *pair)))
