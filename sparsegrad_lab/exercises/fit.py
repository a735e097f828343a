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
        "Count numbers first. A frozen parameter has only its weight.",
        "A trained one has its weight, its gradient and `states` more, each of `size` bytes.",
    ),
    mistakes={
        "A frozen parameter has no gradient and no state.": [
            lambda f, t, size, states: step_bytes(0, f + t, size, states),
            lambda f, t, size, states: step_bytes(2 * f, t, size, states),
        ],
        "The frozen weights are in memory too.": lambda f, *rest: step_bytes(0, *rest),
        "A trained parameter has both a weight and a gradient, besides its state.": (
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
        raise Wrong(f"must return a tensor that has a gradient, got {y!r:.80}")
    y.sin().sum().backward()
    return {"the output": y} | {
        f"{n}'s gradient": gradient(t) for n, t in zip("xAB", (x, A, B), strict=True)
    }


def _stays_thin(function: Function) -> None:
    case = _lora_case(2, 90, 80, 3)
    if watch(partial(_output_and_gradients, function, *case)).written >= case[1].numel():
        raise Wrong(
            "it makes a matrix as large as W, and backward then makes that matrix's gradient. "
            "Multiply x by A first, and the result by B."
        )


LORA = Exercise(
    solution=lora,
    cases=lambda: [_lora_case(*sizes) for sizes in [(2, 3, 4, 2), (3, 5, 5, 1), (4, 9, 6, 3)]],
    observe=_output_and_gradients,
    rule=_stays_thin,
    hints=(
        "The frozen layer gives `x @ W.T`. Add what two more linear layers give, first A, then B.",
        "The rank is `len(A)`, and `x @ A.T` has that many columns.",
    ),
    mistakes={
        "The thin matrices' part must be multiplied by alpha / rank, where rank is len(A).": [
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / 8),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / A.shape[1]),
            lambda x, W, A, B, alpha: lora(x, W, A, B, len(A)),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A)),
            lambda x, W, A, B, alpha: lora(x, W, A, B, alpha * len(A) / len(B)),
        ],
        "The frozen layer's own output is missing.": lambda x, W, *rest: lora(x, 0 * W, *rest),
        "Only the thin matrices' part is scaled, and not the frozen layer's.": (
            lambda x, W, A, B, alpha: lora(x, alpha / len(A) * W, A, B, alpha)
        ),
        "W is frozen, but earlier layers still need the gradient that passes through it.": (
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
    return {"the weights after two steps": weights, "the number of gradients left": left}


SGD_IN_BACKWARD = Exercise(
    solution=sgd_in_backward,
    cases=lambda: [_network(2, False), _network(3, False), _network(4, True)],
    observe=_two_steps,
    hints=(
        "`p.register_post_accumulate_grad_hook(update)` has autograd call `update(p)` when "
        "`p.grad` is complete. It returns a handle.",
        "In `update`, subtract `lr * p.grad` in place under `torch.no_grad()`, and then set "
        "`p.grad = None`.",
    ),
    mistakes={
        "That climbs the loss. Subtract the gradient.": _hooks_but(sign=-1),
        "The gradients stay, and the next step adds to them. Set p.grad to None.": (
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
        "Every hook updates the last parameter of your loop. Use the hook's own argument.": (
            _hooks_but(last=True)
        ),
    },
    errors={
        "doesn't require gradient": "A frozen parameter takes no hook. Check `p.requires_grad`.",
        "returned None": "Return the list of the hooks' handles.",
        "in-place operation": "Change the weight under torch.no_grad().",
        "should return None": "The hook must return nothing.",
    },
)
