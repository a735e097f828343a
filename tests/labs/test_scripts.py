"""A lab's script prints the lab's numbers, for built-in models and yours, and for every pick."""

import ast
import collections
import copy
import gc
import html
import io
import re
import subprocess
import sys
import weakref
from contextlib import redirect_stdout
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sparsegrad_lab as sg
from sparsegrad_lab import labs
from sparsegrad_lab.labs.blocks.experiment import PATTERNS
from sparsegrad_lab.labs.grid.experiment import VARIANTS
from sparsegrad_lab.labs.model.techniques import TECHNIQUES
from sparsegrad_lab.labs.recompute.experiment import FUNCTIONS
from sparsegrad_lab.meters.memory import trace_memory
from sparsegrad_lab.sparse.policies import PICKS

CLASSIFIERS = "MLP", "1-D CNN", "2-D CNN"
each_pick = pytest.mark.parametrize("pick", PICKS)
pytestmark = [
    pytest.mark.filterwarnings("ignore:sparsify left"),
    pytest.mark.usefixtures("undrawn"),
]


def run(code, **yours):
    """What a script prints and defines, from a random state of its own. Your things survive it."""
    torch.manual_seed(1234)
    model, batch = yours.get("model", nn.Identity()), yours.get("batch", ())
    before, names = (copy.deepcopy((model.state_dict(), batch)), repr(model)), dict(yours)
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    assert all(names[name] is value for name, value in yours.items())
    assert_close((model.state_dict(), batch), before[0], rtol=0, atol=0)
    assert repr(model) == before[1]
    assert all(parameter.grad is None for parameter in model.parameters())
    return printed.getvalue().strip(), names


def printed(lab, **yours):
    return run(lab.code(), **yours)[0]


@pytest.fixture
def yours():
    """It overwrites its input, and has batch norm, dropout and in-place activations."""
    layers = [nn.LeakyReLU(0.5, inplace=True), nn.Linear(12, 64), nn.BatchNorm1d(64)]
    for _ in range(3):
        layers += [nn.ReLU(inplace=True), nn.Linear(64, 64), nn.Dropout(0.2)]
    return {
        "model": nn.Sequential(*layers, nn.Linear(64, 5)),
        "batch": (torch.randn(200, 12), torch.randint(5, (200,))),
        "loss_fn": nn.CrossEntropyLoss(label_smoothing=0.1),
    }


@each_pick
@pytest.mark.parametrize("model", [*CLASSIFIERS, "yours"])
def test_masks(model, pick, yours):
    yours = yours if model == "yours" else {}
    lab = labs.MaskLab(**(yours or {"model": model}), pick=pick, step=5, dense_head=pick != "top")
    assert printed(lab, **yours).splitlines() == [
        f"{layer.name}: {layer.work:.0%} kept, cosine {layer.cosine:.2f} to the dense gradient"
        for layer in lab.result.layers
    ]


@pytest.mark.parametrize("optimizer", ["SGD", "SGD + momentum", "Adam"])
def test_memory(optimizer, yours):
    for given, settings in (({}, {"depth": 4, "width": 64}), (yours, {})):
        lab = labs.MemoryLab(**given, **settings, optimizer=optimizer, segments=3, batch_size=160)
        text, names = run(lab.code(), **given)
        assert text == lab.summary.splitlines()[1].strip()
        for name, timeline in (("report", lab.result.timeline), ("plain", lab.result.plain)):
            assert max(event.live_bytes for event in names[name].timeline) == timeline.total.max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_grid(variant):
    lab = labs.GridLab(variant=variant, in_segment=3, hidden_segment=512)
    assert printed(lab) == lab.summary


@pytest.mark.parametrize("function", FUNCTIONS)
def test_recompute(function):
    lab = labs.RecomputeLab(function=function)
    for settings in ({}, {"replay_1": True, "replay_2": False}, {"strategy": "none"}):
        lab.set(**settings)
        assert f"{function}: {printed(lab)}" == lab.summary


