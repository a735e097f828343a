"""Programs with state of every kind: a replay is the first run again, or says that it is not."""

import dataclasses
import gc
import queue
import random
import weakref
from collections import deque
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import sparsegrad_lab as sg

PROGRAMS = []


def program(function):
    """It is given a way to call functions and an input, and returns all that must be equal."""
    PROGRAMS.append(function)
    return function


def gradients(y, *modules):
    y.backward(torch.rand_like(y))
    return y, [[p.grad for p in m.parameters()] for m in modules], [m.state_dict() for m in modules]


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())


@program
def two_names_for_one_device(call, x):
    return gradients(call(lambda x: F.dropout(x * torch.randn(4, device="cpu:0")).sin(), x))


@program
def the_default_generator_by_name(call, x):
    def noisy(x):
        return (F.dropout(x) * torch.rand(4, generator=torch.default_generator)).sin()

    return gradients(call(noisy, x))


@program
def reseeding(call, x):
    def noisy(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            scale = torch.rand(4)
        return F.dropout(x * scale)

    return gradients(call(noisy, x))


class AssignsData(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("u", torch.rand(4))

    def forward(self, x):
        self.u.data = self.u.data * 2
        self.weight.data = self.weight.data * 0.9
        self.bias.data.add_(0.1)
        return (super().forward(x) * self.u).sin()


@program
def assigning_data(call, x):
    return gradients(call(module := AssignsData(), x), module)


@program
def a_hook_that_is_removed(call, x):
    module, shift = block(), torch.rand(4, requires_grad=True)
    with module[0].register_forward_hook(lambda _, __, y: y + shift):
        y = call(module, x)
    return gradients(y, module), shift.grad, len(module[0]._forward_hooks)


@program
def a_hook_that_is_added(call, x):
    y = call(module := block(), x)
    module[2].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    return gradients(y, module), module(x)


@program
def a_global_hook(call, x):
    with register_module_forward_hook(lambda _, __, y: y * 2):
        y = call(module := block(), x)
    return gradients(y, module), module(x)


@program
def backward_hooks(call, x):
    module = block()
    module[2].register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    return gradients(call(module, x), module)


@dataclasses.dataclass
class State:
    h: torch.Tensor
    seen: object


@dataclasses.dataclass(slots=True)
class SlottedState:
    h: torch.Tensor
    seen: object


def advance(state):
    state.seen["steps"].append(state.h.detach().sum())
    state.h = (state.h * len(state.seen["steps"])).sin()
    return state


@program
def objects_as_arguments(call, x):
    results = []
    for kind in (State, SlottedState, SimpleNamespace):
        state = kind(h=x, seen={"steps": deque(maxlen=5)})
        results += [gradients(call(advance, call(advance, state)).h), [*state.seen["steps"]]]
    return results


@program
def a_list_that_grows(call, x):
    def dense_layer(features):
        features.append(sum(features).sin())

    features = [x]
    for _ in range(3):
        call(dense_layer, features)
    return gradients(features[-1]), len(features)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.memory = 0, []

    def encode(self, x):
        self.calls += 1
        self.memory.append(x.cos())
        return (sum(self.memory) * self.calls).sin()


@program
def methods_of_a_module(call, x):
    module = Remembers()
    y = call(module.encode, call(partial(Remembers.encode, module), x))
    y = call(lambda x, m=module: m.encode(x), call(lambda x: module.encode(x), y))
    return gradients(y), module.calls, len(module.memory)


@program
def a_tensor_in_a_closure(call, x):
    count = torch.ones(())

    def counting(x):
        nonlocal count
        count += 1
        return (x * count.clone()).sin()

    return gradients(call(counting, call(counting, x))), count


class Shift(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(args[0] + 1) if func is torch.sin else func(*args, **(kwargs or {}))


@program
def a_function_mode(call, x):
    with Shift():
        return gradients(call(torch.sin, x))


@program
def a_choice_of_attention_kernel(call, x):
    with sdpa_kernel(SDPBackend.MATH):
        y = call(F.scaled_dot_product_attention, *[x[None, None]] * 3)
    return gradients(y)


@program
def autograd_inside(call, x):
    module = block()

    def force(x):
        for create_graph in (False, True, True):
            (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=create_graph)
            x = (x + F.dropout(slope)).sin()
        return x

    return gradients(call(force, x), module)


@program
def backward_inside(call, x):
    module = block()

    def twice(x):
        module(x.detach()).square().sum().backward()
        return module(x)

    return gradients(call(twice, x), module)


@program
def lazy_layers(call, x):
    layers = nn.Dropout(), nn.LazyLinear(5), nn.Dropout(), nn.LazyBatchNorm1d(), nn.Tanh()
    module = nn.Sequential(*layers, nn.LazyLinear(4), nn.RReLU())
    return gradients(call(lambda x: module(module(x)), x), module), module[1].in_features


@program
def forward_mode(call, x):
    module = block()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(call(module, forward_ad.make_dual(x, x.cos()))).tangent
        return gradients(tangent, module)


@program
def frozen_after_forward(call, x):
    y = call(module := block(), x)
    module[0].requires_grad_(False)
    return gradients(y, module), module[0].weight.requires_grad


@program
def cached_parametrizations(call, x):
    module = parametrizations.spectral_norm(nn.Linear(4, 4))
    with parametrize.cached():
        y = call(module, call(lambda x: module(module(x)), x))
    return gradients(y, module)


@program
def functional_weights(call, x):
    module = nn.MultiheadAttention(4, 2)
    module.forward = partial(call, module.forward)
    weights = {name: 2 * p for name, p in module.named_parameters()}
    return gradients(torch.func.functional_call(module, weights, (x, x, x))[0], module)


@program
def a_workspace_with_unwritten_parts(call, x):
    class Scratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (workspace := torch.empty(3)).numpy()[:] = random.random()
            ctx.save_for_backward(x, workspace)
            return x.square()

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    return gradients(call(Scratch.apply, x))


@program
def rescaled_embeddings_and_out_arguments(call, x):
    table, total = nn.Embedding(5, 4, max_norm=0.5), torch.zeros(4)

    def lookup(x):
        torch.add(total, 1, out=total)
        torch.ops.aten.mul_(total, 2)
        return (table(torch.tensor([1, 3, 3])) * x * total.clone()).sin()

    return gradients(call(lookup, x), table), total


@program
def a_scripted_module(call, x):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this version of torch has no TorchScript")
    module = torch.jit.script(nn.Sequential(nn.ReLU(True), nn.BatchNorm1d(4), nn.Dropout()))
    with torch.jit.optimized_execution(False):
        return gradients(call(module, x * 1), module)


@program
def a_function_that_catches_everything(call, x):
    def careful(x):
        try:
            return x.sin().exp()
        except Exception:
            return x.cos()

    return gradients(call(careful, x))


@program
def data_that_changes_after_it_is_saved(call, x):
    weight = nn.Parameter(torch.randn(4))

    def clipping(x):
        y = x * weight
        weight.data.mul_(0.5)
        return y

    return gradients(call(clipping, x)), weight, weight.grad


@program
def a_hook_on_a_tensor_from_outside(call, x):
    memory = x.cos()

    def reversing(x):
        memory.register_hook(lambda g: -g)
        return (x * memory).sin()

    return gradients(call(reversing, x))


@program
def a_slope_of_one_argument_by_another(call, x):
    module = block()

    def residual(x, u):
        return (torch.autograd.grad(u.sum(), x, create_graph=True)[0] - u).square()

    return gradients(call(residual, x, module(x)), module)


@program
def a_frozen_encoder_on_its_fast_path(call, x):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    head, padding = nn.BatchNorm1d(3), torch.tensor([[False, False, True], [False] * 3])
    tokens = torch.randn(2, 3, 4)
    y = call(lambda x: head(encoder(tokens, src_key_padding_mask=padding) * x).sin(), x)
    return gradients(y, head)


@program
def tensors_that_lend_their_type_or_only_come_along(call, x):
    level, extras = torch.ones(4), {"unused": torch.ones(1)}
    with torch.inference_mode():
        shift = torch.rand(4)
    y = call(lambda x, **k: (x.type_as(level) + k["shift"]).sin(), x, shift=shift, extras=extras)
    level.add_(1)
    extras["unused"].add_(1)
    return gradients(y)


WAYS = {
    "checkpoint": sg.checkpoint,
    "verified": partial(sg.checkpoint, verify=True),
    "nested": partial(sg.checkpoint, sg.checkpoint),
}


@pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:Full backward hook", "ignore:.*nested tensors"
)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("run", PROGRAMS)
def test_an_ordinary_program_gets_the_plain_result(run, way):
    results = []
    for call in (WAYS[way], lambda fn, *args, **kwargs: fn(*args, **kwargs)):
        torch.manual_seed(0)
        x = torch.randn(3, 4, requires_grad=True)
        results.append((run(call, x), x.grad, torch.rand(2)))
    assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, torch.tensor([[1, 1, 1, 1, 0]])], ids=["whole", "padded"])
