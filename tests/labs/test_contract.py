"""What every lab promises, checked by moving every control of every lab."""

import base64
import gc
import io
import random
from collections import Counter
from itertools import combinations

import ipywidgets as widgets
import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from sparsegrad_lab import labs
from sparsegrad_lab.labs._shared.controls import TOOLTIP
from sparsegrad_lab.labs._shared.view import STANDARD, Screen

each_lab = pytest.mark.parametrize("lab_class", labs.ALL)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def stops(control):
    """Every option of a menu; both ends and the middle of a slider."""
    if hasattr(control, "options"):
        return list(control.options)
    if hasattr(control, "min"):
        steps = round((control.max - control.min) / control.step)
        return [control.min, control.min + steps // 2 * control.step, control.max]
    return [False, True]


def values(lab):
    return {name: control.value for name, control in lab.controls.items()}


def sweep(lab):
    """Move each control through its stops, alone. Yields the control's name and its frames."""
    start = values(lab)
    for name, control in lab.controls.items():
        frames = set()
        for value in stops(control):
            control.value = value
            frames.add(lab.png)
        yield name, frames
        lab.set(**start)


def wander(lab, moves):
    chooser = random.Random(0)
    for _ in range(moves):
        control = chooser.choice(list(lab.controls.values()))
        control.value = chooser.choice(stops(control))


def census():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return [
        sum(count for kind, count in kinds.items() if issubclass(kind, wanted))
        for wanted in (Figure, widgets.Widget)
    ]


@each_lab
def test_every_control_changes_the_picture(lab_class):
    lab = lab_class()
    first = lab.png
    assert [name for name, frames in sweep(lab) if len(frames) < 2] == []
    assert lab.png == first


@each_lab
def test_history_leaves_no_trace(lab_class):
    rng = torch.get_rng_state()
    lab = lab_class()
    before = census()
    assert min(before) > 0
    wander(lab, 25)
    assert census() == before
    assert torch.equal(torch.get_rng_state(), rng)

    with matplotlib.rc_context({"axes.facecolor": "black", "font.size": 20}), torch.no_grad():
        fresh = lab_class(**values(lab))
    assert (lab.summary, lab.png) == (fresh.summary, fresh.png)
    assert lab._picture in lab.widget.children[3].children[0].children
    assert lab._picture.frame == fresh._picture.frame
    assert base64.b64decode(lab._picture.frame["png"]) == lab.png


@each_lab
@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.usefixtures("short_sweeps", "undrawn")
def test_all_controls_at_one_end_and_the_code_for_it_runs(lab_class, end, capsys, few_images):
    yours = {"data": few_images} if lab_class in (labs.RaceLab, labs.SweepLab) else {}
    lab = lab_class(
        **yours, **({"shares": [0.1], "zetas": [1]} if lab_class is labs.SweepLab else {})
    )
    for control in lab.controls.values():
        control.value = stops(control)[end]
    assert lab.png
    exec(lab.code().replace("seconds=30", "seconds=0.01"), yours)  # a race's script has 18 runs
    assert capsys.readouterr().out


@each_lab
def test_one_bundle_holds_the_widget_the_picture_and_the_summary(lab_class):
    lab = lab_class()
    bundle = lab._repr_mimebundle_()
    assert bundle["text/plain"] == lab.summary
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] == lab.widget.model_id
    picture = Image.open(io.BytesIO(base64.b64decode(bundle["image/png"])))
    assert picture.width == 900
    pixels = np.asarray(picture)
    assert np.array_equal(
        pixels, np.asarray(lab._picture._views[STANDARD].canvas.buffer_rgba())[..., :3]
    )
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    assert (border == 255).all(), "something is clipped by the picture's edge"


@each_lab
@pytest.mark.usefixtures("undrawn")
def test_a_drag_there_and_back_leaves_hidden_controls_as_they_were(lab_class):
    """Every control in turn is the only one on show, and the others start at their far ends."""
    start = lab_class()
    for control in start.controls.values():
        if isinstance(control, widgets.IntSlider):
            control.value = control.max
    for name in start.controls.keys() - {"function"}:  # which resets the others, in plain sight
        lab = lab_class(**values(start), show=[name])
        before, control = values(lab), lab.controls[name]
        for value in (stops(control)[0], stops(control)[-1], before[name]):
            control.value = value
        assert (name, values(lab)) == (name, before)


@each_lab
def test_every_control_says_what_it_means(lab_class):
    tips = [getattr(control, TOOLTIP) for control in lab_class().controls.values()]
    assert all(len(tip.split()) > 1 for tip in tips)


def faults(view, result):
    """Texts that are too small, that leave the picture, or that lie on one another."""
    view.export(result, "raw")
    unseen = set()
    for axes in view.figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            for tick in axis.majorTicks + axis.minorTicks:
                if not (axes.axison and low <= tick.get_loc() <= high):
                    unseen |= {tick.label1}
    texts = [t for t in view.figure.findobj(Text) if t.get_visible() and t.get_text().strip()]
    boxes = {text: text.get_window_extent() for text in texts if text not in unseen}
    for text, box in boxes.items():
        if text.get_fontsize() * view.figure.dpi / 72 < 11:
            yield "small", text.get_text()
        if not all(view.figure.bbox.contains(*corner) for corner in box.corners()):
            yield "outside", text.get_text()
    for (one, a), (other, b) in combinations(boxes.items(), 2):
        if a.padded(-1.5).overlaps(b.padded(-1.5)):
            yield one.get_text(), other.get_text()


@each_lab
@pytest.mark.parametrize("end", [None, 0, -1])
@pytest.mark.usefixtures("undrawn")
def test_all_text_can_be_read_in_the_smallest_picture_of_each_layout(lab_class, end):
    lab = lab_class()
    for control in lab.controls.values() if end is not None else ():
        control.value = stops(control)[end]
    for room in (300, 800):
        view = lab._picture._view(Screen.fitting(room, 1, True))
        assert (room, list(faults(view, lab.result))) == (room, [])


def test_an_error_at_a_slider_s_end_shows_as_text_and_fails_the_sweep():
    class Fragile(labs.MaskLab):
        def _run(self, values):
            if values.zeta == 1:
                raise ValueError("<b>too far</b>")
            return super()._run(values)

    lab = Fragile()
    with pytest.raises(ValueError, match="too far"):
        list(sweep(lab))
    message = lab.widget.children[-2]
    assert "&lt;b&gt;too far" in message.value
    lab.controls["zeta"].value = 0.5
    assert message.value == ""
    assert "zeta 0.5" in lab.summary


def test_bad_settings_are_named_and_change_nothing():
    lab = labs.MaskLab()
    before = values(lab)
    with pytest.raises(ValueError, match=r"zeta must be from 0 to 1, got 2"):
        lab.set(S_min=0.95, zeta=2)
    with pytest.raises(ValueError, match=r"'S_min'.*'smin'"):
        lab.set(smin=0.2)
    with pytest.raises(ValueError, match=r"layer.*fc1.*'conv9'"):
        lab.set(layer="conv9")
    assert values(lab) == before
