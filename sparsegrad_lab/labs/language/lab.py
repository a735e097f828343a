"""The controls of `LanguageLab`."""

from types import SimpleNamespace
from typing import Any

from sparsegrad_lab.labs._shared import controls
from sparsegrad_lab.labs._shared.script import script
from sparsegrad_lab.labs._shared.shell import Lab
from sparsegrad_lab.labs.language import experiment
from sparsegrad_lab.labs.language.experiment import (
    FITTED,
    PERCENTS,
    REMEDIES,
    VOCABULARIES,
    LanguageResult,
)
from sparsegrad_lab.labs.language.view import LanguageView


class LanguageLab(Lab):
    """A step of `sg.models.decoder` on 8 × 128 tokens. `budget` is in percent of the plain peak."""

    result: LanguageResult

    def __init__(self, **settings: Any) -> None:
        percent = "For fit_budget, in percent of the plain step's peak"
        ends = PERCENTS[0], PERCENTS[-1]
        widgets = {
            "vocabulary": controls.ladder("vocabulary", 4096, VOCABULARIES, "Words that it knows"),
            "budget": controls.count("budget, %", 25, *ends, percent, PERCENTS.step),
            "step": controls.menu("follow", FITTED, [*REMEDIES, FITTED], "Whose timeline to draw"),
        }
        controls.on_release(widgets.values())
        super().__init__(widgets, LanguageView, **settings)

    def _run(self, values: SimpleNamespace) -> LanguageResult:
        return experiment.run(values.vocabulary, values.budget, values.step)

    def code(self) -> str:
        values = self._values
        return script(experiment.step(values.step, values.vocabulary, values.budget))
