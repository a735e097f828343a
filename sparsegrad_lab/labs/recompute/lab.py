"""The controls of `RecomputeLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.checkpointing.recompute import CLASSES, RECOMPUTE, STRATEGIES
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
        names, switch = list(FUNCTIONS), "Keep this op's recipe in place of its result"
        widgets = {
            "function": controls.menu("function", names[0], names, "The formula to run"),
            "strategy": controls.menu("strategy", STRATEGIES[0], STRATEGIES, "none stores it all"),
            **{name: controls.tick("", False, switch) for name in SWITCHES},
            "step": controls.count("step", 0, 0, 1, "The moment of forward or backward to draw"),
        }
        self._function = ""  # whose ops the switches stand for
        self.player = controls.player(widgets["step"])
        # The nodes of the picture are the switches, so by default their ticks are not shown.
        settings.setdefault("show", ["function", "strategy", "step"])
        super().__init__(widgets, RecomputeView, **settings)
        self._panel.children += (self.player,)

    def _overrides(self, values: SimpleNamespace) -> tuple[tuple[int, str], ...]:
        """The ops whose switch disagrees with the table."""
        return tuple(
            (node.id, CLASSES[getattr(values, name)])
            for node, name in zip(play(values.function, "balanced").ops, SWITCHES, strict=False)
            if getattr(values, name) != (node.state == RECOMPUTE)
        )

    def _carry(self, moved: str) -> None:
        function = self._values.function
        ops, is_new = play(function, "balanced").ops, function != self._function
        self._function = function
        for index, name in enumerate(SWITCHES):
            switch = self.controls[name]
            switch.disabled = self._values.strategy == "none"
            switch.layout.display = None if index < len(ops) else "none"
            if is_new and index < len(ops):
                switch.description = f"replay {index + 1}: {ops[index].op}"
                self._reset(name, ops[index].state == RECOMPUTE)
        values = self._values
        frames = play(values.function, values.strategy, self._overrides(values)).frames
        self.controls["step"].max = len(frames) - 1
        if is_new:
            self._reset("step", len(ops))  # the turn from forward to backward

    def _run(self, values: SimpleNamespace) -> RecomputeResult:
        chosen = values.function, values.strategy, self._overrides(values)
        playbacks = play(*chosen), play(values.function, "none")
        replays = tuple(getattr(values, name) for name in SWITCHES if values.strategy != "none")
        text = figures(*chosen).run()
        return RecomputeResult(values.function, *playbacks, values.step, text, replays)

    def code(self) -> str:
        values = self._values
        return script(figures(values.function, values.strategy, self._overrides(values)))
