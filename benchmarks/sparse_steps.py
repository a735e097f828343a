"""Whole training steps with sparse gradients, as a multiple of the dense model's speed.

A step is forward, cross-entropy, backward and plain SGD. The head stays dense.
"""

import copy

import torch
import torchvision
from common import describe_machine, table
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.meters.timing import side_by_side

IMAGES, LABELS = sg.load_dataset("fashion-mnist")[0].tensors
PICKS = ("top", "sampled", "shared")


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


def trainer(plain, batches, policy=None, **options):
    model = copy.deepcopy(plain)
    if policy:
        sg.sparsify(model, policy, **options)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)

    def turn():
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    return turn


def whole_steps(name, plain, images, steps):
    batches = steps * [(images, LABELS[: len(images)])]
    turns = {pick: trainer(plain, batches, sg.Fixed(0.05, pick=pick)) for pick in PICKS}
    times = side_by_side(
        {"dense": trainer(plain, batches), **turns}, rounds=21 if steps == 1 else 101
    )
    peaks = [sg.measure(turn, repeats=1).peak_bytes for turn in turns.values()]
    dense_peak = sg.measure(trainer(plain, batches), repeats=1).peak_bytes
    speeds = (f"{times['dense'] / times[pick]:.2f}×" for pick in PICKS)
    return (
        name,
        f"{times['dense'] / steps * 1e3:.3g} ms",
        *speeds,
        f"{max(peaks) / dense_peak:.2f}×",
    )


def one_at_a_time(width):
    plain, policy = sg.models.mlp([width, width]), sg.Fixed(0.15)
    batches = list(zip(IMAGES[:100].split(1), LABELS[:100].split(1), strict=True))
    turns = [trainer(plain, batches, policy, sparse_grad=rows) for rows in (False, True)]
    dense, *sparse = side_by_side(dict(enumerate([trainer(plain, batches), *turns])), 9).values()
    return width, f"{dense / len(batches) * 1e3:.3g} ms", *(f"{dense / t:.2f}×" for t in sparse)


if __name__ == "__main__":
    describe_machine()
    torch.manual_seed(0)
    columns = ["A whole step, 5% kept", "Dense", *PICKS, "Highest peak"]
    table(columns, (whole_steps(*work) for work in workloads()))
    columns = ["MLP's width, batch 1, 15% kept", "Dense", "top", "with `sparse_grad=True`"]
    table(columns, map(one_at_a_time, (256, 1024, 2048)))
