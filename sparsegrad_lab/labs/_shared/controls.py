"""The controls that labs are made of. Each says what it means in a tooltip, `about`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

TOOLTIP = "tooltip" if "tooltip" in widgets.IntSlider.class_trait_names() else "description_tooltip"

# Of controls that several labs have.
BATCH = "Samples in one step"
DENSE_HEAD = "Leave the last layer's gradient whole"
PICK = "Which entries: the largest, any, drawn by size and rescaled, or the same for all samples"


def _common(label: str, about: str) -> dict[str, Any]:
    return {"description": label, TOOLTIP: about}


def share(label: str, value: float, about: str, low: float = 0.0) -> widgets.FloatSlider:
    return widgets.FloatSlider(value, min=low, max=1, step=0.01, **_common(label, about))


def count(
    label: str, value: int, low: int, high: int, about: str, step: int = 1
) -> widgets.IntSlider:
    return widgets.IntSlider(value, min=low, max=high, step=step, **_common(label, about))


def ladder(label: str, value: Any, options: Sequence[Any], about: str) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(options=options, value=value, **_common(label, about))


def menu(label: str, value: Any, options: Sequence[Any], about: str) -> widgets.Dropdown:
    return widgets.Dropdown(options=options, value=value, **_common(label, about))


def switch(value: Any, options: dict[str, str], about: str) -> widgets.ToggleButtons:
    """`options` gives each button's tooltip."""
    return widgets.ToggleButtons(
        options=list(options),
        tooltips=list(options.values()),
        value=value,
        style={"button_width": "auto"},
        **_common("", about),
    )


def tick(label: str, value: bool, about: str) -> widgets.Checkbox:
    return widgets.Checkbox(value, indent=False, **_common(label, about))


def button(label: str, about: str, action: Callable[[], object], **looks: Any) -> widgets.Button:
    made = widgets.Button(description=label, tooltip=about, layout={"flex": "none"}, **looks)
    made.on_click(lambda _: action())
    return made


def player(slider: widgets.IntSlider) -> widgets.Play:
    made = widgets.Play(interval=900, **_common("", "Play the steps, one after another"))
    for trait in ("value", "max"):
        widgets.link((slider, trait), (made, trait))
    return made


def on_release(controls: Iterable[widgets.Widget]) -> None:
    """For slow experiments: the sliders send their value when they are let go, and not before."""
    for control in controls:
        if control.has_trait("continuous_update"):
            control.continuous_update = False


def tooltips_of(controls: Sequence[widgets.Widget]) -> list[str]:
    return [getattr(control, TOOLTIP) for control in controls]


def set_options(control: widgets.Widget, options: Sequence[Any]) -> None:
    """Change what a menu offers, and keep its value if that is still on offer."""
    if tuple(control.options) != tuple(options):
        value = control.value
        control.options = tuple(options)
        control.value = value if value in options else options[0]


def keep_in_order(controls: Mapping[str, widgets.Widget], low: str, high: str, moved: str) -> None:
    """Whichever of the two was moved carries the other, so that `low` is at most `high`."""
    if moved in (low, high) and controls[low].value > controls[high].value:
        controls[high if moved == low else low].value = controls[moved].value


def approach(control: widgets.Widget, value: Any) -> None:
    """Set a control as near to a value as it will go: a slider clamps it."""
    if value in getattr(control, "options", [value]):
        control.value = value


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
