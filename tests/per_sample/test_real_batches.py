"""Transformers that others wrote, every form of batch, and models that compute their own loss."""

import pytest
import real_models
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

import sparsegrad_lab as sg
from sparsegrad_lab import batches
from sparsegrad_lab.meters.memory import trace_memory

B = 4


def looped(model, loss_of_sample):
    """Plain autograd, one sample at a time."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    each = [
        torch.autograd.grad(
            loss_of_sample(slice(b, b + 1)),
            [*named.values()],
            allow_unused=True,
            materialize_grads=True,
        )
        for b in range(B)
    ]
    return dict(zip(named, map(torch.stack, zip(*each, strict=True)), strict=True))


def assert_all_three(exact, *arguments):
    """Returns the route."""
    norms = torch.cat([g.reshape(B, -1) for g in exact.values()], 1).norm(dim=1)
    scale, close = (norms.median() / norms).clamp(max=1), {"rtol": 1e-5, "atol": 1e-6}
    found = sg.per_sample_grads(*arguments, verify=True)
    assert_close(dict(found), exact, **close)
    assert_close(sg.per_sample_norms(*arguments), norms, **close)
    clipped = {name: torch.tensordot(scale, g, 1) for name, g in exact.items()}
    assert_close(dict(sg.clipped_grads(*arguments, norms.median())), clipped, **close)
    return found.route


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def on_text(kind, labels=None, **options):
    model = kind(kind.config_class(vocab_size=50, pad_token_id=0, **SIZES, **options))
    inputs = real_models.text(tokens=6, words=50)
    return model, inputs if labels is None else {**inputs, "labels": labels}, None


def on_images(model, channels=3, side=16):
    return model, torch.randn(B, channels, side, side).double(), torch.randint(10, (B,))


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    inputs = {
        "src": torch.randn(B, 5, 8).double(),
        "mask": torch.ones(5, 5).triu(1).bool(),
        "src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2], [3], [4]]),
    }
    return model, inputs, torch.randint(5, (B, 8))


MODELS = {
    "GPT-2": lambda: real_models.gpt2(depth=2, width=32, words=200, tokens=6),
    "GPT-2, long": lambda: real_models.gpt2(depth=1, width=8, words=20, tokens=24),
    "Llama, as long as its batch": lambda: real_models.llama(2, 16, 50, tokens=B),
    "Llama with LoRA": lambda: real_models.llama_with_lora(depth=2, width=16, words=50, tokens=6),
    "Llama as a classifier": lambda: on_text(
        transformers.LlamaForSequenceClassification, torch.tensor([0, 1, 1, 0])
    ),
    "DistilBERT": real_models.distilbert,
    "BERT": lambda: on_text(transformers.BertForMaskedLM),
    "T5": real_models.t5,
    "timm's ViT": lambda: on_images(
        timm.models.VisionTransformer(16, 8, 3, 10, embed_dim=12, depth=2, init_values=0.1)
    ),
    "Hugging Face's ViT": lambda: on_images(
        transformers.ViTForImageClassification(
            transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=10)
        )
    ),
    "torchvision's ViT": lambda: on_images(
        torchvision.models.VisionTransformer(16, 8, 2, 2, 8, 16, num_classes=10)
    ),
    "nn.TransformerEncoder": encoder,
    "ours": lambda: on_images(sg.models.transformer(8, 2), 1, 28),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_take_one_pass(name):
    model, inputs, targets = MODELS[name]()
    for parameter in model.double().eval().parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # some start as zeros

    def loss(rows):
        sample = batches.each_tensor(lambda x: x[rows] if len(x) == B else x, inputs)
        output = batches.forward(model, sample)
        if targets is None:
            return output.loss
        return F.cross_entropy(getattr(output, "logits", output), targets[rows])

    assert assert_all_three(looped(model, loss), model, None, inputs, targets) == "rules"


def test_dropout_leaves_the_gradients_those_of_the_batch():
    model, inputs, _ = real_models.gpt2(depth=1, width=16, words=50, tokens=6)

    def losses(output, ids):
        return F.cross_entropy(output.logits.mT, ids, reduction="none").mean(1)

    torch.manual_seed(1)
    exact = torch.autograd.grad(losses(model(**inputs), inputs.input_ids).sum(), model.parameters())
    torch.manual_seed(1)
    found = sg.per_sample_grads(model, losses, inputs, inputs.input_ids)
    torch.manual_seed(1)
    with sg.expand_weights(model, B):
        losses(model(**inputs), inputs.input_ids).sum().backward()
    assert found.route == "rules"
    assert_close(tuple(g.sum(0) for g in found.values()), exact)
    assert_close([p.grad_sample for p in model.parameters()], [*found.values()])


class Tagger(nn.Module):
    def __init__(self, loss, activation=torch.tanh):
        super().__init__()
        self.places, self.layer = nn.Embedding(6, 5), nn.Linear(5, 3)
        self.loss, self.activation = loss, activation
        self.double()

    def forward(self, x, labels, positions=None, scale=1, cache=None):
        x = x if positions is None else x + self.places(positions)
        scores = self.layer(self.activation(x)) * scale
        return {"scores": scores, "loss": self.loss(scores, labels)}


def tagged():
    labels = torch.randint(3, (B, 6))
    labels[1, 4:] = labels[2, 1:] = -100
    return torch.randn(B, 6, 5).double(), labels


def entropy(scores, labels, **options):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


def masked_mean(scores, labels):
    mask = labels >= 0
    return (scores.square().sum(2) * mask).sum() / mask.sum().clamp(min=1)


def hooked(scores, labels):
    (loss := entropy(scores, labels)).register_hook(lambda g: 2 * g)
    return loss


WEIGHTS = torch.tensor([0.2, 1, 3]).double()
LOSSES = {
    "mean": (True, entropy),
    "sum": (True, lambda s, y: entropy(s, y, reduction="sum")),
    "weighted": (True, lambda s, y: entropy(s, y, weight=WEIGHTS)),
    "smoothed": (True, lambda s, y: entropy(s, y, label_smoothing=0.1)),
    "classes second": (True, lambda s, y: F.cross_entropy(s.mT, y)),
    "time first": (True, lambda s, y: entropy(s.transpose(0, 1), y.T)),
    "a sample with no label": (True, lambda s, y: entropy(s[:, 1:], y[:, 1:])),
    "two losses": (True, lambda s, y: (entropy(s, y) + F.mse_loss(s[..., 0], y.double())) / 2),
    "binary": (True, lambda s, y: F.binary_cross_entropy_with_logits(s[..., 0], (y > 0).double())),
    "by hand": (True, masked_mean),
    "a root": (True, lambda s, y: s.square().mean().sqrt().mean()),
    "one for each sample": (True, lambda s, y: s.square().sum((1, 2))),
    "divided by the batch's size": (False, lambda s, y: s.square().sum() / len(s)),
    "soft labels": (False, lambda s, y: F.cross_entropy(s[:, 0], s[:, 1].softmax(1))),
    "the largest": (False, lambda s, y: s.max()),
    "chosen rows": (False, lambda s, y: F.cross_entropy(s[y >= 0], y[y >= 0])),
    "detached": (False, lambda s, y: (loss := entropy(s, y)) / loss.detach()),
    "in place": (False, lambda s, y: entropy(s, y).add_(s.mean())),
    "hooked": (False, hooked),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_sample_s_loss_is_the_model_s_own_on_it_alone(name):
    (one_pass, loss), (x, labels) = LOSSES[name], tagged()
    model = Tagger(loss)
    exact = looped(model, lambda rows: model(x[rows], labels[rows])["loss"].sum())
    assert (assert_all_three(exact, model, None, (x, labels), None) == "rules") == one_pass


@pytest.mark.parametrize("positions", [torch.arange(6), torch.arange(6)[None]], ids=["T", "1, T"])
@pytest.mark.parametrize(
    ("activation", "route"),
    [
        (torch.tanh, "rules"),
        (lambda x: x.cumsum(0), "vmap"),
        (lambda x: x[x[:, 0, 0] < 99], "loop"),
    ],
)
def test_shared_tensors_and_other_values_reach_every_sample(positions, activation, route):
    model, (x, labels) = Tagger(entropy, activation), tagged()
    shared = {"positions": positions, "scale": 3, "cache": None}
    exact = looped(model, lambda rows: model(x[rows], labels[rows], **shared)["loss"])
    inputs = transformers.BatchEncoding(shared | {"x": x, "labels": labels})
    assert assert_all_three(exact, model, None, inputs, None) == route
    alone = sg.per_sample_grads(model, None, (x[:1], labels[:1], positions, 3), None)
    assert_close(dict(alone), {name: g[:1] for name, g in exact.items()})


def test_bad_batches_are_named():
    model, (x, labels) = Tagger(entropy), tagged()
    with pytest.raises(ValueError, match=r"inputs must all have.*\(4, 6, 5\), \(3, 6\)"):
        sg.per_sample_norms(model, None, {"x": x, "labels": labels[:3]}, None)
    with pytest.raises(TypeError, match=r"inputs must be a tensor.*'text'"):
        sg.per_sample_norms(model, None, {"x": "text"}, None)
    with pytest.raises(TypeError, match="loss_fn must be a function or None, got 'mse'"):
        sg.per_sample_norms(model, "mse", (x, labels), None)
    with pytest.raises(ValueError, match=r"one loss per sample.*loss_fn=None"):
        sg.per_sample_norms(model, lambda y, _: y["loss"], (x, labels), None)
    with pytest.raises(ValueError, match="no loss"):
        sg.per_sample_norms(model.layer, None, x, None)


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_clipping_a_language_model_needs_little_more_memory_than_a_step(name):
    model, inputs, _ = real_models.MODELS[name](depth=2, tokens=32)
    plain = trace_memory(lambda: torch.autograd.grad(model(**inputs).loss, model.parameters()))
    clipped = trace_memory(lambda: sg.clipped_grads(model, None, inputs, None, 1.0))
    assert clipped.peak_bytes < 1.5 * plain.peak_bytes


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_fallback_needs_little_more_memory_than_a_loop(tokens):
    layers = (m for _ in range(4) for m in (nn.Linear(128, 128), nn.GELU()))
    model, x = nn.Sequential(*layers, nn.PReLU()), torch.randn(32, tokens, 128)

    def losses(outputs, _=None):
        return outputs.square().sum((1, 2))

    def loop(rows):
        totals = [p.new_zeros(rows, *p.shape) for p in model.parameters()]
        for b, sample in enumerate(x.split(1)):
            gradients = torch.autograd.grad(losses(model(sample)), model.parameters())
            torch._foreach_add_([total[b % rows] for total in totals], gradients)
            del gradients

    def peak(work):
        return trace_memory(work).peak_bytes

    assert sg.per_sample_grads(model, losses, x, None).route != "rules"
    assert peak(lambda: sg.per_sample_grads(model, losses, x, None)) < 1.5 * peak(lambda: loop(32))
    assert peak(lambda: sg.clipped_grads(model, losses, x, None, 1)) < 1.5 * peak(lambda: loop(1))
