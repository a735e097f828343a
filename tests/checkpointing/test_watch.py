"""Steps that are not like the example: they fit if a plan can, and else the user is told."""

import copy
import operator
import pickle
import re
import subprocess
import sys
import warnings
from functools import cache, partial
from types import MethodType

import accelerate
import peft
import pytest
import real_models
import torch
import torch.nn.functional as F
from common import allocator_peak, peak_on
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.trainer_pt_utils import LabelSmoother

import sparsegrad_lab as sg
from sparsegrad_lab.batches import forward
from sparsegrad_lab.meters.flops import count_flops

pytestmark = pytest.mark.filterwarnings("error:.*exceeds its budget")


def floor(model, example, **options):
    with pytest.raises(ValueError, match="smallest") as caught:
        sg.fit_budget(model, example, 0, **options)
    return caught.value.smallest


def decoder():
    ids = torch.randint(500, (4, 64))
    return sg.models.decoder(500, 16, 4), {"ids": ids, "labels": ids}, lambda y: y["loss"]


def llama():
    model, inputs, _ = real_models.llama(depth=4)
    return model.train(), inputs, lambda output: output.loss


def chain():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(16))
    return nn.Sequential(*blocks), torch.randn(256, 64), lambda y: y.square().mean()


def on(device, model, inputs, loss_fn):
    return model.to(device), sg.batches.each_tensor(lambda x: x.to(device), inputs), loss_fn


def outcome(model, step):
    """Returns the step's peak, its gradients, and the warnings about its budget."""
    model.zero_grad()
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        peak = peak_on(next(model.parameters()).device, partial(step, model), "requested")
    told = [each for each in caught if "budget" in str(each.message)]
    return peak, [p.grad for p in model.parameters()], told


def accumulating(model, inputs, loss_fn):
    for _ in range(3):
        loss_fn(forward(model, inputs)).backward()


def zeroing_late(model, inputs, loss_fn):
    for _ in range(2):
        loss = loss_fn(forward(model, inputs))
        model.zero_grad()
        loss.backward()


def two_forwards(model, inputs, loss_fn):
    (loss_fn(forward(model, inputs)) - 2 * loss_fn(forward(model, inputs))).backward()


