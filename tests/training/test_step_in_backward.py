"""`step_in_backward` against the plain loop: backward, step and zero_grad."""

import copy
import signal
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import real_models
import timm.optim
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
from common import allocator_peak
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import batches

OPTIMIZERS = {
    **{
        name: kind
        for name, kind in vars(optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
    },
    "momentum": partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "fused": partial(optim.AdamW, fused=True),
    "foreach": partial(optim.Adam, foreach=True, amsgrad=True),
    "counts steps in its groups": partial(timm.optim.Lamb, max_grad_norm=None),
}


def train(model, losses, make, inside, prepare=lambda model, optimizer: model, steps=3):
    """Trains a copy. Each of `losses` is a micro-batch, and the rate falls at every step."""
    torch.manual_seed(1)
    model = copy.deepcopy(model)
    optimizer = make(model)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with sg.step_in_backward(optimizer) if inside else nullcontext():
        ready = prepare(model, optimizer)
    for _ in range(steps):
        for loss in losses[:-1]:
            loss(ready).backward()
        with sg.step_in_backward(optimizer) if inside else nullcontext():
            losses[-1](ready).backward()
        if not inside:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return model, optimizer


def assert_exact(model, losses, make=lambda m: optim.AdamW(m.parameters(), 0.01), **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A scheduler warns if it has not seen a step.
        ours, theirs = (train(model, losses, make, inside, **options) for inside in (True, False))
    assert_close(ours[0].state_dict(), theirs[0].state_dict(), rtol=0, atol=0)
    assert_close(*(run[1].state_dict()["state"] for run in (ours, theirs)), rtol=0, atol=0)
    assert all(p.grad is None for group in ours[1].param_groups for p in group["params"])
    assert not all(map(torch.equal, ours[0].parameters(), model.parameters()))


def mlp(width=8, depth=3, bias=True):
    pairs = (nn.Sequential(nn.Linear(width, width, bias), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*pairs)


def squares(x):
    return lambda model: model(x).square().mean()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_with_two_groups(name, device):
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]
        return OPTIMIZERS[name](groups, lr=0.02)

    model = mlp(bias=name != "Muon").to(device)
    assert_exact(model, [squares(torch.randn(5, 8, device=device))], make, steps=7)


@given(
    uses=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=1, max_size=3),
    checkpointed=st.sets(st.integers(0, 4)),
    frozen=st.sets(st.integers(0, 3), max_size=2),
)
def test_shared_and_skipped_layers_in_any_micro_batch(uses, checkpointed, frozen):
    torch.manual_seed(0)
    model = mlp(depth=4)
    for i in frozen:
        model[i][0].weight.requires_grad_(False)

    def loss(order, x, model):
        for place, i in enumerate(order):
            x = sg.checkpoint(model[i], x) if place in checkpointed else model[i](x)
        return x.square().mean()

    assert_exact(model, [partial(loss, order, torch.randn(5, 8)) for order in uses], steps=2)


@pytest.mark.parametrize("how", ["plain", "checkpoint", "torch's checkpoint", "fit_budget"])
@pytest.mark.parametrize("name", ["GPT-2", "Llama with LoRA", "ViT", "U-Net"])
def test_real_architectures(name, how):
    model, inputs, loss_fn = real_models.build(name)
    getattr(model, "config", model).use_cache = False

    def prepare(model, optimizer):
        theirs = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
        for block in real_models.BLOCKS[name](model) if "checkpoint" in how else ():
            block.forward = partial(sg.checkpoint if how == "checkpoint" else theirs, block.forward)
        if how == "fit_budget":
            return sg.fit_budget(model, inputs, "11 MiB", loss_fn=loss_fn)
        return model

    def loss(model):
        output = batches.forward(model, inputs)
        return loss_fn(output) if loss_fn else output.loss

    if how != "fit_budget":
        return assert_exact(model, [loss], prepare=prepare, steps=2)
    # The two plans may cut the loss into other tiles, which round in another way.
    make = lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9)  # noqa: E731
    runs = (train(model, [loss], make, inside, prepare)[0] for inside in (True, False))
    assert_close(*(run.state_dict() for run in runs))


class EndsInABias(nn.Module):
    """Its bias has a whole gradient before the replay, which reads that bias."""

    def __init__(self):
        super().__init__()
        self.layer, self.bias = nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.layer(x).tanh() + self.bias


