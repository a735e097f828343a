"""Exercises of your own. This file is not handed out, and only marking can import it.

To set the one below, give an assignment an answer cell for `relu_backward`, and these tests:

    assert relu_backward(torch.tensor([3.0, 4.0]), torch.tensor([1.0, -1.0])).tolist() == [3, 0]
    ### BEGIN HIDDEN TESTS
    from own_exercises import RELU_BACKWARD
    from sparsegrad_lab.exercises.homework import require
    require(relu_backward, RELU_BACKWARD, seeds=[1, 2])
    ### END HIDDEN TESTS
"""

import torch

from sparsegrad_lab.exercises import Exercise


def relu_backward(g, x):
    return g * (x > 0)


RELU_BACKWARD = Exercise(
    solution=relu_backward,
    cases=lambda: [(torch.randn(shape), torch.randn(shape)) for shape in [(2, 4), (16, 50)]],
    hints=["ReLU's slope is 1 where its input is positive, and 0 elsewhere."],
    mistakes={"The mask comes from x, and not from g.": lambda g, x: g.relu()},
)
