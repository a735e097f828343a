"""A `Follower` runs a plan. During each call by the user, it replaces the blocks' `forward`."""

import inspect
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial, wraps
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from sparsegrad_lab._internal import torch_private as private
from sparsegrad_lab._internal.objects import tensors_inside
from sparsegrad_lab._internal.ops import Args, Kwargs
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab.checkpointing.budget import executor
from sparsegrad_lab.checkpointing.budget.executor import in_turn, is_chain
from sparsegrad_lab.checkpointing.budget.plans import CHEAP, REPLAY, STORE, Block, Plan
from sparsegrad_lab.checkpointing.budget.watch import GRADIENTS, Watch
from sparsegrad_lab.checkpointing.recompute import Tracer, recompute
from sparsegrad_lab.checkpointing.replay.checkpoint import Run, as_it_is
from sparsegrad_lab.checkpointing.rotor import optimal
from sparsegrad_lab.checkpointing.schedule import Schedule

Forward = Callable[..., Any]

_call = itemgetter(0, 1)  # It gives a block's module, and the number of its call.
LEVELS = 32  # A chain's other schedules are for this many shares of the budget.


def around_forward(stack: ExitStack, module: nn.Module, wrapper: Forward) -> None:
    """Until `stack` ends it, the module's forward is `wrapper(forward, *args, **kwargs)`."""
    forward, table = module.forward, getattr(type(module), "own_attributes", vars)(module)
    vars(ours := wraps(forward)(partial(wrapper, forward))).setdefault("before_the_plan", forward)
    stack.enter_context(replaced(table, "forward", ours))


