"""`step_in_backward`: each parameter is updated as soon as its gradient is complete.

A plain step keeps every gradient until backward ends. But most optimizers treat each parameter by
itself, so one can be updated, and its gradient freed, while backward goes on. Autograd runs a hook
when it has summed all the parts of a gradient, and there we call the user's own optimizer with that
one parameter. The idea is from torch's tutorial on fusing the optimizer step into backward.

The weights equal those of a plain step under three conditions:

- The optimizer really treats each parameter by itself. We try that out on a few small tensors.
- Nothing has to happen between backward and the update, such as unscaling or averaging gradients.
- Nothing reads the old weight later. Autograd's nodes do not, since the gradient comes after them.
  A checkpoint's replay may, so such a *reader* makes the update wait.
"""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.ops import Args, nodes_under
from sparsegrad_lab._internal.state import WeakIdDict, private_rng, replaced, signals_delayed
from sparsegrad_lab.meters.counting import MemoryCounter
from sparsegrad_lab.meters.optimizers import (
    check_optimizer,
    give_gradient,
    group_like,
    trained_by,
    twin_of,
)

# Each reader, with the ids of the tensors that it may read again for as long as its `may_read()`.
READERS: WeakIdDict[tuple[int, ...]] = WeakIdDict()
_TRIED: WeakIdDict[bool] = WeakIdDict()  # These optimizers have passed `_require_independence`.

PLAIN_STEP = "call backward() and optimizer.step() without step_in_backward"
HALF_DONE = (
    "step_in_backward has updated {} of the {} parameters. The others keep their gradients. If a "
    "layer uses a weight detached, and a later one trains it, " + PLAIN_STEP
)


@contextmanager
def step_in_backward(optimizer: Optimizer) -> Iterator[None]:
    """Inside, each `backward()` also does `optimizer.step()` and `optimizer.zero_grad()`.

    The weights are those of the three calls, but the gradients are never all held at once. So
    they cannot be clipped by their joint norm. To accumulate gradients, run the earlier
    micro-batches outside the context, and the last one inside. Ctrl+C waits for the step to end.
    """
    check_optimizer(optimizer, PLAIN_STEP)
    if not _TRIED.get(optimizer):
        _require_independence(optimizer)
        _TRIED[optimizer] = True
    if any({*trained_by(optimizer)} & {*trained_by(other.optimizer)} for other in updaters()):
        raise ValueError("optimizer must not share a parameter with an outer step_in_backward's")
    if private.step_hooks(optimizer)[0]:
        raise _refusal("an optimizer's pre-hook, which may read all the gradients")

    def refuse(*_: object) -> None:
        raise RuntimeError(
            "optimizer.step() was called inside step_in_backward, where backward() does the "
            f"update. Remove that call. To clip gradients by their joint norm, {PLAIN_STEP}"
        )

    with optimizer.register_step_pre_hook(refuse), Updater(optimizer):
        yield


def updaters() -> list["Updater"]:
    """Returns an `Updater` for each `step_in_backward` that we are inside, outermost first."""
    return [mode for mode in private.function_modes() if isinstance(mode, Updater)]


