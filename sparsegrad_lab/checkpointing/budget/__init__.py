"""`fit_budget` measures a model, chooses a plan, runs it and watches it. Start at `fit`.

Measure   `example_step` runs the user's step without changing the model, and `recording`
          notes what one forward pass calls and saves.
Choose    `chains` plans for an nn.Sequential. For any other model, `blocks` finds the calls
          that are worth a replay, and `choices` decides what each does. `floor` explains a
          budget that cannot be met.
Run       `plans` has the two kinds of plan, `executor` runs a chain's schedule, and `fitted`
          attaches a plan to the model.
Watch     `assumptions` warns of a step that needs more than was planned for.
"""
