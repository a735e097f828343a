"""The planners against a search over every legal sequence of moves."""

import copy
import heapq
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsegrad_lab as sg
from sparsegrad_lab.checkpointing.rotor import leanest, optimal
from sparsegrad_lab.checkpointing.schedule import (
    Chain,
    IllegalMove,
    Machine,
    Stage,
    fewest_calls,
    simulate,
    square_root,
    store_all,
)


def cheapest(chain, budget=float("inf"), slots=None):
    """A* search over the machine's states. With `slots`, only one stage is recorded at a time.

    Otherwise a checkpoint stays until its stage is recorded, and nothing before it is replayed.
    """

    def unavoidable(machine):
        """Each stage that is left has to be recorded once, so no way is cheaper than this."""
        left = set(range(machine.next_backward + 1)) - machine.recorded
        return sum(chain.stages[i].cost for i in left)

    n, order, seen = len(chain.stages), itertools.count(), set()
    moves = [*itertools.product(("forward", "record", "store", "free", "backward"), range(n))]
    queue = [(0, next(order), Machine(chain, slots))]
    while queue:
        cost, _, machine = heapq.heappop(queue)
        if machine.next_backward < 0:
            return cost
        key = (
            frozenset(machine.stored),
            frozenset(machine.recorded),
            machine.in_hand,
            machine.next_backward,
        )
        if key in seen:
            continue
        seen.add(key)
        newest = max([*machine.stored, *(i + 1 for i in machine.recorded)], default=0)
        after = None
        for kind, i in moves:
            if kind in ("forward", "record") and i > machine.next_backward:
                continue
            if slots and kind == "record" and (machine.recorded or i != machine.next_backward):
                continue
            if not slots and kind == "free" and i not in machine.recorded:
                continue
            if not slots and kind in ("forward", "record") and i < newest:
                continue
            if after is None:  # an illegal move changes nothing, so its copy serves again
                after = copy.copy(machine)
                after.stored, after.recorded = set(machine.stored), set(machine.recorded)
            try:
                after.play(kind, i)
            except IllegalMove:
                continue
            if after.peak <= budget:
                heapq.heappush(queue, (after.cost + unavoidable(after), next(order), after))
            after = None
    return None


def test_known_counts():
    assert sg.revolve(10, 3).forward_calls == 25
    assert sg.revolve(32, 4).forward_calls == 107
    assert sg.revolve(1000, 10).forward_calls == fewest_calls(1000, 10) == 4636
    assert store_all(16).forward_calls == 16
    assert square_root(64).forward_calls == 120


@pytest.mark.parametrize("slots", [1, 2, 3, 9])
@pytest.mark.parametrize("steps", range(1, 8))
def test_revolve_equals_brute_force(steps, slots):
    chain = Chain([Stage()] * steps)
    assert simulate(sg.revolve(steps, slots), chain, slots).cost == cheapest(chain, slots=slots)


@given(st.integers(1, 120), st.integers(1, 12))
def test_revolve_is_legal_and_meets_its_formula(steps, slots):
    assert simulate(sg.revolve(steps, slots), Chain([Stage()] * steps), slots).cost == fewest_calls(
        steps, slots
    )


@st.composite
def stages(draw, scale=1):
    cost, output, inner, extra, gradients = (
        draw(st.integers(low, 6 * scale)) for low in (1, 1, 0, 0, 0)
    )
    keeps = draw(st.booleans()), draw(st.booleans())
    peaks = output + inner + extra, inner + (1 + keeps[1]) * output + gradients + extra
    return Stage(cost, output, inner, *keeps, *peaks, gradients)


@settings(max_examples=40)
@given(
    st.lists(stages(), min_size=1, max_size=5),
    st.integers(0, 5),
    st.integers(0, 3),
    st.floats(0, 1),
)
def test_the_optimal_plan_equals_brute_force(stages, loss, loss_gradients, slack):
    chain = Chain(stages, loss, loss_gradients)
    smallest, lean = leanest(chain)
    assert simulate(lean, chain).peak == smallest
    assert cheapest(chain, smallest - 1) is None
    budget = round(smallest + slack * (simulate(store_all(len(stages)), chain).peak - smallest))
    plan = simulate(optimal(chain, budget), chain)
    assert plan.peak <= budget
    assert plan.cost == cheapest(chain, budget)


@settings(max_examples=20)
@given(st.lists(stages(scale=1000), min_size=2, max_size=20), st.floats(1, 2))
def test_rounding_never_breaks_the_budget(stages, slack):
    chain = Chain(stages)
    budget = int(leanest(chain)[0] * slack)
    assert simulate(optimal(chain, budget), chain).peak <= budget


@pytest.mark.parametrize(
    ("moves", "why"),
    [
        ([("forward", 1)], "needs x1"),
        ([("store", 2)], "not in hand"),
        ([("forward", 0), ("store", 1), ("forward", 1), ("store", 2)], "slots are taken"),
        ([("free", 1)], "not stored"),
        ([("record", 0), ("backward", 0)], "no gradient yet"),
        ([("backward", 2)], "not recorded"),
    ],
)
def test_an_illegal_move_says_why(moves, why):
    machine = Machine(Chain([Stage()] * 3), slots=2)
    for move in moves[:-1]:
        machine.play(*move)
    with pytest.raises(IllegalMove, match=why):
        machine.play(*moves[-1])


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match=r"slots.*0"):
        sg.revolve(5, 0)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: sg.revolve(10**7, 3), "steps may be at most 100,000, got 10,000,000"),
        (lambda: sg.revolve(10**5, 1), "slots=1 may be at most 5,000,000"),
        (lambda: sg.GridLinear(10**4, 10**4, 1, 1), "out_segment=1 may be at most 100,000"),
        (lambda: sg.segments(10**12, 1), "max_length=1 may be at most 10,000,000"),
    ],
)
def test_a_size_past_its_limit_is_refused(make, limit):
    with pytest.raises(ValueError, match=limit):
        make()
