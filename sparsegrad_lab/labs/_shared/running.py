"""The shell of a lab whose experiment is too slow to follow a slider."""

import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, Self

import ipywidgets as widgets
import torch
from IPython.core.getipython import get_ipython

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Cache, Call
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.still import in_notebook, meanwhile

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
        self._status = widgets.Label()
        super().__init__(*args, **settings)
        about = "Measure these settings. The ■ in JupyterLab's toolbar stops a run"
        self.button = controls.button(
            "Run", about, self._press, button_style="primary", icon="play"
        )
        self._bar.children = self.button, self._progress, self._status

    @abstractmethod
    def _job(self, values: SimpleNamespace) -> Call[Any]:
        """What the button runs, turn by turn, and what the script does."""

    def _work(self, values: SimpleNamespace, report: Report) -> None:
        """Measure what is missing. A whole curve is measured again, and stays until then."""
        turns = list(self._job(values).turns())
        missing, again = [turn for turn in turns if turn not in self._found], Cache()
        for done, turn in enumerate(missing or turns, 1):
            (self._found if missing else again).put(turn, turn.run())
            report(done / len(missing or turns))
        for turn in () if missing else turns:
            self._found.put(turn, again[turn])

    def code(self) -> str:
        return script(self._job(self._values))

    def _follow(self, moved: str) -> None:
        super()._follow(moved)
        self._progress.value, self._status.value = 0, ""

    def _press(self) -> None:
        """Some JupyterLabs call widgets in a thread, but a stop reaches only the main one."""
        if threading.current_thread() is threading.main_thread() or not in_notebook():
            self.run()
            return

        def stoppable() -> None:
            before = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                self.run()
            finally:
                signal.signal(signal.SIGINT, before)

        self.button.disabled = True
        shell: Any = get_ipython()
        shell.kernel.io_loop.add_callback(stoppable)

    def run(self) -> Self:
        """Press the button. A stop keeps what was measured, and in a notebook is no error."""
        values, due = self._values, 0.0

        def report(done: float) -> None:
            nonlocal due
            self._progress.value = done
            if (start := time.monotonic()) > due:
                self._draw(self._run(self._values))
                took = time.monotonic() - start
                due = start + max(took + SECONDS_BETWEEN_FRAMES, took / SHARE_FOR_DRAWING)

        unseen = in_notebook() and not self._still.is_shown
        with meanwhile(self.widget) if unseen else nullcontext():
            status = ""
            try:
                self.button.disabled, self._progress.value = True, 0
                self._status.value = "Running. The toolbar's ■ stops it."
                with self._reporting(), private_rng(0), torch.enable_grad():
                    self._work(values, report)
                self._progress.value = 1
            except KeyboardInterrupt:
                status, self._message.value = "Stopped. What was finished is kept.", ""
                if not in_notebook():  # Ctrl+C should end a script
                    raise
            finally:
                self.button.disabled, self._status.value = False, status
                self._draw(self._run(self._values))
        return self
