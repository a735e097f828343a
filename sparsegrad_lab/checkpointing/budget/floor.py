"""What the user is told when a budget cannot be met."""

from collections.abc import Mapping

from sparsegrad_lab._internal.units import format_bytes

PARTS = {
    "gradients": "gradients",
    "activations": "activations that stay, such as each block's input and the output",
    "recomputed": "one block's activations, made again",
    "stage": "that stage's activations and their gradients, with the output",
    "scratch": "an op's scratch space",
}


def explain(where: str, kinds: Mapping[str, int]) -> str:
    """Returns what sets the smallest budget. `kinds` has the bytes of each kind at the peak."""
    total = sum(kinds.values())
    large = sorted(
        (kind for kind in PARTS if kinds.get(kind, 0) > total / 20), key=kinds.__getitem__
    )
    parts = "; ".join(f"{format_bytes(kinds[kind])} of {PARTS[kind]}" for kind in reversed(large))
    by_weights = large[-1:] == ["gradients"]
    advice = "Freeze some layers, or use a smaller batch" if by_weights else "Use a smaller batch"
    return f"The floor is set at {where}, by {parts}. {advice}"


def unit_hint(budget: float) -> str:
    """Returns the advice for a budget so small that it must have been meant in a larger unit."""
    return f"The budget is in bytes: write {budget} * 2**20 for MiB, or {budget} * 2**30 for GiB"


class BudgetTooSmall(ValueError):
    def __init__(self, budget: int, smallest: int, why: str = "") -> None:
        super().__init__(budget, smallest, why)
        self.smallest = smallest

    def __str__(self) -> str:
        budget, smallest, why = self.args
        why = unit_hint(budget) if 1 < budget < min(1024, smallest // 16) else why
        return (
            f"budget_bytes={budget} cannot be met: the smallest budget that can is {smallest} "
            f"bytes ({format_bytes(smallest)}){f'. {why}' if why else ''}"
        )