class Updater(private.TransparentMode):
    """A function mode that sees each call of backward, and does the optimizer's work inside it.

    With a `stand_in`, it calls that in place of each update, and changes nothing but gradients.
    """

    stand_in: Callable[[Tensor], object] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self.optimizer = optimizer

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **kwargs or {})
        _check_backward([x.grad_fn for x in private.tensors_in(args[:1])])
        return self._backward(lambda: func(*args, **kwargs or {}))

    def _backward(self, backward: Callable[[], None]) -> None:
        groups = {p: g for g in self.optimizer.param_groups for p in g["params"] if p.requires_grad}
        readers: dict[int, list[weakref.ref[Any]]] = defaultdict(list)
        for ids, reader in [*READERS.entries.values()]:
            for each in ids:
                readers[each].append(reader)
        # Two parameters that share their memory have a gradient each, so both wait for the end.
        sharing = Counter(p.data_ptr() for p in groups if private.has_plain_memory(p))
        waiting, updated = dict[Tensor, None](), set[Tensor]()

        def is_needed(p: Tensor) -> bool:
            is_shared = private.has_plain_memory(p) and sharing[p.data_ptr()] > 1
            return is_shared or any((r := ref()) and r.may_read() for ref in readers[id(p)])

        def update(parameters: Iterable[Tensor]) -> None:
            for p in parameters:
                self._update(p, groups[p])
                waiting.pop(p, None)
                updated.add(p)

        @private.uncompiled
        def arrive(p: Tensor) -> None:
            if p in updated:
                raise _refusal("a layer whose backward runs another backward pass")
            waiting[p] = None
            update([p for p in waiting if not is_needed(p)])

        with signals_delayed(), ExitStack() as hooks:
            for p in groups:
                hooks.enter_context(p.register_post_accumulate_grad_hook(arrive))
            try:
                backward()
            except Exception as error:
                if 0 < len(updated) < len(groups) and not self.stand_in:
                    error.add_note(HALF_DONE.format(len(updated), len(groups)))
                raise
            update([p for p in groups if p in waiting])
            if not self.stand_in:
                # This step takes the gradients that only earlier micro-batches have made. It is
                # also the one that a scheduler and the optimizer's post-hooks are told of.
                with private.without_step_hooks(self.optimizer, pre_only=True):
                    self.optimizer.step()
                self.optimizer.zero_grad()

    def _update(self, p: Tensor, group: dict[str, Any]) -> None:
        """Updates one parameter, and frees its gradient."""
        # A budget has set the optimizer's state aside, and must not count it when it is made.
        for counter in (m for m in private.dispatch_modes() if isinstance(m, MemoryCounter)):
            counter.before_update(p)
        with private.only_modes(lambda mode: not isinstance(mode, MemoryCounter)):
            if self.stand_in:
                self.stand_in(p)
            else:
                _step_one(self.optimizer, p, group)
        p.grad = None


def _step_one(optimizer: Optimizer, p: Tensor, group: dict[str, Any]) -> None:
    """Steps the optimizer as if it had this one parameter, with the options of its group."""
    only = replaced(vars(optimizer), "param_groups", [group_like(group, [p])])
    with only, private.without_step_hooks(optimizer), private.without_autocast():
        optimizer.step()
    # Autograd then notices if it still needs the old values. A fused optimizer does not tell it.
    torch.autograd.graph.increment_version(p)


def _refusal(what: str) -> ValueError:
    return ValueError(f"step_in_backward cannot be exact with {what}; {PLAIN_STEP}")


def _require_independence(optimizer: Optimizer) -> None:
    """Raises unless small tensors get the same values when they are stepped one at a time."""
    groups, results = [g for g in optimizer.param_groups if g["params"]], []
    for one_at_a_time in False, True:
        with private_rng(0), private.without_function_modes(), private.without_dispatch_modes():
            pairs = [[_small_like(group["params"][0]) for _ in "ab"] for group in groups]
            twin = twin_of(optimizer, zip(groups, pairs, strict=True))
            for _ in range(3):
                for group in twin.param_groups:
                    group["lr"] = group.get("lr") or 0.01  # A warm-up may begin at 0.
                    for p in group["params"][::-1]:
                        give_gradient(twin, p, 10 * torch.randn_like(p))
                        if one_at_a_time:
                            _step_one(twin, p, group)
                            p.grad = None
                with private.without_autocast():
                    twin.step()
            results.append(trained_by(twin))
    if not all(map(torch.equal, *results)):
        name = type(optimizer).__name__
        raise _refusal(f"{name}, in which a parameter's update depends on the other parameters")


def _small_like(p: Tensor) -> Tensor:
    """Returns a parameter with random values that are small, so that a small update shows."""
    device = "cpu" if p.is_meta else p.device
    return nn.Parameter(1e-4 * torch.randn([4] * p.dim(), dtype=p.dtype, device=device))


def _check_backward(roots: list[Any]) -> None:
    """Raises, before backward begins, if its gradients would not be final when they arrive."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise _refusal("DistributedDataParallel (DDP) or FSDP, which average gradients afterwards")
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes_under(roots)):
        raise _refusal("a reentrant checkpoint. Pass use_reentrant=False, or use sg.checkpoint")
    # A GradScaler has multiplied the loss by a tensor of its own, which Python's collector finds.
    for node in nodes_under(roots, lambda node: node.name()[:3] in ("Mul", "Div", "Add", "Mea")):
        if (factor := private.constant_factor(node)) is not None:
            holders = gc.get_referrers(factor)
            holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
            if any(isinstance(each, torch.amp.GradScaler) for each in holders):
                raise _refusal("GradScaler, which must see all the gradients. bfloat16 needs none")
