"""`estimate` against real steps, under torch's profiler."""

import copy
import random
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import real_models
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
from common import allocator_peak
from estimates import real_step, real_total
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab.meters.flops import count_flops

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {"fused": partial(optim.AdamW, fused=True), "foreach": partial(optim.Adam, foreach=True)}
each_architecture = pytest.mark.parametrize("name", real_models.MODELS)


def square(y):
    return batches.tensors(y)[0].square().mean()


@each_architecture
def test_the_nine_architectures_alone_and_with_an_optimizer(name):
    model, inputs, loss_fn = real_models.build(name)
    optimizer = optim.AdamW(model.parameters())
    alone = sg.estimate(model, inputs, loss_fn=loss_fn)
    whole = sg.estimate(model, inputs, loss_fn=loss_fn, optimizer=optimizer)
    step = real_step(model, inputs, loss_fn)
    assert alone.peak_bytes == pytest.approx(allocator_peak(step), rel=0.05)
    assert alone.flops == count_flops(step)
    step = real_step(model, inputs, loss_fn, optimizer)
    assert whole.total_bytes == pytest.approx(real_total(model, optimizer, step), rel=0.05)
    assert sum(whole.parts.values()) == whole.total_bytes


@pytest.mark.parametrize("name", ["GPT-2", "Llama with LoRA", "ViT"])
@pytest.mark.parametrize("how", ["ours", "torch's", "recompute", "autocast", "frozen", "backward"])
def test_each_remedy(name, how):
    model, inputs, loss_fn = real_models.build(name)
    getattr(model, "config", model).use_cache = False
    theirs = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    for i, block in enumerate(real_models.BLOCKS[name](model)):
        if how in ("ours", "torch's"):
            block.forward = partial(sg.checkpoint if how == "ours" else theirs, block.forward)
        elif how == "recompute":
            block.forward = sg.recompute()(block.forward)
        elif how == "frozen" and i < 2:
            block.requires_grad_(False)
    optimizer, inside = optim.Adafactor(model.parameters()), how == "backward"
    with sg.step_in_backward(optimizer) if inside else nullcontext():
        with torch.autocast("cpu", enabled=how == "autocast"):
            found = sg.estimate(model, inputs, loss_fn=loss_fn, optimizer=optimizer)
        assert not optimizer.state
        step = real_step(model, inputs, loss_fn, None if inside else optimizer, how == "autocast")
        assert found.total_bytes == pytest.approx(real_total(model, optimizer, step), rel=0.05)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_where_the_update_is_the_peak(name):
    model = nn.Sequential(*(nn.Linear(a, b, False) for a, b in [(64, 512), (512, 512), (512, 512)]))
    x, optimizer = torch.randn(2, 64), OPTIMIZERS[name](model.parameters())
    found = sg.estimate(model, x, optimizer=optimizer)
    real = real_total(model, optimizer, real_step(model, x, square, optimizer), warm_up=7)
    assert found.total_bytes == pytest.approx(real, rel=0.05)
    planned = sg.fit_budget(model, x, "1 GiB", optimizer=optimizer).predicted_peak_bytes
    assert 0.99 * found.total_bytes < planned < 1.4 * found.total_bytes  # A plan is careful.


LAYERS = {
    "linear": lambda: nn.Linear(48, 48),
    "gelu": nn.GELU,
    "relu in place": lambda: nn.Sequential(nn.Linear(48, 48), nn.ReLU(True)),
    "dropout": nn.Dropout,
    "layer norm": lambda: nn.LayerNorm(48),
    "batch norm": lambda: nn.BatchNorm1d(32, momentum=None),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(48, 48)),
    "transformer": lambda: nn.TransformerEncoderLayer(48, 4, 96, batch_first=True),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*LAYERS]), max_size=5), st.integers(8, 40))
def test_random_chains_which_stay_as_they_were(names, samples):
    model = nn.Sequential(nn.Linear(48, 48), *(LAYERS[name]() for name in names))
    x, before, rng = (
        torch.randn(samples, 32, 48),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    found = sg.estimate(model.eval(), x)
    assert torch.equal(torch.get_rng_state(), rng)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    real = allocator_peak(real_step(model.train(), x, square))
    assert found.peak_bytes == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (nn.LSTM(28, 128, 2), torch.randn(28, 64, 28)),
        lambda: (nn.GRU(28, 64), torch.randn(12, 64, 28)),
        lambda: (sg.models.cnn2d().double(), torch.randn(32, 1, 28, 28).double()),
        lambda: (sg.models.rnn(density=0.3), torch.randn(64, 1, 28, 28)),
        lambda: (nn.ConvTranspose2d(64, 32, 4, 2, 1), torch.randn(32, 64, 16, 16)),
        lambda: (Reads(lambda x, y: y * x.long()), torch.randn(4096, 4)),
        lambda: (sg.GridMLP(64, 1024, 128), torch.randn(256, 64)),
    ],
    ids=[
        "LSTM",
        "GRU",
        "float64 convolutions",
        "block-sparse",
        "transposed",
        "two dtypes",
        "GridMLP",
    ],
)
def test_other_layers(make):
    model, x = make()
    if type(model) is nn.LSTM and torch.__version__ < "2.14":
        pytest.skip("an older oneDNN takes more scratch space")
    real = allocator_peak(real_step(model, x, square))
    assert sg.estimate(model, x, loss_fn=square).peak_bytes == pytest.approx(real, rel=0.1)


