"""One grid's errors, with the memory of tiling a linear layer and an MLP."""

import numpy as np

from sparsegrad_lab.labs._shared.calls import call
from sparsegrad_lab.labs._shared.results import Result, Settings, Table
from sparsegrad_lab.labs.grid import recipe

VARIANTS = {
    "closure bug": "Every replay uses the last tile's weight, with use_reentrant=True",
    "silent bug": "The same mistake, with use_reentrant=False",
    "fix": "Each replay gets its own tile's weight, as in GridLinear",
}


class GridResult(recipe.Errors, Result):
    """The errors of the chosen variant's gradients, and the bars of the two memory charts."""

    def __init__(self, settings: Settings) -> None:
        tile = settings.in_segment, settings.out_segment
        errors = call(recipe.Errors, settings.variant, *tile).kept()
        linear, mlp = call(recipe.linear_memory).kept(), call(recipe.mlp_memory).kept()
        linears = linear, linear.having(tile=tile)
        mlps = (
            mlp.having(label="plain MLP"),
            mlp.having(label="one checkpoint"),
            mlp.having(label="GridMLP", segment=settings.hidden_segment),
        )
        figures = call(recipe.describe, errors, *linears, *mlps)
        vars(self).update(vars(errors.run()))  # the remembered errors, without another run
        self.settings, self.calls, self.figures = settings, [figures], figures.run()
        self.linear_bars = tuple(bar.run() for bar in linears)
        self.mlp_bars = tuple(bar.run() for bar in mlps)

    def table(self) -> Table:
        yield "quantity", "of", "value"
        for (i, o), error in np.ndenumerate(self.tile_errors):
            yield "relative error of dW", f"input slice {i}, output slice {o}", error
        for i, error in enumerate(self.input_errors):
            yield "relative error of dx", f"input slice {i}", error
        for label, saved, peak in self.linear_bars + self.mlp_bars:
            yield from (("saved bytes", label, saved), ("peak bytes", label, peak))
