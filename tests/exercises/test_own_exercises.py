"""An instructor's own exercise, and the seeds and the assertion that homework is marked with."""

import inspect
import sys
from functools import partial

import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from sparsegrad_lab.exercises import Exercise, check, hint, homework, solution


def relu_backward(g, x):
    return g * (x > 0)


def pairs():
    return [(torch.randn(shape), torch.randn(shape)) for shape in [(2, 4), (16, 50)]]


RELU = Exercise(
    solution=relu_backward,
    cases=pairs,
    hints=["Where is the slope 1?"],
    mistakes={"The mask comes from x.": lambda g, x: g.relu()},
)


@pytest.fixture
def shown():
    """Calls a function, and gives what a notebook would show of it."""

    def capture(function, *arguments):
        with capture_output() as captured:
            function(*arguments)
        return captured

    InteractiveShell.instance()
    yield capture
    InteractiveShell.clear_instance()


def test_an_own_exercise_is_marked_like_a_bundled_one(shown):
    def by_autograd(g, x):
        return torch.autograd.grad(x.requires_grad_().relu(), x, g)[0]

    assert check(by_autograd, RELU).message == "relu_backward is right on all 2 cases."
    verdict = check(lambda g, x: torch.where(g > 0, g, 0), RELU)
    assert not verdict.passed
    assert "The mask comes from x." in verdict.message
    help = shown(verdict._ipython_display_).outputs[-1].data["text/markdown"]
    assert hint(RELU).data in help
    assert "solution" not in help.lower()
    assert "def relu_backward(g, x):\n    return g * (x > 0)\n" in solution(RELU).data


KINDS = {
    "a matrix from an integer": (lambda n: torch.ones(n, n).tril(), [(2,), (30,)]),
    "a fraction from integers": (lambda a, b: a / b, [(1, 3), (-2, 7)]),
    "counts that are not positive": (lambda n: -n, [(0,), (4,)]),
    "many counts": (lambda n: n * n, [(n,) for n in range(1, 40)]),
    "a default": (lambda x, scale=2.0: scale * x, [(torch.ones(2),), (torch.ones(2), 3.0)]),
    "any number of arguments": (lambda *xs: sum(xs), [(1, 2, 3), (4,)]),
    "no arguments": (lambda: 3, [()]),
    "a NaN and an infinity": (torch.Tensor.neg, [(torch.tensor([torch.nan, torch.inf, 1]),)]),
    "a torch function": (torch.cumsum, [(torch.arange(4.0), 0)]),
    "an empty result first": (lambda x: x[x > 1], [(torch.zeros(3),), (torch.arange(4.0),)]),
    "numpy": (lambda a: a.cumsum(), [(np.arange(5),), (np.linspace(0, 1, 4),)]),
    "a partial": (partial(lambda a, b: a + b, 1), [(2,)]),
}


