"""One look for every lab, in Okabe and Ito's colour-blind-safe palette."""

import html
from typing import Any

DENSE = "#333333"  # the baseline, and text
KEPT = "#0072B2"
DROPPED = "#BBBBBB"
STORED = "#E69F00"
RECOMPUTED = "#009E73"
WRONG = "#D55E00"
SKY, PINK, YELLOW = "#56B4E9", "#CC79A7", "#F0E442"  # no fixed meaning
PALE = "#F2F2F2"

KIND_COLOURS = {
    "parameters": "#777777",
    "optimizer state": PINK,
    "gradients": KEPT,
    "activations": STORED,
    "recomputed": RECOMPUTED,
    "scratch": YELLOW,
}

# An opaque white figure reads the same under a light or a dark theme.
RC: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": DENSE,
    "text.parse_math": False,  # a "$" in a user's layer name stays a "$"
    "axes.titlesize": 10,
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


def verbatim(text: str, style: str, attributes: str = "") -> str:
    """HTML in which the text stays text: neither its tags nor its dollar signs mean anything."""
    start = f'<pre{attributes} class="mathjax_ignore tex2jax_ignore" style="{style}">'
    return f"{start}{html.escape(text)}</pre>"


def shorten(name: str, length: int = 14) -> str:
    """Keep the end of a long layer name, where it differs from its neighbours."""
    return name if len(name) <= length else "…" + name[1 - length :]


def bytes_unit(largest: float) -> tuple[str, int]:
    return ("MiB", 2**20) if largest >= 2**20 else ("KiB", 2**10)
