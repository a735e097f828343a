"""The controls of `LanguageLab`."""

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.results import Settings
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.language.experiment import FITTED, PERCENTS, REMEDIES, LanguageResult
from sparsegrad_lab.labs.language.view import LanguageView

VOCABULARIES = 100, 1000, 4096, 8192


class LanguageLab(Lab[LanguageResult]):
    """Runs `sg.models.decoder` on 8 × 128 tokens. `budget` is in percent of the plain peak."""

    def __init__(self, **settings: object) -> None:
        percent = "The memory that fit_budget may use, in percent of the plain step's peak"
        ends = PERCENTS[0], PERCENTS[-1]
        panel = {
            "vocabulary": controls.ladder("vocabulary", 4096, VOCABULARIES, "The number of words"),
            "budget": controls.count("budget, %", 25, *ends, percent, PERCENTS.step),
            "step": controls.menu(
                "draw", FITTED, [*REMEDIES, FITTED], "The step to draw over time"
            ),
        }
        controls.on_release(panel.values())
        super().__init__(panel, LanguageView, settings)

    def _run(self, settings: Settings) -> LanguageResult:
        return LanguageResult(settings)
