"""The controls that labs are made of. Each says what it means in a tooltip, `about`."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import ipywidgets as widgets
from ipywidgets import Widget

from sparsegrad_lab._internal import checks

TOOLTIP = "tooltip" if "tooltip" in widgets.IntSlider.class_trait_names() else "description_tooltip"

# These are the tooltips of controls that several labs have.
BATCH = "The number of samples in one step"
RATE = "The learning rate at the start. It falls to 0 by the end"
DENSE_HEAD = "If this is ticked, the last layer keeps every entry of its gradient"
PICK = (
    "Which entries are kept. top: the largest. random: any. sampled: at random, but more often "
    "the large ones. shared: the same units for all samples"
)


def _texts(label: str, about: str) -> dict[str, str]:
    return {"description": label, TOOLTIP: about}


def share(label: str, value: float, about: str, low: float = 0.0) -> Widget:
    """Returns a slider from `low` to 1."""
    return widgets.FloatSlider(value, min=low, max=1, step=0.01, **_texts(label, about))


def count(label: str, value: int, low: int, high: int, about: str, step: int = 1) -> Widget:
    """Returns a slider over whole numbers."""
    return widgets.IntSlider(value, min=low, max=high, step=step, **_texts(label, about))


def ladder(label: str, value: float | str, options: Iterable[float | str], about: str) -> Widget:
    """Returns a slider that stops at each of these values."""
    return widgets.SelectionSlider(options=list(options), value=value, **_texts(label, about))


def open_ladder(
    name: str, start: float, stops: Iterable[float], about: str, given: Mapping[str, object]
) -> Widget:
    """Returns a ladder of fractions, which also stops at the one that the lab was given."""
    start = checks.fraction(name, given.get(name, start), allow_zero=False)
    return ladder(name, start, sorted({start, *stops}), about)


def menu(label: str, value: str, options: Iterable[str], about: str) -> Widget:
    return widgets.Dropdown(options=list(options), value=value, **_texts(label, about))


def switch(options: dict[str, str], about: str) -> Widget:
    """Returns a row of buttons, with the first one pressed. `options` gives each one's tooltip."""
    names, tooltips, style = list(options), list(options.values()), {"button_width": "auto"}
    return widgets.ToggleButtons(options=names, tooltips=tooltips, style=style, **_texts("", about))


def tick(label: str, value: bool, about: str) -> Widget:
    return widgets.Checkbox(value, indent=False, **_texts(label, about))


def button(label: str, about: str, action: Callable[[], object], **looks: str) -> Widget:
    made = widgets.Button(description=label, tooltip=about, layout={"flex": "none"}, **looks)
    made.on_click(lambda _: action())
    return made


def player(slider: Widget) -> Widget:
    """Returns a play button that moves the slider one step at a time."""
    made = widgets.Play(interval=900, **_texts("", "Play the steps, one after another"))
    for trait in ("value", "max"):
        widgets.link((slider, trait), (made, trait))
    return made


def on_release(controls: Iterable[Widget]) -> None:
    """Makes the sliders send their value only when they are let go, for slow experiments."""
    for control in controls:
        if control.has_trait("continuous_update"):
            control.continuous_update = False


def tooltips_of(controls: Sequence[Widget]) -> list[str]:
    return [getattr(control, TOOLTIP) for control in controls]


def set_options(control: Widget, options: Sequence[str]) -> None:
    """Changes what a menu offers, and keeps its value if that is still on offer."""
    if tuple(control.options) != tuple(options):
        value = control.value
        control.options = tuple(options)
        control.value = value if value in options else options[0]


def keep_in_order(controls: Mapping[str, Widget], low: str, high: str, moved: str) -> None:
    """Lets whichever of the two was moved carry the other, so that `low` is at most `high`."""
    if moved in (low, high) and controls[low].value > controls[high].value:
        controls[high if moved == low else low].value = controls[moved].value


def approach(control: Widget, value: object) -> None:
    """Sets a control as near to a value as it will go. A menu that lacks the value stays put."""
    if value in getattr(control, "options", [value]):
        control.value = value


def assign(name: str, control: Widget, value: object) -> None:
    """Sets a control, and raises a ValueError for what a slider would silently clamp."""
    if hasattr(control, "options") and value not in control.options:
        raise ValueError(f"{name} must be one of {list(control.options)}, got {value!r}")
    is_number = isinstance(value, int | float)
    if hasattr(control, "min") and not (is_number and control.min <= value <= control.max):
        raise ValueError(f"{name} must be from {control.min:g} to {control.max:g}, got {value!r}")
    control.value = value
