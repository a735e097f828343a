"""One widget shows the picture of every lab. Its other half is `picture.js`.

The browser reports its `screen`, and gets a `frame` drawn for it. While a control moves, frames are
drafts: single density, and no regions. The browser asks for the full frame once they stop coming.

A widget sends a trait only when the kernel has dealt with its last value, and then sends the
newest. So drags travel as traits and never queue, while clicks, which all count, are messages.

If a busy page takes two seconds to load an anywidget's script, anywidget drops every later message
to that widget. So the traits belong to a box of ipywidgets' own, which has no such limit. The
anywidget inside it never changes: it only brings the script, and tells it which box to show.
"""

import base64
import math
from collections.abc import Callable
from importlib.resources import files
from typing import Any, ClassVar, Generic

import anywidget
import ipywidgets as widgets
import traitlets

from sparsegrad_lab.labs._shared.regions import Choice, Region
from sparsegrad_lab.labs._shared.view import STANDARD, Result, Screen, View, drawing

Choose = Callable[[Choice, bool], None]
CSS = files(__package__).joinpath("picture.css").read_text(encoding="utf-8")


class Viewer(anywidget.AnyWidget):
    """Brings `picture.js` to the browser, and tells it which picture to show."""

    _esm = files(__package__).joinpath("picture.js").read_text(encoding="utf-8")
    _css = CSS

    picture_id = traitlets.Unicode().tag(sync=True)


class Picture(widgets.VBox, Generic[Result]):
    """Draws results with a view, sends the frames to the browser, and takes its clicks and drags.

    `shown` returns the result on show. `choose` takes a choice, and whether a drag made it.
    """

    frame = traitlets.Dict().tag(sync=True)
    screen = traitlets.List[Any]().tag(sync=True)  # the arguments of Screen.fitting
    dragged = traitlets.List[Any]().tag(sync=True)  # a region's name, and where the pointer is
    tooltips = traitlets.List[Any]().tag(sync=True)  # ipywidgets shows none on menus and ticks

    # A report waits behind running cells. Until its own arrives, a picture goes by the last one.
    _last_screen: ClassVar[Screen] = STANDARD

    def __init__(
        self, view: type[View[Result]], shown: Callable[[], Result], choose: Choose
    ) -> None:
        super().__init__()
        self._view, self._shown, self._choose = view, shown, choose
        self._screen = Picture._last_screen
        self._views: dict[Screen, View[Result]] = {}
        self._pngs: dict[Screen, bytes] = {}  # of the result on show
        self.regions: dict[str, Region] = {}
        self.on_msg(lambda _, message, buffers: self._on_message(message))
        viewer = Viewer(picture_id=self.model_id)
        viewer.send({})  # JupyterLab holds this message, and so the lab, until the script is loaded
        self.children = [viewer]

    def show(self, result: Result, draft: bool = False) -> None:
        """Sends a frame of a new result. Without a browser to ask for more, it is no draft."""
        self._publish(result, {}, draft and bool(self.screen))

    def png(self) -> bytes:
        """Returns the picture in the light theme and 900 pixels wide, whatever the screen."""
        with drawing:
            return self._png(self._shown(), self._pngs, STANDARD)

    def export(self, format: str) -> bytes:
        """Returns the same picture as `png`, in another of matplotlib's formats."""
        return self._view().export(self._shown(), format)

    def _view_for(self, screen: Screen) -> View[Result]:
        if screen not in self._views:
            self._views[screen] = self._view(screen)
        return self._views[screen]

    def _png(self, result: Result, pngs: dict[Screen, bytes], screen: Screen) -> bytes:
        """Returns the result's frame for this screen. `pngs` holds those that are drawn already."""
        if screen not in pngs:
            pngs[screen] = self._view_for(screen).render(result)
        return pngs[screen]

    def _publish(self, result: Result, pngs: dict[Screen, bytes], draft: bool) -> None:
        screen = self._screen._replace(density=1) if draft else self._screen
        view = self._view_for(screen)
        png = view.render(result, is_draft=True) if draft else self._png(result, pngs, screen)
        if not draft:
            self.regions = {region.name: region for region in view.regions(result)}
        self._pngs = pngs
        self.frame = {
            "png": base64.b64encode(png).decode(),
            "width": screen.width,
            "screen": self.screen,
            "dark": screen.dark,
            "draft": draft,
            "alt": self.frame["alt"] if draft else f"{view.about} {result}",
            "hint": view.hint,
            "notes": view.notes(result),
            "regions": [] if draft else [region.packed() for region in self.regions.values()],
        }

    @traitlets.observe("screen")
    def _fit(self, _: object) -> None:
        """Draws for the screen that the browser reported, and forgets the one before it."""
        with drawing:
            self._screen = Picture._last_screen = Screen.fitting(*self.screen)
            for by_screen in (self._views, self._pngs):
                for other in by_screen.keys() - {STANDARD}:
                    del by_screen[other]
            self._send_full_frame()

    def _send_full_frame(self) -> None:
        with drawing:
            self._publish(self._shown(), self._pngs, draft=False)
            # The next drag then finds the background of its drafts ready.
            self._view_for(self._screen._replace(density=1)).prepare(self._shown())

    @traitlets.observe("dragged")
    def _drag(self, _: object) -> None:
        if self.dragged and (region := self.regions.get(self.dragged[0])) and region.drag:
            self._choose(region.drag(*region.at(*self.dragged[1:])), True)

    def _on_message(self, message: dict[str, Any]) -> None:
        if "rest" in message and self.frame["draft"]:
            self._send_full_frame()
        # The click may have been on an older frame, which had other regions.
        region = self.regions.get(message.get("click", ""))
        if region and region.click and message["place"] < math.prod(region.shape):
            self._choose(region.click(message["place"]), False)
