"""Trading compute for memory: forget activations in forward, and replay them in backward.

one function      checkpoint, on replay (an exact second run); grid and grid_mlp use it
op by op          the package recompute
a whole chain     budget: stages measures it, planners and rotor make a schedule, executor runs it
"""