def by_name(forward: Forward, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Returns a call's arguments by name. A parameter that the call leaves out has None."""
    with suppress(ValueError):  # A built-in function has no signature.
        found = inspect.signature(forward).parameters.values()
        names = ["**" if each.kind == each.VAR_KEYWORD else each.name for each in found]
        return dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
    return kwargs


def saves_belong_to_another() -> bool:
    """Returns whether saved-tensor hooks other than `measure`'s are on, as in a checkpoint."""
    hook = private.innermost_pack_hook()
    return hook is not None and "meters" not in str(getattr(hook, "__module__", ""))


class Follower:
    """Runs a model, or any module in it, by a plan.

    `current` and `schedule` are those of the latest forward pass. `names` has the modules whose
    calls matter, with all that lead to them. `is_alone` is False inside someone else's checkpoint.
    Its replay has to save what its forward pass did, so no block may be evicted there.
    """

    def __init__(self, model: nn.Module, plan: Plan, watch: Watch | None = None) -> None:
        self.model, self.plan, self.watch = model, plan, watch or Watch(model, plan)
        self.current, self.schedule = plan, Schedule(plan.moves)
        self.schedules: dict[tuple[int, bool], Schedule] = {}
        self.lock, self.tighter = self.watch.lock, plan.tighter or plan
        names = [*plan.calls, *self.tighter.calls, *(self.tighter.head or ())[:1]]
        self.names = {n for name in names for n in accumulate(name.split("."), "{}.{}".format)}

    def run(self, name: str, module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Returns the result of `call`, which runs the module of that name."""
        watch, tighter, trains = self.watch, self.tighter, torch.is_grad_enabled()
        inputs = by_name(module.forward, args, kwargs) if tighter.head or tighter.keywords else {}
        given = {key for key, value in inputs.items() if value is not None}
        has_a_loss = "labels" in given or given.issuperset(self.plan.inputs or [None])
        is_traced = torch.jit.is_tracing() or private.transform_is_active()
        if is_traced or not (trains or (has_a_loss and tighter.head)):
            return call(*args, **kwargs)
        with self.lock, ExitStack() as stack:
            if not (name and watch.in_forward):  # A checkpoint may lie between call and forward.
                self.hooks = private.innermost_pack_hook()
                self.is_alone = not saves_belong_to_another()
            if watch.in_forward:
                return call(*args, **kwargs)
            stack.callback(setattr, self, "hooks", None)
            stack.enter_context(private.without_compiler())
            stack.enter_context(watch.forward_pass(name, (args, kwargs)))
            if private.backward_pass() is None:  # A replay must do as its forward pass did.
                self._choose(name)
            if tighter.head and (self.current.head or self.current.evictable or not trains):
                mode = stack.enter_context(tighter.head.deferred(self.model, watch))
                mode.only_to_fit = not (trains and self.current.head)
            if trains and (module.training or has_a_loss):  # A decoding loop needs its KV cache.
                for key in self.current.keywords.keys() - given:
                    if key in inputs or ("**" in inputs and not name):
                        kwargs[key] = self.current.keywords[key]
            if trains:
                top = module if name else self.model
                self._take_over(stack, dict(top.named_modules(prefix=name)))
            output = watch.around("model", call, *args, **kwargs)
            watch.note_outputs(tensors_inside(output))
            return output

    def _choose(self, name: str) -> None:
        """Picks the plan for this forward pass, by the memory that is left for it."""
        watch, plan = self.watch, self.plan
        self.current, self.schedule, excess = plan, Schedule(plan.moves), watch.excess[watch.shape]
        planned = 0 if name else math.prod(plan.example_shape)
        scale = max(watch.shape.numel() / planned, 1) if planned else 1
        # A chain needs all of its memory from the start. Blocks can be evicted when the time comes.
        if (plan.moves and watch.make_room(scale * plan.least + excess)) or not self.is_alone:
            return
        if plan.moves or watch.excess or watch.live.bytes + scale * plan.least > watch.budget:
            self.current = self.tighter
            if watch.loss_overran:  # Smaller blocks would only leave more inputs beside the loss.
                self.current = replace(self.tighter, blocks=plan.blocks, calls=plan.calls)
        if (chain := plan.chain) is not None:
            left = (watch.budget - watch.live.bytes - excess) / scale - plan.lasting
            adds = watch.causes[GRADIENTS] >= sum(stage.gradients for stage in chain.stages)
            if (key := (max(int(LEVELS * left / watch.budget), 0), adds)) not in self.schedules:
                if adds:  # New gradients are added to the old ones, and do not pile up.
                    chain = replace(chain, stages=[replace(s, gradients=0) for s in chain.stages])
                self.schedules[key] = optimal(chain, int(key[0] * watch.budget / LEVELS))
            self.schedule = self.schedules[key]

    def _take_over(self, stack: ExitStack, modules: dict[str, nn.Module]) -> None:
        """Gives each of the plan's modules a forward that does what the plan says."""
        plan, calls = self.current, Counter[str]()
        blocks = {key: [*same] for key, same in groupby(sorted(plan.blocks, key=_call), _call)}
        outside = [(threading.get_ident(), private.backward_pass())]
        chains = {name for name in ("", *plan.calls) if name in modules and is_chain(modules[name])}

        def call(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if (threading.get_ident(), private.backward_pass()) not in outside:  # This is a replay.
                return forward(*args, **kwargs)
            found = blocks.get((name, calls[name]))
            calls[name] += 1
            if calls[name] > plan.calls.get(name, 1):
                found = [Block(name, 0, None, STORE)]
            if private.innermost_pack_hook() is not self.hooks:  # Another checkpoint replays it.
                found, self.watch.is_routine = None, False
            if not found:
                return forward(*args, **kwargs)
            if found[0].part is None or name not in chains:  # The chain may have been replaced.
                return self.watch.around(found[0], self._block, found[0], forward, args, kwargs)
            return self._in_parts(found, modules[name], *args, **kwargs)

        stack.callback(outside.clear)
        if plan.moves and "" in chains:
            around_forward(stack, self.model, self._chain)
        for name in plan.calls.keys() & modules.keys():
            around_forward(stack, modules[name], partial(call, name))

    def _block(self, block: Block, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Returns a block's output. The watch may evict a stored block later."""
        # An outer checkpoint cannot free what `recompute` stores, and would store it a second time.
        if block.action == REPLAY or (block.action == CHEAP and block.name and not self.is_alone):
            return Run(forward).call(args, kwargs)
        evictable = self.current.evictable and self.is_alone
        if not (evictable and (block.name or block.action == STORE)):
            return (recompute()(forward) if block.action == CHEAP else forward)(*args, **kwargs)
        with ExitStack() as stack:
            run = Run(forward, keep=as_it_is)
            if block.action == CHEAP:
                tracer = stack.enter_context(Tracer("balanced", {}))
                run.keep = lambda tensor: tracer.pack(tensor).unpack
                stack.callback(tracer.origins.clear)
            output = run.call(args, kwargs)
        self.watch.stored_blocks.append(weakref.ref(run))
        return output

    def _in_parts(self, blocks: list[Any], chain: nn.Module, input: Any) -> Any:
        """Returns the output of an nn.Sequential in which each block is a slice of the modules."""
        modules, done = [*private.members(chain).values()], 0
        for block in blocks:
            input, done = in_turn(modules[done : block.part[0]])(input), block.part[1]
            part = in_turn(modules[slice(*block.part)])
            input = self.watch.around(block, self._block, block, part, (input,), {})
        return in_turn(modules[done:])(input)

    def _chain(self, plain: Forward, input: Tensor) -> Any:
        """Returns the output of a chain, whose stages run by the schedule."""
        plan, watch, modules = self.current, self.watch, [*private.members(self.model).values()]
        stages = [in_turn(modules[a:b]) for a, b in pairwise(plan.bounds)]
        stages = [partial(watch.around, i, stage) for i, stage in enumerate(stages)]
        costs = plan.chain  # A plan from an earlier release has none.
        keeps_input = [bool(costs and costs.stages[i].keeps_input) for i in range(len(stages))]
        parts, schedule = executor.in_segments(self.schedule, keeps_input)
        segments = [in_turn(stages[part]) for part in parts]

        def record(i: int, x: Tensor) -> Tensor:
            if not keeps_input[parts[i].start]:  # To hold its input would take more memory.
                return segments[i](x)
            return self._block(Block("", 0, None, STORE), segments[i], (x,), {})

        run = executor.ScheduledPass(segments, schedule, partial(watch.arrive, None, ()))
        return watch.around("rest", in_turn(modules[plan.bounds[-1] :]), run.forward(input, record))
