"""The controls that labs are made of, sized so that three fit a row at laptop width."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets


def _common(label: str) -> dict[str, Any]:
    return {
        "description": label,
        "style": {"description_width": "82px"},
        "layout": {"width": "32.5%", "min_width": "250px"},
    }


def share(label: str, value: float, low: float = 0.0) -> widgets.FloatSlider:
    return widgets.FloatSlider(value, min=low, max=1, step=0.01, **_common(label))


def count(label: str, value: int, low: int, high: int, step: int = 1) -> widgets.IntSlider:
    return widgets.IntSlider(value, min=low, max=high, step=step, **_common(label))


def ladder(label: str, value: Any, options: Sequence[Any]) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(options=options, value=value, **_common(label))


def menu(label: str, value: Any, options: Sequence[Any]) -> widgets.Dropdown:
    return widgets.Dropdown(options=options, value=value, **_common(label))


def switch(value: Any, options: Sequence[Any]) -> widgets.ToggleButtons:
    return widgets.ToggleButtons(
        options=options,
        value=value,
        style={"button_width": "auto"},
        layout={"min_width": "32.5%", "margin": "2px 2px 6px 16px"},
    )


def tick(label: str, value: bool) -> widgets.Checkbox:
    return widgets.Checkbox(value, **_common(label))


def set_options(control: widgets.Widget, options: Sequence[Any]) -> None:
    """Change what a menu offers, and keep its value if that is still on offer."""
    if tuple(control.options) != tuple(options):
        value = control.value
        control.options = tuple(options)
        control.value = value if value in options else options[0]


def assign(name: str, control: widgets.Widget, value: Any) -> None:
    """Set a control, refusing what a slider would silently clamp."""
    if hasattr(control, "options"):
        if value not in control.options:
            raise ValueError(f"{name} must be one of {list(control.options)}, got {value!r}")
    elif hasattr(control, "min") and not (
        isinstance(value, int | float) and control.min <= value <= control.max
    ):
        raise ValueError(f"{name} must be from {control.min:g} to {control.max:g}, got {value!r}")
    control.value = value
