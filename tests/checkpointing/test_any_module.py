"""`fit_budget` on models that are no chain: their blocks, their plans and their gradients."""

import copy
import dataclasses
import itertools
import random
import re
from functools import partial

import pytest
import real_models
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from common import allocator_peak
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab.batches import forward
from sparsegrad_lab.checkpointing.budget.blocks import find_blocks
from sparsegrad_lab.checkpointing.budget.choices import Option, cheapest
from sparsegrad_lab.meters.flops import count_flops

pytestmark = [
    pytest.mark.filterwarnings("error:.*exceeds its budget"),
    pytest.mark.filterwarnings("ignore:.*Profiler"),
]


def smallest(model, inputs, loss_fn=None):
    with pytest.raises(ValueError, match=r"peak is at .*, and consists of .* [KM]iB of") as caught:
        sg.fit_budget(model, inputs, 0, loss_fn=loss_fn)
    return caught.value.smallest


def step(model, inputs, loss_fn):
    torch.manual_seed(1)
    output = forward(model, inputs)
    (loss_fn(output) if loss_fn else output.loss).backward()


def peak(model, inputs, loss_fn=None):
    model.zero_grad()
    return allocator_peak(partial(step, model, inputs, loss_fn))


def outcome(model):
    return [p.grad for p in model.parameters()], model.state_dict(), torch.rand(3)


def by_hand(model, blocks, every=1):
    model = copy.deepcopy(model)
    for block in [*blocks(model)][::every]:
        block.forward = partial(
            torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False
        )
    return model


@pytest.mark.parametrize("name", real_models.MODELS)
def test_real_models_keep_their_budget_and_their_gradients(name):
    model, inputs, loss_fn = real_models.build(name)
    twin, rng = copy.deepcopy(model), torch.get_rng_state()
    least = smallest(model, inputs, loss_fn)
    assert torch.equal(torch.get_rng_state(), rng)
    no_cache = {**inputs, "use_cache": False} if hasattr(model, "generate") else inputs
    assert least <= 1.05 * peak(by_hand(model, real_models.BLOCKS[name]), no_cache, loss_fn)

    # Under the mode that counts, autograd adds a few of MobileNet's gradients out of place.
    for share in (0, 0.4, 1.02 if name == "MobileNetV3" else 1):
        plain = peak(twin, inputs, loss_fn)
        expected, budget = outcome(twin), int(least + share * (plain - least))
        fitted = sg.fit_budget(model, inputs, budget, loss_fn=loss_fn)
        assert isinstance(fitted, type(model))
        # The prediction allows for one block's KV cache twice, which is 3% of GPT-2's peak here.
        assert 0.96 * fitted.predicted_peak_bytes <= peak(fitted, inputs, loss_fn) <= budget
        is_exact = fitted.plan.head is None  # tiles add up in another order
        assert_close(outcome(fitted), expected, **({"rtol": 0, "atol": 0} if is_exact else {}))
    assert is_exact
    assert {block.action for block in fitted.plan.blocks} == {"store"}


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("name", ["Llama", "DistilBERT", "ViT"])
def test_it_works_no_harder_than_checkpoints_at_their_own_peak(name, every):
    model, inputs, loss_fn = real_models.build(name)
    inputs = {**inputs, "use_cache": False} if name == "Llama" else inputs
    rival = by_hand(model, real_models.BLOCKS[name], every)
    fitted = sg.fit_budget(model, inputs, 1.01 * peak(rival, inputs, loss_fn), loss_fn=loss_fn)
    ours, theirs = (count_flops(partial(step, m, inputs, loss_fn)) for m in (fitted, rival))
    assert ours <= theirs


@pytest.mark.parametrize("name", ["Llama", "DistilBERT", "ViT", "ResNet-18", "U-Net"])
def test_the_blocks_are_those_that_one_would_pick(name):
    model, inputs, _ = real_models.build(name)
    found = [*map(model.get_submodule, find_blocks(model, inputs))]
    wanted = [*real_models.BLOCKS[name](model)]
    assert [block for block in found if block in wanted] == wanted
    assert len(found) <= len(wanted) + 1


@pytest.mark.parametrize("seed", range(40))
def test_the_choice_is_the_best_of_all(seed):
    draw = random.Random(seed).randint
    options = [
        [Option(str(i), draw(0, 9), draw(0, 12), draw(0, 20)) for i in range(draw(1, 3))]
        for _ in range(draw(0, 6))
    ]
    limit = draw(12, 35)
    for each in options:  # as a replay does, one option keeps nothing
        each.append(Option("replay", 0, draw(0, 12), 21))

    def fits(chosen):
        kept = [0, *itertools.accumulate(option.kept for option in chosen)]
        return all(k + o.peak <= limit for k, o in zip(kept, chosen, strict=False))

    works = [sum(o.work for o in each) for each in itertools.product(*options) if fits(each)]
    assert fits(chosen := cheapest(options, limit))
    assert sum(o.work for o in chosen) == min(works)