@pytest.mark.parametrize("chain", ["equal", "uneven", "yours", "long"])
def test_schedules(chain, yours):
    if chain == "long":  # its frontier is coarse, but its plan is still fit_budget's
        blocks = (nn.Sequential(nn.Linear(12, 12), nn.GELU()) for _ in range(34))
        yours["model"] = nn.Sequential(*blocks)
    yours = yours if chain in ("yours", "long") else {}
    lab = labs.ScheduleLab(**(yours or {"chain": chain}))
    lab.set(budget=lab.controls["budget"].min + 8)
    best, measured = lab.result.chosen["optimal"], lab.result.measured["optimal"]
    assert best.work > 1
    assert printed(lab, **yours) == (
        f"{best.schedule.forward_calls} forward calls, peak {best.peak_bytes / 2**20:.2f} MiB "
        f"planned and {measured / 2**20:.2f} MiB measured"
    )


def test_pebbles():
    lab = labs.PebbleLab(steps=8, slots=3)
    optimum, *moves = printed(lab).splitlines()
    assert re.findall(r"\d+", optimum) == re.findall(r"the optimum is (\d+)", lab.summary)
    assert sum("backward" in move for move in moves) == 8


@pytest.mark.parametrize("planted", [0, 50, "yours"])
def test_per_sample(planted, yours):
    yours = {name: yours[name] for name in ("model", "batch") if planted == "yours"}
    lab = labs.PerSampleLab(**(yours or {"planted": planted}), clip=0.35)
    text, names = run(lab.code(), **yours)
    assert text.startswith(lab.summary)
    assert_close(names["ranked"].norms.numpy(), lab.result.norms)


@pytest.mark.usefixtures("short_sweeps")
@pytest.mark.parametrize("model", CLASSIFIERS)
def test_per_sample_costs(model):
    lab = labs.PerSampleCostLab(model=model).run()
    (peaks,) = lab.result.peak_bytes
    assert re.findall(r"(\S+) MiB", printed(lab)) == [f"{p / 2**20:.2f}" for p in peaks.values()]


@each_pick
def test_speed(pick, monkeypatch):
    """Times differ from run to run, so here a clock takes their place that counts FLOPs."""
    monkeypatch.setattr(labs.speed.experiment, "SHARES", (0.05, 0.9))
    count_flops_for_time(monkeypatch)
    lab = labs.SpeedLab(width=256, batch_size=8, pick=pick).run()
    assert lab.result.points[0].speed > 2
    assert printed(lab).splitlines() == list(map(str, lab.result.points))


def count_flops_for_time(monkeypatch):
    flops = sg.meters.flops.count_flops
    monkeypatch.setattr(sg.meters.timing, "seconds", lambda work: flops(work) or 1)


@pytest.mark.usefixtures("short_sweeps")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_blocks(pattern, monkeypatch):
    count_flops_for_time(monkeypatch)
    lab = labs.BlockSparseLab(pattern=pattern, density=0.3, row=7).run()
    *layout, timing = printed(lab).splitlines()
    assert f"{pattern}: " + "\n".join(layout) == lab.summary.rpartition(";")[0]
    assert re.findall(r"(\S+) times", timing) == [f"{s:.2f}" for s in lab.result.speeds[0].values()]


def test_grouping():
    lab = labs.GroupingLab(group_size=3, segment=7, batch_size=32)
    assert printed(lab) == lab.summary


@pytest.mark.parametrize("model", [*CLASSIFIERS, "yours"])
def test_a_race_of_every_pick(model, few_images, yours):
    given = {"data": few_images}
    if model == "yours":
        samples = TensorDataset(*yours["batch"])
        given = {"model": yours["model"][:2].append(nn.Linear(64, 5)), "data": (samples, samples)}
    settings = {
        "seeds": 2 if model == "MLP" else 1,
        "outlier": True,
        "random": True,
        "shared": True,
    }
    lab = labs.RaceLab(**({"model": model} | given), **settings).run()
    assert len(lab.result.runs) == 2 + len(PICKS)
    assert_the_same_race(lab, **given)


def test_a_race_on_the_built_in_data():
    assert_the_same_race(labs.RaceLab(seeds=1, top=False, sampled=False, tinyprop=False).run())


