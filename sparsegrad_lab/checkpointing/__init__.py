"""Trading compute for memory: forget activations in forward, and replay them in backward.

the mechanism     replay; watcher, snapshot and surroundings make it exact, and checks tests it
one function      checkpoint; grid and grid_mlp use it
op by op          the package recompute
a whole chain     budget: stages measures it, planners and rotor make a schedule, executor runs it,
                  and assumptions warns of a step that differs, with the help of losses
"""