@cache  # The plain model's step makes it, since the batch is no part of the budget.
def longer(x):
    return torch.cat([x, x[: len(x) // 2]])


def a_larger_batch(model, inputs, loss_fn):
    loss_fn(forward(model, sg.batches.each_tensor(longer, inputs))).backward()


def holding_the_output(model, inputs, loss_fn):
    for _ in range(2):
        output = forward(model, inputs)
        loss_fn(output).backward()
        model.zero_grad()


CAUSES = {
    accumulating: "gradients from before",
    zeroing_late: "gradients from before",
    two_forwards: "an earlier forward pass",
    a_larger_batch: "a larger input",
}


@pytest.mark.parametrize("loop", CAUSES)
@pytest.mark.parametrize("make", [decoder, llama, chain])
def test_an_overrun_is_told_once_with_its_size_and_a_budget_that_does(make, loop, device):
    model, inputs, loss_fn = on(device, *make())
    step, budget = (
        partial(loop, inputs=inputs, loss_fn=loss_fn),
        floor(model, inputs, loss_fn=loss_fn),
    )
    fitted, plain = sg.fit_budget(model, inputs, budget, loss_fn=loss_fn), outcome(model, step)[1]
    peak, gradients, told = outcome(fitted, step)
    assert_close(gradients, plain)
    assert len(told) == (peak > budget)
    for warning in told:
        assert warning.filename == __file__ or device.type == "cuda"  # whose backward has a thread
        message = str(warning.message)
        assert CAUSES[loop] in message
        size, unit = re.search(r"took ([\d.]+) (.)iB", message).groups()
        assert float(size) * 1024 ** " KM".index(unit) == pytest.approx(peak, rel=0.03)
        assert not outcome(fitted, step)[2]

        enough = sg.fit_budget(model, inputs, re.search('"(.*)"', message)[1], loss_fn=loss_fn)
        outcome(enough, step)
        peak, gradients, _ = outcome(enough, step)
        assert peak <= enough.plan.budget
        assert_close(gradients, plain)


def test_the_trainer_s_label_smoothing_is_told_with_its_size_and_a_budget_that_does():
    def step(module):
        LabelSmoother()(module(ids), ids, shift_labels=True).backward()

    model, ids = sg.models.decoder(2000, 16, 4), torch.randint(2000, (4, 64))
    model.head.requires_grad_(False)
    inputs, plain = {"ids": ids, "labels": ids}, outcome(model, step)[1]
    peak, gradients, (told,) = outcome(sg.fit_budget(model, inputs, floor(model, inputs)), step)
    assert_close(gradients, plain)
    size, enough = re.search(r'took ([\d.]+) MiB.*logits.*"(.*)"', str(told.message)).groups()
    assert float(size) * 2**20 == pytest.approx(peak, rel=0.03)
    fitted = sg.fit_budget(model, inputs, enough)
    for _ in range(2):
        peak, _, told = outcome(fitted, step)
        assert (peak <= fitted.plan.budget, told) == (True, [])


def test_later_steps_take_no_more_than_the_one_whose_loss_overran():
    def step(module):
        LabelSmoother()(module(ids), ids, shift_labels=True).backward()

    config = GPT2Config(vocab_size=4000, n_embd=128, n_layer=6, n_head=4, use_cache=False)
    model, ids = GPT2LMHeadModel(config), torch.randint(4000, (4, 128))
    inputs = {"input_ids": ids, "labels": ids}
    fitted = sg.fit_budget(model, inputs, 1.5 * floor(model, inputs))
    assert len(fitted.plan.tighter.blocks) > len(fitted.plan.blocks)
    first, second = (outcome(fitted, step)[0] for _ in range(2))
    assert fitted.plan.budget < second <= first


@pytest.mark.parametrize("share", [0.55, 0.8, 1.1, 2.1])
@pytest.mark.parametrize("loop", [*CAUSES, holding_the_output])
@pytest.mark.parametrize("make", [decoder, llama, chain])
def test_the_very_first_such_step_fits_if_a_tighter_plan_can(make, loop, share, device):
    model, inputs, loss_fn = on(device, *make())
    plain = outcome(model, step := partial(loop, inputs=inputs, loss_fn=loss_fn))[1]
    once = outcome(model, lambda m: loss_fn(forward(m, inputs)).backward())[0]
    fitted = sg.fit_budget(model, inputs, budget := int(share * once), loss_fn=loss_fn)
    peak, gradients, told = outcome(fitted, step)
    assert (peak <= budget, told) == (True, [])
    assert_close(gradients, plain)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["GPT-2", "T5", "DistilBERT"])
def test_the_floor_holds_step_after_step(name, autocast, device):
    model, inputs, _ = on(device, *real_models.build(name))
    with (casting := torch.autocast(device.type, torch.bfloat16, autocast)):
        fitted = sg.fit_budget(model, inputs, budget := floor(model, inputs))

    def step(module):
        casting(module.train().forward)(**inputs).loss.backward()

    for _ in range(3):
        peak, _, told = outcome(fitted, step)
        assert (0.8 * budget < peak <= budget, told) == (True, [])


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=64, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


CHANGES = {
    "an adapter": lambda model: with_lora(model),
    "eager attention": lambda model: model.set_attn_implementation("eager"),
    "more precision": lambda model: model.double(),
    "thawed weights": lambda model: model.requires_grad_(),
    "sparse layers": lambda model: sg.sparsify(model, sg.Fixed(0.5)),
    "all hidden states": lambda model: setattr(model.config, "output_hidden_states", True),
}


@pytest.mark.parametrize("room", [1, 2.6])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_after_some_steps_fits_or_is_told(change, room):
    model, inputs, _ = llama()
    model.model.layers[:2].requires_grad_(False)
    fitted = sg.fit_budget(model, inputs, budget := int(room * floor(model, inputs)))

    def step(module):
        module(**inputs).loss.backward()

    for _ in range(2):
        assert outcome(fitted, step)[0] <= budget
    CHANGES[change](fitted)
    peak, gradients, told = outcome(fitted, step)
    assert len(told) == (peak > budget)
    assert room == 1 or peak <= budget
    if change != "sparse layers":  # whose masks move with the tiled loss's rounding
        assert_close(gradients, outcome(model, step)[1])


def test_attention_maps_that_the_example_did_not_ask_for_give_a_warning():
    model, inputs, _ = llama()
    model.set_attn_implementation("eager")
    fitted = sg.fit_budget(model, inputs, budget := floor(model, inputs))

    def step(module):
        output = module(**inputs, output_attentions=True)
        output.loss.backward()

    peak, gradients, told = outcome(fitted, step)
    assert peak > budget
    assert len(told) == 1
    assert "a new keyword" in str(told[0].message)
    assert_close(gradients, outcome(model, step)[1])


def test_a_backward_pass_that_grows_by_itself_is_found():
    model, x, loss_fn = chain()
    fitted, sizes = sg.fit_budget(model, x, floor(model, x)), [1, 1, *[2**20] * 16]

    def on_backward(*_):
        torch.zeros(sizes.pop(0))

    model[3].register_forward_hook(lambda _, __, y: y.grad_fn.register_hook(on_backward) and None)

    def steps():
        while sizes:
            fitted.zero_grad()
            loss_fn(fitted(x)).backward()

    with pytest.warns(UserWarning, match="exceeds its budget"):
        steps()


def test_an_evicted_block_is_still_checked():
    class Unsteady(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * next(numbers)).sin().sin()

    numbers, x = iter(range(1, 1000)), torch.randn(512, 32)
    model = nn.Sequential(*(Unsteady(32, 32) for _ in range(4)))
    assert sg.fit_budget(model, x, 2**30)(x).sum().backward() is None
    numbers = iter([1] * 100)
    fitted = sg.fit_budget(model, x, 1.5 * sg.fit_budget(model, x, 2**30).predicted_peak_bytes)
    numbers = iter(range(1, 1000))
    with pytest.raises(sg.ReplayMismatch):
        two_forwards(fitted, x, torch.mean)


class Lit(nn.Module):
    """As a LightningModule is, with steps that never call `forward`."""

    def __init__(self):
        super().__init__()
        self.net = sg.models.decoder(500, 16, 4)

    def forward(self, ids):
        return self.net(ids, labels=ids)["loss"]

    def training_step(self, ids):
        return self.net(ids, labels=ids)["loss"]

    def by_parts(self, ids):
        logits = self.net.head(self.net.hidden(ids))
        return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:])


