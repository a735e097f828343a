"""Races at equal seconds on the bundled Fashion-MNIST. Every run has its own full decay.

Each side is tuned alone: one run for each batch size and rate, scored on 1,000 training images
that are held out. Its best pair is then run with other seeds, and scored on the test images.
"""

import itertools
import statistics
import warnings

from common import HAS_BFLOAT16, describe_machine, on_onednn, table
from torch.utils.data import TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab.labs._shared.recipe import built_in
from sparsegrad_lab.labs.race import recipe

TRAIN, TEST = sg.load_dataset("fashion-mnist")
TUNING = TensorDataset(*TRAIN[1000:]), TensorDataset(*TRAIN[:1000])
SETTINGS = list(itertools.product((16, 32, 128), (1e-3, 3e-3)))
RACES = {
    "MLP": (sg.models.mlp, 2),
    "2-D CNN": (sg.models.cnn2d, 2),
    "Wide CNN": (recipe.wide_cnn, 10),
}
WAYS = {
    "dense": recipe.Way(),
    "dense, oneDNN": recipe.Way(),
    "dense, bfloat16": recipe.Way(bfloat16=HAS_BFLOAT16),
    "TinyProp(0.02, 0.2, 0.9)": recipe.Way(sg.TinyProp(0.02, 0.2, 0.9)),
    "5%, top": recipe.Way(sg.Fixed(0.05)),
    "5%, sampled": recipe.Way(sg.Fixed(0.05, pick="sampled")),
}


def run(make, seconds, side, data, setting, number):
    model = on_onednn(built_in(make, number)) if "oneDNN" in side else built_in(make, number)
    return recipe.train_once(model, data, WAYS[side], 1, False, number, seconds, *setting)


def race(name, make, seconds):
    sides = [side for side in WAYS if name == "MLP" or "oneDNN" not in side]  # a CNN uses it anyway
    tried = {
        (side, setting): run(make, seconds, side, TUNING, setting, 0).accuracy[-1]
        for setting in SETTINGS
        for side in sides
    }
    best = {side: max(SETTINGS, key=lambda setting: tried[side, setting]) for side in sides}
    finals = [
        [run(make, seconds, side, (TRAIN, TEST), best[side], number) for side in sides]
        for number in (1, 2, 3)
    ]
    for side, runs in zip(sides, zip(*finals, strict=True), strict=True):
        scores = [100 * each.accuracy[-1] for each in runs]
        steps = statistics.mean(int(each.steps[-1]) for each in runs)
        accuracy = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        yield f"{name}, {seconds} s", side, *best[side], f"{steps:,.0f}", accuracy


if __name__ == "__main__":
    describe_machine()
    warnings.filterwarnings("ignore", "sparsify left")
    recipe.READINGS = 1  # only the end counts here
    rows = (row for name, given in RACES.items() for row in race(name, *given))
    table(["Race", "Policy", "Best batch", "Best rate", "Steps", "Accuracy"], rows)
