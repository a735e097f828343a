"""Lesson 01 asks for the bytes that a step saves, and for a checkpoint's backward pass."""

import torch
from torch import Tensor, nn

from sparsegrad_lab.exercises.exercise import Exercise, Observed, between, gradient, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import watch


def saved_bytes(batch: int, width: int, depth: int) -> int:
    images = batch * 784
    per_block = 2 * batch * width  # GELU's input, and the next Linear's input
    return 4 * (images + depth * per_block)


def _from_shapes_alone(function: Function) -> None:
    if watch(lambda: function(2, 16, 2)).products:
        raise Wrong("it runs a model to get them. Compute the result from the shapes alone.")


SAVED_BYTES = Exercise(
    solution=saved_bytes,
    rule=_from_shapes_alone,
    cases=lambda: [
        (1, 100, 1),
        *((batch, 10 * between(3, 20), between(2, 12)) for batch in range(2, 6)),
    ],
    hints=(
        "List the tensors that each layer stores, as the cell above printed them. Do not count the "
        "weights.",
        "The first Linear stores the images, of shape (batch, 784). Then each block adds two "
        "tensors of shape (batch, width).",
    ),
    mistakes={
        "You count numbers, and not bytes. Each number takes 4 bytes.": (
            lambda b, w, d: saved_bytes(b, w, d) // 4
        ),
        "The images are missing. The first Linear saves its input too, so add them.": (
            lambda b, w, d: 8 * b * w * d
        ),
        "You count one tensor for each block, which would be right for ReLU. With GELU there are "
        "two: GELU saves its input, and the next Linear saves GELU's output.": (
            lambda b, w, d: 4 * b * (784 + w * d)
        ),
        "One tensor is missing. The head (the last Linear) saves the last block's output.": (
            lambda b, w, d: saved_bytes(b, w, d) - 4 * b * w
        ),
        "You count one tensor of shape (batch, width) too many. Each block adds two, and the last "
        "block's two already include the head's input.": (
            lambda b, w, d: saved_bytes(b, w, d) + 4 * b * w
        ),
        "You count the head's output, but no layer saves it. Leave it out.": (
            lambda b, w, d: saved_bytes(b, w, d) + 4 * b * 10
        ),
        "That is the result for one sample. Multiply it by `batch`.": (
            lambda b, w, d: saved_bytes(1, w, d)
        ),
    },
)


def replay(segment: nn.Module, x: Tensor, g: Tensor) -> Tensor | None:
    x = x.detach().requires_grad_()  # a new leaf, so that this backward stops here
    with torch.enable_grad():
        segment(x).backward(g)  # it also fills the parameters' .grad
    return x.grad


def _in_a_backward_pass(function: Function, segment: nn.Module, x: Tensor, g: Tensor) -> Observed:
    """Calls the answer as autograd would, and returns the gradients of x and the parameters."""
    earlier = x.requires_grad_()
    x = earlier.clone()  # the result of earlier layers
    with torch.no_grad():
        grad_x = function(segment, x, g)
    if earlier.grad is not None:
        raise Wrong(
            "ran the backward pass through the layers before x too. Autograd will do that itself "
            "later. Detach x before you run the segment."
        )
    grads = {f"the gradient of parameter {n!r}": gradient(p) for n, p in segment.named_parameters()}
    return {"the gradient of x": grad_x} | grads


@torch.enable_grad()
def _for_x_alone(segment: nn.Module, x: Tensor, g: Tensor) -> Tensor:
    return torch.autograd.grad(segment(x), x, g)[0]


REPLAY = Exercise(
    solution=replay,
    observe=_in_a_backward_pass,
    cases=lambda: [
        (nn.Sequential(nn.Linear(m, 5), nn.GELU(), nn.Linear(5, n)), numbers(b, m), numbers(b, n))
        for b, m, n in [(2, 3, 2), (4, 6, 6), (1, 8, 3)]
    ],
    hints=(
        "The forward pass built no graph, so run the segment again. Autograd is off during the "
        "backward pass, so you must turn it on first.",
        "Use `x.detach().requires_grad_()` as the input, so that it gets its own `.grad`. Inside "
        "`torch.enable_grad()`, run the segment and call `backward(g)` on its output.",
    ),
    mistakes={
        "The segment's parameters got no gradient. Call backward(g) on the output, which fills "
        "every .grad. torch.autograd.grad only returns the gradients that you ask for.": (
            _for_x_alone
        ),
        "Your code ignores g, as if the loss were the sum of the output. Call backward(g) on the "
        "output.": lambda segment, x, g: replay(segment, x, torch.ones_like(g)),
    },
    errors={
        "does not require grad": "Autograd is off during the backward pass. Use "
        "torch.enable_grad() to turn it on.",
        "scalar outputs": "backward() needs the output gradient as its argument. Call backward(g).",
        "None": "x is the result of earlier layers, so autograd does not fill its .grad. Use x = "
        "x.detach().requires_grad_(), and return x.grad at the end.",
    },
)
