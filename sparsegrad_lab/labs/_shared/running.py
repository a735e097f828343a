"""The shell of a lab whose experiment is too slow to follow a slider."""

import time
from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import ipywidgets as widgets
import torch

from sparsegrad_lab._state import private_rng
from sparsegrad_lab.labs._shared.calls import Cache, Call
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab

SECONDS_BETWEEN_FRAMES = 0.5  # at least
SHARE_FOR_DRAWING = 0.1  # of a run's time, at most: a slow machine gets fewer frames
Report = Callable[[float], None]  # takes the share of the work that is done


class RunningLab(Lab):
    """Controls show what is in `_found` for their values, and the button adds to it.

    Timings belong to the lab that took them, so unlike other results they are not shared.
    """

    def __init__(self, *args: Any, **settings: Any) -> None:
        self._found = Cache()
        self._progress = widgets.FloatProgress(max=1, layout={"width": "auto", "flex": "1"})
        super().__init__(*args, **settings)
        self.button = widgets.Button(description="Run", button_style="primary", icon="play")
        self.button.on_click(lambda _: self.run())
        bar = widgets.HBox([self.button, self._progress], layout={"margin": "4px 0"})
        self.widget.children = (self._panel, bar, *self.widget.children[1:])

    @abstractmethod
    def _job(self, values: SimpleNamespace) -> Call[Any]:
        """What the button runs, turn by turn, and what the script does."""

    def _work(self, values: SimpleNamespace, report: Report) -> None:
        turns = list(self._job(values).turns())
        for done, turn in enumerate(turns, 1):
            self._found.put(turn, turn.run())
            report(done / len(turns))

    def code(self) -> str:
        return script(self._job(self._values))

    def _moved(self, name: str) -> None:
        super()._moved(name)
        self._progress.value = 0

    def run(self) -> Self:
        """Press the button. After an interrupt, what was measured stays on show."""
        values, due = self._values, 0.0

        def report(done: float) -> None:
            nonlocal due
            self._progress.value = done
            if (start := time.monotonic()) > due:
                self._draw(self._run(values))
                took = time.monotonic() - start
                due = start + max(took + SECONDS_BETWEEN_FRAMES, took / SHARE_FOR_DRAWING)

        with self._reporting(), private_rng(0), torch.enable_grad():
            try:
                self.button.disabled, self._progress.value = True, 0
                self._work(values, report)
                self._progress.value = 1
            finally:
                self.button.disabled = False
                self._draw(self._run(self._values))
        return self
