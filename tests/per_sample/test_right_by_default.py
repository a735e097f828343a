"""With no `verify=True`, the answer is the loop's or a refusal, under autocast too."""

import io
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from common import allocator_peak
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import sparsegrad_lab as sg

B = 6


class Net(nn.Module):
    def __init__(self, between=lambda h: h):
        super().__init__()
        self.a, self.b, self.between = nn.Linear(4, 4), nn.Linear(4, 3), between

    def forward(self, x, *extras, **keywords):
        return self.b(self.between(self.a(x).tanh(), *extras, **keywords))


def losses(outputs, _=None):
    return outputs.sin().flatten(1).sum(1)


def looped(model, loss_of_rows):
    names, parameters = zip(*model.named_parameters(), strict=True)
    each = [
        torch.autograd.grad(loss_of_rows(slice(b, b + 1)).sum(), parameters, materialize_grads=True)
        for b in range(B)
    ]
    return dict(zip(names, map(torch.stack, zip(*each, strict=True)), strict=True))


def assert_is_the_loop_s(model, x, loss_fn=losses):
    found = sg.per_sample_grads(model, loss_fn, x, None)
    assert_close(dict(found), looped(model, lambda rows: loss_fn(model(x[rows]), None)))
    return found


ESCAPES = {
    "item": lambda h: h / h.abs().max().item(),
    "float": lambda h: h - float(h.detach().mean()),
    "tolist": lambda h: h * max(h[:, 0].tolist()),
    "numpy": lambda h: h / h.detach().numpy().std(),
    "an array": lambda h: h - np.median(h.detach()),
    "a count": lambda h: h * int((h > 0).sum()),
    "a slice's end": lambda h: F.pad(h[:, : (h > 0).sum(1).max()], (0, 4))[:, :4],
    "a branch": lambda h: h / 2 if h.max() > 0.9 else h,
    "a branch on any": lambda h: h / 2 if (h > 0.9).any() else h,
}
UNSEEN = {
    "the size": lambda h: h / len(h),
    "the place": lambda h: h * torch.arange(1, len(h) + 1)[:, None],
}


@pytest.mark.parametrize("name", ESCAPES | UNSEEN)
def test_what_the_batch_cannot_be_followed_through_takes_a_fallback(name):
    model = Net((ESCAPES | UNSEEN)[name])
    for scale in (0.01, 3):  # the first batch takes no branch
        assert assert_is_the_loop_s(model, scale * torch.randn(B, 4)).route != "rules"


@pytest.mark.parametrize(
    ("name", "inside"),
    [*((name, True) for name in ESCAPES), ("item", False), ("tolist", False), ("numpy", False)],
)
def test_expand_weights_refuses_a_number_that_leaves_torch(name, inside):
    model = Net(ESCAPES[name]) if inside else Net()
    after = (lambda y: y) if inside else ESCAPES[name]
    with pytest.raises(RuntimeError, match="Python or NumPy"), sg.expand_weights(model, B):
        losses(after(model(torch.randn(B, 4)))).sum().backward()


def test_expand_weights_lets_a_loss_be_logged_and_inputs_be_checked():
    def checked(h):
        assert not h.isnan().any()
        return h * F.one_hot(h.argmax(1), 4)

    model, x, log = Net(checked), torch.randn(B, 4), []
    with sg.expand_weights(model, B):
        for _ in range(2):
            outputs = model(x)
            log.append((outputs.argmax(1) == 0).sum().item())
            each = losses(outputs)
            log.append(each.mean().item())
            each.sum().backward()
            log.append(outputs.softmax(1).tolist())
    expected = looped(model, lambda rows: losses(model(x[rows])))
    assert_close(model.a.weight.grad_sample, expected["a.weight"])


