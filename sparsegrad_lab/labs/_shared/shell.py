"""The shell that every lab shares: controls in, one picture out.

A move of a control, a click in the picture and a call of `set` all take the same three steps:

1. `_follow` lets the moved control *carry* the others, which means that it moves them where they
   would conflict with it: S_min pushes S_max up. Nothing is drawn yet, so one move gives one frame.
2. `_run` makes the result for the controls' values.
3. `_draw` shows it.
"""

import base64
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import ipywidgets as widgets
from IPython.display import display

from sparsegrad_lab._internal import checks
from sparsegrad_lab._internal.state import replaced
from sparsegrad_lab.labs._shared import saving
from sparsegrad_lab.labs._shared.controls import approach, assign, tooltips_of
from sparsegrad_lab.labs._shared.picture import Picture
from sparsegrad_lab.labs._shared.regions import Choice
from sparsegrad_lab.labs._shared.results import Result, Settings
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.still import Still, bundle_of, in_notebook, with_stand_in
from sparsegrad_lab.labs._shared.style import WRONG, in_hex, verbatim
from sparsegrad_lab.labs._shared.view import WIDE, View, drawing

Shown = TypeVar("Shown", bound=Result)


class Lab(ABC, Generic[Shown]):
    """Controls, an experiment and a view.

    `controls` maps each setting to its widget, `result` is the experiment's result, `png` the
    current frame and `summary` the result as text. Keywords to a lab's constructor set its
    controls, and `show=` names the controls to display.
    """

    result: Shown

    def __init__(
        self, controls: Mapping[str, widgets.Widget], view: type[View[Shown]], given: dict[str, Any]
    ) -> None:
        self.controls, show = dict(controls), given.pop("show", None)
        self._held = False
        self._shown = list(controls) if show is None else [show] if isinstance(show, str) else show
        for name in self._shown:
            checks.one_of("show", name, controls)
        # The values that hidden controls were given, which they go back to after being carried.
        self._meant = {name: c.value for name, c in controls.items() if name not in self._shown}
        self._picture = Picture(view, lambda: self.result, self._pointed)
        self._still = Still(self._picture)
        self._message = widgets.HTML()
        self._panel = widgets.Box([controls[name] for name in self._shown])
        # A subclass puts its buttons in this bar.
        self._bar = widgets.HBox(layout={"align_items": "center", "flex_flow": "wrap"})
        self.widget = widgets.VBox(
            [self._panel, self._bar, self._message, with_stand_in(self._picture)],
            layout={"max_width": f"{WIDE + 4}px"},  # with the picture's margins
        )
        widgets.dlink((self._panel, "children"), (self._picture, "tooltips"), tooltips_of)
        self._panel.add_class("sg-controls")
        self.widget.add_class("sg-lab")
        for name, control in controls.items():
            control.observe(partial(self._moved, name), "value")
        self.set(**given)

    @abstractmethod
    def _run(self, settings: Settings) -> Shown:
        """Returns the experiment's result for these values of the controls."""

    def _carry(self, moved: str) -> None:
        """Brings the other controls in line with this one. A second call changes nothing."""

    def _reset(self, name: str, value: object) -> None:
        """Gives a control a value for good. `_carry` uses it where the old one has no meaning."""
        self.controls[name].value = value
        if name in self._meant:
            self._meant[name] = value

    def _choose(self, choice: Choice) -> None:
        """Acts on a click or a drag in the picture. The picture is drawn afterwards."""
        for name, value in choice.items():
            approach(self.controls[name], value)
            self._follow(name)

    @property
    def summary(self) -> str:
        return str(self.result)

    @property
    def png(self) -> bytes:
        return self._picture.png()

    def code(self) -> str:
        """Returns the source of the recipe that the lab ran, and its call for these settings."""
        return script(*self.result.calls)

    @property
    def _values(self) -> Settings:
        return Settings(**{name: control.value for name, control in self.controls.items()})

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the picture as .png, .svg or .pdf, or its numbers as .csv, to a new file."""
        return saving.save(path, self._picture, self.result.table())

    def set(self, **settings: object) -> None:
        """Moves several controls and draws once. A bad value leaves them all where they were."""
        for name in settings:
            checks.one_of("a setting", name, self.controls)
        before, meant = vars(self._values), dict(self._meant)
        with self._holding():
            try:
                self._assign(settings)
            except Exception:
                self._assign(before)
                self._meant = meant
                raise
        self._refresh()

    def _assign(self, settings: Mapping[str, object]) -> None:
        for name, control in self.controls.items():  # a control's range depends on earlier ones
            if name in settings:
                assign(name, control, settings[name])
                self._follow(name)
            elif not hasattr(self, "result"):  # a new lab still has to find its ranges
                self._carry(name)

    def _follow(self, moved: str) -> None:
        """Carries the other controls. A hidden one yields only for as long as it has to."""
        before = vars(self._values)
        self._carry(moved)
        now = vars(self._values)
        if moved in self._meant:
            self._meant |= {n: now[n] for n in self._meant if n == moved or now[n] != before[n]}
        if strayed := [name for name, value in self._meant.items() if now[name] != value]:
            for name in strayed:
                approach(self.controls[name], self._meant[name])
            for name in self._shown:
                self._carry(name)

    def _moved(self, name: str, change: Any) -> None:
        # A slider that appears in the browser sends its 0.15 back as 0.15000000000000002.
        same = isinstance(change.new, float) and math.isclose(change.new, change.old)
        if not self._held and not same:
            with self._reporting(), self._holding():
                self._follow(name)
            self._refresh(draft=True)

    def _pointed(self, choice: Choice, dragging: bool) -> None:
        before = vars(self._values)
        with self._reporting(), self._holding():
            self._choose(choice)
        if not dragging or vars(self._values) != before:
            self._refresh(draft=dragging)

    def _refresh(self, draft: bool = False) -> None:
        with self._reporting():
            self._draw(self._run(self._values), draft)

    def _draw(self, result: Shown, draft: bool = False) -> None:
        with drawing:
            self._picture.show(result, draft)
            self.result = result

    def _holding(self) -> AbstractContextManager[None]:
        """Keeps the controls that are moved inside it from redrawing the picture."""
        return replaced(vars(self), "_held", True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Shows an error in the lab, since Jupyter hides those of callbacks, and raises it too."""
        try:
            self._message.value = ""
            yield
        except Exception as error:
            self._message.value = verbatim(
                f"{type(error).__name__}: {error}\nThe picture below is from before this error.",
                f"white-space: pre-wrap; border-left: 4px solid {in_hex(WRONG)}; padding-left: 8px",
                ' role="alert"',
            )
            raise
        except KeyboardInterrupt:
            self._message.value = "Stopped. The picture below is from before this move."
            raise

    def __repr__(self) -> str:
        return self.summary

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        """Returns the widget for Jupyter, the picture for GitHub, and the summary for nbval."""
        picture = base64.b64encode(self.png).decode()
        return bundle_of(self.widget) | {"image/png": picture, "text/plain": self.summary}

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        if in_notebook():
            self._still.display()
