"""The best game, move by move."""

from typing import Any


def describe(schedule: Any) -> str:
    moves = (f"  {kind} {stage}" for kind, stage in schedule.actions)
    return "\n".join([f"The optimum is {schedule.forward_calls} forward calls:", *moves])
