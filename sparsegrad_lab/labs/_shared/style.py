"""Every lab has one look, in Okabe and Ito's colour-blind-safe palette, on light or dark paper."""

import html
from functools import cache
from typing import Any

from cycler import cycler
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_hex

Look = dict[str, Any]  # keywords for one of matplotlib's artists
_PALETTE: list[tuple[str, str]] = []


def _colour(light: str, dark: str = "") -> str:
    """Returns a name such as "C3". Matplotlib looks it up as it draws, so it serves both themes."""
    _PALETTE.append((light, dark or light))
    return f"C{len(_PALETTE) - 1}"


DENSE = _colour("#333333", "#E0E0E0")  # the baseline, and text
KEPT = _colour("#0072B2", "#3A9BDC")
DROPPED = _colour("#BBBBBB", "#626262")
STORED = _colour("#E69F00")
RECOMPUTED = _colour("#009E73", "#1DB389")
WRONG = _colour("#D55E00", "#F07830")
SKY, PINK, YELLOW = _colour("#56B4E9", "#9AD4F5"), _colour("#CC79A7"), _colour("#F0E442")
PAPER, PALE = _colour("#FFFFFF", "#111111"), _colour("#F2F2F2", "#252525")
MUTED = _colour("#707070", "#A0A0A0")  # text that matters less
ON_BRIGHT = "#222222"  # text on yellow or orange
RECORDED = _colour("#F8E3B8", "#54421A")  # a stage whose activations wait for backward
KEPT_SHADES = _colour("#7DBFEA", "#17527A"), KEPT, _colour("#00243A", "#D8F0FF")
DROPPED_SHADES = _colour("#E2E2E2", "#363636"), _colour("#666666", "#B0B0B0")
KEPT_ZERO, DROPPED_ZERO = _colour("#D7ECFA", "#142C3D"), _colour("#FAFAFA", "#161616")
# For the user's own rules. The three after the first are from Paul Tol's muted scheme.
OWN_COLOURS = (
    SKY,
    _colour("#882255", "#D9679F"),
    _colour("#999933", "#C4C45A"),
    _colour("#332288", "#9C8CF0"),
    MUTED,
    _colour("#8B5A2B", "#C99A6B"),
)
FROZEN, HALVED = _colour("#AA4499", "#D070C0"), _colour("#999999", "#8A8A8A")  # two plain rivals

KIND_COLOURS = {
    "parameters": "#777777",
    "optimizer state": PINK,
    "gradients": KEPT,
    "activations": STORED,
    "recomputed": RECOMPUTED,
    "scratch": YELLOW,
}

DASHED: Look = {"color": DENSE, "linestyle": "--", "linewidth": 1}  # a budget or a baseline
THIN: Look = {"color": DENSE, "linewidth": 0.8}

_COPY = (
    "getSelection().selectAllChildren(this.nextElementSibling); "
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Now press Ctrl+C'"
)

_RC = {
    "font.size": 9.5,
    "text.parse_math": False,  # a "$" in a user's layer name stays a "$"
    "text.hinting": "no_hinting",  # quicker, and a draft's text then has its sharp frame's shape
    "axes.titlesize": 10,
    "axes.titlepad": 22,  # leaves room for a caption
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.0,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
}


def rc(dark: bool) -> dict[Any, object]:
    """Returns matplotlib's settings for the light or the dark theme."""
    inked = "text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"
    return {
        **_RC,
        **dict.fromkeys(inked, in_hex(DENSE, dark)),
        "axes.facecolor": in_hex(PAPER, dark),
        "axes.prop_cycle": cycler(color=[pair[dark] for pair in _PALETTE]),
    }


def in_hex(colour: str, dark: bool = False) -> str:
    """Returns one of the colours above as text such as "#0072B2"."""
    return _PALETTE[int(colour[1:])][dark]


def shades(*colours: str) -> Colormap:
    """Returns a scale through these colours. Call it while drawing, when the theme is known."""
    return _scale(*map(to_hex, colours))


@cache
def _scale(*colours: str) -> Colormap:
    return LinearSegmentedColormap.from_list("shades", colours)


def verbatim(text: str, style: str, attributes: str = "") -> str:
    """Returns HTML that shows the text as it is, so its tags and dollar signs mean nothing."""
    start = f'<pre{attributes} class="mathjax_ignore tex2jax_ignore" style="{style}">'
    return f"{start}{html.escape(text)}</pre>"


def code_note(text: str) -> str:
    """Returns HTML for a few lines of code under a picture."""
    return verbatim(text, "white-space: pre-wrap; word-break: normal; font-size: 12px; margin: 0")


def code_to_copy(title: str, code: str) -> str:
    """Returns HTML for code under a picture, with a button that copies all of it."""
    button = f'<button class="sg-copy" onclick="{_COPY}">Copy</button>'
    box = "white-space: pre; overflow-x: auto; font-size: 12px; line-height: 1.35; margin: 6px 0"
    return f"<b>{html.escape(title)}</b> {button}{verbatim(code, box)}"


def shorten(name: str, length: int = 14) -> str:
    """Returns the end of a long layer name, where it differs from its neighbours."""
    return name if len(name) <= length else "…" + name[1 - length :]
