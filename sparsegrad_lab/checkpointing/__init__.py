"""Trading compute for memory: activations are forgotten in forward, and replayed in backward.

To replay an activation is to compute it a second time. Read the package in this order:

    replay/       `checkpoint`, which replays one function exactly as it first ran
    grid.py       `GridLinear` and `GridMLP`, which have one checkpoint for each tile
    recompute.py  `recompute`, which replays cheap ops one by one; ops.py lists those ops
    schedule.py   the order of replays in a chain of stages, and `revolve` for equal stages
    rotor.py      the cheapest such order for unequal stages
    head/         the output layer and its cross-entropy, a few rows at a time
    budget/       `fit_budget`, which measures a model and chooses among the methods above
"""