def test_a_language_model_with_its_cache(mask):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2, 3, 4, 5]])
    exact = torch.autograd.grad(model(ids, mask, labels=ids).loss, [*model.parameters()])
    for layer in model.model.layers:
        layer.forward = partial(sg.checkpoint, layer.forward)
    output = model(ids, mask, labels=ids, use_cache=True)
    assert_close(torch.autograd.grad(output.loss, [*model.parameters()]), exact)
    assert output.past_key_values.get_seq_length() == 5


def test_a_closure_over_a_loop_variable_is_a_mismatch():
    x, total = torch.zeros(1, 3, requires_grad=True), 0  # with zeros, the outputs agree
    for weight in torch.randn(2, 3, 3):
        total = total + sg.checkpoint(lambda t: F.linear(t, weight), x)  # noqa: B023
    with pytest.raises(sg.ReplayMismatch, match=r"different values for linear.*loop variable"):
        total.sum().backward()


class Own(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hidden_dropout(x):
    """As cuDNN's recurrent layers have it: from a state that no generator of torch's holds."""
    return x * torch.from_numpy(np.random.rand(*x.shape) < 0.5)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.save_for_backward(strength)
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.saved_tensors[0], None


def neighbours(x):
    return torch.sparse.mm(torch.eye(len(x)).roll(random.randrange(400), 0).to_sparse(), x)


UNREPEATABLE = {
    "custom": (lambda x: Reversal.apply(x, torch.tensor(random.random())), "custom.*in Own '1'"),
    "sparse": (neighbours, "sparse_mm in Own '1'"),
    "scale": (lambda x: (x * random.random()).sin(), "sin in Own '1'"),
    "hidden state": (hidden_dropout, "mul in Own '1'.*cuDNN"),
    "rate": (lambda x: F.dropout(x, random.uniform(0.1, 0.9)), "dropout in Own '1'"),
    "seed": (
        lambda x: (
            x * torch.rand(64, generator=torch.Generator().manual_seed(random.getrandbits(30)))
        ),
        "mul in Own '1'",
    ),
    "shape": (lambda x: x[: random.randrange(10, 400)].exp(), r"shape.*exp in Own '1'"),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_repeated_is_named(name):
    function, message = UNREPEATABLE[name]
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(64, 64), Own(function))
    loss = sg.checkpoint(model, torch.randn(400, 64)).sum()
    for _ in range(2):  # and a second try finds nothing left over from the first
        with pytest.raises(sg.ReplayMismatch, match=message):
            loss.backward(retain_graph=True)
    assert model[0].weight.grad is None


@pytest.mark.parametrize(
    ("second", "message"),
    [(lambda x: x, "saved 0 tensors.*at sin"), (lambda x: 1 / 0, "failed near sin.*ZeroDivision")],
)
def test_a_replay_that_goes_another_way(second, message):
    functions = [second, torch.sin]
    y = sg.checkpoint(lambda x: functions.pop()(x), torch.ones(2, requires_grad=True))
    with pytest.raises(sg.ReplayMismatch, match=message):
        y.sum().backward()


def test_a_schedule_checks_what_a_stage_returns():
    stages = [nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)]
    model, x = nn.Sequential(*stages), torch.randn(512, 32)
    fitted = sg.fit_budget(model, x, 8 * x.nbytes)
    stages[1].append(Own(lambda y: y + random.random()))
    loss = fitted(x).sum()
    with pytest.raises(sg.ReplayMismatch, match="different values"):
        loss.backward()


