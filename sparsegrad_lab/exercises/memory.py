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
        raise Wrong("it runs a model to get them. Work the count out from the shapes alone.")


SAVED_BYTES = Exercise(
    solution=saved_bytes,
    rule=_from_shapes_alone,
    cases=lambda: [
        (1, 100, 1),
        *((batch, 10 * between(3, 20), between(2, 12)) for batch in range(2, 6)),
    ],
    hints=(
        "List what each layer keeps, as the cell above printed it. Weights do not count.",
        "The first Linear keeps the images. Then each block adds two tensors of (batch, width).",
    ),
    mistakes={
        "That counts numbers. Each one takes 4 bytes.": lambda b, w, d: saved_bytes(b, w, d) // 4,
        "The images are missing: the first Linear keeps its input too.": (
            lambda b, w, d: 8 * b * w * d
        ),
        "That is one tensor a block, which would be right for ReLU. GELU keeps its input, and "
        "the next Linear keeps GELU's output.": lambda b, w, d: 4 * b * (784 + w * d),
        "One tensor is missing: the head keeps the last block's output.": (
            lambda b, w, d: saved_bytes(b, w, d) - 4 * b * w
        ),
        "There is one tensor of (batch, width) too many. Each block adds two, and the head's "
        "input is one of the last block's.": lambda b, w, d: saved_bytes(b, w, d) + 4 * b * w,
        "The head's output is counted, but no layer keeps it.": (
            lambda b, w, d: saved_bytes(b, w, d) + 4 * b * 10
        ),
        "That is for one sample. Each tensor has batch rows.": lambda b, w, d: saved_bytes(1, w, d),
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
        raise Wrong("went on into the layers before x, which autograd will do again. Detach x.")
    grads = {f"the gradient of segment's {n!r}": gradient(p) for n, p in segment.named_parameters()}
    return {"x's gradient": grad_x} | grads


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
        "Forward recorded nothing, so run the segment again. Autograd is off during backward.",
        "Make `x` a new leaf with `detach().requires_grad_()`. Inside `torch.enable_grad()`, run "
        "the segment and call `backward(g)` on its output.",
    ),
    mistakes={
        "The segment's parameters got no gradient. autograd.grad returns only what it is asked "
        "for, and backward() fills every .grad.": _for_x_alone,
        "That ignores g, as if the loss were the output's sum. Pass it on: backward(g).": (
            lambda segment, x, g: replay(segment, x, torch.ones_like(g))
        ),
    },
    errors={
        "does not require grad": "Autograd is off during backward. Use torch.enable_grad().",
        "scalar outputs": "backward() needs the output's gradient: backward(g).",
        "None": "Only a leaf gets a .grad, and x is the result of earlier layers. Detach it, "
        "call requires_grad_(), and return its .grad at the end.",
    },
)