def test_a_model_is_checked_once_and_again_when_its_use_changes():
    def between(h):
        calls.append(len(h))
        return h / len(h) if model.training else h

    model, x, calls = Net(between).eval(), torch.randn(B, 4), []
    sg.per_sample_norms(model, losses, x[:1], None)  # one sample shows nothing
    for _ in range(2):
        calls.clear()
        assert sg.clipped_grads(model, lambda y, _: y.sum(1), x, None, 1).route == "rules"
    assert calls == [B]
    assert_is_the_loop_s(model, x, lambda y, _: y.sum(1) / len(y))
    assert assert_is_the_loop_s(model, x).route == "rules"
    assert "batch's size" in assert_is_the_loop_s(model.train(), x).reason


@pytest.mark.parametrize(
    "between",
    [
        lambda h, later: h + later * h.square() / len(h),
        lambda h, later: h / len(h) if later else h,
        lambda h, later: 2 * h if (h.argmax(1) < later).any() else h,
    ],
    ids=["a warm-up", "a switch", "a branch on integers"],
)
def test_code_that_first_runs_in_a_later_call_is_checked_then(between):
    model, x = Net(lambda h: between(h, later)), torch.randn(B, 4)
    model.a.weight.data, x[:, 0] = torch.eye(4), torch.tensor([-9, -9, 9, -9, -9, -9])
    for later in (0, 1):
        assert (assert_is_the_loop_s(model, x).route == "rules") == (later == 0)


def test_a_small_difference_shows_under_autocast_too():
    model = Net(lambda h: h * (1 + 0.1 / len(h)))
    with torch.autocast("cpu"):
        assert sg.per_sample_norms(model, losses, torch.randn(B, 4), None).route != "rules"


def test_gradients_of_zero_do_not_pass_for_a_check():
    model, x = Net(UNSEEN["the size"]), torch.randn(B, 4)
    scale = torch.zeros(())
    for _ in range(2):
        assert_is_the_loop_s(model, x, lambda y, _: scale * y.sum(1))
        scale.add_(1)


def test_the_check_takes_about_the_memory_of_the_call():
    model, x = sg.models.mlp([512, 512]), torch.rand(32, 784)
    first, later = (
        allocator_peak(lambda: sg.clipped_grads(model, losses, x, None, 1)) for _ in "ab"
    )
    assert first < 1.3 * later


@pytest.mark.parametrize(
    "wrap", [list, tuple, np.array, lambda n: SimpleNamespace(n=torch.tensor(n))]
)
def test_a_value_for_each_sample_that_is_no_tensor_is_refused_by_name(wrap):
    inputs = {"x": torch.randn(B, 4), "lengths": wrap([3, 1, 4, 1, 5, 9])}
    with pytest.raises(ValueError, match=r"inputs\['lengths'\].*as a tensor"):
        sg.per_sample_grads(Net(), losses, inputs, None)


@pytest.mark.parametrize("slots", [False, True])
def test_inputs_that_are_one_dataclass_are_refused(slots):
    batch = make_dataclass("Batch", ["x"], slots=slots)(torch.randn(B, 4))
    model = Net()
    model.forward = lambda batch: Net.forward(model, batch.x).mean()  # its own loss
    with pytest.raises(ValueError, match=r"(?s)inputs must not have a part for each.*as a tensor"):
        sg.per_sample_grads(model, None, batch, None)


def test_measuring_a_checked_model_does_not_count_another_check():
    model, x = sg.models.mlp([64]), torch.rand(48, 784)
    plain = sg.measure(lambda: losses(model(x)).sum().backward(), repeats=1)
    sg.clipped_grads(model, losses, x, None, 1.0)
    clipped = sg.measure(lambda: sg.clipped_grads(model, losses, x, None, 1.0), repeats=1)
    assert clipped.flops < 1.05 * plain.flops
    again = sg.measure(lambda: sg.clipped_grads(model, losses, x, None, 1.0), repeats=1)
    assert clipped.peak_bytes == again.peak_bytes