@pytest.mark.parametrize(
    ("dtype", "noise", "passes"),
    [
        (torch.float32, 1e-6, True),
        (torch.float32, 1e-2, False),
        (torch.bfloat16, 1e-2, True),
        (torch.bfloat16, 1e-1, False),
    ],
)
def test_there_is_room_for_a_kernel_that_sums_in_another_order(dtype, noise, passes):
    def function(x):
        rounding = 1 + noise * torch.from_numpy(np.random.rand(*x.shape)).float()
        return F.max_pool1d((x + x.detach() * (rounding - 1)).to(dtype), 2).float().sin()

    np.random.seed(0)
    x = torch.randn(20, 50, requires_grad=True)
    with nullcontext() if passes else pytest.raises(sg.ReplayMismatch):
        sg.checkpoint(function, x).sum().backward()
    assert (x.grad is not None) == passes


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[:, 1:-2],
    "with a mask of infinities": lambda x: x + torch.full(x.shape, -torch.inf).triu(9).to(x.dtype),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(9, 12), (67, 129), (1500, 1024)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_one_entry_that_differs_is_seen_wherever_it_is(dtype, shape, layout):
    place = {}

    def function(x):
        h = x.clone()
        h[place["row"], place["column"]] += place["change"]
        return LAYOUTS[layout](h).sin()

    x, draw = torch.randn(shape).to(dtype).requires_grad_(), random.Random(0).randrange
    for change in (0, 0.25, -0.25, 0.25):
        row = draw(shape[0])
        place.update(row=row, column=draw(1, min(row + 9, shape[1] - 2)), change=0)
        y = sg.checkpoint(function, x)
        place["change"] = change
        with pytest.raises(sg.ReplayMismatch) if change else nullcontext():
            y.backward(torch.ones_like(y))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32, torch.complex64])