def unwrapped(fitted):
    accelerate.state.AcceleratorState._reset_state(True)  # an earlier Trainer has set it
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        return accelerator.unwrap_model(accelerator.prepare(fitted), keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def with_another_forward(fitted):
    fitted.forward = MethodType(lambda self, ids: self.by_parts(ids), fitted)
    return fitted


WAYS_IN = {
    "forward": lambda fitted: fitted.forward,
    "a method": lambda fitted: fitted.training_step,
    "a method that calls each block": lambda fitted: fitted.by_parts,
    "a child": lambda fitted: lambda ids: fitted.get_submodule("net")(ids, labels=ids)["loss"],
    "a replica": lambda fitted: fitted._replicate_for_data_parallel(),
    "after accelerate": unwrapped,
    "a trainer's forward": with_another_forward,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_plan_holds_on_any_way_in_and_the_given_model_has_none(way):
    model, ids = Lit(), torch.randint(500, (4, 64))
    before = [(type(m), [*vars(m)]) for m in model.modules()]
    fitted = sg.fit_budget(model, ids, budget := int(1.05 * floor(model, ids)))
    call = WAYS_IN[way](fitted)
    peak, gradients, told = outcome(model, lambda _: call(ids).backward())
    plain, exact, _ = outcome(model, lambda _: model.training_step(ids).backward())
    assert (peak <= budget < plain / 3, told) == (True, [])
    assert_close(gradients, exact)
    if way != "after accelerate":  # which leaves a mark of its own
        assert [(type(m), [*vars(m)]) for m in model.modules()] == before


def test_a_module_inside_the_result_is_the_model_s_own_in_all_else():
    model, ids = Lit(), torch.randint(500, (4, 64))
    fitted = sg.fit_budget(model, ids, floor(model, ids))
    head, block = fitted.net.head, fitted.net.blocks[1]
    assert (head, {block}) == (model.net.head, {model.net.blocks[1]})
    assert type(copy.deepcopy(block)) is block.__class__ is type(model.net.blocks[1])
    block.forward = partial(sg.checkpoint, block.forward)
    nn.utils.parametrizations.weight_norm(head)
    assert model.net.blocks[1].forward.func is sg.checkpoint
    assert nn.utils.parametrize.is_parametrized(model.net.head)
    assert_close(fitted(ids), model(ids))


def test_a_child_may_be_put_back_wrapped_or_replaced():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleDict({key: chain()[0][:4] for key in "abc"})
            self.last = nn.Sequential(*(f() for f in (nn.Tanh, partial(nn.Linear, 64, 64)) * 4))

        def features(self, x):
            for block in self.body.values():
                x = block(x)
            return x

        def forward(self, x):
            return self.last(self.features(x))

    model, x = Net(), torch.randn(256, 64)
    fitted = sg.fit_budget(model, x, budget := int(1.2 * floor(model, x)))
    assert outcome(fitted, lambda m: m.features(x).mean().backward())[0] <= budget
    assert fitted.body is fitted.body
    assert b"sparsegrad" not in pickle.dumps(fitted.body)
    fitted.body = fitted.body.float()
    assert type(model.body) is nn.ModuleDict
    fitted.body["a"] = checkpoint_wrapper(fitted.body["a"])
    fitted.last = nn.Linear(64, 3)
    ours, plain = (outcome(m, lambda m: m(x).mean().backward())[1] for m in (fitted, model))
    assert_close(ours, plain)


def test_a_step_is_not_blamed_for_a_call_that_had_no_backward_pass():
    model, x, loss_fn = chain()
    fitted = sg.fit_budget(model, x, floor(model, x))
    fitted(x.repeat(8, 1))
    assert not outcome(fitted, lambda m: loss_fn(m(x)).backward())[2]


def test_measure_s_repeats_are_no_accumulation():
    model, inputs, loss_fn = llama()
    fitted = sg.fit_budget(model, inputs, 1.5 * floor(model, inputs))

    def step():
        loss_fn(fitted(**inputs)).backward()

    first = count_flops(step)
    model.zero_grad()
    assert sg.measure(step).flops == first


def test_the_tile_follows_the_budget_in_training_and_in_evaluation():
    model, ids = sg.models.decoder(20_000, 16, 1, 512), torch.randint(20_000, (2, 512))
    model.head.requires_grad_(False), model.words.requires_grad_(False)
    inputs, row, tiles = {"ids": ids, "labels": ids}, 4 * 20_000, []
    with pytest.raises(ValueError, match=r"consists of .* of logits") as caught:
        sg.fit_budget(model, inputs, 0)
    assert "freeze" not in str(caught.value)
    assert caught.value.smallest < 64 * row
    for budget in caught.value.smallest, 55 * row, 200 * row:
        fitted = sg.fit_budget(model, inputs, budget)
        tiles.append(fitted.plan.head.tile)
        assert outcome(fitted, lambda m: m(**inputs)["loss"].backward())[0] <= budget
        for context in torch.no_grad, torch.inference_mode:
            model.zero_grad()
            with context():
                assert allocator_peak(partial(fitted, **inputs)) <= budget
                assert_close(fitted(**inputs)["loss"], model(**inputs)["loss"])
    assert tiles == [16, 32, 128]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("room", [1.6, 1.8, 2])
def test_the_tile_shrinks_to_make_room_for_earlier_gradients(dtype, room):
    model, ids = sg.models.decoder(4000, 16, 1).to(dtype), torch.randint(4000, (4, 64))
    inputs = {"ids": ids, "labels": ids}
    fitted = sg.fit_budget(model, inputs, budget := int(room * floor(model, inputs)))
    step = partial(accumulating, inputs=inputs, loss_fn=lambda y: y["loss"])
    peak, _, told = outcome(fitted, step)
    assert (peak <= budget, told) == (True, [])


def test_what_the_last_step_s_logits_keep_alive_is_counted():
    model, ids = sg.models.decoder(2000, 32, 3), torch.randint(2000, (4, 96))
    inputs, optimizer = {"ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters())
    budget = floor(model, inputs, optimizer=optimizer)
    fitted = sg.fit_budget(model, inputs, budget, optimizer=optimizer)

    def train():
        for _ in range(3):
            output = fitted(**inputs)
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    assert allocator_peak(train) + sum(p.nbytes for p in model.parameters()) <= budget


CHECKPOINTS = {
    "ours": sg.checkpoint,
    "torch's": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
}


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch does not tell which hooks are on")
@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("with_the_head", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_loss_inside_the_model_s_own_checkpoint(name, with_the_head, planned):
    class Net(Lit):
        def forward(self, ids):
            h, head = self.net.hidden(ids), self.net.head
            first, then = (nn.Identity(), head) if with_the_head else (head, nn.Identity())
            return wrap(lambda x: F.cross_entropy(then(x).flatten(0, 1), ids.flatten()), first(h))

    model, ids = Net(), torch.randint(500, (4, 64))
    wrap = CHECKPOINTS[name] if planned else operator.call
    fitted = sg.fit_budget(model, ids, budget := floor(model, ids))
    assert (fitted.plan.head is None) == planned
    wrap = CHECKPOINTS[name]
    peak, gradients, told = outcome(fitted, lambda m: m(ids).backward())
    assert len(told) == (peak > budget)
    assert_close(gradients, outcome(model, lambda m: m(ids).backward())[1])


def test_logits_from_an_evaluation_outlast_an_update():
    model, inputs, _ = decoder()
    fitted = sg.fit_budget(model, inputs, floor(model, inputs))
    with torch.no_grad():
        ours, exact = fitted(**inputs)["logits"], model(**inputs)["logits"]
        model.head.weight.mul_(2)
    assert type(ours) is not torch.Tensor
    assert_close(ours + 0, exact)

    model.head.requires_grad_(False)  # a frozen layer is not copied, so a change is an error
    with torch.no_grad():
        ours = fitted(**inputs)["logits"]
    model.head.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="has changed since"):
        ours.sum()


OPTIMIZERS = {
    name: partial(kind, lr=1e-3)
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
} | {
    "SGD with momentum": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, nesterov=True),
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "foreach Adam": partial(torch.optim.Adam, foreach=True, amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_an_optimizer_the_budget_is_the_whole_step_s(name):
    ids, made = torch.randint(3000, (2, 32)), []
    inputs = {"ids": ids, "labels": ids}

    def train(wrap):
        torch.manual_seed(0)
        model = sg.models.decoder(3000, 32, 2, 32)
        optimizer = OPTIMIZERS[name](model.parameters())
        made.append((model, optimizer))
        module = wrap(model)
        for _ in range(7):
            module(**inputs)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    train(lambda model: model)
    model, optimizer = made[0]
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    budget = floor(model, inputs, optimizer=optimizer)
    plan = sg.fit_budget(model, inputs, budget, optimizer=optimizer).plan
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    peak = allocator_peak(partial(train, partial(sg.checkpointing.budget.fitted.fitted, plan=plan)))
    assert 0.7 * budget < peak <= budget == plan.predicted_peak_bytes


def test_a_refusal_lists_the_parts_and_only_the_remedies_that_help():
    model, x = sg.models.mlp([512, 512]), torch.randn(2, 784)

    def refusal(kind, **options):
        with pytest.raises(ValueError, match="cannot be met") as caught:
            sg.fit_budget(model, x, "1 MiB", optimizer=kind(model.parameters(), **options))
        return str(caught.value)

    adam, fused, sgd = (
        refusal(torch.optim.Adam),
        refusal(torch.optim.Adam, fused=True),
        refusal(torch.optim.SGD),
    )
    assert re.search("5.1 MiB of optimizer state; .*temporary.*2.6 MiB of weights", adam)
    assert ["fused=True" in text for text in (adam, fused, sgd)] == [True, False, False]
    assert ["Adafactor" in text for text in (adam, fused, sgd)] == [True, True, False]
    assert "batch" not in adam + fused + sgd
    with pytest.raises(ValueError, match=r"optimizer must step without a closure.*LBFGS"):
        sg.fit_budget(model, x, "1 GB", optimizer=torch.optim.LBFGS(model.parameters()))
    with pytest.raises(TypeError, match=r"optimizer must be a torch\.optim\.Optimizer, got <class"):
        sg.fit_budget(model, x, "1 GB", optimizer=torch.optim.SGD)


def test_a_refusal_does_not_take_the_head_s_copy_for_gradients():
    model, ids = sg.models.decoder(20_000, 32, 1), torch.randint(20_000, (2, 32))
    optimizer = torch.optim.Adam(model.parameters())
    weights = sum(p.nbytes for p in model.parameters())
    with pytest.raises(ValueError, match="peak is at the update") as caught:
        sg.fit_budget(model, {"ids": ids, "labels": ids}, 0, optimizer=optimizer)
    assert f"{weights / 2**20:.1f} MiB of gradients" in str(caught.value)
    assert f"{model.head.weight.nbytes / 2**20:.1f} MiB of the output layer's" in str(caught.value)


IN_A_PROCESS = """
import resource, torch, sparsegrad_lab as sg
from torch import nn

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

blocks = (nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(16))
x = torch.randn(8192, 64)
model, start = nn.Sequential(*blocks), peak()
fitted = sg.fit_budget(model, x, "150 MiB")
for _ in range(2):
    fitted(x).mean().backward()
    model.zero_grad()
print(peak() - start)

class Heavy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.mean() + torch.ones(2**27).sum())
    backward = staticmethod(lambda ctx, g: g.expand(8192, 64))

Heavy.apply(fitted(x)).backward()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only glibc hands memory back")
def test_the_process_follows_the_plan_and_shows_what_a_loss_hides():
    """A process that this one starts itself would inherit its record of the highest memory."""
    in_a_shell = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, IN_A_PROCESS]
    run = subprocess.run(in_a_shell, capture_output=True, text=True)
    assert float(run.stdout) < 1.25 * 150 + 64, run.stderr
    assert "a loss function that needs more memory" in run.stderr
