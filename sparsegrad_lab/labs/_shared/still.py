"""A lab's picture is also plain HTML, for when its kernel is gone or its widget cannot load.

A saved notebook keeps a widget's id but not the widget, and JupyterLab then prints an error in
place of the whole output, picture and all. So a second output holds the picture as HTML, with
rules that show it in place of the first whenever that has no live lab in it. GitHub and an
untrusted notebook drop those rules, and show the first output's picture above the second's note.
"""

import base64
import html
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from sparsegrad_lab.labs._shared.picture import CSS, Picture

OUTPUT = ".jp-OutputArea-child"
RULES = (
    ".sg-still { display: none }"
    f"{OUTPUT}:not(:has(.sg-lab)):has(+ * .sg-still) {{ display: none }}"
    f"{OUTPUT}:not(:has(.sg-lab)) + * .sg-still {{ display: block }}"
    ".sg-still img { width: 100%; height: auto }"
)
NOTE = "This is a still picture. Choose <b>Run → Run All Cells</b> to get the lab's controls."
NO_POINTING = "The controls work. Pointing at the picture needs anywidget, which has not loaded."


def in_notebook() -> bool:
    return hasattr(get_ipython(), "kernel")


def bundle_of(widget: widgets.Widget) -> dict[str, object]:
    """Returns the output that makes Jupyter show this widget."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}


@contextmanager
def meanwhile(widget: widgets.Widget) -> Iterator[None]:
    """Shows the widget in the running cell, for as long as the block takes."""
    handle, nothing = DisplayHandle(), {"text/plain": ""}
    handle.display(bundle_of(widget) | nothing, raw=True)
    try:
        yield
    finally:
        handle.update(nothing, raw=True)


class Still:
    """Follows a picture's full frames, so a notebook is saved with what was last on show."""

    def __init__(self, picture: Picture) -> None:
        self._picture, self._handle, self.is_shown = picture, DisplayHandle(), False
        picture.observe(self._update, "frame")

    def display(self) -> None:
        self._handle.display(self._bundle(), raw=True)
        self.is_shown = True

    def _update(self, _: object) -> None:
        if self.is_shown and not self._picture.frame["draft"]:
            self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        frame = self._picture.frame
        return {
            "text/html": f'<div class="sg-still" style="max-width: {frame["width"]}px">'
            f"<style>{RULES}</style><p>{NOTE}</p>{_html(frame, 0, 0)}</div>"
        }


def with_stand_in(picture: Picture) -> widgets.VBox:
    """Returns the picture with a plain image, which shows until the picture's script has loaded."""
    widget = widgets.HTML(layout={"margin": "0"})
    widget.add_class("sg-stand-in")

    def update(_: object) -> None:
        if picture.screen:
            widget.value = ""
        else:  # with its size given, the page does not jump while the next frame is decoded
            header = base64.b64decode(picture.frame["png"][:32])
            shown = _html(picture.frame, *struct.unpack(">II", header[16:]))
            widget.value = (
                f'<style>{CSS}</style><div class="mathjax_ignore tex2jax_ignore">{shown}</div>'
                f"<p>{NO_POINTING}</p>"
            )

    picture.observe(update, "frame")
    # ipywidgets 7 gives up on a box that starts with a widget that cannot load, and on all boxes
    # around it. Colab only ever sees the last state, so there the picture can be left out.
    holder = widgets.VBox()
    if not os.environ.get("SPARSEGRAD_PLAIN_PICTURES"):
        holder.children = [picture]
    return widgets.VBox([holder, widget])


def _html(frame: dict[str, Any], width: int, height: int) -> str:
    """Returns a frame's image and its notes as HTML."""
    return (
        f'<img width="{width}" height="{height}" alt="{html.escape(frame["alt"])}" '
        f'src="data:image/png;base64,{frame["png"]}">{frame["notes"]}'
    )
