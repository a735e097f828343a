"""`step_in_backward`: each parameter is updated as soon as its gradient is complete.

A plain step keeps every gradient until backward ends. But most optimizers treat each parameter by
itself, so one can be updated, and its gradient freed, while backward goes on. Autograd runs a hook
when it has summed all the parts of a gradient, and there we call the user's own optimizer with that
one parameter. The idea is from torch's tutorial on fusing the optimizer step into backward.

The weights equal those of a plain step under three conditions:

- The optimizer really treats each parameter by itself. We try that out on a few small tensors.
- Nothing has to happen between backward and the update, such as unscaling or averaging gradients.
- Nothing reads the old weight later. The nodes that give it a gradient have run by then. Any other
  *reader*, such as a checkpoint's replay, makes the update wait.

Plain SGD only subtracts a multiple of the gradient. So a sparse layer may ask to do that itself, by
`take_update`, and then touches only the rows that it kept. Its gradient is never stored.
"""

import gc
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegrad_lab._internal import state
from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, leaves_among, nodes_under
from sparsegrad_lab._internal.state import WeakIdDict, private_rng, replaced
from sparsegrad_lab.meters import optimizers
from sparsegrad_lab.meters.counting import MemoryCounter

# Each reader, with the ids of the tensors that it may read again for as long as its `may_read()`.
READERS: WeakIdDict[tuple[int, ...]] = WeakIdDict()
_TRIED: WeakIdDict[bool] = WeakIdDict()  # These optimizers have passed `_require_independence`.
Update = tuple[Tensor, float]  # This is a weight, and the learning rate of plain SGD.
StandIn = Callable[[Tensor], object]
_steps: ContextVar[tuple["_Step", ...]] = ContextVar("steps", default=())  # These are running.

PLAIN_STEP = "call backward() and optimizer.step() without step_in_backward"
HALF_DONE = "step_in_backward has updated {} of the {} parameters. The others keep their gradients"


@contextmanager
def step_in_backward(optimizer: Optimizer) -> Iterator[None]:
    """Inside, each `backward()` also does `optimizer.step()` and `optimizer.zero_grad()`.

    The weights are those of the three calls, but the gradients are never all held at once. So
    they cannot be clipped by their joint norm. To accumulate gradients, run the earlier
    micro-batches outside the context, and the last one inside. Ctrl+C waits for the step to end.
    """
    if not _TRIED.get(optimizer):
        optimizers.check_optimizer(optimizer, PLAIN_STEP)
        _require_independence(optimizer)
        _TRIED[optimizer] = True
    stepping = optimizer, *(updater.optimizer for updater in updaters())
    trained = [p for each in stepping for p in optimizers.trained_by(each)]
    if len({*trained}) < len(trained):
        raise _refusal("a parameter that is listed twice, or also in an outer step_in_backward")
    if private.step_hooks(optimizer)[0]:
        raise _refusal("an optimizer's pre-hook, which may read all the gradients")

    def refuse(*_: object) -> None:
        raise RuntimeError(
            "optimizer.step() was called inside step_in_backward, where backward() does the "
            f"update. Remove that call. To clip gradients by their joint norm, {PLAIN_STEP}"
        )

    seen = replaced(vars(torch.autograd), "backward", private.backward_seen_by_modes())
    with optimizer.register_step_pre_hook(refuse), seen, Updater(optimizer):
        yield


def updaters() -> list["Updater"]:
    """Returns an `Updater` for each `step_in_backward` that we are inside, outermost first."""
    return [mode for mode in private.function_modes() if isinstance(mode, Updater)]


def optimizer_in_use(given: Optimizer | None) -> tuple[Optimizer | None, bool]:
    """Returns the given optimizer or else the context's, and whether it steps inside backward."""
    inside = [updater.optimizer for updater in updaters()]
    optimizer = given or next(iter(inside), None)
    return optimizer, optimizer in inside


def take_update(node: Any) -> Update | None:
    """Returns an `Update` if this backward node may apply its second input's gradient itself.

    It then must do so, and return None for that gradient.
    """
    return next(filter(None, (step.hand_over(node) for step in _steps.get())), None)


class Updater(private.TransparentMode):
    """A function mode that sees each call of backward, and does the optimizer's work inside it.

    With a `stand_in`, it calls that in place of each update, and changes nothing but gradients.
    """

    stand_in: StandIn | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self.optimizer = optimizer

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **kwargs or {})
        roots = [loss.grad_fn for loss in private.tensors_in(args[:1])]
        return _Step(self.optimizer, self.stand_in, roots).run(partial(func, *args, **kwargs or {}))


