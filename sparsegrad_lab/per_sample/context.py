"""`expand_weights`: per-sample gradients from your own forward and backward calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import as_it_is_now
from sparsegrad_lab._internal.torch_private import backward_pass
from sparsegrad_lab.per_sample.escapes import EscapeWatcher
from sparsegrad_lab.per_sample.expanded import Session
from sparsegrad_lab.per_sample.refusals import refuse_batch_norm
from sparsegrad_lab.per_sample.terms import Term
from sparsegrad_lab.per_sample.weights import leave_values


@contextmanager
def expand_weights(
    model: nn.Module, batch_size: int, *, loss_reduction: str = "sum", batch_dim: int = 0
) -> Iterator[None]:
    """Run forward and backward inside, to fill each `p.grad_sample` of (batch_size, *p.shape).

    The loss must be the sum, or the mean, of one term per sample. `p.grad` is left alone. What has
    no rule is refused by name; `per_sample_grads` covers any model.
    """
    refuse_batch_norm(model)
    checks.one_of("loss_reduction", loss_reduction, ("sum", "mean"))
    B = checks.integer("batch_size", batch_size, 0)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = {parameter: vars(parameter).copy() for parameter in trainable}
    summed: dict[str, Any] = {"calls": set(), "pass": None}

    def publish(parameter: Any, gradients: Tensor | None) -> None:
        # Inside the context the model shows the wrappers, so they carry it too.
        wrapper: Any = wrappers.get(parameter, parameter)
        parameter.grad_sample = wrapper.grad_sample = gradients

    def clear() -> None:
        for parameter in trainable:
            publish(parameter, None if B else parameter.new_zeros(0, *parameter.shape))

    def collect(parameter: Any, term: Term, call: int) -> None:
        # A new backward pass through a new forward pass is a new batch, and starts from nothing.
        if call not in summed["calls"] and backward_pass() != summed["pass"]:
            summed["calls"] = set()
            clear()
        summed["calls"].add(call)
        summed["pass"] = backward_pass()
        gradients = term.dense().reshape(B, *parameter.shape)
        if loss_reduction == "mean":  # the loss divided every sample's gradient by B
            gradients = gradients * B
        earlier = parameter.grad_sample
        publish(parameter, gradients if earlier is None else earlier + gradients)

    session = Session(model, B, checks.integer("batch_dim", batch_dim, 0), collect)
    wrappers = session.wrappers  # for `publish`, which would tie a cycle if it held the session
    with ExitStack() as after_an_error:
        after_an_error.callback(as_it_is_now(model).put_back)
        for parameter, attributes in before.items():
            after_an_error.callback(setattr, parameter, "__dict__", attributes)
        with ExitStack() as stack:
            session.begin(stack)
            session.guard(stack)
            session.watch_calls(stack)
            stack.enter_context(EscapeWatcher(session.tracker))
            clear()
            yield
        leave_values(model)
        after_an_error.pop_all()