@pytest.mark.parametrize("kind", [optim.SGD, OPTIMIZERS["fused"]])
def test_a_replay_reads_the_old_weights(kind):
    x = torch.randn(5, 8)

    def loss(model):
        def detached(x):
            return model[0](x @ model[1].layer.weight.detach())

        return sg.checkpoint(sg.checkpoint, model[1], sg.checkpoint(detached, x)).square().mean()

    model = nn.Sequential(EndsInABias(), EndsInABias())
    assert_exact(model, [loss], lambda model: kind(model.parameters(), 0.1))


def test_parameters_that_share_their_memory():
    def prepare(model, _):
        flat = torch.randn(96)
        model[1][0].weight.data, model[2][0].weight.data = (
            flat[:64].view(8, 8),
            flat[32:].view(8, 8),
        )
        return model

    assert_exact(mlp(), [squares(torch.randn(5, 8))], prepare=prepare)


@pytest.mark.parametrize("policy", [sg.Fixed(0.2), sg.TinyProp(0.1, 0.8, 0.9)], ids=str)
def test_sparse_layers(policy):
    assert_exact(sg.sparsify(sg.models.cnn2d(), policy), [squares(torch.randn(6, 1, 28, 28))])


def wide(**options):
    return sg.sparsify(mlp(300), sg.TinyProp(0.05, 0.3, 0.9), **options)


def sgd(**options):
    return lambda model: optim.SGD(model.parameters(), 0.1, **options)


@pytest.mark.parametrize("samples", [1, 7, 600])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_kernel_s_own_update_is_sgd_s_to_the_last_bit(samples, autocast):
    loss = squares(torch.randn(samples, 300))
    assert_exact(wide(), [torch.autocast("cpu", enabled=autocast)(loss)], sgd())


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_a_kernel_s_own_update_stores_no_gradient_and_changes_only_kept_rows(sparse_grad):
    model, x = wide(dense_head=False, sparse_grad=sparse_grad), torch.randn(1, 300)
    before, weight = model[1][0].weight.detach().clone(), model[1][0].weight
    with sg.step_in_backward(sgd()(model)):
        with sg.record(model) as records:
            model(x).sum().backward()
        assert torch.equal((weight != before).any(1), records["1.0"][0].mask[0])
        assert allocator_peak(lambda: model(x).sum().backward()) < weight.nbytes / 20


def hooked(model, optimizer):
    model[0][0].weight.register_hook(lambda grad: grad.clamp(-1e-4, 1e-4))
    return model


def clamped_at_a_node(model):
    y = model[0][0](X)
    y.grad_fn.register_hook(
        lambda grads, _: tuple(g if g is None else g.clamp(-1e-4, 1e-4) for g in grads)
    )
    loss = model[1:](y).sum()
    node = torch.autograd.graph.get_gradient_edge(model[1][0].weight).node
    node.register_prehook(lambda grads: (grads[0].clamp(min=0),))
    return loss


X = torch.randn(2, 300, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "case",
    [
        {"make": sgd(momentum=0.9)},
        {"make": sgd(weight_decay=0.1)},
        {"make": sgd(maximize=True)},
        {"prepare": hooked},
        {"losses": [clamped_at_a_node]},
        {
            "make": lambda m: optim.SGD(
                [{"params": m[0].parameters(), "lr": 1e-46}, {"params": m[1:].parameters()}], 0.1
            )
        },
        {"losses": [squares(X), squares(2 * X)]},
        {"losses": [lambda m: m(m(X)).sum()]},
        {"losses": [lambda m: m(X).sum() + m[0][0].weight.square().sum()]},
        {"losses": [lambda m: m(m[0][0].weight.detach()[:200]).sum()]},
        {"losses": [lambda m: sg.checkpoint(m, X).sum()]},
        {"make": lambda m: optim.SGD(m[1:].parameters(), 0.1)},
    ],
)
def test_a_kernel_updates_only_where_that_is_the_whole_update(case):
    assert_exact(wide(), **{"losses": [squares(X)], "make": sgd()} | case)


def test_a_kernel_does_not_update_a_weight_that_backward_was_not_asked_for():
    model, x = wide(), X.clone().requires_grad_()
    before = copy.deepcopy([*model.parameters()])
    with sg.step_in_backward(sgd()(model)):
        model(x).sum().backward(inputs=[x])
        torch.autograd.grad(model(x).sum(), model[0][0].weight)
    assert_close([*model.parameters()], before, rtol=0, atol=0)


