"""Test accuracy on the bundled Fashion-MNIST with `fit`'s defaults, over three seeds.

Work is the kept share of the sparse layers' products, and time is that of whole epochs.
"""

import copy
import statistics
from functools import cache

import torch
from common import describe_machine, on_onednn, precision, table
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg

TRAIN, TEST = sg.load_dataset("fashion-mnist")
OLD, NEW = TensorDataset(*TRAIN[:5000]), TensorDataset(*TRAIN[5000:])
MAKERS = [sg.models.mlp, sg.models.cnn2d]
POLICIES = {
    **dict.fromkeys(["dense", "dense, oneDNN", "dense, bfloat16"]),
    "TinyProp(0.1, 0.8, 0.9)": sg.TinyProp(0.1, 0.8, 0.9),
    "TinyProp(0.02, 0.2, 0.9)": sg.TinyProp(0.02, 0.2, 0.9),
    **{f"5%, {pick}": sg.Fixed(0.05, pick=pick) for pick in ("top", "sampled", "shared", "random")},
    "10%, sampled": sg.Fixed(0.1, pick="sampled"),
}


def fresh(make, seed):
    torch.manual_seed(seed)
    return make()


@cache
def pretrained(make, seed):
    model = fresh(make, seed)
    sg.fit(model, OLD, seed=seed, progress=False)
    return model


@cache
def train(make, name, fine_tune):
    policy, results = POLICIES[name], []
    for seed in range(3):
        model = copy.deepcopy((pretrained if fine_tune else fresh)(make, seed))
        model = on_onednn(model) if "oneDNN" in name else model
        if policy:
            sg.sparsify(model, policy)
            copy.deepcopy(model)(TRAIN[:32][0]).sum().backward()  # load the kernels off the clock
        data, lr = (NEW, 1e-3) if fine_tune else (TRAIN, 3e-3)
        with precision("bfloat16" in name):
            history = sg.fit(model, data, lr=lr, seed=seed, progress=False)
        work = statistics.mean(history.work)
        results.append((100 * sg.evaluate(model, TEST).accuracy, work, sum(history.seconds)))
    return list(zip(*results, strict=True))


def spread(accuracies):
    return f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"


def rows(names, fine_tune):
    if fine_tune:
        before = (
            [100 * sg.evaluate(pretrained(m, s), TEST).accuracy for s in range(3)] for m in MAKERS
        )
        yield (
            "before fine-tuning",
            *(cell for scores in before for cell in (spread(scores), "", "")),
        )
    for name in names:
        cells = []
        for make in MAKERS:
            accuracies, work, seconds = train(make, name, fine_tune)
            time = statistics.median(seconds) / statistics.median(
                train(make, "dense", fine_tune)[2]
            )
            cells += [spread(accuracies), f"{statistics.mean(work):.0%}", f"{time:.1f}×"]
        yield name, *cells


if __name__ == "__main__":
    describe_machine()
    columns = ["MLP", "Work", "Time", "2-D CNN", "Work", "Time"]
    table(["From scratch", *columns], rows(POLICIES, fine_tune=False))
    table(["Fine-tuning", *columns], rows(list(POLICIES)[:5], fine_tune=True))
