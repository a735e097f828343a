"""Lesson 12 asks for the bytes of a step, a LoRA layer, and the update inside backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab.exercises.exercise import Case, Exercise, Observed, between, gradient, numbers
from sparsegrad_lab.exercises.verdict import Function, Wrong
from sparsegrad_lab.exercises.work import watch


def step_bytes(frozen: int, trained: int, size: int, states: int) -> int:
    return size * (frozen + trained * (2 + states))


STEP_BYTES = Exercise(
    solution=step_bytes,
    cases=lambda: [
        (0, 10, 4, 2),
        *((between(5, 30), between(2, 9), *rest) for rest in [(4, 2), (2, 2), (4, 0), (2, 1)]),
    ],
    hints=(
        "First count the stored numbers. A frozen parameter needs only one: its weight.",
        "A trained parameter needs its weight, its gradient and `states` more numbers. Each number "
        "takes `size` bytes.",
    ),
    mistakes={
        "You count too much for the frozen parameters. They have no gradient and no optimizer "
        "state, so count only their weights.": [
            lambda f, t, size, states: step_bytes(0, f + t, size, states),
            lambda f, t, size, states: step_bytes(2 * f, t, size, states),
        ],
        "The frozen weights are missing. They are in memory too, so add them.": (
            lambda f, *rest: step_bytes(0, *rest)
        ),
        "You count one number too few for each trained parameter. It has both a weight and a "
        "gradient, as well as its optimizer state.": (
            lambda f, t, size, states: step_bytes(f, t, size, states - 1)
        ),
        "The argument `size` is not used. Multiply the count of numbers by it.": [
            lambda f, t, size, states: step_bytes(f, t, 1, states),
            lambda f, t, size, states: step_bytes(f, t, 4, states),
        ],
    },
)


def lora(x: Tensor, W: Tensor, A: Tensor, B: Tensor, alpha: float) -> Tensor:
    return x @ W.T + alpha / len(A) * ((x @ A.T) @ B.T)


def _lora_case(samples: int, inputs: int, outputs: int, rank: int) -> Case:
    shapes = (samples, inputs), (outputs, inputs), (rank, inputs), (outputs, rank)
    return *(numbers(*shape) for shape in shapes), between(5, 9)


def _output_and_gradients(function: Function, x: Tensor, W: Tensor, *rest: Any) -> Observed:
    A, B, alpha = rest
    y = function(x.requires_grad_(), W, A.requires_grad_(), B.requires_grad_(), alpha)
    if not (isinstance(y, Tensor) and y.requires_grad):
        raise Wrong(f"must return a tensor that requires a gradient, got {y!r:.80}")
    y.sin().sum().backward()
    return {"the output": y} | {
        f"the gradient of {n}": gradient(t) for n, t in zip("xAB", (x, A, B), strict=True)
    }


def _stays_thin(function: Function) -> None:
    case = _lora_case(2, 90, 80, 3)
    if watch(partial(_output_and_gradients, function, *case)).written >= case[1].numel():
        raise Wrong(
            "it makes a matrix as large as W, and the backward pass then makes that matrix's "
            "gradient. Multiply x by A.T first, and the result by B.T."
        )


LORA = Exercise(
    solution=lora,
    cases=lambda: [_lora_case(*sizes) for sizes in [(2, 3, 4, 2), (3, 5, 5, 1), (4, 9, 6, 3)]],
    observe=_output_and_gradients,
    rule=_stays_thin,
    hints=(
        "The frozen layer gives `x @ W.T`. Also pass x through two linear layers, first A and then "
        "B. Multiply that result by alpha / rank, and add it.",
        "The rank is `len(A)`, and `x @ A.T` has that many columns.",
    ),
    mistakes={
        "The term with A and B has the wrong factor. Multiply it by alpha / rank, where rank is "
        "len(A).": [
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / 8),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / A.shape[1]),
            lambda x, W, A, B, alpha: lora(x, W, A, B, len(A)),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A)),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / len(B)),
        ],
        "The frozen layer's own output is missing. Add x @ W.T.": (
            lambda x, W, *rest: lora(x, 0 * W, *rest)
        ),
        "You also multiply x @ W.T by alpha / rank. Multiply only the term with A and B.": (
            lambda x, W, A, B, alpha: lora(x, alpha / len(A) * W, A, B, alpha)
        ),
        "The gradient of x lacks the part that passes through W. W is frozen, but earlier layers "
        "still need the gradient. Do not use detach() or no_grad() on x @ W.T.": (
            lambda x, W, *rest: lora(x, 0 * W, *rest) + (x @ W.T).detach()
        ),
    },
)


def sgd_in_backward(model: nn.Module, lr: Any) -> list:
    def update(p: Tensor) -> None:
        with torch.no_grad():
            p -= lr * p.grad
        p.grad = None

    trained = [p for p in model.parameters() if p.requires_grad]
    return [p.register_post_accumulate_grad_hook(update) for p in trained]


def _hooks_but(sign: int = 1, left: Function = lambda grad: None, last: bool = False) -> Function:
    """Returns `sgd_in_backward` with another sign, a gradient that is left, or a closure bug."""

    def attach(model: nn.Module, lr: float) -> list:
        def update(p: Any) -> None:
            if (p := trained[-1] if last else p).grad is not None:
                p.data -= sign * lr * p.grad
                p.grad = left(p.grad)

        trained = [p for p in model.parameters() if p.requires_grad]
        return [p.register_post_accumulate_grad_hook(update) for p in trained]

    return attach


def _network(width: int, frozen: bool) -> Case:
    """Returns a model that uses its first layer twice, and a learning rate."""
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.bias.requires_grad_(not frozen)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first), between(1, 9) / 20


def _two_steps(function: Function, model: Any, lr: float) -> Observed:
    handles, x = function(model, lr), torch.randn(3, model[0].in_features).to(model[0].weight)
    if not (isinstance(handles, list | tuple) and all(hasattr(h, "remove") for h in handles)):
        raise Wrong(f"must return a list of the hooks' handles, got {handles!r:.80}")
    for _ in range(2):
        model(x).square().mean().backward()
    left = sum(p.grad is not None for p in model.parameters())
    for handle in handles:
        handle.remove()
    model(x).sum().backward()  # This must change no weight.
    weights = nn.utils.parameters_to_vector(model.parameters())
    return {"the weights after two steps": weights, "the number of gradients in memory": left}


SGD_IN_BACKWARD = Exercise(
    solution=sgd_in_backward,
    cases=lambda: [_network(2, False), _network(3, False), _network(4, True)],
    observe=_two_steps,
    hints=(
        "After `p.register_post_accumulate_grad_hook(update)`, autograd calls `update(p)` whenever "
        "`p.grad` is complete. The call returns a handle, which can remove the hook.",
        "In `update`, subtract `lr * p.grad` from p in place, inside `with torch.no_grad():`. Then "
        "set `p.grad = None`.",
    ),
    mistakes={
        "Your update increases the loss. Subtract lr times the gradient, and do not add it.": (
            _hooks_but(sign=-1)
        ),
        "The gradients stay in memory, and the next step adds to them. Set p.grad to None.": (
            _hooks_but(left=lambda grad: grad)
        ),
        "A gradient of zeros takes as much memory as any other. Set p.grad to None.": (
            _hooks_but(left=torch.zeros_like)
        ),
        "No weight changes. Give a hook to each parameter that has `requires_grad`, and update it "
        "in place: `p = p - ...` only makes a new tensor.": [
            _hooks_but(sign=0),
            _hooks_but(sign=0, left=lambda grad: grad),
        ],
        "Every hook updates the last parameter of your loop, because it reads the loop's variable. "
        "Use the hook's own argument instead.": _hooks_but(last=True),
    },
    errors={
        "doesn't require gradient": "A frozen parameter cannot have a hook. Check "
        "`p.requires_grad` first.",
        "returned None": "Return the list of the hooks' handles.",
        "in-place operation": "Change the weight inside `with torch.no_grad():`.",
        "should return None": "The hook must return nothing.",
    },
)
