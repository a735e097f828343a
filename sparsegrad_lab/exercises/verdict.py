"""What `check` returns, and how a notebook shows it."""

import html
import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from IPython.display import Markdown, display
from torch import Tensor, nn

from sparsegrad_lab.exercises.pictures import Bars, Budgets, Grids, draw
from sparsegrad_lab.labs._shared.style import DROPPED, RECOMPUTED, WRONG, in_hex


@dataclass(frozen=True, repr=False)
class Verdict:
    passed: bool
    message: str
    case: str  # the arguments that the picture is for
    picture: Bars | Budgets | Grids | None
    hints: tuple[str, ...]
    way_to_solution: str = ""  # never the solution itself, which a saved notebook would keep

    @cached_property
    def png(self) -> bytes:
        return b"" if self.picture is None else draw(self.picture)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message

    def _ipython_display_(self) -> None:
        """Plain outputs and no widget, so a saved notebook keeps them."""
        unwritten = self.message.endswith("not written yet.")
        colour = RECOMPUTED if self.passed else DROPPED if unwritten else WRONG
        case = f"\n\nThe picture is for\n{html.escape(self.case)}" if self.case else ""
        box = (
            '<pre class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap; '
            f'word-break: normal; border-left: 4px solid {in_hex(colour)}; padding-left: 8px">'
            f"<b>{html.escape(self.message)}</b>{case}</pre>"
        )
        display({"text/html": box, "text/plain": self.message}, raw=True)
        if self.png:
            display({"image/png": self.png, "text/plain": "<picture>"}, raw=True)
        if not self.passed and (help := self._help()):
            display(Markdown(help))

    def _help(self) -> str:
        """Each stage is folded inside the one before it."""
        stages = {f"Hint {stage}": hint for stage, hint in enumerate(self.hints, 1)}
        text = ""
        for title, help in reversed((stages | {"Solution": self.way_to_solution}).items()):
            if help:
                text = f"<details><summary>{title}</summary>\n\n{help}\n\n{text}</details>"
        return text


def describe(value: Any) -> str:
    """An argument on one line: its values if they are few, or else its shape."""
    return textwrap.shorten(_text(value), 260, placeholder=" …")


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.numel() > 40:
            return f"<tensor of shape {tuple(value.shape)}>"
        value = value.tolist()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        left, right = "[]" if isinstance(value, list) else "()"
        return left + ", ".join(map(_text, value)) + right
    if isinstance(value, nn.Sequential):
        return f"Sequential({', '.join(type(module).__name__ for module in value)})"
    return f"{value:.3g}" if isinstance(value, float) else getattr(value, "__name__", repr(value))