def assert_the_same_race(lab, **yours):
    runs = [run for by_seed in zip(*lab.result.runs.values(), strict=True) for run in by_seed]
    assert re.findall(r"accuracy (\S+) for (\S+) GFLOP", printed(lab, **yours)) == [
        (f"{run.accuracy[-1]:.1%}", f"{run.flops[-1] / 1e9:.2f}") for run in runs
    ]


def assert_the_same_costs(lab, technique, **yours):
    lab.set(technique=technique)
    cost, (text, names) = lab.result.rows[technique].cost, run(lab.code(), **yours)
    assert names["after"].peak_bytes == cost.peak_bytes
    assert text.endswith(f"{cost.memory:.2f}× the peak, and {cost.flops:.0%} of the FLOPs")
    return names


def test_every_technique_on_a_built_in_model():
    lab = labs.ModelLab("RNN", batch_size=4).run()
    measured = [name for name, row in lab.result.rows.items() if row.cost]
    assert "group_param_grads" in measured
    for technique in measured:
        assert_the_same_costs(lab, technique)


def test_every_technique_and_pick_on_your_model(yours):
    lab = labs.ModelLab(**yours, batch_size=100)
    for pick in PICKS:
        lab.set(pick=pick)
        assert_the_same_costs(lab.run(), "sparsify", **yours)
    for technique in ("plain", "checkpoint", "recompute", "fit_budget", "BlockSparseLinear"):
        assert_the_same_costs(lab, technique, **yours)


@pytest.mark.parametrize(
    "wrap", [lambda data: data, partial(DataLoader, batch_size=9, shuffle=True)]
)
def test_a_batch_drawn_from_your_data_is_the_lab_s(wrap, yours):
    given = {"model": yours["model"], "data": wrap(TensorDataset(*yours["batch"]))}
    lab = labs.ModelLab(**given, batch_size=8, pick="sampled").run()
    names = assert_the_same_costs(lab, "sparsify", **given)
    assert_close(names["drawn"], lab._workload.batch.run())