class Mixer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x, *, scale=1.0, verify=None):
        return x + scale * self.down(F.dropout(self.up(self.norm(x)).tanh().sin(), 0.2))


class Net(nn.Module):
    def __init__(self, run, count=4):
        super().__init__()
        self.run, self.first = run, nn.Linear(32, 32)
        self.blocks = nn.ModuleList(Mixer() for _ in range(count))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps = self.steps + 1
        return self.run(self, self.first(x))


def in_a_row(net, x):
    for block in net.blocks:
        x = block(x, scale=0.7, verify="not for checkpoint")
    return x


def one_block_again_and_again(net, x):
    for i in range(5):
        x = net.blocks[0](x, scale=1 / (i + 1))
    return x


def side_by_side(net, x):
    return {"parts": [block(x) for block in net.blocks], "count": 4}


def with_skips(net, x):
    skips = [x := block(x) for block in net.blocks[:2]]
    for block in net.blocks[2:]:
        x = block(x * skips.pop())
    return x, skips


def overwriting_a_block_s_input(net, x):
    for block in net.blocks:
        h = x.exp().neg()
        x = x + block.down(block.up(h * 1).sin()) + block.forward(x)
        h += 1
    return x


def with_its_own_loss(net, x):
    return in_a_row(net, x).square().mean()


def with_a_gradient_inside(net, x):
    y = in_a_row(net, x)
    return y + torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


def with_torch_s_checkpoint(net, x):
    x = torch.utils.checkpoint.checkpoint(net.blocks[0].up, x, use_reentrant=False)[:, :32]
    return in_a_row(net, x)


def total(output):
    return sum(y.cos().mean() for y in sg.batches.tensors(output))


