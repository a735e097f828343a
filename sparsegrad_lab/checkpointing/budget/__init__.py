"""`fit_budget` measures a model, chooses a plan, follows it and watches it. Start at `fit`.

Measure   `example_step` runs the user's step without changing the model. `recording` notes what
          one forward pass calls and saves, and `measuring` the memory of one whole step.
Choose    `chains` plans for an nn.Sequential. For any other model, `blocks` finds the calls that
          are worth a replay, and `choices` decides what each does. The result is in `plans`.
Follow    `fitted` is the model that the user gets. Its calls go to `follower`, and a chain's go on
          to `executor`.
Watch     `watch` counts each training step's tensors, evicts blocks to make room, hands freed
          memory back to the system, and warns of an overrun.
"""