class _Step:
    """One backward pass, with its updates. `waiting` has the gradients that are complete."""

    def __init__(self, optimizer: Optimizer, stand_in: StandIn | None, roots: list[Any]) -> None:
        self.optimizer, self.stand_in, nodes = optimizer, stand_in, _checked_graph(roots)
        self.groups = {p: g for g in optimizer.param_groups for p in g["params"] if p.requires_grad}
        self.readers: dict[int, list[weakref.ref[Any]]] = defaultdict(list)
        for ids, reader in [*READERS.entries.values()]:
            for each in ids:
                self.readers[each].append(reader)
        self.last = _read_until_the_end(self.groups, nodes)
        self.users: dict[Any, list[Any]] = defaultdict(list)  # These send a gradient to a node.
        for node in nodes:
            for parent, _ in node.next_functions:
                self.users[parent].append(node)
        self.waiting, self.updated = dict[Tensor, None](), set[Tensor]()

    def run(self, backward: Callable[[], None]) -> None:
        """Runs backward, and updates each parameter that gets a gradient."""
        with state.signals_delayed(state.handled_signals()):
            hooks = [p.register_post_accumulate_grad_hook(self._arrive) for p in self.groups]
            outer_steps = _steps.set((*_steps.get(), self))
            try:
                backward()
                for p in [p for p in self.groups if p in self.waiting]:
                    self._update(p)
            except Exception as error:
                if 0 < len(self.updated) < len(self.groups) and not self.stand_in:
                    error.add_note(HALF_DONE.format(len(self.updated), len(self.groups)))
                raise
            finally:
                _steps.reset(outer_steps)
                for hook in hooks:
                    hook.remove()
                for p in self.updated:
                    p.__class__ = nn.Parameter if type(p) is _Updated else type(p)
            if self.updated and not self.stand_in:
                self._finish()

    def _finish(self) -> None:
        """Steps for gradients that only earlier micro-batches have made, and for any listener."""
        groups, is_sgd = self.optimizer.param_groups, type(self.optimizer) is torch.optim.SGD
        has_more = any(p.grad is not None for group in groups for p in group["params"])
        if has_more or not is_sgd or private.step_is_watched(self.optimizer):
            with private.without_step_hooks(self.optimizer, pre_only=True):
                self.optimizer.step()
            self.optimizer.zero_grad()

    def _is_needed(self, p: Tensor) -> bool:
        return p in self.last or any((r := ref()) and r.may_read() for ref in self.readers[id(p)])

    @private.uncompiled
    def _arrive(self, p: Tensor) -> None:
        with private.without_subclasses():
            if p.grad is None:  # A layer has taken the update, or has no gradient to give.
                return
        if p in self.updated:
            raise _refusal("a layer whose backward runs another backward pass")
        self.waiting[p] = None
        for each in [p for p in self.waiting if not self._is_needed(p)]:
            self._update(each)

    def _update(self, p: Tensor) -> None:
        """Updates one parameter, and frees its gradient."""
        # A budget has set the optimizer's state aside, and must not count it when it is made.
        for counter in (m for m in private.dispatch_modes() if isinstance(m, MemoryCounter)):
            counter.before_update(p)
        if self.stand_in or not (rate := self._plain_rate(p)):
            with private.only_modes(lambda mode: not isinstance(mode, MemoryCounter)):
                self.stand_in(p) if self.stand_in else _step_one(self.optimizer, p, self.groups[p])
        else:  # A call of `step` would take longer than this sum.
            p.detach().add_(p.grad.detach(), alpha=-rate)  # type: ignore[union-attr]
        p.grad = None
        del self.waiting[p]
        self._note_update(p)

    def _note_update(self, p: Tensor) -> None:
        if not self.stand_in:  # Autograd then notices if it still needs the old values.
            torch.autograd.graph.increment_version(p)
        self.updated.add(p)
        if type(p) is nn.Parameter:
            p.__class__ = _Updated

    def _plain_rate(self, p: Tensor) -> float | None:
        """Returns the learning rate if the update is no more than `p -= rate * p.grad`."""
        extras, group = ("momentum", "weight_decay", "maximize", "fused"), self.groups[p]
        is_plain = type(self.optimizer) is torch.optim.SGD and not any(map(group.get, extras))
        is_float32 = isinstance(group["lr"], float) and 1e-37 < group["lr"] < 1e37
        return group["lr"] if is_plain and is_float32 else None

    def hand_over(self, node: Any) -> Update | None:
        """Returns an `Update` if this node makes a weight's whole gradient, which nobody reads."""
        p = getattr(leaf := node.next_functions[1][0], "variable", None)
        if p is None or p not in self.groups or self.stand_in or self._is_needed(p):
            return None
        is_whole = p.grad is None and self.users[leaf] == [node] and private.will_run(leaf)
        is_unseen = sum(map(len, private.gradient_hooks(p))) == 1  # That hook is `_arrive`.
        is_unseen &= not private.has_hooks(
            node.register_hook, leaf.register_prehook, leaf.register_hook
        )
        is_floats = p.dtype is torch.float32 and p.is_contiguous()
        if not (is_whole and is_unseen and is_floats and (rate := self._plain_rate(p))):
            return None
        values = p.detach()
        self._note_update(p)
        return values, rate