def test_sparse_gradients_and_grouped_block_sparse_layers():
    table, ids = nn.Embedding(9, 4, sparse=True), torch.randint(9, (7,))
    assert_exact(table, [squares(ids)], lambda model: optim.SparseAdam(model.parameters()))
    x = torch.randn(3, 1, 28, 28)

    def loss(model):
        with sg.group_param_grads(model):
            return model(x).square().mean()

    assert_exact(sg.models.rnn(64, density=0.5, block_size=16), [loss])


def test_the_update_is_not_autocast_and_post_hooks_run_once_a_step():
    model, x, calls = mlp(), torch.randn(5, 8), []
    plain = copy.deepcopy(model)
    ours, theirs = optim.Adafactor(model.parameters()), optim.Adafactor(plain.parameters())
    ours.register_step_post_hook(lambda *_: calls.append(model[0][0].weight.clone()))
    with sg.step_in_backward(ours):
        for _ in range(2):
            with torch.autocast("cpu"):
                torch.autograd.backward([squares(x)(model)])
    for _ in range(2):
        with torch.autocast("cpu"):
            squares(x)(plain).backward()
        theirs.step()
        theirs.zero_grad()
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(calls) == 2
    assert torch.equal(calls[1], plain[0][0].weight)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_holds_few_gradients_and_leaves_no_hook(checkpointed):
    model, x = mlp(256, 16), torch.randn(2, 256)
    optimizer, one = optim.SGD(model.parameters()), model[0][0].weight.nbytes
    forward = partial(sg.checkpoint, model) if checkpointed else model
    with sg.step_in_backward(optimizer):
        assert allocator_peak(lambda: forward(x).sum().backward()) < 1.5 * one
    before = copy.deepcopy(model.state_dict())
    assert allocator_peak(lambda: forward(x).sum().backward()) > 16 * one
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_measure_tells_the_update_from_backward():
    model, x = mlp(64), torch.randn(2, 64)
    with sg.step_in_backward(optim.Adam(model.parameters())):
        timeline = sg.measure(lambda: model(x).sum().backward()).timeline
    state = sum(event.bytes for event in timeline if event.kind == "optimizer state")
    assert state == sum(2 * p.nbytes + 4 for p in model.parameters())
    assert {"scratch", "optimizer state"} <= {e.kind for e in timeline if e.phase == "update"}


@pytest.mark.parametrize("told", [True, False], ids=["with optimizer=", "without"])
@pytest.mark.parametrize("name", ["chain", "tied decoder"])
def test_a_budget_below_the_gradients_holds(name, told):
    if name == "chain":
        model, example, loss_fn = mlp(256, 24), torch.randn(64, 256), lambda y: y.square().mean()
    else:
        model, ids = sg.models.decoder(1024, 128, 12), torch.randint(1024, (4, 32))
        model.head.weight = model.words.weight
        example, loss_fn = {"ids": ids, "labels": ids}, lambda y: y["loss"]
    optimizer, before = optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    weights = sum(p.nbytes for p in model.parameters())
    fit = partial(
        sg.fit_budget, model, example, loss_fn=loss_fn, optimizer=optimizer if told else None
    )
    with sg.step_in_backward(optimizer):
        with pytest.raises(ValueError, match="cannot be met") as refusal:
            fit(2000)
        fitted = fit(refusal.value.smallest)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    room = refusal.value.smallest - 3 * weights * told
    assert room < weights / 2

    def step():
        output = batches.forward(fitted, example)
        with sg.step_in_backward(optimizer):
            loss_fn(output).backward()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step()
        assert 0.7 * room < allocator_peak(step) <= room


def test_deferred_logits_are_those_from_before_the_update():
    model, ids = sg.models.decoder(4096, 16, 2), torch.randint(4096, (4, 64))
    expected = model(ids)["logits"]
    fitted = sg.fit_budget(model, {"ids": ids, "labels": ids}, "3 MiB")
    with sg.step_in_backward(optim.AdamW(model.parameters(), 0.1, fused=True)):
        (output := fitted(ids, labels=ids))["loss"].backward()
    assert fitted.plan.head
    assert_close(output["logits"].detach(), expected)
    assert not torch.allclose(model(ids)["logits"], expected)