def test_a_model_on_the_meta_device_gives_the_real_one_s_figures():
    model, inputs, _ = real_models.llama()
    with torch.device("meta"):
        empty = type(model)(model.config)
    with torch.autocast("cpu"):
        ours, real = (
            sg.estimate(m, inputs, optimizer=optim.AdamW(m.parameters())) for m in (empty, model)
        )
    assert ours == real
    assert all(p.is_meta for p in empty.parameters())
    on_meta = batches.each_tensor(lambda x: x.to("meta"), inputs)
    assert sg.estimate(empty, on_meta).peak_bytes == sg.estimate(model, inputs).peak_bytes
    for call in (
        lambda: sg.measure(lambda: empty(**on_meta)),
        lambda: sg.fit_budget(empty, inputs, "1 GiB"),
    ):
        with pytest.raises(ValueError, match=r"meta device.*sg\.estimate"):
            call()


def test_the_table_and_what_a_kept_output_adds():
    model, inputs, _ = real_models.build("GPT-2")
    found = sg.estimate(model, inputs)

    def step():
        output = model(**inputs)
        output.loss.backward()

    assert found.peak_bytes + found.output_bytes == pytest.approx(allocator_peak(step), rel=0.01)
    lines = [line.split() for line in str(found).splitlines()]
    assert ["total", f"{found.total_bytes / 2**20:.2f}", "MiB"] in lines
    assert [line[0] for line in lines[1:4]] == ["parameters", "gradients", "activations"]


@pytest.mark.parametrize(("name", "mib"), [("Llama", 60), ("ResNet-18", 230), ("U-Net", 9)])
def test_the_largest_batch_is_exact_and_a_real_run_agrees(name, mib):
    model, inputs, loss_fn = real_models.build(name)
    optimizer = optim.AdamW(model.parameters())
    found = sg.estimate(model, inputs, loss_fn=loss_fn, optimizer=optimizer)
    samples = found.largest_batch(f"{mib} MiB")

    def at(samples):
        batch = batches.take(inputs, torch.arange(samples) % batches.count(inputs))
        labels = torch.randint(10, (samples, 64, 64) if name == "U-Net" else (samples,))
        return batch, loss_fn and partial(F.cross_entropy, target=labels)

    fits, too_many = (
        sg.estimate(model, batch, loss_fn=loss, optimizer=optimizer).total_bytes
        for batch, loss in (at(samples), at(samples + 1))
    )
    assert fits <= mib * 2**20 < too_many
    assert [found.largest_batch(fits), found.largest_batch(fits - 1)] == [samples, samples - 1]
    real = real_total(model, optimizer, real_step(model, *at(samples), optimizer))
    assert fits == pytest.approx(real, rel=0.1)


def test_the_largest_batch_is_for_the_model_and_the_contexts_as_they_were():
    model, x, weights = sg.models.mlp(), torch.randn(10, 784), torch.rand(10)
    optimizer, labels = optim.Adam(model.parameters()), None

    def loss_fn(y):  # There are as many classes as samples.
        return F.cross_entropy(y, labels, weights)

    def total(samples):
        nonlocal labels
        labels = torch.randint(10, (samples,))
        with torch.autocast("cpu"), sg.step_in_backward(optimizer):
            return sg.estimate(
                model, x[:1].repeat(samples, 1), loss_fn=loss_fn, optimizer=optimizer
            )

    budget, found = total(3000).total_bytes, total(10)
    model.fc1.requires_grad_(False)
    assert found.largest_batch(budget) == 3000
    assert found.largest_batch("1 MiB") == 0
    assert found.largest_batch("1 TiB") > 10**8  # No such batch is allocated.


def test_tensors_that_the_loss_holds_are_left_alone():
    model, head, count = nn.Linear(8, 512), nn.Linear(512, 512), torch.zeros(())
    features = nn.Linear(8, 8)(torch.randn(4, 8))
    optimizer = optim.Adam([*model.parameters(), *head.parameters()])

    def loss_fn(y):
        count.add_(1)
        return head(y).sum()

    found = sg.estimate(model, features, loss_fn=loss_fn, optimizer=optimizer)
    assert (count, head.weight.grad, optimizer.state) == (0, None, {})
    assert found.parts["optimizer state"] == pytest.approx(2 * found.parts["parameters"], rel=0.01)
    features.sum().backward()  # Its graph is still there.