def test_an_entry_of_a_mask_that_moves_is_seen(dtype):
    rows = []

    def function(x):
        mask = torch.ones(x.shape, dtype=dtype)
        mask[rows.pop(), 7] = 0
        return x * mask

    for row in range(20):
        rows[:] = row, row + 20
        y = sg.checkpoint(function, torch.randn(64, 64, requires_grad=True))
        with pytest.raises(sg.ReplayMismatch):
            y.abs().sum().backward()


def test_one_entry_of_a_weight_that_changes_through_data_is_seen():
    layer = nn.Linear(300, 300)
    y = sg.checkpoint(layer, torch.randn(2, 300, requires_grad=True))
    layer.weight.data[123, 45] += 0.01
    with pytest.raises(sg.ReplayMismatch):
        y.sum().backward()


def test_a_queue_that_threads_share_is_not_rewound():
    messages = queue.Queue()
    y = sg.checkpoint(lambda x, q: q.put(1) or x.sin(), torch.ones(1, requires_grad=True), messages)
    y.backward()
    assert messages.qsize() == 2


@pytest.mark.parametrize("backward", [True, False])
def test_nothing_waits_for_the_garbage_collector(backward):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()), torch.randn(3, 4)
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        y = sg.checkpoint(sg.checkpoint, module, x).sum()
        del x
        assert memory() is not None
        y.backward() if backward else (y := None)
        assert memory() is None
    finally:
        gc.enable()


def test_a_retained_graph_holds_one_block_at_a_time():
    blocks, x = [nn.Sequential(*[nn.GELU()] * 8) for _ in range(6)], torch.randn(500, 50)

    def step():
        y = x.clone().requires_grad_()
        for each in blocks:
            y = sg.checkpoint(each, y)
        y.sum().backward(retain_graph=True)

    assert sg.measure(step, repeats=1).peak_bytes < 20 * x.nbytes


def test_results_that_a_module_keeps_do_not_chain_one_step_to_the_next():
    def keeping(x):
        y = x.sin()
        module.results = {"penalty": [y.square().mean()]}
        module.log.append(y.exp())
        return y

    module, inputs = Own(keeping), []
    for _ in range(5):
        module.log, x = [], torch.randn(3, requires_grad=True) * 1
        inputs.append(weakref.ref(x.untyped_storage()))
        sg.checkpoint(module, x).sum().backward()
    assert [memory() is not None for memory in inputs] == [False] * 4 + [True]


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_in_a_workspace_gives_no_warning():
    """Unwritten memory may hold any bits, and NumPy warns when it converts these."""
    bits = iter([0x7FA00000, 0x7FA00001])

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (workspace := torch.empty(3)).numpy().view(np.int32)[:] = next(bits)
            ctx.save_for_backward(x, workspace)
            return x.square()

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    x = torch.randn(5, requires_grad=True)
    sg.checkpoint(Square.apply, x).sum().backward()
    assert_close(x.grad, 2 * x)