def test_ctrl_c_waits_for_the_whole_step():
    model, loss = mlp(), squares(torch.randn(5, 8))
    expected = train(model, [loss], lambda m: optim.SGD(m.parameters()), False, steps=1)[0]
    model[1][0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), sg.step_in_backward(optim.SGD(model.parameters())):
        loss(model).backward()
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch does not show what a node has saved")
@pytest.mark.parametrize(
    "read", [torch.detach, lambda w: w.data, lambda w: w.data[4:].repeat(2, 1)]
)
@pytest.mark.parametrize("context", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_an_early_layer_reads_a_weight_that_a_later_one_trains(read, context):
    x = torch.randn(5, 8)

    def loss(model):
        with context():
            return model[2](F.linear(model[0](x), read(model[2][0].weight))).sum()

    assert_exact(mlp(), [loss], lambda model: optim.SGD(model.parameters(), 0.1, fused=True))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch does not show that it is replaying")
def test_torch_s_checkpoint_may_not_read_an_updated_weight():
    model, x = mlp(), torch.randn(5, 8)

    def early(x):
        with torch.no_grad():
            teacher = model[2](x)
        return model[0](x) * teacher

    loss = model[2](torch.utils.checkpoint.checkpoint(early, x, use_reentrant=False)).sum()
    with (
        pytest.raises(ValueError, match=r"(?s)sg.checkpoint works.*updated 2 of the 6 parameters"),
        sg.step_in_backward(optim.SGD(model.parameters())),
    ):
        loss.backward()
    assert {*map(type, model.parameters())} == {nn.Parameter}


def test_a_backward_pass_that_reaches_no_parameter_is_no_step():
    x = torch.randn(5, 8)

    def adversarial(model):
        delta = torch.zeros_like(x).requires_grad_()
        model(x + delta).sum().backward(inputs=[delta])
        return model(x + delta.grad.sign()).sum()

    assert_exact(mlp(), [squares(x), adversarial])


def refused(match, optimizer, loss, model, kind=ValueError):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(kind, match=match), sg.step_in_backward(optimizer):
        loss.backward()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_what_cannot_be_exact_is_refused_by_name_before_anything_changes():
    model, x = mlp(), torch.randn(5, 8, requires_grad=True)
    loss, sgd = model(x).sum(), optim.SGD(model.parameters())
    refused("LBFGS", optim.LBFGS(model.parameters()), loss, model)
    refused(
        "Lamb, in which", timm.optim.Lamb(model.parameters(), 0, max_grad_norm=100), loss, model
    )
    refused("optimizer must be a torch", model, loss, model, TypeError)
    refused("got a Lookahead", timm.optim.Lookahead(sgd), loss, model, TypeError)
    scaler = torch.amp.GradScaler("cpu")
    refused("GradScaler", sgd, scaler.scale(loss), model)
    refused("GradScaler", sgd, scaler.scale(loss) / 4, model)
    nested = torch.utils.checkpoint.checkpoint(model[:2], x, use_reentrant=True)
    refused("reentrant", sgd, model[2](nested).sum(), model)
    with sg.step_in_backward(sgd):
        refused("outer step_in_backward", optim.SGD(model[0].parameters()), loss, model)
    sgd.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1))
    refused("pre-hook", sgd, loss, model)


def test_a_weighted_loss_is_not_taken_for_a_scaled_one():
    scaler, x = torch.amp.GradScaler("cpu"), torch.randn(5, 8)
    scaler.scale(x.sum())
    assert_exact(mlp(), [lambda model: model(x).sum() * torch.tensor(0.3) / 2])


def test_a_loop_that_steps_by_itself_is_refused():
    model, x = mlp(), torch.randn(5, 8)
    with sg.step_in_backward(optimizer := optim.SGD(model.parameters())):
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="To clip gradients"):
            optimizer.step()
    optimizer.step()


def test_ddp_is_refused(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "f").as_uri(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(mlp())
        loss = model(torch.randn(5, 8)).sum()
        refused("DistributedDataParallel", optim.SGD(model.parameters()), loss, model)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_pretrained_distilgpt2_under_the_trainer(tmp_path, unavailable):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        unavailable(f"distilgpt2 cannot be loaded: {error}")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (6, 16))]

    class InBackward(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            with sg.step_in_backward(self.optimizer.optimizer):  # accelerate has wrapped it
                return super().training_step(*args, **kwargs)

    def trained(kind):
        options = {"num_train_epochs": 1, "per_device_train_batch_size": 2, "max_grad_norm": 0}
        options |= {"save_strategy": "no", "use_cpu": True, "report_to": [], "weight_decay": 0.1}
        trainer = kind(copy.deepcopy(model), transformers.TrainingArguments(tmp_path, **options))
        trainer.train_dataset = data
        trainer.train()
        return trainer.model.state_dict()

    ours = trained(InBackward)
    assert_close(ours, trained(transformers.Trainer), rtol=0, atol=0)
    assert not torch.equal(ours["lm_head.weight"], model.lm_head.weight)
