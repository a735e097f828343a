"""The list that `live` returns: its moments, its tables, and reports that are stored."""

import copy
import dataclasses
import pickle
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import sparsegrad_lab as sg
from sparsegrad_lab.meters.ledger import LiveTensor
from sparsegrad_lab.meters.memory import LiveTensors, trace_memory


@pytest.fixture(scope="module")
def report():
    model, x = sg.models.mlp(), torch.randn(8, 784)
    return sg.measure(lambda: model(x).sum().backward(), repeats=1)


def html_cells(live):
    table = ElementTree.fromstring(live._repr_html_())
    assert table.get("class") == "mathjax_ignore tex2jax_ignore"
    return [tuple(cell.text or "" for cell in row) for row in table.iter("tr")]


def test_the_default_moment_is_the_first_peak():
    memory = trace_memory(lambda: [torch.zeros(s).dim() for s in (2, 6, (2, 3))], describe=True)
    assert [t.shape for t in memory.live()] == [(6,)]
    assert memory.live() == memory.live(np.int64(2)) == memory.live(-4) != memory.live(4)


@pytest.mark.parametrize(
    ("moment", "error"), [(2, ValueError), (-3, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_a_bad_moment_is_explained(moment, error):
    with pytest.raises(error, match=f"moment must be an integer from -2 to 1, .* got {moment}"):
        sg.measure(lambda: torch.empty(1)).live(moment)


def test_a_step_without_tensors_has_an_empty_table():
    report = sg.measure(lambda: None)
    assert report.live() == ()
    assert html_cells(report.live()) == [LiveTensors.COLUMNS]
    assert repr(report.live()) == "  ".join(LiveTensors.COLUMNS)
    with pytest.raises(ValueError, match="moment must be None, as the timeline is empty, got 0"):
        report.live(0)


def test_tables_show_the_largest_and_sum_up_the_rest():
    saved = LiveTensor(2**21, (512, 2048), torch.bfloat16, "activations", "a", "gelu", "Mm of b")
    live = LiveTensors([saved, *[LiveTensor(600, None, None, "scratch", "", "mm", "")] * 17])
    assert live.rows() == [
        ("2.0 MiB", "(512, 2048)", "bfloat16", "activations", "a", "gelu", "backward of b"),
        *[("600 B", "?", "?", "scratch", "", "mm", "")] * 17,
    ]
    assert html_cells(live) == [live.COLUMNS, *live.rows()[:15], ("1.8 KiB", "in 3 more tensors")]
    assert repr(live).splitlines()[-1] == "1.8 KiB  in 3 more tensors"
    assert str(live[:2]).splitlines() == [
        "   size  shape        dtype     kind         layer  made by  needed by",
        "2.0 MiB  (512, 2048)  bfloat16  activations  a      gelu     backward of b",
        "  600 B  ?            ?         scratch             mm",
    ]
    assert live[0] is saved
    with pytest.raises(dataclasses.FrozenInstanceError):
        saved.bytes = 0


def test_a_layer_s_name_stays_text():
    name, model, x = "<b>$x$ & y", nn.Sequential(), torch.randn(64, 4)
    model.add_module(name, nn.Linear(4, 2))
    cells = html_cells(sg.measure(lambda: model(x).sum().backward()).live(3))
    assert (cells[1][4], cells[1][6]) == (name, f"backward of {name}")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_reports_and_lists_can_be_copied(report, clone):
    assert clone(report) == report
    assert clone(report).live() == report.live() == clone(report.live()) != ()
    assert type(clone(report.live())) is LiveTensors


def test_a_report_without_descriptions_prints_and_says_what_to_do(report):
    earlier = copy.copy(report)
    del vars(earlier)["lives"]
    earlier = pickle.loads(pickle.dumps(earlier))
    assert (str(earlier), repr(earlier), earlier) == (str(report), repr(report), report)
    for memory in earlier, trace_memory(lambda: torch.empty(1)):
        with pytest.raises(RuntimeError, match="describe=True"):
            memory.live()


def test_a_report_holds_no_tensor():
    model, watched = sg.models.mlp(), []
    model.act1.register_forward_hook(lambda *args: watched.append(weakref.ref(args[2])))
    report = sg.measure(lambda model=model: model(torch.randn(8, 784)).sum().backward())
    watched.append(weakref.ref(model.fc1.weight.untyped_storage()))
    del model
    assert [each() for each in watched] == [None] * 6
    assert report.live()[0].shape == (256, 784)


def sparse_gradient():
    nn.Embedding(10, 4, sparse=True)(torch.tensor([1, 2])).sum().backward()


ODD_STEPS = {
    "a sparse gradient": sparse_gradient,
    "a sparse output": lambda: nn.Identity()(torch.eye(3).to_sparse()),
    "vmap": lambda: torch.vmap(torch.func.grad(lambda x: nn.Tanh()(x).sum()))(torch.ones(3, 4)),
    "vmap alone": lambda: torch.vmap(lambda x: x.sin().cos())(torch.ones(3, 4)),
    "verify": lambda: (
        sg.checkpoint(nn.Linear(4, 2), torch.ones(3, 4), verify=True).sum().backward()
    ),
    "meta": lambda: torch.ones(3, device="meta").relu().shape + torch.ones(3).shape,
    "nested outputs": lambda: nn.LSTM(4, 8)(torch.ones(5, 2, 4))[0].sum().backward(),
}


@pytest.mark.parametrize("step", ODD_STEPS.values(), ids=ODD_STEPS)
def test_describing_changes_no_figure(step):
    step()
    memory = trace_memory(step, describe=True)
    assert memory == trace_memory(step)
    sums = [sum(t.bytes for t in memory.live(i)) for i in range(len(memory.timeline))]
    assert sums == [event.live_bytes for event in memory.timeline] != []


@pytest.mark.parametrize(("wrap", "runs", "waiting"), [(torch.vmap, 2, "?"), (lambda f: f, 1, "")])
def test_a_step_runs_again_only_if_the_profiler_held_its_tensors(wrap, runs, waiting):
    calls, layer, x = [], nn.Tanh(), torch.ones(3, 4)
    function = wrap(lambda x: x.sin().cos())
    memory = trace_memory(lambda: calls.append(layer(function(x)).dim()), describe=True)
    assert len(calls) == runs
    [output] = memory.live(-2)
    assert (output.op, output.shape, output.waiting) == ("tanh", (3, 4), waiting)
