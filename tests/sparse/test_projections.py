"""Layers with a transposed weight, found by what they do."""

import copy
import pickle

import peft
import pytest
import real_models
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import sparsegrad_lab as sg
from sparsegrad_lab.sparse.paths import PATHS, force_path

POLICY = sg.TinyProp(0.1, 0.8, 0.98)
pytestmark = pytest.mark.filterwarnings("ignore:sparsify left")


class Homemade(nn.Module):
    def __init__(self, outputs, inputs, bias=True):
        super().__init__()
        self.b = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.w = nn.Parameter(torch.zeros(inputs, outputs))

    def forward(self, features):
        y = torch.einsum("...i,io->...o", features, self.w)
        return y if self.b is None else y + self.b


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def Y_maxes(model):
    return {name: layer.Y_max for name, layer in model.named_modules() if hasattr(layer, "Y_max")}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 3, 7)])
@pytest.mark.parametrize("make", [Conv1D, Homemade, lambda *sizes: Homemade(*sizes, bias=False)])
def test_gradients_are_autograd_s_for_the_masked_gradient(make, shape, path):
    plain = randomised(make(12, 7))
    layer = sg.sparsify(copy.deepcopy(plain), sg.Fixed(0.25), dense_head=False)
    x, g = torch.randn(shape, requires_grad=True), torch.randn(*shape[:-1], 12)
    with force_path(path):
        ours = torch.autograd.grad(y := layer(x), [x, *layer.parameters()], g)
    assert_close(y, plain(x))
    masked = g * (g.abs() >= g.abs().topk(3).values[..., -1:])
    for found, leaf in zip(ours, [x, *plain.parameters()], strict=True):
        is_bias = leaf is not x and leaf.dim() == 1
        assert_close(found, torch.autograd.grad(plain(x), leaf, g if is_bias else masked)[0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -g


LOOKALIKES = {
    "not transposed": lambda self, x: F.linear(x, self.w, self.b),
    "an activation": lambda self, x: (x @ self.w + self.b).relu(),
    "a far clamp": lambda self, x: (x @ self.w + self.b).clamp(-1000, 1000),
    "dropout": lambda self, x: F.dropout(x @ self.w + self.b, 0.1, self.training),
    "a scale for a bias": lambda self, x: x @ self.w * self.b,
    "another backward": lambda self, x: Reversed.apply(x) @ self.w + self.b,
    "an option": lambda self, x, gain=1: gain * (x @ self.w + self.b),
    "a lookup": lambda self, x: self.w[x] + self.b,
}


@pytest.mark.parametrize("forward", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_left_and_named_whatever_it_is_called(forward):
    layer = type("Conv1D", (Homemade,), {"forward": forward})(6, 6).eval()
    with pytest.warns(UserWarning, match=r"'0' \(there is no sparse Conv1D"):
        assert not Y_maxes(sg.sparsify(nn.Sequential(layer, nn.Linear(6, 2)), POLICY))


def test_two_of_a_class_are_told_apart_by_their_settings_and_the_trial_leaves_no_trace():
    class Scaled(Homemade):
        def forward(self, x):
            return self.gain * super().forward(x)

    model, calls = nn.Sequential(Scaled(4, 4), Scaled(4, 4), nn.Linear(4, 2)), []
    model[0].gain, model[1].gain = 1, 2
    model[0].register_forward_hook(lambda *_: calls.append(1))
    rng = torch.get_rng_state()
    with torch.inference_mode():
        assert list(Y_maxes(sg.sparsify(model, POLICY))) == ["0"]
    assert not calls
    assert not model[0].w.any()
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("make", [Conv1D, Homemade])
def test_it_is_copied_pickled_saved_and_made_dense_again(make):
    plain, x = randomised(make(12, 7)), torch.randn(5, 7)
    layer = sg.sparsify(copy.deepcopy(plain), POLICY, dense_head=False)
    layer(x).square().sum().backward()
    loaded = sg.sparsify(make(12, 7), POLICY, dense_head=False)
    loaded.load_state_dict(layer.state_dict())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert isinstance(twin, make)
        assert twin.Y_max == layer.Y_max > 0
        assert_close(twin(x), plain(x))
    loaded.load_state_dict(plain.state_dict())
    assert loaded.Y_max == 0
    assert "7 to 12, policy=TinyProp" in repr(layer)
    assert type(sg.densify(layer)) is make
    assert vars(layer).keys() == vars(plain).keys()


def test_under_autocast_it_matches_a_sparse_linear_layer():
    layer, linear = randomised(Conv1D(12, 7)), nn.Linear(7, 12)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    x, g, found = torch.randn(2, 3, 7, requires_grad=True), torch.randn(2, 3, 12), []
    for each in (layer, linear):
        with torch.autocast("cpu", torch.bfloat16):
            y = sg.sparsify(each, POLICY, dense_head=False)(x)
        found.append((y, *torch.autograd.grad(y, (x, each.bias, each.weight), g.bfloat16())))
    assert_close(found[0], (*found[1][:3], found[1][3].T))


def gpt2(lora=False):
    torch.manual_seed(0)
    model, inputs, _ = real_models.gpt2(depth=2, width=32, words=50, tokens=12)
    return (with_lora(model) if lora else model).eval(), inputs


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("lora", [False, True])
def test_gpt2_gets_the_gradients_of_hooks_that_mask(lora):
    (model, inputs), (plain, _) = gpt2(lora), gpt2(lora)
    sg.sparsify(model, sg.Fixed(0.25), example=inputs)
    assert len(Y_maxes(model)) == (12 if lora else 8)

    def top(g):
        return g * (g.abs() >= g.abs().topk(g.shape[-1] // 4).values[..., -1:])

    def mask(layer, x, y):
        y = y.clone()
        if y.requires_grad:
            y.register_hook(top)
        return y

    for name in Y_maxes(model):
        plain.get_submodule(name).register_forward_hook(mask)
    losses = [each(**inputs).loss for each in (model, plain)]
    assert torch.equal(*losses)
    torch.autograd.backward(losses)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if ours.dim() == 2:  # the hooks also mask the biases' gradients
            assert_close(ours.grad, theirs.grad)


def trained(model, inputs):
    sg.sparsify(model, POLICY)(**inputs).loss.backward()
    assert all(Y_maxes(model).values())
    return model


def test_y_max_under_from_pretrained(tmp_path):
    model = trained(*gpt2())
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["unexpected_keys"]) == {f"{name}.Y_max" for name in Y_maxes(model)}
    assert not Y_maxes(loaded)
    assert_close(list(loaded.parameters()), list(model.parameters()))
    saved = load_file(tmp_path / "model.safetensors")
    sg.sparsify(loaded, POLICY).load_state_dict(saved, strict=False)
    assert Y_maxes(loaded) == Y_maxes(model)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_y_max_under_peft(tmp_path):
    model, inputs = gpt2()
    before = list(Y_maxes(trained(model, inputs)).values())
    model = with_lora(model)
    assert list(Y_maxes(model).values()) == before
    trained(model, inputs).save_pretrained(tmp_path)
    saved = [key for key in load_file(tmp_path / "adapter_model.safetensors") if "Y_max" in key]
    assert ["lora_" in key for key in saved] == [True] * 4

    loaded = peft.PeftModel.from_pretrained(gpt2()[0], tmp_path)
    assert not Y_maxes(loaded)
    assert_close(list(loaded.parameters()), list(model.parameters()))
    sg.sparsify(loaded, POLICY).load_state_dict(model.state_dict())
    assert Y_maxes(loaded) == Y_maxes(model)
    frozen = [value for name, value in Y_maxes(model).items() if "lora_" not in name]
    assert list(Y_maxes(model.merge_and_unload()).values()) == frozen


def test_distilbert_s_depth_starves_its_first_layer():
    with torch.device("meta"):
        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    with pytest.warns(UserWarning, match=r"depth 37.*2 to 12 of its 768 entries.*zeta=0\.982"):
        sg.sparsify(model, sg.TinyProp(0.1, 0.8, 0.9))


@pytest.mark.filterwarnings("error:These layers")
@pytest.mark.parametrize("kind", ["DistilBert", "Roberta"])  # the head is a layer, or holds some
@pytest.mark.parametrize("saved_sparse", [False, True])
@pytest.mark.parametrize("base", ["dense", "sparse", "sparse and trained"])
def test_an_adapter_loads_whichever_side_is_sparse(kind, saved_sparse, base, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=30, **sizes)
    plain = getattr(transformers, f"{kind}ForSequenceClassification")(config).eval()
    inputs = {"input_ids": torch.randint(2, 30, (3, 5)), "labels": torch.tensor([0, 1, 1])}
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "query"])

    source = copy.deepcopy(plain)
    source = peft.get_peft_model(sg.sparsify(source, POLICY) if saved_sparse else source, lora)
    source.eval()(**inputs).loss.backward()
    torch.optim.SGD(source.parameters(), 1.0).step()
    source.save_pretrained(tmp_path)

    if base != "dense":
        trained(plain, inputs) if "trained" in base else sg.sparsify(plain, POLICY)
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path)
    assert_close(loaded(**inputs).logits, source(**inputs).logits)


def test_a_setting_that_changes_what_it_computes_brings_its_own_forward_back():
    class Scaled(Homemade):
        gain = 1

        def forward(self, x):
            return self.gain * super().forward(x)

    layer = sg.sparsify(randomised(Scaled(12, 7)), sg.Fixed(0.25), dense_head=False)
    x, g = torch.randn(1, 7), torch.randn(1, 12)
    with pytest.warns(UserWarning, match="gain=3.*its own forward"):
        layer.gain = 3
    assert_close(layer(x), 3 * (x @ layer.w + layer.b))
    assert_close(torch.autograd.grad(layer(x), layer.w, g)[0], 3 * x.T @ g)
    layer.gain, layer.label = 1, "harmless"
    nn.utils.parametrize.register_parametrization(layer, "w", nn.Identity())
    layer(x).backward(g)
    assert layer.parametrizations.w.original.grad.any(0).sum() == 3
