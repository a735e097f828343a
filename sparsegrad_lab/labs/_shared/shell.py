"""The shell that every lab shares: controls in, one picture out."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ipywidgets as widgets

from sparsegrad_lab import _checks
from sparsegrad_lab.labs._shared.controls import assign
from sparsegrad_lab.labs._shared.style import WRONG, verbatim
from sparsegrad_lab.labs._shared.view import WIDTH, View


class Lab(ABC):
    """Controls, an experiment and a view.

    `controls` maps each setting to its widget, `result` is the experiment's result, `png` the
    current frame and `summary` the result as text. Keywords to a lab's constructor set its
    controls, and `show=` names the controls to display.
    """

    result: Any
    png: bytes

    def __init__(
        self,
        controls: Mapping[str, widgets.Widget],
        view: View[Any],
        /,
        *,
        show: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        self.controls = dict(controls)
        self._view = view
        self._held = False
        shown = list(controls) if show is None else [show] if isinstance(show, str) else show
        for name in shown:
            _checks.one_of("show", name, controls)
        self._image = widgets.Image(format="png", layout={"width": "100%", "margin": "4px 0"})
        self._message = widgets.HTML()
        self._panel = widgets.Box(
            [controls[name] for name in shown], layout={"flex_flow": "row wrap"}
        )
        self.widget = widgets.VBox(
            [self._panel, self._message, self._image], layout={"max_width": f"{WIDTH}px"}
        )
        for name, control in controls.items():
            control.observe(lambda _, name=name: self._moved(name), "value")
        self.set(**settings)

    @abstractmethod
    def _run(self, values: SimpleNamespace) -> Any:
        """The experiment's result for the controls' values."""

    @abstractmethod
    def code(self) -> str:
        """The source of the recipe that the lab ran, and its call for the current settings."""

    def _carry(self, moved: str) -> None:  # noqa: B027 (most labs have nothing to carry)
        """Bring the other controls in line with the one that moved."""

    @property
    def summary(self) -> str:
        return str(self.result)

    @property
    def _values(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: control.value for name, control in self.controls.items()})

    def set(self, **settings: Any) -> None:
        """Move several controls and draw once. A bad value leaves them all where they were."""
        for name in settings:
            _checks.one_of("a setting", name, self.controls)
        before = vars(self._values)
        with self._holding():
            try:
                self._assign(settings)
            except Exception:
                self._assign(before)
                raise
        self._refresh()

    def _assign(self, settings: Mapping[str, Any]) -> None:
        for name, control in self.controls.items():  # a control's range depends on earlier ones
            if name in settings:
                assign(name, control, settings[name])
            if name in settings or not hasattr(self, "result"):
                self._carry(name)

    def _moved(self, name: str) -> None:
        if not self._held:
            with self._reporting(), self._holding():
                self._carry(name)
            self._refresh()

    def _refresh(self) -> None:
        with self._reporting():
            self._draw(self._run(self._values))

    def _draw(self, result: Any) -> None:
        self.result, self.png = result, self._view.render(result)
        self._image.value = self.png

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """Controls moved inside do not redraw."""
        self._held = True
        try:
            yield
        finally:
            self._held = False

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Jupyter hides a callback's error, so show it. Raise it too, or no test would see it."""
        try:
            self._message.value = ""
            yield
        except BaseException as error:
            self._message.value = verbatim(
                f"{type(error).__name__}: {error}\nThe picture below is from before this error.",
                f"white-space: pre-wrap; border-left: 4px solid {WRONG}; padding-left: 8px; "
                "line-height: 1.4",
                ' role="alert"',
            )
            raise

    def __repr__(self) -> str:
        return self.summary

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """The widget for Jupyter, the picture for GitHub, and the summary for nbval."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        return {
            "application/vnd.jupyter.widget-view+json": view,
            "image/png": base64.b64encode(self.png).decode(),
            "text/plain": self.summary,
        }