@pytest.mark.parametrize(("right", "cases"), KINDS.values(), ids=KINDS)
def test_any_kind_of_exercise_is_marked_and_drawn(right, cases):
    exercise = Exercise(solution=right, cases=lambda: cases)
    answers = [lambda *case: right(*case), lambda *case: right(*case) + 1, lambda *case: 1 / 0]
    verdicts = [check(answer, exercise) for answer in answers]
    assert [verdict.passed for verdict in verdicts] == [True, False, False]
    assert all(verdict.png.startswith(b"\x89PNG") for verdict in verdicts)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"solution": "relu"}, "solution must be a function, got 'relu'"),
        ({"cases": [(1, 2)]}, r"cases must be a function, got \[\(1, 2\)\]"),
        ({"hints": "One hint"}, "hints must be a list of strings, got 'One hint'"),
        ({"mistakes": {relu_backward: "Said"}}, "mistakes must map messages to functions"),
        ({"errors": ["Said"]}, "errors must map parts of messages to causes"),
        ({"observe": lambda function, g, x: function(g, x)}, "observe must return a dict"),
        ({"cases": list}, r"cases must return a list of argument tuples.*got \[\]"),
        ({"cases": lambda: [torch.ones(2)]}, r"argument tuples.*got \[\[1, 1\]\]"),
        ({"cases": lambda: [(1,)]}, r"solution must solve \(1\), but it raised TypeError"),
        ({"solution": lambda g, x: (g, x[0])}, "solution must solve.*one shape"),
    ],
)
def test_an_author_s_fault_is_raised_and_not_blamed_on_the_answer(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(relu_backward, Exercise(**{"solution": relu_backward, "cases": pairs} | fields))


def test_a_rule_fails_an_answer_by_an_assertion_or_by_false():
    def no_loop(function):
        if "for " in inspect.getsource(function):
            raise AssertionError("it has a loop.")

    def looping(g, x):
        return torch.stack([relu_backward(*row) for row in zip(g, x, strict=True)])

    for rule, reason in [(no_loop, "it has a loop."), (lambda f: f is not looping, "not in the")]:
        exercise = Exercise(solution=relu_backward, cases=pairs, rule=rule)
        assert check(relu_backward, exercise).passed
        assert f"gets the right numbers, but {reason}" in check(looping, exercise).message
    with pytest.raises(ValueError, match="has hints, got relu_backward"):
        hint(exercise)


def test_rounding_fails_no_right_answer_on_any_seed():
    """Tenths often add up to 0 or to a half, where the order of the sum decides the result."""

    def tenths():
        return [(torch.randint(-30, 31, (6,)) / 10,)]

    def rounded_sum(x):
        return x.sum().round().long()

    def backwards(x):
        return round(float(sum(x.flip(0))))

    exercise, differing = Exercise(solution=rounded_sum, cases=tenths), 0
    for seed in range(200):
        torch.manual_seed(seed)
        differing += backwards(*(case := tenths()[0])) != rounded_sum(*case)
        assert check(backwards, exercise, seed=seed).passed, seed
    assert differing
    assert torch.get_default_dtype() == torch.float32


def test_a_rare_mistake_and_an_inexact_formula_are_not_taken_for_rounding():
    def wrong_above_2(g, x):
        return relu_backward(g, x) * (x < 2)

    exercise = Exercise(solution=relu_backward, cases=lambda: pairs()[:1])
    seen = []
    for seed in range(30):
        torch.manual_seed(seed)
        seen.append(bool((pairs()[0][1] >= 2).any()))
        assert check(wrong_above_2, exercise, seed=seed).passed != seen[-1]
    assert any(seen)

    variance = Exercise(solution=torch.var, cases=lambda: [(1000 + torch.randn(50),)])
    assert not check(lambda x: (x.square().sum() - x.sum() ** 2 / 50) / 49, variance).passed


def test_a_seed_decides_the_cases():
    def cases_of(seed):
        seen = []
        check(lambda g, x: seen.append(g.tolist()), RELU, seed=seed)
        return seen

    assert cases_of(1) == cases_of(1) != cases_of(2)
    with pytest.raises(ValueError, match="seed must be an integer of at least 0, got -1"):
        cases_of(-1)
    with pytest.raises(ValueError, match=r"seeds must be a list of at least one integer, got \[\]"):
        homework.require(relu_backward, RELU, seeds=[])


def test_a_right_answer_that_warns_writes_nothing_that_would_cost_its_points(shown):
    def noisy(g, x):
        print("a warning", file=sys.stderr)
        return relu_backward(g, x)

    captured = shown(homework.require, noisy, RELU)
    assert (captured.stderr, captured.stdout) == ("", "a warning\n" * 2)


def test_homework_gives_hints_and_no_way_to_the_solution(shown):
    def require():
        with pytest.raises(AssertionError, match="No points yet: T is wrong"):
            homework.require(lambda n, c: 0, "T")

    for step in (require, homework.check(lambda n, c: 0, "T")._ipython_display_):
        help = shown(step).outputs[-1].data["text/markdown"]
        assert hint("T", 2).data in help
        assert "solution" not in help.lower()
