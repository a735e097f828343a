"""The shell of a lab whose experiment is too slow to follow a slider."""

import signal
import threading
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self, TypeVar
from warnings import catch_warnings, filterwarnings

import ipywidgets as widgets
import torch
from IPython.core.getipython import get_ipython

from sparsegrad_lab._internal.state import private_rng
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.calls import Cache
from sparsegrad_lab.labs._shared.results import SlowResult
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs._shared.still import in_notebook, meanwhile
from sparsegrad_lab.labs._shared.view import View

SECONDS_BETWEEN_FRAMES = 0.5  # at least
SHARE_FOR_DRAWING = 0.1  # of a run's time, at most: a slow machine gets fewer frames
Shown = TypeVar("Shown", bound=SlowResult)


class RunningLab(Lab[Shown]):
    """A lab with a Run button. The picture shows what is in `_found`, and the button adds to it.

    Timings belong to the lab that took them, so unlike other results they are not shared.
    """

    def __init__(
        self, panel: Mapping[str, widgets.Widget], view: type[View[Shown]], given: dict[str, Any]
    ) -> None:
        self._found = Cache()
        self._progress = widgets.FloatProgress(max=1, layout={"width": "auto", "flex": "1 0 9em"})
        self._status = widgets.Label()
        super().__init__(panel, view, given)
        about = "Measure these settings. The ■ in JupyterLab's toolbar stops a run"
        looks = {"button_style": "primary", "icon": "play"}
        self.button = controls.button("Run", about, self._press, **looks)
        self._bar.children = self.button, self._progress, self._status

    def _follow(self, moved: str) -> None:
        super()._follow(moved)
        self._progress.value, self._status.value = 0, ""

    def _press(self) -> None:
        """Runs in the main thread, which alone can be stopped. JupyterLab may call from another."""
        if self.button.disabled:  # the second half of a double click
            return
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
        """Presses the button. A stop keeps what was measured, and in a notebook shows no error."""
        settings, next_frame = self._values, 0.0

        def progress(done: float) -> None:
            nonlocal next_frame
            self._progress.value = done
            if (start := time.monotonic()) > next_frame:
                self._draw(self._run(self._values))
                took = time.monotonic() - start
                next_frame = start + max(took + SECONDS_BETWEEN_FRAMES, took / SHARE_FOR_DRAWING)

        # A cell that ends in `SpeedLab().run()` would show nothing until the run is over.
        is_hidden, status = in_notebook() and not self._still.is_shown, ""
        with meanwhile(self.widget) if is_hidden else nullcontext():
            try:
                self.button.disabled, self._progress.value = True, 0
                self._status.value = "Running. To stop it, press ■ in JupyterLab's toolbar."
                with self._reporting(), private_rng(0), torch.enable_grad(), catch_warnings():
                    filterwarnings("ignore", "sparsify left")  # it would come once for each run
                    self._run(settings).measure(self._found, progress)
                self._progress.value = 1
            except KeyboardInterrupt as stop:
                status = "Stopped. What was finished is kept, and Run does the rest."
                self._message.value = ""
                if not in_notebook():  # Ctrl+C should end a script
                    raise
                # The cell goes on to show the lab, but Jupyter then skips the cells that wait.
                shell: Any = get_ipython()
                if cell := shell.displayhook.exec_result:
                    cell.error_in_exec = stop.with_traceback(None)
            finally:
                self.button.disabled, self._status.value = False, status
                self._draw(self._run(self._values))
        return self