def test_a_list_of_another_length_is_shared():
    model, x = Net(lambda h, scales: h * torch.tensor(scales)), torch.randn(B, 4)
    found = sg.per_sample_grads(model, losses, (x, [1, 2, 3, 4]), None)
    assert_close(dict(found), looped(model, lambda rows: losses(model(x[rows], [1, 2, 3, 4]))))


def test_a_shared_mask_as_long_as_the_batch_is_told_from_a_padding_mask():
    def attention(h, future, padding):
        return (h @ h.mT + future + padding[:, None]).softmax(2) @ h

    model, x, (future, padding) = Net(attention), torch.randn(B, B, 4), torch.randn(2, B, B)
    found = sg.per_sample_grads(model, losses, (x, future, padding), None)
    expected = looped(model, lambda rows: losses(model(x[rows], future, padding[rows])))
    assert_close(dict(found), expected)


def test_images_that_are_listed_apart_from_the_rows_are_refused_by_name():
    def placed(h, slots, images):
        h = h.clone()
        h[slots] = images.view_as(h[slots])
        return h

    slots = torch.arange(2) < torch.tensor([[2], [0], [1], [1], [0], [2]])
    inputs = {"x": torch.randn(B, 2, 4), "slots": slots, "images": torch.randn(B, 4)}
    with pytest.raises(ValueError, match=r"only on the whole batch.*inputs\['images'\]"):
        sg.per_sample_norms(Net(placed), losses, inputs, None)


def test_a_packed_sequence_is_refused_by_name():
    packed = pack_sequence([torch.randn(n, 2) for n in (3, 1)])
    for inputs in (packed, (packed,)):
        with pytest.raises(TypeError, match="got a PackedSequence"):
            sg.per_sample_grads(nn.GRU(2, 2), losses, inputs, None)


def test_a_language_model_with_tied_embeddings_under_autocast():
    config = transformers.GPT2Config(vocab_size=200, n_embd=32, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(200, (B, 8))
    batch = {
        "input_ids": ids,
        "labels": ids.where(torch.arange(8) < torch.arange(3, 9)[:, None], -100),
    }

    @torch.autocast("cpu")
    def loss_of_rows(rows):
        return model(**{name: x[rows] for name, x in batch.items()}).loss

    exact = torch.cat([g.flatten(1) for g in looped(model, loss_of_rows).values()], 1)
    with torch.autocast("cpu"):
        grads = sg.per_sample_grads(model, None, batch, None)
        norms = sg.per_sample_norms(model, None, batch, None)
        assert torch.is_autocast_enabled("cpu")
    found = torch.cat([g.flatten(1) for g in grads.values()], 1)
    assert grads.route == "rules"
    assert (found - exact).norm() < 0.02 * exact.norm()
    assert_close(norms, found.norm(dim=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_neither_lifts_a_clipped_gradient_nor_rounds_a_sample_s(dtype):
    model, x = nn.Linear(64, 64), torch.randn(20, 1, 4, 64)
    with torch.autocast("cpu", dtype):
        for sample in x:
            clipped = sg.clipped_grads(model, losses, sample, None, 0.1)
            norm = torch.cat([g.flatten() for g in clipped.values()]).norm()
            assert_close(norm, torch.tensor(0.1), rtol=1e-5, atol=0)
        with sg.expand_weights(model, 20):
            model(x[:, 0]).sum().backward()
    assert_close(model.weight.grad_sample, x[:, 0].sum(1, keepdim=True).expand(20, 64, 64))


def test_results_load_with_torch_s_defaults():
    problem, file = (Net(), losses, torch.randn(B, 4), None), io.BytesIO()
    results = [
        sg.per_sample_grads(*problem),
        sg.per_sample_norms(*problem),
        sg.clipped_grads(*problem, 1.0),
    ]
    torch.save(results, file)
    file.seek(0)
    loaded = torch.load(file)
    assert_close(loaded, results)
    assert [each.route for each in loaded] == ["rules"] * 3
