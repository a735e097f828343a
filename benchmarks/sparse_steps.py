"""Whole training steps with sparse gradients, against the fastest dense step.

A step is forward, cross-entropy, backward and plain SGD. The head stays dense.
"""

import copy
import warnings
from contextlib import nullcontext
from pydoc_data.topics import topics

import timm
import torch
import torchvision
import transformers
from common import (
    DENSE_COLUMNS,
    against_dense,
    describe_machine,
    fastest_float32,
    on_onednn,
    precision,
    table,
)
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.batches import scores
from sparsegrad_lab.meters.timing import side_by_side

IMAGES, LABELS = sg.load_dataset("fashion-mnist")[0].tensors
PICKS, TINYPROP = ("sampled", "shared"), "TinyProp(0.1, 0.8, 0.98)"


def vgg():
    return nn.Sequential(torchvision.models.vgg11().features, nn.Flatten(), nn.Linear(512, 10))


def photos(samples, side):
    return nn.functional.interpolate(IMAGES[:samples], side).repeat(1, 3, 1, 1)


def workloads():
    """Each with the steps in a turn. Very short turns would start every step on cold caches."""
    yield "Bundled MLP, batch 32", sg.models.mlp(), IMAGES[:32], 20
    yield "Bundled 2-D CNN, batch 32", sg.models.cnn2d(), IMAGES[:32], 10
    yield "MLP 784-2048-2048-10, batch 256", sg.models.mlp([2048, 2048]), IMAGES[:256], 1
    yield "VGG-11's convolutions, 64 images of 32×32", vgg(), photos(64, 32), 1
    resnet = torchvision.models.resnet18(num_classes=10)
    yield "ResNet-18, 32 images of 96×96", resnet, photos(32, 96), 1


def pretrained():
    """MiniLM reads real text, as the sizes of real gradients decide what TinyProp keeps."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=10)
    model.bert.embeddings.requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["types"][:9000]).input_ids
    yield "MiniLM, 16 × 64 tokens", model, torch.tensor(ids[:1024]).view(16, 64)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    yield "ResNet-18, 32 images of 96×96", resnet, photos(32, 96)


def trainer(plain, batches, policy=None, bfloat16=False, in_backward=False, **options):
    model = copy.deepcopy(plain).train()
    if policy:
        sg.sparsify(model, policy, example=batches[0][0], **options)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)

    def turn():
        for inputs, labels in batches:
            with precision(True) if bfloat16 else nullcontext():
                loss = nn.functional.cross_entropy(scores(model(inputs)), labels)
            if in_backward:
                with sg.step_in_backward(optimizer):
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return turn


def contenders(plain, batches, policy, **options):
    return {
        "torch": trainer(plain, batches),
        "oneDNN": trainer(on_onednn(plain), batches),
        "bfloat16": trainer(plain, batches, bfloat16=True),
        "ours": trainer(plain, batches, policy, **options),
        "ours, bfloat16": trainer(plain, batches, policy, bfloat16=True, **options),
    }


def whole_steps(name, plain, images, steps):
    batches = steps * [(images, LABELS[: len(images)])]
    turns = contenders(plain, batches, sg.Fixed(0.05))
    turns |= {pick: trainer(plain, batches, sg.Fixed(0.05, pick=pick)) for pick in PICKS}
    times = side_by_side(turns, rounds=15 if steps == 1 else 61)
    peaks = [sg.measure(turns[key], repeats=1).peak_bytes for key in ("torch", "ours", *PICKS)]
    speeds = (f"{fastest_float32(times) / times[pick]:.2f}×" for pick in PICKS)
    return name, *against_dense(times, steps), *speeds, f"{max(peaks[1:]) / peaks[0]:.2f}×"


def fine_tunes():
    for name, plain, inputs in pretrained():
        for about, policy in ("5%, top", sg.Fixed(0.05)), (TINYPROP, sg.TinyProp(0.1, 0.8, 0.98)):
            turns = contenders(plain, [(inputs, LABELS[: len(inputs)])], policy)
            yield name, about, *against_dense(side_by_side(turns, 25))


def one_at_a_time(width):
    plain, policy = sg.models.mlp([width, width]), sg.Fixed(0.15)
    batches = list(zip(IMAGES[:100].split(1), LABELS[:100].split(1), strict=True))
    turns = contenders(plain, batches, policy, in_backward=True)
    turns |= {rows: trainer(plain, batches, policy, sparse_grad=rows) for rows in (False, True)}
    times = side_by_side(turns, 11)
    speeds = (f"{fastest_float32(times) / times[rows]:.2f}×" for rows in (False, True))
    return width, *against_dense(times, len(batches)), *speeds


if __name__ == "__main__":
    describe_machine()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "sparsify left")
    table(["A pretrained model", "Policy", *DENSE_COLUMNS], fine_tunes())
    columns = ["A whole step, 5% kept", *DENSE_COLUMNS, *PICKS, "Highest peak"]
    table(columns, (whole_steps(*work) for work in workloads()))
    columns = ["MLP's width, batch 1, 15% kept", *DENSE_COLUMNS, "Plain loop", "`sparse_grad=True`"]
    table(columns, map(one_at_a_time, (256, 1024, 2048)))
