"""The game so far as a schedule, under a line on where it stands."""

from collections.abc import Hashable

from sparsegrad_lab.labs._shared.charts import draw_schedule, schedule_axes
from sparsegrad_lab.labs._shared.style import WRONG
from sparsegrad_lab.labs._shared.view import View
from sparsegrad_lab.labs.pebbles.experiment import Game


class PebbleView(View[Game]):
    height = 330

    def layout(self, result: Game) -> Hashable:
        return result.steps

    def background(self, result: Game) -> None:
        self.board = self.axes(55, 70, 830, 200)
        schedule_axes(self.board, result.steps)

    def foreground(self, result: Game) -> None:
        best = result.best.run()
        ticks = best.forward_calls + result.steps + 3
        draw_schedule(self.board, best if result.show_best else result.schedule, ticks)
        title = f"Reverse {result.steps} stages with {result.slots} slot{'s' * (result.slots > 1)}"
        title += f": Revolve's way, {best.forward_calls} calls" * result.show_best
        status, _, refusal = str(result).partition("\n")
        for text, rise, font in (
            (title, 36, {"weight": "bold"}),
            (status, 21, {}),
            (refusal, 6, {"color": WRONG}),
        ):
            self.board.annotate(text, (0, 1), (0, rise), "axes fraction", "offset points", **font)  # type: ignore[arg-type]
        if not result.moves and not result.show_best:
            self.board.text(
                0.5, 0.5, "Start with forward 0", ha="center", transform=self.board.transAxes
            )