class _Updated(nn.Parameter):
    """A parameter has this class from its update to the end of backward.

    Torch's checkpoint does not say which weights it will read, nor notice if they have changed.
    """

    @classmethod
    def __torch_function__(cls, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        with private.without_subclasses():
            result = func(*args, **kwargs or {})
        hook = str(getattr(private.innermost_pack_hook(), "__module__", ""))
        if hook == "torch.utils.checkpoint" and isinstance(result, Tensor):
            raise _refusal("torch's checkpoint reading an updated weight (sg.checkpoint works)")
        return result


def _read_until_the_end(parameters: Iterable[Tensor], nodes: set[Any]) -> set[Tensor]:
    """Returns the parameters whose memory may be read after their own gradient is complete.

    That is so if another parameter overlaps it, or if a node has saved it that is older than all
    those that give it a gradient, as with `weight.detach()`. Backward runs the oldest node last.
    """
    plain = sorted(filter(private.has_plain_memory, parameters), key=Tensor.data_ptr)
    starts, used = [*map(Tensor.data_ptr, plain)], set[Tensor]()
    ends = [*accumulate((p.data_ptr() + p.nbytes for p in plain), max)]
    found = {p for i, start in enumerate(starts[1:]) if start < ends[i] for p in plain[i : i + 2]}
    for node in sorted(nodes, key=private.node_number):
        used.update(leaves_among(parent for parent, _ in node.next_functions if parent))
        if len(used) >= len(plain) and used.issuperset(plain):
            break
        for x in filter(private.has_plain_memory, private.saved_by(node)):
            i = bisect_right(starts, x.data_ptr()) - 1
            if i >= 0 and x.data_ptr() < ends[i] and plain[i] not in used:
                found.add(plain[i])
    return found


def _step_one(optimizer: Optimizer, p: Tensor, group: dict[str, Any]) -> None:
    """Steps the optimizer as if it had this one parameter, with the options of its group."""
    only = replaced(vars(optimizer), "param_groups", [optimizers.group_like(group, [p])])
    with only, private.without_step_hooks(optimizer), private.without_autocast():
        optimizer.step()


def _refusal(what: str) -> ValueError:
    return ValueError(f"step_in_backward does not work with {what}. You can {PLAIN_STEP}")


def _require_independence(optimizer: Optimizer) -> None:
    """Raises unless small tensors get the same values when they are stepped one at a time."""
    groups, results = [g for g in optimizer.param_groups if g["params"]], []
    for one_at_a_time in False, True:
        with private_rng(0), private.without_function_modes(), private.only_modes(lambda _: False):
            pairs = [[_small_like(group["params"][0]) for _ in "ab"] for group in groups]
            twin = optimizers.twin_of(optimizer, zip(groups, pairs, strict=True))
            for scale in 1, 1e6, 1e3:  # A large gradient shows whether it is clipped.
                for group in twin.param_groups:
                    group["lr"] = group.get("lr") or 0.01  # A warm-up may begin at 0.
                    for p in group["params"][::-1]:
                        optimizers.give_gradient(twin, p, scale * torch.randn_like(p))
                        if one_at_a_time:
                            _step_one(twin, p, group)
                            p.grad = None
                with private.without_autocast():
                    twin.step()
            results.append(optimizers.trained_by(twin))
    if not all(map(torch.equal, *results)):
        name = type(optimizer).__name__
        raise _refusal(f"{name}, in which a parameter's update depends on the other parameters")


def _small_like(p: Tensor) -> Tensor:
    """Returns a parameter with random values that are small, so that a small update shows."""
    device, dtype = "cpu" if p.is_meta else p.device, torch.promote_types(p.dtype, torch.float32)
    return nn.Parameter(1e-4 * torch.randn([4] * p.dim(), dtype=dtype, device=device))


def _checked_graph(roots: list[Any]) -> set[Any]:
    """Returns the graph's nodes, and raises if its gradients would not be final as they arrive."""
    nodes = nodes_under(roots)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise _refusal("DistributedDataParallel (DDP) or FSDP, which average gradients afterwards")
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise _refusal("a reentrant checkpoint (one with use_reentrant=False works)")
    # A GradScaler has multiplied the loss by a tensor of its own, which Python's collector finds.
    for node in nodes_under(roots, lambda node: node.name()[:3] in ("Mul", "Div", "Add", "Mea")):
        if (factor := private.constant_factor(node)) is not None:
            holders = gc.get_referrers(factor)
            holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
            if any(isinstance(each, torch.amp.GradScaler) for each in holders):
                raise _refusal("GradScaler, which needs all gradients (bfloat16 needs no scaler)")
    return nodes
