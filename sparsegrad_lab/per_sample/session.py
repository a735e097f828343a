"""Swapping a model's parameters for expanded weights, and collecting their per-sample gradients.

The idea is that of PyTorch's own expanded weights, but the code is not. For a while, each parameter
is replaced by an `ExpandedWeight`. Despite the name, that has the parameter's shape. It only
intercepts every torch function that it is passed to (see `expanded`). The function runs on the
weight's detached values, so autograd computes the gradient of the input as usual, and none for the
weight. `Session.capture` then adds a node to the graph after the function's output. In backward,
that node hands the output's gradient to the function's rule.

We depart from the original in following the batch through the model (see `axes`) instead of
trusting the first dimension, and in covering weights that are broadcast or computed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from sparsegrad_lab import batches
from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.layers import OwnProducts
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.state import replaced, snapshot_of
from sparsegrad_lab.per_sample import refusals
from sparsegrad_lab.per_sample.axes import Axis, Tracker
from sparsegrad_lab.per_sample.expanded import ExpandedWeight, to_parameters
from sparsegrad_lab.per_sample.grad_sample import GradSample, GradSamples
from sparsegrad_lab.per_sample.refusals import Unsupported

# It is called in backward for each use of a parameter. The number counts the model's forward calls.
Collect = Callable[[nn.Parameter, GradSample, int], None]
OWN_LOSS = (
    "the model's own loss is one number for the whole batch; compute one for each sample from its "
    "other outputs"
)
SECOND_ORDER = "the loss depends on a gradient, as a gradient penalty does"


class Session:
    """The state that a model's expanded weights share while they are in its parameters' places."""

    def __init__(self, model: nn.Module, batch_size: int, batch_dim: int, collect: Collect) -> None:
        self.model, self.B, self.batch_dim, self.collect = model, batch_size, batch_dim, collect
        self.tracker = Tracker(batch_size)
        self.weights: dict[Tensor, ExpandedWeight] = {}  # by parameter
        self.calls = 0  # how often the model has been called
        self.depth = 0  # how many of those calls are running
        # The weights are not in the graph, so this leaf stands for them all: each `_Capture` takes
        # it as an input, and runs in any backward pass that asks for its gradient. They take it by
        # way of a view, `anchor`, since `will_run` cannot be asked about a leaf.
        self.dummy_leaf = torch.empty(0, requires_grad=True)
        with torch.enable_grad():
            self.anchor = self.dummy_leaf.view(0)

    @contextmanager
    def expanded(self) -> Iterator[None]:
        """Inside, each trainable parameter of the model is an `ExpandedWeight`."""
        with ExitStack() as stack:
            stack.callback(self.weights.clear)  # they point back here, and would form a cycle
            stack.callback(self.tracker.forget)
            for name, module in self.model.named_modules():
                if isinstance(module, OwnProducts):
                    kind = type(module).__name__
                    raise Unsupported(f"there is no per-sample rule for {kind} {name!r}")
                parameters = getattr(module, private.PARAMETERS)
                for key, parameter in [*parameters.items()]:
                    if parameter is not None and parameter.requires_grad:
                        stack.enter_context(replaced(parameters, key, self._expand(parameter)))
            refusals.refuse_hooks(self.weights)
            yield

    def _expand(self, parameter: nn.Parameter) -> ExpandedWeight:
        if isinstance(parameter, ExpandedWeight):
            raise ValueError("model is already inside an expand_weights block; end that one first")
        if nn.parameter.is_lazy(parameter):
            raise ValueError("model has a lazy layer with no weights yet; call it once beforehand")
        if parameter not in self.weights:  # it is there already if it is tied
            plain = parameter.detach()
            weight = self.weights[parameter] = private.leaf_subclass(ExpandedWeight, plain)
            weight.parameter, weight.plain, weight.session = parameter, plain, self
        return self.weights[parameter]

    def tracking(self) -> AbstractContextManager[object]:
        """Inside, the batch is followed through every op. One sample has nobody to mix with."""
        return self.tracker if self.B > 1 else nullcontext()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Inside, backward refuses a gradient that reaches a weight by a way that no rule saw."""

        def hook(grad: Tensor | None) -> None:
            if grad is not None and not self.tracker.in_rule:
                raise Unsupported(refusals.OUTSIDE_ANY_RULE)

        with ExitStack() as stack:
            with private.without_subclasses():
                for tensor in (*self.weights, *self.weights.values()):
                    stack.enter_context(tensor.register_hook(hook))
            yield

    def fits(self, x: Tensor) -> bool:
        return x.dim() > self.batch_dim and x.shape[self.batch_dim] == self.B

    def as_batch(self, x: Tensor) -> Tensor:
        """Tells the tracker of an input, if it is as long as the batch. Returns it or a copy."""
        is_batch = self.B > 1 and self.fits(x) and x.numel() and not isinstance(x, ExpandedWeight)
        return self.tracker.enter(x, self.batch_dim) if is_batch else x

    def has_samples(self, x: Tensor) -> bool:
        """Returns whether x may differ from one sample to the next."""
        return self.B < 2 or self.tracker.locate(x) is not None or not x.numel()

    def batch_axis(self, x: Tensor, what: str) -> Axis:
        """Returns the axis along which x has its samples, or refuses, and then calls x `what`."""
        where = self.tracker.locate(x) if self.B > 1 and x.numel() else Axis(0)
        return refusals.require_axis(where, what)

    def capture(
        self,
        name: str,
        output: Tensor,
        x: Tensor | None,
        weights: dict[str, ExpandedWeight],
        grads_of: Callable[..., GradSamples],
    ) -> Tensor:
        """Returns the output of the op `name`, with a node after it that captures its gradient g.

        That node saves the op's input x. In backward it calls `grads_of(g, x)`, which returns the
        per-sample gradients of `weights` under the same keys, and passes those to `collect`.
        """
        call, tracker = self.calls, self.tracker
        tracker.may_replay |= private.saves_are_hooked()  # it may have been paused during the op
        computed = [(w, private.version(w.plain)) for w in weights.values() if w.parameter is None]

        def on_gradient(g: Tensor, x: Tensor | None) -> None:
            if tracker.in_forward:
                raise Unsupported(refusals.INNER_BACKWARD)
            if cause := tracker.mixed_by(g):
                raise Unsupported(
                    f"the gradient of {name} comes through a hook or a custom Function, after "
                    f"{cause}, which may mix samples"
                )
            if x is not None and isinstance(where := tracker.locate(x), str):
                what = f"the input of {name}, as saved-tensor hooks gave it back,"
                refusals.require_axis(where, what)
            if any(private.version(weight.plain) != then for weight, then in computed):
                raise Unsupported(f"a computed weight is changed in place after {name}")
            tracker.in_rule = True
            try:
                with private.without_autocast():
                    for key, grad in grads_of(g, x).items() if self.B else ():
                        for parameter, found in to_parameters(weights[key], grad):
                            self.collect(parameter, found, call)
            finally:
                tracker.in_rule = False

        return _Capture.apply(output, self.anchor, x, on_gradient)

    def is_custom_function(self, node: Node) -> bool:
        """Returns whether this node's backward is Python code, and was not added by `capture`."""
        return isinstance(node, BackwardCFunction) and vars(node).get("anchor") is not self.anchor

    def before_call(self, model: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Finds the batch among the inputs, when it is the user who calls the model."""
        self.depth += 1
        if private.backward_pass() is None:  # or else a checkpoint is replaying the model
            self.calls += 1
            self.tracker.in_forward = True
        tensors = batches.tensors((args, kwargs))
        if tensors and not any(self.fits(x) or self.tracker.locate(x) for x in tensors):
            shape = tuple(tensors[0].shape)
            raise ValueError(
                f"batch_size={self.B} does not match dimension {self.batch_dim} of the model's "
                f"input, of shape {shape}{'' if shape else ' (0-dimensional)'}"
            )
        entered = {id(x): self.as_batch(x) for x in tensors}
        return private.tree_map(lambda value: entered.get(id(value), value), (args, kwargs))

    def after_call(self, model: nn.Module, args: Args, output: object) -> None:
        """Checks that the samples are still apart in the output of the user's call."""
        self.depth -= 1
        self.tracker.in_forward &= self.depth > 0
        for y in private.tensors_in([output]):
            if not isinstance(y, ExpandedWeight) and y.requires_grad:
                if y.dim() or self.B < 2:
                    self.batch_axis(y, "the model's output")
                else:
                    y.register_hook(refusals.refusing_hook(OWN_LOSS))


class _Capture(torch.autograd.Function):
    """Changes nothing, but reports the gradient. It counts as in place, so `relu_` may follow."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, x: Tensor | None, on_gradient: Callable[..., None]
    ) -> Tensor:
        ctx.mark_dirty(output)
        ctx.save_for_backward(x)
        ctx.on_gradient, ctx.anchor = on_gradient, anchor
        return output

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        if private.will_run(ctx.anchor.grad_fn):  # it will not if only an input's gradient is due
            ctx.on_gradient(g, *ctx.saved_tensors)
        if torch.is_grad_enabled():  # create_graph=True, and no rule sees how g depends on a weight
            g = _Capture.apply(g.clone(), ctx.anchor, None, refusals.refusing_hook(SECOND_ORDER))
        return g, None, None, None


@contextmanager
def expand_weights(
    model: nn.Module, batch_size: int, *, loss_reduction: str = "sum", batch_dim: int = 0
) -> Iterator[None]:
    """Run forward and backward inside, to fill each `p.grad_sample` of (batch_size, *p.shape).

    The loss must be the sum, or the mean, of one term per sample. `p.grad` is left alone. What has
    no rule is refused by name; `per_sample_grads` covers any model.
    """
    refusals.refuse_batch_norm(model)
    checks.one_of("loss_reduction", loss_reduction, ("sum", "mean"))
    B = checks.integer("batch_size", batch_size, 0)
    trainable = {p: vars(p).copy() for p in model.parameters() if p.requires_grad}
    summed_calls, last_pass = set[int](), None

    def publish(parameter: Tensor, values: Tensor | None) -> None:
        # Inside the context the model shows the expanded weights, so they carry it too.
        for tensor in (parameter, weights.get(parameter, parameter)):
            vars(tensor)["grad_sample"] = values

    def clear() -> None:
        summed_calls.clear()
        for parameter in trainable:
            publish(parameter, None if B else parameter.new_zeros(0, *parameter.shape))

    def collect(parameter: Tensor, grad: GradSample, call: int) -> None:
        nonlocal last_pass
        # A new backward pass through a new forward pass is a new batch, and starts from nothing.
        if call not in summed_calls and private.backward_pass() != last_pass:
            clear()
        summed_calls.add(call)
        last_pass = private.backward_pass()
        values = grad.dense().reshape(B, *parameter.shape)
        if loss_reduction == "mean":  # the loss divided every sample's gradient by B
            values = values * B
        earlier = vars(parameter)["grad_sample"]
        publish(parameter, values if earlier is None else earlier + values)

    session = Session(model, B, checks.integer("batch_dim", batch_dim, 0), collect)
    weights = session.weights  # `publish` would form a cycle if it held the session itself
    before = snapshot_of(model)
    try:
        with (
            session.expanded(),
            session.tracking(),
            session.guarded(),
            model.register_forward_pre_hook(session.before_call, with_kwargs=True),
            model.register_forward_hook(session.after_call, always_call=True),
            refusals.NumberGuard(session.tracker),
        ):
            clear()
            yield
        # A module may have kept a computed weight as an attribute, as a pruned one does.
        for kept in map(vars, model.modules()):
            kept |= {key: w.plain for key, w in kept.items() if isinstance(w, ExpandedWeight)}
    except BaseException:
        for parameter, attributes in trainable.items():
            parameter.__dict__ = attributes
        before.restore()
        raise
