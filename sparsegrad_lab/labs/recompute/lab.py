"""The controls of `RecomputeLab`."""

from sparsegrad_lab.checkpointing.recompute import RECOMPUTE, STRATEGIES
from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.recompute.experiment import FUNCTIONS, SWITCHES, RecomputeResult, usual_ops
from sparsegrad_lab.labs.recompute.view import RecomputeView


class RecomputeLab(Lab[RecomputeResult]):
    """Shows a function's op graph under `recompute`. `replay_1`, `replay_2`, ... switch each op."""

    def __init__(self, **settings: object) -> None:
        names, switch = list(FUNCTIONS), "Compute this op again in backward"
        strategy = "balanced stores the costly ops and replays the cheap ones. none replays nothing"
        panel = {
            "function": controls.menu("function", names[0], names, "The formula to run"),
            "strategy": controls.menu("strategy", STRATEGIES[0], STRATEGIES, strategy),
            **{name: controls.tick("", False, switch) for name in SWITCHES},
            "step": controls.count("step", 0, 0, 1, "The moment of forward or backward to draw"),
        }
        self._function = ""  # whose ops the switches stand for
        self.player = controls.player(panel["step"])
        # The nodes of the picture are the switches, so by default their ticks are not shown.
        settings.setdefault("show", ["function", "strategy", "step"])
        super().__init__(panel, RecomputeView, settings)
        self._panel.children += (self.player,)

    def _carry(self, moved: str) -> None:
        function = self._values.function
        ops, is_new = usual_ops(function), function != self._function
        self._function = function
        for index, name in enumerate(SWITCHES):
            switch = self.controls[name]
            switch.disabled = self._values.strategy == "none"
            switch.layout.display = None if index < len(ops) else "none"
            if is_new and index < len(ops):
                switch.description = f"replay {index + 1}: {ops[index].op}"
                self._reset(name, ops[index].state == RECOMPUTE)
        self.controls["step"].max = len(self._run(self._values).playback.frames) - 1
        if is_new:
            self._reset("step", len(ops))  # the turn from forward to backward

    def _run(self, settings: Settings) -> RecomputeResult:
        return RecomputeResult(settings)
