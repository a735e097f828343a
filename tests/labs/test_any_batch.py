"""Every lab that takes a model takes every form of batch, and its script prints the same."""

import io
from collections import UserDict
from contextlib import redirect_stdout

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset

from sparsegrad_lab import labs
from sparsegrad_lab.batches import forward
from sparsegrad_lab.labs._shared.workload import Workload, fashion

SAMPLES = 6


class Tagger(nn.Module):
    """It takes a mask, a matrix that all samples share and a flag, and may compute its loss."""

    def __init__(self, pack):
        super().__init__()
        self.first, self.head, self.pack = nn.Linear(5, 16), nn.Linear(16, 3), pack

    def forward(self, x, mask, mix, squash=True, labels=None):
        hidden = self.first(x * mask @ mix)
        logits = self.head(hidden.tanh() if squash else hidden)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return self.pack({**loss, "logits": logits})


def as_tuple(output):
    return tuple(output.values())


def doubled(output, targets):
    return 2 * output["loss"]


FORMS = {
    "a tuple and targets": lambda x, y: (Tagger(as_tuple), (tuple(x.values()), y)),
    "a mapping and targets": lambda x, y: (Tagger(dict), (UserDict(x), y)),
    "a mapping alone": lambda x, y: (Tagger(dict), UserDict(x, labels=y)),
    "a tuple alone": lambda x, y: (Tagger(as_tuple), (*x.values(), y)),
}


@pytest.fixture
def parts():
    x, mask, mix = torch.randn(SAMPLES, 5), torch.rand(SAMPLES, 5) > 0.3, torch.randn(5, 5)
    return {"x": x, "mask": mask, "mix": mix, "squash": True}, torch.randint(3, (SAMPLES,))


@pytest.fixture(params=FORMS)
def yours(request, parts):
    return dict(zip(("model", "batch"), FORMS[request.param](*parts), strict=True))


def logits_of(model, x):
    return model.head(model.first(x["x"] * x["mask"] @ x["mix"]).tanh())


def printed(lab, yours):
    with redirect_stdout(io.StringIO()) as text:
        exec(lab.code(), dict(yours))
    return text.getvalue().strip()


def test_a_recipe_gets_a_pair_and_a_loss_that_works(yours, parts):
    work = Workload(**yours, loss_fn=None, otherwise=fashion(2))
    model, batch, loss_fn = work[work.name]
    inputs, targets = batch.run()
    expected = F.cross_entropy(logits_of(yours["model"], parts[0]), parts[1])
    assert_close(loss_fn(forward(model.run(), inputs), targets), expected)
    assert work.samples == SAMPLES


def test_memory(yours):
    lab = labs.MemoryLab(**yours, batch_size=3)
    assert printed(lab, yours) == lab.summary.splitlines()[1].strip()


def test_masks(yours, parts):
    lab = labs.MaskLab(**yours, layer="head", sample=4)
    logits = logits_of(yours["model"], parts[0])
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, parts[1]), logits)
    assert_close(lab.result.signed, expected.numpy())
    lab.set(step=2)
    layer = lab.result.layers[0]
    assert f"first: {layer.work:.0%} kept, cosine {layer.cosine:.2f}" in printed(lab, yours)


def test_your_loss_gets_none_for_targets(parts):
    model, batch = FORMS["a mapping alone"](*parts)
    once, twice = (labs.MaskLab(model, batch, f, layer="head") for f in (None, doubled))
    assert_close(twice.result.signed, 2 * once.result.signed)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 4)])
def test_data_whose_items_are_mappings(wrap, parts):
    mix = parts[0]["mix"].expand(SAMPLES, 5, 5)
    x = {name: parts[0][name][:, None] for name in ("x", "mask")}
    data = StackDataset(**x, mix=mix, labels=torch.rand(SAMPLES, 1, 3))
    work = Workload(Tagger(dict), None, None, fashion(2), data=wrap(data), samples=4)
    inputs, targets = work.batch.run()
    assert (work.samples, len(inputs["labels"]), targets) == (4, 4, None)


def test_a_model_with_no_loss_and_no_targets_is_told_the_ways_out(parts):
    with pytest.raises(ValueError, match=r"targets None.*labels among its inputs"):
        labs.MemoryLab(Tagger(dict), parts[0])


def test_a_chain_takes_its_one_input_in_any_form():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4)))
    x, y = torch.randn(2, 64, 8)
    plain = labs.ScheduleLab(model, (x, y))
    assert labs.ScheduleLab(model, ({"input": x}, y)).summary == plain.summary
    assert labs.ScheduleLab(model, x, lambda output, _: output.mean()).summary


@pytest.mark.parametrize("form", FORMS)
def test_per_sample(form, parts):
    model, batch = FORMS[form](*parts)
    lab, expected = labs.PerSampleLab(model, batch, rank=2), []
    for logits, label in zip(logits_of(model, parts[0]), parts[1], strict=True):
        loss = F.cross_entropy(logits, label)
        grads = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
        expected.append((nn.utils.parameters_to_vector(grads).norm(), grads[-1]))
    expected.sort(key=lambda pair: -pair[0])
    assert_close(lab.result.norms, torch.stack([norm for norm, _ in expected]).numpy())
    assert_close(lab.result.gradient, expected[1][1].numpy())
    assert printed(lab, {"model": model, "batch": batch}).startswith(lab.summary)


@pytest.mark.filterwarnings("ignore:sparsify left")
def test_a_race_on_mappings_and_transposed_projections():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 9, "pad_token_id": 0}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))
    ids = torch.randint(1, 9, (40, 5))
    data = StackDataset(input_ids=ids, labels=ids[:, -1] % 2)
    lab = labs.RaceLab(model, (data, data), seeds=1, sampled=False, tinyprop=False).run()
    (dense,), (top,) = lab.result.runs.values()
    right = model.eval()(ids).logits.argmax(1) == ids[:, -1] % 2
    assert dense.accuracy[0] == top.accuracy[0] == right.sum().item() / 40
    assert dense.flops[-1] == 2 * ids.numel() * 2 * (8 * 24 + 8 * 8 + 2 * 8 * 32 + 8 * 2)
    assert len(top.updated) == 24
    with pytest.raises(ValueError, match="could not train the model on a batch of `data`"):
        labs.RaceLab(model, 2 * [StackDataset(input_ids=ids, labels=ids)])


def test_a_lab_chooses_its_loss_as_fit_does():
    model, x = nn.Linear(5, 3), torch.randn(SAMPLES, 5)
    values = torch.randn(SAMPLES, 3)
    for targets, oracle in ((values, F.mse_loss), (values.softmax(1), F.cross_entropy)):
        work = Workload(model, (x, targets), None, fashion(2))
        assert_close(work.loss_fn(model(x), targets), oracle(model(x), targets))
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        labs.MemoryLab(model, (x, (values > 0).float()))
