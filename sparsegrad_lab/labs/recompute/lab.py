"""The controls of `RecomputeLab`."""

from types import SimpleNamespace
from typing import Any

import ipywidgets

from sparsegrad_lab.checkpointing.recompute.trace import RECOMPUTE
from sparsegrad_lab.checkpointing.recompute.tracer import CLASSES, STRATEGIES
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.recompute.experiment import FUNCTIONS, RecomputeResult, figures, play
from sparsegrad_lab.labs.recompute.view import RecomputeView

SWITCHES = [f"replay_{number}" for number in range(1, 8)]


class RecomputeLab(Lab):
    """A function's op graph under `recompute`. `replay_1`, `replay_2`, ... switch each op."""

    result: RecomputeResult

    def __init__(self, **settings: Any) -> None:
        widgets = {
            "function": controls.menu("function", next(iter(FUNCTIONS)), list(FUNCTIONS)),
            "strategy": controls.menu("strategy", STRATEGIES[0], STRATEGIES),
            **{name: controls.tick("", False) for name in SWITCHES},
            "step": controls.count("step", 0, 0, 1),
        }
        self.player = ipywidgets.Play(interval=900, layout={"margin": "2px 16px"})
        for trait in ("value", "max"):
            ipywidgets.link((widgets["step"], trait), (self.player, trait))
        super().__init__(widgets, RecomputeView(), **settings)
        self._panel.children += (self.player,)

    def _overrides(self, values: SimpleNamespace) -> tuple[tuple[int, str], ...]:
        """The ops whose switch disagrees with the table."""
        return tuple(
            (node.id, CLASSES[getattr(values, name)])
            for node, name in zip(play(values.function, "balanced").ops, SWITCHES, strict=False)
            if getattr(values, name) != (node.state == RECOMPUTE)
        )

    def _carry(self, moved: str) -> None:
        ops = play(self._values.function, "balanced").ops
        for index, name in enumerate(SWITCHES):
            switch = self.controls[name]
            switch.disabled = self._values.strategy == "none"
            switch.layout.display = None if index < len(ops) else "none"
            if moved == "function" and index < len(ops):
                switch.value = ops[index].state == RECOMPUTE
                switch.description = f"replay {index + 1}: {ops[index].op}"
        values = self._values
        frames = play(values.function, values.strategy, self._overrides(values)).frames
        self.controls["step"].max = len(frames) - 1
        if moved == "function":
            self.controls["step"].value = len(ops)  # the turn from forward to backward

    def _run(self, values: SimpleNamespace) -> RecomputeResult:
        chosen = values.function, values.strategy, self._overrides(values)
        playbacks = play(*chosen), play(values.function, "none")
        return RecomputeResult(values.function, *playbacks, values.step, figures(*chosen).run())

    def code(self) -> str:
        values = self._values
        return script(figures(values.function, values.strategy, self._overrides(values)))