class Wrapped(nn.Module):
    """No Sequential, but a row of modules all the same."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def in_blocks(layers):
    return Wrapped(nn.Sequential(*layers[i : i + 4]) for i in range(0, len(layers), 4))


@pytest.mark.parametrize("kind", [lambda layers: nn.Sequential(*layers), in_blocks])
def test_the_changed_model_keeps_its_saving_on_another_batch(kind):
    model = kind([layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.GELU())])
    batch, (x, targets) = tuple(torch.randn(2, 1024, 16)), torch.randn(2, 1024, 16)
    lab = labs.ModelLab(model, batch, budget=50, optimizer="none").run()

    def train(module):
        module.zero_grad()
        peak = trace_memory(lambda: F.mse_loss(module(x), targets).backward()).peak_bytes
        return peak, {name: parameter.grad for name, parameter in module.named_parameters()}

    plain_peak, plain_grads = train(copy.deepcopy(model))
    for technique in ("checkpoint", "recompute", "fit_budget"):
        changed = assert_the_same_costs(lab, technique, model=model, batch=batch)["changed"]
        for module in (changed, copy.deepcopy(changed)):
            peak, grads = train(module)
            assert peak == lab.result.rows[technique].cost.peak_bytes < 0.7 * plain_peak
            assert_close(grads, plain_grads, rtol=0, atol=0)


@pytest.mark.parametrize("technique", TECHNIQUES)
def test_the_lines_under_the_picture_run_and_say_which_names_are_yours(technique):
    model, batch = sg.models.transformer(32, 2), (torch.rand(4, 1, 28, 28), torch.arange(4))
    yours = {"model": model, "batch": batch, "loss_fn": nn.CrossEntropyLoss()}
    lab = labs.ModelLab(**yours, technique=technique)
    if technique == "fit_budget":
        assert "Press Run first" in lab.training_step()
        lab.run()
    notes = lab._picture._view().notes(lab.result)
    lines = html.unescape(re.search("<pre.*?>(.*)</pre>", notes, re.S)[1])
    (named,) = re.findall(r"# These names are yours: (.*)\.", lines)
    exec(lines, names := {name: yours[name] for name in named.split(", ")})
    assert names["train_step"](*batch) == pytest.approx(2.3, abs=1)


@pytest.mark.parametrize(
    "step", ["plain", "both", "4 micro-batches", "4 blocks frozen", "fit_budget"]
)
def test_a_language_model_s_step(step):
    lab = labs.LanguageLab(step=step, budget=35)
    assert printed(lab) == str(lab.result.costs[step])


def test_a_layer_that_keeps_a_result_can_be_scrubbed(yours):
    yours["model"] = nn.Sequential(nn.utils.spectral_norm(nn.Linear(12, 9)), nn.Linear(9, 5))
    lab = labs.MaskLab(**yours, step=2)
    layer = lab.result.layers[0]
    assert f"0: {layer.work:.0%} kept, cosine {layer.cosine:.2f}" in printed(lab, **yours)


def test_lazy_layers_take_shape_in_the_script_as_in_the_lab(yours):
    model = nn.Sequential(nn.LazyLinear(32), nn.GELU(), nn.Linear(32, 32), nn.LazyLinear(5))
    given = {"model": model, "batch": yours["batch"]}
    lab = labs.ModelLab(**given).run()
    for technique in ("plain", "checkpoint", "clipped_grads"):
        lab.set(technique=technique)
        exec(lab.code(), names := dict(given))
        assert names["after"].peak_bytes == lab.result.rows[technique].cost.peak_bytes
    assert model[0].has_uninitialized_params()


def test_inputs_keep_their_containers():
    Pair = collections.namedtuple("Pair", "left right")

    class Joins(nn.Linear):
        def forward(self, parts, pair):
            return super().forward(torch.cat(parts + (pair.left, pair.right), 1))  # noqa: RUF005

    a, b, c, targets = torch.randn(4, 6, 2)
    given = {"model": Joins(6, 2), "batch": (((a,), Pair(b, c)), targets)}
    assert_the_same_costs(labs.ModelLab(**given, batch_size=3).run(), "recompute", **given)


# Scripts that users have kept import these, so they must stay.
INNER_NAMES = {
    "from sparsegrad_lab.averaging import LossAverage",
    "from sparsegrad_lab.meters.memory import trace_memory",
    "from sparsegrad_lab.meters.timing import side_by_side",
    "from sparsegrad_lab.reference.tiled_loss import TiledLoss",
    "from sparsegrad_lab.sparse.observers import tally",
    "from sparsegrad_lab.sparse.paths import fastest_products, force_path",
    "from sparsegrad_lab.sparse.paths import fastest_products",
    "from sparsegrad_lab.sparse.paths import force_path",
    "from sparsegrad_lab.training import first_batch",
}


def test_scripts_are_clean_and_use_the_public_interface(tmp_path):
    for lab_class in labs.ALL:
        code = lab_class().code()
        (tmp_path / f"{lab_class.__name__}.py").write_text(code, encoding="utf-8")
        imports = (n for n in ast.parse(code).body if isinstance(n, ast.Import | ast.ImportFrom))
        ours = {line for line in map(ast.unparse, imports) if "sparsegrad_lab" in line}
        ours = {line for line in ours if not line.startswith("from sparsegrad_lab.batches import")}
        assert ours - INNER_NAMES == {"import sparsegrad_lab as sg"}
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "--no-cache"]
    subprocess.run([*ruff, tmp_path], check=True)


@pytest.mark.parametrize(
    "name", ["MaskLab", "MemoryLab", "ScheduleLab", "PerSampleLab", "ModelLab"]
)
def test_a_lab_keeps_its_own_copy_and_nothing_in_the_shared_cache(name, yours):
    model, batch = yours["model"], yours["batch"]
    lab = getattr(labs, name)(model, batch)
    with torch.no_grad():
        model[1].weight.zero_()
        batch[0].zero_()
    workload = lab._workload
    assert workload.models[workload.name].value[1].weight.any()
    assert workload.batch.value[0].any()
    held = weakref.ref(workload.models[workload.name].value)
    del workload
    # ipywidgets keeps every widget, and through their callbacks the lab and its last result.
    vars(lab.result).clear()
    vars(lab).clear()
    gc.collect()
    assert held() is None