class Centred(nn.Module):
    """A loss that keeps a running mean, and draws from every kind of generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))
        self.generator = torch.Generator()

    def forward(self, y):
        self.centre = 0.9 * self.centre + 0.1 * y.detach().mean()
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return (y - self.centre + noise).square().mean()


def test_no_fake_tensor_and_no_draw_is_left_behind():
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1:3],
            losses["ours"].generator.get_state().tolist(),
        )

    model, inputs, _ = real_models.llama()
    losses, cache, leaked = {"ours": Centred()}, transformers.DynamicCache(), []
    before = repr(states())

    def loss_fn(output):
        leaked.append(output.loss)
        return losses["ours"](output.logits)

    sg.estimate(model, {**inputs, "past_key_values": cache}, loss_fn=loss_fn)
    assert (repr(states()), cache.get_seq_length()) == (before, 0)
    assert type(losses["ours"].centre) is torch.Tensor
    with pytest.raises(Exception, match="FakeTensor"):  # One that a closure keeps is of no use.
        leaked[0] + torch.ones(3)


def test_weights_in_a_plain_list_and_a_batch_norm_that_needs_two_samples():
    model = nn.Sequential(Reads(lambda x, y: y @ model[0].listed[0]), nn.BatchNorm1d(4))
    model[0].extra = nn.Parameter(torch.randn(4, 4))
    model[0].listed = [model[0].extra]
    found = sg.estimate(model, torch.randn(8, 4), optimizer=optim.Adam(model.parameters()))
    assert found.parts["optimizer state"] == sum(2 * p.nbytes + 4 for p in model.parameters())
    assert model[0].listed[0] is model[0].extra
    assert found.largest_batch(100) == 0


def test_a_large_mask_without_padding_is_still_skipped():
    model, ids = real_models.llama(depth=1, width=16, words=9)[0], torch.ones(1100, 512).long()
    batch = {"input_ids": ids, "labels": ids}
    masked = sg.estimate(model, batch | {"attention_mask": ids})
    assert masked.peak_bytes == pytest.approx(sg.estimate(model, batch).peak_bytes, rel=0.01)


class Reads(nn.Linear):
    def __init__(self, read):
        super().__init__(4, 4)
        self.read = read

    def forward(self, x):
        return self.read(x, super().forward(x))


@pytest.mark.parametrize(
    ("read", "op"),
    [
        (lambda x, y: y[y > 0], "aten.index"),
        (lambda x, y: y[: int(y.max())], "_local_scalar_dense"),
        (lambda x, y: y[torch.zeros(4, 4).scatter_(1, y.argmax(1, True), 1).nonzero()], "nonzero"),
    ],
)
def test_a_shape_that_depends_on_weights_names_its_op(read, op):
    model = Reads(read)
    with pytest.raises(ValueError, match=f"but the op .*{op}.*sg.measure"):
        sg.estimate(model, torch.randn(4, 4))
    assert type(model.weight) is nn.Parameter


def test_a_shape_that_depends_on_the_example_alone_is_followed():
    model, x = Reads(lambda x, y: y[x[:, 0] > 0].repeat(100, 1).sin()), torch.randn(50, 4)
    real = allocator_peak(real_step(model, x, square))
    assert sg.estimate(model, x).peak_bytes == pytest.approx(real, rel=0.02)


def test_experts_sparse_layers_and_bad_arguments_are_refused():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 9}
    experts = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    experts.set_experts_implementation("eager")
    with pytest.raises(ValueError, match=r"the op aten\.nonzero"):
        sg.estimate(experts, torch.randint(9, (2, 8)))
    model, x = sg.models.mlp(), torch.randn(4, 784)
    for message, arguments in {
        "sparse tensors": {"model": sg.sparsify(sg.models.mlp(), sg.Fixed(0.1))},
        "predicted_peak_bytes": {"model": sg.fit_budget(model, x, "1 GiB")},
        "got LBFGS": {"optimizer": optim.LBFGS(model.parameters())},
        "example must be": {"example": "text"},
        "loss_fn must be a function": {"loss_fn": 3},
        "loss_fn must return one number": {"loss_fn": torch.sin},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            sg.estimate(**{"model": model, "example": x} | arguments)
    with pytest.raises(ValueError, match="budget must have a unit"):
        sg.estimate(model, x).largest_batch("8")


@pytest.mark.slow
def test_a_llama_of_7_billion_parameters_takes_under_2_gib():
    program = "import process; print(*process.llama_7b())"
    folder = real_models.__file__.removesuffix("real_models.py")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    estimated, process = map(float, printed.split()[:2])
    assert estimated > 12 * 6.7e9 / 2**30
    assert process < 2048