@pytest.mark.parametrize(
    "run",
    [
        in_a_row,
        one_block_again_and_again,
        side_by_side,
        with_skips,
        overwriting_a_block_s_input,
        with_its_own_loss,
        with_a_gradient_inside,
        with_torch_s_checkpoint,
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_any_forward_gets_the_plain_run_s_results(run, autocast, device):
    model, x = Net(run).to(device), torch.randn(256, 32, device=device, requires_grad=True)
    model.blocks[1].requires_grad_(False)
    twin, casting = copy.deepcopy(model), torch.autocast(device.type, enabled=autocast)
    with casting:
        budget = smallest(model, x, total)
        fitted = sg.fit_budget(model, x, budget, loss_fn=total)

    def results(module):
        def once():
            torch.manual_seed(1)
            with casting:
                output = module(x)
                loss = total(output)
            loss.backward()

        x.grad = None
        return sg.meters.memory.trace_memory(once).peak_bytes, (x.grad, *outcome(module))

    (ours, found), (plain, expected) = results(fitted), results(twin)
    assert ours <= budget
    assert ours < 0.9 * plain or run is with_a_gradient_inside
    if not (autocast and run is with_a_gradient_inside):  # which rounds in another order
        assert_close(found, expected)


def test_planning_never_holds_the_plain_step_s_memory():
    """A watcher counts the tensors that are alive, since torch has only one profiler."""
    model, inputs, _ = real_models.llama(depth=12)
    plain, sizes, most = peak(model, inputs), sg._internal.state.WeakIdDict(), []
    model.zero_grad()
    old = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *inputs.values())}

    class Count(sg._internal.torch_private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            for t in sg._internal.torch_private.tensors_in([result]):
                is_new = type(t) is torch.Tensor and not t.is_meta
                if is_new and (storage := t.untyped_storage()).data_ptr() not in old:
                    sizes[storage] = storage.nbytes()
            most.append(sum(size for size, _ in [*sizes.entries.values()]))
            return result

    with Count():
        sg.fit_budget(model, inputs, plain // 4)
    assert plain / 8 < max(most) < plain / 3


def test_a_sequential_that_is_no_chain_or_has_large_stages_is_planned_by_its_blocks():
    x = torch.randn(256, 32)
    for model in (nn.Sequential(Net(in_a_row, 8), nn.Tanh()), nn.Sequential(Net(side_by_side, 8))):
        fitted = sg.fit_budget(model, x, budget := smallest(model, x, total), loss_fn=total)
        assert peak(fitted, x, total) <= budget < 0.6 * peak(model, x, total)
        assert "0.blocks.2  replay all" in str(fitted)
        assert fitted.schedule.forward_calls > 8


def test_a_loss_that_the_planner_was_not_told_warns():
    model, x = Net(in_a_row), torch.randn(256, 32)
    fitted = sg.fit_budget(model, x, budget := smallest(model, x))
    assert peak(fitted, x, torch.mean) <= budget
    with pytest.warns(UserWarning, match="pass loss_fn="):
        assert peak(fitted, x, lambda y: y.repeat(1, 40).square().mean()) > budget


def test_the_cache_is_kept_unless_the_budget_needs_it_gone():
    model, inputs, _ = real_models.gpt2()
    least, with_cache = smallest(model, inputs), {**inputs, "use_cache": True}
    fitted = sg.fit_budget(model, inputs, least)
    assert "use_cache=False" in str(fitted.plan)
    assert fitted(**inputs).past_key_values is None

    fitted = sg.fit_budget(model, inputs, budget := 1.05 * smallest(model, with_cache))
    assert least < budget
    output = fitted(**inputs)
    output.loss.backward()
    assert output.past_key_values.get_seq_length() == inputs["input_ids"].shape[1]


class Vgg(nn.Module):
    def __init__(self):
        super().__init__()
        row = (
            layer
            for _ in range(12)
            for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        )
        self.features, self.head = nn.Sequential(*row, nn.MaxPool2d(4)), nn.Linear(256, 3)

    def forward(self, x):
        return self.head(self.features(x).flatten(1))


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x


@pytest.mark.parametrize(
    ("kind", "line"), [(Vgg, r"features\[\d+:\d+\] +replay all"), (Flat, "model +replay cheap")]
)
def test_bare_layers_with_no_blocks_still_save(kind, line):
    model, x = kind(), torch.randn(16, 4, 32, 32)
    twin = copy.deepcopy(model)
    fitted = sg.fit_budget(model, x, budget := smallest(model, x, total), loss_fn=total)
    assert re.search(line, str(fitted.plan))
    plain, expected = peak(twin, x, total), outcome(twin)
    assert peak(fitted, x, total) <= budget < 0.7 * plain
    assert_close(outcome(fitted), expected, rtol=0, atol=0)


def test_a_cache_that_is_asked_for_is_given():
    model, inputs, _ = real_models.llama(depth=2)
    fitted = sg.fit_budget(model, inputs, smallest(model, inputs))
    assert fitted(**inputs, use_cache=True).past_key_values is not None
    assert fitted.eval()(inputs["input_ids"]).past_key_values is not None  # a decoding loop


def test_a_block_that_the_example_skipped_is_replayed_if_need_be():
    def some(net, x):
        random.random()
        for block in net.blocks[: net.depth]:
            x = block(x)
        return x

    model, x = Net(some, 8), torch.randn(256, 32)
    model.depth, state = 6, random.getstate()
    fitted = sg.fit_budget(model, x, smallest(model, x))
    assert random.getstate() == state
    model.depth, twin = 7, copy.deepcopy(model)
    with pytest.warns(UserWarning, match="more work than on the example"):
        ours = count_flops(partial(step, fitted, x, torch.mean))
    twin.depth, replays = 7, sum(block.action == "replay all" for block in fitted.plan.blocks) + 1
    assert ours >= count_flops(partial(step, twin, x, torch.mean)) + replays * 2 * 256 * 32 * 128
    assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@dataclasses.dataclass
class Result:
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(Result, lambda result: result.y), (lambda y: (y, y[0].sum() * 0), lambda pair: pair[0])],
)
def test_a_heavy_loss_on_any_kind_of_output_warns(pack, unpack):
    model, x = Net(lambda net, x: pack(in_a_row(net, x))), torch.randn(256, 32)
    fitted = sg.fit_budget(model, x, smallest(model, x))
    with pytest.warns(UserWarning, match="pass loss_fn="):
        step(fitted, x, lambda output: unpack(output).repeat(1, 40).square().mean())


def test_a_packed_sequence_is_one_argument():
    class Reader(nn.GRU):
        def forward(self, packed):
            return super().forward(packed)[0].data

    model = Reader(2, 3)
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 2) for n in (2, 4, 1)], False)
    expected = torch.autograd.grad(model(packed).sum(), [*model.parameters()])
    for example in (packed, (packed,), {"packed": packed}):
        fitted = sg.fit_budget(model, example, 2**24, loss_fn=torch.sum)
        assert_close(torch.autograd.grad(fitted(packed).sum(), [*model.parameters()]), expected)


@pytest.mark.parametrize("budget", [3.5, 0.5, 4])
def test_a_budget_that_was_meant_in_gib_is_told_its_unit(budget):
    with pytest.raises(ValueError, match=f"budget_bytes.*Did you mean .*{budget} GiB"):
        sg.fit_budget(sg.models.mlp(), torch.rand(2, 784), budget)
