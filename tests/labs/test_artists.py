"""The quick artists draw what matplotlib's own do."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from sparsegrad_lab.labs._shared.panel import Panel

RGBA = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8) | np.uint8(
    [0, 0, 0, 255]
)
PAIRS = {
    "box": (
        lambda p: p.box((1, 2, 3, 9), "red", edge="blue", linewidth=2),
        lambda p: p.add_artist(Rectangle((1, 2), 3, 9, fc="red", ec="blue", linewidth=2)),
    ),
    "mark": (
        lambda p: p.mark([1, 6], [2, 3], "^", 20, "green"),
        lambda p: p.plot([1, 6], [2, 3], "^", markersize=20, color="green"),
    ),
    "image": (
        lambda p: p.image(RGBA),
        lambda p: p.imshow(RGBA, extent=(0, 7, 5, 0), aspect="auto", interpolation="nearest"),
    ),
    "label": (
        lambda p: p.centred(3, 2, "Two lines\nof text", size=20, color="blue"),
        lambda p: p.text(
            3, 2, "Two lines\nof text", size=20, color="blue", ha="center", va="center"
        ),
    ),
}


def drawn(draw, dpi):
    figure = Figure((2.8, 2))
    figure.add_axes(panel := Panel(figure, (0.1, 0.1, 0.8, 0.8), xlim=(0, 7), ylim=(5, 0)))
    panel.set_axis_off()
    draw(panel)
    figure.savefig(file := io.BytesIO(), format="png", dpi=dpi)
    return np.asarray(Image.open(file).convert("RGB").reduce(dpi // 20), float)


@pytest.mark.parametrize("dpi", [100, 200])
@pytest.mark.parametrize("name", PAIRS)
def test_it_differs_by_less_than_a_pixel(name, dpi):
    ours, theirs, blank = (drawn(draw, dpi) for draw in (*PAIRS[name], lambda _: None))
    assert abs(ours - theirs).sum() < 0.15 * abs(theirs - blank).sum()
